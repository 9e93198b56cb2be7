/* SPDX-License-Identifier: BSD-3-Clause */
/* Processes with too few descriptors, or very many. Each shortage is tried at every point where it could strike. */
#include "failures.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <unistd.h>

#define LIMIT 128
#define SPARE_MAX 32
#define REMEDY "ulimit -n"

static int hoard[2 * FD_SETSIZE];
static size_t hoarded;

static void set_limit(rlim_t count)
{
	struct rlimit limit;

	check_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = count;
	if (setrlimit(RLIMIT_NOFILE, &limit))
		skip("the hard limit on descriptors is too low");
}

static void give_back(size_t count)
{
	while (count-- && hoarded)
		close(hoard[--hoarded]);
}

static void leave_only(size_t spare, rlim_t limit)
{
	set_limit(limit);
	while ((hoard[hoarded] = dup(STDOUT_FILENO)) >= 0)
		hoarded++;
	give_back(spare);
}

static void expect_shortage(int status, size_t spare)
{
	if (status != -EMFILE || !strstr(p2prma_last_error(), REMEDY))
		fail("with %zu descriptors to spare: %d, %s", spare, status, p2prma_last_error());
}

Standalone(descriptors, too_few_to_open_a_context)
{
	p2prma_context *context;
	char options[64];

	/* This skips the test if there is no device, and leaves this process's RDMA libraries unused. */
	struct peer *origin = peer_spawn(ASLEEP, NULL);
	struct target mine = {.memory = REGISTERED, .length = 8, .rights = READ_WRITE};
	size_t before = open_descriptors(), spare = 0;

	snprintf(options, sizeof(options), "paths=%s %s", test_path(), on_path("verbs") ? "" : "interface=lo");
	for (;; spare++) {
		check_le(spare, SPARE_MAX);
		leave_only(spare, LIMIT);
		int status = p2prma_context_open(options, &context);
		give_back(hoarded);
		if (!status)
			break;
		expect_shortage(status, spare);
		/* librdmacm keeps a device's descriptors from its first use. */
		check_le(open_descriptors(), before + (on_path("verbs") ? 2 : 0));
	}
	check(spare > 0);
	target_create(context, &mine);
	expect_attempt(origin, &(struct attempt){.handle = mine.handle, .length = 8}, 0);
	check_ok(p2prma_context_close(context));
}

/* On verbs they take none. */
static bool connections_take_descriptors(void)
{
	return !on_path("verbs");
}

Scenario(descriptors, too_few_at_the_origin, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	size_t before = open_descriptors(), spare = 0;

	for (;; spare++) {
		check_le(spare, SPARE_MAX);
		leave_only(spare, LIMIT);
		int status = outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, "x", 1, 1));
		give_back(hoarded);
		if (!status)
			break;
		expect_shortage(status, spare);
		check_eq(open_descriptors(), before);
	}
	check_eq(spare > 0, connections_take_descriptors());
	check_eq(target_signal(target), 1);

	leave_only(0, LIMIT);
	expect_shortage(p2prma_queue_fd(rig->queue), 0);
	expect_shortage(p2prma_notice_fd(rig->context), 0);
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 1, "y", 1)));
	give_back(hoarded);
	check(p2prma_queue_fd(rig->queue) >= 0 && p2prma_notice_fd(rig->context) >= 0);
	target_expect(target, 0, "xy", 2);
}

static void run_short(struct peer *self, void *spare)
{
	leave_only(*(size_t *)spare, LIMIT);
}

static void recover(struct peer *self, void *unused)
{
	give_back(hoarded);
}

/* A new origin waits or is turned away, while those already connected go on. The owner says why, once. */
Scenario(descriptors, too_few_at_the_owner, 0)
{
	int status = -1;

	for (size_t spare = 0; status; spare++) {
		int log = log_open();
		struct peer *owner = peer_spawn_prepared(ASLEEP, NULL, log_to, &log);
		struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, rig->context);
		p2prma_queue *late = queue_open(rig->context);

		check_le(spare, SPARE_MAX);
		check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, target->remote, 0, 1, NULL)));
		peer_call(owner, run_short, &spare);
		for (int tries = 0; tries < 2; tries++) {
			status = p2prma_remote_connect(late, target->remote, (int)allowance_ms(100), NULL);
			check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, target->remote, 0, 1, NULL)));
		}
		check(status == -ETIMEDOUT || status == -EHOSTUNREACH ||
		      (!status && (spare > 0) == connections_take_descriptors()));
		if (status)
			expect_logged(log, REMEDY, 1);
		peer_call(owner, recover, &spare);
		check_ok(outcome(late, p2prma_fetch_add(late, target->remote, 0, 1, NULL)));
		target_expect(target, 0, &(uint64_t){4}, 8);
		close(log);
	}
}

Standalone(descriptors, all_are_above_1024)
{
	leave_only(0, FD_SETSIZE);
	set_limit(2 * FD_SETSIZE);
	struct peer *one = peer_spawn(ASLEEP, NULL), *other = peer_spawn(POLLING, NULL);

	check(one->socket >= FD_SETSIZE);
	exchange(one, other, test_path());
	exchange(other, one, test_path());
}

static const char *with_a_slower_path(void)
{
	return on_path("shm") ? "paths=shm,tcp interface=lo" : "paths=verbs,tcp";
}

/* The origin waits out the owner's shortage, and then has the path under test. */
static void expect_to_wait(struct peer *owner, peer_function *cause, size_t amount, bool must_wait)
{
	struct peer *origin = peer_spawn(ASLEEP, with_a_slower_path());
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = 8};

	peer_call(owner, cause, &amount);
	peer_start(origin, run_attempt, &attempt);
	sleep_ms(allowance_ms(300));
	check(!must_wait || !target_signal(target));
	peer_call(owner, recover, &amount);
	peer_finish(origin, &attempt);
	check_ok(attempt.status);
	check_contains(attempt.path, test_path());
	check_eq(peer_counter(owner, "connections.accepted"), 1);
}

static struct peer *quiet_owner(void)
{
	return peer_spawn_prepared(ASLEEP, with_a_slower_path(), log_to, &(int){log_open()});
}

StandaloneIf(descriptors, too_few_at_the_owner_choose_no_slower_path, !on_path("tcp"))
{
	for (size_t spare = 0; spare <= 2; spare++)
		expect_to_wait(quiet_owner(), run_short, spare, spare < 2 && connections_take_descriptors());
}

/* They count against the limit of each of this user's processes, for as long as the hoard is kept. */
static void leave_in_flight(struct peer *self, void *count)
{
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
	struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = sizeof(control)};

	*CMSG_FIRSTHDR(&message) =
		(struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
	*(int *)CMSG_DATA(CMSG_FIRSTHDR(&message)) = log_open();
	check_ok(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, hoard));
	hoarded = 2;
	for (size_t sent = 0; sent < *(size_t *)count; sent += sendmsg(hoard[0], &message, 0) > 0)
		sleep_ms(0); /* Other tests may have this user's allowance for now. */
	set_limit(*(size_t *)count - 1);
	if (sendmsg(hoard[0], &message, 0) > 0)
		skip("this user has no limit on descriptors in flight");
	check_eq(errno, ETOOMANYREFS);
}

StandaloneIf(descriptors, too_many_in_flight_choose_no_slower_path, on_path("shm"))
{
	expect_to_wait(quiet_owner(), leave_in_flight, 64, true);
}

#define RANKS 48

struct rank {
	p2prma_handle handles[RANKS];
};

static void signal_every_rank(struct peer *self, void *argument)
{
	struct rank *rank = argument;

	for (size_t i = 0; i < RANKS; i++)
		check_ok(p2prma_put_signal(self->queue, remote_import(self->context, &rank->handles[i]), 0, "x", 1, 1));
}

/* Nobody polls, so it is all left to the service threads. */
StandaloneIf(descriptors, every_pair_of_many_ranks_uses_shm, on_path("shm"))
{
	struct target *targets[RANKS];
	struct rank rank;

	set_limit(5 * RANKS);
	for (size_t i = 0; i < RANKS; i++) {
		targets[i] = target_open_in(peer_spawn(ASLEEP, with_a_slower_path()), ALLOCATED, 8, READ_WRITE, NULL);
		rank.handles[i] = targets[i]->handle;
	}
	for (size_t i = 0; i < RANKS; i++)
		peer_start(targets[i]->owner, signal_every_rank, &rank);
	for (size_t i = 0; i < RANKS; i++)
		peer_finish(targets[i]->owner, &rank);
	for (size_t i = 0; i < RANKS; i++)
		target_await_signal(targets[i], RANKS);
	for (size_t i = 0; i < RANKS; i++) {
		check_eq(peer_counter(targets[i]->owner, "connections.accepted"), RANKS);
		check_eq(peer_counter(targets[i]->owner, "tcp.served.operations"), 0);
	}
}

static atomic_bool printing;
static pthread_t printer;
static int sink;

/* If one of the three is the library's even for a moment, this soon gets another answer. */
static void *print_to_nowhere(void *unused)
{
	while (atomic_load(&printing))
		for (int fd = 0; fd <= STDERR_FILENO; fd++)
			check(write(fd, "progress", 8) < 0 && errno == EBADF && read(fd, &(char){0}, 1) < 0 &&
			      errno == EBADF);
	return NULL;
}

static void close_stdio(void *unused)
{
	sink = log_open();
	check_ok(close_range(0, STDERR_FILENO, 0));
	printing = true;
	check_ok(pthread_create(&printer, NULL, print_to_nowhere, NULL));
}

static void use_stdio_again(struct peer *self, void *unused)
{
	printing = false;
	check_ok(pthread_join(printer, NULL));
	check(p2prma_queue_fd(self->queue) > STDERR_FILENO && p2prma_notice_fd(self->context) > STDERR_FILENO);
	for (int fd = 0; fd <= STDERR_FILENO; fd++) {
		/* The service thread may have them reserved for a moment. */
		check_soon(fcntl(fd, F_GETFD) < 0);
	}
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		check_eq(dup2(sink, fd), fd);
}

static void connect_often(struct peer *self, void *handle)
{
	p2prma_remote *remote = remote_import(self->context, handle);

	for (size_t i = 0; i < scaled(100); i++) {
		p2prma_queue *queue = queue_open(self->context);

		check_ok(p2prma_remote_connect(queue, remote, PATIENCE_MS, NULL));
		check_ok(p2prma_queue_close(queue));
	}
	p2prma_remote_release(remote);
}

Standalone(descriptors, none_is_0_1_or_2_even_while_those_are_closed)
{
	struct peer *origin = peer_spawn_prepared(ASLEEP, "log=debug", close_stdio, NULL);
	struct peer *owner = peer_spawn_prepared(ASLEEP, "log=debug", close_stdio, NULL);
	struct target *target = target_open_in(owner, ALLOCATED, EXCHANGE_LENGTH, READ_WRITE, NULL);

	exchange_with(origin, target, test_path());
	peer_call(origin, connect_often, &target->handle);
	peer_call(origin, use_stdio_again, &(int){0});
	peer_call(owner, use_stdio_again, &(int){0});
	exchange_with(origin, target, test_path());
	exchange(owner, origin, test_path());
}
