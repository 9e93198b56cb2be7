/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * One contestant in perf/compare: the workloads, compiled against one library. It runs as two processes, started by an
 * MPI launcher or else by its own fork, and prints a line for each cell:
 *
 *   TEST SIZE MEAN_NS LINE_BEFORE_NS LINE_AFTER_NS
 *
 * The last two are the time that a cache line took between the two CPUs just then.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workloads/session.h"

enum argument {
	SCRATCH = 1,
	MEMORY,
	BESIDE_WORKER,
	DURATION_MS,
	ORIGIN_CPU,
	OWNER_CPU,
	ORIGIN_SHIFT,
	OWNER_SHIFT,
	CELLS
};
enum cell_argument { CELL_TEST, CELL_SIZE, CELL_WINDOW, CELL_ARGUMENTS };

/* A library that takes this long over one step has hung. */
constexpr int WATCHDOG_S = 10;
/* A library that needs the owner's help waits this long for it in get-busy. */
static constexpr double computing_ns = 20e6;

static struct mailbox {
	alignas(PAGE_BYTES) _Atomic uint64_t sent;
	alignas(256) _Atomic uint64_t ball;
	alignas(256) unsigned char message[PAIR_MESSAGE_MAX];
} *mine, *theirs;
static double duration_ns;

void pair_send(const void *message, size_t length)
{
	memcpy(mine->message, message, length);
	mine->sent++;
}

void pair_receive(void *message, size_t length, enum waiting waiting)
{
	static uint64_t received;
	const double computes_until = waiting == WAIT_COMPUTING ? now_ns() + computing_ns + 4 * duration_ns : 0;

	alarm(WATCHDOG_S + (unsigned)(10 * duration_ns / 1e9));
	while (theirs->sent == received && now_ns() < computes_until)
		continue;
	while (theirs->sent == received)
		rma_progress();
	received++;
	memcpy(message, theirs->message, length);
}

/* The watchdog sees to it. */
void pair_check_alive()
{
}

static void bounce_line(const struct job *, uint64_t, uint64_t rounds)
{
	for (uint64_t ball = mine->ball + 1; rounds--; ball++) {
		if (pair_side == ORIGIN)
			atomic_store_explicit(&mine->ball, ball, memory_order_release);
		while (theirs->ball < ball)
			continue;
		if (pair_side == OWNER)
			atomic_store_explicit(&mine->ball, ball, memory_order_release);
	}
}

static const struct workload cache_line = {
	.name = "cache-line",
	.round_trip = true,
	.run = bounce_line,
	.answer = bounce_line,
};

const struct workload *const workloads[] = {
	&cache_line,	  &put_latency,	 &get_latency,	 &put_signal,	 &fetch_add, &get_from_busy,
	&put_rate,	  &get_rate,	 &put_bandwidth, &get_bandwidth, &handoff,
#ifdef HAS_ENGINE
	&message_latency, &message_rate, &deliveries,	 &offers,
#endif
	nullptr,
};

static double line_ns()
{
	const struct job job = job_for(0, 0, 0);
	struct result result = session_time(session_warm_up(&job, (struct effort){.duration_ns = 2e5}));

	session_check(&result);
	return result.p50_ns;
}

static size_t number(const char *text)
{
	return strtoull(text, nullptr, 10);
}

static void measure(char **argv, size_t cells, enum memory memory)
{
	struct layout layout = {memory, 0, {number(argv[ORIGIN_SHIFT]), number(argv[OWNER_SHIFT])}};
	struct job *jobs = allocate(cells * sizeof(*jobs));

	for (size_t i = 0; i < cells; i++) {
		char **cell = argv + CELLS + CELL_ARGUMENTS * i;
		int workload = workload_named(cell[CELL_TEST]);

		if (workload <= 0)
			errx(EXIT_FAILURE, "no test is called %s", cell[CELL_TEST]);
		jobs[i] = job_for((size_t)workload, number(cell[CELL_SIZE]), number(cell[CELL_WINDOW]));
		jobs[i].beside_worker = number(argv[BESIDE_WORKER]);
		layout.capacity = larger(layout.capacity, workloads[workload]->fit(&jobs[i]));
	}
	session_open(&layout);
	for (size_t i = 0; i < cells; i++) {
		double before = line_ns();
		struct result result = session_time(session_warm_up(&jobs[i], (struct effort){0, duration_ns}));

		session_check(&result);
		printf("%s %" PRIu64 " %g %g %g\n", workloads[jobs[i].workload]->name, jobs[i].size, result.mean_ns,
		       before, line_ns());
		fflush(stdout);
	}
	session_close();
	session_end();
	free(jobs);
}

/* Returns the child's id in a parent, and otherwise 0. */
static pid_t choose_side(const char *scratch)
{
	const char *mpi_rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
	int file = open(scratch, O_RDWR | O_CLOEXEC);
	struct mailbox *both;
	pid_t child = 0;

	if (file < 0 || ftruncate(file, 2 * sizeof(*both)))
		err(EXIT_FAILURE, "%s", scratch);
	both = mmap(nullptr, 2 * sizeof(*both), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (both == MAP_FAILED || (!mpi_rank && (child = fork()) < 0))
		err(EXIT_FAILURE, "can't start");
	close(file);
	prctl(PR_SET_PDEATHSIG, SIGTERM);
	pair_side = (mpi_rank ? number(mpi_rank) == 0 : child != 0) ? ORIGIN : OWNER;
	mine = &both[pair_side];
	theirs = &both[!pair_side];
	return child;
}

int main(int argc, char **argv)
{
	enum memory memory = MEMORY_ALLOCATED;
	int owner_status = 0;
	pid_t owner;

	if (argc == 2 && strcmp(argv[1], "--version") == 0)
		return puts(rma_version()) == EOF;
	if (argc <= CELLS || (argc - CELLS) % CELL_ARGUMENTS)
		errx(EXIT_FAILURE, "perf/compare runs this program");
	while (memory < MEMORY_KINDS - 1 && strcmp(argv[MEMORY], memory_names[memory]) != 0)
		memory++;
	duration_ns = strtod(argv[DURATION_MS], nullptr) * 1e6;

	alarm(WATCHDOG_S);
	owner = choose_side(argv[SCRATCH]);
	/* Before the library starts any thread: each process has one CPU in all, as under a job launcher. */
	pin_to_cpu((int)number(argv[ORIGIN_CPU + pair_side]));
	rma_open(memory);
	if (pair_side == ORIGIN)
		measure(argv, (size_t)(argc - CELLS) / CELL_ARGUMENTS, memory);
	else
		session_serve();
	rma_close();
	if (owner)
		waitpid(owner, &owner_status, 0);
	return owner_status != 0;
}
