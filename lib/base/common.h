/* SPDX-License-Identifier: BSD-3-Clause */
/* Small things that every file needs. */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdckdint.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <time.h>

#pragma GCC visibility push(default)
#include <p2prma.h>
#pragma GCC visibility pop

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
	      "handles, requests and atomic operands travel as a little-endian 64-bit host stores them");

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
/* With a sanitizer's checks in every copy, one file would take a minute to compile. */
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define always_inline_ inline
#else
#define always_inline_ inline __attribute__((always_inline))
#endif
#define never_inline __attribute__((noinline))
#define printf_like(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define array_length(array) (sizeof(array) / sizeof((array)[0]))

#define load_relaxed(object) atomic_load_explicit(object, memory_order_relaxed)
#define load_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define store_relaxed(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define store_release(object, value) atomic_store_explicit(object, value, memory_order_release)

constexpr size_t CACHE_LINE = 64;
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
constexpr uint64_t MICROSECOND = 1000;
constexpr uint64_t MILLISECOND = 1000 * MICROSECOND;
constexpr uint64_t SECOND = 1000 * MILLISECOND;

/* The most that is copied under one lock or hazard, and by one p2prma_submit. */
constexpr size_t STEP_BYTES = MIB;

static inline void restore_cancellation(const int *state)
{
	pthread_setcancelstate(*state, nullptr);
}

/* Starts each block that may reach a cancellation point, where pthread_cancel would leave a lock held. */
#define defer_cancellation()                                                                                           \
	[[gnu::cleanup(restore_cancellation)]] int cancel_state;                                                       \
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state)

static inline void *this_thread()
{
	return __builtin_thread_pointer();
}

static inline uint64_t clock_now()
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline struct timespec to_timespec(uint64_t nanoseconds)
{
	return (struct timespec){.tv_sec = (time_t)(nanoseconds / SECOND), .tv_nsec = (long)(nanoseconds % SECOND)};
}

static inline void clock_pause(uint64_t nanoseconds)
{
	defer_cancellation();
	struct timespec pause = to_timespec(nanoseconds);
	nanosleep(&pause, nullptr);
}

/* Both take a power of two. */
static inline uint64_t align_down(uint64_t value, uint64_t unit)
{
	return value & ~(unit - 1);
}

static inline uint64_t align_up(uint64_t value, uint64_t unit)
{
	return align_down(value + unit - 1, unit);
}

/* Whether `length` bytes at `offset` lie within `size`. */
static inline bool range_fits(size_t offset, size_t length, size_t size)
{
	return likely(length <= size) && likely(offset <= size - length);
}

/* Starts to take a cache line away from the other cores. */
static inline void prefetch_for_write(const void *address)
{
#if defined(__x86_64__)
	__asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
	__builtin_prefetch(address, 1);
#endif
}

static inline void cpu_relax()
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}
