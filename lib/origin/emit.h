/* SPDX-License-Identifier: BSD-3-Clause */
/* The pipeline's third step: gives an operation, or a piece of one, to the link's channel. */
#pragma once

#include "origin/link.h"
#include "progress/wait.h"

/* The owner can start on a stream before all of it has come. */
constexpr size_t RECORD_DATA_MAX = 16 * KIB;
constexpr size_t HEADER_AHEAD_MIN = 2 * KIB; /* A shorter copy is over before its header has crossed. */

/* The flags that depend on what the link has sent before. */
static always_inline_ unsigned link_flags(const struct link *link, const struct target *target)
{
	return (link->key != target->key || link->slot != target->slot ? REQUEST_REGION : 0) |
	       (link->flush_likely ? REQUEST_ANSWER : 0);
}

/* The header for a piece of an operation. `last` adds the signal and the notice, and asks for a cookie's answer. */
static always_inline_ struct request request_for(const struct operation *operation, const struct tile *piece,
						 size_t offset, bool last, unsigned extra_flags)
{
	/* After a large signalling put, the caller is likely to want its source back. */
	bool answered = operation->cookie || (operation->signals && tile_bytes(piece) > P2PRMA_COPY_MAX);
	unsigned flags = extra_flags | (piece->rows > 1 ? REQUEST_ROWS : 0) |
			 (last && operation->signals ? REQUEST_SIGNAL : 0) | (piece->previous ? REQUEST_FETCH : 0) |
			 (operation->cookie ? REQUEST_COOKIE : 0) | (last && answered ? REQUEST_ANSWER : 0);
	return (struct request){
		.action = piece->action,
		.flags = (uint8_t)flags,
		.type_and_notice = (uint16_t)((action_is_atomic(piece->action) ? piece->type : 0) |
					      (last ? operation->notice_length << 3 : 0)),
		.width = (uint32_t)piece->width,
		.offset = offset,
	};
}

static always_inline_ size_t record_size(struct request request, const struct tile *piece)
{
	size_t operands = request.flags & REQUEST_STREAM ? 0 : action_operands(piece->action);
	return request_head_size(request) + operands * tile_bytes(piece);
}

/* Writes a record into reserved room. */
static always_inline_ void emit_request(struct link *link, const struct operation *operation, const struct tile *piece,
					struct request request)
{
	struct channel *channel = link->channel;
	char *out = channel->out;
	channel->out = out + record_size(request, piece);
	channel_prefetch(channel);
	if (piece->action == P2PRMA_GET && piece->width > COPY_INLINE_MAX && !piece->gpu && link_starts_burst(link))
		prefetch_when_idle(piece->local, piece->width);
	link->requests++;
	if (request_fetches(request) || (request.flags & REQUEST_ANSWER))
		link->asked.requests = link->requests;
	request_write(out, request);
	out += sizeof(request);
	if (unlikely(request.flags & REQUEST_REGION)) {
		const struct target *target = &operation->remote->target;
		*(struct request_region *)out =
			(struct request_region){link->key = target->key, link->slot = target->slot};
		out += sizeof(struct request_region);
	}
	if (request.flags & REQUEST_ROWS)
		out = mempcpy(out, &(struct request_rows){piece->rows, piece->remote_stride},
			      sizeof(struct request_rows));
	if (request.flags & REQUEST_SIGNAL)
		out = mempcpy(out, &(uint64_t){operation->signal_add}, sizeof(uint64_t));
	if (request_notice_length(request))
		copy_bytes(out, operation->notice, operation->notice_length);
	out += request_notice_length(request);
	if ((request.flags & REQUEST_STREAM) || !action_has_source(piece->action))
		return;
	channel_pack(channel, out, piece->local, piece->local_stride, piece->width, piece->rows);
	if (piece->action == P2PRMA_COMPARE_SWAP)
		channel_pack(channel, out + tile_bytes(piece), piece->expected, piece->local_stride, piece->width,
			     piece->rows);
}

/* A request with no number. False: the channel has no room. */
static inline bool emit_control(struct link *link, struct request request)
{
	if (!channel_reserve(link->channel, sizeof(request)))
		return false;
	request_write(link->channel->out, request);
	link->channel->out += sizeof(request);
	link->syncs++;
	return true;
}

/* Whether a record with so many bytes of a tile has room for the operation's notice too. */
static always_inline_ bool notice_fits(const struct link *link, const struct operation *operation, size_t bytes)
{
	return operation->notice_length <= NOTICE_UNIT ||
	       bytes + operation->notice_length <= piece_limit(link->channel->chunk, operation->tile.action);
}

/* Whether a served operation can be one record, whose reply needs no more than a pending entry. */
static always_inline_ bool is_one_record(const struct link *link, const struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	size_t bytes = tile_bytes(tile);
	return (tile->rows == 1 || tile->action != P2PRMA_GET) && notice_fits(link, operation, bytes) &&
	       (bytes <= P2PRMA_COPY_MAX ||
		bytes <= MIN(RECORD_DATA_MAX, piece_limit(link->channel->chunk, tile->action)));
}

static always_inline_ bool needs_entry(const struct operation *operation)
{
	return operation->cookie || operation->tile.previous || !action_has_source(operation->tile.action);
}

/* Before an operation that is a single request or move, once the link is known to have room for it. */
static always_inline_ void track(struct link *link, const struct operation *operation, enum route route,
				 struct mark end)
{
	const struct tile *tile = &operation->tile;
	link->credits -= notice_credits(operation->notice_length);
	if (operation->cookie) /* Entries retire in order. */
		link->awaited = later_mark(link->awaited, later_mark(link->transfers_end, end));
	if (needs_entry(operation)) {
		/* Field by field, as GCC would first clear a literal with a string store. */
		struct pending *pending = pending_at(link, link->appended++);
		pending->end = end;
		pending->cookie = operation->cookie;
		pending->transfer = nullptr;
		pending->destination = route == ROUTE_MOVED	    ? nullptr
				       : tile->action == P2PRMA_GET ? tile->local
								    : tile->previous;
		pending->length = (uint32_t)tile_bytes(tile);
		pending->status = 0;
		pending->message = nullptr;
	} else if (route == ROUTE_MOVED) {
		link->untracked.moves = end.moves;
	} else {
		link->untracked.requests = end.requests;
	}
}

/* A burst's first put may find the owner idle. As a stream, it has it prefetch the destination during the copy here. */
static always_inline_ bool header_goes_ahead(const struct link *link, const struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	return tile->action == P2PRMA_PUT && tile->rows == 1 && tile->width >= HEADER_AHEAD_MIN &&
	       operation->notice_length <= NOTICE_UNIT && link->channel->ops->publish && link_starts_burst(link);
}

/* An operation that is_one_record. False: the channel has no room. */
static always_inline_ bool emit_record(struct link *link, const struct operation *operation, unsigned extra_flags,
				       bool may_reserve)
{
	struct channel *channel = link->channel;
	const struct tile *tile = &operation->tile;
	struct request request = request_for(operation, tile, operation->offset, true, extra_flags);
	size_t size = record_size(request, tile);
	if (unlikely(channel_room(channel) < size) && !(may_reserve && channel_reserve(channel, size)))
		return false;
	traffic_add(&link->counters.traffic[link->path][ROUTE_SERVED], 1, tile_bytes(tile));
	track(link, operation, ROUTE_SERVED, (struct mark){.requests = link->requests + 1});
	bool ahead = may_reserve && header_goes_ahead(link, operation);
	request.flags |= ahead ? REQUEST_STREAM : 0;
	emit_request(link, operation, tile, request);
	if (ahead) {
		channel->ops->publish(channel);
		channel_pack(channel, channel->out, tile->local, tile->width, tile->width, 1);
		channel->out += tile->width;
	}
	return true;
}

/* A plain put of 1 to COPY_INLINE_MAX bytes, to the region with the channel's `small_write_key`. */
static always_inline_ void emit_small_write(struct link *link, const struct operation *operation)
{
	struct channel *channel = link->channel;
	uint64_t end = link->last_write.moves = ++channel->moves_posted;
	traffic_add(&link->counters.traffic[PATH_VERBS][ROUTE_MOVED], 1, operation->tile.width);
	track(link, operation, ROUTE_MOVED, (struct mark){.moves = end});
	channel->ops->write_small(channel, &operation->remote->target, operation->offset, operation->tile.local,
				  operation->tile.width);
}

/* An operation that the NIC can take as one move. False: it is more than that, or has to wait. */
static always_inline_ bool emit_move(struct link *link, const struct operation *operation)
{
	struct channel *channel = link->channel;
	const struct tile *tile = &operation->tile;
	bool get = tile->action == P2PRMA_GET;
	channel->operation_start = channel->moves_posted;
	if (announces(operation) || tile->rows > 1 || tile->width > WHOLE_MOVE_MAX ||
	    !link_has_reached(link, link->fence) ||
	    channel->ops->move(channel, &operation->remote->target, operation->offset, tile->local, tile->width, get) <=
		    0)
		return false;
	traffic_add(&link->counters.traffic[PATH_VERBS][ROUTE_MOVED], 1, tile->width);
	track(link, operation, ROUTE_MOVED, (struct mark){.moves = channel->moves_posted});
	if (get) /* It may have to be copied out of a bounce buffer. */
		link->awaited.moves = channel->moves_posted;
	else
		link->last_write = (struct mark){link->requests, channel->moves_posted};
	return true;
}
