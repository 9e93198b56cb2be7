/* SPDX-License-Identifier: BSD-3-Clause */
#include "path/path.h"

#include "progress/wait.h"

/* Below these, a copy is cheaper than a system call of its own. */
constexpr size_t SEND_DIRECT_MIN = 24 * KIB;
constexpr size_t RECEIVE_DIRECT_MIN = 8 * KIB;
constexpr size_t STABLE_DIRECT_MIN = 8 * KIB; /* It shares its system call. */

size_t channel_write(struct channel *channel, const char *bytes, size_t length, bool stable)
{
	if (bytes && length >= (stable ? STABLE_DIRECT_MIN : SEND_DIRECT_MIN) && channel->ops->send_direct)
		return channel->ops->send_direct(channel, bytes, length, stable);
	length = MIN(length, piece_limit(channel->chunk, P2PRMA_PUT));
	if (!channel_reserve(channel, length))
		return 0;
	if (bytes)
		channel_pack(channel, channel->out, bytes, 0, length, 1);
	else
		memset(channel->out, 0, length);
	channel->out += length;
	return length;
}

ssize_t channel_read(struct channel *channel, char *bytes, size_t length)
{
	if (!channel_input(channel)) {
		bool direct = bytes && length >= RECEIVE_DIRECT_MIN && channel->ops->receive_direct;
		ssize_t got = direct ? channel->ops->receive_direct(channel, bytes, length)
				     : channel->ops->receive(channel, 1);
		if (got == -EAGAIN && bytes)
			prefetch_when_idle(bytes, length);
		if (direct || got)
			return got;
	}
	length = MIN(length, channel_input(channel));
	if (bytes)
		copy_bytes(bytes, channel->in, length);
	channel->in += length;
	return (ssize_t)length;
}

void path_report_refusal(struct path *path, int status)
{
	bool shortage = is_shortage(status);
	host_log(path->host, shortage && !path->warned_of_shortage ? LOG_WARN : LOG_INFO, "%s: turned a peer away: %s",
		 path_names[path->ops->id], last_cause());
	path->warned_of_shortage |= shortage;
}

int protocol_fault(const char *what)
{
	return fault(ECONNRESET, "the peer sent %s", what);
}
