/* SPDX-License-Identifier: BSD-3-Clause */
#include "owner/inbox.h"

#include "base/descriptor.h"
#include "context.h"
#include "progress/wait.h"

#include <limits.h>
#include <stdlib.h>

/* A step's blocks grow, so that a lone notice takes little and a burst takes few. */
constexpr size_t BLOCK_MIN = 448;
constexpr size_t BLOCK_MAX = 8 * KIB;

bool sender_grow(struct sender *sender, size_t size)
{
	size = MAX(size, sender->last ? MIN(4 * sender->last->size, BLOCK_MAX) : BLOCK_MIN);
	struct notice_block *block = malloc(sizeof(*block) + size);
	if (!block)
		return false;
	*block = (struct notice_block){.sender = sender, .size = size};
	*(sender->last ? &sender->last->next : &sender->first) = block;
	sender->last = block;
	return true;
}

void sender_prompt(struct inbox *inbox, struct sender *sender)
{
	if (sender->source && !atomic_exchange(&sender->credit_due, true))
		loop_heat(inbox->loop, sender->source, true);
}

/* Credit goes back in bulk, or at once to an origin that has none. */
static void check_credit(struct inbox *inbox, struct sender *sender)
{
	uint64_t owed = sender->taken - sender->credited;
	if (owed >= P2PRMA_INBOX_DEPTH / 4 || (owed && sender->delivered - sender->credited == P2PRMA_INBOX_DEPTH))
		sender_prompt(inbox, sender);
}

void sender_begin_delivery(struct inbox *inbox, struct sender *sender)
{
	pthread_mutex_lock(&inbox->lock);
	sender->delivered = sender->received;
	sender->taken += sender->dropped;
	sender->dropped = 0;
	check_credit(inbox, sender);
	if (!sender->first)
		return;
	if (inbox->last)
		inbox->last->next = sender->first;
	else
		store_relaxed(&inbox->first, sender->first);
	inbox->last = sender->last;
	sender->first = sender->last = nullptr;
	ready_fd_set(&inbox->ready, &inbox->is_news, true);
}

void sender_end_delivery(struct inbox *inbox)
{
	pthread_mutex_unlock(&inbox->lock);
	event_count_wake(&inbox->event);
}

size_t sender_take_credit(struct inbox *inbox, struct sender *sender)
{
	pthread_mutex_lock(&inbox->lock);
	size_t credit = sender->taken - sender->credited;
	sender->credited = sender->taken;
	store_relaxed(&sender->credit_due, false);
	pthread_mutex_unlock(&inbox->lock);
	return credit;
}

static void free_if_done(struct sender *sender)
{
	if (!sender->source && sender->taken == sender->delivered)
		free(sender);
}

void sender_close(struct inbox *inbox, struct sender *sender)
{
	sender_begin_delivery(inbox, sender);
	sender->source = nullptr;
	free_if_done(sender);
	sender_end_delivery(inbox);
}

/* Under the lock. Without `notices` it discards them. */
static size_t take(struct inbox *inbox, p2prma_notice *notices, size_t max)
{
	size_t count = 0;
	for (struct notice_block *block; count < max && (block = load_relaxed(&inbox->first));) {
		struct sender *sender = block->sender;
		size_t before = count;
		for (size_t length; count < max && block->read < block->written; count++) {
			memcpy(&length, block->bytes + block->read, sizeof(length));
			if (notices)
				copy_bytes(notices[count].bytes, block->bytes + block->read + sizeof(length),
					   notices[count].length = length);
			block->read += notice_size(length);
		}
		sender->taken += count - before;
		check_credit(inbox, sender);
		if (block->read < block->written)
			break;
		store_relaxed(&inbox->first, block->next);
		inbox->last = block->next ? inbox->last : nullptr;
		free(block);
		free_if_done(sender);
	}
	ready_fd_set(&inbox->ready, &inbox->is_news, inbox->last);
	return count;
}

struct collection {
	struct inbox *inbox;
	p2prma_notice *notices;
	size_t max, count;
};

static enum readiness collect(void *argument)
{
	struct collection *collection = argument;
	struct inbox *inbox = collection->inbox;
	/* A sleeper looks under the lock, which orders its ticket with a delivery's wake. */
	if (!load_relaxed(&inbox->first) && likely(!event_count_has_waiters(&inbox->event)))
		return NOT_READY;
	pthread_mutex_lock(&inbox->lock);
	collection->count = take(inbox, collection->notices, collection->max);
	pthread_mutex_unlock(&inbox->lock);
	return collection->count ? READY : NOT_READY;
}

int p2prma_notice_receive(p2prma_context *context, p2prma_notice *notices, size_t max, int timeout_ms)
{
	int status = check_call(context && (notices || !max), &context->host);
	if (status || !max)
		return status;
	struct inbox *inbox = &context->owner.inbox;
	struct collection collection = {inbox, notices, MIN(max, INT_MAX), 0};
	/* An event loop is about to sleep, so it must not take the work away from the service thread. */
	if (!timeout_ms && ready_fd_is_open(&inbox->ready)) {
		++*thread_polls();
		collect(&collection);
	} else {
		loop_wait(&context->host.loop, &inbox->event, collect, &collection, timeout_ms);
	}
	return (int)collection.count;
}

int p2prma_notice_fd(p2prma_context *context)
{
	int status = check_call(context, &context->host);
	if (status)
		return status;
	struct inbox *inbox = &context->owner.inbox;
	pthread_mutex_lock(&inbox->lock);
	int fd = ready_fd_open(&inbox->ready);
	ready_fd_set(&inbox->ready, &inbox->is_news, inbox->last);
	pthread_mutex_unlock(&inbox->lock);
	return surface(fd);
}

void inbox_close(struct inbox *inbox)
{
	take(inbox, nullptr, SIZE_MAX);
	descriptor_close(inbox->ready.fd);
}
