/* SPDX-License-Identifier: BSD-3-Clause */
#include "context.h"
#include "memory/pages.h"
#include "origin/queue.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define IDLE_WINDOWS_MAX 8

static int compare_identities(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct identity));
}

/* Shared by all contexts, so that a queue finds nothing for another context's remote. Used under an origin's lock. */
static struct {
	pthread_mutex_t lock;
	bool *taken;
	uint32_t capacity, count, first_free;
} numbers = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* 0 if out of memory. */
static uint32_t take_number(void)
{
	pthread_mutex_lock(&numbers.lock);
	uint32_t place = numbers.first_free, wanted = 2 * numbers.capacity + 16;
	while (place < numbers.capacity && numbers.taken[place])
		place++;
	bool *grown = place == numbers.capacity ? realloc(numbers.taken, wanted) : NULL;
	if (grown) {
		memset(grown + numbers.capacity, 0, wanted - numbers.capacity);
		numbers.taken = grown;
		numbers.capacity = wanted;
	}
	bool found = place < numbers.capacity;
	if (found) {
		numbers.taken[place] = true;
		numbers.first_free = place;
		numbers.count++;
	}
	pthread_mutex_unlock(&numbers.lock);
	return found ? place + 1 : 0;
}

static void give_number(uint32_t number)
{
	pthread_mutex_lock(&numbers.lock);
	numbers.taken[number - 1] = false;
	numbers.first_free = MIN(numbers.first_free, number - 1);
	if (!--numbers.count) {
		free(numbers.taken);
		numbers.taken = NULL;
		numbers.capacity = numbers.first_free = 0;
	}
	pthread_mutex_unlock(&numbers.lock);
}

static void peer_free(struct peer *peer)
{
	struct origin *origin = peer->origin;
	tdelete(peer, &origin->peers, compare_identities);
	give_number(peer->number);
	free(peer);
}

static struct peer *peer_new(struct origin *origin, const struct contact *contact)
{
	struct peer *peer = malloc(sizeof(*peer));
	if (!peer)
		return NULL;
	*peer = (struct peer){
		.contact = *contact, .origin = origin, .number = take_number(), .store_fd = -1, .memory_fd = -1};
	TAILQ_INIT(&peer->windows);
	if (!peer->number)
		free(peer);
	else if (!tsearch(peer, &origin->peers, compare_identities))
		peer_free(peer);
	else
		return peer;
	return NULL;
}

static struct peer *peer_find(struct origin *origin, const struct contact *contact)
{
	struct peer *last = origin->recent;
	if (last && !compare_identities(last, contact))
		return last;
	if (last && !last->holders)
		peer_free(last);
	struct peer **found = tfind(contact, &origin->peers, compare_identities);
	return origin->recent = found ? *found : peer_new(origin, contact);
}

static void window_close(struct peer *peer, struct window *window)
{
	TAILQ_REMOVE(&peer->windows, window, in_peer);
	peer->idle_windows--;
	munmap(window->address, window->size);
	free(window);
}

/* Holding any of its store would keep all of a dead owner's memory. */
static void peer_unmap(struct peer *peer)
{
	for (struct window *window = TAILQ_FIRST(&peer->windows), *next; window; window = next) {
		next = TAILQ_NEXT(window, in_peer);
		window_close(peer, window);
	}
	for (unsigned chunk = 0; chunk < SLOT_CHUNKS; chunk++) {
		if (peer->chunks[chunk])
			munmap(peer->chunks[chunk], chunk_bytes(chunk));
		peer->chunks[chunk] = NULL;
	}
	munmap(peer->header, sizeof(*peer->header));
	descriptor_close(peer->store_fd);
	descriptor_close(peer->memory_fd);
	peer->memory_fd = -1;
	peer->memory_tried = false;
	peer->header = NULL;
	peer->store_fd = -1;
}

static void peer_drop(struct peer *peer)
{
	if (--peer->holders)
		return;
	if (peer->header)
		peer_unmap(peer);
	if (peer != peer->origin->recent)
		peer_free(peer);
}

void peer_hold(struct peer *peer)
{
	pthread_mutex_lock(&peer->origin->lock);
	peer->holders++;
	pthread_mutex_unlock(&peer->origin->lock);
}

void peer_release(struct peer *peer)
{
	struct origin *origin = peer->origin;
	pthread_mutex_lock(&origin->lock);
	peer_drop(peer);
	pthread_mutex_unlock(&origin->lock);
}

struct slot *peer_slot(struct peer *peer, uint32_t index)
{
	unsigned chunk = slot_chunk(index);
	if (!peer->chunks[chunk]) {
		uint64_t offset = load_acquire(&peer->header->chunk_offsets[chunk]); /* Pairs with slots_take. */
		peer->chunks[chunk] = offset ? memfd_map(peer->store_fd, offset, chunk_bytes(chunk)) : NULL;
	}
	return peer->chunks[chunk] ? &peer->chunks[chunk][slot_place(index)] : NULL;
}

_Atomic uint64_t *peer_accept_grant(struct peer *peer, struct grant *grant)
{
	struct slot *slot = NULL;
	if (grant->given && hazards_enable()) {
		pthread_mutex_lock(&peer->origin->lock);
		if (!peer->header && (peer->header = memfd_map(grant->store_fd, 0, sizeof(*peer->header)))) {
			peer->store_fd = grant->store_fd;
			grant->store_fd = -1;
		}
		slot = peer->header ? peer_slot(peer, grant->hazard) : NULL;
		pthread_mutex_unlock(&peer->origin->lock);
	}
	descriptor_close(grant->store_fd);
	grant->store_fd = -1;
	return slot ? &slot->signal : NULL;
}

static struct window *window_hold(struct peer *peer, const struct segment *segment)
{
	struct window *window;
	TAILQ_FOREACH(window, &peer->windows, in_peer) {
		if (window->offset == segment->offset && window->size == segment->size) {
			peer->idle_windows -= !window->users++;
			return window;
		}
	}
	window = malloc(sizeof(*window));
	char *address = window ? memfd_map(peer->store_fd, segment->offset, segment->size) : NULL;
	if (!address) {
		free(window);
		return NULL;
	}
	*window = (struct window){.offset = segment->offset, .size = segment->size, .address = address, .users = 1};
	TAILQ_INSERT_HEAD(&peer->windows, window, in_peer);
	return window;
}

static void window_release(struct peer *peer, struct window *window)
{
	if (--window->users)
		return;
	TAILQ_REMOVE(&peer->windows, window, in_peer);
	TAILQ_INSERT_TAIL(&peer->windows, window, in_peer);
	if (++peer->idle_windows <= IDLE_WINDOWS_MAX)
		return;
	for (window = TAILQ_FIRST(&peer->windows); window->users;)
		window = TAILQ_NEXT(window, in_peer);
	window_close(peer, window);
}

static void map_shared_pages(p2prma_remote *remote, const struct segment *segment)
{
	uintptr_t first = (uintptr_t)remote->owner_address, shared = (uintptr_t)segment->address;
	uintptr_t start = MAX(first, shared), end = MIN(first + remote->length, shared + segment->size);
	if (!segment->size || start > end || !(remote->window = window_hold(remote->peer, segment)))
		return;
	remote->head.mapped_base = remote->window->address + (ptrdiff_t)(first - shared);
	__atomic_store_n(&remote->head.mapped_start, start - first, __ATOMIC_RELAXED);
	remote->mapped_length = end - start;
	for (int stores = 0; stores < 2; stores++) {
		size_t reach = remote->flags & (stores ? P2PRMA_WRITE : P2PRMA_READ) ? end - start : 0;
		/* These pair with the loads in reaches and p2prma_reaches_small_. */
		store_release(&remote->reach[stores], reach);
		__atomic_store_n(&remote->head.small_reach[stores], small_reach(reach), __ATOMIC_RELEASE);
	}
}

/* The caller checks the key afterwards. */
static struct gpu_ticket *read_ticket(const struct peer *peer, uint64_t offset)
{
	struct gpu_ticket *ticket = offset ? malloc(sizeof(*ticket)) : NULL;
	if (!ticket || pread(peer->store_fd, ticket, sizeof(*ticket), (off_t)offset) == sizeof(*ticket))
		return ticket;
	free(ticket);
	return NULL;
}

/* Whatever is wrong with a handle, the executor is left to say so. */
static bool attach(p2prma_remote *remote)
{
	uint64_t key = remote->target.key;
	struct slot *slot = peer_slot(remote->peer, remote->target.slot);
	if (!slot || atomic_load(&slot->key) != key || !slot_join(slot, key))
		return false;
	struct segment segment = slot->segment;
	remote->owner_address = slot->address;
	struct gpu_ticket *ticket = read_ticket(remote->peer, slot->ticket);
	bool truthful = remote->length <= slot->length && !(remote->flags & ANY_RIGHTS_MASK & ~slot->flags) &&
			!(((uintptr_t)slot->address ^ remote->target.address) % sizeof(uint64_t));
	/* Pairs with slot_revoke and slot_publish: with the same key still there, the fields above were its own. */
	atomic_thread_fence(memory_order_acquire);
	if (!truthful || atomic_load(&slot->key) != key) {
		slot_leave(slot, key);
		free(ticket);
		return false;
	}
	remote->slot = slot;
	remote->ticket = ticket;
	remote->ticket_slot = ticket ? peer_slot(remote->peer, (uint32_t)ticket->slot) : NULL;
	remote->head.live_key = (const uint64_t *)&slot->key;
	remote->head.life = (const uint32_t *)store_life_word(remote->peer->header);
	map_shared_pages(remote, &segment);
	return true;
}

/* Reading is enough: it maps many pages at a time, and shared memory's are then writable too. */
static void map_warm_pages(const p2prma_remote *remote)
{
	uintptr_t first = (uintptr_t)remote->owner_address, mapped = first + remote->head.mapped_start;
	uintptr_t start = MAX(load_relaxed(&remote->slot->warm_start), mapped);
	uintptr_t end = MIN(load_relaxed(&remote->slot->warm_end), mapped + remote->mapped_length);
	if (start < end)
		pages_fault_in(remote->head.mapped_base + (start - first), end - start, false);
}

void remote_attach_now(p2prma_remote *remote)
{
	pthread_mutex_t *lock = &remote->peer->origin->lock;
	pthread_mutex_lock(lock);
	if (load_relaxed(&remote->attachment) == UNATTACHED)
		store_release(&remote->attachment, attach(remote) ? ATTACHED : NEVER_ATTACHED);
	pthread_mutex_unlock(lock);
	if (remote->window)
		map_warm_pages(remote);
}

int p2prma_remote_import(p2prma_context *context, const p2prma_handle *handle, p2prma_remote **imported)
{
	static _Atomic uint64_t next_serial;
	struct handle fields;
	int status = check_call(context && handle && imported, &context->host) ?: handle_decode(handle, &fields);
	if (status)
		return status;
	p2prma_remote *remote = malloc(sizeof(*remote));
	if (!remote)
		return fail(ENOMEM, "out of memory");
	struct origin *origin = &context->origin;
	pthread_mutex_lock(&origin->lock);
	struct peer *peer = peer_find(origin, &fields.contact);
	if (peer) {
		peer->holders++;
		if (unlikely(address_set_is_newer(&fields.contact.addresses, &peer->contact.addresses)))
			peer->contact.addresses = fields.contact.addresses;
		*remote = (p2prma_remote){
			.head = {.lane_place = offsetof(p2prma_queue, lanes[peer_lane(peer)]), .key = fields.key},
			.peer = peer,
			.flags = rights_hide(fields.flags),
			.target = {.key = fields.key,
				   .address = fields.address,
				   .slot = fields.slot,
				   .rkey = fields.rkey},
			.length = fields.length,
			.serial = atomic_fetch_add_explicit(&next_serial, 4, memory_order_relaxed),
			.holders = 1,
		};
		LIST_INSERT_HEAD(&origin->remotes, remote, in_origin);
	}
	pthread_mutex_unlock(&origin->lock);
	if (!peer) {
		free(remote);
		return fail(ENOMEM, "out of memory");
	}
	*imported = remote;
	return 0;
}

size_t p2prma_remote_length(const p2prma_remote *remote)
{
	return remote ? remote->length : 0;
}

void remote_release(p2prma_remote *remote)
{
	if (load_acquire(&remote->holders) > 1 && atomic_fetch_sub(&remote->holders, 1) > 1)
		return;
	struct peer *peer = remote->peer;
	struct origin *origin = peer->origin;
	if (remote->slot)
		slot_leave(remote->slot, remote->target.key);
	pthread_mutex_lock(&origin->lock);
	view_close(&peer->view_locks, &remote->view);
	if (remote->window)
		window_release(peer, remote->window);
	LIST_REMOVE(remote, in_origin);
	peer_drop(peer);
	pthread_mutex_unlock(&origin->lock);
	free(remote->ticket);
	free(remote);
}

void p2prma_remote_release(p2prma_remote *remote)
{
	if (remote && !remote->peer->origin->host->inherited)
		remote_release(remote);
}

void origin_open(struct origin *origin, struct host *host)
{
	origin->host = host;
	pthread_mutex_init(&origin->lock, NULL);
}

void origin_close(struct origin *origin)
{
	for (p2prma_remote *remote = LIST_FIRST(&origin->remotes), *next; remote; remote = next) {
		next = LIST_NEXT(remote, in_origin);
		remote_release(remote);
	}
	pthread_mutex_lock(&origin->lock);
	if (origin->recent)
		peer_free(origin->recent);
	pthread_mutex_unlock(&origin->lock);
}
