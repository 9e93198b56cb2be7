/* SPDX-License-Identifier: BSD-3-Clause */
/* CUDA's driver, found only in a process that has loaded it, and never started from here. */
#include "base/error.h"
#include "gpu/cuda_symbols.h"
#include "gpu/gpu.h"

#include <link.h>
#include <stdlib.h>
#include <unistd.h>

/* clang-format off */
#define REQUIRED_CALLS(each) \
	each(cuGetErrorString) each(cuPointerGetAttributes) each(cuPointerSetAttribute) each(cuDeviceGet) \
	each(cuDevicePrimaryCtxRetain) each(cuDevicePrimaryCtxRelease) each(cuCtxPushCurrent) each(cuCtxPopCurrent) \
	each(cuStreamCreate) each(cuStreamCreateWithPriority) each(cuStreamDestroy) each(cuStreamSynchronize) \
	each(cuEventCreate) each(cuEventDestroy) each(cuEventRecord) each(cuEventSynchronize) \
	each(cuMemHostAlloc) each(cuMemFreeHost) each(cuMemcpyAsync) each(cuMemcpy2DAsync) each(cuMemRangeGetAttribute) \
	each(cuMemGetAddressRange) each(cuIpcGetMemHandle) each(cuIpcOpenMemHandle) each(cuIpcCloseMemHandle) \
	each(cuThreadExchangeStreamCaptureMode)
/* clang-format on */

static_assert(sizeof(CUipcMemHandle) == sizeof((struct gpu_ipc){}.handle), "it must fit");
static_assert(CU_DEVICE_CPU == P2PRMA_HOST, "the driver's answers are used as devices");

/* Some copies are kernels, which would queue behind the program's. The driver clamps this to its highest priority. */
constexpr int URGENT = -100;

static struct {
	REQUIRED_CALLS(CUDA_DECLARE)
	/* Null before CUDA 12.2. */
	CUDA_DECLARE(cuMemAdvise_v2)
	CUDA_DECLARE(cuMemPrefetchAsync_v2)
} cuda;

static pthread_mutex_t search_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic enum { ABSENT, LOADED, STARTED, INHERITED } state;
static _Atomic unsigned long long loads_searched;
static uint64_t this_process; /* A pid may be another namespace's too. */

struct cuda_gpu {
	struct gpu gpu;
	CUcontext context;
	int ordinal;
	bool retained; /* The memory named no context, so this is its device's primary one. */
	CUdevice device;
	CUstream copies, hints; /* Neither waits for the caller's default stream. */
};

const char gpu_support[] = "device, managed and pinned memory are recognised once the program has loaded " CUDA_LIBRARY;

static struct cuda_gpu *cuda_of(struct gpu *gpu)
{
	return container_of(gpu, struct cuda_gpu, gpu);
}

static int cuda_fault(CUresult result, const char *doing)
{
	const char *text = nullptr;
	if (!result)
		return 0;
	cuda.cuGetErrorString(result, &text);
	int code = result == CUDA_ERROR_OUT_OF_MEMORY ? ENOMEM : EIO;
	if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_DEVICE)
		code = EINVAL;
	return fault(code, "CUDA could not %s: %s (error %d)", doing, text ?: "no reason given", (int)result);
}

/* Evaluates `calls`. In any other mode, one that allocates or waits would spoil any graph being captured. */
#define in_relaxed_mode(doing, calls)                                                                                  \
	({                                                                                                             \
		defer_cancellation();                                                                                  \
		CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;                                            \
		CUresult outcome_ = cuda.cuThreadExchangeStreamCaptureMode(&mode_);                                    \
		if (!outcome_) {                                                                                       \
			outcome_ = (calls);                                                                            \
			cuda.cuThreadExchangeStreamCaptureMode(&mode_);                                                \
		}                                                                                                      \
		cuda_fault(outcome_, doing);                                                                           \
	})

static CUresult pop_context(CUresult result)
{
	cuda.cuCtxPopCurrent(&(CUcontext){});
	return result;
}

/* The same in the GPU's context, and leaves this thread's own as it was. */
#define in_context(gpu, doing, calls)                                                                                  \
	in_relaxed_mode(doing, cuda.cuCtxPushCurrent(cuda_of(gpu)->context) ?: pop_context(calls))

static CUresult enqueue_rows(const struct tile *tile, char *target, CUstream stream)
{
	bool put = tile->action == P2PRMA_PUT;
	const CUDA_MEMCPY2D copy = {
		.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
		.srcDevice = (uintptr_t)(put ? tile->local : target),
		.srcPitch = put ? tile->local_stride : tile->remote_stride,
		.dstMemoryType = CU_MEMORYTYPE_UNIFIED,
		.dstDevice = (uintptr_t)(put ? target : tile->local),
		.dstPitch = put ? tile->remote_stride : tile->local_stride,
		.WidthInBytes = tile->width,
		.Height = tile->rows,
	};
	/* The driver refuses some pitches: below the width, above the device's limit, or odd within one device. */
	if (tile->rows > 1 && !cuda.cuMemcpy2DAsync(&copy, stream))
		return CUDA_SUCCESS;
	CUresult result = CUDA_SUCCESS;
	for (size_t row = 0; row < tile->rows && !result; row++)
		result = cuda.cuMemcpyAsync(copy.dstDevice + row * copy.dstPitch, copy.srcDevice + row * copy.srcPitch,
					    tile->width, stream);
	return result;
}

static int start_copy(struct gpu *gpu, const struct tile *tile, char *target, struct gpu_buffer *buffer)
{
	CUstream stream = cuda_of(gpu)->copies;
	return in_context(gpu, "start a copy",
			  enqueue_rows(tile, target, stream)
				  ?: buffer ? cuda.cuEventRecord(buffer->event, stream)
					    : CUDA_SUCCESS);
}

static int wait_for_copies(struct gpu *gpu, struct gpu_buffer *buffer)
{
	return in_context(gpu, "finish a copy",
			  buffer ? cuda.cuEventSynchronize(buffer->event)
				 : cuda.cuStreamSynchronize(cuda_of(gpu)->copies));
}

static int buffer_open(struct gpu *gpu, struct gpu_buffer *buffer, size_t size)
{
	return in_context(gpu, "allocate a pinned buffer",
			  cuda.cuMemHostAlloc((void **)&buffer->bytes, size, 0)
				  ?: cuda.cuEventCreate((CUevent *)&buffer->event, CU_EVENT_DISABLE_TIMING));
}

static void buffer_close(struct gpu *gpu, struct gpu_buffer *buffer)
{
	if (buffer->event)
		in_context(gpu, "destroy an event", cuda.cuEventDestroy(buffer->event));
	if (buffer->bytes)
		in_context(gpu, "free a pinned buffer", cuda.cuMemFreeHost(buffer->bytes));
}

static CUmemLocation location_of(int device)
{
	if (device == P2PRMA_HOST)
		return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST};
	return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
}

static int advise(struct gpu *gpu, char *address, size_t length, p2prma_advice advice, int device)
{
	static const CUmem_advise meanings[] = {
		[P2PRMA_PREFERRED_LOCATION] = CU_MEM_ADVISE_SET_PREFERRED_LOCATION,
		[P2PRMA_ACCESSED_BY] = CU_MEM_ADVISE_SET_ACCESSED_BY,
		[P2PRMA_READ_MOSTLY] = CU_MEM_ADVISE_SET_READ_MOSTLY,
	};
	CUdeviceptr start = (uintptr_t)address;
	if (!cuda.cuMemAdvise_v2 || !cuda.cuMemPrefetchAsync_v2)
		return fault(EOPNOTSUPP, "advice on managed memory needs the driver of CUDA 12.2 or later");
	if (advice == P2PRMA_PREFETCH)
		return in_context(
			gpu, "prefetch to that device",
			cuda.cuMemPrefetchAsync_v2(start, length, location_of(device), 0, cuda_of(gpu)->hints));
	return in_context(gpu, "take the advice for that device",
			  cuda.cuMemAdvise_v2(start, length, meanings[advice], location_of(device)));
}

/* Where the caller prefers it, or else last sent it, or else on its own device. */
static CUresult enqueue_prefetch(struct cuda_gpu *own, CUdeviceptr start, size_t length)
{
	int home = CU_DEVICE_INVALID;
	cuda.cuMemRangeGetAttribute(&home, sizeof(home), CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, start, length);
	if (home == CU_DEVICE_INVALID)
		cuda.cuMemRangeGetAttribute(&home, sizeof(home), CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, start,
					    length);
	CUmemLocation location = location_of(home == CU_DEVICE_INVALID ? own->ordinal : home);
	return cuda.cuMemPrefetchAsync_v2(start, length, location, 0, own->copies);
}

/* The copy is right without it, so a device that can't prefetch is no failure. */
static void gather(struct gpu *gpu, char *address, size_t length)
{
	if (cuda.cuMemPrefetchAsync_v2)
		in_context(gpu, "prefetch", enqueue_prefetch(cuda_of(gpu), (uintptr_t)address, length));
}

static int ipc_export(struct gpu *gpu, char *address, struct gpu_ipc *ipc)
{
	CUdeviceptr base = 0;
	int status = in_context(gpu, "share it",
				cuda.cuMemGetAddressRange(&base, nullptr, (uintptr_t)address)
					?: cuda.cuIpcGetMemHandle((CUipcMemHandle *)ipc->handle, base));
	ipc->process = this_process;
	ipc->base = (char *)(uintptr_t)base;
	return status;
}

/* A process can't open its own handles, and has no need to. */
static int ipc_map(struct gpu *gpu, const struct gpu_ipc *ipc, char **base)
{
	CUdeviceptr mapped = (uintptr_t)ipc->base;
	int status = ipc->process == this_process
			     ? 0
			     : in_context(gpu, "map the owner's device memory",
					  cuda.cuIpcOpenMemHandle(&mapped, *(const CUipcMemHandle *)ipc->handle,
								  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	*base = status ? nullptr : (char *)(uintptr_t)mapped;
	return status;
}

static void ipc_unmap(struct gpu *gpu, const struct gpu_ipc *ipc, char *base)
{
	if (ipc->process != this_process)
		in_context(gpu, "unmap the owner's device memory", cuda.cuIpcCloseMemHandle((uintptr_t)base));
}

static void close_gpu(struct gpu *gpu)
{
	struct cuda_gpu *own = cuda_of(gpu);
	if (own->copies)
		in_context(gpu, "destroy a stream", cuda.cuStreamDestroy(own->copies));
	if (own->hints)
		in_context(gpu, "destroy a stream", cuda.cuStreamDestroy(own->hints));
	if (own->retained)
		in_relaxed_mode("release a device", cuda.cuDevicePrimaryCtxRelease(own->device));
	free(own);
}

static int open_gpu(CUcontext context, int ordinal, bool managed, struct gpu **opened)
{
	static const struct gpu_driver driver = {start_copy, wait_for_copies, buffer_open, buffer_close, advise,
						 gather,     ipc_export,      ipc_map,	   ipc_unmap,	 close_gpu};
	struct cuda_gpu *own = malloc(sizeof(*own));
	if (!own)
		return fault(ENOMEM, "out of memory");
	*own = (struct cuda_gpu){
		.gpu = {.driver = &driver, .managed = managed, .next = *opened, .lock = PTHREAD_MUTEX_INITIALIZER},
		.context = context,
		.ordinal = ordinal,
	};
	int status = 0;
	if (!context) {
		status = in_relaxed_mode("find the memory's device",
					 cuda.cuDeviceGet(&own->device, ordinal)
						 ?: cuda.cuDevicePrimaryCtxRetain(&own->context, own->device));
		own->retained = !status;
	}
	status = status
			 ?: in_context(&own->gpu, "make a stream",
				       cuda.cuStreamCreateWithPriority(&own->copies, CU_STREAM_NON_BLOCKING, URGENT)
					       ?: cuda.cuStreamCreate(&own->hints, CU_STREAM_NON_BLOCKING));
	if (status)
		close_gpu(&own->gpu);
	else
		*opened = &own->gpu;
	return status;
}

static int find_gpu(struct gpu **known, CUcontext context, int ordinal, bool managed, struct gpu **gpu)
{
	for (*gpu = *known; *gpu; *gpu = (*gpu)->next) {
		const struct cuda_gpu *own = cuda_of(*gpu);
		if (own->gpu.managed == managed &&
		    (context ? own->context == context : own->retained && own->ordinal == ordinal))
			return 0;
	}
	int status = open_gpu(context, ordinal, managed, known);
	*gpu = *known;
	return status;
}

static never_inline int ask_driver(struct gpu **known, char *address, size_t length, struct gpu **gpu)
{
	unsigned type = 0, managed = 0;
	int ordinal = 0;
	CUcontext context = nullptr;
	CUdeviceptr start = 0;
	size_t size = 0;
	CUpointer_attribute questions[] = {
		CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
		CU_POINTER_ATTRIBUTE_CONTEXT,	  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
		CU_POINTER_ATTRIBUTE_RANGE_SIZE,  CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
	};
	void *answers[] = {&type, &managed, &context, &ordinal, &size, &start};
	/* A driver that has not been started fails, and has no memory. */
	if (cuda.cuPointerGetAttributes(array_length(questions), questions, answers, (uintptr_t)address))
		return P2PRMA_MEMORY_HOST;
	if (load_relaxed(&state) != STARTED)
		atomic_store(&state, STARTED);
	if (!managed && type != CU_MEMORYTYPE_DEVICE)
		return type == CU_MEMORYTYPE_HOST ? P2PRMA_MEMORY_PINNED : P2PRMA_MEMORY_HOST;
	if (!range_fits((uintptr_t)address - start, length, size))
		return fault(EINVAL, "%zu bytes at %p run past the end of their CUDA allocation, which has %zu", length,
			     (void *)address, size);
	int status = find_gpu(known, context, MAX(ordinal, 0), managed, gpu);
	/* Otherwise the caller's cudaMemcpy may return before it has finished. Not every allocation takes it. */
	if (!status)
		in_context(*gpu, "make copies synchronous",
			   cuda.cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
						      (uintptr_t)address));
	return status ?: managed ? P2PRMA_MEMORY_MANAGED : P2PRMA_MEMORY_DEVICE;
}

static void name_this_process()
{
	this_process = clock_now() ^ (uint64_t)getpid() << 40;
}

/* The library stays open for good, so that these calls stay valid. */
static never_inline void search(unsigned long long loads)
{
	pthread_mutex_lock(&search_lock);
	void *library = state == ABSENT ? dlopen(CUDA_LIBRARY, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
#define AND_RESOLVE(call) &&cuda_resolve(cuda, library, call)
	if (library REQUIRED_CALLS(AND_RESOLVE)) {
		cuda_resolve(cuda, library, cuMemAdvise_v2);
		cuda_resolve(cuda, library, cuMemPrefetchAsync_v2);
		name_this_process();
		state = LOADED;
	}
	dlerror(); /* The caller's next one should not tell of this. */
	loads_searched = loads;
	pthread_mutex_unlock(&search_lock);
}

static int count_loads(struct dl_phdr_info *first, size_t, void *loads)
{
	*(unsigned long long *)loads = first->dlpi_adds;
	return 1;
}

int gpu_identify(struct gpu **known, char *address, size_t length, struct gpu **gpu)
{
	/* The loader counts the libraries that it has added, which is far cheaper than asking it for one. */
	if (likely(state == ABSENT)) {
		unsigned long long loads = 0;
		dl_iterate_phdr(count_loads, &loads);
		if (unlikely(loads != loads_searched))
			search(loads);
	}
	return state == LOADED || state == STARTED ? ask_driver(known, address, length, gpu) : P2PRMA_MEMORY_HOST;
}

void gpu_after_fork()
{
	if (state == STARTED)
		state = INHERITED;
	name_this_process();
}
