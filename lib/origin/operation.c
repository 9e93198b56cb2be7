/* SPDX-License-Identifier: BSD-3-Clause */
/* Operations' records, and how operations end: completions, failures and their reports. */
#include "origin/queue.h"

#include <stdio.h>
#include <stdlib.h>

#define SPARES_MAX 1024

/* Before an operation begins, so that it can't run out of memory half-way. */
bool operations_restock(p2prma_queue *queue)
{
	if (!queue->spare_operations && (queue->spare_operations = calloc(1, sizeof(struct operation))))
		queue->spare_count++;
	queue->spare_kept = queue->spare_kept ?: malloc(sizeof(struct kept));
	return queue->spare_operations && queue->spare_kept;
}

void operations_free(p2prma_queue *queue)
{
	for (struct operation *operation; (operation = queue->spare_operations); free(operation))
		queue->spare_operations = operation->next;
	free(queue->spare_kept);
}

int operation_keep(p2prma_queue *queue, struct operation *operation)
{
	struct tile *tile = &operation->tile;
	bool small = action_has_source(tile->action) && tile_bytes(tile) && tile_bytes(tile) <= P2PRMA_COPY_MAX;
	atomic_fetch_add(&operation->remote->holders, 1);
	if (!small && !operation->notice_length)
		return 0;
	struct kept *kept = operation->kept = queue->spare_kept;
	queue->spare_kept = NULL;
	if (operation->notice_length)
		operation->notice = memcpy(kept->notice, operation->notice, operation->notice_length);
	if (!small)
		return 0;
	struct tile packing = *tile;
	packing.remote_stride = tile->width;
	int status = 0;
	if (tile->gpu)
		status = gpu_apply(&packing, kept->local);
	else
		copy_rows(kept->local, tile->width, tile->local, tile->local_stride, tile->width, tile->rows);
	if (status)
		return status;
	tile->gpu = NULL;
	tile->local = kept->local;
	if (tile->expected) {
		copy_rows(kept->expected, tile->width, tile->expected, tile->local_stride, tile->width, tile->rows);
		tile->expected = kept->expected;
	}
	tile->local_stride = tile->width;
	return 0;
}

void operation_unkeep(p2prma_queue *queue, struct operation *operation)
{
	remote_release(operation->remote);
	if (queue->spare_kept)
		free(operation->kept);
	else
		queue->spare_kept = operation->kept;
}

void link_turn_busy(struct link *link)
{
	TAILQ_INSERT_TAIL(&link->queue->busy, link, in_busy);
	queue_unsettle(link->queue);
	link_set_lane(link, LANE_ORDERED, false);
}

void link_note_fault(struct link *link, int status)
{
	struct failure *latest = &link->queue->latest;
	link->last_fault = latest->status = status;
	snprintf(latest->text, sizeof(latest->text), PEER_NAME ": %s", peer_name(link->peer), last_cause());
}

/* The owner goes on cancelling signals until it hears which of its failures the caller knows of. */
static void link_forgive(struct link *link)
{
	link->failures_reported = link->failures;
	link->forgiven_requests = link->acknowledged;
	link->forgiven_moves = link->channel ? link->channel->moves_lost : 0;
	link->forgive_due = link->channel;
}

void operation_fail(struct link *link, struct operation *operation, int status)
{
	p2prma_queue *queue = link->queue;
	if (operation->status && operation->kind == RECORD_SINGLE) {
		/* Its moves and its signal may each fail, but it is reported once. */
		if (link->failures == link->failures_reported)
			link_forgive(link);
		return;
	}
	operation->status = status;
	count_event(&queue->counters, ERRORS, 1);
	link_note_fault(link, status);
	if (operation->cookie)
		return;
	if (link->failures++ == link->failures_reported)
		LIST_INSERT_HEAD(&queue->failed, link, in_failed);
	link_set_lane(link, LANE_ORDERED, false);

	if (!queue->unreported.status)
		queue->unreported = queue->latest;
}

int queue_report(p2prma_queue *queue)
{
	int status = queue->unreported.status;
	if (likely(!status))
		return 0;
	struct link *link;
	LIST_FOREACH(link, &queue->failed, in_failed)
		link_forgive(link);
	LIST_INIT(&queue->failed);
	queue->unreported.status = 0;
	return fail(-status, "%s", queue->unreported.text);
}

static bool has_finished(const struct link *link, const struct operation *operation)
{
	if (operation == link->unissued || link->acknowledged < operation->end_request)
		return false;
	return !operation->end_move || link->channel->moves_done >= operation->end_move ||
	       (operation->tile.action == P2PRMA_PUT && link->acknowledged > operation->request_after_moves);
}

bool link_retire(struct link *link, bool all)
{
	p2prma_queue *queue = link->queue;
	struct operation *operation = link->first;
	uint64_t before = link->retired;
	for (struct operation *next; operation && (all || has_finished(link, operation)); operation = next) {
		next = operation->next;
		link->retired++;
		if (operation->cookie)
			queue_complete(queue, operation->cookie, operation->status);
		if (queue->spare_count == SPARES_MAX) {
			free(operation);
			continue;
		}
		operation->next = queue->spare_operations;
		queue->spare_operations = operation;
		queue->spare_count++;
	}
	if (link->retired == before)
		return false;
	link->first = operation;
	if (!operation) {
		link->last = NULL;
		TAILQ_REMOVE(&queue->busy, link, in_busy);
	}
	return true;
}

void link_review(struct link *link)
{
	link->express = link->channel && !link->unissued && link->retired >= link->fence;
	if (!link->express) {
		link_set_lane(link, LANE_PLAIN, false);
		link_set_lane(link, LANE_ORDERED, false);
	}
	bool needs_polling = link->push_due || link->push_soon || link->dialing || link->wants_credit ||
			     link->retired < link->settle || link->acknowledged < link->answer_expected;
	if (load_relaxed(&link->needs_polling) != needs_polling)
		store_relaxed(&link->needs_polling, needs_polling);
	if (unlikely(link->wants_room || link->wants_credit) && link_has_room(link) &&
	    (link->wants_room || link->credits)) {
		link->queue->has_room_news = true;
		link->wants_room = false;
		link->wants_credit &= !link->credits;
	}
}
