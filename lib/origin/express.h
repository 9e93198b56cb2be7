/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Short puts and gets that are not mapped go straight into the channel, and share records. The first of a run makes
 * every check, and parks the queue's lock. While it stays parked the link can't change, so the rest only have to fit.
 */
#pragma once

#include "origin/queue.h"

/* No pointer is NULL. What can't start a run goes on to queue_post. */
int express_put(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *source, size_t length);
int express_get(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *destination, size_t length);

/* These return whether it was posted. The word is aligned. */
bool express_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *source, size_t length,
			uint64_t add);
bool express_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous);

enum run_kind { RUN_SERVED_PUTS, RUN_SERVED_GETS, RUN_MOVED_PUTS, RUN_MOVED_GETS };

static always_inline_ void step_inside(p2prma_queue *queue)
{
	store_relaxed(&queue->inside, true);
	atomic_signal_fence(memory_order_seq_cst); /* Pairs with the barrier in try_enter. */
}

static always_inline_ void step_outside(p2prma_queue *queue)
{
	store_release(&queue->inside, false); /* Pairs with the load in try_enter. */
}

static always_inline_ bool takes_get(const struct operation *record, size_t length)
{
	return !rarely(record->tile.width != length) && !rarely(record->tile.rows == RUN_GETS_MAX);
}

/* Into reserved room. Returns where what follows its word goes. */
static always_inline_ char *run_add_request(const struct run *run, unsigned action, size_t offset, char *local,
					    size_t length)
{
	struct link *link = run->link;
	struct operation *record = run->record;
	char *out = run->channel->out;
	run->channel->out = out + short_size(action, length);
	record->end_request = ++link->requests;
	if (short_fetches(action)) {
		link->answer_expected = link->requests;
		record->destinations[record->tile.rows++] = local;
	}
	traffic_add(run->traffic, 1, length);
	*(wire_word *)out = short_request(action, offset, length);
	return out + sizeof(wire_word);
}

/*
 * Between step_inside and step_outside: the kind of run that an operation at that offset continues, or something else
 * if none. It may be 1 to COPY_INLINE_MAX bytes long.
 */
static always_inline_ uint64_t run_continued(const p2prma_queue *queue, const p2prma_remote *remote, size_t offset)
{
	if (rarely(!load_relaxed(&queue->parked)) || rarely(offset >= queue->run.small_reach))
		return UINT64_MAX;
	return queue->run.name - remote->serial;
}

/* Whether run_add_request may follow. */
static always_inline_ bool run_serves(const struct run *run, uint64_t kind, unsigned action, size_t length)
{
	bool put = action == ACTION_SHORT_PUT;
	return kind == (put ? RUN_SERVED_PUTS : RUN_SERVED_GETS) &&
	       !rarely(channel_room(run->channel) < short_size(action, length)) &&
	       (put || takes_get(run->record, length));
}

/* Needs the channel to have `small_writes`. */
static always_inline_ void run_write(const struct run *run, const p2prma_remote *remote, size_t offset,
				     const char *source, size_t length)
{
	struct channel *channel = run->channel;
	traffic_add(run->traffic, 1, length);
	run->record->end_move = ++channel->moves_posted;
	channel->ops->write_small(channel, &remote->target, offset, source, length);
}
