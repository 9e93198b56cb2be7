/* SPDX-License-Identifier: BSD-3-Clause */
/* Signals that the origin's NIC writes: they need nothing of the owner's CPU, and keep every promise. */
#include "harness.h"
#include "quirks.h"

#include <unistd.h>

constexpr size_t LENGTH = 200 * KIB;

/* The first signal to a region is served. */
static void signal_once(p2prma_queue *queue, struct target *target)
{
	check_ok(outcome(queue, p2prma_put_signal(queue, target->remote, 0, nullptr, 0, 1)));
}

static struct target *open_signalled(struct rig *rig, size_t length, unsigned rights)
{
	struct target *target = target_open(rig, length, rights);

	signal_once(rig->queue, target);
	return target;
}

Scenario(signals, and_their_flush_complete_while_the_owner_is_stopped, BOTH_MEMORIES)
{
	static const size_t sizes[] = {0, 8, 4 * KIB, LENGTH};
	struct target *target = open_signalled(rig, LENGTH, READ_WRITE), *bare = open_signalled(rig, 0, 0);
	unsigned char *source = pattern(LENGTH, 1), *copy = scratch(LENGTH);
	uint64_t served = peer_counter(rig->owner, "requests.served");

	peer_stop(rig->owner);
	for (const size_t *size = sizes; size < sizes + COUNT_OF(sizes); size++) {
		check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, source, *size, 10)));
		check_ok(outcome(rig->queue, p2prma_get_signal(rig->queue, target->remote, 0, copy, *size, 100)));
		check_bytes(copy, source, *size);
		signal_once(rig->queue, bare);
	}
	for (size_t i = 0; i < 100; i++)
		check_ok(p2prma_put_signal(rig->queue, target->remote, i, source + i, 1, 1000));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	peer_resume(rig->owner);
	check_eq(target_signal(target), 100'441);
	check_eq(target_signal(bare), 5);
	check_eq(peer_counter(rig->owner, "requests.served"), served);
}

static void count_wakeups(struct peer *self, void *count)
{
	*(unsigned *)count = quirks.events;
}

static void wait_for_60(struct peer *self, void *target)
{
	check_ok(p2prma_signal_wait(((struct target *)target)->region, 60, PATIENCE_MS));
}

static atomic_uint sends;

static void count_sends(const struct ibv_send_wr *request)
{
	sends += request->opcode == IBV_WR_SEND;
}

Scenario(signals, wake_the_owner_only_if_it_waits, 0)
{
	struct target *target = open_signalled(rig, 8, READ_WRITE);
	unsigned before = 0, after = 0;

	/* A connection's first few are followed by a doorbell in any case. */
	for (int i = 1; i < 59; i++) {
		check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, "x", 1, 1)));
		if (i > 8)
			continue;
		usleep(30'000);
		peer_call(rig->owner, count_wakeups, &before);
		quirks.before_request = i == 8 ? count_sends : nullptr;
	}
	peer_call(rig->owner, count_wakeups, &after);
	check_le(after - before, 1);
	check_le(sends, 1);

	sends = 0;
	peer_start(rig->owner, wait_for_60, target);
	usleep(100'000);
	signal_once(rig->queue, target);
	peer_finish(rig->owner, target);
	for (int64_t deadline = now_ms() + PATIENCE_MS; !sends; usleep(1000))
		check_le(now_ms(), deadline);
}

static struct target *consumed;

static void consume_and_reuse(void)
{
	quirks.before_refusal = nullptr;
	target_await_signal(consumed, 2);
	target_expect(consumed, 0, "data", 4);
	target_write(consumed, 0, "mine", 4);
}

Scenario(signals, count_once_and_spare_reused_memory_when_a_queue_pair_breaks, 0)
{
	consumed = open_signalled(rig, 8, READ_WRITE);
	quirks.before_refusal = consume_and_reuse;
	quirks.acknowledgements_lost = true;
	check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, consumed->remote, 0, "data", 4, 1)));
	check(!quirks.before_refusal);
	target_expect(consumed, 0, "mine", 4);
	for (uint64_t round = 0; round < 4; round++) {
		quirks.acknowledgements_lost = true;
		for (int i = 0; i < 50; i++)
			check_ok(p2prma_put_signal(rig->queue, consumed->remote, 0, &round, 8, 1));
		check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, consumed->remote, 0, 0, nullptr)));
	}
	check_eq(target_signal(consumed), 202);
	check_eq(counter(rig->context, "connections.made"), 1);
}

Scenario(signals, of_a_stale_handle_fail_and_cancel_later_ones, 0)
{
	struct target *live = open_signalled(rig, 8, READ_WRITE);

	for (size_t length = 0; length <= 8; length += 8) {
		struct target *stale = open_signalled(rig, 8, READ_WRITE);

		check_ok(target_release(stale));
		struct target *successor = target_open(rig, 8, READ_WRITE);
		check_ok(p2prma_put_signal(rig->queue, stale->remote, 0, "too late", length, 5));
		check_ok(p2prma_put_signal(rig->queue, live->remote, 0, "x", 1, 100));
		check_error(p2prma_flush(rig->queue, PATIENCE_MS), ESTALE);
		check_eq(target_signal(successor), 0);
		signal_once(rig->queue, live);
		signal_once(rig->queue, live);
	}
	check_eq(target_signal(live), 5);
	check_eq(counter(rig->context, "connections.made"), 1);
}

Standalone(signals, add_up_over_origins_paths_and_more_regions_than_cells)
{
	struct peer *owner = peer_spawn(ASLEEP, "paths=verbs,tcp");
	p2prma_context *contexts[] = {context_open(nullptr), context_open(nullptr), context_open("paths=tcp")};
	struct target *targets[130];

	for (size_t i = 0; i < COUNT_OF(targets); i++)
		targets[i] = target_open_in(owner, REGISTERED, 0, 0, nullptr);
	for (size_t origin = 0; origin < COUNT_OF(contexts); origin++) {
		p2prma_queue *queue = queue_open(contexts[origin]);

		for (size_t i = 0; i <= (origin ? 0 : COUNT_OF(targets)); i++) {
			struct target *target = targets[i % COUNT_OF(targets)];

			target->remote = remote_import(contexts[origin], &target->handle);
			signal_once(queue, target);
			signal_once(queue, target);
		}
		check_ok(p2prma_context_close(contexts[origin]));
	}
	for (size_t i = 0; i < COUNT_OF(targets); i++)
		check_eq(target_signal(targets[i]), i ? 2 : 8);
}

Scenario(signals, that_were_seen_succeed_though_the_owner_closes_before_the_flush, 0)
{
	struct target *target = open_signalled(rig, 8, READ_WRITE);
	uint64_t served = counter(rig->context, "verbs.served.operations");

	check_ok(p2prma_put_signal(rig->queue, target->remote, 0, "last", 4, 1));
	target_await_signal(target, 2);
	peer_quit(rig->owner);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(counter(rig->context, "verbs.served.operations"), served);
}

Scenario(signals, vouch_for_a_get_whose_completion_comes_after_the_owner_has_closed, 0)
{
	struct target *target = target_open(rig, KIB, P2PRMA_READ);
	unsigned char *source = pattern(KIB, 1), *copy = scratch(KIB);

	target_write(target, 0, source, KIB);
	check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, copy, 1)));
	quirks.acknowledgements_late = true;
	check_ok(p2prma_get_signal(rig->queue, target->remote, 0, copy, KIB, 1));
	target_await_signal(target, 1);
	peer_quit(rig->owner);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_bytes(copy, source, KIB);
}
