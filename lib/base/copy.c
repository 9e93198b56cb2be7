/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/copy.h"

#if defined(__x86_64__)
#include <immintrin.h>

constexpr size_t STREAM_MIN = 4 * KIB; /* Shorter parts of one copy are slower in step than in turn. */
constexpr size_t STRING_MOVE_MIN =
	MIB; /* From here libc gives that up, though it stays quicker, and fills the cache. */

/* Intel's processors are late to ask for a destination's lines, where AMD's need no help. Returns how far to help. */
static size_t write_ahead_end(size_t length)
{
	return unlikely(length > VECTOR_MAX) && __builtin_cpu_is("intel") ? length - WRITE_AHEAD : 0;
}

with_vectors static void copy_forwards(char *to, const char *from, size_t length)
{
	copy_vectors(to, from, length, write_ahead_end(length));
}

with_vectors static void copy_in_step(const struct copy_batch *full)
{
	const struct copy_batch batch = *full; /* So that it stays in registers. */
	for (size_t next = 0, ahead_end = write_ahead_end(batch.length); next < batch.length; next += 64) {
		size_t at = MIN(next, batch.length - 64);
#pragma GCC unroll 4
		for (size_t i = 0; i < STREAMS && at < ahead_end; i++)
			prefetch_for_write(batch.to[i] + at + WRITE_AHEAD);
		/* All loads first, since one would wait for another stream's store at the same place in its page. */
		__m256i vectors[2 * STREAMS];
#pragma GCC unroll 8
		for (size_t i = 0; i < 2 * STREAMS; i++)
			vectors[i] = _mm256_loadu_si256((const __m256i_u *)(batch.from[i / 2] + at) + i % 2);
#pragma GCC unroll 8
		for (size_t i = 0; i < 2 * STREAMS; i++)
			_mm256_storeu_si256((__m256i_u *)(batch.to[i / 2] + at) + i % 2, vectors[i]);
	}
}

static never_inline void copy_in_streams(char *to, const char *from, size_t length)
{
	size_t at = -(uintptr_t)to % CACHE_LINE;
	struct copy_batch parts = {.length = align_down((length - at) / STREAMS, CACHE_LINE)};
	copy_small(to, from, at);
	for (size_t i = 0; i < STREAMS; i++, at += parts.length) {
		parts.to[i] = to + at;
		parts.from[i] = from + at;
	}
	copy_in_step(&parts);
	at = MIN(at, length - CACHE_LINE);
	copy_forwards(to + at, from + at, length - at);
}

/* String moves are no quicker before Zen 4 and Ice Lake, and on some processors slow unless aligned alike. */
static bool prefers_vectors(const void *to, const void *from, size_t length)
{
	return has_vectors() && (likely(length <= VECTOR_MAX) || ((uintptr_t)to - (uintptr_t)from) % 32 ||
				 !__builtin_cpu_supports("avx512vbmi"));
}

/* Only whole lines go past the caches, as one that is partly written so is slow. */
with_vectors static void copy_uncached(char *to, const char *from, size_t length)
{
	size_t at = MIN(-(uintptr_t)to % CACHE_LINE, length);
	copy_small(to, from, at);
	for (; at + CACHE_LINE <= length; at += CACHE_LINE) {
		__builtin_prefetch(from + at + 4 * KIB, 0, 2);
		_mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i_u *)(from + at)));
		_mm256_stream_si256((__m256i *)(to + at + 32), _mm256_loadu_si256((const __m256i_u *)(from + at + 32)));
	}
	copy_small(to + at, from + at, length - at);
}
#endif

void copy_large(void *to, const void *from, size_t length)
{
#if defined(__x86_64__)
	if (prefers_vectors(to, from, length))
		return length < STREAMS * STREAM_MIN ? copy_forwards(to, from, length)
						     : copy_in_streams(to, from, length);
	/* Some processors crawl when a string move's destination is just ahead of its source, within a page. */
	if (length >= STRING_MOVE_MIN && ((uintptr_t)to - (uintptr_t)from - 1) % (4 * KIB) >= CACHE_LINE - 1) {
		__asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
		return;
	}
#endif
	memmove(to, from, length);
}

void copy_batch_run(struct copy_batch *batch)
{
	size_t count = batch->count;
	batch->count = 0;
#if defined(__x86_64__)
	if (count == STREAMS && prefers_vectors(*batch->to, *batch->from, batch->length))
		return copy_in_step(batch);
#endif
	for (size_t i = 0; i < count; i++)
		copy_large(batch->to[i], batch->from[i], batch->length);
}

static always_inline_ void prefetch_row(const char *first, size_t stride, size_t width, size_t row, size_t rows)
{
	size_t ahead = row + 2;
	if (stride != width && width >= 8 * CACHE_LINE && ahead < rows)
		prefetch_start(first + ahead * stride, width);
}

void copy_many_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width, size_t rows)
{
	struct copy_batch batch = {};
	for (size_t row = 0; row < rows; row++) {
		prefetch_row(from, from_stride, width, row, rows);
		prefetch_row(to, to_stride, width, row, rows);
		copy_batch_add(&batch, to + row * to_stride, from + row * from_stride, width);
	}
	copy_batch_end(&batch);
}

void pack_past_caches(char *to, const char *from, size_t stride, size_t width, size_t rows)
{
#if defined(__x86_64__)
	if (has_vectors()) {
		for (size_t row = 0; row < rows; row++) {
			prefetch_row(from, stride, width, row, rows);
			copy_uncached(to + row * width, from + row * stride, width);
		}
		_mm_sfence(); /* Gives these stores the order of plain ones, for whoever acquires the ring's tail. */
		return;
	}
#endif
	copy_rows(to, width, from, stride, width, rows);
}
