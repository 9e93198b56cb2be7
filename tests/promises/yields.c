/* SPDX-License-Identifier: BSD-3-Clause */
/* A poller yields at every poll only while that lets other threads run. */
#include "harness.h"

#include <sched.h>
#include <time.h>

static thread_local size_t yields;

static int64_t now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1'000'000 + now.tv_nsec / 1000;
}

/* As where system calls are slow, and no other thread wants the core. */
int sched_yield(void)
{
	for (int64_t end = now_us() + 5; now_us() < end;)
		;
	yields++;
	return 0;
}

Standalone(yields, a_slow_one_is_not_taken_for_another_threads_turn)
{
	constexpr size_t POLLS = 200'000;
	p2prma_context *context = context_open(nullptr);

	for (size_t i = 0; i < POLLS; i++)
		check_ok(p2prma_progress(context));
	check_le(yields, POLLS / 8);
	check_ok(p2prma_context_close(context));
}
