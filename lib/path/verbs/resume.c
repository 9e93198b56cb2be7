/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Takes a channel's completions, and carries its work over to a new queue pair. The peer says how far it had got, since
 * it may have reused memory that an update or a signal vouched for. Only later work is posted again.
 */
#include "path/verbs/verbs.h"

constexpr unsigned FRUITLESS_FAILURES_MAX = 3;

/* Turns it into a harmless READ, which keeps its place and confirms what came before. */
static void drop_move(struct verbs_channel *verbs, struct work *work, enum refusal refusal)
{
	known_region_forget(verbs, work->slot, work->key);
	work_let_go(verbs, work);
	work_make_confirmation(verbs, work);
	work->request.send_flags = IBV_SEND_SIGNALED;
	verbs->channel.moves_lost += verbs->channel.move_failed(&verbs->channel, work->request.wr_id, refusal);
}

/* Nothing after a refused request has run. Fails the moves to its region, and the signals that would vouch for them. */
static void drop_stale_moves(struct verbs_channel *verbs, uint64_t key)
{
	uint32_t lost_before = verbs->channel.moves_lost;
	verbs->drops++;
	verbs->checked_key = 0; /* Its signal may be cancelled. */
	for (uint64_t number = verbs->finished; number < verbs->staged; number++) {
		struct work *work = work_at(verbs, number);
		if (work->key == key)
			drop_move(verbs, work, REFUSED_STALE);
		else if (work->is_signal && verbs->channel.moves_lost != lost_before)
			drop_move(verbs, work, REFUSED_CANCELED);
		else if (work->request.opcode == IBV_WR_SEND)
			group_send_slot(verbs, work->update)->moves_lost = verbs->channel.moves_lost;
	}
}

static bool is_allowed(const struct work *work, const struct region_facts *facts)
{
	size_t length = 0;
	for (int i = 0; i < work->request.num_sge; i++)
		length += work->pieces[i].length;
	if (work->is_signal)
		return facts->is_live;
	return facts->rights & (work->request.opcode == IBV_WR_RDMA_READ ? P2PRMA_READ : P2PRMA_WRITE) &&
	       work->request.wr.rdma.rkey == facts->rkey &&
	       range_fits(work->request.wr.rdma.remote_addr - facts->address, length, facts->length);
}

/* The key of the region whose move was refused, or 0. On iWARP only the owner's facts can tell. */
static uint64_t find_refused(struct verbs_channel *verbs, const struct queue_pair *old,
			     const struct region_facts *facts)
{
	uint64_t blamed = load_relaxed(&old->failed_work);
	if (!verbs->device->iwarp) {
		bool refused = atomic_load(&old->failure) == IBV_WC_REM_ACCESS_ERR && blamed < verbs->posted &&
			       blamed >= verbs->finished;
		if (refused)
			work_finish_before(verbs, blamed);
		return refused ? work_at(verbs, blamed)->key : 0;
	}
	for (uint64_t number = verbs->finished; facts->key && number < verbs->staged; number++)
		if (work_at(verbs, number)->key == facts->key && !is_allowed(work_at(verbs, number), facts))
			return facts->key;
	return 0;
}

static void carry_over(struct verbs_channel *verbs, struct queue_pair *old, const struct acceptance *peer)
{
	work_finish_before(verbs, atomic_load(&old->completed));
	uint64_t stale_key = verbs->owner ? 0 : find_refused(verbs, old, &peer->suspect);
	work_finish_arrived(verbs, peer->seen, peer->signal_end);
	if (stale_key)
		drop_stale_moves(verbs, stale_key);
	if (verbs->device->iwarp)
		verbs->replay_end = verbs->posted;
	bool fruitless = !stale_key && verbs->finished == verbs->finished_at_failure;
	verbs->fruitless_failures = fruitless ? verbs->fruitless_failures + 1 : 0;
	verbs->finished_at_failure = verbs->finished;
	if (!verbs->owner && verbs->fruitless_failures >= FRUITLESS_FAILURES_MAX) {
		enum ibv_wc_status failure = atomic_load(&old->failure);
		cause_set("its queue pairs keep failing: %s", failure ? ibv_wc_status_str(failure) : "work is refused");
		verbs_break(verbs);
	}
	queue_pair_close(verbs, old);
}

/* A record never wraps, and room is acknowledged by quarters, which a claim and its skip must leave over. */
static void start(struct verbs_channel *verbs)
{
	verbs->outbound.size = verbs->peer_ring.size;
	verbs->channel.chunk = MIN(verbs->ring_size, verbs->peer_ring.size) / 8 * 3;
	bounce_claim(verbs, 1, 1);
}

static never_inline void take_news(struct verbs_channel *verbs)
{
	defer_cancellation();
	struct queue_pair *old = verbs->pair;
	pthread_mutex_lock(&verbs->lock);
	store_relaxed(&verbs->has_news, false);
	verbs->pair = verbs->newest;
	if (verbs->pair)
		verbs->pair->taken = true;
	bool ended = verbs->end_status;
	questions_take_exposure(verbs);
	pthread_mutex_unlock(&verbs->lock);
	if (verbs->pair != old) {
		if (old)
			carry_over(verbs, old, &verbs->pair->accepted);
		else
			start(verbs);
		verbs->posted = verbs->finished;
		verbs->running = !verbs->channel.broken;
		/* The side that connected must be the first to send. Until that is answered, see remind_owner. */
		if (verbs->device->iwarp && !verbs->owner) {
			verbs->replay_end = MAX(verbs->replay_end, verbs->finished + 1);
			if (verbs->staged == verbs->finished)
				work_stage_confirmation(verbs);
		}
		work_post(verbs);
	}
	if (ended && verbs->pair) /* The peer's last updates came first, but another thread may have them in hand. */
		group_detach(verbs, verbs->pair);
	if (ended)
		verbs_break(verbs);
}

void work_reap(struct verbs_channel *verbs)
{
	if (unlikely(atomic_load(&verbs->has_news))) /* Pairs with channel_end and hand_over, also behind verbs_arm. */
		take_news(verbs);
	struct queue_pair *pair = verbs->pair;
	if (unlikely(!pair))
		return;
	group_poll(verbs);
	/* Both pair with take_completion. */
	bool failed = atomic_load(&pair->failure);
	uint64_t completed = atomic_load(&pair->completed);
	uint64_t completions = load_relaxed(&pair->completions);
	count_event(verbs->channel.counters, VERBS_COMPLETIONS, completions - pair->counted);
	pair->counted = completions;
	bool replaying = verbs->finished < verbs->replay_end;
	work_finish_before(verbs, completed);
	if (unlikely(replaying))
		work_post(verbs);
	if (unlikely(failed) && verbs->running)
		work_halt(verbs);
}
