/* SPDX-License-Identifier: BSD-3-Clause */
#include "workloads/session.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>
#include <sys/param.h>
#include <time.h>

/* A sample lasts this many readings of the clock, which so adds 2% at most. */
constexpr int CLOCK_READS_PER_SAMPLE = 50;
constexpr int SAMPLES_MAX = 1 << 20;
/* Rounds are timed at least this often, unless they are as slow as that. */
constexpr int ROUNDS_MIN = 3;
constexpr int SLOW_ROUND_NS = 100000000;
constexpr int WARM_UP_SHARE = 8;

enum verb { PIN, OPEN, PREPARE, RUN, CHECK, CLOSE, END };

struct command {
	uint64_t verb;
	uint64_t number; /* PIN's CPU, or RUN's rounds */
	struct layout layout;
	struct job job;
};

struct verdict {
	uint64_t right;
	double bytes_per_region;
};

enum side pair_side;
cpu_set_t usable_cpus;
uint64_t wrong_arrivals;
double bytes_per_region, untimed_ns;
struct findings findings;
static struct job job;
static uint64_t rounds_done;

double now_ns()
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

double clock_cost_ns()
{
	constexpr int TRIES = 8;
	constexpr int READS = 64;
	static double cost = INFINITY;
	static int tries;

	for (; tries < TRIES; tries++) {
		double start = now_ns();

		for (int i = 1; i < READS; i++)
			now_ns();
		cost = fmin(cost, (now_ns() - start) / READS);
	}
	return cost;
}

[[gnu::constructor]] static void note_usable_cpus()
{
	sched_getaffinity(0, sizeof(usable_cpus), &usable_cpus);
}

void pin_to_cpu(int cpu)
{
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(cpu, &only);
	if (sched_setaffinity(0, sizeof(only), &only))
		errx(EXIT_FAILURE, "can't pin to CPU %d: it is offline, absent or not allowed to this process", cpu);
}

struct job job_for(size_t workload, size_t size, size_t window)
{
	const size_t usual = workloads[workload]->default_window;

	return (struct job){
		.workload = workload,
		.size = size,
		.window = usual && window ? window : larger(usual, 1),
		.span = DEFAULT_SPAN,
		.threads = 1,
		.regions = 1,
	};
}

int workload_named(const char *name)
{
	for (int i = 0; workloads[i]; i++)
		if (strcasecmp(workloads[i]->name, name) == 0)
			return i;
	return -1;
}

static void prepare(const struct job *next)
{
	job = *next;
	rounds_done = 0;
	bytes_per_region = 0;
	findings = (struct findings){};
	if (workloads[job.workload]->prepare)
		workloads[job.workload]->prepare(&job);
	pair_meet();
}

/* Returns the other side's figure for the cost of a region. */
static double check()
{
	const struct workload *workload = workloads[job.workload];
	const bool left_right = !workload->check || workload->check(&job, rounds_done);
	struct verdict mine = {left_right && wrong_arrivals == 0, bytes_per_region}, theirs;

	pair_swap(&mine, &theirs, sizeof(mine));
	if (pair_side == ORIGIN && !(mine.right && theirs.right))
		errx(EXIT_FAILURE, "%s of %" PRIu64 " bytes: the %s received wrong data", workload->name, job.size,
		     mine.right ? "owner" : "origin");
	return theirs.bytes_per_region;
}

static void answer(uint64_t rounds)
{
	if (workloads[job.workload]->answer) {
		workloads[job.workload]->answer(&job, rounds_done, rounds);
		rma_flush(buffers.remote);
	}
	rounds_done += rounds;
}

static enum waiting owner_waits()
{
	enum waiting waiting = workloads[job.workload]->owner_waits;

	return waiting == WAIT_POLLING && job.owner_sleeps ? WAIT_ASLEEP : waiting;
}

void session_serve()
{
	struct command command = {.verb = OPEN};

	while (command.verb != END) {
		pair_receive(&command, sizeof(command), command.verb == RUN ? owner_waits() : WAIT_POLLING);
		pair_send(&command.verb, sizeof(command.verb));
		switch (command.verb) {
		case PIN:
			pin_to_cpu((int)command.number);
			break;
		case OPEN:
			buffers_open(&command.layout);
			break;
		case PREPARE:
			prepare(&command.job);
			break;
		case RUN:
			answer(command.number);
			break;
		case CHECK:
			check();
			break;
		case CLOSE:
			buffers_close();
			break;
		default:
			break;
		}
	}
}

static void tell(struct command command)
{
	pair_send(&command, sizeof(command));
	pair_receive(&command.verb, sizeof(command.verb), WAIT_POLLING);
}

void session_pin_owner(int cpu)
{
	tell((struct command){.verb = PIN, .number = (uint64_t)cpu});
}

void session_open(const struct layout *layout)
{
	tell((struct command){.verb = OPEN, .layout = *layout});
	buffers_open(layout);
}

void session_close()
{
	tell((struct command){.verb = CLOSE});
	buffers_close();
}

void session_end()
{
	tell((struct command){.verb = END});
}

/* Returns the time for all the rounds, and leaves each batch's time for one round in samples. Untimed parts count if
 * `gross`. */
static double run(struct plan plan, double *samples, bool gross)
{
	const struct workload *workload = workloads[job.workload];
	const struct timespec settling = {.tv_nsec = 500000};
	double start, last;

	tell((struct command){.verb = RUN, .number = plan.rounds});
	/* The owner must have stopped polling before the first operation comes. */
	if (owner_waits() != WAIT_POLLING)
		nanosleep(&settling, nullptr);
	start = last = now_ns();
	for (uint64_t left = plan.rounds; left;) {
		const uint64_t batch = smaller(plan.batch, left);
		const double before = last;

		untimed_ns = 0;
		workload->run(&job, rounds_done, batch);
		last = now_ns();
		const double left_out = gross ? 0 : untimed_ns;
		*samples++ = (last - before - left_out) / (double)batch;
		start += left_out;
		rounds_done += batch;
		left -= batch;
	}
	return last - start;
}

static uint64_t operations_per_round()
{
	return job.window * job.threads * (workloads[job.workload]->round_trip ? 2 : 1);
}

struct plan session_warm_up(const struct job *next, struct effort effort)
{
	const double sample_ns =
		fmax(CLOCK_READS_PER_SAMPLE * clock_cost_ns(), workloads[next->workload]->shortest_sample_ns);
	double round_ns, sample;
	struct plan plan;

	tell((struct command){.verb = PREPARE, .job = *next});
	prepare(next);
	plan.rounds = howmany(effort.operations, operations_per_round());

	/* The quickest run gives the pace: others were cold, or disturbed. */
	round_ns = run((struct plan){1, 1}, &sample, true);
	for (uint64_t rounds = 1;; rounds *= 2) {
		double took = run((struct plan){rounds, rounds}, &sample, true);

		round_ns = fmin(round_ns, fmax(sample, 1));
		if (effort.operations && rounds >= plan.rounds)
			break;
		if (fmin(took, round_ns * (double)rounds * 2) >= effort.duration_ns / WARM_UP_SHARE)
			break;
	}
	if (!effort.operations)
		plan.rounds =
			larger(round_ns < SLOW_ROUND_NS ? ROUNDS_MIN : 1, (uint64_t)(effort.duration_ns / round_ns));
	plan.batch = larger((uint64_t)ceil(sample_ns / round_ns), howmany(plan.rounds, SAMPLES_MAX));
	plan.batch = smaller(plan.batch, plan.rounds);
	return plan;
}

static int ascending(const void *left, const void *right)
{
	const double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

struct result session_time(struct plan plan)
{
	const size_t count = howmany(plan.rounds, plan.batch);
	const uint64_t per_round = operations_per_round();
	double *samples = allocate(count * sizeof(*samples));
	struct result result = {
		.operations = plan.rounds * per_round, .samples = count, .batch = plan.batch * per_round};

	result.mean_ns = run(plan, samples, false) / (double)result.operations;
	qsort(samples, count, sizeof(*samples), ascending);
	result.p50_ns = samples[howmany(count, 2) - 1] / (double)per_round;
	result.p99_ns = samples[howmany(count * 99, 100) - 1] / (double)per_round;
	free(samples);
	return result;
}

void session_check(struct result *result)
{
	rma_flush(buffers.remote);
	tell((struct command){.verb = CHECK});
	result->bytes_per_region = check();
	result->findings = findings;
}
