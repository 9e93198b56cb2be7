/* SPDX-License-Identifier: BSD-3-Clause */
/* A session is the owner's end of one link. Its source's lock guards it, and any thread may serve it. */
#pragma once

#include "gpu/gpu.h"
#include "owner/owner.h"

struct session {
	struct source *source;
	struct owner *owner;
	struct channel *channel;
	struct hazard hazard; /* Its origin's, with a grant. */

	struct request_region region;  /* Of the next request. */
	struct slot *slot;	       /* That region's, while `guard` holds it. */
	size_t reach[RIGHTS_MASK + 1]; /* Likewise: how much a plain request may touch, by the rights needed. */
	_Atomic uintptr_t *guard;      /* A hazard, taken only during a step. */

	/* Request numbers: the next to run, and those before which the origin knows, and wants to know, of the end. */
	uint64_t next, told, asked;
	bool blocked; /* It needs room for replies. */
	bool closing; /* It takes no new request. */
	bool idle;    /* It has looked for input, and served none since. */
	bool last_failed;

	/* Signals are cancelled while the origin has yet to report a failure to its user. */
	uint64_t failed_before, reported_before;
	uint32_t reported_moves;

	struct sender *sender; /* Of its notices. */
	char *notice_start;    /* From ACTION_NOTICE_PART. */
	size_t notice_started;
	bool present;		/* Its end would be a departure... */
	unsigned ticks_to_live; /* ...and has come, but a farewell may yet explain it. */

	struct {
		bool running;
		struct request request; /* Its width is that of all the rows. */
		struct tile tile;	/* As the owner sees it: a put reads the region. */
		struct stage *stage;
		size_t done;
		enum refusal refusal;
		uint64_t signal_add;
		char notice[NOTICE_UNIT];
	} stream;

	struct hello hello;
	struct counters counters;
	LIST_ENTRY(session) in_owner;
};

static inline bool session_is_streaming_out(const struct session *session)
{
	return session->stream.running && session->stream.request.action == P2PRMA_GET;
}

/* execute.c. Runs a bounded number of requests, and replies. Returns whether there were any, or the session's fault. */
int session_serve(struct session *session);

/* Takes over an origin's new channel, even if it fails. */
int session_open(struct owner *owner, struct channel *channel);
/* Under its lock, which stays held. */
void session_end(struct session *session);
/* Ends those that the hello's queue has left behind, so that nothing of theirs takes effect later. */
void sessions_end_earlier(struct owner *owner, const struct hello *hello);
/* Tells each origin how far its requests got, within a bounded time, and disconnects. The service has stopped. */
void sessions_close(struct owner *owner);
void sessions_add_counters(struct owner *owner, struct counters *sum);
