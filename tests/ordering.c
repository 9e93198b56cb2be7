/* SPDX-License-Identifier: BSD-3-Clause */
/* What signals, notices and fences promise about the operations before them. */
#include "harness.h"

#include <sched.h>

#define ROOM (300 * KIB)
#define KINDS 3

enum marker { PUT_SIGNAL, SIGNAL_ALONE, NOTICE, FENCE_THEN_PUT, FENCE_THEN_ATOMIC, MARKERS };

/* One transfer to each kind of memory, then a marker in a fourth region. */
struct round {
	struct target data[KINDS], flag;
	size_t sizes[KINDS], flag_size;
	enum marker marker;
	uint64_t number, signals;
};

static size_t any_size(uint64_t *random)
{
	static const size_t limits[] = {16, 300, 5000, 70000, ROOM};

	return 1 + random_below(random, limits[random_below(random, COUNT_OF(limits))]);
}

static struct round first_round(struct rig *rig)
{
	struct round round = {.flag = *target_open(rig, 8 + ROOM, READ_WRITE)};

	for (int kind = 0; kind < KINDS; kind++)
		round.data[kind] = *target_open_in(rig->owner, ALLOCATED << kind, ROOM, READ_WRITE, rig->context);
	return round;
}

static void next_round(struct round *round, uint64_t *random)
{
	round->marker = ++round->number % MARKERS;
	round->signals += round->marker == PUT_SIGNAL || round->marker == SIGNAL_ALONE;
	round->flag_size = round->marker == PUT_SIGNAL ? any_size(random) : 0;
	for (int kind = 0; kind < KINDS; kind++)
		round->sizes[kind] = any_size(random);
}

static void post_marker(p2prma_queue *queue, const struct round *round, const void *source)
{
	p2prma_remote *flag = round->flag.remote;

	if (round->marker == NOTICE) {
		submit_patiently(queue,
				 (p2prma_op){.action = P2PRMA_PUT, .remote = flag, .notice = "!", .notice_length = 1});
	} else if (round->marker < NOTICE) {
		check_ok(p2prma_put_signal(queue, flag, 8, source, round->flag_size, 1));
	} else {
		check_ok(p2prma_fence(queue));
		if (round->marker == FENCE_THEN_PUT)
			check_ok(p2prma_put(queue, flag, 0, &round->number, 8));
		else
			check_ok(p2prma_fetch_add(queue, flag, 0, 1, NULL));
		/* The marker itself may be held for batching until the next fence. */
		check_ok(p2prma_fence(queue));
	}
}

static void await_marker(struct peer *self, const struct round *round)
{
	p2prma_notice notice;

	if (round->marker == NOTICE)
		check_eq(p2prma_notice_receive(self->context, &notice, 1, PATIENCE_MS), 1);
	else if (round->marker < NOTICE)
		await_signal(self->context, self->activity, round->flag.region, round->signals);
	else
		while (__atomic_load_n((uint64_t *)round->flag.data, __ATOMIC_ACQUIRE) != round->number) {
			if (self->activity == POLLING)
				p2prma_progress(self->context);
			sched_yield();
		}
}

static void expect_puts_at_marker(struct peer *self, void *argument)
{
	const struct round *round = argument;
	static unsigned char expected[ROOM];

	fill_pattern(expected, ROOM, round->number);
	await_marker(self, round);
	/* Last bytes first: they are the likeliest to be late. */
	for (int kind = 0; kind < KINDS; kind++)
		check_eq(round->data[kind].data[round->sizes[kind] - 1], expected[round->sizes[kind] - 1]);
	check_bytes(round->flag.data + 8, expected, round->flag_size);
	for (int kind = 0; kind < KINDS; kind++)
		check_bytes(round->data[kind].data, expected, round->sizes[kind]);
}

/* The origin makes no call while the owner waits, and reuses its source without a flush once a signal was seen. */
Scenario(ordering, markers_follow_earlier_puts, BOTH_MEMORIES | ANY_OWNER)
{
	struct round round = first_round(rig);
	unsigned char *source = scratch(ROOM);
	uint64_t random = 2;

	while (round.number < MARKERS + scaled(150)) {
		next_round(&round, &random);
		peer_start(rig->owner, expect_puts_at_marker, &round);
		fill_pattern(source, ROOM, round.number);
		for (int i = 0; i < KINDS; i++) {
			int kind = (round.number + i) % KINDS;

			check_ok(p2prma_put(rig->queue, round.data[kind].remote, 0, source, round.sizes[kind]));
		}
		post_marker(rig->queue, &round, source);
		peer_finish(rig->owner, &round);
		/* ThreadSanitizer can't see that the other process orders this thread after the service thread. */
		if (round.marker > SIGNAL_ALONE || __has_feature(thread_sanitizer))
			check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(target_signal(&round.flag), round.signals);
	check_eq(target_signal(&round.data[0]), 0);
}

static void overwrite_at_marker(struct peer *self, void *argument)
{
	const struct round *round = argument;

	await_marker(self, round);
	for (int kind = 0; kind < KINDS; kind++)
		round->data[kind].data[round->sizes[kind] - 1]++;
	for (int kind = 0; kind < KINDS; kind++)
		memset(round->data[kind].data, (int)round->number, ROOM);
}

Scenario(ordering, markers_follow_earlier_gets, BOTH_MEMORIES | ANY_OWNER)
{
	struct round round = first_round(rig);
	unsigned char *copies = scratch(KINDS * ROOM), *expected = scratch(ROOM);
	uint64_t random = 3;

	while (round.number < MARKERS + scaled(100)) {
		next_round(&round, &random);
		peer_start(rig->owner, overwrite_at_marker, &round);
		for (int kind = 0; kind < KINDS; kind++)
			check_ok(p2prma_get(rig->queue, round.data[kind].remote, 0, copies + kind * ROOM,
					    round.sizes[kind]));
		post_marker(rig->queue, &round, expected);
		peer_finish(rig->owner, &round);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		for (int kind = 0; kind < KINDS; kind++)
			check_bytes(copies + kind * ROOM, expected, round.sizes[kind]);
		memset(expected, (int)round.number, ROOM);
	}
}

Scenario(ordering, a_fence_orders_operations_on_the_same_bytes, ANY_MEMORY | ANY_OWNER)
{
	struct target *target = target_open(rig, ROOM, READ_WRITE);
	uint64_t *ones = memset(scratch(ROOM), 1, ROOM), *twos = memset(scratch(ROOM), 2, ROOM), *copy = scratch(ROOM);
	size_t last = ROOM / 8 - 1;
	p2prma_remote *remote = target->remote;
	p2prma_queue *queue = rig->queue;

	for (uint64_t i = 0; i < scaled(40); i++) {
		uint64_t before_add, after_all;

		check_ok(p2prma_put(queue, remote, 0, ones, ROOM));
		check_ok(p2prma_fence(queue));
		check_ok(p2prma_put(queue, remote, 8 * last, &i, 8));
		check_ok(p2prma_fence(queue));
		check_ok(p2prma_fetch_add(queue, remote, 8 * last, 100, &before_add));
		check_ok(p2prma_fence(queue));
		check_ok(p2prma_get(queue, remote, 0, copy, ROOM));
		check_ok(p2prma_fence(queue));
		check_ok(p2prma_put(queue, remote, 0, twos, ROOM));
		check_ok(p2prma_fence(queue));
		check_ok(p2prma_get(queue, remote, 8 * last, &after_all, 8));
		check_ok(p2prma_flush(queue, PATIENCE_MS));
		check_eq(before_add, i);
		check_bytes(copy, ones, 8 * last);
		check_eq(copy[last], i + 100);
		check_eq(after_all, twos[last]);
	}
}

Scenario(ordering, signals_add_up, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	p2prma_queue *other = queue_open(rig->context);
	uint64_t word = 7, big = UINT64_C(1) << 40;

	check_eq(target_signal(target), 0);
	check_ok(p2prma_put_signal(rig->queue, target->remote, 0, &word, 8, 0));
	check_ok(p2prma_put_signal(rig->queue, target->remote, 0, NULL, 0, big));
	check_ok(p2prma_get_signal(other, target->remote, 0, NULL, 0, 3));
	target_await_signal(target, big + 3);
	check_ok(p2prma_flush(other, PATIENCE_MS));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(target_signal(target), big + 3);
	target_expect(target, 0, &word, 8);
}

static struct target *released_target(struct rig *rig)
{
	struct target *target = target_open(rig, ROOM, READ_WRITE);

	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, "x", 1)));
	check_ok(target_release(target));
	return target;
}

Scenario(ordering, a_signal_never_vouches_for_lost_data, BOTH_MEMORIES | ASLEEP | POLLING)
{
	struct target *lost = released_target(rig);
	struct target *unrelated = target_open_in(peer_spawn(ASLEEP, NULL), rig->memory, 8, 0, rig->context);
	p2prma_queue *other_queue = queue_open(rig->context);
	unsigned char *source = scratch(ROOM);
	p2prma_notice notice;

	for (int i = 0; i < 4; i++) {
		struct target *flag = target_open_in(rig->owner, i % 2 ? ALLOCATED : REGISTERED, 8, 0, rig->context);
		p2prma_op signal = {.action = P2PRMA_PUT, .remote = flag->remote, .signal_add = 1, .cookie = flag};
		p2prma_op message = {.action = P2PRMA_PUT,
				     .remote = flag->remote,
				     .notice = "!",
				     .notice_length = 1,
				     .cookie = flag};

		/* A failure that came back at once would have been reported, and leave nothing to test. */
		check_ok(p2prma_put(rig->queue, lost->remote, 0, source, i < 2 ? 8 : ROOM));
		check_eq(p2prma_submit(rig->queue, &signal, 1), 1);
		check_eq(p2prma_submit(rig->queue, &message, 1), 1);
		check_ok(p2prma_put_signal(rig->queue, unrelated->remote, 0, NULL, 0, 1));
		check_ok(outcome(other_queue, p2prma_put_signal(other_queue, flag->remote, 0, NULL, 0, 100)));
		check_error(p2prma_flush(rig->queue, PATIENCE_MS), ESTALE);
		check_eq(next_completion(rig->queue).status, -ECANCELED);
		check_eq(next_completion(rig->queue).status, -ECANCELED);
		check_eq(target_signal(flag), 100);
		check_eq(peer_receive(rig->owner, &notice, 0), 0);
		check_eq(target_signal(unrelated), i + 1);
		check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, flag->remote, 0, NULL, 0, 10)));
		check_eq(target_signal(flag), 110);
	}
}

Scenario(ordering, a_failure_with_a_cookie_cancels_nothing, BOTH_MEMORIES)
{
	struct target *lost = released_target(rig), *flag = target_open(rig, 8, 0);
	p2prma_op put = {.action = P2PRMA_PUT, .remote = lost->remote, .count = 4, .local = "lost", .cookie = lost};

	check_eq(p2prma_submit(rig->queue, &put, 1), 1);
	check_ok(p2prma_put_signal(rig->queue, flag->remote, 0, NULL, 0, 1));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(target_signal(flag), 1);
	check_eq(next_completion(rig->queue).status, -ESTALE);
}

struct brief_owner {
	struct target target;
	p2prma_context *context;
	bool by_notice, release_first;
};

static void open_briefly(struct peer *self, void *argument)
{
	struct brief_owner *brief = argument;

	brief->context = context_open(NULL);
	target_create(brief->context, &brief->target);
	fill_pattern(brief->target.data, brief->target.length, 1);
}

static void close_when_told(struct peer *self, void *argument)
{
	struct brief_owner *brief = argument;
	p2prma_notice notice;

	if (brief->by_notice)
		check_eq(p2prma_notice_receive(brief->context, &notice, 1, PATIENCE_MS), 1);
	else
		await_signal(brief->context, self->activity, brief->target.region, 1);
	if (brief->release_first)
		check_ok(p2prma_region_release(brief->target.region));
	check_ok(p2prma_context_close(brief->context));
}

Scenario(ordering, the_owner_may_close_as_soon_as_it_hears, BOTH_MEMORIES | ASLEEP | POLLING)
{
	unsigned char *expected = pattern(ROOM, 1), *local = scratch(ROOM);
	uint64_t random = 4;

	for (size_t i = 0; i < 4 + scaled(40); i++) {
		struct brief_owner brief = {
			.target = {.memory = rig->memory, .length = any_size(&random), .rights = READ_WRITE},
			.by_notice = i & 2,
			.release_first = random_below(&random, 2)};

		peer_call(rig->owner, open_briefly, &brief);
		p2prma_op op = {.action = i & 1 ? P2PRMA_GET : P2PRMA_PUT,
				.remote = remote_import(rig->context, &brief.target.handle),
				.count = brief.target.length,
				.local = memset(local, 0, ROOM),
				.signal_add = !brief.by_notice,
				.notice = brief.by_notice ? "!" : NULL,
				.notice_length = brief.by_notice};
		peer_start(rig->owner, close_when_told, &brief);
		check_eq(p2prma_submit(rig->queue, &op, 1), 1);
		peer_finish(rig->owner, &brief);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		if (op.action == P2PRMA_GET)
			check_bytes(local, expected, op.count);
		p2prma_remote_release(op.remote);
	}
}
