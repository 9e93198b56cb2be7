/* SPDX-License-Identifier: BSD-3-Clause */
/* The layers. None exists while another is open, so each has its own threads and its own allocator. */
#include "graph.h"
#include "transfer.h"
#include <starpu_mpi.h>
#include <string.h>

static void check_starpu(int status)
{
	if (status < 0)
		errx(1, "StarPU failed: %s", strerror(-status));
}

static void allgather(const p2prma_handle *mine, p2prma_handle *all)
{
	MPI_Allgather(mine, sizeof(*mine), MPI_BYTE, all, sizeof(*mine), MPI_BYTE, MPI_COMM_WORLD);
}

static void open_p2prma(struct starpu_conf *conf)
{
	static bool has_told_paths;

	check_starpu(transfer_open(rank_count, allgather, conf));
	for (int rank = 1; rank < rank_count && my_rank == 0 && !has_told_paths; rank++)
		printf("p2prma reaches rank %d over %s\n", rank, transfer_path(rank));
	has_told_paths = true;
}

/* This runs before any task can read what did not come. */
static void exit_on_failure(void *, int status)
{
	if (status < 0)
		errx(1, "a transfer failed on rank %d: %s", my_rank, strerror(-status));
}

static void send_by_p2prma(starpu_data_handle_t data, int rank, int tag)
{
	check_starpu(transfer_send(data, rank, tag, exit_on_failure, nullptr));
}

static void receive_by_p2prma(starpu_data_handle_t data, int rank, int tag)
{
	check_starpu(transfer_receive(data, rank, tag, exit_on_failure, nullptr));
}

static void close_p2prma(void)
{
	check_starpu(transfer_close());
}

const struct layer over_p2prma = {"p2prma", open_p2prma, send_by_p2prma, receive_by_p2prma, close_p2prma};

static void open_mpi(struct starpu_conf *conf)
{
	check_starpu(starpu_mpi_init_conf(nullptr, nullptr, false, MPI_COMM_WORLD, conf));
}

static void send_by_mpi(starpu_data_handle_t data, int rank, int tag)
{
	check_starpu(starpu_mpi_isend_detached(data, rank, tag, MPI_COMM_WORLD, nullptr, nullptr));
}

static void receive_by_mpi(starpu_data_handle_t data, int rank, int tag)
{
	check_starpu(starpu_mpi_irecv_detached(data, rank, tag, MPI_COMM_WORLD, nullptr, nullptr));
}

static void close_mpi(void)
{
	check_starpu(starpu_mpi_shutdown());
}

const struct layer over_mpi = {"mpi", open_mpi, send_by_mpi, receive_by_mpi, close_mpi};

/*
 * StarPU-MPI can run a worker on its own thread, which saves context switches where they share a core. It does so only
 * while a receive is pending, so one is kept pending until the end.
 */
static struct datum *last_in;

static void open_mpi_inline(struct starpu_conf *conf)
{
	setenv("STARPU_MPI_DRIVER_CALL_FREQUENCY", "1", true);
	setenv("STARPU_MPI_DRIVER_TASK_FREQUENCY", "1", false);
	open_mpi(conf);
	unsetenv("STARPU_MPI_DRIVER_CALL_FREQUENCY");
	last_in = datum_open(my_rank, 1, 1);
	receive_by_mpi(last_in->handle, my_rank, last_in->tag);
}

static void close_mpi_inline(void)
{
	struct datum *last_out = datum_open(my_rank, 1, 1);

	send_by_mpi(last_out->handle, my_rank, last_in->tag);
	datum_close(last_out);
	datum_close(last_in);
	close_mpi();
}

const struct layer over_mpi_inline = {"mpi-inline", open_mpi_inline, send_by_mpi, receive_by_mpi, close_mpi_inline};
