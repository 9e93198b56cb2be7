/* SPDX-License-Identifier: BSD-3-Clause */
/* Each rank sends a handle's text to the rank on its left, which writes into the buffer behind it. */
#include "example.h"
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 100000 };

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;

	static int sent[COUNT], received[COUNT];
	p2prma_context *context;
	p2prma_region *region;
	p2prma_handle handle;
	char mine[P2PRMA_HANDLE_TEXT_SIZE] = "", theirs[P2PRMA_HANDLE_TEXT_SIZE];

	check(p2prma_context_open(nullptr, &context));
	check(p2prma_region_register(context, received, sizeof(received), P2PRMA_WRITE, &region));
	check(p2prma_region_export(region, &handle));
	check(p2prma_handle_format(&handle, mine, sizeof(mine)));
	MPI_Sendrecv(mine, sizeof(mine), MPI_CHAR, left, 0, theirs, sizeof(theirs), MPI_CHAR, right, 0, MPI_COMM_WORLD,
		     MPI_STATUS_IGNORE);

	p2prma_queue *queue;
	p2prma_remote *remote;
	const char *path;

	for (int i = 0; i < COUNT; i++)
		sent[i] = i * ranks + rank;
	check(p2prma_queue_open(context, &queue));
	check(p2prma_handle_parse(theirs, &handle));
	check(p2prma_remote_import(context, &handle, &remote));
	check(p2prma_remote_connect(queue, remote, TIMEOUT_MS, &path)); /* only to learn the path */
	check(p2prma_put_signal(queue, remote, 0, sent, sizeof(sent), 1));

	check(p2prma_signal_wait(region, 1, TIMEOUT_MS));
	for (int i = 0; i < COUNT; i++)
		if (received[i] != i * ranks + left)
			errx(1, "rank %d: element %d is wrong", rank, i);
	check(p2prma_flush(queue, TIMEOUT_MS));
	printf("rank %d: wrote to rank %d over %s; the data from rank %d is correct\n", rank, right, path, left);

	check(p2prma_context_close(context));
	MPI_Finalize();
	return 0;
}
