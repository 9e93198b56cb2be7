/* SPDX-License-Identifier: BSD-3-Clause */
#include "context.h"
#include "origin/attach.h"

#include <search.h>
#include <stdlib.h>

static int compare_identities(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct identity));
}

static bool is_unused(const struct peer *peer)
{
	return !peer->links && LIST_EMPTY(&peer->remotes);
}

void peer_drop_if_unused(struct peer *peer)
{
	struct origin *origin = peer->origin;
	if (!is_unused(peer))
		return;
	peer_unmap(peer);
	if (peer == origin->recent)
		return;
	tdelete(peer, &origin->peers, compare_identities);
	extents_give(&origin->free_numbers, peer->number, 1);
	free(peer);
}

static struct peer *peer_new(struct origin *origin, const struct contact *contact)
{
	uint64_t number;
	struct peer *peer = malloc(sizeof(*peer));
	if (peer && extents_take(&origin->free_numbers, 1, &number)) {
		*peer = (struct peer){.contact = *contact,
				      .origin = origin,
				      .number = (uint32_t)number,
				      .store_fd = -1,
				      .memory_fd = -1};
		if (tsearch(peer, &origin->peers, compare_identities))
			return peer;
		extents_give(&origin->free_numbers, number, 1);
	}
	free(peer);
	return nullptr;
}

static struct peer *peer_find(struct origin *origin, const struct contact *contact)
{
	struct peer *last = origin->recent;
	if (last && !compare_identities(last, contact))
		return last;
	struct peer **found = tfind(contact, &origin->peers, compare_identities);
	origin->recent = found ? *found : peer_new(origin, contact);
	if (last)
		peer_drop_if_unused(last);
	return origin->recent;
}

int p2prma_remote_import(p2prma_context *context, const p2prma_handle *handle, p2prma_remote **imported)
{
	struct handle fields;
	int status = check_call(context && handle && imported, &context->host) ?: handle_decode(handle, &fields);
	if (status)
		return status;
	struct origin *origin = &context->origin;
	pthread_mutex_lock(&origin->lock);
	p2prma_remote *remote = origin->spare_remote ?: malloc(sizeof(*remote));
	origin->spare_remote = nullptr;
	struct peer *peer = remote ? peer_find(origin, &fields.contact) : nullptr;
	if (peer) {
		if (unlikely(address_set_is_newer(&fields.contact.addresses, &peer->contact.addresses)))
			peer->contact.addresses = fields.contact.addresses;
		*remote = (p2prma_remote){
			.peer = peer,
			.owner = &context->owner,
			.peer_number = peer->number,
			.flags = fields.flags,
			.length = fields.length,
			.target = {.key = fields.key,
				   .address = fields.address,
				   .slot = fields.slot,
				   .rkey = fields.rkey},
			.holders = 1,
		};
		LIST_INSERT_HEAD(&peer->remotes, remote, in_peer);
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

uint64_t p2prma_remote_owner(const p2prma_remote *remote)
{
	return remote ? identity_number(&remote->peer->contact.identity) : 0;
}

static void remote_free(p2prma_remote *remote)
{
	view_close(&remote->peer->view_locks, &remote->view);
	remote_detach(remote);
	LIST_REMOVE(remote, in_peer);
	struct origin *origin = remote->peer->origin;
	if (origin->spare_remote)
		free(remote);
	else
		origin->spare_remote = remote;
}

void remote_release(p2prma_remote *remote)
{
	/* The acquire pairs with another holder's subtraction. */
	if (load_acquire(&remote->holders) > 1 && atomic_fetch_sub(&remote->holders, 1) > 1)
		return;
	struct peer *peer = remote->peer;
	struct origin *origin = peer->origin;
	pthread_mutex_lock(&origin->lock);
	remote_free(remote);
	peer_drop_if_unused(peer);
	pthread_mutex_unlock(&origin->lock);
}

void p2prma_remote_release(p2prma_remote *remote)
{
	if (remote && !remote->peer->origin->host->inherited)
		remote_release(remote);
}

int origin_open(struct origin *origin, struct host *host)
{
	static const struct source_handlers handlers = {.maintain = origin_unmap_the_dead};
	/* Once the process has a second thread, the first such call takes milliseconds. So no later one may make it. */
	*origin = (struct origin){.host = host, .lock = PTHREAD_MUTEX_INITIALIZER, .has_barriers = barriers_enable()};
	TAILQ_INIT(&origin->idle_windows);
	extents_give(&origin->free_numbers, 0, UINT32_MAX);
	return loop_add(&host->loop, &handlers, origin) ? 0 : -ENOMEM;
}

static void peer_free(void *object)
{
	struct peer *peer = object;
	for (p2prma_remote *remote = LIST_FIRST(&peer->remotes), *next; remote; remote = next) {
		next = LIST_NEXT(remote, in_peer);
		remote_free(remote);
	}
	peer_unmap(peer);
	free(peer);
}

void origin_close(struct origin *origin)
{
	pthread_mutex_lock(&origin->lock);
	tdestroy(origin->peers, peer_free);
	extents_close(origin->free_numbers);
	free(origin->spare_remote);
	pthread_mutex_unlock(&origin->lock);
}
