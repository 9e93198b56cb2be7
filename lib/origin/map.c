/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma_remote_map: a view of an allocated region that outlasts the region and its owner. */
#include "context.h"
#include "origin/attach.h"
#include "origin/direct.h"

/* Keeps it until peer_leave_store. */
static bool use_store(struct peer *peer)
{
	pthread_mutex_lock(&peer->origin->lock);
	bool has = peer->header;
	peer->store_users += has;
	pthread_mutex_unlock(&peer->origin->lock);
	return has;
}

/* The store comes with the first connection, and stays for as long as the remote and the owner do. */
static int fetch_store(p2prma_remote *remote, int timeout_ms)
{
	struct host *host = remote->peer->origin->host;
	if (use_store(remote->peer))
		return 0;
	int status = 0;
	if (host->paths[PATH_SHM] && remote->peer->contact.paths >> PATH_SHM & 1) {
		p2prma_queue *queue = nullptr;
		status = p2prma_queue_open(container_of(host, p2prma_context, host), &queue)
				 ?: p2prma_remote_connect(queue, remote, timeout_ms, nullptr);
		p2prma_queue_close(queue);
	}
	if (!status && !use_store(remote->peer))
		return fail(EOPNOTSUPP,
			    "only the regions of this user on this host can be mapped, through the shm path");
	return status;
}

/* Under the origin's lock. What it reads of the slots is this region's if the key is still there afterwards. */
static int open_view(p2prma_remote *remote)
{
	struct peer *peer = remote->peer;
	struct view *view = &remote->view;
	const struct slot *slot = remote->slot;
	uint64_t offset = segment_offset(&slot->segment, slot->address);
	bool in_store = range_fits(offset - slot->segment.offset, remote->length, slot->segment.size);
	view->index = slot->root;
	view->slot = peer_slot(peer, view->index);
	view->key = view->slot ? atomic_load(&view->slot->key) : 0;
	atomic_thread_fence(memory_order_acquire); /* Pairs with slot_revoke and slot_publish. */
	if (!in_store || atomic_load(&slot->key) != remote->target.key)
		return direct_fault(remote);
	if (!view->slot)
		return fault(ENOMEM, "cannot map the owner's memory; check ulimit -v and vm.max_map_count");
	int status = view_open(&peer->view_locks, peer->store_fd, view, offset, remote->length,
			       remote->flags & P2PRMA_WRITE);
	/* Both pair with slot_is_viewed. */
	if (status || (atomic_load(&slot->key) == remote->target.key &&
		       !(atomic_load(store_life_word(peer->header)) & FUTEX_OWNER_DIED)))
		return status;
	view_close(&peer->view_locks, view);
	return direct_fault(remote);
}

int p2prma_remote_map(p2prma_remote *remote, int timeout_ms, void **data)
{
	int status = check_call(remote && data, remote->peer->origin->host);
	if (status)
		return status;
	if (!(remote->flags & HANDLE_ALLOCATED))
		return fail(EOPNOTSUPP, "only a region from p2prma_region_alloc can be mapped");
	if (!(remote->flags & P2PRMA_READ))
		return fail(EACCES, "the handle lacks the right to read (P2PRMA_READ)");
	defer_cancellation();
	struct origin *origin = remote->peer->origin;
	pthread_mutex_lock(&origin->lock);
	void *viewed = remote->view.data;
	pthread_mutex_unlock(&origin->lock);
	if (viewed)
		*data = viewed;
	if (viewed || (status = fetch_store(remote, timeout_ms)))
		return status;
	bool attached = remote_attach(remote);
	pthread_mutex_lock(&origin->lock);
	status = remote->view.data ? 0 : attached ? open_view(remote) : refusal_fault(REFUSED_STALE);
	if (!status)
		*data = remote->view.data;
	pthread_mutex_unlock(&origin->lock);
	peer_leave_store(remote->peer);
	return surface(status);
}
