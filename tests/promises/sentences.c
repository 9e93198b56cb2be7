/* SPDX-License-Identifier: BSD-3-Clause */
/* After a poll, p2prma_last_error() names the owner and the cause of the last failed completion that it returned. */
#include "harness.h"

enum { LIVE_A, LIVE_B, GONE_A, GONE_B, DYING_A, DYING_B, OWNERS };

/* One way for an operation to end. */
static struct ending {
	size_t owner;
	int status;
	p2prma_op op;
} endings[8];

static char names[OWNERS][9];

static void expect_sentence(const struct ending *ending)
{
	static const struct {
		int status;
		const char *words;
	} causes[] = {
		{-ESTALE, "released"}, {-EHOSTUNREACH, "not found"}, {-ECONNRESET, "lost"}, {-ECANCELED, "cancel"}};
	const char *sentence = p2prma_last_error();

	for (size_t owner = 0; owner < OWNERS; owner++)
		if (*names[owner] && !strstr(sentence, names[owner]) != (owner != ending->owner))
			fail("the failure %d at %s came with \"%s\"", ending->status, names[ending->owner], sentence);
	for (size_t i = 0; i < COUNT_OF(causes); i++)
		if (causes[i].status == ending->status)
			check_contains(sentence, causes[i].words);
}

static struct target *add_ending(struct rig *rig, size_t index, struct peer *peer, size_t owner, int status)
{
	static uint64_t one = 1;
	struct target *target = target_open_in(peer, REGISTERED, 8, READ_WRITE, rig->context);
	char description[1024];

	check(p2prma_handle_describe(&target->handle, description, sizeof(description)) > 0);
	check_eq(sscanf(strstr(description, "owner: ") ?: "", "owner: %8s", names[owner]), 1);
	endings[index] = (struct ending){owner, status, {.action = P2PRMA_ADD, .type = P2PRMA_U64, .count = 1}};
	endings[index].op.remote = target->remote;
	endings[index].op.local = &one;
	endings[index].op.cookie = &endings[index];
	if (status == -ESTALE)
		check_ok(target_release(target));
	return target;
}

/* All have ended before the first is polled, and their remotes are gone too. Returns how many there are. */
static size_t end_many(struct rig *rig, size_t rounds)
{
	struct peer *peers[OWNERS];

	for (size_t owner = 0; owner < OWNERS; owner++) {
		peers[owner] = peer_spawn(ASLEEP, nullptr);
		int status = owner <= LIVE_B ? -ESTALE : owner <= GONE_B ? -EHOSTUNREACH : -ECONNRESET;
		struct target *target = add_ending(rig, owner, peers[owner], owner, status);

		if (status == -ECONNRESET) {
			check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
			peer_stop(peers[owner]);
		}
	}
	add_ending(rig, OWNERS, peers[LIVE_A], LIVE_A, 0);
	add_ending(rig, OWNERS + 1, peers[LIVE_B], LIVE_B, 0);
	peer_kill(peers[GONE_A]);
	peer_kill(peers[GONE_B]);
	for (size_t i = 0; i < rounds * COUNT_OF(endings); i++)
		check_eq(p2prma_submit(rig->queue, &endings[i % COUNT_OF(endings)].op, 1), 1);
	peer_kill(peers[DYING_A]);
	peer_kill(peers[DYING_B]);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	for (size_t i = 0; i < COUNT_OF(endings); i++)
		p2prma_remote_release(endings[i].op.remote);
	return rounds * COUNT_OF(endings);
}

static void poll_in_steps(size_t max)
{
	p2prma_completion completions[100];

	/* A dead owner's port may go to anybody. */
	if (on_path("tcp"))
		isolate_network();
	struct rig rig = {.context = context_open(nullptr)};
	rig.queue = queue_open(rig.context);
	for (size_t left = end_many(&rig, 12); left;) {
		const struct ending *last_failed = nullptr;

		plant_error();
		int count = p2prma_queue_poll(rig.queue, completions, max, 0);
		check_compare(count, >, 0);
		for (int i = 0; i < count; i++, left--) {
			const struct ending *ending = completions[i].cookie;

			check_eq(completions[i].status, ending->status);
			last_failed = ending->status ? ending : last_failed;
		}
		if (last_failed)
			expect_sentence(last_failed);
		else
			check(!error_is_new());
	}
	check_ok(p2prma_context_close(rig.context));
}

Standalone(sentences, one_completion_at_a_time)
{
	poll_in_steps(1);
}

Standalone(sentences, several_completions_at_a_time)
{
	poll_in_steps(7);
}

Scenario(sentences, one_owner_with_several_causes, 0)
{
	struct ending *stale = &endings[0], *cancelled = &endings[1];

	add_ending(rig, 0, rig->owner, LIVE_A, -ESTALE);
	add_ending(rig, 1, rig->owner, LIVE_A, -ECANCELED);
	p2prma_op ops[] = {stale->op, stale->op, cancelled->op, stale->op, cancelled->op};
	ops[0].cookie = nullptr;
	ops[2].signal_add = ops[4].signal_add = 1;
	check_eq(p2prma_submit(rig->queue, ops, COUNT_OF(ops)), COUNT_OF(ops));
	check_error(p2prma_flush(rig->queue, PATIENCE_MS), ESTALE);
	expect_sentence(stale);
	for (size_t i = 1; i < COUNT_OF(ops); i++) {
		plant_error();
		p2prma_completion completion = next_completion(rig->queue);

		check_eq(completion.status, ((struct ending *)completion.cookie)->status);
		expect_sentence(completion.cookie);
	}
}

Scenario(sentences, a_failure_without_a_cookie_among_others, 0)
{
	struct ending *with = &endings[0], *without = &endings[1];

	add_ending(rig, 0, rig->owner, LIVE_A, -ESTALE);
	add_ending(rig, 1, peer_spawn(ASLEEP, nullptr), LIVE_B, -ESTALE);
	without->op.cookie = nullptr;
	for (size_t first = 0; first < 2; first++) {
		for (size_t i = 0; i < 2; i++) {
			uint64_t errors = counter(rig->context, "errors");

			check_eq(p2prma_submit(rig->queue, &endings[first ^ i].op, 1), 1);
			for (int64_t deadline = now_ms() + PATIENCE_MS; counter(rig->context, "errors") == errors;) {
				check_ok(p2prma_progress(rig->context));
				check_le(now_ms(), deadline);
			}
		}
		for (size_t i = 0; i < 2; i++)
			expect_sentence(next_completion(rig->queue).cookie ? with : without);
	}
}
