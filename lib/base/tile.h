/* SPDX-License-Identifier: BSD-3-Clause */
/* What an operation does to memory, wherever it runs: rows of bytes or of atomic elements. */
#pragma once

#include "base/copy.h"

struct tile {
	uint8_t action, type;
	size_t width; /* Bytes in a row. */
	size_t rows;
	char *local; /* Source, destination or operands. */
	size_t local_stride, remote_stride;
	const char *expected; /* Laid out like `local`. */
	char *previous;	      /* Packed; may be nullptr. */
	struct gpu *gpu;      /* If not nullptr, only it may touch `local`. */
};

static inline bool action_is_atomic(unsigned action)
{
	return action >= P2PRMA_LOAD;
}

/* Whether it sends `local` to the owner. */
static inline bool action_has_source(unsigned action)
{
	return action != P2PRMA_GET && action != P2PRMA_LOAD;
}

static inline unsigned action_rights(unsigned action, bool fetches)
{
	return (action_has_source(action) ? P2PRMA_WRITE : P2PRMA_READ) | (fetches ? P2PRMA_READ : 0);
}

static inline size_t type_size(unsigned type)
{
	static const uint8_t sizes[] = {1, 4, 4, 8, 8, 4, 8};
	return sizes[type];
}

/* nullptr if the pair makes sense, or else why not. */
static inline const char *action_objection(unsigned action, unsigned type)
{
	if (action < P2PRMA_PUT || action > P2PRMA_XOR)
		return "unknown action";
	if (type > P2PRMA_F64)
		return "unknown type";
	if (action_is_atomic(action) && type == P2PRMA_BYTE)
		return "an atomic needs a type of 32 or 64 bits, not bytes";
	if (action >= P2PRMA_AND && type >= P2PRMA_F32)
		return "AND, OR and XOR are for integers, not floats";
	return nullptr;
}

/* The distance from the first byte to past the last, of at least one row. False if that overflows. */
static inline bool rows_extent(size_t width, size_t rows, size_t stride, size_t *extent)
{
	return !ckd_mul(extent, rows - 1, stride) && !ckd_add(extent, *extent, width);
}

static inline size_t tile_bytes(const struct tile *tile)
{
	return tile->width * tile->rows;
}

/* Cuts out the part of a tile that follows its first `done` bytes: whole rows, or part of one, of at most `limit`. */
static inline struct tile tile_piece(const struct tile *tile, size_t done, size_t limit, size_t *remote_offset)
{
	struct tile piece = *tile;
	*remote_offset = 0;
	if (likely(!done && tile_bytes(tile) <= limit))
		return piece;
	size_t row = done / tile->width, column = done % tile->width, skipped = row * tile->local_stride + column;
	*remote_offset = row * tile->remote_stride + column;
	piece.width = MIN(tile->width - column, limit);
	piece.rows = piece.width == tile->width ? MIN(tile->rows - row, limit / tile->width) : 1;
	if (tile->action != P2PRMA_LOAD)
		piece.local += skipped;
	piece.expected = tile->expected ? tile->expected + skipped : nullptr;
	piece.previous = tile->previous ? tile->previous + done : nullptr;
	return piece;
}

/* Where the local bytes after the first `done` are, and how many of them lie together. */
static always_inline_ char *tile_local_run(const struct tile *tile, size_t done, size_t *length)
{
	size_t row = likely(tile->rows == 1) ? 0 : done / tile->width, column = done - row * tile->width;
	*length = tile->width - column;
	return tile->local + (row ? row * tile->local_stride : 0) + column;
}

void tile_apply_atomics(const struct tile *tile, char *target);

/* The commonest atomic, which takes no longer than a call would. */
static always_inline_ void add_to_word(const struct tile *tile, char *target)
{
	uint64_t word;
	memcpy(&word, tile->local, sizeof(word));
	word = atomic_fetch_add((_Atomic uint64_t *)target, word);
	if (tile->previous)
		memcpy(tile->previous, &word, sizeof(word));
}

/* Runs the tile on the owner's memory at `target`. */
static always_inline_ void tile_apply(const struct tile *tile, char *target)
{
	if (tile->action == P2PRMA_PUT)
		copy_rows(target, tile->remote_stride, tile->local, tile->local_stride, tile->width, tile->rows);
	else if (tile->action == P2PRMA_GET)
		copy_rows(tile->local, tile->local_stride, target, tile->remote_stride, tile->width, tile->rows);
	else if (tile->type == P2PRMA_U64 && tile->action == P2PRMA_ADD && tile_bytes(tile) == sizeof(uint64_t))
		add_to_word(tile, target);
	else
		tile_apply_atomics((struct tile[]){*tile},
				   target); /* A copy, so that the caller's stays in registers. */
}
