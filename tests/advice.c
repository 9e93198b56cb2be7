/* SPDX-License-Identifier: BSD-3-Clause */
/* Advice and kinds for host memory. Those for GPU memory are in cuda/. */
#include "harness.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t resident_bytes(void *pages, size_t length)
{
	const size_t page = (size_t)getpagesize();
	unsigned char *flags = scratch(length / page);
	size_t bytes = 0;

	check_ok(mincore(pages, length, flags));
	for (size_t i = 0; i < length / page; i++)
		bytes += (flags[i] & 1) * page;
	return bytes;
}

Scenario(advice, only_a_prefetch_faults_host_pages_in, BOTH_MEMORIES)
{
	struct target target = {.memory = rig->memory, .length = 3 * MIB, .rights = READ_WRITE};

	target_create(rig->context, &target);
	const size_t lead = -(uintptr_t)target.data % (size_t)getpagesize();
	unsigned char *pages = target.data + lead;
	check_ok(madvise(pages, 2 * MIB, MADV_NOHUGEPAGE));
	pages[MIB] = 7;
	for (p2prma_advice advice = P2PRMA_PREFERRED_LOCATION; advice <= P2PRMA_READ_MOSTLY; advice++)
		check_ok(p2prma_region_advise(target.region, 0, 3 * MIB, advice, 0));
	check_eq(resident_bytes(pages, 2 * MIB), getpagesize());
	check_ok(p2prma_region_advise(target.region, lead + MIB + 1, MIB - 2, P2PRMA_PREFETCH, P2PRMA_HOST));
	check_eq(resident_bytes(pages, MIB), 0);
	check_eq(resident_bytes(pages + MIB, MIB), MIB);
	check_eq(pages[MIB], 7);
}

static void prefetch(struct peer *self, void *argument)
{
	struct target *target = argument;

	check_ok(p2prma_region_advise(target->region, 0, 4 * MIB, P2PRMA_PREFETCH, P2PRMA_HOST));
	check_ok(p2prma_region_advise(target->region, 4 * MIB, 4 * MIB, P2PRMA_PREFETCH, P2PRMA_HOST));
}

Scenario(advice, a_peer_maps_just_the_prefetched_pages_at_once, ALLOCATED | SHARED_PAGES)
{
	struct target *target = target_open(rig, 32 * MIB, READ_WRITE);

	peer_call(rig->owner, prefetch, target);
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, MIB, "x", 1)));
	size_t mapped = proc_bytes("/proc/self/status", "RssShmem:");
	check_le(7 * MIB, mapped);
	check_le(mapped, 16 * MIB);
}

Scenario(advice, read_only_memory_is_prefetched_too, 0)
{
	void *pages = mmap(NULL, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	p2prma_region *region;

	check_ok(p2prma_region_register(rig->context, pages, MIB, 0, &region));
	check_ok(p2prma_region_advise(region, 0, MIB, P2PRMA_PREFETCH, P2PRMA_HOST));
	check_eq(resident_bytes(pages, MIB), MIB);
}

Scenario(advice, bad_arguments_are_named, 0)
{
	p2prma_region *region;

	check_ok(p2prma_region_alloc(rig->context, 64, READ_WRITE, &region));
	check_error(p2prma_region_kind(NULL), EINVAL);
	check_error(p2prma_region_advise(NULL, 0, 0, P2PRMA_PREFETCH, P2PRMA_HOST), EINVAL);
	check_error(p2prma_region_advise(region, 0, 64, 0, P2PRMA_HOST), EINVAL);
	check_error(p2prma_region_advise(region, 0, 64, P2PRMA_READ_MOSTLY + 1, P2PRMA_HOST), EINVAL);
	check_error(p2prma_region_advise(region, 0, 64, P2PRMA_PREFETCH, -2), EINVAL);
	check_error(p2prma_region_advise(region, 1, 64, P2PRMA_PREFETCH, P2PRMA_HOST), ERANGE);
	check_error(p2prma_region_advise(region, SIZE_MAX, 2, P2PRMA_PREFETCH, P2PRMA_HOST), ERANGE);
	check_ok(p2prma_region_advise(region, 64, 0, P2PRMA_PREFETCH, P2PRMA_HOST));
}

/* Meson puts the stand-in driver, if it is built, on this program's library path. */
Scenario(advice, host_memory_does_not_load_cuda, ANY_MEMORY)
{
	struct target target = {.memory = rig->memory, .length = 64 * KIB, .rights = READ_WRITE};

	/* A sanitizer's runtime leaves an error of its own. */
	dlerror();
	target_create(rig->context, &target);
	check(!dlerror());
	check_eq(p2prma_region_kind(target.region), P2PRMA_MEMORY_HOST);
	check_ok(p2prma_region_advise(target.region, 0, 64 * KIB, P2PRMA_PREFETCH, 0));
	check(!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
}
