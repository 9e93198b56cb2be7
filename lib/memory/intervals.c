/* SPDX-License-Identifier: BSD-3-Clause */
/* A treap, ordered by start. */
#include "memory/intervals.h"

#include <stdlib.h>

/* Nodes from malloc are evenly spaced, so one multiplication would leave a pattern. */
static uint64_t priority(const struct interval *range)
{
	constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
	uint64_t mixed = (uintptr_t)range * golden_ratio;
	return (mixed ^ mixed >> 32) * golden_ratio;
}

static bool follows(const struct interval *range, const struct interval *other)
{
	return range->start != other->start ? range->start > other->start : (uintptr_t)range > (uintptr_t)other;
}

static void summarize(struct interval *range)
{
	range->last_end = range->end;
	range->longest = range->end - range->start;
	for (int side = 0; side < 2; side++) {
		const struct interval *child = range->children[side] ?: range;
		range->last_end = MAX(range->last_end, child->last_end);
		range->longest = MAX(range->longest, child->longest);
	}
}

void intervals_insert(struct interval **tree, struct interval *range)
{
	struct interval *root = *tree;
	if (root) {
		bool side = follows(range, root);
		intervals_insert(&root->children[side], range);
		struct interval *child = root->children[side];
		if (priority(child) > priority(root)) {
			root->children[side] = child->children[!side];
			child->children[!side] = root;
			summarize(root);
			*tree = child;
		}
	} else {
		range->children[0] = range->children[1] = nullptr;
		*tree = range;
	}
	summarize(*tree);
}

/* All of `lower` comes before `upper`. */
static struct interval *join(struct interval *lower, struct interval *upper)
{
	if (!lower || !upper)
		return lower ?: upper;
	struct interval *root = priority(lower) > priority(upper) ? lower : upper;
	if (root == lower)
		lower->children[1] = join(lower->children[1], upper);
	else
		upper->children[0] = join(lower, upper->children[0]);
	summarize(root);
	return root;
}

void intervals_remove(struct interval **tree, struct interval *range)
{
	struct interval *root = *tree;
	if (root == range) {
		*tree = join(range->children[0], range->children[1]);
	} else if (root) {
		intervals_remove(&root->children[follows(range, root)], range);
		summarize(root);
	}
}

struct interval *intervals_overlapping(struct interval *tree, uint64_t start, uint64_t end)
{
	while (tree) {
		if (tree->children[0] && tree->children[0]->last_end > start)
			tree = tree->children[0];
		else if (tree->end > start)
			return tree->start < end ? tree : nullptr;
		else
			tree = tree->children[1];
	}
	return nullptr;
}

bool extents_take(struct interval **tree, uint64_t size, uint64_t *start)
{
	struct interval *fit = *tree;
	if (!fit || fit->longest < size)
		return false;
	for (;;) {
		bool fits_lower = fit->children[0] && fit->children[0]->longest >= size;
		if (!fits_lower && fit->end - fit->start >= size)
			break;
		fit = fit->children[!fits_lower];
	}
	intervals_remove(tree, fit);
	*start = fit->start;
	fit->start += size;
	if (fit->start < fit->end)
		intervals_insert(tree, fit);
	else
		free(fit);
	return true;
}

const struct interval *extents_give(struct interval **tree, uint64_t start, uint64_t size)
{
	struct interval *extent = malloc(sizeof(*extent));
	if (!extent)
		return nullptr;
	*extent = (struct interval){.start = start, .end = start + size};
	for (struct interval *beside; (beside = intervals_overlapping(*tree, start - !!start, start + size + 1));) {
		extent->start = MIN(extent->start, beside->start);
		extent->end = MAX(extent->end, beside->end);
		intervals_remove(tree, beside);
		free(beside);
	}
	intervals_insert(tree, extent);
	return extent;
}

void extents_close(struct interval *tree)
{
	for (int side = 0; tree && side < 2; side++)
		extents_close(tree->children[side]);
	free(tree);
}
