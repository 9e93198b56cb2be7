/* SPDX-License-Identifier: BSD-3-Clause */
/* What only NVIDIA's driver can show. With the stand-in, these tests do not exist. */
#include "buffers.h"

#define WEAK(call) [[gnu::weak]] typeof(call) call
WEAK(cuMemAddressReserve);
WEAK(cuMemCreate);
WEAK(cuMemMap);
WEAK(cuMemSetAccess);
WEAK(cuMemHostRegister);

constexpr size_t GRANULE = 2 * MIB;
constexpr size_t GRANULES = 3;

/* Several allocations in one range of addresses, as a growing pool has. */
static unsigned char *map_granules()
{
	const CUmemAllocationProp place = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
					   .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
	const CUmemAccessDesc access = {place.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
	CUmemGenericAllocationHandle granule;
	CUdeviceptr start;

	check_ok(cuMemAddressReserve(&start, GRANULES * GRANULE, 0, 0, 0));
	for (size_t i = 0; i < GRANULES; i++) {
		check_ok(cuMemCreate(&granule, GRANULE, &place, 0));
		check_ok(cuMemMap(start + i * GRANULE, GRANULE, 0, granule, 0));
	}
	check_ok(cuMemSetAccess(start, GRANULES * GRANULE, &access, 1));
	return (unsigned char *)(uintptr_t)start;
}

static void expose(struct peer *self, void *argument)
{
	struct buffer *buffer = argument;
	struct target *target = &buffer->target;

	cuda_start();
	target->length = GRANULES * GRANULE - 2 * LEAD;
	target->data = (buffer->kind == DEVICE ? map_granules() : scratch(GRANULES * GRANULE)) + LEAD;
	if (buffer->kind == PINNED)
		check_ok(cuMemHostRegister(target->data, target->length, 0));
	check_ok(p2prma_region_register(self->context, target->data, target->length, READ_WRITE, &target->region));
	check_eq(p2prma_region_kind(target->region), buffer->kind);
	check_ok(p2prma_region_export(target->region, &target->handle));
}

ScenarioIf(cuda, memory_may_come_from_cu_mem_create_and_cu_mem_host_register, 0, !stand_in)
{
	for (unsigned pair = 0; pair < 4; pair++) {
		struct buffer local = {.kind = pair & 1 ? DEVICE : PINNED};
		struct buffer remote = {{.owner = rig->owner}, pair & 2 ? DEVICE : PINNED};

		expose(&(struct peer){.context = rig->context}, &local);
		peer_call(rig->owner, expose, &remote);
		remote.target.remote = remote_import(rig->context, &remote.target.handle);
		buffer_fill(&local, pair);
		check_ok(perform(rig->queue, transfer(P2PRMA_PUT, &local, &remote)));
		buffer_expect_pattern(&remote, 0, pair);
		buffer_fill(&remote, ~pair);
		check_ok(perform(rig->queue, transfer(P2PRMA_GET, &local, &remote)));
		buffer_expect_pattern(&local, 0, ~pair);
	}
}

/* Waits up to 10 s for the first word to be set, and then copies it to the second. */
static const char waiting_kernel[] =
	".version 6.0\n"
	".target sm_50\n"
	".address_size 64\n"
	".visible .entry await(.param .u64 words) {\n"
	"	.reg .pred unset, early; .reg .u64 address, word, now, end;\n"
	"	ld.param.u64 address, [words]; mov.u64 end, %globaltimer; add.u64 end, end, 10000000000;\n"
	"again:	ld.volatile.u64 word, [address]; setp.eq.u64 unset, word, 0;\n"
	"	mov.u64 now, %globaltimer; setp.lt.and.u64 early, now, end, unset; @early bra again;\n"
	"	st.u64 [address+8], word;\n"
	"	ret;\n"
	"}\n";

static void launch(struct peer *self, void *argument)
{
	struct buffer *buffer = argument;
	CUfunction kernel;
	CUmodule module;

	cuda_copy(buffer->target.data, (uint64_t[2]){}, 2 * sizeof(uint64_t));
	check_ok(cuModuleLoadData(&module, waiting_kernel));
	check_ok(cuModuleGetFunction(&kernel, module, "await"));
	check_ok(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, (void *[]){&buffer->target.data}, nullptr));
}

ScenarioIf(cuda, a_first_put_reaches_a_kernel_that_waits_for_it, 0, !stand_in)
{
	const uint64_t words[] = {7, 7};

	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		struct buffer *remote = buffer_open(rig, rig->owner, kind, sizeof(words), READ_WRITE), copy = *remote;

		peer_call(rig->owner, launch, &copy);
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, remote->target.remote, 0, words, sizeof(*words))));
		buffer_expect(remote, (const unsigned char *)words);
	}
}
