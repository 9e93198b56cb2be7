/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Several devices, in tools/rxe-vm with RXE_VM_NETWORKS='rxe rxe rxe+rxe': rxe0 and rxe1 are on networks of their own,
 * and a cable joins rxe2 and rxe3. The tests change the machine, so they run one at a time and nowhere else.
 */
#include "failures.h"
#include "quirks.h"

#include <sys/stat.h>
#include <unistd.h>

static void describe(struct peer *self, void *text)
{
	check(p2prma_context_describe(self->context, text, 2048) > 0);
}

static const char *description(struct peer *peer)
{
	static char text[2048];

	peer_call(peer, describe, &text);
	return text;
}

static void require_guest(void)
{
	struct peer *peer = peer_spawn(ASLEEP, nullptr);

	if (geteuid() || !strstr(description(peer), "rdma3 198.18.2.2, RDMA"))
		skip("it runs only in tools/rxe-vm, with four devices");
	peer_quit(peer);
}

static void name_device(struct peer *self, void *name)
{
	snprintf(name, 16, "%s", quirks.device);
}

static void expect_device(struct peer *peer, const char *expected)
{
	char name[16] = "";

	peer_call(peer, name_device, &name);
	check_contains(name, expected);
}

Standalone(devices, an_origin_uses_the_one_that_has_a_route)
{
	require_guest();
	struct peer *origin = peer_spawn(ASLEEP, "device=rxe0,rxe1");

	exchange(origin, peer_spawn(ASLEEP, "device=rxe1"), "verbs");
	expect_device(origin, "rxe1");
	check_contains(description(origin), "device rxe0 (the device option names it; for other routes rxe1)");
	p2prma_context *context;
	check_error(p2prma_context_open("paths=verbs device=mlx5_9", &context), ENODEV);
	check_contains(p2prma_last_error(), "mlx5_9");
}

static void count_registrations(struct peer *self, void *count)
{
	*(unsigned *)count = quirks.registrations;
}

Standalone(devices, an_owner_is_reached_through_any_and_one_sided_after_the_first_use)
{
	require_guest();
	struct peer *owner = peer_spawn(ASLEEP, "device=rxe0,rxe1");
	p2prma_context *context = context_open("device=rxe1");
	p2prma_queue *queues[] = {queue_open(context), queue_open(context)};
	struct target *target = target_open_in(owner, REGISTERED, 64 * KIB, READ_WRITE, context);
	unsigned char *source = pattern(64 * KIB, 1);
	unsigned before = 0, after = 0;

	for (size_t i = 0; i < 2; i++)
		check_ok(p2prma_remote_connect(queues[i], target->remote, PATIENCE_MS, nullptr));
	peer_call(owner, count_registrations, &before);
	for (size_t i = 0; i < 2; i++)
		check_ok(outcome(queues[i], p2prma_put_signal(queues[i], target->remote, 0, "x", 1, 1)));
	peer_call(owner, count_registrations, &after);
	check_eq(after - before, 1);
	peer_stop(owner);
	for (size_t at = 0; at < 64; at += 8)
		check_ok(p2prma_put(queues[0], target->remote, at, source + at, 8));
	check_ok(outcome(queues[0], p2prma_put_signal(queues[0], target->remote, 64, source + 64, 64 * KIB - 64, 1)));
	peer_resume(owner);
	target_expect(target, 0, source, 64 * KIB);
	check_eq(target_signal(target), 3);
	check_eq(peer_counter(owner, "requests.served"), 0);

	struct target *unused = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);
	check_ok(target_release(target));
	check_ok(target_release(unused));
	check_error(outcome(queues[0], p2prma_put(queues[0], target->remote, 0, "x", 1)), ESTALE);
	check_error(outcome(queues[0], p2prma_put(queues[0], unused->remote, 0, "x", 1)), ESTALE);
	check_ok(p2prma_context_close(context));
}

static void place_device(const char *name, int node)
{
	char path[128];

	run_command("mkdir -p %s/%s/device", quirks.sysfs, name);
	snprintf(path, sizeof(path), "%s/%s/device/numa_node", quirks.sysfs, name);
	run_command("touch %s", path);
	check(write_file(path, "%d\n", node));
}

Standalone(devices, the_nearest_are_preferred_and_ranks_take_turns_among_them)
{
	require_guest();
	quirks.sysfs = mkdtemp((char[]){"/tmp/sysfs-XXXXXX"});
	place_device("rxe0", 1);
	place_device("rxe1", 0);
	place_device("rxe2", 1);
	place_device("rxe3", 0);
	struct peer *owner = peer_spawn(ASLEEP, "device=rxe0,rxe1,rxe2,rxe3");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, nullptr);

	for (int rank = 0; rank < 3; rank++) {
		struct peer *origin = peer_spawn(ASLEEP, nullptr);

		check_contains(description(origin), rank % 2 ? "device rxe3 (one of 2 equally near to NUMA node 0"
							     : "device rxe1 (one of 2 equally near to NUMA node 0");
		expect_attempt(origin, &(struct attempt){.handle = target->handle, .length = 8}, 0);
		expect_device(origin, rank % 2 ? "rxe3" : "rxe1");
	}
	check_contains(description(peer_spawn(ASLEEP, "interface=rdma0,rdma1")),
		       "device rxe1 (the nearest to NUMA node 0");
}

static void cut(bool broken)
{
	for (int end = 2; end <= 3; end++)
		run_command("tc qdisc replace dev rdma%d root netem loss %d%%", end, broken ? 100 : 0);
}

static void mend(void)
{
	run_command("ip link set rdma1 carrier on");
	cut(false);
}

/* With this timeout the NIC gives up after 1.9 s. */
Restoring(cable, a_partition_that_outlasts_the_nics_retries_only_delays, mend)
{
	require_guest();
	struct peer *origin = peer_spawn(ASLEEP, "device=rxe2 timeout=4");
	struct peer *owner = peer_spawn(ASLEEP, "device=rxe3 timeout=4");
	struct target *target = target_open_in(owner, REGISTERED, 64 * KIB, READ_WRITE, nullptr);
	struct attempt attempt = {.handle = target->handle, .length = target->length};

	expect_attempt(origin, &attempt, 0);
	cut(true);
	peer_start(origin, run_attempt, &attempt);
	sleep_ms(2300);
	cut(false);
	peer_finish(origin, &attempt);
	check_ok(attempt.status);
	check_eq(target_signal(target), 2);
	check_eq(peer_counter(origin, "connections.made"), 1);
}

/* Only RDMA crosses the cable: TCP between two addresses of one host does not. */
Restoring(cable, a_silent_address_falls_to_tcp_without_the_timeout_and_returns_to_verbs, mend)
{
	require_guest();
	struct peer *origin = peer_spawn(ASLEEP, "paths=verbs,tcp device=rxe2 timeout=3600 log=off");
	struct peer *owner = peer_spawn(ASLEEP, "paths=verbs,tcp device=rxe3 departures=on");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, nullptr);
	struct attempt attempt = {.handle = target->handle, .length = target->length};
	uint64_t signals = 1;

	cut(true);
	expect_attempt(origin, &attempt, 0);
	check_contains(attempt.path, "tcp");
	fprintf(stderr, "the first operation took %jd ms\n", (intmax_t)attempt.elapsed_ms);
	cut(false);
	check_soon((expect_attempt(origin, &attempt, 0), signals++, !strcmp(attempt.path, "verbs")));
	check_eq(target_signal(target), signals);
	check_eq(peer_receive(owner, &(p2prma_notice){}, 150), 0);
}

static void start_atomic(struct peer *self, void *argument)
{
	struct attempt *attempt = argument;

	check_ok(p2prma_fetch_add(self->queue, attempt->remote, 0, 0, nullptr));
}

/* By its carrier, since a Soft-RoCE device whose interface has been set down never connects again. */
Restoring(cable, a_port_that_goes_down_is_named_and_works_again, mend)
{
	require_guest();
	struct peer *origin = peer_spawn(ASLEEP, "device=rxe1"), *owner = peer_spawn(ASLEEP, "device=rxe1");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, nullptr);
	struct attempt attempt = {.handle = target->handle, .length = target->length};

	run_command("ip link set rdma1 carrier on");
	expect_attempt(origin, &attempt, 0);
	peer_stop(owner);
	peer_call(origin, start_atomic, &attempt);
	peer_start(origin, run_attempt, &attempt);
	run_command("ip link set rdma1 carrier off");
	peer_finish(origin, &attempt);
	check_eq(attempt.status, -ECONNRESET);
	check_contains(attempt.error, "port 1 of the RDMA device rxe1 went down");
	mend();
	peer_resume(owner);
	check_soon((peer_call(origin, run_attempt, &attempt), !attempt.status));
}
