/* SPDX-License-Identifier: BSD-3-Clause */
/* The pipeline's first step: turns a caller's descriptor into an operation, or refuses it. */
#pragma once

#include "origin/direct.h"
#include "owner/owner.h"

/*
 * Without `explain` these make no call, and refuse whatever would need one. The caller then tries again with it, so a
 * plain operation never pays for the rare ones.
 */
#define refuse(code, ...) (explain ? fail(code, __VA_ARGS__) : -(code))

static always_inline_ int check_shape(const p2prma_op *op, struct operation *operation, size_t *local_extent,
				      bool explain)
{
	struct tile *tile = &operation->tile;
	size_t bytes;
	tile->rows = op->count ? op->rows ?: 1 : 1;
	if (ckd_mul(&tile->width, op->count, type_size(op->type)))
		return refuse(ERANGE, "%zu elements overflow the address space", op->count);
	tile->local_stride = tile->remote_stride = operation->extent = *local_extent = tile->width;
	if (likely(tile->rows == 1))
		return 0;
	tile->local_stride = op->local_stride ?: tile->width;
	tile->remote_stride = op->remote_stride ?: tile->width;
	if (ckd_mul(&bytes, tile->width, tile->rows) ||
	    !rows_extent(tile->width, tile->rows, tile->remote_stride, &operation->extent))
		return refuse(ERANGE, "%zu rows with a remote stride of %zu overflow the address space", tile->rows,
			      tile->remote_stride);
	if (!rows_extent(tile->width, tile->rows, tile->local_stride, local_extent) ||
	    !range_fits((uintptr_t)op->local, *local_extent, PTRDIFF_MAX))
		return refuse(EINVAL, "%zu rows with a local stride of %zu overflow the address space", tile->rows,
			      tile->local_stride);
	size_t written_stride = op->action == P2PRMA_GET ? tile->local_stride : tile->remote_stride;
	if (!action_is_atomic(op->action) && written_stride < tile->width)
		return refuse(EINVAL, "rows of %zu bytes overlap at their destination, whose stride is %zu",
			      tile->width, written_stride);
	if (tile->local_stride == tile->width && tile->remote_stride == tile->width) {
		tile->local_stride = tile->remote_stride = tile->width = bytes;
		tile->rows = 1;
	}
	return 0;
}

/* Finds out whether `local` is on a GPU, and refuses the other buffers if they are. */
int check_gpu_buffers(struct owner *owner, const p2prma_op *op, struct tile *tile, size_t local_extent);

static always_inline_ int check_buffers(struct owner *owner, const p2prma_op *op, struct tile *tile,
					size_t local_extent, bool explain)
{
	bool load = op->action == P2PRMA_LOAD;
	tile->gpu = nullptr;
	tile->local = load ? nullptr : op->local;
	tile->expected = op->action == P2PRMA_COMPARE_SWAP ? op->expected : nullptr;
	tile->previous = action_is_atomic(op->action) ? op->previous ?: load ? op->local : nullptr : nullptr;
	if (unlikely(op->notice_length > P2PRMA_NOTICE_MAX))
		return refuse(EINVAL, "the notice has %zu bytes, and the most is %d", op->notice_length,
			      P2PRMA_NOTICE_MAX);
	if (unlikely(op->notice_length && !op->notice))
		return refuse(EINVAL, "the notice has a length, but is NULL");
	if (unlikely(!(load ? tile->previous : tile->local)) && tile->width)
		return refuse(EINVAL, "the local buffer is NULL");
	if (op->action == P2PRMA_COMPARE_SWAP && !op->expected && tile->width)
		return refuse(EINVAL, "a compare-swap needs expected values");
	if (op->local_region && op->local && tile->width && !region_contains(op->local_region, op->local, local_extent))
		return refuse(ERANGE, "the local buffer is outside local_region");
	if (likely(!owner_has_gpu_regions(owner) && !(op->local_region && (op->local_region->flags & HANDLE_GPU))))
		return 0;
	return explain ? check_gpu_buffers(owner, op, tile, local_extent) : -EOPNOTSUPP;
}

static always_inline_ int check_target(struct operation *operation, bool explain)
{
	const p2prma_remote *remote = operation->remote;
	const struct tile *tile = &operation->tile;
	unsigned rights = action_rights(tile->action, tile->previous);
	/* Pairs with the store in direct_run. What is in reach is also in range, and has the rights. */
	operation->in_reach = is_mapped(operation, load_acquire(&remote->reach[rights]));
	if (!operation->in_reach && unlikely(!range_fits(operation->offset, operation->extent, remote->length)))
		return refuse(ERANGE, "%zu bytes at offset %zu are outside the region, which has %zu",
			      operation->extent, operation->offset, remote->length);
	unsigned lacking = operation->in_reach ? 0 : rights & ~remote->flags;
	if (action_is_atomic(tile->action) && !operation->in_reach && unlikely(remote->flags & HANDLE_GPU) &&
	    tile->width)
		return refuse(EOPNOTSUPP, "atomics run on a CPU, so their remote region can't be device or managed "
					  "memory; use pinned memory");
	if (unlikely(lacking) && tile->width)
		return refuse(EACCES, "the handle lacks the right to %s",
			      lacking & P2PRMA_WRITE ? "write (P2PRMA_WRITE)" : "read (P2PRMA_READ)");
	size_t size = type_size(tile->type);
	if (action_is_atomic(tile->action) && tile->width &&
	    unlikely(((remote->target.address + operation->offset) | tile->remote_stride) & (size - 1)))
		return refuse(
			EINVAL,
			"the atomic at offset %zu is misaligned: its elements need %zu-byte alignment at the owner",
			operation->offset, size);
	return 0;
}

/* `owner` is the queue's context's. `signals` makes a signal even of adding 0. */
static always_inline_ int check(struct owner *owner, const p2prma_op *op, bool signals, struct operation *operation,
				bool explain)
{
	const char *objection = action_objection(op->action, op->type);
	if (unlikely(objection))
		return refuse(EINVAL, "%s (action %u, type %u)", objection, op->action, op->type);
	if (unlikely(op->reserved[0] | op->reserved[1]))
		return refuse(EINVAL, "the descriptor's reserved fields must be zero");
	if (unlikely(!op->remote))
		return refuse(EINVAL, "the remote is NULL");
	if (unlikely(op->remote->owner != owner))
		return refuse(EINVAL, "the remote and the queue belong to different contexts");
	operation->tile.action = (uint8_t)op->action;
	operation->tile.type = (uint8_t)op->type;
	operation->remote = op->remote;
	operation->offset = op->offset;
	operation->cookie = op->cookie;
	operation->signals = signals || op->signal_add;
	operation->signal_add = op->signal_add;
	operation->notice = op->notice;
	operation->notice_length = op->notice_length;
	size_t local_extent;
	return check_shape(op, operation, &local_extent, explain)
		       ?: check_buffers(owner, op, &operation->tile, local_extent, explain)
				  ?: check_target(operation, explain);
}

struct list;

/* In the place of `check`, for a descriptor that has either of the fields of a list. The operation is its end. */
int check_list(struct owner *owner, const p2prma_op *op, struct operation *operation, struct list *list);

#undef refuse
