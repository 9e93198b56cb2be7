/* SPDX-License-Identifier: BSD-3-Clause */
/* On verbs, calls of p2prma_submit() with one small put each are chained as calls of p2prma_put() are. */
#include "harness.h"

#include <sys/param.h>

constexpr size_t WINDOW = 256;

Scenario(doorbells, are_shared_by_lone_submits, BOTH_MEMORIES)
{
	uint64_t expected[WINDOW][8] = {}, fewest_posts = UINT64_MAX, fewest_completions = UINT64_MAX;
	struct target *target = target_open(rig, sizeof(expected), READ_WRITE);
	p2prma_op put = {.action = P2PRMA_PUT, .remote = target->remote, .count = 8};

	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	/* The best window counts, since a chain is rightly sent early if its thread is held up. */
	for (uint64_t window = 1; window <= 20; window++) {
		uint64_t posts = counter(rig->context, "verbs.posts");
		uint64_t completions = counter(rig->context, "verbs.completions");

		for (size_t i = 0; i < WINDOW; i++) {
			expected[i][0] = window << 32 | i;
			put.offset = i * sizeof(expected[i]);
			put.local = expected[i];
			check_eq(p2prma_submit(rig->queue, &put, 1), 1);
		}
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		posts = counter(rig->context, "verbs.posts") - posts;
		completions = counter(rig->context, "verbs.completions") - completions;
		fewest_posts = MIN(fewest_posts, posts);
		fewest_completions = MIN(fewest_completions, completions);
		target_expect(target, 0, expected, sizeof(expected));
	}
	check(fewest_posts > 0 && fewest_completions > 0);
	check_le(fewest_posts, 18);
	check_le(fewest_completions, 18);
	check_eq(peer_counter(rig->owner, "requests.served"), 0);
}
