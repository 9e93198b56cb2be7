/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Keeps an allocation from being reused while a peer has a p2prma_remote_map view of it.
 *
 * Views are counted in the allocation's slot. A peer that dies leaves its counts behind, so they hold only while some
 * peer has a file lock on a byte that the slot's index chooses. Slots share those bytes, since the kernel searches a
 * file's locks one by one.
 */
#pragma once

#include "memory/slots.h"

struct view {
	char *data; /* Null unless it is open. */
	size_t length;
	struct slot *slot; /* The allocation's, as are these two. */
	uint32_t index;
	uint64_t key;
};

/*
 * A peer's side. The caller fills in the slot, its index and its key, and checks afterwards that the region and its
 * owner are alive. `locks` starts as null, and is for all views of one store. Calls that share it must not overlap.
 */
struct view_locks;
[[nodiscard("there may be no view")]] int view_open(struct view_locks **locks, int store_fd, struct view *view,
						    uint64_t offset, size_t length, bool writable);
void view_close(struct view_locks **locks, struct view *view);
/* Once the owner has died: the view stays, and needs nothing else of its store. */
void view_orphan(struct view_locks **locks, struct view *view);

/* The owner's side, after slot_revoke. */
bool slot_is_viewed(int store_fd, const struct slot *slot, uint32_t index);

/*
 * If the owner was killed, frees what no view holds of its memory, which then reads as zeros. So a peer that copies
 * from it must check afterwards that the owner was still alive. It takes as long as freeing that memory does.
 */
void store_free_unviewed(int store_fd, const struct store_header *header);
