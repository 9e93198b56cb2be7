/* SPDX-License-Identifier: BSD-3-Clause */
/* Plain puts and gets: sizes, alignments, and who owns a buffer when. */
#include "harness.h"

#include <pthread.h>
#include <unistd.h>

#define MARGIN 128

/* Around the places where an implementation is likely to change method. */
static const size_t everyday_sizes[] = {0,    1,    2,	  3,	7,     8,     9,     15,    16,	   17,
					31,   63,   64,	  65,	255,   256,   257,   511,   1000,  1025,
					4095, 4096, 4097, 8191, 16385, 32767, 65536, 65537, 200003};
static const size_t huge_sizes[] = {MIB - 1, 2 * MIB, 5 * MIB + 3};

/* The margins show any byte written beside the range, at either end of the transfer. */
static void put_and_get_each(struct rig *rig, const size_t *sizes, size_t count)
{
	size_t room = sizes[count - 1] + 2 * MARGIN;
	struct target *target = target_open(rig, room, READ_WRITE);
	unsigned char *shadow = scratch(room), *local = scratch(room), *expected = scratch(room);
	uint64_t random = 1;

	for (size_t i = 0; i < count; i++) {
		size_t size = sizes[i], window = size + 2 * MARGIN;
		size_t there = random_below(&random, MARGIN), here = random_below(&random, MARGIN);

		fill_pattern(local, window, random_next(&random));
		check_ok(p2prma_put(rig->queue, target->remote, there, local + here, size));
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		memcpy(shadow + there, local + here, size);
		target_expect(target, 0, shadow, window);

		there = random_below(&random, MARGIN);
		here = random_below(&random, MARGIN);
		memcpy(expected, local, window);
		memcpy(expected + here, shadow + there, size);
		check_ok(p2prma_get(rig->queue, target->remote, there, local + here, size));
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		check_bytes(local, expected, window);
	}
}

Scenario(transfers, odd_and_misaligned_sizes, ANY_MEMORY | ANY_OWNER)
{
	put_and_get_each(rig, everyday_sizes, COUNT_OF(everyday_sizes));
}

Scenario(transfers, a_few_bytes_across_a_page_boundary, BOTH_MEMORIES)
{
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	struct target *target = target_open(rig, 3 * page, READ_WRITE);
	unsigned char *shadow = pattern(3 * page, 1), got[48];
	size_t boundary = 2 * page - (uintptr_t)target->data % page;

	target_write(target, 0, shadow, 3 * page);
	for (size_t size = 8; size <= sizeof(got); size += 8)
		for (size_t offset = boundary - size + 1; offset < boundary; offset += size / 2 - 1) {
			check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, offset, got, size)));
			check_bytes(got, shadow + offset, size);
			fill_pattern(shadow + offset, size, offset);
			check_ok(outcome(rig->queue,
					 p2prma_put(rig->queue, target->remote, offset, shadow + offset, size)));
		}
	target_expect(target, 0, shadow, 3 * page);
}

Scenario(transfers, several_mebibytes, ANY_MEMORY | ASLEEP | POLLING)
{
	put_and_get_each(rig, huge_sizes, COUNT_OF(huge_sizes));
}

Scenario(transfers, the_whole_region_to_its_last_byte, ANY_MEMORY)
{
	static const size_t lengths[] = {0, 1, 4096, 12345};

	for (size_t i = 0; i < COUNT_OF(lengths); i++) {
		size_t length = lengths[i];
		struct target *target = target_open(rig, length, READ_WRITE);
		unsigned char *source = pattern(length, i), *copy = scratch(length);

		check_eq(p2prma_remote_length(target->remote), length);
		check_ok(p2prma_put(rig->queue, target->remote, length, NULL, 0));
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, source, length)));
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, copy, length)));
		check_bytes(copy, source, length);
		target_expect(target, 0, source, length);
	}
}

Scenario(transfers, any_number_may_be_posted_before_a_flush, BOTH_MEMORIES | ASLEEP | POLLING)
{
	size_t count = scaled(50000), length = count * 24;
	struct target *target = target_open(rig, length, READ_WRITE);
	unsigned char *source = pattern(length, 1), *copy = scratch(length);

	for (size_t at = 0; at < length; at += 24)
		check_ok(p2prma_put(rig->queue, target->remote, at, source + at, 24));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	target_expect(target, 0, source, length);
	for (size_t at = 0; at < length; at += 24)
		check_ok(p2prma_get(rig->queue, target->remote, at, copy + at, 24));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_bytes(copy, source, length);
}

static void *resume_soon(void *peer)
{
	usleep(100'000);
	peer_resume(peer);
	return NULL;
}

Scenario(transfers, posting_waits_where_a_submit_is_refused, 0)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	uint64_t one = 1, accepted = 0;
	p2prma_op add = {.action = P2PRMA_ADD, .type = P2PRMA_U64, .remote = target->remote, .count = 1, .local = &one};
	pthread_t thread;
	int status;

	peer_stop(rig->owner);
	while ((status = p2prma_submit(rig->queue, &add, 1)) == 1)
		check_le(++accepted, 10'000'000);
	check_eq(status, -EAGAIN);
	check_ok(pthread_create(&thread, NULL, resume_soon, rig->owner));
	check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, target->remote, 0, 1, NULL)));
	check_ok(pthread_join(thread, NULL));
	target_expect(target, 0, &(uint64_t){accepted + 1}, 8);
}

/* The first puts are posted before the connection exists, so they have to be kept somewhere. */
Scenario(transfers, small_sources_are_free_at_once, BOTH_MEMORIES | ASLEEP | POLLING)
{
	size_t length = 2 * P2PRMA_COPY_MAX * P2PRMA_COPY_MAX;
	struct target *target = target_open(rig, length, READ_WRITE);
	unsigned char *expected = scratch(length), source[P2PRMA_COPY_MAX];

	peer_stop(rig->owner);
	for (size_t i = 0; i < 2 * P2PRMA_COPY_MAX; i++) {
		size_t size = P2PRMA_COPY_MAX - i % P2PRMA_COPY_MAX, at = i * P2PRMA_COPY_MAX;

		fill_pattern(source, size, i);
		memcpy(expected + at, source, size);
		if (i % 5)
			check_ok(p2prma_put(rig->queue, target->remote, at, source, size));
		else
			check_ok(p2prma_put_signal(rig->queue, target->remote, at, source, size, 1));
		memset(source, 0xee, size);
		if (i == P2PRMA_COPY_MAX / 2) {
			check_eq(counter(rig->context, "connections.made"), 0);
			peer_resume(rig->owner);
		}
	}
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	target_expect(target, 0, expected, length);
}

Scenario(transfers, local_buffers_inside_a_region, ANY_MEMORY)
{
	size_t length = 100001;
	struct target *target = target_open(rig, length, READ_WRITE);
	struct target mine = {.memory = rig->memory, .length = 3 * length};

	/* It gives peers no rights, which is no concern of its own process. */
	target_create(rig->context, &mine);
	fill_pattern(mine.data, length, 1);
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, mine.data, length)));
	check_ok(p2prma_get(rig->queue, target->remote, 0, mine.data + length, length));
	check_ok(perform(rig->queue, (p2prma_op){.action = P2PRMA_GET,
						 .remote = target->remote,
						 .count = length,
						 .local = mine.data + 2 * length,
						 .local_region = mine.region}));
	for (size_t part = 0; part < 3; part++)
		check_bytes(mine.data + part * length, pattern(length, 1), length);
}

Scenario(transfers, a_handle_of_my_own_context, ANY_MEMORY)
{
	size_t length = 300000;
	struct target mine = {.memory = rig->memory, .length = length, .rights = READ_WRITE};
	unsigned char *source = pattern(length, 1), *copy = scratch(length);
	uint64_t previous = 1;
	p2prma_notice notice;

	target_create(rig->context, &mine);
	p2prma_remote *remote = remote_import(rig->context, &mine.handle);
	check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, remote, 0, 5, &previous)));
	check_eq(previous, 0);
	check_eq(*(uint64_t *)mine.data, 5);
	check_ok(p2prma_put_signal(rig->queue, remote, 0, source, length, 2));
	check_ok(p2prma_signal_wait(mine.region, 2, PATIENCE_MS));
	check_bytes(mine.data, source, length);
	check_ok(perform(rig->queue, (p2prma_op){.action = P2PRMA_GET,
						 .remote = remote,
						 .count = length,
						 .local = copy,
						 .notice = "me",
						 .notice_length = 2}));
	check_bytes(copy, source, length);
	check_eq(p2prma_notice_receive(rig->context, &notice, 1, PATIENCE_MS), 1);
	check_ok(p2prma_region_release(mine.region));
	check_error(outcome(rig->queue, p2prma_put(rig->queue, remote, 0, source, 8)), ESTALE);
}

Scenario(transfers, posted_work_survives_releasing_and_closing, BOTH_MEMORIES)
{
	size_t part = 300000;
	struct target *target = target_open(rig, 3 * part, READ_WRITE);
	unsigned char *source = pattern(3 * part, 1);
	p2prma_remote *brief = remote_import(rig->context, &target->handle);

	peer_stop(rig->owner);
	check_ok(p2prma_put(rig->queue, brief, 0, source, part));
	p2prma_remote_release(brief);
	check_eq(p2prma_flush(rig->queue, 0), -ETIMEDOUT);
	peer_resume(rig->owner);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	target_expect(target, 0, source, part);

	check_ok(p2prma_put(rig->queue, target->remote, part, source + part, part));
	check_ok(p2prma_queue_close(rig->queue));
	target_expect(target, 0, source, 2 * part);

	check_ok(p2prma_put(queue_open(rig->context), target->remote, 2 * part, source + 2 * part, part));
	check_ok(p2prma_context_close(rig->context));
	rig->context = NULL;
	target_expect(target, 0, source, 3 * part);
}

Scenario(put, only_small_ones_are_held_for_batching, BOTH_MEMORIES | ASLEEP | POLLING)
{
	static const size_t lengths[] = {P2PRMA_COPY_MAX + 1, 5000, 70001};
	struct target *target = target_open(rig, 70001, READ_WRITE);
	unsigned char *landed = scratch(70001);

	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, NULL));
	for (size_t i = 0; i < COUNT_OF(lengths); i++) {
		const void *source = pattern(lengths[i], i + 1);
		int64_t deadline = now_ms() + PATIENCE_MS;

		check_ok(p2prma_put(rig->queue, target->remote, 0, source, lengths[i]));
		do {
			check_le(now_ms(), deadline);
			target_read(target, 0, landed, lengths[i]);
		} while (memcmp(landed, source, lengths[i]));
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
}

static void await_first_signal(struct peer *self, void *target)
{
	check_ok(p2prma_signal_wait(((struct target *)target)->region, 1, PATIENCE_MS));
}

Scenario(put, a_large_one_has_the_help_of_an_owner_that_sleeps_for_its_signal, ASLEEP)
{
	size_t length = 3 * MIB + 1;
	const void *source = pattern(length, 1);

	/* The owner may be slow to begin its wait. */
	for (int tries = 1; !peer_counter(rig->owner, "requests.served"); tries++) {
		struct target *target = target_open(rig, length, READ_WRITE);

		check_le(tries, 10);
		peer_start(rig->owner, await_first_signal, target);
		usleep(tries * 50000);
		check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, source, length, 1)));
		peer_finish(rig->owner, target);
		target_expect(target, 0, source, length);
	}
}
