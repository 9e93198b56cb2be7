/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * What the workloads need from a library. RMA_ADAPTER names the header of the one to use, which supplies the types
 * rma_region and rma_remote, and the inline functions below: nothing stands between a timed loop and the library.
 * Every failure ends the process with a message.
 */
#pragma once

#include <err.h>
#include <stdint.h>
#include <stdlib.h>

#include "workloads/pair.h"

enum memory { MEMORY_ALLOCATED, MEMORY_REGISTERED, MEMORY_SHARED, MEMORY_POOL, MEMORY_KINDS };

/* Where in the main region a library without signals of its own keeps a flag. */
constexpr int RMA_FLAG_OFFSET = 128;

/* All that the other side needs to reach a region. */
struct rma_key {
	uint64_t length;
	unsigned char bytes[504];
};

#include RMA_ADAPTER

/* Where MEMORY_POOL comes from. A library with no allocator has the heap. */
#ifndef RMA_HAS_POOL
#define rma_pool_alloc malloc
#define rma_pool_free free
#endif

const char *rma_version();
void rma_open(enum memory memory);
void rma_close();

/* Returns the region's memory: data, or for MEMORY_ALLOCATED the library's own. */
void *rma_expose(rma_region *region, enum memory memory, void *data, size_t length, struct rma_key *key);
void rma_withdraw(rma_region *region);
void rma_import(rma_remote *remote, const struct rma_key *key);
void rma_release(rma_remote *remote);

/* NOLINTBEGIN(readability-redundant-declaration): the compiler holds each adapter to these. */
static inline void rma_progress();
static inline void rma_put(rma_remote remote, size_t offset, const void *source, size_t length);
static inline void rma_get(rma_remote remote, size_t offset, void *destination, size_t length);
static inline void rma_flush(rma_remote remote);
/* Adds 1, and waits for the old value. */
static inline uint64_t rma_fetch_increment(rma_remote remote, size_t offset);
/* The sequence counts the signals sent to that region, from 1. */
static inline void rma_put_signal(rma_remote remote, size_t offset, const void *source, size_t length,
				  uint64_t sequence);
static inline void rma_wait_signal(rma_region region, uint64_t sequence);
/* NOLINTEND(readability-redundant-declaration) */
