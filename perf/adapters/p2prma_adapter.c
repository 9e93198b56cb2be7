/* SPDX-License-Identifier: BSD-3-Clause */
#include "adapters/rma.h"

p2prma_context *rma_context;
p2prma_queue *rma_queue;

[[noreturn]] void rma_fail(int status)
{
	if (status == -ECONNRESET || status == -EHOSTUNREACH || status == -ESTALE)
		errx(EXIT_FAILURE, "lost the %s: %s", pair_side == ORIGIN ? "server" : "client", p2prma_last_error());
	errx(EXIT_FAILURE, "%s", p2prma_last_error());
}

const char *rma_version()
{
	return p2prma_version();
}

void rma_open(enum memory)
{
	must(p2prma_context_open(nullptr, &rma_context));
	must(p2prma_queue_open(rma_context, &rma_queue));
}

void rma_close()
{
	must(p2prma_context_close(rma_context));
}

void *rma_expose(rma_region *region, enum memory memory, void *data, size_t length, struct rma_key *key)
{
	unsigned flags = P2PRMA_READ | P2PRMA_WRITE | (memory == MEMORY_SHARED ? P2PRMA_SHARE_PAGES : 0);

	if (memory == MEMORY_ALLOCATED)
		must(p2prma_region_alloc(rma_context, length, flags, region));
	else
		must(p2prma_region_register(rma_context, data, length, flags, region));
	must(p2prma_region_export(*region, (p2prma_handle *)key->bytes));
	key->length = sizeof(p2prma_handle);
	return p2prma_region_data(*region);
}

void rma_withdraw(rma_region *region)
{
	must(p2prma_region_release(*region));
}

void rma_import(rma_remote *remote, const struct rma_key *key)
{
	remote->queue = rma_queue;
	must(p2prma_remote_import(rma_context, (const p2prma_handle *)key->bytes, &remote->remote));
}

void rma_release(rma_remote *remote)
{
	p2prma_remote_release(remote->remote);
}
