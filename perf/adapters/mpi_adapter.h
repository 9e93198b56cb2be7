/* SPDX-License-Identifier: BSD-3-Clause */
/* One window in a passive epoch for the whole run. MPI's default error handler makes every failure fatal. */
#pragma once

#include <mpi.h>

typedef unsigned char *rma_region;
typedef struct {
	MPI_Aint base;
	int rank;
} rma_remote;

extern MPI_Win mpi_window;

/* MPI has no call for progress alone; a probe drives it. */
static inline void rma_progress()
{
	int found;

	MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static inline void rma_put(rma_remote remote, size_t offset, const void *source, size_t length)
{
	MPI_Put(source, (int)length, MPI_BYTE, remote.rank, remote.base + (MPI_Aint)offset, (int)length, MPI_BYTE,
		mpi_window);
}

static inline void rma_get(rma_remote remote, size_t offset, void *destination, size_t length)
{
	MPI_Get(destination, (int)length, MPI_BYTE, remote.rank, remote.base + (MPI_Aint)offset, (int)length, MPI_BYTE,
		mpi_window);
}

static inline void rma_flush(rma_remote remote)
{
	MPI_Win_flush(remote.rank, mpi_window);
}

static inline uint64_t rma_fetch_increment(rma_remote remote, size_t offset)
{
	const uint64_t increment = 1;
	uint64_t previous;

	MPI_Fetch_and_op(&increment, &previous, MPI_UINT64_T, remote.rank, remote.base + (MPI_Aint)offset, MPI_SUM,
			 mpi_window);
	rma_flush(remote);
	return previous;
}

/* Only a flush orders two puts. */
static inline void rma_put_signal(rma_remote remote, size_t offset, const void *source, size_t length,
				  uint64_t sequence)
{
	rma_put(remote, offset, source, length);
	rma_flush(remote);
	rma_put(remote, RMA_FLAG_OFFSET, &sequence, sizeof(sequence));
	rma_flush(remote);
}

static inline void rma_wait_signal(rma_region region, uint64_t sequence)
{
	while (__atomic_load_n((uint64_t *)(region + RMA_FLAG_OFFSET), __ATOMIC_ACQUIRE) < sequence)
		rma_progress();
}
