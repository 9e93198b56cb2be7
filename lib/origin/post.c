/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The posting calls. Each makes a descriptor, and sends it down the one pipeline: check, route, emit. Those steps are
 * inline, so the compiler drops from each call what it leaves unused.
 */
#include "origin/check.h"
#include "origin/emit.h"
#include "origin/issue.h"
#include "origin/list.h"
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
struct post_mode {
	bool signals; /* Even if it adds 0. */
	bool prompt;  /* The operation must go with no further call. */
	bool waits;   /* For room. Such a call also copies any amount. */
};

/*
 * What one compilation of the steps takes on. The last two make no call, and so save no registers. Each such store
 * waits behind the copy's, and keeps the next operation from starting on its own cache misses.
 */
enum scope { ANY_SIZE, SMALL, MAPPED_MEDIUM };

static always_inline_ bool is_medium(size_t length)
{
	return length > COPY_INLINE_MAX && length <= VECTOR_MAX;
}

static always_inline_ bool run_mapped(p2prma_queue *queue, struct link *link, _Atomic uint64_t *hazard,
				      const struct operation *operation, enum scope scope)
{
	const p2prma_remote *remote = operation->remote;
	const struct tile *tile = &operation->tile;
	if (unlikely(!hazard_set(hazard, remote) || (tile->action != P2PRMA_GET && !owner_lives(remote)))) {
		hazard_clear(hazard);
		return false;
	}
	char *target = remote->mapped_base + operation->offset;
	bool get = tile->action == P2PRMA_GET;
	map_before_put(tile, target);
	if (scope == MAPPED_MEDIUM)
		copy_vectors(get ? tile->local : target, get ? target : tile->local, tile->width, 0);
	else
		tile_apply(tile, target);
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

static always_inline_ bool lacks_credit(const struct link *link, const struct operation *operation)
{
	return operation->notice_length && unlikely(link->credits < notice_credits(operation->notice_length));
}

static always_inline_ bool continue_burst(struct link *link, const struct operation *operation, bool prompt, bool leaf)
{
	const struct tile *tile = &operation->tile;
	if ((prompt && unlikely(!link->holds)) || lacks_credit(link, operation) ||
	    (needs_entry(operation) && unlikely(link->appended - link->retired >= link->capacity)))
		return false;
	const struct target *target = &operation->remote->target;
	if (link->channel->small_write_key == target->key && tile->action == P2PRMA_PUT && tile->rows == 1 &&
	    tile->width - 1 < COPY_INLINE_MAX && !announces(operation)) {
		emit_small_write(link, operation);
		return true;
	}
	if (unlikely(operation->remote->flags & link->rerouted_flags) && !rides_with_notice(link, operation))
		return false;
	if (leaf)
		return likely(link->key == target->key) && likely(link->slot == target->slot) &&
		       emit_record(link, operation, 0, false);
	return is_one_record(link, operation) && emit_record(link, operation, link_flags(link, target), false);
}

/* Posts what needs no lock: see link.h. False: nothing has changed. */
static always_inline_ bool post_unlocked(p2prma_queue *queue, const struct operation *operation, bool prompt,
					 enum scope scope)
{
	const p2prma_remote *remote = operation->remote;
	struct link_table *table = &queue->table;
	if (unlikely(operation->tile.gpu) || (operation->cookie && unlikely(queue->cookies == P2PRMA_QUEUE_DEPTH)))
		return false;
	if (scope == MAPPED_MEDIUM && !operation->in_reach)
		return false;
	bool posted;
	/* The acquire pairs with the stores in review. */
	if (operation->in_reach && !operation->notice_length) {
		struct link *link = link_enter(table, table->unlocked_places, remote, MAPPING);
		_Atomic uint64_t *hazard;
		posted = likely(link) && likely(hazard = load_acquire(&link->maps[operation->signals])) &&
			 likely(tile_bytes(&operation->tile) <= STEP_BYTES) &&
			 run_mapped(queue, link, hazard, operation, scope);
	} else {
		struct link *link = link_enter(table, table->unlocked_places, remote, WRITING);
		posted = likely(link) && likely(load_relaxed(&link->writer) == this_thread()) &&
			 continue_burst(link, operation, prompt, scope == SMALL);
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

static always_inline_ bool has_room_for(const p2prma_queue *queue, const struct link *link,
					const struct operation *operation)
{
	return !(operation->cookie && unlikely(queue->cookies == P2PRMA_QUEUE_DEPTH)) &&
	       !lacks_credit(link, operation) &&
	       !(needs_entry(operation) && unlikely(link->appended - link->retired >= link->capacity));
}

/* Returns 0, or a fault. With `wants_news`, the queue's descriptor will tell when -EAGAIN has passed. */
static int make_room(p2prma_queue *queue, struct link *link, const struct operation *operation, bool wants_news)
{
	if (operation->cookie && queue->cookies == P2PRMA_QUEUE_DEPTH) {
		queue->wants_room = true;
		return fault(EAGAIN, "the queue is full; poll its completions");
	}
	if (!link_has_room(link) || lacks_credit(link, operation)) {
		link_step(link);
		queue_retire(queue, link);
	}
	if (!link_has_room(link)) {
		link->wants_room |= wants_news;
		link_await_end(link, false);
		link_step(link);
		return fault(EAGAIN, "the queue is full; poll it, and submit again");
	}
	if (lacks_credit(link, operation)) {
		link->wants_credit = notice_credits(operation->notice_length);
		return fault(EAGAIN, "the owner's inbox is full, until it receives its notices");
	}
	return link->appended - link->retired < link->capacity || grow_pending(link) ? 0
										     : fault(ENOMEM, "out of memory");
}

/* Copies or moves in one step, and leaves to a request only a notice, or a signal that must not overtake one. */
static never_inline bool post_direct(p2prma_queue *queue, struct link *link, struct operation *operation,
				     enum route route)
{
	if (!link->hazard)
		return emit_move(link, operation);
	p2prma_remote *remote = operation->remote;
	size_t bytes = tile_bytes(&operation->tile);
	bool by_request = operation->notice_length || (operation->signals && link->acknowledged != link->requests);
	if (bytes > STEP_BYTES || involves_gpu(operation) || !link_has_reached(link, link->fence) ||
	    (by_request && !channel_reserve(link->channel, RECORD_OVERHEAD + operation->notice_length)) ||
	    direct_run(link->hazard, remote, operation->offset, &operation->tile,
		       route == ROUTE_MAPPED ? remote->mapped_base : nullptr, by_request ? 0 : operation->signal_add))
		return false;
	traffic_add(&link->counters.traffic[PATH_SHM][route], 1, bytes);
	link->kernel_copies += route == ROUTE_MOVED && bytes < KERNEL_COPY_MIN;
	queue->stores_buffered = true;
	queue->copied |= route == ROUTE_MOVED;
	if (by_request) {
		operation->tile = (struct tile){.action = P2PRMA_PUT, .rows = 1};
		unsigned flags = link_flags(link, &remote->target) | (operation->signals ? REQUEST_ANSWER : 0);
		track(link, operation, ROUTE_SERVED, (struct mark){.requests = link->requests + 1});
		emit_request(link, operation, &operation->tile,
			     request_for(operation, &operation->tile, 0, true, flags));
	} else if (operation->cookie) {
		queue_complete(queue, (struct completion){.cookie = operation->cookie});
	}
	return true;
}

/* Under the link's lock: posts an operation at once, if it takes one step and nothing is in its way. */
static always_inline_ bool post_at_once(p2prma_queue *queue, struct link *link, const struct operation *operation)
{
	if (unlikely(!link->channel))
		return false;
	burst_begin_post(link);
	if (unlikely(!STAILQ_EMPTY(&link->backlog) || link->failures != link->failures_reported || link->report_due) ||
	    !has_room_for(queue, link, operation))
		return false;
	enum route route = route_choose(link, operation);
	if (route < ROUTE_SERVED) /* A copy, so that the caller's stays in registers. */
		return post_direct(queue, link, (struct operation[]){*operation}, route);
	return route == ROUTE_SERVED && is_one_record(link, operation) &&
	       emit_record(link, operation, link_flags(link, &operation->remote->target), true);
}

/* Likewise, for any operation. Returns 0 or a fault. */
static int post_transfer(p2prma_queue *queue, struct link *link, const struct operation *operation,
			 const struct list *list, struct post_mode mode)
{
	int status = make_room(queue, link, operation, !mode.waits);
	/* An array's operations must not each take a step through what earlier calls have left. */
	size_t budget = mode.waits ? SIZE_MAX : mode.prompt || STAILQ_EMPTY(&link->backlog) ? STEP_BYTES : 0;
	if (status || (!list && post_at_once(queue, link, operation)) || (status = link_enqueue(link, operation, list)))
		return status;
	if ((link->appended - link->retired) % AWAIT_EVERY == 0)
		link_await_end(link, false);
	queue->stores_buffered = queue->copied = true;
	link_dial(link);
	if (link->channel)
		link_issue(link, budget);
	else
		link_step(link);
	return 0;
}

static void end_post(p2prma_queue *queue, struct link *link, bool posted, bool prompt)
{
	if (posted && link->channel)
		burst_send_or_hold(link, prompt);
	queue_retire(queue, link);
	link_unlock(link);
}

static bool has_room(p2prma_queue *, void *argument)
{
	struct link *link = argument;
	return link_has_room(link); /* Only this thread changes that. */
}

static always_inline_ bool is_prompt(const struct operation *operation, struct post_mode mode)
{
	return mode.prompt || (mode.waits && (operation->signals || tile_bytes(&operation->tile) > P2PRMA_COPY_MAX));
}

/* Runs a list that needs no lock, if nothing can refuse its end. Returns whether only that is left. */
static bool run_list_unlocked(p2prma_queue *queue, const struct operation *operation, struct list *list)
{
	if (!list->in_reach || !operation->in_reach || operation->notice_length || list->bytes > STEP_BYTES ||
	    queue->cookies == P2PRMA_QUEUE_DEPTH)
		return false;
	struct link *link = link_enter(&queue->table, queue->table.unlocked_places, operation->remote, MAPPING);
	/* Pairs with the stores in review. */
	_Atomic uint64_t *hazard = link ? load_acquire(&link->maps[operation->signals]) : nullptr;
	if (hazard && link_has_room(link))
		queue->stores_buffered |= list_run_mapped(list, link, hazard, STEP_BYTES) != 0;
	link_leave(&queue->table);
	return list->sending.piece == list->end;
}

/* The whole pipeline. It alone explains a failure. */
static never_inline int post(p2prma_queue *queue, const p2prma_op *op, struct post_mode mode)
{
	struct operation operation;
	struct list checked, *list = op->pieces || op->piece_count ? &checked : nullptr;
	int status = queue ? host_check(queue->origin->host) : fail(EINVAL, "the queue is NULL");
	status = status
			 ?: list ? check_list(queue->owner, op, &operation, list)
				 : check(queue->owner, op, mode.signals, &operation, true);
	if (!status && list && run_list_unlocked(queue, &operation, list))
		list = nullptr;
	if (status || (!list && post_unlocked(queue, &operation, is_prompt(&operation, mode), ANY_SIZE)))
		return status;
	struct link *link = link_find(&queue->table, op->remote);
	status = link ? 0 : fail(ENOMEM, "out of memory");
	while (link) {
		link_lock(link);
		status = post_transfer(queue, link, &operation, list, mode);
		bool again = status == -EAGAIN && mode.waits;
		if (!again)
			surface(status);
		queue->cookies += !status && operation.cookie;
		end_post(queue, link, !status, is_prompt(&operation, mode));
		if (likely(!again))
			break;
		queue_wait(queue, has_room, link, -1);
	}
	link_leave(&queue->table);
	queue->refused |= status == -EAGAIN;
	queue_announce(queue);
	return status;
}

/* Its start: what is in scope, and no transfer. False: go on to the next scope, and at last to post. */
static always_inline_ bool try_post(p2prma_queue *queue, const p2prma_op *op, struct post_mode mode, enum scope scope)
{
	struct operation operation;
	if (unlikely(scope == SMALL ? op->count - 1 >= COPY_INLINE_MAX
				    : scope == MAPPED_MEDIUM && !is_medium(op->count)))
		return false;
	if (unlikely(!queue) || unlikely(check(queue->owner, op, mode.signals, &operation, false)))
		return false;
	bool prompt = is_prompt(&operation, mode);
	if (likely(post_unlocked(queue, &operation, prompt, scope)))
		return true;
	if (scope != ANY_SIZE)
		return false;
	struct link *link = link_enter(&queue->table, queue->table.unlocked_places, op->remote, LOCKING);
	bool posted = false;
	if (likely(link)) {
		link_lock(link);
		posted = post_at_once(queue, link, &operation);
		queue->cookies += posted && operation.cookie;
		if (posted)
			end_post(queue, link, true, prompt);
		else
			source_unlock(link->source);
	}
	link_leave(&queue->table);
	queue_announce(queue);
	return posted;
}

constexpr struct post_mode PLAIN = {.waits = true};
constexpr struct post_mode SIGNALLING = {.signals = true, .waits = true};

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

/* Defines a call once for each scope. */
#define DEFINE_TRANSFER(name, action, pointer)                                                                         \
	static never_inline int any_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset, pointer local,   \
					   size_t length)                                                              \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		if (try_post(queue, &op, PLAIN, ANY_SIZE))                                                             \
			return 0;                                                                                      \
		return post_contiguous(queue, action, remote, offset, local, length, nullptr);                         \
	}                                                                                                              \
                                                                                                                       \
	with_vectors static never_inline int medium_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset,  \
							   pointer local, size_t length)                               \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		return try_post(queue, &op, PLAIN, MAPPED_MEDIUM) ? 0                                                  \
								  : any_##name(queue, remote, offset, local, length);  \
	}                                                                                                              \
                                                                                                                       \
	int p2prma_##name(p2prma_queue *queue, p2prma_remote *remote, size_t offset, pointer local, size_t length)     \
	{                                                                                                              \
		const p2prma_op op = contiguous(action, remote, offset, local, length, 0);                             \
		if (try_post(queue, &op, PLAIN, SMALL))                                                                \
			return 0;                                                                                      \
		return (is_medium(length) && has_vectors() ? medium_##name : any_##name)(queue, remote, offset, local, \
											 length);                      \
	}

static never_inline int post_contiguous(p2prma_queue *queue, unsigned action, p2prma_remote *remote, size_t offset,
					const void *local, size_t length, const uint64_t *add)
{
	const p2prma_op op = contiguous(action, remote, offset, local, length, add ? *add : 0);
	return post(queue, &op, add ? SIGNALLING : PLAIN);
}

DEFINE_TRANSFER(put, P2PRMA_PUT, const void *)
DEFINE_TRANSFER(get, P2PRMA_GET, void *)

int p2prma_put_signal(p2prma_queue *queue, p2prma_remote *remote, size_t offset, const void *source, size_t length,
		      uint64_t add)
{
	const p2prma_op op = contiguous(P2PRMA_PUT, remote, offset, source, length, add);
	return try_post(queue, &op, SIGNALLING, ANY_SIZE)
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

static never_inline int any_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add,
				      uint64_t *previous)
{
	uint64_t operands[] = {add, 0};
	const p2prma_op op = on_word(P2PRMA_ADD, remote, offset, operands, previous);
	return try_post(queue, &op, PLAIN, ANY_SIZE) ? 0 : post(queue, (p2prma_op[]){op}, PLAIN);
}

int p2prma_fetch_add(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t add, uint64_t *previous)
{
	uint64_t operands[] = {add, 0};
	const p2prma_op op = on_word(P2PRMA_ADD, remote, offset, operands, previous);
	return try_post(queue, &op, PLAIN, SMALL) ? 0 : any_fetch_add(queue, remote, offset, add, previous);
}

int p2prma_compare_swap(p2prma_queue *queue, p2prma_remote *remote, size_t offset, uint64_t expected, uint64_t desired,
			uint64_t *previous)
{
	uint64_t operands[] = {desired, expected};
	const p2prma_op op = on_word(P2PRMA_COMPARE_SWAP, remote, offset, operands, previous);
	return try_post(queue, &op, PLAIN, ANY_SIZE) ? 0 : post(queue, (p2prma_op[]){op}, PLAIN);
}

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
