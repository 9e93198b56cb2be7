/* SPDX-License-Identifier: BSD-3-Clause */
/* Workloads for several threads at the origin, each with a queue and a CPU of its own. */
#include <pthread.h>
#include <stdatomic.h>

#include "workloads/scatter.h"
#include "workloads/session.h"

struct member {
	alignas(128) _Atomic uint64_t rounds_done;
	pthread_t thread;
	size_t number;
	p2prma_queue *queue;
	uint64_t wrong;
};

/* One thread's part of those rounds. */
typedef void part_function(struct member *self, uint64_t first, uint64_t rounds);

static struct member *team; /* The first is the main thread. */
static size_t team_size;
static part_function *part;
static const struct job *running;
static _Atomic uint64_t rounds_wanted;
static atomic_bool finished;
static cpu_set_t main_cpus;

/* Left to the scheduler, threads that have just started often share a CPU for a whole test. */
static void take_cpu(size_t thread)
{
	size_t skip = thread % (size_t)CPU_COUNT(&usable_cpus);
	int cpu = 0;

	while (!CPU_ISSET(cpu, &usable_cpus) || skip--)
		cpu++;
	pin_to_cpu(cpu);
}

static void *help(void *argument)
{
	struct member *self = argument;

	take_cpu(self->number);
	while (!finished) {
		const uint64_t done = self->rounds_done, wanted = rounds_wanted;

		if (done == wanted) {
			sched_yield();
			continue;
		}
		part(self, done, wanted - done);
		self->rounds_done = wanted;
	}
	return nullptr;
}

static void team_start(const struct job *job, size_t size, part_function *function)
{
	if (pair_side == OWNER)
		return;
	running = job;
	part = function;
	rounds_wanted = 0;
	finished = false;
	team_size = size;
	team = allocate(size * sizeof(*team));
	team->queue = rma_queue;
	sched_getaffinity(0, sizeof(main_cpus), &main_cpus);
	take_cpu(0);
	for (size_t i = 1; i < size; i++) {
		team[i].number = i;
		must(p2prma_queue_open(rma_context, &team[i].queue));
		errno = pthread_create(&team[i].thread, nullptr, help, &team[i]);
		if (errno)
			err(EXIT_FAILURE, "can't start thread %zu", i + 1);
	}
}

static void team_run(const struct job *, uint64_t first, uint64_t rounds)
{
	rounds_wanted = first + rounds;
	part(team, first, rounds);
	for (size_t i = 1; i < team_size; i++)
		while (team[i].rounds_done != first + rounds)
			sched_yield();
}

static bool team_finish(const struct job *, uint64_t)
{
	if (pair_side == OWNER)
		return true;
	uint64_t wrong = team->wrong;

	finished = true;
	for (size_t i = 1; i < team_size; i++) {
		pthread_join(team[i].thread, nullptr);
		must(p2prma_queue_close(team[i].queue));
		wrong += team[i].wrong;
	}
	free(team);
	sched_setaffinity(0, sizeof(main_cpus), &main_cpus);
	return wrong == 0;
}

#define TEAM_WORKLOAD .shortest_sample_ns = 2e5, .owner_waits = WAIT_ASLEEP, .run = team_run

/* Each thread has a part of the owner's region to itself. */
static void put_scattered(struct member *self, uint64_t first, uint64_t rounds)
{
	scatter_put((rma_remote){self->queue, buffers.remote.remote},
		    buffers.their_sink + self->number * scatter.extent, running, first, rounds);
}

static void prepare_puts(const struct job *job)
{
	scatter_prepare(job);
	team_start(job, job->threads, put_scattered);
}

static bool check_puts(const struct job *job, uint64_t rounds)
{
	team_finish(job, rounds);
	return scatter_check_puts(job, rounds);
}

const struct workload thread_rate = {
	.name = "threads",
	.timed = "put-rate of all threads together, while the owner sleeps",
	.default_sizes = {SMALL_SIZE},
	.default_window = RATE_WINDOW,
	.uses_threads = true,
	.fit = scatter_fit,
	.prepare = prepare_puts,
	.check = check_puts,
	TEAM_WORKLOAD,
};

/* Marks both ends of each block, so that blocks that overlap show. */
static void churn(struct member *self, uint64_t, uint64_t rounds)
{
	const bool from_heap = workloads[running->workload] == &heap_allocation;
	const size_t size = running->size, window = running->window;
	unsigned char *blocks[RATE_WINDOW];

	while (rounds--) {
		for (size_t i = 0; i < window; i++) {
			blocks[i] = from_heap ? malloc(size) : rma_pool_alloc(size);
			if (!blocks[i])
				err(EXIT_FAILURE, "can't allocate %zu bytes", size);
			blocks[i][0] = blocks[i][size - 1] = (unsigned char)i;
		}
		for (size_t i = 0; i < window; i++) {
			self->wrong += blocks[i][0] != i || blocks[i][size - 1] != i;
			(from_heap ? free : rma_pool_free)(blocks[i]);
		}
	}
}

static size_t fit_blocks(struct job *job)
{
	job->window = smaller(job->window, RATE_WINDOW);
	fit_window(job, job->size);
	return 0;
}

static void prepare_blocks(const struct job *job)
{
	team_start(job, job->threads, churn);
}

#define ALLOCATION_WORKLOAD                                                                                            \
	.default_sizes = {4 * KIB, MIB}, .default_window = STREAM_WINDOW, .moves_nothing = true, .uses_threads = true, \
	.fit = fit_blocks, .prepare = prepare_blocks, .check = team_finish, TEAM_WORKLOAD

const struct workload pool_allocation = {
	.name = "memory-alloc",
	.timed = "p2prma_memory_alloc, a write to each end, and the free",
	ALLOCATION_WORKLOAD,
};

const struct workload heap_allocation = {
	.name = "malloc",
	.timed = "the same with malloc and free",
	ALLOCATION_WORKLOAD,
};

static void bounce_wakes(struct member *self, uint64_t, uint64_t rounds)
{
	while (rounds--) {
		if (self == team)
			p2prma_wake(team[1].queue);
		self->wrong += must(p2prma_wait(self->queue, 0, -1)) != P2PRMA_WOKEN;
		if (self != team)
			p2prma_wake(team->queue);
	}
}

static size_t fit_wakes(struct job *)
{
	return 0;
}

static void prepare_wakes(const struct job *job)
{
	team_start(job, 2, bounce_wakes);
}

const struct workload wake_latency = {
	.name = "wake",
	.timed = "p2prma_wake until another thread's p2prma_wait returns",
	.default_sizes = {1},
	.fixed_size = 1,
	.round_trip = true,
	.moves_nothing = true,
	.fit = fit_wakes,
	.prepare = prepare_wakes,
	.check = team_finish,
	TEAM_WORKLOAD,
};
