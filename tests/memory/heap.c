/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma_memory_alloc() and p2prma_memory_free(). The test's own process is the one that allocates. */
#include "inspect.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>

static unsigned char *allocate(p2prma_context *context, size_t size)
{
	void *data;

	check_ok(p2prma_memory_alloc(context, size, &data));
	check(data && (uintptr_t)data % 64 == 0);
	return data;
}

static void free_quietly(p2prma_context *context, void *data)
{
	plant_error();
	p2prma_memory_free(context, data);
	check(!error_is_new());
}

/* Each marked word says whose it is, so an overlap or a discarded page shows. */
static void visit_marks(uint64_t *block, bool writing)
{
	size_t words = *block / sizeof(*block), step = words < 4096 ? 8 : words < MIB ? 512 : 64 * KIB;

	for (size_t at = 1; at < words + step - 1; at += step) {
		uint64_t *word = &block[at < words ? at : words - 1];

		if (writing)
			*word = (uintptr_t)block;
		check_eq(*word, (uintptr_t)block);
	}
}

struct churn {
	p2prma_context *context;
	uint64_t *_Atomic *places;
	size_t place_count;
	uint64_t random;
	atomic_bool *stop;
};

static void replace_block(struct churn *churn, size_t place, uint64_t *block)
{
	uint64_t *old = atomic_exchange(&churn->places[place], block);

	if (old)
		visit_marks(old, false);
	free_quietly(churn->context, old);
}

static void churn_once(struct churn *churn)
{
	unsigned most = random_below(&churn->random, 100) ? 19 : 27;
	size_t size = 16 + random_below(&churn->random, (size_t)1 << random_below(&churn->random, most));
	uint64_t *block = (uint64_t *)allocate(churn->context, size);

	*block = size;
	visit_marks(block, true);
	replace_block(churn, random_below(&churn->random, churn->place_count), block);
}

static void *churn_until_stopped(void *argument)
{
	struct churn *churn = argument;

	for (unsigned round = 0; round < scaled(10000) || !atomic_load(churn->stop); round++) {
		churn_once(churn);
		if (round >= scaled(10000))
			usleep(1000);
	}
	return nullptr;
}

/* The threads free each other's blocks, while the service thread discards the pages between them. */
Scenario(heap, random_blocks_never_overlap_or_lose_bytes_and_all_go_back, 0)
{
	static uint64_t *_Atomic places[2000];
	atomic_bool stop = false;
	struct churn churns[4];
	pthread_t threads[COUNT_OF(churns)];
	int store = open_store(getpid());
	uint64_t seed = strtoull(getenv("TEST_SEED") ?: "1", nullptr, 0);
	unsigned char *canary = memset(allocate(rig->context, 64 * KIB), 1, 64 * KIB);
	void *keeper = allocate(rig->context, 64 * KIB);

	for (size_t i = 0; i < COUNT_OF(churns); i++) {
		churns[i] = (struct churn){rig->context, places, COUNT_OF(places), seed * 100 + i, &stop};
		check_ok(pthread_create(&threads[i], nullptr, churn_until_stopped, &churns[i]));
	}
	free_quietly(rig->context, canary);
	for (int64_t deadline = now_ms() + PATIENCE_MS; resident_pages(canary, 64 * KIB); usleep(20000))
		check_le(now_ms(), deadline);
	atomic_store(&stop, true);
	for (size_t i = 0; i < COUNT_OF(churns); i++)
		check_ok(pthread_join(threads[i], nullptr));
	for (size_t place = 0; place < COUNT_OF(places); place++)
		replace_block(churns, place, nullptr);
	free_quietly(rig->context, keeper);
	await_store_resident(store, 256 * KIB);
	for (int64_t deadline = now_ms() + PATIENCE_MS; count_lines("/proc/self/maps", "memfd:p2prma") > 2;
	     usleep(20000))
		check_le(now_ms(), deadline);
}

Scenario(heap, freed_pages_serve_other_sizes, 0)
{
	static const size_t sizes[] = {4 * KIB, 100 * KIB, 28 * KIB, 512 * KIB, 12 * KIB};
	constexpr size_t total = 48 * MIB;
	unsigned char **blocks = scratch(total / *sizes * sizeof(*blocks));
	int store = open_store(getpid());

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		for (size_t made = 0; made < total / sizes[i]; made++)
			blocks[made] = memset(allocate(rig->context, sizes[i]), 1, sizes[i]);
		check_le(store_resident(store), total * 3 / 2);
		for (size_t freed = 0; freed < total / sizes[i]; freed++)
			free_quietly(rig->context, blocks[freed]);
	}
}

Scenario(heap, idle_pages_go_back_beside_blocks_that_stay_or_come_and_go, 0)
{
	static const size_t sizes[] = {200, 5000, 64 * KIB, 40 * MIB};
	constexpr size_t total = 16 * MIB;
	int store = open_store(getpid());
	unsigned char **blocks = scratch(2 * total / *sizes * sizeof(*blocks));
	size_t count = 0;

	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		for (size_t bytes = 0; bytes < total; bytes += sizes[i])
			blocks[count++] = memset(allocate(rig->context, sizes[i]), 1, sizes[i]);
	for (size_t i = 0; i < count - 1; i++)
		if (i % 1000)
			free_quietly(rig->context, blocks[i]);
	free_quietly(rig->context, blocks[count - 1]);
	for (int64_t deadline = now_ms() + PATIENCE_MS; store_resident(store) > 2 * MIB; usleep(1000)) {
		check_le(now_ms(), deadline);
		for (size_t i = 0; sizes[i] < MIB; i++)
			free_quietly(rig->context, memset(allocate(rig->context, sizes[i]), 1, 200));
	}
	for (size_t i = 0; i < count - 1; i += 1000)
		check(blocks[i][0] == 1 && blocks[i][199] == 1);
}

Scenario(heap, what_malloc_refuses_is_refused, 0)
{
	size_t all = proc_bytes("/proc/meminfo", "MemTotal:") + proc_bytes("/proc/meminfo", "SwapTotal:");
	const size_t sizes[] = {0, all / 4, 2 * all, 50 * all, (size_t)1 << 47, PTRDIFF_MAX, SIZE_MAX - 100, SIZE_MAX};

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		void *data = &all;

		if (malloc_grants(sizes[i]))
			data = allocate(rig->context, sizes[i]);
		else
			check_error(p2prma_memory_alloc(rig->context, sizes[i], &data), ENOMEM);
		free_quietly(rig->context, data);
	}
}

Scenario(heap, under_a_limit_freed_memory_makes_room_at_once, 0)
{
	static const size_t sizes[] = {40 * MIB, 3 * MIB, 5000, 100 * MIB};
	constexpr size_t room = 400 * MIB;
	void **blocks = scratch((room / 5000 + 2) * sizeof(*blocks));

	set_limit(RLIMIT_DATA, proc_bytes("/proc/self/status", "VmData:") + room + 8 * MIB);
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		size_t count = 0;

		while (!p2prma_memory_alloc(rig->context, sizes[i], &blocks[count]))
			check_le(++count, (room + 8 * MIB) / sizes[i]);
		check_contains(p2prma_last_error(), "memory");
		check_le(room / sizes[i] / 10 * 8, count);
		while (count)
			free_quietly(rig->context, blocks[--count]);
	}
}

Standalone(heap, bad_input_is_named_and_harms_nothing)
{
	p2prma_context *context = context_open("log=off"), *other = context_open(nullptr);
	unsigned char *first = allocate(context, 8 * KIB), *freed = allocate(context, 8 * KIB);
	unsigned char *joined = allocate(context, 8 * KIB), *last = allocate(context, 8 * KIB);
	void *data, *foreign = allocate(other, 8 * KIB);
	p2prma_region *region;

	check_ok(p2prma_region_alloc(context, 8 * KIB, READ_WRITE, &region));
	check_error(p2prma_memory_alloc(nullptr, 1, &data), EINVAL);
	check_error(p2prma_memory_alloc(context, 1, nullptr), EINVAL);
	check(allocate(context, 0) != allocate(context, 0));
	free_quietly(context, nullptr);
	free_quietly(nullptr, nullptr);
	free_quietly(context, freed);
	free_quietly(context, joined);
	void *bad[] = {freed,	joined, first + 1,  first + 4 * KIB, first - 4 * KIB, first + MIB,
		       foreign, &data,	scratch(8), (void *)8,	     (void *)-4096,   p2prma_region_data(region)};
	for (size_t i = 0; i < COUNT_OF(bad); i++) {
		plant_error();
		p2prma_memory_free(context, bad[i]);
		check_contains(p2prma_last_error(), "already free or not from");
	}
	p2prma_memory_free(nullptr, first);
	check_contains(p2prma_last_error(), "NULL");
	check(allocate(context, 16 * KIB) == freed);
	free_quietly(context, first);
	free_quietly(context, last);
	check_ok(p2prma_context_close(context));
	check_ok(p2prma_context_close(other));
}

Scenario(heap, a_forked_child_shares_the_pages_and_frees_nothing, 0)
{
	unsigned char *data = memset(allocate(rig->context, MIB), 1, MIB);
	pid_t child = fork();
	int status;

	if (!child) {
		check_error(p2prma_memory_alloc(rig->context, 1, &(void *){}), EINVAL);
		p2prma_memory_free(rig->context, data);
		check_ok(p2prma_context_close(rig->context));
		data[1] = data[0] + 1;
		_exit(0);
	}
	check(waitpid(child, &status, 0) == child && !status);
	check(data[1] == 2 && data[MIB - 1] == 1);
	free_quietly(rig->context, data);
}

Standalone(heap, closing_frees_what_is_left)
{
	p2prma_context *context = context_open(nullptr);
	int store = open_store(getpid());
	p2prma_region *region;

	for (size_t size = 64; size <= 64 * MIB; size *= 4)
		check_ok(p2prma_region_register(context, memset(allocate(context, size), 1, size), size, READ_WRITE,
						&region));
	check_le(64 * MIB, store_resident(store));
	check_ok(p2prma_context_close(context));
	check_le(store_resident(store), 64 * KIB);
	check_eq(count_lines("/proc/self/maps", "memfd:p2prma"), 0);
}
