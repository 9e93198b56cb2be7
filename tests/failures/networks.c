/* SPDX-License-Identifier: BSD-3-Clause */
/* Hosts are network namespaces. The test's own namespace holds the bridge between them, and drops their packets. */
#include "failures.h"

#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#define EVERY_PATH "paths=shm,tcp "

struct host {
	int number;
	bool ipv4, ipv6;
	/* Made before eth0, and so listed first. They lead nowhere, and have the same addresses on every host. */
	const char *bridges[5];
	/* Likewise, and it has the default route. No other host has its address, and what is sent there is lost. */
	bool private_network;
};

static void network_open(void)
{
	enter_namespaces(CLONE_NEWNET);
	run_command("ip link add name switch up type bridge mcast_snooping 0");
	run_command("nft add table bridge faults");
	run_command("nft add chain bridge faults forward { type filter hook forward priority 0 ; }");
}

static void add_bridge(const char *name, int network)
{
	run_command("ip link add name %s up type bridge", name);
	run_command("ip address add 172.%d.0.1/16 dev %s", network, name);
}

static void prepare_host(void *argument)
{
	const struct host *host = argument;

	enter_namespaces(CLONE_NEWNET | CLONE_NEWUTS);
	check_ok(sethostname("node", 4));
	run_command("ip link set lo up");
	for (int i = 0; host->bridges[i]; i++)
		add_bridge(host->bridges[i], 17 + i);
	if (host->private_network) {
		add_bridge("uplink", 30);
		run_command("ip route add default via 172.30.0.254");
	}
	run_command("ip link add name eth0 up type veth peer name port%d netns %d", host->number, getppid());
	if (host->ipv4) {
		run_command("ip address add 192.0.2.%d/24 dev eth0", host->number);
		run_command("ip route add default via 192.0.2.254 metric 1");
		run_command("ip neighbour add 192.0.2.254 lladdr 02:00:00:00:00:fe dev eth0");
	}
	if (host->ipv6)
		run_command("ip address add 2001:db8::%d/64 dev eth0 nodad", host->number);
}

/* The kernel may take a second to announce a carrier by itself, but announces any other change at once. */
static void announce_carrier(struct peer *self, void *unused)
{
	run_command("ip link set eth0 txqueuelen 999");
}

static struct peer *host_spawn(struct host host, const char *options)
{
	static int hosts;

	host.number = ++hosts;
	struct peer *peer = peer_spawn_prepared(ASLEEP, options, prepare_host, &host);
	run_command("ip link set port%d master switch up", host.number);
	peer_call(peer, announce_carrier, &host);
	return peer;
}

static void expect_connection(struct host first, struct host second, const char *options)
{
	network_open();
	struct peer *one = host_spawn(first, options), *other = host_spawn(second, options);

	exchange(one, other, "tcp");
	exchange(other, one, "tcp");
}

Standalone(networks, hosts_with_the_same_name_are_told_apart)
{
	expect_connection((struct host){.ipv4 = true}, (struct host){.ipv4 = true}, EVERY_PATH);
}

Standalone(networks, ipv6_only)
{
	expect_connection((struct host){.ipv6 = true}, (struct host){.ipv6 = true}, EVERY_PATH);
}

Standalone(networks, ipv6_only_meets_both_families_and_container_bridges)
{
	expect_connection((struct host){.ipv6 = true, .bridges = {"docker0"}},
			  (struct host){.ipv4 = true, .ipv6 = true, .bridges = {"docker0", "virbr0"}}, EVERY_PATH);
}

/* With one port for all, the shared address leads to a real listener: the origin's own. */
Standalone(networks, every_host_lists_the_same_container_bridges_first)
{
	struct host host = {.ipv4 = true, .bridges = {"docker0", "br-0123456789ab", "virbr0", "cni0"}};

	expect_connection(host, host, EVERY_PATH "port=7471");
}

Standalone(networks, every_host_lists_the_same_unknown_bridges_first)
{
	struct host host = {.ipv4 = true, .bridges = {"guests0", "guests1", "guests2", "guests3"}};

	expect_connection(host, host, EVERY_PATH "port=7471");
}

Standalone(networks, the_first_address_never_answers)
{
	expect_connection((struct host){.ipv4 = true}, (struct host){.ipv4 = true, .private_network = true},
			  EVERY_PATH);
}

/* ARP is spared here and below, since the kernel takes seconds to ask again. */
static void cut(bool broken)
{
	run_command(broken ? "nft add rule bridge faults forward ether type ip drop"
			   : "nft flush chain bridge faults forward");
}

struct pair {
	struct peer *origin, *owner;
};

static struct pair pair_spawn(const char *options)
{
	network_open();
	return (struct pair){host_spawn((struct host){.ipv4 = true}, options),
			     host_spawn((struct host){.ipv4 = true}, options)};
}

Standalone(networks, lost_packets_lose_no_data)
{
	struct pair pair = pair_spawn(EVERY_PATH);

	run_command("nft add rule bridge faults forward ether type ip numgen inc mod 20 19 drop");
	exchange(pair.origin, pair.owner, "tcp");
	check_eq(peer_counter(pair.origin, "connections.made"), 1);
}

Standalone(networks, a_short_partition_only_delays)
{
	struct pair pair = pair_spawn(EVERY_PATH);
	struct target *target = target_open_in(pair.owner, REGISTERED, MIB, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = target->length};

	expect_attempt(pair.origin, &attempt, 0);
	cut(true);
	peer_start(pair.origin, run_attempt, &attempt);
	sleep_ms(500);
	check_eq(target_signal(target), 1);
	cut(false);
	peer_finish(pair.origin, &attempt);
	check_ok(attempt.status);
	check_eq(target_signal(target), 2);
}

Standalone(networks, a_long_partition_is_reported_and_heals)
{
	struct pair pair = pair_spawn(EVERY_PATH SHORT_TIMEOUT);

	expect_partition_and_healing(pair.origin, pair.owner, cut);
}

/* The origin's kernel must not go on sending it, or it could land on top of what is put later. */
static void expect_lost_put_to_stay_lost(const char *origins_options, peer_function *give_up)
{
	network_open();
	struct peer *origin = host_spawn((struct host){.ipv4 = true}, origins_options);
	struct peer *owner = host_spawn((struct host){.ipv4 = true}, EVERY_PATH "timeout=7");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = target->length};
	size_t unconnected = peer_descriptors(owner);

	expect_attempt(origin, &attempt, 0);
	cut(true);
	peer_call(origin, give_up, &attempt);
	check(attempt.status == -ECONNRESET || attempt.status == -ETIMEDOUT);
	cut(false);
	check_soon(peer_descriptors(owner) == unconnected);
	check_eq(target_signal(target), 1);
}

Standalone(networks, a_put_that_was_reported_lost_does_not_arrive_after_the_healing)
{
	expect_lost_put_to_stay_lost(EVERY_PATH SHORT_TIMEOUT, run_attempt);
}

static void put_and_close(struct peer *self, void *argument)
{
	struct attempt *attempt = argument;

	check_ok(p2prma_put_signal(self->queue, attempt->remote, 0, "x", 1, 1));
	attempt->status = p2prma_queue_close(self->queue);
}

Standalone(networks, a_closed_queues_put_does_not_arrive_after_the_healing)
{
	expect_lost_put_to_stay_lost(EVERY_PATH "timeout=11", put_and_close);
}

/* The owner's kernel has acknowledged all that it was sent, so the origin has nothing to send again. */
static void expect_silence_after_a_stop(size_t length, int64_t stopped_ms)
{
	struct pair pair = pair_spawn(EVERY_PATH SHORT_TIMEOUT);
	struct target *target = target_open_in(pair.owner, REGISTERED, length, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = 8};

	expect_attempt(pair.origin, &attempt, 0);
	peer_stop(pair.owner);
	attempt.length = length;
	peer_start(pair.origin, run_attempt, &attempt);
	sleep_ms(stopped_ms);
	cut(true);
	expect_silence_reported(pair.origin, &attempt, ECONNRESET, now_ms());
	peer_kill(pair.owner);
}

Standalone(networks, a_host_goes_silent_while_an_answer_is_due)
{
	expect_silence_after_a_stop(8, 300);
}

/* The kernel probes a full window ever more rarely. */
Standalone(networks, a_host_goes_silent_while_its_window_is_full)
{
	if (access("/proc/sys/net/ipv4/tcp_rto_max_ms", F_OK))
		skip("before Linux 6.15, nothing makes it probe more often");
	expect_silence_after_a_stop(64 * MIB, 3500);
}

static void run_line(struct peer *self, void *line)
{
	run_command("%s", (char *)line);
}

#define run_on(host, ...)                                                                                              \
	do {                                                                                                           \
		char line_[256];                                                                                       \
		snprintf(line_, sizeof(line_), __VA_ARGS__);                                                           \
		peer_call(host, run_line, &line_);                                                                     \
	} while (0)

/* A device that leads nowhere. Unless it is plugged in, it has no carrier. */
static void add_device(struct peer *host, const char *name, const char *address, bool plugged)
{
	run_on(host, "ip link add name %s up type veth peer name far-%s", name, name);
	if (plugged)
		run_on(host, "ip link set far-%s up", name);
	run_on(host, "ip address add %s dev %s%s", address, name, strchr(address, ':') ? " nodad" : "");
}

static struct peer *host_at(const char *address)
{
	struct peer *host = host_spawn((struct host){}, EVERY_PATH);

	run_on(host, "ip address add %s dev eth0%s", address, strchr(address, ':') ? " nodad" : "");
	return host;
}

static void export_again(struct peer *self, void *argument)
{
	struct target *target = argument;

	check_ok(p2prma_region_export(target->region, &target->handle));
}

static bool new_handle_has(struct target *target, const char *words)
{
	char text[2048];

	peer_call(target->owner, export_again, target);
	check(p2prma_handle_describe(&target->handle, text, sizeof(text)) > 0);
	return strstr(text, words);
}

static struct attempt attempt_on(const struct target *target)
{
	return (struct attempt){.handle = target->handle, .length = 8};
}

/* Beside the networks, the owner has as many devices that are of no use. */
static void expect_reachable_on_each(const char *const *networks, size_t count)
{
	char name[16], address[64];

	network_open();
	struct peer *owner = host_spawn((struct host){.bridges = {"docker0", "virbr0"}}, EVERY_PATH);
	for (size_t i = 0; i < count; i++) {
		snprintf(name, sizeof(name), "idle%zu", i);
		snprintf(address, sizeof(address), i % 2 ? "169.254.%zu.1/32" : "198.18.%zu.1/24", i);
		add_device(owner, name, address, i % 2);
	}
	for (size_t i = 0; i < count; i++) {
		bool ipv6 = strchr(networks[i], ':');

		run_on(owner, "ip link add name net%zu up link eth0 type macvlan", i);
		run_on(owner, "ip address add %s1/%s dev net%zu%s", networks[i], ipv6 ? "64" : "24", i,
		       ipv6 ? " nodad" : "");
		run_on(owner, "ip address add %s3/%s dev net%zu%s", networks[i], ipv6 ? "64" : "24", i,
		       ipv6 ? " nodad" : "");
	}
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	check(!new_handle_has(target, "169.254.") && !new_handle_has(target, "198.18."));
	for (size_t i = 0; i < count; i++) {
		snprintf(address, sizeof(address), "%s2/%s", networks[i], strchr(networks[i], ':') ? "64" : "24");
		expect_attempt(host_at(address), (struct attempt[]){attempt_on(target)}, 0);
	}
	check_eq(target_signal(target), count);
}

Standalone(networks, an_owner_is_reached_on_each_of_five_ipv4_networks)
{
	expect_reachable_on_each((const char *[]){"10.1.0.", "10.2.0.", "10.3.0.", "10.4.0.", "10.5.0."}, 5);
}

Standalone(networks, an_owner_is_reached_on_each_of_three_ipv4_and_two_ipv6_networks)
{
	expect_reachable_on_each((const char *[]){"2001:db8:1::", "2001:db8:2::", "10.1.0.", "10.2.0.", "10.3.0."}, 5);
}

Standalone(networks, link_local_addresses_serve_where_there_are_no_others)
{
	network_open();
	struct peer *owner = host_spawn((struct host){.bridges = {"docker0"}}, EVERY_PATH);

	run_on(owner, "ip address add 169.254.0.1/16 dev eth0");
	exchange(host_at("169.254.0.2/16"), owner, "tcp");
}

/* The owner's own order would put the address that never answers first. */
Standalone(networks, an_address_on_the_origins_own_network_is_tried_first)
{
	int log = log_open();

	network_open();
	struct peer *owner = host_spawn((struct host){.private_network = true}, EVERY_PATH);
	log_to(&log);
	struct peer *origin = host_spawn((struct host){.ipv4 = true}, EVERY_PATH "log=info");
	run_on(owner, "ip address add 192.0.2.1/24 dev eth0");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	check(new_handle_has(target, "address: 172.30.0.1\naddress: 192.0.2.1\n"));
	expect_attempt(origin, (struct attempt[]){attempt_on(target)}, 0);
	expect_logged(log, "passed over tcp", 0);
	expect_logged(log, "warning", 0);
}

static void expect_port_closed(struct peer *self, void *address)
{
	struct sockaddr_in where = {AF_INET, htons(7471), {inet_addr(address)}, {}};
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	check(fd >= 0 && connect(fd, (struct sockaddr *)&where, sizeof(where)) && errno == ECONNREFUSED);
	close(fd);
}

Standalone(networks, an_owner_listens_on_the_chosen_interfaces_and_subnets_alone)
{
	network_open();
	struct peer *owner = host_spawn((struct host){.ipv4 = true, .bridges = {"guests0"}},
					EVERY_PATH "port=7471 interface=absent0, guests0, 10.4.0.0/16, 169.254.0.0/16");
	struct peer *outsider = host_at("192.0.2.200/24");

	run_on(owner, "ip address add 10.4.7.1/24 dev eth0");
	run_on(owner, "ip address add 169.254.7.1/24 dev eth0");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	check(new_handle_has(target, "172.17.0.1") && !new_handle_has(target, "192.0.2."));
	expect_attempt(host_at("10.4.7.2/24"), (struct attempt[]){attempt_on(target)}, 0);
	expect_attempt(host_at("169.254.7.2/24"), (struct attempt[]){attempt_on(target)}, 0);
	peer_call(outsider, expect_port_closed, &(char[]){"192.0.2.1"});

	size_t descriptors = peer_descriptors(owner);
	run_on(owner, "ip address del 10.4.7.1/24 dev eth0");
	check(!new_handle_has(target, "10.4.7.1"));
	check_soon(peer_descriptors(owner) == descriptors - 1);
}

/* The gateway forwards its port 17000 to the owner, whose own network the origin has no route to. */
Standalone(networks, an_owner_is_reached_through_a_published_port)
{
	network_open();
	struct peer *owner = host_spawn((struct host){.ipv4 = true}, EVERY_PATH "port=7000 advertise=10.1.0.1:17000");
	struct peer *gateway = host_at("10.1.0.1/24");

	run_on(gateway, "ip address add 192.0.2.253/24 dev eth0");
	run_on(gateway, "sysctl -qw net.ipv4.ip_forward=1");
	run_on(gateway, "nft add table ip nat");
	run_on(gateway, "nft add chain ip nat in { type nat hook prerouting priority -100 ; }");
	run_on(gateway, "nft add rule ip nat in tcp dport 17000 dnat to 192.0.2.1:7000");
	run_on(owner, "ip route add 10.1.0.0/24 via 192.0.2.253");
	run_on(gateway, "sysctl -qw net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0");
	exchange(host_at("10.1.0.2/24"), owner, "tcp");
}

Standalone(networks, old_and_new_handles_of_an_owner_share_one_connection)
{
	struct pair pair = pair_spawn(EVERY_PATH);
	struct target *target = target_open_in(pair.owner, REGISTERED, 8, READ_WRITE, NULL);
	struct attempt old = attempt_on(target);

	expect_attempt(pair.origin, &old, 0);
	run_on(pair.owner, "ip address add 10.4.0.1/24 dev eth0");
	check(new_handle_has(target, "10.4.0.1"));
	expect_attempt(pair.origin, (struct attempt[]){attempt_on(target)}, 0);
	expect_attempt(pair.origin, &old, 0);
	check_eq(peer_counter(pair.origin, "connections.made"), 1);
}

static void import_only(struct peer *self, void *handle)
{
	remote_import(self->context, handle);
}

/* Whichever is imported first, and even if a connection to the old address is being made. */
static void expect_newest_address_used(const char *options)
{
	network_open();
	struct peer *owner = host_spawn((struct host){.ipv4 = true}, options);
	struct peer *origins[] = {host_at("192.0.2.200/24"), host_at("192.0.2.201/24")};
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);
	struct attempt old[] = {attempt_on(target), attempt_on(target)};

	run_on(owner, "ip address del 192.0.2.1/24 dev eth0");
	run_on(owner, "ip address add 192.0.2.100/24 dev eth0");
	check(new_handle_has(target, "192.0.2.100") && !new_handle_has(target, "192.0.2.1\n"));
	peer_call(origins[0], start_attempt, &old[0]);
	expect_attempt(origins[0], (struct attempt[]){attempt_on(target)}, 0);
	check_eq(target_signal(target), 2);
	peer_call(origins[1], import_only, &target->handle);
	expect_attempt(origins[1], &old[1], 0);
}

Standalone(networks, an_owner_that_changes_its_address_is_dialled_at_the_new_one)
{
	expect_newest_address_used(EVERY_PATH);
}

Standalone(networks, so_is_one_that_listens_on_one_interface)
{
	expect_newest_address_used(EVERY_PATH "interface=eth0");
}

static void add_address_while_exporting(struct peer *self, void *argument)
{
	struct target *target = argument;
	p2prma_handle before = target->handle;

	for (int64_t end = now_ms() + 1200; now_ms() < end; usleep(100))
		export_again(self, target);
	run_command("ip address add 10.4.0.1/24 dev eth0");
	for (int64_t end = now_ms() + PATIENCE_MS; !memcmp(&before, &target->handle, sizeof(before)); usleep(100)) {
		check_le(now_ms(), end);
		export_again(self, target);
	}
}

Standalone(networks, steady_exports_get_a_new_address_too)
{
	network_open();
	struct peer *owner = host_spawn((struct host){.ipv4 = true}, EVERY_PATH "interface=eth0");
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, NULL);

	peer_call(owner, add_address_while_exporting, target);
	expect_attempt(host_at("10.4.0.2/24"), (struct attempt[]){attempt_on(target)}, 0);
}
