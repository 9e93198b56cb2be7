/* SPDX-License-Identifier: BSD-3-Clause */
/* Memory that only a GPU's driver may touch. Every copy of one `struct gpu` runs after those started before it. */
#pragma once

#include "base/tile.h"

/* Pinned host memory, and the mark that its last copy has finished. */
struct gpu_buffer {
	char *bytes;
	void *event;
};

/* Lets another process on this host map the allocation that a region lies in. */
struct gpu_ipc {
	uint64_t key, slot; /* Of the region that was registered, of which others may be slices. */
	uint64_t process;
	char *base; /* Of the allocation, in that process. */
	char handle[64];
};

/* One of the caller's GPU contexts, for either its device or its managed memory. It lasts as long as its owner. */
struct gpu {
	const struct gpu_driver *driver;
	bool managed;
	struct gpu *next;
	pthread_mutex_t lock; /* For the spares. */
	struct stage *spare_stages;
};

/*
 * Reached only through a `struct gpu`, so a build without cuda.c has nothing of it to replace. Any thread may call
 * these. Those that give an int give 0 or a fault.
 */
struct gpu_driver {
	/* Both take the buffer that the copy uses, or null: then the wait is for all copies. */
	int (*start_copy)(struct gpu *gpu, const struct tile *tile, char *target, struct gpu_buffer *buffer);
	int (*wait)(struct gpu *gpu, struct gpu_buffer *buffer);
	/* The buffer starts zeroed, and is closed even after a failure. */
	int (*buffer_open)(struct gpu *gpu, struct gpu_buffer *buffer, size_t size);
	void (*buffer_close)(struct gpu *gpu, struct gpu_buffer *buffer);

	/* For managed memory. `gather` brings a range to where it belongs, ahead of the next copy. */
	int (*advise)(struct gpu *gpu, char *address, size_t length, p2prma_advice advice, int device);
	void (*gather)(struct gpu *gpu, char *address, size_t length);

	/* Fills in all but the key and the slot. */
	int (*ipc_export)(struct gpu *gpu, char *address, struct gpu_ipc *ipc);
	int (*ipc_map)(struct gpu *gpu, const struct gpu_ipc *ipc, char **base);
	void (*ipc_unmap)(struct gpu *gpu, const struct gpu_ipc *ipc, char *base);

	void (*close)(struct gpu *gpu);
};

/* A line for p2prma_context_describe. */
extern const char gpu_support[];

/*
 * Returns a buffer's p2prma_memory_kind, or a fault. For device and managed memory it sets *gpu to a member of the list
 * `known`. Call it under a lock that fork waits for, since a child would inherit the loader's as held.
 */
int gpu_identify(struct gpu **known, char *address, size_t length, struct gpu **gpu);

/* In a forked child, where a driver that has been started does not work. */
void gpu_after_fork();

void gpus_close(struct gpu *known);

/* Runs a put or get whose `local` is on a GPU, and waits for it. `target` may be any memory. */
[[nodiscard("the copy may have failed")]] int gpu_apply(const struct tile *tile, char *target);

/*
 * A stage shows a tile's GPU memory as packed host bytes, from first to last. It has two pinned buffers, so that the
 * GPU copies one while the caller sends or receives the other. `local` is read if the tile is a put, and written if it
 * is a get. Returns 0 or a fault.
 */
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
