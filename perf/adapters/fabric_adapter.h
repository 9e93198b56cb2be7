/* SPDX-License-Identifier: BSD-3-Clause */
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

typedef struct fid_mr *rma_region;
typedef struct {
	uint64_t address, key;
} rma_remote;

extern struct fabric_link {
	struct fid_ep *endpoint;
	struct fid_cq *completions;
	fi_addr_t peer;
	size_t inject_size;
	uint64_t unfinished, signals;
} fabric;

/* Reads completions: of my own operations, and of the other side's signals. */
void fabric_reap();

static inline void must(ssize_t status)
{
	if (__builtin_expect(status < 0, 0))
		errx(EXIT_FAILURE, "libfabric: %s", fi_strerror((int)-status));
}

static inline bool fabric_refused(ssize_t status)
{
	if (status == -FI_EAGAIN) {
		fabric_reap();
		return true;
	}
	must(status);
	return false;
}

static inline void rma_progress()
{
	if (fabric.completions)
		fabric_reap();
}

static inline void rma_put(rma_remote remote, size_t offset, const void *source, size_t length)
{
	fabric.unfinished++;
	while (fabric_refused(fi_write(fabric.endpoint, source, length, nullptr, fabric.peer, remote.address + offset,
				       remote.key, nullptr)))
		continue;
}

static inline void rma_get(rma_remote remote, size_t offset, void *destination, size_t length)
{
	fabric.unfinished++;
	while (fabric_refused(fi_read(fabric.endpoint, destination, length, nullptr, fabric.peer,
				      remote.address + offset, remote.key, nullptr)))
		continue;
}

static inline void rma_flush(rma_remote)
{
	while (fabric.unfinished)
		fabric_reap();
}

static inline uint64_t rma_fetch_increment(rma_remote remote, size_t offset)
{
	const uint64_t increment = 1;
	uint64_t previous;

	fabric.unfinished++;
	while (fabric_refused(fi_fetch_atomic(fabric.endpoint, &increment, 1, nullptr, &previous, nullptr, fabric.peer,
					      remote.address + offset, remote.key, FI_UINT64, FI_SUM, nullptr)))
		continue;
	rma_flush(remote);
	return previous;
}

/* A write with completion data is libfabric's signal. Injecting it saves the local completion. */
static inline void rma_put_signal(rma_remote remote, size_t offset, const void *source, size_t length,
				  uint64_t sequence)
{
	const uint64_t address = remote.address + offset;
	const uint32_t data = (uint32_t)sequence;

	if (length <= fabric.inject_size) {
		while (fabric_refused(
			fi_inject_writedata(fabric.endpoint, source, length, data, fabric.peer, address, remote.key)))
			continue;
		return;
	}
	fabric.unfinished++;
	while (fabric_refused(fi_writedata(fabric.endpoint, source, length, nullptr, data, fabric.peer, address,
					   remote.key, nullptr)))
		continue;
}

static inline void rma_wait_signal(rma_region, uint64_t sequence)
{
	while (fabric.signals < sequence)
		fabric_reap();
}
