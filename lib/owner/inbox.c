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

static_assert(offsetof(p2prma_notice, bytes) % 8 == 0, "programs read their own structures there");

/* A call of p2prma_notice_receive. */
struct collection {
	struct inbox *inbox;
	p2prma_notice *notices;
	size_t max, count;
};

static thread_local struct collection *collecting;

static size_t notice_size(size_t length)
{
	return sizeof(length) + align_up(length, sizeof(length));
}

static struct notice_block *append_block(struct sender *sender, struct notice_block *block, size_t size)
{
	*block = (struct notice_block){.sender = sender, .size = size};
	*(sender->last ? &sender->last->next : &sender->first) = block;
	return sender->last = block;
}

static struct notice_block *add_block(struct sender *sender, size_t size)
{
	size = MAX(size, sender->last ? MIN(4 * sender->last->size, BLOCK_MAX) : BLOCK_MIN);
	struct notice_block *block = malloc(sizeof(*block) + size);
	return block ? append_block(sender, block, size) : nullptr;
}

struct sender *sender_open(uint64_t origin, bool may_depart)
{
	struct sender *sender = malloc(sizeof(*sender));
	struct notice_block *departure = may_depart ? calloc(1, sizeof(*departure) + notice_size(0)) : nullptr;
	if (sender && (departure || !may_depart)) {
		*sender = (struct sender){.origin = origin, .departure = departure};
		return sender;
	}
	free(sender);
	free(departure);
	return nullptr;
}

/* Returns where its bytes go. */
static char *label(p2prma_notice *notice, const struct sender *sender, size_t length)
{
	notice->length = length;
	notice->sender = sender->origin;
	notice->status = length ? 0 : -ECONNRESET;
	return (char *)notice->bytes;
}

char *sender_add(struct inbox *inbox, struct sender *sender, size_t length)
{
	/* A thread that serves while it waits for notices takes them itself, unless others came first. */
	struct collection *collection = collecting;
	if (collection && collection->count < collection->max && collection->inbox == inbox && !sender->first &&
	    !load_relaxed(&inbox->first)) {
		sender->passed += notice_credits(length);
		return label(&collection->notices[collection->count++], sender, length);
	}
	struct notice_block *block = sender->last;
	if ((!block || block->size - block->written < notice_size(length)) &&
	    !(block = add_block(sender, notice_size(length))))
		return nullptr;
	char *at = block->bytes + block->written;
	block->written += notice_size(length);
	return mempcpy(at, &length, sizeof(length));
}

void sender_prompt(struct inbox *inbox, struct sender *sender)
{
	if (sender->source && !atomic_exchange(&sender->source->prompted, true))
		loop_heat(inbox->loop, sender->source, true);
}

void sender_begin_delivery(struct inbox *inbox, struct sender *sender)
{
	pthread_mutex_lock(&inbox->lock);
	sender->starved = sender_lacks_credit(sender, P2PRMA_NOTICE_MAX) ? notice_credits(P2PRMA_NOTICE_MAX) : 0;
	if (!sender->first)
		return;
	for (const struct notice_block *block = sender->first; block; block = block->next)
		sender->blocks++;
	if (inbox->last)
		inbox->last->next = sender->first;
	else
		store_relaxed(&inbox->first, sender->first);
	inbox->last = sender->last;
	sender->first = sender->last = nullptr;
	ready_fd_set(&inbox->ready, &inbox->makes_fd_ready, true);
	struct inbox_watcher *watcher;
	LIST_FOREACH(watcher, &inbox->watchers, in_inbox)
		event_count_wake(watcher->event);
}

void sender_end_delivery(struct inbox *inbox)
{
	pthread_mutex_unlock(&inbox->lock);
	event_count_wake(&inbox->event);
}

static void free_if_done(struct sender *sender)
{
	if (!sender->source && !sender->blocks)
		free(sender);
}

void sender_close(struct inbox *inbox, struct sender *sender, bool departed)
{
	if (departed)
		append_block(sender, sender->departure, notice_size(0))->written = notice_size(0);
	else
		free(sender->departure);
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
		size_t credits = 0;
		for (size_t length; count < max && block->read < block->written; count++) {
			memcpy(&length, block->bytes + block->read, sizeof(length));
			if (notices)
				copy_bytes(label(&notices[count], sender, length),
					   block->bytes + block->read + sizeof(length), length);
			block->read += notice_size(length);
			credits += notice_credits(length);
		}
		uint64_t taken = load_relaxed(&sender->taken) + credits;
		store_relaxed(&sender->taken, taken);
		if (sender->starved || taken % (P2PRMA_INBOX_DEPTH / 4) < credits)
			sender_prompt(inbox, sender);
		sender->starved -= MIN(sender->starved, credits);
		if (block->read < block->written)
			break;
		store_relaxed(&inbox->first, block->next);
		inbox->last = block->next ? inbox->last : nullptr;
		free(block);
		sender->blocks--;
		free_if_done(sender);
	}
	ready_fd_set(&inbox->ready, &inbox->makes_fd_ready, inbox->last);
	return count;
}

static enum readiness collect(void *argument)
{
	struct collection *collection = argument;
	struct inbox *inbox = collection->inbox;
	if (collection->count)
		return READY;
	/* A sleeper looks under the lock, which orders its ticket with a delivery's wake. */
	if (!load_relaxed(&inbox->first) && likely(!event_count_has_waiters(&inbox->event)))
		return NOT_READY;
	pthread_mutex_lock(&inbox->lock);
	collection->count = take(inbox, collection->notices, collection->max);
	pthread_mutex_unlock(&inbox->lock);
	return collection->count ? READY : NOT_READY;
}

bool inbox_watch(struct inbox *inbox, struct inbox_watcher *watcher)
{
	if (load_relaxed(&inbox->first) || likely(!event_count_has_waiters(watcher->event)))
		return load_relaxed(&inbox->first);
	pthread_mutex_lock(&inbox->lock); /* As in collect. */
	if (!watcher->listed)
		LIST_INSERT_HEAD(&inbox->watchers, watcher, in_inbox);
	watcher->listed = true;
	pthread_mutex_unlock(&inbox->lock);
	return load_relaxed(&inbox->first);
}

void inbox_unwatch(struct inbox *inbox, struct inbox_watcher *watcher)
{
	if (likely(!watcher->listed))
		return;
	pthread_mutex_lock(&inbox->lock);
	LIST_REMOVE(watcher, in_inbox);
	pthread_mutex_unlock(&inbox->lock);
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
		thread_polls++;
		collect(&collection);
	} else {
		collecting = &collection;
		loop_wait(&context->host.loop, &inbox->event, collect, &collection, timeout_ms, false);
		collecting = nullptr;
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
	ready_fd_set(&inbox->ready, &inbox->makes_fd_ready, inbox->last);
	pthread_mutex_unlock(&inbox->lock);
	return surface(fd);
}

void inbox_close(struct inbox *inbox)
{
	take(inbox, nullptr, SIZE_MAX);
	descriptor_close(inbox->ready.fd);
}
