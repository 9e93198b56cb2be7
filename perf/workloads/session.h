/* SPDX-License-Identifier: BSD-3-Clause */
/* The origin decides what runs and times it; the owner does as it is told. */
#pragma once

#include <sched.h>

#include "workloads/workload.h"

/* How long to measure: that many operations or, if that is 0, that much time. */
struct effort {
	uint64_t operations;
	double duration_ns;
};

/* What warm-up has settled on. */
struct plan {
	uint64_t rounds;
	uint64_t batch; /* rounds between two readings of the clock */
};

struct result {
	uint64_t operations;
	uint64_t samples;
	uint64_t batch;			/* operations in a sample */
	double p50_ns, p99_ns, mean_ns; /* for one operation */
	double bytes_per_region;
	struct findings findings;
};

double now_ns();
/* What one reading of the clock takes. */
double clock_cost_ns();
/* The CPUs that this process might use before any pinning. */
extern cpu_set_t usable_cpus;
/* Pins the calling thread. */
void pin_to_cpu(int cpu);

/* A job of that workload with its defaults, or with window if that is not 0. It has yet to be fitted. */
struct job job_for(size_t workload, size_t size, size_t window);
/* The index in workloads[], or -1. */
int workload_named(const char *name);

/* The owner's whole part. It returns after the origin's session_end(). */
void session_serve();

void session_pin_owner(int cpu);
void session_open(const struct layout *layout);
/* Each job takes these three steps. The last ends the process if any bytes were wrong. */
struct plan session_warm_up(const struct job *next, struct effort effort);
struct result session_time(struct plan plan);
void session_check(struct result *result);
void session_close();
void session_end();
