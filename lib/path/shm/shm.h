/* SPDX-License-Identifier: BSD-3-Clause */
/* A channel between two processes of one host: a ring each way in a memfd, and a Unix socket for doorbells and death.
 */
#pragma once

#include "path/path.h"
#include "path/ring.h"
#include "path/shm/trial.h"

#define SHM_CELLS 128
#define SHM_BULK_SIZE (512 * KIB)
#define SHM_CHUNK (64 * KIB)
#define APART _Alignas(2 * CACHE_LINE) /* Processors fetch lines in pairs. */

/* One send. A short one fits, so that it and the news of it cross between the cores in one cache line. */
struct cell {
	_Atomic uint32_t number; /* From 1. */
	uint32_t length;
	union {
		char bytes[CACHE_LINE - 8];
		uint64_t bulk_end;
	};
};

struct direction {
	APART struct cell cells[SHM_CELLS];
	APART _Atomic uint32_t cells_read;
	_Atomic uint64_t bulk_read;
	APART _Atomic uint32_t writer_armed; /* What the end that writes here wants a doorbell for. */
};

/* Direction 0 leads to the owner. */
struct shm_rings {
	char bulk[2][SHM_BULK_SIZE]; /* First, so that each is whole pages. */
	struct direction directions[2];
	/*
	 * A cell that the two ends take turns to write. Reading it brings the line here for the answer, so a round trip
	 * moves a line twice instead of four times.
	 */
	APART struct cell mailbox;
};

struct shm_channel {
	struct channel channel;
	int fd;
	bool owner;
	const struct identity *uncalled; /* The owner, until its backlog has had room for this socket. */
	struct shm_rings *rings;	 /* NULL while connecting. */
	struct direction *outbound, *inbound;
	struct ring bulk;
	const char *inbound_bulk;
	char *unsent;
	uint32_t cells_sent, cells_freed, cells_read, cells_told;
	uint64_t bulk_read, bulk_told;
	size_t last_length, expected; /* Of inbound sends. */
	bool has_mailbox;	      /* It is this end's turn. */
	bool mailbox_written;	      /* And not looked at since. */
	uint64_t mailbox_pause, first_look_at;
	uint64_t crossing;  /* How long the mailbox has lately taken to get here. */
	size_t burst;	    /* How much of the bulk ring it has filled since it was last idle. */
	bool batching;	    /* The last claim was for records that may share a send. */
	size_t last_batch;  /* The length of the last send, if its claim was. */
	uint64_t taken_end; /* The lines from the head to here are in this core's cache. */
	bool on_trial;	    /* The trial chose the way for the last claim. */
	bool doorbell_due;
	struct cell letter; /* The last from the mailbox. */
	struct trial trial;
	uint64_t tended_head, trimmed_head;
};

static inline struct shm_channel *shm_of(struct channel *channel)
{
	return container_of(channel, struct shm_channel, channel);
}

void shm_stream_open(struct shm_channel *shm, struct shm_rings *rings, bool owner);
bool shm_reserve(struct channel *channel, size_t need);
bool shm_send(struct channel *channel);
int shm_receive(struct channel *channel, size_t need);
void shm_arm(struct channel *channel, unsigned interest);
void shm_tend(struct channel *channel, uint64_t now, bool waiting);
