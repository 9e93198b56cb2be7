/* SPDX-License-Identifier: BSD-3-Clause */
/* What the kernel knows of this process's pages. `maps` is from pages_open_maps. */
#pragma once

#include "base/common.h"

#include <unistd.h>

/* The most that one system call faults in or frees, since it holds locks in the kernel that serving needs. */
constexpr size_t PAGES_STEP = 2 * MIB;

static inline size_t page_size()
{
	return (size_t)getpagesize();
}

/* Zeroed pages, or null. Sparse ones are never huge, so each costs nothing until it is touched. */
void *map_private(size_t size);
void *map_sparse(size_t size);

/* Has the kernel fault them in, with their contents unchanged. Returns whether it did. */
bool pages_fault_in(void *address, size_t length, bool for_writing);

/* A descriptor, or -1 where there is no /proc. */
int pages_open_maps();

/* Whether a store to each byte would succeed. */
bool pages_are_writable(int maps, void *address, size_t length);

struct mapping {
	size_t size; /* From the address that was asked about; 0 if that is not mapped. */
	bool writable;
	bool anonymous; /* Private to this process, and neither a file's nor executable. */
};

struct mapping mapping_at(int maps, const void *address);

/* What madvise, mlock and mbind have set on a mapping. */
struct page_settings {
	char flags[160]; /* The line "VmFlags:" of smaps. */
	int policy;
	unsigned long nodes[16];
};

/* It walks the page tables of every mapping up to `address`, so ask about a low one. */
[[nodiscard("it needs /proc")]] bool page_settings_read(const void *address, struct page_settings *settings);

/* `flag` is two letters after a space. */
static inline bool page_settings_have(const struct page_settings *settings, const char *flag)
{
	return strstr(settings->flags, flag);
}

/* All but locking, which would fault the pages in. */
void page_settings_apply(const struct page_settings *settings, void *address, size_t size);

/* A memfd keeps a NUMA policy after the mapping has gone, for whoever has those offsets next. */
void pages_reset_policy(void *address, size_t size);
