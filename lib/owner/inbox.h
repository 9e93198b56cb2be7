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
	/* The session's own. */
	struct notice_block *first, *last; /* Not yet delivered. */
	uint64_t received, dropped;

	/* Counts of notices, under the inbox's lock. */
	uint64_t delivered, taken, credited;
	struct source *source;	/* nullptr once the session has ended. */
	atomic_bool credit_due; /* The session should send a REPLY_CREDIT. */
};

struct inbox {
	pthread_mutex_t lock;
	struct notice_block *_Atomic first;
	struct notice_block *last;
	struct loop *loop;
	struct event_count event;
	struct ready_fd ready;
	bool is_news;
};

bool sender_grow(struct sender *sender, size_t size);

static inline size_t notice_size(size_t length)
{
	return sizeof(length) + align_up(length, sizeof(length));
}

/* False: out of memory. */
static inline bool sender_reserve(struct sender *sender, size_t length)
{
	const struct notice_block *block = sender->last;
	return (block && block->size - block->written >= notice_size(length)) ||
	       sender_grow(sender, notice_size(length));
}

/* Returns where its bytes go, in reserved room. */
static inline char *sender_add(struct sender *sender, size_t length)
{
	char *at = sender->last->bytes + sender->last->written;
	sender->last->written += notice_size(length);
	return mempcpy(at, &length, sizeof(length));
}

static inline bool sender_has_mail(const struct sender *sender)
{
	return sender->received != sender->delivered;
}

/* Between these two the notices can be seen to have come, but not yet be taken. */
void sender_begin_delivery(struct inbox *inbox, struct sender *sender);
void sender_end_delivery(struct inbox *inbox);

/* Asks the session to send a REPLY_CREDIT, which also wakes its origin. */
void sender_prompt(struct inbox *inbox, struct sender *sender);
/* Returns how many more notices its origin may send. */
size_t sender_take_credit(struct inbox *inbox, struct sender *sender);
void sender_close(struct inbox *inbox, struct sender *sender);

void inbox_close(struct inbox *inbox);
