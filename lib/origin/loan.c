/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * An owner's device memory, mapped into this process by its ticket. Mapping is slow, so a link keeps such a loan. But
 * the owner must not free memory that is lent, so its release asks for loans back: see slots_recall.
 */
#include "origin/direct.h"
#include "origin/queue.h"

#include <stdlib.h>

struct loan {
	struct loan *next;
	struct gpu *gpu;
	struct gpu_ticket ticket;
	struct slot *slot; /* The one that the ticket names. */
	char *base;	   /* NULL if it can't be mapped. */
};

static void tell_recalls_seen(struct link *link, uint64_t recalls)
{
	store_release(&link->recalls_seen, recalls); /* Pairs with link_is_recalled. */
	/* Pairs with slots_loans_out. */
	store_release(&container_of(link->hazard, struct slot, signal)->recalls_seen, recalls);
}

/* Under the hazard, so the region is not yet being recalled. */
static struct loan *borrow(struct link *link, const p2prma_remote *remote, struct gpu *gpu)
{
	struct loan *loan = malloc(sizeof(*loan));
	if (!loan)
		return NULL;
	*loan = (struct loan){.next = link->loans, .gpu = gpu, .ticket = *remote->ticket, .slot = remote->ticket_slot};
	if (!link->loans)
		tell_recalls_seen(link, atomic_load(&link->peer->header->recalls) + 1);
	atomic_fetch_or(&loan->slot->flags, SLOT_LENT);
	if (gpu->driver->ticket_map(gpu, &loan->ticket, &loan->base))
		host_log(link->queue->origin->host, LOG_INFO, PEER_NAME ": %s, so it goes through host memory",
			 peer_name(link->peer), last_cause());
	return link->loans = loan;
}

char *link_borrow(struct link *link, const p2prma_remote *remote, struct gpu *gpu)
{
	struct loan *loan = link->loans;
	while (loan && (loan->ticket.key != remote->ticket->key || loan->gpu != gpu))
		loan = loan->next;
	if (!loan) {
		loan = p2prma_enter_(link->hazard, remote) ? borrow(link, remote, gpu) : NULL;
		p2prma_leave_(link->hazard);
	}
	return loan && loan->base ? loan->base + (remote->owner_address - loan->ticket.base) : NULL;
}

void link_return_loans(struct link *link, bool all)
{
	if (!link->loans)
		return;
	uint64_t recalls = atomic_load(&link->peer->header->recalls); /* Pairs with slots_recall. */
	for (struct loan **place = &link->loans, *loan; (loan = *place);) {
		if (!all && atomic_load(&loan->slot->key) == loan->ticket.key) {
			place = &loan->next;
			continue;
		}
		if (loan->base)
			loan->gpu->driver->ticket_unmap(loan->gpu, &loan->ticket, loan->base);
		*place = loan->next;
		free(loan);
	}
	tell_recalls_seen(link, link->loans ? recalls + 1 : 0);
}
