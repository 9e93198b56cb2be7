/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * How the two processes of a run steer each other, outside the timed part. p2prma-perf implements it over p2prma, so
 * that a handle is all it needs; the comparison does so in shared memory, so that it is the same for every library.
 */
#pragma once

#include <stddef.h>

enum side { ORIGIN, OWNER };

/* What a process does until the next message comes. */
enum waiting { WAIT_POLLING, WAIT_COMPUTING, WAIT_ASLEEP };

constexpr int PAIR_MESSAGE_MAX = 4096;

extern enum side pair_side;

/* The sides must take turns, the origin first: there is room for one message each way. */
void pair_send(const void *message, size_t length);
void pair_receive(void *message, size_t length, enum waiting waiting);

/* Ends this process if the other is gone. */
void pair_check_alive();

/* Both sides call it. Neither returns until both have. */
static inline void pair_swap(const void *mine, void *theirs, size_t length)
{
	if (pair_side == ORIGIN)
		pair_send(mine, length);
	pair_receive(theirs, length, WAIT_POLLING);
	if (pair_side == OWNER)
		pair_send(mine, length);
}

static inline void pair_meet()
{
	char nothing = 0;

	pair_swap(&nothing, &nothing, sizeof(nothing));
}
