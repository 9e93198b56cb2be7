/* SPDX-License-Identifier: BSD-3-Clause */
/* The requests and replies that every path carries. docs/formats.md describes them. */
#pragma once

#include "base/handle.h"
#include "base/tile.h"

#define WIRE_VERSION 1
#define HELLO_MAGIC (0x693270U | WIRE_VERSION << 24)   /* "p2i", from the origin */
#define WELCOME_MAGIC (0x6f3270U | WIRE_VERSION << 24) /* "p2o", from the owner */

/* The first thing that an origin sends. */
struct hello {
	uint32_t magic;
	struct identity identity;
};

/* Takes the same time wherever the difference is, so that it tells a stranger nothing about the secret. */
static inline bool hello_matches(const struct hello *hello, const struct identity *identity)
{
	const unsigned char *theirs = (const void *)&hello->identity, *mine = (const void *)identity;
	unsigned difference = hello->magic ^ HELLO_MAGIC;
	for (size_t i = 0; i < sizeof(*identity); i++)
		difference |= theirs[i] ^ mine[i];
	return !difference;
}

/* Beside the public actions. The first three do not count as requests. */
enum {
	ACTION_SYNC = 0x80, /* One byte alone: asks for a REPLY_DONE. */
	ACTION_FORGIVE,	  /* A header: the origin has reported the failures of `offset` requests and `width` lost moves.
			   */
	ACTION_AIM,	  /* A header's first two words: the region for the short requests that follow. */
	ACTION_SHORT_PUT, /* A short_request, and then its bytes. */
	ACTION_SHORT_GET,
	ACTION_SHORT_SIGNAL,   /* A short put, with the amount to add before its bytes. */
	ACTION_SHORT_FETCH_ADD /* A short_request for 8 bytes, and then the amount to add to them. */
};

#define AIM_SIZE (2 * sizeof(uint64_t))
#define SHORT_WIDTH_BITS 14
#define SHORT_WIDTH_MAX ((size_t)1 << SHORT_WIDTH_BITS)
#define SHORT_OFFSET_LIMIT ((uint64_t)1 << (56 - SHORT_WIDTH_BITS))

/* One word for a plain, contiguous operation, since on shm a run of them costs by the cache line. */
static inline uint64_t short_request(unsigned action, size_t offset, size_t width)
{
	return (((offset << SHORT_WIDTH_BITS) + width - 1) << 8) + action;
}

static inline bool short_fetches(unsigned action)
{
	return action == ACTION_SHORT_GET || action == ACTION_SHORT_FETCH_ADD;
}

/* With all that follows its word. */
static inline size_t short_size(unsigned action, size_t width)
{
	return sizeof(uint64_t) + (action == ACTION_SHORT_SIGNAL ? sizeof(uint64_t) : 0) +
	       (action == ACTION_SHORT_GET ? 0 : width);
}

static inline size_t short_width(uint64_t word)
{
	return (word >> 8) % SHORT_WIDTH_MAX + 1;
}

static inline size_t short_offset(uint64_t word)
{
	return word >> (8 + SHORT_WIDTH_BITS);
}

enum request_flags {
	REQUEST_ROWS = 1,	/* A struct request_rows follows. */
	REQUEST_SIGNAL = 2,	/* Then 8 bytes to add to the signal. */
	REQUEST_NOTICE = 4,	/* Then `notice_last` + 1 bytes of notice. */
	REQUEST_FETCH = 8,	/* An atomic's old values are wanted. */
	REQUEST_STREAM = 16,	/* A put's or get's bytes are no part of a record, so they may be any number. */
	REQUEST_CONTINUES = 32, /* Part of the same operation as the last request: skipped in silence if that failed. */
	REQUEST_COOKIE = 64,	/* Its failure cancels no later signal. */
	REQUEST_FLAGS = 127
};

/* A record is this header, what its flags add, the packed source, and then the packed expected values. */
struct request {
	uint8_t action, type, flags, notice_last;
	uint32_t slot;
	uint64_t key;
	uint64_t offset;
	uint64_t width;
};

/* Word by word: a wider copy of a header that was just built would stall until its narrow stores had retired. */
typedef uint64_t wire_word __attribute__((aligned(1), may_alias));

static always_inline_ void request_write(char *to, struct request request)
{
	wire_word *words = (wire_word *)to;
	words[0] = request.action | (uint64_t)request.type << 8 | (uint64_t)request.flags << 16 |
		   (uint64_t)request.notice_last << 24 | (uint64_t)request.slot << 32;
	words[1] = request.key;
	words[2] = request.offset;
	words[3] = request.width;
}

/* Each word is read once, since the peer may change it. */
static always_inline_ struct request request_read(const char *from)
{
	const volatile wire_word *words = (const wire_word *)from;
	uint64_t first = words[0];
	return (struct request){(uint8_t)first,
				(uint8_t)(first >> 8),
				(uint8_t)(first >> 16),
				(uint8_t)(first >> 24),
				(uint32_t)(first >> 32),
				words[1],
				words[2],
				words[3]};
}

struct request_rows {
	uint64_t rows, stride;
};

/* The most data in one record, and the most beside it. A record is contiguous in every path's buffers. */
#define PIECE_MAX (32 * KIB)
#define RECORD_OVERHEAD (sizeof(struct request) + sizeof(struct request_rows) + sizeof(uint64_t) + P2PRMA_NOTICE_MAX)
#define STREAM_MAX (16 * MIB)

/* The bytes between a header and its data. */
static inline size_t request_extras_size(const struct request *request)
{
	return (request->flags & REQUEST_ROWS ? sizeof(struct request_rows) : 0) +
	       (request->flags & REQUEST_SIGNAL ? sizeof(uint64_t) : 0) +
	       (request->flags & REQUEST_NOTICE ? request->notice_last + 1U : 0);
}

/* How many times a record holds its tile's bytes. */
static inline size_t action_operands(unsigned action)
{
	return action == P2PRMA_COMPARE_SWAP ? 2 : action_has_source(action);
}

/* The most bytes of a tile in one request, on a channel that can reserve `chunk`. */
static inline size_t piece_limit(size_t chunk, unsigned action)
{
	return MIN(PIECE_MAX, align_down(chunk - RECORD_OVERHEAD, 16)) >> (action == P2PRMA_COMPARE_SWAP);
}

/* Requests are numbered from 0. A reply about one says that all before it have finished. */
enum reply_kind {
	REPLY_DONE,   /* `request` is the next to run. */
	REPLY_DATA,   /* `value` bytes follow. They count only once the request has finished without failing. */
	REPLY_FAILED, /* `value` is a refusal. */
	REPLY_CREDIT  /* The inbox has room for `value` more notices. `request` is unused. */
};

struct reply {
	uint32_t kind_and_value; /* The kind is in the low two bits. */
	uint32_t request;	 /* Its number's low half. */
};

static inline uint64_t reply_word(enum reply_kind kind, size_t value, uint64_t request)
{
	return (value << 2 | kind) | request << 32;
}

static inline void reply_write(char *to, enum reply_kind kind, size_t value, uint64_t request)
{
	*(wire_word *)to = reply_word(kind, value, request);
}

/* Why an operation that reached its owner failed. */
enum refusal {
	ACCEPTED,
	REFUSED_STALE,
	REFUSED_RANGE,
	REFUSED_RIGHTS,
	REFUSED_READ_ONLY,
	REFUSED_ALIGNMENT,
	REFUSED_CANCELED,
	REFUSED_MEMORY,
	REFUSED_GPU,
	REFUSAL_COUNT
};

/* Gives the refusal's negative errno value, as a fault. */
int refusal_fault(enum refusal refusal);
