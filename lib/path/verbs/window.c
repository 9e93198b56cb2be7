/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Memory windows: keys to parts of one registration, the backing, which cost a work request to make and to revoke.
 *
 * A window's address is the backing's, so only its rkey tells a stale handle from a live one, and no rkey may come
 * twice in a backing's life. Each bind changes its low 8 bits. A window that has used those up is kept, so that the NIC
 * can't hand out the rest again, until the backing is replaced by one at another address.
 */
#include "path/verbs/verbs.h"

#include <sched.h>
#include <stdlib.h>

constexpr unsigned WINDOW_USES = 127; /* Each takes two binds. */
constexpr unsigned SPENT_WINDOWS_MAX = 256;
constexpr size_t BYTES_PER_IDLE_TICK = 32 * MIB; /* What took longer to pin is kept for longer. */

struct backing {
	char *bytes;
	size_t length;
	struct device *device;
	struct ibv_mr *mr; /* Null while it is not in use. */
	uint64_t address;
	unsigned holders; /* Its parent, and bound windows. */
	unsigned spent_count, idle_ticks;
	bool unpinnable, orphaned; /* Its parent has let go. */
	SLIST_ENTRY(backing) in_parent;
	LIST_ENTRY(backing) in_device;
	SLIST_HEAD(, window) idle, spent;
};

struct window {
	SLIST_ENTRY(window) in_backing;
	struct backing *backing;
	struct ibv_mw *mw;
	unsigned uses;
};

void binder_close(struct device *device)
{
	if (device->binder)
		ibv_destroy_qp(device->binder);
	if (device->binder_cq)
		ibv_destroy_cq(device->binder_cq);
	device->binder = nullptr;
	device->binder_cq = nullptr;
}

/* Binds need a queue pair that is ready to send, though they send nothing. So it is connected to itself. */
static bool connect_to_itself(struct ibv_qp *qp, const struct ibv_gid_entry *gid)
{
	struct ibv_port_attr port;
	uint8_t number = (uint8_t)gid->port_num;
	if (ibv_query_port(qp->context, number, &port))
		return false;
	struct ibv_qp_attr attributes = {
		.path_mtu = port.active_mtu,
		.dest_qp_num = qp->qp_num,
		.port_num = number,
		.ah_attr = {.grh = {.dgid = gid->gid, .sgid_index = (uint8_t)gid->gid_index, .hop_limit = 1},
			    .dlid = port.lid,
			    .is_global = true,
			    .port_num = number},
	};
	static constexpr int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] =
			IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	for (; attributes.qp_state <= IBV_QPS_RTS; attributes.qp_state++)
		if (ibv_modify_qp(qp, &attributes, IBV_QP_STATE | masks[attributes.qp_state]))
			return false;
	return true;
}

static bool binder_open(struct device *device)
{
	struct ibv_gid_entry gids[256];
	ssize_t count = ibv_query_gid_table(device->context, gids, array_length(gids), 0);
	struct ibv_cq *cq = device->binder_cq = ibv_create_cq(device->context, 1, nullptr, nullptr, 0);
	struct ibv_qp_init_attr wanted = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	device->binder = cq ? ibv_create_qp(device->domain, &wanted) : nullptr;
	while (device->binder && count-- > 0)
		if (connect_to_itself(device->binder, &gids[count]))
			return true;
	binder_close(device);
	return false;
}

/* With a length of 0 it revokes. After a failure the device makes no more windows. */
static bool bind_window(const struct window *window, uint64_t address, size_t length, unsigned access)
{
	struct device *device = window->backing->device;
	struct ibv_mw_bind request = {.send_flags = IBV_SEND_SIGNALED,
				      .bind_info = {window->backing->mr, address, length, access}};
	struct ibv_wc completion = {.status = IBV_WC_GENERAL_ERR};
	if (load_relaxed(&device->has_windows) && (device->binder || binder_open(device)) &&
	    !ibv_bind_mw(device->binder, window->mw, &request)) {
		struct deadline deadline = deadline_after(device->path->path.host->options.timeout * SECOND);
		while (!ibv_poll_cq(device->binder_cq, 1, &completion) && !deadline_passed(&deadline, false))
			sched_yield();
	}
	if (completion.status != IBV_WC_SUCCESS)
		store_relaxed(&device->has_windows, false);
	return completion.status == IBV_WC_SUCCESS;
}

static void windows_free(struct window *window)
{
	for (struct window *next; window; window = next) {
		next = SLIST_NEXT(window, in_backing);
		ibv_dealloc_mw(window->mw);
		free(window);
	}
}

static void backing_unpin(struct backing *backing)
{
	windows_free(SLIST_FIRST(&backing->idle));
	windows_free(SLIST_FIRST(&backing->spent));
	SLIST_INIT(&backing->idle);
	SLIST_INIT(&backing->spent);
	backing->spent_count = 0;
	deregister(backing->device, backing->mr); /* It gives a peer no right. */
	backing->mr = nullptr;
}

void backings_unpin_idle(struct device *device)
{
	struct backing *backing;
	if (pthread_mutex_trylock(&device->windows_lock))
		return;
	LIST_FOREACH(backing, &device->backings, in_device)
		if (backing->holders == 1 && !backing->orphaned &&
		    backing->idle_ticks++ > backing->length / BYTES_PER_IDLE_TICK)
			backing_unpin(backing);
	pthread_mutex_unlock(&device->windows_lock);
}

static void backing_release(struct backing *backing)
{
	if (--backing->holders)
		return;
	backing_unpin(backing);
	LIST_REMOVE(backing, in_device);
	free(backing);
}

static void backing_orphan(struct pin *parent, struct backing *backing)
{
	pthread_mutex_t *lock = &backing->device->windows_lock;
	SLIST_REMOVE(&parent->backings, backing, backing, in_parent);
	pthread_mutex_lock(lock);
	backing->orphaned = true;
	backing_release(backing);
	pthread_mutex_unlock(lock);
}

void backings_close(struct pin *parent)
{
	while (!SLIST_EMPTY(&parent->backings))
		backing_orphan(parent, SLIST_FIRST(&parent->backings));
}

static struct backing *backing_for(struct pin *parent, struct device *device)
{
	struct backing *backing;
	SLIST_FOREACH(backing, &parent->backings, in_parent)
	if (backing->device == device)
		return backing;
	if (!(backing = malloc(sizeof(*backing))))
		return nullptr;
	*backing = (struct backing){.bytes = parent->address, .length = parent->length, .device = device, .holders = 1};
	SLIST_INSERT_HEAD(&parent->backings, backing, in_parent);
	pthread_mutex_lock(&device->windows_lock);
	LIST_INSERT_HEAD(&device->backings, backing, in_device);
	pthread_mutex_unlock(&device->windows_lock);
	return backing;
}

/* Holds it, so that it stays pinned. */
static bool backing_pin(struct backing *backing)
{
	pthread_mutex_lock(&backing->device->windows_lock);
	backing->holders++;
	backing->idle_ticks = 0;
	pthread_mutex_unlock(&backing->device->windows_lock);
	unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | IBV_ACCESS_RELAXED_ORDERING;
	if (!backing->mr && !backing->unpinnable)
		backing->mr =
			register_for_peers(backing->device, backing->bytes, backing->length, access, &backing->address);
	backing->unpinnable = !backing->mr;
	return backing->mr;
}

static struct window *window_take(struct backing *backing)
{
	struct window *window = SLIST_FIRST(&backing->idle);
	if (window) {
		SLIST_REMOVE_HEAD(&backing->idle, in_backing);
	} else if ((window = malloc(sizeof(*window)))) {
		*window =
			(struct window){.backing = backing, .mw = ibv_alloc_mw(backing->device->domain, IBV_MW_TYPE_1)};
	}
	if (window && window->mw)
		return window;
	free(window);
	return nullptr;
}

bool window_open(struct pin *pin, struct registration *exposed, unsigned access)
{
	struct device *device = exposed->device;
	struct backing *backing = backing_for(pin->parent, device);
	if (!backing)
		return false;
	bool pinned = backing_pin(backing);
	exposed->address = backing->address + (uint64_t)(pin->address - backing->bytes);
	pthread_mutex_lock(&device->windows_lock);
	struct window *window = pinned ? window_take(backing) : nullptr;
	if (window && bind_window(window, exposed->address, pin->length, access)) {
		exposed->window = window;
		exposed->rkey = window->mw->rkey;
	} else {
		if (window)
			SLIST_INSERT_HEAD(&backing->spent, window, in_backing);
		backing->holders--;
	}
	bool is_spent = backing->spent_count >= SPENT_WINDOWS_MAX;
	pthread_mutex_unlock(&device->windows_lock);
	if (is_spent)
		backing_orphan(pin->parent, backing);
	return exposed->window;
}

bool window_close(struct window *window)
{
	struct backing *backing = window->backing;
	struct device *device = backing->device;
	pthread_mutex_lock(&device->windows_lock);
	int code = 0;
	if (!bind_window(window, 0, 0, 0)) {
		code = ibv_dealloc_mw(window->mw);
		code = code == EIO && load_relaxed(&device->failed) ? 0 : code;
		if (!code)
			free(window);
	} else if (++window->uses < WINDOW_USES) {
		SLIST_INSERT_HEAD(&backing->idle, window, in_backing);
	} else {
		SLIST_INSERT_HEAD(&backing->spent, window, in_backing);
		backing->spent_count++;
	}
	if (!code)
		backing_release(backing);
	pthread_mutex_unlock(&device->windows_lock);
	return !code;
}
