/* SPDX-License-Identifier: BSD-3-Clause */
/* Regions of every kind of memory, in this process or a peer, seen as their own process's GPU work would see them. */
#pragma once

#include "harness.h"
#include "stand_in.h"

#include <cuda.h>

/* POOL is device memory that names no context, and can't be shared. */
enum kind {
	HOST = P2PRMA_MEMORY_HOST,
	PINNED = P2PRMA_MEMORY_PINNED,
	DEVICE = P2PRMA_MEMORY_DEVICE,
	MANAGED = P2PRMA_MEMORY_MANAGED,
	POOL,
	MAPPABLE /* From p2prma_region_alloc. */
};

/* Regions start this far into their allocations. */
constexpr size_t LEAD = 1000;

struct buffer {
	struct target target; /* Its owner is nullptr if it is in this process. Its contents start undefined. */
	enum kind kind;
};

/* Starts the driver in this process, with a context on this thread. */
void cuda_start();
void *cuda_allocate(enum kind kind, size_t length);
void cuda_copy(void *to, const void *from, size_t length);

/* In the peer, or here if that is nullptr. Either way the rig's context imports it. */
struct buffer *buffer_open(struct rig *rig, struct peer *peer, enum kind kind, size_t length, unsigned rights);
/* Writes pattern(length, seed) to all of it, and returns a copy. */
unsigned char *buffer_fill(struct buffer *buffer, uint64_t seed);
/* Once its signal has reached `signal`, all of it is pattern(length, seed). */
void buffer_expect_pattern(struct buffer *buffer, uint64_t signal, uint64_t seed);
void buffer_expect(struct buffer *buffer, const unsigned char *bytes);
/* Releases the region and frees the memory at once. */
void buffer_close(struct buffer *buffer);
/* A descriptor for all of `local`. */
p2prma_op transfer(unsigned action, struct buffer *local, struct buffer *remote);

/* These skip the test on a real GPU. The peer may be nullptr. */
void require_stand_in();
struct stand_in counts_in(struct peer *peer);
/* Takes the last three fields, with failing_copy counted from now. */
void sabotage(struct peer *peer, struct stand_in counts);
