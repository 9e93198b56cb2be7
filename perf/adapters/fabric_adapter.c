/* SPDX-License-Identifier: BSD-3-Clause */
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <string.h>

#include "adapters/rma.h"

constexpr int COMPLETIONS_HELD = 8192;
constexpr int COMPLETIONS_AT_ONCE = 64;

struct fabric_link fabric;
static struct fi_info *provider;
static struct fid_fabric *network;
static struct fid_domain *domain;
static struct fid_av *addresses;

void fabric_reap()
{
	struct fi_cq_data_entry entries[COMPLETIONS_AT_ONCE];
	ssize_t count = fi_cq_read(fabric.completions, entries, COMPLETIONS_AT_ONCE);

	if (count != -FI_EAGAIN)
		must(count);
	for (ssize_t i = 0; i < count; i++) {
		if (entries[i].flags & FI_REMOTE_CQ_DATA)
			fabric.signals++;
		else
			fabric.unfinished--;
	}
}

const char *rma_version()
{
	static char text[32];

	snprintf(text, sizeof(text), "%u.%u", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
	return text;
}

/* FI_PROVIDER chooses among them. */
static void find_provider()
{
	struct fi_info *wanted = fi_allocinfo();

	if (!wanted)
		must(-FI_ENOMEM);
	wanted->caps = FI_RMA | FI_ATOMIC;
	wanted->ep_attr->type = FI_EP_RDM;
	wanted->domain_attr->threading = FI_THREAD_DOMAIN;
	wanted->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	wanted->domain_attr->cq_data_size = sizeof(uint32_t);
	/* What a flush promises in the other libraries. */
	wanted->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	must(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), nullptr, nullptr, 0, wanted, &provider));
	fi_freeinfo(wanted);
}

void rma_open(enum memory memory)
{
	struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_DATA, .size = COMPLETIONS_HELD};
	struct fi_av_attr table = {.type = FI_AV_UNSPEC};
	char mine[PAIR_MESSAGE_MAX] = {}, theirs[PAIR_MESSAGE_MAX];
	size_t length = sizeof(mine);

	if (memory == MEMORY_ALLOCATED)
		errx(EXIT_FAILURE, "libfabric allocates no memory");
	find_provider();
	fabric.inject_size = provider->tx_attr->inject_size;
	must(fi_fabric(provider->fabric_attr, &network, nullptr));
	must(fi_domain(network, provider, &domain, nullptr));
	must(fi_av_open(domain, &table, &addresses, nullptr));
	must(fi_cq_open(domain, &queue, &fabric.completions, nullptr));
	must(fi_endpoint(domain, provider, &fabric.endpoint, nullptr));
	must(fi_ep_bind(fabric.endpoint, &addresses->fid, 0));
	must(fi_ep_bind(fabric.endpoint, &fabric.completions->fid, FI_TRANSMIT | FI_RECV));
	must(fi_enable(fabric.endpoint));
	must(fi_getname(&fabric.endpoint->fid, mine, &length));
	pair_swap(mine, theirs, sizeof(mine));
	if (fi_av_insert(addresses, theirs, 1, &fabric.peer, 0, nullptr) != 1)
		must(-FI_EADDRNOTAVAIL);
}

void rma_close()
{
	struct fid_cq *completions = fabric.completions;

	/* Reading completions fails once the other side has closed. */
	fabric.completions = nullptr;
	pair_meet();
	must(fi_close(&fabric.endpoint->fid));
	must(fi_close(&completions->fid));
	must(fi_close(&addresses->fid));
	must(fi_close(&domain->fid));
	must(fi_close(&network->fid));
	fi_freeinfo(provider);
}

void *rma_expose(rma_region *region, enum memory, void *data, size_t length, struct rma_key *key)
{
	static uint64_t last_key;
	rma_remote remote = {};

	must(fi_mr_reg(domain, data, length, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, ++last_key, 0, region, nullptr));
	remote.key = fi_mr_key(*region);
	if (provider->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
		remote.address = (uintptr_t)data;
	key->length = sizeof(remote);
	memcpy(key->bytes, &remote, sizeof(remote));
	return data;
}

void rma_withdraw(rma_region *region)
{
	must(fi_close(&(*region)->fid));
}

void rma_import(rma_remote *remote, const struct rma_key *key)
{
	memcpy(remote, key->bytes, sizeof(*remote));
}

void rma_release(rma_remote *)
{
}
