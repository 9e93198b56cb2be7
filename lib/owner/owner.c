/* SPDX-License-Identifier: BSD-3-Clause */
/* An owner's life: opening, giving back idle memory, fork and closing. */
#include "owner/owner.h"

#include <limits.h>
#include <stdlib.h>

constexpr unsigned VIEW_CHECKS_MAX = 512; /* Each is a system call. */

/* It outwaits a thread that registers all the time, but not a long step. */
static bool try_regions_lock(struct owner *owner)
{
	if (!pthread_mutex_trylock(&owner->regions_lock))
		return true;
	struct timespec deadline = to_timespec(clock_now() + 200 * MICROSECOND);
	return !pthread_mutex_clocklock(&owner->regions_lock, CLOCK_MONOTONIC, &deadline);
}

/* One step at a time, so that requests are served in between. */
static bool trim_step(void *object, bool)
{
	struct owner *owner = object;
	if (!try_regions_lock(owner))
		return false;
	bool worked = heap_trim(&owner->heap);
	pthread_mutex_unlock(&owner->regions_lock);
	return worked;
}

static bool is_trimmed(void *owner)
{
	return !trim_step(owner, false);
}

static void retire_idle_memory(void *object, uint64_t)
{
	struct owner *owner = object;
	if (!try_regions_lock(owner))
		return;
	regions_check_viewed(owner, VIEW_CHECKS_MAX);
	heap_age(&owner->heap);
	pthread_mutex_unlock(&owner->regions_lock);
	if (trim_step(owner, false))
		loop_heat(&owner->host->loop, owner->trimmer, true);
}

int owner_open(struct owner *owner, struct host *host)
{
	static const struct source_handlers handlers = {trim_step, is_trimmed, retire_idle_memory};
	owner->host = host;
	owner->slots.store = &owner->store;
	owner->maps = pages_open_maps();
	owner->shares = (struct shares){.store = &owner->store, .maps = owner->maps, .userfaults = -1};
	owner->inbox =
		(struct inbox){.lock = PTHREAD_MUTEX_INITIALIZER, .loop = &host->loop, .ready = READY_FD_INITIALIZER};
	TAILQ_INIT(&owner->regions);
	TAILQ_INIT(&owner->viewed);
	TAILQ_INIT(&owner->spares);
	owner->lock = owner->regions_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	owner->gpu_regions_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
	int status = store_open(&owner->store) ?: heap_open(&owner->heap, &owner->store);
	if (status || !(owner->trimmer = loop_add(&host->loop, &handlers, owner)))
		return status ?: -ENOMEM;
	source_unlock(owner->trimmer);
	return 0;
}

void owner_before_fork(struct owner *owner)
{
	pthread_mutex_lock(&owner->regions_lock);
	shares_before_fork(&owner->shares);
	if (owner->heap.chunks.bytes)
		atomic_store(&owner->store.header->forked, true);
}

void owner_after_fork(struct owner *owner, bool in_child)
{
	shares_after_fork(&owner->shares, in_child);
	if (in_child)
		owner->store.nonce = 0;
	pthread_mutex_unlock(&owner->regions_lock);
}

/* Newest first, so that slices go before their parents. */
int owner_release_regions(struct owner *owner)
{
	int first_failure = 0;
	for (p2prma_region *region; (region = TAILQ_LAST(&owner->regions, region_list));) {
		int status = region_release(region, true);
		first_failure = first_failure ?: status;
	}
	struct chunk *chunk;
	pthread_mutex_lock(&owner->regions_lock);
	LIST_FOREACH(chunk, &owner->heap.chunks.all, in_chunks)
		chunk_unpin(&owner->heap.chunks, chunk);
	pthread_mutex_unlock(&owner->regions_lock);
	return first_failure;
}

void owner_close(struct owner *owner)
{
	inbox_close(&owner->inbox);
	gpus_close(owner->gpus);
	regions_check_viewed(owner, UINT_MAX);
	heap_close(&owner->heap);
	TAILQ_CONCAT(&owner->spares, &owner->viewed, in_owner);
	for (p2prma_region *region = TAILQ_FIRST(&owner->spares), *next; region; region = next) {
		next = TAILQ_NEXT(region, in_owner);
		free(region);
	}
	shares_close(&owner->shares);
	slots_close(&owner->slots);
	store_close(&owner->store);
	descriptor_close(owner->maps);
}
