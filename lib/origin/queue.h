/* SPDX-License-Identifier: BSD-3-Clause */
/* A queue: its links, and the pipeline's last step, which retires their operations. Only its user touches it. */
#pragma once

#include "origin/connection.h"

struct completion {
	void *cookie;
	int status;
	char *message;
};

enum : unsigned { WOKEN = 1, WAKER = 2 };

struct p2prma_queue {
	struct link_table table;
	struct owner *owner;  /* Its context's. */
	bool stores_buffered; /* A mapped store may not be visible yet. */
	bool copied;	      /* Likewise for the kernel's copies, whose burst a flush must end too. */
	bool wants_room, has_room_news;
	bool refused;	     /* Since its last news, p2prma_submit has given -EAGAIN. */
	bool makes_fd_ready; /* It is a reason for its own descriptor. */
	unsigned links_in_use;
	unsigned cookies; /* Accepted, and not yet polled. */
	unsigned first_completion, completion_count;
	struct completion unreported; /* The first failure without a cookie. */
	TAILQ_HEAD(, link) busy;      /* Those in use, or that want room. The dormant come last. */
	SLIST_HEAD(, link) failed;

	atomic_uint wakes; /* WOKEN, and a WAKER for each call of p2prma_wake that is under way. */
	struct origin *origin;
	uint64_t batches; /* Calls of p2prma_submit with several operations. */
	LIST_ENTRY(p2prma_queue) in_origin;
	struct completion completions[P2PRMA_QUEUE_DEPTH];
};

static inline void queue_complete(p2prma_queue *queue, struct completion completion)
{
	queue->completions[(queue->first_completion + queue->completion_count++) % P2PRMA_QUEUE_DEPTH] = completion;
}

static inline bool queue_has_news(const p2prma_queue *queue)
{
	return queue->completion_count || queue->unreported.status || queue->has_room_news;
}

/* Ends each call that may have changed what the queue's descriptor should say. */
static inline void queue_announce(p2prma_queue *queue)
{
	ready_fd_set(&queue->table.ready, &queue->makes_fd_ready, queue_has_news(queue));
}

/* Both under the origin's lock. The second sends every call in a forked child down the way that checks for that. */
void queue_add_counters(const p2prma_queue *queue, struct counters *sum);
void queue_make_inert(p2prma_queue *queue);
