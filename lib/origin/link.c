/* SPDX-License-Identifier: BSD-3-Clause */
/* A link's life: connecting, stepping, failing, and its place in the loop. */
#include "origin/queue.h"

#include <sched.h>
#include <stdlib.h>

static struct link *link_of(struct source *source)
{
	return container_of(source, struct link, source);
}

static struct loop *loop_of(const struct link *link)
{
	return &link->queue->origin->host->loop;
}

static struct channel *any_channel(const struct link *link)
{
	return link->channel ?: link->dial.channel;
}

/* Fails all that has not finished, for the reason in last_cause(). The next operation connects again. */
static void link_fail(struct link *link, int status)
{
	link_note_fault(link, status);
	stage_close(&link->sending_stage, false);
	stage_close(&link->receiving_stage, false);
	link_return_loans(link, true);
	link_retire(link, false);
	bool unissued = false;
	for (struct operation *operation = link->first; operation; operation = operation->next) {
		unissued |= operation == link->unissued;
		if (unissued)
			operation_unkeep(link->queue, operation);
		/* One that went direct has finished, even if it is behind one that has not. */
		if (unissued || operation->end_request || operation->end_move)
			operation_fail(link, operation, status);
	}
	link->unissued = NULL;
	link_retire(link, true);
	struct channel *channel = any_channel(link);
	link->channel = link->dial.channel = NULL;
	link->dialing = link->push_due = link->push_soon = link->forgive_due = false;
	link->requests = link->acknowledged = link->answer_expected = link->request_after_moves = 0;
	link->receive_left = link->aim_key = 0;
	link->credits = P2PRMA_INBOX_DEPTH;
	link->hazard = NULL;
	link_review(link);
	if (channel)
		channel->ops->disconnect(channel);
}

void link_dial(struct link *link)
{
	if (link->channel || link->dialing)
		return;
	dial_start(&link->dial, link->peer);
	link->dialing = true;
	link->last_fault = 0;
}

static bool go_on_dialing(struct link *link)
{
	struct dial *dial = &link->dial;
	unsigned attempts = dial->attempts;
	bool reached = dial->channel && dial->channel->reached;
	int status = dial_step(dial, link->peer, &link->source, &link->queue->counters);
	if (status == -EAGAIN)
		return attempts != dial->attempts || reached != dial->channel->reached;
	if (status) {
		link_fail(link, status);
		return true;
	}
	struct channel *channel = link->channel = dial->channel;
	dial->channel = NULL;
	link->dialing = false;
	link->path = channel->ops->id;
	channel->move_failed = link_move_failed;
	link->hazard = peer_accept_grant(link->peer, &channel->grant);
	link->owner_polling = link->hazard ? &link->peer->header->polling : NULL;
	link->may_park = link->hazard || hazards_enable();
	link->same_pids = channel->grant.same_pids;
	count_event(&link->queue->counters, CONNECTIONS_MADE, 1);
	return true;
}

bool link_step(struct link *link)
{
	bool worked = false;
	if (unlikely(link->dialing)) {
		worked = go_on_dialing(link);
		/* What it was armed for has changed. */
		if (worked && !load_relaxed(&link->source.hot))
			loop_heat(loop_of(link), &link->source);
	}
	if (link->channel) {
		if (link_is_recalled(link))
			link_return_loans(link, false);
		if (link->push_due || link->push_soon)
			worked |= link_push(link);
		int status = link_receive(link);
		if (status < 0) {
			cause_set("%s was lost, and with it the outcome of what was under way: %s",
				  link->path == PATH_SHM ? "the process" : "the connection", last_cause());
			link_fail(link, status);
		}
		worked |= status;
		worked |= link->first && link_retire(link, false);
	}
	link_review(link);
	if (worked)
		store_relaxed(&link->source.active, true);
	return worked;
}

void link_attend(struct link *link, bool polling)
{
	link_review(link);
	if (likely(load_relaxed(&link->source.hot)) || !(polling || link->push_due || link->push_soon || link->dialing))
		return;
	if (link->channel)
		link->channel->ops->arm(link->channel, 0);
	loop_heat(loop_of(link), &link->source);
}

/* Ends the loop's turn with the queue. */
static void leave(p2prma_queue *queue, bool worked)
{
	bool woke = worked && waitpoint_wake(&queue->waitpoint);
	struct loop *loop = &queue->origin->host->loop;
	loop_note_wake(loop, queue_publish(queue) || woke);
}

/* Taking a parked lock interrupts the user, so it is only done if `needed`. */
static bool try_enter(p2prma_queue *queue, bool needed)
{
	if (!needed || !queue_unpark(queue))
		return !lock_is_held(&queue->lock) && lock_try(&queue->lock);
	barrier_in_process(); /* Pairs with the compiler barrier in step_inside. */
	while (load_acquire(&queue->inside))
		sched_yield();
	return true;
}

static bool link_poll(struct source *source, bool thorough)
{
	struct link *link = link_of(source);
	p2prma_queue *queue = link->queue;
	/* Another thread's queue is seldom touched, and one whose user is polling it needs no help. */
	bool recalled = link_is_recalled(link), needed = recalled || load_relaxed(&link->needs_polling);
	bool mine =
		needed && !load_relaxed(&queue->waiting) && pthread_equal(load_relaxed(&queue->user), pthread_self());
	if (!(thorough || mine || recalled) || !try_enter(queue, needed))
		return false;
	bool worked = link_step(link);
	leave(queue, worked);
	return worked;
}

static void link_rest(struct source *source)
{
	struct link *link = link_of(source);
	if (!try_enter(link->queue, true))
		return;
	struct channel *channel = any_channel(link);
	bool needs_room = link->channel ? link->push_due : channel && !channel->reached;
	if (channel)
		channel->ops->arm(channel, ARM_INPUT | (needs_room ? ARM_ROOM : 0));
	bool worked = link_step(link) || (link->push_due && link->channel && !needs_room);
	if (!worked)
		loop_cool(loop_of(link), source);
	else if (link->channel)
		link->channel->ops->arm(link->channel, 0);
	leave(link->queue, worked);
}

static void link_tend(struct source *source, uint64_t now)
{
	struct link *link = link_of(source);
	p2prma_queue *queue = link->queue;
	if (!try_enter(queue, true))
		return;
	if (link->channel)
		link->channel->ops->tend(link->channel, now, link->first);
	else if (link->dialing)
		loop_heat(loop_of(link), source); /* Its attempts have deadlines. */
	else if (!link->awaited && link->failures == link->failures_reported)
		link_close(link);
	leave(queue, false);
}

static bool make_place(p2prma_queue *queue, uint32_t number)
{
	uint32_t count = MAX(2 * queue->link_count, number + 4);
	struct link **grown = reallocarray(queue->links, count, sizeof(void *));
	if (!grown)
		return false;
	while (queue->link_count < count)
		grown[queue->link_count++] = NULL;
	queue->links = grown;
	return true;
}

struct link *link_for(p2prma_queue *queue, struct peer *peer)
{
	static const struct source_handlers handlers = {link_poll, link_rest, link_tend};
	if (peer->number >= queue->link_count && !make_place(queue, peer->number))
		return NULL;
	struct link *link = queue->links[peer->number];
	if (link || !(link = calloc(1, sizeof(*link))))
		return link;
	peer_hold(peer);
	link->queue = queue;
	link->peer = peer;
	link->credits = P2PRMA_INBOX_DEPTH;
	loop_add(loop_of(link), &link->source, &handlers);
	return queue->links[peer->number] = link;
}

void link_close(struct link *link)
{
	if (link->channel || link->dialing)
		link_fail(link, fault(ECANCELED, "the queue was closed"));
	if (link->failures != link->failures_reported)
		LIST_REMOVE(link, in_failed);
	link->queue->links[link->peer->number] = NULL;
	loop_remove(loop_of(link), &link->source);
	peer_release(link->peer);
	free(link);
}
