/* SPDX-License-Identifier: BSD-3-Clause */
/* The byte stream. Records are gathered into one send; large payloads bypass the buffers. */
#include "path/listener.h"
#include "path/tcp/tcp.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

constexpr size_t CALL_MAX = 2 * MIB; /* A longer system call would keep a lock for more than a time slice. */
constexpr size_t BORROWED_MAX = 256 * KIB;
constexpr size_t READ_AHEAD_MIN = 512;
constexpr size_t LONE_MESSAGE_MAX = 8 * KIB;
constexpr size_t UNWATCHED_AFTER = 1024;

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
	defer_cancellation();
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
	channel->out_end = tcp->out_buffer + TCP_OUT_SIZE;
	return sent - buffered;
}

bool tcp_send(struct channel *channel)
{
	struct tcp_channel *tcp = tcp_of(channel);
	if (channel->out != tcp->unsent)
		transmit(tcp, nullptr, 0, 0);
	return channel->out == tcp->unsent;
}

bool tcp_reserve(struct channel *channel, size_t need)
{
	(void)need;
	transmit(tcp_of(channel), nullptr, 0, MSG_MORE);
	return channel->out == tcp_of(channel)->unsent;
}

/* One large send is a fifth quicker than its parts would be, so a payload that may be borrowed waits for others. */
size_t tcp_send_direct(struct channel *channel, const char *bytes, size_t length, bool stable)
{
	struct tcp_channel *tcp = tcp_of(channel);
	size_t gap_bytes = (size_t)(channel->out_end - tcp->out_buffer) - TCP_OUT_SIZE;
	if (!stable || tcp->congested || length > BORROWED_MAX || channel->borrowed == GAPS_MAX ||
	    gap_bytes + length > GAP_BYTES_MAX)
		return transmit(tcp, bytes, MIN(length, CALL_MAX), 0);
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
void tcp_consume_peeked(struct tcp_channel *tcp)
{
	if (!tcp->peeked)
		return;
	defer_cancellation();
	recv(tcp->fd, tcp->in_buffer, tcp->peeked, MSG_TRUNC);
	tcp->peeked = 0;
}

int tcp_receive(struct channel *channel, size_t need)
{
	struct tcp_channel *tcp = tcp_of(channel);
	size_t kept = channel_input(channel);
	if (kept >= need)
		return 0;
	if (!readiness_visit(&channel->host->tcp_readiness, &tcp->readiness, tcp->fd, channel->source))
		return -EAGAIN;
	defer_cancellation();
	tcp_consume_peeked(tcp);
	/* Even a disarmed entry makes each delivery take epoll's lock. */
	if (tcp->looks < UNWATCHED_AFTER && load_relaxed(&channel->source->hot) && ++tcp->looks == UNWATCHED_AFTER)
		loop_unwatch(&channel->host->loop, tcp->fd);
	if (kept)
		memmove(tcp->in_buffer, channel->in, kept);
	size_t wanted = MIN(MAX(tcp->read_ahead, need), TCP_IN_SIZE - kept);
	bool peek = !kept && !tcp->streaming;
	ssize_t got = recv(tcp->fd, tcp->in_buffer + kept, wanted, peek ? MSG_PEEK : 0);
	tcp->readiness.was_empty = got < 0 && errno == EAGAIN;
	channel->in = tcp->in_buffer;
	channel->in_end = tcp->in_buffer + kept + MAX(got, 0);
	if (got <= 0)
		return receive_fault(tcp, got);
	tcp->used = true;
	tcp->peeked = peek ? (size_t)got : 0;
	tcp->streaming = (size_t)got >= MIN(wanted, LONE_MESSAGE_MAX);
	if ((size_t)got == wanted)
		tcp->read_ahead = MIN(8 * tcp->read_ahead, TCP_IN_SIZE);
	return channel_input(channel) >= need ? 0 : -EAGAIN;
}

ssize_t tcp_receive_direct(struct channel *channel, char *bytes, size_t length)
{
	struct tcp_channel *tcp = tcp_of(channel);
	defer_cancellation();
	tcp_consume_peeked(tcp);
	tcp->streaming = true;
	tcp->readiness.was_empty = false;
	tcp->read_ahead = READ_AHEAD_MIN;
	struct iovec parts[] = {{bytes, MIN(length, CALL_MAX)},
				{tcp->in_buffer, length > CALL_MAX ? 0 : tcp->read_ahead}};
	ssize_t got = recvmsg(tcp->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
	if (got <= 0)
		return receive_fault(tcp, got);
	size_t payload = MIN((size_t)got, length);
	channel->in = tcp->in_buffer;
	channel->in_end = tcp->in_buffer + ((size_t)got - payload);
	return (ssize_t)payload;
}

void tcp_arm(struct channel *channel, unsigned interest)
{
	struct tcp_channel *tcp = tcp_of(channel);
	if (!interest && !tcp->armed)
		return;
	tcp_consume_peeked(tcp);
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

void tcp_maintain(struct channel *channel, uint64_t, bool waiting)
{
	struct tcp_channel *tcp = tcp_of(channel);
	if (tcp->used || tcp->unacknowledged)
		ioctl(tcp->fd, SIOCOUTQ, &tcp->unacknowledged);
	if ((waiting || tcp->unacknowledged) && !tcp->silent && host_is_silent(tcp)) {
		tcp->silent = true;
		hang_up(tcp);
	}
	if (tcp->resident && !tcp->used && channel->out == tcp->out_buffer && !channel_input(channel)) {
		madvise(tcp->out_buffer, TCP_MAPPING_SIZE, MADV_DONTNEED);
		tcp->resident = false;
	}
	tcp->resident |= tcp->used;
	tcp->used = false;
}

/* Closing with unread input resets the connection, and discards what the peer has yet to acknowledge. */
bool tcp_drained(struct channel *channel)
{
	struct tcp_info info;
	shutdown(tcp_of(channel)->fd, SHUT_WR);
	return !read_info(tcp_of(channel), &info) || info.tcpi_state == TCP_FIN_WAIT2 || info.tcpi_state == TCP_CLOSE;
}
