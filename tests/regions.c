/* SPDX-License-Identifier: BSD-3-Clause */
/* Allocation, slices, and very many regions. */
#include "harness.h"

#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LENGTH (64 * KIB)

Scenario(regions, allocations_are_zeroed_aligned_and_apart, ALLOCATED)
{
	static const size_t lengths[] = {1, 63, 64, 65, 1000, 4096, 100000, 3 * MIB};
	p2prma_region *regions[2 * COUNT_OF(lengths)];
	void *zeros = scratch(3 * MIB);

	/* The second pass gets memory that the first has dirtied. */
	for (int pass = 0; pass < 2; pass++) {
		for (size_t i = 0; i < COUNT_OF(regions); i++) {
			check_ok(p2prma_region_alloc(rig->context, lengths[i / 2], READ_WRITE, &regions[i]));
			check_eq((uintptr_t)p2prma_region_data(regions[i]) % 64, 0);
			check_bytes(p2prma_region_data(regions[i]), zeros, lengths[i / 2]);
			memset(p2prma_region_data(regions[i]), 0xff, lengths[i / 2]);
		}
		for (size_t i = 0; i < COUNT_OF(regions); i++)
			check_ok(p2prma_region_release(regions[i]));
	}
}

Scenario(regions, a_slice_has_its_own_range_rights_and_signal, ANY_MEMORY)
{
	struct target *parent = target_open(rig, LENGTH, READ_WRITE);
	struct target *slice = target_slice(parent, 1001, 20000, READ_WRITE, rig->context);
	struct target *inner = target_slice(slice, 10, 100, P2PRMA_READ, rig->context);
	unsigned char *source = pattern(20001, 1), *expected = scratch(LENGTH), copy[100];

	check(slice->data == parent->data + 1001);
	check_eq(p2prma_remote_length(slice->remote), 20000);
	check_error(p2prma_put(rig->queue, slice->remote, 0, source, 20001), ERANGE);
	check_error(p2prma_put(rig->queue, inner->remote, 0, source, 1), EACCES);
	check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, slice->remote, 0, source, 20000, 5)));
	check_ok(outcome(rig->queue, p2prma_get_signal(rig->queue, inner->remote, 0, copy, 100, 7)));
	memcpy(expected + 1001, source, 20000);
	target_expect(parent, 0, expected, LENGTH);
	check_bytes(copy, source + 10, 100);
	check_eq(target_signal(parent), 0);
	check_eq(target_signal(slice), 5);
	check_eq(target_signal(inner), 7);
}

Scenario(regions, a_slice_is_revoked_alone, ANY_MEMORY)
{
	struct target *parent = target_open(rig, LENGTH, READ_WRITE);
	struct target *revoked = target_slice(parent, 0, LENGTH, READ_WRITE, rig->context);
	struct target *twin = target_slice(parent, 0, LENGTH, READ_WRITE, rig->context);
	p2prma_queue *queue = rig->queue;

	check_ok(outcome(queue, p2prma_put(queue, revoked->remote, 8192, "a", 1)));
	check_ok(target_release(revoked));
	check_eq(target_release(parent), -EBUSY);
	check_error(outcome(queue, p2prma_put(queue, revoked->remote, 8192, "x", 1)), ESTALE);
	check_error(outcome(queue, p2prma_put(queue, revoked->remote, 0, pattern(LENGTH, 1), LENGTH)), ESTALE);
	check_ok(outcome(queue, p2prma_put(queue, twin->remote, 8193, "b", 1)));
	check_ok(outcome(queue, p2prma_put(queue, parent->remote, 8194, "c", 1)));
	target_expect(parent, 8192, "abc", 4);
	check_ok(target_release(twin));
	check_ok(target_release(parent));
}

Scenario(regions, a_slice_cannot_exceed_its_parent, BOTH_MEMORIES)
{
	struct target parent = {.memory = rig->memory, .length = 100, .rights = P2PRMA_READ};
	p2prma_region *slice;

	target_create(rig->context, &parent);
	check_error(p2prma_region_slice(parent.region, 1, 100, P2PRMA_READ, &slice), ERANGE);
	check_error(p2prma_region_slice(parent.region, 101, 0, P2PRMA_READ, &slice), ERANGE);
	check_error(p2prma_region_slice(parent.region, 8, SIZE_MAX, P2PRMA_READ, &slice), ERANGE);
	check_error(p2prma_region_slice(parent.region, 0, 100, READ_WRITE, &slice), EACCES);
	check_ok(p2prma_region_slice(parent.region, 100, 0, 0, &slice));
	check_error(p2prma_region_release(parent.region), EBUSY);
}

static atomic_bool is_gathering;

/* Takes the place of libc's, and holds up a send of several payloads. */
ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	if (message->msg_iovlen > 4 && !atomic_exchange(&is_gathering, true))
		usleep(100'000);
	return syscall(SYS_sendmsg, fd, message, flags);
}

static void release_during_the_send(struct peer *self, void *argument)
{
	struct target *target = argument;

	while (!atomic_load(&is_gathering))
		usleep(100);
	check_ok(p2prma_region_release(target->region));
	memset(target->data, 0, LENGTH);
}

StandaloneIf(regions, a_release_waits_for_a_send_that_gathers_from_several, on_path("tcp"))
{
	struct peer *owner = peer_spawn(ASLEEP, "");
	p2prma_context *context = context_open("");
	p2prma_queue *queue = queue_open(context);
	struct target *targets[3];
	p2prma_op gets[COUNT_OF(targets)];
	unsigned char *source = pattern(LENGTH, 1);

	for (size_t i = 0; i < COUNT_OF(gets); i++) {
		targets[i] = target_open_in(owner, REGISTERED, LENGTH, P2PRMA_READ, context);
		target_write(targets[i], 0, source, LENGTH);
		gets[i] = (p2prma_op){P2PRMA_GET, .remote = targets[i]->remote, .count = LENGTH,
				      .local = scratch(LENGTH)};
	}
	check_ok(p2prma_remote_connect(queue, gets[0].remote, PATIENCE_MS, nullptr));
	peer_start(owner, release_during_the_send, targets[0]);
	check_eq(p2prma_submit(queue, gets, COUNT_OF(gets)), COUNT_OF(gets));
	check_ok(p2prma_flush(queue, PATIENCE_MS));
	peer_finish(owner, targets[0]);
	for (size_t i = 0; i < COUNT_OF(gets); i++)
		check_bytes(gets[i].local, source, LENGTH);
	check_ok(p2prma_context_close(context));
}

struct crowd {
	size_t count, resident_bytes;
	uint64_t *words;
	p2prma_handle last;
};

static void register_crowd(struct peer *self, void *argument)
{
	struct crowd *crowd = argument;
	p2prma_region *region = NULL;

	crowd->words = memset(scratch(8 * crowd->count), 1, 8 * crowd->count);
	size_t before = proc_bytes("/proc/self/smaps_rollup", "Rss:");
	for (size_t i = 0; i < crowd->count; i++)
		check_ok(p2prma_region_register(self->context, &crowd->words[i], 8, READ_WRITE, &region));
	crowd->resident_bytes = proc_bytes("/proc/self/smaps_rollup", "Rss:") - before;
	check_ok(p2prma_region_export(region, &crowd->last));
}

/* The requests that the owner serves for an atomic, once the remote has been used. */
static uint64_t requests_for_an_atomic(struct rig *rig, p2prma_remote *remote)
{
	check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, remote, 0, 1, NULL)));
	uint64_t before = peer_counter(rig->owner, "requests.served");
	check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, remote, 0, 1, NULL)));
	return peer_counter(rig->owner, "requests.served") - before;
}

Scenario(regions, a_million_cost_256_bytes_each_and_no_more_requests, REGISTERED)
{
	struct target *first = target_open(rig, 8, READ_WRITE);
	uint64_t alone = requests_for_an_atomic(rig, first->remote), word;
	struct crowd crowd = {.count = 1000000};

	peer_call(rig->owner, register_crowd, &crowd);
	check_eq(requests_for_an_atomic(rig, first->remote), alone);
	check_eq(requests_for_an_atomic(rig, remote_import(rig->context, &crowd.last)), alone);
	peer_read(rig->owner, &crowd.words[crowd.count - 1], &word, 8);
	check_eq(word, 0x0101010101010103);
#ifndef __SANITIZE_ADDRESS__
	check_le(crowd.resident_bytes, 256 * crowd.count);
#endif
}
