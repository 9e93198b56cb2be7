/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A list is one transfer, whose operation stands for each piece in turn, and at last for the signal and the notice.
 * Runs of small pieces skip that, and go to their route together. The caller's array is read in place.
 */
#pragma once

#include "origin/link.h"
#include "owner/owner.h"

struct list_cursor {
	const p2prma_piece *piece;
	char *previous; /* Where its old values go, or nullptr. */
};

struct list {
	p2prma_remote *remote; /* The operation's own. */
	const p2prma_piece *first, *end;
	struct list_cursor sending;
	uint8_t action, type;
	size_t bytes;
	struct gpu *gpu;	 /* Of its local_region... */
	struct owner *gpu_owner; /* ...or else, if there are GPU regions, where to look for each piece's. */
	bool in_reach;		 /* Every piece is. */
	bool mixed;		 /* Some are in other regions than `remote`. */

	/* The rest is a transfer's. */
	bool counted, kernel_refused;
	bool closed; /* Every piece has been issued. */
	struct list_cursor receiving;
	struct tile incoming; /* The piece before that. */
	uint64_t *replied;    /* A bit for each piece whose bytes come in replies. */
};

static inline size_t list_bits_size(const struct list *list)
{
	return align_up((size_t)(list->end - list->first), 64) / 8;
}

/* The caller passes the list's own action and type, as constants where it can. */
static always_inline_ struct tile list_tile(struct list_cursor at, unsigned action, unsigned type)
{
	size_t width = at.piece->count * type_size(type);
	bool load = action == P2PRMA_LOAD;
	return (struct tile){
		.action = (uint8_t)action,
		.type = (uint8_t)type,
		.width = width,
		.rows = 1,
		.local = load ? nullptr : at.piece->local,
		.local_stride = width,
		.remote_stride = width,
		.previous = action_is_atomic(action) ? at.previous
							       ?: load ? at.piece->local
								       : nullptr
						     : nullptr,
	};
}

static always_inline_ void list_advance(struct list_cursor *at, const struct tile *tile)
{
	at->piece++;
	if (action_is_atomic(tile->action) && at->previous)
		at->previous += tile->width;
}

static inline struct gpu *list_gpu(const struct list *list, const struct tile *tile)
{
	return list->gpu_owner && tile->local ? owner_find_gpu(list->gpu_owner, tile->local, tile->width) : list->gpu;
}

static always_inline_ void list_expect_reply(struct list *list, const p2prma_piece *piece)
{
	size_t number = (size_t)(piece - list->first);
	list->replied[number / 64] |= (uint64_t)1 << number % 64;
}

static always_inline_ bool list_has_reply(const struct list *list, const p2prma_piece *piece)
{
	size_t number = (size_t)(piece - list->first);
	return list->replied[number / 64] >> number % 64 & 1;
}

/*
 * Scattered pages each cost a walk of the page tables, which one line fetched well ahead gets out of the way. `base` is
 * the remote side's, if that is mapped. A piece in another region is only a needless prefetch.
 */
static always_inline_ void list_prefetch(const p2prma_piece *piece, const p2prma_piece *end, const char *base,
					 bool local_is_source)
{
	if (end - piece <= 4)
		return;
	__builtin_prefetch(piece[4].local);
	if (base)
		__builtin_prefetch((const char *)((uintptr_t)base + piece[4].offset));
	if (unlikely(piece[1].count > CACHE_LINE) && (local_is_source || base))
		prefetch_start(local_is_source ? piece[1].local : (const char *)((uintptr_t)base + piece[1].offset),
			       piece[1].count);
}

/* Calls function(..., action, type) with constants for the commonest two. */
#define list_dispatch(list, function, ...)                                                                             \
	((list)->type != P2PRMA_BYTE	? function(__VA_ARGS__, (list)->action, (list)->type)                          \
	 : (list)->action == P2PRMA_PUT ? function(__VA_ARGS__, P2PRMA_PUT, P2PRMA_BYTE)                               \
					: function(__VA_ARGS__, P2PRMA_GET, P2PRMA_BYTE))

/* Runs the next pieces for as long as they are in reach, within a budget of bytes. Returns what they cost. */
size_t list_run_mapped(struct list *list, struct link *link, _Atomic uint64_t *hazard, size_t budget);

/* Between two pieces: issues a run, or makes the transfer's operation the next piece. Returns its cost: 0 to wait. */
size_t list_issue(struct link *link, struct transfer *transfer, size_t budget);

/* Adds to the link's counters, where a list is one operation. */
static inline void transfer_count(struct link *link, struct transfer *transfer, enum route route, size_t bytes)
{
	struct list *list = transfer->list;
	traffic_add(&link->counters.traffic[link->path][route], !list || !list->counted, bytes);
	if (list)
		list->counted = true;
}
