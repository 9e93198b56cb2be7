/* SPDX-License-Identifier: BSD-3-Clause */
#include "workloads/worker.h"

#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

/* About 0.2 ms. It is a count and not a time, so that whatever takes the CPU away makes a task later. */
constexpr int STEPS_IN_TASK = 80'000;
constexpr long NAP_NS = 5'000;

static pthread_t thread;
static _Atomic uint64_t allowed, done;
static _Atomic bool stopping;

void nap()
{
	nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, nullptr);
}

static void compute()
{
	for (uint64_t step = 0, value = 3; step < STEPS_IN_TASK; step++) {
		value = value * value + step;
		__asm__ volatile("" : "+r"(value));
	}
}

static void *work(void *)
{
	while (!stopping) {
		if (done < allowed) {
			compute();
			done++;
		} else {
			nap();
		}
	}
	return nullptr;
}

void worker_start()
{
	allowed = done = 0;
	stopping = false;
	errno = pthread_create(&thread, nullptr, work, nullptr);
	if (errno)
		err(EXIT_FAILURE, "can't start the worker");
}

void worker_stop()
{
	stopping = true;
	pthread_join(thread, nullptr);
}

uint64_t worker_allow(uint64_t tasks)
{
	allowed = tasks;
	return done;
}
