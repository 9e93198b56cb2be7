/* SPDX-License-Identifier: BSD-3-Clause */
/* put-rate from several threads, each with a queue, a CPU and a part of the owner's region of its own. */
#include <pthread.h>
#include <stdatomic.h>

#include "workloads/scatter.h"
#include "workloads/session.h"

struct helper {
	alignas(128) _Atomic uint64_t rounds_done;
	pthread_t thread;
	size_t number;
};

static struct helper *helpers; /* the first stands for the main thread */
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
	struct helper *self = argument;
	rma_remote remote = {.remote = buffers.remote.remote};

	take_cpu(self->number);
	must(p2prma_queue_open(rma_context, &remote.queue));
	while (!finished) {
		const uint64_t done = self->rounds_done, wanted = rounds_wanted;

		if (done == wanted) {
			sched_yield();
			continue;
		}
		scatter_put(remote, buffers.their_sink + self->number * scatter.extent, running, done, wanted - done);
		self->rounds_done = wanted;
	}
	must(p2prma_queue_close(remote.queue));
	return nullptr;
}

static void prepare(const struct job *job)
{
	scatter_prepare(job);
	if (pair_side == OWNER)
		return;
	running = job;
	rounds_wanted = 0;
	finished = false;
	helpers = allocate(job->threads * sizeof(*helpers));
	sched_getaffinity(0, sizeof(main_cpus), &main_cpus);
	take_cpu(0);
	for (size_t i = 1; i < job->threads; i++) {
		helpers[i].number = i;
		errno = pthread_create(&helpers[i].thread, nullptr, help, &helpers[i]);
		if (errno)
			err(EXIT_FAILURE, "can't start thread %zu", i + 1);
	}
}

static void run(const struct job *job, uint64_t first, uint64_t rounds)
{
	rounds_wanted = first + rounds;
	scatter_put(buffers.remote, buffers.their_sink, job, first, rounds);
	for (size_t i = 1; i < job->threads; i++)
		while (helpers[i].rounds_done != first + rounds)
			sched_yield();
}

static bool check(const struct job *job, uint64_t rounds)
{
	if (pair_side == ORIGIN) {
		finished = true;
		for (size_t i = 1; i < job->threads; i++)
			pthread_join(helpers[i].thread, nullptr);
		free(helpers);
		sched_setaffinity(0, sizeof(main_cpus), &main_cpus);
	}
	return scatter_check_puts(job, rounds);
}

const struct workload thread_rate = {
	.name = "threads",
	.timed = "put-rate of all threads together, while the owner sleeps",
	.default_sizes = {SMALL_SIZE},
	.default_window = RATE_WINDOW,
	.uses_threads = true,
	.shortest_sample_ns = 2e5,
	.owner_waits = WAIT_ASLEEP,
	.fit = scatter_fit,
	.prepare = prepare,
	.run = run,
	.check = check,
};
