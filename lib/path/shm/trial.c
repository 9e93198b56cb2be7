/* SPDX-License-Identifier: BSD-3-Clause */
#include "path/shm/trial.h"

#include "path/shm/shm.h"

constexpr size_t PAUSE_MAX = 100 * MICROSECOND;
constexpr size_t TIMED_BYTES = 32 * KIB; /* The clock is read once for so many. */
constexpr size_t TRIAL_LAPS = 4U;	 /* Of the ring. A way that keeps winning is kept for longer each time. */
constexpr size_t CHOSEN_LAPS_MAX = 256U;

/* The lap after a change of way is not timed. */
enum { TIME_CHOSEN, SETTLE_OTHER, TIME_OTHER, TRIAL_PHASES };

void trial_note(struct trial *trial, size_t length)
{
	trial->bytes += length;
	if (trial->bytes % TIMED_BYTES >= length)
		return;
	uint64_t now = clock_now();
	trial->nanoseconds += MIN(now - trial->last_end, PAUSE_MAX); /* A pause may be a wait for the reader. */
	trial->last_end = now;
	unsigned phase = trial->phase, laps = phase == TIME_CHOSEN ? MAX(trial->chosen_laps, TRIAL_LAPS) : TRIAL_LAPS;
	if (trial->bytes < (phase == SETTLE_OTHER ? 1 : laps) * SHM_RING_SIZE)
		return;
	uint64_t cost = 1000 * trial->nanoseconds / trial->bytes;
	trial->nanoseconds = trial->bytes = 0;
	trial->phase = (phase + 1) % TRIAL_PHASES;
	if (phase == TIME_CHOSEN) {
		trial->cost = cost;
		trial->uncached = !trial->uncached;
	} else if (phase == TIME_OTHER && cost < trial->cost) {
		trial->chosen_laps = 2 * TRIAL_LAPS;
	} else if (phase == TIME_OTHER) {
		trial->chosen_laps = MIN(4 * MAX(trial->chosen_laps, TRIAL_LAPS), CHOSEN_LAPS_MAX);
		trial->uncached = !trial->uncached;
	}
}
