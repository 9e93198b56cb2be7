/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The one pipeline that every posting call sends its descriptor down: check, route, emit. Its start is inline, so the
 * compiler drops from each call what that leaves unused.
 */
#pragma once

#include "origin/check.h"
#include "origin/emit.h"
#include "origin/retire.h"
#include "origin/route.h"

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
 * What one compilation of the steps takes on. The last two make no call, and so save no registers. Saves are
 * stores, which queue behind the last copy's and keep this operation from starting on its own cache misses.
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

static always_inline_ bool is_too_full_for(const p2prma_queue *queue, const struct operation *operation)
{
	return operation->cookie && unlikely(queue->cookies == P2PRMA_QUEUE_DEPTH);
}

static always_inline_ bool has_room_for(const struct link *link, const struct operation *operation)
{
	return !lacks_credit(link, operation) &&
	       !(needs_entry(operation) && unlikely(link->appended - link->retired >= link->capacity));
}

static always_inline_ bool continue_burst(struct link *link, const struct operation *operation, bool prompt,
					  enum scope scope)
{
	const struct tile *tile = &operation->tile;
	if ((prompt && unlikely(!link->holds)) || !has_room_for(link, operation))
		return false;
	const struct target *target = &operation->remote->target;
	if (link->channel->small_write_key == target->key && tile->action == P2PRMA_PUT && tile->rows == 1 &&
	    tile->width - 1 < COPY_INLINE_MAX && !announces(operation)) {
		emit_small_write(link, operation);
		return true;
	}
	if (unlikely(operation->remote->flags & link->rerouted_flags) && !rides_with_notice(link, operation))
		return false;
	if (scope == SMALL)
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
	if (unlikely(operation->tile.gpu) || is_too_full_for(queue, operation))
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
			 continue_burst(link, operation, prompt, scope);
	}
	link_leave(table);
	queue->cookies += posted && operation->cookie;
	return posted;
}

/* Copies or moves in one step, and leaves to a request only a notice, or a signal that must not overtake one. */
bool post_direct(p2prma_queue *queue, struct link *link, struct operation *operation, enum route route);

/* Under the link's lock: posts an operation at once, if it takes one step and nothing is in its way. */
static always_inline_ bool post_at_once(p2prma_queue *queue, struct link *link, const struct operation *operation)
{
	if (unlikely(!link->channel))
		return false;
	burst_begin_post(link);
	if (unlikely(!STAILQ_EMPTY(&link->backlog) || link->failures != link->failures_reported || link->report_due) ||
	    is_too_full_for(queue, operation) || !has_room_for(link, operation))
		return false;
	enum route route = route_choose(link, operation);
	if (route < ROUTE_SERVED) /* A copy, so that the caller's stays in registers. */
		return post_direct(queue, link, (struct operation[]){*operation}, route);
	return route == ROUTE_SERVED && is_one_record(link, operation) &&
	       emit_record(link, operation, link_flags(link, &operation->remote->target), true);
}

static inline void end_post(p2prma_queue *queue, struct link *link, bool posted, bool prompt)
{
	if (posted && link->channel)
		burst_send_or_hold(link, prompt);
	queue_retire(queue, link);
	link_unlock(link);
}

static always_inline_ bool is_prompt(const struct operation *operation, struct post_mode mode)
{
	return mode.prompt || (mode.waits && (operation->signals || tile_bytes(&operation->tile) > P2PRMA_COPY_MAX));
}

/* The whole pipeline. It alone explains a failure. */
int post(p2prma_queue *queue, const p2prma_op *op, struct post_mode mode);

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
