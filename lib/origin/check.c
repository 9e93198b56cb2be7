/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/check.h"

#include "origin/list.h"

int check_gpu_buffers(struct owner *owner, const p2prma_op *op, struct tile *tile, size_t local_extent)
{
	const p2prma_region *region = op->local_region;
	if (op->notice_length && owner_find_gpu(owner, op->notice, op->notice_length))
		return fail(EOPNOTSUPP, "a notice can't be in device or managed memory");
	if (!tile->width)
		return 0;
	if (region && (region->flags & HANDLE_GPU) && region->owner != owner)
		return fail(EINVAL, "a local_region of GPU memory must belong to the queue's context");
	if (region)
		tile->gpu = region->slot->gpu;
	else if (op->local)
		tile->gpu = owner_find_gpu(owner, op->local, local_extent);
	if (action_is_atomic(tile->action) &&
	    (tile->gpu || (tile->previous && owner_find_gpu(owner, tile->previous, tile_bytes(tile))) ||
	     (tile->expected && owner_find_gpu(owner, tile->expected, local_extent))))
		return fail(EOPNOTSUPP,
			    "atomics run on a CPU, so their %s can't be device or managed memory; use pinned memory",
			    region && tile->gpu ? "local_region" : "local buffers");
	if (tile->gpu && !region && !owner_gpu_region_contains(owner, op->local, local_extent))
		return fail(ERANGE, "the local buffer is only partly in a region of device or managed memory");
	return 0;
}

static always_inline_ int check_piece(struct owner *owner, const p2prma_op *op, const p2prma_piece *piece,
				      size_t bytes_before, struct operation *operation, bool explain, unsigned action,
				      unsigned type)
{
	const p2prma_op single = {
		.action = action,
		.type = type,
		.remote = piece->remote ?: op->remote,
		.offset = piece->offset,
		.count = piece->count,
		.local = piece->local,
		.local_region = op->local_region,
		.previous = op->previous ? (void *)((uintptr_t)op->previous + bytes_before) : nullptr,
	};
	return check(owner, &single, false, operation, explain);
}

/* Gives the piece's number with any error. */
static never_inline int recheck_piece(struct owner *owner, const p2prma_op *op, const p2prma_piece *piece,
				      size_t bytes_before)
{
	struct operation operation;
	int status = piece->remote && piece->remote->owner == owner && piece->remote->peer != op->remote->peer
			     ? fail(EINVAL, "its remote has another owner than the operation's")
			     : check_piece(owner, op, piece, bytes_before, &operation, true, op->action, op->type);
	return status ? fail(-status, "piece %zu: %s", (size_t)(piece - op->pieces), p2prma_last_error()) : 0;
}

static always_inline_ int check_pieces_as(struct owner *owner, const p2prma_op *given, struct list *list,
					  unsigned action, unsigned type)
{
	const p2prma_op op = *given; /* So that its fields stay in registers. */
	bool in_reach = true, mixed = false;
	size_t bytes = 0;
	for (const p2prma_piece *piece = op.pieces; piece < op.pieces + op.piece_count; piece++) {
		struct operation operation;
		bool other = piece->remote && piece->remote != op.remote;
		if (likely(!check_piece(owner, &op, piece, bytes, &operation, false, action, type)) &&
		    likely(!other || piece->remote->peer == op.remote->peer)) {
			in_reach &= operation.in_reach;
		} else {
			int status = recheck_piece(owner, given, piece, bytes);
			if (status)
				return status;
			in_reach = false;
		}
		mixed |= other;
		if (ckd_add(&bytes, bytes, piece->count * type_size(type)))
			return fail(ERANGE, "piece %zu: the list's bytes overflow the address space",
				    (size_t)(piece - op.pieces));
	}
	list->bytes = bytes;
	list->in_reach = in_reach;
	list->mixed = mixed;
	return 0;
}

int check_list(struct owner *owner, const p2prma_op *op, struct operation *operation, struct list *list)
{
	const char *field = op->offset		? "offset"
			    : op->count		? "count"
			    : op->local		? "local"
			    : op->rows		? "rows"
			    : op->local_stride	? "local_stride"
			    : op->remote_stride ? "remote_stride"
						: nullptr;
	if (!op->pieces)
		return fail(EINVAL, "piece_count is %zu, but pieces is NULL", op->piece_count);
	if (op->piece_count > PTRDIFF_MAX / sizeof(*op->pieces))
		return fail(EINVAL, "piece_count is %zu, which overflows the address space", op->piece_count);
	if (field)
		return fail(EINVAL, "an operation with pieces must leave its own %s at 0", field);
	if (op->action == P2PRMA_COMPARE_SWAP)
		return fail(EINVAL, "a compare-swap can't have pieces");
	int status = check(owner, op, false, operation, true);
	if (status)
		return status;
	const p2prma_region *region = op->local_region;
	list->remote = op->remote;
	list->first = op->pieces;
	list->end = op->pieces + op->piece_count;
	list->sending = (struct list_cursor){op->pieces, op->previous};
	list->action = (uint8_t)op->action;
	list->type = (uint8_t)op->type;
	list->gpu = region ? region->slot->gpu : nullptr;
	list->gpu_owner = !region && owner_has_gpu_regions(owner) ? owner : nullptr;
	return list_dispatch(list, check_pieces_as, owner, op, list);
}
