/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma_submit. */
#include "origin/post.h"

#include <limits.h>

/* How much of a contiguous descriptor is in use. */
enum extras { NO_EXTRAS, COOKIE_ONLY, NOTICE_ONLY, ALL_EXTRAS };

/* Copies just the fields in use, so that the compiler knows the others and the action. */
static always_inline_ bool try_submit_as(p2prma_queue *queue, unsigned action, const p2prma_op *given,
					 enum extras extras, enum scope scope, bool prompt)
{
	bool all = extras == ALL_EXTRAS, notices = all || extras == NOTICE_ONLY;
	p2prma_op op = extras == NOTICE_ONLY ? contiguous(action, given->remote, 0, nullptr, 0, 0)
					     : contiguous(action, given->remote, given->offset, given->local,
							  given->count, all ? given->signal_add : 0);
	op.cookie = all || extras == COOKIE_ONLY ? given->cookie : nullptr;
	op.type = all ? given->type : P2PRMA_BYTE;
	op.local_region = all ? given->local_region : nullptr;
	op.notice = given->notice;
	op.notice_length = notices ? given->notice_length : 0;
	return try_post(queue, &op, (struct post_mode){.prompt = prompt}, scope);
}

static always_inline_ bool try_submit(p2prma_queue *queue, const p2prma_op *op, enum extras extras, enum scope scope,
				      bool prompt)
{
	return likely(op->action == P2PRMA_PUT)
		       ? try_submit_as(queue, P2PRMA_PUT, op, extras, scope, prompt)
		       : op->action == P2PRMA_GET && try_submit_as(queue, P2PRMA_GET, op, extras, scope, prompt);
}

/* 0 for a contiguous operation. */
static always_inline_ uint64_t rare_fields(const p2prma_op *op)
{
	return op->rows | (uintptr_t)op->pieces | op->piece_count | op->reserved[0] | op->reserved[1];
}

/* Beside the notice and the cookie. */
static always_inline_ uint64_t extra_fields(const p2prma_op *op)
{
	return op->type | (uintptr_t)op->local_region | op->signal_add;
}

static always_inline_ bool is_bare_notice(const p2prma_op *op)
{
	return op->action == P2PRMA_PUT && !(op->count | op->offset | extra_fields(op) | (uintptr_t)op->cookie) &&
	       op->notice_length;
}

/* Returns 1, or fails. */
static never_inline int submit_one(p2prma_queue *queue, const p2prma_op *op, bool prompt)
{
	bool posted = !rare_fields(op) &&
		      (is_bare_notice(op) ? try_submit_as(queue, P2PRMA_PUT, op, NOTICE_ONLY, ANY_SIZE, prompt)
					  : try_submit(queue, op, ALL_EXTRAS, ANY_SIZE, prompt));
	return posted ? 1 : post(queue, op, (struct post_mode){.prompt = prompt}) ?: 1;
}

/* Each link is sent to once, however its operations are interleaved. */
static int submit_batch(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	int accepted = 0, status = 0;
	for (size_t bytes = 0; (size_t)accepted < MIN(count, INT_MAX) && bytes < STEP_BYTES; accepted++) {
		const p2prma_op *op = &ops[accepted];
		if ((status = submit_one(queue, op, false)) < 0)
			break;
		bytes += op->count * type_size(op->type) * (op->rows ?: 1);
		for (size_t i = 0; i < op->piece_count && bytes < STEP_BYTES; i++)
			bytes += op->pieces[i].count * type_size(op->type);
	}
	for (int i = 0; i < accepted; i++) {
		struct link *link = link_find(&queue->table, ops[i].remote);
		if (!link || !link->is_busy || link->batch == queue->batches + 1)
			continue;
		link->batch = queue->batches + 1;
		link_lock(link);
		if (link->channel)
			burst_send(link);
		link_unlock(link);
	}
	link_leave(&queue->table);
	queue->batches++;
	return accepted ?: status;
}

static never_inline int submit(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	int status = check_call(queue && (ops || !count), queue->origin->host);
	if (status)
		return status;
	if (unlikely(queue->refused) && count)
		queue_end_room_news(queue, ops, MIN(count, P2PRMA_QUEUE_DEPTH));
	status = count == 1 ? submit_one(queue, ops, true) : submit_batch(queue, ops, count);
	queue_announce(queue);
	return status;
}

with_vectors static never_inline int submit_medium(p2prma_queue *queue, const p2prma_op *op)
{
	return try_submit(queue, op, COOKIE_ONLY, MAPPED_MEDIUM, true) ? 1 : submit_one(queue, op, true);
}

static always_inline_ int submit_small(p2prma_queue *queue, const p2prma_op *op, enum extras extras)
{
	if (likely(try_submit(queue, op, extras, SMALL, true)))
		return 1;
	return is_medium(op->count) && has_vectors() ? submit_medium(queue, op) : submit_one(queue, op, true);
}

/* Apart, as it has registers to save. */
static never_inline int submit_with_cookie(p2prma_queue *queue, const p2prma_op *op)
{
	return submit_small(queue, op, COOKIE_ONLY);
}

int p2prma_submit(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	if (unlikely(count != 1) || unlikely(!queue) || unlikely(queue->refused) || unlikely(!ops) ||
	    ready_fd_is_open(&queue->table.ready))
		return submit(queue, ops, count);
	if (unlikely(rare_fields(ops) | extra_fields(ops) | ops->notice_length))
		return submit_one(queue, ops, true);
	return ops->cookie ? submit_with_cookie(queue, ops) : submit_small(queue, ops, NO_EXTRAS);
}
