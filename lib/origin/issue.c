/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/issue.h"

#include "origin/emit.h"
#include "origin/failure.h"
#include "origin/gpu_mapping.h"
#include "origin/list.h"
#include "origin/route.h"

#include <stdlib.h>

constexpr size_t FENCED_SERVED_MAX = 4 * KIB;

static int keep_source(struct tile *tile, char *copy)
{
	struct tile packing = *tile;
	packing.remote_stride = tile->width;
	int status = tile->gpu ? gpu_apply(&packing, copy) : 0;
	if (!tile->gpu)
		copy_rows(copy, tile->width, tile->local, tile->local_stride, tile->width, tile->rows);
	if (tile->expected) {
		copy_rows(copy + tile_bytes(tile), tile->width, tile->expected, tile->local_stride, tile->width,
			  tile->rows);
		tile->expected = copy + tile_bytes(tile);
	}
	tile->gpu = nullptr;
	tile->local = copy;
	tile->local_stride = tile->width;
	return status;
}

static struct list *keep_list(const struct list *list, void *copy)
{
	struct list *kept = memset(copy, 0, sizeof(*list) + list_bits_size(list));
	memcpy(kept, list, offsetof(struct list, counted));
	kept->receiving = list->sending;
	kept->replied = (uint64_t *)(kept + 1);
	return kept;
}

int link_enqueue(struct link *link, const struct operation *operation, const struct list *list)
{
	size_t bytes = tile_bytes(&operation->tile), notice_length = operation->notice_length;
	size_t kept = list			 ? sizeof(*list) + list_bits_size(list)
		      : bytes <= P2PRMA_COPY_MAX ? bytes * action_operands(operation->tile.action)
						 : 0;
	struct transfer *transfer = malloc(sizeof(*transfer) + kept + notice_length);
	if (!transfer)
		return fault(ENOMEM, "out of memory");
	*transfer = (struct transfer){
		.operation = *operation, .number = link->appended++, .failures_known = link->failures_reported};
	*pending_at(link, transfer->number) =
		(struct pending){.end = UNISSUED, .cookie = operation->cookie, .transfer = transfer};
	STAILQ_INSERT_TAIL(&link->backlog, transfer, in_backlog);
	link->last_in_backlog = transfer;
	link->credits -= notice_credits(notice_length);
	atomic_fetch_add(&operation->remote->holders, 1);
	if (notice_length)
		transfer->operation.notice = memcpy(transfer->copies + kept, operation->notice, notice_length);
	transfer->list = list ? keep_list(list, transfer->copies) : nullptr;
	int status = kept && !list ? keep_source(&transfer->operation.tile, transfer->copies) : 0;
	if (status)
		transfer_abandon(link, transfer, status);
	return 0;
}

void link_dequeue(struct link *link)
{
	struct transfer *transfer = STAILQ_FIRST(&link->backlog);
	STAILQ_REMOVE_HEAD(&link->backlog, in_backlog);
	remote_release(transfer->list ? transfer->list->remote : transfer->operation.remote);
}

static bool has_failed(const struct link *link, const struct transfer *transfer)
{
	return pending_at(link, transfer->number)->status;
}

static size_t bytes_left(const struct transfer *transfer)
{
	return tile_bytes(&transfer->operation.tile) - transfer->issued;
}

static bool has_more_pieces(const struct transfer *transfer)
{
	return transfer->list && !transfer->list->closed;
}

/* Whether so many bytes are all that it has left. */
static bool ends_with(const struct transfer *transfer, size_t bytes)
{
	return bytes == bytes_left(transfer) && !has_more_pieces(transfer);
}

/* The functions from here to issue_next each take one step, and return what it cost: 0 if it has to wait. */
static size_t send_request(struct link *link, struct transfer *transfer, const struct tile *piece, size_t skipped,
			   bool streamed)
{
	struct operation *operation = &transfer->operation;
	size_t bytes = tile_bytes(piece);
	/* A GPU may yet fail to give the bytes that the signal would vouch for. */
	bool last = ends_with(transfer, bytes) && !(piece->gpu && announces(operation)) &&
		    (streamed ? operation->notice_length <= NOTICE_UNIT : notice_fits(link, operation, bytes));
	struct request request = request_for(operation, piece, operation->offset + skipped, last,
					     link_flags(link, &operation->remote->target));
	/* The next signal can bypass the owner only once this one has been acknowledged. */
	bool could_go_directly = transfer->route < ROUTE_SERVED || link->path == PATH_VERBS;
	request.flags |= (streamed ? REQUEST_STREAM : 0) | (transfer->end.requests ? REQUEST_CONTINUES : 0) |
			 (last && operation->signals && could_go_directly ? REQUEST_ANSWER : 0);
	if (!channel_reserve(link->channel, record_size(request, piece)))
		return 0;
	emit_request(link, operation, piece, request);
	transfer->end.requests = link->requests;
	if (transfer->list && request_fetches(request))
		list_expect_reply(transfer->list, transfer->list->sending.piece - 1);
	if (streamed && piece->action == P2PRMA_PUT)
		transfer->streaming = bytes;
	else
		transfer->issued += bytes;
	if (last) {
		operation->signals = false;
		operation->notice_length = 0;
	}
	return record_size(request, piece);
}

static void note_moves(struct link *link, struct transfer *transfer, bool writes)
{
	transfer->end.moves = link->channel->moves_posted;
	if (writes)
		link->last_write = (struct mark){link->requests, link->channel->moves_posted};
}

/* Returns as the path's `signal` does. */
static int move_signal(struct link *link, struct transfer *transfer)
{
	struct operation *operation = &transfer->operation;
	bool has_data = transfer->end.moves && !(transfer->list && transfer->list->mixed);
	enum signal_basis basis = link->acknowledged != link->requests ? BEHIND_REQUESTS
				  : has_data			       ? BEHIND_DATA
								       : BEHIND_NOTHING;
	int status =
		link->channel->ops->signal(link->channel, &operation->remote->target, operation->signal_add, basis);
	if (status > 0) {
		operation->signals = false;
		note_moves(link, transfer, true);
	}
	return status;
}

/* A signal or notice that could not go with the data. */
static size_t send_announcement(struct link *link, struct transfer *transfer)
{
	struct operation *operation = &transfer->operation;
	struct channel *channel = link->channel;
	bool may_move = link->path == PATH_VERBS && transfer->route == ROUTE_MOVED && !operation->notice_length;
	int moved = may_move ? move_signal(link, transfer) : -EOPNOTSUPP;
	if (moved >= 0)
		return (size_t)moved;
	if (notice_fits(link, operation, 0))
		return send_request(link, transfer, &(struct tile){.action = P2PRMA_PUT, .rows = 1}, 0, false);
	if (!channel_reserve(channel, sizeof(struct request) + NOTICE_UNIT) ||
	    !emit_control(link, (struct request){ACTION_NOTICE_PART, .width = NOTICE_UNIT}))
		return 0;
	channel->out = mempcpy(channel->out, operation->notice, NOTICE_UNIT);
	operation->notice = (const char *)operation->notice + NOTICE_UNIT;
	operation->notice_length -= NOTICE_UNIT;
	transfer->notice_begun = true;
	return NOTICE_UNIT;
}

/* After a GPU's failure, the owner is still owed the rest of the request. */
static size_t send_stream(struct link *link, struct transfer *transfer, size_t budget)
{
	const struct tile *tile = &transfer->operation.tile;
	struct stage **stage = &link->sending_stage;
	size_t length = transfer->streaming;
	bool readable = *stage || !tile->gpu;
	char *bytes = readable ? tile_window(tile, *stage, transfer->issued, &length) : nullptr;
	if (readable && !bytes)
		transfer_abandon(link, transfer, stage_close(stage, false));
	size_t written = channel_write(link->channel, bytes, MIN(MIN(length, budget), transfer->streaming), !tile->gpu);
	link->posts_sent = MIN(link->posts_sent, link_posts(link) - !!written); /* Its request is unsent again. */
	transfer->streaming -= written;
	transfer->issued += written;
	return written;
}

static size_t send_piece(struct link *link, struct transfer *transfer)
{
	const struct tile *tile = &transfer->operation.tile;
	size_t limit = MIN(RECORD_DATA_MAX, piece_limit(link->channel->chunk, tile->action)), skipped;
	/* With a GPU at either end whole tiles go as streams, so that it copies many rows at once. */
	bool staged = transfer->route == ROUTE_STAGED;
	bool streamed = staged || (!action_is_atomic(tile->action) && tile->width > limit);
	if (streamed)
		limit = staged ? STREAM_MAX : MIN(tile->width, STREAM_MAX);
	int status = tile->gpu && tile->action == P2PRMA_PUT && !link->sending_stage
			     ? stage_open(tile, &link->sending_stage)
			     : 0;
	if (status) {
		transfer_abandon(link, transfer, status);
		return 1;
	}
	struct tile piece = tile_piece(tile, transfer->issued, limit, &skipped);
	return send_request(link, transfer, &piece, skipped, streamed);
}

static size_t move_row(struct link *link, struct transfer *transfer)
{
	const struct operation *operation = &transfer->operation;
	struct channel *channel = link->channel;
	bool get = operation->tile.action == P2PRMA_GET;
	size_t skipped;
	struct tile row = tile_piece(&operation->tile, transfer->issued, operation->tile.width, &skipped);
	channel->operation_start = transfer->start.moves;
	ssize_t taken = channel->ops->move(channel, &operation->remote->target, operation->offset + skipped, row.local,
					   row.width, get);
	if (taken < 0) {
		transfer->route = ROUTE_SERVED;
		transfer->issued = 0; /* Replies start at the beginning. */
		return 1;
	}
	transfer->issued += (size_t)taken;
	if (taken)
		note_moves(link, transfer, !get);
	return MIN((size_t)taken, RECORD_DATA_MAX); /* The NIC copies anything larger. */
}

/* Leaves the rest to the owner if the kernel, or the GPU, refuses. */
static size_t copy_piece(struct link *link, struct transfer *transfer, size_t budget)
{
	struct operation *operation = &transfer->operation;
	p2prma_remote *remote = operation->remote;
	char *base = transfer->route != ROUTE_MAPPED ? nullptr
		     : unlikely(remote->ipc)	     ? link_map_gpu_memory(link, remote, operation->tile.gpu)
						     : remote->mapped_base;
	size_t skipped, limit = operation->tile.gpu ? 16 * STEP_BYTES : align_up(MIN(budget, STEP_BYTES), CACHE_LINE);
	struct tile piece = tile_piece(&operation->tile, transfer->issued, limit, &skipped);
	/* A signal must not overtake what is still being served. */
	bool signals = operation->signals && ends_with(transfer, tile_bytes(&piece)) && !operation->notice_length &&
		       link->acknowledged == link->requests;
	int status = !base && involves_gpu(operation) ? -EAGAIN
						      : direct_run(link->hazard, remote, operation->offset + skipped,
								   &piece, base, signals ? operation->signal_add : 0);
	if (status == -EAGAIN) {
		transfer->route = route_by_owner(operation);
		transfer->issued = 0; /* Replies, and a stage, start at the beginning. */
	} else if (status) {
		transfer_abandon(link, transfer, status);
	} else {
		transfer->issued += tile_bytes(&piece);
		operation->signals &= !signals;
	}
	return tile_bytes(&piece) + 1;
}

static size_t begin(struct link *link, struct transfer *transfer, size_t budget)
{
	const struct operation *operation = &transfer->operation;
	size_t bytes = tile_bytes(&operation->tile);
	enum route route = route_choose(link, operation);
	if (link->path == PATH_VERBS && route == ROUTE_MOVED && is_small_announcement(operation) &&
	    !has_more_pieces(transfer) &&
	    (!link->channel->ops->can_signal(link->channel, &operation->remote->target) ||
	     link->acknowledged != link->requests))
		route = ROUTE_SERVED;
	/* The owner keeps order by itself, but is too slow for a large transfer. */
	if (route < ROUTE_SERVED && !link_has_reached(link, link->fence)) {
		if (bytes > FENCED_SERVED_MAX)
			return 0;
		route = route_by_owner(operation);
	}
	transfer->route = route;
	link->kernel_copies += route == ROUTE_MOVED && bytes < KERNEL_COPY_MIN;
	/* Even an empty one finds out whether its region is still there. */
	size_t cost = route < ROUTE_SERVED && link->hazard ? copy_piece(link, transfer, budget)
		      : route == ROUTE_SERVED		   ? send_piece(link, transfer)
							   : 1;
	transfer->begun = cost;
	if (cost)
		transfer_count(link, transfer, transfer->route, bytes);
	return cost;
}

static void await_end(struct link *link, bool fence)
{
	link->awaited = link_end(link);
	if (fence)
		link->fence = link->awaited;
}

void link_await_end(struct link *link, bool fence)
{
	if (STAILQ_EMPTY(&link->backlog))
		return await_end(link, fence);
	link->last_in_backlog->awaited = true;
	link->last_in_backlog->fenced |= fence;
}

static size_t finish(struct link *link, struct transfer *transfer)
{
	struct mark *end = &pending_at(link, transfer->number)->end;
	if (unlikely(link->sending_stage))
		stage_close(&link->sending_stage, false);
	link->credits += notice_credits(transfer->operation.notice_length); /* It failed before its notice went. */
	*end = transfer->end;
	bool put = !transfer->list && transfer->operation.tile.action == P2PRMA_PUT;
	if (end->requests && put)
		end->moves = 0; /* The answer to its request covers them. */
	link->transfers_end = later_mark(link->transfers_end, *end);
	/* Entries retire in order. A moved get may have to be copied out of a bounce buffer. */
	if (transfer->operation.cookie || (end->moves && !put))
		link->awaited = later_mark(link->awaited, link->transfers_end);
	if (transfer->awaited)
		await_end(link, transfer->fenced);
	link_dequeue(link);
	return CACHE_LINE;
}

static size_t issue_next(struct link *link, struct transfer *transfer, size_t budget)
{
	const struct operation *operation = &transfer->operation;
	if (transfer->streaming)
		return send_stream(link, transfer, budget);
	/* The owner needs its end, and cancels it if need be. */
	if (unlikely(transfer->notice_begun) && transfer->operation.notice_length)
		return send_announcement(link, transfer);
	if (unlikely(link->failures > transfer->failures_known) && announces(operation))
		transfer_abandon(link, transfer, refusal_fault(REFUSED_CANCELED));
	if (unlikely(has_failed(link, transfer)))
		return finish(link, transfer);
	if (!transfer->begun && unlikely(link->report_due)) {
		link->report_due = !emit_control(link, (struct request){ACTION_REPORTED, .width = link->reported_moves,
									link->reported_requests});
		return !link->report_due;
	}
	if (!transfer->end.requests && !transfer->end.moves)
		transfer->start = (struct mark){link->requests, link->channel->moves_posted};
	if (has_more_pieces(transfer) && !bytes_left(transfer))
		return list_issue(link, transfer, budget);
	if (!transfer->begun)
		return begin(link, transfer, budget);
	if (bytes_left(transfer))
		return transfer->route >= ROUTE_SERVED ? send_piece(link, transfer)
		       : link->hazard		       ? copy_piece(link, transfer, budget)
						       : move_row(link, transfer);
	if (announces(operation))
		return send_announcement(link, transfer);
	return finish(link, transfer);
}

size_t link_issue(struct link *link, size_t budget)
{
	size_t spent = 0;
	/* What costs no copying goes on past the budget, so that a transfer's last piece is also its end. */
	for (struct transfer *transfer; (transfer = STAILQ_FIRST(&link->backlog));) {
		if (spent >= budget && (bytes_left(transfer) || !transfer->begun))
			break;
		size_t cost = issue_next(link, transfer, budget - MIN(spent, budget));
		if (!cost)
			break;
		spent += cost;
	}
	return spent;
}

static bool emit_between_records(struct link *link, struct request request)
{
	const struct transfer *current = STAILQ_FIRST(&link->backlog);
	return !(current && current->streaming) && emit_control(link, request);
}

static bool ask_for_awaited(struct link *link)
{
	struct channel *channel = link->channel;
	if (unlikely(link->presence_due) &&
	    !emit_between_records(link, (struct request){ACTION_PRESENCE, .width = true}))
		return false;
	link->presence_due = false;
	if (link->asked.requests < link->awaited.requests) {
		if (!emit_between_records(link, (struct request){.action = ACTION_SYNC}))
			return false;
		link->asked.requests = link->requests;
	}
	if (link->asked.moves < link->awaited.moves) {
		if (channel->moves_done < link->awaited.moves && !channel->ops->confirm(channel))
			return false;
		link->asked.moves = link->awaited.moves;
	}
	return true;
}

void link_send(struct link *link)
{
	bool asked = ask_for_awaited(link);
	link->blocked = !link->channel->ops->send(link->channel) || !asked;
	link->posts_sent = link_posts(link);
}
