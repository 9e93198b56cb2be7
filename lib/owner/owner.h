/* SPDX-License-Identifier: BSD-3-Clause */
/* The owner's side of a context: its regions, its sessions with origins, and its inbox. */
#pragma once

#include "base/descriptor.h"
#include "gpu/gpu.h"
#include "memory/heap.h"
#include "memory/share.h"
#include "memory/slots.h"
#include "owner/inbox.h"
#include "path/path.h"

struct owner {
	struct host *host;

	pthread_mutex_t lock; /* For the slots and the list of sessions. Serving needs it, so it is held briefly. */
	LIST_HEAD(, session) sessions;
	struct counters ended_sessions;
	struct store store;
	struct slots slots;
	int maps; /* For pages_are_writable. */

	/* May be held for long, so the loop waits for it only briefly. It comes before `lock` and the origin's. */
	pthread_mutex_t regions_lock;
	struct heap heap;
	struct shares shares;
	struct gpu *gpus;
	TAILQ_HEAD(region_list, p2prma_region) regions; /* Oldest first. */
	struct region_list viewed;			/* Released, but still mapped by a peer. */
	struct region_list spares;			/* Released, and kept with their slots for the next. */
	unsigned spare_count;
	/* Regions of host memory by address. Only shared pages need that, so it lacks those from `unindexed` on. */
	struct interval *host_regions;
	p2prma_region *unindexed;

	pthread_rwlock_t gpu_regions_lock;
	struct interval *gpu_regions;
	atomic_bool has_gpu_regions;

	struct source *trimmer;
	struct inbox inbox;
};

struct p2prma_region {
	TAILQ_ENTRY(p2prma_region) in_owner;
	struct owner *owner;
	struct slot *slot;
	uint64_t key;
	struct p2prma_region *parent;
	struct pin *_Atomic pin;
	/* A slice has none of these three. */
	struct chunk *chunk; /* That its memory lies in. */
	void *block;	     /* From the heap: its memory, or the IPC handle to its device memory. */
	struct region_range *range;
	uint32_t index;
	atomic_uint slices;
	unsigned flags; /* As in its handle. */
};

static inline bool region_contains(const p2prma_region *region, const void *address, size_t length)
{
	return range_fits((uintptr_t)address - (uintptr_t)region->slot->address, length, region->slot->length);
}

/* owner.c */
int owner_open(struct owner *owner, struct host *host);
int owner_release_regions(struct owner *owner);
void owner_close(struct owner *owner);
void owner_before_fork(struct owner *owner);
void owner_after_fork(struct owner *owner, bool in_child);

/* region.c. If `forced`, the region goes even if that fails. */
int region_release(p2prma_region *region, bool forced);
/* Under regions_lock. Retires the memory whose views have ended, until it has met `patience` that still have one. */
void regions_check_viewed(struct owner *owner, unsigned patience);

/* overlap.c */
static inline bool owner_has_gpu_regions(const struct owner *owner)
{
	return load_relaxed(&owner->has_gpu_regions);
}

/*
 * The GPU of a device or managed region that has any of these bytes, or null. If there is one, the CPU can't copy them,
 * and that GPU can only if owner_gpu_region_contains says so too. Any thread may call both.
 */
struct gpu *owner_find_gpu(struct owner *owner, const void *address, size_t length);
bool owner_gpu_region_contains(struct owner *owner, const void *address, size_t length);

/* The rest run under regions_lock, for a region that is no slice. The first two come before it joins `regions`. */
[[nodiscard("it may be out of memory")]] int region_index_gpu(p2prma_region *region);
void region_share_pages(p2prma_region *region);
/* After it has left `regions`. Returns the shared pages that no other region overlaps. */
[[nodiscard("pages may still be shared")]] int region_unindex(p2prma_region *region);

/* kinds.c. Under regions_lock. */
void ipc_export(p2prma_region *region);
