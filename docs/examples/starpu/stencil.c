/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A nine-point stencil on a torus, which is cut into strips. They are dealt in turn, so every halo crosses ranks.
 * The cells are integers that start as a product f(x) g(y), and stay one. So two runs in one dimension check them all.
 */
#include "graph.h"
#include <string.h>

constexpr int STRIPS_PER_RANK = 4;

static int width, height, steps, strip_count;

/* A step reads one generation and writes the other. */
static struct strip {
	struct datum *cells, *top, *bottom;
} *generations[2];

static uint64_t blend(uint64_t before, uint64_t here, uint64_t after)
{
	return before + here + 3 * after;
}

static void blend_ring(uint64_t *cells, size_t count)
{
	uint64_t first = cells[0], before = cells[count - 1];

	for (size_t i = 0; i < count; i++) {
		uint64_t here = cells[i];

		cells[i] = blend(before, here, i + 1 < count ? cells[i + 1] : first);
		before = here;
	}
}

static void copy_edges(const uint64_t *cells, uint64_t *top, uint64_t *bottom)
{
	memcpy(top, cells, width * sizeof(*cells));
	memcpy(bottom, cells + (size_t)(height - 1) * width, width * sizeof(*cells));
}

static void run_step(void **buffers, void *)
{
	uint64_t *cells = elements(buffers[0]);

	for (int y = 0; y < height; y++) {
		uint64_t *row = cells + (size_t)y * width;
		const uint64_t *here = (uint64_t *)elements(buffers[3]) + (size_t)y * width;
		const uint64_t *above = y > 0 ? here - width : elements(buffers[4]);
		const uint64_t *below = y < height - 1 ? here + width : elements(buffers[5]);

		for (int x = 0; x < width; x++)
			row[x] = blend(above[x], here[x], below[x]);
		blend_ring(row, width);
	}
	copy_edges(cells, elements(buffers[1]), elements(buffers[2]));
}

static struct starpu_codelet step_codelet = {
	.cpu_funcs = {run_step},
	.nbuffers = 6,
	.modes = {STARPU_W, STARPU_W, STARPU_W, STARPU_R, STARPU_R, STARPU_R},
};

static void submit(void)
{
	for (int step = 0; step < steps; step++)
		for (int i = 0; i < strip_count; i++) {
			struct strip *old = generations[step % 2], *new = &generations[(step + 1) % 2][i];
			struct datum *above = old[(i + strip_count - 1) % strip_count].bottom;
			struct datum *below = old[(i + 1) % strip_count].top;

			insert_task(&step_codelet, 0,
				    (struct datum *[]){new->cells, new->top, new->bottom, old[i].cells, above, below});
		}
}

/* One of the two factors, after that many steps. Odd numbers lose no bits in a product. */
static uint64_t *make_factor(size_t count, int step_count)
{
	uint64_t *factor = allocate(count, sizeof(*factor));

	for (size_t i = 0; i < count; i++)
		factor[i] = scramble(count + i) | 1;
	for (int step = 0; step < step_count; step++)
		blend_ring(factor, count);
	return factor;
}

/* All the cells after that many steps, strip after strip. */
static uint64_t *solve(int step_count)
{
	size_t columns = width, rows = (size_t)strip_count * height;
	uint64_t *f = make_factor(columns, step_count), *g = make_factor(rows, step_count);
	uint64_t *cells = allocate(rows, columns * sizeof(*cells));

	for (size_t y = 0; y < rows; y++)
		for (size_t x = 0; x < columns; x++)
			cells[y * columns + x] = f[x] * g[y];
	free(f);
	free(g);
	return cells;
}

static void open_torus(const int *shape)
{
	width = shape[0];
	height = shape[1];
	steps = shape[2];
	strip_count = STRIPS_PER_RANK * rank_count;
	for (int generation = 0; generation < 2; generation++) {
		generations[generation] = allocate(strip_count, sizeof(struct strip));
		for (int i = 0; i < strip_count; i++) {
			struct strip *strip = &generations[generation][i];

			strip->cells = datum_open(i % rank_count, width, height);
			strip->top = datum_open(i % rank_count, width, 1);
			strip->bottom = datum_open(i % rank_count, width, 1);
		}
	}

	size_t strip_size = (size_t)width * height;
	uint64_t *cells = solve(0);
	for (int i = my_rank; i < strip_count; i += rank_count) {
		struct strip *strip = &generations[0][i];

		memcpy(strip->cells->memory, cells + i * strip_size, strip_size * sizeof(*cells));
		copy_edges(strip->cells->memory, strip->top->memory, strip->bottom->memory);
	}
	free(cells);
}

static bool is_correct(void)
{
	size_t strip_size = (size_t)width * height;
	uint64_t *expected = solve(steps);
	bool is_right = true;

	for (int i = 0; i < strip_count; i++) {
		const uint64_t *cells = datum_collect(generations[steps % 2][i].cells);

		is_right &= !cells || memcmp(cells, expected + i * strip_size, strip_size * sizeof(*cells)) == 0;
	}
	free(expected);
	return is_right;
}

static void close_torus(void)
{
	for (int generation = 0; generation < 2; generation++) {
		for (int i = 0; i < strip_count; i++) {
			datum_close(generations[generation][i].cells);
			datum_close(generations[generation][i].top);
			datum_close(generations[generation][i].bottom);
		}
		free(generations[generation]);
	}
}

const struct graph stencil = {"stencil", 3, open_torus, submit, is_correct, close_torus};
