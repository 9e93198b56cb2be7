/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/direct.h"

#include "base/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

constexpr unsigned SPANS_MAX = 256;
constexpr size_t PROC_READ_MAX = 4 * KIB; /* Up to here, reading /proc/PID/mem is quicker than process_vm_readv. */
/* A remote that is used less stays out of its slot's count, so that the owner's release needs no membarrier. */
constexpr unsigned USES_TO_JOIN = 4;

/* Ranges for one system call. */
struct spans {
	const p2prma_remote *remote;
	bool get;
	unsigned count;
	size_t bytes;
	struct iovec local[SPANS_MAX], there[SPANS_MAX];
};

int direct_fault(const p2prma_remote *remote)
{
	if (!owner_lives(remote))
		return fault(ECONNRESET, "its process has ended");
	return refusal_fault(REFUSED_STALE);
}

/* /proc may be another pid namespace's, so see that the process there has the owner's store where the owner does. */
static void open_memory(struct peer *peer, pid_t thread)
{
	defer_cancellation();
	char name[32];
	uint64_t nonce;
	snprintf(name, sizeof(name), "/proc/%d/mem", thread);
	int fd = descriptor_own(open(name, O_RDONLY | O_CLOEXEC));
	if (fd < 0 && is_shortage(-errno))
		peer->memory_tried = false;
	if (fd >= 0 && pread(fd, &nonce, sizeof(nonce), (off_t)peer->header->nonce_address) == sizeof(nonce) &&
	    nonce == peer->header->nonce)
		atomic_store(&peer->memory_fd, fd);
	else
		descriptor_close(fd);
}

static ssize_t kernel_copy(const struct spans *spans)
{
	/* The service thread's id: it outlives the main thread, and the kernel clears it before it can be reused. */
	pid_t thread = (pid_t)(load_relaxed(spans->remote->life) & FUTEX_TID_MASK);
	struct peer *peer = spans->remote->peer;
	bool small = spans->get && spans->count == 1 && spans->bytes <= PROC_READ_MAX;
	int fd = small ? atomic_load(&peer->memory_fd) : -1;
	if (fd >= 0) /* Not pread, at which the thread could be cancelled with its hazard set. */
		return syscall(SYS_pread64, fd, spans->local->iov_base, spans->bytes, spans->there->iov_base);
	ssize_t copied = (spans->get ? process_vm_readv : process_vm_writev)(thread, spans->local, spans->count,
									     spans->there, spans->count, 0);
	if (small && copied > 0 && !atomic_exchange(&peer->memory_tried, true))
		open_memory(peer, thread);
	return copied;
}

static bool spans_copy(struct spans *spans)
{
	if (!spans->count)
		return true;
	ssize_t copied = kernel_copy(spans);
	struct peer *peer = spans->remote->peer;
	if (copied < 0 && errno != EFAULT && errno != EIO && errno != ESRCH && errno != ENOMEM &&
	    !atomic_exchange(&peer->moves_denied, true)) {
		system_fault("use process_vm_readv and process_vm_writev");
		host_log(peer->origin->host, LOG_INFO, PEER_NAME ": %s, so it serves its registered memory itself",
			 peer_name(peer), last_cause());
	}
	bool whole = copied == (ssize_t)spans->bytes;
	spans->count = 0;
	spans->bytes = 0;
	return whole;
}

/* Leaves the vectors uninitialised, for their size. */
static void spans_start(struct spans *spans, const p2prma_remote *remote, bool get)
{
	spans->remote = remote;
	spans->get = get;
	spans->count = 0;
	spans->bytes = 0;
}

static bool spans_add(struct spans *spans, size_t offset, char *local, size_t length)
{
	if (!length)
		return true;
	spans->local[spans->count] = (struct iovec){local, length};
	spans->there[spans->count] = (struct iovec){spans->remote->owner_address + offset, length};
	spans->bytes += length;
	return ++spans->count < SPANS_MAX || spans_copy(spans);
}

/* Only what lies outside the mapped pages takes the kernel. */
static bool move_row(struct spans *spans, size_t offset, char *local, size_t length)
{
	const p2prma_remote *remote = spans->remote;
	size_t start = MAX(offset, remote->mapped_start);
	size_t end = MIN(offset + length, remote->mapped_start + remote->mapped_length);
	if (start >= end)
		return spans_add(spans, offset, local, length);
	char *mapped = remote->mapped_base + start, *middle = local + (start - offset);
	copy_bytes(spans->get ? middle : mapped, spans->get ? mapped : middle, end - start);
	return spans_add(spans, offset, local, start - offset) &&
	       spans_add(spans, end, local + (end - offset), offset + length - end);
}

static never_inline bool move_tile(const p2prma_remote *remote, size_t offset, const struct tile *tile)
{
	struct spans spans;
	spans_start(&spans, remote, tile->action == P2PRMA_GET);
	for (size_t row = 0; row < tile->rows; row++)
		if (!move_row(&spans, offset + row * tile->remote_stride, tile->local + row * tile->local_stride,
			      tile->width))
			return false;
	return spans_copy(&spans);
}

/* A write faults in one page, but a read maps those around it too, and shared memory's are then writable. */
void map_pages_ahead(const char *target, size_t width, size_t rows, size_t stride)
{
	for (size_t at = 0; at < (rows - 1) * stride + width;) {
		(void)*(const volatile char *)(target + at);
		at += FAULT_AROUND - (uintptr_t)(target + at) % FAULT_AROUND;
		at = rows > 1 && at % stride >= width ? roundup(at, stride) : at;
	}
}

static always_inline_ void leave(_Atomic uint64_t *hazard, const p2prma_remote *remote, bool has_joined)
{
	hazard_clear(hazard);
	if (!has_joined)
		slot_leave(remote->slot, remote->target.key);
}

static always_inline_ int enter(_Atomic uint64_t *hazard, const p2prma_remote *remote, bool has_joined)
{
	if (!has_joined)
		slot_join(remote->slot, remote->target.key);
	if (hazard_set(hazard, remote) && owner_lives(remote))
		return 0;
	leave(hazard, remote, has_joined);
	return direct_fault(remote);
}

int direct_enter(_Atomic uint64_t *hazard, const p2prma_remote *remote)
{
	return enter(hazard, remote, false);
}

void direct_leave(_Atomic uint64_t *hazard, const p2prma_remote *remote)
{
	leave(hazard, remote, false);
}

/* Once the owner has died, what was read may be worthless. */
static int confirm_life(const p2prma_remote *remote, int status)
{
	atomic_thread_fence(memory_order_acquire); /* Pairs with the system calls of store_free_unviewed. */
	return status ?: owner_lives(remote) ? 0 : direct_fault(remote);
}

int direct_move(_Atomic uint64_t *hazard, const p2prma_remote *remote, bool get, const p2prma_piece *pieces,
		size_t count, size_t element_size)
{
	int status = direct_enter(hazard, remote);
	if (status)
		return status;
	struct spans spans;
	spans_start(&spans, remote, get);
	bool moved = true;
	for (const p2prma_piece *piece = pieces; moved && piece < pieces + count; piece++)
		moved = move_row(&spans, piece->offset, piece->local, piece->count * element_size);
	status = confirm_life(remote, moved && spans_copy(&spans) ? 0 : -EAGAIN);
	direct_leave(hazard, remote);
	return status;
}

int direct_run(_Atomic uint64_t *hazard, p2prma_remote *remote, size_t offset, const struct tile *piece, char *base,
	       uint64_t signal_add)
{
	bool has_joined = load_acquire(&remote->joined); /* Pairs with the store below. */
	int status = enter(hazard, remote, has_joined);
	if (status)
		return status;
	if (remote->mapped_length && load_relaxed(&remote->mapped_uses) < USES_TO_JOIN &&
	    atomic_fetch_add(&remote->mapped_uses, 1) == USES_TO_JOIN - 1 &&
	    slot_join(remote->slot, remote->target.key)) {
		store_release(&remote->joined, true);
		for (unsigned rights = 1; rights <= RIGHTS_MASK; rights++) /* Pairs with the load in check_target. */
			store_release(&remote->reach[rights], rights & ~remote->flags ? 0 : remote->mapped_length);
	}
	if (unlikely(piece->gpu)) {
		status = gpu_apply(piece, base + offset);
	} else if (piece->width && base) {
		map_before_put(piece, base + offset);
		tile_apply(piece, base + offset);
	} else if (piece->width && !move_tile(remote, offset, piece)) {
		status = -EAGAIN;
	}
	status = confirm_life(remote, status);
	if (!status && signal_add)
		slot_signal(remote->slot, signal_add);
	leave(hazard, remote, has_joined);
	return status;
}
