/* SPDX-License-Identifier: BSD-3-Clause */
/* Bandwidth. Transfers walk through the span on both sides, so that they don't time one buffer in the cache. */
#include "workloads/workload.h"

static size_t steps_in(const struct job *job)
{
	return larger(1, job->span / job->size);
}

static size_t fit(struct job *job)
{
	fit_window(job, job->size);
	return steps_in(job) * job->size;
}

[[gnu::always_inline]] static inline void walk(bool put, const struct job *job, uint64_t first, uint64_t rounds)
{
	const rma_remote remote = buffers.remote;
	const size_t size = job->size, end = steps_in(job) * size;
	size_t at = first * job->window % steps_in(job) * size;

	while (rounds--) {
		for (size_t left = job->window; left; left--) {
			if (put)
				rma_put(remote, buffers.their_sink + at, buffers.source + at, size);
			else
				rma_get(remote, buffers.their_source + at, buffers.sink + at, size);
			at = at + size == end ? 0 : at + size;
		}
		rma_flush(remote);
	}
}

static void run_puts(const struct job *job, uint64_t first, uint64_t rounds)
{
	walk(true, job, first, rounds);
}

static void run_gets(const struct job *job, uint64_t first, uint64_t rounds)
{
	walk(false, job, first, rounds);
}

static bool take_walked(const struct job *job, uint64_t rounds)
{
	return buffers_take(0, 0, smaller(rounds * job->window, steps_in(job)) * job->size);
}

static bool check_puts(const struct job *job, uint64_t rounds)
{
	return pair_side == ORIGIN || take_walked(job, rounds);
}

static bool check_gets(const struct job *job, uint64_t rounds)
{
	return pair_side == OWNER || take_walked(job, rounds);
}

const struct workload put_bandwidth = {
	.name = "put-bw",
	.timed = "puts that walk through the span; a flush per window",
	.default_sizes = {64 * KIB, MIB},
	.default_window = STREAM_WINDOW,
	.fit = fit,
	.run = run_puts,
	.check = check_puts,
};

const struct workload get_bandwidth = {
	.name = "get-bw",
	.timed = "gets that walk through the span; a flush per window",
	.default_sizes = {64 * KIB, MIB},
	.default_window = STREAM_WINDOW,
	.fit = fit,
	.run = run_gets,
	.check = check_gets,
};
