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

/* An operation, as its caller gave it. */
struct transfer {
	unsigned action; /* Its short request's. */
	p2prma_remote *remote;
	size_t offset;
	char *local;
	size_t length;
	uint64_t add; /* To the signal, or the word. */
};

static always_inline_ bool is_put(const struct transfer *transfer)
{
	return !short_fetches(transfer->action);
}

static always_inline_ bool signals(const struct transfer *transfer)
{
	return transfer->action == ACTION_SHORT_SIGNAL;
}

static always_inline_ bool start_served(const struct run *run, const struct transfer *transfer)
{
	const p2prma_remote *remote = transfer->remote;
	unsigned action = transfer->action;
	if (rarely((remote->flags & HANDLE_SHARED) && run->link->hazard) ||
	    rarely(remote->length > SHORT_OFFSET_LIMIT) ||
	    !channel_reserve(run->channel, AIM_SIZE + short_size(action, transfer->length)))
		return false;
	aim(run->link, &remote->target);
	char *rest = run_add_request(run, action, transfer->offset, transfer->local, transfer->length);
	if (action == ACTION_SHORT_SIGNAL || action == ACTION_SHORT_FETCH_ADD)
		rest = mempcpy(rest, &transfer->add, sizeof(transfer->add));
	if (is_put(transfer))
		channel_pack(run->channel, rest, transfer->local, 0, transfer->length, 1);
	return true;
}

static always_inline_ bool start_moved(const struct run *run, const struct transfer *transfer)
{
	struct link *link = run->link;
	struct channel *channel = run->channel;
	if (signals(transfer) || link->path != PATH_VERBS || transfer->length > P2PRMA_COPY_MAX ||
	    !channel->ops->move(channel, &transfer->remote->target, transfer->offset, transfer->local, transfer->length,
				!is_put(transfer)))
		return false;
	traffic_add(run->traffic, 1, transfer->length);
	run->record->end_move = channel->moves_posted;
	run->record->request_after_moves = link->request_after_moves = link->requests;
	return true;
}

static always_inline_ bool link_takes(const struct link *link, const struct transfer *transfer)
{
	if (unlikely(!link || !link->express))
		return false;
	if (signals(transfer) && (rarely(link->failures != link->failures_reported) || rarely(link->forgive_due)))
		return false;
	return likely(transfer->length <= P2PRMA_COPY_MAX) ||
	       transfer->length <= piece_limit(link->channel->chunk, P2PRMA_PUT);
}

static always_inline_ unsigned public_action(const struct transfer *transfer)
{
	return transfer->action == ACTION_SHORT_FETCH_ADD ? P2PRMA_ADD : is_put(transfer) ? P2PRMA_PUT : P2PRMA_GET;
}

/* Posts the transfer, and sets up the queue's run. False: it has to go the general way. */
static always_inline_ bool start_run(struct link *link, const struct transfer *transfer)
{
	if (!link_takes(link, transfer))
		return false;
	const p2prma_remote *remote = transfer->remote;
	enum route route = route_choose(link, remote, public_action(transfer), transfer->length, 1, signals(transfer));
	struct run run = {
		.name = remote->serial + (route == ROUTE_SERVED ? RUN_SERVED_PUTS : RUN_MOVED_PUTS) + !is_put(transfer),
		.small_reach = small_reach(remote->length),
		.link = link,
		.channel = link->channel,
		.record = find_record(link, route, transfer->length, is_put(transfer)),
		.traffic = &link->queue->counters.traffic[link->path][route],
	};
	if (unlikely(!run.record) ||
	    !(route == ROUTE_SERVED ? start_served(&run, transfer) : start_moved(&run, transfer)))
		return false;
	if (run.record != link->last)
		link_append(link);
	link->queue->run = run;
	return true;
}

/* Whether it is short and plainly right, and the queue has a place for its link. */
static always_inline_ bool is_plain(const p2prma_queue *queue, const struct transfer *transfer)
{
	const p2prma_remote *remote = transfer->remote;
	return !rarely(transfer->length - 1 >= SHORT_WIDTH_MAX) &&
	       !rarely(!range_fits(transfer->offset, transfer->length, remote->length)) &&
	       !rarely(action_rights(public_action(transfer), !is_put(transfer)) & ~remote->flags) &&
	       !rarely(remote->peer->number >= queue->link_count);
}

/* For one that may not be held for batching. Telling the loop takes its lock, so this has to have the queue's own. */
static always_inline_ bool post_and_attend(p2prma_queue *queue, const struct transfer *transfer)
{
	queue_lock(queue);
	struct link *link = queue->links[transfer->remote->peer->number];
	bool posted = start_run(link, transfer), large = transfer->length > P2PRMA_COPY_MAX;
	if (posted) {
		link->push_soon |= large;
		link->push_due |= signals(transfer);
		if (signals(transfer) && large) /* The caller will want its source back. */
			link_settle(link);
		link_set_going(link);
	}
	queue_publish(queue);
	return posted;
}

static always_inline_ bool express(p2prma_queue *queue, struct transfer transfer)
{
	if (!is_plain(queue, &transfer))
		return false;
	if (signals(&transfer))
		return post_and_attend(queue, &transfer);
	step_inside(queue);
	bool posted = false, needs_loop = false, parked = load_relaxed(&queue->parked);
	if (parked || likely(lock_try(&queue->lock))) {
		struct link *link = queue->links[transfer.remote->peer->number];
		needs_loop = transfer.length > P2PRMA_COPY_MAX && link && !link->push_soon;
		posted = !needs_loop && start_run(link, &transfer);
		queue_announce(queue); /* A move may reap the failure of an earlier one. */
		if (!parked && posted && link->may_park)
			store_release(&queue->parked, true); /* Pairs with queue_unpark. */
		else if (!parked)
			queue_unlock(queue);
	}
	step_outside(queue);
	return needs_loop ? post_and_attend(queue, &transfer) : posted;
}

int express_put(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *source, size_t length)
{
	if (express(queue, (struct transfer){ACTION_SHORT_PUT, remote, offset, source, length, 0}))
		return 0;
	return queue_post_transfer(queue, remote, offset, source, length, true, NULL);
}

int express_get(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *destination, size_t length)
{
	if (express(queue, (struct transfer){ACTION_SHORT_GET, remote, offset, destination, length, 0}))
		return 0;
	return queue_post_transfer(queue, remote, offset, destination, length, false, NULL);
}

bool express_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, char *source, size_t length,
			uint64_t add)
{
	return express(queue, (struct transfer){ACTION_SHORT_SIGNAL, remote, offset, source, length, add});
}

bool express_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous)
{
	return express(queue,
		       (struct transfer){ACTION_SHORT_FETCH_ADD, remote, offset, (char *)previous, sizeof(add), add});
}
