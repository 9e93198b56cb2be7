/* SPDX-License-Identifier: BSD-3-Clause */
#include "origin/list.h"

#include "origin/emit.h"
#include "origin/failure.h"
#include "origin/route.h"

constexpr size_t PIECE_COST = 16; /* In bytes of a budget, beside its data. */

static always_inline_ size_t run_mapped_as(struct list *list, struct link *link, _Atomic uint64_t *hazard,
					   size_t budget, unsigned action, unsigned type)
{
	struct list_cursor at = list->sending;
	const p2prma_remote *held = nullptr;
	size_t bytes = 0, spent = 0, reach = 0, start = 0;
	char *base = nullptr;
	struct copy_batch batch = {};
	for (const p2prma_piece *end = list->end; at.piece < end && spent < budget;) {
		struct tile tile = list_tile(at, action, type);
		const p2prma_remote *remote = at.piece->remote ?: list->remote;
		if (unlikely(remote != held)) {
			copy_batch_end(&batch);
			hazard_clear(hazard);
			/* Pairs with the store in direct_run. */
			reach = load_acquire(&remote->reach[action_rights(action, tile.previous)]);
			if (!reach || !hazard_set(hazard, remote) || !owner_lives(remote))
				break;
			held = remote;
			start = remote->mapped_start;
			base = remote->mapped_base;
		}
		if (unlikely(!range_fits(at.piece->offset - start, tile.width, reach) || tile.width > STEP_BYTES))
			break;
		list_prefetch(at.piece, end, base, action_has_source(action));
		char *target = base + at.piece->offset;
		map_before_put(&tile, target);
		if (action_is_atomic(action))
			tile_apply(&tile, target);
		else if (action == P2PRMA_PUT)
			copy_batch_add(&batch, target, tile.local, tile.width);
		else
			copy_batch_add(&batch, tile.local, target, tile.width);
		bytes += tile.width;
		spent += tile.width + PIECE_COST;
		list_advance(&at, &tile);
	}
	copy_batch_end(&batch);
	hazard_clear(hazard);
	atomic_thread_fence(memory_order_acquire); /* As in direct_run. */
	if (!held || !owner_lives(held))
		return 0;
	list->sending = at;
	traffic_add(&link->counters.traffic[PATH_SHM][ROUTE_MAPPED], 0, bytes);
	return spent;
}

size_t list_run_mapped(struct list *list, struct link *link, _Atomic uint64_t *hazard, size_t budget)
{
	return list->gpu || list->gpu_owner ? 0 : list_dispatch(list, run_mapped_as, list, link, hazard, budget);
}

/* Whether a piece goes the way of the run's first. */
static always_inline_ bool continues_run(const struct list *list, const p2prma_piece *piece, const struct tile *tile,
					 const p2prma_remote *remote, size_t limit)
{
	return (piece->remote ?: list->remote) == remote && tile->width <= limit &&
	       likely(!list->gpu_owner || !list_gpu(list, tile));
}

static always_inline_ size_t serve_as(struct link *link, struct transfer *transfer, p2prma_remote *remote, size_t limit,
				      size_t budget, unsigned action, unsigned type)
{
	struct list *list = transfer->list;
	struct list_cursor at = list->sending;
	const struct operation operation = {.remote = remote, .cookie = transfer->operation.cookie};
	unsigned flags = link_flags(link, &remote->target) | (transfer->end.requests ? REQUEST_CONTINUES : 0);
	size_t bytes = 0, spent = 0;
	for (const p2prma_piece *end = list->end; at.piece < end && spent < budget;) {
		struct tile tile = list_tile(at, action, type);
		if (!continues_run(list, at.piece, &tile, remote, limit))
			break;
		if (likely(tile.width)) {
			struct request request = request_for(&operation, &tile, at.piece->offset, false, flags);
			if (!channel_reserve(link->channel, record_size(request, &tile)))
				break;
			if (request_fetches(request))
				list_expect_reply(list, at.piece);
			else
				list_prefetch(at.piece, end, nullptr, true);
			emit_request(link, &operation, &tile, request);
			flags = REQUEST_CONTINUES;
		}
		bytes += tile.width;
		spent += (action_has_source(action) ? tile.width : 0) + PIECE_COST;
		list_advance(&at, &tile);
	}
	list->sending = at;
	if (bytes) {
		transfer->end.requests = link->requests;
		transfer_count(link, transfer, ROUTE_SERVED, bytes);
	}
	return spent;
}

/* One system call takes many pieces. If it is refused, the owner does them all again. */
static size_t copy_by_kernel(struct link *link, struct transfer *transfer, p2prma_remote *remote, size_t budget)
{
	struct list *list = transfer->list;
	struct list_cursor at = list->sending;
	size_t bytes = 0, count = 0;
	for (; at.piece < list->end && bytes + count * PIECE_COST < budget; at.piece++, count++) {
		struct tile tile = list_tile(at, list->action, list->type);
		if (!continues_run(list, at.piece, &tile, remote, STEP_BYTES))
			break;
		bytes += tile.width;
	}
	int status = direct_move(link->hazard, remote, list->action == P2PRMA_GET, list->sending.piece, count,
				 type_size(list->type));
	if (status == -EAGAIN) {
		list->kernel_refused = true;
	} else if (status) {
		transfer_abandon(link, transfer, status);
	} else {
		list->sending = at;
		link->kernel_copies += bytes < KERNEL_COPY_MIN * count ? (unsigned)count : 0;
		transfer_count(link, transfer, ROUTE_MOVED, bytes);
	}
	return bytes + count * PIECE_COST;
}

static void stand_for(struct transfer *transfer, p2prma_remote *remote, size_t offset, struct tile tile)
{
	transfer->operation.remote = remote;
	transfer->operation.offset = offset;
	transfer->operation.extent = tile.width;
	transfer->operation.tile = tile;
	transfer->issued = 0;
}

static size_t close_list(struct link *link, struct transfer *transfer)
{
	struct list *list = transfer->list;
	bool announcing = announces(&transfer->operation);
	/* The owner would not know that a move to another region has failed. */
	if (announcing && list->mixed && !link_has_reached(link, (struct mark){.moves = transfer->end.moves})) {
		link->awaited.moves = MAX(link->awaited.moves, transfer->end.moves);
		return 0;
	}
	stand_for(transfer, list->remote, 0, (struct tile){.action = P2PRMA_PUT, .rows = 1});
	list->closed = true;
	transfer->begun = !announcing && list->counted;
	return PIECE_COST;
}

size_t list_issue(struct link *link, struct transfer *transfer, size_t budget)
{
	struct list *list = transfer->list;
	budget = MIN(MAX(budget, 1), STEP_BYTES);
	transfer->begun = false;
	stage_close(&link->sending_stage, false);
	if (list->sending.piece == list->end)
		return close_list(link, transfer);
	size_t cost = link->hazard && link_has_reached(link, link->fence)
			      ? list_run_mapped(list, link, link->hazard, budget)
			      : 0;
	if (cost) {
		transfer_count(link, transfer, ROUTE_MAPPED, 0);
		return cost;
	}
	const p2prma_piece *piece = list->sending.piece;
	struct tile tile = list_tile(list->sending, list->action, list->type);
	tile.gpu = list_gpu(list, &tile);
	/* It is routed as a tile would be whose rows were all like this piece. */
	struct operation run = {
		.tile = tile, .remote = piece->remote ?: list->remote, .offset = piece->offset, .extent = tile.width};
	run.tile.rows = MIN((size_t)(list->end - piece), STEP_BYTES);
	size_t record_max = MIN(RECORD_DATA_MAX, piece_limit(link->channel->chunk, tile.action));
	enum route route = !tile.width ? ROUTE_MAPPED : route_choose(link, &run);
	if (route == ROUTE_MOVED && link->hazard && (list->kernel_refused || !link_has_reached(link, link->fence)))
		route = ROUTE_SERVED;
	if (route == ROUTE_SERVED && tile.width <= record_max)
		return list_dispatch(list, serve_as, link, transfer, run.remote,
				     MIN(MAX(2 * tile.width, VERBS_ROW_MIN), record_max), budget);
	if (route == ROUTE_MOVED && link->hazard && tile.width <= STEP_BYTES)
		return copy_by_kernel(link, transfer, run.remote, budget);
	stand_for(transfer, run.remote, run.offset, tile);
	list_advance(&list->sending, &tile);
	return PIECE_COST;
}
