/* SPDX-License-Identifier: BSD-3-Clause */
/* A channel's work requests, which are chained, mostly unsignalled and kept until they finish; and their completions.
 */
#include "base/memcheck.h"
#include "path/verbs/verbs.h"

#include <stdio.h>

constexpr uint64_t RECEIVE_ID = (uint64_t)1 << 63;

void verbs_break(struct verbs_channel *verbs)
{
	if (!verbs->channel.broken)
		snprintf(verbs->cause, sizeof(verbs->cause), "%s", last_cause());
	verbs->channel.broken = true;
}

static struct work *work_at(struct verbs_channel *verbs, uint64_t number)
{
	return &verbs->works[number & verbs->mask];
}

int work_post_receive(struct verbs_channel *verbs, unsigned slot)
{
	struct ibv_sge piece = {(uintptr_t)&verbs->receives[slot], sizeof(struct update), verbs->local_mr->lkey};
	struct ibv_recv_wr request = {.wr_id = RECEIVE_ID | slot, .sg_list = &piece, .num_sge = 1}, *refused;
	return ibv_post_recv(verbs->qp, &request, &refused) ? fault(EIO, "cannot post a receive") : 0;
}

/*
 * An event spends the last arm, so events are taken only here, where another follows. They must be taken, as some NICs
 * ignore an arm that comes behind an unread one.
 */
void verbs_arm(struct channel *channel, unsigned interest)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if (!interest || !verbs->cq)
		return;
	defer_cancellation();
	struct ibv_cq *cq;
	while (!ibv_get_cq_event(verbs->wakeups, &cq, &(void *){}))
		ibv_ack_cq_events(cq, 1);
	ibv_req_notify_cq(verbs->cq, 0);
}

static always_inline_ bool has_room(struct verbs_channel *verbs, unsigned count, size_t bounce_bytes)
{
	return verbs->staged + count - verbs->finished <= verbs->depth && ring_claim(&verbs->bounce, bounce_bytes);
}

bool work_room(struct verbs_channel *verbs, unsigned count, size_t bounce_bytes)
{
	if (has_room(verbs, count, bounce_bytes))
		return true;
	work_post(verbs);
	work_reap(verbs);
	return has_room(verbs, count, bounce_bytes);
}

char *work_bounce(struct verbs_channel *verbs, size_t length)
{
	char *bytes = ring_at(&verbs->bounce, verbs->bounce.head);
	verbs->bounce.head += align_up(length, 8);
	return bytes;
}

/* The links between requests, and each one's piece, are set once for all. */
static always_inline_ struct work *stage(struct verbs_channel *verbs, enum ibv_wr_opcode opcode, const void *local,
					 size_t length)
{
	struct work *work = work_at(verbs, verbs->staged);
	work->request.wr_id = verbs->staged++;
	work->request.num_sge = length != 0;
	work->request.opcode = opcode;
	work->request.send_flags = opcode != IBV_WR_RDMA_READ && length - 1 < verbs->inline_max ? IBV_SEND_INLINE : 0;
	work->piece = (struct ibv_sge){(uintptr_t)local, (uint32_t)length, verbs->local_mr->lkey};
	work->bounce_end = verbs->bounce.head;
	if (opcode == IBV_WR_RDMA_READ)
		verbs->reads_end = verbs->staged;
	return work;
}

struct work *work_stage(struct verbs_channel *verbs, enum ibv_wr_opcode opcode, const void *local, size_t length)
{
	struct work *work = stage(verbs, opcode, local, length);
	work->key = verbs->last_key = verbs->channel.small_write_key = 0;
	work->request.wr.rdma.remote_addr = 0;
	work->request.wr.rdma.rkey = verbs->peer_rkey;
	return work;
}

static void halt(struct verbs_channel *verbs)
{
	if (verbs->state != CONNECTED)
		return;
	verbs->state = HALTED;
	verbs->deadline = deadline_after(verbs->channel.host->options.timeout * SECOND);
}

void work_post(struct verbs_channel *verbs)
{
	if (verbs->posted == verbs->staged || verbs->state != CONNECTED || verbs->channel.broken)
		return;
	/* A NIC frees its slots only when a later completion is polled, so every chain ends with one. */
	struct ibv_send_wr *last = &work_at(verbs, verbs->staged - 1)->request, *after = last->next, *refused;
	last->send_flags |= IBV_SEND_SIGNALED;
	last->next = nullptr;
	defer_cancellation();
	source_note_work(verbs->channel.source);
	int code = ibv_post_send(verbs->qp, &work_at(verbs, verbs->posted)->request, &refused);
	last->next = after;
	verbs->posted = verbs->staged;
	count_event(verbs->channel.counters, VERBS_POSTS, 1);
	/* Some providers refuse work once the queue pair has failed. Its completions will say why it did. */
	if (code)
		halt(verbs);
}

static void let_go(struct verbs_channel *verbs, struct work *work)
{
	if (work->pin)
		pin_release(verbs->path, work->pin);
	work->pin = nullptr;
	work->destination = nullptr;
}

static void finish_before(struct verbs_channel *verbs, uint64_t end)
{
	for (; verbs->finished < end; verbs->finished++) {
		struct work *work = work_at(verbs, verbs->finished);
		verbs->bounce.freed = MAX(verbs->bounce.freed, work->bounce_end); /* A small write leaves an old one. */
		if (work->destination)
			copy_bytes(work->destination,
				   ring_at(&verbs->bounce, work->bounce_end - align_up(work->piece.length, 8)),
				   work->piece.length);
		let_go(verbs, work);
		/* A WRITE's completion says that the peer's NIC has it. Only a READ behind it says that memory does. */
		if (work->request.opcode == IBV_WR_RDMA_READ)
			verbs->channel.moves_done = verbs->finished + 1;
	}
}

void work_abandon(struct verbs_channel *verbs)
{
	for (; verbs->finished < verbs->staged; verbs->finished++)
		let_go(verbs, work_at(verbs, verbs->finished));
}

/* Turns a move into a harmless READ, which keeps its place and confirms what came before. */
static void drop_move(struct verbs_channel *verbs, struct work *work)
{
	let_go(verbs, work);
	work->key = 0;
	work->request.opcode = IBV_WR_RDMA_READ;
	work->request.send_flags = IBV_SEND_SIGNALED;
	work->request.wr.rdma.remote_addr = 0;
	work->request.wr.rdma.rkey = verbs->peer_rkey;
	work->piece = (struct ibv_sge){(uintptr_t)verbs->scratch, 1, verbs->local_mr->lkey};
	verbs->channel.moves_lost += verbs->channel.move_failed(&verbs->channel, work->request.wr_id);
}

/* Nothing after a refused request has run. Fails the moves to its region, and tells the owner where that happened. */
static void drop_stale_moves(struct verbs_channel *verbs, uint64_t key)
{
	for (uint64_t number = verbs->finished; number < verbs->staged; number++) {
		struct work *work = work_at(verbs, number);
		if (work->key == key)
			drop_move(verbs, work);
		else if (work->request.opcode == IBV_WR_SEND)
			((struct update *)ring_at(&verbs->bounce, work->bounce_end - sizeof(struct update)))
				->moves_lost = verbs->channel.moves_lost;
	}
}

/* Returns whether the channel can go on with a new queue pair. */
static bool take_failure(struct verbs_channel *verbs, const struct ibv_wc *completion)
{
	halt(verbs);
	if (completion->status == IBV_WC_WR_FLUSH_ERR)
		return false;
	/* An iWARP WRITE completes before it is checked, so there is no telling which one was refused. */
	uint64_t key = completion->wr_id & RECEIVE_ID ? 0 : work_at(verbs, completion->wr_id)->key;
	if (key && completion->status == IBV_WC_REM_ACCESS_ERR && !verbs->path->iwarp) {
		finish_before(verbs, completion->wr_id);
		drop_stale_moves(verbs, key);
		return true;
	}
	/* The origin's queue pair falls silent when it fails, and an owner waits to see whether it is replaced. */
	if (!verbs->owner) {
		cause_set("%s", completion->status == IBV_WC_RETRY_EXC_ERR ? "its NIC does not answer"
									   : ibv_wc_status_str(completion->status));
		verbs_break(verbs);
	}
	return false;
}

int verbs_resolve(struct verbs_channel *verbs)
{
	verbs->old_id = verbs->id; /* Until the owner has moved on, or it would take the origin to have left. */
	verbs->id = nullptr;
	if (rdma_create_id(verbs->events, &verbs->id, nullptr, RDMA_PS_TCP) ||
	    rdma_resolve_addr(verbs->id, &verbs->here.any, &verbs->there.any, RESOLVE_MS))
		return system_fault("resolve its RDMA address");
	return 0;
}

static void replace_queue_pair(struct verbs_channel *verbs)
{
	defer_cancellation();
	host_log(verbs->channel.host, LOG_DEBUG, "verbs: replacing a queue pair that met a released region");
	verbs->state = RESUMING;
	if (verbs_resolve(verbs))
		verbs_break(verbs);
}

static void refuse(struct verbs_channel *verbs, const char *what)
{
	protocol_fault(what);
	verbs_break(verbs);
}

static void take_update(struct verbs_channel *verbs, const struct update *update)
{
	int32_t ahead = (int32_t)(update->number - verbs->updates_seen);
	if (ahead > 1)
		refuse(verbs, "an update out of turn");
	if (ahead != 1) /* An old one was posted again on a new queue pair. */
		return;
	verbs->updates_seen++;
	verbs->updates_acknowledged = update->seen;
	verbs->outbound.freed = update->read;
	if (!update->length)
		return;
	if (!ring_segment(verbs->inbound, verbs->outbound.size, update->end, update->length)) {
		refuse(verbs, "bytes outside the ring");
		return;
	}
	/* When short of room, joining across a lost move errs on the side of cancelling a signal. */
	struct update *last = &verbs->arrivals[(verbs->first_arrival + verbs->arrival_count - 1) % ARRIVALS_MAX];
	if (verbs->arrival_count && last->end == update->end - update->length && last->end % verbs->outbound.size &&
	    (last->moves_lost == update->moves_lost || verbs->arrival_count >= ARRIVALS_MAX - 2)) {
		uint32_t length = last->length + update->length;
		*last = *update;
		last->length = length;
	} else if (verbs->arrival_count < ARRIVALS_MAX) {
		verbs->arrivals[(verbs->first_arrival + verbs->arrival_count++) % ARRIVALS_MAX] = *update;
	} else {
		refuse(verbs, "more than the ring holds");
	}
}

void work_reap(struct verbs_channel *verbs)
{
	struct ibv_wc completions[16];
	bool resume = false;
	for (int count = array_length(completions); verbs->cq && count == array_length(completions);) {
		count = ibv_poll_cq(verbs->cq, array_length(completions), completions);
		for (const struct ibv_wc *completion = completions; completion < completions + count; completion++) {
			unsigned slot = completion->wr_id % UPDATE_SLOTS;
			if (completion->status != IBV_WC_SUCCESS) {
				resume |= take_failure(verbs, completion);
			} else if (completion->wr_id & RECEIVE_ID) {
				struct update update = verbs->receives[slot];
				work_post_receive(verbs, slot);
				take_update(verbs, &update);
			} else {
				finish_before(verbs, completion->wr_id + 1);
				count_event(verbs->channel.counters, VERBS_COMPLETIONS, 1);
			}
		}
		if (count < 0) {
			cause_set("its completion queue has failed");
			verbs_break(verbs);
		}
	}
	if (resume && !verbs->channel.broken)
		replace_queue_pair(verbs);
}

/*
 * Some NICs report a refusal on the oldest request that no completion has retired. So the work before a move is
 * signalled unless it is a move to the same region: then whichever request is blamed has the stale key, and no update
 * or other region's move lies between it and the one that was refused.
 */
static void enter_region(struct verbs_channel *verbs, const struct work *work)
{
	if (work->key != verbs->last_key)
		work_at(verbs, work->request.wr_id - 1)->request.send_flags |= IBV_SEND_SIGNALED;
	verbs->last_key = work->key;
}

static always_inline_ void aim(struct work *work, const struct target *target, size_t offset)
{
	work->key = target->key;
	work->request.wr.rdma.remote_addr = target->address + offset;
	work->request.wr.rdma.rkey = target->rkey;
}

/* Posts a full chain, and says how many small writes there is room for in the next. */
static void go_on_chaining(struct verbs_channel *verbs)
{
	if (verbs->staged - verbs->posted >= verbs->chain)
		work_post(verbs);
	verbs->small_writes_end = MIN(verbs->posted + verbs->chain, verbs->finished + verbs->mask + 1);
	verbs->next_work = work_at(verbs, verbs->staged);
	bool allowed = verbs->inline_max >= COPY_INLINE_MAX && verbs->staged < verbs->small_writes_end;
	verbs->channel.small_write_key = allowed ? verbs->last_key : 0;
}

size_t work_move(struct channel *channel, const struct target *target, size_t offset, char *local, size_t length,
		 bool get)
{
	struct verbs_channel *verbs = verbs_of(channel);
	size_t bounced = MIN(length, verbs->bounce.size / 4);
	if (!work_room(verbs, 1, align_up(bounced, 8)))
		return 0;
	struct pin *pin = nullptr;
	size_t pinned = MIN(length, verbs->path->message_max);
	if (length > P2PRMA_COPY_MAX && local + length != verbs->unpinnable_end)
		pin = pin_acquire(verbs, local, pinned, get);
	size_t taken = pin ? pinned : MIN(bounced, pinned);
	verbs->unpinnable_end = !pin && taken < length ? local + length : nullptr;
	char *bytes = pin ? local : work_bounce(verbs, taken);
	struct work *work = stage(verbs, get ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, bytes, taken);
	aim(work, target, offset);
	enter_region(verbs, work);
	channel->moves_posted = verbs->staged;
	if (get)
		verbs->gets_end = verbs->staged;
	if (pin) {
		work->request.send_flags = 0;
		work->piece.lkey = load_relaxed(&pin->local)->lkey;
		work->pin = pin;
		if (get)
			written_from_outside(local, taken);
	} else {
		count_event(channel->counters, VERBS_COPIED_BYTES, taken);
		if (get)
			work->destination = local;
		else
			copy_bytes(bytes, local, taken);
	}
	if (taken < length)
		work_post(verbs);
	go_on_chaining(verbs);
	return taken;
}

void verbs_write_small(struct channel *channel, const struct target *target, size_t offset, const char *source,
		       size_t length)
{
	struct verbs_channel *verbs = verbs_of(channel);
	struct work *work = verbs->next_work;
	verbs->next_work = (struct work *)work->request.next;
	uint64_t number = work->request.wr_id = verbs->staged++;
	work->request.num_sge = 1;
	work->request.opcode = IBV_WR_RDMA_WRITE;
	work->request.send_flags = IBV_SEND_INLINE;
	work->piece.addr = (uintptr_t)work->embedded;
	work->piece.length = (uint32_t)length;
	aim(work, target, offset);
	copy_small(work->embedded, source, length);
	if (unlikely(number + 1 == verbs->small_writes_end))
		go_on_chaining(verbs);
}

bool verbs_confirm(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if (verbs->reads_end >= channel->moves_posted)
		return true;
	if (!work_room(verbs, 1, 1))
		return false;
	work_stage(verbs, IBV_WR_RDMA_READ, verbs->scratch, 1); /* An empty one would touch no memory. */
	return true;
}
