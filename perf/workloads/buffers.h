/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The memory of a run. Each side has one region: a header, a source that holds the same pattern on both sides and
 * never changes, and a sink that is zero between tests. Bytes move from a source to the other side's sink, so
 * whoever receives them can check them against its own source.
 */
#pragma once

#include "adapters/rma.h"

constexpr size_t KIB = (size_t)1 << 10;
constexpr size_t MIB = (size_t)1 << 20;
constexpr size_t GIB = (size_t)1 << 30;

constexpr int COUNTER_OFFSET = 0;
constexpr int MAILBOX_OFFSET = 1024;
constexpr int PAGE_BYTES = 4096;
/* Bytes of the pattern this far apart always differ. */
constexpr int PATTERN_SHIFT = 64;

struct layout {
	uint64_t memory;      /* enum memory */
	uint64_t capacity;    /* of a source, and of a sink */
	uint64_t misalign[2]; /* by enum side */
};

extern struct buffers {
	enum memory memory;
	rma_region region;
	rma_remote remote;
	unsigned char *header, *source, *sink;
	size_t their_source, their_sink; /* offsets in remote */
	uint64_t signals;		 /* sent so far; as many have come */
} buffers;

extern const char *const memory_names[MEMORY_KINDS];

/* Both sides call these together. */
void buffers_open(const struct layout *layout);
void buffers_close();

/* Whether the sink holds the source's bytes. Either way they are zero again. */
bool buffers_take(size_t sink_offset, size_t source_offset, size_t length);

/* The source's word at an aligned offset. No byte is zero, so none passes for a byte that never came. */
static inline uint64_t pattern_word(size_t at)
{
	constexpr uint64_t each_byte = 0x0101010101010101;
	const uint64_t noise = (at + 1) * 0x9e3779b97f4a7c15;

	return ((noise ^ noise >> 29) & 0x7f * each_byte) | (at & PATTERN_SHIFT ? 0x81 : 0x01) * each_byte;
}

/* Unlike a look at the source, it costs no cache miss. */
static inline unsigned char pattern_byte(size_t at)
{
	return pattern_word(at - at % sizeof(uint64_t)) >> at % sizeof(uint64_t) * 8;
}

/* Zeroed and page-aligned heap memory. It ends the process if there is none. */
void *allocate(size_t length);

static inline size_t smaller(size_t a, size_t b)
{
	return a < b ? a : b;
}

static inline size_t larger(size_t a, size_t b)
{
	return a > b ? a : b;
}
