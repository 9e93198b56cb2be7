/* SPDX-License-Identifier: BSD-3-Clause */
/* Device memory between processes of one host, which is for shm alone. */
#include "buffers.h"

Scenario(cuda_ipc, device_memory_goes_straight_between_processes, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, MIB, 0);
	struct buffer *pool = buffer_open(rig, rig->owner, DEVICE, 3 * MIB, READ_WRITE), tiles[2] = {*pool, *pool};

	for (size_t i = 0; i < COUNT_OF(tiles); i++) {
		tiles[i].target = *target_slice(&pool->target, (i + 1) * MIB, MIB, READ_WRITE, rig->context);
		buffer_fill(local, i);
		check_ok(perform(rig->queue, transfer(P2PRMA_PUT, local, &tiles[i])));
		buffer_expect_pattern(&tiles[i], 0, i);
		check_ok(target_release(&tiles[i].target));
		check_error(perform(rig->queue, transfer(P2PRMA_PUT, local, &tiles[i])), ESTALE);
	}
	check_eq(counter(rig->context, "shm.staged.bytes"), 0);
	check_eq(peer_counter(rig->owner, "requests.served"), 0);
	if (stand_in) {
		check_eq(counts_in(nullptr).host_bytes, 2 * MIB); /* The test's own. */
		check_eq(counts_in(nullptr).imports, 1);
	}
	buffer_close(pool);
	check(!stand_in || !counts_in(nullptr).mappings);
}

Scenario(cuda, a_process_reaches_its_own_device_memory, 0)
{
	struct buffer *from = buffer_open(rig, nullptr, DEVICE, MIB, 0),
		      *to = buffer_open(rig, nullptr, DEVICE, MIB, READ_WRITE);

	buffer_fill(from, 1);
	check_ok(perform(rig->queue, transfer(P2PRMA_PUT, from, to)));
	buffer_expect_pattern(to, 0, 1);
	check_eq(counter(rig->context, "shm.mapped.bytes"), on_path("shm") ? MIB : 0);
	buffer_close(to);
}

/* The driver cuts small allocations from one block, and a peer maps that whole. */
Scenario(cuda_ipc, an_allocation_stays_mapped_when_its_neighbour_goes, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, KIB, 0), *remotes[3];

	for (size_t i = 0; i < COUNT_OF(remotes); i++)
		remotes[i] = buffer_open(rig, rig->owner, DEVICE, KIB, READ_WRITE);
	for (size_t first = 0, seed = 0; first < COUNT_OF(remotes); buffer_close(remotes[first++])) {
		for (size_t i = first; i < COUNT_OF(remotes); i++) {
			buffer_fill(local, ++seed);
			check_ok(perform(rig->queue, transfer(P2PRMA_PUT, local, remotes[i])));
			buffer_expect_pattern(remotes[i], 0, seed);
		}
	}
	check_eq(counter(rig->context, "shm.staged.bytes"), 0);
}

Scenario(cuda_ipc, memory_that_cannot_be_mapped_is_staged, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, MIB, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, DEVICE, MIB, READ_WRITE);

	sabotage(nullptr, (struct stand_in){.denies_imports = true});
	buffer_fill(local, 1);
	check_ok(perform(rig->queue, transfer(P2PRMA_PUT, local, remote)));
	buffer_expect_pattern(remote, 0, 1);
	check_eq(counter(rig->context, "shm.staged.bytes"), MIB);
	buffer_close(remote);
}

static void borrow(struct peer *self, void *argument)
{
	struct rig rig = {.context = self->context};
	struct buffer *remote = argument;

	remote->target.remote = remote_import(self->context, &remote->target.handle);
	check_ok(perform(self->queue, transfer(P2PRMA_GET, buffer_open(&rig, nullptr, DEVICE, 8, 0), remote)));
}

Scenario(cuda_ipc, release_waits_for_a_stopped_borrower_but_not_a_dead_one, 0)
{
	struct buffer *lent = buffer_open(rig, nullptr, DEVICE, 8, READ_WRITE), copy = *lent;

	peer_call(rig->owner, borrow, &copy);
	peer_stop(rig->owner);
	buffer_close(buffer_open(rig, nullptr, DEVICE, 8, READ_WRITE));
	check_error(p2prma_region_release(lent->target.region), ETIMEDOUT);
	peer_kill(rig->owner);
	buffer_close(lent);
}
