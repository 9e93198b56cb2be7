/* SPDX-License-Identifier: BSD-3-Clause */
/* Lists of pieces. random.c checks their results against the model. */
#include "harness.h"

#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

static p2prma_op list_of(unsigned action, struct target *target, const p2prma_piece *pieces, size_t count)
{
	return (p2prma_op){.action = action, .remote = target->remote, .pieces = pieces, .piece_count = count};
}

/* A remote's first few operations take a longer way. */
static void warm_up(struct rig *rig, struct target *target)
{
	for (int i = 0; i < 8; i++)
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, target->length / 2, &(char){}, 1)));
}

Scenario(lists, scatter_and_gather_with_one_completion_signal_and_notice, ANY_MEMORY | ASLEEP | POLLING)
{
	static const size_t widths[] = {1, 24, 300, 4 * KIB, 9000, 70000, MIB + 5};
	size_t rounds = COUNT_OF(widths) - on_path("verbs"); /* Which has no limit near the last, and is slow here. */
	size_t length = 2 * widths[rounds - 1] + 160 * KIB;
	struct target *targets[] = {target_open(rig, length, READ_WRITE), target_open(rig, length, READ_WRITE)};
	unsigned char *back = scratch(length);
	p2prma_piece *pieces = scratch(300 * sizeof(*pieces));
	p2prma_notice notice;

	for (size_t round = 0; round < rounds; round++) {
		size_t width = widths[round], count = MIN(300, MAX(2, 128 * KIB / width));
		unsigned char *source = pattern(count * width, round);
		p2prma_op op = list_of(P2PRMA_PUT, targets[0], pieces, count);

		for (size_t i = 0; i < count; i++)
			pieces[i] = (p2prma_piece){i * 2 < count ? targets[1]->remote : nullptr,
						   (count - 1 - i) * (width + 7), source + i * width, width};
		op.cookie = pieces;
		op.signal_add = 1;
		op.notice = &round;
		op.notice_length = sizeof(round);
		check_eq(p2prma_submit(rig->queue, &op, 1), 1);
		/* The origin makes no call until both have come. */
		target_await_signal(targets[0], round + 1);
		check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
		check_bytes(notice.bytes, &round, sizeof(round));
		for (size_t i = 0; i < count; i += 1 + count / 10)
			target_expect(targets[i * 2 < count], pieces[i].offset, pieces[i].local, width);
		p2prma_completion completion = next_completion(rig->queue);
		check_ok(completion.status);
		check(completion.cookie == pieces);

		for (size_t i = 0; i < count; i++)
			pieces[i].local = back + i * width;
		check_ok(perform(rig->queue, list_of(P2PRMA_GET, targets[0], pieces, count)));
		check_bytes(back, source, count * width);
		check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 0);
		check_eq(peer_receive(rig->owner, &notice, 0), 0);
		check_eq(target_signal(targets[0]), round + 1);
		check_eq(target_signal(targets[1]), 0);
	}
}

Scenario(lists, bad_ones_are_refused_by_name_before_any_byte_moves, BOTH_MEMORIES)
{
	static uint64_t words[4] = {1, 2, 3, 4};
	struct target *target = target_open(rig, 64, READ_WRITE), *read_only = target_open(rig, 64, P2PRMA_READ);
	struct target *foreign = target_open_in(peer_spawn(ASLEEP, nullptr), REGISTERED, 64, READ_WRITE, rig->context);
	p2prma_context *other = context_open(nullptr);
	p2prma_region *holder;

	check_ok(p2prma_region_register(rig->context, words, 16, 0, &holder));
	warm_up(rig, target);
	const struct {
		p2prma_op op;
		p2prma_piece last;
		int error;
		const char *words;
	} cases[] = {
		{{}, {nullptr, 60, words, 8}, ERANGE, "piece 2: 8 bytes at offset 60"},
		{{}, {nullptr, SIZE_MAX, words, 2}, ERANGE, "piece 2: "},
		{{}, {nullptr, 0, nullptr, 8}, EINVAL, "piece 2: the local buffer is NULL"},
		{{}, {read_only->remote, 0, words, 8}, EACCES, "piece 2: the handle lacks"},
		{{}, {foreign->remote, 0, words, 8}, EINVAL, "piece 2: its remote has another owner"},
		{{}, {foreign->remote, 0, words, 0}, EINVAL, "piece 2: its remote has another owner"},
		{{}, {remote_import(other, &target->handle), 0, words, 8}, EINVAL, "piece 2: the remote and the queue"},
		{{.local_region = holder}, {nullptr, 0, words + 2, 8}, ERANGE, "piece 2: the local buffer is outside"},
		{{.action = P2PRMA_ADD, .type = P2PRMA_U64}, {nullptr, 4, words, 1}, EINVAL, "piece 2: the atomic"},
		{{.type = P2PRMA_U64}, {nullptr, 0, words, SIZE_MAX / 4}, ERANGE, "piece 2: "},
		{{.action = P2PRMA_COMPARE_SWAP, .type = P2PRMA_U64}, {}, EINVAL, "compare-swap"},
		{{.offset = 8}, {}, EINVAL, "own offset"},
		{{.offset = 800}, {}, EINVAL, "own offset"},
		{{.count = 1}, {}, EINVAL, "own count"},
		{{.local = words}, {}, EINVAL, "own local"},
		{{.rows = 1}, {}, EINVAL, "own rows"},
		{{.local_stride = 8}, {}, EINVAL, "own local_stride"},
		{{.remote_stride = 8}, {}, EINVAL, "own remote_stride"},
		{{.piece_count = SIZE_MAX}, {}, EINVAL, "piece_count"},
	};
	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		p2prma_piece pieces[] = {{nullptr, 0, words, 1}, {target->remote, 8, words, 1}, cases[i].last};
		p2prma_op op = cases[i].op;

		op.action = op.action ?: P2PRMA_PUT;
		op.remote = target->remote;
		op.pieces = pieces;
		op.piece_count = op.piece_count ?: COUNT_OF(pieces);
		op.signal_add = 1;
		check_error(p2prma_submit(rig->queue, &op, 1), cases[i].error);
		check_contains(p2prma_last_error(), cases[i].words);
	}
	p2prma_op op = list_of(P2PRMA_PUT, target, nullptr, 1);
	check_error(p2prma_submit(rig->queue, &op, 1), EINVAL);
	check_contains(p2prma_last_error(), "pieces is NULL");
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	target_expect(target, 0, scratch(64), 64);
	check_eq(target_signal(target), 0);
	check_ok(p2prma_context_close(other));
}

Scenario(lists, a_failed_piece_withholds_the_signal_and_the_notice, ANY_MEMORY | ASLEEP | POLLING)
{
	constexpr size_t LENGTH = 64 * KIB;
	struct target *target = target_open(rig, LENGTH, READ_WRITE), *released = target_open(rig, LENGTH, READ_WRITE);
	char *local = scratch(3 * LENGTH);
	p2prma_notice notice;

	warm_up(rig, target);
	warm_up(rig, released);
	check_ok(target_release(released));
	for (unsigned variant = 0; variant < 16; variant++) {
		size_t width = variant & 1 ? 8 : 20000;
		p2prma_piece pieces[] = {{nullptr, 8 * KIB, local, width},
					 {released->remote, 8 * KIB, local + LENGTH, width},
					 {nullptr, 40000, local + 2 * LENGTH, width}};
		p2prma_op op = list_of(variant & 2 ? P2PRMA_GET : P2PRMA_PUT, target, pieces, COUNT_OF(pieces));

		op.signal_add = 1;
		op.notice = local;
		op.notice_length = variant & 8 ? P2PRMA_NOTICE_MAX : 0;
		op.cookie = variant & 4 ? target : nullptr;
		check_eq(p2prma_submit(rig->queue, &op, 1), 1);
		check_eq(p2prma_flush(rig->queue, PATIENCE_MS), op.cookie ? 0 : -ESTALE);
		if (op.cookie)
			check_eq(next_completion(rig->queue).status, -ESTALE);
		check_eq(p2prma_queue_poll(rig->queue, &(p2prma_completion){}, 1, 0), 0);
		check_eq(target_signal(target), 0);
		check_eq(peer_receive(rig->owner, &notice, 0), 0);
	}
	check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, local, 8, 1)));
	check_eq(target_signal(target), 1);
}

Scenario(lists, empty_ones_still_signal_and_find_a_released_region, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	const p2prma_piece nothing[2] = {};

	for (size_t count = 0; count <= 2; count++) {
		p2prma_op op = list_of(P2PRMA_LOAD, target, nothing, count);

		op.type = P2PRMA_U64;
		op.signal_add = 1;
		check_ok(perform(rig->queue, op));
		check_eq(target_signal(target), count + 1);
	}
	check_ok(target_release(target));
	check_error(perform(rig->queue, list_of(P2PRMA_PUT, target, nothing, 2)), ESTALE);
}

static void hide_from_the_kernel(struct peer *, void *argument)
{
	struct target *target = argument;
	char *page = (char *)((uintptr_t)(target->data + target->length - 8 * KIB) & -(uintptr_t)getpagesize());
	int fd = (int)syscall(SYS_memfd_secret, 0);

	if (fd < 0)
		skip("this kernel has no memfd_secret, whose pages process_vm_readv refuses");
	check_ok(ftruncate(fd, getpagesize()));
	check(mmap(page, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == page);
	close(fd);
	fill_pattern(target->data, target->length, 1);
}

StandaloneIf(lists, the_owner_takes_over_what_the_kernel_refuses_half_way, on_path("shm"))
{
	constexpr size_t LENGTH = 3 * MIB;
	constexpr size_t WIDTH = 64 * KIB;
	struct peer *owner = peer_spawn(ASLEEP, nullptr);
	p2prma_context *context = context_open(nullptr);
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, LENGTH, P2PRMA_READ, context);
	char *whole = scratch(LENGTH), *scattered = scratch(LENGTH);
	p2prma_piece pieces[LENGTH / WIDTH];

	peer_call(owner, hide_from_the_kernel, target);
	for (size_t i = 0; i < COUNT_OF(pieces); i++)
		pieces[i] = (p2prma_piece){nullptr, i * WIDTH, scattered + i * WIDTH, WIDTH};
	check_ok(outcome(queue, p2prma_get(queue, target->remote, 0, whole, LENGTH)));
	check_ok(perform(queue, list_of(P2PRMA_GET, target, pieces, COUNT_OF(pieces))));
	check_bytes(whole, pattern(LENGTH, 1), LENGTH);
	check_bytes(scattered, whole, LENGTH);
	check_ok(p2prma_context_close(context));
}

Scenario(lists, a_million_pieces_take_little_memory, BOTH_MEMORIES)
{
	size_t count = scaled(1'000'000);
	struct target *target = target_open(rig, 8 * KIB, READ_WRITE);
	p2prma_piece *pieces = scratch(count * sizeof(*pieces));
	uint64_t *previous = pattern(count * 8, 1), one = 1, sum = 0;
	p2prma_op op = list_of(P2PRMA_ADD, target, pieces, count);

	for (size_t i = 0; i < count; i++)
		pieces[i] = (p2prma_piece){nullptr, i % 1000 * 8, &one, 1};
	op.type = P2PRMA_U64;
	op.previous = previous;
	warm_up(rig, target);
	size_t before = proc_bytes("/proc/self/status", "VmHWM:");
	check_ok(perform(rig->queue, op));
	check_le(proc_bytes("/proc/self/status", "VmHWM:"), before + 8 * MIB);
	for (size_t i = 0; i < count; i++)
		sum += previous[i];
	check_eq(sum, 1000 * (count / 1000) * (count / 1000 - 1) / 2);
}
