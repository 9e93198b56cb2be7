/* SPDX-License-Identifier: BSD-3-Clause */
/* Opens devices as connections come to need them, and reads their asynchronous events. */
#include "base/descriptor.h"
#include "path/verbs/verbs.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

constexpr unsigned BLOCKS_MAX = 16;
constexpr unsigned GROUP_MAX = 256;
/* No attribute tells of these providers' gaps. */
constexpr uint32_t VENDOR_SIW = 0x626d74;
constexpr uint32_t VENDOR_PVRDMA = 0x15ad;
constexpr uint32_t VENDOR_RXE = 0xffffff;

void adopt_descriptor(int fd)
{
	fcntl(descriptor_note(fd), F_SETFL, O_NONBLOCK);
}

void channel_end(struct verbs_channel *verbs, int status)
{
	pthread_mutex_lock(&verbs->lock);
	if (!verbs->end_status) {
		verbs->end_status = status;
		snprintf(verbs->cause, sizeof(verbs->cause), "%s", last_cause());
	}
	atomic_store(&verbs->has_news, true); /* Pairs with work_reap. */
	pthread_mutex_unlock(&verbs->lock);
	verbs->connection.has_ended = true;
	channel_wake(verbs, false);
}

/* An owner leaves it to the origin whether to wait for a port. */
static void end_channels(struct device *device, int port)
{
	struct verbs_channel *verbs;
	host_log(device->path->path.host, port ? LOG_INFO : LOG_WARN, "verbs: %s", last_cause());
	LIST_FOREACH(verbs, &device->path->channels, connection.in_path)
		if (verbs->device == device && (!port || (!verbs->owner && verbs->connection.port == port)))
			channel_end(verbs, -ENETDOWN);
}

/* A queue pair's own events say nothing that its completions or the connection manager don't. */
static bool take_events(void *object, bool)
{
	struct device *device = object;
	const char *name = ibv_get_device_name(device->context->device);
	for (struct ibv_async_event event; !ibv_get_async_event(device->context, &event);) {
		ibv_ack_async_event(&event);
		enum ibv_event_type type = event.event_type;
		if (type == IBV_EVENT_PORT_ERR) {
			cause_set("port %d of the RDMA device %s went down", event.element.port_num, name);
			end_channels(device, event.element.port_num);
		} else if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_SRQ_ERR) {
			store_relaxed(&device->failed, true);
			cause_set("the RDMA device %s had a fatal error (%s)", name, ibv_event_type_str(type));
			end_channels(device, 0);
		}
		if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_GID_CHANGE)
			store_relaxed(&device->path->path.host->network.rescan_due, true);
	}
	return false;
}

static void free_idle_memory(void *object, uint64_t)
{
	struct device *device = object;
	groups_close_empty(device);
	backings_unpin_idle(device);
	if (!device->channels)
		blocks_free(device);
}

static void unwatch(struct loop *loop, int fd, struct source *source)
{
	loop_unwatch(loop, fd);
	descriptor_disown(fd);
	if (source)
		loop_remove(loop, source);
}

void device_close(struct device *device)
{
	struct loop *loop = &device->path->path.host->loop;
	free_idle_memory(device, 0);
	binder_close(device);
	if (device->wakeups) {
		unwatch(loop, device->wakeups->fd, device->wakeup_source);
		ibv_destroy_comp_channel(device->wakeups);
	}
	if (device->domain)
		ibv_dealloc_pd(device->domain);
	if (device->context) {
		unwatch(loop, device->context->async_fd, device->event_source);
		descriptor_disown(device->context->cmd_fd);
		ibv_close_device(device->context);
	}
	free(device);
}

static int learn_limits(struct device *device)
{
	const struct options *options = &device->path->path.host->options;
	struct ibv_device_attr limits;
	if ((errno = ibv_query_device(device->context, &limits)))
		return system_fault("query the RDMA device");
	device->depth = MIN(options->verbs_depth, (unsigned)limits.max_qp_wr);
	device->reads = MIN(options->verbs_reads, (unsigned)MIN(limits.max_qp_init_rd_atom, limits.max_qp_rd_atom));
	device->pieces = MIN(PIECES_MAX, (unsigned)limits.max_sge);
	device->read_pieces = MIN(device->pieces, (unsigned)limits.max_sge_rd);
	device->iwarp = device->context->device->transport_type == IBV_TRANSPORT_IWARP;
	device->has_srq = limits.max_srq && limits.max_srq_wr >= (int)(GROUP_MAX * UPDATE_SLOTS);
	device->group_max = MIN(GROUP_MAX, (unsigned)limits.max_cqe / ENTRIES_PER_SEAT);
	device->is_siw = limits.vendor_id == VENDOR_SIW;
	/* A READ that waits its turn stops siw from answering the peer's. So an owner's must never wait. */
	device->reads = MAX(device->reads, device->is_siw ? OWNER_DEPTH : 0);
	device->honours_iova = !device->is_siw && limits.vendor_id != VENDOR_PVRDMA;
	/* Soft-RoCE checks no window's bounds, and goes on copying a packet after its window has been revoked. */
	device->has_windows =
		limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW && !device->iwarp && limits.vendor_id != VENDOR_RXE;
	device->block_limit = (unsigned)MIN(BLOCKS_MAX, device->path->memlock / 8 / BLOCK_SIZE);
	device->message_max = options->verbs_message;
	struct ibv_port_attr port;
	for (uint8_t number = 1; number <= limits.phys_port_cnt; number++)
		if (!ibv_query_port(device->context, number, &port))
			device->message_max = MIN(device->message_max, port.max_msg_sz);
	return 0;
}

static int device_open(struct device *device, struct ibv_device *wanted)
{
	static const struct source_handlers events = {.step = take_events, .maintain = free_idle_memory};
	static const struct source_handlers wakeups = {.step = groups_take_wakeup};
	struct loop *loop = &device->path->path.host->loop;
	if (!(device->context = ibv_open_device(wanted)))
		return system_fault("open the RDMA device");
	descriptor_note(device->context->cmd_fd);
	adopt_descriptor(device->context->async_fd);
	if (!(device->domain = ibv_alloc_pd(device->context)) ||
	    !(device->wakeups = ibv_create_comp_channel(device->context)))
		return system_fault("set up the RDMA device");
	adopt_descriptor(device->wakeups->fd);
	if (!(device->event_source = loop_add(loop, &events, device)) ||
	    !(device->wakeup_source = loop_add(loop, &wakeups, device)))
		return -ENOMEM;
	return learn_limits(device)
		       ?: loop_watch(loop, device->context->async_fd, EPOLLIN | EPOLLET, device->event_source)
				  ?: loop_watch(loop, device->wakeups->fd, EPOLLIN, device->wakeup_source);
}

int device_get(struct verbs_path *path, struct ibv_device *wanted, struct device **found)
{
	struct device *device = path->devices;
	while (device && (device->context->device != wanted || load_relaxed(&device->failed)))
		device = device->next;
	if (!device) {
		if (!(device = malloc(sizeof(*device))))
			return fault(ENOMEM, "out of memory");
		*device = (struct device){.path = path,
					  .next = path->devices,
					  .blocks_lock = PTHREAD_MUTEX_INITIALIZER,
					  .windows_lock = PTHREAD_MUTEX_INITIALIZER};
		int status = device_open(device, wanted);
		if (status) {
			device_close(device);
			return status;
		}
		path->devices = device;
	}
	*found = device;
	return 0;
}
