/* SPDX-License-Identifier: BSD-3-Clause */
/* Chooses how an operation that is not mapped gets there. The limits come from p2prma-perf's sweeps. */
#pragma once

#include "origin/queue.h"

#define SHM_MOVE_MIN (16 * KIB)	   /* From here the kernel's copy is not worth waking an owner to avoid. */
#define SHM_MOVE_ROW_MIN (8 * KIB) /* Likewise, given what the kernel charges for each row. */
#define SHM_WAKE_MIN (2 * MIB)	   /* From here an idle owner is worth waking after all. */
#define SHM_BURST_MAX 8		   /* After so many system calls, waking the owner for the rest pays. */
#define VERBS_MOVE_ROW_MIN 256	   /* A narrower row costs more as a work request than packed. */

static inline uint64_t link_burst(const struct link *link)
{
	return link->burst_waits == load_relaxed(&link->queue->waits) ? link->burst : 0;
}

static always_inline_ enum route route_choose(const struct link *link, const p2prma_remote *remote, unsigned action,
					      size_t width, size_t rows, bool announces)
{
	size_t bytes = width * rows;
	if (link->path == PATH_TCP || action_is_atomic(action))
		return ROUTE_SERVED;
	if (link->path == PATH_VERBS) {
		/* A signal or notice is served anyway, and a few bytes may as well ride with it. */
		bool served = !(remote->flags & HANDLE_PINNED) || !bytes || (rows > 1 && width < VERBS_MOVE_ROW_MIN) ||
			      (announces && bytes <= P2PRMA_COPY_MAX && action == P2PRMA_PUT);
		return served ? ROUTE_SERVED : ROUTE_MOVED;
	}
	if (!link->hazard)
		return ROUTE_SERVED;
	bool large = bytes >= SHM_MOVE_MIN && width >= SHM_MOVE_ROW_MIN;
	/* Two cores copying through the ring outrun the kernel's one copy, which pins every page. */
	if (load_relaxed(link->owner_polling) || (!large && link_burst(link) + rows > SHM_BURST_MAX))
		return ROUTE_SERVED;
	return !bytes || (link->same_pids && !load_relaxed(&link->peer->moves_denied)) ? ROUTE_MOVED : ROUTE_SERVED;
}

static always_inline_ struct request request_for(const p2prma_remote *remote, unsigned action, size_t offset,
						 size_t width)
{
	return (struct request){
		.action = (uint8_t)action,
		.slot = remote->target.slot,
		.key = remote->target.key,
		.offset = offset,
		.width = width,
	};
}
