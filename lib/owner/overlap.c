/* SPDX-License-Identifier: BSD-3-Clause */
/* What depends on where regions lie: which pages may be shared, and which pointers are a GPU's. */
#include "owner/owner.h"

#include <stdlib.h>

struct region_range {
	struct interval range;
	struct gpu *gpu;
};

static int index_region(struct interval **tree, p2prma_region *region)
{
	const struct slot *slot = region->slot;
	if (region->parent || region->range || !slot->length)
		return 0;
	if (!(region->range = malloc(sizeof(*region->range))))
		return fault(ENOMEM, "out of memory");
	uintptr_t start = (uintptr_t)slot->address;
	*region->range = (struct region_range){{.start = start, .end = start + slot->length}, slot->gpu};
	intervals_insert(tree, &region->range->range);
	return 0;
}

int region_index_gpu(p2prma_region *region)
{
	struct owner *owner = region->owner;
	pthread_rwlock_wrlock(&owner->gpu_regions_lock);
	int status = index_region(&owner->gpu_regions, region);
	store_relaxed(&owner->has_gpu_regions, owner->gpu_regions != nullptr);
	pthread_rwlock_unlock(&owner->gpu_regions_lock);
	return status;
}

static struct gpu *find_gpu(struct owner *owner, typeof(intervals_overlapping) *find, const void *address,
			    size_t length)
{
	uintptr_t end;
	if (ckd_add(&end, (uintptr_t)address, MAX(length, 1)))
		end = UINTPTR_MAX;
	pthread_rwlock_rdlock(&owner->gpu_regions_lock);
	struct interval *range = find(owner->gpu_regions, (uintptr_t)address, end);
	struct gpu *gpu = range ? container_of(range, struct region_range, range)->gpu : nullptr;
	pthread_rwlock_unlock(&owner->gpu_regions_lock);
	return gpu;
}

struct gpu *owner_find_gpu(struct owner *owner, const void *address, size_t length)
{
	return find_gpu(owner, intervals_overlapping, address, length);
}

bool owner_gpu_region_contains(struct owner *owner, const void *address, size_t length)
{
	return find_gpu(owner, intervals_containing, address, length);
}

static int index_host_regions(struct owner *owner)
{
	int status = 0;
	while (owner->unindexed && !(status = index_region(&owner->host_regions, owner->unindexed)))
		owner->unindexed = TAILQ_NEXT(owner->unindexed, in_owner);
	return status;
}

void region_share_pages(p2prma_region *region)
{
	defer_cancellation();
	struct owner *owner = region->owner;
	struct slot *slot = region->slot;
	uintptr_t start = align_up((uintptr_t)slot->address, page_size());
	uintptr_t end = align_down((uintptr_t)slot->address + slot->length, page_size());
	if (start >= end)
		return;
	int status = index_host_regions(owner);
	if (!status && intervals_overlapping(owner->host_regions, start, end))
		cause_set("another region overlaps it");
	else if (!status)
		slot->segment = share_pages(&owner->shares, (char *)start, end - start);
	if (slot->segment.size)
		region->flags |= HANDLE_SHARED;
	else
		host_log(owner->host, LOG_INFO, "P2PRMA_SHARE_PAGES is ignored: %s", last_cause());
}

/* Pages that another region overlaps may be pinned or in use, so they stay shared until that one goes too. */
static int return_pages(struct owner *owner, uintptr_t at, uintptr_t end)
{
	for (struct interval *shared; at < end && (shared = intervals_overlapping(owner->shares.pages, at, end));) {
		uintptr_t first = MAX(at, shared->start), last = MIN(end, shared->end);
		int status = index_host_regions(owner);
		const struct interval *user = intervals_overlapping(owner->host_regions, first, last);
		at = user ? align_up(user->end, page_size()) : last;
		last = user ? align_down(user->start, page_size()) : last;
		if (status || (first < last && (status = share_return(&owner->shares, shared, first, last))))
			return status;
	}
	return 0;
}

int region_unindex(p2prma_region *region)
{
	defer_cancellation();
	struct owner *owner = region->owner;
	const struct slot *slot = region->slot;
	if (region->range && slot->gpu) {
		pthread_rwlock_wrlock(&owner->gpu_regions_lock);
		intervals_remove(&owner->gpu_regions, &region->range->range);
		store_relaxed(&owner->has_gpu_regions, owner->gpu_regions != nullptr);
		pthread_rwlock_unlock(&owner->gpu_regions_lock);
	} else if (region->range) {
		intervals_remove(&owner->host_regions, &region->range->range);
	}
	free(region->range);
	region->range = nullptr;
	uintptr_t start = (uintptr_t)slot->address;
	return slot->length ? return_pages(owner, align_down(start, page_size()),
					   align_up(start + slot->length, page_size()))
			    : 0;
}
