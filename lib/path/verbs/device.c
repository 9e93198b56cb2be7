/* SPDX-License-Identifier: BSD-3-Clause */
/* Finds the context's one RDMA device, and listens on it. */
#include "base/descriptor.h"
#include "path/network.h"
#include "path/verbs/verbs.h"

#include <stdlib.h>

static constexpr unsigned DESCRIPTORS_TO_OPEN = 8;

/* Returns the device and port behind an address, if that port is up. `probe` keeps them valid. */
static bool probe_address(struct verbs_path *path, const struct address *address, struct rdma_cm_id **probe,
			  struct ibv_port_attr *port)
{
	union socket_address where;
	address_to_socket(address, 0, &where);
	return !rdma_create_id(path->events, probe, nullptr, RDMA_PS_TCP) && !rdma_bind_addr(*probe, &where.any) &&
	       (*probe)->verbs && !ibv_query_port((*probe)->verbs, (*probe)->port_num, port) &&
	       port->state == IBV_PORT_ACTIVE;
}

/* Marks the addresses of the context's device. If there is none yet, it is the first that has one. */
static int verbs_readdress(struct path *generic, struct local_addresses *addresses)
{
	struct verbs_path *path = verbs_path_of(generic);
	int status = 0;
	FOR_EACH_LOCAL(local, addresses) {
		struct rdma_cm_id *probe = nullptr;
		struct ibv_port_attr port;
		if (!status && local->allowed && !local->rdma &&
		    probe_address(path, &local->subnet.address, &probe, &port)) {
			if (!path->device && !(path->device = ibv_open_device(probe->verbs->device)))
				status = system_fault("open the RDMA device");
			local->rdma = !status && path->device->device == probe->verbs->device;
			if (local->rdma && !path->domain)
				path->message_max = MIN(path->message_max, port.max_msg_sz);
		}
		if (probe)
			rdma_destroy_id(probe);
	}
	return status;
}

static int find_device(struct verbs_path *path)
{
	struct host *host = path->path.host;
	path->message_max = host->options.verbs_message;
	int status = verbs_readdress(&path->path, &host->network.addresses);
	if (!status && !path->device)
		return fault(ENETDOWN, "no active RDMA port has an IP address%s; on InfiniBand, bring up IPoIB",
			     host->options.interface_count ? " on the chosen interfaces" : "");
	return status;
}

static int open_domain(struct verbs_path *path)
{
	const struct options *options = &path->path.host->options;
	struct ibv_device_attr limits;
	descriptor_note(path->device->cmd_fd);
	descriptor_note(path->device->async_fd);
	if ((errno = ibv_query_device(path->device, &limits)) || !(path->domain = ibv_alloc_pd(path->device)))
		return system_fault("set up the RDMA device");
	unsigned depth = MIN(options->verbs_depth, (unsigned)MIN(limits.max_qp_wr, limits.max_cqe - UPDATE_SLOTS));
	path->depth = 1U << (31 - __builtin_clz(depth));
	path->reads_out = MIN(options->verbs_reads, (unsigned)limits.max_qp_init_rd_atom);
	path->reads_in = MIN(options->verbs_reads, (unsigned)limits.max_qp_rd_atom);
	path->iwarp = path->device->device->transport_type == IBV_TRANSPORT_IWARP;
	/* Making libibverbs hide pinned pages from children instead would crash those that use the heap. */
	if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
		host_log(path->path.host, LOG_WARN,
			 "verbs: on this kernel, fork can detach pinned memory from the NIC; use Linux 5.12 or later, "
			 "or set RDMAV_FORK_SAFE=1");
	pins_open(path);
	return 0;
}

/* On every address of both families. The listener turns away what comes to another device. */
static int listen_on_port(struct path *generic)
{
	struct verbs_path *path = verbs_path_of(generic);
	union socket_address any;
	address_to_socket(&(struct address){}, generic->port, &any);
	if (path->listener)
		rdma_destroy_id(path->listener);
	path->listener = nullptr;
	if (rdma_create_id(path->events, &path->listener, nullptr, RDMA_PS_TCP) ||
	    rdma_set_option(path->listener, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){0}, sizeof(int)) ||
	    rdma_bind_addr(path->listener, &any.any) || rdma_listen(path->listener, 1024)) {
		if (errno == EADDRNOTAVAIL) /* How rdma_cm says it when either address is a wildcard. */
			errno = EADDRINUSE;
		return system_fault("listen for RDMA connections");
	}
	generic->port = ntohs(rdma_get_src_port(path->listener));
	return 0;
}

/* rdma-core opens descriptors for each connection, and for each device that a caller comes to. */
static bool take_callers(void *path, bool)
{
	above_stdio(verbs_listen(path));
	return false;
}

static int start_listening(struct verbs_path *path)
{
	static const struct source_handlers handlers = {.step = take_callers};
	struct loop *loop = &path->path.host->loop;
	if (!(path->source = loop_add(loop, &handlers, path)))
		return -ENOMEM;
	return network_choose_port(&path->path, listen_on_port)
		       ?: loop_watch(loop, path->events->fd, EPOLLIN | EPOLLONESHOT, path->source);
}

static void verbs_close(struct path *generic)
{
	struct verbs_path *path = verbs_path_of(generic);
	if (path->listener)
		rdma_destroy_id(path->listener);
	events_close(&generic->host->loop, path->events);
	if (path->source)
		loop_remove(&generic->host->loop, path->source);
	if (path->domain) {
		pins_close(path);
		ibv_dealloc_pd(path->domain);
	}
	if (path->device) {
		descriptor_disown(path->device->cmd_fd);
		descriptor_disown(path->device->async_fd);
		ibv_close_device(path->device);
	}
	free(path);
}

static int verbs_open(struct host *host, struct path **opened)
{
	/* rdma-core takes a shortage to mean that there is no device, and looks for its drivers only once. */
	if (!descriptors_to_spare(DESCRIPTORS_TO_OPEN))
		return system_fault("look for an RDMA device");
	struct verbs_path *path = calloc(1, sizeof(*path));
	if (!path)
		return fault(ENOMEM, "out of memory");
	path->path = (struct path){.ops = &verbs_ops, .host = host};
	path->events = events_open();
	int status;
	if (path->events)
		status = find_device(path) ?: open_domain(path) ?: start_listening(path);
	else if (errno == ENODEV || errno == ENOENT || errno == ENOSYS)
		status = fault(ENODEV, "no RDMA device; if there is one, load rdma_ucm and install ibverbs-providers");
	else
		status = system_fault("open the RDMA connection manager");
	if (!status) {
		*opened = &path->path;
		return 0;
	}
	FOR_EACH_LOCAL(local, &host->network.addresses)
		local->rdma = false;
	verbs_close(&path->path);
	return status;
}

/* An origin that has met a released region needs a new queue pair to hear its last replies. */
static void verbs_linger(struct path *path)
{
	take_callers(verbs_path_of(path), true);
}

static void verbs_describe(struct path *generic, struct text *text)
{
	struct verbs_path *path = verbs_path_of(generic);
	text_add(text, "device %s, port %u, %u work requests, %u reads in flight, messages up to %zu bytes",
		 ibv_get_device_name(path->device->device), generic->port, path->depth, path->reads_out,
		 path->message_max);
}

const struct path_ops verbs_ops = {
	.id = PATH_VERBS,
	.open = verbs_open,
	.close = verbs_close,
	.describe = verbs_describe,
	.readdress = verbs_readdress,
	.connect = verbs_connect,
	.establish = verbs_establish,
	.accept = verbs_accept,
	.disconnect = verbs_disconnect,
	.reserve = verbs_reserve,
	.send = verbs_send,
	.receive = verbs_receive,
	.arm = verbs_arm,
	.maintain = verbs_maintain,
	.drained = verbs_drained,
	.linger = verbs_linger,
	.move = verbs_move,
	.write_small = verbs_write_small,
	.confirm = verbs_confirm,
	.pin_open = verbs_pin_open,
	.pin_expose = verbs_pin_expose,
	.pin_close = verbs_pin_close,
};
