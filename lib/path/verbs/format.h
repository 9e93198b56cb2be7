/* SPDX-License-Identifier: BSD-3-Clause */
/* What the two ends of an RDMA connection say to each other. docs/formats.md describes it. */
#pragma once

#include "base/wire.h"

constexpr uint32_t RESUME_MAGIC = 0x723270U | WIRE_VERSION << 24; /* "p2r" */
constexpr unsigned UPDATE_SLOTS = 16;				  /* Receives that a channel can count on. */
constexpr size_t RING_SIZE_MIN = 4 * KIB;

/* Just below 2^32, so that every connection soon crosses what would otherwise take hours to reach. */
constexpr uint64_t FIRST_WORK = UINT32_MAX - 20;
constexpr uint32_t FIRST_UPDATE = UINT32_MAX - 3;

/* Where its sender wants the stream written. */
struct ring_offer {
	uint32_t size, rkey;
	uint64_t address;
};

/* Names a channel when it resumes, and proves that the caller is its origin. */
struct token {
	uint64_t name, secret;
};

/* A question gives the key and the slot, and its answer the rest. */
struct region_facts {
	uint64_t key, address;
	uint64_t length : 56;
	uint64_t rights : 6; /* For moves: none unless the region is exposed on the connection's device. */
	uint64_t is_live : 2;
	uint32_t slot, rkey;
};

/* The private data of a first request... */
struct [[gnu::packed]] call {
	struct hello hello;
	struct ring_offer ring;
};

/* ...of one for a new queue pair... */
struct resumption {
	uint32_t magic, attempt;
	struct token token;
	uint64_t suspect_key; /* A region that the origin would like the facts of, or 0. */
	uint32_t suspect_slot;
	uint32_t seen; /* The last update that it has received. */
};

/* ...and of the answer to either. */
struct acceptance {
	uint32_t magic, seen;
	struct ring_offer ring;
	struct token token;
	uint64_t signal_end;
	struct region_facts suspect;
	uint32_t cell_count, handle_keys_work;
};

static_assert(sizeof(struct call) <= 56 && sizeof(struct resumption) <= 56 && sizeof(struct acceptance) <= 196,
	      "InfiniBand's connection manager carries no more");

enum update_flags : uint8_t {
	UPDATE_ASKS = 1,
	UPDATE_WANTS_KEY = 2, /* The origin waits for the answer, and the owner should expose the region if need be. */
	UPDATE_ANSWERS = 4,
	UPDATE_WANTS_DOORBELLS =
		8, /* A thread of the owner sleeps until a signal comes, so an update must follow each. */
};

/* The only kind of SEND. Positions in the rings, and numbers of work, are their low halves. */
struct update {
	uint32_t number, seen;
	uint32_t end, length; /* Of new bytes in the ring. */
	uint32_t read;	      /* How far the sender has read its own ring. */
	uint32_t moves_lost;
	uint32_t signal_end; /* Past the last signal that the origin has written, or that a closing owner has found. */
	uint16_t question;
	uint8_t cell;
	enum update_flags flags;
	struct region_facts region;
};

constexpr unsigned CELLS_MAX = 127;
constexpr uint8_t NO_CELL = UINT8_MAX;

/* The sum of one origin's signals to one region. Writing it twice does no harm. */
struct signal_record {
	uint64_t total;
	uint64_t end;	/* Past the work request that wrote it. */
	uint64_t check; /* A WRITE's bytes land in no promised order. */
};

static inline uint64_t signal_check(uint64_t total, uint64_t end)
{
	uint64_t mixed = total * 0x9e3779b97f4a7c15;
	return (mixed ^ mixed >> 32 ^ end) * 0xd6e8feb86659fd93;
}

/* After the owner's ring. The origin writes the records in turn, so that one of them is always whole. */
struct cell {
	alignas(CACHE_LINE) struct signal_record records[2];
	uint8_t is_live; /* Its region has not been released. */
};
