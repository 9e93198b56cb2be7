/* SPDX-License-Identifier: BSD-3-Clause */
/* Sends an operation on its way: picks its route, and cuts it into requests or moves. Any step may have to wait. */
#include "origin/direct.h"
#include "origin/route.h"

#define STREAMED_ABOVE (16 * KIB) /* The owner can start on a stream before all of it has come. */
#define FENCED_SERVED_MAX (4 * KIB)

static bool announces(const struct operation *operation)
{
	return operation->signals || operation->notice_length;
}

static void drop_announcement(struct link *link, struct operation *operation)
{
	link->credits += operation->notice_length != 0;
	operation->signals = false;
	operation->signal_add = 0;
	operation->notice_length = 0;
}

void link_abandon(struct link *link, struct operation *operation, int status)
{
	drop_announcement(link, operation);
	operation_fail(link, operation, status);
}

static bool send_forgiveness(struct link *link)
{
	struct request request = {
		.action = ACTION_FORGIVE, .offset = link->forgiven_requests, .width = link->forgiven_moves};
	if (!channel_reserve(link->channel, sizeof(request)))
		return false;
	channel_append(link->channel, &request, sizeof(request));
	link->forgive_due = false;
	return true;
}

/* With the operation's signal and notice, if this is the last of it. */
static bool send_request(struct link *link, struct operation *operation, const struct tile *piece, size_t skipped,
			 bool streamed)
{
	struct channel *channel = link->channel;
	size_t bytes = tile_bytes(piece);
	bool last = !streamed && operation->issued + bytes == tile_bytes(&operation->tile);
	struct request request =
		request_for(operation->remote, piece->action, operation->offset + skipped, piece->width);
	request.type = piece->type;
	request.notice_last = last && operation->notice_length ? (uint8_t)(operation->notice_length - 1) : 0;
	request.flags = (streamed ? REQUEST_STREAM : 0) | (piece->rows > 1 ? REQUEST_ROWS : 0) |
			(last && operation->signals ? REQUEST_SIGNAL : 0) |
			(last && operation->notice_length ? REQUEST_NOTICE : 0) |
			(piece->previous ? REQUEST_FETCH : 0) | (operation->end_request ? REQUEST_CONTINUES : 0) |
			(operation->cookie ? REQUEST_COOKIE : 0);
	size_t operands = streamed || !bytes ? 0 : action_operands(piece->action);
	if (!channel_reserve(channel, sizeof(request) + request_extras_size(&request) + operands * bytes))
		return false;
	request_write(channel->out, request);
	channel->out += sizeof(request);
	if (request.flags & REQUEST_ROWS)
		channel_append(channel, &(struct request_rows){piece->rows, piece->remote_stride},
			       sizeof(struct request_rows));
	if (request.flags & REQUEST_SIGNAL)
		channel_append(channel, &operation->signal_add, sizeof(operation->signal_add));
	if (request.flags & REQUEST_NOTICE)
		channel_append(channel, operation->notice, operation->notice_length);
	if (operands > 0)
		channel_append_rows(channel, piece->local, piece->local_stride, piece->width, piece->rows);
	if (operands > 1)
		channel_append_rows(channel, piece->expected, piece->local_stride, piece->width, piece->rows);

	operation->end_request = ++link->requests;
	if (piece->previous || !action_has_source(piece->action))
		link->answer_expected = link->requests;
	if (streamed && piece->action == P2PRMA_PUT)
		operation->streaming = bytes;
	else
		operation->issued += bytes;
	if (last) {
		operation->signals = false;
		operation->notice_length = 0;
	}
	return true;
}

static bool send_data(struct link *link, struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	size_t limit = piece_limit(link->channel->chunk, tile->action), skipped;
	bool streamed = !action_is_atomic(tile->action) && tile->width > MIN(limit, STREAMED_ABOVE);
	if (streamed)
		limit = MIN(tile->width, STREAM_MAX);
	while (operation->issued < tile_bytes(tile)) {
		struct tile piece = tile_piece(tile, operation->issued, limit, &skipped);
		if (!operation->streaming) {
			if (!send_request(link, operation, &piece, skipped, streamed))
				return false;
			continue;
		}
		size_t written = channel_write(link->channel, piece.local, operation->streaming, true);
		if (!written)
			return false;
		operation->streaming -= written;
		operation->issued += written;
	}
	return true;
}

/* Whole tiles go as streams, so that the GPU at either end copies many rows at once. */
static bool send_staged(struct link *link, struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	struct stage **stage = &link->sending_stage;
	int status = 0;
	if (tile->gpu && tile->action == P2PRMA_PUT && !*stage && !operation->status &&
	    (status = stage_open(tile, stage)))
		link_abandon(link, operation, status);
	while (operation->streaming || (operation->issued < tile_bytes(tile) && !operation->status)) {
		size_t skipped, length = operation->streaming;
		if (!length) {
			struct tile piece = tile_piece(tile, operation->issued, STREAM_MAX, &skipped);
			if (!send_request(link, operation, &piece, skipped, true))
				return false;
			continue;
		}
		/* After a GPU's failure, the owner is still owed the rest of the request. */
		bool readable = *stage || !tile->gpu;
		char *bytes = readable ? tile_window(tile, *stage, operation->issued, &length) : NULL;
		if (readable && !bytes)
			link_abandon(link, operation, stage_close(stage, false));
		size_t written = channel_write(link->channel, bytes, MIN(length, operation->streaming), false);
		if (!written)
			return false;
		operation->streaming -= written;
		operation->issued += written;
	}
	stage_close(stage, false);
	operation->issued = tile_bytes(tile);
	return true;
}

static bool move_data(struct link *link, struct operation *operation)
{
	struct channel *channel = link->channel;
	const struct tile *tile = &operation->tile;
	link->request_after_moves = operation->request_after_moves = link->requests;
	while (operation->issued < tile_bytes(tile) && !operation->status) {
		size_t skipped;
		struct tile row = tile_piece(tile, operation->issued, tile->width, &skipped);
		size_t taken = channel->ops->move(channel, &operation->remote->target, operation->offset + skipped,
						  row.local, row.width, tile->action == P2PRMA_GET);
		if (!taken)
			return false;
		operation->issued += taken;
		operation->end_move = channel->moves_posted;
	}
	operation->issued = tile_bytes(tile);
	return true;
}

static bool involves_gpu(const struct operation *operation)
{
	return unlikely(operation->tile.gpu || ((operation->remote->flags & HANDLE_GPU) && operation->tile.width));
}

static enum route route_by_stream(const struct operation *operation)
{
	return involves_gpu(operation) ? ROUTE_STAGED : ROUTE_SERVED;
}

/* Leaves it to be served if the kernel refuses. */
static void run_direct(struct link *link, struct operation *operation)
{
	p2prma_remote *remote = operation->remote;
	char *base = NULL;
	if (operation->route == ROUTE_MAPPED)
		base = unlikely(remote->ticket) ? link_borrow(link, remote, operation->tile.gpu)
						: remote->head.mapped_base;
	if (!base && involves_gpu(operation)) {
		operation->route = ROUTE_STAGED;
		return;
	}
	/* A signal must not overtake what is still being served. */
	bool signals_here = !operation->notice_length && link->acknowledged == link->requests;
	int status = direct_run(link->hazard, remote, operation->offset, &operation->tile, base,
				signals_here ? operation->signal_add : 0);
	if (status == -EAGAIN) {
		operation->route = ROUTE_SERVED;
		return;
	}
	if (status)
		operation_fail(link, operation, status);
	if (status || signals_here)
		drop_announcement(link, operation);
	operation->issued = tile_bytes(&operation->tile);
}

static enum route choose(struct link *link, const struct operation *operation)
{
	const struct tile *tile = &operation->tile;
	p2prma_remote *remote = operation->remote;
	if (link->hazard && (remote->flags & HANDLE_SHARED) && remote_attach(remote) &&
	    direct_maps(remote, operation->offset, operation->extent))
		return ROUTE_MAPPED;
	if (involves_gpu(operation))
		return tile->gpu && link->hazard && remote_attach(remote) && remote->ticket_slot ? ROUTE_MAPPED
												 : ROUTE_STAGED;
	enum route route = route_choose(link, remote, tile->action, tile->width, tile->rows, announces(operation));
	if (route != ROUTE_MOVED || !link->hazard)
		return route;
	/* An owner that sleeps until this region's signal comes has a core to spare, though it has stopped polling. */
	bool served = !remote_attach(remote) ||
		      (tile_bytes(tile) >= SHM_WAKE_MIN && load_relaxed(&remote->slot->waitpoint.sleepers));
	return served ? ROUTE_SERVED : route;
}

/* False: a fence holds it back. */
static bool begin(struct link *link, struct operation *operation)
{
	size_t bytes = tile_bytes(&operation->tile);
	operation->route = choose(link, operation);
	/* The stream keeps order by itself, but is too slow for a large transfer. */
	if (operation->route < ROUTE_SERVED && link->retired < operation->after) {
		if (bytes > FENCED_SERVED_MAX)
			return false;
		operation->route = route_by_stream(operation);
	}
	operation->begun = true;
	if (operation->route < ROUTE_SERVED && link->hazard) {
		link->burst = link_burst(link) + (operation->route == ROUTE_MOVED && bytes < SHM_MOVE_MIN);
		link->burst_waits = load_relaxed(&link->queue->waits);
		run_direct(link, operation);
	}
	traffic_add(&link->queue->counters.traffic[link->path][operation->route], 1, bytes);
	return true;
}

bool link_issue(struct link *link, struct operation *operation)
{
	if (unlikely(link->failures > operation->failures_known) && announces(operation)) {
		link_abandon(link, operation, refusal_fault(REFUSED_CANCELED));
		if (!operation->begun)
			return true;
	}
	if (!operation->begun && ((unlikely(link->forgive_due) && !send_forgiveness(link)) || !begin(link, operation)))
		return false;
	bool served = operation->route == ROUTE_SERVED;
	if (operation->issued < tile_bytes(&operation->tile) &&
	    !(served				 ? send_data
	      : operation->route == ROUTE_STAGED ? send_staged
						 : move_data)(link, operation))
		return false;
	/* An empty request carries what is left to announce, or probes the region. */
	if (announces(operation) || (served && !operation->end_request))
		return send_request(link, operation, &(struct tile){.action = P2PRMA_PUT, .rows = 1}, 0, false);
	return true;
}

/* The owner's word on a request also covers the moves before it, so at most one of the two is asked for. */
static bool ask_for_ends(struct link *link)
{
	struct channel *channel = link->channel;
	if (link->answer_expected < link->requests) {
		if (!channel_reserve(channel, 1))
			return false;
		channel_append(channel, &(uint8_t){ACTION_SYNC}, 1);
		link->answer_expected = link->requests;
	}
	return channel->moves_done >= channel->moves_posted || link->requests > link->request_after_moves ||
	       channel->ops->confirm(channel);
}

bool link_push(struct link *link)
{
	bool worked = false;
	for (struct operation *operation; (operation = link->unissued);) {
		size_t before = operation->issued;
		bool issued = link_issue(link, operation);
		worked |= issued || operation->issued != before;
		if (!issued)
			break;
		link->unissued = operation->next;
		operation_unkeep(link->queue, operation);
	}
	link->push_soon = false;
	bool in_payload = link->unissued && link->unissued->streaming;
	bool asked = link->retired >= link->settle || (!in_payload && ask_for_ends(link));
	link->push_due = !link->channel->ops->send(link->channel) || !asked || link->unissued;
	return worked;
}
