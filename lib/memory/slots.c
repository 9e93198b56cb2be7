/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/slots.h"

#include "base/error.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

static_assert(sizeof(struct slot) == 2 * CACHE_LINE, "peers share this layout");

bool keyed_count_add(_Atomic uint64_t *word, uint64_t key, int change)
{
	uint64_t seen = load_relaxed(word);
	do {
		if (seen >> 32 != (uint32_t)key)
			return false;
	} while (!atomic_compare_exchange_weak(word, &seen, seen + (uint64_t)change));
	return true;
}

void slots_hold(struct slots *slots, _Atomic uintptr_t **held, const struct slot *slot)
{
	if (*held && load_relaxed(*held) != (uintptr_t)slot && load_relaxed(*held) % 2 == 0)
		atomic_store(*held, (uintptr_t)slot);
	for (unsigned tries = 0; !*held; tries++) {
		_Atomic uintptr_t *candidate = &slots->serving[tries % SERVING_MAX];
		unsigned used = atomic_load(&slots->serving_used);
		if (used == tries && used < SERVING_MAX) /* Pairs with slots_await_executors. */
			atomic_compare_exchange_strong(&slots->serving_used, &used, used + 1);
		if (atomic_compare_exchange_strong(candidate, &(uintptr_t){}, (uintptr_t)slot))
			*held = candidate;
		else if (tries >= SERVING_MAX)
			sched_yield();
	}
}

/* Returns what the hazard has become. */
static uintptr_t outwait(const _Atomic uintptr_t *hazard, uintptr_t value)
{
	uintptr_t now;
	for (unsigned tries = 0; unlikely((now = atomic_load(hazard)) == value); tries++)
		tries < 1000 ? cpu_relax() : clock_pause(10 * MICROSECOND);
	return now;
}

void slots_await_executors(struct slots *slots, const struct slot *slot)
{
	for (unsigned i = atomic_load(&slots->serving_used); i--;) {
		uintptr_t next = outwait(&slots->serving[i], (uintptr_t)slot);
		if (next % 2)
			outwait(&slots->serving[i], next);
	}
}

int slots_take(struct slots *slots, uint32_t *index)
{
	uint64_t lowest;
	if (extents_take(&slots->free, 1, &lowest)) {
		*index = (uint32_t)lowest;
		return 0;
	}
	*index = load_relaxed(&slots->count);
	if (*index == UINT32_MAX)
		return fault(ENOMEM, "a context can't have more than 2^32 - 1 regions");
	unsigned tier = slot_tier(*index);
	if (!slots->tiers[tier]) {
		struct segment segment;
		int status = store_grow(slots->store, tier_bytes(tier), &segment);
		if (status)
			return status;
		slots->tiers[tier] = (struct slot *)segment.address;
		store_release(&slots->store->header->tier_offsets[tier], segment.offset); /* Pairs with peer_slot. */
	}
	store_release(&slots->count, *index + 1); /* Pairs with slots_find. */
	return 0;
}

void slots_give(struct slots *slots, uint32_t index)
{
	const struct interval *extent = extents_give(&slots->free, index, 1);
	uint64_t per_page = page_size() / sizeof(struct slot), first = align_down(index, per_page);
	uint64_t tier_offset = load_relaxed(&slots->store->header->tier_offsets[slot_tier(index)]);
	if (extent && extent->start <= first && extent->end >= first + per_page)
		store_discard(slots->store->fd, tier_offset + slot_place((uint32_t)first) * sizeof(struct slot),
			      page_size());
}

void slots_close(struct slots *slots)
{
	extents_close(slots->free);
	for (unsigned tier = 0; tier < SLOT_TIERS && slots->tiers[tier]; tier++) {
		/* A peer's view keeps the file. */
		store_discard(slots->store->fd, slots->store->header->tier_offsets[tier], tier_bytes(tier));
		munmap(slots->tiers[tier], tier_bytes(tier));
	}
}

uint64_t slots_draw_key(struct slots *slots)
{
	while (!slots->keys_left) {
		defer_cancellation();
		ssize_t drawn = getrandom(slots->keys, sizeof(slots->keys), 0);
		if (drawn < 0 && errno != EINTR) {
			system_fault("draw random bytes");
			return 0;
		}
		slots->keys_left = (unsigned)((size_t)MAX(drawn, 0) / sizeof(*slots->keys));
	}
	return slots->keys[--slots->keys_left] ?: 1;
}

bool slot_revoke(struct slot *slot)
{
	prefetch_for_write(&slot->users); /* Both lines at once. */
	/* Pairs with slot_join and with the executor's hazard: they see no key, or the caller sees them. */
	atomic_store(&slot->key, 0);
	if (!(uint32_t)atomic_load(&slot->users))
		return false;
	/* Pairs with the compiler barrier in hazard_set. */
	syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL_EXPEDITED, 0, 0);
	return true;
}

bool slots_hazard_on(struct slots *slots, uint64_t key)
{
	struct hazard *hazard;
	LIST_FOREACH(hazard, &slots->hazards, in_slots)
		if (load_acquire(&hazard->slot->signal) == key) /* Pairs with hazard_clear. */
			return true;
	return false;
}

uint64_t slots_recall(struct slots *slots)
{
	return atomic_fetch_add(&slots->store->header->recalls, 1) + 1; /* Pairs with link_unmap_gpu_memory. */
}

bool slots_recall_pending(struct slots *slots, uint64_t recall)
{
	struct hazard *hazard;
	LIST_FOREACH(hazard, &slots->hazards, in_slots) {
		uint64_t seen = load_acquire(&hazard->slot->recalls_seen); /* Pairs with tell_recalls_seen. */
		if (seen && seen <= recall)
			return true;
	}
	return false;
}

int slots_add_hazard(struct slots *slots, struct hazard *hazard)
{
	int status = slots_take(slots, &hazard->index);
	if (status)
		return status;
	hazard->slot = slots_at(slots, hazard->index);
	store_relaxed(&hazard->slot->signal, 0);
	store_relaxed(&hazard->slot->recalls_seen, 0);
	LIST_INSERT_HEAD(&slots->hazards, hazard, in_slots);
	return 0;
}

void slots_remove_hazard(struct slots *slots, struct hazard *hazard)
{
	LIST_REMOVE(hazard, in_slots);
	slots_give(slots, hazard->index);
}

bool barriers_enable()
{
	return !syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED, 0, 0) &&
	       !syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
}

void barrier_in_process()
{
	syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
}
