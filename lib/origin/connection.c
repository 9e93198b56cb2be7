/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/connection.h"

#include "origin/attach.h"
#include "origin/emit.h"
#include "origin/failure.h"
#include "origin/gpu_mapping.h"
#include "origin/issue.h"
#include "origin/reply.h"
#include "progress/wait.h"

#include <sched.h>
#include <stdlib.h>

/* What the user had begun to do with the link before it could see the caller's changes. Above LOCKING: nothing. */
static uintptr_t current_use(const struct link *link)
{
	return atomic_load(&link->table->use) - (uintptr_t)link->peer; /* Pairs with link_leave. */
}

static void await_user(const struct link *link, enum link_use use)
{
	barrier_in_process(); /* Pairs with the compiler barrier in link_enter. */
	while (current_use(link) == use)
		sched_yield();
}

static void forget_connection(struct link *link)
{
	link->channel = link->dial.channel = nullptr;
	link->hazard = nullptr;
	link->dialing = link->blocked = link->report_due = false;
	link->requests = link->acknowledged = FIRST_REQUEST;
	link->asked = (struct mark){.requests = FIRST_REQUEST};
	link->untracked = link->transfers_end = link->last_write = link->awaited = link->fence = (struct mark){};
	link->key = link->receive_left = link->held_since = 0;
	link->credits = P2PRMA_INBOX_DEPTH;
}

void link_disconnect(struct link *link, int status)
{
	defer_cancellation();
	if (link->dial_awaited)
		failure_set(link, &link->dial_failure, status);
	stage_close(&link->sending_stage, false);
	stage_close(&link->receiving_stage, false);
	while (!STAILQ_EMPTY(&link->backlog))
		link_dequeue(link);
	for (uint64_t number = link->retired; number < link->appended; number++) {
		struct pending *pending = pending_at(link, number);
		if (!link_has_reached(link, pending->end))
			operation_fail(link, pending, status);
		pending->end = (struct mark){};
		if (pending->transfer)
			pending->transfer->end = pending->end;
	}
	bool writes_covered = link->acknowledged > link->last_write.requests;
	if (!link_has_reached(link,
			      (struct mark){link->untracked.requests, writes_covered ? 0 : link->untracked.moves}))
		operation_fail(link, nullptr, status);
	if (link->gpu_mappings)
		link_unmap_gpu_memory(link, true);
	if (link->hazard) {
		store_relaxed(&link->maps[false], nullptr);
		store_relaxed(&link->maps[true], nullptr);
		if (status != -ECANCELED) /* Only the user closes a link. */
			await_user(link, MAPPING);
		peer_leave_store(link->peer);
	}
	dial_end_retry(&link->dial);
	struct channel *channel = link->channel ?: link->dial.channel;
	forget_connection(link);
	if (channel) {
		atomic_fetch_add(&link->table->generation, 1);
		channel->ops->disconnect(channel);
	}
}

static bool send_absence(struct link *link)
{
	return emit_control(link, (struct request){.action = ACTION_PRESENCE}) &&
	       link->channel->ops->send(link->channel);
}

void link_say_farewell(struct link *link, bool may_return)
{
	struct channel *channel = link->channel;
	if (!channel || channel->broken || !link->peer->contact.wants_departures)
		return;
	defer_cancellation();
	/* A record could wait behind others for an owner that has stopped, or be overtaken by the next hello. */
	if (may_return || !link_is_idle(link) || !send_absence(link))
		return dial_farewell(&link->dial, channel->host, link->source, &link->counters);
	/* The kernel sends what a closed socket has left, but a NIC does not. */
	for (uint64_t end = clock_now() + FAREWELL_PATIENCE; link->path == PATH_VERBS && link_receive(link) >= 0 &&
							     !channel->ops->drained(channel) && clock_now() < end;)
		sched_yield();
}

void link_dial(struct link *link)
{
	if (link->channel || link->dialing)
		return;
	defer_cancellation();
	dial_start(&link->dial, link->peer, link->table->number, atomic_load(&link->table->generation));
	link->dialing = true;
}

static bool go_on_dialing(struct link *link)
{
	defer_cancellation();
	struct dial *dial = &link->dial;
	unsigned attempts = dial->attempts;
	bool reached = dial->channel && dial->channel->reached;
	int status = dial_step(dial, link->peer, link->source, &link->counters);
	if (status == -EAGAIN && attempts == dial->attempts && reached == dial->channel->reached)
		return false;
	loop_heat(link_loop(link), link->source, true); /* It is not armed for what it needs next. */
	if (status == -EAGAIN)
		return true;
	if (status) {
		link_disconnect(link, status);
		return true;
	}
	struct channel *channel = link->channel = dial->channel;
	dial->channel = nullptr;
	link->dialing = false;
	link->path = channel->ops->id;
	channel->move_failed = link_move_failed;
	link->hazard = peer_accept_grant(link->peer, &channel->grant);
	link->rerouted_flags =
		HANDLE_GPU | (link->hazard ? HANDLE_SHARED : 0) | (link->path == PATH_VERBS ? HANDLE_PINNED : 0);
	if ((link->presence_due = dial->contact.wants_departures))
		link_send(link);
	link->posts_sent = link->burst_start = link_posts(link);
	count_event(&link->counters, CONNECTIONS_MADE, 1);
	return true;
}

/* After a fall to tcp. Two connections have no order between them, so the old one must have nothing under way. */
static bool return_to_verbs(struct link *link)
{
	if (!link_is_idle(link) || link->failures != link->failures_reported || link->dial_awaited ||
	    load_relaxed(&link->writer))
		return false;
	struct dial dial = *link->dial.retry;
	if (dial.contact.wants_departures && !send_absence(link))
		return false;
	link->dial.retry->channel = nullptr;
	link_disconnect(link, 0);
	link->dial = dial;
	link->dialing = true;
	return go_on_dialing(link);
}

bool link_step(struct link *link)
{
	bool worked = unlikely(link->dialing) && go_on_dialing(link);
	if (unlikely(!link->channel))
		return worked;
	if (unlikely(link->gpu_mappings))
		link_unmap_gpu_memory(link, false);
	uint64_t moves_done = link->channel->moves_done;
	if (!STAILQ_EMPTY(&link->backlog))
		worked |= link_issue(link, STEP_BYTES);
	if (link_must_send(link)) {
		burst_send(link);
		worked |= !link->blocked;
	}
	int status = link_receive(link);
	worked |= link->channel->moves_done != moves_done;
	if (unlikely(status < 0)) {
		cause_set("%s was lost, and with it the outcome of what was under way: %s",
			  link->path == PATH_SHM ? "the process" : "the connection", last_cause());
		link_disconnect(link, status);
	} else if (unlikely(link->dial.retry_connected)) {
		worked |= return_to_verbs(link);
	}
	if (worked || status)
		source_note_work(link->source);
	return worked || status;
}

static bool has_completion(struct link *link)
{
	for (link->announced = MAX(link->announced, link->retired); link->announced < link->appended;
	     link->announced++) {
		const struct pending *pending = pending_at(link, link->announced);
		if (!link_has_reached(link, pending->end) || pending->cookie)
			return link_has_reached(link, pending->end);
	}
	return false;
}

static void review(struct link *link)
{
	bool idle = link_is_idle(link), pushing = link_is_pushing(link);
	bool maps = link->hazard && STAILQ_EMPTY(&link->backlog) && link_has_reached(link, link->fence);
	/* Both pair with the load in post_unlocked. */
	store_release(&link->maps[false], maps ? link->hazard : nullptr);
	store_release(&link->maps[true],
		      maps && idle && link->failures == link->failures_reported ? link->hazard : nullptr);

	bool polled = pushing || link_has_unsent(link) || link->wants_credit ||
		      link->acknowledged < link->asked.requests || !link_has_reached(link, link->awaited);
	store_relaxed(&link->source->poller, polled ? link->thread : nullptr);

	bool news = link->failure.status || link_has_room_news(link);
	bool needs_user = news || link_first_has_finished(link) || (link->in_use && idle) ||
			  (link->dial_awaited && !link->dialing);
	bool had_need = load_relaxed(&link->needs_user);
	if (!needs_user)
		store_relaxed(&link->needs_user, false);
	else if (!had_need)
		atomic_store(&link->needs_user, true); /* Pairs with the load in the queue's wait. */
	if (unlikely(link->dormant) && (polled || needs_user))
		atomic_store(&link->table->dormant_news, true); /* Likewise, and so it comes second. */
	if (needs_user && !had_need)
		event_count_wake(&link->table->event);
	if (ready_fd_is_open(&link->table->ready))
		ready_fd_set(&link->table->ready, &link->makes_fd_ready, news || has_completion(link));
}

void link_unlock(struct link *link)
{
	struct source *source = link->source;
	struct loop *loop = link_loop(link);
	review(link);
	bool hot = load_relaxed(&source->hot), leased = load_relaxed(&loop->leased);
	/* A cold link is armed for replies alone. Under a lease it is better polled than left to wake the service. */
	if (unlikely(!hot || !leased) && load_relaxed(&source->poller)) {
		if (!hot && leased && link->channel)
			link->channel->ops->arm(link->channel, 0);
		bool has_input = link->channel && channel_has_input(link->channel); /* No event may come for it. */
		if (link_is_pushing(link) || (!hot && (leased || link_has_unsent(link) || has_input)))
			loop_heat(loop, source, link_is_pushing(link));
	}
	source_unlock(source);
}

/* Whether this thread may work on the link, though it is not the queue's user. */
static bool take_over(struct link *link, bool overdue)
{
	void *writer = load_relaxed(&link->writer);
	if (writer && writer != this_thread() && !overdue)
		return false;
	store_relaxed(&link->writer, nullptr);
	if (writer && writer != this_thread()) {
		await_user(link, WRITING);
		burst_back_off(link);
	}
	return true;
}

static bool step(void *object, bool overdue)
{
	struct link *link = object;
	if (!take_over(link, overdue))
		return false;
	bool worked = link_step(link);
	if (overdue && worked)
		link->thread = ANY_POLLER;
	if (worked)
		review(link);
	return worked;
}

static bool arm(void *object)
{
	struct link *link = object;
	if (!take_over(link, false))
		return false;
	struct channel *channel = link->channel ?: link->dial.channel;
	bool needs_room = link->channel ? link_is_pushing(link) : channel && !channel->reached;
	if (channel)
		channel->ops->arm(channel, ARM_INPUT | (needs_room ? ARM_ROOM : 0));
	bool busy = link_step(link) || (link->channel && link_is_pushing(link) && !needs_room);
	if (busy)
		link->thread = ANY_POLLER;
	review(link);
	if (busy)
		store_relaxed(&link->source->poller, ANY_POLLER); /* It is not armed for what it needs now. */
	return !busy;
}

/* Under both locks, once it has left the table. */
static void link_free(struct link *link)
{
	counters_merge(&link->peer->origin->closed_links, &link->counters);
	ready_fd_set(&link->table->ready, &link->makes_fd_ready, false);
	loop_remove(link_loop(link), link->source);
	link->peer->links--;
	peer_drop_if_unused(link->peer);
	free(link->failure.message);
	free(link->pending);
	free(link);
}

/* Returns whether it did: the user may be about to connect it again. */
static bool free_if_ended(struct link *link)
{
	if (link->channel || link->dialing || link->is_busy || link->has_failed)
		return false;
	struct origin *origin = link->peer->origin;
	pthread_mutex_lock(&origin->lock);
	struct link *_Atomic *place = &link->table->links[link->peer->number];
	atomic_store(place, nullptr);
	barrier_in_process(); /* Pairs with the compiler barrier in link_enter. */
	bool used = current_use(link) <= LOCKING;
	if (used)
		atomic_store(place, link);
	else
		link_free(link);
	pthread_mutex_unlock(&origin->lock);
	return !used;
}

static void maintain(void *object, uint64_t now)
{
	struct link *link = object;
	if (!take_over(link, false) || free_if_ended(link))
		return;
	if (link->channel)
		link->channel->ops->maintain(link->channel, now, !link_is_idle(link));
	/* Its attempts have deadlines. */
	if (link->dialing || (link->channel && dial_retry(&link->dial, link->peer, link->source, &link->counters)))
		loop_heat(link_loop(link), link->source, true);
	if (link->appended == link->retired && !load_relaxed(&link->source->hot)) {
		free(link->pending);
		link->pending = nullptr;
		link->capacity = 0;
	}
}

static struct link *link_open(struct link_table *table, struct peer *peer)
{
	static const struct source_handlers handlers = {step, arm, maintain};
	struct link *link = malloc(sizeof(*link));
	if (!link)
		return nullptr;
	*link = (struct link){.peer = peer, .table = table, .eager_sends = 1};
	STAILQ_INIT(&link->backlog);
	forget_connection(link);
	if (!(link->source = loop_add(link_loop(link), &handlers, link))) {
		free(link);
		return nullptr;
	}
	pthread_mutex_lock(&peer->origin->lock);
	store_relaxed(&table->links[peer->number], link);
	peer->links++;
	pthread_mutex_unlock(&peer->origin->lock);
	source_unlock(link->source);
	return link;
}

static bool make_place(struct link_table *table, const struct peer *peer)
{
	if (peer->number < table->places)
		return true;
	size_t places = 2 * (size_t)peer->number + 4;
	struct link *_Atomic *grown = reallocarray(table->links, places, sizeof(void *));
	if (!grown)
		return false;
	while (table->places < places)
		atomic_init(&grown[table->places++], nullptr);
	table->links = grown;
	table->unlocked_places = peer->origin->has_barriers ? places : 0;
	return true;
}

struct link *link_find(struct link_table *table, const p2prma_remote *remote)
{
	struct peer *peer = remote->peer;
	struct link *link = link_enter(table, table->unlocked_places, remote, LOCKING);
	if (likely(link))
		return link;
	pthread_mutex_lock(&peer->origin->lock);
	bool has_place = make_place(table, peer);
	link = has_place ? load_relaxed(&table->links[peer->number]) : nullptr;
	pthread_mutex_unlock(&peer->origin->lock);
	return link || !has_place ? link : link_open(table, peer);
}

void link_close(struct link *link)
{
	struct origin *origin = link->peer->origin;
	struct source *source = link->source;
	pthread_mutex_lock(&origin->lock);
	store_relaxed(&link->table->links[link->peer->number], nullptr);
	link_free(link);
	pthread_mutex_unlock(&origin->lock);
	source_unlock(source);
}
