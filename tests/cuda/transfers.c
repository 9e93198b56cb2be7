/* SPDX-License-Identifier: BSD-3-Clause */
/* Puts, gets, tiles, signals and notices with GPU memory at either end. */
#include "buffers.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/param.h>

static const enum kind kinds[] = {HOST, DEVICE, PINNED, MANAGED, POOL, MAPPABLE};

static uint64_t operations(struct rig *rig, const char *route)
{
	char name[56];

	snprintf(name, sizeof(name), "%s.%s.operations", test_path(), route);
	return counter(rig->context, name);
}

Scenario(cuda, every_pair_of_kinds_puts_and_gets, ASLEEP | POLLING)
{
	/* The first three, under emulation. */
	const size_t count = MIN(COUNT_OF(kinds), 2 + scaled(20)), length = 600 * KIB + 3;

	for (size_t pair = 0; pair < count * count; pair++) {
		struct buffer *local = buffer_open(rig, nullptr, kinds[pair / count], length, 0);
		struct buffer *remote = buffer_open(rig, rig->owner, kinds[pair % count], length, READ_WRITE);
		p2prma_op put = transfer(P2PRMA_PUT, local, remote);

		buffer_fill(local, pair);
		put.signal_add = 1;
		check_eq(p2prma_submit(rig->queue, &put, 1), 1);
		buffer_expect_pattern(remote, 1, pair); /* With no flush: the signal alone vouches for it. */
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		buffer_fill(remote, ~pair);
		check_ok(perform(rig->queue, transfer(P2PRMA_GET, local, remote)));
		buffer_expect_pattern(local, 0, ~pair);
		buffer_close(local);
		buffer_close(remote);
	}
}

static p2prma_op random_tile(uint64_t *state, struct buffer *local, struct buffer *remote)
{
	const size_t length = local->target.length;
	p2prma_op op = transfer(random_below(state, 2) ? P2PRMA_PUT : P2PRMA_GET, local, remote);

	op.count = 1 + random_below(state, (size_t)1 << random_below(state, 20));
	op.local_stride = op.count + random_below(state, 2) * random_below(state, 3000);
	op.remote_stride = op.count + random_below(state, 2) * random_below(state, 3000);
	if (!random_below(state, 4)) {
		op.local_stride = roundup(op.local_stride, 512);
		op.remote_stride = roundup(op.remote_stride, 512);
	}
	if (!random_below(state, 8)) /* A source's rows may overlap. */
		*(op.action == P2PRMA_PUT ? &op.local_stride : &op.remote_stride) = 1 + op.count / 2;
	op.rows = 1 + random_below(state, MIN(length / MAX(op.local_stride, op.remote_stride), 2000) - 1);
	op.offset = random_below(state, length - op.rows * op.remote_stride - op.count / 2);
	op.local = local->target.data + random_below(state, length - op.rows * op.local_stride - op.count / 2);
	return op;
}

Scenario(cuda, random_tiles_match_a_model, ASLEEP | POLLING)
{
	static const enum kind pairs[][2] = {{HOST, DEVICE},  {DEVICE, HOST},	  {DEVICE, DEVICE},
					     {MANAGED, POOL}, {DEVICE, MAPPABLE}, {POOL, MANAGED}};
	uint64_t state = 7;

	for (size_t pair = 0; pair < COUNT_OF(pairs); pair++) {
		struct buffer *local = buffer_open(rig, nullptr, pairs[pair][0], 3 * MIB / 2, 0);
		struct buffer *remote = buffer_open(rig, rig->owner, pairs[pair][1], 3 * MIB / 2, READ_WRITE);
		unsigned char *here = buffer_fill(local, 1), *there = buffer_fill(remote, 2);

		for (size_t left = 4 + scaled(80); left; left--) {
			p2prma_op op = random_tile(&state, local, remote);

			check_ok(perform(rig->queue, op));
			for (size_t row = 0; row < op.rows; row++) {
				unsigned char *near =
					here + ((unsigned char *)op.local - local->target.data) + row * op.local_stride;
				unsigned char *far = there + op.offset + row * op.remote_stride;

				memcpy(op.action == P2PRMA_PUT ? far : near, op.action == P2PRMA_PUT ? near : far,
				       op.count);
			}
			if (left % 4 == 1) {
				buffer_expect(local, here);
				buffer_expect(remote, there);
			}
		}
	}
}

Scenario(cuda, a_transfer_may_outgrow_one_request, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, MANAGED, 17 * MIB, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, POOL, 17 * MIB, READ_WRITE);

	buffer_fill(local, 1);
	check_ok(perform(rig->queue, transfer(P2PRMA_PUT, local, remote)));
	buffer_expect_pattern(remote, 0, 1);
	buffer_fill(remote, 2);
	check_ok(perform(rig->queue, transfer(P2PRMA_GET, local, remote)));
	buffer_expect_pattern(local, 0, 2);
}

Scenario(cuda, the_simple_calls_reach_gpu_memory_in_order, ANY_OWNER)
{
	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		struct buffer *remote = buffer_open(rig, rig->owner, kind, 8, READ_WRITE);

		for (uint64_t round = 1; round <= 20; round++) {
			uint64_t value = round, back = 0;

			check_ok(p2prma_put(rig->queue, remote->target.remote, 0, &value, sizeof(value)));
			value = 0;
			check_ok(p2prma_fence(rig->queue));
			check_ok(outcome(rig->queue, p2prma_get(rig->queue, remote->target.remote, 0, &back, 8)));
			check_eq(back, round);
		}
		check_ok(p2prma_put(rig->queue, remote->target.remote, 0, pattern(8, 5), 8));
		check_ok(p2prma_put_signal(rig->queue, remote->target.remote, 0, nullptr, 0, 3));
		buffer_expect_pattern(remote, 3, 5);
	}
	check_eq(operations(rig, "staged"), 82);
}

Scenario(cuda, a_notice_and_a_completion_follow_the_data, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, 300 * KIB, 0);
	p2prma_notice notice;

	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		struct buffer *remote = buffer_open(rig, rig->owner, kind, 300 * KIB, READ_WRITE);
		p2prma_op put = transfer(P2PRMA_PUT, local, remote), get = transfer(P2PRMA_GET, local, remote);

		buffer_fill(local, kind);
		put.notice = "tile";
		put.notice_length = 4;
		check_eq(p2prma_submit(rig->queue, &put, 1), 1);
		check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
		check_bytes(notice.bytes, "tile", 4);
		buffer_expect_pattern(remote, 0, kind);
		buffer_fill(remote, 9);
		get.cookie = local;
		check_eq(p2prma_submit(rig->queue, &get, 1), 1);
		check_ok(next_completion(rig->queue).status);
		buffer_expect_pattern(local, 0, 9);
	}
}

Scenario(cuda, a_small_source_is_free_at_once, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, P2PRMA_COPY_MAX, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, DEVICE, P2PRMA_COPY_MAX, READ_WRITE);
	p2prma_op put = transfer(P2PRMA_PUT, local, remote);

	/* The first has to wait for its connection, and the second does not. */
	for (uint64_t seed = 1; seed <= 2; seed++) {
		buffer_fill(local, seed);
		peer_stop(rig->owner);
		check_eq(p2prma_submit(rig->queue, &put, 1), 1);
		buffer_fill(local, 0);
		peer_resume(rig->owner);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		buffer_expect_pattern(remote, 0, seed);
	}
}

Scenario(cuda, staging_is_pinned_and_overlaps_and_takes_rows_together, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, POOL, 4 * MIB, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, POOL, 4 * MIB, READ_WRITE);

	for (unsigned action = P2PRMA_PUT; action <= P2PRMA_GET; action++) {
		struct stand_in before[] = {counts_in(nullptr), counts_in(rig->owner)};
		p2prma_op op = transfer(action, local, remote);

		op.count = 128;
		op.rows = 16 * KIB;
		op.local_stride = op.remote_stride = 256;
		check_ok(perform(rig->queue, op));
		for (int side = 0; side < 2; side++) {
			struct stand_in after = counts_in(side ? rig->owner : nullptr);

			check_eq(after.host_bytes - before[side].host_bytes, 2 * MIB);
			check_eq(after.pageable_bytes, 0);
			check_le(after.copies - before[side].copies, 16);
			check_le(after.copies - before[side].copies - 2, after.overlaps - before[side].overlaps);
		}
	}
}

Scenario(cuda, a_large_transfer_is_staged_in_large_pieces_that_are_kept, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, POOL, 8 * MIB, 0);
	p2prma_op op = transfer(P2PRMA_PUT, local, buffer_open(rig, rig->owner, HOST, 8 * MIB, READ_WRITE));
	size_t objects = 0;

	for (int round = 0; round < 4; round++) {
		size_t copies = counts_in(nullptr).copies;

		op.count = round % 2 ? 8 * MIB : MIB;
		check_ok(perform(rig->queue, op));
		check_eq(counts_in(nullptr).copies - copies, 4);
		check(round < 2 || counts_in(nullptr).objects == objects);
		objects = counts_in(nullptr).objects;
	}
}

struct worker {
	struct rig *rig;
	struct buffer *source, *sink, *remote;
};

static void *go_back_and_forth(void *argument)
{
	struct worker *worker = argument;
	p2prma_queue *queue = queue_open(worker->rig->context);

	for (size_t left = 1 + scaled(20); left; left--) {
		check_ok(perform(queue, transfer(P2PRMA_PUT, worker->source, worker->remote)));
		check_ok(perform(queue, transfer(P2PRMA_GET, worker->sink, worker->remote)));
	}
	check_ok(p2prma_queue_close(queue));
	return nullptr;
}

Scenario(cuda, threads_with_no_cuda_context_share_a_gpu, 0)
{
	struct worker workers[4];
	pthread_t threads[COUNT_OF(workers)];

	for (size_t i = 0; i < COUNT_OF(workers); i++) {
		workers[i] =
			(struct worker){rig, buffer_open(rig, nullptr, DEVICE, 700 * KIB, 0),
					buffer_open(rig, nullptr, DEVICE, 700 * KIB, 0),
					buffer_open(rig, rig->owner, i % 2 ? POOL : DEVICE, 700 * KIB, READ_WRITE)};
		buffer_fill(workers[i].source, i);
		check_ok(pthread_create(&threads[i], nullptr, go_back_and_forth, &workers[i]));
	}
	for (size_t i = 0; i < COUNT_OF(workers); i++) {
		check_ok(pthread_join(threads[i], nullptr));
		buffer_expect_pattern(workers[i].sink, 0, i);
	}
}
