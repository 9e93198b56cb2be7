/* SPDX-License-Identifier: BSD-3-Clause */
/* Chains of tasks that do next to nothing, each on the rank after the last one's. */
#include "graph.h"

static int words, chain_count, steps;
/* Each chain has a ring of tokens, of which a step reads one and writes the next. */
static struct datum **tokens;
static int ring_length;

static struct datum *token(int number, int step)
{
	return tokens[(size_t)number * ring_length + step % ring_length];
}

static void run_step(void **buffers, void *)
{
	uint64_t *to = elements(buffers[0]);
	const uint64_t *from = elements(buffers[1]);

	for (int i = 0; i < words; i++)
		to[i] = from[i] + 1;
}

static struct starpu_codelet step_codelet = {.cpu_funcs = {run_step}, .nbuffers = 2, .modes = {STARPU_W, STARPU_R}};

static void submit(void)
{
	for (int step = 0; step < steps; step++)
		for (int number = 0; number < chain_count; number++)
			insert_task(&step_codelet, 0, (struct datum *[]){token(number, step + 1), token(number, step)});
}

static uint64_t first_word(int number, int index)
{
	return scramble((uint64_t)number * words + index);
}

static void open_chains(const int *shape)
{
	words = shape[0];
	chain_count = shape[1];
	steps = shape[2];
	ring_length = rank_count > 1 ? rank_count : 2;
	tokens = allocate((size_t)chain_count * ring_length, sizeof(*tokens));
	for (int number = 0; number < chain_count; number++) {
		for (int i = 0; i < ring_length; i++)
			tokens[(size_t)number * ring_length + i] = datum_open((number + i) % rank_count, words, 1);

		struct datum *first = token(number, 0);
		for (int i = 0; i < words && first->owner == my_rank; i++)
			((uint64_t *)first->memory)[i] = first_word(number, i);
	}
}

static bool is_correct(void)
{
	bool is_right = true;

	for (int number = 0; number < chain_count; number++) {
		const uint64_t *last = datum_collect(token(number, steps));

		for (int i = 0; i < words && last; i++)
			is_right &= last[i] == first_word(number, i) + steps;
	}
	return is_right;
}

static void close_chains(void)
{
	for (size_t i = 0; i < (size_t)chain_count * ring_length; i++)
		datum_close(tokens[i]);
	free(tokens);
}

const struct graph chain = {"chain", 3, open_chains, submit, is_correct, close_chains};
