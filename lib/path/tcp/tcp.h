/* SPDX-License-Identifier: BSD-3-Clause */
/* The path that works anywhere: one socket for each channel. */
#pragma once

#include "path/path.h"

constexpr size_t TCP_IN_SIZE = 64 * KIB;
constexpr size_t TCP_OUT_SIZE = 260 * KIB; /* Eight of the largest records. */
constexpr size_t GAPS_MAX = 16;
constexpr size_t GAP_BYTES_MAX = MIB;
constexpr size_t TCP_MAPPING_SIZE = TCP_OUT_SIZE + GAP_BYTES_MAX + TCP_IN_SIZE;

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
	size_t read_ahead; /* Small between large payloads, so that they are not copied twice. */
	size_t peeked;	   /* Bytes at the start of `in_buffer` that the socket still has. */
	bool streaming;
	bool congested; /* The socket did not take all of the last send. */
	unsigned armed;
	unsigned looks; /* Since it was last armed. At UNWATCHED_AFTER, the socket leaves epoll. */
	struct readiness_entry readiness;
	bool used, resident, silent;
	int unacknowledged; /* Bytes, at the last check. The kernel sends no keepalive while there are any. */
	struct gap gaps[GAPS_MAX];
};

static inline struct tcp_channel *tcp_of(struct channel *channel)
{
	return container_of(channel, struct tcp_channel, channel);
}

bool tcp_send(struct channel *channel);
bool tcp_reserve(struct channel *channel, size_t need);
size_t tcp_send_direct(struct channel *channel, const char *bytes, size_t length, bool stable);
int tcp_receive(struct channel *channel, size_t need);
ssize_t tcp_receive_direct(struct channel *channel, char *bytes, size_t length);
void tcp_arm(struct channel *channel, unsigned interest);
void tcp_maintain(struct channel *channel, uint64_t now, bool waiting);
bool tcp_drained(struct channel *channel);
void tcp_consume_peeked(struct tcp_channel *tcp);
