/* SPDX-License-Identifier: BSD-3-Clause */
/* Listening, connecting and disconnecting. */
#include "base/descriptor.h"
#include "memory/store.h"
#include "path/listener.h"
#include "path/tcp/tcp.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* From Linux 6.15. */
#endif

static int set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}

static void tcp_disconnect(struct channel *channel)
{
	struct tcp_channel *tcp = tcp_of(channel);
	/* What was reported lost must not be sent when the link is back, on top of newer data. */
	if (tcp->silent || (channel->reached && !ioctl(tcp->fd, SIOCOUTQ, &tcp->unacknowledged) && tcp->unacknowledged))
		setsockopt(tcp->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
	tcp_consume_peeked(tcp);
	loop_unwatch(&channel->host->loop, tcp->fd);
	descriptor_close(tcp->fd);
	munmap(tcp->out_buffer, TCP_MAPPING_SIZE);
	free(tcp);
}

/* Takes over `fd`, even if it fails. */
static struct tcp_channel *channel_open(struct host *host, int fd)
{
	struct tcp_channel *tcp = calloc(1, sizeof(*tcp));
	char *buffers = tcp ? map_sparse(TCP_MAPPING_SIZE) : NULL;
	if (!buffers) {
		descriptor_close(fd);
		free(tcp);
		return NULL;
	}
	tcp->fd = fd;
	tcp->out_buffer = tcp->unsent = buffers;
	tcp->in_buffer = buffers + TCP_OUT_SIZE + GAP_BYTES_MAX;
	tcp->read_ahead = 8 * KIB;
	tcp->channel = (struct channel){
		.out = buffers,
		.out_end = buffers + TCP_OUT_SIZE,
		.ops = &tcp_ops,
		.host = host,
		.chunk = TCP_IN_SIZE / 2,
		.grant.store_fd = -1,
	};
	int timeout = (int)host->options.timeout, interval = MAX(timeout / 6, 1);
	int idle = MAX(timeout - 3 * interval, 1);
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, MIN(idle, INT16_MAX));
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, MAX((timeout - idle) / interval, 1));
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	/* Retries, and probes of a full window, would otherwise back off to two minutes apart. */
	set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, MIN(interval, 120) * 1000);
	return tcp;
}

static int tcp_connect(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		       struct counters *counters, struct channel **channel)
{
	if (way >= contact->address_count)
		return -ENOENT;
	struct address address = contact->addresses[way];
	if (!contact->bound && addresses_find(&path->host->addresses, &address))
		address = address_loopback(address_is_v4(&address));
	union socket_address where;
	socklen_t size = address_to_socket(&address, contact->tcp_port, &where);
	int fd = socket_open(where.any.sa_family);
	if (fd < 0)
		return fd;
	struct tcp_channel *tcp = channel_open(path->host, fd);
	if (!tcp)
		return fault(ENOMEM, "out of memory");
	tcp->owner = contact->identity;
	tcp->channel.source = source;
	tcp->channel.counters = counters;
	int status = connect(fd, &where.any, size) && errno != EINPROGRESS
			     ? socket_fault(-1)
			     : loop_watch(&path->host->loop, fd, EPOLLONESHOT, source);
	if (status)
		tcp_disconnect(&tcp->channel);
	else
		*channel = &tcp->channel;
	return status;
}

static int tcp_establish(struct channel *channel)
{
	struct tcp_channel *tcp = tcp_of(channel);
	uint32_t magic;
	int status = channel->reached ? 0 : socket_send_hello(tcp->fd, &tcp->owner);
	channel->reached = !status;
	status = status ?: tcp_receive(channel, sizeof(magic));
	if (status)
		return status;
	memcpy(&magic, channel->in, sizeof(magic));
	channel->in += sizeof(magic);
	return magic == WELCOME_MAGIC ? 0 : fault(ECONNRESET, "something else listens on its port");
}

static void tcp_admit(struct path *path, int fd)
{
	struct tcp_channel *tcp = channel_open(path->host, fd);
	if (!tcp)
		return;
	if (path->host->adopt(path->host, &tcp->channel)) {
		tcp_disconnect(&tcp->channel);
	} else if (loop_watch(&path->host->loop, fd, EPOLLONESHOT, tcp->channel.source)) {
		path->host->disown(&tcp->channel);
	} else {
		channel_append(&tcp->channel, &(uint32_t){WELCOME_MAGIC}, sizeof(uint32_t));
		tcp_send(&tcp->channel);
	}
}

/* One socket for both families, where the kernel has IPv6. */
static int bind_listener(const struct options *options, unsigned *port)
{
	union socket_address where = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)options->port)}};
	int fd = socket_open(AF_INET6);
	if (fd == -EAFNOSUPPORT) {
		where.any.sa_family = AF_INET;
		fd = socket_open(AF_INET);
	}
	if (fd < 0)
		return fd;
	set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	/* Silent callers then cost no descriptor. */
	set_option(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, (int)stranger_seconds(options));
	socklen_t size = sizeof(where), name_size = (socklen_t)strlen(options->interface);
	if ((name_size && setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, options->interface, name_size)) ||
	    bind(fd, &where.any, size) || getsockname(fd, &where.any, &size)) {
		int status = system_fault("listen");
		cause_set("TCP port %u: %s", options->port, last_cause());
		descriptor_close(fd);
		return status;
	}
	*port = socket_address_port(&where.any);
	return fd;
}

static int tcp_open(struct host *host, struct path **path)
{
	struct path model = {.ops = &tcp_ops, .host = host};
	int fd = bind_listener(&host->options, &model.port);
	return fd < 0 ? fd : listener_open(model, fd, tcp_admit, path);
}

static void tcp_describe(struct path *path, struct text *text)
{
	text_add(text, "port %u", path->port);
}

const struct path_ops tcp_ops = {
	.id = PATH_TCP,
	.open = tcp_open,
	.close = listener_close,
	.describe = tcp_describe,
	.connect = tcp_connect,
	.establish = tcp_establish,
	.disconnect = tcp_disconnect,
	.reserve = tcp_reserve,
	.send = tcp_send,
	.receive = tcp_receive,
	.send_direct = tcp_send_direct,
	.receive_direct = tcp_receive_direct,
	.arm = tcp_arm,
	.tend = tcp_tend,
	.drained = tcp_drained,
};
