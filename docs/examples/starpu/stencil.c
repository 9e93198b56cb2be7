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

	uint64_t *f = make_factor(width, 0), *g = make_factor((size_t)strip_count * height, 0);
	for (size_t i = my_rank; i < (size_t)strip_count; i += rank_count) {
		struct strip *strip = &generations[0][i];
		uint64_t *cell = strip->cells->memory;

		for (int y = 0; y < height; y++)
			for (int x = 0; x < width; x++)
				*cell++ = f[x] * g[i * height + y];
		copy_edges(strip->cells->memory, strip->top->memory, strip->bottom->memory);
	}
	free(f);
	free(g);
}

static bool is_correct(void)
{
	uint64_t *f = make_factor(width, steps), *g = make_factor((size_t)strip_count * height, steps);
	bool is_right = true;

	for (size_t i = 0; i < (size_t)strip_count; i++) {
		const uint64_t *cell = datum_collect(generations[steps % 2][i].cells);

		for (int y = 0; y < height && cell; y++)
			for (int x = 0; x < width; x++)
				is_right &= *cell++ == f[x] * g[i * height + y];
	}
	free(f);
	free(g);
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
