/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A libcuda.so.1 with one device, as unkind as cuda.h allows. The CPU faults on device and managed pointers. A stream's
 * work happens only when that stream or one of its events is waited for. What would be undefined aborts.
 */
#include "stand_in.h"

#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

constexpr size_t PAGE = 4096;
constexpr size_t CAPACITY = (size_t)1 << 30;

enum kind { PINNED, DEVICE, POOL, MANAGED, IMPORTED };

struct page {
	bool resident, read_mostly;
	int preferred, accessed_by, prefetched;
};

struct allocation {
	LIST_ENTRY(allocation) in_all;
	enum kind kind;
	char *address, *contents; /* The same only if pinned. */
	size_t size;
	int fd; /* Each importer holds a shared lock on it. */
	unsigned opens, sync_memops;
	CUipcMemHandle handle;
	struct page *pages;
};

struct ipc {
	pid_t pid;
	int fd;
	size_t size;
};

/* A prefetch if it has no source. */
struct work {
	STAILQ_ENTRY(work) in_stream;
	CUDA_MEMCPY2D copy;
};

struct CUstream_st {
	STAILQ_HEAD(, work) works;
	size_t started, finished;
};

struct CUevent_st {
	CUstream stream;
	size_t after;
};

static struct CUctx_st {
	char unused;
} primary;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static LIST_HEAD(, allocation) allocations;
static struct stand_in counts;
static size_t used;
static pid_t started_in;
static thread_local unsigned context_depth;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static bool capturing, capture_spoiled;

struct stand_in *stand_in()
{
	return &counts;
}

static void require(bool condition, const char *otherwise)
{
	if (condition)
		return;
	fprintf(stderr, "stand-in CUDA driver: %s\n", otherwise);
	abort();
}

static void unlock(const int *unused)
{
	pthread_mutex_unlock(&lock);
}

#define ENTER_WITHOUT_CONTEXT                                                                                          \
	if (!started_in)                                                                                               \
		return CUDA_ERROR_NOT_INITIALIZED;                                                                     \
	require(started_in == getpid(), "called in a forked child");                                                   \
	const int locked __attribute__((cleanup(unlock), unused)) = pthread_mutex_lock(&lock)
#define ENTER                                                                                                          \
	ENTER_WITHOUT_CONTEXT;                                                                                         \
	if (!context_depth)                                                                                            \
	return CUDA_ERROR_INVALID_CONTEXT
/* For a call that allocates, frees or waits. During a capture in global mode, only a relaxed thread may make one. */
#define ENTER_UNCAPTURABLE                                                                                             \
	ENTER;                                                                                                         \
	if (capturing && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {                                              \
		capture_spoiled = true;                                                                                \
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;                                                          \
	}

static struct allocation *find(CUdeviceptr pointer)
{
	struct allocation *found;

	LIST_FOREACH(found, &allocations, in_all)
		if (pointer - (uintptr_t)found->address < found->size)
			break;
	return found;
}

static bool is_on_gpu(CUdeviceptr pointer)
{
	return find(pointer) && find(pointer)->kind != PINNED;
}

/* nullptr unless the whole range is managed. */
static struct page *pages_of(CUdeviceptr start, size_t length, struct page **end)
{
	struct allocation *found = find(start);
	size_t offset = found ? start - (uintptr_t)found->address : 0;

	*end = nullptr;
	if (!found || !found->pages || !length || length > found->size - offset)
		return nullptr;
	*end = found->pages + howmany(offset + length, PAGE);
	return found->pages + offset / PAGE;
}

static char *reach(CUdeviceptr pointer, size_t length)
{
	struct allocation *found = find(pointer);
	struct page *end;

	if (!found)
		return (char *)(uintptr_t)pointer;
	require(length <= found->size - (pointer - (uintptr_t)found->address), "a copy overruns its allocation");
	for (struct page *page = pages_of(pointer, length, &end); page != end; page++) {
		counts.page_faults += !page->resident;
		page->resident = true;
	}
	return found->contents + (pointer - (uintptr_t)found->address);
}

static void perform(const struct work *work)
{
	const CUDA_MEMCPY2D *copy = &work->copy;
	struct page *end;

	if (!copy->srcDevice) {
		for (struct page *page = pages_of(copy->dstDevice, copy->WidthInBytes, &end); page != end; page++)
			page->resident = true;
		return;
	}
	if (is_on_gpu(copy->srcDevice) != is_on_gpu(copy->dstDevice))
		counts.host_bytes += copy->WidthInBytes * copy->Height;
	for (size_t row = 0; row < copy->Height; row++)
		memcpy(reach(copy->dstDevice + row * copy->dstPitch, copy->WidthInBytes),
		       reach(copy->srcDevice + row * copy->srcPitch, copy->WidthInBytes), copy->WidthInBytes);
}

static void run_until(CUstream stream, size_t finished)
{
	for (; stream->finished < finished; stream->finished++, counts.pending--) {
		struct work *work = STAILQ_FIRST(&stream->works);

		STAILQ_REMOVE_HEAD(&stream->works, in_stream);
		perform(work);
		free(work);
	}
}

static CUresult enqueue(CUstream stream, struct work work)
{
	struct work *kept = malloc(sizeof(*kept));

	require(stream && kept, "work on the default stream would wait for the program's");
	*kept = work;
	STAILQ_INSERT_TAIL(&stream->works, kept, in_stream);
	stream->started++;
	counts.pending++;
	return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
	started_in = started_in ?: getpid();
	return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
	*text = "the stand-in says no";
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	ENTER_WITHOUT_CONTEXT;
	*device = ordinal;
	return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER_WITHOUT_CONTEXT;
	*context = &primary;
	counts.objects++;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
	ENTER_WITHOUT_CONTEXT;
	counts.objects--;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
	ENTER_WITHOUT_CONTEXT;
	context_depth += context == &primary;
	return context == &primary ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
	ENTER;
	context_depth--;
	*context = &primary;
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
	ENTER;
	require(flags == CU_STREAM_NON_BLOCKING, "a blocking stream would wait for the program's kernels");
	require((*stream = calloc(1, sizeof(**stream))), "out of memory");
	STAILQ_INIT(&(*stream)->works);
	counts.objects++;
	return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
	return cuStreamCreate(stream, flags);
}

CUresult cuStreamSynchronize(CUstream stream)
{
	ENTER_UNCAPTURABLE;
	if (stream)
		run_until(stream, stream->started);
	return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
	ENTER;
	cuStreamSynchronize(stream);
	free(stream);
	counts.objects--;
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode before = capture_mode;

	capture_mode = *mode;
	*mode = before;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
	ENTER;
	require(!capturing && mode == CU_STREAM_CAPTURE_MODE_GLOBAL,
		"only one capture, in global mode, is stood in for");
	capturing = true;
	capture_spoiled = false;
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	ENTER;
	capturing = false;
	*graph = nullptr;
	return capture_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
	ENTER;
	require((*event = calloc(1, sizeof(**event))), "out of memory");
	counts.objects++;
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
	ENTER;
	*event = (struct CUevent_st){stream, stream->started};
	return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event)
{
	ENTER_UNCAPTURABLE;
	if (event->stream) {
		run_until(event->stream, event->after);
		counts.overlaps += event->stream->finished < event->stream->started;
	}
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
	ENTER;
	free(event);
	counts.objects--;
	return CUDA_SUCCESS;
}

static struct allocation *adopt(enum kind kind, int fd, size_t size)
{
	struct allocation *made = calloc(1, sizeof(*made));

	require(made && fd >= 0 && !ftruncate(fd, (off_t)size), "no memory to stand in");
	*made = (struct allocation){.kind = kind, .size = size, .fd = fd, .opens = 1};
	made->address = made->contents = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (kind != PINNED)
		made->address = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	require(made->address != MAP_FAILED && made->contents != MAP_FAILED, "no room to stand in");
	if (kind == MANAGED)
		require((made->pages = calloc(howmany(size, PAGE), sizeof(*made->pages))), "out of memory");
	for (size_t i = 0; made->pages && i < howmany(size, PAGE); i++)
		made->pages[i] = (struct page){false, false, CU_DEVICE_INVALID, CU_DEVICE_INVALID, CU_DEVICE_INVALID};
	LIST_INSERT_HEAD(&allocations, made, in_all);
	return made;
}

static CUresult allocate(enum kind kind, CUdeviceptr *pointer, size_t size)
{
	ENTER_UNCAPTURABLE;
	if (!size)
		return CUDA_ERROR_INVALID_VALUE;
	require(kind != MANAGED || size <= CAPACITY - used, "more managed memory than the card has free");
	if (size > CAPACITY - used || (kind == PINNED && counts.denies_pinning))
		return CUDA_ERROR_OUT_OF_MEMORY;
	*pointer = (uintptr_t)adopt(kind, memfd_create("stand-in", MFD_CLOEXEC), size)->address;
	used += size;
	counts.objects += kind == PINNED;
	return CUDA_SUCCESS;
}

static CUresult discard(CUdeviceptr pointer)
{
	ENTER_UNCAPTURABLE;
	struct allocation *found = find(pointer);

	require(found && (uintptr_t)found->address == pointer, "freeing what was not allocated");
	counts.mappings -= found->kind == IMPORTED;
	if (--found->opens)
		return CUDA_SUCCESS;
	require(found->kind == IMPORTED || !flock(found->fd, LOCK_EX | LOCK_NB), "freeing what a peer has mapped");
	used -= found->kind == IMPORTED ? 0 : found->size;
	counts.objects -= found->kind == PINNED;
	LIST_REMOVE(found, in_all);
	/* The addresses stay taken, so that a late copy faults. */
	munmap(found->contents, found->kind == PINNED ? 0 : found->size);
	mprotect(found->address, found->size, PROT_NONE);
	close(found->fd);
	free(found->pages);
	free(found);
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size)
{
	return allocate(DEVICE, pointer, size);
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream)
{
	return allocate(POOL, pointer, size);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags)
{
	return allocate(MANAGED, pointer, size);
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags)
{
	CUdeviceptr address = 0;
	CUresult result = allocate(PINNED, &address, size);

	*pointer = (void *)(uintptr_t)address;
	return result;
}

CUresult cuMemFree(CUdeviceptr pointer)
{
	return discard(pointer);
}

CUresult cuMemFreeHost(void *pointer)
{
	return discard((uintptr_t)pointer);
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total)
{
	ENTER;
	*free_bytes = CAPACITY - used;
	*total = CAPACITY;
	return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr pointer)
{
	ENTER;
	struct allocation *found = find(pointer);

	if (found && base)
		*base = (uintptr_t)found->address;
	if (found && size)
		*size = found->size;
	return found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr pointer)
{
	ENTER_WITHOUT_CONTEXT;
	const struct allocation *found = find(pointer), *known = found ?: &(struct allocation){};

	for (unsigned i = 0; i < count; i++) {
		if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
			*(unsigned *)data[i] = is_on_gpu(pointer) ? CU_MEMORYTYPE_DEVICE
					       : found		  ? CU_MEMORYTYPE_HOST
								  : 0;
		else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
			*(unsigned *)data[i] = known->kind == MANAGED;
		else if (attributes[i] == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
			*(unsigned *)data[i] = known->sync_memops;
		else if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
			*(CUcontext *)data[i] = found && found->kind != POOL ? &primary : nullptr;
		else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
			*(int *)data[i] = found ? 0 : CU_DEVICE_INVALID;
		else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
			*(CUdeviceptr *)data[i] = (uintptr_t)known->address;
		else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
			*(size_t *)data[i] = known->size;
		else
			return CUDA_ERROR_INVALID_VALUE;
	}
	return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
{
	ENTER_UNCAPTURABLE;
	if (attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || !find(pointer) || find(pointer)->kind == POOL)
		return CUDA_ERROR_NOT_SUPPORTED;
	find(pointer)->sync_memops = *(const unsigned *)value;
	return CUDA_SUCCESS;
}

static CUDA_MEMCPY2D one_row(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	return (CUDA_MEMCPY2D){.srcDevice = from, .dstDevice = to, .WidthInBytes = size, .Height = 1};
}

/* It does not wait for streams that don't block. */
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	ENTER_UNCAPTURABLE;
	perform(&(struct work){.copy = one_row(to, from, size)});
	return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	*module = (CUmodule)image;
	return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
	*function = (CUfunction)module;
	return strcmp(name, "copy") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

/* It takes every kernel for p2prma-perf's, which copies. */
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
			void **arguments, void **)
{
	return cuMemcpy(*(CUdeviceptr *)arguments[0], *(CUdeviceptr *)arguments[1], *(size_t *)arguments[2]);
}

static CUresult start_copy(CUDA_MEMCPY2D copy, CUstream stream)
{
	if (++counts.copies == counts.failing_copy)
		return CUDA_ERROR_ECC_UNCORRECTABLE;
	if (!find(copy.srcDevice) || !find(copy.dstDevice))
		counts.pageable_bytes += copy.WidthInBytes * copy.Height;
	return enqueue(stream, (struct work){.copy = copy});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	ENTER;
	return start_copy(one_row(to, from, size), stream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream)
{
	ENTER;
	bool within_device = is_on_gpu(copy->srcDevice) && is_on_gpu(copy->dstDevice);

	require(copy->srcMemoryType == CU_MEMORYTYPE_UNIFIED && copy->dstMemoryType == CU_MEMORYTYPE_UNIFIED,
		"only unified addresses are stood in for");
	if (MIN(copy->srcPitch, copy->dstPitch) < copy->WidthInBytes ||
	    MAX(copy->srcPitch, copy->dstPitch) > INT32_MAX ||
	    (within_device && (copy->srcPitch | copy->dstPitch) % 512))
		return CUDA_ERROR_INVALID_VALUE;
	return start_copy(*copy, stream);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer)
{
	ENTER_UNCAPTURABLE;
	struct allocation *found = find(pointer);

	if (!found || found->kind != DEVICE || (uintptr_t)found->address != pointer)
		return CUDA_ERROR_INVALID_VALUE;
	*handle = (CUipcMemHandle){};
	memcpy(handle, &(struct ipc){getpid(), found->fd, found->size}, sizeof(struct ipc));
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags)
{
	ENTER_UNCAPTURABLE;
	struct allocation *found;
	struct ipc ipc;
	char name[64];

	memcpy(&ipc, &handle, sizeof(ipc));
	if (ipc.pid == getpid() || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || counts.denies_imports)
		return CUDA_ERROR_INVALID_CONTEXT;
	LIST_FOREACH(found, &allocations, in_all)
		if (found->kind == IMPORTED && !memcmp(&found->handle, &handle, sizeof(handle)))
			break;
	if (found) {
		found->opens++;
	} else {
		snprintf(name, sizeof(name), "/proc/%d/fd/%d", ipc.pid, ipc.fd);
		found = adopt(IMPORTED, open(name, O_RDWR | O_CLOEXEC), ipc.size);
		found->handle = handle;
		require(!flock(found->fd, LOCK_SH | LOCK_NB), "mapping what is being freed");
	}
	counts.imports++;
	counts.mappings++;
	*pointer = (uintptr_t)found->address;
	return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer)
{
	return discard(pointer);
}

/* nullptr unless the range is managed and the location exists. */
static struct page *pages_to_place(CUdeviceptr start, size_t length, CUmemLocation location, int *device,
				   struct page **end)
{
	*device = location.type == CU_MEM_LOCATION_TYPE_HOST ? CU_DEVICE_CPU : location.id;
	bool exists = location.type == CU_MEM_LOCATION_TYPE_HOST ||
		      (location.type == CU_MEM_LOCATION_TYPE_DEVICE && !location.id);
	return exists ? pages_of(start, length, end) : nullptr;
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr start, size_t length, CUmemLocation location, unsigned flags,
			       CUstream stream)
{
	ENTER;
	int device;
	struct page *end, *page = pages_to_place(start, length, location, &device, &end);

	if (!page || flags)
		return CUDA_ERROR_INVALID_VALUE;
	for (; page != end; page++)
		page->prefetched = device;
	/* The library never names that stream, and p2prma-perf waits for it at once. */
	return stream == CU_STREAM_LEGACY ? CUDA_SUCCESS
					  : enqueue(stream, (struct work){.copy = one_row(start, 0, length)});
}

CUresult cuMemAdvise_v2(CUdeviceptr start, size_t length, CUmem_advise advice, CUmemLocation location)
{
	ENTER_UNCAPTURABLE;
	int device;
	struct page *end, *page = pages_to_place(start, length, location, &device, &end);

	if (!page)
		return CUDA_ERROR_INVALID_VALUE;
	for (; page != end; page++) {
		page->read_mostly |= advice == CU_MEM_ADVISE_SET_READ_MOSTLY;
		page->preferred = advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION ? device : page->preferred;
		page->accessed_by = advice == CU_MEM_ADVISE_SET_ACCESSED_BY ? device : page->accessed_by;
	}
	return CUDA_SUCCESS;
}

CUresult cuMemRangeGetAttribute(void *data, size_t size, CUmem_range_attribute attribute, CUdeviceptr start,
				size_t length)
{
	ENTER;
	struct page *end, *first = pages_of(start, length, &end);
	int *answer = data, mixed = attribute == CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY ? 0 : CU_DEVICE_INVALID;

	if (!first || size != sizeof(*answer))
		return CUDA_ERROR_INVALID_VALUE;
	for (struct page *page = first; page != end; page++) {
		const int values[] = {
			[CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY] = page->read_mostly,
			[CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION] = page->preferred,
			[CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY] = page->accessed_by,
			[CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION] = page->prefetched,
		};
		*answer = page == first || *answer == values[attribute] ? values[attribute] : mixed;
	}
	return CUDA_SUCCESS;
}
