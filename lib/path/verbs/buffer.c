/* SPDX-License-Identifier: BSD-3-Clause */
/* Registering memory with a device, and the pinned memory that is the library's own. */
#include "path/verbs/verbs.h"

#include <linux/capability.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr size_t NIC_PAGE_MIN = 2 * MIB;
constexpr size_t NIC_PAGE_MAX = 1024 * MIB; /* The large pages that an address allows for. */

size_t memlock_limit()
{
	struct rlimit limit;
	struct __user_cap_data_struct capabilities[_LINUX_CAPABILITY_U32S_3] = {};
	syscall(SYS_capget, &(struct __user_cap_header_struct){.version = _LINUX_CAPABILITY_VERSION_3}, capabilities);
	bool exempt = capabilities[0].effective >> CAP_IPC_LOCK & 1;
	return exempt || getrlimit(RLIMIT_MEMLOCK, &limit) ? SIZE_MAX : limit.rlim_cur;
}

void report_unpinned(struct verbs_path *path, const char *what, size_t length, const char *consequence)
{
	bool refused = errno == ENOMEM || errno == EPERM;
	system_fault("pin it");
	host_log(path->path.host, atomic_exchange(&path->warned, true) ? LOG_DEBUG : LOG_WARN,
		 "verbs: %s of %zu bytes %s: %s%s", what, length, consequence, last_cause(),
		 refused && memlock_limit() != SIZE_MAX ? "; raise RLIMIT_MEMLOCK (ulimit -l)" : "");
}

/*
 * A NIC may hand out a released rkey again at once, so it is the address that tells a stale handle from a live one.
 * The NIC's pages can be only as large as the low bits that the address shares with the memory's own.
 */
struct ibv_mr *register_for_peers(struct device *device, char *bytes, size_t length, unsigned access, uint64_t *address)
{
	*address = (uintptr_t)bytes;
	if (device->honours_iova) {
		uint64_t random, page = NIC_PAGE_MIN;
		if (TEMP_FAILURE_RETRY(getrandom(&random, sizeof(random), 0)) < 0)
			return nullptr;
		while (page < MIN(length, NIC_PAGE_MAX))
			page *= 2;
		*address = align_down(random >> 1, page) + *address % page;
	}
	return ibv_reg_mr_iova(device->domain, bytes, length, *address, access);
}

bool deregister(struct device *device, struct ibv_mr *mr)
{
	int code = mr ? ibv_dereg_mr(mr) : 0;
	return !code || (code == EIO && load_relaxed(&device->failed)); /* The kernel has then done it. */
}

unsigned sink_access(const struct device *device)
{
	return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING | (device->iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
}

bool pinned_buffer_open(struct device *device, struct buffer *buffer, size_t size, unsigned access)
{
	*buffer = (struct buffer){.bytes = map_private(size), .size = size};
	if (!buffer->bytes)
		return false;
	madvise(buffer->bytes, size, MADV_DONTFORK);
	buffer->mr = access & IBV_ACCESS_REMOTE_READ
			     ? register_for_peers(device, buffer->bytes, size, access, &buffer->address)
			     : ibv_reg_mr(device->domain, buffer->bytes, size, access);
	int code = errno;
	if (!buffer->mr)
		pinned_buffer_close(buffer);
	errno = code;
	return buffer->mr;
}

void pinned_buffer_close(struct buffer *buffer)
{
	if (buffer->mr)
		ibv_dereg_mr(buffer->mr);
	if (buffer->bytes)
		munmap(buffer->bytes, buffer->size);
	*buffer = (struct buffer){};
}

void reserve_fill(struct verbs_path *path)
{
	size_t size = (path->memlock < MIB ? 4 : 16) * page_size();
	for (unsigned i = 0; i < RESERVE_PIECES && path->memlock != SIZE_MAX; i++)
		if (!path->reserve[i].mr && !pinned_buffer_open(path->home, &path->reserve[i], size, 0))
			return;
}

bool reserve_spend(struct verbs_path *path)
{
	for (unsigned i = 0; i < RESERVE_PIECES; i++) {
		if (path->reserve[i].mr) {
			pinned_buffer_close(&path->reserve[i]);
			return true;
		}
	}
	return false;
}

struct buffer *block_borrow(struct device *device, bool may_grow)
{
	pthread_mutex_lock(&device->blocks_lock);
	struct buffer *block = device->free_blocks;
	if (block)
		device->free_blocks = block->next;
	bool grows = !block && may_grow && device->block_count < device->block_limit;
	device->block_count += grows;
	pthread_mutex_unlock(&device->blocks_lock);
	if (!grows)
		return block;
	defer_cancellation();
	block = malloc(sizeof(*block));
	if (block && pinned_buffer_open(device, block, BLOCK_SIZE, sink_access(device)))
		return block;
	free(block);
	return nullptr; /* It stays counted, so that a shortage is not met again by every move. */
}

void block_return(struct device *device, struct buffer *block)
{
	pthread_mutex_lock(&device->blocks_lock);
	block->next = device->free_blocks;
	device->free_blocks = block;
	pthread_mutex_unlock(&device->blocks_lock);
}

void blocks_free(struct device *device)
{
	for (struct buffer *block; (block = block_borrow(device, false)); free(block))
		pinned_buffer_close(block);
	device->block_count = 0;
}
