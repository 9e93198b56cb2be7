/* SPDX-License-Identifier: BSD-3-Clause */
/* The rest of the pipeline: whatever needs room, a transfer or an explanation. */
#include "origin/post.h"

#include "origin/issue.h"
#include "origin/list.h"

#include <stdlib.h>

/* Unasked, an owner acknowledges nothing, so ask before the pending entries pile up. */
constexpr unsigned AWAIT_EVERY = 256;

static bool grow_pending(struct link *link)
{
	size_t capacity = MAX(2 * link->capacity, 16);
	struct pending *grown = malloc(capacity * sizeof(*grown));
	if (!grown)
		return false;
	for (uint64_t number = link->retired; number < link->appended; number++)
		grown[number % capacity] = *pending_at(link, number);
	free(link->pending);
	link->pending = grown;
	link->capacity = capacity;
	return true;
}

/* Returns 0, or a fault. With `wants_news`, the queue's descriptor will tell when -EAGAIN has passed. */
static int make_room(p2prma_queue *queue, struct link *link, const struct operation *operation, bool wants_news)
{
	if (is_too_full_for(queue, operation)) {
		queue->wants_room = true;
		return fault(EAGAIN, "the queue is full; poll its completions");
	}
	if (!link_has_room(link) || lacks_credit(link, operation)) {
		link_step(link);
		queue_retire(queue, link);
	}
	if (!link_has_room(link)) {
		link->wants_room |= wants_news;
		link_await_end(link, false);
		link_step(link);
		return fault(EAGAIN, "the queue is full; poll it, and submit again");
	}
	if (lacks_credit(link, operation)) {
		link->wants_credit = notice_credits(operation->notice_length);
		return fault(EAGAIN, "the owner's inbox is full, until it receives its notices");
	}
	return link->appended - link->retired < link->capacity || grow_pending(link) ? 0
										     : fault(ENOMEM, "out of memory");
}

never_inline bool post_direct(p2prma_queue *queue, struct link *link, struct operation *operation, enum route route)
{
	if (!link->hazard)
		return emit_move(link, operation);
	p2prma_remote *remote = operation->remote;
	size_t bytes = tile_bytes(&operation->tile);
	bool by_request = operation->notice_length || (operation->signals && link->acknowledged != link->requests);
	if (bytes > STEP_BYTES || involves_gpu(operation) || !link_has_reached(link, link->fence) ||
	    (by_request && !channel_reserve(link->channel, RECORD_OVERHEAD + operation->notice_length)) ||
	    direct_run(link->hazard, remote, operation->offset, &operation->tile,
		       route == ROUTE_MAPPED ? remote->mapped_base : nullptr, by_request ? 0 : operation->signal_add))
		return false;
	traffic_add(&link->counters.traffic[PATH_SHM][route], 1, bytes);
	link->kernel_copies += route == ROUTE_MOVED && bytes < KERNEL_COPY_MIN;
	queue->stores_buffered = true;
	queue->copied |= route == ROUTE_MOVED;
	if (by_request) {
		operation->tile = (struct tile){.action = P2PRMA_PUT, .rows = 1};
		unsigned flags = link_flags(link, &remote->target) | (operation->signals ? REQUEST_ANSWER : 0);
		track(link, operation, ROUTE_SERVED, (struct mark){.requests = link->requests + 1});
		emit_request(link, operation, &operation->tile,
			     request_for(operation, &operation->tile, 0, true, flags));
	} else if (operation->cookie) {
		queue_complete(queue, (struct completion){.cookie = operation->cookie});
	}
	return true;
}

/* Under the link's lock: posts any operation. Returns 0 or a fault. */
static int post_transfer(p2prma_queue *queue, struct link *link, const struct operation *operation,
			 const struct list *list, struct post_mode mode)
{
	int status = make_room(queue, link, operation, !mode.waits);
	/* An array's operations must not each take a step through what earlier calls have left. */
	size_t budget = mode.waits ? SIZE_MAX : mode.prompt || STAILQ_EMPTY(&link->backlog) ? STEP_BYTES : 0;
	if (status || (!list && post_at_once(queue, link, operation)) || (status = link_enqueue(link, operation, list)))
		return status;
	if ((link->appended - link->retired) % AWAIT_EVERY == 0)
		link_await_end(link, false);
	queue->stores_buffered = queue->copied = true;
	link_dial(link);
	if (link->channel)
		link_issue(link, budget);
	else
		link_step(link);
	return 0;
}

static bool has_room(p2prma_queue *, void *argument)
{
	struct link *link = argument;
	return link_has_room(link); /* Only this thread changes that. */
}

/* Runs a list that needs no lock, if nothing can refuse its end. Returns whether only that is left. */
static bool run_list_unlocked(p2prma_queue *queue, const struct operation *operation, struct list *list)
{
	if (!list->in_reach || !operation->in_reach || operation->notice_length || list->bytes > STEP_BYTES ||
	    queue->cookies == P2PRMA_QUEUE_DEPTH)
		return false;
	struct link *link = link_enter(&queue->table, queue->table.unlocked_places, operation->remote, MAPPING);
	/* Pairs with the stores in review. */
	_Atomic uint64_t *hazard = link ? load_acquire(&link->maps[operation->signals]) : nullptr;
	if (hazard && link_has_room(link))
		queue->stores_buffered |= list_run_mapped(list, link, hazard, STEP_BYTES) != 0;
	link_leave(&queue->table);
	return list->sending.piece == list->end;
}

int post(p2prma_queue *queue, const p2prma_op *op, struct post_mode mode)
{
	struct operation operation;
	struct list checked, *list = op->pieces || op->piece_count ? &checked : nullptr;
	int status = queue ? host_check(queue->origin->host) : fail(EINVAL, "the queue is NULL");
	status = status
			 ?: list ? check_list(queue->owner, op, &operation, list)
				 : check(queue->owner, op, mode.signals, &operation, true);
	if (!status && list && run_list_unlocked(queue, &operation, list))
		list = nullptr;
	if (status || (!list && post_unlocked(queue, &operation, is_prompt(&operation, mode), ANY_SIZE)))
		return status;
	struct link *link = link_find(&queue->table, op->remote);
	status = link ? 0 : fail(ENOMEM, "out of memory");
	while (link) {
		link_lock(link);
		status = post_transfer(queue, link, &operation, list, mode);
		bool again = status == -EAGAIN && mode.waits;
		if (!again)
			surface(status);
		queue->cookies += !status && operation.cookie;
		end_post(queue, link, !status, is_prompt(&operation, mode));
		if (likely(!again))
			break;
		queue_wait(queue, has_room, link, -1);
	}
	link_leave(&queue->table);
	queue->refused |= status == -EAGAIN;
	queue_announce(queue);
	return status;
}
