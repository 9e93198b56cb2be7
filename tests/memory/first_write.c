/* SPDX-License-Identifier: BSD-3-Clause */
/* The check that a registered region is writable. */
#include "inspect.h"
#include "memory/pages.h"

#include <sys/utsname.h>

static int add_to_last_word(struct rig *rig, void *data, size_t length)
{
	p2prma_region *region;
	p2prma_handle handle;

	check_ok(p2prma_region_register(rig->context, data, length, READ_WRITE, &region));
	check_ok(p2prma_region_export(region, &handle));
	return outcome(rig->queue,
		       p2prma_fetch_add(rig->queue, remote_import(rig->context, &handle), length - 8, 1, nullptr));
}

Scenario(first_write, faults_in_only_its_own_page, 0)
{
	struct utsname system;

	check_ok(uname(&system));
	for (size_t length = strverscmp(system.release, "6.11") < 0 ? 256 * KIB : 4 * PAGE; length <= 16 * MIB;
	     length *= 4) {
		for (int shared = 0; shared < 2; shared++) {
			void *data = mmap(nullptr, length, PROT_READ | PROT_WRITE,
					  MAP_ANONYMOUS | (shared ? MAP_SHARED : MAP_PRIVATE), -1, 0);

			check_ok(madvise(data, length, MADV_NOHUGEPAGE));
			check_ok(add_to_last_word(rig, data, length));
			check_eq(resident_pages(data, length), 1);
		}
	}
}

Scenario(first_write, past_the_end_of_a_file_is_refused, 0)
{
	int file = memfd_create("short", 0);

	check_ok(ftruncate(file, (off_t)PAGE));
	for (size_t length = 2 * PAGE; length <= 16 * MIB; length *= 8)
		check_error(add_to_last_word(rig, mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0),
					     length),
			    EACCES);
}

/* With no descriptor it does as on a kernel that has no PROCMAP_QUERY. */
Standalone(first_write, every_mapping_of_the_range_counts_on_new_kernels_and_old)
{
	const int descriptors[] = {pages_open_maps(), -1};

	for (size_t i = 0; i < 2 * COUNT_OF(descriptors); i++) {
		size_t length = i / 2 ? MIB : 4 * PAGE;
		unsigned char *data = map_anonymous(length), *odd = data + length - 2 * PAGE;
		int maps = descriptors[i % 2];

		check_ok(madvise(odd, PAGE, MADV_DONTDUMP));
		check(pages_are_writable(maps, data + 1, length - 1));
		check(mapping_at(maps, odd + 1).anonymous && mapping_at(maps, odd + 1).size == PAGE - 1);
		check_ok(mprotect(odd, PAGE, PROT_READ));
		check(pages_are_writable(maps, data, (size_t)(odd - data)));
		check(!pages_are_writable(maps, data, (size_t)(odd - data) + 1) &&
		      !pages_are_writable(maps, data, length));
		check_ok(munmap(odd, PAGE));
		check(!pages_are_writable(maps, data, length));
	}
}
