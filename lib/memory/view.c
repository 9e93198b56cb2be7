/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/view.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

constexpr uint32_t LOCK_BYTES = 256;

struct view_locks {
	int fd; /* A file description of this process's own. */
	size_t views, views_by_byte[LOCK_BYTES];
};

static struct flock byte_lock(short type, uint32_t index)
{
	return (struct flock){.l_type = type, .l_start = index % LOCK_BYTES, .l_len = 1};
}

static int set_lock(const struct view_locks *locks, short type, uint32_t index)
{
	struct flock lock = byte_lock(type, index);
	return fcntl(locks->fd, F_OFD_SETLK, &lock) ? system_fault("lock the owner's pages") : 0;
}

static int locks_open(struct view_locks **locks, int store_fd)
{
	char name[64];
	snprintf(name, sizeof(name), "/proc/thread-self/fd/%d", store_fd);
	int fd = descriptor_own(open(name, O_RDWR | O_CLOEXEC));
	if (fd < 0)
		return system_fault("reopen the owner's memory through /proc");
	if (!(*locks = calloc(1, sizeof(**locks)))) {
		descriptor_close(fd);
		return fault(ENOMEM, "out of memory");
	}
	(*locks)->fd = fd;
	return 0;
}

static void forget_view(struct view_locks **locks)
{
	if (--(*locks)->views)
		return;
	descriptor_close((*locks)->fd);
	free(*locks);
	*locks = nullptr;
}

static void unlock(struct view_locks **locks, uint32_t index)
{
	if (!--(*locks)->views_by_byte[index % LOCK_BYTES])
		set_lock(*locks, F_UNLCK, index);
	forget_view(locks);
}

int view_open(struct view_locks **locks, int store_fd, struct view *view, uint64_t offset, size_t length, bool writable)
{
	int status = *locks ? 0 : locks_open(locks, store_fd);
	if (status)
		return status;
	(*locks)->views++;
	status = (*locks)->views_by_byte[view->index % LOCK_BYTES]++ ? 0 : set_lock(*locks, F_RDLCK, view->index);
	size_t lead = offset % page_size(), size = lead + MAX(length, 1);
	char *pages = status ? nullptr : memfd_map((*locks)->fd, offset - lead, size);
	if (!pages) {
		status = status ?: system_fault("map the owner's pages");
		unlock(locks, view->index);
		return status;
	}
	if (!writable)
		mprotect(pages, size, PROT_READ);
	view->data = pages + lead;
	view->length = size - lead;
	keyed_count_add(&view->slot->views, view->key, 1); /* Pairs with the load in slot_is_viewed. */
	return 0;
}

void view_close(struct view_locks **locks, struct view *view)
{
	if (!view->data)
		return;
	size_t lead = (uintptr_t)view->data % page_size();
	munmap(view->data - lead, lead + view->length);
	view->data = nullptr;
	if (!view->slot)
		return;
	keyed_count_add(&view->slot->views, view->key, -1);
	unlock(locks, view->index);
}

/* Its mapping keeps the file description, and so the lock. */
void view_orphan(struct view_locks **locks, struct view *view)
{
	if (view->data && view->slot)
		forget_view(locks);
	view->slot = nullptr;
}

bool slot_is_viewed(int store_fd, const struct slot *slot, uint32_t index)
{
	struct flock lock = byte_lock(F_WRLCK, index);
	/* Pairs with view_open: the peer sees that the region or its owner has gone, or this sees the view. */
	return (uint32_t)atomic_load(&slot->views) && (fcntl(store_fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK);
}

static bool keep(struct interval **kept, uint64_t offset, size_t length)
{
	struct interval *range = malloc(sizeof(*range));
	if (range) {
		*range = (struct interval){.start = align_down(offset, page_size()),
					   .end = align_up(offset + length, page_size())};
		intervals_insert(kept, range);
	}
	return range;
}

/* The slots stay too, for the next peer that calls this. They are read, since a mapping would fault in the unused. */
static bool keep_viewed(struct interval **kept, int store_fd, const struct store_header *header)
{
	struct slot slots[32];
	uint64_t offset;
	for (uint32_t index = 0; (offset = atomic_load(&header->tier_offsets[slot_tier(index)]));) {
		if (!slot_place(index) && !keep(kept, offset, tier_bytes(slot_tier(index))))
			return false;
		offset += slot_place(index) * sizeof(*slots);
		if (pread(store_fd, slots, sizeof(slots), (off_t)offset) != sizeof(slots))
			return false;
		for (const struct slot *slot = slots; slot < slots + array_length(slots); slot++, index++)
			if (slot_is_viewed(store_fd, slot, index) &&
			    !keep(kept, segment_offset(&slot->segment, slot->address), slot->length))
				return false;
	}
	return true;
}

void store_free_unviewed(int store_fd, const struct store_header *header)
{
	struct interval *kept = nullptr;
	if ((atomic_load(store_life_word(header)) & FUTEX_OWNER_DIED) && !atomic_load(&header->forked) &&
	    keep_viewed(&kept, store_fd, header)) {
		uint64_t at = page_size(), end = (uint64_t)MAX(lseek(store_fd, 0, SEEK_END), 0);
		for (const struct interval *range; at < end; at = range ? range->end : end) {
			range = intervals_overlapping(kept, at, end);
			if (!range || range->start > at)
				store_discard(store_fd, at, (range ? range->start : end) - at);
		}
	}
	extents_close(kept);
}
