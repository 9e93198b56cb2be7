/* SPDX-License-Identifier: BSD-3-Clause */
/* Zeroed blocks for allocated regions and the heap, in a few large segments, so that peers need few mappings. */
#pragma once

#include "memory/store.h"

constexpr unsigned CACHED_CLASSES = 13; /* Powers of two from a cache line to 256 KiB. */

struct arena_segment {
	LIST_ENTRY(arena_segment) in_arena;
	struct segment segment;
	struct interval *free;
	size_t dumped; /* How much of it a core dump has. */
};

struct block {
	struct interval range; /* Its addresses. */
	SLIST_ENTRY(block) in_list;
	struct arena_segment *home;
	size_t holders;
	size_t discarded; /* By arena_trim so far. */
};

static inline char *block_address(const struct block *block)
{
	return (char *)block->range.start;
}

/* In the store. */
static inline uint64_t block_offset(const struct block *block)
{
	return block->home->segment.offset + (uint64_t)(block_address(block) - block->home->segment.address);
}

/* Blocks of under a page have their own segments, so that the rest are aligned. A huge one has a segment to itself. */
enum segment_use { FOR_LINES, FOR_PAGES, FOR_HUGE, SEGMENT_USES };

/* Its user serialises the calls. */
struct arena {
	struct store *store;
	LIST_HEAD(, arena_segment) segments[SEGMENT_USES];
	struct interval *blocks;
	size_t mapped;
	SLIST_HEAD(block_list, block) cache[CACHED_CLASSES]; /* Zeroed and resident. */
	size_t cached;
	unsigned busy_classes; /* A bit for each that has gained a block since arena_age. */
	struct block_list retired;
};

[[nodiscard("there may be no block")]] int arena_take(struct arena *arena, size_t length, struct block **block);
/* The block that has all of these bytes, or null. It stays until this holder has given it back too. */
struct block *arena_hold(struct arena *arena, const char *address, size_t length);
void arena_give(struct arena *arena, struct block *block);

/* These two take no time, and leave the freeing to arena_trim. The second retires the cached sizes that are idle. */
void arena_retire(struct arena *arena, struct block *block);
void arena_age(struct arena *arena);

/* Frees a bounded part of what has been retired. Returns whether there was any. */
bool arena_trim(struct arena *arena);

/* Blocks that were never given back keep their contents for peers, and are the caller's to free(). */
void arena_close(struct arena *arena);
