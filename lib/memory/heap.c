/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/heap.h"

#include "base/error.h"

#include <sys/mman.h>

constexpr unsigned THREADS = 64;      /* So many have a row of pools each, and further ones share them. */
constexpr unsigned REGIONS = THREADS; /* The row for allocated regions. */
constexpr unsigned GRAINS = 4;	      /* A pool's unit is 64 bytes, 512, 4 KiB or, for huge requests, 32 KiB. */
constexpr unsigned BINS = 64;
constexpr size_t GROWTH_MAX = 32 * MIB;
constexpr size_t GROWTH_UNITS_MAX = 1 << 15; /* Bounds a walk over a chunk's runs. */
constexpr size_t REQUEST_MAX = 32 * MIB * MIB;
constexpr size_t CLEARED_MAX = 256 * KIB; /* Up to here, clearing a block is cheaper than faulting it in again. */
constexpr size_t KEPT_MAX = 16 * MIB;

/* Some units of a chunk. Each unit has a record, as has the chunk's end, but `units` is 0 unless a run starts there. */
struct run {
	LIST_ENTRY(run) in_bin;
	struct chunk *chunk;
	uint32_t units, units_before;
	/* If it is free: how many of its last units have been so since the last pass, and how many are discarded. */
	uint32_t idle, discarded;
};

/* Free runs, by size: four bins for each power of two. Zeros make an empty one, so it costs nothing until it is used.
 */
struct pool {
	alignas(CACHE_LINE) atomic_bool locked; /* For all that is in its chunks. Its holder takes no other lock. */
	uint64_t filled_bins;
	size_t bytes;
	LIST_HEAD(, run) bins[BINS];
};

struct heap_tables {
	struct pool pools[THREADS + 1][GRAINS];
	struct chunk_entry *_Atomic directory[DIRECTORY_WIDTH];
};

struct demand {
	struct pool *pool;
	unsigned shift;
	uint32_t units;
	size_t dirty; /* Once it is met: how many bytes at the block's start may not be zero. */
};

/* A mutex would take as long as all the rest of a call. */
static always_inline_ void pool_lock(struct pool *pool)
{
	/* Pairs with pool_unlock. */
	for (unsigned tries = 0; unlikely(atomic_exchange_explicit(&pool->locked, true, memory_order_acquire));)
		while (load_relaxed(&pool->locked))
			tries++ < 200 ? cpu_relax() : clock_pause(10 * MICROSECOND);
}

static always_inline_ void pool_unlock(struct pool *pool)
{
	store_release(&pool->locked, false);
}

static always_inline_ bool is_free(const struct run *run)
{
	return run->in_bin.le_prev;
}

static always_inline_ unsigned own_row()
{
	static atomic_uint threads;
	static thread_local unsigned number;
	if (unlikely(!number))
		number = atomic_fetch_add(&threads, 1) + 1;
	return number % THREADS;
}

/* Takes the coarsest unit that wastes at most a quarter, since each costs a record. */
static always_inline_ struct demand demand_for(struct heap *heap, unsigned row, size_t size)
{
	unsigned grain = size > GROWTH_MAX ? 3 : 2, shift = 6 + 3 * grain;
	for (; grain && -size % ((size_t)1 << shift) > size / 4; grain--)
		shift -= 3;
	return (struct demand){&heap->tables->pools[row][grain], shift, (uint32_t)((size - !!size) >> shift) + 1, 0};
}

static always_inline_ unsigned bin_for(uint32_t units)
{
	unsigned shift = 29 - (unsigned)__builtin_clz(units | 4);
	return MIN(4 * shift + (units >> shift), BINS) - 1;
}

static always_inline_ void bin_insert(struct pool *pool, struct run *run)
{
	unsigned bin = bin_for(run->units);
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

/* Takes the start of a free run, so that the idle end stays idle. */
static always_inline_ void *cut(struct demand *demand, struct run *run)
{
	struct chunk *chunk = run->chunk;
	uint32_t units = demand->units, left = run->units - units;
	bin_remove(demand->pool, run);
	if (left) {
		run[units] = (struct run){.chunk = chunk,
					  .units = left,
					  .units_before = units,
					  .idle = MIN(run->idle, left),
					  .discarded = MIN(run->discarded, left)};
		bin_insert(demand->pool, run + units);
	}
	demand->dirty = (size_t)MIN(run->units - run->discarded, units) << chunk->shift;
	run->units = units;
	run->in_bin.le_prev = nullptr;
	return chunk->segment.address + ((size_t)(run - chunk->runs) << chunk->shift);
}

static always_inline_ void *take(struct demand *demand)
{
	struct pool *pool = demand->pool;
	unsigned bin = bin_for(demand->units);
	pool_lock(pool);
	struct run *run = LIST_FIRST(&pool->bins[bin]);
	uint64_t larger = pool->filled_bins & ~(uint64_t)1 << bin;
	if (!run || run->units < demand->units)
		run = larger ? LIST_FIRST(&pool->bins[__builtin_ctzll(larger)]) : nullptr;
	void *data = run ? cut(demand, run) : nullptr;
	pool_unlock(pool);
	return data;
}

void *heap_take(struct heap *heap, size_t size)
{
	struct demand demand = demand_for(heap, own_row(), size);
	return likely(size <= REQUEST_MAX) ? take(&demand) : nullptr;
}

static always_inline_ void join(struct run *lower, struct run *upper)
{
	lower->units += upper->units;
	lower->idle = upper->idle;
	lower->discarded = upper->discarded;
	upper->units = 0;
}

static bool is_for_regions(const struct heap *heap, const struct chunk *chunk)
{
	return chunk->pool >= heap->tables->pools[REGIONS];
}

size_t heap_give(struct heap *heap, void *data, bool from_region)
{
	struct chunk *chunk = chunk_at(&heap->chunks, data, 1);
	size_t offset = chunk ? (size_t)((char *)data - chunk->segment.address) : 0;
	if (unlikely(!chunk || offset % ((size_t)1 << chunk->shift) || from_region != is_for_regions(heap, chunk)))
		return 0;
	struct pool *pool = chunk->pool;
	struct run *run = &chunk->runs[offset >> chunk->shift];
	pool_lock(pool);
	size_t size = is_free(run) ? 0 : (size_t)run->units << chunk->shift;
	if (likely(size)) {
		struct run *after = run + run->units, *before = run - run->units_before;
		run->idle = run->discarded = 0;
		if (is_free(after)) {
			bin_remove(pool, after);
			join(run, after);
		}
		if (is_free(before)) {
			bin_remove(pool, before);
			join(before, run);
			run = before;
		}
		bin_insert(pool, run);
		chunk->is_trimmed = false;
		if (run->units == chunk->units)
			store_relaxed(&chunk->may_be_free, true);
	}
	pool_unlock(pool);
	return size;
}

static size_t records_size(const struct chunk *chunk)
{
	return ((chunk->segment.size >> chunk->shift) + 1) * sizeof(struct run);
}

static int add_chunk(struct heap *heap, size_t size, unsigned shift, struct chunk **added)
{
	int status = chunk_open(&heap->chunks, size, added);
	if (status)
		return status;
	struct chunk *chunk = *added;
	chunk->shift = shift;
	chunk->units = (uint32_t)(size >> shift);
	if (!(chunk->runs = map_sparse(records_size(chunk)))) {
		chunk_close(&heap->chunks, chunk, false);
		return fault(ENOMEM, "out of memory");
	}
	*chunk->runs = (struct run){.chunk = chunk, .units = chunk->units, .discarded = chunk->units};
	return 0;
}

static void drop_chunk(struct heap *heap, struct chunk *chunk, bool keep)
{
	if (heap->trimming == chunk)
		heap->trimming = LIST_NEXT(chunk, in_chunks);
	munmap(chunk->runs, records_size(chunk));
	chunk_close(&heap->chunks, chunk, keep);
}

/* Takes a chunk out of its pool if it is all free, and so many of its units are discarded. */
static bool leave_pool(struct chunk *chunk, uint32_t discarded)
{
	struct pool *pool = chunk->pool;
	struct run *run = chunk->runs;
	if (chunk->regions || !load_relaxed(&chunk->may_be_free))
		return false;
	pool_lock(pool);
	store_relaxed(&chunk->may_be_free, is_free(run) && run->units == chunk->units);
	bool leaves = load_relaxed(&chunk->may_be_free) && run->discarded >= discarded;
	if (leaves) {
		bin_remove(pool, run);
		pool->bytes -= chunk->segment.size;
	}
	pool_unlock(pool);
	return leaves;
}

static void drop_free_chunks(struct heap *heap, const struct pool *only)
{
	for (struct chunk *chunk = LIST_FIRST(&heap->chunks.all), *next; chunk; chunk = next) {
		next = LIST_NEXT(chunk, in_chunks);
		if ((!only || chunk->pool == only) && leave_pool(chunk, 0))
			drop_chunk(heap, chunk, false);
	}
}

/* Any pool's free chunk will do, since its pages may still be resident. A new one doubles the pool. */
static int get_chunk(struct heap *heap, const struct demand *demand, struct chunk **found)
{
	LIST_FOREACH(*found, &heap->chunks.all, in_chunks)
		if ((*found)->shift == demand->shift && (*found)->units >= demand->units && leave_pool(*found, 0))
			return 0;
	drop_free_chunks(heap, demand->pool); /* They are too small. */
	size_t size = (size_t)demand->units << demand->shift;
	size_t growth = MIN(demand->pool->bytes, MIN(GROWTH_MAX, GROWTH_UNITS_MAX << demand->shift));
	if (!add_chunk(heap, roundup(MAX(growth, CHUNK_MIN), size), demand->shift, found))
		return 0;
	drop_free_chunks(heap, nullptr);
	return add_chunk(heap, MAX(size, CHUNK_MIN), demand->shift, found);
}

static int grow_and_take(struct heap *heap, size_t size, struct demand *demand, void **data)
{
	struct pool *pool = demand->pool;
	struct chunk *chunk;
	int status = size > REQUEST_MAX ? fault(ENOMEM, "%zu bytes are more memory than one allocation can have", size)
					: get_chunk(heap, demand, &chunk);
	if (status)
		return status;
	pool_lock(pool);
	chunk->pool = pool;
	pool->bytes += chunk->segment.size;
	bin_insert(pool, chunk->runs);
	*data = cut(demand, chunk->runs);
	pool_unlock(pool);
	return 0;
}

int heap_grow_and_take(struct heap *heap, size_t size, void **data)
{
	struct demand demand = demand_for(heap, own_row(), size);
	return grow_and_take(heap, size, &demand, data);
}

/* Pinning has faulted in all of the chunk. */
static void forget_discards(struct chunk *chunk)
{
	for (struct run *run = chunk->runs; run->units; run += run->units)
		run->discarded = 0;
}

/* Discards up to PAGES_STEP more of a free run, from its end, and at last its records. Returns how many bytes. */
static size_t discard_some(struct heap *heap, struct run *run)
{
	struct chunk *chunk = run->chunk;
	if (chunk->pin)
		forget_discards(chunk);
	size_t start = (size_t)(run - chunk->runs) << chunk->shift, end = start + ((size_t)run->units << chunk->shift);
	size_t to = end - ((size_t)run->discarded << chunk->shift);
	size_t size = MIN((size_t)(run->idle - run->discarded) << chunk->shift, PAGES_STEP);
	chunk_discard(&heap->chunks, chunk, to - size, MIN(align_up(to, page_size()), end));
	run->discarded += (uint32_t)(size >> chunk->shift);
	start = align_up((uintptr_t)(run + 1), page_size());
	end = align_down((uintptr_t)(run + run->units), page_size());
	if (start < end && run->discarded == run->units)
		madvise((void *)start, end - start, MADV_DONTNEED);
	return size;
}

/* Takes a step through a chunk's idle runs. If that was the last, all its free runs become idle, and it returns true.
 */
static bool trim_chunk(struct heap *heap, struct chunk *chunk)
{
	constexpr size_t call_cost = 16 * KIB;
	size_t spent = 0;
	for (struct run *run = chunk->runs; run->units; run += run->units)
		while (is_free(run) && run->discarded < run->idle)
			if ((spent += discard_some(heap, run) + call_cost) >= PAGES_STEP)
				return false;
	chunk->is_trimmed = true;
	for (struct run *run = chunk->runs; run->units; run += run->units) {
		run->idle = run->units;
		chunk->is_trimmed &= !is_free(run) || run->discarded == run->units;
	}
	return true;
}

void heap_age(struct heap *heap)
{
	heap->trimming = heap->trimming ?: LIST_FIRST(&heap->chunks.all);
}

bool heap_trim(struct heap *heap)
{
	bool worked = false;
	for (struct chunk *chunk; !worked && (chunk = heap->trimming);) {
		pool_lock(chunk->pool);
		worked = !chunk->is_trimmed;
		if (!worked || trim_chunk(heap, chunk))
			heap->trimming = LIST_NEXT(chunk, in_chunks);
		pool_unlock(chunk->pool);
		if (leave_pool(chunk, chunk->units))
			drop_chunk(heap, chunk, false);
	}
	return worked;
}

static void discard_kept(struct heap *heap)
{
	for (struct chunk *chunk = LIST_FIRST(&heap->chunks.all), *next; chunk; chunk = next) {
		next = LIST_NEXT(chunk, in_chunks);
		if (!is_for_regions(heap, chunk))
			continue;
		if (leave_pool(chunk, 0)) {
			drop_chunk(heap, chunk, false);
			continue;
		}
		pool_lock(chunk->pool);
		while (!chunk->is_trimmed)
			trim_chunk(heap, chunk);
		pool_unlock(chunk->pool);
	}
	heap->kept = 0;
}

int heap_take_for_region(struct heap *heap, size_t size, void **data)
{
	bool whole_pages = size > page_size() && size <= REQUEST_MAX; /* For views, and for the caller's madvise. */
	struct demand demand = demand_for(heap, REGIONS, whole_pages ? align_up(size, page_size()) : size);
	*data = size <= REQUEST_MAX ? take(&demand) : nullptr;
	int status = *data ? 0 : grow_and_take(heap, size, &demand, data);
	if (status)
		return status;
	heap->kept -= MIN(heap->kept, demand.dirty);
	if (demand.dirty <= CLEARED_MAX) {
		memset(*data, 0, demand.dirty);
		return 0;
	}
	struct chunk *chunk = chunk_at(&heap->chunks, *data, 1);
	size_t start = (size_t)((char *)*data - chunk->segment.address);
	chunk_discard(&heap->chunks, chunk, start, start + demand.dirty);
	return 0;
}

void heap_give_from_region(struct heap *heap, void *data)
{
	if ((heap->kept += heap_give(heap, data, true)) > KEPT_MAX)
		discard_kept(heap);
}

int heap_open(struct heap *heap, struct store *store)
{
	if (!(heap->tables = map_sparse(sizeof(*heap->tables))))
		return fault(ENOMEM, "out of memory");
	heap->chunks = (struct chunks){.store = store, .directory = heap->tables->directory};
	return 0;
}

void heap_close(struct heap *heap)
{
	if (!heap->tables)
		return;
	discard_kept(heap);
	for (struct chunk *chunk; (chunk = LIST_FIRST(&heap->chunks.all));)
		drop_chunk(heap, chunk, is_for_regions(heap, chunk));
	chunks_close(&heap->chunks);
	munmap(heap->tables, sizeof(*heap->tables));
}
