/* SPDX-License-Identifier: BSD-3-Clause */
/* A pointer into a registered region of GPU memory needs no local_region. The CPU would fault on it. */
#include "buffers.h"

enum call { PLAIN, SIGNALLING, SUBMIT, CALLS };

static int post(p2prma_queue *queue, enum call call, p2prma_op op)
{
	bool put = op.action == P2PRMA_PUT;

	op.local_region = nullptr;
	if (call == SUBMIT)
		return perform(queue, op);
	if (call == SIGNALLING)
		return outcome(queue, put ? p2prma_put_signal(queue, op.remote, 0, op.local, op.count, 1)
					  : p2prma_get_signal(queue, op.remote, 0, op.local, op.count, 1));
	return outcome(queue, put ? p2prma_put(queue, op.remote, 0, op.local, op.count)
				  : p2prma_get(queue, op.remote, 0, op.local, op.count));
}

static void put_and_get_by_every_call(struct rig *rig, struct buffer *local, struct buffer *remote)
{
	for (enum call call = PLAIN; call < CALLS; call++) {
		p2prma_op from_host = transfer(P2PRMA_PUT, local, remote);

		/* So that the connection is made, and whatever is quick for host memory is ready. */
		from_host.local = scratch(from_host.count);
		check_ok(post(rig->queue, PLAIN, from_host));
		buffer_fill(local, call);
		check_ok(post(rig->queue, call, transfer(P2PRMA_PUT, local, remote)));
		buffer_expect_pattern(remote, 0, call);
		buffer_fill(remote, CALLS + call);
		check_ok(post(rig->queue, call, transfer(P2PRMA_GET, local, remote)));
		buffer_expect_pattern(local, 0, CALLS + call);
	}
	check_eq(target_signal(&remote->target), 2);
}

Scenario(cuda, every_call_finds_a_pointer_s_region, ASLEEP | POLLING)
{
	static const size_t lengths[] = {8, P2PRMA_COPY_MAX, 3000, 600 * KIB};
	static const enum kind pairs[][2] = {{DEVICE, HOST}, {DEVICE, MAPPABLE}, {DEVICE, DEVICE}, {MANAGED, MAPPABLE}};

	for (size_t i = 0; i < COUNT_OF(lengths) * COUNT_OF(pairs); i++) {
		const enum kind *pair = pairs[i % COUNT_OF(pairs)];
		size_t length = lengths[i / COUNT_OF(pairs)];

		put_and_get_by_every_call(rig, buffer_open(rig, nullptr, pair[0], length, 0),
					  buffer_open(rig, rig->owner, pair[1], length, READ_WRITE));
	}
}

Scenario(cuda, a_region_is_found_by_a_queue_that_was_in_use_before_it, 0)
{
	struct buffer *remote = buffer_open(rig, rig->owner, MAPPABLE, 8, READ_WRITE);

	for (int i = 0; i < 3; i++)
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, remote->target.remote, 0, "12345678", 8)));
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, 8, 0);
	buffer_fill(local, 1);
	check_ok(post(rig->queue, PLAIN, transfer(P2PRMA_PUT, local, remote)));
	buffer_expect_pattern(remote, 0, 1);
}

Scenario(cuda, a_buffer_that_is_only_partly_in_such_a_region_is_refused, 0)
{
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, KIB, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, MAPPABLE, 2 * KIB, READ_WRITE);
	p2prma_op rows = transfer(P2PRMA_PUT, local, remote);

	for (unsigned i = 0; i < 4 * CALLS; i++) {
		p2prma_op op = transfer(i & 1 ? P2PRMA_PUT : P2PRMA_GET, local, remote);

		op.local = local->target.data + (i & 2 ? 1 : -1);
		check_error(post(rig->queue, i / 4, op), ERANGE);
	}
	rows.count = 8;
	rows.rows = 2;
	rows.local_stride = KIB;
	check_error(post(rig->queue, SUBMIT, rows), ERANGE);
	check_eq(target_signal(&remote->target), 0);
}

Scenario(cuda, no_buffer_of_an_atomic_may_be_in_such_a_region, 0)
{
	p2prma_remote *remote = buffer_open(rig, rig->owner, MAPPABLE, 8, READ_WRITE)->target.remote;
	uint64_t word = 0;

	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		void *on_gpu = buffer_open(rig, nullptr, kind, 8, 0)->target.data;

		check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, remote, 0, 1, &word)));
		check_error(p2prma_fetch_add(rig->queue, remote, 0, 1, on_gpu), EOPNOTSUPP);
		check_error(p2prma_compare_swap(rig->queue, remote, 0, 0, 1, on_gpu), EOPNOTSUPP);
		for (int which = 0; which < 4; which++) {
			p2prma_op op = {.action = which == 3 ? P2PRMA_LOAD : P2PRMA_COMPARE_SWAP,
					.type = P2PRMA_U64,
					.remote = remote,
					.count = 1,
					.local = which % 3 ? &word : on_gpu,
					.expected = which == 1 ? on_gpu : &word,
					.previous = which == 2 ? on_gpu : nullptr};

			check_error(p2prma_submit(rig->queue, &op, 1), EOPNOTSUPP);
		}
	}
}
