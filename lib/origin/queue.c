/* SPDX-License-Identifier: BSD-3-Clause */
/* A queue's life, and its table of links. */
#include "origin/retire.h"

#include "base/descriptor.h"
#include "base/memcheck.h"
#include "context.h"
#include "progress/wait.h"

#include <stdlib.h>
#include <sys/mman.h>

constexpr uint64_t CLOSE_PATIENCE = 5 * SECOND;

int p2prma_queue_fd(p2prma_queue *queue)
{
	int status = check_call(queue, queue->origin->host);
	if (status || ready_fd_is_open(&queue->table.ready))
		return status ?: queue->table.ready.fd;
	int fd = ready_fd_open(&queue->table.ready);
	for (struct link *link = TAILQ_FIRST(&queue->busy); link; link = TAILQ_NEXT(link, in_busy)) {
		link_lock(link);
		link_unlock(link);
	}
	queue_announce(queue);
	return surface(fd);
}

static bool has_dialed(p2prma_queue *, void *argument)
{
	struct link *link = argument;
	link_lock(link);
	link_step(link);
	bool dialed = !link->dialing;
	link_unlock(link);
	return dialed;
}

static int connect_link(p2prma_queue *queue, struct link *link, int timeout_ms, const char **path)
{
	int status = 0;
	link_lock(link);
	link_step(link); /* An old connection may have ended. */
	queue_retire(queue, link);
	link->dial_awaited = true;
	link_dial(link);
	link_unlock(link);
	queue_wait(queue, has_dialed, link, timeout_ms);

	link_lock(link);
	if (link->dialing)
		status = fail(ETIMEDOUT, PEER_NAME " has not answered in %d ms", peer_name(link->peer), timeout_ms);
	else if (!link->channel)
		status = explain_failure(link->dial_failure.status, link->dial_failure.message);
	else if (path)
		*path = path_names[link->path];
	link->dial_awaited = false;
	link->dial_failure = (struct pending){};
	link_unlock(link);
	return status;
}

/* Starts a public call on a link, which link_leave ends. */
static int find_link(p2prma_queue *queue, const p2prma_remote *remote, struct link **link)
{
	if (remote->peer->origin != queue->origin)
		return fail(EINVAL, "the remote and the queue belong to different contexts");
	*link = link_find(&queue->table, remote);
	return *link ? 0 : fail(ENOMEM, "out of memory");
}

int p2prma_remote_connect(p2prma_queue *queue, p2prma_remote *remote, int timeout_ms, const char **path)
{
	struct link *link;
	int status = check_call(queue && remote, queue->origin->host);
	if (status)
		return status;
	status = find_link(queue, remote, &link) ?: connect_link(queue, link, timeout_ms, path);
	link_leave(&queue->table);
	return status;
}

int p2prma_disconnect(p2prma_queue *queue, p2prma_remote *remote)
{
	struct link *link;
	int status = check_call(queue && remote, queue->origin->host);
	if (status)
		return status;
	if (!(status = find_link(queue, remote, &link))) {
		link_lock(link);
		link_say_farewell(link, true);
		link_disconnect(link, fault(ECONNRESET, "p2prma_disconnect gave up on it, so the outcome is unknown"));
		queue_retire(queue, link);
		link_unlock(link);
		queue_announce(queue);
	}
	link_leave(&queue->table);
	return status;
}

int p2prma_queue_open(p2prma_context *context, p2prma_queue **opened)
{
	int status = check_call(context && opened, &context->host);
	if (status)
		return status;
	p2prma_queue *queue = map_sparse(sizeof(*queue)); /* Most of its completions are never touched. */
	if (!queue)
		return fail(ENOMEM, "out of memory");
	mapping_holds_pointers(queue, sizeof(*queue), true);
	queue->origin = &context->origin;
	queue->owner = &context->owner;
	queue->table.ready = (struct ready_fd)READY_FD_INITIALIZER;
	TAILQ_INIT(&queue->busy);
	pthread_mutex_lock(&context->origin.lock);
	queue->table.number = context->origin.queues_opened++;
	LIST_INSERT_HEAD(&context->origin.queues, queue, in_origin);
	pthread_mutex_unlock(&context->origin.lock);
	*opened = queue;
	return 0;
}

int p2prma_queue_close(p2prma_queue *queue)
{
	if (!queue || queue->origin->host->inherited)
		return 0;
	struct origin *origin = queue->origin;
	int status;
	struct deadline deadline = deadline_after(CLOSE_PATIENCE);
	while ((status = p2prma_flush(queue, 250)) == -ETIMEDOUT && !deadline_passed(&deadline, true))
		;
	if (status == -ETIMEDOUT)
		error_set("operations were still under way after five seconds, and their outcome is unknown");
	for (size_t number = 0; number < queue->table.places; number++) {
		pthread_mutex_lock(&origin->lock);
		struct link *link = queue->table.links[number];
		store_relaxed(&queue->table.use, link ? (uintptr_t)link->peer + LOCKING : 0);
		pthread_mutex_unlock(&origin->lock);
		if (!link)
			continue;
		link_lock(link);
		link_say_farewell(link, false);
		link_disconnect(link, fault(ECANCELED, "the queue was closed"));
		link->wants_room = link->has_room_news = false;
		link->wants_credit = 0;
		queue_retire(queue, link);
		link_close(link);
	}
	pthread_mutex_lock(&origin->lock);
	LIST_REMOVE(queue, in_origin);
	pthread_mutex_unlock(&origin->lock);
	while (queue->completion_count--)
		free(queue->completions[queue->first_completion++ % P2PRMA_QUEUE_DEPTH].message);
	free(queue->unreported.message);
	while (atomic_load(&queue->wakes) >= WAKER) /* Its wake may have been reported before its call has returned. */
		clock_pause(MICROSECOND);
	descriptor_close(queue->table.ready.fd);
	free(queue->table.links);
	mapping_holds_pointers(queue, sizeof(*queue), false);
	munmap(queue, sizeof(*queue));
	return status;
}

void queue_add_counters(const p2prma_queue *queue, struct counters *sum)
{
	for (size_t number = 0; number < queue->table.places; number++)
		if (queue->table.links[number])
			counters_merge(sum, &queue->table.links[number]->counters);
}

void queue_make_inert(p2prma_queue *queue)
{
	queue->table.unlocked_places = 0;
	queue->links_in_use = 1;
}
