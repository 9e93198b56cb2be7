/* SPDX-License-Identifier: BSD-3-Clause */
/* A workload is a round that is repeated and timed: one operation, or a window of them and the flush that ends it. */
#pragma once

#include "workloads/buffers.h"

constexpr size_t SIZE_LIMIT = GIB;
constexpr size_t DEFAULT_SPAN = 64 * MIB;

constexpr int DEFAULT_SIZES = 2;
constexpr int SMALL_SIZE = 8;
constexpr int RATE_WINDOW = 256;
constexpr int STREAM_WINDOW = 16;

/* One row of results. It travels to the owner as it is. */
struct job {
	uint64_t workload; /* index in workloads[] */
	uint64_t size;	   /* bytes in an operation */
	uint64_t window;   /* operations in a round, for each thread */
	uint64_t span;	   /* memory that a stream walks through; no window outgrows it */
	uint64_t row;	   /* bytes in a tile's row, or a list's piece */
	uint64_t threads;
	uint64_t regions;
	uint64_t owner_sleeps; /* where it would poll */
	uint64_t beside_worker;
	uint64_t kinds[2]; /* p2prma_memory_kind, by enum side */
};

struct workload {
	const char *name;
	const char *timed;		     /* for people: what one operation is */
	size_t default_sizes[DEFAULT_SIZES]; /* the second may be 0 */
	size_t fixed_size;		     /* not 0: it takes no other */
	size_t largest_size;		     /* 0: SIZE_LIMIT */
	size_t default_window;		     /* 0: one at a time, whatever is asked */
	size_t default_row;		     /* 0: it has no rows */
	const char *row_name;
	bool round_trip;    /* a round is two operations, there and back */
	bool moves_nothing; /* so it has no bandwidth */
	bool uses_threads, uses_regions, uses_kinds, needs_managed_owner, uses_worker, counts_faults;
	double shortest_sample_ns; /* where starting a batch of rounds has a cost of its own */
	enum waiting owner_waits;

	/* Trims the job to what it can do, and returns the capacity that it needs. */
	size_t (*fit)(struct job *job);
	/* On both sides; may be nullptr. */
	void (*prepare)(const struct job *job);
	/* The origin's part, and the owner's if it has one. Rounds are numbered from 0 through warm-up and timing. */
	void (*run)(const struct job *job, uint64_t first, uint64_t rounds);
	void (*answer)(const struct job *job, uint64_t first, uint64_t rounds);
	/* On both sides, after that many rounds: undoes prepare, zeroes the sink, and says whether all was right. May
	 * be nullptr. */
	bool (*check)(const struct job *job, uint64_t rounds);
};

/* Each program lists those that it has, and then nullptr. */
extern const struct workload *const workloads[];

/* For any library. */
extern const struct workload put_latency, get_latency, get_from_busy, put_rate, get_rate, put_bandwidth, get_bandwidth,
	fetch_add, put_signal, handoff;
/* For those that have an engine. */
extern const struct workload message_latency, message_rate, deliveries, offers;
/* For p2prma alone. */
extern const struct workload submit_rate, notice_latency, notice_rate, put_tile, get_tile, array_add, array_fetch_add,
	thread_rate, region_rate, registration, put_kind, get_kind, first_touch, first_advised, kernel_cold,
	kernel_advised, put_list, get_list, put_pieces, get_pieces, wait_latency, wake_latency, pool_allocation,
	heap_allocation, crowd_latency;

constexpr int KINDS = 4;
extern const char *const kind_names[KINDS];

/* Workloads count here what they find wrong while they run. Any of it fails the check. */
extern uint64_t wrong_arrivals;
/* Set by the owner in region_rate: its growth in resident bytes for each region. Otherwise 0. */
extern double bytes_per_region;
/* What a workload has measured at the origin beside the time, for one operation. Otherwise 0. */
extern struct findings {
	double page_faults; /* of both processes */
	double advice_ns, cuda_copy_ns;
} findings;
/* Workloads add here the part of their rounds that the results leave out. */
extern double untimed_ns;

/* Cuts the window down to as many operations as fit in the span, and at least one. */
static inline void fit_window(struct job *job, size_t bytes_each)
{
	job->window = larger(1, smaller(job->window, job->span / bytes_each));
}
