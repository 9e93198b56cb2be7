/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/check.h"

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
