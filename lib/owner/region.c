/* SPDX-License-Identifier: BSD-3-Clause */
/* Regions: register, allocate, slice, export, release, and their signals. */
#include "base/memcheck.h"
#include "context.h"
#include "path/network.h"

#include <inttypes.h>
#include <stdlib.h>

#define HAZARD_PATIENCE (3 * SECOND)

/* What a new region is made of. */
struct plan {
	struct block block;
	unsigned flags;
	p2prma_region *parent;
	bool share_pages;
	bool unidentified; /* A caller's buffer, which may be any kind of memory. */
	struct gpu *gpu;
};

static bool overlaps(const char *address, size_t length, const char *other, size_t other_length)
{
	return length && other_length && (uintptr_t)address < (uintptr_t)other + other_length &&
	       (uintptr_t)other < (uintptr_t)address + length;
}

static p2prma_region *find_overlap(struct owner *owner, const char *address, size_t length, const p2prma_region *except)
{
	p2prma_region *region;
	LIST_FOREACH(region, &owner->regions, in_owner)
		if (region != except && overlaps(address, length, region->slot->address, region->slot->length))
			break;
	return region;
}

static char *page_start(char *address)
{
	return address - (uintptr_t)address % page_size();
}

static char *page_end(char *address)
{
	return page_start(address + page_size() - 1);
}

static void share_whole_pages(struct owner *owner, struct plan *plan)
{
	if (plan->block.length < page_size() || !owner->host->paths[PATH_SHM])
		return;
	char *start = page_end(plan->block.address), *end = page_start(plan->block.address + plan->block.length);
	struct share *share = NULL;
	if (start >= end)
		return;
	if (find_overlap(owner, start, (size_t)(end - start), NULL))
		cause_set("another region overlaps it");
	else
		share = share_pages(&owner->shares, start, (size_t)(end - start));
	if (!share) {
		host_log(owner->host, LOG_INFO, "P2PRMA_SHARE_PAGES is ignored: %s", last_cause());
		return;
	}
	plan->block.segment = share->segment;
	plan->flags |= HANDLE_SHARED;
}

/* Pages that another region overlaps may be pinned or in use, so they stay shared until that one goes too. */
static int return_pages(struct owner *owner, const p2prma_region *leaving)
{
	const struct slot *slot = leaving->slot;
	for (struct share *share = LIST_FIRST(&owner->shares.list), *next; share; share = next) {
		struct segment *pages = &share->segment;
		next = LIST_NEXT(share, in_shares);
		if (leaving->parent || !overlaps(pages->address, pages->size, slot->address, slot->length))
			continue;
		share->orphaned |= leaving->flags & HANDLE_SHARED;
		if (!share->orphaned)
			continue;
		p2prma_region *user = find_overlap(owner, pages->address, pages->size, leaving);
		if (!user) {
			int status = share_return(&owner->shares, share);
			if (status)
				return status;
			continue;
		}
		char *start = page_start(user->slot->address),
		     *end = page_end(user->slot->address + user->slot->length);
		char *cut = start > pages->address ? start : end;
		if (cut < pages->address + pages->size) {
			if (!share_split(share, cut))
				return fault(ENOMEM, "out of memory");
			next = share;
		}
	}
	return 0;
}

/* Under the owner's lock. */
static int region_install(struct owner *owner, struct plan *plan, p2prma_region *region)
{
	int kind = plan->unidentified ? gpu_identify(&owner->gpus, plan->block.address, plan->block.length, &plan->gpu)
				      : P2PRMA_MEMORY_HOST;
	if (kind < 0)
		return kind;
	plan->flags |= (unsigned)kind << HANDLE_KIND_SHIFT;
	region->key = slots_draw_key(&owner->slots);
	int status = region->key ? slots_take(&owner->slots, &region->index) : -EIO;
	if (status)
		return status;
	if ((plan->flags & HANDLE_ALLOCATED) && !plan->parent)
		status = arena_take(&owner->arena, plan->block.length, &plan->block);
	if (status) {
		slots_give(&owner->slots, region->index);
		return status;
	}
	if (plan->share_pages && kind == P2PRMA_MEMORY_HOST)
		share_whole_pages(owner, plan);
	struct slot *slot = region->slot = slots_at(&owner->slots, region->index);
	region->flags = plan->flags;
	slot->address = plan->block.address;
	slot->length = plan->block.length;
	slot->segment = plan->block.segment;
	slot->gpu = plan->gpu;
	const struct slot *parent = plan->parent ? plan->parent->slot : NULL;
	slot->ticket = parent ? parent->ticket : 0;
	store_relaxed(&slot->warm_start, parent ? load_relaxed(&parent->warm_start) : 0);
	store_relaxed(&slot->warm_end, parent ? load_relaxed(&parent->warm_end) : 0);
	if (kind == P2PRMA_MEMORY_DEVICE && owner->host->paths[PATH_SHM])
		ticket_issue(region);
	store_relaxed(&slot->flags, (rights_hide(plan->flags) & ANY_RIGHTS_MASK) |
					    (plan->flags & (HANDLE_ALLOCATED | HANDLE_GPU) ? SLOT_WRITABLE : 0));
	slot_publish(slot, region->key);
	LIST_INSERT_HEAD(&owner->regions, region, in_owner);
	return 0;
}

/* Returns NULL for GPU memory, or if there is no memory for one, and the region has to be served. */
static struct pin *region_pin(p2prma_region *region)
{
	struct path *pinning = region->owner->host->pinning;
	struct pin *pin = atomic_load(&region->pin), *fresh;
	if (pin || region->slot->gpu ||
	    !(fresh = pinning->ops->pin_open(pinning, region->slot->address, region->slot->length)))
		return pin;
	if (atomic_compare_exchange_strong(&region->pin, &pin, fresh))
		return fresh;
	pinning->ops->pin_close(pinning, fresh);
	return pin;
}

static int region_open(struct owner *owner, struct plan *plan, p2prma_region **opened)
{
	p2prma_region *region = malloc(sizeof(*region));
	if (!region)
		return fail(ENOMEM, "out of memory");
	*region = (p2prma_region){.owner = owner, .parent = plan->parent};
	pthread_mutex_lock(&owner->lock);
	int status = region_install(owner, plan, region);
	pthread_mutex_unlock(&owner->lock);
	if (status) {
		free(region);
		return surface(status);
	}
	if (plan->parent)
		atomic_fetch_add(&plan->parent->slices, 1);
	/* A smaller one is never used in place, so it needs no pin until it is exported. */
	if (owner->host->pinning && plan->block.length > P2PRMA_COPY_MAX)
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
		.block = {.address = data, .length = length},
		.flags = flags & RIGHTS_MASK,
		.share_pages = flags & P2PRMA_SHARE_PAGES,
		.unidentified = data,
	};
	return region_open(&context->owner, &plan, region);
}

int p2prma_region_alloc(p2prma_context *context, size_t length, unsigned flags, p2prma_region **region)
{
	int status = check_call(context && region, &context->host) ?: check_flags(flags);
	if (status)
		return status;
	struct plan plan = {.block.length = length, .flags = (flags & RIGHTS_MASK) | HANDLE_SHARED | HANDLE_ALLOCATED};
	return region_open(&context->owner, &plan, region);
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
		.block = {.address = offset ? slot->address + offset : slot->address, length, slot->segment},
		.flags = (flags & RIGHTS_MASK) | (region->flags & ~RIGHTS_MASK),
		.parent = region,
		.gpu = slot->gpu,
	};
	return region_open(region->owner, &plan, slice);
}

void *p2prma_region_data(const p2prma_region *region)
{
	return region && !region->owner->host->inherited ? region->slot->address : NULL;
}

int p2prma_region_export(p2prma_region *region, p2prma_handle *handle)
{
	int status = check_call(region && handle, region->owner->host);
	if (status)
		return status;
	struct host *host = region->owner->host;
	struct target target = {.address = (uintptr_t)region->slot->address % (4 * KIB)};
	struct pin *pin = host->pinning && load_relaxed(&region->slot->key) ? region_pin(region) : NULL;
	bool pinned = pin && host->pinning->ops->pin_expose(host->pinning, pin, region->flags & RIGHTS_MASK, &target);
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
	return 0;
}

static bool await_peers(struct owner *owner, bool (*is_busy)(struct slots *slots, uint64_t which), uint64_t which)
{
	uint64_t start = clock_now();
	for (;;) {
		pthread_mutex_lock(&owner->lock);
		bool busy = is_busy(&owner->slots, which);
		pthread_mutex_unlock(&owner->lock);
		uint64_t waited = clock_now() - start;
		if (!busy || waited > HAZARD_PATIENCE)
			return !busy;
		if (waited > 20 * MICROSECOND)
			clock_pause(MIN(waited / 4, MILLISECOND));
	}
}

/* Afterwards nothing touches the memory, unless it returns false. */
static bool region_revoke(p2prma_region *region)
{
	struct owner *owner = region->owner;
	struct host *host = owner->host;
	bool has_users = slot_revoke(region->slot);
	/* After the key, so that the signal behind a refused move is refused too. */
	if (region->pin)
		host->pinning->ops->pin_close(host->pinning, atomic_exchange(&region->pin, NULL));
	if (atomic_load(&owner->slots.serving) == region->slot) { /* Pairs with the store in hold_slot. */
		loop_lock(&host->loop);
		loop_unlock(&host->loop);
	}
	if (has_users && !await_peers(owner, slots_hazard_on, region->key))
		return false;
	struct gpu *gpu = region->slot->gpu;
	if (gpu) /* A stream's stage may have a copy under way. */
		gpu->driver->wait(gpu, NULL);
	if (!(load_relaxed(&region->slot->flags) & SLOT_LENT))
		return true;
	uint64_t recall = slots_recall(&owner->slots);
	sessions_wake_borrowers(owner);
	return await_peers(owner, slots_loans_out, recall);
}

/* If `forced`, the region goes even if its pages can't be made private again. */
static int region_discard(p2prma_region *region, bool forced)
{
	struct owner *owner = region->owner;
	const struct slot *slot = region->slot;
	pthread_mutex_lock(&owner->lock);
	int status = return_pages(owner, region);
	bool gone = forced || !status;
	if (gone) {
		if ((region->flags & HANDLE_ALLOCATED) && !region->parent)
			arena_give(&owner->arena, &(struct block){slot->address, slot->length, slot->segment});
		if (region->ticket)
			ticket_discard(region);
		LIST_REMOVE(region, in_owner);
		slots_give(&owner->slots, region->index);
	}
	pthread_mutex_unlock(&owner->lock);
	if (gone && region->parent)
		atomic_fetch_sub(&region->parent->slices, 1);
	if (gone)
		free(region);
	return surface(status);
}

static int fail_in_mid_copy(void)
{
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
	return region_revoke(region) ? region_discard(region, false) : fail_in_mid_copy();
}

uint64_t p2prma_signal_read(p2prma_region *region)
{
	if (!region || region->owner->host->inherited)
		return 0;
	return atomic_load(&region->slot->signal); /* Pairs with slot_signal. */
}

struct threshold {
	_Atomic uint64_t *signal;
	uint64_t at_least;
};

static enum readiness signal_reached(void *argument)
{
	const struct threshold *threshold = argument;
	return atomic_load(threshold->signal) >= threshold->at_least ? READY : NOT_READY; /* Pairs with slot_signal. */
}

int p2prma_signal_wait(p2prma_region *region, uint64_t at_least, int timeout_ms)
{
	int status = check_call(region, region->owner->host);
	if (status)
		return status;
	struct threshold threshold = {&region->slot->signal, at_least};
	if (loop_wait(&region->owner->host->loop, &region->slot->waitpoint, signal_reached, &threshold, timeout_ms))
		return 0;
	return fail(ETIMEDOUT, "the signal is at %" PRIu64 ", short of %" PRIu64 ", after %d ms",
		    p2prma_signal_read(region), at_least, timeout_ms);
}

static void owner_tend(struct source *source, uint64_t now)
{
	(void)now;
	struct owner *owner = container_of(source, struct owner, caretaker);
	if (pthread_mutex_trylock(&owner->lock))
		return;
	arena_tend(&owner->arena);
	pthread_mutex_unlock(&owner->lock);
}

int owner_open(struct owner *owner, struct host *host)
{
	static const struct source_handlers handlers = {.tend = owner_tend};
	owner->host = host;
	owner->slots.store = owner->arena.store = owner->shares.store = &owner->store;
	owner->inbox.beacon.fd = -1;
	STAILQ_INIT(&owner->inbox.letters);
	pthread_mutex_init(&owner->lock, NULL);
	loop_add(&host->loop, &owner->caretaker, &handlers);
	return store_open(&owner->store);
}

int owner_release_regions(struct owner *owner)
{
	int first_failure = 0;
	for (p2prma_region *region = LIST_FIRST(&owner->regions), *next; region; region = next) {
		next = LIST_NEXT(region, in_owner);
		int status = region_revoke(region) ? 0 : fail_in_mid_copy();
		int discarded = region_discard(region, true);
		first_failure = first_failure ?: status ?: discarded;
	}
	return first_failure;
}

void owner_close(struct owner *owner)
{
	inbox_close(&owner->inbox);
	gpus_close(owner->gpus);
	arena_close(&owner->arena);
	slots_close(&owner->slots);
	store_close(&owner->store);
}
