/* SPDX-License-Identifier: BSD-3-Clause */
/* Operations on typed memory: tiles of a matrix, and atomics on arrays. */
#include <string.h>
#include <sys/param.h>

#include "workloads/descriptors.h"

/*
 * The span is a matrix two tiles wide on both sides, so that no tile is contiguous, and yet the tiles walk through the
 * same memory as a stream does.
 */
constexpr int TILES_ACROSS = 2;

static size_t tiles_in(const struct job *job)
{
	return larger(1, job->span / job->size / TILES_ACROSS) * TILES_ACROSS;
}

static size_t tile_start(const struct job *job, size_t tile)
{
	return tile / TILES_ACROSS * TILES_ACROSS * job->size + tile % TILES_ACROSS * job->row;
}

static size_t fit_tiles(struct job *job)
{
	job->row = smaller(job->row, job->size);
	job->size -= job->size % job->row;
	fit_window(job, job->size);
	return tiles_in(job) * job->size;
}

static void move_tiles(uint32_t action, const struct job *job, uint64_t first, uint64_t rounds)
{
	const size_t tiles = tiles_in(job), base = action == P2PRMA_PUT ? buffers.their_sink : buffers.their_source;
	unsigned char *local = action == P2PRMA_PUT ? buffers.source : buffers.sink;
	size_t tile = first * job->window % tiles;
	p2prma_op op = {
		.action = action,
		.remote = buffers.remote.remote,
		.count = job->row,
		.rows = job->size / job->row,
		.local_stride = TILES_ACROSS * job->row,
		.remote_stride = TILES_ACROSS * job->row,
	};

	while (rounds--) {
		for (size_t left = job->window; left; left--) {
			op.offset = base + tile_start(job, tile);
			op.local = local + tile_start(job, tile);
			submit(&op);
			tile = tile + 1 == tiles ? 0 : tile + 1;
		}
		rma_flush(buffers.remote);
	}
}

static void put_tiles(const struct job *job, uint64_t first, uint64_t rounds)
{
	move_tiles(P2PRMA_PUT, job, first, rounds);
}

static void get_tiles(const struct job *job, uint64_t first, uint64_t rounds)
{
	move_tiles(P2PRMA_GET, job, first, rounds);
}

static bool check_tiles(const struct job *job, uint64_t rounds)
{
	const enum side receiver = workloads[job->workload] == &put_tile ? OWNER : ORIGIN;
	const size_t moved = pair_side == receiver ? smaller(rounds * job->window, tiles_in(job)) : 0;
	bool right = true;

	for (size_t tile = 0; tile < moved; tile++) {
		for (size_t row = 0; row < job->size / job->row; row++) {
			size_t at = tile_start(job, tile) + row * TILES_ACROSS * job->row;

			right &= buffers_take(at, at, job->row);
		}
	}
	return right;
}

const struct workload put_tile = {
	.name = "put-tile",
	.timed = "like put-bw, but each is a tile, strided on both sides",
	.default_sizes = {64 * KIB},
	.default_window = STREAM_WINDOW,
	.default_row = KIB,
	.row_name = "rows",
	.fit = fit_tiles,
	.run = put_tiles,
	.check = check_tiles,
};

const struct workload get_tile = {
	.name = "get-tile",
	.timed = "like get-bw, but each is a tile, strided on both sides",
	.default_sizes = {64 * KIB},
	.default_window = STREAM_WINDOW,
	.default_row = KIB,
	.row_name = "rows",
	.fit = fit_tiles,
	.run = get_tiles,
	.check = check_tiles,
};

/* Atomics need aligned words, whatever --misalign says. */
static uint64_t *first_word(unsigned char *bytes)
{
	return (uint64_t *)(bytes + -(uintptr_t)bytes % sizeof(uint64_t));
}

/* The pattern as it lies from the start of the source, which is the same on both sides. */
static uint64_t *operands;

static size_t fit_array(struct job *job)
{
	job->size = roundup(job->size, sizeof(uint64_t));
	fit_window(job, job->size);
	return job->size + sizeof(uint64_t);
}

static void prepare_array(const struct job *job)
{
	operands = memcpy(allocate(job->size), buffers.source, job->size);
}

static bool fetches(const struct job *job)
{
	return workloads[job->workload] == &array_fetch_add;
}

static void add_arrays(const struct job *job, uint64_t, uint64_t rounds)
{
	const p2prma_op op = {
		.action = P2PRMA_ADD,
		.type = P2PRMA_U64,
		.remote = buffers.remote.remote,
		.offset = roundup(buffers.their_sink, sizeof(uint64_t)),
		.count = job->size / sizeof(uint64_t),
		.local = operands,
		.previous = fetches(job) ? first_word(buffers.sink) : nullptr,
	};

	while (rounds--) {
		for (size_t left = job->window; left; left--)
			submit(&op);
		rma_flush(buffers.remote);
	}
}

static bool check_array(const struct job *job, uint64_t rounds)
{
	const uint64_t fetched_after = fetches(job) ? rounds - 1 : 0;
	const uint64_t additions = pair_side == OWNER ? rounds * job->window : fetched_after;
	uint64_t *words = first_word(buffers.sink);
	bool right = true;

	for (size_t i = 0; i < job->size / sizeof(uint64_t); i++)
		right &= words[i] == additions * operands[i];
	memset(words, 0, job->size);
	free(operands);
	return right;
}

const struct workload array_add = {
	.name = "array-add",
	.timed = "atomic additions to one 64-bit array; a flush per window",
	.default_sizes = {4 * KIB},
	.default_window = STREAM_WINDOW,
	.fit = fit_array,
	.prepare = prepare_array,
	.run = add_arrays,
	.check = check_array,
};

const struct workload array_fetch_add = {
	.name = "array-fetch-add",
	.timed = "an atomic addition to an array, until its result is back",
	.default_sizes = {4 * KIB},
	.fit = fit_array,
	.prepare = prepare_array,
	.run = add_arrays,
	.check = check_array,
};
