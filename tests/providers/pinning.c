/* SPDX-License-Identifier: BSD-3-Clause */
/* What connections and regions cost in pinned memory and in registrations, and what those lay open. */
#include "harness.h"
#include "quirks.h"

#include <sys/resource.h>
#include <unistd.h>

constexpr size_t TILE = 16 * KIB;
constexpr uint32_t SOFT_ROCE = 0xffffff;
constexpr uint32_t UNKNOWN_VENDOR = 1; /* Soft-RoCE gets windows only in this disguise. */

struct cost {
	size_t pinned, descriptors, completion_queues, shared_receive_queues;
};

static void measure(struct peer *self, void *cost)
{
	*(struct cost *)cost = (struct cost){proc_bytes("/proc/self/status", "VmPin:"), open_descriptors(),
					     quirks.completion_queues, quirks.shared_receive_queues};
}

static void connect_and_add(p2prma_context *context, p2prma_remote *remote, size_t count)
{
	p2prma_queue **queues = scratch(count * sizeof(void *));

	for (size_t i = 0; i < count; i++) {
		queues[i] = queue_open(context);
		check_ok(p2prma_fetch_add(queues[i], remote, 0, 1, nullptr));
		if (i >= 4)
			check_ok(p2prma_flush(queues[i - 4], PATIENCE_MS));
	}
	for (size_t i = 0; i < count; i++)
		check_ok(p2prma_flush(queues[i], PATIENCE_MS));
}

/* Shared queues come in steps, which 512 connections fill. */
Standalone(pinning, a_further_connection_takes_64_kib_and_no_descriptor)
{
	size_t few = 4, count = 512;

	quirks.queues_are_charged = true;
	struct peer *owner = peer_spawn(ASLEEP, nullptr);
	p2prma_context *context = context_open(nullptr);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);
	struct cost before[2] = {}, after[2] = {};
	struct rlimit limit;

	check_ok(getrlimit(RLIMIT_MEMLOCK, &limit));
	if (geteuid() && limit.rlim_cur < 64 * MIB)
		skip("RLIMIT_MEMLOCK is below 64 MiB");
	connect_and_add(context, target->remote, few);
	measure(nullptr, &before[0]);
	peer_call(owner, measure, &before[1]);
	connect_and_add(context, target->remote, count - few);
	measure(nullptr, &after[0]);
	peer_call(owner, measure, &after[1]);
	for (size_t end = 0; end < 2; end++) {
		fprintf(stderr,
			"%s, %zu connections: %zu KiB pinned for the first %zu, and %.1f KiB for each further one\n",
			end ? "owner" : "origin", count, before[end].pinned / KIB, few,
			(double)(after[end].pinned - before[end].pinned) / KIB / (double)(count - few));
		check_le(after[end].pinned - before[end].pinned, (count - few) * 64 * KIB);
		check_eq(after[end].descriptors, before[end].descriptors);
		check_le(after[end].completion_queues, count / 64);
		check_le(after[end].shared_receive_queues, count / 64);
	}
	target_expect(target, 0, &(uint64_t){count}, 8);
	check_ok(p2prma_context_close(context));
}

Standalone(pinning, both_ends_of_50_connections_fit_in_8_mib_with_their_queues)
{
	struct target mine = {.memory = REGISTERED, .length = 8, .rights = READ_WRITE};

	if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}) || (!geteuid() && setuid(60001)))
		skip("RLIMIT_MEMLOCK can't be made 8 MiB");
	quirks.queues_are_charged = true;
	p2prma_context *owner = context_open(nullptr), *origin = context_open(nullptr);
	target_create(owner, &mine);
	connect_and_add(origin, remote_import(origin, &mine.handle), 50);
	check_bytes(mine.data, &(uint64_t){50}, 8);
	check_ok(p2prma_context_close(origin));
	check_ok(p2prma_context_close(owner));
}

Standalone(pinning, a_device_without_a_shared_receive_queue_works)
{
	quirks.lacks_srq = true;
	struct peer *owner = peer_spawn(ASLEEP, nullptr);
	p2prma_context *context = context_open(nullptr);
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);

	connect_and_add(context, target->remote, 2);
	for (int i = 0; i < 60; i++) {
		quirks.acknowledgements_lost = i == 30;
		check_ok(outcome(queue, p2prma_fetch_add(queue, target->remote, 0, 1, nullptr)));
	}
	target_expect(target, 0, &(uint64_t){62}, 8);
	check_eq(quirks.shared_receive_queues, 0);
	check_ok(p2prma_context_close(context));
}

static p2prma_context *serving;
static atomic_bool served_meanwhile;

/* A connection that has gone idle needs the service thread to be noticed, so this may have to be tried again. */
static void dawdle(void)
{
	uint64_t before = counter(serving, "requests.served");

	quirks.before_queue_pair = quirks.before_registration = nullptr;
	for (int i = 0; i < 100 && !served_meanwhile; i++) {
		usleep(2000);
		served_meanwhile = counter(serving, "requests.served") > before + 2;
	}
}

struct delay {
	bool in_registering, was_harmless;
};

static void delay_next_connection(struct peer *self, void *argument)
{
	struct delay *delay = argument;

	serving = self->context;
	delay->was_harmless = atomic_exchange(&served_meanwhile, false);
	if (!delay->was_harmless)
		*(delay->in_registering ? &quirks.before_registration : &quirks.before_queue_pair) = dawdle;
}

Scenario(pinning, serving_goes_on_while_a_queue_pair_is_made_or_memory_is_registered, POLLING)
{
	struct target *target = target_open(rig, 8, READ_WRITE);

	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	for (int kind = 0, tries = 0; kind < 2; tries++) {
		struct delay delay = {.in_registering = kind};
		p2prma_queue *late = queue_open(rig->context);

		check_le(tries, 50);
		peer_call(rig->owner, delay_next_connection, &delay);
		kind += delay.was_harmless;
		do
			check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, target->remote, 0, 1, nullptr)));
		while (!delay.was_harmless && p2prma_remote_connect(late, target->remote, 0, nullptr));
	}
}

struct key {
	uint64_t address;
	uint32_t rkey;
};

/* See docs/formats.md. */
static struct key key_in(const p2prma_handle *handle)
{
	struct key key = {};

	memcpy(&key.address, handle->bytes + 24, sizeof(key.address));
	memcpy(&key.rkey, handle->bytes + 120, sizeof(key.rkey));
	return key;
}

static p2prma_remote *export_and_import(p2prma_context *context, p2prma_region *region, struct key *key)
{
	p2prma_handle handle;

	check_ok(p2prma_region_export(region, &handle));
	*key = key_in(&handle);
	return remote_import(context, &handle);
}

/* More cycles than a window has keys, over `places` ranges of a parent, or of the allocator's memory without one. */
static void expect_cheap_cycles(p2prma_context *context, p2prma_region *parent, size_t places)
{
	constexpr size_t cycles = 280;
	p2prma_queue *queue = queue_open(context);
	struct key keys[cycles];
	p2prma_remote *first = nullptr;
	unsigned char *memory = p2prma_region_data(parent);
	unsigned registrations = 0;

	if (!parent)
		check_ok(p2prma_memory_alloc(context, places * TILE, (void **)&memory));
	for (size_t i = 0; i < cycles; i++) {
		size_t offset = i % places * TILE;
		p2prma_region *region;

		check_ok(parent ? p2prma_region_slice(parent, offset, TILE, READ_WRITE, &region)
				: p2prma_region_register(context, memory + offset, TILE, READ_WRITE, &region));
		p2prma_remote *remote = export_and_import(context, region, &keys[i]);
		for (size_t earlier = 0; earlier < i; earlier++)
			check(keys[earlier].rkey != keys[i].rkey);
		if (i % 128 == 0) {
			check_ok(outcome(queue, p2prma_put(queue, remote, 8, &i, sizeof(i))));
			if (first)
				check_error(outcome(queue, p2prma_put(queue, first, 8, "stale", 5)), ESTALE);
			check_bytes(memory + offset + 8, &i, sizeof(i));
		}
		check_ok(p2prma_region_release(region));
		first = first ?: remote;
		registrations = i ? registrations : quirks.registrations;
	}
	check_eq(quirks.registrations, registrations);
	check_eq(counter(context, "verbs.served.operations"), 0);
}

Standalone(pinning, a_range_of_a_pinned_parent_needs_no_registration)
{
	constexpr size_t places = 32;
	p2prma_region *parent;

	quirks.vendor = UNKNOWN_VENDOR;
	p2prma_context *context = context_open(nullptr);
	check_ok(p2prma_region_register(context, scratch(places * TILE), places * TILE, READ_WRITE, &parent));
	expect_cheap_cycles(context, parent, places);
	expect_cheap_cycles(context, nullptr, places);
	check_ok(p2prma_context_close(context));
}

/* There nothing else waits for a packet that is being copied. */
Standalone(pinning, on_soft_roce_the_release_of_a_slice_deregisters_it)
{
	struct target whole = {.memory = REGISTERED, .length = TILE, .rights = READ_WRITE};
	p2prma_region *slice;

	quirks.vendor = SOFT_ROCE;
	p2prma_context *context = context_open(nullptr);
	target_create(context, &whole);
	check_ok(p2prma_region_slice(whole.region, 0, TILE, READ_WRITE, &slice));
	check_ok(p2prma_region_export(slice, &(p2prma_handle){}));
	quirks.deregistrations_fail = true;
	check_error(p2prma_region_release(slice), EIO);
	quirks.deregistrations_fail = false;
	check_ok(p2prma_context_close(context));
}

Standalone(pinning, the_allocators_memory_is_pinned_anew_after_it_was_given_back)
{
	quirks.vendor = UNKNOWN_VENDOR;
	p2prma_context *context = context_open(nullptr);
	p2prma_queue *queue = queue_open(context);
	void *neighbour;

	check_ok(p2prma_memory_alloc(context, 256 * KIB, &neighbour));
	memset(neighbour, 0, 256 * KIB);
	for (uint64_t round = 1; round <= 2; round++) {
		size_t resident = proc_bytes("/proc/self/status", "RssShmem:");
		p2prma_region *region;
		void *block;

		check_ok(p2prma_memory_alloc(context, 256 * KIB, &block));
		check_ok(p2prma_region_register(context, memset(block, 0, 256 * KIB), 256 * KIB, READ_WRITE, &region));
		check_ok(outcome(queue, p2prma_put(queue, export_and_import(context, region, &(struct key){}), 64 * KIB,
						   &round, 8)));
		check_bytes((char *)block + 64 * KIB, &round, 8);
		check_ok(p2prma_region_release(region));
		p2prma_memory_free(context, block);
		for (int64_t deadline = now_ms() + PATIENCE_MS;
		     round == 1 && proc_bytes("/proc/self/status", "RssShmem:") > resident + 128 * KIB; usleep(20'000))
			check_le(now_ms(), deadline);
	}
	check_ok(p2prma_context_close(context));
}

Scenario(pinning, addresses_are_random_but_keep_large_pages, 0)
{
	uint64_t last = 0, falls = 0;

	for (size_t i = 0; i < 32; i++) {
		struct target mine = {.memory = REGISTERED, .length = i ? 8 : 3 * MIB, .rights = READ_WRITE};

		target_create(rig->context, &mine);
		uint64_t address = key_in(&mine.handle).address;
		check_eq((address - (uintptr_t)mine.data) % (i ? 2 * MIB : 4 * MIB), 0);
		falls += address < last;
		last = address;
	}
	check(falls > 2 && falls < 30);
}

Scenario(pinning, a_list_gathers_its_pieces_into_fewer_requests, 0)
{
	struct target *target = target_open(rig, 8 * KIB, READ_WRITE);
	struct target mine = {.memory = REGISTERED, .length = 32 * KIB};
	p2prma_piece pieces[8];
	p2prma_op list = {.action = P2PRMA_PUT, .remote = target->remote, .pieces = pieces, .piece_count = 8};

	target_create(rig->context, &mine);
	fill_pattern(mine.data, mine.length, 1);
	for (size_t i = 0; i < 8; i++)
		pieces[i] = (p2prma_piece){.offset = i * KIB, .local = mine.data + 4 * KIB * i, .count = KIB};
	check_ok(perform(rig->queue, list));
	check(quirks.most_pieces > 1);
	for (size_t i = 0; i < 8; i++) {
		target_expect(target, i * KIB, pieces[i].local, KIB);
		pieces[i].local = i % 2 ? mine.data + 4 * KIB * i + KIB : scratch(KIB);
	}
	list.action = P2PRMA_GET;
	check_ok(perform(rig->queue, list));
	for (size_t i = 0; i < 8; i++)
		check_bytes(pieces[i].local, mine.data + 4 * KIB * i, KIB);
}

/* Only iWARP has to open a destination to the peer at all. */
Scenario(destinations, are_not_left_open_to_peers, 0)
{
	struct target *target = target_open(rig, MIB, READ_WRITE);
	struct target mine = {.memory = REGISTERED, .length = MIB, .rights = READ_WRITE};
	p2prma_region *unexported;

	target_write(target, 0, pattern(MIB, 1), MIB);
	check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, scratch(100 * KIB), 100 * KIB)));
	size_t writable = quirks.writable_bytes;
	check_ok(p2prma_region_register(rig->context, mine.data = scratch(MIB), MIB, READ_WRITE, &unexported));
	for (size_t size = 4 * KIB; size <= MIB; size *= 16) {
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, mine.data, size)));
		check_bytes(mine.data, pattern(MIB, 1), size);
		check_eq(quirks.writable_bytes, writable);
	}
}
