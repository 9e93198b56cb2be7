/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The allocator behind p2prma_memory_alloc. It cuts blocks of the arena, called chunks, into runs, and joins free
 * neighbours again. Its records are in private memory, so it never touches the memory that it hands out.
 */
#pragma once

#include "memory/arena.h"

struct heap {
	struct arena *arena;
	struct heap_tables *tables;
	LIST_HEAD(, chunk) chunks;
	struct chunk *trimming; /* The next that heap_trim looks at. */
};

[[nodiscard("it may be out of memory")]] int heap_open(struct heap *heap, struct arena *arena);
void heap_close(struct heap *heap);

/* Any thread may call these two. Null: the heap has to grow. False: heap_take did not give that, or it is free. */
void *heap_take(struct heap *heap, size_t size);
[[nodiscard("the caller's pointer may be bad")]] bool heap_give(struct heap *heap, void *data);

/* The rest are serialised with the arena's calls. */
[[nodiscard("it may be out of memory")]] int heap_grow_and_take(struct heap *heap, size_t size, void **data);

/*
 * Starts a pass that discards the pages that have been free since the last. heap_trim takes a bounded step of it, and
 * returns whether there was one.
 */
void heap_age(struct heap *heap);
bool heap_trim(struct heap *heap);
