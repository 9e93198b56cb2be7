/* SPDX-License-Identifier: BSD-3-Clause */
#include "workloads/gpu.h"

#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/param.h>

#include "gpu/cuda_symbols.h"

/* clang-format off */
#define CALLS(each) \
	each(cuInit) each(cuGetErrorString) each(cuDeviceGet) each(cuDevicePrimaryCtxRetain) each(cuCtxPushCurrent) \
	each(cuMemGetInfo) each(cuMemAlloc) each(cuMemAllocManaged) each(cuMemHostAlloc) each(cuMemFree) \
	each(cuMemFreeHost) each(cuMemcpy) each(cuStreamSynchronize) each(cuMemPrefetchAsync_v2) \
	each(cuModuleLoadData) each(cuModuleGetFunction) each(cuLaunchKernel)
/* clang-format on */

static struct {
	CALLS(CUDA_DECLARE)
} cuda;

static void insist(CUresult result, const char *doing)
{
	const char *text = nullptr;

	if (!result)
		return;
	cuda.cuGetErrorString(result, &text);
	errx(EXIT_FAILURE, "CUDA can't %s: %s", doing, text ?: "no reason given");
}

static void start()
{
	static void *library;
	CUcontext context;
	CUdevice device;

	if (library)
		return;
	library = dlopen(CUDA_LIBRARY, RTLD_LAZY);
#define AND_RESOLVE(call) &&cuda_resolve(cuda, library, call)
	if (!(library CALLS(AND_RESOLVE)))
		errx(EXIT_FAILURE, "that kind of memory needs NVIDIA's driver: %s", dlerror());
	insist(cuda.cuInit(0), "start");
	insist(cuda.cuDeviceGet(&device, 0), "find a GPU");
	insist(cuda.cuDevicePrimaryCtxRetain(&context, device), "make a context");
	insist(cuda.cuCtxPushCurrent(context), "use its context");
}

void *gpu_allocate(p2prma_memory_kind kind, size_t length)
{
	CUdeviceptr address;
	size_t available, total;
	void *pinned;

	start();
	if (kind == P2PRMA_MEMORY_PINNED) {
		insist(cuda.cuMemHostAlloc(&pinned, length, 0), "allocate pinned memory");
		return pinned;
	}
	if (kind == P2PRMA_MEMORY_DEVICE) {
		insist(cuda.cuMemAlloc(&address, length), "allocate device memory");
		return (void *)(uintptr_t)address;
	}
	/* The driver would oversubscribe the card. A run has up to three buffers, and those not yet touched look free.
	 */
	insist(cuda.cuMemGetInfo(&available, &total), "tell its free memory");
	if (length > available / 3)
		errx(EXIT_FAILURE,
		     "managed buffers of %zu bytes are too large: the GPU has %zu free, for three of them", length,
		     available);
	insist(cuda.cuMemAllocManaged(&address, length, CU_MEM_ATTACH_GLOBAL), "allocate managed memory");
	return (void *)(uintptr_t)address;
}

void gpu_free(p2prma_memory_kind kind, void *memory)
{
	insist(kind == P2PRMA_MEMORY_PINNED ? cuda.cuMemFreeHost(memory) : cuda.cuMemFree((uintptr_t)memory),
	       "free memory");
}

void gpu_copy(void *to, const void *from, size_t length)
{
	start();
	insist(cuda.cuMemcpy((uintptr_t)to, (uintptr_t)from, length) ?: cuda.cuStreamSynchronize(nullptr), "copy");
}

/* A thread for each word. The driver compiles it, so building needs no nvcc. */
static const char copy_kernel[] =
	".version 6.0\n"
	".target sm_50\n"
	".address_size 64\n"
	".visible .entry copy(.param .u64 to, .param .u64 from, .param .u64 length) {\n"
	"	.reg .pred outside; .reg .u32 block, width, index, word; .reg .u64 at, end, address;\n"
	"	mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x; mov.u32 index, %tid.x;\n"
	"	mad.lo.u32 index, block, width, index; mul.wide.u32 at, index, 4;\n"
	"	ld.param.u64 end, [length]; setp.ge.u64 outside, at, end; @outside ret;\n"
	"	ld.param.u64 address, [from]; add.u64 address, address, at; ld.u32 word, [address];\n"
	"	ld.param.u64 address, [to]; add.u64 address, address, at; st.u32 [address], word;\n"
	"	ret;\n"
	"}\n";

void gpu_copy_by_kernel(void *to, const void *from, size_t length)
{
	constexpr unsigned BLOCK_THREADS = 256;
	const unsigned blocks = (unsigned)howmany(length, BLOCK_THREADS * sizeof(uint32_t));
	static CUfunction kernel;
	CUmodule module;

	if (!kernel)
		insist(cuda.cuModuleLoadData(&module, copy_kernel) ?: cuda.cuModuleGetFunction(&kernel, module, "copy"),
		       "compile a kernel");
	insist(cuda.cuLaunchKernel(kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, nullptr,
				   (void *[]){&to, &from, &length}, nullptr)
		       ?: cuda.cuStreamSynchronize(nullptr),
	       "run a kernel");
}

void gpu_send_to_host(void *memory, size_t length)
{
	const CUmemLocation host = {.type = CU_MEM_LOCATION_TYPE_HOST};

	insist(cuda.cuMemPrefetchAsync_v2((uintptr_t)memory, length, host, 0, CU_STREAM_LEGACY)
		       ?: cuda.cuStreamSynchronize(nullptr),
	       "move managed memory to the host");
}
