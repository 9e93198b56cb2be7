/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/arena.h"

#include "base/error.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

constexpr size_t SEGMENT_MIN = 4 * MIB;
constexpr size_t SEGMENT_MAX = 1024 * MIB;
constexpr size_t POOLED_BLOCK_MAX = 32 * MIB;
/* Up to here, clearing a block is cheaper than faulting it in again. */
constexpr size_t CACHED_BLOCK_MAX = (size_t)CACHE_LINE << (CACHED_CLASSES - 1);
constexpr size_t CACHE_MAX = 16 * MIB;

static unsigned size_class(size_t length)
{
	return length <= CACHE_LINE ? 0 : 64 - (unsigned)__builtin_clzll((length - 1) / CACHE_LINE);
}

static size_t block_size(const struct block *block)
{
	return block->range.end - block->range.start;
}

/* In its segment. */
static size_t block_start(const struct block *block)
{
	return block_offset(block) - block->home->segment.offset;
}

/* The smallest block keeps a whole page resident. */
static size_t cache_cost(const struct block *block)
{
	return MAX(block_size(block), page_size());
}

static bool can_map(size_t size, int protection, int flags)
{
	void *address = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	return address != MAP_FAILED && !munmap(address, size);
}

/*
 * The kernel grants a memfd any size, and kills a process later, so ask it for private memory instead. Two of its
 * limits are on the sum: ulimit -d, which counts nothing of a memfd, and strict overcommit, which counts the touched
 * pages.
 */
static bool malloc_would_grant(const struct arena *arena, size_t size)
{
	struct rlimit data;
	struct stat file;
	size_t sum = arena->mapped + size;
	if (!getrlimit(RLIMIT_DATA, &data) && data.rlim_cur == RLIM_INFINITY && !fstat(arena->store->fd, &file))
		sum -= MIN(arena->mapped, (size_t)file.st_blocks * S_BLKSIZE);
	/* The last is for ulimit -v, which would count the segments twice. */
	return can_map(size, PROT_WRITE, 0) && (can_map(sum, PROT_WRITE, MAP_NORESERVE) || !can_map(sum, PROT_NONE, 0));
}

static int add_segment(struct arena *arena, enum segment_use use, size_t size)
{
	if (!malloc_would_grant(arena, size))
		return fault(ENOMEM, "the system refuses %zu more bytes of memory; check free, ulimit -v and ulimit -d",
			     size);
	struct arena_segment *home = calloc(1, sizeof(*home));
	int status = home && extents_give(&home->free, 0, size) ? store_grow(arena->store, size, &home->segment)
								: fault(ENOMEM, "out of memory");
	if (status) {
		free(home ? home->free : nullptr);
		free(home);
		return status;
	}
	arena->mapped += size;
	LIST_INSERT_HEAD(&arena->segments[use], home, in_arena);
	return 0;
}

static void forget_segment(struct arena *arena, struct arena_segment *home)
{
	arena->mapped -= home->segment.size;
	LIST_REMOVE(home, in_arena);
	extents_close(home->free);
	free(home);
}

static void free_block(struct arena *arena, struct block *block)
{
	struct arena_segment *home = block->home;
	size_t page = page_size(), start = block_start(block), end = start + block_size(block);
	if (block_size(block) < page)
		memset(block_address(block), 0, block_size(block));
	const struct interval *extent = extents_give(&home->free, start, block_size(block));
	intervals_remove(&arena->blocks, &block->range);
	free(block);
	if (extent && extent->end - extent->start == home->segment.size) {
		store_unmap(arena->store, &home->segment);
		forget_segment(arena, home);
		return;
	}
	/* The block's pages that nothing else uses. */
	start = MAX(align_down(start, page), align_up(extent ? extent->start : start, page));
	end = MIN(align_up(end, page), align_down(extent ? extent->end : end, page));
	if (start < end)
		store_discard(arena->store->fd, home->segment.offset + start, end - start);
}

static struct block *pop(struct block_list *list)
{
	struct block *block = SLIST_FIRST(list);
	if (block)
		SLIST_REMOVE_HEAD(list, in_list);
	return block;
}

void arena_retire(struct arena *arena, struct block *block)
{
	if (!--block->holders)
		SLIST_INSERT_HEAD(&arena->retired, block, in_list);
}

static struct block *uncache(struct arena *arena, unsigned class)
{
	struct block *block = pop(&arena->cache[class]);
	arena->cached -= block ? cache_cost(block) : 0;
	return block;
}

static void retire_cache(struct arena *arena, unsigned kept_classes)
{
	for (unsigned class = 0; class < CACHED_CLASSES; class++)
		for (struct block *block; !(kept_classes >> class & 1) && (block = uncache(arena, class));)
			SLIST_INSERT_HEAD(&arena->retired, block, in_list);
}

void arena_age(struct arena *arena)
{
	retire_cache(arena, arena->busy_classes);
	arena->busy_classes = 0;
}

bool arena_trim(struct arena *arena)
{
	struct block *block = SLIST_FIRST(&arena->retired);
	if (block && block_size(block) - block->discarded > PAGES_STEP) {
		store_discard(arena->store->fd, block_offset(block) + block->discarded, PAGES_STEP);
		block->discarded += PAGES_STEP;
	} else if (block) {
		free_block(arena, pop(&arena->retired));
	}
	return block;
}

static int place(struct arena *arena, size_t length, struct arena_segment **home, uint64_t *start)
{
	while (arena_trim(arena))
		;
	enum segment_use use = length < page_size() ? FOR_LINES : length <= POOLED_BLOCK_MAX ? FOR_PAGES : FOR_HUGE;
	size_t least = align_up(length, page_size()), size = SEGMENT_MIN;
	if (use != FOR_HUGE) {
		LIST_FOREACH(*home, &arena->segments[use], in_arena) {
			if (extents_take(&(*home)->free, length, start))
				return 0;
			size = MIN(size + (*home)->segment.size, SEGMENT_MAX);
		}
	}
	/* Near a limit, a smaller segment may still be had. */
	int status;
	while ((status = add_segment(arena, use, MAX(size, least))) && size > least)
		size = align_down(size / 2, page_size());
	*home = LIST_FIRST(&arena->segments[use]);
	return status ?: extents_take(&(*home)->free, length, start) ? 0 : -ENOMEM;
}

/* A core dump faults in all that it has, so it gets only as much of a segment as has been used. */
static void include_in_dumps(const struct block *block)
{
	struct arena_segment *home = block->home;
	if (block_start(block) + block_size(block) <= home->dumped)
		return;
	size_t end = MIN(align_up(block_start(block) + block_size(block), MIB), home->segment.size);
	madvise(home->segment.address + home->dumped, end - home->dumped, MADV_DODUMP);
	home->dumped = end;
}

int arena_take(struct arena *arena, size_t length, struct block **taken)
{
	bool cacheable = length <= CACHED_BLOCK_MAX;
	if (cacheable && (*taken = uncache(arena, size_class(length)))) {
		(*taken)->holders = 1;
		return 0;
	}
	ptrdiff_t padded;
	if (ckd_add(&padded, length, page_size() - 1))
		return fault(ENOMEM, "%zu bytes are more than an address space has", length);
	struct block *block = calloc(1, sizeof(*block));
	if (!block)
		return fault(ENOMEM, "out of memory");
	uint64_t start;
	size_t size = cacheable ? (size_t)CACHE_LINE << size_class(length) : align_down((size_t)padded, page_size());
	int status = place(arena, size, &block->home, &start);
	if (status && arena->cached) {
		retire_cache(arena, 0);
		status = place(arena, size, &block->home, &start);
	}
	if (status) {
		free(block);
		return status;
	}
	block->range.start = (uintptr_t)block->home->segment.address + start;
	block->range.end = block->range.start + size;
	block->holders = 1;
	intervals_insert(&arena->blocks, &block->range);
	include_in_dumps(block);
	*taken = block;
	return 0;
}

struct block *arena_hold(struct arena *arena, const char *address, size_t length)
{
	struct interval *range = intervals_containing(arena->blocks, (uintptr_t)address, (uintptr_t)address + length);
	struct block *block = range ? container_of(range, struct block, range) : nullptr;
	if (!block || !block->holders)
		return nullptr;
	block->holders++;
	return block;
}

void arena_give(struct arena *arena, struct block *block)
{
	if (--block->holders)
		return;
	if (block_size(block) > CACHED_BLOCK_MAX || arena->cached + cache_cost(block) > CACHE_MAX) {
		free_block(arena, block);
		return;
	}
	memset(block_address(block), 0, block_size(block));
	arena->cached += cache_cost(block);
	arena->busy_classes |= 1U << size_class(block_size(block));
	SLIST_INSERT_HEAD(&arena->cache[size_class(block_size(block))], block, in_list);
}

void arena_close(struct arena *arena)
{
	retire_cache(arena, 0);
	while (arena_trim(arena))
		;
	for (enum segment_use use = 0; use < SEGMENT_USES; use++) {
		for (struct arena_segment *home = LIST_FIRST(&arena->segments[use]), *next; home; home = next) {
			next = LIST_NEXT(home, in_arena);
			munmap(home->segment.address, home->segment.size);
			forget_segment(arena, home);
		}
	}
}
