/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * One context, the hub, connected with 50 and then 500 others, the spokes, which share a process. Each connection
 * fills its buffers and then falls idle. The costs go to stderr; latency is only reported, since speed is not tested.
 */
#include "insides.h"
#include "stress.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define SPOKES_MAX 500
#define IDLE_COST_MAX (64 * KIB)
#define SAMPLES_MAX 4001

/* The memory of every region, and every local buffer. Atomics always pass through a connection's own buffers. */
static uint64_t words[96 * KIB / sizeof(uint64_t)], fetched[COUNT_OF(words)];

struct member {
	p2prma_context *context;
	p2prma_queue *queue;
};

/* In each process: the hub alone, or the spokes. */
static struct member members[SPOKES_MAX];
static p2prma_remote *remotes[SPOKES_MAX];
static size_t remote_count;

struct call {
	size_t member;
	p2prma_handle handle;
	double microseconds;
};

static void join(struct peer *self, void *argument)
{
	struct call *call = argument;
	struct member *member = &members[call->member];
	p2prma_region *region;

	memset(words, 0, sizeof(words));
	memset(fetched, 0, sizeof(fetched));
	member->context = context_open(NULL);
	member->queue = queue_open(member->context);
	check_ok(p2prma_region_register(member->context, words, sizeof(words), READ_WRITE, &region));
	check_ok(p2prma_region_export(region, &call->handle));
}

static void release_remotes(struct peer *self, void *argument)
{
	while (remote_count)
		p2prma_remote_release(remotes[--remote_count]);
}

static void leave_all(struct peer *self, void *argument)
{
	for (size_t i = 0; i < SPOKES_MAX; i++)
		check_ok(p2prma_context_close(members[i].context));
}

static void connect_and_work(struct peer *self, void *argument)
{
	struct call *call = argument;
	struct member *member = &members[call->member];

	remotes[remote_count++] = remote_import(member->context, &call->handle);
	check_ok(perform(member->queue, (p2prma_op){.action = P2PRMA_ADD,
						    .type = P2PRMA_U64,
						    .remote = remotes[remote_count - 1],
						    .count = scaled(COUNT_OF(words)),
						    .local = words,
						    .previous = fetched}));
}

static int compare_doubles(const void *left, const void *right)
{
	return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static double now_microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void time_round_trips(struct peer *self, void *argument)
{
	struct call *call = argument;
	struct member *member = &members[call->member];
	double samples[SAMPLES_MAX];
	size_t count = scaled(SAMPLES_MAX);

	for (size_t i = 0; i < count; i++) {
		double start = now_microseconds();

		check_ok(outcome(member->queue,
				 p2prma_fetch_add(member->queue, remotes[remote_count - 1], 0, 0, fetched)));
		samples[i] = now_microseconds() - start;
	}
	qsort(samples, count, sizeof(*samples), compare_doubles);
	call->microseconds = samples[count / 2];
}

/* What keeps latency flat: even a hub that never stops polling soon looks at no idle connection. */
static void await_nothing_polled(struct peer *self, void *argument)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS; polled_connections(members[0].context);) {
		check_ok(p2prma_progress(members[0].context));
		check_le(now_ms(), deadline);
	}
}

static void report(bool hub_owns, size_t count, struct footprint grown, double microseconds)
{
	fprintf(stderr,
		"%s, one %s with %zu %s: each costs it %.1f KiB resident, %.1f KiB pinned, %.2f descriptors and "
		"%.2f mappings; the median fetch-add takes %.2f us\n",
		test_path(), hub_owns ? "owner" : "origin", count, hub_owns ? "origins" : "owners",
		(double)grown.resident / KIB / count, (double)grown.pinned / KIB / count,
		(double)grown.descriptors / count, (double)grown.mappings / count, microseconds);
}

static struct footprint await_idle(struct peer *hub, struct footprint before, long long count)
{
	/* On verbs the buffers are pinned, and the provider maps queues of its own. */
	bool verbs = on_path("verbs");
	long long bytes = verbs ? 2 * MIB + count * 256 * KIB : count * IDLE_COST_MAX;

	return await_footprint(hub, before, .resident = bytes, .pinned = verbs ? MIB + count * IDLE_COST_MAX : 0,
			       .heap = bytes, .descriptors = verbs ? 0 : 2 * count,
			       .mappings = (verbs ? 6 : 3) * count + 8);
}

static void measure_star(bool hub_owns)
{
	size_t counts[] = {scaled(SPOKES_MAX / 10), scaled(SPOKES_MAX)}, connected = 0;
	struct call centre = {0}, *ends = scratch(SPOKES_MAX * sizeof(*ends)), call = {0};

	allow_descriptors(16 * counts[1]);
	struct peer *hub = peer_spawn(ASLEEP, NULL), *spokes = peer_spawn(ASLEEP, NULL);
	struct peer *origins = hub_owns ? spokes : hub;
	peer_call(hub, join, &centre);
	for (size_t i = 0; i < counts[1]; i++) {
		ends[i].member = i;
		peer_call(spokes, join, &ends[i]);
	}
	struct footprint before = footprint_of(hub), grown;
	for (size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
		for (; connected < *count; connected++) {
			call = hub_owns ? (struct call){.member = connected, .handle = centre.handle}
					: (struct call){.handle = ends[connected].handle};
			peer_call(origins, connect_and_work, &call);
		}
		peer_call(hub, await_nothing_polled, &call);
		/* For the report: buffers go back after two rounds of tidying, and the limit may be met sooner. */
		usleep(on_path("verbs") ? 0 : 1200000);
		grown = await_idle(hub, before, *count);
		peer_call(origins, time_round_trips, &call);
		report(hub_owns, *count, grown, call.microseconds);
	}
	peer_call(origins, release_remotes, &call);
	peer_call(spokes, leave_all, &call);
	/* malloc may keep the pages of what was freed. */
	await_footprint(hub, before, .resident = 4 * MIB + grown.heap, .heap = 256 * KIB, .mappings = 8);
	peer_call(hub, leave_all, &call);
}

Standalone(scale, one_owner_with_500_origins)
{
	measure_star(true);
}

Standalone(scale, one_origin_with_500_owners)
{
	measure_star(false);
}
