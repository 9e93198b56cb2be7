/* SPDX-License-Identifier: BSD-3-Clause */
/* Copies to and from GPU memory, whole or in stages, with any driver. */
#include "gpu/gpu.h"

#include "base/error.h"

#include <stdlib.h>

/* Pieces grow with a transfer, since each may cost a switch between two processes on the GPU. */
constexpr size_t STAGE_PIECES = 4;
constexpr size_t PIECE_MIN = 256 * KIB;
constexpr size_t PIECE_MAX = 4 * MIB;
constexpr size_t GATHER_MIN = 64 * KIB; /* Less is a fault or two. */

struct half {
	struct gpu_buffer buffer;
	struct tile piece;
	size_t end; /* Of the piece, in the tile's packed bytes. */
};

struct stage {
	struct stage *next;
	struct tile tile;
	struct half halves[2];
	size_t piece_size;
	unsigned current;
	int status;
};

/* Managed pages come in one go, rather than by a fault each. Wide gaps between rows stay where they are. */
static void gather(const struct tile *tile)
{
	struct gpu *gpu = tile->gpu;
	if (!gpu->managed || tile_bytes(tile) < GATHER_MIN)
		return;
	if (tile->local_stride <= 2 * tile->width + GATHER_MIN) {
		gpu->driver->gather(gpu, tile->local, (tile->rows - 1) * tile->local_stride + tile->width);
		return;
	}
	for (size_t row = 0; row < tile->rows; row++)
		gpu->driver->gather(gpu, tile->local + row * tile->local_stride, tile->width);
}

int gpu_apply(const struct tile *tile, char *target)
{
	struct gpu *gpu = tile->gpu;
	gather(tile);
	int status = gpu->driver->start_copy(gpu, tile, target, nullptr);
	/* Even after a failure, since some rows may be under way. */
	return gpu->driver->wait(gpu, nullptr) ?: status;
}

static void stage_free(struct gpu *gpu, struct stage *stage)
{
	for (int i = 0; i < 2; i++)
		gpu->driver->buffer_close(gpu, &stage->halves[i].buffer);
	free(stage);
}

/* Pinning is slow and unpinning waits for the GPU, so stages are kept. */
static int stage_take(struct gpu *gpu, size_t piece_size, struct stage **taken)
{
	pthread_mutex_lock(&gpu->lock);
	struct stage **place = &gpu->spare_stages;
	while (*place && (*place)->piece_size != piece_size)
		place = &(*place)->next;
	struct stage *stage = *taken = *place;
	if (stage)
		*place = stage->next;
	pthread_mutex_unlock(&gpu->lock);
	if (stage)
		return 0;
	stage = calloc(1, sizeof(*stage));
	if (!stage)
		return fault(ENOMEM, "out of memory");
	stage->piece_size = piece_size;
	int status = gpu->driver->buffer_open(gpu, &stage->halves[0].buffer, piece_size)
			     ?: gpu->driver->buffer_open(gpu, &stage->halves[1].buffer, piece_size);
	if (status)
		stage_free(gpu, stage);
	else
		*taken = stage;
	return status;
}

static void start_copy(struct stage *stage, struct half *half)
{
	struct gpu *gpu = stage->tile.gpu;
	stage->status = stage->status ?: gpu->driver->start_copy(gpu, &half->piece, half->buffer.bytes, &half->buffer);
}

/* Gives a half the piece that follows the first `done` bytes, if there is one. */
static void assign(struct stage *stage, struct half *half, size_t done)
{
	size_t skipped;
	half->end = done;
	if (done == tile_bytes(&stage->tile))
		return;
	half->piece = tile_piece(&stage->tile, done, stage->piece_size, &skipped);
	half->piece.remote_stride = half->piece.width;
	half->end += tile_bytes(&half->piece);
	if (stage->tile.action == P2PRMA_PUT)
		start_copy(stage, half);
}

static void turn_to(struct stage *stage, unsigned half)
{
	struct gpu *gpu = stage->tile.gpu;
	stage->current = half;
	stage->status = stage->status ?: gpu->driver->wait(gpu, &stage->halves[half].buffer);
}

int stage_open(const struct tile *tile, struct stage **opened)
{
	size_t piece_size = PIECE_MIN;
	while (piece_size < PIECE_MAX && 2 * piece_size * STAGE_PIECES <= tile_bytes(tile))
		piece_size *= 2;
	int status = stage_take(tile->gpu, piece_size, opened);
	if (status)
		return status;
	struct stage *stage = *opened;
	stage->tile = *tile;
	stage->status = 0;
	gather(tile);
	assign(stage, &stage->halves[0], 0);
	assign(stage, &stage->halves[1], stage->halves[0].end);
	turn_to(stage, 0);
	return stage->status ? stage_close(opened, false) : 0;
}

char *stage_window(struct stage *stage, size_t done, size_t *length)
{
	struct half *half = &stage->halves[stage->current], *other = &stage->halves[!stage->current];
	if (done == half->end) {
		if (stage->tile.action == P2PRMA_GET)
			start_copy(stage, half);
		assign(stage, half, other->end);
		turn_to(stage, !stage->current);
		half = other;
	}
	*length = half->end - done;
	return stage->status ? nullptr : half->buffer.bytes + tile_bytes(&half->piece) - *length;
}

int stage_close(struct stage **closing, bool whole)
{
	struct stage *stage = *closing;
	if (!stage)
		return 0;
	*closing = nullptr;
	struct gpu *gpu = stage->tile.gpu;
	if (whole && stage->tile.action == P2PRMA_GET)
		start_copy(stage, &stage->halves[stage->current]);
	int status = gpu->driver->wait(gpu, nullptr) ?: stage->status;
	pthread_mutex_lock(&gpu->lock);
	stage->next = gpu->spare_stages;
	gpu->spare_stages = stage;
	pthread_mutex_unlock(&gpu->lock);
	return status;
}

void gpus_close(struct gpu *known)
{
	for (struct gpu *gpu = known; gpu; gpu = known) {
		known = gpu->next;
		for (struct stage *stage; (stage = gpu->spare_stages); stage_free(gpu, stage))
			gpu->spare_stages = stage->next;
		gpu->driver->close(gpu);
	}
}
