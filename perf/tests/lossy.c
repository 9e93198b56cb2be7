/* SPDX-License-Identifier: BSD-3-Clause */
/* Stands between the tool and the library, and spoils operations of one odd size without reporting a failure. */
#include <p2prma.h>

constexpr int SPOILT_SIZE = 200;

#define WRAPPED(name)                                                                                                  \
	typeof(name) __real_##name, __wrap_##name;                                                                     \
	int __wrap_##name

static size_t cut(size_t length)
{
	return length - (length == SPOILT_SIZE);
}

WRAPPED(p2prma_put)(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length)
{
	return __real_p2prma_put(queue, remote, offset, source, cut(length));
}

WRAPPED(p2prma_get)(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length)
{
	return __real_p2prma_get(queue, remote, offset, destination, cut(length));
}

WRAPPED(p2prma_put_signal)
(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length, uint64_t add)
{
	return __real_p2prma_put_signal(queue, remote, offset, source, cut(length), add);
}

/* The tool's own claim on its server is at another offset. */
WRAPPED(p2prma_fetch_add)(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous)
{
	return __real_p2prma_fetch_add(queue, remote, offset, offset == 0 ? add + 1 : add, previous);
}

WRAPPED(p2prma_submit)(p2prma_queue *queue, const p2prma_op *ops, size_t)
{
	p2prma_op op = ops[0];
	const size_t element = op.type == P2PRMA_U64 ? sizeof(uint64_t) : 1;

	op.count = cut(op.count * element) / element;
	/* The array has to outlast this call, so it is spoilt in place. */
	if (op.pieces)
		((p2prma_piece *)op.pieces)->count = cut(op.pieces->count);
	op.notice_length = cut(op.notice_length);
	return __real_p2prma_submit(queue, &op, 1);
}
