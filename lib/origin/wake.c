/* SPDX-License-Identifier: BSD-3-Clause */
/* One wait for a queue's completions, its context's notices and other threads' wakes. */
#include "origin/retire.h"
#include "owner/owner.h"
#include "progress/wait.h"

struct watch {
	unsigned wanted, ready;
	struct inbox_watcher watcher;
};

static bool is_ready(p2prma_queue *queue, void *argument)
{
	struct watch *watch = argument;
	if (atomic_load(&queue->wakes) & WOKEN) { /* Pairs with p2prma_wake. */
		atomic_fetch_and(&queue->wakes, ~WOKEN);
		watch->ready |= P2PRMA_WOKEN;
	}
	if ((watch->wanted & P2PRMA_COMPLETIONS) && queue_has_news(queue))
		watch->ready |= P2PRMA_COMPLETIONS;
	if ((watch->wanted & P2PRMA_NOTICES) && inbox_watch(&queue->owner->inbox, &watch->watcher))
		watch->ready |= P2PRMA_NOTICES;
	return watch->ready;
}

int p2prma_wait(p2prma_queue *queue, unsigned events, int timeout_ms)
{
	int status = check_call(queue, queue->origin->host);
	if (status)
		return status;
	if (events & ~(unsigned)(P2PRMA_COMPLETIONS | P2PRMA_NOTICES | P2PRMA_WOKEN))
		return fail(EINVAL, "events is %#x, but may have only P2PRMA_COMPLETIONS and P2PRMA_NOTICES", events);
	struct watch watch = {.wanted = events, .watcher.event = &queue->table.event};
	thread_polls++;
	queue_wait(queue, is_ready, &watch, timeout_ms);
	inbox_unwatch(&queue->owner->inbox, &watch.watcher);
	return (int)watch.ready;
}

void p2prma_wake(p2prma_queue *queue)
{
	if (!queue)
		return;
	int interrupted_errno = errno;
	atomic_fetch_add(&queue->wakes, WAKER);
	if (!(atomic_fetch_or(&queue->wakes, WOKEN) & WOKEN)) /* Pairs with the load in is_ready. */
		event_count_wake(&queue->table.event);
	atomic_fetch_sub(&queue->wakes, WAKER);
	errno = interrupted_errno;
}
