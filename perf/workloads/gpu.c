/* SPDX-License-Identifier: BSD-3-Clause */
#include "workloads/gpu.h"

#include <err.h>
#include <stdint.h>
#include <stdlib.h>

#include "gpu/cuda_symbols.h"

/* clang-format off */
#define CALLS(each) \
	each(cuInit) each(cuGetErrorString) each(cuDeviceGet) each(cuDevicePrimaryCtxRetain) each(cuCtxPushCurrent) \
	each(cuMemGetInfo) each(cuMemAlloc) each(cuMemAllocManaged) each(cuMemHostAlloc) each(cuMemFree) \
	each(cuMemFreeHost) each(cuMemcpy) each(cuStreamSynchronize)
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

static void start(void)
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
