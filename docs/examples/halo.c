/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A five-point stencil on a periodic grid of ranks. Each step writes four faces straight into the neighbours' halos,
 * and waits only for those four neighbours.
 */
#include "example.h"
#include <mpi.h>
#include <stdio.h>

enum { ROWS = 48, COLUMNS = 64, STEPS = 50 };
enum { NORTH, SOUTH, WEST, EAST, SIDES }; /* side ^ 1 is the opposite one */

/* Even and odd steps have a copy each, so a neighbour may run one step ahead. A halo surrounds both. */
static uint64_t cells[ROWS + 2][2][COLUMNS + 2];

static const struct face {
	uint64_t *edge, *halo; /* their first cells, in the even copy */
	size_t rows, count;
} faces[SIDES] = {
	[NORTH] = {&cells[1][0][1], &cells[0][0][1], 1, COLUMNS},
	[SOUTH] = {&cells[ROWS][0][1], &cells[ROWS + 1][0][1], 1, COLUMNS},
	[WEST] = {&cells[1][0][1], &cells[1][0][0], ROWS, 1},
	[EAST] = {&cells[1][0][COLUMNS], &cells[1][0][COLUMNS + 1], ROWS, 1},
};

static p2prma_queue *queue;
static p2prma_region *halos[SIDES];	 /* a slice each, so that a signal says which neighbour has written */
static p2prma_remote *neighbours[SIDES]; /* the halo that faces me */

/* Unequal weights, so that a face on the wrong side changes the result. */
static uint64_t stencil(uint64_t centre, uint64_t north, uint64_t south, uint64_t west, uint64_t east)
{
	return centre + 3 * north + 5 * south + 7 * west + 11 * east;
}

static uint64_t initial(size_t row, size_t column)
{
	return (row * 1000003 + column + 1) * (row + column * 7919 + 1);
}

static void meet_neighbours(p2prma_context *context, MPI_Comm grid)
{
	p2prma_region *whole;
	p2prma_handle mine[SIDES];

	check(p2prma_region_register(context, cells, sizeof(cells), P2PRMA_WRITE, &whole));
	for (int side = 0; side < SIDES; side++) {
		const struct face *face = &faces[side];
		size_t offset = (char *)face->halo - (char *)cells;
		size_t length =
			(face->rows - 1) * sizeof(cells[0]) + sizeof(cells[0][0]) + face->count * sizeof(uint64_t);

		check(p2prma_region_slice(whole, offset, length, P2PRMA_WRITE, &halos[side]));
		check(p2prma_region_export(halos[side], &mine[side]));
	}
	for (int side = 0; side < SIDES; side++) {
		p2prma_handle theirs;
		int opposite, neighbour;

		MPI_Cart_shift(grid, side / 2, side % 2 ? 1 : -1, &opposite, &neighbour);
		MPI_Sendrecv(&mine[side ^ 1], sizeof(theirs), MPI_BYTE, opposite, side, &theirs, sizeof(theirs),
			     MPI_BYTE, neighbour, side, grid, MPI_STATUS_IGNORE);
		check(p2prma_remote_import(context, &theirs, &neighbours[side]));
	}
}

static void run_step(int step)
{
	size_t now = step % 2;

	/* This step overwrites the sources of the last one. */
	check(p2prma_flush(queue, TIMEOUT_MS));
	for (int side = 0; side < SIDES; side++) {
		p2prma_op put = {
			.action = P2PRMA_PUT,
			.type = P2PRMA_U64,
			.remote = neighbours[side],
			.offset = now * sizeof(cells[0][0]),
			.local = faces[side].edge + now * (COLUMNS + 2),
			.count = faces[side].count,
			.rows = faces[side].rows,
			.local_stride = sizeof(cells[0]),
			.remote_stride = sizeof(cells[0]),
			.signal_add = 1,
		};

		while (!try_submit(queue, &put))
			check(p2prma_flush(queue, TIMEOUT_MS));
	}
	for (int side = 0; side < SIDES; side++)
		check(p2prma_signal_wait(halos[side], step + 1, TIMEOUT_MS));
	for (int r = 1; r <= ROWS; r++)
		for (int c = 1; c <= COLUMNS; c++)
			cells[r][!now][c] = stencil(cells[r][now][c], cells[r - 1][now][c], cells[r + 1][now][c],
						    cells[r][now][c - 1], cells[r][now][c + 1]);
}

/* MPI knows nothing of the queue. After this, every rank's operations are visible everywhere. */
static void barrier(MPI_Comm grid)
{
	check(p2prma_flush(queue, TIMEOUT_MS));
	MPI_Barrier(grid);
}

/* Computes the whole grid alone, and compares my block with it. */
static void verify(size_t height, size_t width, size_t top, size_t left)
{
	size_t size = height * width;
	uint64_t *both = allocate(2 * size, sizeof(*both));

	for (size_t i = 0; i < size; i++)
		both[i] = initial(i / width, i % width);
	for (size_t step = 0; step < STEPS; step++) {
		uint64_t *now = both + step % 2 * size, *next = both + (step + 1) % 2 * size;

		for (size_t i = 0; i < size; i++) {
			const uint64_t *row = now + (i - i % width);

			next[i] = stencil(now[i], now[(i + size - width) % size], now[(i + width) % size],
					  row[(i + width - 1) % width], row[(i + 1) % width]);
		}
	}
	for (size_t r = 0; r < ROWS; r++)
		for (size_t c = 0; c < COLUMNS; c++)
			if (cells[r + 1][STEPS % 2][c + 1] != both[STEPS % 2 * size + (top + r) * width + left + c])
				errx(1, "cell %zu, %zu is wrong", top + r, left + c);
	free(both);
}

int main(int argc, char **argv)
{
	int rank, ranks, shape[2] = {0, 0}, periodic[2] = {1, 1}, place[2];
	p2prma_context *context;
	MPI_Comm grid;

	MPI_Init(&argc, &argv);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Dims_create(ranks, 2, shape);
	MPI_Cart_create(MPI_COMM_WORLD, 2, shape, periodic, 0, &grid);
	MPI_Comm_rank(grid, &rank);
	MPI_Cart_coords(grid, rank, 2, place);

	size_t top = (size_t)place[0] * ROWS, left = (size_t)place[1] * COLUMNS;
	for (size_t r = 0; r < ROWS; r++)
		for (size_t c = 0; c < COLUMNS; c++)
			cells[r + 1][0][c + 1] = initial(top + r, left + c);

	check(p2prma_context_open(nullptr, &context));
	check(p2prma_queue_open(context, &queue));
	meet_neighbours(context, grid);
	for (int step = 0; step < STEPS; step++)
		run_step(step);
	verify((size_t)shape[0] * ROWS, (size_t)shape[1] * COLUMNS, top, left);
	barrier(grid);
	if (rank == 0)
		printf("%d steps on %d x %d ranks: correct\n", STEPS, shape[0], shape[1]);

	check(p2prma_context_close(context));
	MPI_Comm_free(&grid);
	MPI_Finalize();
	return 0;
}
