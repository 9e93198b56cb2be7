/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/pages.h"

#include "base/descriptor.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* PROCMAP_QUERY of Linux 6.11, which older headers lack. */
struct maps_query {
	uint64_t size, query_flags, address;
	uint64_t start, end, flags, page_size, offset, inode, unused[4];
};
constexpr unsigned long MAPS_QUERY = _IOWR('f', 17, struct maps_query);
enum { MAPS_READABLE = 1, MAPS_WRITABLE = 2, MAPS_EXECUTABLE = 4, MAPS_SHARED = 8 };

/* On older kernels: up to here, faulting the pages in costs less than reading the list of mappings. */
constexpr size_t FAULT_IN_MAX = 64 * KIB;

void *map_private(size_t size)
{
	void *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return address == MAP_FAILED ? nullptr : address;
}

void *map_sparse(size_t size)
{
	void *address = map_private(size);
	if (address)
		madvise(address, size, MADV_NOHUGEPAGE);
	return address;
}

bool pages_fault_in(void *address, size_t length, bool for_writing)
{
	char *end = (char *)address + length;
	for (char *at = (char *)address - (uintptr_t)address % page_size(); at < end; at += PAGES_STEP)
		if (madvise(at, MIN(PAGES_STEP, (size_t)(end - at)),
			    for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
			return false;
	return true;
}

int pages_open_maps()
{
	return descriptor_own(open("/proc/thread-self/maps", O_RDONLY | O_CLOEXEC));
}

/* These two return whether the kernel answered. */
static bool query_mapping(int maps, const void *address, struct mapping *mapping)
{
	struct maps_query query = {.size = sizeof(query), .address = (uintptr_t)address};
	*mapping = (struct mapping){};
	if (ioctl(maps, MAPS_QUERY, &query))
		return errno == ENOENT;
	mapping->size = query.end - query.address;
	mapping->writable = !(~query.flags & (MAPS_READABLE | MAPS_WRITABLE));
	mapping->anonymous = !query.inode && !(query.flags & (MAPS_EXECUTABLE | MAPS_SHARED));
	return true;
}

static bool scan_mappings(const void *address, struct mapping *mapping, struct page_settings *settings)
{
	*mapping = (struct mapping){};
	FILE *file = above_stdio(fopen(settings ? "/proc/thread-self/smaps" : "/proc/thread-self/maps", "re"));
	if (!file)
		return false;
	char *line = nullptr, *at;
	size_t room = 0;
	while (!mapping->size && getline(&line, &room, file) > 0) {
		/* low-high permissions offset device inode name */
		uintptr_t low = strtoul(line, &at, 16), high = *at == '-' ? strtoul(at + 1, &at, 16) : 0;
		if (low <= (uintptr_t)address && (uintptr_t)address < high)
			*mapping = (struct mapping){.size = high - (uintptr_t)address,
						    .writable = !strncmp(at, " rw", 3),
						    .anonymous = !strncmp(at + 3, "-p", 2) && strstr(at, " 00:00 0 ")};
	}
	while (settings && mapping->size && !*settings->flags && getline(&line, &room, file) > 0)
		if (!strncmp(line, "VmFlags:", 8))
			snprintf(settings->flags, sizeof(settings->flags), "%s", line);
	free(line);
	fclose(file);
	return true;
}

struct mapping mapping_at(int maps, const void *address)
{
	struct mapping mapping;
	if (!query_mapping(maps, address, &mapping))
		scan_mappings(address, &mapping, nullptr);
	return mapping;
}

bool pages_are_writable(int maps, void *address, size_t length)
{
	struct mapping mapping;
	for (char *at = address, *end = at + length; at < end;) {
		size_t left = (size_t)(end - at);
		if (!query_mapping(maps, at, &mapping)) {
			if (left <= FAULT_IN_MAX && pages_fault_in(at, left, true))
				return true;
			if (!scan_mappings(at, &mapping, nullptr))
				return pages_fault_in(at, left, true);
		}
		if (!mapping.writable)
			return false;
		at += MIN(mapping.size, left);
		/* Pages past the end of a file would raise SIGBUS. */
		if (!mapping.anonymous && !pages_fault_in(at - 1, 1, false) && errno == EFAULT)
			return false;
	}
	return true;
}

bool page_settings_read(const void *address, struct page_settings *settings)
{
	*settings = (struct page_settings){};
	syscall(SYS_get_mempolicy, &settings->policy, settings->nodes, 8 * sizeof(settings->nodes), address,
		MPOL_F_ADDR);
	return scan_mappings(address, &(struct mapping){}, settings) && *settings->flags;
}

void page_settings_apply(const struct page_settings *settings, void *address, size_t size)
{
	constexpr int none = -1;
	static const struct {
		char flag[4];
		int with, without;
	} advices[] = {
		{" dd", MADV_DONTDUMP, MADV_DODUMP},   {" dc", MADV_DONTFORK, MADV_DOFORK},
		{" hg", MADV_HUGEPAGE, none},	       {" nh", MADV_NOHUGEPAGE, none},
		{" sr", MADV_SEQUENTIAL, MADV_NORMAL}, {" rr", MADV_RANDOM, none},
	};
	for (size_t i = 0; i < array_length(advices); i++) {
		int advice = page_settings_have(settings, advices[i].flag) ? advices[i].with : advices[i].without;
		if (advice != none)
			madvise(address, size, advice);
	}
	syscall(SYS_mbind, address, size, settings->policy, settings->nodes, 8 * sizeof(settings->nodes) + 1, 0);
}

void pages_reset_policy(void *address, size_t size)
{
	syscall(SYS_mbind, address, size, MPOL_DEFAULT, nullptr, 0, 0);
}
