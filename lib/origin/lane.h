/* SPDX-License-Identifier: BSD-3-Clause */
/* The shortest way for a mapped operation: through an open lane, with no lock and no link. p2prma_inline.h has the
 * rest. */
#pragma once

#include "origin/direct.h"
#include "origin/queue.h"

_Static_assert(LANE_PLAIN == 0 && P2PRMA_ALIVE_MAX_ == FUTEX_TID_MASK, "as p2prma_inline.h has them");

static always_inline_ bool reaches(const p2prma_remote *remote, size_t offset, size_t length, bool stores)
{
	size_t reach = load_acquire(&remote->reach[stores]); /* Pairs with map_shared_pages. */
	return reach && range_fits(offset - remote->head.mapped_start, length, reach);
}

/* The hazard for p2prma_end_, or NULL if the operation has to go another way. */
static always_inline_ void *lane_begin(p2prma_queue *queue, const p2prma_remote *remote, size_t offset, size_t extent,
				       bool stores, enum lane_kind kind)
{
	return reaches(remote, offset, extent, stores) ? p2prma_begin_(queue, remote, kind) : NULL;
}
