/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Hosts that take an RDMA device or Yama. Soft-RoCE works only in the first network namespace and Yama is set for the
 * whole machine, so the tests that change either run only in the throwaway guest of tools/rxe-vm.
 */
#include "failures.h"

#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#define USER 60001
#define YAMA "/proc/sys/kernel/yama/ptrace_scope"

static void describe(struct peer *self, void *text)
{
	check(p2prma_context_describe(self->context, text, 2048) > 0);
}

static bool description_has(struct peer *peer, const char *words)
{
	char text[2048] = "";

	peer_call(peer, describe, &text);
	return strstr(text, words);
}

static void require_guest(void)
{
	struct peer *peer = peer_spawn(ASLEEP, NULL);

	if (geteuid() || !description_has(peer, "device rxe0") || !description_has(peer, "rdma0 192.0.2.1,"))
		skip("it changes the machine, so it runs only in tools/rxe-vm");
	peer_quit(peer);
}

static void limit_locked_memory(void *log)
{
	log_to(log);
	if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, 64 * KIB}))
		skip("RLIMIT_MEMLOCK is already below 64 KiB");
	if (!geteuid())
		become_user(USER);
}

Standalone(guest, an_unprivileged_user_may_lock_only_64_kib)
{
	int logs[] = {log_open(), log_open()};
	struct peer *one = peer_spawn_prepared(ASLEEP, NULL, limit_locked_memory, &logs[0]);
	struct peer *other = peer_spawn_prepared(ASLEEP, NULL, limit_locked_memory, &logs[1]);

	/* Small regions take all that can be pinned before the first connection is made. */
	for (int i = 0; i < 16; i++)
		target_open_in(other, REGISTERED, 8, READ_WRITE, NULL);
	exchange(one, other, "verbs");
	exchange(other, one, "verbs");
	expect_logged(logs[0], "RLIMIT_MEMLOCK (ulimit -l)", 1);
	expect_logged(logs[1], "RLIMIT_MEMLOCK (ulimit -l)", 1);
}

static void lose_privileges(void *unused)
{
	become_user(USER);
}

static void use_yama_1(void)
{
	require_guest();
	check(write_file(YAMA, "1"));
	struct peer *one = peer_spawn_prepared(ASLEEP, "paths=shm", lose_privileges, NULL);
	struct peer *other = peer_spawn_prepared(ASLEEP, "paths=shm", lose_privileges, NULL);

	check(description_has(one, "Yama: ptrace_scope 1"));
	exchange(one, other, "shm");
	exchange(other, one, "shm");
	check(peer_counter(one, "shm.served.bytes") >= EXCHANGE_LENGTH);
	check(peer_counter(one, "shm.mapped.bytes") >= EXCHANGE_LENGTH);
}

static void reset_yama(void)
{
	check(write_file(YAMA, "0"));
}

Restoring(guest, yama_keeps_siblings_apart, reset_yama)
{
	use_yama_1();
}

/* Two more devices, joined by a wire. Their addresses are both local, so the kernel has to be told to use it. */
static void add_wire(bool more_addresses)
{
	require_guest();
	run_command("ip link add name wire1 address 02:00:00:00:00:01 mtu 9000 type veth "
		    "peer name wire2 address 02:00:00:00:00:02 mtu 9000");
	for (int end = 1; end <= 2; end++) {
		char setting[64];

		snprintf(setting, sizeof(setting), "/proc/sys/net/ipv4/conf/wire%d/accept_local", end);
		check(write_file(setting, "1"));
		run_command("ip link set wire%d up", end);
		if (more_addresses) {
			run_command("ip address add 10.%d.0.1/24 dev wire%d", end, end);
			run_command("ip address add 2001:db8:%d::1/64 dev wire%d nodad", end, end);
		}
		run_command("ip address add 198.51.100.%d/24 dev wire%d", end, end);
		run_command("ip neighbour add 198.51.100.%d lladdr 02:00:00:00:00:0%d dev wire%d", 3 - end, 3 - end,
			    end);
		run_command("rdma link add rxe%d type rxe netdev wire%d", end, end);
	}
}

static void remove_wire(void)
{
	run_command("rdma link delete rxe1");
	run_command("rdma link delete rxe2");
	run_command("ip link delete wire1");
}

static void lose_packets(int percent)
{
	for (int end = 1; end <= 2; end++)
		run_command("tc qdisc replace dev wire%d root netem loss %d%%", end, percent);
}

static void cut(bool broken)
{
	lose_packets(broken ? 100 : 0);
}

static void partition_the_wire(void)
{
	add_wire(false);
	struct peer *origin = peer_spawn(ASLEEP, "interface=wire1 " SHORT_TIMEOUT);

	expect_partition_and_healing(origin, peer_spawn(ASLEEP, "interface=wire2 " SHORT_TIMEOUT), cut);
}

Restoring(guest, a_long_partition_is_reported_and_heals, remove_wire)
{
	partition_the_wire();
}

static void use_a_lossy_wire(void)
{
	add_wire(false);
	struct peer *origin = peer_spawn(ASLEEP, "interface=wire1 timeout=4");
	struct peer *owner = peer_spawn(ASLEEP, "interface=wire2 timeout=4");
	struct target *target = target_open_in(owner, REGISTERED, EXCHANGE_LENGTH, READ_WRITE, NULL);

	exchange_with(origin, target, "verbs");
	lose_packets(2);
	exchange_with(origin, target, "verbs");
	exchange_with(origin, target, "verbs");
	check_eq(peer_counter(origin, "connections.made"), 1);
}

Restoring(guest, lost_packets_lose_no_data, remove_wire)
{
	use_a_lossy_wire();
}

/* The network that the two have in common is the first of neither. */
static void use_several_addresses(void)
{
	add_wire(true);
	struct peer *one = peer_spawn(ASLEEP, "interface=wire1"), *other = peer_spawn(ASLEEP, "interface=wire2");

	check(description_has(one, "10.1.0.1, RDMA") && description_has(one, "198.51.100.1, RDMA"));
	exchange(one, other, "verbs");
	exchange(other, one, "verbs");
}

Restoring(guest, an_interface_has_several_addresses, remove_wire)
{
	use_several_addresses();
}

Restoring(guest, an_rdma_device_gets_another_address, remove_wire)
{
	add_wire(false);
	struct peer *owner = peer_spawn(ASLEEP, "interface=wire1");

	run_command("ip address del 198.51.100.1/24 dev wire1");
	run_command("ip address add 198.51.100.3/24 dev wire1");
	run_command("ip neighbour replace 198.51.100.3 lladdr 02:00:00:00:00:01 dev wire2");
	run_command("ip neighbour replace 198.51.100.2 lladdr 02:00:00:00:00:02 dev wire1");
	check_soon(description_has(owner, "198.51.100.3, RDMA, in handles"));
	exchange(peer_spawn(ASLEEP, "interface=wire2"), owner, "verbs");
}
