/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/attach.h"

#include "base/descriptor.h"

#include <linux/futex.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Mapping a segment again costs a fault for each page, so idle ones stay. They hold no memory of their own. */
constexpr unsigned IDLE_WINDOWS_MAX = 4096;

/* One mapped segment of a peer's store. */
struct window {
	struct segment segment; /* With this process's address. */
	struct peer *peer;
	unsigned users;
	TAILQ_ENTRY(window) in_idle;
};

static int compare_windows(const void *left, const void *right)
{
	return memcmp(left, right, offsetof(struct segment, address));
}

static void window_free(void *object)
{
	struct window *window = object;
	struct origin *origin = window->peer->origin;
	TAILQ_REMOVE(&origin->idle_windows, window, in_idle);
	origin->idle_window_count--;
	munmap(window->segment.address, window->segment.size);
	free(window);
}

static bool close_oldest_window(struct origin *origin)
{
	struct window *window = TAILQ_FIRST(&origin->idle_windows);
	if (!window)
		return false;
	tdelete(window, &window->peer->windows, compare_windows);
	window_free(window);
	return true;
}

static void window_release(struct window *window)
{
	struct origin *origin = window->peer->origin;
	if (--window->users)
		return;
	TAILQ_INSERT_TAIL(&origin->idle_windows, window, in_idle);
	if (++origin->idle_window_count > IDLE_WINDOWS_MAX)
		close_oldest_window(origin);
}

static struct window *window_hold(struct peer *peer, struct segment segment)
{
	struct window **found = tfind(&segment, &peer->windows, compare_windows), *window = found ? *found : nullptr;
	if (window && !window->users++) {
		TAILQ_REMOVE(&peer->origin->idle_windows, window, in_idle);
		peer->origin->idle_window_count--;
	}
	if (window || !(window = malloc(sizeof(*window))))
		return window;
	while (!(segment.address = memfd_map(peer->store_fd, segment.offset, segment.size)) &&
	       close_oldest_window(peer->origin))
		;
	*window = (struct window){.segment = segment, .peer = peer, .users = 1};
	if (segment.address && tsearch(window, &peer->windows, compare_windows))
		return window;
	if (segment.address)
		munmap(segment.address, segment.size);
	free(window);
	return nullptr;
}

struct slot *peer_slot(struct peer *peer, uint32_t index)
{
	unsigned tier = slot_tier(index);
	if (!peer->tiers[tier]) {
		uint64_t offset = load_acquire(&peer->header->tier_offsets[tier]); /* Pairs with slots_take. */
		peer->tiers[tier] = offset ? memfd_map(peer->store_fd, offset, tier_bytes(tier)) : nullptr;
	}
	return peer->tiers[tier] ? &peer->tiers[tier][slot_place(index)] : nullptr;
}

_Atomic uint64_t *peer_accept_grant(struct peer *peer, struct grant *grant)
{
	struct slot *slot = nullptr;
	if (grant->given && peer->origin->has_barriers) {
		pthread_mutex_lock(&peer->origin->lock);
		if (!peer->header && (peer->header = memfd_map(grant->store_fd, 0, sizeof(*peer->header)))) {
			peer->store_fd = grant->store_fd;
			grant->store_fd = -1;
			LIST_INSERT_HEAD(&peer->origin->mapped_peers, peer, in_origin);
		}
		slot = peer->header ? peer_slot(peer, grant->hazard) : nullptr;
		peer->store_users += slot != nullptr;
		pthread_mutex_unlock(&peer->origin->lock);
	}
	descriptor_close(grant->store_fd);
	grant->store_fd = -1;
	return slot ? &slot->signal : nullptr;
}

void peer_leave_store(struct peer *peer)
{
	pthread_mutex_lock(&peer->origin->lock);
	peer->store_users--;
	pthread_mutex_unlock(&peer->origin->lock);
}

static void map_shared_pages(p2prma_remote *remote, struct segment segment)
{
	uintptr_t first = (uintptr_t)remote->owner_address, shared = (uintptr_t)segment.address;
	uintptr_t start = MAX(first, shared), end = MIN(first + remote->length, shared + segment.size);
	if (!segment.size || start > end || !(remote->window = window_hold(remote->peer, segment)))
		return;
	remote->mapped_base = remote->window->segment.address + (ptrdiff_t)(first - shared);
	store_relaxed(&remote->mapped_start, start - first);
	remote->mapped_length = end - start;
}

/* The caller checks the key afterwards. */
static struct gpu_ipc *read_ipc(const struct peer *peer, uint64_t offset)
{
	defer_cancellation();
	struct gpu_ipc *ipc = malloc(sizeof(*ipc));
	if (!ipc || pread(peer->store_fd, ipc, sizeof(*ipc), (off_t)offset) == sizeof(*ipc))
		return ipc;
	free(ipc);
	return nullptr;
}

/* Whatever is wrong with a handle, the executor is left to say so. */
static bool attach(p2prma_remote *remote)
{
	struct slot *slot = peer_slot(remote->peer, remote->target.slot);
	if (slot) /* Its other line, which the first operation needs next. */
		prefetch_for_write(&slot->users);
	if (!slot || atomic_load(&slot->key) != remote->target.key)
		return false;
	unsigned flags = load_relaxed(&slot->flags);
	struct segment segment = slot->segment;
	remote->owner_address = slot->address;
	struct gpu_ipc *ipc = (flags & SLOT_GPU) && slot->ipc ? read_ipc(remote->peer, slot->ipc) : nullptr;
	bool truthful = remote->length <= slot->length && !(remote->flags & RIGHTS_MASK & ~flags) &&
			!(remote->flags & HANDLE_GPU) == !(flags & SLOT_GPU) &&
			!(((uintptr_t)slot->address ^ remote->target.address) % sizeof(uint64_t));
	/* Pairs with slot_revoke and slot_publish: with the same key still there, the fields above were its own. */
	atomic_thread_fence(memory_order_acquire);
	if (!truthful || atomic_load(&slot->key) != remote->target.key) {
		free(ipc);
		return false;
	}
	remote->slot = slot;
	remote->ipc = ipc;
	remote->ipc_slot = ipc ? peer_slot(remote->peer, (uint32_t)ipc->slot) : nullptr;
	remote->life = store_life_word(remote->peer->header);
	map_shared_pages(remote, segment);
	return true;
}

/* Reading is enough: it maps many pages at a time, and shared memory's are then writable too. */
static void map_warm_pages(const p2prma_remote *remote)
{
	uintptr_t first = (uintptr_t)remote->owner_address, mapped = first + remote->mapped_start;
	uintptr_t start = MAX(load_relaxed(&remote->slot->warm_start), mapped);
	uintptr_t end = MIN(load_relaxed(&remote->slot->warm_end), mapped + remote->mapped_length);
	if (start < end)
		pages_fault_in(remote->mapped_base + (start - first), end - start, false);
}

void remote_attach_now(p2prma_remote *remote)
{
	pthread_mutex_t *lock = &remote->peer->origin->lock;
	pthread_mutex_lock(lock);
	if (load_relaxed(&remote->attachment) == UNATTACHED)
		store_release(&remote->attachment, attach(remote) ? ATTACHED : NEVER_ATTACHED);
	pthread_mutex_unlock(lock);
	if (remote->window && (load_relaxed(&remote->slot->flags) & SLOT_WARM))
		map_warm_pages(remote);
}

void remote_detach(p2prma_remote *remote)
{
	if (load_relaxed(&remote->attachment) != ATTACHED)
		return;
	for (size_t rights = 0; rights < array_length(remote->reach); rights++)
		store_relaxed(&remote->reach[rights], 0);
	if (load_relaxed(&remote->joined))
		slot_leave(remote->slot, remote->target.key);
	if (remote->window)
		window_release(remote->window);
	free(remote->ipc);
	remote->window = nullptr;
	remote->ipc = nullptr;
	store_relaxed(&remote->attachment, NEVER_ATTACHED);
}

void peer_unmap(struct peer *peer)
{
	if (!peer->header)
		return;
	tdestroy(peer->windows, window_free);
	for (unsigned tier = 0; tier < SLOT_TIERS; tier++)
		if (peer->tiers[tier])
			munmap(peer->tiers[tier], tier_bytes(tier));
	memset(peer->tiers, 0, sizeof(peer->tiers));
	munmap(peer->header, sizeof(*peer->header));
	descriptor_close(peer->store_fd);
	descriptor_close(peer->memory_fd);
	LIST_REMOVE(peer, in_origin);
	peer->windows = peer->header = nullptr;
	peer->store_fd = peer->memory_fd = -1;
	peer->memory_tried = false;
}

void origin_unmap_the_dead(void *object, uint64_t)
{
	struct origin *origin = object;
	pthread_mutex_lock(&origin->lock);
	for (struct peer *peer = LIST_FIRST(&origin->mapped_peers), *next; peer; peer = next) {
		next = LIST_NEXT(peer, in_origin);
		if (peer->store_users || (atomic_load(store_life_word(peer->header)) & FUTEX_TID_MASK))
			continue;
		p2prma_remote *remote;
		if (peer->view_locks)
			store_free_unviewed(peer->store_fd, peer->header);
		LIST_FOREACH(remote, &peer->remotes, in_peer) {
			remote_detach(remote);
			view_orphan(&peer->view_locks, &remote->view);
		}
		peer_unmap(peer);
	}
	pthread_mutex_unlock(&origin->lock);
}
