/* SPDX-License-Identifier: BSD-3-Clause */
/* Listening, connecting and disconnecting. */
#include "base/descriptor.h"
#include "memory/store.h"
#include "path/listener.h"
#include "path/network.h"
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
	readiness_leave(&channel->host->tcp_readiness, &tcp->readiness, tcp->fd);
	descriptor_close(tcp->fd);
	munmap(tcp->out_buffer, TCP_MAPPING_SIZE);
	free(tcp);
}

/* Takes over `fd`, even if it fails. */
static struct tcp_channel *channel_open(struct host *host, int fd)
{
	struct tcp_channel *tcp = calloc(1, sizeof(*tcp));
	char *buffers = tcp ? map_sparse(TCP_MAPPING_SIZE) : nullptr;
	if (!buffers) {
		descriptor_close(fd);
		free(tcp);
		return nullptr;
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
	struct address address;
	if (!address_set_get(&contact->addresses, way, &address))
		return -ENOENT;
	union socket_address where;
	socklen_t size = address_to_socket(&address, contact->tcp_port, &where);
	int fd = socket_open(where.any.sa_family);
	if (fd < 0)
		return fd;
	struct tcp_channel *tcp = channel_open(path->host, fd);
	if (!tcp)
		return fault(ENOMEM, "out of memory");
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
	int status = channel->reached ? 0 : socket_send_hello(tcp->fd, &channel->hello);
	/* An owner drops a caller that is stopped before its hello. */
	channel->reached = !status || errno == EPIPE || errno == ECONNRESET;
	status = status ?: tcp_receive(channel, sizeof(magic));
	if (status)
		return status;
	memcpy(&magic, channel->in, sizeof(magic));
	channel->in += sizeof(magic);
	return magic == WELCOME_MAGIC ? 0 : fault(ECONNRESET, "something else listens on its port");
}

static int tcp_accept(struct channel *channel)
{
	channel->out = mempcpy(channel->out, &WELCOME_MAGIC, sizeof(WELCOME_MAGIC));
	tcp_send(channel);
	return loop_watch(&channel->host->loop, tcp_of(channel)->fd, EPOLLONESHOT, channel->source);
}

static int tcp_admit(struct path *path, int fd, const struct hello *hello)
{
	struct tcp_channel *tcp = channel_open(path->host, fd);
	if (tcp) {
		tcp->channel.hello = *hello;
		path->host->adopt(path->host, &tcp->channel);
	}
	return 0;
}

/* At the path's port, which it chooses if that is 0. IPv6's wildcard covers both families. */
static int listen_at(struct path *path, const struct address *address)
{
	union socket_address where;
	socklen_t size = address_to_socket(address, path->port, &where);
	int fd = socket_open(where.any.sa_family);
	if (fd < 0)
		return fd;
	set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	set_option(fd, IPPROTO_IP, IP_FREEBIND, 1); /* A new IPv6 address is tentative for a second. */
	/* Silent callers then cost no descriptor. */
	set_option(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, (int)hello_seconds(&path->host->options));
	int status = listener_add(path, fd, &where.any, size);
	if (!status && !path->port && !getsockname(fd, &where.any, &size))
		path->port = ntohs(where.v4.sin_port);
	return status;
}

static bool is_unwanted(int fd, void *addresses)
{
	union socket_address where = {};
	getsockname(fd, &where.any, &(socklen_t){sizeof(where)});
	struct address address = address_from_socket(&where.any);
	const struct local_address *local = addresses_find(addresses, &address);
	return !local || !local->allowed;
}

static int tcp_readdress(struct path *path, struct local_addresses *addresses)
{
	if (!path->host->options.interface_count)
		return 0;
	listener_remove(path, is_unwanted, addresses);
	FOR_EACH_LOCAL(local, addresses) {
		int status = local->allowed ? listen_at(path, &local->subnet.address) : 0;
		if (is_shortage(status)) /* Most are in use, by this very path. */
			return status;
	}
	return 0;
}

static int listen_on_port(struct path *path)
{
	int status = 0;
	listener_remove(path, nullptr, nullptr);
	if (!path->host->options.interface_count) {
		status = listen_at(path, &(struct address){});
		return status == -EAFNOSUPPORT ? listen_at(path, &(struct address){{[10] = 0xff, 0xff}}) : status;
	}
	FOR_EACH_LOCAL(local, &path->host->network.addresses)
		if (local->allowed && !status)
			status = listen_at(path, &local->subnet.address);
	return status;
}

static void tcp_close(struct path *path)
{
	readiness_close(&path->host->tcp_readiness);
	listener_close(path);
}

static int tcp_open(struct host *host, struct path **opened)
{
	struct path *path = listener_open(host, &tcp_ops, tcp_admit);
	if (!path)
		return fault(ENOMEM, "out of memory");
	int status = readiness_open(&host->tcp_readiness) ?: network_choose_port(path, listen_on_port);
	if (status)
		tcp_close(path);
	else
		*opened = path;
	return status;
}

static void tcp_describe(struct path *path, struct text *text)
{
	text_add(text, "port %u", path->port);
}

const struct path_ops tcp_ops = {
	.id = PATH_TCP,
	.open = tcp_open,
	.close = tcp_close,
	.describe = tcp_describe,
	.readdress = tcp_readdress,
	.connect = tcp_connect,
	.establish = tcp_establish,
	.accept = tcp_accept,
	.disconnect = tcp_disconnect,
	.reserve = tcp_reserve,
	.send = tcp_send,
	.receive = tcp_receive,
	.send_direct = tcp_send_direct,
	.receive_direct = tcp_receive_direct,
	.arm = tcp_arm,
	.maintain = tcp_maintain,
	.drained = tcp_drained,
};
