/* SPDX-License-Identifier: BSD-3-Clause */
/* What the kernel says of a process's memory. */
#pragma once

#include "harness.h"

#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())

unsigned char *map_anonymous(size_t size);
size_t resident_pages(void *pages, size_t size);
size_t count_lines(const char *file, const char *containing);

uintptr_t mapping_end(const void *address);
/* Whether the mapping at `address` has a flag of smaps, such as " dd". */
bool has_flag(const void *address, const char *flag);

/* Opens the store of a process that has one context, and has not connected to another. */
int open_store(pid_t pid);
size_t store_resident(int store);
void await_store_resident(int store, size_t at_most);

void set_limit(int resource, size_t most);
bool malloc_grants(size_t size);
