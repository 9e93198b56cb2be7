/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Between cores that share a cache, bulk data is best passed through it; between those that don't, through memory, at
 * up to twice the speed. Threads move, so the writer keeps to the better way and now and then tries the other.
 */
#pragma once

#include "base/common.h"

struct trial {
	bool uncached; /* The way to write now. */
	unsigned phase, chosen_laps;
	uint64_t last_end, nanoseconds, bytes;
	uint64_t cost; /* Of the chosen way, in picoseconds a byte. */
};

/* Counts a large send. */
void trial_note(struct trial *trial, size_t length);
