/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/express.h"

#include "origin/route.h"

static always_inline_ void aim(struct link *link, const struct target *target)
{
	if (likely(link->aim_key == target->key) && likely(link->aim_slot == target->slot))
		return;
	wire_word *out = (wire_word *)link->channel->out;
	out[0] = ACTION_AIM | (uint64_t)(link->aim_slot = target->slot) << 32;
	out[1] = link->aim_key = target->key;
	link->channel->out += AIM_SIZE;
}

/* The link's last record if the operation can share it, or else a spare one. NULL if there is no room. */
static always_inline_ struct operation *find_record(struct link *link, enum route route, size_t length, bool put)
{
	enum record_kind kind = put || route == ROUTE_MOVED ? RECORD_RUN : RECORD_GETS;
	unsigned action = put ? P2PRMA_PUT : P2PRMA_GET;
	struct operation *record = link->last;
	if (record && record->kind == kind && record->route == route && record->tile.action == action &&
	    (kind == RECORD_RUN || takes_get(record, length)))
		return record;
	if (unlikely(!link_has_room(link)) ||
	    (unlikely(!link->queue->spare_operations) && !operations_restock(link->queue)))
		return NULL;
	record = link->queue->spare_operations;
	record->cookie = NULL;
	record->status = 0;
	record->kind = kind;
	record->route = route;
	record->end_request = record->end_move = 0;
	record->tile.action = (uint8_t)action;
	record->tile.width = length;
	record->tile.rows = 0;
	return record;
}

static always_inline_ bool start_served(const struct run *run, const p2prma_remote *remote, size_t offset, char *local,
					size_t length, bool put)
{
	struct channel *channel = run->channel;
	if (rarely((remote->flags & HANDLE_SHARED) && run->link->hazard) ||
	    rarely(remote->length > SHORT_OFFSET_LIMIT) ||
	    !channel_reserve(channel, AIM_SIZE + short_size(length, put)))
		return false;
	aim(run->link, &remote->target);
	char *bytes = run_add_request(run, offset, local, length, put);
	if (put)
		channel_pack(channel, bytes, local, 0, length, 1);
	return true;
}

static always_inline_ bool start_moved(const struct run *run, const p2prma_remote *remote, size_t offset, char *local,
				       size_t length, bool put)
{
	struct link *link = run->link;
	struct channel *channel = run->channel;
	if (link->path != PATH_VERBS || length > P2PRMA_COPY_MAX ||
	    !channel->ops->move(channel, &remote->target, offset, local, length, !put))
		return false;
	traffic_add(run->traffic, 1, length);
	run->record->end_move = channel->moves_posted;
	run->record->request_after_moves = link->request_after_moves = link->requests;
	return true;
}

/* Beyond what may be held for batching, the loop must already know that it has to send. */
static always_inline_ size_t longest_short(const struct link *link)
{
	return link->push_soon ? MIN(SHORT_WIDTH_MAX, piece_limit(link->channel->chunk, P2PRMA_PUT)) : P2PRMA_COPY_MAX;
}

/* Posts the operation, and sets up the queue's run. False: it has to go the general way. */
static always_inline_ bool start_run(struct link *link, const p2prma_remote *remote, size_t offset, char *local,
				     size_t length, bool put)
{
	if (unlikely(!link || !link->express) || rarely(length > longest_short(link)))
		return false;
	enum route route = route_choose(link, remote, put ? P2PRMA_PUT : P2PRMA_GET, length, 1, false);
	struct run run = {
		.name = remote->serial + (route == ROUTE_SERVED ? RUN_SERVED_PUTS : RUN_MOVED_PUTS) + !put,
		.small_reach = small_reach(remote->length),
		.link = link,
		.channel = link->channel,
		.record = find_record(link, route, length, put),
		.traffic = &link->queue->counters.traffic[link->path][route],
	};
	if (unlikely(!run.record) ||
	    !(route == ROUTE_SERVED ? start_served : start_moved)(&run, remote, offset, local, length, put))
		return false;
	if (run.record != link->last)
		link_append(link);
	link->queue->run = run;
	return true;
}

static always_inline_ int express(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *local, size_t length,
				  bool put)
{
	uint32_t number = remote->peer->number;
	step_inside(queue);
	bool posted = false, parked = load_relaxed(&queue->parked);
	if (likely(length) && !rarely(!range_fits(offset, length, remote->length)) &&
	    !rarely(!(remote->flags & (put ? P2PRMA_WRITE : P2PRMA_READ))) && !rarely(number >= queue->link_count) &&
	    (parked || likely(lock_try(&queue->lock)))) {
		struct link *link = queue->links[number];
		posted = start_run(link, remote, offset, local, length, put);
		queue_announce(queue); /* A move may reap the failure of an earlier one. */
		if (!parked && posted && link->may_park)
			store_release(&queue->parked, true); /* Pairs with queue_unpark. */
		else if (!parked)
			queue_unlock(queue);
	}
	step_outside(queue);
	return posted ? 0 : queue_post_transfer(queue, remote, offset, local, length, put, NULL);
}

int express_put(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *source, size_t length)
{
	return express(queue, remote, offset, source, length, true);
}

int express_get(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *destination, size_t length)
{
	return express(queue, remote, offset, destination, length, false);
}
