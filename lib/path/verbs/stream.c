/* SPDX-License-Identifier: BSD-3-Clause */
/* The byte stream: a WRITE into the peer's ring, and an update that says where. Updates never outrun its receives. */
#include "path/verbs/verbs.h"

/* Two are kept for bare acknowledgements, as each answers half the slots, and one is the shared queue's shortfall. */
constexpr unsigned UPDATE_WINDOW = UPDATE_SLOTS - 3;
constexpr unsigned IDLE_DOORBELLS_MAX = 2;

static void refuse(struct verbs_channel *verbs, const char *what)
{
	protocol_fault(what);
	verbs_break(verbs);
}

static void take_bytes(struct verbs_channel *verbs, const struct update *update)
{
	if (!ring_segment(verbs->inbound.bytes, verbs->ring_size, update->end, update->length))
		return refuse(verbs, "bytes outside the ring");
	struct arrival arrival = {update->end, update->length, update->moves_lost};
	/* When short of room, joining across a lost move errs on the side of cancelling a signal. */
	struct arrival *last = &verbs->arrivals[(verbs->first_arrival + verbs->arrival_count - 1) % ARRIVALS_MAX];
	if (verbs->arrival_count && last->end == update->end - update->length && last->end % verbs->ring_size &&
	    (last->moves_lost == update->moves_lost || verbs->arrival_count >= ARRIVALS_MAX - 2)) {
		arrival.length += last->length;
		*last = arrival;
	} else if (verbs->arrival_count < ARRIVALS_MAX) {
		verbs->arrivals[(verbs->first_arrival + verbs->arrival_count++) % ARRIVALS_MAX] = arrival;
	} else {
		refuse(verbs, "more than the ring holds");
	}
}

static void take_doorbell(struct verbs_channel *verbs)
{
	verbs->idle_doorbells = cells_collect(verbs) ? 0 : verbs->idle_doorbells + 1;
	if (verbs->idle_doorbells < IDLE_DOORBELLS_MAX)
		return;
	verbs->idle_doorbells = 0;
	atomic_store(&verbs->wants_doorbells,
		     false); /* Pairs with ask_for_doorbells: it sees this, or this its waiter. */
	if (cells_collect(verbs))
		atomic_store(&verbs->wants_doorbells, true);
}

static void take_update(struct verbs_channel *verbs, const struct update *update)
{
	verbs->updates_acknowledged = update->seen;
	verbs->outbound.freed += update->read - (uint32_t)verbs->outbound.freed;
	if (!verbs->owner)
		verbs->doorbells_agreed = update->flags & UPDATE_WANTS_DOORBELLS;
	if (update->signal_end != verbs->peer_signal_end && verbs->owner) {
		take_doorbell(verbs);
	} else if (update->signal_end != verbs->peer_signal_end) {
		/* The owner is closing, and may not be there for a READ. */
		uint32_t later = (uint32_t)verbs->staged - update->signal_end;
		verbs->last_signal_landed = verbs->staged - MIN(later, verbs->staged);
	}
	verbs->peer_signal_end = update->signal_end;
	if (update->flags & (UPDATE_ASKS | UPDATE_ANSWERS))
		questions_read(verbs, update);
	if (update->length)
		take_bytes(verbs, update);
}

static void take_updates(struct verbs_channel *verbs)
{
	work_reap(verbs);
	bool peer_has_left = atomic_load(&verbs->peer_has_left);
	/* Both pair with deliver. */
	while (verbs->pair && verbs->updates_taken != atomic_load(&verbs->updates_received)) {
		take_update(verbs, &verbs->received[++verbs->updates_taken % UPDATE_SLOTS]);
		store_release(&verbs->updates_freed, verbs->updates_taken);
		channel_wake(verbs, false); /* It may have what was waited for earlier in this step. */
	}
	if (unlikely(atomic_load(&verbs->overrun)))
		refuse(verbs, "an update out of turn");
	if (unlikely(peer_has_left)) {
		cause_set("it has closed the connection");
		verbs_break(verbs);
	}
	if (likely(!verbs->channel.broken))
		return;
	/* The peer's last word can overtake the completions of what it has had. */
	work_finish_arrived(verbs, verbs->updates_acknowledged, 0);
	if (verbs->last_signal_landed > verbs->channel.moves_done) {
		work_finish_before(verbs, verbs->last_signal_landed);
		verbs->channel.moves_done = verbs->last_signal_landed;
	}
}

static bool has_room(struct verbs_channel *verbs, unsigned count, size_t bounce_bytes, size_t wanted)
{
	return work_has_room(verbs, count) && (!bounce_bytes || bounce_claim(verbs, bounce_bytes, wanted));
}

bool work_room(struct verbs_channel *verbs, unsigned count, size_t bounce_bytes, size_t wanted)
{
	if (likely(has_room(verbs, count, bounce_bytes, wanted)))
		return true;
	work_post(verbs);
	work_reap(verbs);
	return has_room(verbs, count, bounce_bytes, wanted);
}

static bool stage_update(struct verbs_channel *verbs, size_t length, unsigned window)
{
	if (verbs->updates_sent - verbs->updates_acknowledged >= window)
		take_updates(verbs);
	if (verbs->updates_sent - verbs->updates_acknowledged >= window || !work_room(verbs, 2, 0, 0))
		return false;
	if (length) {
		struct work *work = work_stage(verbs, IBV_WR_RDMA_WRITE, bounce_take(verbs, length), length);
		work->request.wr.rdma.remote_addr += verbs->outbound.head % verbs->outbound.size;
		verbs->outbound.head += length;
	}
	if (verbs->owner)
		verbs->doorbells_agreed = atomic_load(&verbs->wants_doorbells);
	struct update *update = group_send_slot(verbs, ++verbs->updates_sent);
	*update = (struct update){
		.number = verbs->updates_sent,
		.seen = verbs->updates_told = verbs->updates_taken,
		.end = (uint32_t)verbs->outbound.head,
		.length = (uint32_t)length,
		.read = verbs->read_told = verbs->read,
		.moves_lost = verbs->owner ? 0 : verbs->channel.moves_lost,
		.signal_end = verbs->signal_told = verbs->signal_end,
		.flags = verbs->doorbells_agreed ? UPDATE_WANTS_DOORBELLS : 0,
	};
	questions_write(verbs, update);
	struct work *work = work_stage(verbs, IBV_WR_SEND, update, sizeof(*update));
	work->pieces[0].lkey = verbs->group->updates.mr->lkey;
	work->update = update->number;
	/* A SEND follows earlier WRITEs by itself, but could overtake a READ. */
	if (verbs->gets_end > verbs->finished)
		work->request.send_flags |= IBV_SEND_FENCE;
	return true;
}

bool stream_stage(struct verbs_channel *verbs)
{
	struct channel *channel = &verbs->channel;
	size_t length = (size_t)(channel->out - verbs->unsent);
	/* An origin that has the reply to its first signal can count on the cell for its second. */
	while (length && (verbs->answers_due & (verbs->answers_due - 1)))
		if (!stage_update(verbs, 0, UPDATE_WINDOW))
			return false;
	if (length && !stage_update(verbs, length, UPDATE_WINDOW))
		return false;
	channel->out = channel->out_end = verbs->unsent = nullptr;
	return true;
}

static always_inline_ bool has_news_for_peer(const struct verbs_channel *verbs)
{
	bool doorbell = verbs->signal_end != verbs->signal_told && (verbs->owner || verbs->doorbells_agreed);
	return doorbell || verbs->unasked || verbs->answers_urgent ||
	       (verbs->owner && verbs->doorbells_agreed != atomic_load(&verbs->wants_doorbells)) ||
	       verbs->read - verbs->read_told >= verbs->ring_size / 4;
}

/* What finds no room now goes when the peer has acknowledged something, which is an event. */
static always_inline_ bool stage_news(struct verbs_channel *verbs)
{
	uint32_t sent = verbs->updates_sent;
	while (unlikely(has_news_for_peer(verbs)) && stage_update(verbs, 0, UPDATE_WINDOW))
		;
	if (verbs->updates_taken - verbs->updates_told >= UPDATE_SLOTS / 2)
		stage_update(verbs, 0, UPDATE_SLOTS - 1);
	return verbs->updates_sent != sent;
}

bool verbs_send(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	bool staged = stream_stage(verbs);
	stage_news(verbs);
	work_post(verbs);
	return staged;
}

void stream_poll(struct verbs_channel *verbs)
{
	take_updates(verbs);
	if (!channel_input(&verbs->channel))
		verbs->read = verbs->reading_end;
	if (likely(verbs->pair) && stage_news(verbs))
		work_post(verbs);
}

static size_t claim(struct verbs_channel *verbs, size_t need)
{
	size_t room = stream_stage(verbs) ? ring_claim(&verbs->outbound, need) : 0;
	size_t bounce_room = room ? bounce_claim(verbs, need, need) : 0;
	return MIN(MIN(room, bounce_room), verbs->channel.chunk);
}

bool verbs_reserve(struct channel *channel, size_t need)
{
	struct verbs_channel *verbs = verbs_of(channel);
	size_t room = channel->out == verbs->unsent || verbs_send(channel) ? claim(verbs, need) : 0;
	if (!room) {
		work_post(verbs);
		stream_poll(verbs);
		room = claim(verbs, need);
	}
	if (room) {
		channel->out = verbs->unsent = ring_at(&verbs->bounce, verbs->bounce.head);
		channel->out_end = channel->out + room;
	}
	return room;
}

int verbs_receive(struct channel *channel, size_t need)
{
	struct verbs_channel *verbs = verbs_of(channel);
	stream_poll(verbs);
	if (!channel_input(channel)) {
		if (!verbs->arrival_count)
			return channel->broken ? fault(ECONNRESET, "%s", verbs->cause) : -EAGAIN;
		const struct arrival *arrival = &verbs->arrivals[verbs->first_arrival++ % ARRIVALS_MAX];
		verbs->arrival_count--;
		channel->in = ring_segment(verbs->inbound.bytes, verbs->ring_size, arrival->end, arrival->length);
		channel->in_end = channel->in + arrival->length;
		verbs->reading_end = arrival->end;
		if (verbs->owner)
			channel->moves_lost = arrival->moves_lost;
	}
	channel->more_input = verbs->arrival_count;
	return channel_input(channel) >= need ? 0 : protocol_fault("half a record");
}

/* The group's own source sees to the completion queue. */
void verbs_arm(struct channel *channel, unsigned interest)
{
	if (interest)
		atomic_store(&verbs_of(channel)->armed, true); /* Pairs with channel_wake. */
}

/* An iWARP device leaves it to TCP when to give up, which can take a quarter of an hour. */
static bool has_stalled(struct verbs_channel *verbs)
{
	if (verbs->posted == verbs->finished || verbs->finished != verbs->stalled_at) {
		verbs->stalled_at = verbs->posted == verbs->finished ? 0 : verbs->finished;
		verbs->stall = deadline_after(verbs->channel.host->options.timeout * SECOND);
	}
	return deadline_passed(&verbs->stall, false);
}

/*
 * siw answers a connection before it listens to the socket, and what comes in between lies there until more comes. So a
 * new queue pair is given work only up to its first READ, which leaves no fence in the way of this.
 */
static void remind_owner(struct verbs_channel *verbs)
{
	defer_cancellation();
	ibv_post_send(verbs->pair->qp, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, &(struct ibv_send_wr *){});
}

/* An idle queue pair never notices that its peer's host has gone, so send it an empty WRITE now and then. */
void verbs_maintain(struct channel *channel, uint64_t now, bool waiting)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if (load_relaxed(&verbs->wants_doorbells)) /* An origin may be stopped between a signal and its doorbell. */
		cells_collect(verbs);
	if (verbs->running && verbs->device->is_siw && !verbs->owner && !load_relaxed(&verbs->pair->completed))
		remind_owner(verbs);
	if (verbs->running && verbs->device->iwarp && has_stalled(verbs)) {
		cause_set("its host does not answer");
		verbs_break(verbs);
		loop_heat(&channel->host->loop, channel->source, true);
	}
	if (!verbs->running || verbs->staged != verbs->finished || !verbs->probed_at) {
		verbs->probed_at = now;
	} else if (now - verbs->probed_at >= (waiting ? 0 : channel->host->options.timeout * SECOND) + SECOND / 2) {
		verbs->probed_at = now;
		work_stage(verbs, IBV_WR_RDMA_WRITE, nullptr, 0);
		work_post(verbs);
	}
}

/* An origin whose signal was seen must hear of that, as its READ may find the owner gone. */
bool verbs_drained(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	uint64_t landed = verbs->grants ? cells_last_signal(verbs) : 0;
	if (landed)
		verbs->signal_end = (uint32_t)landed;
	stream_poll(verbs);
	return verbs->finished == verbs->staged && (!verbs->owner || verbs->signal_end == verbs->signal_told);
}
