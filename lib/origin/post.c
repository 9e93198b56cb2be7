/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The posting calls. Each makes a descriptor, and sends it down the one pipeline: check, route, emit. Those steps are
 * inline, so the compiler drops from each call what it leaves unused.
 */
#include "origin/check.h"
#include "origin/emit.h"
#include "origin/issue.h"
#include "origin/retire.h"
#include "origin/route.h"
#include "progress/wait.h"

#include <limits.h>
#include <stdlib.h>

/* Unasked, an owner acknowledges nothing, so ask before the pending entries pile up. */
constexpr unsigned AWAIT_EVERY = 256;

#if defined(__x86_64__)
constexpr bool ATOMICS_ARE_FENCES = true;
#else
constexpr bool ATOMICS_ARE_FENCES = false;
#endif

/* How a call posts. */
struct manner {
	bool signals; /* Even if it adds 0. */
	bool prompt;  /* The operation must go with no further call. */
	bool waits;   /* For room. Such a call also copies any amount. */
};

static always_inline_ bool run_mapped(p2prma_queue *queue, struct link *link, _Atomic uint64_t *hazard,
				      const struct operation *operation)
{
	const p2prma_remote *remote = operation->remote;
	const struct tile *tile = &operation->tile;
	if (unlikely(!hazard_set(hazard, remote))) {
		hazard_clear(hazard);
		return false;
	}
	tile_apply(tile, remote->mapped_base + operation->offset);
	if (operation->signals)
		slot_signal(remote->slot, operation->signal_add);
	hazard_clear(hazard);
	atomic_thread_fence(memory_order_acquire); /* As in direct_run. */
	if (tile->action != P2PRMA_PUT && !owner_lives(remote))
		return false;
	traffic_add(&link->counters.traffic[PATH_SHM][ROUTE_MAPPED], 1, tile_bytes(tile));
	if (action_has_source(tile->action) &&
	    !(ATOMICS_ARE_FENCES && (operation->signals || action_is_atomic(tile->action))))
		queue->stores_buffered = true;
	if (operation->cookie)
		queue_complete(queue, (struct completion){.cookie = operation->cookie});
	return true;
}

static always_inline_ bool continue_burst(struct link *link, const struct operation *operation, bool prompt)
{
	const struct tile *tile = &operation->tile;
	if ((prompt && unlikely(!link->holds)) || unlikely(operation->remote->flags & link->unserved) ||
	    (operation->notice_length && unlikely(!link->credits)) ||
	    (needs_entry(operation) && unlikely(link->appended - link->retired >= link->capacity)))
		return false;
	if (likely(link->path != PATH_VERBS))
		return is_one_record(link, tile) && emit_record(link, operation, false);
	if (!link->channel->small_writes || tile->action != P2PRMA_PUT || tile->rows > 1 ||
	    tile->width > COPY_INLINE_MAX || !verbs_moves(operation))
		return false;
	emit_small_write(link, operation);
	return true;
}

/* Posts what needs no lock: see link.h. False: nothing has changed. */
static always_inline_ bool post_unlocked(p2prma_queue *queue, const struct operation *operation, bool prompt)
{
	const p2prma_remote *remote = operation->remote;
	struct link_table *table = &queue->table;
	if (unlikely(operation->tile.gpu) || (operation->cookie && unlikely(queue->cookies == P2PRMA_QUEUE_DEPTH)))
		return false;
	bool posted;
	/* The acquires pair with the stores in direct_run and in review. */
	if (is_mapped(operation, load_acquire(&remote->reach)) && !operation->notice_length) {
		struct link *link = link_enter(table, table->unlocked_places, remote, MAPPING);
		_Atomic uint64_t *hazard;
		posted = likely(link) && likely(hazard = load_acquire(&link->maps[operation->signals])) &&
			 likely(tile_bytes(&operation->tile) <= STEP_BYTES) &&
			 run_mapped(queue, link, hazard, operation);
	} else {
		struct link *link = link_enter(table, table->unlocked_places, remote, WRITING);
		posted = likely(link) && likely(load_relaxed(&link->writer) == this_thread()) &&
			 continue_burst(link, operation, prompt);
	}
	link_leave(table);
	queue->cookies += posted && operation->cookie;
	return posted;
}

static bool grow_pending(struct link *link)
{
	size_t capacity = MAX(2 * link->capacity, 16);
	struct pending *grown = malloc(capacity * sizeof(*grown));
	if (!grown)
		return false;
	for (uint64_t number = link->retired; number < link->appended; number++)
		grown[number % capacity] = *pending_at(link, number);
	free(link->pending);
	link->pending = grown;
	link->capacity = capacity;
	return true;
}

/* Returns 0, or a fault. With `wants_news`, the queue's descriptor will tell when -EAGAIN has passed. */
static int make_room(p2prma_queue *queue, struct link *link, const struct operation *operation, bool wants_news)
{
	if (operation->cookie && queue->cookies == P2PRMA_QUEUE_DEPTH) {
		queue->wants_room = true;
		return fault(EAGAIN, "the queue is full; poll its completions");
	}
	if (!link_has_room(link) || (operation->notice_length && !link->credits)) {
		link_step(link);
		queue_retire(queue, link);
	}
	if (!link_has_room(link)) {
		link->wants_room |= wants_news;
		link_await_end(link, false);
		link_step(link);
		return fault(EAGAIN, "the queue is full; poll it, and submit again");
	}
	if (operation->notice_length && !link->credits) {
		link->wants_credit = true;
		return fault(EAGAIN, "the owner's inbox is full, until it receives its notices");
	}
	return link->appended - link->retired < link->capacity || grow_pending(link) ? 0
										     : fault(ENOMEM, "out of memory");
}

/* Under the link's lock, once there is room. */
static int post_locked(p2prma_queue *queue, struct link *link, const struct operation *operation, struct manner manner)
{
	bool ready = link->channel && STAILQ_EMPTY(&link->backlog);
	if (link->channel)
		link_begin_post(link);
	if (!(ready && likely(link->failures == link->failures_reported && !link->report_due) &&
	      is_one_record(link, &operation->tile) && route_choose(link, operation) == ROUTE_SERVED &&
	      emit_record(link, operation, true))) {
		int status = link_enqueue(link, operation);
		if (status)
			return status;
		if ((link->appended - link->retired) % AWAIT_EVERY == 0)
			link_await_end(link, false);
		queue->stores_buffered = true;
		link_dial(link);
		if (link->channel)
			link_issue(link, manner.waits ? SIZE_MAX : STEP_BYTES);
		else
			link_step(link);
	}
	queue->cookies += operation->cookie != nullptr;
	if (link->channel)
		link_send_or_hold(link, manner.prompt);
	return 0;
}

static bool has_room(p2prma_queue *, void *argument)
{
	struct link *link = argument;
	return link_has_room(link); /* Only this thread changes that. */
}

/* The whole pipeline. It alone explains a failure. */
static never_inline int post(p2prma_queue *queue, const p2prma_op *op, struct manner manner)
{
	struct operation operation;
	int status = (queue ? host_check(queue->origin->host) : fail(EINVAL, "the queue is NULL"))
			     ?: check(queue->owner, op, manner.signals, &operation, true);
	if (status)
		return status;
	manner.prompt |= manner.waits && (operation.signals || tile_bytes(&operation.tile) > P2PRMA_COPY_MAX);
	if (post_unlocked(queue, &operation, manner.prompt))
		return 0;
	struct link *link = link_find(&queue->table, op->remote);
	status = link ? 0 : fail(ENOMEM, "out of memory");
	while (link) {
		link_lock(link);
		status = make_room(queue, link, &operation, !manner.waits)
				 ?: post_locked(queue, link, &operation, manner);
		if (status && !(status == -EAGAIN && manner.waits))
			surface(status);
		queue_retire(queue, link);
		link_unlock(link);
		if (likely(status != -EAGAIN) || !manner.waits)
			break;
		queue_wait(queue, has_room, link, -1);
	}
	link_leave(&queue->table);
	queue->refused |= status == -EAGAIN;
	queue_announce(queue);
	return status;
}

/* As much of it as makes no call, for an operation that is sound. Returns whether that was enough. */
static always_inline_ bool try_post(p2prma_queue *queue, const p2prma_op *op, bool signals, bool prompt)
{
	struct operation operation;
	return likely(queue) && likely(!check(queue->owner, op, signals, &operation, false)) &&
	       likely(post_unlocked(queue, &operation, prompt));
}

static always_inline_ p2prma_op contiguous(unsigned action, p2prma_remote *remote, size_t offset, const void *local,
					   size_t length, uint64_t add)
{
	return (p2prma_op){.action = action,
			   .remote = remote,
			   .offset = offset,
			   .count = length,
			   .local = (void *)local,
			   .signal_add = add};
}

/* Defines a call twice. Up to COPY_INLINE_MAX bytes it copies with no call, and so has no registers to save. */
#define DEFINE_TRANSFER(name, action, pointer)                                                                         \
	static never_inline int any_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset, pointer local,   \
					   size_t length)                                                              \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		if (length > COPY_INLINE_MAX && try_post(queue, &op, false, length > P2PRMA_COPY_MAX))                 \
			return 0;                                                                                      \
		return post_contiguous(queue, action, remote, offset, local, length, nullptr);                         \
	}                                                                                                              \
                                                                                                                       \
	int p2prma_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset, pointer local, size_t length)     \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		if (likely(length - 1 < COPY_INLINE_MAX) && try_post(queue, &op, false, false))                        \
			return 0;                                                                                      \
		return any_##name(queue, remote, offset, local, length);                                               \
	}

static never_inline int post_contiguous(p2prma_queue *queue, unsigned action, p2prma_remote *remote, size_t offset,
					const void *local, size_t length, const uint64_t *add)
{
	const p2prma_op op = contiguous(action, remote, offset, local, length, add ? *add : 0);
	return post(queue, &op, (struct manner){.signals = add, .waits = true});
}

DEFINE_TRANSFER(put, P2PRMA_PUT, const void *)
DEFINE_TRANSFER(get, P2PRMA_GET, void *)

int p2prma_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length,
		      uint64_t add)
{
	const p2prma_op op = contiguous(P2PRMA_PUT, remote, offset, source, length, add);
	return try_post(queue, &op, true, true)
		       ? 0
		       : post_contiguous(queue, P2PRMA_PUT, remote, offset, source, length, &add);
}

int p2prma_get_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *destination, size_t length,
		      uint64_t add)
{
	return post_contiguous(queue, P2PRMA_GET, remote, offset, destination, length, &add);
}

static always_inline_ p2prma_op on_word(unsigned action, p2prma_remote *remote, size_t offset, uint64_t *operands,
					uint64_t *previous)
{
	return (p2prma_op){.action = action,
			   .type = P2PRMA_U64,
			   .remote = remote,
			   .offset = offset,
			   .count = 1,
			   .local = &operands[0],
			   .expected = &operands[1],
			   .previous = previous};
}

static never_inline int post_on_word(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t operand,
				     uint64_t *previous, const uint64_t *expected)
{
	uint64_t operands[] = {operand, expected ? *expected : 0};
	const p2prma_op op = on_word(expected ? P2PRMA_COMPARE_SWAP : P2PRMA_ADD, remote, offset, operands, previous);
	return post(queue, &op, (struct manner){.waits = true});
}

int p2prma_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous)
{
	uint64_t operands[] = {add, 0};
	const p2prma_op op = on_word(P2PRMA_ADD, remote, offset, operands, previous);
	return try_post(queue, &op, false, false) ? 0 : post_on_word(queue, remote, offset, add, previous, nullptr);
}

int p2prma_compare_swap(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t expected, uint64_t desired,
			uint64_t *previous)
{
	uint64_t operands[] = {desired, expected};
	const p2prma_op op = on_word(P2PRMA_COMPARE_SWAP, remote, offset, operands, previous);
	return try_post(queue, &op, false, false) ? 0
						  : post_on_word(queue, remote, offset, desired, previous, &expected);
}

/* A descriptor that uses only these fields, as most do, with its action known to the compiler. */
static always_inline_ bool try_submit_as(p2prma_queue *queue, unsigned action, const p2prma_op *given, bool extras,
					 bool prompt)
{
	p2prma_op op = contiguous(action, given->remote, given->offset, given->local, given->count, 0);
	op.cookie = given->cookie;
	if (extras) {
		op.signal_add = given->signal_add;
		op.notice = given->notice;
		op.notice_length = given->notice_length;
	}
	return try_post(queue, &op, false, prompt);
}

static always_inline_ bool is_contiguous(const p2prma_op *op)
{
	return !(op->type | op->rows | (uintptr_t)op->local_region | op->reserved[0] | op->reserved[1] |
		 op->reserved[2] | op->reserved[3]);
}

static int submit_one(p2prma_queue *queue, const p2prma_op *op, bool prompt)
{
	if (is_contiguous(op) && (op->action == P2PRMA_PUT   ? try_submit_as(queue, P2PRMA_PUT, op, true, prompt)
				  : op->action == P2PRMA_GET ? try_submit_as(queue, P2PRMA_GET, op, true, prompt)
							     : false))
		return 0;
	return post(queue, op, (struct manner){.prompt = prompt});
}

/* Each link is sent to once, however its operations are interleaved. */
static int submit_batch(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	int accepted = 0, status = 0;
	for (size_t bytes = 0; (size_t)accepted < MIN(count, INT_MAX) && bytes < STEP_BYTES; accepted++) {
		const p2prma_op *op = &ops[accepted];
		if ((status = submit_one(queue, op, false)))
			break;
		bytes += op->count * type_size(op->type) * (op->rows ?: 1);
	}
	for (int i = 0; i < accepted; i++) {
		struct link *link = link_find(&queue->table, ops[i].remote);
		if (!link || !link->is_busy || link->batch == queue->batches + 1)
			continue;
		link->batch = queue->batches + 1;
		link_lock(link);
		if (link->channel)
			link_end_burst(link);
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
	if (unlikely(queue->refused)) {
		queue_advance(queue, false);
		queue->has_room_news = false;
		queue->refused = queue->wants_room;
		for (const struct link *link = TAILQ_FIRST(&queue->busy); link; link = TAILQ_NEXT(link, in_busy))
			queue->refused |= link->wants_room || link->wants_credit;
	}
	status = count == 1 ? submit_one(queue, ops, true) ?: 1 : submit_batch(queue, ops, count);
	queue_announce(queue);
	return status;
}

int p2prma_submit(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	bool small = likely(count == 1) && likely(queue) && likely(ops) && likely(ops->count - 1 < COPY_INLINE_MAX) &&
		     likely(is_contiguous(ops)) && likely(!(ops->signal_add | ops->notice_length)) &&
		     likely(!queue->refused) && !ready_fd_is_open(&queue->table.ready);
	if (small && (ops->action == P2PRMA_PUT	  ? try_submit_as(queue, P2PRMA_PUT, ops, false, true)
		      : ops->action == P2PRMA_GET ? try_submit_as(queue, P2PRMA_GET, ops, false, true)
						  : false))
		return 1;
	return submit(queue, ops, count);
}
