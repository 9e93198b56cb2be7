/* SPDX-License-Identifier: BSD-3-Clause */
#include "base/copy.h"

with_vectors void copy_by_vectors(char *to, const char *from, size_t length)
{
	copy_medium(to, from, length);
}

#if defined(__x86_64__)
#include <immintrin.h>

/* Between COPY_MEDIUM_MAX and these, libc's memcpy is as good as any. */
#define STRING_MIN (512 * KIB)
#define UNCACHED_MIN (16 * MIB) /* It would only push everything else out of the caches. */

#define WALK_FAR (32 * MIB)	 /* A walk that is repeated counts twice. */
#define WALK_STEP_MIN (32 * KIB) /* A shorter copy does not make up for the wait at the end of an uncached one. */
#define WALK_TILE_MIN (16 * KIB) /* Rows gain more, as no string move suits them. */
#define UNCACHED_ROW_MIN 512

/* Whole words go out uncached too, so that rows which meet in a line still never read it. */
static void stream_words(char *to, const char *from, size_t length)
{
	size_t at = MIN(-(uintptr_t)to % 8, length);
	copy_small(to, from, at);
	for (long long word; at + 8 <= length; at += 8) {
		memcpy(&word, from + at, 8);
		_mm_stream_si64((long long *)(to + at), word);
	}
	copy_small(to + at, from + at, length - at);
}

static with_vectors void copy_uncached(char *to, size_t to_stride, const char *from, size_t stride, size_t width,
				       size_t rows)
{
	size_t ahead = rows > 1 && width < 4 * KIB ? 4 * KIB / width * stride : 4 * KIB;
	for (; rows--; to += to_stride, from += stride) {
		size_t at = -(uintptr_t)to % 32;
		stream_words(to, from, at);
		for (; at + CACHE_LINE <= width; at += CACHE_LINE) {
			__builtin_prefetch(from + at + ahead, 0, 2);
			__m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
			__m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
			_mm256_stream_si256((__m256i *)(to + at), low);
			_mm256_stream_si256((__m256i *)(to + at + 32), high);
		}
		stream_words(to + at, from + at, width - at);
	}
	_mm_sfence(); /* Gives these stores the order of plain ones, for whoever acquires a later signal, cell or
			 hazard. */
}

/*
 * Whether a copy is part of a walk through more memory than the caches hold. New ground counts for that, and writing
 * old ground again against it. Tiles step back a little. One jump, as to the start, does not end a long walk; two do.
 */
static bool walks_far(const char *to, size_t extent, size_t bytes)
{
	static _Thread_local struct {
		uintptr_t front;
		size_t length;
	} walk;
	uintptr_t end = (uintptr_t)to + extent;
	bool carries_on = end + 2 * extent - walk.front <= 4 * extent;
	if (carries_on) {
		size_t gained = end > walk.front ? end - walk.front : 0;
		walk.length = MIN(MAX(walk.length + 2 * gained, bytes) - bytes, 2 * WALK_FAR);
		walk.front += gained;
	} else {
		walk.length /= 2;
		walk.front = end;
	}
	return bytes >= UNCACHED_MIN || (carries_on && walk.length >= WALK_FAR);
}

static bool copy_rows_if_far(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width,
			     size_t rows)
{
	bool far = has_vectors() && width >= UNCACHED_ROW_MIN && width * rows >= WALK_TILE_MIN &&
		   walks_far(to, to_stride * rows, width * rows);
	if (far)
		copy_uncached(to, to_stride, from, from_stride, width, rows);
	return far;
}

void copy_large(void *to, const void *from, size_t length)
{
	if (is_medium_copy(length))
		copy_by_vectors(to, from, length);
	else if (has_vectors() && length >= WALK_STEP_MIN && walks_far(to, length, length))
		copy_uncached(to, 0, from, 0, length, 1);
	/* A string move writes whole lines without reading them first, but some processors crawl at such a distance. */
	else if (length >= STRING_MIN && ((uintptr_t)to - (uintptr_t)from - 1) % (4 * KIB) >= CACHE_LINE - 1)
		__asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
	else
		memcpy(to, from, length);
}
#else
void copy_large(void *to, const void *from, size_t length)
{
	memcpy(to, from, length);
}
#endif

void copy_many_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t width, size_t rows)
{
#if defined(__x86_64__)
	if (copy_rows_if_far(to, to_stride, from, from_stride, width, rows))
		return;
#endif
	for (size_t row = 0; row < rows; row++)
		copy_bytes(to + row * to_stride, from + row * from_stride, width);
}

void pack_past_caches(char *to, const char *from, size_t stride, size_t width, size_t rows)
{
#if defined(__x86_64__)
	if (has_vectors()) {
		copy_uncached(to, width, from, stride, width, rows);
		return;
	}
#endif
	copy_rows(to, width, from, stride, width, rows);
}
