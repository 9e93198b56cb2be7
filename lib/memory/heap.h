/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The allocator behind p2prma_memory_alloc and allocated regions. It cuts chunks into runs, and joins free neighbours
 * again. Its records are in private memory, where no peer can harm them and no shared page is faulted in for them.
 */
#pragma once

#include "memory/chunk.h"

struct heap {
	struct chunks chunks;
	struct heap_tables *tables;
	struct chunk *trimming; /* The next that heap_trim looks at. */
	size_t kept;		/* Roughly how much that regions gave back may still be resident. */
};

[[nodiscard("it may be out of memory")]] int heap_open(struct heap *heap, struct store *store);
/* Regions' blocks that were never given back keep their contents for peers. */
void heap_close(struct heap *heap);

/* Any thread may call these two. Null: the heap has to grow. */
void *heap_take(struct heap *heap, size_t size);
/* Returns the block's size, or 0 if no such block is in use. */
size_t heap_give(struct heap *heap, void *data, bool from_region);

/* Its user serialises the rest. */
[[nodiscard("it may be out of memory")]] int heap_grow_and_take(struct heap *heap, size_t size, void **data);

/* A region's block comes zeroed, and only so many bytes of those that were given back stay resident. */
[[nodiscard("it may be out of memory")]] int heap_take_for_region(struct heap *heap, size_t size, void **data);
void heap_give_from_region(struct heap *heap, void *data);

/*
 * Starts a pass that discards the pages that have been free since the last. heap_trim takes a bounded step of it, and
 * returns whether there was one.
 */
void heap_age(struct heap *heap);
bool heap_trim(struct heap *heap);
