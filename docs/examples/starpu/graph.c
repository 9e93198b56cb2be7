/* SPDX-License-Identifier: BSD-3-Clause */
#include "graph.h"
#include <string.h>

const struct layer *layer;
int my_rank, rank_count;

struct datum *datum_open(int owner, int rows, int columns)
{
	static int next_tag;
	struct datum *datum = allocate(1, sizeof(*datum) + rank_count * sizeof(bool));
	size_t size = (size_t)rows * columns * sizeof(uint64_t);

	*datum = (struct datum){.owner = owner, .tag = next_tag++};
	datum->is_current_at[owner] = true;
	if (starpu_malloc(&datum->memory, size) < 0)
		errx(1, "there is no memory for %d x %d elements", rows, columns);
	memset(datum->memory, 0xff, size);
	starpu_matrix_data_register(&datum->handle, STARPU_MAIN_RAM, (uintptr_t)datum->memory, rows, rows, columns,
				    sizeof(uint64_t));
	return datum;
}

void datum_close(struct datum *datum)
{
	starpu_data_unregister(datum->handle);
	starpu_free(datum->memory);
	free(datum);
}

void datum_copy_to(struct datum *datum, int rank)
{
	if (datum->is_current_at[rank])
		return;
	datum->is_current_at[rank] = true;
	if (my_rank == datum->owner)
		layer->send(datum->handle, rank, datum->tag);
	else if (my_rank == rank)
		layer->receive(datum->handle, datum->owner, datum->tag);
}

static void wait_for(struct datum *datum)
{
	starpu_data_acquire(datum->handle, STARPU_R);
	starpu_data_release(datum->handle);
}

const void *datum_collect(struct datum *datum)
{
	datum_copy_to(datum, 0);
	if (my_rank != 0)
		return nullptr;
	wait_for(datum);
	return datum->memory;
}

void insert_task(struct starpu_codelet *codelet, int priority, struct datum *const *data)
{
	int rank = data[0]->owner;

	for (int i = 0; i < codelet->nbuffers; i++) {
		if (codelet->modes[i] == STARPU_R) {
			datum_copy_to(data[i], rank);
		} else {
			memset(data[i]->is_current_at, false, rank_count);
			data[i]->is_current_at[rank] = true;
		}
	}
	if (rank != my_rank)
		return;

	struct starpu_task *task = starpu_task_create();
	task->cl = codelet;
	task->priority = priority;
	for (int i = 0; i < codelet->nbuffers; i++)
		task->handles[i] = data[i]->handle;
	if (starpu_task_submit(task) < 0)
		errx(1, "no worker can run a task");
}

/* A word from each rank to rank 0, and then one back. */
void wait_for_all_ranks(void)
{
	starpu_task_wait_for_all();
	for (int rank = 1; rank < rank_count; rank++) {
		struct datum *arrival = datum_open(rank, 1, 1);

		datum_copy_to(arrival, 0);
		datum_close(arrival);
	}

	struct datum *release = datum_open(0, 1, 1);
	for (int rank = 1; rank < rank_count; rank++)
		datum_copy_to(release, rank);
	datum_close(release);
}

void *elements(void *buffer)
{
	return (void *)STARPU_MATRIX_GET_PTR(buffer);
}

uint64_t scramble(uint64_t seed)
{
	seed = (seed + 1) * 0x9e37'79b9'7f4a'7c15;
	return (seed ^ seed >> 32) * 0x9e37'79b9'7f4a'7c15;
}
