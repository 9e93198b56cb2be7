/* SPDX-License-Identifier: BSD-3-Clause */
/* Each mistake gets its error and a sentence, changes no memory, and leaves the queue working. */
#include "harness.h"

#define LENGTH 4096

static struct target *patterned_target(struct rig *rig, unsigned rights)
{
	struct target *target = target_open(rig, LENGTH, rights);

	target_write(target, 0, pattern(LENGTH, 1), LENGTH);
	return target;
}

static void expect_no_harm(struct rig *rig, struct target *target)
{
	struct target *fresh = target_open(rig, 8, READ_WRITE);

	check_ok(p2prma_put_signal(rig->queue, fresh->remote, 0, "working", 8, 1));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	target_expect(fresh, 0, "working", 8);
	target_expect(target, 0, pattern(LENGTH, 1), LENGTH);
	check_eq(target_signal(target), 0);
}

Scenario(bad_input, ranges_outside_the_region, BOTH_MEMORIES)
{
	static const struct {
		size_t offset, length;
	} ranges[] = {{0, LENGTH + 1}, {1, LENGTH},	     {LENGTH, 1},
		      {LENGTH + 1, 0}, {SIZE_MAX, 1},	     {SIZE_MAX - 7, 16},
		      {8, SIZE_MAX},   {SIZE_MAX, SIZE_MAX}, {SIZE_MAX / 2 + 1, SIZE_MAX / 2 + 1}};
	static const size_t words[] = {LENGTH, LENGTH + 8, SIZE_MAX - 7};
	struct target *target = patterned_target(rig, READ_WRITE);
	void *local = scratch(2 * LENGTH);

	/* The second pass finds the connection made and the memory mapped. */
	for (int pass = 0; pass < 2; pass++) {
		for (size_t i = 0; i < COUNT_OF(ranges); i++) {
			size_t offset = ranges[i].offset, length = ranges[i].length;

			check_error(p2prma_put(rig->queue, target->remote, offset, local, length), ERANGE);
			check_error(p2prma_get(rig->queue, target->remote, offset, local, length), ERANGE);
			check_error(p2prma_put_signal(rig->queue, target->remote, offset, local, length, 1), ERANGE);
			check_error(p2prma_get_signal(rig->queue, target->remote, offset, local, length, 1), ERANGE);
		}
		for (size_t i = 0; i < COUNT_OF(words); i++) {
			check_error(p2prma_fetch_add(rig->queue, target->remote, words[i], 1, local), ERANGE);
			check_error(p2prma_compare_swap(rig->queue, target->remote, words[i], 0, 1, local), ERANGE);
		}
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, 0, scratch(8), 8)));
	}
	check_bytes(local, scratch(2 * LENGTH), 2 * LENGTH);
	expect_no_harm(rig, target);
}

static void expect_allowed(struct rig *rig, int posted, bool allowed)
{
	if (allowed) {
		check_ok(outcome(rig->queue, posted));
	} else {
		check_eq(posted, -EACCES);
		check(error_is_new());
	}
	plant_error();
}

Scenario(bad_input, missing_rights, BOTH_MEMORIES)
{
	for (unsigned rights = 0; rights <= READ_WRITE; rights++) {
		struct target *target = patterned_target(rig, rights);
		bool readable = rights & P2PRMA_READ, writable = rights & P2PRMA_WRITE;
		p2prma_remote *remote = target->remote;
		p2prma_queue *queue = rig->queue;
		uint64_t word = 0;
		p2prma_op load = {
			.action = P2PRMA_LOAD, .type = P2PRMA_U64, .remote = remote, .count = 1, .local = &word};
		p2prma_notice notice;

		/* What is allowed here leaves the bytes as they were; what is forbidden would not. */
		expect_allowed(rig, p2prma_put(queue, remote, 0, pattern(LENGTH, writable ? 1 : 2), LENGTH), writable);
		expect_allowed(rig, p2prma_get(queue, remote, 0, &word, 8), readable);
		expect_allowed(rig, p2prma_submit(queue, &load, 1), readable);
		expect_allowed(rig, p2prma_put(queue, remote, 0, pattern(8, writable ? 1 : 2), 8), writable);
		expect_allowed(rig, p2prma_fetch_add(queue, remote, 0, !writable, NULL), writable);
		expect_allowed(rig, p2prma_fetch_add(queue, remote, 0, !writable, &word), readable && writable);
		expect_allowed(rig, p2prma_compare_swap(queue, remote, 0, 0, 1, &word), readable && writable);
		check_eq(word != 0, readable);
		expect_no_harm(rig, target);

		check_ok(perform(queue, (p2prma_op){.action = P2PRMA_PUT,
						    .remote = remote,
						    .signal_add = 1,
						    .notice = "!",
						    .notice_length = 1}));
		check_eq(target_signal(target), 1);
		check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
	}
}

Scenario(bad_input, atomics_misaligned_at_the_owner, BOTH_MEMORIES)
{
	struct target *target = patterned_target(rig, READ_WRITE);
	struct target *shifted = target_slice(target, 3, 64, READ_WRITE, rig->context);
	uint64_t word;

	for (size_t offset = 1; offset < 8; offset++) {
		check_error(p2prma_fetch_add(rig->queue, target->remote, offset, 1, &word), EINVAL);
		check_error(p2prma_compare_swap(rig->queue, target->remote, offset, 0, 1, &word), EINVAL);
	}
	check_error(p2prma_fetch_add(rig->queue, shifted->remote, 0, 1, &word), EINVAL);
	check_ok(outcome(rig->queue, p2prma_fetch_add(rig->queue, shifted->remote, 5, 0, &word)));
	check_bytes(&word, (char *)pattern(16, 1) + 8, 8);
	check_error(p2prma_fetch_add(rig->queue, shifted->remote, 8, 1, &word), EINVAL);
	expect_no_harm(rig, target);
}

Scenario(bad_input, released_regions, ANY_MEMORY | ASLEEP | POLLING)
{
	size_t length = 100000;
	struct target *target = target_open(rig, length, READ_WRITE);
	unsigned char *before = pattern(length, 1), *local = pattern(length, 2);
	p2prma_queue *queue = rig->queue;

	check_ok(outcome(queue, p2prma_put(queue, target->remote, 0, before, length)));
	check_ok(target_release(target));
	/* It probably takes the old region's slot, and perhaps its memory. */
	struct target *successor = target_open(rig, length, READ_WRITE);
	p2prma_remote *remotes[] = {target->remote, remote_import(rig->context, &target->handle)};

	for (size_t i = 0; i < COUNT_OF(remotes); i++) {
		check_error(outcome(queue, p2prma_put(queue, remotes[i], 8192, local, 8)), ESTALE);
		check_error(outcome(queue, p2prma_put(queue, remotes[i], 0, local, length)), ESTALE);
		check_error(outcome(queue, p2prma_get(queue, remotes[i], 0, local, length)), ESTALE);
		check_error(outcome(queue, p2prma_put_signal(queue, remotes[i], 0, NULL, 0, 1)), ESTALE);
		check_error(outcome(queue, p2prma_fetch_add(queue, remotes[i], 8192, 1, NULL)), ESTALE);
	}
	if (rig->memory != ALLOCATED)
		target_expect(target, 0, before, length);
	target_expect(successor, 0, scratch(length), length);
	check_eq(target_signal(successor), 0);
	expect_no_harm(rig, patterned_target(rig, READ_WRITE));
}

Scenario(bad_input, descriptors, BOTH_MEMORIES)
{
	static uint64_t local[LENGTH];
	p2prma_region *small;

	check_ok(p2prma_region_register(rig->context, local, 16, 0, &small));
	const struct {
		p2prma_op op;
		int error;
		const char *words; /* Of the check that must refuse it. */
	} cases[] = {
		{{.action = 0, .count = 8}, EINVAL, "(action"},
		{{.action = P2PRMA_XOR + 1, .type = P2PRMA_U64, .count = 1}, EINVAL, "(action"},
		{{.action = P2PRMA_PUT + 256, .count = 8}, EINVAL, "(action"},
		{{.action = P2PRMA_PUT, .type = P2PRMA_F64 + 1, .count = 1}, EINVAL, "(action"},
		{{.action = P2PRMA_ADD, .type = P2PRMA_BYTE, .count = 8}, EINVAL, "(action"},
		{{.action = P2PRMA_XOR, .type = P2PRMA_F32, .count = 1}, EINVAL, "(action"},
		{{.action = P2PRMA_AND, .type = P2PRMA_F64, .count = 1}, EINVAL, "(action"},
		{{.action = P2PRMA_COMPARE_SWAP, .type = P2PRMA_U64, .count = 1}, EINVAL, "expected values"},
		{{.action = P2PRMA_ADD, .type = P2PRMA_U32, .count = 1, .offset = 2}, EINVAL, "misaligned"},
		{{.action = P2PRMA_ADD, .type = P2PRMA_U64, .count = 1, .rows = 2, .remote_stride = 12},
		 EINVAL,
		 "misaligned"},
		{{.action = P2PRMA_PUT, .count = 8, .reserved = {1}}, EINVAL, "reserved"},
		{{.action = P2PRMA_PUT, .count = 8, .reserved = {[1] = 1}}, EINVAL, "reserved"},
		{{.action = P2PRMA_PUT, .count = 8, .notice = local, .notice_length = P2PRMA_NOTICE_MAX + 1},
		 EINVAL,
		 "the most is"},
		{{.action = P2PRMA_PUT, .count = 8, .notice_length = 1}, EINVAL, "has a length"},
		{{.action = P2PRMA_PUT, .count = 8, .rows = 2, .remote_stride = LENGTH - 7},
		 ERANGE,
		 "outside the region"},
		{{.action = P2PRMA_PUT, .type = P2PRMA_F64, .count = LENGTH / 8 + 1}, ERANGE, "outside the region"},
		{{.action = P2PRMA_PUT, .count = 17, .local_region = small}, ERANGE, "outside local_region"},
		{{.action = P2PRMA_PUT, .type = P2PRMA_U64, .count = SIZE_MAX / 8 + 2}, ERANGE, "elements overflow"},
		{{.action = P2PRMA_PUT, .count = 8, .rows = SIZE_MAX / 8 + 2}, ERANGE, "remote stride"},
		{{.action = P2PRMA_PUT, .count = 8, .rows = 3, .remote_stride = SIZE_MAX / 2 + 1},
		 ERANGE,
		 "remote stride"},
		{{.action = P2PRMA_PUT, .count = 8, .rows = 2, .remote_stride = SIZE_MAX - 15, .offset = 8},
		 ERANGE,
		 "outside the region"},
		{{.action = P2PRMA_PUT, .count = 8, .rows = 2, .remote_stride = SIZE_MAX - 7}, ERANGE, "remote stride"},
		{{.action = P2PRMA_GET, .count = 8, .rows = 3, .local_stride = SIZE_MAX / 2 + 1},
		 EINVAL,
		 "local stride"},
	};
	struct target *target = patterned_target(rig, READ_WRITE), *counted = target_open(rig, 0, 0);
	p2prma_op good = {.action = P2PRMA_PUT, .remote = counted->remote, .signal_add = 1, .cookie = counted};
	p2prma_completion completion;

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		p2prma_op batch[] = {good, cases[i].op, good};

		batch[1].remote = target->remote;
		batch[1].local = local;
		batch[1].signal_add = 1;
		batch[1].cookie = target;
		int accepted = p2prma_submit(rig->queue, batch, 3);
		plant_error();
		int error = -p2prma_submit(rig->queue, batch + 1, 2);
		if (accepted != 1 || error != cases[i].error || !strstr(p2prma_last_error(), cases[i].words))
			fail("case %zu: %d accepted, then error %d (%s)", i, accepted, error, p2prma_last_error());
		check(error_is_new());
		completion = next_completion(rig->queue);
		check(completion.cookie == counted);
		check_ok(completion.status);
	}
	check_error(perform(rig->queue, (p2prma_op){.action = P2PRMA_PUT, .count = 8, .local = local}), EINVAL);
	check_error(perform(rig->queue, (p2prma_op){.action = P2PRMA_PUT, .count = 8, .remote = target->remote}),
		    EINVAL);
	expect_no_harm(rig, target);
	check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 0);
	check_eq(target_signal(counted), COUNT_OF(cases));
}

Scenario(bad_input, region_arguments, 0)
{
	p2prma_region *region;
	char buffer[8] = "";

	check_error(p2prma_region_register(rig->context, buffer, 8, 64, &region), EINVAL);
	check_error(p2prma_region_register(rig->context, NULL, 8, READ_WRITE, &region), EINVAL);
	check_error(p2prma_region_register(rig->context, buffer, SIZE_MAX, READ_WRITE, &region), EINVAL);
	check_error(p2prma_region_alloc(rig->context, 8, 64, &region), EINVAL);
	plant_error();
	check(p2prma_region_alloc(rig->context, SIZE_MAX, READ_WRITE, &region) < 0);
	check(error_is_new());
	expect_no_harm(rig, patterned_target(rig, READ_WRITE));
}
