/* SPDX-License-Identifier: BSD-3-Clause */
/* Regions: register, allocate, slice, export, release, and their signals. */
#include "base/deadline.h"
#include "base/memcheck.h"
#include "context.h"
#include "memory/view.h"
#include "path/network.h"
#include "progress/wait.h"

#include <inttypes.h>
#include <stdlib.h>

constexpr uint64_t HAZARD_PATIENCE = 3 * SECOND;
constexpr unsigned SPARES_MAX = 256;

/* Everything down to region_fill runs under regions_lock. */
static never_inline int add_spare(struct owner *owner)
{
	p2prma_region *region = calloc(1, sizeof(*region));
	if (!region)
		return fault(ENOMEM, "out of memory");
	pthread_mutex_lock(&owner->lock);
	int status = slots_take(&owner->slots, &region->index);
	pthread_mutex_unlock(&owner->lock);
	if (status) {
		free(region);
		return status;
	}
	region->owner = owner;
	region->slot = slots_at(&owner->slots, region->index);
	TAILQ_INSERT_HEAD(&owner->spares, region, in_owner);
	owner->spare_count++;
	return 0;
}

static void region_give(struct owner *owner, p2prma_region *region)
{
	if (likely(owner->spare_count < SPARES_MAX)) {
		region->block = nullptr;
		TAILQ_INSERT_HEAD(&owner->spares, region, in_owner);
		owner->spare_count++;
		return;
	}
	pthread_mutex_lock(&owner->lock);
	slots_give(&owner->slots, region->index);
	pthread_mutex_unlock(&owner->lock);
	free(region);
}

void regions_check_viewed(struct owner *owner, unsigned patience)
{
	p2prma_region *first_kept = nullptr;
	for (p2prma_region *region; patience && (region = TAILQ_FIRST(&owner->viewed)) != first_kept;) {
		TAILQ_REMOVE(&owner->viewed, region, in_owner);
		if (slot_is_viewed(owner->store.fd, region->slot, region->index)) {
			TAILQ_INSERT_TAIL(&owner->viewed, region, in_owner);
			first_kept = first_kept ?: region;
			patience--;
		} else {
			heap_give(&owner->heap, region->block, true); /* The trimmer discards it, in steps. */
			region_give(owner, region);
		}
	}
}

/* Returns whether its memory is the heap's, which peers map. */
static always_inline_ bool find_chunk(struct owner *owner, p2prma_region *region)
{
	struct slot *slot = region->slot;
	if (!(region->chunk = chunk_at(&owner->heap.chunks, slot->address, slot->length)))
		return false;
	region->chunk->regions++;
	region->flags |= HANDLE_SHARED;
	slot->segment = region->chunk->segment;
	return true;
}

static int allocate(struct owner *owner, p2prma_region *region)
{
	regions_check_viewed(owner, 2);
	int status = heap_take_for_region(&owner->heap, region->slot->length, &region->block);
	region->slot->address = region->block;
	if (!status)
		find_chunk(owner, region);
	return status;
}

/* For a caller's buffer, which may be any kind of memory. */
static always_inline_ int adopt(struct owner *owner, p2prma_region *region, bool share_pages)
{
	struct slot *slot = region->slot;
	if (find_chunk(owner, region))
		return 0;
	int kind = slot->address ? gpu_identify(&owner->gpus, slot->address, slot->length, &slot->gpu)
				 : P2PRMA_MEMORY_HOST;
	int status = kind < 0 ? kind : slot->gpu ? region_index_gpu(region) : 0;
	if (status)
		return status;
	region->flags |= (unsigned)kind << HANDLE_KIND_SHIFT;
	if (kind == P2PRMA_MEMORY_DEVICE && owner->host->paths[PATH_SHM])
		ipc_export(region);
	if (kind == P2PRMA_MEMORY_HOST && share_pages && owner->host->paths[PATH_SHM])
		region_share_pages(region);
	return 0;
}

/* What a new region is made of. */
struct plan {
	char *address;
	size_t length;
	unsigned flags;
	p2prma_region *parent;
	bool share_pages;
};

/* Makes a region of a spare. */
static always_inline_ int region_fill(struct owner *owner, struct plan plan, p2prma_region *region)
{
	static const struct slot no_parent;
	const struct slot *parent = plan.parent ? plan.parent->slot : &no_parent;
	struct slot *slot = region->slot;
	region->parent = plan.parent;
	region->flags = plan.flags;
	slot->address = plan.address;
	slot->length = plan.length;
	slot->root = plan.parent ? parent->root : region->index;
	slot->segment = parent->segment;
	slot->gpu = parent->gpu;
	slot->ipc = parent->ipc;
	store_relaxed(&slot->warm_start, plan.parent ? load_relaxed(&parent->warm_start) : 0);
	store_relaxed(&slot->warm_end, plan.parent ? load_relaxed(&parent->warm_end) : 0);
	int status = (region->key = slots_draw_key(&owner->slots)) ? 0 : -EIO;
	if (!status && !plan.parent)
		status = plan.flags & HANDLE_ALLOCATED ? allocate(owner, region)
						       : adopt(owner, region, plan.share_pages);
	if (status)
		return status;
	unsigned inherited = plan.parent ? load_relaxed(&parent->flags) & (SLOT_WRITABLE | SLOT_WARM) : 0;
	store_relaxed(&slot->flags, (region->flags & RIGHTS_MASK) | inherited | (slot->gpu ? SLOT_GPU : 0) |
					    (slot->gpu || region->chunk ? SLOT_WRITABLE : 0));
	slot_publish(slot, region->key);
	TAILQ_REMOVE(&owner->spares, region, in_owner);
	owner->spare_count--;
	TAILQ_INSERT_TAIL(&owner->regions, region, in_owner);
	owner->unindexed = owner->unindexed ?: region;
	return 0;
}

/* Its pin lies in that of the region or the heap's chunk that it was made in, so that it needs no registration. */
static struct pin *open_pin(p2prma_region *region)
{
	struct path *pinning = region->owner->host->pinning;
	const struct slot *slot = region->slot;
	struct chunk *chunk = region->block ? nullptr : region->chunk;
	if (!chunk)
		return pinning->ops->pin_open(pinning, slot->address, slot->length,
					      region->parent ? atomic_load(&region->parent->pin) : nullptr, true);
	pthread_mutex_lock(&region->owner->regions_lock);
	struct pin *parent = chunk_pin(&region->owner->heap.chunks, chunk, pinning);
	struct pin *pin = pinning->ops->pin_open(pinning, slot->address, slot->length, parent, true);
	pthread_mutex_unlock(&region->owner->regions_lock);
	return pin;
}

/* Returns null for GPU memory, or if there is no memory for one, and the region has to be served. */
static struct pin *region_pin(p2prma_region *region)
{
	struct path *pinning = region->owner->host->pinning;
	struct pin *pin = atomic_load(&region->pin), *fresh;
	if (pin || region->slot->gpu || !(fresh = open_pin(region)))
		return pin;
	if (atomic_compare_exchange_strong(&region->pin, &pin, fresh))
		return fresh;
	pinning->ops->pin_close(pinning, fresh);
	return pin;
}

static always_inline_ int region_open(struct owner *owner, struct plan plan, p2prma_region **opened)
{
	pthread_mutex_lock(&owner->regions_lock);
	int status = likely(owner->spare_count) ? 0 : add_spare(owner);
	p2prma_region *region = TAILQ_FIRST(&owner->spares);
	status = status ?: region_fill(owner, plan, region);
	pthread_mutex_unlock(&owner->regions_lock);
	if (status)
		return surface(status);
	if (plan.parent)
		atomic_fetch_add(&plan.parent->slices, 1);
	/* A smaller one is never used in place, so it needs no pin until it is exported. */
	if (owner->host->pinning && plan.length > P2PRMA_COPY_MAX)
		region_pin(region);
	*opened = region;
	return 0;
}

static int check_flags(unsigned flags)
{
	if (flags & ~(unsigned)(RIGHTS_MASK | P2PRMA_SHARE_PAGES))
		return fail(EINVAL, "unknown bits in the flags 0x%x", flags);
	return 0;
}

int p2prma_region_register(p2prma_context *context, void *data, size_t length, unsigned flags, p2prma_region **region)
{
	int status = check_call(context && region && (data || !length), &context->host) ?: check_flags(flags);
	if (status)
		return status;
	if (!range_fits((uintptr_t)data, length, PTRDIFF_MAX))
		return fail(EINVAL, "%zu bytes at %p run past the end of the address space", length, data);
	if (flags & (P2PRMA_WRITE | P2PRMA_SHARE_PAGES))
		written_from_outside(data, length);
	struct plan plan = {
		.address = data,
		.length = length,
		.flags = flags & RIGHTS_MASK,
		.share_pages = flags & P2PRMA_SHARE_PAGES,
	};
	return region_open(&context->owner, plan, region);
}

int p2prma_region_alloc(p2prma_context *context, size_t length, unsigned flags, p2prma_region **region)
{
	int status = check_call(context && region, &context->host) ?: check_flags(flags);
	if (status)
		return status;
	struct plan plan = {.length = length, .flags = (flags & RIGHTS_MASK) | HANDLE_ALLOCATED};
	return region_open(&context->owner, plan, region);
}

int p2prma_region_slice(p2prma_region *region, size_t offset, size_t length, unsigned flags, p2prma_region **slice)
{
	int status = check_call(region && slice, region->owner->host) ?: check_flags(flags);
	if (status)
		return status;
	const struct slot *slot = region->slot;
	if (!range_fits(offset, length, slot->length))
		return fail(ERANGE, "a slice of %zu bytes at offset %zu is outside the region of %" PRIu64 " bytes",
			    length, offset, slot->length);
	if (flags & RIGHTS_MASK & ~region->flags)
		return fail(EACCES, "a slice can't have a right that its region lacks");
	if (!load_relaxed(&slot->key))
		return fail(ESTALE, "the region is being released");
	struct plan plan = {
		.address = offset ? slot->address + offset : slot->address,
		.length = length,
		.flags = (flags & RIGHTS_MASK) | (region->flags & ~RIGHTS_MASK),
		.parent = region,
	};
	return region_open(region->owner, plan, slice);
}

void *p2prma_region_data(const p2prma_region *region)
{
	return region && !region->owner->host->inherited ? region->slot->address : nullptr;
}

int p2prma_region_export(p2prma_region *region, p2prma_handle *handle)
{
	int status = check_call(region && handle, region->owner->host);
	if (status)
		return status;
	struct host *host = region->owner->host;
	struct target target = {region->key, (uintptr_t)region->slot->address % (4 * KIB), .slot = region->index};
	struct pin *pin = host->pinning && load_relaxed(&region->slot->key) ? region_pin(region) : nullptr;
	bool pinned = pin && host->pinning->ops->pin_expose(host->pinning, pin, region->slot, &target);
	struct handle fields = {
		.flags = (uint8_t)(region->flags | (pinned ? HANDLE_PINNED : 0)),
		.slot = region->index,
		.key = region->key,
		.length = region->slot->length,
		.address = target.address,
		.contact = *network_contact(host),
		.rkey = target.rkey,
	};
	handle_encode(&fields, handle);
	/* What can only be read is exported to be fetched, and this side will copy it unless the peer does. */
	if ((fields.flags & ~(fields.length <= RIDING_MAX ? HANDLE_SHARED : 0)) == P2PRMA_READ)
		prefetch_when_idle(region->slot->address, region->slot->length);
	return 0;
}

static bool await_peers(struct owner *owner, bool (*is_busy)(struct slots *slots, uint64_t which), uint64_t which)
{
	struct deadline deadline = deadline_after(HAZARD_PATIENCE);
	for (uint64_t start = deadline.start;;) {
		pthread_mutex_lock(&owner->lock);
		bool busy = is_busy(&owner->slots, which);
		pthread_mutex_unlock(&owner->lock);
		uint64_t waited = clock_now() - start;
		if (!busy || deadline_passed(&deadline, false))
			return !busy;
		if (waited > 20 * MICROSECOND)
			clock_pause(MIN(waited / 4, MILLISECOND));
	}
}

/* Afterwards nothing touches the memory, unless it returns false or the region still has a pin. */
static bool region_revoke(p2prma_region *region)
{
	struct owner *owner = region->owner;
	struct host *host = owner->host;
	bool has_users = slot_revoke(region->slot);
	/* After the key, so that the signal behind a refused move is refused too. */
	if (region->pin && host->pinning->ops->pin_close(host->pinning, region->pin))
		region->pin = nullptr;
	slots_await_executors(&owner->slots, region->slot);
	if (has_users && !await_peers(owner, slots_hazard_on, region->key))
		return false;
	struct gpu *gpu = region->slot->gpu;
	if (gpu) /* A stream's stage may have a copy under way. */
		gpu->driver->wait(gpu, nullptr);
	if (!(load_relaxed(&region->slot->flags) & SLOT_GPU_MAPPED))
		return true;
	uint64_t recall = slots_recall(&owner->slots);
	struct hazard *hazard;
	pthread_mutex_lock(&owner->lock);
	LIST_FOREACH(hazard, &owner->slots.hazards, in_slots)
		if (load_relaxed(&hazard->slot->recalls_seen))
			sender_prompt(&owner->inbox, hazard->sender);
	pthread_mutex_unlock(&owner->lock);
	return await_peers(owner, slots_recall_pending, recall);
}

/* Under regions_lock, once it has left `regions`. */
static void region_recycle(struct owner *owner, p2prma_region *region)
{
	if (region->parent)
		atomic_fetch_sub(&region->parent->slices, 1);
	if (region->chunk)
		region->chunk->regions--;
	region->chunk = nullptr;
	if (region->block && slot_is_viewed(owner->store.fd, region->slot, region->index)) {
		TAILQ_INSERT_TAIL(&owner->viewed, region, in_owner);
		return;
	}
	if (region->block)
		heap_give_from_region(&owner->heap, region->block);
	region_give(owner, region);
}

static int region_discard(p2prma_region *region, bool forced)
{
	struct owner *owner = region->owner;
	pthread_mutex_lock(&owner->regions_lock);
	if (owner->unindexed == region)
		owner->unindexed = TAILQ_NEXT(region, in_owner);
	TAILQ_REMOVE(&owner->regions, region, in_owner);
	int status = !region->parent && (region->range || owner->shares.pages) ? region_unindex(region) : 0;
	if (status && !forced)
		TAILQ_INSERT_HEAD(&owner->regions, region, in_owner);
	else
		region_recycle(owner, region);
	pthread_mutex_unlock(&owner->regions_lock);
	return surface(status);
}

int region_release(p2prma_region *region, bool forced)
{
	bool revoked = region_revoke(region), pinned = region->pin;
	if (revoked && !pinned)
		return region_discard(region, forced);
	if (forced)
		region_discard(region, true);
	if (pinned)
		return fail(EIO, "the NIC did not deregister the region, so peers may still reach it; keep the memory, "
				 "and release it again");
	return fail(ETIMEDOUT, "the region is revoked, but a stopped peer is in mid-copy, or has its device memory "
			       "mapped; keep the memory, and release it again once the peer has resumed or ended");
}

int p2prma_region_release(p2prma_region *region)
{
	if (!region || region->owner->host->inherited)
		return 0;
	unsigned slices = atomic_load(&region->slices);
	if (slices)
		return fail(EBUSY, "the region still has %u slices; release them first", slices);
	return region_release(region, false);
}

uint64_t p2prma_signal_read(p2prma_region *region)
{
	if (!region || region->owner->host->inherited)
		return 0;
	struct pin *pin = atomic_load(&region->pin);
	if (pin)
		region->owner->host->pinning->ops->pin_collect(pin);
	return atomic_load(&region->slot->signal); /* Pairs with slot_signal. */
}

struct threshold {
	p2prma_region *region;
	uint64_t at_least;
};

static enum readiness signal_reached(void *argument)
{
	const struct threshold *threshold = argument;
	return p2prma_signal_read(threshold->region) >= threshold->at_least ? READY : NOT_READY;
}

int p2prma_signal_wait(p2prma_region *region, uint64_t at_least, int timeout_ms)
{
	int status = check_call(region, region->owner->host);
	if (status)
		return status;
	struct threshold threshold = {region, at_least};
	if (loop_wait(&region->owner->host->loop, &region->slot->event, signal_reached, &threshold, timeout_ms, false))
		return 0;
	return fail(ETIMEDOUT, "the signal is at %" PRIu64 ", short of %" PRIu64 ", after %d ms",
		    p2prma_signal_read(region), at_least, timeout_ms);
}
