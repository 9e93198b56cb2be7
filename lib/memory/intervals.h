/* SPDX-License-Identifier: BSD-3-Clause */
/* An interval tree, and on it a first-fit allocator. Every call takes logarithmic time. A tree is its root, or null. */
#pragma once

#include "base/common.h"

/* From `start` up to `end`, which must not change while it is in a tree. Ranges may overlap. */
struct interval {
	uint64_t start, end;
	struct interval *children[2];
	uint64_t last_end, longest; /* In its subtree. */
};

void intervals_insert(struct interval **tree, struct interval *range);
void intervals_remove(struct interval **tree, struct interval *range);

/* The lowest range that ends after `start` and starts before `end`, or null. */
struct interval *intervals_overlapping(struct interval *tree, uint64_t start, uint64_t end);

/* A range that has all of a range that is not empty, or null. */
static inline struct interval *intervals_containing(struct interval *tree, uint64_t start, uint64_t end)
{
	return intervals_overlapping(tree, end - 1, start + 1);
}

/* These allocate and free their tree's nodes. */
[[nodiscard("it may have found no room")]] bool extents_take(struct interval **tree, uint64_t size, uint64_t *start);
/* Returns the free extent that it has become part of. That is null, and the room is lost, if malloc fails. */
const struct interval *extents_give(struct interval **tree, uint64_t start, uint64_t size);
void extents_close(struct interval *tree);
