/* SPDX-License-Identifier: BSD-3-Clause */
/* The owner's side of a context: its regions, its sessions with origins, and its inbox. */
#pragma once

#include "base/descriptor.h"
#include "memory/arena.h"
#include "memory/share.h"
#include "memory/slots.h"
#include "memory/stage.h"
#include "path/path.h"

struct inbox {
	STAILQ_HEAD(, letter) letters;
	atomic_bool has_letters;
	struct waitpoint waitpoint;
	struct beacon beacon;
	atomic_bool has_beacon;
};

struct owner {
	struct host *host;

	pthread_mutex_t
		lock; /* For the slots. Serving needs it, so it is held briefly. Its holder never takes the loop's. */
	struct store store;
	struct slots slots;
	int maps; /* For pages_are_writable. */

	/* May be held for long, so serving only ever tries it. It comes before the other two, and fork waits for it. */
	pthread_mutex_t regions_lock;
	struct arena arena;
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

	/* Under the loop's lock. */
	struct source caretaker;
	LIST_HEAD(, session) sessions;
	struct inbox inbox;
	struct counters counters;
};

struct p2prma_region {
	TAILQ_ENTRY(p2prma_region) in_owner;
	struct owner *owner;
	struct slot *slot;
	uint64_t key;
	struct p2prma_region *parent;
	struct pin *_Atomic pin;
	/* A slice has neither. */
	struct block *block; /* An allocated region's memory, or the ticket to device memory. */
	struct region_range *range;
	uint32_t index;
	atomic_uint slices;
	unsigned flags; /* As in its handle. */
};

/* One origin queue's connection. Under the loop's lock. */
struct session {
	struct source source;
	LIST_ENTRY(session) in_owner;
	struct owner *owner;
	struct channel *channel; /* NULL once it has ended, and only its letters keep it. */
	struct hazard hazard;

	uint64_t next, told; /* Request numbers: the next to run, and the last REPLY_DONE's. */
	struct request aim;  /* Its slot and key. */
	bool answer_due;
	bool blocked; /* It needs room for replies. */
	bool closing; /* It takes no new request. */
	bool last_failed;

	/* Signals are cancelled while a failure is yet to be forgiven. */
	uint64_t failed_before, forgiven_before;
	uint32_t forgiven_moves;

	unsigned credits_taken; /* As the origin sees it. */
	unsigned letters;	/* Those of them that are still in the inbox. */

	struct {
		bool running;
		struct request request; /* Its width is that of all the rows. */
		struct tile tile;	/* As the owner sees it: a put reads the region. */
		struct stage *stage;
		size_t done;
		enum refusal refusal;
	} stream;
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
void ticket_issue(p2prma_region *region);

/* serve.c. Runs a bounded number of requests, and replies. Returns whether there were any, or the session's fault. */
int session_serve(struct session *session);

/* session.c */
int session_open(struct owner *owner, struct channel *channel);
void session_disown(struct channel *channel);
/* For a letter that has left the inbox. */
void session_forget_letter(struct session *session);
/* Sends a reply to each origin that has loans, which wakes it. */
void sessions_wake_borrowers(struct owner *owner);
/* Tells each origin how far its requests got, within a bounded time, and disconnects. */
void sessions_close(struct owner *owner);

/* inbox.c */
bool inbox_deliver(struct session *session, const void *bytes, size_t length);
void inbox_close(struct inbox *inbox);

/* Credit goes back in bulk, or at once to an origin that has none. */
static inline bool session_owes_credit(const struct session *session)
{
	unsigned unused = session->credits_taken - session->letters;
	return unused >= P2PRMA_INBOX_DEPTH / 4 || (unused && session->credits_taken == P2PRMA_INBOX_DEPTH);
}
