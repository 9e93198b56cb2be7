/* SPDX-License-Identifier: BSD-3-Clause */
/* A context's service thread, which does the loop's work when no caller does, and otherwise stays out of the way. */
#pragma once

#include "base/options.h"
#include "progress/loop.h"

#include <semaphore.h>

struct service {
	struct loop *loop; /* nullptr unless the thread runs. */
	pthread_mutex_t *life;
	pthread_t thread;
	sem_t started;
	bool has_brief_slice;
	unsigned backoff;      /* It goes without spinning for so many times its last long yield. */
	uint64_t brief_yields; /* Since that. */
	uint64_t next_maintenance, next_spin, next_yield;
};

/* Returns once the thread holds `life`, which may be nullptr. It does so for as long as it lives. */
int service_start(struct service *service, struct loop *loop, pthread_mutex_t *life, const struct options *options);
void service_stop(struct service *service);
