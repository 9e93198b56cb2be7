/* SPDX-License-Identifier: BSD-3-Clause */
/* P2PRMA_SHARE_PAGES. Here the test's own process is the owner, so that it can look at its memory. */
#include "harness.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())
#define LENGTH (16 * PAGE)
#define SHARING (READ_WRITE | P2PRMA_SHARE_PAGES)

/* A buffer, and what it should hold. */
struct buffer {
	unsigned char *data, *shadow;
	uint64_t seed;
};

struct visit {
	p2prma_handle handle;
	size_t offset, length;
	uint64_t seed;
};

static struct buffer adopt(void *data)
{
	check(data && data != MAP_FAILED);
	fill_pattern(data, LENGTH, 0);
	return (struct buffer){.data = data, .shadow = pattern(LENGTH, 0)};
}

static struct buffer map_buffer(int flags, int descriptor)
{
	return adopt(mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, flags, descriptor, 0));
}

static p2prma_region *expose(struct rig *rig, void *data, size_t length, unsigned flags)
{
	p2prma_region *region;

	check_ok(p2prma_region_register(rig->context, data, length, flags, &region));
	check(p2prma_region_data(region) == data);
	return region;
}

static bool is_shared(const void *address)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512], *rest;
	bool shared = false;

	check(maps);
	while (fgets(line, sizeof(line), maps)) {
		uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);

		if (start <= (uintptr_t)address && (uintptr_t)address < end)
			shared = rest[4] == 's';
	}
	fclose(maps);
	return shared;
}

static void put_and_get_back(struct peer *self, void *argument)
{
	struct visit *visit = argument;
	p2prma_remote *remote = remote_import(self->context, &visit->handle);
	void *source = pattern(visit->length, visit->seed), *copy = scratch(visit->length);

	check_ok(p2prma_remote_connect(self->queue, remote, PATIENCE_MS, NULL));
	check_ok(outcome(self->queue, p2prma_put(self->queue, remote, visit->offset, source, visit->length)));
	check_ok(outcome(self->queue, p2prma_get(self->queue, remote, visit->offset, copy, visit->length)));
	check_bytes(copy, source, visit->length);
	p2prma_remote_release(remote);
}

/* Has the peer write that range of a region. Nothing else in the buffer may change. */
static void expect_reachable(struct rig *rig, struct buffer *buffer, p2prma_region *region, size_t offset,
			     size_t length)
{
	struct visit visit = {.offset = offset, .length = length, .seed = ++buffer->seed};
	size_t start = (unsigned char *)p2prma_region_data(region) - buffer->data;

	check_ok(p2prma_region_export(region, &visit.handle));
	peer_call(rig->owner, put_and_get_back, &visit);
	fill_pattern(buffer->shadow + start + offset, length, visit.seed);
	check_bytes(buffer->data, buffer->shadow, LENGTH);
}

static void expect_private_again(struct buffer *buffer)
{
	check_bytes(buffer->data, buffer->shadow, LENGTH);
	for (size_t at = 0; at < LENGTH; at += PAGE)
		check(!is_shared(buffer->data + at));
}

Scenario(share_pages, whole_pages_move_and_partial_ones_stay, 0)
{
	struct buffer buffer = map_buffer(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	size_t head = 100, length = head + 10 * PAGE + 200;
	p2prma_region *region = expose(rig, buffer.data + 2 * PAGE - head, length, SHARING);

	check_bytes(buffer.data, buffer.shadow, LENGTH);
	check(!is_shared(buffer.data + PAGE) && !is_shared(buffer.data + 12 * PAGE));
	expect_reachable(rig, &buffer, region, head, 10 * PAGE);
	if (on_path("shm")) {
		check(is_shared(buffer.data + 2 * PAGE) && is_shared(buffer.data + 11 * PAGE));
		check_eq(peer_counter(rig->owner, "shm.mapped.bytes"), 20 * PAGE);
	}
	expect_reachable(rig, &buffer, region, 0, head);
	expect_reachable(rig, &buffer, region, head - 1, 2);
	expect_reachable(rig, &buffer, region, length - 201, 2);
	expect_reachable(rig, &buffer, region, length - 200, 200);
	expect_reachable(rig, &buffer, region, 0, length);
	check_ok(p2prma_region_release(region));
	expect_private_again(&buffer);

	region = expose(rig, buffer.data + 1, 2 * PAGE - 2, SHARING);
	expect_reachable(rig, &buffer, region, 0, 2 * PAGE - 2);
	expect_private_again(&buffer);
}

Scenario(share_pages, heap_memory_and_its_neighbours_survive, 0)
{
	for (int round = 0; round < 3; round++) {
		struct buffer before = adopt(malloc(LENGTH)), buffer = adopt(malloc(LENGTH)),
			      after = adopt(malloc(LENGTH));
		p2prma_region *region = expose(rig, buffer.data, LENGTH, SHARING);

		expect_reachable(rig, &buffer, region, 0, LENGTH);
		check_ok(p2prma_region_release(region));
		struct buffer *all[] = {&before, &buffer, &after};
		for (size_t i = 0; i < COUNT_OF(all); i++) {
			expect_private_again(all[i]);
			free(all[i]->data);
		}
	}
}

Scenario(share_pages, overlapping_regions_work_and_are_released_in_either_order, 0)
{
	for (int variant = 0; variant < 8; variant++) {
		struct buffer buffer = map_buffer(MAP_PRIVATE | MAP_ANONYMOUS, -1);
		p2prma_region *regions[2];
		int first = variant & 1;

		regions[0] = expose(rig, buffer.data, 10 * PAGE, variant & 2 ? SHARING : READ_WRITE);
		expect_reachable(rig, &buffer, regions[0], 0, 10 * PAGE);
		regions[1] = expose(rig, buffer.data + 6 * PAGE, 10 * PAGE, variant & 4 ? SHARING : READ_WRITE);
		check(!is_shared(buffer.data + 15 * PAGE));
		for (int i = 0; i < 2; i++)
			expect_reachable(rig, &buffer, regions[i], 0, 10 * PAGE);
		check_ok(p2prma_region_release(regions[first]));
		expect_reachable(rig, &buffer, regions[!first], 0, 10 * PAGE);
		check_ok(p2prma_region_release(regions[!first]));
		expect_private_again(&buffer);
	}
}

Scenario(share_pages, memory_that_cannot_move_keeps_its_backing, 0)
{
	int file = memfd_create("backing", 0);
	unsigned char *in_file = scratch(LENGTH);

	check_ok(ftruncate(file, LENGTH));
	struct buffer shared = map_buffer(MAP_SHARED, file);
	expect_reachable(rig, &shared, expose(rig, shared.data, LENGTH, SHARING), 0, LENGTH);
	check_eq(pread(file, in_file, LENGTH, 0), LENGTH);
	check_bytes(in_file, shared.shadow, LENGTH);

	struct buffer private = map_buffer(MAP_PRIVATE, file);
	expect_reachable(rig, &private, expose(rig, private.data, LENGTH, SHARING), 8, LENGTH - 8);
	expect_private_again(&private);
	check_bytes(shared.data, shared.shadow, LENGTH);

	/* Anonymous but for one page in the middle. */
	struct buffer mixed = map_buffer(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	check(mmap(mixed.data + 5 * PAGE, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
	expect_reachable(rig, &mixed, expose(rig, mixed.data, LENGTH, SHARING), 0, LENGTH);
	check_bytes(shared.data, mixed.shadow + 5 * PAGE, PAGE);
	check_eq(peer_counter(rig->owner, "shm.mapped.bytes"), 0);
}

Scenario(share_pages, a_forked_child_gets_private_copies, 0)
{
	struct buffer buffer = map_buffer(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	p2prma_region *region = expose(rig, buffer.data, LENGTH, SHARING);
	int go[2], status;
	char byte;

	expect_reachable(rig, &buffer, region, 0, LENGTH);
	check_ok(pipe(go));
	pid_t child = fork();
	if (!child) {
		check_eq(read(go[0], &byte, 1), 1);
		expect_private_again(&buffer);
		memset(buffer.data, 0xcc, LENGTH);
		_exit(0);
	}
	/* The child must miss even what is written the moment that fork returns. */
	buffer.shadow[LENGTH - 1] = ++buffer.data[LENGTH - 1];
	expect_reachable(rig, &buffer, region, 0, LENGTH / 2);
	check_eq(write(go[1], "", 1), 1);
	check_eq(waitpid(child, &status, 0), child);
	check_ok(status);
	expect_reachable(rig, &buffer, region, 0, 8);
}

Scenario(share_pages, closing_the_context_moves_them_back, 0)
{
	struct buffer buffer = map_buffer(MAP_PRIVATE | MAP_ANONYMOUS, -1);

	expect_reachable(rig, &buffer, expose(rig, buffer.data, LENGTH, SHARING), 0, LENGTH);
	check_ok(p2prma_context_close(rig->context));
	rig->context = NULL;
	expect_private_again(&buffer);
}
