/* SPDX-License-Identifier: BSD-3-Clause */
/* The shortest way for a mapped operation: through an open lane, with no lock and no link. */
#pragma once

#include "origin/direct.h"
#include "origin/queue.h"

/* A mapped operation between its hazard's start and end. */
struct visit {
	_Atomic uint64_t *hazard;
	char *at;
};

/* For a range that is known to be mapped, with the right. */
static always_inline_ bool visit_begin(p2prma_queue *queue, const p2prma_remote *remote, size_t offset,
				       enum lane_kind kind, struct visit *visit)
{
	visit->hazard = load_relaxed((_Atomic uint64_t *_Atomic *)((char *)queue + remote->lane_place) + kind);
	visit->at = remote->mapped_base + offset;
	if (unlikely(!visit->hazard))
		return false;
	if (likely(direct_enter(visit->hazard, remote)))
		return true;
	direct_leave(visit->hazard);
	return false;
}

/* A locked instruction has drained this core's stores already, so it counts with the fetches. */
static always_inline_ int visit_end(p2prma_queue *queue, const struct visit *visit, size_t length, bool undrained)
{
	direct_leave(visit->hazard);
	traffic_add(undrained ? &queue->lane_stores : &queue->lane_fetches, 1, length);
	return 0;
}

static always_inline_ bool reaches(const p2prma_remote *remote, size_t offset, size_t length, bool stores)
{
	size_t reach = load_acquire(&remote->reach[stores]); /* Pairs with map_shared_pages. */
	return reach && range_fits(offset - remote->mapped_start, length, reach);
}

/* One comparison that is enough for any small length, but at the region's very end. */
static always_inline_ bool reaches_small(const p2prma_remote *remote, size_t offset, bool stores)
{
	size_t reach = load_acquire(&remote->small_reach[stores]); /* Pairs with map_shared_pages. */
	return offset - load_relaxed(&remote->mapped_start) < reach;
}
