/* SPDX-License-Identifier: BSD-3-Clause */
#include "progress/event.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

uint32_t event_count_prepare(struct event_count *count)
{
	return atomic_fetch_or(&count->word, 1) | 1; /* Pairs with event_count_has_waiters. */
}

void event_count_sleep(struct event_count *count, uint32_t ticket, uint64_t deadline)
{
	struct timespec until = to_timespec(deadline);
	syscall(SYS_futex, &count->word, FUTEX_WAIT_BITSET, ticket, &until, nullptr, FUTEX_BITSET_MATCH_ANY);
}

/* The kernel changes the word and wakes in one step, so a peer that dies here leaves nobody asleep without the bit. */
void event_count_wake_waiters(struct event_count *count)
{
	syscall(SYS_futex, &count->word, FUTEX_WAKE_OP, INT_MAX, nullptr, &count->word,
		FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0));
}

int ready_fd_open(struct ready_fd *ready)
{
	pthread_mutex_lock(&ready->lock);
	if (ready->fd < 0)
		ready->fd = descriptor_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	int fd = ready->fd < 0 ? system_fault("make an eventfd") : ready->fd;
	pthread_mutex_unlock(&ready->lock);
	return fd;
}

void ready_fd_flip(struct ready_fd *ready, bool *reason)
{
	defer_cancellation();
	pthread_mutex_lock(&ready->lock);
	*reason = !*reason;
	if (*reason && !ready->reasons++)
		eventfd_write(ready->fd, 1);
	else if (!*reason && !--ready->reasons)
		eventfd_read(ready->fd, &(eventfd_t){});
	pthread_mutex_unlock(&ready->lock);
}
