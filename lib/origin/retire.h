/* SPDX-License-Identifier: BSD-3-Clause */
/* The pipeline's last step: takes finished operations from a queue's links, and waits for them. */
#pragma once

#include "origin/queue.h"

/* Under the link's lock: takes what has finished or failed, and the news of room. */
void queue_retire(p2prma_queue *queue, struct link *link);

/* The same for each link, after a step for those that have work. Returns whether there was any. */
bool queue_advance(p2prma_queue *queue);

/* Ends the news of room for the owners of `ops` or, without them, for all. Returns whether there was any. */
bool queue_end_room_news(p2prma_queue *queue, const p2prma_op *ops, size_t count);

/* Works and sleeps until `done`. False: the time ran out. */
bool queue_wait(p2prma_queue *queue, bool (*done)(p2prma_queue *queue, void *argument), void *argument, int timeout_ms);

/* Fails as a public call with a failure's status and message, and frees that. */
int explain_failure(int status, char *message);
