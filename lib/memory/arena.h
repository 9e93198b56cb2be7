/* SPDX-License-Identifier: BSD-3-Clause */
/* Allocated regions' memory: zeroed blocks of a few large segments of the store, so that peers need few mappings. */
#pragma once

#include "memory/store.h"

constexpr unsigned CACHED_CLASSES = 13; /* Powers of two from a cache line to 256 KiB. */

struct arena_segment {
	LIST_ENTRY(arena_segment) in_pool;
	struct segment segment;
	struct interval *free;
	size_t dumped; /* How much of it a core dump has. */
};

struct block {
	SLIST_ENTRY(block) in_list;
	struct arena_segment *home;
	size_t start, size; /* In that segment. */
	size_t discarded;   /* By arena_trim so far. */
};

static inline char *block_address(const struct block *block)
{
	return block->home->segment.address + block->start;
}

/* In the store. */
static inline uint64_t block_offset(const struct block *block)
{
	return block->home->segment.offset + block->start;
}

/* Blocks of under a page have their own segments, so that the rest are aligned. A huge one has a segment to itself. */
enum pool { POOL_LINES, POOL_PAGES, POOL_HUGE, POOL_COUNT };

/* Its user serialises the calls. */
struct arena {
	struct store *store;
	LIST_HEAD(, arena_segment) pools[POOL_COUNT];
	size_t mapped;
	SLIST_HEAD(block_list, block) cache[CACHED_CLASSES]; /* Zeroed and resident. */
	size_t cached;
	unsigned busy_classes; /* A bit for each that has gained a block since arena_age. */
	struct block_list retired;
};

[[nodiscard("there may be no block")]] int arena_take(struct arena *arena, size_t length, struct block **block);
void arena_give(struct arena *arena, struct block *block);

/* These two take no time, and leave the freeing to arena_trim. The second retires the cached sizes that are idle. */
void arena_retire(struct arena *arena, struct block *block);
void arena_age(struct arena *arena);

/* Frees a bounded part of what has been retired. Returns whether there was any. */
bool arena_trim(struct arena *arena);

/* Blocks that were never given back keep their contents for peers, and are the caller's to free(). */
void arena_close(struct arena *arena);
