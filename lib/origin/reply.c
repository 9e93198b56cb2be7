/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/reply.h"

#include "origin/failure.h"
#include "origin/list.h"

/* What its replies fill. */
static const struct tile *incoming(const struct transfer *transfer)
{
	return transfer->list ? &transfer->list->incoming : &transfer->operation.tile;
}

/* Once one piece has all its bytes, finds the next that was served. */
static void await_next_piece(struct transfer *transfer)
{
	struct list *list = transfer->list;
	struct list_cursor *at = &list->receiving;
	if (transfer->received < list->incoming.width)
		return;
	for (; at->piece < list->sending.piece;) {
		struct tile tile = list_tile(*at, list->action, list->type);
		bool replied = list_has_reply(list, at->piece);
		list_advance(at, &tile);
		if (replied) {
			tile.gpu = list_gpu(list, &tile);
			list->incoming = tile;
			transfer->received = 0;
			return;
		}
	}
}

/* Replies come in order, so the search never goes back. nullptr: the request has no entry. */
static always_inline_ struct pending *find_request(struct link *link, uint64_t request)
{
	for (; link->answering < link->appended; link->answering++) {
		struct pending *pending = pending_at(link, link->answering);
		const struct transfer *transfer = pending->transfer;
		if (pending->end.requests <= request)
			continue;
		bool has = transfer ? transfer->start.requests <= request && request < transfer->end.requests
				    : request + 1 == pending->end.requests;
		return likely(has) ? pending : nullptr;
	}
	return nullptr;
}

/* Each reply has a stage of its own, so none is left open by an operation that fails between two. */
static ssize_t receive_staged(struct link *link, struct pending *pending)
{
	struct stage **stage = &link->receiving_stage;
	size_t skipped, length = link->receive_left;
	int status = 0;
	if (!*stage && !pending->status) {
		struct tile piece =
			tile_piece(incoming(pending->transfer), pending->transfer->received, STREAM_MAX, &skipped);
		if (tile_bytes(&piece) != length)
			return protocol_fault("a reply of the wrong length");
		link->staged_bytes = length;
		status = stage_open(&piece, stage);
	}
	char *to = *stage ? stage_window(*stage, link->staged_bytes - link->receive_left, &length) : nullptr;
	ssize_t got = channel_read(link->channel, to, length);
	if (!to || got == (ssize_t)link->receive_left)
		status = status ?: stage_close(stage, true);
	if (status)
		operation_fail(link, pending, status);
	return got;
}

static ssize_t receive_for_transfer(struct link *link, const struct transfer *transfer)
{
	const struct tile *tile = incoming(transfer);
	struct channel *channel = link->channel;
	if (tile->previous)
		return channel_read(channel, tile->previous + transfer->received, link->receive_left);
	size_t length, rows = MIN(link->receive_left, channel_input(channel)) / tile->width;
	char *to = tile_local_run(tile, transfer->received, &length);
	if (rows < 2 || length < tile->width)
		return channel_read(channel, to, MIN(length, link->receive_left));
	copy_rows(to, tile->local_stride, channel->in, tile->width, tile->width, rows);
	channel->in += rows * tile->width;
	return (ssize_t)(rows * tile->width);
}

/* Takes some of the bytes that follow a reply, and returns how many. */
static ssize_t receive_data(struct link *link)
{
	struct pending *pending = pending_at(link, link->answering);
	struct transfer *transfer = pending->transfer;
	size_t left = link->receive_left;
	ssize_t got = !transfer ? channel_read(link->channel, pending->destination + pending->length - left, left)
		      : incoming(transfer)->gpu ? receive_staged(link, pending)
						: receive_for_transfer(link, transfer);
	if (got <= 0)
		return got;
	if (transfer)
		transfer->received += (size_t)got;
	link->receive_left -= (size_t)got;
	link->acknowledged += !link->receive_left && link->receiving_last;
	link->answering += !link->receive_left && link->receiving_last && !transfer;
	return got;
}

static always_inline_ bool takes_data(const struct pending *pending, size_t length)
{
	if (likely(!pending->transfer))
		return length == pending->length && (pending->destination || !length);
	if (pending->transfer->list)
		await_next_piece(pending->transfer);
	const struct tile *tile = incoming(pending->transfer);
	return (!action_has_source(tile->action) || tile->previous) &&
	       length <= tile_bytes(tile) - pending->transfer->received;
}

static always_inline_ bool take_whole_reply(const char **in, const char *end, uint64_t request, char *destination,
					    size_t length)
{
	if ((size_t)(end - *in) < REPLY_SIZE + length || wire_read(*in) != reply_word(REPLY_DATA, length, request))
		return false;
	copy_bytes(destination, *in + REPLY_SIZE, length);
	*in += REPLY_SIZE + length;
	return true;
}

/* A run of a list's gets has consecutive requests. */
static const char *take_whole_pieces(struct link *link, const struct transfer *transfer, const char *in,
				     const char *end)
{
	struct list *list = transfer->list;
	uint64_t request = link->acknowledged;
	if (list->action != P2PRMA_GET || list->gpu || list->gpu_owner || transfer->received < list->incoming.width ||
	    request < transfer->start.requests)
		return in;
	const p2prma_piece *piece = list->receiving.piece, *sent = list->sending.piece;
	for (size_t size = type_size(list->type);
	     piece < sent && request < transfer->end.requests && list_has_reply(list, piece) &&
	     take_whole_reply(&in, end, request, piece->local, piece->count * size);
	     piece++, request++)
		list_prefetch(piece, sent, nullptr, false);
	list->receiving.piece = piece;
	link->acknowledged = request;
	return in;
}

/* Takes the replies at the front that each hold all that the next entry waits for, as most do. Returns their size. */
static ssize_t take_whole_replies(struct link *link, struct channel *channel)
{
	const char *in = channel->in, *start = in, *end = channel->in_end;
	uint64_t number = link->answering, acknowledged = link->acknowledged;
	const struct transfer *transfer = nullptr;
	for (; number < link->appended; number++) {
		const struct pending *pending = pending_at(link, number);
		uint64_t request = pending->end.requests - 1;
		if (!pending->destination || request < acknowledged ||
		    !take_whole_reply(&in, end, request, pending->destination, pending->length)) {
			transfer = pending->status ? nullptr : pending->transfer;
			break;
		}
		acknowledged = request + 1;
	}
	link->answering = number;
	link->acknowledged = acknowledged;
	channel->in = transfer && transfer->list ? take_whole_pieces(link, transfer, in, end) : in;
	return channel->in - start;
}

/* Returns its size, or a fault. */
static always_inline_ ssize_t take_reply(struct link *link, struct channel *channel)
{
	uint64_t word = wire_read(channel->in);
	channel->in += REPLY_SIZE;
	enum reply_kind kind = word & 7;
	size_t value = (uint32_t)word >> 3;
	if (unlikely(kind == REPLY_CREDIT)) {
		link->credits += (unsigned)value;
		return REPLY_SIZE;
	}
	uint64_t request = link->acknowledged + (uint32_t)((word >> 32) - link->acknowledged);
	if (unlikely(request + (kind != REPLY_DONE) > link->requests))
		return protocol_fault("a reply to no request");
	link->acknowledged = request;
	if (kind == REPLY_DONE)
		return REPLY_SIZE;
	struct pending *pending = find_request(link, request);
	if (unlikely(kind == REPLY_FAILED) && value && value < REFUSAL_COUNT) {
		link->acknowledged++;
		operation_fail(link, pending, refusal_fault(value));
		return REPLY_SIZE;
	}
	if (unlikely(kind > REPLY_STREAM || !pending || !takes_data(pending, value)))
		return protocol_fault("a reply that fits no request");
	link->acknowledged += !value && kind == REPLY_DATA;
	link->receive_left = value;
	link->receiving_last = kind == REPLY_DATA;
	return REPLY_SIZE;
}

int link_receive(struct link *link)
{
	struct channel *channel = link->channel;
	ssize_t budget = STEP_BYTES, got;
	link->answering = MAX(link->answering, link->retired);
	do {
		got = unlikely(link->receive_left) ? receive_data(link)
						   : channel_gather(channel, REPLY_SIZE) ?: take_whole_replies(link, channel) ?: take_reply(link, channel);
	} while (got > 0 && (budget -= got) > 0 && (channel_has_input(channel) || link->receive_left));
	return got < 0 && got != -EAGAIN ? (int)got : budget != (ssize_t)STEP_BYTES;
}
