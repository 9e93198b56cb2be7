/* SPDX-License-Identifier: BSD-3-Clause */
/* The heap's segments of the store. They are large, so that peers need few mappings, and any address leads to its own.
 */
#pragma once

#include "memory/store.h"

constexpr size_t CHUNK_MIN = 2 * MIB;
constexpr size_t DIRECTORY_WIDTH = 1 << 14; /* Two levels of it cover the 48 bits that mmap uses. */

struct chunk {
	struct segment segment;
	size_t regions;	 /* That lie in it. */
	struct pin *pin; /* For those, or null. */
	LIST_ENTRY(chunk) in_chunks;

	/* The heap's. */
	struct pool *pool; /* It changes only while the whole chunk is free. */
	struct run *runs;
	uint32_t units;
	unsigned shift; /* From units to bytes. */
	bool is_trimmed;
	atomic_bool may_be_free; /* As a whole. Spares a search the pool's lock. */
};

/* For each CHUNK_MIN of the address space: the chunk that has its last byte, and where that starts. */
struct chunk_entry {
	struct chunk *_Atomic chunk;
	_Atomic uintptr_t start;
};

/* Its user serialises the calls, but for chunk_at. */
struct chunks {
	struct store *store;
	struct path *pinning;
	LIST_HEAD(, chunk) all;
	size_t bytes;
	struct chunk_entry *_Atomic *directory; /* DIRECTORY_WIDTH of them, which start as null. */
};

/* At least CHUNK_MIN zeroed bytes. */
[[nodiscard("there may be no chunk")]] int chunk_open(struct chunks *chunks, size_t size, struct chunk **chunk);
/* With `keep`, its contents stay for peers. */
void chunk_close(struct chunks *chunks, struct chunk *chunk, bool keep);
/* Zeroes some bytes of it, and gives the whole pages among them back to the system. */
void chunk_discard(struct chunks *chunks, struct chunk *chunk, size_t start, size_t end);
/* Null if out of memory. It lasts until the chunk loses a page, which a NIC would not notice, or is unpinned. */
struct pin *chunk_pin(struct chunks *chunks, struct chunk *chunk, struct path *pinning);
void chunk_unpin(struct chunks *chunks, struct chunk *chunk);
/* After the last chunk. */
void chunks_close(struct chunks *chunks);

static inline struct chunk_entry *_Atomic *directory_row(const struct chunks *chunks, uintptr_t address)
{
	return &chunks->directory[address / CHUNK_MIN / DIRECTORY_WIDTH % DIRECTORY_WIDTH];
}

static inline struct chunk_entry *directory_entry(const struct chunks *chunks, uintptr_t address)
{
	struct chunk_entry *row = load_acquire(directory_row(chunks, address)); /* Pairs with the store in enter. */
	return row ? &row[address / CHUNK_MIN % DIRECTORY_WIDTH] : nullptr;
}

/* The chunk that has all of these bytes, or null. If there is one, it looks at no other, which might be closing. */
static inline struct chunk *chunk_at(const struct chunks *chunks, const void *data, size_t length)
{
	uintptr_t address = (uintptr_t)data;
	struct chunk_entry *entry = directory_entry(chunks, address);
	if (!entry || load_relaxed(&entry->start) - 1 >= address)
		entry = directory_entry(chunks, address - CHUNK_MIN);
	struct chunk *chunk = entry ? load_relaxed(&entry->chunk) : nullptr;
	return chunk && range_fits(address - (uintptr_t)chunk->segment.address, length, chunk->segment.size) ? chunk
													     : nullptr;
}
