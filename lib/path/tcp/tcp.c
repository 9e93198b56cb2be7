/* SPDX-License-Identifier: BSD-3-Clause */
/* The path that works anywhere. Small records are gathered into one send; large payloads bypass the buffers. */
#include "base/descriptor.h"
#include "memory/store.h"
#include "path/listener.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define IN_SIZE (64 * KIB)
#define OUT_SIZE (260 * KIB) /* Eight of the largest records. */
#define CALL_MAX (2 * MIB)   /* A longer system call would keep a lock for more than a time slice. */
#define BORROWED_MAX (256 * KIB)
#define GAPS_MAX 16
#define GAP_BYTES_MAX MIB
#define MAPPING_SIZE (OUT_SIZE + GAP_BYTES_MAX + IN_SIZE)
#define READ_AHEAD_MIN 512
#define LONE_MESSAGE_MAX (8 * KIB)
#define UNWATCHED_AFTER 1024
#define QUIET_BYTES_MIN (768 * KIB)
#define QUIET_TIME (25 * MICROSECOND)

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* From Linux 6.15. */
#endif

/* The place of a borrowed payload in the outgoing buffer. It is never touched unless the socket is full. */
struct gap {
	char *start;
	const char *payload;
	size_t length;
};

struct tcp_channel {
	struct channel channel;
	int fd;
	char *out_buffer, *in_buffer; /* One mapping, so that idle pages can be given back. */
	char *unsent;
	size_t read_ahead;    /* Small between large payloads, so that they are not copied twice. */
	size_t peeked;	      /* Bytes at the start of `in_buffer` that the socket still has. */
	uint64_t quiet_until; /* Or 0. */
	bool streaming;
	bool congested; /* The socket did not take all of the last send. */
	struct identity owner;
	unsigned armed;
	unsigned looks; /* Since it was last armed. At UNWATCHED_AFTER, the socket leaves epoll. */
	bool used, resident, silent;
	int unacknowledged; /* Bytes, when last tended. The kernel sends no keepalive while there are any. */
	struct gap gaps[GAPS_MAX];
};

static struct tcp_channel *tcp_of(struct channel *channel)
{
	return container_of(channel, struct tcp_channel, channel);
}

static int set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}

static void hang_up(struct tcp_channel *tcp)
{
	tcp->channel.broken = true;
	shutdown(tcp->fd, SHUT_RDWR);
}

/* Lists what is buffered, with each borrowed payload in the place of its gap. Returns the count. */
static size_t list_unsent(const struct tcp_channel *tcp, struct iovec *parts)
{
	size_t count = 0;
	char *at = tcp->unsent;
	for (const struct gap *gap = tcp->gaps; gap < tcp->gaps + tcp->channel.borrowed; gap++) {
		parts[count++] = (struct iovec){at, (size_t)(gap->start - at)};
		parts[count++] = (struct iovec){(void *)gap->payload, gap->length};
		at = gap->start + gap->length;
	}
	parts[count++] = (struct iovec){at, (size_t)(tcp->channel.out - at)};
	return count;
}

/* Copies in whatever the socket had no room for. */
static void fill_gaps(struct tcp_channel *tcp)
{
	for (const struct gap *gap = tcp->gaps; gap < tcp->gaps + tcp->channel.borrowed; gap++) {
		size_t sent = tcp->unsent > gap->start ? (size_t)(tcp->unsent - gap->start) : 0;
		if (sent < gap->length && !tcp->channel.broken)
			memcpy(gap->start + sent, gap->payload + sent, gap->length - sent);
	}
	tcp->channel.borrowed = 0;
}

/*
 * Sends what is buffered and then `extra`, and returns how much of that went. MSG_MORE is for when a record is sure to
 * follow, at the latest with the flush, and push out the tail.
 */
static size_t transmit(struct tcp_channel *tcp, const char *extra, size_t length, int more)
{
	struct channel *channel = &tcp->channel;
	size_t buffered = (size_t)(channel->out - tcp->unsent);
	struct iovec parts[2 * GAPS_MAX + 2];
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = list_unsent(tcp, parts)};
	if (length)
		parts[message.msg_iovlen++] = (struct iovec){(void *)extra, length};

	ssize_t result = message.msg_iovlen > 1 ? sendmsg(tcp->fd, &message, MSG_NOSIGNAL | more)
						: send(tcp->fd, tcp->unsent, buffered, MSG_NOSIGNAL | more);
	if (result < 0 && socket_fault(result) != -EAGAIN)
		hang_up(tcp);
	size_t sent = (size_t)MAX(result, 0);
	tcp->used = true;
	tcp->congested = sent < buffered + length;
	tcp->unsent += MIN(sent, buffered);
	fill_gaps(tcp);
	if (sent < buffered)
		return 0;
	channel->out = tcp->unsent = tcp->out_buffer;
	channel->out_end = tcp->out_buffer + OUT_SIZE;
	return sent - buffered;
}

static bool tcp_send(struct channel *channel)
{
	struct tcp_channel *tcp = tcp_of(channel);
	if (channel->out != tcp->unsent)
		transmit(tcp, NULL, 0, 0);
	return channel->out == tcp->unsent;
}

static bool tcp_reserve(struct channel *channel, size_t need)
{
	(void)need;
	transmit(tcp_of(channel), NULL, 0, MSG_MORE);
	return channel->out == tcp_of(channel)->unsent;
}

/* One large send is a fifth quicker than its parts would be, so a payload that may be borrowed waits for others. */
static size_t tcp_send_direct(struct channel *channel, const char *bytes, size_t length, bool lent)
{
	struct tcp_channel *tcp = tcp_of(channel);
	size_t gap_bytes = (size_t)(channel->out_end - tcp->out_buffer) - OUT_SIZE;
	if (!lent || tcp->congested || length > BORROWED_MAX || channel->borrowed == GAPS_MAX ||
	    gap_bytes + length > GAP_BYTES_MAX)
		return transmit(tcp, bytes, MIN(length, CALL_MAX), MSG_MORE);
	tcp->gaps[channel->borrowed++] = (struct gap){channel->out, bytes, length};
	channel->out += length;
	channel->out_end += length;
	return length;
}

static int receive_fault(struct tcp_channel *tcp, ssize_t result)
{
	if (tcp->silent)
		return fault(ECONNRESET, "its host has been silent for %u s", tcp->channel.host->options.timeout);
	return socket_fault(result);
}

/* Consuming bytes sends their TCP acknowledgement, which takes as long as a message. So a lone message is only peeked
 * at until it has been acted on. */
static void consume_peeked(struct tcp_channel *tcp)
{
	if (tcp->peeked)
		recv(tcp->fd, tcp->in_buffer, tcp->peeked, MSG_TRUNC);
	tcp->peeked = 0;
}

static int tcp_receive(struct channel *channel, size_t need)
{
	struct tcp_channel *tcp = tcp_of(channel);
	size_t kept = channel_input(channel);
	if (kept >= need)
		return 0;
	consume_peeked(tcp);
	/* Even a disarmed entry makes each delivery take epoll's lock. */
	if (tcp->looks < UNWATCHED_AFTER && load_relaxed(&channel->source->hot) && ++tcp->looks == UNWATCHED_AFTER)
		loop_unwatch(&channel->host->loop, tcp->fd);
	if (kept)
		memmove(tcp->in_buffer, channel->in, kept);
	size_t wanted = MIN(MAX(tcp->read_ahead, need), IN_SIZE - kept);
	bool peek = !kept && !tcp->streaming;
	ssize_t got = recv(tcp->fd, tcp->in_buffer + kept, wanted, peek ? MSG_PEEK : 0);
	channel->in = tcp->in_buffer;
	channel->in_end = tcp->in_buffer + kept + MAX(got, 0);
	if (got <= 0)
		return receive_fault(tcp, got);
	tcp->used = true;
	tcp->peeked = peek ? (size_t)got : 0;
	tcp->streaming = (size_t)got >= MIN(wanted, LONE_MESSAGE_MAX);
	if ((size_t)got == wanted)
		tcp->read_ahead = MIN(8 * tcp->read_ahead, IN_SIZE);
	return channel_input(channel) >= need ? 0 : -EAGAIN;
}

/* Each look takes the socket's lock from the kernel's delivery. While much is yet to come, there is no hurry. */
static ssize_t tcp_receive_direct(struct channel *channel, char *bytes, size_t length)
{
	struct tcp_channel *tcp = tcp_of(channel);
	if (tcp->quiet_until && clock_now() < tcp->quiet_until)
		return -EAGAIN;
	consume_peeked(tcp);
	tcp->streaming = true;
	tcp->read_ahead = READ_AHEAD_MIN;
	struct iovec parts[] = {{bytes, MIN(length, CALL_MAX)},
				{tcp->in_buffer, length > CALL_MAX ? 0 : tcp->read_ahead}};
	ssize_t got = recvmsg(tcp->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
	tcp->quiet_until = parts->iov_len > (size_t)MAX(got, 0) + QUIET_BYTES_MIN ? clock_now() + QUIET_TIME : 0;
	if (got <= 0)
		return receive_fault(tcp, got);
	size_t payload = MIN((size_t)got, length);
	channel->in = tcp->in_buffer;
	channel->in_end = tcp->in_buffer + ((size_t)got - payload);
	return (ssize_t)payload;
}

static void tcp_arm(struct channel *channel, unsigned interest)
{
	struct tcp_channel *tcp = tcp_of(channel);
	if (!interest && !tcp->armed)
		return;
	consume_peeked(tcp);
	tcp->armed = interest;
	uint32_t events = (interest & ARM_INPUT ? EPOLLIN : 0) | (interest & ARM_ROOM ? EPOLLOUT : 0);
	if (tcp->looks < UNWATCHED_AFTER)
		loop_rewatch(&channel->host->loop, tcp->fd, events | EPOLLONESHOT, channel->source);
	else if (loop_watch(&channel->host->loop, tcp->fd, events | EPOLLONESHOT, channel->source))
		hang_up(tcp);
	tcp->looks = 0;
}

static bool read_info(struct tcp_channel *tcp, struct tcp_info *info)
{
	*info = (struct tcp_info){.tcpi_state = TCP_CLOSE};
	return !getsockopt(tcp->fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof(*info)});
}

/* Keepalives cover an idle connection. TCP_USER_TIMEOUT would cover the rest, but also drops a peer that is stopped. */
static bool host_is_silent(struct tcp_channel *tcp)
{
	struct tcp_info info;
	return read_info(tcp, &info) && (info.tcpi_retransmits || info.tcpi_probes > 1) &&
	       info.tcpi_last_ack_recv / 1000 >= tcp->channel.host->options.timeout;
}

static void tcp_tend(struct channel *channel, uint64_t now, bool waiting)
{
	(void)now;
	struct tcp_channel *tcp = tcp_of(channel);
	if (tcp->used || tcp->unacknowledged)
		ioctl(tcp->fd, SIOCOUTQ, &tcp->unacknowledged);
	if ((waiting || tcp->unacknowledged) && !tcp->silent && host_is_silent(tcp)) {
		tcp->silent = true;
		hang_up(tcp);
	}
	if (tcp->resident && !tcp->used && channel->out == tcp->out_buffer && !channel_input(channel)) {
		madvise(tcp->out_buffer, MAPPING_SIZE, MADV_DONTNEED);
		tcp->resident = false;
	}
	tcp->resident |= tcp->used;
	tcp->used = false;
}

/* Closing with unread input resets the connection, and discards what the peer has yet to acknowledge. */
static bool tcp_drained(struct channel *channel)
{
	struct tcp_info info;
	shutdown(tcp_of(channel)->fd, SHUT_WR);
	return !read_info(tcp_of(channel), &info) || info.tcpi_state == TCP_FIN_WAIT2 || info.tcpi_state == TCP_CLOSE;
}

static void tcp_disconnect(struct channel *channel)
{
	struct tcp_channel *tcp = tcp_of(channel);
	/* What was reported lost must not be sent when the link is back, on top of newer data. */
	if (tcp->silent || (channel->reached && !ioctl(tcp->fd, SIOCOUTQ, &tcp->unacknowledged) && tcp->unacknowledged))
		setsockopt(tcp->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
	consume_peeked(tcp);
	loop_unwatch(&channel->host->loop, tcp->fd);
	descriptor_close(tcp->fd);
	munmap(tcp->out_buffer, MAPPING_SIZE);
	free(tcp);
}

/* Takes over `fd`, even if it fails. */
static struct tcp_channel *channel_open(struct host *host, int fd)
{
	struct tcp_channel *tcp = calloc(1, sizeof(*tcp));
	char *buffers = tcp ? map_sparse(MAPPING_SIZE) : NULL;
	if (!buffers) {
		descriptor_close(fd);
		free(tcp);
		return NULL;
	}
	tcp->fd = fd;
	tcp->out_buffer = tcp->unsent = buffers;
	tcp->in_buffer = buffers + OUT_SIZE + GAP_BYTES_MAX;
	tcp->read_ahead = 8 * KIB;
	tcp->channel = (struct channel){
		.out = buffers,
		.out_end = buffers + OUT_SIZE,
		.ops = &tcp_ops,
		.host = host,
		.chunk = IN_SIZE / 2,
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

/* Loopback has no congestion to find, and pacing, as by BBR, costs it a fifth of its bandwidth. */
static void tune_for(int fd, const struct address *peer)
{
	struct address loopback = address_loopback(address_is_v4(peer));
	if (!memcmp(peer, &loopback, sizeof(loopback)))
		setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof("reno"));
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
	tune_for(fd, &address);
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
	union socket_address caller = {0};
	getpeername(fd, &caller.any, &(socklen_t){sizeof(caller)});
	struct address address = address_from_socket(&caller.any);
	tune_for(fd, &address);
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
