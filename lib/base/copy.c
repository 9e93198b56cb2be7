/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/copy.h"

#if defined(__x86_64__)
#include <immintrin.h>

constexpr size_t VECTOR_MAX = 3 * KIB; /* From here libc's string move is as good. */
constexpr size_t STRING_MOVE_MIN =
	MIB; /* From here libc gives that up, though it stays quicker, and fills the cache. */

[[gnu::target("avx2")]] static always_inline_ void copy_vector(char *to, const char *from)
{
	_mm256_storeu_si256((__m256i_u *)to, _mm256_loadu_si256((const __m256i_u *)from));
}

/* libc copies some alignments backwards, which defeats the prefetcher over a run of rows or records. */
[[gnu::target("avx2")]] static void copy_forwards(char *to, const char *from, size_t length)
{
	size_t tail = length - 64;
	copy_vector(to, from);
	for (size_t at = 32 - (uintptr_t)to % 32; at < tail; at += 64) {
		copy_vector(to + at, from + at);
		copy_vector(to + at + 32, from + at + 32);
	}
	copy_vector(to + tail, from + tail);
	copy_vector(to + tail + 32, from + tail + 32);
}

/* Only whole lines go past the caches, as one that is partly written so is slow. */
[[gnu::target("avx2")]] static void copy_uncached(char *to, const char *from, size_t length)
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
	/* Some processors' string moves run at half speed unless both ends are aligned alike. */
	if ((length <= VECTOR_MAX || ((uintptr_t)to - (uintptr_t)from) % 32) && __builtin_cpu_supports("avx2"))
		return copy_forwards(to, from, length);
	/* Some processors crawl when a string move's destination is just ahead of its source, within a page. */
	if (length >= STRING_MOVE_MIN && ((uintptr_t)to - (uintptr_t)from - 1) % (4 * KIB) >= CACHE_LINE - 1) {
		__asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
		return;
	}
#endif
	memmove(to, from, length);
}

static always_inline_ void prefetch_row(const char *first, size_t stride, size_t width, size_t row, size_t rows)
{
	size_t ahead = row + 2;
	if (stride != width && width >= 8 * CACHE_LINE && ahead < rows)
		prefetch_start(first + ahead * stride, width);
}

void copy_many_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width, size_t rows)
{
	for (size_t row = 0; row < rows; row++) {
		prefetch_row(from, from_stride, width, row, rows);
		prefetch_row(to, to_stride, width, row, rows);
		copy_bytes(to + row * to_stride, from + row * from_stride, width);
	}
}

void pack_past_caches(char *to, const char *from, size_t stride, size_t width, size_t rows)
{
#if defined(__x86_64__)
	if (__builtin_cpu_supports("avx2")) {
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
