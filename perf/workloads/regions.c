/* SPDX-License-Identifier: BSD-3-Clause */
/* What regions cost: to make one, and to have many. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "workloads/scatter.h"

/* With fewer, whole pages and chunks swamp the figure for each. */
constexpr int REGIONS_TO_WEIGH = 100000;

static p2prma_region **crowd;
static rma_remote newest;

static double resident_bytes()
{
	FILE *file = fopen("/proc/self/statm", "re");
	char line[128], *second_field;

	if (!file || !fgets(line, sizeof(line), file))
		err(EXIT_FAILURE, "/proc/self/statm");
	fclose(file);
	strtod(line, &second_field);
	return strtod(second_field, nullptr) * (double)sysconf(_SC_PAGESIZE);
}

/* The puts go to the newest region, a slice of the main one, so that they use the far end of the owner's table. */
static void make_crowd(const struct job *job, struct rma_key *newest_key)
{
	const size_t last = job->regions - 1;
	/* The library keeps the room that it has grown, so only the first crowd can be weighed. */
	static bool weighed;
	double before;

	crowd = allocate(job->regions * sizeof(*crowd));
	before = resident_bytes();
	for (size_t i = 0; i < last; i++)
		must(p2prma_region_register(rma_context, &crowd[i], sizeof(crowd[i]), P2PRMA_READ, &crowd[i]));
	if (last >= REGIONS_TO_WEIGH - 1 && !weighed) {
		bytes_per_region = (resident_bytes() - before) / (double)last;
		weighed = true;
	}
	must(p2prma_region_slice(buffers.region, (size_t)(buffers.sink - buffers.header), scatter.extent, P2PRMA_WRITE,
				 &crowd[last]));
	must(p2prma_region_export(crowd[last], (p2prma_handle *)newest_key->bytes));
}

static void prepare_crowd(const struct job *job)
{
	struct rma_key mine = {}, theirs;

	scatter_prepare(job);
	if (pair_side == OWNER)
		make_crowd(job, &mine);
	pair_swap(&mine, &theirs, sizeof(mine));
	if (pair_side == ORIGIN)
		rma_import(&newest, &theirs);
}

static void put_into_crowd(const struct job *job, uint64_t first, uint64_t rounds)
{
	scatter_put(newest, 0, job, first, rounds);
}

static bool check_crowd(const struct job *job, uint64_t rounds)
{
	if (pair_side == ORIGIN) {
		rma_release(&newest);
	} else {
		for (size_t i = job->regions; i--;)
			rma_withdraw(&crowd[i]);
		free(crowd);
	}
	return scatter_check_puts(job, rounds);
}

const struct workload region_rate = {
	.name = "regions",
	.timed = "put-rate into the newest of the owner's live regions",
	.default_sizes = {SMALL_SIZE},
	.default_window = RATE_WINDOW,
	.uses_regions = true,
	.fit = scatter_fit,
	.prepare = prepare_crowd,
	.run = put_into_crowd,
	.check = check_crowd,
};

static unsigned char *buffer;

static size_t fit_registration(struct job *job)
{
	return job->size;
}

static void prepare_registration(const struct job *job)
{
	if (pair_side == ORIGIN)
		buffer = memcpy(allocate(job->size), buffers.source, job->size);
}

static inline void register_once(size_t size, bool fetch)
{
	rma_remote remote = {.queue = rma_queue};
	p2prma_region *region;
	p2prma_handle handle;

	must(p2prma_region_register(rma_context, buffer, size, P2PRMA_READ | P2PRMA_WRITE, &region));
	must(p2prma_region_export(region, &handle));
	must(p2prma_remote_import(rma_context, &handle, &remote.remote));
	if (fetch) {
		rma_get(remote, 0, buffers.sink, size);
		rma_flush(remote);
	}
	p2prma_remote_release(remote.remote);
	must(p2prma_region_release(region));
}

static void run_registrations(const struct job *job, uint64_t, uint64_t rounds)
{
	while (rounds--)
		register_once(job->size, false);
}

/* The timed rounds move nothing, so one more shows that their handles would have worked. */
static bool check_registration(const struct job *job, uint64_t)
{
	if (pair_side == OWNER)
		return true;
	register_once(job->size, true);
	free(buffer);
	return buffers_take(0, 0, job->size);
}

const struct workload registration = {
	.name = "register",
	.timed = "register, export, import and both releases, in one process",
	.default_sizes = {4 * KIB},
	.moves_nothing = true,
	.fit = fit_registration,
	.prepare = prepare_registration,
	.run = run_registrations,
	.check = check_registration,
};
