/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The simple calls. They try the quickest way first, and only the last explains what is wrong with the arguments:
 * a mapped lane, with no lock; the queue's run; the express way, which starts a run; and queue_post.
 */
#include "origin/express.h"
#include "origin/lane.h"

/*
 * Each way is a function of its own that ends in a jump to the next, so that the quick ones save no register. This
 * makes put_WAY and get_WAY from transfer_WAY.
 */
#define SEPARATE(way, attributes)                                                                                      \
	static never_inline attributes int put_##way(p2prma_queue *queue, p2prma_remote *remote, size_t offset,        \
						     char *local, size_t length)                                       \
	{                                                                                                              \
		return transfer_##way(queue, remote, offset, local, length, true);                                     \
	}                                                                                                              \
	static never_inline attributes int get_##way(p2prma_queue *queue, p2prma_remote *remote, size_t offset,        \
						     char *local, size_t length)                                       \
	{                                                                                                              \
		return transfer_##way(queue, remote, offset, local, length, false);                                    \
	}

static always_inline_ int transfer_any(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *local,
				       size_t length, bool put)
{
	void *hazard = length <= DIRECT_PIECE_MAX ? lane_begin(queue, remote, offset, length, put, LANE_PLAIN) : NULL;
	if (!hazard)
		return (put ? express_put : express_get)(queue, remote, offset, local, length);
	char *at = p2prma_at_(remote, offset);
	copy_bytes(put ? at : local, put ? local : at, length);
	return p2prma_end_(queue, hazard, length, put);
}
SEPARATE(any, hot_entry)

/* A medium operation is in range if small ones at its start and here would be. */
static always_inline_ size_t last_small(size_t offset, size_t length)
{
	return offset + length - COPY_INLINE_MAX;
}

/* The caller has checked its start. */
static with_vectors always_inline_ int transfer_medium(p2prma_queue *queue, p2prma_remote *remote, size_t offset,
						       char *local, size_t length, bool put)
{
	bool fits = p2prma_reaches_small_(remote, last_small(offset, length), put);
	void *hazard = likely(fits) ? p2prma_begin_(queue, remote, LANE_PLAIN) : NULL;
	if (unlikely(!hazard))
		return (put ? put_any : get_any)(queue, remote, offset, local, length);
	char *at = p2prma_at_(remote, offset);
	copy_medium(put ? at : local, put ? local : at, length);
	return p2prma_end_(queue, hazard, length, put);
}
SEPARATE(medium, with_vectors hot_entry)

static with_vectors always_inline_ int transfer_medium_in_run(p2prma_queue *queue, p2prma_remote *remote, size_t offset,
							      char *local, size_t length, bool put)
{
	unsigned action = put ? ACTION_SHORT_PUT : ACTION_SHORT_GET;
	step_inside(queue);
	bool served = run_serves(&queue->run, run_continued(queue, remote, offset), action, length) &&
		      last_small(offset, length) < queue->run.small_reach;
	char *bytes = likely(served) ? run_add_request(&queue->run, action, offset, local, length) : NULL;
	if (put && served)
		copy_medium(bytes, local, length);
	step_outside(queue);
	return served ? 0 : (put ? put_any : get_any)(queue, remote, offset, local, length);
}
SEPARATE(medium_in_run, with_vectors hot_entry)

static never_inline int write_in_run(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *local,
				     size_t length)
{
	run_write(&queue->run, remote, offset, local, length);
	step_outside(queue);
	return 0;
}

static always_inline_ int transfer_in_run(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *local,
					  size_t length, bool put)
{
	if (rarely(length - 1 >= COPY_INLINE_MAX)) {
		/* A longer put may not be held for batching. */
		if (length && length <= P2PRMA_COPY_MAX && is_medium_copy(length))
			return (put ? put_medium_in_run : get_medium_in_run)(queue, remote, offset, local, length);
		return (put ? put_any : get_any)(queue, remote, offset, local, length);
	}
	unsigned action = put ? ACTION_SHORT_PUT : ACTION_SHORT_GET;
	step_inside(queue);
	uint64_t kind = run_continued(queue, remote, offset);
	if (put && kind == RUN_MOVED_PUTS && likely(queue->run.channel->small_writes))
		return write_in_run(queue, remote, offset, local, length);
	bool served = run_serves(&queue->run, kind, action, length);
	char *bytes = likely(served) ? run_add_request(&queue->run, action, offset, local, length) : NULL;
	if (put && served)
		copy_small(bytes, local, length);
	step_outside(queue);
	return served ? 0 : (put ? put_any : get_any)(queue, remote, offset, local, length);
}
SEPARATE(in_run, hot_entry)

static always_inline_ int transfer(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *local,
				   size_t length, bool put)
{
	if (rarely(!remote) || rarely(!queue) || rarely(!local))
		return queue_post_transfer(queue, remote, offset, local, length, put, NULL);
	if (rarely(!p2prma_reaches_small_(remote, offset, put)))
		return (put ? put_in_run : get_in_run)(queue, remote, offset, local, length);
	if (rarely(length > COPY_INLINE_MAX) && is_medium_copy(length))
		return (put ? put_medium : get_medium)(queue, remote, offset, local, length);
	void *hazard = rarely(length > COPY_INLINE_MAX) ? NULL : p2prma_begin_(queue, remote, LANE_PLAIN);
	if (unlikely(!hazard))
		return (put ? put_any : get_any)(queue, remote, offset, local, length);
	char *at = p2prma_at_(remote, offset);
	copy_small(put ? at : local, put ? local : at, length);
	return p2prma_end_(queue, hazard, length, put);
}

hot_entry int p2prma_put(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length)
{
	return transfer(queue, remote, offset, (char *)source, length, true);
}

hot_entry int p2prma_get(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length)
{
	return transfer(queue, remote, offset, destination, length, false);
}

static always_inline_ int transfer_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *local,
					  size_t length, bool put, uint64_t add)
{
	bool is_sound = queue && remote && (local || !length) && length <= DIRECT_PIECE_MAX;
	void *hazard = is_sound ? lane_begin(queue, remote, offset, length, put, LANE_ORDERED) : NULL;
	if (!hazard && is_sound && put && express_put_signal(queue, remote, offset, local, length, add))
		return 0;
	if (!hazard)
		return queue_post_transfer(queue, remote, offset, local, length, put, &add);
	char *at = p2prma_at_(remote, offset);
	if (local)
		copy_for_signal(put ? at : local, put ? local : at, length);
	prefetch_for_write(&remote->slot->signal); /* Or its line would be asked for only once the data's had come. */
	slot_signal(remote->slot, add);		   /* A locked instruction, which drains the stores. */
	return p2prma_end_(queue, hazard, length, false);
}

int p2prma_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length,
		      uint64_t add)
{
	return transfer_signal(queue, remote, offset, (char *)source, length, true, add);
}

int p2prma_get_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length,
		      uint64_t add)
{
	return transfer_signal(queue, remote, offset, destination, length, false, add);
}

static always_inline_ bool is_aligned_word(const p2prma_queue *queue, const p2prma_remote *remote, size_t offset)
{
	return !rarely(!queue) && !rarely(!remote) && !rarely((remote->target.address + offset) % sizeof(uint64_t));
}

static never_inline int post_atomic(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t operand,
				    const uint64_t *expected, uint64_t *previous)
{
	if (!expected && previous && is_aligned_word(queue, remote, offset) &&
	    express_fetch_add(queue, remote, offset, operand, previous))
		return 0;
	p2prma_op op = {
		.action = expected ? P2PRMA_COMPARE_SWAP : P2PRMA_ADD,
		.type = P2PRMA_U64,
		.remote = remote,
		.offset = offset,
		.count = 1,
		.local = &operand,
		.expected = expected,
		.previous = previous,
	};
	return queue_post(queue, &op, false);
}

static always_inline_ void *begin_on_word(p2prma_queue *queue, p2prma_remote *remote, size_t offset, bool fetches)
{
	if (!is_aligned_word(queue, remote, offset) || (rarely(!(remote->flags & P2PRMA_READ)) && fetches))
		return NULL;
	return likely(p2prma_reaches_small_(remote, offset, true))
		       ? p2prma_begin_(queue, remote, LANE_PLAIN)
		       : lane_begin(queue, remote, offset, sizeof(uint64_t), true, LANE_PLAIN);
}

hot_entry int p2prma_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add,
			       uint64_t *previous)
{
	void *hazard = begin_on_word(queue, remote, offset, previous);
	if (unlikely(!hazard))
		return post_atomic(queue, remote, offset, add, NULL, previous);
	uint64_t old = atomic_fetch_add((_Atomic uint64_t *)p2prma_at_(remote, offset), add);
	if (likely(previous))
		*previous = old;
	return p2prma_end_(queue, hazard, sizeof(old), false);
}

int p2prma_compare_swap(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t expected, uint64_t desired,
			uint64_t *previous)
{
	void *hazard = begin_on_word(queue, remote, offset, previous);
	if (unlikely(!hazard))
		return post_atomic(queue, remote, offset, desired, &(uint64_t){expected}, previous);
	atomic_compare_exchange_strong((_Atomic uint64_t *)p2prma_at_(remote, offset), &expected, desired);
	if (previous)
		*previous = expected;
	return p2prma_end_(queue, hazard, sizeof(expected), false);
}
