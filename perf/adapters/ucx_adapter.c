/* SPDX-License-Identifier: BSD-3-Clause */
#include <string.h>

#include "adapters/rma.h"

ucp_worker_h ucx_worker;
ucp_ep_h ucx_endpoint;
static ucp_context_h context;

const char *rma_version()
{
	return ucp_get_version_string();
}

void rma_open(enum memory)
{
	const ucp_params_t features = {
		.field_mask = UCP_PARAM_FIELD_FEATURES,
		.features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
	};
	const ucp_worker_params_t one_thread = {
		.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
		.thread_mode = UCS_THREAD_MODE_SINGLE,
	};
	unsigned char mine[PAIR_MESSAGE_MAX] = {}, theirs[PAIR_MESSAGE_MAX];
	const ucp_ep_params_t destination = {
		.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
		.address = (const ucp_address_t *)theirs,
	};
	ucp_address_t *address;
	size_t length;

	must(ucp_init(&features, nullptr, &context));
	must(ucp_worker_create(context, &one_thread, &ucx_worker));
	must(ucp_worker_get_address(ucx_worker, &address, &length));
	if (length > sizeof(mine))
		errx(EXIT_FAILURE, "UCX: an address of %zu bytes is too long", length);
	memcpy(mine, address, length);
	ucp_worker_release_address(ucx_worker, address);
	pair_swap(mine, theirs, sizeof(mine));
	must(ucp_ep_create(ucx_worker, &destination, &ucx_endpoint));
	ucx_await(ucp_ep_flush_nbx(ucx_endpoint, &ucx_defaults));
	pair_meet();
}

void rma_close()
{
	ucx_await(ucp_ep_close_nbx(ucx_endpoint, &ucx_defaults));
	pair_meet();
	ucp_worker_destroy(ucx_worker);
	ucp_cleanup(context);
}

void *rma_expose(rma_region *region, enum memory memory, void *data, size_t length, struct rma_key *key)
{
	const ucp_mem_map_params_t range = {
		.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
			      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
		.address = data,
		.length = length,
		.flags = memory == MEMORY_ALLOCATED ? UCP_MEM_MAP_ALLOCATE : 0,
	};
	void *packed;
	size_t packed_length;

	must(ucp_mem_map(context, &range, &region->memory));
	if (memory == MEMORY_ALLOCATED) {
		ucp_mem_attr_t allocated = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};

		must(ucp_mem_query(region->memory, &allocated));
		data = allocated.address;
	}
	must(ucp_rkey_pack(context, region->memory, &packed, &packed_length));
	key->length = sizeof(data) + packed_length;
	if (key->length > sizeof(key->bytes))
		errx(EXIT_FAILURE, "UCX: a key of %zu bytes is too long", packed_length);
	memcpy(mempcpy(key->bytes, &data, sizeof(data)), packed, packed_length);
	ucp_rkey_buffer_release(packed);
	region->data = data;
	return data;
}

void rma_withdraw(rma_region *region)
{
	must(ucp_mem_unmap(context, region->memory));
}

void rma_import(rma_remote *remote, const struct rma_key *key)
{
	memcpy(&remote->address, key->bytes, sizeof(remote->address));
	must(ucp_ep_rkey_unpack(ucx_endpoint, key->bytes + sizeof(remote->address), &remote->key));
}

void rma_release(rma_remote *remote)
{
	ucp_rkey_destroy(remote->key);
}
