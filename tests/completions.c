/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma_submit(), cookies and back-pressure. */
#include "harness.h"

#include <sched.h>

/* A cookie points at the count of its own completions. */
struct tally {
	unsigned char *counts;
	size_t submitted, completed, failed;
};

static void collect(p2prma_queue *queue, struct tally *tally, int timeout_ms)
{
	p2prma_completion completions[100];
	int count = p2prma_queue_poll(queue, completions, COUNT_OF(completions), timeout_ms);

	check(count >= 0);
	for (int i = 0; i < count; i++) {
		unsigned char *cookie = completions[i].cookie;
		int status = completions[i].status;

		check(cookie >= tally->counts && cookie < tally->counts + tally->submitted);
		check_eq(++*cookie, 1);
		if (status && status != -EHOSTUNREACH)
			check_eq(status, -ECONNRESET);
		tally->failed += status != 0;
	}
	tally->completed += count;
}

static void collect_all(p2prma_queue *queue, struct tally *tally)
{
	while (tally->completed < tally->submitted)
		collect(queue, tally, -1);
	check_ok(p2prma_flush(queue, PATIENCE_MS));
	collect(queue, tally, 0);
}

#define MIXED_LENGTH (40 * KIB)

/* Tries the next of a cycle of unlike operations. False means no room. */
static bool submit_mixed(p2prma_queue *queue, p2prma_remote *remote, struct tally *tally)
{
	static uint64_t source[MIXED_LENGTH / 8], sink[MIXED_LENGTH / 8];
	static const p2prma_op cycle[] = {
		{.action = P2PRMA_PUT, .count = 8, .local = source},
		{.action = P2PRMA_GET, .count = 100, .local = sink},
		{.action = P2PRMA_ADD, .type = P2PRMA_U64, .count = 1, .local = source, .previous = sink},
		{.action = P2PRMA_PUT, .signal_add = 1},
		{.action = P2PRMA_PUT, .count = MIXED_LENGTH, .local = source},
		{.action = P2PRMA_GET, .count = 64, .rows = 5, .remote_stride = 128, .local = sink},
		{.action = P2PRMA_GET, .count = MIXED_LENGTH, .local = sink, .signal_add = 1},
		{.action = P2PRMA_PUT},
	};
	p2prma_op op = cycle[tally->submitted % COUNT_OF(cycle)];

	op.remote = remote;
	op.cookie = tally->counts + tally->submitted;
	int accepted = p2prma_submit(queue, &op, 1);
	if (accepted == -EAGAIN)
		return false;
	check_eq(accepted, 1);
	tally->submitted++;
	return true;
}

Scenario(completions, each_cookie_comes_back_once, BOTH_MEMORIES | ASLEEP | POLLING)
{
	size_t count = 8 * scaled(1500);
	struct target *target = target_open(rig, MIXED_LENGTH, READ_WRITE);
	struct tally tally = {.counts = scratch(count)};

	while (tally.submitted < count)
		if (!submit_mixed(rig->queue, target->remote, &tally))
			collect(rig->queue, &tally, -1);
	collect_all(rig->queue, &tally);
	check_eq(tally.failed, 0);
	check_eq(target_signal(target), count / 4);
}

/* A submit that waited for the stopped owner would hang the test. */
static struct tally submit_to_stopped_owner(struct rig *rig, struct target *target, bool connected)
{
	struct tally tally = {.counts = scratch(P2PRMA_QUEUE_DEPTH + 1)};

	if (connected)
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, "x", 1)));
	peer_stop(target->owner);
	while (tally.submitted < scaled(P2PRMA_QUEUE_DEPTH) && submit_mixed(rig->queue, target->remote, &tally))
		;
	check(tally.submitted > 0);
	return tally;
}

Scenario(completions, submit_never_waits_for_the_owner, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, MIXED_LENGTH, READ_WRITE);

	for (int connected = 0; connected < 2; connected++) {
		struct tally tally = submit_to_stopped_owner(rig, target, connected);

		peer_resume(rig->owner);
		collect_all(rig->queue, &tally);
		check_eq(tally.failed, 0);
	}
}

Scenario(completions, each_cookie_comes_back_once_when_the_owner_dies, BOTH_MEMORIES)
{
	for (int connected = 0; connected < 2; connected++) {
		struct peer *owner = connected ? rig->owner : peer_spawn(ASLEEP, NULL);
		struct target *target = target_open_in(owner, rig->memory, MIXED_LENGTH, READ_WRITE, rig->context);
		struct tally tally = submit_to_stopped_owner(rig, target, connected);

		peer_kill(owner);
		collect_all(rig->queue, &tally);
		if (!connected)
			check_eq(tally.failed, tally.submitted);
		else if (rig->memory == REGISTERED || !on_path("shm")) /* Then an atomic needs the owner. */
			check(tally.failed > 0);
		int status = outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, "x", 1));
		if (status != -EHOSTUNREACH)
			check_eq(status, -ECONNRESET);
	}
}

Scenario(completions, the_queue_holds_its_stated_depth, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	p2prma_op *ops = scratch((P2PRMA_QUEUE_DEPTH + 1) * sizeof(*ops));
	size_t held = 0;

	for (size_t i = 0; i <= P2PRMA_QUEUE_DEPTH; i++)
		ops[i] = (p2prma_op){
			.action = P2PRMA_PUT, .remote = target->remote, .count = 1, .local = "x", .cookie = ops};
	/* The link may run out of room first; a flush empties it and leaves the completions be. */
	while (held < P2PRMA_QUEUE_DEPTH) {
		int accepted = p2prma_submit(rig->queue, ops, P2PRMA_QUEUE_DEPTH + 1 - held);

		check_compare(accepted, >, 0);
		held += accepted;
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
	check_eq(held, P2PRMA_QUEUE_DEPTH);
	check_eq(p2prma_submit(rig->queue, ops, 1), -EAGAIN);
	check_ok(next_completion(rig->queue).status);
	check_eq(p2prma_submit(rig->queue, ops, 2), 1);
	for (; held; held--)
		check_ok(next_completion(rig->queue).status);
}

Scenario(completions, a_completion_means_visible_and_buffers_free, BOTH_MEMORIES | ASLEEP | POLLING)
{
	static const size_t sizes[] = {8, 1000, 30000, 500000};
	size_t length = sizes[COUNT_OF(sizes) - 1];
	struct target *target = target_open(rig, length, READ_WRITE);

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		void *local = pattern(sizes[i], i), *expected = pattern(sizes[i], i);

		for (unsigned action = P2PRMA_PUT; action <= P2PRMA_GET; action++) {
			p2prma_op op = {.action = action,
					.remote = target->remote,
					.count = sizes[i],
					.local = local,
					.cookie = local};

			check_eq(p2prma_submit(rig->queue, &op, 1), 1);
			memset(&op, 0xff, sizeof(op));
			p2prma_completion completion = next_completion(rig->queue);
			check(completion.cookie == local);
			check_ok(completion.status);
			check_bytes(local, expected, sizes[i]);
			memset(local, 0, sizes[i]);
			target_expect(target, 0, expected, sizes[i]);
		}
	}
}

Scenario(completions, accepted_operations_need_no_further_call, BOTH_MEMORIES | ASLEEP | POLLING)
{
	static const size_t sizes[] = {1, 2 * MIB, 8};
	struct target *target = target_open(rig, 2 * MIB, READ_WRITE);

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		unsigned char seen = 0;

		submit_patiently(rig->queue, (p2prma_op){.action = P2PRMA_PUT,
							 .remote = target->remote,
							 .count = sizes[i],
							 .local = memset(scratch(sizes[i]), (int)i + 1, sizes[i])});
		for (; seen != i + 1; sched_yield())
			target_read(target, sizes[i] - 1, &seen, 1);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
}

Scenario(completions, each_failure_is_reported_once, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	p2prma_op op = {.action = P2PRMA_PUT, .remote = target->remote, .count = 1, .local = "x"};
	p2prma_completion completion;

	check_ok(target_release(target));
	/* Before the first contact, nothing can know at once that the region is gone. */
	check_eq(p2prma_submit(rig->queue, &op, 1), 1);
	completion = next_completion(rig->queue);
	check(completion.cookie == NULL);
	check_eq(completion.status, -ESTALE);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));

	p2prma_op several[] = {op, op, op};
	check_error(outcome(rig->queue, p2prma_submit(rig->queue, several, 3)), ESTALE);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 0);

	op.cookie = target;
	check_eq(p2prma_submit(rig->queue, &op, 1), 1);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 1);
	check(completion.cookie == target);
	check_eq(completion.status, -ESTALE);
}
