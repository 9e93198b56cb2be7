/* SPDX-License-Identifier: BSD-3-Clause */
/* The two things that a caller can sleep on. */
#pragma once

#include "base/common.h"

/*
 * A futex that any number of threads may wait on, also in shared memory. A waiter takes a ticket, checks its condition
 * and sleeps on the ticket. The low bit says that there may be waiters, and each wake adds 1.
 */
struct event_count {
	_Atomic uint32_t word;
};

uint32_t event_count_prepare(struct event_count *count);
/* Returns at once if there has been a wake since the ticket was taken. */
void event_count_sleep(struct event_count *count, uint32_t ticket, uint64_t deadline);
void event_count_wake_waiters(struct event_count *count);

static inline bool event_count_has_waiters(const struct event_count *count)
{
	return atomic_load(&count->word) & 1; /* Pairs with event_count_prepare. */
}

/* The change must come first: sequentially consistent, or under a lock that waiters check it under. */
static inline void event_count_wake(struct event_count *count)
{
	if (unlikely(event_count_has_waiters(count)))
		event_count_wake_waiters(count);
}

/* A descriptor for the caller's epoll, made on demand. It is readable while any of its reasons holds. */
struct ready_fd {
	pthread_mutex_t lock; /* Its holder takes no other. */
	atomic_int fd;	      /* -1 until it is asked for. */
	unsigned reasons;
};

#define READY_FD_INITIALIZER {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1}

/* Returns the descriptor, or a fault. The caller then sets each reason again. */
int ready_fd_open(struct ready_fd *ready);
void ready_fd_flip(struct ready_fd *ready, bool *reason);

static inline bool ready_fd_is_open(const struct ready_fd *ready)
{
	return unlikely(load_relaxed(&ready->fd) >= 0);
}

/* `reason` starts false, and is the caller's to guard. */
static inline void ready_fd_set(struct ready_fd *ready, bool *reason, bool holds)
{
	if (ready_fd_is_open(ready) && *reason != holds)
		ready_fd_flip(ready, reason);
}
