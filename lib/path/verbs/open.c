/* SPDX-License-Identifier: BSD-3-Clause */
/* Opens and closes the path, and listens on every device. */
#include "base/descriptor.h"
#include "path/network.h"
#include "path/verbs/connection.h"

#include <stdlib.h>
#include <sys/timerfd.h>

constexpr unsigned DESCRIPTORS_TO_OPEN = 8;

static int find_home(struct verbs_path *path)
{
	struct host *host = path->path.host;
	getcpu(nullptr, &path->numa_node);
	int status = verbs_readdress(&path->path, &host->network.addresses);
	if (status)
		return status;
	if (!path->home && host->options.device_count)
		return fault(ENETDOWN, "option device: no active RDMA device with an IP address is named \"%s\"%s",
			     host->options.devices[0],
			     host->options.device_count > 1 ? " or as the rest of the list" : "");
	if (!path->home)
		return fault(ENETDOWN, "no active RDMA port has an IP address%s; on InfiniBand, bring up IPoIB",
			     host->options.interface_count ? " on the chosen interfaces" : "");
	/* Making libibverbs hide pinned pages from children instead would crash those that use the heap. */
	if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
		host_log(host, LOG_WARN,
			 "verbs: on this kernel, fork can detach pinned memory from the NIC; use Linux 5.12 or later, "
			 "or set RDMAV_FORK_SAFE=1");
	reserve_fill(path);
	return 0;
}

static void stop_listening(struct verbs_path *path)
{
	for (size_t i = 0; i < array_length(path->listeners); i++) {
		if (path->listeners[i])
			rdma_destroy_id(path->listeners[i]);
		path->listeners[i] = nullptr;
	}
}

static int listen_on(struct verbs_path *path, const char *wildcard, struct rdma_cm_id **listener)
{
	struct address any;
	union socket_address where;
	int status = address_parse(wildcard, &any) ? id_create(path, nullptr, RDMA_PS_TCP, listener) : -EINVAL;
	if (status)
		return status;
	address_to_socket(&any, path->path.port, &where);
	if (rdma_set_option(*listener, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){1}, sizeof(int)) ||
	    rdma_bind_addr(*listener, &where.any) || rdma_listen(*listener, 1024)) {
		if (errno == EADDRNOTAVAIL) /* How rdma_cm says it when either address is a wildcard. */
			errno = EADDRINUSE;
		return system_fault("listen for RDMA connections");
	}
	path->path.port = ntohs(rdma_get_src_port(*listener));
	return 0;
}

/* Once for each family, since an iWARP listener on :: refuses IPv4. */
static int listen_on_port(struct path *generic)
{
	struct verbs_path *path = verbs_path_of(generic);
	stop_listening(path);
	int status = listen_on(path, "0.0.0.0", &path->listeners[0]) ?: listen_on(path, "::", &path->listeners[1]);
	return status == -EAFNOSUPPORT && path->listeners[1] ? 0 : status;
}

/* rdma-core opens descriptors for each device that it comes to. */
static bool step(void *path, bool)
{
	above_stdio(connections_step(path));
	return false;
}

static void maintain(void *path, uint64_t)
{
	parked_ids_destroy(path, false);
}

static int start_listening(struct verbs_path *path)
{
	static const struct source_handlers handlers = {.step = step, .maintain = maintain};
	struct loop *loop = &path->path.host->loop;
	if ((path->timer_fd = descriptor_own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK))) < 0)
		return system_fault("make a timer");
	if (!(path->source = loop_add(loop, &handlers, path)))
		return -ENOMEM;
	return network_choose_port(&path->path, listen_on_port)
		       ?: loop_watch(loop, path->events->fd, EPOLLIN, path->source)
				  ?: loop_watch(loop, path->timer_fd, EPOLLIN, path->source);
}

static void verbs_close(struct path *generic)
{
	struct verbs_path *path = verbs_path_of(generic);
	struct loop *loop = &generic->host->loop;
	stop_listening(path);
	while (!STAILQ_EMPTY(&path->callers))
		step(path, false);
	parked_ids_destroy(path, true);
	if (path->events) {
		loop_unwatch(loop, path->events->fd);
		descriptor_disown(path->events->fd);
		rdma_destroy_event_channel(path->events);
	}
	if (path->source)
		loop_remove(loop, path->source);
	while (reserve_spend(path))
		;
	pins_close(path);
	for (struct device *device; (device = path->devices); device_close(device))
		path->devices = device->next;
	descriptor_close(path->timer_fd);
	descriptor_close(path->turn_fd);
	free(path);
}

static int verbs_open(struct host *host, struct path **opened)
{
	/* rdma-core takes a shortage to mean that there is no device, and looks for its drivers only once. */
	if (!descriptors_to_spare(DESCRIPTORS_TO_OPEN))
		return system_fault("look for an RDMA device");
	struct verbs_path *path = malloc(sizeof(*path));
	if (!path)
		return fault(ENOMEM, "out of memory");
	*path = (struct verbs_path){
		.path = {.ops = &verbs_ops, .host = host},
		.memlock = memlock_limit(),
		.turn_fd = -1,
		.timer_fd = -1,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.callers = STAILQ_HEAD_INITIALIZER(path->callers),
	};
	int status;
	if ((path->events = rdma_create_event_channel())) {
		adopt_descriptor(path->events->fd);
		status = find_home(path) ?: start_listening(path);
	} else if (errno == ENODEV || errno == ENOENT || errno == ENOSYS) {
		status = fault(ENODEV, "no RDMA device; if there is one, load rdma_ucm and install ibverbs-providers");
	} else {
		status = system_fault("open the RDMA connection manager");
	}
	if (!status) {
		*opened = &path->path;
		return 0;
	}
	FOR_EACH_LOCAL(local, &host->network.addresses)
		local->rdma = 0;
	verbs_close(&path->path);
	return status;
}

/* An origin that has met a released region needs a new queue pair to hear its last replies. */
static void verbs_linger(struct path *path)
{
	step(verbs_path_of(path), true);
}

static void verbs_describe(struct path *generic, struct text *text)
{
	struct verbs_path *path = verbs_path_of(generic);
	const struct device *home = path->home;
	text_add(text, "device %s (%s), port %u, %u work requests, %u reads in flight, messages up to %zu bytes",
		 ibv_get_device_name(home->context->device), path->choice, generic->port, home->depth, home->reads,
		 home->message_max);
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
	.can_signal = verbs_can_signal,
	.signal = verbs_signal,
	.pin_open = verbs_pin_open,
	.pin_expose = verbs_pin_expose,
	.pin_collect = verbs_pin_collect,
	.pin_close = verbs_pin_close,
};
