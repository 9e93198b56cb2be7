/* SPDX-License-Identifier: BSD-3-Clause */
/* Operations that are like the one before take short cuts: they share checks, records, batches and system calls. */
#include "harness.h"

#define LENGTH (512 * KIB)
#define PIECE (64 * KIB)

static struct target *connected_target(struct rig *rig, size_t length, uint64_t seed)
{
	struct target *target = target_open(rig, length, READ_WRITE);

	target_write(target, 0, pattern(length, seed), length);
	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, NULL));
	return target;
}

Scenario(runs, of_any_width_and_length_and_to_any_region, ASLEEP | POLLING)
{
	static const size_t limits[] = {8, 70, 300, 5000, 17000, 70000};
	struct target *targets[] = {connected_target(rig, LENGTH, 1), connected_target(rig, LENGTH, 2)};
	unsigned char *contents[] = {pattern(LENGTH, 1), pattern(LENGTH, 2)};
	unsigned char *local = scratch(LENGTH), *expected = scratch(LENGTH);
	uint64_t random = 4;

	for (size_t round = 0; round < scaled(100); round++) {
		fill_pattern(local, LENGTH, random_next(&random));
		memcpy(expected, local, LENGTH);
		for (size_t at = 0; at < LENGTH;) {
			size_t width = 1 + random_below(&random, limits[random_below(&random, COUNT_OF(limits))]);
			size_t which = random_below(&random, 2),
			       count = 1 + random_below(&random, width < 300 ? 150 : 20);
			bool put = random_below(&random, 2);

			for (; count-- && at < LENGTH; at += width) {
				width = width < LENGTH - at ? width : LENGTH - at;
				if (put) {
					check_ok(p2prma_put(rig->queue, targets[which]->remote, at, local + at, width));
					memcpy(contents[which] + at, expected + at, width);
				} else {
					check_ok(p2prma_get(rig->queue, targets[which]->remote, at, local + at, width));
					memcpy(expected + at, contents[which] + at, width);
				}
			}
		}
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		check_bytes(local, expected, LENGTH);
		target_expect(targets[round % 2], 0, contents[round % 2], LENGTH);
	}
}

static void start_run(p2prma_queue *queue, p2prma_remote *remote, bool put, uint64_t words[static 40])
{
	for (size_t i = 0; i < 40; i++)
		check_ok(put ? p2prma_put(queue, remote, 8 * i, &words[i], 8)
			     : p2prma_get(queue, remote, 8 * i, &words[i], 8));
}

Scenario(runs, lend_no_range_and_no_right_to_what_follows, ASLEEP | POLLING)
{
	struct target *whole = connected_target(rig, KIB, 1), *blind = target_slice(whole, 0, KIB, 0, NULL);
	uint64_t words[40] = {0};

	for (int put = 0; put < 2; put++) {
		p2prma_remote *remote = remote_import(rig->context, &whole->handle);

		start_run(rig->queue, remote, put, words);
		check_error(put ? p2prma_put(rig->queue, remote, KIB - 63, words, 64)
				: p2prma_get(rig->queue, remote, KIB - 7, words, 8),
			    ERANGE);
		start_run(rig->queue, remote, put, words);
		/* The allocator is likely to give the next remote the same address. */
		p2prma_remote_release(remote);
		remote = remote_import(rig->context, &blind->handle);
		check_error(put ? p2prma_put(rig->queue, remote, 0, words, 8)
				: p2prma_get(rig->queue, remote, 0, words, 8),
			    EACCES);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
}

Scenario(runs, of_every_short_width_reach_the_last_byte_and_no_further, ANY_MEMORY | POLLING)
{
	size_t length = 16 * KIB;
	struct target *target = connected_target(rig, length, 1);
	unsigned char *contents = pattern(length, 1), *copy = scratch(length);

	for (size_t width = 1; width <= 300; width++) {
		size_t first = length - 2 * width, last = length - width;

		fill_pattern(contents + first, 2 * width, width);
		check_ok(p2prma_put(rig->queue, target->remote, first, contents + first, width));
		check_error(p2prma_put(rig->queue, target->remote, last + 1, copy, width), ERANGE);
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, last, contents + last, width)));
		check_ok(p2prma_get(rig->queue, target->remote, first, copy + first, width));
		check_error(p2prma_get(rig->queue, target->remote, last + 1, copy, width), ERANGE);
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, last, copy + last, width)));
		check_bytes(copy + first, contents + first, 2 * width);
	}
	target_expect(target, 0, contents, length);
}

Scenario(runs, a_stale_one_leaves_its_neighbours_whole, ASLEEP | POLLING)
{
	struct target *live = connected_target(rig, KIB, 1), *stale = connected_target(rig, KIB, 2);
	uint64_t before[40], untouched[40] = {0}, after[40];

	check_ok(target_release(stale));
	start_run(rig->queue, live->remote, false, before);
	start_run(rig->queue, stale->remote, false, untouched);
	start_run(rig->queue, live->remote, false, after);
	check_error(p2prma_flush(rig->queue, PATIENCE_MS), ESTALE);
	check_bytes(before, pattern(KIB, 1), sizeof(before));
	check_bytes(after, before, sizeof(after));
	check_bytes(untouched, scratch(KIB), sizeof(untouched));
}

Scenario(runs, a_stale_one_cancels_the_short_signal_behind_it, ASLEEP | POLLING)
{
	struct target *live = connected_target(rig, KIB, 1), *stale = connected_target(rig, KIB, 2);
	uint64_t words[40] = {0};

	check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, live->remote, 0, words, 8, 1)));
	check_ok(target_release(stale));
	peer_stop(rig->owner);
	start_run(rig->queue, stale->remote, true, words);
	check_ok(p2prma_put_signal(rig->queue, live->remote, 0, words, 8, 1));
	peer_resume(rig->owner);
	check_error(p2prma_flush(rig->queue, PATIENCE_MS), ESTALE);
	check_eq(target_signal(live), 1);
}

/* An origin may see for itself that a put is stale. An atomic on registered memory is always the owner's to refuse. */
Scenario(runs, an_owner_cancels_a_signal_behind_a_loss_that_only_it_knows_of, ASLEEP | POLLING)
{
	struct target *live = connected_target(rig, KIB, 1), *stale = connected_target(rig, KIB, 2);
	uint64_t previous;

	check_ok(target_release(stale));
	peer_stop(rig->owner);
	check_ok(p2prma_fetch_add(rig->queue, stale->remote, 0, 1, &previous));
	check_ok(p2prma_put_signal(rig->queue, live->remote, 0, "x", 1, 1));
	check_eq(p2prma_flush(rig->queue, 0), -ETIMEDOUT);
	check_eq(counter(rig->context, "errors"), 0);
	peer_resume(rig->owner);
	check_error(p2prma_flush(rig->queue, PATIENCE_MS), ESTALE);
	check_eq(target_signal(live), 0);
}

Scenario(runs, fetch_adds_and_gets_share_one, ASLEEP | POLLING)
{
	struct target *target = target_open(rig, KIB, READ_WRITE);
	uint64_t before[100], seen[100];

	target_write(target, 8, &(uint64_t){77}, 8);
	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, NULL));
	for (size_t i = 0; i < COUNT_OF(before); i++) {
		check_ok(p2prma_fetch_add(rig->queue, target->remote, 0, 3, &before[i]));
		check_ok(p2prma_get(rig->queue, target->remote, 8, &seen[i], 8));
	}
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	for (size_t i = 0; i < COUNT_OF(before); i++)
		check(before[i] == 3 * i && seen[i] == 77);
}

Scenario(runs, gets_see_nothing_of_a_put_behind_their_fence, ASLEEP | POLLING)
{
	struct target *target = connected_target(rig, LENGTH, 0);
	unsigned char *local = scratch(LENGTH), *old = pattern(LENGTH, 0);

	for (uint64_t round = 1; round <= scaled(40); round++) {
		for (size_t at = 0; at < LENGTH; at += PIECE)
			check_ok(p2prma_get(rig->queue, target->remote, at, local + at, PIECE));
		check_ok(p2prma_fence(rig->queue));
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, LENGTH - 8, &round, 8)));
		check_bytes(local, old, LENGTH);
		memcpy(old + LENGTH - 8, &round, 8);
	}
}

/* More than any socket holds, and enough to be copied past the caches. */
Scenario(runs, a_long_walk_in_odd_steps, BOTH_MEMORIES | ASLEEP | POLLING)
{
	/* On tcp an owner that is stopped fills the socket part of the way through a payload. */
	bool stalls = on_path("tcp");
	size_t step = 70001, length = (stalls ? 48 * MIB : scaled(48 * MIB)) / step * step;
	struct target *target = connected_target(rig, length + 1, 0);
	unsigned char *source = pattern(length + 3, 1), *back = scratch(length + 5);

	if (stalls)
		peer_stop(rig->owner);
	for (size_t at = 0; at < length; at += step)
		check_ok(p2prma_put(rig->queue, target->remote, 1 + at, source + 3 + at, step));
	if (stalls)
		peer_resume(rig->owner);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	target_expect(target, 1, source + 3, length);
	for (size_t at = 0; at < length; at += step)
		check_ok(p2prma_get(rig->queue, target->remote, 1 + at, back + 5 + at, step));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_bytes(back + 5, source + 3, length);
}

Scenario(runs, a_long_walk_in_odd_tiles, BOTH_MEMORIES | POLLING)
{
	size_t width = 777, stride = 2 * width + 5, rows = 50, bands = scaled(700), length = bands * rows * stride;
	struct target *target = target_open(rig, length, READ_WRITE);
	unsigned char *source = pattern(length, 1), *expected = scratch(length), *back = scratch(length);

	for (size_t row = 0; row < bands * rows; row++)
		memcpy(expected + row * stride, source + row * stride, 2 * width);
	for (uint32_t action = P2PRMA_PUT; action <= P2PRMA_GET; action++) {
		for (size_t tile = 0; tile < 2 * bands; tile++) {
			size_t at = tile / 2 * rows * stride + tile % 2 * width;

			submit_patiently(rig->queue, (p2prma_op){.action = action,
								 .remote = target->remote,
								 .offset = at,
								 .count = width,
								 .local = (action == P2PRMA_PUT ? source : back) + at,
								 .rows = rows,
								 .local_stride = stride,
								 .remote_stride = stride});
		}
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
	target_expect(target, 0, expected, length);
	check_bytes(back, expected, length);
}

Scenario(runs, their_larger_puts_arrive_with_no_further_call, ASLEEP | POLLING)
{
	struct target *target = connected_target(rig, LENGTH, 0);
	unsigned char *landed = scratch(LENGTH);

	for (size_t width = P2PRMA_COPY_MAX + 1; width <= PIECE; width *= 5) {
		unsigned char *source = pattern(5 * width, width);
		int64_t deadline = now_ms() + PATIENCE_MS;

		for (size_t at = 0; at < 5 * width; at += width)
			check_ok(p2prma_put(rig->queue, target->remote, at, source + at, width));
		do {
			check_le(now_ms(), deadline);
			target_read(target, 0, landed, 5 * width);
		} while (memcmp(landed, source, 5 * width));
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
}
