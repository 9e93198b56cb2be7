/* SPDX-License-Identifier: BSD-3-Clause */
/* Reads an owner's replies. They may write only where an operation asked for data. */
#include "origin/queue.h"

#define BUDGET ((ssize_t)MIB)

static struct operation *find_request(struct operation *operation, uint64_t number)
{
	while (operation && operation->end_request <= number)
		operation = operation->next;
	return operation;
}

/* Where the operation's next bytes go, and how many fit there in one run. */
static always_inline_ char *destination(const struct operation *operation, size_t *room)
{
	const struct tile *tile = &operation->tile;
	size_t done = operation->received;
	if (operation->kind == RECORD_GETS) {
		*room = tile->width - done % tile->width;
		return operation->destinations[done / tile->width] + done % tile->width;
	}
	if (!tile->previous)
		return tile_local_run(tile, done, room);
	*room = tile_bytes(tile) - done;
	return tile->previous + done;
}

/* Each reply has a stage of its own, so none is left open by an operation that fails between two. */
static never_inline ssize_t receive_staged(struct link *link)
{
	struct operation *operation = link->receiving;
	struct stage **stage = &link->receiving_stage;
	size_t skipped, length = link->receive_left;
	int status = 0;
	if (!*stage && !operation->status) {
		struct tile piece = tile_piece(&operation->tile, operation->received, STREAM_MAX, &skipped);
		if (tile_bytes(&piece) != length)
			return protocol_fault("a reply of the wrong length");
		link->staged_bytes = length;
		status = stage_open(&piece, stage);
	}
	char *to = *stage ? stage_window(*stage, link->staged_bytes - link->receive_left, &length) : NULL;
	ssize_t got = channel_read(link->channel, to, length);
	if (got > 0) {
		operation->received += (size_t)got;
		link->receive_left -= (size_t)got;
	}
	if (!to || !link->receive_left)
		status = status ?: stage_close(stage, true);
	if (status)
		operation_fail(link, operation, status);
	return got;
}

/* Takes the whole rows of a get that have arrived, if it is at the start of one, and returns their size. */
static size_t receive_rows(struct link *link)
{
	const struct operation *operation = link->receiving;
	const struct tile *tile = &operation->tile;
	if (operation->kind != RECORD_SINGLE || tile->previous || operation->received % tile->width)
		return 0;
	size_t rows = MIN(link->receive_left, channel_input(link->channel)) / tile->width, room;
	copy_rows(destination(operation, &room), tile->local_stride, link->channel->in, tile->width, tile->width, rows);
	return rows * tile->width;
}

static always_inline_ ssize_t receive_data(struct link *link)
{
	if (unlikely(link->receiving->route == ROUTE_STAGED) && link->receiving->tile.gpu)
		return receive_staged(link);
	struct channel *channel = link->channel;
	size_t length;
	char *to = destination(link->receiving, &length);
	length = MIN(length, link->receive_left);
	ssize_t got;
	if (likely(length <= channel_input(channel))) {
		size_t rows_size = length < link->receive_left ? receive_rows(link) : 0;
		if (!rows_size)
			copy_bytes(to, channel->in, length);
		got = (ssize_t)(rows_size ?: length);
		channel->in += got;
	} else if ((got = channel_read(channel, to, length)) < 0) {
		return got;
	}
	link->receiving->received += (size_t)got;
	link->receive_left -= (size_t)got;
	return got;
}

/* Which of a RECORD_GETS a request is. */
static size_t row_of(const struct operation *operation, uint64_t number)
{
	return number - (operation->end_request - operation->tile.rows);
}

static bool prepare_for_data(struct operation *operation, uint64_t number, size_t length)
{
	const struct tile *tile = &operation->tile;
	if (operation->kind == RECORD_GETS) {
		operation->received = row_of(operation, number) * tile->width;
		return row_of(operation, number) < tile->rows && length == tile->width;
	}
	return operation->kind == RECORD_SINGLE && (tile->action == P2PRMA_GET || tile->previous) &&
	       length <= tile_bytes(tile) - operation->received;
}

static uint64_t full_number(const struct link *link, uint32_t low_half)
{
	return link->acknowledged + (uint32_t)(low_half - link->acknowledged);
}

/* `cursor` is no later than the operation that the reply is about. */
static always_inline_ int take_reply(struct link *link, struct reply reply, struct operation **cursor)
{
	enum reply_kind kind = reply.kind_and_value & 3;
	size_t value = reply.kind_and_value >> 2;
	if (kind == REPLY_CREDIT) {
		link->credits += (unsigned)value;
		return 0;
	}
	uint64_t number = full_number(link, reply.request);
	if (number + (kind != REPLY_DONE) > link->requests)
		return protocol_fault("a reply to no request");
	link->acknowledged = number + (kind == REPLY_FAILED);
	if (kind == REPLY_DONE)
		return 0;
	struct operation *operation = *cursor = find_request(*cursor, number);
	if (operation && kind == REPLY_DATA && prepare_for_data(operation, number, value)) {
		link->receiving = operation;
		link->receive_left = value;
	} else if (operation && kind == REPLY_FAILED && value && value < REFUSAL_COUNT) {
		operation_fail(link, operation, refusal_fault(value));
	} else {
		return protocol_fault("a reply that fits no request");
	}
	return 0;
}

/* Takes the replies at the front that each hold all of a short get, for one record, and returns their size. */
static size_t receive_gets(struct link *link, struct reply reply, struct operation **cursor)
{
	uint64_t first = full_number(link, reply.request), number = first;
	struct operation *operation = (reply.kind_and_value & 3) == REPLY_DATA ? find_request(*cursor, first) : NULL;
	if (!operation || operation->kind != RECORD_GETS)
		return 0;
	struct channel *channel = link->channel;
	const char *in = channel->in, *in_end = channel->in_end;
	size_t width = operation->tile.width, size = sizeof(reply) + width, rows = operation->tile.rows;
	for (size_t row = row_of(operation, first); row < rows && (size_t)(in_end - in) >= size; row++, number++) {
		if (*(const wire_word *)in != reply_word(REPLY_DATA, width, number))
			break;
		copy_bytes(operation->destinations[row], in + sizeof(reply), width);
		in += size;
	}
	if (number == first)
		return 0;
	*cursor = operation;
	link->acknowledged = number - 1; /* The last may yet fail. */
	channel->in = in;
	return (number - first) * size;
}

int link_receive(struct link *link)
{
	struct channel *channel = link->channel;
	struct operation *cursor = link->first;
	ssize_t budget = BUDGET, got;
	do {
		struct reply reply;
		if (link->receive_left) {
			got = receive_data(link);
			continue;
		}
		got = likely(channel_input(channel) >= sizeof(reply)) ? 0
								      : channel->ops->receive(channel, sizeof(reply));
		if (got)
			break;
		memcpy(&reply, channel->in, sizeof(reply));
		if ((got = (ssize_t)receive_gets(link, reply, &cursor)))
			continue;
		channel->in += sizeof(reply);
		got = take_reply(link, reply, &cursor) ?: (int)sizeof(reply);
	} while (got > 0 && (budget -= got) > 0 && (channel_input(channel) || link->receive_left));
	return got < 0 && got != -EAGAIN ? (int)got : budget != BUDGET;
}

bool link_move_failed(struct channel *channel, uint64_t move)
{
	struct link *link = container_of(channel->source, struct link, source);
	struct operation *operation = link->first;
	while (operation && operation->end_move <= move)
		operation = operation->next;
	if (!operation || (operation->status && operation->kind == RECORD_SINGLE))
		return false;
	operation_fail(link, operation, refusal_fault(REFUSED_STALE));
	return !operation->cookie;
}
