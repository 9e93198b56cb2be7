/* SPDX-License-Identifier: BSD-3-Clause */
/* The library's promises hold on providers that are less forgiving than Soft-RoCE. */
#include "harness.h"
#include "quirks.h"

#include <poll.h>
#include <unistd.h>

constexpr size_t LIVE = 3;
constexpr size_t PLACES = LIVE + 2;
constexpr size_t STEPS = 24;
constexpr size_t CELL = 4 * KIB;
constexpr int REUSED = 0xee;

/* Each operation has a cell of its own, in one of the live regions or one of the two released ones. */
static struct mix {
	struct target places[PLACES];
	struct step {
		p2prma_op op;
		size_t place;
		int status;
	} steps[STEPS];
	size_t first_lost, vouched; /* Signals or notices ahead of the first loss cover the steps before `vouched`. */
	uint64_t signals[LIVE];	    /* With those. */
} mix;

static bool announces(const p2prma_op *op)
{
	return op->signal_add || op->notice_length;
}

static p2prma_op random_op(uint64_t *random, bool live)
{
	static const size_t sizes[] = {8, 8, 64, 300, CELL};
	p2prma_op op = {.action = random_below(random, 3) ? P2PRMA_PUT : P2PRMA_GET,
			.count = sizes[random_below(random, COUNT_OF(sizes))]};

	switch (live ? random_below(random, 8) : -1U) {
	case 0:
	case 1:
		op.signal_add = 1;
		break;
	case 2:
		op.notice = "!";
		op.notice_length = 1;
		break;
	case 3:
		op = (p2prma_op){.action = P2PRMA_SWAP, .type = P2PRMA_U64, .count = 1};
		break;
	default:
	}
	return op;
}

static void plan_mix(struct rig *rig, uint64_t *random, bool with_cookies)
{
	static unsigned char locals[STEPS][CELL];

	mix.first_lost = 1 + random_below(random, STEPS - 1);
	mix.vouched = 0;
	for (size_t place = 0; place < PLACES; place++) {
		if (place >= LIVE) {
			mix.places[place] = *target_open(rig, sizeof(locals), READ_WRITE);
			check_ok(target_release(&mix.places[place]));
		} else {
			target_write(&mix.places[place], 0, memset(locals, 'o', sizeof(locals)), sizeof(locals));
		}
	}
	memset(locals, 'm', sizeof(locals));
	for (size_t i = 0, place = 0; i < STEPS; i++) {
		struct step *step = &mix.steps[i];

		if (i == mix.first_lost)
			place = LIVE;
		else if (random_below(random, 2))
			place = random_below(random, i < mix.first_lost ? LIVE : PLACES);
		*step = (struct step){.op = random_op(random, place < LIVE), .place = place};
		step->op.remote = mix.places[place].remote;
		step->op.offset = i * CELL;
		step->op.local = locals[i];
		step->op.cookie = with_cookies ? step : nullptr;
		if (place >= LIVE) {
			step->status = -ESTALE;
		} else if (i < mix.first_lost && announces(&step->op)) {
			mix.vouched = i + 1;
			mix.signals[place] += step->op.signal_add;
		} else if (announces(&step->op) && !with_cookies) {
			step->status = -ECANCELED;
		}
	}
}

static void expect_filled(const void *bytes, int value, size_t length)
{
	unsigned char expected[CELL];

	check_bytes(bytes, memset(expected, value, length), length);
}

static size_t size_of(const p2prma_op *op)
{
	return op->type == P2PRMA_U64 ? 8 * op->count : op->count;
}

static void reuse_what_was_vouched_for(struct peer *self, void *argument)
{
	const struct mix *theirs = argument;
	p2prma_notice notice;

	for (size_t place = 0; place < LIVE; place++)
		check_ok(p2prma_signal_wait(theirs->places[place].region, theirs->signals[place], PATIENCE_MS));
	for (const struct step *step = theirs->steps; step < theirs->steps + theirs->vouched; step++)
		if (step->op.notice_length)
			check_eq(p2prma_notice_receive(self->context, &notice, 1, PATIENCE_MS), 1);
	for (const struct step *step = theirs->steps; step < theirs->steps + theirs->vouched; step++) {
		unsigned char *cell = theirs->places[step->place].data + step->op.offset;

		expect_filled(cell, step->op.action == P2PRMA_GET ? 'o' : 'm', size_of(&step->op));
		memset(cell, REUSED, CELL);
	}
}

/* The owner gets to act on all that it has heard before the origin learns that anything was refused. */
static void let_the_owner_go_first(void)
{
	struct mix copy = mix;

	quirks.before_refusal = nullptr;
	peer_call(mix.places[0].owner, reuse_what_was_vouched_for, &copy);
}

static void run_with_cookies(p2prma_queue *queue)
{
	p2prma_op ops[STEPS];

	for (size_t i = 0; i < STEPS; i++)
		ops[i] = mix.steps[i].op;
	check_eq(p2prma_submit(queue, ops, STEPS), STEPS);
	for (size_t i = 0; i < STEPS; i++) {
		p2prma_completion completion = next_completion(queue);

		check_eq(completion.status, ((struct step *)completion.cookie)->status);
	}
}

static void run_without_cookies(p2prma_queue *queue)
{
	for (const struct step *step = mix.steps; step < mix.steps + STEPS; step++) {
		const p2prma_op *op = &step->op;

		if (announces(op) || op->action == P2PRMA_SWAP)
			check_eq(p2prma_submit(queue, op, 1), 1);
		else if (op->action == P2PRMA_PUT)
			check_ok(p2prma_put(queue, op->remote, op->offset, op->local, op->count));
		else
			check_ok(p2prma_get(queue, op->remote, op->offset, op->local, op->count));
	}
	check_error(p2prma_flush(queue, PATIENCE_MS), ESTALE);
}

static void check_mix(struct peer *owner)
{
	unsigned char cell[CELL];
	p2prma_notice notice;

	for (size_t i = 0; i < STEPS; i++) {
		const struct step *step = &mix.steps[i];
		bool get = step->op.action == P2PRMA_GET;

		if (step->status)
			continue;
		target_read(&mix.places[step->place], step->op.offset, cell, CELL);
		expect_filled(cell, i < mix.vouched ? REUSED : get ? 'o' : 'm', size_of(&step->op));
		expect_filled(step->op.local, get ? 'o' : 'm', size_of(&step->op));
		if (i < mix.vouched)
			continue;
		mix.signals[step->place] += step->op.signal_add;
		if (step->op.notice_length)
			check_eq(peer_receive(owner, &notice, 0), 1);
	}
	check_eq(peer_receive(owner, &notice, 0), 0);
	for (size_t place = 0; place < LIVE; place++)
		check_eq(target_signal(&mix.places[place]), mix.signals[place]);
}

Scenario(blame, only_what_met_a_released_region_fails_and_nothing_runs_twice, 0)
{
	uint64_t random = strtoull(getenv("TEST_SEED") ?: "1", nullptr, 0);

	for (size_t place = 0; place < LIVE; place++)
		mix.places[place] = *target_open(rig, STEPS * CELL, READ_WRITE);
	check_ok(p2prma_remote_connect(rig->queue, mix.places[0].remote, PATIENCE_MS, nullptr));
	for (size_t round = 0; round < 20 + scaled(200); round++) {
		plan_mix(rig, &random, round % 2);
		quirks.before_refusal = let_the_owner_go_first;
		(round % 2 ? run_with_cookies : run_without_cookies)(rig->queue);
		/* No completion tells of a refusal on iWARP. */
		check_eq(!!quirks.before_refusal, quirks.iwarp);
		if (quirks.before_refusal)
			let_the_owner_go_first();
		check_mix(rig->owner);
	}
	check_eq(counter(rig->context, "connections.made"), 1);
}

static struct target *doomed;

static void release_before_the_second_put(const struct ibv_send_wr *request)
{
	if (request->opcode != IBV_WR_RDMA_WRITE || request->sg_list->length != CELL / 2)
		return;
	quirks.before_request = nullptr;
	target_await_signal(doomed, 1);
	check_ok(target_release(doomed));
}

Scenario(blame, a_put_whose_signal_was_seen_succeeds_though_the_next_to_its_region_fails, 0)
{
	doomed = target_open(rig, CELL, READ_WRITE);
	p2prma_op first = {.action = P2PRMA_PUT, .remote = doomed->remote, .count = CELL, .local = scratch(CELL)};
	p2prma_op ops[] = {first, first};

	ops[0].signal_add = 1;
	ops[1].count = CELL / 2;
	for (size_t i = 0; i < 2; i++)
		ops[i].cookie = &ops[i];
	check_ok(p2prma_remote_connect(rig->queue, doomed->remote, PATIENCE_MS, nullptr));
	quirks.before_request = release_before_the_second_put;
	check_eq(p2prma_submit(rig->queue, ops, 2), 2);
	for (size_t i = 0; i < 2; i++) {
		p2prma_completion completion = next_completion(rig->queue);

		check_eq(completion.status, completion.cookie == ops ? 0 : -ESTALE);
	}
	check_eq(quirks.refusals, 1);
}

/* Long enough for both ends to stop polling, and wait for events. */
static void go_idle(void)
{
	usleep(100'000);
}

Scenario(arming, an_event_that_nobody_waited_for_does_not_cost_the_next, 0)
{
	struct target *target = target_open(rig, CELL, READ_WRITE);
	p2prma_op get = {
		.action = P2PRMA_GET, .remote = target->remote, .count = CELL, .local = scratch(CELL), .cookie = rig};
	struct pollfd completions = {.fd = p2prma_queue_fd(rig->queue), .events = POLLIN};
	p2prma_completion completion;

	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	for (uint64_t round = 1; round <= 6; round++) {
		uint64_t posts = counter(rig->context, "verbs.posts");

		go_idle();
		for (size_t at = 0; counter(rig->context, "verbs.posts") == posts; at += 16)
			check_ok(p2prma_put(rig->queue, target->remote, at, &round, 8));
		go_idle();
		get.signal_add = round % 2;
		check_eq(p2prma_submit(rig->queue, &get, 1), 1);
		check_eq(poll(&completions, 1, PATIENCE_MS), 1);
		check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 1);
		check_ok(completion.status);
	}
	check_eq(target_signal(target), 3);
	check(quirks.events > 0);
}

struct inline_sizes {
	unsigned limit, granted;
};

static void set_inline_sizes(struct peer *self, void *argument)
{
	const struct inline_sizes *sizes = argument;

	quirks.inline_limit = sizes->limit;
	quirks.inline_granted = sizes->granted;
}

Scenario(inlining, keeps_to_what_was_granted_on_a_queue_pair_and_its_replacement, 0)
{
	struct inline_sizes providers[] = {{-1U, 0}, {-1U, 12}, {48, 48}, {101, 101}, {0, 0}};
	size_t length = P2PRMA_COPY_MAX * P2PRMA_COPY_MAX;

	for (struct inline_sizes *sizes = providers; sizes < providers + COUNT_OF(providers); sizes++) {
		struct target *target = target_open(rig, length, READ_WRITE), *stale = target_open(rig, 8, READ_WRITE);
		unsigned char *source = pattern(length, sizes - providers);
		p2prma_queue *queue = queue_open(rig->context);
		size_t at = 0;

		set_inline_sizes(nullptr, sizes);
		peer_call(rig->owner, set_inline_sizes, sizes);
		quirks.inlined = 0;
		check_ok(target_release(stale));
		check_ok(p2prma_remote_connect(queue, target->remote, PATIENCE_MS, nullptr));
		for (size_t size = 1; size <= P2PRMA_COPY_MAX; at += size++) {
			check_ok(p2prma_put(queue, target->remote, at, source + at, size));
			if (size == 20)
				check_ok(p2prma_put(queue, stale->remote, 0, source, 8));
		}
		check_error(p2prma_flush(queue, PATIENCE_MS), ESTALE);
		check_ok(outcome(queue, p2prma_put_signal(queue, target->remote, at, source + at, 1, 1)));
		target_expect(target, 0, source, at + 1);
		check_eq(quirks.inlined > 0, sizes->granted > 0);
	}
}

Standalone(posting, that_fails_ends_the_connection_and_the_next_one_works)
{
	struct peer *owner = peer_spawn(ASLEEP, nullptr);
	p2prma_context *context = context_open("timeout=4");
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);

	check_ok(p2prma_remote_connect(queue, target->remote, PATIENCE_MS, nullptr));
	quirks.posts_fail = true;
	check_error(outcome(queue, p2prma_put(queue, target->remote, 0, "lost", 4)), ECONNRESET);
	quirks.posts_fail = false;
	check_ok(outcome(queue, p2prma_put(queue, target->remote, 0, "kept", 4)));
	target_expect(target, 0, "kept", 4);
	check_ok(p2prma_context_close(context));
}

Scenario(releasing, fails_for_as_long_as_the_nic_can_reach_the_memory, BOTH_MEMORIES)
{
	struct target mine = {.memory = rig->memory, .length = CELL, .rights = READ_WRITE};

	target_create(rig->context, &mine);
	p2prma_remote *remote = remote_import(rig->context, &mine.handle);
	quirks.deregistrations_fail = true;
	for (int tries = 0; tries < 2; tries++)
		check_error(p2prma_region_release(mine.region), EIO);
	quirks.deregistrations_fail = false;
	check_ok(p2prma_region_release(mine.region));
	check_error(outcome(rig->queue, p2prma_put(rig->queue, remote, 0, "late", 4)), ESTALE);
}

static void meet_a_released_region(struct peer *self, void *argument)
{
	struct target *targets = argument;

	check_ok(p2prma_put(self->queue, targets[0].remote, 0, "lost", 4));
	check_ok(p2prma_put(self->queue, targets[1].remote, 0, "kept", 4));
	for (int64_t deadline = now_ms() + PATIENCE_MS; !quirks.refusals;) {
		check_eq(p2prma_flush(self->queue, 1), -ETIMEDOUT);
		check_le(now_ms(), deadline);
	}
}

static void connect_to_both(struct peer *self, void *argument)
{
	for (struct target *target = argument; target < (struct target *)argument + 2; target++) {
		target->remote = remote_import(self->context, &target->handle);
		check_ok(p2prma_remote_connect(self->queue, target->remote, PATIENCE_MS, nullptr));
	}
}

static void flush(struct peer *self, void *status)
{
	*(int *)status = p2prma_flush(self->queue, PATIENCE_MS);
}

/* A NIC refuses without its owner's help, but a new queue pair needs it. The origin is resumed first. */
Standalone(replacing, a_queue_pair_survives_a_stop_of_the_whole_job_for_longer_than_the_timeout)
{
	struct peer *owner = peer_spawn(ASLEEP, "timeout=4"), *origin = peer_spawn(ASLEEP, "timeout=4");
	struct target targets[] = {*target_open_in(owner, REGISTERED, 8, READ_WRITE, nullptr),
				   *target_open_in(owner, REGISTERED, 8, READ_WRITE, nullptr)};
	int status = 0;

	peer_call(origin, connect_to_both, &targets);
	check_ok(target_release(&targets[0]));
	peer_stop(owner);
	peer_call(origin, meet_a_released_region, &targets);
	peer_stop(origin);
	sleep(5);
	peer_resume(origin);
	sleep(1);
	peer_resume(owner);
	peer_call(origin, flush, &status);
	check_eq(status, -ESTALE);
	target_expect(&targets[1], 0, "kept", 4);
	check_eq(peer_counter(origin, "connections.made"), 1);
}
