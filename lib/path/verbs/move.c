/* SPDX-License-Identifier: BSD-3-Clause */
/* An origin's one-sided work: RDMA WRITEs and READs of regions, and the WRITEs that raise their signals. */
#include "base/memcheck.h"
#include "path/verbs/verbs.h"

/* Stages the last question, so that there can be another. */
static bool make_way_for_question(struct verbs_channel *verbs)
{
	if (verbs->unasked && stream_stage(verbs) && verbs->unasked)
		verbs_send(&verbs->channel);
	return !verbs->unasked;
}

/* Finds out how this connection's device knows the bytes. 1, 0 for not yet, or -EOPNOTSUPP if they must be served. */
static int locate(struct verbs_channel *verbs, struct target *target, size_t offset, size_t length, bool get)
{
	const struct known_region *known = verbs->known_regions ? known_region_find(verbs, target) : nullptr;
	if (!known || !known->answered) {
		if (verbs->handle_keys_work)
			return 1;
		if (!known && make_way_for_question(verbs) && !known_region_ask(verbs, target, false))
			return -EOPNOTSUPP;
		verbs_send(&verbs->channel);
		return 0;
	}
	target->address = known->facts.address;
	target->rkey = known->facts.rkey;
	bool allowed = known->facts.rights & (get ? P2PRMA_READ : P2PRMA_WRITE) &&
		       range_fits(offset, length, known->facts.length);
	return allowed ? 1 : -EOPNOTSUPP;
}

/*
 * Some NICs report a refusal on the oldest request that no completion has retired. So the work before a move is
 * signalled unless it is to the same region: then whichever request is blamed has the stale key. On iWARP, a READ
 * between two regions' moves does the same for the first that is unfinished.
 */
static struct work *stage_move(struct verbs_channel *verbs, const struct target *target, enum ibv_wr_opcode opcode,
			       const void *local, size_t length)
{
	if (!verbs->device->iwarp && target->key != verbs->last_key)
		work_at(verbs, verbs->staged - 1)->request.send_flags |= IBV_SEND_SIGNALED;
	if (verbs->device->iwarp && target->key != verbs->last_move_key &&
	    verbs->reads_end < verbs->channel.moves_posted)
		work_stage_confirmation(verbs);
	struct work *work = work_stage(verbs, opcode, local, length);
	work->key = verbs->last_key = verbs->last_move_key = target->key;
	work->slot = target->slot;
	verbs->channel.moves_posted = verbs->staged;
	return work;
}

static always_inline_ void aim(struct work *work, const struct target *target, size_t offset)
{
	work->request.wr.rdma.remote_addr = target->address + offset;
	work->request.wr.rdma.rkey = target->rkey;
}

/* Posts a full chain, and says how many small writes there is room for in the next. */
static void go_on_chaining(struct verbs_channel *verbs)
{
	if (verbs->staged - verbs->posted >= verbs->chain)
		work_post(verbs);
	bool allowed = verbs->inline_max >= COPY_INLINE_MAX && !verbs->device->iwarp && work_has_room(verbs, 1);
	verbs->small_writes_end = MIN(verbs->posted + verbs->chain, verbs->finished + verbs->allowance);
	verbs->next_work = work_at(verbs, verbs->staged);
	verbs->channel.small_write_key = allowed && verbs->staged < verbs->small_writes_end ? verbs->last_key : 0;
}

/* The last work, if it is this operation's and can take the piece too. */
static struct work *find_continued(struct verbs_channel *verbs, const struct target *target, size_t offset,
				   size_t length, bool get)
{
	struct work *work = work_at(verbs, verbs->staged - 1);
	if (verbs->staged <= MAX(verbs->posted, verbs->channel.operation_start) || verbs->last_key != target->key ||
	    work->request.num_sge >= (int)(get ? verbs->device->read_pieces : verbs->device->pieces))
		return nullptr;
	size_t before = 0;
	for (int i = 0; i < work->request.num_sge; i++)
		before += work->pieces[i].length;
	bool continues = work->request.wr.rdma.remote_addr + before == target->address + offset;
	return continues && before + length <= verbs->device->message_max ? work : nullptr;
}

static void add_piece(struct verbs_channel *verbs, struct work *work, struct ibv_sge piece, struct hold hold)
{
	unsigned count = (unsigned)work->request.num_sge % PIECES_MAX;
	struct ibv_sge *last = &work->pieces[count ? count - 1 : 0];
	bool holds = hold.pin || hold.destination;
	if (count && !holds && last->lkey == piece.lkey && last->addr + last->length == piece.addr) {
		last->length += piece.length;
	} else {
		work->holds[count] = hold;
		work->pieces[count] = piece;
		work->request.num_sge++;
	}
	work->has_holds |= holds;
	work->bounce_end = verbs->bounce.head;
	bool fits_inline = !work->has_holds && work->request.num_sge == 1 && last->length <= verbs->inline_max;
	work->request.send_flags = (work->request.send_flags & IBV_SEND_SIGNALED) | (fits_inline ? IBV_SEND_INLINE : 0);
}

/* Bytes written earlier go first, so that this move's failure cancels only the signals that follow it. */
ssize_t verbs_move(struct channel *channel, const struct target *handle, size_t offset, char *local, size_t length,
		   bool get)
{
	struct verbs_channel *verbs = verbs_of(channel);
	struct target target = *handle;
	int located = stream_stage(verbs) ? locate(verbs, &target, offset, length, get) : 0;
	if (located <= 0 || !work_room(verbs, 1, 0, 0))
		return MIN(located, 0);
	struct ibv_sge piece = {.addr = (uintptr_t)local, .length = (uint32_t)MIN(length, verbs->device->message_max)};
	struct hold hold = {};
	if (length > P2PRMA_COPY_MAX && local + length != verbs->unpinnable_end)
		hold.pin = pin_acquire(verbs, local, piece.length, get, &piece.lkey);
	verbs->unpinnable_end = hold.pin ? nullptr : local + length;
	if (!hold.pin) {
		size_t wanted = MIN(piece.length, BLOCK_SIZE / 4);
		if (!work_room(verbs, 1, MIN(wanted, verbs->own_bounce.size / 2), wanted))
			return 0;
		size_t room = ring_claim(&verbs->bounce, 1);
		piece.length = (uint32_t)MIN(MIN(wanted, room), verbs->bounce.size / 2);
		piece = (struct ibv_sge){(uintptr_t)bounce_take(verbs, piece.length), piece.length, verbs->bounce_key};
		count_event(channel->counters, VERBS_COPIED_BYTES, piece.length);
		if (get)
			hold.destination = local;
		else
			copy_bytes((char *)piece.addr, local, piece.length);
	} else if (get) {
		written_from_outside(local, piece.length);
	}
	struct work *work = find_continued(verbs, &target, offset, piece.length, get);
	if (!work) {
		work = stage_move(verbs, &target, get ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, nullptr, 0);
		aim(work, &target, offset);
	}
	add_piece(verbs, work, piece, hold);
	if (get)
		verbs->gets_end = verbs->staged;
	if (piece.length < length)
		work_post(verbs);
	else
		verbs->unpinnable_end = nullptr;
	verbs->small_target = target;
	go_on_chaining(verbs);
	return piece.length;
}

void verbs_write_small(struct channel *channel, const struct target *, size_t offset, const char *source, size_t length)
{
	struct verbs_channel *verbs = verbs_of(channel);
	struct work *work = verbs->next_work;
	verbs->next_work = (struct work *)work->request.next;
	uint64_t number = work->request.wr_id = verbs->staged++;
	work->request.num_sge = 1;
	work->request.opcode = IBV_WR_RDMA_WRITE;
	work->request.send_flags = IBV_SEND_INLINE;
	work->pieces[0].addr = (uintptr_t)work->embedded;
	work->pieces[0].length = (uint32_t)length;
	work->key = verbs->small_target.key;
	aim(work, &verbs->small_target, offset);
	copy_small(work->embedded, source, length);
	if (unlikely(number + 1 == verbs->small_writes_end))
		go_on_chaining(verbs);
}

bool verbs_confirm(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if (verbs->reads_end >= channel->moves_posted)
		return true;
	if (!work_room(verbs, 1, 0, 0))
		return false;
	if (verbs->reads_end < channel->moves_posted) /* On iWARP, making room may have added one. */
		work_stage_confirmation(verbs);
	return true;
}

static bool has_cell(const struct known_region *known)
{
	return known && known->answered && known->facts.is_live && known->cell != NO_CELL;
}

/* False: the question has to wait. */
static bool ask_for_cell(struct verbs_channel *verbs, const struct target *target, struct known_region **known)
{
	*known = known_region_find(verbs, target);
	if (!verbs->cell_count || (*known && (!(*known)->answered || (*known)->cell != NO_CELL)))
		return true;
	if (!make_way_for_question(verbs))
		return false;
	*known = known_region_ask(verbs, target, true);
	return true;
}

/* On another device than the handle's, the next signal's data needs the answer as well. So the first waits for it. */
bool verbs_can_signal(struct channel *channel, const struct target *target)
{
	struct verbs_channel *verbs = verbs_of(channel);
	struct known_region *known;
	return !ask_for_cell(verbs, target, &known) || has_cell(known) ||
	       (verbs->cell_count && !verbs->handle_keys_work);
}

/*
 * The NIC refuses a stale handle's data, and with it the signal behind. A signal that has none, and follows no move to
 * its region that is yet to be posted, first reads whether its cell is live. Returns as verbs_signal does.
 */
static int check_liveness(struct verbs_channel *verbs, const struct known_region *known)
{
	if (verbs->last_key == known->facts.key && verbs->posted < verbs->staged)
		return 1;
	if (verbs->checked_key != known->facts.key) {
		struct work *work = work_stage_confirmation(verbs);
		work->request.wr.rdma.remote_addr +=
			verbs->peer_ring.size + known->cell * sizeof(struct cell) + offsetof(struct cell, is_live);
		work->pieces[0].addr += verbs->group->capacity;
		verbs->checked_key = known->facts.key;
		verbs->check_end = verbs->gets_end = verbs->staged;
		work_post(verbs);
	}
	if (verbs->finished < verbs->check_end)
		return 0;
	return verbs->group->scratch.bytes[verbs->group->capacity + verbs->seat] ? 1 : -EOPNOTSUPP;
}

static void stage_signal(struct verbs_channel *verbs, const struct target *target, struct known_region *known)
{
	if (verbs->device->iwarp &&
	    verbs->reads_end < verbs->channel.moves_posted) { /* It may place WRITEs in any order. */
		work_stage_confirmation(verbs);
		verbs->gets_end = verbs->staged;
	}
	struct signal_record record = {.total = known->total};
	char *bytes = bounce_take(verbs, sizeof(record));
	struct work *work = stage_move(verbs, target, IBV_WR_RDMA_WRITE, bytes, sizeof(record));
	record.end = verbs->staged;
	record.check = signal_check(record.total, record.end);
	memcpy(bytes, &record, sizeof(record));
	work->request.wr.rdma.remote_addr +=
		verbs->peer_ring.size + known->cell * sizeof(struct cell) + known->signals++ % 2 * sizeof(record);
	if (verbs->gets_end > verbs->finished) /* A WRITE could overtake a READ. */
		work->request.send_flags |= IBV_SEND_FENCE;
	work->is_signal = true;
	verbs->signal_end = (uint32_t)record.end;
	if (verbs->staged - verbs->posted >= verbs->chain)
		work_post(verbs);
}

int verbs_signal(struct channel *channel, const struct target *target, uint64_t add, enum signal_basis basis)
{
	struct verbs_channel *verbs = verbs_of(channel);
	struct known_region *known;
	uint64_t drops = verbs->drops;
	if (!ask_for_cell(verbs, target, &known))
		return 0;
	if (known && !known->answered && !verbs->handle_keys_work) {
		verbs_send(channel);
		return 0;
	}
	if (basis == BEHIND_REQUESTS || !has_cell(known))
		return -EOPNOTSUPP;
	/* Making room may bring failures to light, which the caller has to look at first. */
	if (!stream_stage(verbs) || !work_room(verbs, 1, sizeof(struct signal_record), 0) || drops != verbs->drops)
		return 0;
	int status = basis == BEHIND_DATA ? 1 : check_liveness(verbs, known);
	if (status)
		verbs->checked_key = 0;
	if (status > 0) {
		known->total += add;
		stage_signal(verbs, target, known);
	}
	return status;
}
