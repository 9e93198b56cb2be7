/* SPDX-License-Identifier: BSD-3-Clause */
/* A queue's life, and its waits: fence, flush, poll and connect. */
#include "origin/queue.h"

#include "base/memcheck.h"
#include "context.h"

#include <stdlib.h>
#include <sys/mman.h>

#define CLOSE_PATIENCE_MS 5000

struct wait {
	p2prma_queue *queue;
	bool (*done)(p2prma_queue *queue, void *argument);
	void *argument;
	bool polling; /* It will be back soon, and events need not wake the service thread. */
};

static enum readiness advance(void *argument)
{
	const struct wait *wait = argument;
	p2prma_queue *queue = wait->queue;
	bool worked = false;
	queue_lock(queue);
	for (struct link *link = TAILQ_FIRST(&queue->busy), *next; link; link = next) {
		next = TAILQ_NEXT(link, in_busy);
		worked |= link_step(link);
		if (unlikely(!load_relaxed(&link->source.hot)))
			link_attend(link, wait->polling && link->first);
	}
	bool done = wait->done(queue, wait->argument);
	queue_publish(queue);
	return done ? READY : worked ? ADVANCING : NOT_READY;
}

bool queue_wait(p2prma_queue *queue, bool (*done)(p2prma_queue *queue, void *argument), void *argument, int timeout_ms)
{
	/* An event loop is about to sleep, so it must not take the work away from the service thread. */
	struct loop *loop = &queue->origin->host->loop;
	bool event_loop = !timeout_ms && queue->beacon.fd >= 0;
	struct wait wait = {queue, done, argument,
			    .polling = timeout_ms || (!event_loop && load_relaxed(&loop->leased))};
	if (event_loop)
		return advance(&wait) == READY;
	store_relaxed(&queue->user, pthread_self());
	store_relaxed(&queue->waiting, true);
	bool ready = loop_wait(loop, &queue->waitpoint, advance, &wait, timeout_ms);
	store_relaxed(&queue->waiting, false);
	return ready;
}

/* A direct store may still be in this core's buffer, where a later load would overtake it. Returns whether that was
 * all. */
static bool drain_stores(p2prma_queue *queue)
{
	atomic_thread_fence(memory_order_seq_cst); /* Pairs with this same fence in other origins. */
	if (queue->head.settled_at == UINT64_MAX)
		return false;
	queue->head.settled_at = queue->head.operations[1];
	return true;
}

int p2prma_fence(p2prma_queue *queue)
{
	int status = check_call(queue, queue->origin->host);
	if (status)
		return status;
	if (p2prma_is_settled_(queue) || drain_stores(queue))
		return 0;
	queue_lock(queue);
	struct link *link;
	TAILQ_FOREACH(link, &queue->busy, in_busy) {
		if (link->fence == link->appended && link->last->kind == RECORD_SINGLE)
			continue;
		link->push_due = true;
		/* On tcp everything is served, and so in order already. */
		if (!link->channel || link->path != PATH_TCP) {
			link->fence = link->appended;
			link_settle(link);
		}
		if (link->channel)
			link_push(link);
		link_attend(link, false);
	}
	queue_publish(queue);
	return 0;
}

static bool is_idle(p2prma_queue *queue, void *status)
{
	if (!TAILQ_EMPTY(&queue->busy))
		return false;
	*(int *)status = queue_report(queue);
	queue->head.settled_at = queue->head.operations[1];
	return true;
}

static never_inline int flush_slowly(p2prma_queue *queue, int timeout_ms)
{
	int status = host_check(queue->origin->host);
	if (status || (queue->head.settled_at != UINT64_MAX && drain_stores(queue)))
		return status;
	p2prma_count_(&queue->waits, 1);
	queue_lock(queue);
	struct link *link;
	TAILQ_FOREACH(link, &queue->busy, in_busy) {
		link_settle(link);
		if (link->channel)
			link_push(link);
	}
	drain_stores(queue); /* While the requests are on their way. */
	bool idle = is_idle(queue, &status);
	queue_publish(queue);
	if (idle || queue_wait(queue, is_idle, &status, timeout_ms))
		return status;
	return fail(ETIMEDOUT, "operations are still under way after %d ms; flush again to go on waiting", timeout_ms);
}

hot_entry int p2prma_flush(p2prma_queue *queue, int timeout_ms)
{
	if (unlikely(!queue))
		return fail(EINVAL, "the queue is NULL");
	return likely(p2prma_is_settled_(queue)) ? 0 : flush_slowly(queue, timeout_ms);
}

struct harvest {
	p2prma_completion *completions;
	size_t max, count;
};

static void explain(const p2prma_queue *queue, int status)
{
	char scratch[128];
	error_set("%s",
		  status == queue->latest.status ? queue->latest.text : strerror_r(-status, scratch, sizeof(scratch)));
}

static bool take_completions(p2prma_queue *queue, void *argument)
{
	struct harvest *harvest = argument;
	if (unlikely(queue->unreported.status) && harvest->max)
		harvest->completions[harvest->count++] = (p2prma_completion){NULL, queue_report(queue)};
	for (; queue->completion_count && harvest->count < harvest->max; queue->completion_count--, queue->cookies--) {
		p2prma_completion completion = queue->completions[queue->first_completion++ % P2PRMA_QUEUE_DEPTH];
		harvest->completions[harvest->count++] = completion;
		if (unlikely(completion.status))
			explain(queue, completion.status);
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
	p2prma_count_(&queue->waits, 1);
	queue_lock(queue);
	if (queue->has_room_news)
		timeout_ms = 0;
	queue->has_room_news = false;
	struct link *link;
	TAILQ_FOREACH(link, &queue->busy, in_busy)
		link->push_due = true;
	bool done = TAILQ_EMPTY(&queue->busy) && take_completions(queue, &harvest);
	queue_publish(queue);
	if (!done)
		queue_wait(queue, take_completions, &harvest, timeout_ms);
	return (int)harvest.count;
}

int p2prma_queue_fd(p2prma_queue *queue)
{
	int status = check_call(queue, queue->origin->host);
	if (status)
		return status;
	queue_lock(queue);
	int fd = beacon_fd(&queue->beacon);
	queue_publish(queue);
	return surface(fd);
}

static bool has_dialed(p2prma_queue *queue, void *argument)
{
	(void)queue;
	struct link *link = argument;
	link_step(link);
	link_attend(link, false);
	return !link->dialing;
}

int p2prma_remote_connect(p2prma_queue *queue, p2prma_remote *remote, int timeout_ms, const char **path)
{
	int status = check_call(queue && remote, queue->origin->host);
	if (status)
		return status;
	if (remote->peer->origin != queue->origin)
		return fail(EINVAL, "the remote and the queue belong to different contexts");
	queue_lock(queue);
	struct link *link = link_for(queue, remote->peer);
	if (link) {
		link->awaited = true;
		link_step(link); /* An old connection may have ended. */
		link_dial(link);
	}
	queue_publish(queue);
	if (!link)
		return fail(ENOMEM, "out of memory");
	queue_wait(queue, has_dialed, link, timeout_ms);

	queue_lock(queue);
	link->awaited = false;
	if (link->dialing)
		status = fail(ETIMEDOUT, PEER_NAME " has not answered in %d ms", peer_name(link->peer), timeout_ms);
	else if (!link->channel)
		explain(queue, status = link->last_fault);
	else if (path)
		*path = path_names[link->path];
	queue_unlock(queue);
	return status;
}

int p2prma_queue_open(p2prma_context *context, p2prma_queue **opened)
{
	int status = check_call(context && opened, &context->host);
	if (status)
		return status;
	/* Mapped, since most of it is tables that are never touched. */
	p2prma_queue *queue = map_sparse(sizeof(*queue));
	if (!queue)
		return fail(ENOMEM, "out of memory");
	mapping_holds_pointers(queue, sizeof(*queue), true);
	queue->origin = &context->origin;
	queue->beacon.fd = -1;
	TAILQ_INIT(&queue->busy);
	pthread_mutex_lock(&context->origin.lock);
	LIST_INSERT_HEAD(&context->origin.queues, queue, in_origin);
	pthread_mutex_unlock(&context->origin.lock);
	*opened = queue;
	return 0;
}

void queue_add_counters(const p2prma_queue *queue, struct counters *sum)
{
	counters_merge(sum, &queue->counters);
	for (int undrained = 0; undrained < 2; undrained++)
		traffic_add(&sum->traffic[PATH_SHM][ROUTE_MAPPED],
			    __atomic_load_n(&queue->head.operations[undrained], __ATOMIC_RELAXED),
			    __atomic_load_n(&queue->head.bytes[undrained], __ATOMIC_RELAXED));
}

int p2prma_queue_close(p2prma_queue *queue)
{
	if (!queue || queue->origin->host->inherited)
		return 0;
	struct origin *origin = queue->origin;
	int status = p2prma_flush(queue, CLOSE_PATIENCE_MS);
	if (status == -ETIMEDOUT)
		error_set("operations were still under way after %d ms, and their outcome is unknown",
			  CLOSE_PATIENCE_MS);
	queue_lock(queue);
	loop_lock(&origin->host->loop);
	for (uint32_t number = 0; number < queue->link_count; number++)
		if (queue->links[number])
			link_close(queue->links[number]);
	loop_unlock(&origin->host->loop);

	pthread_mutex_lock(&origin->lock);
	queue_add_counters(queue, &origin->closed_queues);
	LIST_REMOVE(queue, in_origin);
	pthread_mutex_unlock(&origin->lock);
	descriptor_close(queue->beacon.fd);
	operations_free(queue);
	free(queue->links);
	mapping_holds_pointers(queue, sizeof(*queue), false);
	munmap(queue, sizeof(*queue));
	return status;
}

/* Sends every call down its slow way, which checks. */
void queue_make_inert(p2prma_queue *queue)
{
	memset(queue->lanes, 0, MIN(queue->link_count, LANES) * sizeof(*queue->lanes));
	queue->link_count = 0;
	store_relaxed(&queue->parked, false);
	queue_unsettle(queue);
}
