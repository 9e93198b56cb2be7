/* SPDX-License-Identifier: BSD-3-Clause */
/* A link's life: connecting, stepping, failing, and its place in the loop. */
#pragma once

#include "origin/burst.h"

/* For the user, in the place of link_enter: finds or makes the link. nullptr if out of memory. */
struct link *link_find(struct link_table *table, const p2prma_remote *remote);
/* Under the lock: fails all that has not finished, for the reason in last_cause(). The next operation connects again.
 */
void link_disconnect(struct link *link, int status);
/* For the user, before it disconnects on purpose: spares the owner a departure. */
void link_say_farewell(struct link *link, bool may_return);
/* For the user, and a link that has no pending entry. It takes the lock and the link's place in the table with it. */
void link_close(struct link *link);

/* For the queue's user. */
static inline void link_lock(struct link *link)
{
	source_lock(link->source);
	store_relaxed(&link->writer, nullptr);
	link->thread = this_thread();
}

/* Brings all that is derived from the link's state up to date, and sees to it that somebody finishes its work. */
void link_unlock(struct link *link);

void link_dial(struct link *link);

/* Issues, sends and receives a bounded amount. Returns whether it got anywhere. */
bool link_step(struct link *link);

static inline bool link_first_has_finished(const struct link *link)
{
	return link->retired < link->appended && link_has_reached(link, pending_at(link, link->retired)->end);
}

/* Whether what p2prma_submit refused would be taken now. */
static inline bool link_has_room_news(const struct link *link)
{
	return unlikely(link->wants_room || link->wants_credit) &&
	       (link_has_room(link) || link_first_has_finished(link)) &&
	       (link->wants_room || link->credits >= link->wants_credit);
}
