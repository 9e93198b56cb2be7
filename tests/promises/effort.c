/* SPDX-License-Identifier: BSD-3-Clause */
/* Who does the work of a transfer, and how much of it one call may do. */
#include "harness.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

Scenario(effort, a_sleeping_owner_is_left_asleep_where_the_path_can_move_the_bytes, REGISTERED | ASLEEP)
{
	size_t length = 256 * KIB;
	struct target *target = target_open(rig, length, READ_WRITE);
	unsigned char *source = pattern(length, 1), *copy = scratch(length);
	char route[32];

	snprintf(route, sizeof(route), "%s.%s.bytes", test_path(), on_path("tcp") ? "served" : "moved");
	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	/* An owner that has just been at work may still be polling, and then it serves. */
	for (uint64_t moved = 0, tries = 0; moved != 2 * length; tries++) {
		uint64_t before = counter(rig->context, route);

		check_le(tries, 20);
		usleep(tries * 20'000);
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, source, length)));
		check_ok(outcome(rig->queue,
				 p2prma_get(rig->queue, target->remote, 0, memset(copy, 0, length), length)));
		check_bytes(copy, source, length);
		moved = counter(rig->context, route) - before;
	}
	target_expect(target, 0, source, length);
}

ScenarioIf(effort, bursts_that_wake_the_owner_anyway_leave_it_all_their_copies, REGISTERED | ASLEEP, on_path("shm"))
{
	constexpr size_t COUNT = 9;
	struct target *target = target_open(rig, COUNT, READ_WRITE);
	unsigned char *source = pattern(COUNT, 1);
	uint64_t moved_at_first = 0;

	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	for (int burst = 0; burst < 10; burst++) {
		for (size_t i = 0; i < COUNT; i++)
			check_ok(p2prma_put(rig->queue, target->remote, i, source + i, 1));
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		moved_at_first = burst ? moved_at_first : counter(rig->context, "shm.moved.bytes");
	}
	check_eq(counter(rig->context, "shm.moved.bytes"), moved_at_first);
	target_expect(target, 0, source, COUNT);
}

constexpr size_t LARGE = 8 * MIB;

static unsigned char *untouched_pages(void)
{
	void *pages = mmap(nullptr, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	check(pages != MAP_FAILED);
	madvise(pages, LARGE, MADV_NOHUGEPAGE);
	return pages;
}

/* Each untouched page faults once, in the thread that copies it. So this counts that thread's share, and no other's. */
static size_t bytes_first_touched(void)
{
	struct rusage usage;

	check_ok(getrusage(RUSAGE_THREAD, &usage));
	return usage.ru_minflt * getpagesize();
}

/* Submits the shape over all of the region, as so many operations in one call. Returns the bytes that it accepted. */
static size_t submit_and_stand_back(struct rig *rig, p2prma_op shape, size_t count, size_t *touched)
{
	struct pollfd completions = {.fd = p2prma_queue_fd(rig->queue), .events = POLLIN};
	p2prma_op ops[16];

	for (size_t i = 0; i < count; i++) {
		ops[i] = shape;
		ops[i].offset = i * (LARGE / count);
		ops[i].local = (char *)shape.local + ops[i].offset;
		ops[i].cookie = rig;
	}
	*touched = bytes_first_touched();
	int accepted = p2prma_submit(rig->queue, ops, count);
	*touched = bytes_first_touched() - *touched;
	check_compare(accepted, >, 0);
	for (int i = 0; i < accepted; i++) {
		check_eq(poll(&completions, 1, PATIENCE_MS), 1);
		check_ok(next_completion(rig->queue).status);
	}
	return accepted * (LARGE / count);
}

static void expect_bounded_call(struct rig *rig, struct target *target, p2prma_op shape, size_t count)
{
	static unsigned char ones[LARGE], zeros[LARGE];
	size_t touched = 0, accepted = 0;

	shape.remote = target->remote;
	memset(ones, 1, LARGE);
	/* The first pass faults in all else that is touched: the library's buffers, and its view of the region. */
	for (int pass = 0; pass < 2; pass++) {
		target_write(target, 0, ones, LARGE);
		shape.local = untouched_pages();
		accepted = submit_and_stand_back(rig, shape, count, &touched);
		if (shape.action == P2PRMA_GET)
			check_bytes(shape.local, ones, accepted);
		else
			target_expect(target, 0, zeros, shape.rows ? shape.count : accepted);
		check_ok(munmap(shape.local, LARGE));
	}
	if (touched > 2 * MIB)
		fail("one call of action %u, with %zu operations of %zu rows, copied %zu KiB", shape.action, count,
		     shape.rows, touched / KIB);
}

Scenario(effort, a_submit_copies_about_a_mebibyte_and_the_rest_needs_no_call, BOTH_MEMORIES | ASLEEP | POLLING)
{
	struct target *target = target_open(rig, LARGE + LARGE / 8, READ_WRITE);
	size_t before = bytes_first_touched();

	memset(untouched_pages(), 1, LARGE);
	if (bytes_first_touched() - before < LARGE)
		skip("this kernel does not count a fault for each page");
	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	expect_bounded_call(rig, target, (p2prma_op){.action = P2PRMA_AND, .type = P2PRMA_U64, .count = LARGE / 8}, 1);
	/* Pinning touches pages too, though it copies nothing. */
	if (on_path("verbs"))
		return;
	for (unsigned action = P2PRMA_PUT; action <= P2PRMA_GET; action++) {
		p2prma_op tile = {.action = action, .count = KIB, .rows = LARGE / KIB, .remote_stride = KIB + KIB / 8};

		expect_bounded_call(rig, target, (p2prma_op){.action = action, .count = LARGE}, 1);
		expect_bounded_call(rig, target, (p2prma_op){.action = action, .count = LARGE / 16}, 16);
		if (action == P2PRMA_PUT)
			expect_bounded_call(rig, target, tile, 1);
	}
}

Scenario(effort, an_array_behind_a_large_operation_copies_no_more, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, LARGE, READ_WRITE);
	constexpr size_t count = 16;
	p2prma_op ops[count];

	for (size_t i = 0; i < count; i++)
		ops[i] = (p2prma_op){.action = P2PRMA_PUT, .remote = target->remote, .count = 1, .local = scratch(1)};
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, scratch(LARGE), LARGE)));
	/* The service thread may finish the large one first, and then there was nothing to get wrong. */
	for (int tries = 0, status = 0; status != -ETIMEDOUT; tries++) {
		p2prma_op large = {
			.action = P2PRMA_PUT, .remote = target->remote, .count = LARGE, .local = untouched_pages()};

		check_le(tries, 100);
		check_eq(p2prma_submit(rig->queue, &large, 1), 1);
		size_t before = bytes_first_touched();
		check_eq(p2prma_submit(rig->queue, ops, count), count);
		check_le(bytes_first_touched() - before, 3 * MIB);
		status = p2prma_flush(rig->queue, 0);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		munmap(large.local, LARGE);
	}
}
