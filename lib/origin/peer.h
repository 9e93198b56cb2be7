/* SPDX-License-Identifier: BSD-3-Clause */
/* The origin's view of other contexts: peers, the remotes imported from them, and operations on those. */
#pragma once

#include "gpu/gpu.h"
#include "memory/view.h"
#include "path/path.h"

struct origin {
	struct host *host;
	pthread_mutex_t lock; /* For all of this, for peers, and for changing a queue's table of links. */
	void *peers;	      /* A tree, by identity. */
	struct peer *recent;  /* Kept even when nothing refers to it, since handles come in runs. */
	p2prma_remote *spare_remote;
	LIST_HEAD(, peer) mapped_peers;
	struct interval *free_numbers;
	TAILQ_HEAD(, window) idle_windows; /* Oldest first. */
	unsigned idle_window_count;
	bool has_barriers; /* Without them, links always lock and map nothing. */

	LIST_HEAD(, p2prma_queue) queues;
	uint32_t queues_opened;
	struct counters closed_links;
};

struct peer {
	struct contact contact;
	struct origin *origin;
	LIST_ENTRY(peer) in_origin;
	LIST_HEAD(, p2prma_remote) remotes;
	uint32_t number; /* Its place in a queue's table of links. */
	unsigned links;
	unsigned store_users; /* Links with a grant, and calls of p2prma_remote_map. */
	atomic_bool moves_denied, memory_tried;
	atomic_int memory_fd; /* Its /proc/PID/mem, or -1. */

	/* Its store, from the first grant. */
	int store_fd;
	struct store_header *header;
	struct slot *tiers[SLOT_TIERS];
	void *windows; /* A tree of its mapped segments. */
	struct view_locks *view_locks;
};

enum attachment : uint8_t { UNATTACHED, ATTACHED, NEVER_ATTACHED };

struct p2prma_remote {
	struct peer *peer;
	const struct owner *owner; /* Of the context that imported it. */
	uint32_t peer_number;
	uint32_t flags; /* As in its handle. */
	size_t length;
	struct target target;
	/* `mapped_length`, once it has joined its slot for good. Until then each direct operation joins and leaves. */
	_Atomic size_t reach[RIGHTS_MASK + 1]; /* By the rights that are needed. 0 without them. */

	/* Once it is attached: where its region is in the owner's store, and which bytes of it are mapped. */
	_Atomic size_t mapped_start; /* A check reads it before then too, when `reach` is 0. */
	size_t mapped_length;
	char *mapped_base; /* Where offset 0 would be. */
	struct slot *slot;
	const _Atomic uint32_t *life;
	char *owner_address;
	struct window *window;
	struct gpu_ipc *ipc; /* For device memory that may be mapped. */
	struct slot *ipc_slot;
	_Atomic enum attachment attachment;

	atomic_bool joined;
	atomic_uint mapped_uses;
	atomic_uint holders; /* The caller, and transfers that are yet to be issued. */
	struct view view;    /* From p2prma_remote_map. */
	LIST_ENTRY(p2prma_remote) in_peer;
};

/* A descriptor that has been checked. */
struct operation {
	struct tile tile;
	p2prma_remote *remote;
	size_t offset, extent; /* In its region. */
	void *cookie;
	uint64_t signal_add;
	const void *notice;
	size_t notice_length;
	bool signals;
	bool in_reach; /* Of its remote. */
};

static inline bool announces(const struct operation *operation)
{
	return operation->signals || operation->notice_length;
}

/* Names the peer in a message. */
#define PEER_NAME "owner %02x%02x%02x%02x"
#define peer_name(peer)                                                                                                \
	(peer)->contact.identity.uuid[0], (peer)->contact.identity.uuid[1], (peer)->contact.identity.uuid[2],          \
		(peer)->contact.identity.uuid[3]

/* Under the origin's lock: frees a peer that has no remote and no link. */
void peer_drop_if_unused(struct peer *peer);
void remote_release(p2prma_remote *remote);

[[nodiscard("it may be out of memory")]] int origin_open(struct origin *origin, struct host *host);
/* After its queues. */
void origin_close(struct origin *origin);
