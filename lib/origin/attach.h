/* SPDX-License-Identifier: BSD-3-Clause */
/* Maps the store of an owner on this host, and finds a remote's slot and pages in it. */
#pragma once

#include "origin/peer.h"

/* Takes the grant's descriptor. Returns the hazard word that came with it, and then counts among `store_users`. */
_Atomic uint64_t *peer_accept_grant(struct peer *peer, struct grant *grant);
void peer_leave_store(struct peer *peer);

void remote_attach_now(p2prma_remote *remote);

/* For one of the peer's `store_users`. False: the remote has to be served. */
static inline bool remote_attach(p2prma_remote *remote)
{
	if (unlikely(load_acquire(&remote->attachment) == UNATTACHED))
		remote_attach_now(remote);
	return load_acquire(&remote->attachment) == ATTACHED; /* Both pair with the store in remote_attach_now. */
}

/* These run under the origin's lock. The first gives nullptr if the slot can't be mapped. */
struct slot *peer_slot(struct peer *peer, uint32_t index);
void remote_detach(p2prma_remote *remote);
void peer_unmap(struct peer *peer);

/* Any mapping of a dead owner's store would keep all of its memory. */
void origin_unmap_the_dead(void *object, uint64_t now);
