/* SPDX-License-Identifier: BSD-3-Clause */
/* A channel's work requests, which are chained, mostly unsignalled and kept until they finish; and its bounce buffer.
 */
#include "path/verbs/verbs.h"

#include <stdio.h>

constexpr int BORROWED_ENTRIES = 256; /* At a time. */
/* An iWARP WRITE completes before it is checked. So there only READs count, and work may need one at each side. */
constexpr unsigned IWARP_READS = 2;

void verbs_break(struct verbs_channel *verbs)
{
	pthread_mutex_lock(&verbs->lock);
	if (!verbs->end_status) {
		verbs->end_status = -ECONNRESET;
		snprintf(verbs->cause, sizeof(verbs->cause), "%s", last_cause());
	}
	pthread_mutex_unlock(&verbs->lock);
	verbs->channel.broken = true;
	verbs->running = false;
}

bool work_has_room(struct verbs_channel *verbs, unsigned count)
{
	uint64_t need = verbs->staged - verbs->finished + count + (verbs->device->iwarp ? IWARP_READS : 0);
	if (likely(need <= verbs->allowance) || need > verbs->depth)
		return need <= verbs->allowance;
	int spare = load_relaxed(&verbs->group->spare_entries), taken;
	do
		taken = MIN(MIN(spare, BORROWED_ENTRIES), (int)(verbs->depth - verbs->allowance));
	while (taken && !atomic_compare_exchange_weak(&verbs->group->spare_entries, &spare, spare - taken));
	verbs->allowance += (uint64_t)taken;
	return need <= verbs->allowance;
}

/* Positions only grow, so work that is left in the last buffer frees nothing of this one. */
static void bounce_use(struct verbs_channel *verbs, const struct buffer *buffer)
{
	uint64_t start = align_up(verbs->bounce.head, buffer->size);
	verbs->bounce = (struct ring){.bytes = buffer->bytes, .size = buffer->size, .head = start, .freed = start};
	verbs->bounce_key = buffer->mr->lkey;
}

size_t bounce_claim(struct verbs_channel *verbs, size_t need, size_t wanted)
{
	if (verbs->staged == verbs->finished)
		bounce_use(verbs, verbs->block ?: &verbs->own_bounce);
	size_t room = ring_claim(&verbs->bounce, need);
	/* Growing the pool registers memory, which an owner's channel must not wait for. */
	if (likely(room >= wanted) || verbs->block || !(verbs->block = block_borrow(verbs->device, !verbs->owner)))
		return room;
	bounce_use(verbs, verbs->block);
	return BLOCK_SIZE;
}

char *bounce_take(struct verbs_channel *verbs, size_t length)
{
	char *bytes = ring_at(&verbs->bounce, verbs->bounce.head);
	verbs->bounce.head += length;
	return bytes;
}

static void return_loans(struct verbs_channel *verbs)
{
	if (verbs->allowance > OWN_SEND_ENTRIES) {
		atomic_fetch_add(&verbs->group->spare_entries, (int)(verbs->allowance - OWN_SEND_ENTRIES));
		verbs->allowance = OWN_SEND_ENTRIES;
		verbs->channel.small_write_key = 0;
	}
	if (verbs->block && !verbs->unsent) {
		block_return(verbs->device, verbs->block);
		verbs->block = nullptr;
		bounce_use(verbs, &verbs->own_bounce);
	}
}

static void describe(struct verbs_channel *verbs, struct work *work, enum ibv_wr_opcode opcode, const void *local,
		     size_t length)
{
	work->request.num_sge = length != 0;
	work->request.opcode = opcode;
	if (opcode == IBV_WR_RDMA_READ)
		work->request.send_flags = verbs->device->iwarp ? IBV_SEND_SIGNALED : 0;
	else
		work->request.send_flags = length - 1 < verbs->inline_max ? IBV_SEND_INLINE : 0;
	work->request.wr.rdma.remote_addr = verbs->peer_ring.address;
	work->request.wr.rdma.rkey = verbs->peer_ring.rkey;
	work->pieces[0] = (struct ibv_sge){(uintptr_t)local, (uint32_t)length, verbs->bounce_key};
	work->key = 0;
}

/* The links between requests, and to each one's pieces, are set once for all. */
struct work *work_stage(struct verbs_channel *verbs, enum ibv_wr_opcode opcode, const void *local, size_t length)
{
	struct work *work = work_at(verbs, verbs->staged);
	work->request.wr_id = verbs->staged++;
	describe(verbs, work, opcode, local, length);
	work->bounce_end = verbs->bounce.head;
	if (opcode == IBV_WR_RDMA_READ)
		verbs->reads_end = verbs->staged;
	verbs->last_key = verbs->channel.small_write_key = 0;
	return work;
}

void work_make_confirmation(struct verbs_channel *verbs, struct work *work)
{
	describe(verbs, work, IBV_WR_RDMA_READ, verbs->group->scratch.bytes + verbs->seat, 1);
	work->pieces[0].lkey = verbs->group->scratch.mr->lkey;
}

struct work *work_stage_confirmation(struct verbs_channel *verbs)
{
	struct work *work = work_stage(verbs, IBV_WR_RDMA_READ, nullptr, 0);
	work_make_confirmation(verbs, work);
	work->bounce_end = 0; /* The next work may have taken its bytes already. */
	return work;
}

/* The service thread gets it a new queue pair, or ends it. */
void work_halt(struct verbs_channel *verbs)
{
	verbs->running = false;
	uint64_t first_move = verbs->finished;
	while (first_move < verbs->staged && !work_at(verbs, first_move)->key)
		first_move++;
	const struct work *work = first_move < verbs->staged ? work_at(verbs, first_move) : &(struct work){};
	pthread_mutex_lock(&verbs->lock);
	verbs->pair->halted = true;
	verbs->suspect = (struct region_facts){.key = work->key, .slot = work->slot};
	pthread_mutex_unlock(&verbs->lock);
	channel_call_service(verbs);
}

/* On iWARP a refusal can cut off the answers to earlier READs. One at a time, it can hit only the first move. */
static uint64_t replay_step(struct verbs_channel *verbs)
{
	uint64_t end = verbs->posted;
	if (verbs->finished == verbs->posted)
		while (work_at(verbs, end++)->request.opcode != IBV_WR_RDMA_READ)
			;
	return end;
}

void work_post(struct verbs_channel *verbs)
{
	if (verbs->posted == verbs->staged || !verbs->running)
		return;
	if (verbs->device->iwarp && verbs->reads_end != verbs->staged)
		work_stage_confirmation(verbs);
	uint64_t end = unlikely(verbs->finished < verbs->replay_end) ? replay_step(verbs) : verbs->staged;
	if (end == verbs->posted)
		return;
	/* A NIC frees its slots only when a later completion is polled, so every chain ends with one. */
	struct ibv_send_wr *last = &work_at(verbs, end - 1)->request, *after = last->next, *refused;
	last->send_flags |= IBV_SEND_SIGNALED;
	last->next = nullptr;
	defer_cancellation();
	source_note_work(verbs->channel.source);
	int code = ibv_post_send(verbs->pair->qp, &work_at(verbs, verbs->posted)->request, &refused);
	last->next = after;
	verbs->posted = end;
	count_event(verbs->channel.counters, VERBS_POSTS, 1);
	if (code) /* Some providers leave `refused` unset, and some refuse work once the queue pair has failed. */
		work_halt(verbs);
}

void work_let_go(struct verbs_channel *verbs, struct work *work)
{
	for (int i = 0; work->has_holds && i < work->request.num_sge; i++) {
		if (work->holds[i].pin)
			pin_release(verbs->path, work->holds[i].pin);
		work->holds[i] = (struct hold){};
	}
	work->has_holds = work->is_signal = false;
}

void work_finish_before(struct verbs_channel *verbs, uint64_t end)
{
	if (verbs->finished >= end)
		return;
	for (; verbs->finished < end; verbs->finished++) {
		struct work *work = work_at(verbs, verbs->finished);
		verbs->bounce.freed = MAX(verbs->bounce.freed, work->bounce_end); /* A small write leaves an old one. */
		for (int i = 0; work->has_holds && i < work->request.num_sge; i++)
			if (work->holds[i].destination)
				copy_bytes(work->holds[i].destination, (char *)work->pieces[i].addr,
					   work->pieces[i].length);
		work_let_go(verbs, work);
		/* A WRITE's completion says that the peer's NIC has it. Only a READ behind it says that memory does. */
		if (work->request.opcode == IBV_WR_RDMA_READ)
			verbs->channel.moves_done = verbs->finished + 1;
	}
	if (verbs->finished == verbs->staged)
		return_loans(verbs);
}

void work_finish_arrived(struct verbs_channel *verbs, uint32_t update, uint64_t signal_end)
{
	uint64_t end = verbs->finished;
	for (uint64_t number = end; number < verbs->posted; number++) {
		const struct work *work = work_at(verbs, number);
		if (work->is_signal ? number + 1 == signal_end
				    : work->request.opcode == IBV_WR_SEND && work->update == update)
			end = number + 1;
	}
	work_finish_before(verbs, end);
}

void work_abandon(struct verbs_channel *verbs)
{
	for (; verbs->finished < verbs->staged; verbs->finished++)
		work_let_go(verbs, work_at(verbs, verbs->finished));
	verbs->unsent = nullptr;
	return_loans(verbs);
}
