/* SPDX-License-Identifier: BSD-3-Clause */
/* The general way in: checks a descriptor, and posts it to its link. */
#include "origin/lane.h"
#include "owner/owner.h"

#include <limits.h>

/* Unasked, an owner acknowledges nothing, so ask before the records pile up. */
#define SETTLE_EVERY 256
#define BATCHED_MAX (32 * KIB)

static int check_shape(const p2prma_op *op, struct operation *operation, size_t *local_extent)
{
	struct tile *tile = &operation->tile;
	size_t bytes;
	tile->rows = op->count ? op->rows ?: 1 : 1;
	if (__builtin_mul_overflow(op->count, type_size(op->type), &tile->width))
		return fail(ERANGE, "%zu elements overflow the address space", op->count);
	tile->local_stride = tile->remote_stride = operation->extent = *local_extent = tile->width;
	if (likely(tile->rows == 1))
		return 0;
	tile->local_stride = op->local_stride ?: tile->width;
	tile->remote_stride = op->remote_stride ?: tile->width;
	if (__builtin_mul_overflow(tile->width, tile->rows, &bytes) ||
	    !rows_extent(tile->width, tile->rows, tile->remote_stride, &operation->extent))
		return fail(ERANGE, "%zu rows with a remote stride of %zu overflow the address space", tile->rows,
			    tile->remote_stride);
	if (!rows_extent(tile->width, tile->rows, tile->local_stride, local_extent) ||
	    !range_fits((uintptr_t)op->local, *local_extent, PTRDIFF_MAX))
		return fail(EINVAL, "%zu rows with a local stride of %zu overflow the address space", tile->rows,
			    tile->local_stride);
	size_t written_stride = op->action == P2PRMA_GET ? tile->local_stride : tile->remote_stride;
	if (!action_is_atomic(op->action) && written_stride < tile->width)
		return fail(EINVAL, "rows of %zu bytes overlap at their destination, whose stride is %zu", tile->width,
			    written_stride);
	if (tile->local_stride == tile->width && tile->remote_stride == tile->width) {
		tile->local_stride = tile->remote_stride = tile->width = bytes;
		tile->rows = 1;
	}
	return 0;
}

static int check_buffers(const p2prma_op *op, struct tile *tile, size_t local_extent)
{
	bool load = op->action == P2PRMA_LOAD;
	tile->gpu = NULL;
	tile->local = load ? NULL : op->local;
	tile->expected = op->action == P2PRMA_COMPARE_SWAP ? op->expected : NULL;
	tile->previous = action_is_atomic(op->action) ? op->previous ?: load ? op->local : NULL : NULL;
	if (op->notice_length > P2PRMA_NOTICE_MAX)
		return fail(EINVAL, "the notice has %zu bytes, and the most is %d", op->notice_length,
			    P2PRMA_NOTICE_MAX);
	if (op->notice_length && !op->notice)
		return fail(EINVAL, "the notice has a length, but is NULL");
	if (!tile->width)
		return 0;
	if (!(load ? tile->previous : tile->local))
		return fail(EINVAL, "the local buffer is NULL");
	if (op->action == P2PRMA_COMPARE_SWAP && !op->expected)
		return fail(EINVAL, "a compare-swap needs expected values");
	if (op->local_region && op->local && !region_contains(op->local_region, op->local, local_extent))
		return fail(ERANGE, "the local buffer is outside local_region");
	if (op->local_region && (op->local_region->flags & HANDLE_GPU)) {
		if (op->local_region->owner->host != op->remote->peer->origin->host)
			return fail(EINVAL, "a local_region of GPU memory must belong to the queue's context");
		tile->gpu = op->local_region->slot->gpu;
	}
	return 0;
}

static int check_target(const struct operation *operation)
{
	const p2prma_remote *remote = operation->remote;
	const struct tile *tile = &operation->tile;
	if (!range_fits(operation->offset, operation->extent, remote->length))
		return fail(ERANGE, "%zu bytes at offset %zu are outside the region, which has %zu", operation->extent,
			    operation->offset, remote->length);
	if (!tile->width)
		return 0;
	if (action_is_atomic(tile->action) && (tile->gpu || (remote->flags & HANDLE_GPU)))
		return fail(EOPNOTSUPP,
			    "atomics run on a CPU, so %s can't be device or managed memory; use pinned memory",
			    tile->gpu ? "their local_region" : "their remote region");
	unsigned lacking = action_rights(tile->action, tile->previous) & ~rights_reveal(remote->flags);
	if (lacking)
		return fail(EACCES, "the handle lacks the right to %s",
			    lacking & P2PRMA_WRITE ? "write (P2PRMA_WRITE)" : "read (P2PRMA_READ)");
	if (action_is_atomic(tile->action) &&
	    ((remote->target.address + operation->offset) | tile->remote_stride) & (type_size(tile->type) - 1))
		return fail(EINVAL,
			    "the atomic at offset %zu is misaligned: its elements need %zu-byte alignment at the "
			    "owner",
			    operation->offset, type_size(tile->type));
	return 0;
}

/* Fills in a record, but for `next`. */
static int describe(p2prma_queue *queue, const p2prma_op *op, bool signals, struct operation *operation)
{
	const char *objection = action_objection(op->action, op->type);
	if (objection)
		return fail(EINVAL, "%s (action %u, type %u)", objection, op->action, op->type);
	if (op->reserved[0] | op->reserved[1] | op->reserved[2] | op->reserved[3])
		return fail(EINVAL, "the descriptor's reserved fields must be zero");
	if (!op->remote)
		return fail(EINVAL, "the remote is NULL");
	if (op->remote->peer->origin != queue->origin)
		return fail(EINVAL, "the remote and the queue belong to different contexts");
	operation->cookie = op->cookie;
	operation->status = 0;
	operation->kind = RECORD_SINGLE;
	operation->begun = false;
	operation->end_request = operation->end_move = 0;
	operation->received = operation->issued = operation->streaming = 0;
	operation->tile.action = (uint8_t)op->action;
	operation->tile.type = (uint8_t)op->type;
	operation->remote = op->remote;
	operation->offset = op->offset;
	operation->signals = signals || op->signal_add;
	operation->signal_add = op->signal_add;
	operation->notice = op->notice;
	operation->notice_length = (uint16_t)op->notice_length;
	operation->kept = NULL;
	size_t local_extent;
	return check_shape(op, operation, &local_extent)
		       ?: check_buffers(op, &operation->tile, local_extent) ?: check_target(operation);
}

static int check_room(struct link *link, const struct operation *operation)
{
	p2prma_queue *queue = link->queue;
	if (operation->cookie && queue->cookies == P2PRMA_QUEUE_DEPTH) {
		queue->wants_room = true;
		return fault(EAGAIN, "the queue is full; poll its completions");
	}
	if (!link_has_room(link)) {
		link->wants_room = true;
		link_settle(link);
		return fault(EAGAIN, "the queue is full; poll it, and submit again");
	}
	if (operation->notice_length && !link->credits) {
		link->wants_credit = link->push_due = true;
		return fault(EAGAIN, "the owner's inbox is full, until it receives its notices");
	}
	return 0;
}

static void open_lane(struct link *link)
{
	link_set_lane(link, LANE_PLAIN, true);
	link_set_lane(link, LANE_ORDERED, !link->first && link->failures == link->failures_reported);
}

/*
 * A served put sends itself as it fills the channel. On tcp, a get behind one that is under way waits for more to
 * follow, since each message takes time from the owner's sending.
 */
static bool may_wait(const struct link *link, const struct operation *operation)
{
	return operation->route == ROUTE_SERVED &&
	       (operation->tile.action == P2PRMA_PUT || (link->path == PATH_TCP && operation != link->first));
}

/* Takes the first spare record, which `describe` has filled in. */
static void post(struct link *link, struct operation *operation)
{
	p2prma_queue *queue = link->queue;
	size_t bytes = tile_bytes(&operation->tile);
	bool urgent = operation->signals || operation->notice_length;
	queue->cookies += operation->cookie != NULL;
	link->credits -= operation->notice_length != 0;
	operation->after = link->fence;
	operation->failures_known = link->failures_reported;

	/* In the list first, since a move may fail before its operation is all issued. */
	bool ready = link->channel && !link->unissued;
	if (ready && link->hazard) {
		bool issued = link_issue(link, operation);
		if (issued && !operation->end_request) {
			if (operation->cookie)
				queue_complete(queue, operation->cookie, operation->status);
			if (operation->route == ROUTE_MAPPED && link->express)
				open_lane(link);
			return;
		}
		link_append(link);
		ready = issued;
	} else {
		link_append(link);
		ready = ready && link_issue(link, operation);
	}
	if (!ready) {
		int status = operation_keep(queue, operation);
		if (status)
			link_abandon(link, operation, status);
		link->unissued = link->unissued ?: operation;
		link_dial(link);
	}
	link->push_soon |= bytes > P2PRMA_COPY_MAX;
	link->push_due |= !ready || urgent || (bytes >= BATCHED_MAX && !may_wait(link, operation));
	/* The caller will want a large source back, and a mapped signal should not stay served for long. */
	if (operation->cookie || (urgent && (bytes > P2PRMA_COPY_MAX || operation->route == ROUTE_MAPPED)) ||
	    link->appended - MAX(link->settle, link->retired) >= SETTLE_EVERY)
		link_settle(link);
}

static bool take_lane(p2prma_queue *queue, const struct operation *operation)
{
	const p2prma_remote *remote = operation->remote;
	const struct tile *tile = &operation->tile;
	if (operation->notice_length || tile->gpu || tile_bytes(tile) > DIRECT_PIECE_MAX ||
	    (operation->cookie && queue->cookies == P2PRMA_QUEUE_DEPTH))
		return false;
	void *hazard = lane_begin(queue, remote, operation->offset, operation->extent, action_has_source(tile->action),
				  operation->signals ? LANE_ORDERED : LANE_PLAIN);
	if (!hazard)
		return false;
	tile_apply(tile, p2prma_at_(remote, operation->offset));
	if (operation->signals)
		slot_signal(remote->slot, operation->signal_add);
	p2prma_end_(queue, hazard, tile_bytes(tile), true);
	if (operation->cookie) {
		queue->cookies++;
		queue_complete(queue, operation->cookie, 0);
	}
	return true;
}

/* Sets *posted_to if a link has work to do. */
static int try_post(p2prma_queue *queue, const p2prma_op *op, bool signals, struct link **posted_to)
{
	if (unlikely(!queue->spare_operations || !queue->spare_kept) && !operations_restock(queue))
		return fail(ENOMEM, "out of memory");
	struct operation *operation = queue->spare_operations;
	int status = describe(queue, op, signals, operation);
	if (status || take_lane(queue, operation))
		return status;
	struct link *link = *posted_to = link_for(queue, op->remote->peer);
	if (!link)
		return fail(ENOMEM, "out of memory");
	status = check_room(link, operation);
	if (!status)
		post(link, operation);
	return status;
}

void link_set_going(struct link *link)
{
	if (!link->first && !link->push_due)
		return;
	store_relaxed(&link->queue->user, pthread_self());
	if (link->channel && link->push_due)
		link_push(link);
	if (link->dialing || link->push_due || ++link->sends % SETTLE_EVERY == 0)
		link_step(link);
	link_attend(link, false);
}

static bool has_room(p2prma_queue *queue, void *remote)
{
	const struct link *link = queue->links[((p2prma_remote *)remote)->peer->number];
	return !link || link_has_room(link);
}

int queue_post(p2prma_queue *queue, const p2prma_op *op, bool signals)
{
	if (!queue)
		return fail(EINVAL, "the queue is NULL");
	for (int status = host_check(queue->origin->host);; status = 0) {
		if (status)
			return status;
		struct link *link = NULL;
		queue_lock(queue);
		status = try_post(queue, op, signals, &link);
		if (link) {
			link->wants_room &= status != -EAGAIN; /* This caller waits, and needs no news. */
			link_set_going(link);
		}
		queue_unsettle(queue);
		queue_publish(queue);
		if (status != -EAGAIN)
			return status;
		queue_wait(queue, has_room, op->remote, -1);
	}
}

int queue_post_transfer(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *local, size_t length, bool put,
			const uint64_t *signal_add)
{
	p2prma_op op = {
		.action = put ? P2PRMA_PUT : P2PRMA_GET,
		.remote = remote,
		.offset = offset,
		.count = length,
		.local = local,
		.signal_add = signal_add ? *signal_add : 0,
	};
	return queue_post(queue, &op, signal_add);
}

int p2prma_submit(p2prma_queue *queue, const p2prma_op *ops, size_t count)
{
	int status = check_call(queue && (ops || !count), queue->origin->host), accepted = 0;
	if (status)
		return status;
	struct link *batched = NULL;
	queue_lock(queue);
	queue->has_room_news = false;
	for (; (size_t)accepted < MIN(count, INT_MAX) && !status; accepted += !status) {
		struct link *link = NULL;
		status = try_post(queue, &ops[accepted], false, &link);
		/* Chained, so that each link is sent to once however its operations are interleaved. */
		if (link && !link->in_batch) {
			link->in_batch = true;
			link->next_in_batch = batched;
			batched = link;
		}
	}
	if (status == -EAGAIN)
		surface(status);
	for (; batched; batched = batched->next_in_batch) {
		batched->in_batch = false;
		batched->push_due |= batched->first != NULL;
		link_set_going(batched);
	}
	queue_unsettle(queue);
	queue_publish(queue);
	return accepted ?: status;
}
