/* SPDX-License-Identifier: BSD-3-Clause */
/* The simple calls: put, get, their signals, and atomics on one word. */
#include "origin/post.h"

constexpr struct post_mode PLAIN = {.waits = true};
constexpr struct post_mode SIGNALLING = {.signals = true, .waits = true};

/* Defines a call once for each scope. */
#define DEFINE_TRANSFER(name, action, pointer)                                                                         \
	static never_inline int any_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset, pointer local,   \
					   size_t length)                                                              \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		if (try_post(queue, &op, PLAIN, ANY_SIZE))                                                             \
			return 0;                                                                                      \
		return post_contiguous(queue, action, remote, offset, local, length, nullptr);                         \
	}                                                                                                              \
                                                                                                                       \
	with_vectors static never_inline int medium_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset,  \
							   pointer local, size_t length)                               \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		return try_post(queue, &op, PLAIN, MAPPED_MEDIUM) ? 0                                                  \
								  : any_##name(queue, remote, offset, local, length);  \
	}                                                                                                              \
                                                                                                                       \
	int p2prma_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset, pointer local, size_t length)     \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		if (try_post(queue, &op, PLAIN, SMALL))                                                                \
			return 0;                                                                                      \
		return (is_medium(length) && has_vectors() ? medium_##name : any_##name)(queue, remote, offset, local, \
											 length);                      \
	}

static never_inline int post_contiguous(p2prma_queue *queue, unsigned action, p2prma_remote *remote, size_t offset,
					const void *local, size_t length, const uint64_t *add)
{
	const p2prma_op op = contiguous(action, remote, offset, local, length, add ? *add : 0);
	return post(queue, &op, add ? SIGNALLING : PLAIN);
}

DEFINE_TRANSFER(put, P2PRMA_PUT, const void *)
DEFINE_TRANSFER(get, P2PRMA_GET, void *)

int p2prma_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length,
		      uint64_t add)
{
	const p2prma_op op = contiguous(P2PRMA_PUT, remote, offset, source, length, add);
	return try_post(queue, &op, SIGNALLING, ANY_SIZE)
		       ? 0
		       : post_contiguous(queue, P2PRMA_PUT, remote, offset, source, length, &add);
}

int p2prma_get_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length,
		      uint64_t add)
{
	return post_contiguous(queue, P2PRMA_GET, remote, offset, destination, length, &add);
}

static always_inline_ p2prma_op on_word(unsigned action, p2prma_remote *remote, size_t offset, uint64_t *operands,
					uint64_t *previous)
{
	return (p2prma_op){.action = action,
			   .type = P2PRMA_U64,
			   .remote = remote,
			   .offset = offset,
			   .count = 1,
			   .local = &operands[0],
			   .expected = &operands[1],
			   .previous = previous};
}

static never_inline int any_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add,
				      uint64_t *previous)
{
	uint64_t operands[] = {add, 0};
	const p2prma_op op = on_word(P2PRMA_ADD, remote, offset, operands, previous);
	return try_post(queue, &op, PLAIN, ANY_SIZE) ? 0 : post(queue, (p2prma_op[]){op}, PLAIN);
}

int p2prma_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous)
{
	uint64_t operands[] = {add, 0};
	const p2prma_op op = on_word(P2PRMA_ADD, remote, offset, operands, previous);
	return try_post(queue, &op, PLAIN, SMALL) ? 0 : any_fetch_add(queue, remote, offset, add, previous);
}

int p2prma_compare_swap(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t expected, uint64_t desired,
			uint64_t *previous)
{
	uint64_t operands[] = {desired, expected};
	const p2prma_op op = on_word(P2PRMA_COMPARE_SWAP, remote, offset, operands, previous);
	return try_post(queue, &op, PLAIN, ANY_SIZE) ? 0 : post(queue, (p2prma_op[]){op}, PLAIN);
}
