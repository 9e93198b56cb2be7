/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/gpu_mapping.h"

#include "origin/direct.h"

#include <stdlib.h>

struct gpu_mapping {
	struct gpu_mapping *next;
	struct gpu *gpu;
	struct gpu_ipc ipc;
	struct slot *slot; /* The one that the IPC handle names. */
	char *base;	   /* nullptr if it can't be mapped. */
};

static void tell_recalls_seen(struct link *link, uint64_t recalls)
{
	link->recalls_seen = recalls;
	/* Pairs with slots_recall_pending. */
	store_release(&container_of(link->hazard, struct slot, signal)->recalls_seen, recalls);
}

/* Under the hazard, so the region is not yet being recalled. */
static struct gpu_mapping *map(struct link *link, const p2prma_remote *remote, struct gpu *gpu)
{
	struct gpu_mapping *mapping = malloc(sizeof(*mapping));
	if (!mapping)
		return nullptr;
	*mapping = (struct gpu_mapping){link->gpu_mappings, gpu, *remote->ipc, remote->ipc_slot, nullptr};
	if (!link->gpu_mappings)
		tell_recalls_seen(link, atomic_load(&link->peer->header->recalls) + 1);
	atomic_fetch_or(&mapping->slot->flags, SLOT_GPU_MAPPED);
	if (gpu->driver->ipc_map(gpu, &mapping->ipc, &mapping->base))
		host_log(link->peer->origin->host, LOG_INFO, PEER_NAME ": %s, so it goes through host memory",
			 peer_name(link->peer), last_cause());
	return link->gpu_mappings = mapping;
}

char *link_map_gpu_memory(struct link *link, const p2prma_remote *remote, struct gpu *gpu)
{
	struct gpu_mapping *mapping = link->gpu_mappings;
	while (mapping && (mapping->ipc.key != remote->ipc->key || mapping->gpu != gpu))
		mapping = mapping->next;
	if (!mapping && !direct_enter(link->hazard, remote)) {
		mapping = map(link, remote, gpu);
		direct_leave(link->hazard, remote);
	}
	return mapping && mapping->base ? mapping->base + (remote->owner_address - mapping->ipc.base) : nullptr;
}

void link_unmap_gpu_memory(struct link *link, bool all)
{
	uint64_t recalls = atomic_load(&link->peer->header->recalls); /* Pairs with slots_recall. */
	if (!all && recalls < link->recalls_seen)
		return;
	for (struct gpu_mapping **place = &link->gpu_mappings, *mapping; (mapping = *place);) {
		if (!all && atomic_load(&mapping->slot->key) == mapping->ipc.key) {
			place = &mapping->next;
			continue;
		}
		if (mapping->base)
			mapping->gpu->driver->ipc_unmap(mapping->gpu, &mapping->ipc, mapping->base);
		*place = mapping->next;
		free(mapping);
	}
	tell_recalls_seen(link, link->gpu_mappings ? recalls + 1 : 0);
}
