/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/share.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

constexpr size_t HUGE_PAGE = 2 * MIB;
constexpr int COLLAPSE_ADVICE = 25; /* MADV_COLLAPSE of Linux 6.1, which older headers lack. */

/* Pages of one mapping that are in the store. */
struct share {
	struct interval range;
	uint64_t offset;
	char *replacement; /* An empty private mapping of the same size, which they return in. */
};

static struct share *share_of(struct interval *range)
{
	return container_of(range, struct share, range);
}

/* Whole pages hold their neighbours' bytes too, which is no business of a sanitizer's. */
[[gnu::no_sanitize("address", "thread")]] static void copy_pages(char *to, const char *from, size_t size)
{
	typedef uint64_t line __attribute__((vector_size(64), may_alias));
	for (size_t at = 0; at < size; at += sizeof(line)) {
		line bytes = *(const line *)(from + at);
		uint64_t any = 0;
		for (size_t i = 0; i < sizeof(line) / sizeof(any); i++)
			any |= bytes[i];
		if (any) /* `to` is fresh, and a page that is never written costs nothing. */
			*(line *)(to + at) = bytes;
	}
}

static void empty_pages(char *address, size_t size)
{
	if (madvise(address, size, MADV_DONTNEED)) /* It refuses locked ones. */
		memset(address, 0, size);
}

/* The system call, since libc's may be hooked as a free. */
static bool remap(char *to, size_t size, char *from, size_t old_size, int flags)
{
	return syscall(SYS_mremap, from, old_size, size, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to) != -1;
}

/* Room for a copy of a mapping. If it is the process's lowest, its settings are quick to read. */
static char *reserve_low_page()
{
	return mmap((void *)(64 * KIB), page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Huge pages move whole only between addresses that agree below their size. */
static size_t alignment_for(size_t size)
{
	return size >= HUGE_PAGE ? HUGE_PAGE : page_size();
}

static char *map_replacement(const char *address, size_t size)
{
	size_t unit = alignment_for(size), slack = unit - page_size();
	char *room = map_private(size + slack);
	if (!room)
		return nullptr;
	size_t lead = ((uintptr_t)address - (uintptr_t)room) % unit;
	if (lead)
		munmap(room, lead);
	if (lead < slack)
		munmap(room + lead + size, slack - lead);
	return room + lead;
}

/* It stays open, since closing one visits every mapping. Holding up the kernel's own faults takes a privilege. */
static int userfaults(struct shares *shares)
{
	for (int flags = 0; shares->userfaults < 0 && flags <= UFFD_USER_MODE_ONLY; flags += UFFD_USER_MODE_ONLY) {
		shares->userfaults = descriptor_own((int)syscall(SYS_userfaultfd, O_CLOEXEC | flags));
		ioctl(shares->userfaults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API});
	}
	return shares->userfaults;
}

/*
 * The kernel joins a mapping to its neighbours again only if it descends from theirs, and the one way to get such a
 * descendant is to move a page out. That leaves zeros behind, so userfaultfd holds up readers until the page is back.
 */
static bool clone_mapping(struct shares *shares, char *clone, char *address)
{
	int fd = userfaults(shares);
	struct uffdio_register watch = {.range = {(uintptr_t)address, page_size()},
					.mode = UFFDIO_REGISTER_MODE_MISSING};
	struct uffdio_copy refill = {.dst = (uintptr_t)address, .src = (uintptr_t)clone, .len = page_size()};
	/* A mapping that was never written has no descent yet, and MREMAP_DONTUNMAP miscounts locked pages. */
	if (fd < 0 || !pages_fault_in(address, 1, true) || munlock(address, page_size()) ||
	    ioctl(fd, UFFDIO_REGISTER, &watch))
		return false;
	bool moved = remap(clone, page_size(), address, page_size(), MREMAP_DONTUNMAP);
	bool missing = moved && ioctl(fd, UFFDIO_COPY, &refill);
	ioctl(fd, UFFDIO_UNREGISTER, &watch.range);
	if (missing)
		copy_pages(address, clone, page_size());
	if (moved)
		empty_pages(clone, page_size());
	return moved;
}

/* Reads the settings of the private mapping at `address` and, if it can, makes `replacement` a descendant of it. */
static bool prepare_replacement(struct shares *shares, char *replacement, char *address, size_t size,
				struct page_settings *settings)
{
	bool locked = msync(address, page_size(), MS_INVALIDATE); /* The clone would not show it. */
	if (locked && !page_settings_read(address, settings))
		return false;
	char *clone = reserve_low_page();
	bool cloned = clone != MAP_FAILED && clone_mapping(shares, clone, address);
	bool known = locked || page_settings_read(cloned ? clone : address, settings);
	if (cloned && remap(replacement, size, clone, page_size(), 0))
		return known;
	munmap(clone, page_size());
	return known && !cloned;
}

static void lock_as(const struct page_settings *settings, char *address, size_t size)
{
	if (page_settings_have(settings, " lo"))
		mlock2(address, size, page_settings_have(settings, " lf") ? MLOCK_ONFAULT : 0);
}

/* Copies some pages into `fresh`, which takes their place. Few, so that the two copies together stay small. */
static size_t move_step(char *address, char *fresh, size_t size, const struct page_settings *settings)
{
	size_t step = MIN(size, HUGE_PAGE - (uintptr_t)address % HUGE_PAGE);
	copy_pages(fresh, address, step);
	if (!remap(address, step, fresh, step, 0))
		return 0;
	/* By default a memfd gets huge pages in no other way. */
	if (step == HUGE_PAGE && page_settings_have(settings, " hg"))
		madvise(address, step, COLLAPSE_ADVICE);
	lock_as(settings, address, step);
	return step;
}

/* Moves pages of one mapping into `fresh`, which is the store at `offset`. Returns how many bytes. */
static size_t share_mapping(struct shares *shares, char *address, size_t size, char *fresh, uint64_t offset)
{
	struct page_settings settings = {};
	struct share *share = malloc(sizeof(*share));
	char *replacement = share ? map_replacement(address, size) : nullptr;
	size_t done = 0;
	/* Shared memory can't be wiped on fork. */
	if (replacement && prepare_replacement(shares, replacement, address, size, &settings) &&
	    !page_settings_have(&settings, " wf")) {
		page_settings_apply(&settings, fresh, size);
		for (size_t step = 1; step && done < size; done += step)
			step = move_step(address + done, fresh + done, size - done, &settings);
	}
	if (replacement && done < size)
		munmap(replacement + done, size - done);
	if (!done) {
		lock_as(&settings, address, page_size());
		free(share);
		return 0;
	}
	*share = (struct share){{.start = (uintptr_t)address, .end = (uintptr_t)address + done}, offset, replacement};
	intervals_insert(&shares->pages, &share->range);
	return done;
}

static bool is_private(struct shares *shares, const char *address, size_t size)
{
	struct mapping mapping;
	for (size_t done = 0; done < size; done += mapping.size) {
		mapping = mapping_at(shares->maps, address + done);
		if (!mapping.writable || !mapping.anonymous)
			return false;
	}
	return true;
}

static void release_part(struct store *store, const struct segment *segment, size_t start, size_t end)
{
	if (start < end)
		store_unmap(store, &(struct segment){segment->offset + start, end - start, segment->address + start});
}

struct segment share_pages(struct shares *shares, char *address, size_t size)
{
	size_t unit = alignment_for(size), done = 0;
	struct segment room;
	if (!is_private(shares, address, size)) {
		cause_set("the memory is not private and anonymous");
		return (struct segment){};
	}
	if (store_grow(shares->store, size + unit - page_size(), &room))
		return (struct segment){};
	size_t lead = ((uintptr_t)address - room.offset) % unit;
	for (size_t moved = 1; moved && done < size; done += moved) {
		size_t part = mapping_at(shares->maps, address + done).size;
		moved = share_mapping(shares, address + done, MIN(part, size - done), room.address + lead + done,
				      room.offset + lead + done);
	}
	release_part(shares->store, &room, 0, lead);
	release_part(shares->store, &room, lead + done, room.size);
	if (!done)
		cause_set("the pages are wiped on fork, or the process is short of memory or mappings");
	return (struct segment){room.offset + lead, done, address};
}

/* Leaves a share, which is in no tree, without its first bytes. */
static void advance(struct share *share, size_t size)
{
	share->range.start += size;
	share->offset += size;
	share->replacement += size;
}

/* Returns what the share has of its first mapping, up to `end`, with the settings that the caller has left on it. */
static bool return_mapping(struct shares *shares, struct share *share, uintptr_t end)
{
	char *address = (char *)share->range.start, *clone = reserve_low_page();
	size_t size = mapping_at(shares->maps, address).size ?: SIZE_MAX, step = 0;
	size = MIN(size, end - share->range.start);
	struct page_settings settings;
	bool cloned = clone != MAP_FAILED && remap(clone, page_size(), address, 0, 0);
	if (page_settings_read(cloned ? clone : address, &settings))
		page_settings_apply(&settings, share->replacement, size);
	munmap(clone, page_size());
	pages_reset_policy(address, size);
	while (size && (step = move_step((char *)share->range.start, share->replacement, size, &settings))) {
		store_recycle(shares->store, share->offset, step);
		advance(share, step);
		size -= step;
	}
	return step;
}

int share_return(struct shares *shares, struct interval *member, uintptr_t start, uintptr_t end)
{
	struct share *share = share_of(member), *lower = nullptr;
	if (start > member->start && !(lower = malloc(sizeof(*lower))))
		return fault(ENOMEM, "out of memory");
	intervals_remove(&shares->pages, member);
	if (lower) {
		*lower = *share;
		lower->range.end = start;
		intervals_insert(&shares->pages, &lower->range);
		advance(share, start - member->start);
	}
	int status = 0;
	while (!status && member->start < end)
		status = return_mapping(shares, share, end) ? 0 : system_fault("make shared pages private again");
	if (member->start < member->end)
		intervals_insert(&shares->pages, member);
	else
		free(share);
	return status;
}

static struct interval *next_share(const struct shares *shares, const struct interval *last)
{
	return intervals_overlapping(shares->pages, last ? last->end : 0, UINT64_MAX);
}

/* It skips the store's holes, which reading would fill. */
static void copy_for_child(const struct share *share, int store_fd)
{
	constexpr size_t piece = 64 * KIB;
	size_t size = share->range.end - share->range.start;
	for (size_t at = 0; at < size; at += piece) {
		at = (size_t)lseek(store_fd, (off_t)(share->offset + at), SEEK_DATA) - share->offset;
		if (at >= size)
			return;
		copy_pages(share->replacement + at, (char *)share->range.start + at, MIN(piece, size - at));
	}
}

void shares_before_fork(struct shares *shares)
{
	for (struct interval *range = nullptr; (range = next_share(shares, range));)
		copy_for_child(share_of(range), shares->store->fd);
}

void shares_after_fork(struct shares *shares, bool in_child)
{
	for (struct interval *range = nullptr; (range = next_share(shares, range));) {
		char *address = (char *)range->start, *replacement = share_of(range)->replacement;
		size_t size = range->end - range->start;
		if (!in_child)
			empty_pages(replacement, size);
		else if (!remap(address, size, replacement, size, 0))
			mprotect(address, size, PROT_READ); /* It at least must not write to its parent's memory. */
	}
}

void shares_close(struct shares *shares)
{
	for (struct interval *range; (range = shares->pages); free(share_of(range))) {
		intervals_remove(&shares->pages, range);
		munmap(share_of(range)->replacement, range->end - range->start);
	}
	descriptor_close(shares->userfaults);
}
