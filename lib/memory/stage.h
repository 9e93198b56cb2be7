/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Shows a tile's GPU memory as packed host bytes, from first to last. There are two pinned buffers, so that the GPU
 * copies one while the caller sends or receives the other.
 */
#pragma once

#include "memory/gpu.h"

/* `local` is read if the tile is a put, and written if it is a get. Returns 0 or a fault. */
[[nodiscard("there may be no stage")]] int stage_open(const struct tile *tile, struct stage **stage);

/*
 * Where the bytes after the first `done` are to be taken or left, and how many. Returns null if a copy has failed, and
 * stage_close then says why.
 */
char *stage_window(struct stage *stage, size_t done, size_t *length);

/* The same for a tile that is in host memory if it has no stage. */
static inline char *tile_window(const struct tile *tile, struct stage *stage, size_t done, size_t *length)
{
	return stage ? stage_window(stage, done, length) : tile_local_run(tile, done, length);
}

/*
 * Takes null too, and leaves it. Afterwards no copy is under way and, if `whole` and it returns 0, GPU work sees all
 * that was written. If not `whole`, it starts no copy.
 */
int stage_close(struct stage **stage, bool whole);
