/* SPDX-License-Identifier: BSD-3-Clause */
/* Copies, tuned at both ends of the range of sizes. */
#pragma once

#include "base/common.h"

#define COPY_INLINE_MAX P2PRMA_SMALL_MAX_
#define COPY_MEDIUM_MAX (3 * KIB)

/* A function that is `with_vectors` may only be called if has_vectors(). */
#if defined(__x86_64__)
#define with_vectors __attribute__((target("avx2")))
#define has_vectors() __builtin_cpu_supports("avx2")
#else
#define with_vectors
#define has_vectors() false
#endif

/* More than COPY_INLINE_MAX bytes, which do not overlap. */
void copy_large(void *to, const void *from, size_t length);

/* The same, as a call of copy_medium. */
with_vectors void copy_by_vectors(char *to, const char *from, size_t length);

void copy_many_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width, size_t rows);

/* Packs rows of at least a cache line, writing straight to memory where the processor can. */
void pack_past_caches(char *to, const char *from, size_t stride, size_t width, size_t rows);

/* Brings whole lines into this core's cache, as zeros. A string store does not fetch what they held. */
static inline void take_by_clearing(void *lines, size_t size)
{
#if defined(__x86_64__)
	__asm__ volatile("rep stosb" : "+D"(lines), "+c"(size) : "a"(0) : "memory");
#else
	memset(lines, 0, size);
#endif
}

/* Covers unit..2*unit bytes with two moves that may overlap. */
static always_inline_ void copy_ends(char *to, const char *from, size_t length, size_t unit)
{
	memcpy(to, from, unit);
	memcpy(to + length - unit, from + length - unit, unit);
}

/* At most COPY_INLINE_MAX bytes, with no call, so that its caller may be a leaf. */
static always_inline_ void copy_small(void *to, const void *from, size_t length)
{
	if (likely(length - 8 <= 8))
		copy_ends(to, from, length, 8);
	else if (length > 32)
		copy_ends(to, from, length, 32);
	else if (length > 16)
		copy_ends(to, from, length, 16);
	else if (length >= 4)
		copy_ends(to, from, length, 4);
	else if (length >= 2)
		copy_ends(to, from, length, 2);
	else if (length)
		*(char *)to = *(const char *)from;
}

/* For more than COPY_INLINE_MAX bytes: whether copy_medium may take them. */
static inline bool is_medium_copy(size_t length)
{
	return length <= COPY_MEDIUM_MAX && has_vectors();
}

static with_vectors always_inline_ void copy_vectors(char *to, const char *from, size_t count)
{
	typedef char vector __attribute__((vector_size(32), aligned(1), may_alias));
#pragma GCC unroll 2
	for (size_t i = 0; i < count; i++)
		((vector *)to)[i] = ((const vector *)from)[i];
}

/* libc copies some alignments backwards, which defeats the prefetcher over a run of rows or messages. */
static with_vectors always_inline_ void copy_medium(char *to, const char *from, size_t length)
{
	size_t tail = length - 64;
	copy_vectors(to, from, 1);
	for (size_t at = 32 - (uintptr_t)to % 32; at < tail; at += 64)
		copy_vectors(to + at, from + at, 2);
	copy_vectors(to + tail, from + tail, 2);
}

static always_inline_ void copy_bytes(void *to, const void *from, size_t length)
{
	if (length <= COPY_INLINE_MAX)
		copy_small(to, from, length);
	else
		copy_large(to, from, length);
}

/* For bytes that a signal follows. A string move, as libc makes, is quicker in a stream but slower to finish. */
static always_inline_ void copy_for_signal(void *to, const void *from, size_t length)
{
	if (length > COPY_INLINE_MAX && length <= 16 * KIB && has_vectors())
		copy_by_vectors(to, from, length);
	else
		copy_bytes(to, from, length);
}

static always_inline_ void copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width,
				     size_t rows)
{
	if (likely(rows == 1))
		copy_bytes(to, from, width);
	else
		copy_many_rows(to, to_stride, from, from_stride, width, rows);
}
