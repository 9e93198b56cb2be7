/* SPDX-License-Identifier: BSD-3-Clause */
/* What p2prma_context_counters adds up. Each end of a connection has a set. */
#pragma once

#include "base/options.h"

/* How an operation's bytes get there. */
enum route {
	ROUTE_MAPPED, /* The origin loads and stores. */
	ROUTE_MOVED,  /* The origin has the kernel or the NIC copy. */
	ROUTE_SERVED, /* The owner's executor does it. */
	ROUTE_STAGED, /* Likewise, with GPU memory at one end or both, which goes through pinned buffers. */
	ROUTE_COUNT
};

struct traffic {
	_Atomic uint64_t operations, bytes;
};

enum event {
	CONNECTIONS_MADE,
	CONNECTIONS_ACCEPTED,
	ERRORS,
	REQUESTS_SERVED,
	VERBS_POSTS,
	VERBS_COMPLETIONS,
	VERBS_COPIED_BYTES,
	EVENT_COUNT
};

struct counters {
	struct traffic traffic[PATH_COUNT][ROUTE_COUNT];
	_Atomic uint64_t events[EVENT_COUNT];
};

/* For a counter with one writer at a time, which any thread may read. */
static always_inline_ void counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
#if defined(__x86_64__)
	__asm__("addq %1, %0" : "+m"(*(uint64_t *)counter) : "er"(amount)); /* Compilers make three instructions. */
#else
	store_relaxed(counter, load_relaxed(counter) + amount);
#endif
}

static inline void traffic_add(struct traffic *traffic, uint64_t operations, uint64_t bytes)
{
	counter_add(&traffic->operations, operations);
	counter_add(&traffic->bytes, bytes);
}

static inline void count_event(struct counters *counters, enum event event, uint64_t amount)
{
	counter_add(&counters->events[event], amount);
}

void counters_merge(struct counters *sum, const struct counters *part);

/* Names the first `max`, and returns how many there are. */
int counters_list(const struct counters *counters, p2prma_counter *list, size_t max);
