/* SPDX-License-Identifier: BSD-3-Clause */
/* Owners that die, exec, stop, restart, or release a region that others still use. */
#include "failures.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define LENGTH (64 * KIB)
#define FIXED_ADDRESS ((void *)0x200000000000) /* Far from all that Linux and the sanitizers place. */
#define SUCCESSOR_SOCKET "TEST_SUCCESSOR_SOCKET"
#define FLOOD_MAX 1000000
#define NOTICED_MS 1000

static void *map_fixed(void)
{
	return mmap(FIXED_ADDRESS, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
		    -1, 0);
}

static void register_fixed(struct peer *self, void *argument)
{
	struct target *target = argument;

	if ((target->data = map_fixed()) != FIXED_ADDRESS)
		skip("the test's fixed address is not available");
	check_ok(p2prma_region_register(self->context, target->data, LENGTH, READ_WRITE, &target->region));
	check_ok(p2prma_region_export(target->region, &target->handle));
}

/* A registered one is where the owner's successor will have memory too. */
static struct target *open_victim(struct rig *rig)
{
	if (rig->memory != REGISTERED)
		return target_open(rig, LENGTH, READ_WRITE);
	struct target *target = scratch(sizeof(*target));

	target->owner = rig->owner;
	peer_call(rig->owner, register_fixed, target);
	target->remote = remote_import(rig->context, &target->handle);
	return target;
}

/* Operations of every route for a victim, and among them, on the same queue, a bystander's. */
struct flood {
	p2prma_queue *queue;
	struct target *victim, *bystander;
	unsigned char *source, *destination, *ends;
	size_t submitted, ended, failed;
};

static bool is_for_bystander(size_t number)
{
	return number % 8 == 7;
}

static bool flood_submit(struct flood *flood)
{
	static const p2prma_op shapes[] = {
		{.action = P2PRMA_PUT, .count = 8},
		{.action = P2PRMA_GET, .count = 40000},
		{.action = P2PRMA_ADD, .type = P2PRMA_U64, .count = 1},
		{.action = P2PRMA_PUT, .count = 40000, .signal_add = 1},
		{.action = P2PRMA_GET, .count = 8},
		{.action = P2PRMA_PUT, .count = 3000},
		{.action = P2PRMA_PUT, .count = 16, .rows = 20, .remote_stride = 100},
		{.action = P2PRMA_PUT, .count = 8, .signal_add = 1},
	};
	p2prma_op op = shapes[flood->submitted % COUNT_OF(shapes)];

	check(flood->submitted < FLOOD_MAX);
	op.remote = (is_for_bystander(flood->submitted) ? flood->bystander : flood->victim)->remote;
	op.local = op.action == P2PRMA_GET ? flood->destination : flood->source;
	op.cookie = &flood->ends[flood->submitted];
	int accepted = p2prma_submit(flood->queue, &op, 1);
	if (accepted != -EAGAIN)
		check_eq(accepted, 1);
	flood->submitted += accepted == 1;
	return accepted == 1;
}

static void flood_fill(struct flood *flood)
{
	while (flood->submitted - flood->ended < scaled(P2PRMA_QUEUE_DEPTH) && flood_submit(flood))
		;
}

static void flood_take_one(struct flood *flood)
{
	p2prma_completion completion = next_completion(flood->queue);
	unsigned char *ends = completion.cookie;

	check(ends);
	check_eq(++*ends, 1);
	if (is_for_bystander(ends - flood->ends))
		check_ok(completion.status);
	else if (completion.status && completion.status != -EHOSTUNREACH)
		check_eq(completion.status, -ECONNRESET);
	flood->failed += completion.status != 0;
	flood->ended++;
}

static void flood_drain(struct flood *flood)
{
	p2prma_completion extra;

	while (flood->ended < flood->submitted)
		flood_take_one(flood);
	check_ok(p2prma_flush(flood->queue, 0));
	check_eq(p2prma_queue_poll(flood->queue, &extra, 1, 0), 0);
	check_eq(target_signal(flood->bystander), flood->submitted / 8);
}

/* Connects, and leaves the queue full. */
static struct flood flood_start(struct rig *rig)
{
	struct flood flood = {
		.queue = rig->queue,
		.victim = open_victim(rig),
		.bystander = target_open_in(peer_spawn(ASLEEP, NULL), REGISTERED, 8, READ_WRITE, rig->context),
		.source = pattern(LENGTH, 1),
		.destination = scratch(LENGTH),
		.ends = scratch(FLOOD_MAX),
	};

	signal(SIGPIPE, SIG_DFL);
	check_ok(p2prma_remote_connect(rig->queue, flood.victim->remote, PATIENCE_MS, NULL));
	check_ok(p2prma_remote_connect(rig->queue, flood.bystander->remote, PATIENCE_MS, NULL));
	flood_fill(&flood);
	return flood;
}

static void expect_flood_to_fail_promptly(struct flood *flood)
{
	int64_t start = now_ms();

	/* What went direct had succeeded already. */
	while (!flood->failed) {
		while (flood->submitted - flood->ended < 16)
			check(flood_submit(flood));
		flood_take_one(flood);
	}
	flood_drain(flood);
	check_le(now_ms() - start, allowance_ms(NOTICED_MS));
}

Scenario(owners, killed_with_a_full_queue, ANY_MEMORY)
{
	struct flood flood = flood_start(rig);

	peer_kill(rig->owner);
	expect_flood_to_fail_promptly(&flood);
}

static void fork_and_linger(struct peer *self, void *argument)
{
	const int *pipe_ends = argument;
	char byte;

	if (fork())
		return;
	close(pipe_ends[1]);
	_exit(read(pipe_ends[0], &byte, 1) != 0);
}

Scenario(owners, killed_while_a_forked_child_lives_on, BOTH_MEMORIES)
{
	int until_the_test_ends[2];

	check_ok(pipe2(until_the_test_ends, O_CLOEXEC));
	rig->owner = peer_spawn(ASLEEP, NULL);
	struct flood flood = flood_start(rig);
	peer_call(rig->owner, fork_and_linger, &until_the_test_ends);
	peer_kill(rig->owner);
	expect_flood_to_fail_promptly(&flood);
}

/* The program that the owner execs. Whenever it is asked, it says whether its memory has been written. */
__attribute__((constructor)) static void be_the_successor(void)
{
	static const char zeros[LENGTH];
	const char *number = getenv(SUCCESSOR_SOCKET);

	if (!number)
		return;
	int socket = (int)strtol(number, NULL, 10);
	void *memory = map_fixed();
	for (bool written = false; memory == FIXED_ADDRESS && read(socket, &written, 1) == 1;) {
		written = memcmp(memory, zeros, LENGTH);
		send(socket, &written, 1, MSG_NOSIGNAL);
	}
	_exit(1);
}

static void exec_successor(struct peer *self, void *unused)
{
	char number[16];

	require_build_folder();
	snprintf(number, sizeof(number), "%d", dup(self->socket));
	setenv(SUCCESSOR_SOCKET, number, 1);
	execl("/proc/self/exe", "successor", NULL);
	fail("cannot exec: %m");
}

static bool successor_was_written(struct peer *successor)
{
	bool written = true;

	check_eq(send(successor->socket, &written, 1, MSG_NOSIGNAL), 1);
	peer_finish(successor, &written);
	return written;
}

Scenario(owners, execs_with_a_full_queue, BOTH_MEMORIES)
{
	struct flood flood = flood_start(rig);

	peer_start(rig->owner, exec_successor, &(char){0});
	expect_flood_to_fail_promptly(&flood);
	peer_kill(rig->owner);
}

Scenario(owners, execs_and_no_byte_reaches_its_successor, REGISTERED)
{
	struct flood flood = flood_start(rig);

	flood_drain(&flood);
	peer_start(rig->owner, exec_successor, &(char){0});
	check(!successor_was_written(rig->owner));
	flood_fill(&flood);
	expect_flood_to_fail_promptly(&flood);
	check(!successor_was_written(rig->owner));
	peer_kill(rig->owner);
}

static void end_main_thread(struct peer *self, void *unused)
{
	pthread_exit(NULL);
}

static bool is_zombie(pid_t pid)
{
	char path[32], line[512];

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	FILE *file = fopen(path, "re");
	check(file && fgets(line, sizeof(line), file));
	fclose(file);
	return strrchr(line, ')')[2] == 'Z';
}

/* The process lives on in its other threads, and so do its regions. */
Scenario(owners, loses_its_main_thread_with_a_full_queue, BOTH_MEMORIES)
{
	struct target *untouched = target_open(rig, LENGTH, READ_WRITE);
	struct flood flood = flood_start(rig);

	peer_start(rig->owner, end_main_thread, &(char){0});
	check_soon(is_zombie(rig->owner->pid));
	flood_drain(&flood);
	flood_fill(&flood);
	flood_drain(&flood);
	check_eq(flood.failed, 0);

	p2prma_queue *newcomer = queue_open(rig->context);
	check_ok(outcome(newcomer, p2prma_fetch_add(newcomer, untouched->remote, 0, 1, NULL)));
	check_ok(outcome(newcomer, p2prma_put(newcomer, untouched->remote, 0, flood.source, LENGTH)));
	check_ok(outcome(newcomer, p2prma_get(newcomer, untouched->remote, 0, flood.destination, LENGTH)));
	check_bytes(flood.destination, flood.source, LENGTH);

	flood_fill(&flood);
	peer_kill(rig->owner);
	expect_flood_to_fail_promptly(&flood);
}

/* Its host still answers, so the timeout does not apply, even once every buffer on the way is full. */
Standalone(owners, stopped_for_longer_than_the_timeout)
{
	struct rig rig = {.memory = REGISTERED, .owner = peer_spawn(ASLEEP, "timeout=1")};
	p2prma_completion completion;

	rig.context = context_open("timeout=1");
	rig.queue = queue_open(rig.context);
	struct flood flood = flood_start(&rig);
	flood_drain(&flood);
	peer_stop(rig.owner);
	p2prma_queue *other = queue_open(rig.context);
	flood_fill(&flood);
	for (int timeout_ms = 0; timeout_ms <= 2000; timeout_ms += 2000) {
		int64_t start = now_ms();

		check_error(p2prma_flush(rig.queue, timeout_ms), ETIMEDOUT);
		check_le(timeout_ms, now_ms() - start);
		check_le(now_ms() - start, timeout_ms + allowance_ms(NOTICED_MS));
		/* A first connection is the exception: nothing tells a stopped owner from a stranger. */
		if (!timeout_ms)
			check_ok(p2prma_put(other, flood.victim->remote, 0, "x", 1));
	}
	check_eq(p2prma_queue_poll(other, &completion, 1, PATIENCE_MS), 1);
	check_eq(completion.status, -EHOSTUNREACH);
	peer_resume(rig.owner);
	flood_drain(&flood);
	check_eq(flood.failed, 0);
	check_ok(outcome(other, p2prma_put(other, flood.victim->remote, 0, "x", 1)));
	check_ok(p2prma_context_close(rig.context));
}

/* The origin is resumed first, and gets no answer for more than another timeout. It has no second address to try. */
Standalone(owners, stopped_with_the_whole_job_while_it_connects)
{
	char options[64];
	int64_t timeout_ms = allowance_ms(2000);

	snprintf(options, sizeof(options), "paths=%s,tcp timeout=%jd %s", test_path(), (intmax_t)timeout_ms / 1000,
		 on_path("verbs") ? "" : "interface=127.0.0.1");
	struct peer *origin = peer_spawn(ASLEEP, options), *owner = peer_spawn(ASLEEP, options);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = 8};

	peer_stop(owner);
	peer_call(origin, start_attempt, &attempt);
	peer_stop(origin);
	sleep_ms(timeout_ms + 500);
	peer_resume(origin);
	sleep_ms(timeout_ms + 700);
	peer_resume(owner);
	expect_attempt(origin, &attempt, 0);
	check_contains(attempt.path, test_path());
	check_eq(target_signal(target), 2);
}

static bool stop_before_hello;

/* Takes the place of the C library's. A hello is the first thing that an origin sends with it. */
ssize_t send(int fd, const void *bytes, size_t length, int flags)
{
	if (stop_before_hello && length > 3 && !memcmp(bytes, "p2i", 3)) {
		stop_before_hello = false;
		raise(SIGSTOP);
	}
	return sendto(fd, bytes, length, flags, NULL, 0);
}

static void attempt_and_stop(struct peer *self, void *attempt)
{
	stop_before_hello = true;
	run_attempt(self, attempt);
}

/* On verbs the hello is part of the request to connect. */
StandaloneIf(owners, drops_an_origin_that_is_stopped_before_its_hello, !on_path("verbs"))
{
	int log = log_open();
	struct peer *origin = peer_spawn(ASLEEP, on_path("shm") ? "paths=shm,tcp interface=127.0.0.1" : NULL);
	struct peer *owner =
		peer_spawn_prepared(ASLEEP, "paths=shm,tcp interface=127.0.0.1 timeout=1 log=debug", log_to, &log);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = 8};

	peer_start(origin, attempt_and_stop, &attempt);
	check_soon(lseek(log, 0, SEEK_END) > 0);
	expect_logged(log, "dropped a caller", 1);
	peer_resume(origin);
	peer_finish(origin, &attempt);
	check_ok(attempt.status);
	check_contains(attempt.path, test_path());
}

/* Its service thread gets the same id as its predecessor's too. */
static struct target *start_with_pid_100(struct rig *rig)
{
	if (!write_file("/proc/sys/kernel/ns_last_pid", "99"))
		skip("the kernel does not let the test choose a pid");
	rig->owner = peer_spawn(ASLEEP, "port=7471");
	check_eq(rig->owner->pid, 100);
	return open_victim(rig);
}

Standalone(owners, restarts_with_the_same_port_address_and_pid)
{
	become_pid_1(0);
	if (!on_path("verbs"))
		isolate_network();
	struct rig rig = {.memory = REGISTERED, .context = context_open(NULL)};
	p2prma_queue *queues[] = {queue_open(rig.context), queue_open(rig.context)};
	void *source = pattern(LENGTH, 1), *zeros = scratch(LENGTH);

	struct target *old = start_with_pid_100(&rig);
	check_ok(outcome(queues[0], p2prma_put(queues[0], old->remote, 0, source, LENGTH)));
	peer_kill(rig.owner);
	struct target *new = start_with_pid_100(&rig);
	for (size_t i = 0; i < COUNT_OF(queues); i++) {
		int status = outcome(queues[i], p2prma_put_signal(queues[i], old->remote, 0, source, LENGTH, 1));

		check(status == -EHOSTUNREACH || (i == 0 && status == -ECONNRESET));
		check_ok(outcome(queues[i], p2prma_put(queues[i], new->remote, 0, zeros, 1)));
		check_error(outcome(queues[i], p2prma_get(queues[i], old->remote, 0, source, 8)), EHOSTUNREACH);
	}
	target_expect(new, 0, zeros, LENGTH);
	check_eq(target_signal(new), 0);
	check_ok(p2prma_context_close(rig.context));
}

/* On verbs each stale operation costs the queue pair, with everything that was posted behind it. */
Scenario(owners, a_stale_handle_fails_alone, BOTH_MEMORIES)
{
	enum { ROUNDS = 6, PIECE = 5000 };
	struct target *live = target_open(rig, 8 + ROUNDS * PIECE, READ_WRITE), *stale[ROUNDS];
	unsigned char *source = pattern(ROUNDS * PIECE, 1), *sink = scratch(PIECE);
	uint64_t one = 1;
	int to_succeed, to_fail;

	for (size_t i = 0; i < ROUNDS; i++)
		stale[i] = target_open(rig, PIECE, READ_WRITE);
	check_ok(p2prma_remote_connect(rig->queue, live->remote, PATIENCE_MS, NULL));
	for (size_t i = 0; i < ROUNDS; i++)
		check_ok(target_release(stale[i]));
	for (size_t i = 0; i < ROUNDS; i++) {
		p2prma_op ops[] = {
			{P2PRMA_ADD, P2PRMA_U64, live->remote, 0, 1, &one, .cookie = &to_succeed},
			{i % 2 ? P2PRMA_GET : P2PRMA_PUT, 0, stale[i]->remote, 0, i < 2 ? 8 : PIECE, sink,
			 .cookie = &to_fail},
			{P2PRMA_PUT, 0, live->remote, 8 + i * PIECE, PIECE, source + i * PIECE, .signal_add = 1,
			 .cookie = &to_succeed},
		};

		check_eq(p2prma_submit(rig->queue, ops, COUNT_OF(ops)), COUNT_OF(ops));
	}
	for (size_t i = 0; i < 3 * ROUNDS; i++) {
		p2prma_completion completion = next_completion(rig->queue);

		check_eq(completion.status, completion.cookie == &to_fail ? -ESTALE : 0);
	}
	target_expect(live, 0, &(uint64_t){ROUNDS}, 8);
	target_expect(live, 8, source, ROUNDS * PIECE);
	check_eq(target_signal(live), ROUNDS);
}
