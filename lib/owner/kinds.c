/* SPDX-License-Identifier: BSD-3-Clause */
/* What depends on a region's kind of memory: advice, and IPC handles to device memory. */
#include "owner/owner.h"

#include <inttypes.h>

int p2prma_region_kind(const p2prma_region *region)
{
	return check_call(region, region->owner->host) ?: (int)handle_kind(region->flags);
}

/* A race between two of these leaves only a poorer hint. */
static void prefetch_host(p2prma_region *region, char *address, size_t length)
{
	/* Faulting for writing would copy or dirty the pages of a file that peers only read. */
	if ((region->flags & RIGHTS_MASK) == P2PRMA_READ || !pages_fault_in(address, length, true))
		pages_fault_in(address, length, false);
	struct slot *slot = region->slot;
	if (load_relaxed(&slot->warm_end) != (uintptr_t)address)
		store_relaxed(&slot->warm_start, (uintptr_t)address);
	store_relaxed(&slot->warm_end, (uintptr_t)address + length);
	atomic_fetch_or(&slot->flags, SLOT_WARM);
}

int p2prma_region_advise(p2prma_region *region, size_t offset, size_t length, p2prma_advice advice, int device)
{
	int status = check_call(region, region->owner->host);
	if (status)
		return status;
	const struct slot *slot = region->slot;
	if (advice < P2PRMA_PREFETCH || advice > P2PRMA_READ_MOSTLY)
		return fail(EINVAL, "unknown advice %d", (int)advice);
	if (device < P2PRMA_HOST)
		return fail(EINVAL, "the device %d is neither P2PRMA_HOST nor a GPU's ordinal", device);
	if (!range_fits(offset, length, slot->length))
		return fail(ERANGE, "advice on %zu bytes at offset %zu is outside the region of %" PRIu64 " bytes",
			    length, offset, slot->length);
	if (!length)
		return 0;
	char *address = slot->address + offset;
	p2prma_memory_kind kind = handle_kind(region->flags);
	if (kind == P2PRMA_MEMORY_MANAGED)
		return surface(slot->gpu->driver->advise(slot->gpu, address, length, advice, device));
	if (kind == P2PRMA_MEMORY_HOST && advice == P2PRMA_PREFETCH)
		prefetch_host(region, address, length);
	return 0;
}

/* Without an IPC handle the region is served. */
void ipc_export(p2prma_region *region)
{
	struct slot *slot = region->slot;
	struct heap *heap = &region->owner->heap;
	struct gpu_ipc ipc = {.key = region->key, .slot = region->index};
	if (slot->gpu->driver->ipc_export(slot->gpu, slot->address, &ipc) ||
	    heap_take_for_region(heap, sizeof(ipc), &region->block)) {
		host_log(region->owner->host, LOG_INFO, "device memory goes through host memory, even on this host: %s",
			 last_cause());
		return;
	}
	memcpy(region->block, &ipc, sizeof(ipc));
	slot->ipc = segment_offset(&chunk_at(&heap->chunks, region->block, sizeof(ipc))->segment, region->block);
}
