/* SPDX-License-Identifier: BSD-3-Clause */
/* Rank 0 has a table that everybody reads. One rank on each node fetches it, and the others map that copy. */
#include "example.h"
#include <mpi.h>
#include <stdio.h>

enum { ENTRIES = 1 << 19, TABLE_BYTES = ENTRIES * sizeof(uint64_t) };

static p2prma_context *context;

static uint64_t entry(uint64_t index)
{
	return (index + 1) * 0x9e3779b97f4a7c15;
}

/* The first rank of the group gives a region, and every rank gets it as a remote. */
static p2prma_remote *broadcast(p2prma_region *region, MPI_Comm group)
{
	p2prma_handle handle;
	p2prma_remote *remote;

	if (region)
		check(p2prma_region_export(region, &handle));
	MPI_Bcast(&handle, sizeof(handle), MPI_BYTE, 0, group);
	check(p2prma_remote_import(context, &handle, &remote));
	return remote;
}

static p2prma_region *make_table(void)
{
	static uint64_t table[ENTRIES];
	p2prma_region *region;

	for (size_t i = 0; i < ENTRIES; i++)
		table[i] = entry(i);
	check(p2prma_region_register(context, table, sizeof(table), P2PRMA_READ, &region));
	return region;
}

/* Only allocated regions can be mapped. Without P2PRMA_WRITE the mappings are read-only. */
static p2prma_region *fetch_table(p2prma_remote *original)
{
	p2prma_region *copy;
	p2prma_queue *queue;

	check(p2prma_region_alloc(context, TABLE_BYTES, P2PRMA_READ, &copy));
	check(p2prma_queue_open(context, &queue));
	check(p2prma_get(queue, original, 0, p2prma_region_data(copy), TABLE_BYTES));
	check(p2prma_flush(queue, TIMEOUT_MS));
	check(p2prma_queue_close(queue));
	return copy;
}

int main(int argc, char **argv)
{
	int rank, ranks, rank_on_node, copies;
	MPI_Comm node;
	void *table;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	MPI_Comm_rank(node, &rank_on_node);
	int fetches = rank_on_node == 0;

	check(p2prma_context_open(nullptr, &context));
	p2prma_remote *original = broadcast(rank == 0 ? make_table() : nullptr, MPI_COMM_WORLD);
	p2prma_region *copy = fetches ? fetch_table(original) : nullptr;
	p2prma_remote *shared = broadcast(copy, node);

	if (fetches)
		table = p2prma_region_data(copy);
	else
		check(p2prma_remote_map(shared, TIMEOUT_MS, &table));
	for (size_t i = 0; i < ENTRIES; i++)
		if (((const uint64_t *)table)[i] != entry(i))
			errx(1, "rank %d: entry %zu is wrong", rank, i);

	/* This also keeps each owner open until its peers have fetched or mapped. */
	MPI_Allreduce(&fetches, &copies, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d fetched and %d mapped: correct\n", copies, ranks - copies);

	check(p2prma_context_close(context));
	MPI_Comm_free(&node);
	MPI_Finalize();
	return 0;
}
