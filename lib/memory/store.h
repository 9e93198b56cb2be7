/* SPDX-License-Identifier: BSD-3-Clause */
/* A context's one sparse memfd, which holds its slots and all the memory that peers on this host may map. */
#pragma once

#include "memory/intervals.h"
#include "memory/pages.h"

constexpr unsigned SLOT_TIERS = 24;

/* At the start of the file. */
struct store_header {
	/* Robust, and held by the service thread, so that the kernel marks it when the process dies or execs. */
	pthread_mutex_t life;
	alignas(2 * CACHE_LINE) _Atomic uint32_t polling; /* A caller is serving requests right now. */
	alignas(2 * CACHE_LINE) atomic_bool forked;	  /* A child may share the allocated regions. */
	_Atomic uint64_t recalls;			  /* See slots_recall. */
	_Atomic uint64_t tier_offsets[SLOT_TIERS];
	uint64_t nonce, nonce_address; /* Tells the owner's memory from any other process's. */
};

/* The robust futex inside `life`: the service thread's id, or FUTEX_OWNER_DIED. */
static inline const _Atomic uint32_t *store_life_word(const struct store_header *header)
{
	return (const void *)&header->life.__data.__lock;
}

/* A part of the file that is mapped as a whole. Offsets are reused, but the file never shrinks. */
struct segment {
	uint64_t offset, size;
	char *address; /* In the owner. */
};

static inline uint64_t segment_offset(const struct segment *segment, const void *address)
{
	return segment->offset + ((uintptr_t)address - (uintptr_t)segment->address);
}

struct store {
	int fd;
	pthread_mutex_t lock; /* For these two. Its holder takes no other. */
	uint64_t size;
	struct interval *free;
	struct store_header *header;
	uint64_t nonce;
	bool shareable; /* Peers could tell of the owner's death, and it could stop their copies. */
};

[[nodiscard("it may have failed")]] int store_open(struct store *store);
void store_close(struct store *store);

/* Adds and maps a segment of at least `size` zeroed bytes. */
[[nodiscard("there may be no segment")]] int store_grow(struct store *store, size_t size, struct segment *segment);

/* Gives pages back to the system. They read as zero afterwards. */
void store_discard(int fd, uint64_t offset, size_t size);

/* Both discard whole pages, and let store_grow have their offsets again. */
void store_recycle(struct store *store, uint64_t offset, size_t size);
void store_unmap(struct store *store, const struct segment *segment);

/* Makes a memfd that nobody can shrink, and so nobody can fault a peer with. Returns it, or a fault. */
int memfd_open(const char *name, size_t size);

/* Maps part of a memfd, for reading and writing, and out of core dumps. Returns null, with errno, on failure. */
void *memfd_map(int fd, uint64_t offset, size_t size);
