/* SPDX-License-Identifier: BSD-3-Clause */
#include "workloads/buffers.h"

#include <string.h>
#include <sys/param.h>

#include "workloads/session.h"

struct buffers buffers;
const char *const memory_names[MEMORY_KINDS] = {"allocated", "registered", "shared", "pool"};
static void *heap;

void *allocate(size_t length)
{
	void *memory = aligned_alloc(PAGE_BYTES, roundup(length, PAGE_BYTES));

	if (!memory)
		err(EXIT_FAILURE, "can't allocate %zu bytes", length);
	return memset(memory, 0, length);
}

static void write_pattern(unsigned char *bytes, size_t length)
{
	for (size_t at = 0; at < length; at += sizeof(uint64_t))
		memcpy(bytes + at, &(uint64_t){pattern_word(at)}, sizeof(uint64_t));
}

/*
 * A library that maps the owner's pages takes a fault at the first use of each, which no test should time. A path too
 * slow to finish this in the time allowed maps nothing.
 */
static void touch_remote_pages(size_t capacity)
{
	const double allowed_ns_per_byte = 4;
	const double deadline = now_ns() + allowed_ns_per_byte * (double)capacity;

	for (size_t at = 0; at < capacity && now_ns() < deadline; at += MIB) {
		size_t length = smaller(MIB, capacity - at);

		rma_get(buffers.remote, buffers.their_source + at, buffers.sink + at, length);
		rma_put(buffers.remote, buffers.their_sink + at, buffers.source + at, length);
		rma_flush(buffers.remote);
	}
}

void buffers_open(const struct layout *layout)
{
	const size_t capacity = roundup(layout->capacity, PAGE_BYTES);
	/* The spare page holds the misalignment. */
	const size_t part = capacity + PAGE_BYTES;
	const size_t length = PAGE_BYTES + 2 * part;
	struct rma_key mine = {}, theirs;

	buffers.memory = (enum memory)layout->memory;
	heap = buffers.memory == MEMORY_ALLOCATED ? nullptr
	       : buffers.memory == MEMORY_POOL	  ? rma_pool_alloc(length + PAGE_BYTES)
						  : allocate(length);
	if (!heap && buffers.memory != MEMORY_ALLOCATED)
		err(EXIT_FAILURE, "can't allocate %zu bytes", length);
	buffers.header = rma_expose(&buffers.region, buffers.memory, (void *)roundup((uintptr_t)heap, PAGE_BYTES),
				    length, &mine);
	memset(buffers.header, 0, PAGE_BYTES);
	buffers.source = buffers.header + PAGE_BYTES + layout->misalign[pair_side];
	buffers.sink = buffers.source + part;
	buffers.their_source = PAGE_BYTES + layout->misalign[!pair_side];
	buffers.their_sink = buffers.their_source + part;
	buffers.signals = 0;
	write_pattern(buffers.source, capacity);
	memset(buffers.sink, 0, part - layout->misalign[pair_side]);

	pair_swap(&mine, &theirs, sizeof(mine));
	rma_import(&buffers.remote, &theirs);
	if (pair_side == ORIGIN)
		touch_remote_pages(capacity);
	pair_meet();
	memset(buffers.sink, 0, capacity);
}

void buffers_close()
{
	rma_release(&buffers.remote);
	pair_meet();
	rma_withdraw(&buffers.region);
	(buffers.memory == MEMORY_POOL ? rma_pool_free : free)(heap);
}

bool buffers_take(size_t sink_offset, size_t source_offset, size_t length)
{
	bool same = memcmp(buffers.sink + sink_offset, buffers.source + source_offset, length) == 0;

	memset(buffers.sink + sink_offset, 0, length);
	return same;
}
