/* SPDX-License-Identifier: BSD-3-Clause */
#include "owner/session.h"

#include "base/deadline.h"

#include <stdlib.h>

constexpr uint64_t CLOSE_PATIENCE = 5 * SECOND;
/* A farewell comes by a connection of its own, which the service thread may get to later than to the old one's end. */
constexpr unsigned FAREWELL_TICKS = 16;

void session_end(struct session *session)
{
	defer_cancellation();
	struct owner *owner = session->owner;
	stage_close(&session->stream.stage, false);
	loop_forget_input_word(&owner->host->loop, session->source);
	session->channel->ops->disconnect(session->channel);
	pthread_mutex_lock(&owner->lock);
	LIST_REMOVE(session, in_owner);
	counters_merge(&owner->ended_sessions, &session->counters);
	if (session->hazard.slot)
		slots_remove_hazard(&owner->slots, &session->hazard);
	pthread_mutex_unlock(&owner->lock);
	sender_close(&owner->inbox, session->sender, session->present);
	loop_remove(&owner->host->loop, session->source);
	free(session->notice_start);
	free(session);
}

/* Returns whether there was work, or a fault if the session is gone or going. */
static int serve_or_end(struct session *session)
{
	int status = session_serve(session);
	if (likely(status >= 0))
		return status;
	host_log(session->owner->host, LOG_DEBUG, "%s: an origin has gone: %s", path_names[session->channel->ops->id],
		 last_cause());
	if (session->present && !session->closing) {
		session->ticks_to_live = FAREWELL_TICKS;
		store_relaxed(&session->source->poller, session); /* No thread's, so only ticks find it overdue. */
	} else {
		session_end(session);
	}
	return status;
}

static bool step(void *object, bool overdue)
{
	struct session *session = object;
	if (likely(!session->ticks_to_live))
		return serve_or_end(session) > 0;
	if (overdue && !--session->ticks_to_live)
		session_end(session);
	return false;
}

static bool arm(void *object)
{
	struct session *session = object;
	if (session->ticks_to_live)
		return false;
	/* Input that can't be served for want of room would wake the service thread without end. */
	bool blocked = session->blocked;
	session->channel->ops->arm(session->channel, blocked ? ARM_ROOM : ARM_INPUT);
	return !serve_or_end(session) && session->blocked == blocked;
}

static void maintain(void *object, uint64_t now)
{
	struct session *session = object;
	session->channel->ops->maintain(session->channel, now, session->blocked);
}

/* Its source is locked by the time that it may be run. */
static int accept_session(struct session *session)
{
	struct owner *owner = session->owner;
	struct channel *channel = session->channel;
	channel->source = session->sender->source = session->source;
	channel->counters = &session->counters;
	store_relaxed(&session->source->poller, ANY_POLLER);
	pthread_mutex_lock(&owner->lock);
	LIST_INSERT_HEAD(&owner->sessions, session, in_owner);
	channel->grant.given = channel->grant.given && !slots_add_hazard(&owner->slots, &session->hazard);
	channel->grant.hazard = session->hazard.index;
	session->hazard.sender = session->sender;
	pthread_mutex_unlock(&owner->lock);
	count_event(&session->counters, CONNECTIONS_ACCEPTED, 1);
	host_log(owner->host, LOG_DEBUG, "%s: an origin has connected", path_names[channel->ops->id]);
	return channel->ops->accept(channel);
}

int session_open(struct owner *owner, struct channel *channel)
{
	static const struct source_handlers handlers = {step, arm, maintain};
	struct session *session = malloc(sizeof(*session));
	struct sender *sender = sender_open(channel->hello.origin, owner->host->options.departures);
	struct source *source = session && sender ? loop_add(&owner->host->loop, &handlers, session) : nullptr;
	if (!source) {
		channel->ops->disconnect(channel);
		free(session);
		if (sender)
			sender_close(&owner->inbox, sender, false);
		return fault(ENOMEM, "out of memory");
	}
	*session = (struct session){.source = source,
				    .owner = owner,
				    .channel = channel,
				    .sender = sender,
				    .hello = channel->hello,
				    .next = FIRST_REQUEST,
				    .told = FIRST_REQUEST};
	int status = accept_session(session);
	if (status)
		session_end(session);
	else
		loop_heat(&owner->host->loop, source, true);
	source_unlock(source);
	return status;
}

static struct source *find_earlier(struct owner *owner, const struct hello *hello)
{
	struct session *session;
	pthread_mutex_lock(&owner->lock);
	LIST_FOREACH(session, &owner->sessions, in_owner)
		if (session->hello.origin == hello->origin && session->hello.queue == hello->queue &&
		    session->hello.generation < hello->generation)
			break;
	struct source *source = session ? session->source : nullptr;
	pthread_mutex_unlock(&owner->lock);
	return source;
}

void sessions_end_earlier(struct owner *owner, const struct hello *hello)
{
	for (struct source *source; hello->generation && (source = find_earlier(owner, hello));) {
		source_lock(source);
		if (source == find_earlier(owner, hello)) {
			struct session *session = source->object;
			session->present &= !hello->farewell;
			session_end(session);
		}
		source_unlock(source);
	}
}

void sessions_add_counters(struct owner *owner, struct counters *sum)
{
	struct session *session;
	pthread_mutex_lock(&owner->lock);
	counters_merge(sum, &owner->ended_sessions);
	LIST_FOREACH(session, &owner->sessions, in_owner)
		counters_merge(sum, &session->counters);
	pthread_mutex_unlock(&owner->lock);
}

/* Nothing tells a channel of its events any more. */
static void drain(struct session *session, bool patient)
{
	struct channel *channel = session->channel;
	session->closing = true;
	session->asked = session->next + session_is_streaming_out(session);
	store_relaxed(&session->source->signalled, true);
	if (session->ticks_to_live)
		return session_end(session);
	if (serve_or_end(session) < 0)
		return;
	bool sent = session->told >= session->asked && !session->blocked;
	if (!patient || channel->broken || (sent && (!channel->ops->drained || channel->ops->drained(channel))))
		session_end(session);
}

void sessions_close(struct owner *owner)
{
	struct deadline deadline = deadline_after(CLOSE_PATIENCE);
	for (uint64_t pause = 20 * MICROSECOND;; pause = MIN(pause + pause / 4, MILLISECOND)) {
		bool patient = !deadline_passed(&deadline, true);
		for (struct session *session = LIST_FIRST(&owner->sessions), *next; session; session = next) {
			next = LIST_NEXT(session, in_owner);
			drain(session, patient);
		}
		if (LIST_EMPTY(&owner->sessions))
			return;
		for (enum path_id id = 0; id < PATH_COUNT; id++) {
			struct path *path = owner->host->paths[id];
			if (path && path->ops->linger)
				path->ops->linger(path);
		}
		clock_pause(pause);
	}
}
