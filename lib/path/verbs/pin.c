/* SPDX-License-Identifier: BSD-3-Clause */
/* All that is registered with the NIC: regions, buffers of the moment, and each channel's own memory. */
#include "memory/store.h"
#include "path/verbs/verbs.h"

#include <linux/capability.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr size_t RING_SIZE = 64 * KIB;
constexpr size_t BOUNCE_SIZE = 256 * KIB;
constexpr size_t TRANSIENT_PIN_MIN = 128 * KIB;	   /* From here, registering a buffer costs less than copying it. */
constexpr uint64_t FIRST_IOVA = (uint64_t)1 << 32; /* Above the rings, which start at 0. */
constexpr uint64_t IOVA_STEP = 2 * MIB;		   /* Keeps huge pages huge for the NIC. */

static size_t control_size()
{
	return align_up((UPDATE_SLOTS + 1) * sizeof(struct update), page_size());
}

static size_t smallest_channel()
{
	return 3 * align_up(RING_SIZE_MIN, page_size()) + control_size();
}

static void report_unpinned(struct verbs_path *path, const char *what, size_t length, const char *consequence)
{
	bool refused = errno == ENOMEM || errno == EPERM;
	system_fault("pin it");
	struct rlimit memlock;
	bool limited = refused && !getrlimit(RLIMIT_MEMLOCK, &memlock) && memlock.rlim_cur != RLIM_INFINITY;
	host_log(path->path.host, atomic_exchange(&path->warned, true) ? LOG_DEBUG : LOG_WARN,
		 "verbs: %s of %zu bytes %s: %s%s", what, length, consequence, last_cause(),
		 limited ? "; raise RLIMIT_MEMLOCK (ulimit -l)" : "");
}

static void hold_back_memlock(struct verbs_path *path)
{
	for (unsigned i = 0; i < HELD_BACK_PIECES && path->held_back_pages; i++)
		path->held_back[i] =
			path->held_back[i] ?: ibv_reg_mr(path->domain, path->held_back_pages, smallest_channel(), 0);
}

static bool free_held_back_piece(struct verbs_path *path)
{
	for (unsigned i = 0; i < HELD_BACK_PIECES; i++) {
		if (path->held_back[i]) {
			ibv_dereg_mr(path->held_back[i]);
			path->held_back[i] = nullptr;
			return true;
		}
	}
	return false;
}

void pins_open(struct verbs_path *path)
{
	pthread_mutex_init(&path->lock, nullptr);
	path->next_iova = FIRST_IOVA;
	path->held_back_pages = aligned_alloc(page_size(), smallest_channel());
	hold_back_memlock(path);
}

void pins_close(struct verbs_path *path)
{
	while (free_held_back_piece(path))
		;
	free(path->held_back_pages);
	for (struct pin *pin; (pin = path->free_pins); free(pin))
		path->free_pins = pin->next_free;
}

static void buffers_free(struct verbs_channel *verbs)
{
	if (verbs->inbound_mr)
		ibv_dereg_mr(verbs->inbound_mr);
	if (verbs->local_mr)
		ibv_dereg_mr(verbs->local_mr);
	if (verbs->inbound) {
		munmap(verbs->inbound, verbs->memory_size);
		atomic_fetch_sub(&verbs->path->buffer_bytes, verbs->memory_size);
	}
	verbs->inbound_mr = verbs->local_mr = nullptr;
	verbs->inbound = nullptr;
}

/* The inbound ring is all that the peer can reach, and it doubles as the target of a flush's READ. */
static bool buffers_try(struct verbs_channel *verbs, size_t ring_size, size_t bounce_size)
{
	size_t ring_span = align_up(ring_size, page_size()), bounce_span = align_up(bounce_size, page_size());
	size_t size = 2 * ring_span + bounce_span + control_size();
	char *memory = map_private(size);
	if (!memory)
		return false;
	madvise(memory, size, MADV_DONTFORK);
	verbs->inbound = memory;
	verbs->memory_size = size;
	atomic_fetch_add(&verbs->path->buffer_bytes, size);
	verbs->outbound = (struct ring){.bytes = memory + ring_span, .size = ring_size};
	verbs->bounce = (struct ring){.bytes = memory + 2 * ring_span, .size = bounce_size};
	verbs->receives = (struct update *)(verbs->bounce.bytes + bounce_span);
	verbs->scratch = (char *)(verbs->receives + UPDATE_SLOTS);
	struct ibv_pd *domain = verbs->path->domain;
	verbs->local_mr = ibv_reg_mr(domain, memory + ring_span, size - ring_span, sink_access(verbs->path));
	verbs->inbound_mr =
		!verbs->local_mr
			? nullptr
			: ibv_reg_mr_iova(domain, memory, ring_size, 0,
					  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
	if (verbs->inbound_mr)
		return true;
	int code = errno;
	buffers_free(verbs);
	errno = code;
	return false;
}

/* Full-sized buffers may use up only the first quarter of RLIMIT_MEMLOCK, so that many more small ones still fit. */
static bool has_headroom(struct verbs_path *path)
{
	struct rlimit limit;
	struct __user_cap_data_struct capabilities[_LINUX_CAPABILITY_U32S_3] = {};
	syscall(SYS_capget, &(struct __user_cap_header_struct){.version = _LINUX_CAPABILITY_VERSION_3}, capabilities);
	bool exempt = capabilities[0].effective >> CAP_IPC_LOCK & 1;
	if (exempt || getrlimit(RLIMIT_MEMLOCK, &limit) || atomic_load(&path->buffer_bytes) <= limit.rlim_cur / 4)
		return true;
	errno = ENOMEM;
	return false;
}

int buffers_open(struct verbs_channel *verbs)
{
	struct verbs_path *path = verbs->path;
	if (has_headroom(path) && buffers_try(verbs, RING_SIZE, verbs->owner ? RING_SIZE_MIN : BOUNCE_SIZE))
		return 0;
	report_unpinned(path, "a connection's buffer", RING_SIZE, "is cut down, which is slower");
	pthread_mutex_lock(&path->lock);
	bool pinned;
	while (!(pinned = buffers_try(verbs, RING_SIZE_MIN, RING_SIZE_MIN)) && free_held_back_piece(path))
		;
	pthread_mutex_unlock(&path->lock);
	return pinned ? 0 : fault(ENOBUFS, "cannot pin a connection's buffers; raise RLIMIT_MEMLOCK (ulimit -l)");
}

void buffers_close(struct verbs_channel *verbs)
{
	pthread_mutex_lock(&verbs->path->lock);
	buffers_free(verbs);
	hold_back_memlock(verbs->path);
	pthread_mutex_unlock(&verbs->path->lock);
}

/* Ranges that overlap are equal. */
static int compare_ranges(const void *left_pin, const void *right_pin)
{
	const struct pin *left = left_pin, *right = right_pin;
	if ((uintptr_t)left->address + left->length <= (uintptr_t)right->address)
		return -1;
	return (uintptr_t)right->address + right->length <= (uintptr_t)left->address;
}

/* Under the path's lock. */
static struct pin *pin_new(struct verbs_path *path, char *address, size_t length, bool retired)
{
	struct pin *pin = path->free_pins ?: calloc(1, sizeof(*pin));
	if (!pin)
		return nullptr;
	path->free_pins = pin->next_free;
	pin->address = address;
	pin->length = length;
	pin->unpinnable = pin->indexed = false;
	store_relaxed(&pin->retired, retired);
	store_release(&pin->holders, 1); /* Pairs with pin_hold. */
	return pin;
}

void pin_release(struct verbs_path *path, struct pin *pin)
{
	if (atomic_fetch_sub(&pin->holders, 1) != 1)
		return;
	defer_cancellation();
	struct ibv_mr *local = atomic_exchange(&pin->local, nullptr);
	if (local)
		ibv_dereg_mr(local);
	pthread_mutex_lock(&path->lock);
	pin->next_free = path->free_pins;
	path->free_pins = pin;
	pthread_mutex_unlock(&path->lock);
}

/* Fails if the pin is free. */
static bool pin_hold(struct pin *pin)
{
	unsigned holders = load_relaxed(&pin->holders);
	while (holders && !atomic_compare_exchange_weak(&pin->holders, &holders, holders + 1))
		;
	return holders;
}

struct pin *verbs_pin_open(struct path *generic, char *address, size_t length)
{
	struct verbs_path *path = verbs_path_of(generic);
	pthread_mutex_lock(&path->lock);
	struct pin *pin = pin_new(path, address, length, false);
	if (pin && length > P2PRMA_COPY_MAX) {
		struct pin **found = tsearch(pin, &path->pins, compare_ranges);
		pin->indexed = found && *found == pin;
	}
	pthread_mutex_unlock(&path->lock);
	return pin;
}

bool verbs_pin_expose(struct path *generic, struct pin *pin, unsigned rights, struct target *target)
{
	defer_cancellation();
	struct verbs_path *path = verbs_path_of(generic);
	pthread_mutex_lock(&path->lock);
	if (!pin->exposed && rights && pin->length) {
		/* A NIC may hand out a released rkey again, but no address here is ever used twice. */
		pin->iova = path->next_iova + (uintptr_t)pin->address % IOVA_STEP;
		unsigned access = (rights & P2PRMA_READ ? IBV_ACCESS_REMOTE_READ : 0) |
				  (rights & P2PRMA_WRITE ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE : 0);
		pin->exposed = ibv_reg_mr_iova(path->domain, pin->address, pin->length, pin->iova, access);
		if (pin->exposed)
			path->next_iova = align_up(pin->iova + pin->length, IOVA_STEP);
		else
			report_unpinned(path, "a region", pin->length, "is served by this process's CPU");
	}
	bool exposed = pin->exposed;
	if (exposed) {
		target->address = pin->iova;
		target->rkey = pin->exposed->rkey;
	}
	pthread_mutex_unlock(&path->lock);
	return exposed;
}

bool verbs_pin_close(struct path *generic, struct pin *pin)
{
	defer_cancellation();
	struct verbs_path *path = verbs_path_of(generic);
	atomic_store(&pin->retired, true);
	pthread_mutex_lock(&path->lock);
	if (pin->indexed)
		tdelete(pin, &path->pins, compare_ranges);
	pin->indexed = false;
	pthread_mutex_unlock(&path->lock);
	if (pin->exposed && ibv_dereg_mr(pin->exposed))
		return false;
	pin->exposed = nullptr;
	pin_release(path, pin);
	return true;
}

/* Read-only memory can still be a source. */
static void register_local(struct verbs_path *path, struct pin *pin, bool writable)
{
	defer_cancellation();
	struct ibv_mr *local =
		writable ? ibv_reg_mr(path->domain, pin->address, pin->length, sink_access(path)) : nullptr;
	pin->writable = local;
	if (!local && (!writable || errno == EFAULT))
		local = ibv_reg_mr(path->domain, pin->address, pin->length, 0);
	pin->unpinnable = !local;
	if (!local)
		report_unpinned(path, "a local buffer", pin->length, "is copied");
	store_release(&pin->local, local); /* Pairs with pin_serves. */
}

/* Takes a held pin, and lets it go unless it will do. */
static bool pin_serves(struct verbs_path *path, struct pin *pin, const char *address, size_t length, bool written)
{
	if (!atomic_load(&pin->retired) && load_acquire(&pin->local) && (pin->writable || !written) &&
	    range_fits((uintptr_t)address - (uintptr_t)pin->address, length, pin->length))
		return true;
	pin_release(path, pin);
	return false;
}

static struct pin *hold_region(struct verbs_path *path, char *address, size_t length)
{
	pthread_mutex_lock(&path->lock);
	struct pin **found = tfind(&(struct pin){.address = address, .length = length}, &path->pins, compare_ranges);
	struct pin *pin = found && pin_hold(*found) ? *found : nullptr;
	if (pin && !load_relaxed(&pin->local) && !pin->unpinnable)
		register_local(path, pin, true);
	pthread_mutex_unlock(&path->lock);
	return pin;
}

struct pin *pin_acquire(struct verbs_channel *verbs, char *address, size_t length, bool written)
{
	struct verbs_path *path = verbs->path;
	struct pin *pin = verbs->recent_pin;
	if (pin && pin_hold(pin) && pin_serves(path, pin, address, length, written))
		return pin;
	pin = hold_region(path, address, length);
	if (pin && pin_serves(path, pin, address, length, written))
		return verbs->recent_pin = pin;
	if (length < TRANSIENT_PIN_MIN)
		return nullptr;

	pthread_mutex_lock(&path->lock);
	pin = pin_new(path, address, length, true);
	pthread_mutex_unlock(&path->lock);
	if (!pin)
		return nullptr;
	register_local(path, pin, written);
	if (!pin->unpinnable && (pin->writable || !written))
		return pin;
	pin_release(path, pin);
	return nullptr;
}
