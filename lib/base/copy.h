/* SPDX-License-Identifier: BSD-3-Clause */
/* Copies. Their two ends may overlap, as a transfer's may within one process. */
#pragma once

#include "base/common.h"

constexpr size_t COPY_INLINE_MAX = 64;

constexpr size_t WRITE_AHEAD = 512;
constexpr size_t VECTOR_MAX = 3 * KIB; /* From here libc's string move is as good. */

/* For functions that copy whole vectors, and whether they may run. */
#if defined(__x86_64__)
#define with_vectors [[gnu::target("avx2")]]
#define has_vectors() __builtin_cpu_supports("avx2")
#else
#define with_vectors
#define has_vectors() true
#endif

/* More than COPY_INLINE_MAX bytes. */
void copy_large(void *to, const void *from, size_t length);

void copy_many_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width, size_t rows);

/* Packs rows, writing straight to memory where the processor can. */
void pack_past_caches(char *to, const char *from, size_t stride, size_t width, size_t rows);

/* The CPU's own prefetcher starts afresh at each gap, so ask for the start of what is soon to be copied. */
static always_inline_ void prefetch_start(const char *bytes, size_t length)
{
	for (size_t at = 0; at < MIN(length, KIB); at += CACHE_LINE)
		__builtin_prefetch(bytes + at, 0, 2);
}

/* Covers unit..2*unit bytes with two moves. */
static always_inline_ void copy_ends(char *to, const char *from, size_t length, size_t unit)
{
	__builtin_memmove(to, from, unit);
	__builtin_memmove(to + length - unit, from + length - unit, unit);
}

/* At most COPY_INLINE_MAX bytes, with no call, so that its caller may be a leaf. */
static always_inline_ void copy_small(char *to, const char *from, size_t length)
{
	if (likely(length - 8 <= 8)) {
		copy_ends(to, from, length, 8);
	} else if (length > 16) {
		copy_ends(to, from, length, 16);
		if (length > 32)
			copy_ends(to + 16, from + 16, MAX(length, 48) - 32, 16);
	} else if (length >= 4) {
		copy_ends(to, from, length, 4);
	} else if (length >= 2) {
		copy_ends(to, from, length, 2);
	} else if (length) {
		*to = *from;
	}
}

static always_inline_ void copy_vector(char *to, const char *from)
{
	typedef char vector [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]];
	*(vector *)to = *(const vector *)from;
}

static always_inline_ void copy_line(char *to, const char *from)
{
	copy_vector(to, from);
	copy_vector(to + 32, from + 32);
}

/*
 * At least a line, in a function `with_vectors`. libc copies some alignments backwards, which defeats the prefetcher
 * over a run of rows or records. Up to `write_ahead_end`, it asks for the destination ahead.
 */
static always_inline_ void copy_vectors(char *to, const char *from, size_t length, size_t write_ahead_end)
{
	size_t tail = length - 64, at = 32 - (uintptr_t)to % 32;
	copy_vector(to, from);
	for (; unlikely(at < write_ahead_end); at += 64) {
		prefetch_for_write(to + at + WRITE_AHEAD);
		copy_line(to + at, from + at);
	}
	for (; at < tail; at += 64)
		copy_line(to + at, from + at);
	copy_line(to + tail, from + tail);
}

static always_inline_ void copy_bytes(void *to, const void *from, size_t length)
{
	if (likely(length <= COPY_INLINE_MAX))
		copy_small(to, from, length);
	else
		copy_large(to, from, length);
}

/*
 * Copies of one length, in no order, that are put off until they can run in step. One stream of addresses keeps too few
 * lines on their way to fill a core's path to memory.
 */
constexpr size_t STREAMS = 3;
constexpr size_t BATCHED_MIN = 512;

struct copy_batch {
	size_t count, length;
	char *to[STREAMS];
	const char *from[STREAMS];
};

void copy_batch_run(struct copy_batch *batch);

static always_inline_ void copy_batch_end(struct copy_batch *batch)
{
	if (unlikely(batch->count))
		copy_batch_run(batch);
}

static always_inline_ void copy_batch_add(struct copy_batch *batch, char *to, const char *from, size_t length)
{
	if (likely(length < BATCHED_MIN))
		return copy_bytes(to, from, length);
	if (batch->count && length != batch->length)
		copy_batch_run(batch);
	batch->length = length;
	batch->to[batch->count] = to;
	batch->from[batch->count] = from;
	if (++batch->count == STREAMS)
		copy_batch_run(batch);
}

static always_inline_ void copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width,
				     size_t rows)
{
	if (likely(rows == 1))
		copy_bytes(to, from, width);
	else
		copy_many_rows(to, to_stride, from, from_stride, width, rows);
}
