/* SPDX-License-Identifier: BSD-3-Clause */
/* A right-looking Cholesky factorisation, with its tiles dealt block-cyclically. */
#include "graph.h"
#include <cblas.h>
#include <f77blas.h>
#include <math.h>

static int tile_side, tiles_per_side;
static struct datum **tiles; /* The lower triangle, by rows. */

static size_t tile_number(int row, int column)
{
	return (size_t)row * (row + 1) / 2 + column;
}

static struct datum *tile(int row, int column)
{
	return tiles[tile_number(row, column)];
}

static void run_potrf(void **buffers, void *)
{
	blasint side = tile_side, info;

	dpotrf_((char[]){"L"}, &side, elements(buffers[0]), &side, &info);
}

static void run_trsm(void **buffers, void *)
{
	cblas_dtrsm(CblasColMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, tile_side, tile_side, 1,
		    elements(buffers[1]), tile_side, elements(buffers[0]), tile_side);
}

static void run_syrk(void **buffers, void *)
{
	cblas_dsyrk(CblasColMajor, CblasLower, CblasNoTrans, tile_side, tile_side, -1, elements(buffers[1]), tile_side,
		    1, elements(buffers[0]), tile_side);
}

static void run_gemm(void **buffers, void *)
{
	cblas_dgemm(CblasColMajor, CblasNoTrans, CblasTrans, tile_side, tile_side, tile_side, -1, elements(buffers[1]),
		    tile_side, elements(buffers[2]), tile_side, 1, elements(buffers[0]), tile_side);
}

static struct starpu_codelet potrf = {.cpu_funcs = {run_potrf}, .nbuffers = 1, .modes = {STARPU_RW}};
static struct starpu_codelet trsm = {.cpu_funcs = {run_trsm}, .nbuffers = 2, .modes = {STARPU_RW, STARPU_R}};
static struct starpu_codelet syrk = {.cpu_funcs = {run_syrk}, .nbuffers = 2, .modes = {STARPU_RW, STARPU_R}};
static struct starpu_codelet gemm = {.cpu_funcs = {run_gemm}, .nbuffers = 3, .modes = {STARPU_RW, STARPU_R, STARPU_R}};

/* The further left a task's output, the sooner others need it. */
static void submit(void)
{
	for (int k = 0; k < tiles_per_side; k++) {
		insert_task(&potrf, -k, (struct datum *[]){tile(k, k)});
		for (int row = k + 1; row < tiles_per_side; row++)
			insert_task(&trsm, -k, (struct datum *[]){tile(row, k), tile(k, k)});
		for (int column = k + 1; column < tiles_per_side; column++) {
			insert_task(&syrk, -column, (struct datum *[]){tile(column, column), tile(column, k)});
			for (int row = column + 1; row < tiles_per_side; row++)
				insert_task(&gemm, -column,
					    (struct datum *[]){tile(row, column), tile(row, k), tile(column, k)});
		}
	}
}

/* Between -1 and 1. */
static double noise(uint64_t seed)
{
	return (double)(scramble(seed) >> 11) * 0x1p-52 - 1;
}

/* The heavy diagonal makes the matrix positive definite. */
static double element(size_t row, size_t column)
{
	size_t order = (size_t)tiles_per_side * tile_side;

	return row == column ? (double)order : noise(row * order + column);
}

static void open_matrix(const int *shape)
{
	size_t n = tile_side = shape[0];
	int grid_columns = (int)sqrt(rank_count);

	while (rank_count % grid_columns)
		grid_columns--;
	openblas_set_num_threads(1);
	tiles_per_side = shape[1];
	tiles = allocate(tile_number(tiles_per_side, 0), sizeof(*tiles));
	for (int row = 0; row < tiles_per_side; row++)
		for (int column = 0; column <= row; column++) {
			int owner = row % (rank_count / grid_columns) * grid_columns + column % grid_columns;
			double *values = (tiles[tile_number(row, column)] = datum_open(owner, n, n))->memory;

			for (size_t c = 0; c < n && owner == my_rank; c++)
				for (size_t r = 0; r < n; r++)
					values[c * n + r] = element(row * n + r, column * n + c);
		}
}

enum product { BY_MATRIX, BY_FACTOR, BY_TRANSPOSE };

/* Adds one tile's share of the product with x to y. */
static void multiply_tile(int tile_row, int tile_column, enum product product, const double *x, double *y)
{
	const double *factor = tile(tile_row, tile_column)->memory;
	size_t n = tile_side;

	for (size_t c = 0; c < n; c++)
		for (size_t r = tile_row == tile_column ? c : 0; r < n; r++) {
			size_t row = tile_row * n + r, column = tile_column * n + c;
			double value = product == BY_MATRIX ? element(row, column) : factor[c * n + r];

			if (product != BY_TRANSPOSE)
				y[row] += value * x[column];
			if (product == BY_TRANSPOSE || (product == BY_MATRIX && row != column))
				y[column] += value * x[row];
		}
}

static void multiply(enum product product, const double *x, double *y)
{
	for (int row = 0; row < tiles_per_side; row++)
		for (int column = 0; column <= row; column++)
			multiply_tile(row, column, product, x, y);
}

/* Compares A x with L L' x, for one x. */
static bool is_correct(void)
{
	for (size_t i = 0; i < tile_number(tiles_per_side, 0); i++)
		datum_collect(tiles[i]);
	if (my_rank != 0)
		return true;

	size_t order = (size_t)tiles_per_side * tile_side;
	double *x = allocate(4 * order, sizeof(double));
	double *expected = x + order, *half = x + 2 * order, *found = x + 3 * order;
	double error = 0, norm = 0;

	for (size_t i = 0; i < order; i++)
		x[i] = noise(order * order + i);
	multiply(BY_MATRIX, x, expected);
	multiply(BY_TRANSPOSE, x, half);
	multiply(BY_FACTOR, half, found);
	for (size_t i = 0; i < order; i++) {
		error = hypot(error, found[i] - expected[i]);
		norm = hypot(norm, expected[i]);
	}
	free(x);
	return error < 1e-12 * norm;
}

static void close_matrix(void)
{
	for (size_t i = 0; i < tile_number(tiles_per_side, 0); i++)
		datum_close(tiles[i]);
	free(tiles);
}

const struct graph cholesky = {"cholesky", 2, open_matrix, submit, is_correct, close_matrix};
