/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The table of regions, which a handle indexes and peers on this host map, and the protocol that revokes one.
 *
 * Whoever touches a region first publishes a hazard and then checks the key. Release changes the key and then waits for
 * the hazards. A peer's hazard is a plain store, so release makes it visible with membarrier, and does so only if a
 * peer has counted itself among the slot's users.
 */
#pragma once

#include "memory/store.h"
#include "progress/event.h"

/* Beside the rights. */
enum {
	SLOT_WRITABLE = 4,   /* Its pages were found to be. */
	SLOT_GPU_MAPPED = 8, /* A peer has mapped its device memory. */
	SLOT_GPU = 16,
	SLOT_WARM = 32, /* It has a run of prefetched memory. */
};

struct slot {
	_Atomic uint64_t key; /* 0 while free. */
	char *address;
	uint64_t length;
	_Atomic uint32_t flags;
	uint32_t root;		/* The index of the region that it is a slice of, at any remove, or else its own. */
	struct segment segment; /* Where its shared pages are; of size 0 if it has none. */
	struct gpu *gpu;	/* For device and managed memory. */

	/* What peers write is on another line, so that they do not slow the key's readers. */
	alignas(CACHE_LINE) _Atomic uint64_t signal;
	struct event_count event;
	_Atomic uint64_t users; /* The key's low half, then a count of the remotes that reach in directly. */
	_Atomic uint64_t views; /* Likewise. See view.h. */
	/* A hazard's: 0 if its peer maps no device memory; else one more than the recalls that it has answered. */
	_Atomic uint64_t recalls_seen;

	/* The last run of prefetched host memory. Peers that map it fill their page tables in one go. */
	_Atomic uintptr_t warm_start, warm_end;
	uint64_t ipc; /* Where its struct gpu_ipc is in the store, or 0. */
};

/* For a word that has a key's low half, and then a count. Does nothing, and returns false, if it has another key's. */
bool keyed_count_add(_Atomic uint64_t *word, uint64_t key, int change);

static inline void slot_signal(struct slot *slot, uint64_t add)
{
	atomic_fetch_add(&slot->signal, add); /* Releases the data; pairs with the load in p2prma_signal_read. */
	event_count_wake(&slot->event);
}

/* Both do nothing once the slot has another key. Check the key after joining: that pairs with slot_revoke. */
static inline bool slot_join(struct slot *slot, uint64_t key)
{
	return keyed_count_add(&slot->users, key, 1);
}

static inline void slot_leave(struct slot *slot, uint64_t key)
{
	keyed_count_add(&slot->users, key, -1);
}

/* Each tier of the table is twice the last. */
constexpr uint64_t FIRST_TIER_SLOTS = 512;

static inline unsigned slot_tier(uint32_t index)
{
	return 63 - (unsigned)__builtin_clzll(index / FIRST_TIER_SLOTS + 1);
}

static inline size_t slot_place(uint32_t index)
{
	return index + FIRST_TIER_SLOTS - (FIRST_TIER_SLOTS << slot_tier(index));
}

static inline size_t tier_bytes(unsigned tier)
{
	return (FIRST_TIER_SLOTS << tier) * sizeof(struct slot);
}

/* Where one queue of a peer says which key it is using: the signal word of a slot that has no key. */
struct hazard {
	LIST_ENTRY(hazard) in_slots;
	struct slot *slot;
	uint32_t index;
	struct sender *sender; /* Its session's, by which the peer can be woken. */
};

constexpr unsigned SERVING_MAX = 15;

/* The owner's lock guards it, but for `count`, the tiers that it covers, `serving` and the keys. */
struct slots {
	struct store *store;
	_Atomic uint32_t count;
	struct slot *tiers[SLOT_TIERS];
	/* Serving threads' hazards: the address of the slot in use, or an odd number for any slot. */
	alignas(CACHE_LINE) atomic_uint serving_used; /* So many of them ever have been. */
	_Atomic uintptr_t serving[SERVING_MAX];
	alignas(CACHE_LINE) struct interval *free; /* Indexes below `count`. */
	LIST_HEAD(, hazard) hazards;
	unsigned keys_left;
	uint64_t keys[256];
};

static inline struct slot *slots_at(struct slots *slots, uint32_t index)
{
	return &slots->tiers[slot_tier(index)][slot_place(index)];
}

/* For an index that a peer gave. */
static inline struct slot *slots_find(struct slots *slots, uint32_t index)
{
	/* Pairs with the store in slots_take. */
	return index < load_acquire(&slots->count) ? slots_at(slots, index) : nullptr;
}

/* For the executor. `held` starts as nullptr. Check the key afterwards: that pairs with slots_await_executors. */
void slots_hold(struct slots *slots, _Atomic uintptr_t **held, const struct slot *slot);

/* Keeps the slot that is held, and all that follow. `step` differs from the last, or a release could wait for ever. */
static inline void slots_hold_all(_Atomic uintptr_t *held, uint64_t step)
{
	if (load_relaxed(held) % 2 == 0)
		atomic_store(held, 2 * step + 1); /* Pairs with slots_await_executors. */
}

static inline void slots_let_go(_Atomic uintptr_t **held)
{
	if (*held)
		store_release(*held, 0); /* Pairs with slots_await_executors. */
	*held = nullptr;
}

/* After slot_revoke. An executor never waits for a peer, so this is brief. */
void slots_await_executors(struct slots *slots, const struct slot *slot);

int slots_take(struct slots *slots, uint32_t *index);
void slots_give(struct slots *slots, uint32_t index);
void slots_close(struct slots *slots);

/* An unguessable key, or 0 with a fault. Calls must not overlap. */
uint64_t slots_draw_key(struct slots *slots);

/* Makes a slot answer to `key`, once the rest of it is filled in. */
static inline void slot_publish(struct slot *slot, uint64_t key)
{
	store_relaxed(&slot->users, key << 32);
	store_relaxed(&slot->views, key << 32);
	store_relaxed(&slot->signal, 0);
	store_release(&slot->key, key); /* Pairs with the key's check in find_slot and in attach. */
}

/* Refuses operations from now on. Returns whether a peer may still be in one, until slots_hazard_on says no. */
bool slot_revoke(struct slot *slot);
bool slots_hazard_on(struct slots *slots, uint64_t key);

/*
 * Asks peers to unmap the device memory of revoked regions, once their hazards have cleared. They have to be woken
 * too. Returns a number for slots_recall_pending, which says whether any has yet to answer.
 */
uint64_t slots_recall(struct slots *slots);
bool slots_recall_pending(struct slots *slots, uint64_t recall);

int slots_add_hazard(struct slots *slots, struct hazard *hazard);
void slots_remove_hazard(struct slots *slots, struct hazard *hazard);

/* Lets owners' revocations reach this process. Returns false if they can't, and it must then not map their memory. */
bool barriers_enable();

/* After that: makes every running thread of this process pass a full memory barrier. */
void barrier_in_process();
