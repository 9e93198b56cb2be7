/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/heap.h"

#include "base/error.h"

#include <sys/mman.h>

constexpr unsigned THREADS = 64; /* So many have pools of their own, and further ones share them. */
constexpr unsigned GRAINS = 4;	 /* A pool's unit is 64 bytes, 512, 4 KiB or, for huge requests, 32 KiB. */
constexpr unsigned BINS = 64;
constexpr size_t CHUNK_MIN = 2 * MIB;
constexpr size_t CHUNK_MAX = 32 * MIB;	    /* Unless one request is larger. */
constexpr size_t CHUNK_UNITS_MAX = 1 << 15; /* Bounds a walk over a chunk's runs. */
constexpr size_t REQUEST_MAX = MIB * MIB * 32;
constexpr size_t DIRECTORY_WIDTH = 1 << 14; /* Two levels cover the 48 bits that mmap uses. */

/* Some units of a chunk. Each unit has a record, which counts only at the start of a run. */
struct run {
	LIST_ENTRY(run) in_bin;
	struct chunk *chunk;
	uint32_t units, units_before;
	/* If it is free: how many of its last units have been so since the last pass, and have been discarded. */
	uint32_t idle : 31, is_free : 1, discarded;
};

/* Free runs, by size: four bins for each power of two. */
struct pool {
	alignas(CACHE_LINE) pthread_mutex_t lock; /* For all that is in its chunks. Its holder takes no other. */
	uint64_t filled_bins;
	size_t bytes;
	LIST_HEAD(, run) bins[BINS];
};

struct chunk {
	struct pool *pool; /* It changes only while the whole chunk is free. */
	char *start;
	uint32_t units;
	unsigned shift; /* From units to bytes. */
	bool is_trimmed;
	struct block *block;
	LIST_ENTRY(chunk) in_heap;
	struct run runs[]; /* And one that is never free, after the last. */
};

/* For each CHUNK_MIN of the address space: the chunk that has its last byte. */
struct entry {
	char *_Atomic start;
	struct chunk *_Atomic chunk;
};

struct heap_tables {
	struct pool pools[THREADS][GRAINS];
	struct entry *_Atomic directory[DIRECTORY_WIDTH];
};

static unsigned grain_shift(unsigned grain)
{
	return 6 + 3 * grain;
}

/* The coarsest that wastes at most a quarter, since each unit costs a record. */
static always_inline_ unsigned grain_for(size_t size)
{
	unsigned grain = size > CHUNK_MAX ? 3 : 2;
	while (grain && -size % ((size_t)1 << grain_shift(grain)) > size / 4)
		grain--;
	return grain;
}

static uint32_t units_for(size_t size, unsigned grain)
{
	return (uint32_t)((size - 1) >> grain_shift(grain)) + 1;
}

static always_inline_ struct pool *own_pool(struct heap *heap, unsigned grain)
{
	static atomic_uint threads;
	static thread_local unsigned number;
	if (unlikely(!number))
		number = atomic_fetch_add(&threads, 1) + 1;
	return &heap->tables->pools[number % THREADS][grain];
}

static always_inline_ unsigned bin_for(uint32_t units)
{
	unsigned shift = 29 - (unsigned)__builtin_clz(units | 4);
	return MIN(4 * shift + (units >> shift), BINS) - 1;
}

static always_inline_ void bin_insert(struct pool *pool, struct run *run)
{
	unsigned bin = bin_for(run->units);
	run->is_free = true;
	run[run->units].units_before = run->units;
	LIST_INSERT_HEAD(&pool->bins[bin], run, in_bin);
	pool->filled_bins |= (uint64_t)1 << bin;
}

static always_inline_ void bin_remove(struct pool *pool, struct run *run)
{
	unsigned bin = bin_for(run->units);
	LIST_REMOVE(run, in_bin);
	pool->filled_bins &= ~((uint64_t)LIST_EMPTY(&pool->bins[bin]) << bin);
}

/* Takes the start of a free run. */
static always_inline_ void *cut(struct pool *pool, struct run *run, uint32_t units)
{
	struct chunk *chunk = run->chunk;
	uint32_t left = run->units - units;
	bin_remove(pool, run);
	if (left) {
		run[units] = (struct run){.chunk = chunk,
					  .units = left,
					  .units_before = units,
					  .idle = MIN(run->idle, left),
					  .discarded = MIN(run->discarded, left)};
		bin_insert(pool, run + units);
	}
	run->units = units;
	run->is_free = false;
	return chunk->start + ((size_t)(run - chunk->runs) << chunk->shift);
}

void *heap_take(struct heap *heap, size_t size)
{
	if (unlikely(size > REQUEST_MAX))
		return nullptr;
	unsigned grain = grain_for(size);
	uint32_t units = units_for(size, grain);
	unsigned bin = bin_for(units);
	struct pool *pool = own_pool(heap, grain);
	pthread_mutex_lock(&pool->lock);
	struct run *run = LIST_FIRST(&pool->bins[bin]);
	uint64_t larger = pool->filled_bins & ~(uint64_t)1 << bin;
	if (!run || run->units < units)
		run = larger ? LIST_FIRST(&pool->bins[__builtin_ctzll(larger)]) : nullptr;
	void *data = run ? cut(pool, run, units) : nullptr;
	pthread_mutex_unlock(&pool->lock);
	return data;
}

static always_inline_ struct entry *entry_at(struct heap *heap, uintptr_t address)
{
	size_t index = address / CHUNK_MIN;
	/* Pairs with the store in enter. */
	struct entry *entries = load_acquire(&heap->tables->directory[index / DIRECTORY_WIDTH % DIRECTORY_WIDTH]);
	return entries ? &entries[index % DIRECTORY_WIDTH] : nullptr;
}

/* It follows no pointer to a neighbouring chunk, which another thread may be freeing. */
static always_inline_ struct chunk *find_chunk(struct heap *heap, uintptr_t address)
{
	struct entry *entry = entry_at(heap, address);
	if (!entry || (uintptr_t)load_relaxed(&entry->start) - 1 >= address)
		entry = entry_at(heap, address - CHUNK_MIN);
	return entry ? load_relaxed(&entry->chunk) : nullptr;
}

static always_inline_ void join(struct run *lower, struct run *upper)
{
	lower->units += upper->units;
	lower->idle = upper->idle;
	lower->discarded = upper->discarded;
	upper->units = 0;
}

bool heap_give(struct heap *heap, void *data)
{
	struct chunk *chunk = find_chunk(heap, (uintptr_t)data);
	size_t offset = chunk ? (uintptr_t)data - (uintptr_t)chunk->start : 0;
	if (unlikely(!chunk || offset >> chunk->shift >= chunk->units || offset % ((size_t)1 << chunk->shift)))
		return false;
	struct pool *pool = chunk->pool;
	struct run *run = &chunk->runs[offset >> chunk->shift];
	pthread_mutex_lock(&pool->lock);
	bool is_taken = run->units && !run->is_free;
	if (likely(is_taken)) {
		struct run *after = run + run->units, *before = run - run->units_before;
		run->idle = run->discarded = 0;
		if (after->is_free) {
			bin_remove(pool, after);
			join(run, after);
		}
		if (before->is_free) {
			bin_remove(pool, before);
			join(before, run);
			run = before;
		}
		bin_insert(pool, run);
		chunk->is_trimmed = false;
	}
	pthread_mutex_unlock(&pool->lock);
	return is_taken;
}

static size_t chunk_size(const struct chunk *chunk)
{
	return (size_t)chunk->units << chunk->shift;
}

static size_t records_size(uint32_t units)
{
	return sizeof(struct chunk) + ((size_t)units + 1) * sizeof(struct run);
}

/* Points a chunk's entries at it, or with null at nothing. False: there was no memory for them. */
static bool enter(struct heap *heap, const struct chunk *chunk, struct chunk *value)
{
	uintptr_t start = (uintptr_t)chunk->start;
	for (uintptr_t at = start | (CHUNK_MIN - 1); at < start + chunk_size(chunk); at += CHUNK_MIN) {
		if (value && !entry_at(heap, at)) /* Pairs with the load in entry_at. */
			store_release(&heap->tables->directory[at / CHUNK_MIN / DIRECTORY_WIDTH % DIRECTORY_WIDTH],
				      map_sparse(DIRECTORY_WIDTH * sizeof(struct entry)));
		struct entry *entry = entry_at(heap, at);
		if (!entry)
			return false;
		store_relaxed(&entry->start, value ? value->start : nullptr);
		store_relaxed(&entry->chunk, value);
	}
	return true;
}

/* For one that is in no pool. */
static void chunk_close(struct heap *heap, struct chunk *chunk)
{
	if (heap->trimming == chunk)
		heap->trimming = LIST_NEXT(chunk, in_heap);
	LIST_REMOVE(chunk, in_heap);
	enter(heap, chunk, nullptr);
	arena_retire(heap->arena, chunk->block);
	munmap(chunk, records_size(chunk->units));
}

static int chunk_open(struct heap *heap, size_t size, unsigned grain, struct chunk **opened)
{
	struct block *block;
	uint32_t units = units_for(size, grain);
	int status = arena_take(heap->arena, (size_t)units << grain_shift(grain), &block);
	if (status)
		return status;
	struct chunk *chunk = map_sparse(records_size(units));
	if (chunk) {
		*chunk = (struct chunk){
			.start = block_address(block), .units = units, .shift = grain_shift(grain), .block = block};
		*chunk->runs = (struct run){.chunk = chunk, .units = units, .discarded = units};
		LIST_INSERT_HEAD(&heap->chunks, chunk, in_heap);
		if (enter(heap, chunk, *opened = chunk))
			return 0;
	}
	chunk ? chunk_close(heap, chunk) : arena_give(heap->arena, block);
	return fault(ENOMEM, "out of memory");
}

/* Takes a chunk out of its pool if it is all free, and `discarded` that many of its units. */
static bool leave_pool(struct chunk *chunk, uint32_t discarded)
{
	struct pool *pool = chunk->pool;
	struct run *run = chunk->runs;
	pthread_mutex_lock(&pool->lock);
	bool leaves = run->is_free && run->units == chunk->units && run->discarded >= discarded;
	if (leaves) {
		bin_remove(pool, run);
		pool->bytes -= chunk_size(chunk);
	}
	pthread_mutex_unlock(&pool->lock);
	return leaves;
}

static void close_free_chunks(struct heap *heap, const struct pool *only)
{
	for (struct chunk *chunk = LIST_FIRST(&heap->chunks), *next; chunk; chunk = next) {
		next = LIST_NEXT(chunk, in_heap);
		if ((!only || chunk->pool == only) && leave_pool(chunk, 0))
			chunk_close(heap, chunk);
	}
}

/* Any thread's free chunk will do, since its pages may still be resident. */
static int get_chunk(struct heap *heap, const struct pool *pool, size_t size, unsigned grain, struct chunk **found)
{
	LIST_FOREACH(*found, &heap->chunks, in_heap)
		if ((*found)->shift == grain_shift(grain) && chunk_size(*found) >= size && leave_pool(*found, 0))
			return 0;
	close_free_chunks(heap, pool); /* They are too small. */
	size_t wanted = MAX(MIN(MIN(pool->bytes, CHUNK_MAX), CHUNK_UNITS_MAX << grain_shift(grain)), CHUNK_MIN);
	if (!chunk_open(heap, (wanted + size - 1) / size * size, grain, found))
		return 0;
	close_free_chunks(heap, nullptr);
	return chunk_open(heap, MAX(size, CHUNK_MIN), grain, found);
}

int heap_grow_and_take(struct heap *heap, size_t size, void **data)
{
	if (size > REQUEST_MAX)
		return fault(ENOMEM, "%zu bytes are more than one allocation can have", size);
	unsigned grain = grain_for(size);
	uint32_t units = units_for(size, grain);
	struct pool *pool = own_pool(heap, grain);
	struct chunk *chunk;
	int status = get_chunk(heap, pool, (size_t)units << grain_shift(grain), grain, &chunk);
	if (status)
		return status;
	pthread_mutex_lock(&pool->lock);
	chunk->pool = pool;
	pool->bytes += chunk_size(chunk);
	bin_insert(pool, chunk->runs);
	*data = cut(pool, chunk->runs, units);
	pthread_mutex_unlock(&pool->lock);
	return 0;
}

/* Discards up to PAGES_STEP more of a free run, from its end, and the records with it. Returns how many bytes. */
static size_t discard_some(struct heap *heap, struct run *run)
{
	const struct chunk *chunk = run->chunk;
	size_t first = (size_t)(run - chunk->runs), last = first + run->units, to = last - run->discarded;
	size_t from = to - MIN(run->idle - run->discarded, PAGES_STEP >> chunk->shift);
	run->discarded = (uint32_t)(last - from);
	uint64_t start = align_up(from << chunk->shift, page_size());
	uint64_t end = MIN(align_up(to << chunk->shift, page_size()), align_down(last << chunk->shift, page_size()));
	if (start < end)
		store_discard(heap->arena->store->fd, block_offset(chunk->block) + start, end - start);
	start = align_up((uintptr_t)(run + 1), page_size());
	end = align_down((uintptr_t)(run + run->units), page_size());
	if (start < end && run->discarded == run->units)
		madvise((void *)start, end - start, MADV_DONTNEED);
	return (to - from) << chunk->shift;
}

/* Returns whether the pass is done with the chunk. */
static bool trim_chunk(struct heap *heap, struct chunk *chunk)
{
	constexpr size_t call_cost = 16 * KIB;
	size_t spent = 0;
	for (struct run *run = chunk->runs; run->units; run += run->units)
		while (run->is_free && run->discarded < run->idle)
			if ((spent += discard_some(heap, run) + call_cost) >= PAGES_STEP)
				return false;
	chunk->is_trimmed = true;
	for (struct run *run = chunk->runs; run->units; run += run->units) {
		run->idle = run->units;
		chunk->is_trimmed &= !run->is_free || run->discarded == run->units;
	}
	return true;
}

void heap_age(struct heap *heap)
{
	heap->trimming = heap->trimming ?: LIST_FIRST(&heap->chunks);
}

bool heap_trim(struct heap *heap)
{
	for (struct chunk *chunk; (chunk = heap->trimming);) {
		pthread_mutex_lock(&chunk->pool->lock);
		bool has_work = !chunk->is_trimmed;
		if (!has_work || trim_chunk(heap, chunk))
			heap->trimming = LIST_NEXT(chunk, in_heap);
		pthread_mutex_unlock(&chunk->pool->lock);
		if (has_work && leave_pool(chunk, chunk->units))
			chunk_close(heap, chunk);
		if (has_work)
			return true;
	}
	return false;
}

int heap_open(struct heap *heap, struct arena *arena)
{
	/* Zeros are unlocked mutexes and empty lists, so a pool costs nothing until it is used. */
	*heap = (struct heap){.arena = arena, .tables = map_sparse(sizeof(*heap->tables))};
	return heap->tables ? 0 : fault(ENOMEM, "out of memory");
}

void heap_close(struct heap *heap)
{
	if (!heap->tables)
		return;
	while (!LIST_EMPTY(&heap->chunks))
		chunk_close(heap, LIST_FIRST(&heap->chunks));
	for (size_t i = 0; i < DIRECTORY_WIDTH; i++)
		if (heap->tables->directory[i])
			munmap(heap->tables->directory[i], DIRECTORY_WIDTH * sizeof(struct entry));
	munmap(heap->tables, sizeof(*heap->tables));
}
