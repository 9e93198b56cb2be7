/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Patience with a peer. When a scheduler stops a job, the peer has not had the time that the clock shows, and may be
 * resumed later than this process. So a deadline starts afresh after a gap, and must be checked twice a second.
 */
#pragma once

#include "base/common.h"

struct deadline {
	uint64_t patience, start, last_check;
	uint64_t gaps; /* Their sum. */
};

static inline struct deadline deadline_after(uint64_t patience)
{
	uint64_t now = clock_now();
	return (struct deadline){.patience = patience, .start = now, .last_check = now};
}

/* A peer whose host `has_answered` gets the length of the gaps on top. */
static inline bool deadline_passed(struct deadline *deadline, bool has_answered)
{
	uint64_t now = clock_now();
	if (now - deadline->last_check > SECOND) {
		deadline->gaps += now - deadline->last_check;
		deadline->start = now;
	}
	deadline->last_check = now;
	return now - deadline->start >= deadline->patience + (has_answered ? deadline->gaps : 0);
}
