/* SPDX-License-Identifier: BSD-3-Clause */
/* A channel between two processes of one host: a ring each way in a memfd, and a Unix socket for doorbells and death.
 */
#pragma once

#include "path/path.h"
#include "path/ring.h"
#include "path/shm/trial.h"

constexpr size_t SHM_RING_SIZE = 512 * KIB;
constexpr size_t SHM_CHUNK = 16 * KIB + RECORD_OVERHEAD;
constexpr size_t LINE_PAIR = 2 * CACHE_LINE; /* Processors fetch lines in pairs. */

constexpr size_t ECHO_WORDS = 6;

/* Positions in a ring only grow. */
struct direction {
	alignas(LINE_PAIR) _Atomic uint64_t tail;
	/* A copy of the last few bytes published, if they were no more. Then only this line crosses between the cores.
	 */
	_Atomic uint64_t echo_start, echo[ECHO_WORDS];
	_Atomic uint64_t lap_end; /* Where the bytes ended in the lap before the tail's. */
	alignas(LINE_PAIR) _Atomic uint64_t freed;
	alignas(LINE_PAIR) _Atomic uint32_t writer_armed; /* What the end that writes here wants a doorbell for. */
};

/* Direction 0 leads to the owner. */
struct shm_rings {
	char bytes[2][SHM_RING_SIZE]; /* First, so that each is whole pages. */
	struct direction directions[2];
};

struct shm_channel {
	struct channel channel;
	int fd;
	const struct identity *uncalled; /* The owner, until its backlog has had room for this socket. */
	bool awaits_welcome;		 /* Till then, what the socket brings is no doorbell. */
	struct shm_rings *rings;	 /* nullptr while connecting. */
	struct direction *outbound, *inbound;

	struct ring ring;
	char *unsent;
	uint64_t lap;
	size_t batch;
	bool on_trial; /* The trial chose the way for the last claim. */
	bool doorbell_due;
	struct trial trial;
	uint64_t maintained_head, trimmed_head;

	const char *inbound_bytes;
	uint64_t window_end; /* The position of `in_end`. */
	uint64_t tail, prefetched, freed_told;
	uint64_t echo[ECHO_WORDS];
	bool echoed; /* The last input came that way. */
};

static inline struct shm_channel *shm_of(struct channel *channel)
{
	return container_of(channel, struct shm_channel, channel);
}

void shm_stream_open(struct shm_channel *shm, struct shm_rings *rings, bool owner);
bool shm_reserve(struct channel *channel, size_t need);
void shm_publish(struct channel *channel);
bool shm_send(struct channel *channel);
int shm_receive(struct channel *channel, size_t need);
void shm_note_idle(struct channel *channel);
void shm_arm(struct channel *channel, unsigned interest);
void shm_maintain(struct channel *channel, uint64_t now, bool waiting);
