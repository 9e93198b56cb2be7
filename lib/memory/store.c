/* SPDX-License-Identifier: BSD-3-Clause */
#include "memory/store.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <fcntl.h>
#include <linux/membarrier.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static int memfd_resize(int fd, uint64_t size)
{
	/* Past this limit the kernel would end the process with SIGXFSZ. */
	struct rlimit limit;
	if (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)
		return fault(ENOMEM, "shared memory would pass the limit on file size; raise it (ulimit -f)");
	return ftruncate(fd, (off_t)size) ? system_fault("size shared memory") : 0;
}

int memfd_open(const char *name, size_t size)
{
	int fd = descriptor_own(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
	if (fd < 0)
		return system_fault("make a memfd");
	int status = fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) ? system_fault("seal a memfd")
									 : memfd_resize(fd, size);
	if (status)
		descriptor_close(fd);
	return status ?: fd;
}

void *memfd_map(int fd, uint64_t offset, size_t size)
{
	void *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
	if (address == MAP_FAILED)
		return nullptr;
	madvise(address, size, MADV_DONTDUMP);
	return address;
}

static void give_offsets(struct store *store, uint64_t offset, size_t size)
{
	pthread_mutex_lock(&store->lock);
	extents_give(&store->free, offset, size);
	pthread_mutex_unlock(&store->lock);
}

int store_grow(struct store *store, size_t size, struct segment *segment)
{
	uint64_t offset;
	size = align_up(size, page_size());
	pthread_mutex_lock(&store->lock);
	bool found = extents_take(&store->free, size, &offset);
	int status = found ? 0 : fault(ENOMEM, "out of memory");
	if (found && offset + size > store->size && !(status = memfd_resize(store->fd, offset + size)))
		store->size = offset + size;
	pthread_mutex_unlock(&store->lock);
	char *address = status ? nullptr : memfd_map(store->fd, offset, size);
	if (address) {
		*segment = (struct segment){.offset = offset, .size = size, .address = address};
		return 0;
	}
	if (found)
		give_offsets(store, offset, size);
	return status ?: fault(ENOMEM, "cannot map that much shared memory; check ulimit -v and vm.max_map_count");
}

void store_discard(int fd, uint64_t offset, size_t size)
{
	defer_cancellation();
	for (uint64_t end = offset + size, next; offset < end; offset = next) {
		next = MIN(align_up(offset + 1, PAGES_STEP), end);
		TEMP_FAILURE_RETRY(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
					     (off_t)(next - offset)));
	}
}

void store_recycle(struct store *store, uint64_t offset, size_t size)
{
	store_discard(store->fd, offset, size);
	give_offsets(store, offset, size);
}

void store_unmap(struct store *store, const struct segment *segment)
{
	pages_reset_policy(segment->address, segment->size);
	/* First, since munmap would hold up every other mapping call while it let go of the pages. */
	store_recycle(store, segment->offset, segment->size);
	munmap(segment->address, segment->size);
}

int store_open(struct store *store)
{
	*store = (struct store){.fd = memfd_open("p2prma", 0), .lock = PTHREAD_MUTEX_INITIALIZER};
	if (store->fd < 0)
		return store->fd;
	give_offsets(store, 0, INT64_MAX);
	struct segment first;
	int status = store_grow(store, sizeof(*store->header), &first);
	if (status)
		return status;
	store->header = (struct store_header *)first.address;
	store->nonce = store->header->nonce = clock_now() ^ (uint64_t)getpid() << 40;
	store->header->nonce_address = (uintptr_t)&store->nonce;

	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	long barriers = syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0, 0);
	store->shareable = !pthread_mutex_init(&store->header->life, &attributes) && barriers > 0 &&
			   (barriers & MEMBARRIER_CMD_GLOBAL_EXPEDITED);
	pthread_mutexattr_destroy(&attributes);
	return 0;
}

void store_close(struct store *store)
{
	if (store->header)
		munmap(store->header, sizeof(*store->header));
	descriptor_close(store->fd);
	extents_close(store->free);
}
