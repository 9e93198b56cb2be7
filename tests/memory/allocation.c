/* SPDX-License-Identifier: BSD-3-Clause */
/* What p2prma_region_alloc() grants, keeps and gives back. Here the test's own process is the owner. */
#include "inspect.h"

#include <sys/resource.h>

static p2prma_region *allocate(struct rig *rig, size_t length)
{
	p2prma_region *region;

	check_ok(p2prma_region_alloc(rig->context, length, READ_WRITE, &region));
	return region;
}

Scenario(allocation, what_malloc_refuses_is_refused, 0)
{
	size_t all = proc_bytes("/proc/meminfo", "MemTotal:") + proc_bytes("/proc/meminfo", "SwapTotal:");
	const size_t lengths[] = {all / 4, all / 2, 2 * all, 50 * all, PTRDIFF_MAX, SIZE_MAX - 100, SIZE_MAX};

	for (size_t i = 0; i < COUNT_OF(lengths); i++) {
		int expected = malloc_grants(lengths[i]) ? 0 : -ENOMEM;
		p2prma_region *region = nullptr;

		check_eq(p2prma_region_alloc(rig->context, lengths[i], READ_WRITE, &region), expected);
		check_ok(p2prma_region_release(region));
	}
}

static void expect_room_for(struct rig *rig, size_t room, size_t length)
{
	p2prma_region **regions = scratch((room / length + 2) * sizeof(*regions));
	size_t count = 0;
	int status;

	while (!(status = p2prma_region_alloc(rig->context, length, READ_WRITE, &regions[count])))
		check_le(++count, room / length);
	check_eq(status, -ENOMEM);
	check_le(room / length / 10 * 9, count);
	while (count)
		check_ok(p2prma_region_release(regions[--count]));
}

Scenario(allocation, limits_on_the_sum_hold_as_for_malloc, 0)
{
	for (int i = 0; i < 2; i++) {
		set_limit(i ? RLIMIT_AS : RLIMIT_DATA,
			  proc_bytes("/proc/self/status", i ? "VmSize:" : "VmData:") + 700 * MIB);
		expect_room_for(rig, 700 * MIB, 40 * MIB);
		expect_room_for(rig, 700 * MIB, 3 * MIB);
		set_limit(i ? RLIMIT_AS : RLIMIT_DATA, RLIM_INFINITY);
	}
}

Scenario(allocation, released_memory_goes_back_at_once_but_for_a_cache_and_that_when_idle, 0)
{
	static const size_t lengths[] = {200, 3000, 20 * KIB, 256 * KIB, 700 * KIB, 40 * MIB};
	constexpr size_t total = 80 * MIB;
	p2prma_region **regions = scratch(total / *lengths * sizeof(*regions));
	int store = open_store(getpid());

	for (size_t i = 0; i < COUNT_OF(lengths); i++) {
		size_t count = total / lengths[i];

		for (size_t made = 0; made < count; made++)
			memset(p2prma_region_data(regions[made] = allocate(rig, lengths[i])), 1, lengths[i]);
		check_le(total - MIB, store_resident(store));
		/* One that stays must not keep its neighbours. */
		for (size_t left = count; left > (count > 2); left--)
			check_ok(p2prma_region_release(regions[left - 1]));
		check_le(store_resident(store), 20 * MIB);
	}
	await_store_resident(store, 2 * MIB);
}

/* Now and then a large release has the free runs discarded, whose ends share pages with regions that stay. */
Scenario(allocation, every_byte_comes_zeroed_and_stays_as_written, 0)
{
	struct {
		p2prma_region *region;
		size_t length;
	} live[300] = {};
	unsigned char *zeros = scratch(MIB), *ones = memset(scratch(MIB), 1, MIB);
	uint64_t random = 1;

	for (size_t round = 0; round < scaled(20000); round++) {
		typeof(*live) *one = &live[random_below(&random, COUNT_OF(live))];

		check(!one->region || !memcmp(p2prma_region_data(one->region), ones, one->length));
		check_ok(p2prma_region_release(one->region));
		if (!random_below(&random, 200))
			check_ok(p2prma_region_release(allocate(rig, 17 * MIB)));
		one->length = random_below(&random, (size_t)2 << random_below(&random, 20));
		one->region = allocate(rig, one->length);
		check(!memcmp(p2prma_region_data(one->region), zeros, one->length));
		memset(p2prma_region_data(one->region), 1, one->length);
	}
}

struct visit {
	p2prma_handle handle;
	unsigned char mark;
};

static void mark_both_ends(struct peer *self, void *argument)
{
	struct visit *visit = argument;
	p2prma_remote *remote = remote_import(self->context, &visit->handle);

	check_ok(p2prma_put(self->queue, remote, 0, &visit->mark, 1));
	check_ok(outcome(self->queue,
			 p2prma_put(self->queue, remote, p2prma_remote_length(remote) - 1, &visit->mark, 1)));
	p2prma_remote_release(remote);
}

/* The peer keeps mappings of segments that have gone, while others of other sizes take their offsets. */
Scenario(allocation, offsets_are_reused_by_any_size_and_kind_and_come_zeroed, 0)
{
	struct {
		p2prma_region *region;
		unsigned char *data, mark;
		size_t length;
		bool allocated;
	} live[6] = {};
	uint64_t random = 1;

	set_limit(RLIMIT_FSIZE, 1024 * MIB);
	for (size_t round = 0; round < scaled(1500); round++) {
		typeof(*live) *one = &live[random_below(&random, COUNT_OF(live))];
		struct visit visit = {.mark = 1 + round % 255};

		check(!one->region || (one->data[0] == one->mark && one->data[one->length - 1] == one->mark));
		check_ok(p2prma_region_release(one->region));
		if (one->region && !one->allocated)
			check_ok(munmap(one->data, one->length));
		one->allocated = random_below(&random, 4);
		one->length = 1 + random_below(&random, (size_t)4 << random_below(&random, one->allocated ? 26 : 21));
		if (one->allocated)
			one->region = allocate(rig, one->length);
		else
			check_ok(p2prma_region_register(rig->context, map_anonymous(one->length), one->length,
							READ_WRITE | P2PRMA_SHARE_PAGES, &one->region));
		one->data = p2prma_region_data(one->region);
		check(!one->data[0] && !one->data[one->length / 2] && !one->data[one->length - 1]);
		one->data[one->length / 2] = one->mark = visit.mark;
		check_ok(p2prma_region_export(one->region, &visit.handle));
		peer_call(rig->owner, mark_both_ends, &visit);
	}
	check_le(scaled(1500), peer_counter(rig->owner, "shm.mapped.operations"));
}

Scenario(allocation, a_core_dump_has_my_memory_and_no_peers, ALLOCATED | SHARED_PAGES)
{
	struct target *target = target_open(rig, MIB, READ_WRITE);
	FILE *maps;
	char line[512];
	size_t seen = 0;

	check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, MIB / 2, "x", 1)));
	check_eq(counter(rig->context, "shm.mapped.operations"), 1);
	if (rig->memory == ALLOCATED)
		check_ok(p2prma_remote_map(target->remote, PATIENCE_MS, &(void *){}));
	for (check((maps = fopen("/proc/self/maps", "re"))); fgets(line, sizeof(line), maps);)
		if (strstr(line, "memfd:p2prma") && ++seen)
			check(has_flag((void *)strtoull(line, nullptr, 16), " dd"));
	fclose(maps);
	check_le(4, seen);

	struct target mine = {.memory = rig->memory, .length = MIB, .rights = READ_WRITE};
	target_create(rig->context, &mine);
	check(has_flag(mine.data + MIB / 2, " sh") && !has_flag(mine.data + MIB / 2, " dd"));
	/* A dump faults in the rest of the mapping too. */
	check_le(mapping_end(mine.data + MIB / 2) - (uintptr_t)mine.data, 2 * MIB);
}
