/* SPDX-License-Identifier: BSD-3-Clause */
/* The origin's view of other contexts: peers, the remotes imported from them, and mappings of their memory. */
#pragma once

#include "memory/stage.h"
#include "memory/view.h"
#include "path/path.h"

struct origin {
	struct host *host;
	pthread_mutex_t lock; /* For all of this, and for peers. Its holder takes no other. */
	void *peers;	      /* A tree, by identity. */
	struct peer *recent;  /* Kept even when nothing refers to it, since handles come in runs. */

	LIST_HEAD(, p2prma_remote) remotes;
	LIST_HEAD(, p2prma_queue) queues;
	struct counters closed_queues;
};

/* One mapped segment of a peer's store. */
struct window {
	TAILQ_ENTRY(window) in_peer;
	uint64_t offset, size;
	char *address;
	unsigned users;
};

struct peer {
	struct contact contact;
	struct origin *origin;
	uint32_t number; /* Small, above 0, and no other peer's in this process: its place in queues' tables. */
	size_t holders;	 /* Remotes and links. */
	atomic_bool moves_denied;
	atomic_bool memory_tried;
	atomic_int memory_fd; /* Its /proc/PID/mem, or -1. */

	/* From its first grant. */
	int store_fd;
	struct store_header *header;
	struct slot *chunks[SLOT_CHUNKS];
	TAILQ_HEAD(, window) windows; /* The idle ones go to the back. */
	unsigned idle_windows;
	struct view_locks *view_locks;
};

/* A peer whose number is too high for a lane gets lane 0, which never opens. */
#define LANES 16384

static inline uint32_t peer_lane(const struct peer *peer)
{
	return peer->number < LANES ? peer->number : 0;
}

enum attachment { UNATTACHED, ATTACHED, NEVER_ATTACHED };

struct p2prma_remote {
	struct p2prma_remote_head_ head;
	struct peer *peer;
	uint32_t flags;		 /* As in its handle, after rights_hide. */
	_Atomic size_t reach[2]; /* For gets and for puts, and set last: how many bytes from `mapped_start`. */
	struct slot *slot;
	struct target target;
	size_t length;
	uint64_t serial; /* A multiple of four that no other import in this process has had. */

	_Atomic enum attachment attachment;
	size_t mapped_length;
	char *owner_address;
	struct window *window;
	struct gpu_ticket *ticket; /* For device memory that may be mapped. */
	struct slot *ticket_slot;
	struct view view;    /* From p2prma_remote_map. */
	atomic_uint holders; /* The caller, and operations that are yet to be issued. */
	LIST_ENTRY(p2prma_remote) in_origin;
};

/* A small transfer that starts before this needs no other check of its range. */
static inline size_t small_reach(size_t reach)
{
	return MAX(reach, COPY_INLINE_MAX - 1) - (COPY_INLINE_MAX - 1);
}

void origin_open(struct origin *origin, struct host *host);
/* After its queues. */
void origin_close(struct origin *origin);

void peer_hold(struct peer *peer);
void peer_release(struct peer *peer);

/* Under the origin's lock, after a grant. Null if it can't be mapped. */
struct slot *peer_slot(struct peer *peer, uint32_t index);

/* Takes the grant's descriptor, and returns the hazard word that came with it, or NULL. */
_Atomic uint64_t *peer_accept_grant(struct peer *peer, struct grant *grant);

/* Names the peer in a sentence. */
#define PEER_NAME "owner %02x%02x%02x%02x"
#define peer_name(peer)                                                                                                \
	(peer)->contact.identity.uuid[0], (peer)->contact.identity.uuid[1], (peer)->contact.identity.uuid[2],          \
		(peer)->contact.identity.uuid[3]

void remote_attach_now(p2prma_remote *remote);

/* Makes the remote a user of its slot, and maps its shared pages. Needs a grant. False: it has to be served. */
static inline bool remote_attach(p2prma_remote *remote)
{
	if (unlikely(load_acquire(&remote->attachment) == UNATTACHED))
		remote_attach_now(remote);
	return load_acquire(&remote->attachment) == ATTACHED; /* Both pair with the store in remote_attach_now. */
}

void remote_release(p2prma_remote *remote);
