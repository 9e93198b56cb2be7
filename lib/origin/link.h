/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A link is one queue's connection to one owner. Its source's lock guards it, since other threads finish its work while
 * the queue's user is busy. Two things go without that lock, for the user alone:
 *
 * - Mapped operations, while `maps` lets them.
 * - The rest of a burst, which is what a thread posts between two polls. That thread is then the link's `writer`, and
 *   others leave the link alone. If it fails to come back, the service thread takes over after a tick.
 */
#pragma once

#include "origin/dial.h"
#include "progress/event.h"

/* A point in a link's traffic. It has been reached once so many requests and moves have finished. */
struct mark {
	uint64_t requests, moves;
};

constexpr struct mark UNISSUED = {.requests = UINT64_MAX};

static inline struct mark later_mark(struct mark one, struct mark other)
{
	return (struct mark){MAX(one.requests, other.requests), MAX(one.moves, other.moves)};
}

static inline bool mark_covers(struct mark one, struct mark other)
{
	return one.requests >= other.requests && one.moves >= other.moves;
}

/* An operation that has a cookie, a destination or a transfer. The others leave no trace but their number. */
struct pending {
	struct mark end;
	void *cookie;
	struct transfer *transfer; /* Without one, it is a single request or move... */
	char *destination;	   /* ...and its reply's bytes go here. */
	uint32_t length;
	int status;
	char *message; /* On its failure; may be missing. */
};

/* An operation that is more than one record, or has to wait. */
struct transfer {
	STAILQ_ENTRY(transfer) in_backlog;
	struct operation operation;
	struct list *list; /* If it has pieces. */
	uint64_t number;   /* Of its pending entry. */
	enum route route;
	bool begun;
	bool awaited, fenced;	  /* A flush, and a fence, came right after it. */
	struct mark start, end;	  /* Of what it has sent so far. */
	size_t issued, streaming; /* Bytes so far, and those that the current request still owes. */
	size_t received;
	bool notice_begun;		    /* Some of it has gone ahead, in parts. */
	uint64_t failures_known;	    /* If the link has had more, its signal and notice are cancelled. */
	alignas(max_align_t) char copies[]; /* Of what the caller may reuse at once. */
};

/* What the queue's user does with a link. */
enum link_use : uintptr_t { MAPPING, WRITING, LOCKING };

/* The part of a queue that its links know of. */
struct link_table {
	struct link *_Atomic *links; /* By peer number. Changed under the origin's lock. */
	size_t places;
	size_t unlocked_places;	  /* The same, or 0 where the kernel denies membarrier. */
	_Atomic uintptr_t use;	  /* From link_enter to link_leave: a peer's address plus a link_use. */
	atomic_bool dormant_news; /* A dormant link needs its user. */
	struct event_count event; /* The user sleeps on this... */
	struct ready_fd ready;	  /* ...or this. */
	uint32_t number;	  /* Both for hellos. */
	_Atomic uint32_t generation;
};

struct link {
	struct peer *peer;
	_Atomic uint64_t
		*_Atomic maps[2]; /* `hazard`, or nullptr: for mapped operations without a signal, and with one. */
	_Atomic uint64_t *hazard; /* With a grant. */
	void *_Atomic writer;
	bool holds;		 /* The writer may hold back even what should go promptly. */
	unsigned rerouted_flags; /* The handle flags of remotes whose operations may need another route. */
	struct channel *channel; /* nullptr unless connected. */
	enum path_id path;

	uint64_t key;  /* Of the last REQUEST_REGION... */
	uint32_t slot; /* ...and its slot. */
	unsigned credits;
	uint64_t requests, acknowledged;
	struct mark asked;	   /* Word will come when so many have finished. */
	struct mark untracked;	   /* The end of the last request, and move, that has no pending entry. */
	struct mark last_write;	   /* Past the last moved put, and the requests before it. */
	struct mark transfers_end; /* Of those that have been issued. */
	struct mark awaited, fence;

	struct pending *pending; /* A ring. Only the user appends and retires. */
	size_t capacity;
	uint64_t appended, retired;
	uint64_t answering, announced; /* Where the search for a reply's entry, and for a completion, goes on. */
	size_t receive_left;
	bool receiving_last; /* Its request has finished once those bytes have come. */
	STAILQ_HEAD(, transfer) backlog;
	struct transfer *last_in_backlog;

	/* When to send: see burst.h. */
	uint64_t syncs, posts_sent, burst_start, held_since;
	unsigned burst_poll, eager_sends, unheld_posts, backoff, kernel_copies;
	bool long_bursts, blocked;
	bool wakes_owner;  /* Small operations are served, though it may be asleep. */
	bool lone_flush;   /* This burst was one request and a flush... */
	bool flush_likely; /* ...or the last was, and this is its first post. That then goes at once, and asks for an
			      answer. */

	uint64_t failures, failures_reported; /* Of operations without a cookie. */
	struct pending failure;		      /* The first of them that the queue has yet to take. */
	uint64_t reported_requests;	      /* For ACTION_REPORTED. */
	uint32_t reported_moves;
	bool report_due;
	bool presence_due; /* An ACTION_PRESENCE. */

	struct source *source;
	struct link_table *table;
	void *thread; /* Whose polls should step it. */
	atomic_bool needs_user;
	bool makes_fd_ready;	     /* It is a reason for the queue's descriptor. */
	bool in_use;		     /* The user has yet to see the end of its last operation. */
	bool wants_room;	     /* Submit has refused an operation... */
	unsigned wants_credit;	     /* ...or a notice, which takes so many. */
	bool has_room_news;	     /* The user's own: it would take that now. */
	bool dialing, dial_awaited;  /* By p2prma_remote_connect. */
	struct pending dial_failure; /* For the same. */
	bool is_busy, has_failed;    /* The user's own: it is in the queue's list of those. */
	uint64_t batch;		     /* Likewise: the last that it was sent for. */
	unsigned idle_polls;	     /* Likewise. After a few it is dormant... */
	bool dormant; /* ...and polls pass it by. It is busy only since nobody has asked for an answer. */
	TAILQ_ENTRY(link) in_busy;
	SLIST_ENTRY(link) in_failed;

	/* With GPU memory. */
	struct stage *sending_stage, *receiving_stage;
	size_t staged_bytes; /* Of the reply that is being received. */
	struct gpu_mapping *gpu_mappings;
	uint64_t recalls_seen; /* As it has told the owner. */

	struct counters counters;
	struct dial dial;
};

/* Gives the peer's link if it is among the first `places`. It stays until link_leave, or for as long as it is busy. */
static always_inline_ struct link *link_enter(struct link_table *table, size_t places, const p2prma_remote *remote,
					      enum link_use use)
{
	store_relaxed(&table->use, (uintptr_t)remote->peer + use);
	atomic_signal_fence(memory_order_seq_cst); /* Pairs with the barriers in connection.c. */
	return likely(remote->peer_number < places) ? load_relaxed(&table->links[remote->peer_number]) : nullptr;
}

static always_inline_ void link_leave(struct link_table *table)
{
	store_release(&table->use, 0); /* Pairs with the load in current_use. */
}

static inline struct pending *pending_at(const struct link *link, uint64_t number)
{
	return &link->pending[number & (link->capacity - 1)];
}

static inline bool link_has_reached(const struct link *link, struct mark mark)
{
	return link->acknowledged >= mark.requests &&
	       (likely(!mark.moves) || !link->channel || link->channel->moves_done >= mark.moves);
}

/* The end of all that has been issued. The owner's word on a request also covers the moved puts before it. */
static inline struct mark link_end(const struct link *link)
{
	uint64_t writes = link->requests == link->last_write.requests ? link->last_write.moves : 0;
	return (struct mark){link->requests, MAX(MAX(link->transfers_end.moves, link->awaited.moves), writes)};
}

static inline bool link_is_idle(const struct link *link)
{
	return STAILQ_EMPTY(&link->backlog) && link_has_reached(link, link_end(link));
}

static inline bool link_has_room(const struct link *link)
{
	return link->appended - link->retired < P2PRMA_QUEUE_DEPTH;
}

/* Grows with whatever is given to the channel. */
static inline uint64_t link_posts(const struct link *link)
{
	return link->requests + link->syncs + link->channel->moves_posted;
}

static inline bool link_starts_burst(const struct link *link)
{
	return link_posts(link) == link->burst_start;
}

static inline struct loop *link_loop(const struct link *link)
{
	return &link->peer->origin->host->loop;
}

static inline bool link_has_unsent(const struct link *link)
{
	return link->channel && link->posts_sent != link_posts(link);
}

/* It has something to send, or to ask for. */
static inline bool link_must_send(const struct link *link)
{
	return link->blocked || link_has_unsent(link) || !mark_covers(link->asked, link->awaited);
}

/* It has work that no reply will prompt. */
static inline bool link_is_pushing(const struct link *link)
{
	return link->dialing || link->blocked || !STAILQ_EMPTY(&link->backlog);
}
