/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Task graphs over several ranks. Every rank walks the whole graph, submits the tasks whose output it owns, and sends
 * or receives the inputs that a task's rank lacks. So the graph is the same whichever layer carries the data.
 */
#ifndef GRAPH_H
#define GRAPH_H

#include "../example.h"
#include <starpu.h>

/* Between them, open and close start and stop StarPU. */
struct layer {
	const char *name;
	void (*open)(struct starpu_conf *conf);
	void (*send)(starpu_data_handle_t data, int rank, int tag);
	void (*receive)(starpu_data_handle_t data, int rank, int tag);
	void (*close)(void);
};

extern const struct layer over_p2prma, over_mpi, over_mpi_inline, *layer;
extern int my_rank, rank_count;

/* A matrix by columns, with room on every rank. */
struct datum {
	starpu_data_handle_t handle;
	void *memory;
	int owner, tag;
	bool is_current_at[]; /* By rank. */
};

/* Its elements have 8 bytes. They start with every bit set, which is a NaN, so that a missing transfer shows. */
struct datum *datum_open(int owner, int rows, int columns);
void datum_close(struct datum *datum);
void datum_copy_to(struct datum *datum, int rank);
/* Brings it to rank 0 and waits for it. Returns its memory there, and null elsewhere. */
const void *datum_collect(struct datum *datum);

/* The first of the data is an output, whose owner runs the task. */
void insert_task(struct starpu_codelet *codelet, int priority, struct datum *const *data);
/* Returns once every rank's tasks have ended. */
void wait_for_all_ranks(void);

/* The memory of one of a running task's data. */
void *elements(void *buffer);
uint64_t scramble(uint64_t seed);

constexpr int DIMENSIONS_MAX = 3;

struct graph {
	const char *name;
	int dimensions;
	void (*open)(const int *shape);
	void (*submit)(void);
	/* Every rank calls it, and rank 0 alone can find fault. */
	bool (*is_correct)(void);
	void (*close)(void);
};

extern const struct graph cholesky, stencil, chain;

#endif
