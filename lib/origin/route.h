/* SPDX-License-Identifier: BSD-3-Clause */
/* The pipeline's second step: chooses how an operation gets to a connected link's owner. */
#pragma once

#include "origin/attach.h"
#include "origin/direct.h"
#include "origin/link.h"

constexpr size_t KERNEL_COPY_MIN = 16 * KIB; /* From here the kernel's copy is not worth waking an owner to avoid. */
constexpr size_t KERNEL_ROW_MIN = 8 * KIB;   /* Likewise, given what the kernel charges for each row. */
constexpr size_t WAKE_OWNER_MIN = 2 * MIB;   /* From here an idle owner is worth waking after all. */
constexpr unsigned KERNEL_COPIES_MAX = 8;    /* After so many small ones in a burst, waking it for the rest pays. */
constexpr size_t VERBS_ROW_MIN = 256;	     /* A narrower row costs more as a work request than packed. */

static always_inline_ bool involves_gpu(const struct operation *operation)
{
	return unlikely(operation->tile.gpu || ((operation->remote->flags & HANDLE_GPU) && operation->tile.width));
}

/* The route that is always open, and keeps order. */
static inline enum route route_by_owner(const struct operation *operation)
{
	return involves_gpu(operation) ? ROUTE_STAGED : ROUTE_SERVED;
}

/* If its signal or notice is served, these few bytes may as well ride with it. */
static always_inline_ bool is_small_announcement(const struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	return announces(operation) && tile_bytes(tile) <= (tile->action == P2PRMA_PUT ? P2PRMA_COPY_MAX : 0);
}

static always_inline_ bool verbs_moves(const struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	if (action_is_atomic(tile->action) || (operation->notice_length && is_small_announcement(operation)))
		return false;
	return tile->width
		       ? (operation->remote->flags & HANDLE_PINNED) && (tile->rows == 1 || tile->width >= VERBS_ROW_MIN)
		       : operation->signals;
}

static always_inline_ bool kernel_moves(const struct link *link, const struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	p2prma_remote *remote = operation->remote;
	size_t bytes = tile_bytes(tile);
	bool large = bytes >= KERNEL_COPY_MIN && tile->width >= KERNEL_ROW_MIN;
	/* Two cores copying through the ring outrun the kernel's one copy, which pins every page. */
	if (load_relaxed(&link->peer->header->polling) || action_is_atomic(tile->action) ||
	    (!large &&
	     (operation->notice_length || link->wakes_owner || link->kernel_copies + tile->rows > KERNEL_COPIES_MAX)) ||
	    (bytes && (!link->channel->grant.same_pids || load_relaxed(&link->peer->moves_denied))))
		return false;
	/* An owner that sleeps until this region's signal comes has a core to spare, though it has stopped polling. */
	return remote_attach(remote) && !(bytes >= WAKE_OWNER_MIN && event_count_has_waiters(&remote->slot->event));
}

/* A small copy mostly waits for memory. So in a run of them two cores outrun one, and a notice needs the owner's. */
static always_inline_ bool rides_with_notice(const struct link *link, const struct operation *operation)
{
	return operation->notice_length &&
	       (!operation->extent ||
		(operation->extent <= RIDING_MAX && link->hazard && link->acknowledged != link->requests &&
		 !involves_gpu(operation) && load_relaxed(&link->peer->header->polling)));
}

static always_inline_ enum route route_choose(const struct link *link, const struct operation *operation)
{
	p2prma_remote *remote = operation->remote;
	if (link->hazard && (remote->flags & HANDLE_SHARED) && !rides_with_notice(link, operation) &&
	    remote_attach(remote) && is_mapped(operation, remote->mapped_length))
		return ROUTE_MAPPED;
	if (involves_gpu(operation))
		return operation->tile.gpu && link->hazard && remote_attach(remote) && remote->ipc_slot ? ROUTE_MAPPED
													: ROUTE_STAGED;
	bool moves = link->path == PATH_VERBS ? verbs_moves(operation) : link->hazard && kernel_moves(link, operation);
	return moves ? ROUTE_MOVED : ROUTE_SERVED;
}
