/* SPDX-License-Identifier: BSD-3-Clause */
/* A tiled Cholesky factorisation on a small task runtime, with three ways to move the tiles. */
#ifndef CHOLESKY_H
#define CHOLESKY_H

#include "../example.h"
#include <mpi.h>

/* A tile's number is its tag, and MPI promises only 32768 tags. */
enum { MAX_SIDE = 255 };

struct tile {
	int number, row, column;
	int owner;
	double *data;  /* by columns; mine, room for a copy, or nullptr if no task here reads it */
	int updates;   /* how many it has had; it needs one from each column to its left */
	bool is_final; /* data holds the tile of the factor */
};

/* The lower triangle. Tiles are numbered down the columns, which is also the order of urgency. */
struct matrix {
	int side, tile_side; /* in tiles; in elements */
	int tile_count, tile_bytes;
	int rank, ranks, grid[2];
	struct tile *tiles;
	double *storage;
	size_t storage_bytes;
};

void matrix_open(struct matrix *matrix, int side, int tile_side);
void matrix_close(struct matrix *matrix);
struct tile *matrix_tile(const struct matrix *matrix, int row, int column);
/* Whether a task on that rank reads the tile once it is final. */
bool matrix_is_read_by(const struct matrix *matrix, const struct tile *tile, int rank);
/* Gives my tiles their first values, and spoils my copies of the others. */
void matrix_fill(struct matrix *matrix);
/* Collective: |Ax - LL'x| / |Ax| for a fixed random x. */
double matrix_residual(const struct matrix *matrix);

struct message {
	const void *bytes; /* valid until the transport's settle */
	int length;
};

/* When a tile is final, the runtime sends one dependency message to each rank that reads it. */
struct transport {
	const char *name;
	void (*open)(struct matrix *matrix);
	/* The owner's side: what that message holds. */
	struct message (*offer)(struct tile *tile, int readers);
	/* A reader's side: receives the message, and starts to bring the tile in. */
	void (*fetch)(struct tile *tile, MPI_Message *message);
	/* Returns a tile that has come in, or nullptr. */
	struct tile *(*poll)(void);
	/* Waits until the readers of my tiles are done with my memory. */
	void (*settle)(void);
	void (*close)(void);
};

extern const struct transport over_p2prma, over_send, over_window;

/* Collective: runs every task that this rank owns. */
void factorise(struct matrix *matrix, const struct transport *transport);

#endif
