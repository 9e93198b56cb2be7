/* SPDX-License-Identifier: BSD-3-Clause */
#include "workloads/scatter.h"

#include <sys/param.h>

constexpr int PLACES_MAX = 1 << 16;

struct scatter scatter;

static size_t place_size(const struct job *job)
{
	return roundup(job->size, sizeof(uint64_t));
}

static size_t extent_of(const struct job *job)
{
	return roundup(larger(MIB, job->window * place_size(job)), PAGE_BYTES);
}

size_t scatter_fit(struct job *job)
{
	fit_window(job, place_size(job));
	return job->threads * extent_of(job);
}

void scatter_prepare(const struct job *job)
{
	const size_t places = extent_of(job) / place_size(job);
	unsigned short seed[3] = {1, 2, 3};
	uint32_t *offsets = allocate(places * sizeof(*offsets));

	scatter = (struct scatter){
		.offsets = offsets,
		.count = larger(1, smaller(places, PLACES_MAX) / job->window) * job->window,
		.extent = extent_of(job),
	};
	for (size_t i = 0; i < places; i++) {
		size_t other = (size_t)nrand48(seed) % (i + 1);

		offsets[i] = offsets[other];
		offsets[other] = (uint32_t)(i * place_size(job));
	}
}

/* Always inlined with a constant direction, so that the timed loop has no test for it. */
[[gnu::always_inline]] static inline void transfer(bool put, rma_remote remote, size_t base, const struct job *job,
						   uint64_t first, uint64_t rounds)
{
	const uint32_t *offset = scatter_window(job, first);
	const size_t size = job->size;
	unsigned char *const slots = put ? buffers.source : buffers.sink;
	unsigned char *const slots_end = slots + job->window * size;

	while (rounds--) {
		for (unsigned char *slot = slots; slot != slots_end; slot += size) {
			if (put)
				rma_put(remote, base + *offset++, slot, size);
			else
				rma_get(remote, base + *offset++, slot, size);
		}
		rma_flush(remote);
		offset = scatter_wrap(offset);
	}
}

void scatter_put(rma_remote remote, size_t base, const struct job *job, uint64_t first, uint64_t rounds)
{
	transfer(true, remote, base, job, first, rounds);
}

static void run_puts(const struct job *job, uint64_t first, uint64_t rounds)
{
	scatter_put(buffers.remote, buffers.their_sink, job, first, rounds);
}

static void run_gets(const struct job *job, uint64_t first, uint64_t rounds)
{
	transfer(false, buffers.remote, buffers.their_source, job, first, rounds);
}

bool scatter_check_puts(const struct job *job, uint64_t rounds)
{
	const size_t used = pair_side == OWNER ? smaller(rounds * job->window, scatter.count) : 0;
	bool right = true;

	for (size_t thread = 0; thread < job->threads; thread++)
		for (size_t i = 0; i < used; i++)
			right &= buffers_take(thread * scatter.extent + scatter.offsets[i], i % job->window * job->size,
					      job->size);
	free(scatter.offsets);
	return right;
}

static bool check_gets(const struct job *job, uint64_t rounds)
{
	const uint32_t *last = scatter_window(job, rounds - 1);
	bool right = true;

	for (size_t i = 0; pair_side == ORIGIN && i < job->window; i++)
		right &= buffers_take(i * job->size, last[i], job->size);
	free(scatter.offsets);
	return right;
}

#define SCATTERED(run_function, check_function)                                                                        \
	.default_sizes = {SMALL_SIZE}, .fit = scatter_fit, .prepare = scatter_prepare, .run = (run_function),          \
	.check = (check_function)

const struct workload put_latency = {
	.name = "put",
	.timed = "a put and its flush, at a random offset",
	SCATTERED(run_puts, scatter_check_puts),
};

const struct workload get_latency = {
	.name = "get",
	.timed = "a get and its flush, at a random offset",
	SCATTERED(run_gets, check_gets),
};

const struct workload get_from_busy = {
	.name = "get-busy",
	.timed = "a get and its flush, while the owner computes",
	.owner_waits = WAIT_COMPUTING,
	SCATTERED(run_gets, check_gets),
};

const struct workload put_rate = {
	.name = "put-rate",
	.timed = "puts at random offsets; a flush per window",
	.default_window = RATE_WINDOW,
	SCATTERED(run_puts, scatter_check_puts),
};

const struct workload get_rate = {
	.name = "get-rate",
	.timed = "gets at random offsets; a flush per window",
	.default_window = RATE_WINDOW,
	SCATTERED(run_gets, check_gets),
};
