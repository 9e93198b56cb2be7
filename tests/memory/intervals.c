/* SPDX-License-Identifier: BSD-3-Clause */
/* The interval tree and its allocator, against arrays. */
#include "memory/intervals.h"
#include "harness.h"

constexpr size_t SPACE = 1000;

Standalone(intervals, the_lowest_overlap_is_found)
{
	struct interval ranges[60] = {}, *tree = nullptr;
	uint64_t random = 1;

	for (int round = 0; round < 50000; round++) {
		struct interval *range = &ranges[random_below(&random, COUNT_OF(ranges))];
		uint64_t start = random_below(&random, SPACE), end = start + 1 + random_below(&random, 40);
		uint64_t lowest = UINT64_MAX;
		bool contained = false;

		for (struct interval *other = ranges; other < ranges + COUNT_OF(ranges); other++) {
			lowest = other->start < end && other->end > start ? MIN(lowest, other->start) : lowest;
			contained |= other->start <= start && other->end >= end;
		}
		const struct interval *found = intervals_overlapping(tree, start, end);
		check_eq(found ? found->start : UINT64_MAX, lowest);
		check(!found || found->end > start);
		check_eq(intervals_containing(tree, start, end) != nullptr, contained);
		if (range->end)
			intervals_remove(&tree, range);
		*range = (struct interval){.start = start, .end = end};
		intervals_insert(&tree, range);
	}
}

Standalone(intervals, extents_are_given_out_lowest_first_and_joined_again)
{
	struct {
		uint64_t start, size;
	} taken[40] = {};
	char used[SPACE] = {}, zeros[SPACE] = {};
	struct interval *tree = nullptr;
	uint64_t random = 1;

	extents_give(&tree, 0, SPACE);
	for (int round = 0; round < 50000; round++) {
		typeof(*taken) *one = &taken[random_below(&random, COUNT_OF(taken))];

		if (one->size)
			extents_give(&tree, one->start, one->size);
		memset(used + one->start, 0, one->size);
		one->size = 1 + random_below(&random, 60);
		char *room = memmem(used, SPACE, zeros, one->size);
		check_eq(extents_take(&tree, one->size, &one->start), room != nullptr);
		check(!room || room == used + one->start);
		one->size = room ? one->size : 0;
		memset(used + one->start, 1, one->size);
	}
	extents_close(tree);
}

static int depth(const struct interval *tree)
{
	int lower = tree ? depth(tree->children[0]) : -1, upper = tree ? depth(tree->children[1]) : -1;

	return 1 + MAX(lower, upper);
}

Standalone(intervals, ascending_ranges_leave_the_tree_shallow)
{
	constexpr size_t count = 100000;
	struct interval *ranges = scratch(count * sizeof(*ranges)), *tree = nullptr;

	for (size_t i = 0; i < count; i++) {
		ranges[i] = (struct interval){.start = i, .end = i + 1};
		intervals_insert(&tree, &ranges[i]);
	}
	check_le(depth(tree), 80);
}
