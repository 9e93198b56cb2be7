/* SPDX-License-Identifier: BSD-3-Clause */
/* Notices, from their arrival until the owner takes them. Each took a credit at its origin, which bounds the inbox. */
#pragma once

#include "base/wire.h"
#include "progress/event.h"
#include "progress/loop.h"

/* Notices from one step of a session: each is its length in a word, and then its bytes, up to a whole word.
 * A departure has the length 0. */
struct notice_block {
	struct notice_block *next;
	struct sender *sender;
	size_t size, written, read;
	char bytes[];
};

/* A session's share of the inbox, which outlasts it for as long as it has notices there. */
struct sender {
	uint64_t origin;
	/* The session's own. Counts are of credits. Of those `received`, the `passed` never went to the inbox. */
	struct notice_block *first, *last; /* Not yet delivered. */
	uint64_t received, passed, credited;
	struct notice_block *departure; /* Made beforehand, so that it can't fail. */

	/* Changed under the inbox's lock. */
	size_t blocks; /* In the inbox. */
	_Atomic uint64_t taken;
	struct source *source; /* nullptr once the session has ended. */
	size_t starved;	       /* Its origin may lack credit, until so much more has been taken. */
};

/* A thread that sleeps on another event, which notices should wake too. */
struct inbox_watcher {
	struct event_count *event;
	bool listed;
	LIST_ENTRY(inbox_watcher) in_inbox;
};

struct inbox {
	pthread_mutex_t lock;
	struct notice_block *_Atomic first;
	struct notice_block *last;
	struct loop *loop;
	struct event_count event;
	LIST_HEAD(, inbox_watcher) watchers;
	struct ready_fd ready;
	bool makes_fd_ready;
};

/* nullptr: out of memory. */
struct sender *sender_open(uint64_t origin, bool may_depart);

/* Takes a notice that has been `received`, and returns where its bytes go. nullptr: out of memory. */
char *sender_add(struct inbox *inbox, struct sender *sender, size_t length);

static inline size_t sender_owed_credit(const struct sender *sender)
{
	return sender->passed + load_relaxed(&sender->taken) - sender->credited;
}

static inline bool sender_lacks_credit(const struct sender *sender, size_t length)
{
	return sender->received - sender->credited + notice_credits(length) > P2PRMA_INBOX_DEPTH;
}

/* Credit goes back in bulk, or at once to an origin that may be waiting for it. */
static inline bool sender_is_due_credit(const struct sender *sender)
{
	return load_relaxed(&sender->source->prompted) ||
	       sender_owed_credit(sender) >=
		       (sender_lacks_credit(sender, P2PRMA_NOTICE_MAX) ? 1 : P2PRMA_INBOX_DEPTH / 4);
}

/* Between these two the notices can be seen to have come, but not yet be taken. */
void sender_begin_delivery(struct inbox *inbox, struct sender *sender);
void sender_end_delivery(struct inbox *inbox);

/* Asks the session to send a REPLY_CREDIT, which also wakes its origin. */
void sender_prompt(struct inbox *inbox, struct sender *sender);
void sender_close(struct inbox *inbox, struct sender *sender, bool departed);

/* Whether there are notices. If the watcher's event has a sleeper, the next will wake it, until inbox_unwatch. */
bool inbox_watch(struct inbox *inbox, struct inbox_watcher *watcher);
void inbox_unwatch(struct inbox *inbox, struct inbox_watcher *watcher);

void inbox_close(struct inbox *inbox);
