/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * When a link sends. A burst is what a thread posts between two polls.
 *
 * A send costs many times what a record does, so a burst's records share one, at their thread's next poll. But nothing
 * says that a poll will come. So the first few go at once, and fewer if the last burst was long. If a burst was held in
 * vain, the next so many posts are not held at all, and more of them each time.
 */
#pragma once

#include "origin/link.h"
#include "progress/wait.h"

void burst_start(struct link *link);

/* These two surround a post. `prompt`: it must go with no further call. */
static inline void burst_begin_post(struct link *link)
{
	if (thread_polls != link->burst_poll)
		burst_start(link);
}

void burst_send_or_hold(struct link *link, bool prompt);

/* Sends what has been held. */
void burst_send(struct link *link);

/* A burst was held in vain. */
void burst_back_off(struct link *link);
