/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A queue, its links and their operations. A link is one queue's connection to one owner, with its operations in order.
 *
 * The queue's lock guards all of it, because the loop finishes work while the queue's user is busy elsewhere. Only the
 * lanes are read without it, by that user, for mapped operations.
 */
#pragma once

#include "base/descriptor.h"
#include "origin/dial.h"

#define LINK_DEPTH P2PRMA_QUEUE_DEPTH /* Records under way to one owner. */

/* Copies of what the caller may reuse at once, for an operation that has to wait. */
struct kept {
	char local[P2PRMA_COPY_MAX], expected[P2PRMA_COPY_MAX], notice[P2PRMA_NOTICE_MAX];
};

#define RUN_GETS_MAX 32

enum record_kind {
	RECORD_SINGLE,
	RECORD_RUN, /* Any number of short operations that need nothing but an acknowledgement. */
	RECORD_GETS /* Short served gets and fetch-adds of one width, a request each. The tile has a row for each. */
};

/* One operation, or a run of short ones. */
struct operation {
	struct operation *next;
	void *cookie;
	int status;
	enum record_kind kind : 8;
	enum route route : 8;
	/* Its requests and moves end before these, which are 0 if it has none. */
	uint64_t end_request, end_move;
	uint64_t request_after_moves; /* Once that has finished, so have the moves. */
	size_t received;
	struct tile tile;

	union {
		char *destinations[RUN_GETS_MAX];
		/* Needed only until it is issued. */
		struct {
			p2prma_remote *remote;
			size_t offset, extent;
			bool begun, signals;
			uint16_t notice_length;
			uint64_t signal_add;
			const void *notice;
			size_t issued, streaming; /* Bytes so far, and those that the current request still owes. */
			uint64_t after;		  /* A fence: so many records must retire before it goes direct. */
			uint64_t failures_known;  /* If the link has had more, its signal and notice are cancelled. */
			struct kept *kept;
		};
	};
};

struct link {
	struct source source;
	p2prma_queue *queue;
	struct peer *peer;
	struct channel *channel; /* NULL unless connected. */
	enum path_id path;
	bool express;  /* Connected, with nothing unissued and no fence in force. */
	bool may_park; /* Parking the queue's lock needs a barrier that the kernel may deny. */
	bool dialing, push_due, forgive_due;
	bool push_soon;	   /* More may follow, but if the user goes away the loop must send what there is. */
	bool awaited;	   /* By p2prma_remote_connect. */
	bool wants_room;   /* Submit has refused an operation for it... */
	bool wants_credit; /* ...or a notice. */
	atomic_bool needs_polling;
	int last_fault;

	struct operation *first, *last, *unissued;
	uint64_t appended, retired;
	unsigned sends;		/* Every so many, it looks for replies. */
	uint64_t fence, settle; /* Counts of records: before the last fence, and whose end somebody is waiting for. */
	TAILQ_ENTRY(link) in_busy;
	bool in_batch; /* Of one p2prma_submit. */
	struct link *next_in_batch;

	uint64_t aim_key; /* Of the last ACTION_AIM. */
	uint32_t aim_slot;
	uint64_t requests, acknowledged;
	uint64_t answer_expected;     /* The owner will tell when this many have finished. */
	uint64_t request_after_moves; /* That of the last operation with moves. */
	struct operation *receiving;
	size_t receive_left;
	unsigned credits;

	uint64_t failures, failures_reported; /* Of operations without a cookie. */
	uint64_t forgiven_requests;
	uint32_t forgiven_moves;
	LIST_ENTRY(link) in_failed;

	/* With a grant. */
	_Atomic uint64_t *hazard;
	const _Atomic uint32_t *owner_polling;
	bool same_pids;
	uint64_t burst, burst_waits; /* Small moves since the queue had waited so many times. */

	/* With GPU memory. */
	struct stage *sending_stage, *receiving_stage;
	size_t staged_bytes; /* Of the reply that is being received. */
	struct loan *loans;
	_Atomic uint64_t recalls_seen; /* As it has told the owner. */

	struct dial dial;
};

enum lane_kind {
	LANE_PLAIN,   /* Mapped operations may go. */
	LANE_ORDERED, /* Their signals too, as nothing is under way or has failed. */
	LANE_KINDS
};

struct failure {
	int status;
	char text[ERROR_TEXT_SIZE];
};

/* Where the next short operation goes, if it is like the last. It holds only while the queue's lock stays parked. */
struct run {
	uint64_t name; /* Its remote's serial, plus its run_kind. */
	size_t small_reach;
	struct link *link;
	struct channel *channel;
	struct operation *record;
	struct traffic *traffic;
};

struct p2prma_queue {
	/* The user's own. */
	struct p2prma_queue_head_ head;
	struct link **links; /* By peer number. */
	uint32_t link_count;
	struct lock lock;
	/*
	 * Between short operations the user leaves the lock held, since taking it would wait for the last one's
	 * stores to the ring. Whoever clears `parked` has the lock, once the user is not `inside`.
	 */
	atomic_bool parked, inside;
	_Atomic uint64_t waits; /* Flushes and polls. */
	struct run run;

	struct origin *origin;
	struct operation *spare_operations;
	unsigned spare_count;
	struct kept *spare_kept;
	TAILQ_HEAD(, link) busy; /* Those with operations. */
	LIST_HEAD(, link) failed;
	_Atomic pthread_t user; /* Whose polls should help with its links. */
	atomic_bool waiting;

	unsigned first_completion, completion_count;
	unsigned cookies; /* Accepted, and not yet polled. */
	bool wants_room, has_room_news;
	struct waitpoint waitpoint;
	struct beacon beacon;

	struct counters counters;
	LIST_ENTRY(p2prma_queue) in_origin;
	struct failure unreported; /* The first without a cookie. */
	struct failure latest;	   /* Of any kind. */

	p2prma_completion completions[P2PRMA_QUEUE_DEPTH];
	/* An open lane holds its link's hazard. Only the queue's user opens one; anyone with the lock closes it. */
	_Atomic uint64_t *_Atomic lanes[LANES][LANE_KINDS];
};

static inline bool queue_unpark(p2prma_queue *queue)
{
	return load_relaxed(&queue->parked) && atomic_exchange(&queue->parked, false);
}

/* For the queue's user. */
static inline void queue_lock(p2prma_queue *queue)
{
	if (!queue_unpark(queue))
		lock_take(&queue->lock);
}

static inline void queue_unlock(p2prma_queue *queue)
{
	lock_release(&queue->lock);
}

/* Follows anything that may have ended an operation. Returns whether that may have woken the user. */
static inline bool queue_announce(p2prma_queue *queue)
{
	return unlikely(queue->beacon.fd >= 0) &&
	       beacon_set(&queue->beacon, queue->completion_count || queue->unreported.status || queue->has_room_news);
}

/* The same, and unlocks. */
static inline bool queue_publish(p2prma_queue *queue)
{
	bool woke = queue_announce(queue);
	queue_unlock(queue);
	return woke;
}

static inline void queue_complete(p2prma_queue *queue, void *cookie, int status)
{
	unsigned place = (queue->first_completion + queue->completion_count++) % P2PRMA_QUEUE_DEPTH;
	queue->completions[place] = (p2prma_completion){cookie, status};
}

static inline void link_set_lane(const struct link *link, enum lane_kind kind, bool open)
{
	uint32_t lane = peer_lane(link->peer);
	if (lane)
		store_relaxed(&link->queue->lanes[lane][kind], open ? link->hazard : NULL);
}

/* For the queue's user, after any operation that did not take a lane. */
static inline void queue_unsettle(p2prma_queue *queue)
{
	queue->head.settled_at = UINT64_MAX;
}

static inline bool link_has_room(const struct link *link)
{
	return link->appended - link->retired < LINK_DEPTH;
}

/* operation.c: records, and how operations end. */
bool operations_restock(p2prma_queue *queue);
void operations_free(p2prma_queue *queue);
void link_turn_busy(struct link *link);
/* Makes the caller's small buffers, and its remote, free to go. Returns 0, or a GPU's fault. */
int operation_keep(p2prma_queue *queue, struct operation *operation);
void operation_unkeep(p2prma_queue *queue, struct operation *operation);
/* For the reason in last_cause(). */
void operation_fail(struct link *link, struct operation *operation, int status);
void link_note_fault(struct link *link, int status);
/* Completes those at the front that have finished, or else all. Returns whether there were any. */
bool link_retire(struct link *link, bool all);
/* Fails as a public call with the unreported failure, if there is one, and lets signals flow again. */
int queue_report(p2prma_queue *queue);
/* Brings what is derived from a link's state up to date. */
void link_review(struct link *link);

/* Appends the first spare record, which the caller has filled in. */
static inline void link_append(struct link *link)
{
	p2prma_queue *queue = link->queue;
	struct operation *operation = queue->spare_operations;
	queue->spare_operations = operation->next;
	queue->spare_count--;
	operation->next = NULL;
	if (link->last) {
		link->last->next = operation;
	} else {
		link->first = operation;
		link_turn_busy(link);
	}
	link->last = operation;
	link->appended++;
}

/* issue.c. Returns whether all of it is now on its way, done or failed. */
bool link_issue(struct link *link, struct operation *operation);
/* Fails one that is not all issued, for the reason in last_cause(), and drops its signal and notice. */
void link_abandon(struct link *link, struct operation *operation, int status);
/* Issues and sends what it can. Returns whether it got anywhere. */
bool link_push(struct link *link);

/* reply.c. Returns whether there were any, or the link's fault. */
int link_receive(struct link *link);
bool link_move_failed(struct channel *channel, uint64_t move);

/* loan.c. Where that GPU reaches the first byte of an attached remote with a ticket, or NULL. */
char *link_borrow(struct link *link, const p2prma_remote *remote, struct gpu *gpu);
/* Those of revoked regions, or else all. */
void link_return_loans(struct link *link, bool all);

/* Needs no lock. */
static inline bool link_is_recalled(const struct link *link)
{
	uint64_t seen = load_acquire(&link->recalls_seen); /* Pairs with tell_recalls_seen. */
	return unlikely(seen) && seen <= load_relaxed(&link->peer->header->recalls);
}

/* link.c. NULL if out of memory. */
struct link *link_for(p2prma_queue *queue, struct peer *peer);
void link_dial(struct link *link);
bool link_step(struct link *link);
/* The user's last word to a link: has the loop finish what is left or, if `polling`, keeps events from waking it. */
void link_attend(struct link *link, bool polling);
/* Needs the loop's lock too. */
void link_close(struct link *link);

/* Asks for the end of all that was posted so far to be made known. */
static inline void link_settle(struct link *link)
{
	link->settle = link->appended;
	link->push_due = true;
}

/* queue.c. Polls the queue's links, and waits until `done`, which runs under the lock. False: the time ran out. */
bool queue_wait(p2prma_queue *queue, bool (*done)(p2prma_queue *queue, void *argument), void *argument, int timeout_ms);
void queue_make_inert(p2prma_queue *queue);
void queue_add_counters(const p2prma_queue *queue, struct counters *sum);

/* submit.c. Sends what is due. It reads replies only when they may be in the way. */
void link_set_going(struct link *link);
/* The general way in, which waits for room. */
int queue_post(p2prma_queue *queue, const p2prma_op *op, bool signals);
/* The same for a contiguous put or get. `signal_add` may be NULL. */
int queue_post_transfer(p2prma_queue *queue, p2prma_remote *remote, size_t offset, void *local, size_t length, bool put,
			const uint64_t *signal_add);
