/* SPDX-License-Identifier: BSD-3-Clause */
/* Notices, from their arrival until the owner takes them. Each took a credit at its origin, which bounds the inbox. */
#pragma once

#include "progress/event.h"
#include "progress/loop.h"

/* Notices from one step of a session: each is its length in a word, and then its bytes, up to a whole word. */
struct notice_block {
	struct notice_block *next;
	struct sender *sender;
	size_t size, written, read;
	char bytes[];
};

/* A session's share of the inbox, which outlasts it for as long as it has notices there. */
struct sender {
	/* The session's own. Of the notices `received`, those `passed` never went to the inbox. */
	struct notice_block *first, *last; /* Not yet delivered. */
	uint64_t received, passed, credited;

	/* Changed under the inbox's lock. */
	size_t blocks; /* In the inbox. */
	_Atomic uint64_t taken;
	struct source *source; /* nullptr once the session has ended. */
	bool starved;	       /* Its origin has no credit. */
	atomic_bool prompted;  /* The session should send a REPLY_CREDIT. */
};

struct inbox {
	pthread_mutex_t lock;
	struct notice_block *_Atomic first;
	struct notice_block *last;
	struct loop *loop;
	struct event_count event;
	struct ready_fd ready;
	bool makes_fd_ready;
};

/* Takes a notice that has been `received`, and returns where its bytes go. nullptr: out of memory. */
char *sender_add(struct inbox *inbox, struct sender *sender, size_t length);

static inline size_t sender_owed_credit(const struct sender *sender)
{
	return sender->passed + load_relaxed(&sender->taken) - sender->credited;
}

static inline bool sender_lacks_credit(const struct sender *sender)
{
	return sender->received - sender->credited >= P2PRMA_INBOX_DEPTH;
}

/* Credit goes back in bulk, or at once to an origin that has none. */
static inline bool sender_is_due_credit(const struct sender *sender)
{
	return load_relaxed(&sender->prompted) ||
	       sender_owed_credit(sender) >= (sender_lacks_credit(sender) ? 1 : P2PRMA_INBOX_DEPTH / 4);
}

/* Between these two the notices can be seen to have come, but not yet be taken. */
void sender_begin_delivery(struct inbox *inbox, struct sender *sender);
void sender_end_delivery(struct inbox *inbox);

/* Asks the session to send a REPLY_CREDIT, which also wakes its origin. */
void sender_prompt(struct inbox *inbox, struct sender *sender);
void sender_close(struct inbox *inbox, struct sender *sender);

void inbox_close(struct inbox *inbox);
