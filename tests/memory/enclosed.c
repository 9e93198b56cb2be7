/* SPDX-License-Identifier: BSD-3-Clause */
/* Regions that are registered within p2prma_memory_alloc()'s memory, or within an allocated region. */
#include "harness.h"

#include <sys/resource.h>

constexpr size_t ROOM = MIB;

/* ALLOCATED stands for an allocated region around it, and REGISTERED for p2prma_memory_alloc(). */
struct enclosed {
	struct target target;
	size_t offset;
	unsigned extra_flags;
	p2prma_region *outer;
	unsigned char *room;
};

static void register_within(struct peer *self, void *argument)
{
	struct enclosed *enclosed = argument;
	struct target *target = &enclosed->target;

	if (!enclosed->room && target->memory == ALLOCATED) {
		check_ok(p2prma_region_alloc(self->context, ROOM, 0, &enclosed->outer));
		enclosed->room = p2prma_region_data(enclosed->outer);
	} else if (!enclosed->room) {
		check_ok(p2prma_memory_alloc(self->context, ROOM, (void **)&enclosed->room));
		memset(enclosed->room, 0, ROOM);
	}
	target->data = enclosed->room + enclosed->offset;
	check_ok(p2prma_region_register(self->context, target->data, target->length,
					target->rights | enclosed->extra_flags, &target->region));
	check_ok(p2prma_region_export(target->region, &target->handle));
}

static struct target *enclose(struct rig *rig, struct enclosed *enclosed, size_t offset, size_t length, unsigned rights)
{
	struct target *target = &enclosed->target;

	*target = (struct target){.owner = rig->owner, .memory = rig->memory, .length = length, .rights = rights};
	enclosed->offset = offset;
	peer_call(rig->owner, register_within, enclosed);
	target->remote = remote_import(rig->context, &target->handle);
	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	return target;
}

Scenario(enclosed, every_byte_is_mapped_on_shm_and_no_neighbour_is_touched, BOTH_MEMORIES)
{
	for (unsigned flags = 0; flags <= P2PRMA_SHARE_PAGES; flags += P2PRMA_SHARE_PAGES) {
		struct enclosed enclosed = {.extra_flags = flags};
		struct target *target = enclose(rig, &enclosed, 104, 20000, READ_WRITE);
		unsigned char *expected = scratch(ROOM), *seen = scratch(ROOM);
		uint64_t mapped = counter(rig->context, "shm.mapped.operations"), previous;

		fill_pattern(expected + 104, 20000, 1);
		check_ok(outcome(rig->queue,
				 p2prma_put_signal(rig->queue, target->remote, 0, expected + 104, 20000, 3)));
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, seen, 20000)));
		check_bytes(seen, expected + 104, 20000);
		check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, target->remote, 19992, 0, &previous)));
		check_bytes(&previous, expected + 104 + 19992, sizeof(previous));
		check_error(p2prma_put(rig->queue, target->remote, 19999, "xx", 2), ERANGE);
		check_eq(counter(rig->context, "shm.mapped.operations") - mapped, on_path("shm") ? 3 : 0);
		check_eq(target_signal(target), 3);
		check_ok(target_release(target));
		peer_read(rig->owner, enclosed.room, seen, ROOM);
		check_bytes(seen, expected, ROOM);
	}
}

Scenario(enclosed, it_has_its_own_rights_and_no_view, BOTH_MEMORIES)
{
	struct enclosed enclosed = {};
	struct target *target = enclose(rig, &enclosed, 0, ROOM, P2PRMA_READ);
	char byte = 1;

	for (int i = 0; i < 8; i++) {
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, &byte, 1)));
		check_error(p2prma_put(rig->queue, target->remote, 0, "x", 1), EACCES);
	}
	check_eq(byte, 0);
	check_error(p2prma_remote_map(target->remote, PATIENCE_MS, &(void *){}), EOPNOTSUPP);
	struct target *slice = target_slice(target, 8, 8, P2PRMA_READ, rig->context);
	check_error(p2prma_remote_map(slice->remote, PATIENCE_MS, &(void *){}), EOPNOTSUPP);
	check_ok(outcome(rig->queue, p2prma_get(rig->queue, slice->remote, 0, &byte, 1)));
	check_eq(counter(rig->context, "shm.mapped.operations"), on_path("shm") ? 9 : 0);
}

Scenario(enclosed, a_released_one_is_stale_though_its_memory_is_registered_again, BOTH_MEMORIES | ASLEEP | POLLING)
{
	struct enclosed enclosed = {};

	for (unsigned uses = 0; uses < 7; uses++) {
		struct target *target = enclose(rig, &enclosed, 64, 4 * KIB, READ_WRITE);
		p2prma_remote *stale = target->remote;

		for (unsigned i = 0; i < uses; i++)
			check_ok(outcome(rig->queue, p2prma_put(rig->queue, stale, 8, "x", 1)));
		check_ok(target_release(target));
		target = enclose(rig, &enclosed, 64, 4 * KIB, READ_WRITE);
		check_error(outcome(rig->queue, p2prma_put(rig->queue, stale, 0, "y", 1)), ESTALE);
		target_expect(target, 0, "", 1);
		check_ok(target_release(target));
	}
}

static size_t page_faults()
{
	struct rusage usage;

	check_ok(getrusage(RUSAGE_THREAD, &usage));
	return (size_t)usage.ru_minflt;
}

Scenario(enclosed, a_first_put_takes_far_fewer_faults_than_it_has_pages, REGISTERED)
{
	p2prma_op op = {P2PRMA_PUT, .local = pattern(ROOM, 1)};

	for (op.rows = 1; op.rows <= 128; op.rows *= 128) {
		struct enclosed enclosed = {};

		op.remote = enclose(rig, &enclosed, 0, ROOM, READ_WRITE)->remote;
		op.remote_stride = ROOM / op.rows;
		op.count = op.remote_stride - 100;
		size_t before = page_faults();
		check_ok(perform(rig->queue, op));
		check(!on_path("shm") || page_faults() - before < ROOM / 4096 / 2);
		target_expect(&enclosed.target, 0, op.local, op.count);
	}
}
