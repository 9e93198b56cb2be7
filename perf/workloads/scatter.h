/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Operations at random offsets. Both sides work out the same table of places, no two overlapping. A round takes the
 * next window of them, and operation k of every window uses slot k of the origin's packed buffer.
 */
#pragma once

#include "workloads/workload.h"

extern struct scatter {
	uint32_t *offsets;
	size_t count;  /* a multiple of the window */
	size_t extent; /* all of them lie within this many bytes */
} scatter;

size_t scatter_fit(struct job *job);
void scatter_prepare(const struct job *job);
/* Puts into the extent that starts at base. */
void scatter_put(rma_remote remote, size_t base, const struct job *job, uint64_t first, uint64_t rounds);
/* Expects each of the job's threads to have put into its own extent of the sink. */
bool scatter_check_puts(const struct job *job, uint64_t rounds);

static inline const uint32_t *scatter_window(const struct job *job, uint64_t round)
{
	return scatter.offsets + round * job->window % scatter.count;
}

/* After the last window comes the first. */
static inline const uint32_t *scatter_wrap(const uint32_t *next)
{
	return next == scatter.offsets + scatter.count ? scatter.offsets : next;
}
