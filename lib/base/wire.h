/* SPDX-License-Identifier: BSD-3-Clause */
/* The requests and replies that every path carries. docs/formats.md describes them. */
#pragma once

#include "base/handle.h"
#include "base/tile.h"

constexpr uint32_t WIRE_VERSION = 2;
constexpr uint32_t HELLO_MAGIC = 0x693270U | WIRE_VERSION << 24;   /* "p2i", from the origin */
constexpr uint32_t WELCOME_MAGIC = 0x6f3270U | WIRE_VERSION << 24; /* "p2o", from the owner */

/* The first thing that an origin sends. */
struct [[gnu::packed]] hello {
	uint32_t magic;
	unsigned char proof[16]; /* The owner's UUID, XORed with its secret. */
	uint64_t origin;	 /* Its p2prma_context_id. */
	uint32_t queue;		 /* Of that origin's. */
	uint32_t generation
		: 31;	       /* How many of that queue's connections have ended. The owner ends its side of them. */
	uint32_t farewell : 1; /* They were closed on purpose, and no new one is wanted. */
};

static inline void hello_prove(struct hello *hello, const struct identity *owner)
{
	hello->magic = HELLO_MAGIC;
	for (size_t i = 0; i < sizeof(hello->proof); i++)
		hello->proof[i] = owner->uuid[i] ^ owner->secret[i];
}

/* Takes the same time wherever the difference is, so that it tells a guesser nothing about the secret. */
static inline bool hello_matches(const struct hello *hello, const struct identity *owner)
{
	unsigned difference = hello->magic ^ HELLO_MAGIC;
	for (size_t i = 0; i < sizeof(hello->proof); i++)
		difference |= (unsigned)(hello->proof[i] ^ owner->uuid[i] ^ owner->secret[i]);
	return !difference;
}

/* Beside the public actions. These are not numbered, and all but the last are a bare header. */
enum : uint8_t {
	/* Asks for a REPLY_DONE. */
	ACTION_SYNC = 0x80,
	/* The origin's user knows of the failures before request `offset`, and of `width` lost moves. */
	ACTION_REPORTED,
	/* `width` says whether the end of the connection would now be a departure. */
	ACTION_PRESENCE,
	/* `width` bytes follow, which start the next request's notice, where one record can't hold it. */
	ACTION_NOTICE_PART
};

/* The first three add a part to the record, in this order. */
enum request_flags : uint8_t {
	REQUEST_REGION = 1,	/* A struct request_region, which holds until the next. */
	REQUEST_ROWS = 2,	/* A struct request_rows. */
	REQUEST_SIGNAL = 4,	/* 8 bytes to add to the signal. */
	REQUEST_FETCH = 8,	/* An atomic's old values are wanted. */
	REQUEST_STREAM = 16,	/* A put's or get's bytes are no part of a record, so they may be any number. */
	REQUEST_CONTINUES = 32, /* Part of the same operation as the last request: skipped in silence if that failed. */
	REQUEST_COOKIE = 64,	/* Its failure cancels no later signal. */
	REQUEST_ANSWER = 128	/* Asks for a REPLY_DONE. */
};

/* A record is this header, the parts that its flags add, the notice, the packed source and the expected values. */
struct request {
	uint8_t action, flags;
	uint16_t type_and_notice; /* The notice's length is above the low three bits. */
	uint32_t width;
	uint64_t offset;
};

struct [[gnu::packed]] request_region {
	uint64_t key;
	uint32_t slot;
};

struct request_rows {
	uint64_t rows, stride;
};

typedef uint64_t wire_word [[gnu::aligned(1), gnu::may_alias]];

static always_inline_ void request_write(char *to, struct request request)
{
	wire_word *words = (wire_word *)to;
	words[0] = request.action | (uint64_t)request.flags << 8 | (uint64_t)request.type_and_notice << 16 |
		   (uint64_t)request.width << 32;
	words[1] = request.offset;
}

/* Reads a word once, since the peer may change it. */
static always_inline_ uint64_t wire_read(const char *from)
{
	return *(const volatile wire_word *)from;
}

static always_inline_ struct request request_read(const char *from)
{
	uint64_t first = wire_read(from);
	return (struct request){(uint8_t)first, (uint8_t)(first >> 8), (uint16_t)(first >> 16), (uint32_t)(first >> 32),
				wire_read(from + sizeof(first))};
}

static inline unsigned request_type(struct request request)
{
	return request.type_and_notice & 7;
}

static inline size_t request_notice_length(struct request request)
{
	return request.type_and_notice >> 3;
}

/* All of a record that comes before its source. */
static always_inline_ size_t request_head_size(struct request request)
{
	return sizeof(request) + (request.flags & REQUEST_REGION ? sizeof(struct request_region) : 0) +
	       (request.flags & REQUEST_ROWS ? sizeof(struct request_rows) : 0) +
	       (request.flags & REQUEST_SIGNAL ? sizeof(uint64_t) : 0) + request_notice_length(request);
}

/* Whether its reply carries data. */
static inline bool request_fetches(struct request request)
{
	return !action_has_source(request.action) || (request.flags & REQUEST_FETCH);
}

/* A notice takes a credit for each so many bytes. */
constexpr size_t NOTICE_UNIT = 256;

static inline unsigned notice_credits(size_t length)
{
	return (unsigned)((length + NOTICE_UNIT - 1) / NOTICE_UNIT);
}

/* The most beside the data in one record, which is contiguous in every path's buffers. A longer notice takes room from
 * the data. */
constexpr size_t RECORD_OVERHEAD = 64 + NOTICE_UNIT;
constexpr size_t STREAM_MAX = 16 * MIB;
/* So many bytes may go in a notice's request, even where the origin could copy them itself. */
constexpr size_t RIDING_MAX = 8 * KIB;

/* How many times a record holds its tile's bytes. */
static inline size_t action_operands(unsigned action)
{
	return action == P2PRMA_COMPARE_SWAP ? 2 : action_has_source(action);
}

/* The most bytes of a tile in one record, on a channel that can reserve `chunk`. */
static inline size_t piece_limit(size_t chunk, unsigned action)
{
	return align_down(chunk - RECORD_OVERHEAD, 16) >> (action == P2PRMA_COMPARE_SWAP);
}

/* A reply has the low half of its request's number. Numbers start just below where that wraps, so tests cross it. */
constexpr uint64_t FIRST_REQUEST = ((uint64_t)1 << 32) - 10;

/* A reply about a request says that all before it have finished. */
enum reply_kind : uint8_t {
	REPLY_DONE,   /* The request is the next to run. */
	REPLY_DATA,   /* It has finished, and `value` bytes follow. */
	REPLY_STREAM, /* `value` bytes follow, which count only if it then finishes without failing. */
	REPLY_FAILED, /* `value` is a refusal. */
	REPLY_CREDIT  /* The inbox has room for `value` more credits' worth. The number is unused. */
};

constexpr size_t REPLY_SIZE = sizeof(uint64_t);

static inline uint64_t reply_word(enum reply_kind kind, size_t value, uint64_t request)
{
	return kind | value << 3 | request << 32;
}

/* Why an operation that reached its owner failed. */
enum refusal : uint8_t {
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
