/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/retire.h"

#include "origin/failure.h"
#include "origin/issue.h"
#include "progress/wait.h"

#include <stdlib.h>

constexpr unsigned IDLE_POLLS_MAX = 16;

static void take_failure(p2prma_queue *queue, struct link *link)
{
	if (queue->unreported.status)
		free(link->failure.message);
	else
		queue->unreported = (struct completion){nullptr, link->failure.status, link->failure.message};
	link->failure = (struct pending){};
	if (!link->has_failed)
		SLIST_INSERT_HEAD(&queue->failed, link, in_failed);
	link->has_failed = true;
}

static always_inline_ void retire(p2prma_queue *queue, const struct pending *pending)
{
	if (pending->cookie)
		queue_complete(queue, (struct completion){pending->cookie, pending->status, pending->message});
	if (unlikely(pending->transfer))
		free(pending->transfer);
}

static void retire_finished(p2prma_queue *queue, struct link *link)
{
	uint64_t number = link->retired, end = link->appended;
	struct mark reached = {link->acknowledged, link->channel ? link->channel->moves_done : UINT64_MAX};
	for (const struct pending *pending;
	     number < end && mark_covers(reached, (pending = pending_at(link, number))->end); number++)
		retire(queue, pending);
	link->retired = number;
	/* What the user has just copied itself need not wait for a stopped owner. */
	if (number < end && mark_covers(reached, pending_at(link, end - 1)->end)) {
		retire(queue, pending_at(link, --link->appended));
		link->answering = MIN(link->answering, link->appended);
		link->announced = MIN(link->announced, link->appended);
	}
}

static bool awaits_room(const struct link *link)
{
	return link->wants_room || link->wants_credit || link->has_room_news;
}

void queue_retire(p2prma_queue *queue, struct link *link)
{
	if (link_has_room_news(link)) {
		queue->has_room_news = link->has_room_news = true;
		link->wants_room = false;
		if (link->credits >= link->wants_credit)
			link->wants_credit = 0;
	}
	if (link->retired < link->appended)
		retire_finished(queue, link);
	if (unlikely(link->failure.status))
		take_failure(queue, link);

	bool in_use = !link_is_idle(link), busy = in_use || awaits_room(link);
	queue->links_in_use += in_use - link->in_use;
	link->in_use = in_use;
	if (!in_use)
		link->untracked = (struct mark){};
	link->idle_polls = 0;
	if (busy == link->is_busy && likely(!link->dormant))
		return;
	if (link->is_busy)
		TAILQ_REMOVE(&queue->busy, link, in_busy);
	if (busy)
		TAILQ_INSERT_HEAD(&queue->busy, link, in_busy);
	link->is_busy = busy;
	link->dormant = false;
}

/* A program that never flushes leaves every link that it has used busy, and its polls must not slow down for them. */
static never_inline void try_making_dormant(p2prma_queue *queue, struct link *link)
{
	link_lock(link);
	link->idle_polls = 0;
	link->dormant = !load_relaxed(&link->source->poller) && !load_relaxed(&link->needs_user) && !awaits_room(link);
	if (link->dormant) {
		TAILQ_REMOVE(&queue->busy, link, in_busy);
		TAILQ_INSERT_TAIL(&queue->busy, link, in_busy);
	}
	source_unlock(link->source);
}

bool queue_advance(p2prma_queue *queue)
{
	atomic_bool *news = &queue->table.dormant_news;
	bool worked = false, all = unlikely(atomic_load(news)) && atomic_exchange(news, false); /* Pairs with review. */
	for (struct link *link = TAILQ_FIRST(&queue->busy), *next; link && (!link->dormant || all); link = next) {
		next = TAILQ_NEXT(link, in_busy);
		bool step = load_relaxed(&link->source->poller);
		if (!step && !atomic_load(&link->needs_user)) { /* Pairs with the store in review. */
			if (!link->dormant && ++link->idle_polls == IDLE_POLLS_MAX)
				try_making_dormant(queue, link);
			continue;
		}
		link_lock(link);
		bool stepped = step && link_step(link);
		worked |= stepped;
		if (!stepped && !load_relaxed(&link->needs_user) && load_relaxed(&link->source->hot) &&
		    link->thread == load_relaxed(&link->source->poller) && !link->dormant) {
			source_unlock(link->source);
			continue;
		}
		queue_retire(queue, link);
		link_unlock(link);
	}
	return worked;
}

static bool goes_to(const p2prma_op *ops, size_t count, const struct peer *peer)
{
	for (const p2prma_op *op = ops; op < ops + count; op++)
		if (op->remote && op->remote->peer == peer)
			return true;
	return false;
}

bool queue_end_room_news(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	queue_advance(queue);
	bool had_news = queue->has_room_news, left = false;
	queue->refused = queue->wants_room;
	for (struct link *link = TAILQ_FIRST(&queue->busy), *next; link && !link->dormant; link = next) {
		next = TAILQ_NEXT(link, in_busy);
		bool ends = link->has_room_news && (!ops || goes_to(ops, count, link->peer));
		if (ends) {
			link_lock(link);
			link->has_room_news = false;
			queue_retire(queue, link);
		}
		left |= link->has_room_news;
		queue->refused |= awaits_room(link);
		if (ends)
			link_unlock(link);
	}
	queue->has_room_news = left;
	return had_news;
}

struct wait {
	p2prma_queue *queue;
	bool (*done)(p2prma_queue *queue, void *argument);
	void *argument;
};

static enum readiness advance(void *argument)
{
	const struct wait *wait = argument;
	bool worked = queue_advance(wait->queue);
	return wait->done(wait->queue, wait->argument) ? READY : worked ? ADVANCING : NOT_READY;
}

bool queue_wait(p2prma_queue *queue, bool (*done)(p2prma_queue *queue, void *argument), void *argument, int timeout_ms)
{
	bool ready;
	/* An event loop is about to sleep, so it must not take the work away from the service thread. */
	if (!timeout_ms && ready_fd_is_open(&queue->table.ready)) {
		queue_advance(queue);
		ready = done(queue, argument);
	} else {
		ready = loop_wait(&queue->origin->host->loop, &queue->table.event, advance,
				  &(struct wait){queue, done, argument}, timeout_ms, true);
	}
	queue_announce(queue);
	return ready;
}

int explain_failure(int status, char *message)
{
	error_set("%s", message ?: strerrordesc_np(-status));
	free(message);
	return status;
}

/* Gives the unreported failure, which stands for all so far, and lets signals flow again. */
static int report(p2prma_queue *queue)
{
	struct completion failure = queue->unreported;
	if (likely(!failure.status))
		return 0;
	for (struct link *link; (link = SLIST_FIRST(&queue->failed));) {
		link_lock(link);
		queue_retire(queue, link);
		link_note_reported(link);
		SLIST_REMOVE_HEAD(&queue->failed, in_failed);
		link->has_failed = false;
		link_unlock(link);
	}
	queue->unreported = (struct completion){};
	return explain_failure(failure.status, failure.message);
}

/* Orders this thread's mapped loads, and its stores if it has any, before whatever follows. */
static always_inline_ void fence_mapped(p2prma_queue *queue)
{
	if (queue->stores_buffered)
		atomic_thread_fence(memory_order_seq_cst); /* Pairs with this same fence in other origins. */
	else
		atomic_thread_fence(memory_order_acquire); /* Likewise. */
	queue->stores_buffered = false;
}

static void send_and_await(p2prma_queue *queue, bool fence)
{
	for (struct link *link = TAILQ_FIRST(&queue->busy), *next; link; link = next) {
		next = TAILQ_NEXT(link, in_busy);
		link_lock(link);
		link->lone_flush |= !fence && link->channel && link_posts(link) - link->burst_start == 1;
		/* On tcp everything is served, and so in order already. */
		if (!fence || !link->channel || link->path != PATH_TCP)
			link_await_end(link, fence);
		if (link->channel && link_must_send(link)) {
			burst_send(link);
		} else if (!fence && load_relaxed(&link->source->poller)) { /* The wait will step it. */
			source_unlock(link->source);
			continue;
		}
		queue_retire(queue, link);
		link_unlock(link);
	}
}

int p2prma_fence(p2prma_queue *queue)
{
	int status = check_call(queue, queue->origin->host);
	if (status)
		return status;
	send_and_await(queue, true);
	fence_mapped(queue);
	queue_announce(queue);
	return 0;
}

static bool is_idle(p2prma_queue *queue, void *status)
{
	if (!queue->links_in_use)
		*(int *)status = report(queue);
	return !queue->links_in_use;
}

static never_inline int flush_links(p2prma_queue *queue, int timeout_ms)
{
	int status = check_call(queue, queue->origin->host);
	if (status)
		return status;
	thread_polls++;
	queue->copied = false;
	send_and_await(queue, false);
	fence_mapped(queue);
	if (queue_wait(queue, is_idle, &status, timeout_ms))
		return status;
	return fail(ETIMEDOUT, "operations are still under way; flush again to go on waiting");
}

int p2prma_flush(p2prma_queue *queue, int timeout_ms)
{
	if (unlikely(!queue) || unlikely(queue->links_in_use | (unsigned)queue->unreported.status | queue->copied))
		return flush_links(queue, timeout_ms);
	fence_mapped(queue);
	return 0;
}

struct harvest {
	p2prma_completion *completions;
	size_t max, count;
};

static bool take_completions(p2prma_queue *queue, void *argument)
{
	struct harvest *harvest = argument;
	if (unlikely(queue->unreported.status) && harvest->max)
		harvest->completions[harvest->count++] = (p2prma_completion){nullptr, report(queue)};
	for (; queue->completion_count && harvest->count < harvest->max; queue->completion_count--, queue->cookies--) {
		const struct completion *completion =
			&queue->completions[queue->first_completion++ % P2PRMA_QUEUE_DEPTH];
		harvest->completions[harvest->count++] = (p2prma_completion){completion->cookie, completion->status};
		if (unlikely(completion->status))
			explain_failure(completion->status, completion->message);
	}
	if (!queue->completion_count)
		queue->first_completion = 0; /* Keeps to the lines and pages that are warm. */
	if (unlikely(queue->wants_room) && queue->cookies < P2PRMA_QUEUE_DEPTH) {
		queue->wants_room = false;
		queue->has_room_news = true;
	}
	return harvest->count || queue->has_room_news || !harvest->max;
}

int p2prma_queue_poll(p2prma_queue *queue, p2prma_completion *completions, size_t max, int timeout_ms)
{
	int status = check_call(queue && (completions || !max), queue->origin->host);
	if (status)
		return status;
	struct harvest harvest = {completions, max, 0};
	if (unlikely(queue->refused) && queue_end_room_news(queue, nullptr, 0))
		timeout_ms = 0;
	thread_polls++;
	queue_wait(queue, take_completions, &harvest, timeout_ms);
	if (harvest.count)
		fence_mapped(queue);
	return (int)harvest.count;
}
