/* SPDX-License-Identifier: BSD-3-Clause */
/* The byte stream: a ring each way, and updates that never outrun the peer's posted receives. */
#include "path/verbs/verbs.h"

/* Kept for bare acknowledgements. At most two of those are ever unacknowledged, as each answers half the slots. */
constexpr unsigned SPARE_SLOTS = 4;

static bool stage_update(struct verbs_channel *verbs, size_t length, unsigned slots)
{
	if (verbs->updates_sent - verbs->updates_acknowledged >= slots)
		work_reap(verbs);
	if (verbs->updates_sent - verbs->updates_acknowledged >= slots || !work_room(verbs, 2, sizeof(struct update)))
		return false;
	if (length) {
		struct work *work = work_stage(verbs, IBV_WR_RDMA_WRITE, verbs->unsent, length);
		work->request.wr.rdma.remote_addr = verbs->outbound.head % verbs->outbound.size;
		verbs->outbound.head += length;
	}
	struct update *update = (struct update *)work_bounce(verbs, sizeof(*update));
	*update = (struct update){
		.end = verbs->outbound.head,
		.length = (uint32_t)length,
		.moves_lost = verbs->owner ? 0 : verbs->channel.moves_lost,
		.read = verbs->read_told = verbs->read,
		.number = ++verbs->updates_sent,
		.seen = verbs->updates_told = verbs->updates_seen,
	};
	struct work *work = work_stage(verbs, IBV_WR_SEND, update, sizeof(*update));
	/* A SEND follows earlier WRITEs by itself, but could overtake a READ. */
	if (verbs->gets_end > verbs->finished)
		work->request.send_flags |= IBV_SEND_FENCE;
	return true;
}

static bool stream_stage(struct verbs_channel *verbs)
{
	struct channel *channel = &verbs->channel;
	size_t length = (size_t)(channel->out - verbs->unsent);
	if (length && !stage_update(verbs, length, UPDATE_SLOTS - SPARE_SLOTS))
		return false;
	channel->out = channel->out_end = verbs->unsent = nullptr;
	return true;
}

bool verbs_send(struct channel *channel)
{
	bool staged = stream_stage(verbs_of(channel));
	work_post(verbs_of(channel));
	return staged;
}

/* Bytes written earlier go first, so that this move's failure cancels only the signals that follow it. */
size_t verbs_move(struct channel *channel, const struct target *target, size_t offset, char *local, size_t length,
		  bool get)
{
	return stream_stage(verbs_of(channel)) ? work_move(channel, target, offset, local, length, get) : 0;
}

/* Tells the peer of room that it may be waiting for. */
static void acknowledge(struct verbs_channel *verbs)
{
	if (!channel_input(&verbs->channel))
		verbs->read = verbs->reading_end;
	if ((verbs->read - verbs->read_told >= verbs->outbound.size / 4 &&
	     stage_update(verbs, 0, UPDATE_SLOTS - SPARE_SLOTS)) ||
	    (verbs->updates_seen - verbs->updates_told >= UPDATE_SLOTS / 2 && stage_update(verbs, 0, UPDATE_SLOTS)))
		work_post(verbs);
}

static bool give_up_if_overdue(struct verbs_channel *verbs)
{
	if (likely(verbs->state < HALTED) || !deadline_passed(&verbs->deadline, true))
		return false;
	cause_set("its queue pair failed, and was not replaced in time");
	verbs_break(verbs);
	return true;
}

static void poll_all(struct verbs_channel *verbs)
{
	if (source_take_signal(verbs->channel.source))
		connection_poll(verbs);
	work_reap(verbs);
	acknowledge(verbs);
	give_up_if_overdue(verbs); /* A caller that keeps polling may keep verbs_maintain out. */
}

bool verbs_reserve(struct channel *channel, size_t need)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if ((channel->out != verbs->unsent && !verbs_send(channel)) || !ring_claim(&verbs->outbound, need))
		poll_all(verbs);
	size_t room = stream_stage(verbs) ? ring_claim(&verbs->outbound, need) : 0;
	if (room) {
		channel->out = verbs->unsent = ring_at(&verbs->outbound, verbs->outbound.head);
		channel->out_end = channel->out + MIN(room, channel->chunk);
	}
	return room;
}

int verbs_receive(struct channel *channel, size_t need)
{
	struct verbs_channel *verbs = verbs_of(channel);
	poll_all(verbs);
	if (!channel_input(channel)) {
		if (!verbs->arrival_count)
			return channel->broken ? fault(ECONNRESET, "%s", verbs->cause) : -EAGAIN;
		const struct update *arrival = &verbs->arrivals[verbs->first_arrival++ % ARRIVALS_MAX];
		verbs->arrival_count--;
		channel->in = ring_segment(verbs->inbound, verbs->outbound.size, arrival->end, arrival->length);
		channel->in_end = channel->in + arrival->length;
		verbs->reading_end = arrival->end;
		if (verbs->owner)
			channel->moves_lost = arrival->moves_lost;
	}
	return channel_input(channel) >= need ? 0 : protocol_fault("half a record");
}

/* An idle queue pair never notices that its peer's host has gone, so send it an empty WRITE now and then. */
void verbs_maintain(struct channel *channel, uint64_t now, bool waiting)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if (give_up_if_overdue(verbs)) {
		loop_heat(&channel->host->loop, channel->source, true);
	} else if (verbs->staged != verbs->finished || !verbs->probed_at) {
		verbs->probed_at = now;
	} else if (now - verbs->probed_at >= (waiting ? 0 : channel->host->options.timeout * SECOND) + SECOND / 2 &&
		   work_room(verbs, 1, 1)) {
		verbs->probed_at = now;
		work_stage(verbs, IBV_WR_RDMA_WRITE, nullptr, 0);
		work_post(verbs);
	}
}

bool verbs_drained(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	poll_all(verbs);
	return verbs->finished == verbs->staged;
}
