/* SPDX-License-Identifier: BSD-3-Clause */
#pragma once

#include <errno.h>
#include <p2prma.h>

/* How long a wait lasts before it asks whether the other process is still there. */
constexpr int PATIENCE_MS = 1000;

typedef p2prma_region *rma_region;
typedef struct {
	p2prma_queue *queue;
	p2prma_remote *remote;
} rma_remote;

extern p2prma_context *rma_context;
extern p2prma_queue *rma_queue;

[[noreturn]] void rma_fail(int status);

static inline int must(int status)
{
	if (__builtin_expect(status < 0, 0))
		rma_fail(status);
	return status;
}

#define RMA_HAS_POOL

static inline void *rma_pool_alloc(size_t length)
{
	void *data;

	must(p2prma_memory_alloc(rma_context, length, &data));
	return data;
}

static inline void rma_pool_free(void *data)
{
	p2prma_memory_free(rma_context, data);
}

static inline void rma_progress()
{
	p2prma_progress(rma_context);
}

static inline void rma_put(rma_remote remote, size_t offset, const void *source, size_t length)
{
	must(p2prma_put(remote.queue, remote.remote, offset, source, length));
}

static inline void rma_get(rma_remote remote, size_t offset, void *destination, size_t length)
{
	must(p2prma_get(remote.queue, remote.remote, offset, destination, length));
}

static inline void rma_flush(rma_remote remote)
{
	must(p2prma_flush(remote.queue, -1));
}

static inline uint64_t rma_fetch_increment(rma_remote remote, size_t offset)
{
	uint64_t previous;

	must(p2prma_fetch_add(remote.queue, remote.remote, offset, 1, &previous));
	rma_flush(remote);
	return previous;
}

static inline void rma_put_signal(rma_remote remote, size_t offset, const void *source, size_t length, uint64_t)
{
	must(p2prma_put_signal(remote.queue, remote.remote, offset, source, length, 1));
}

static inline void rma_wait_signal(rma_region region, uint64_t sequence)
{
	int status;

	while ((status = p2prma_signal_wait(region, sequence, PATIENCE_MS)) == -ETIMEDOUT)
		pair_check_alive();
	must(status);
}
