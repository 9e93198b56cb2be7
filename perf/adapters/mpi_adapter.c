/* SPDX-License-Identifier: BSD-3-Clause */
#include <string.h>

#include "adapters/rma.h"

MPI_Win mpi_window;
static bool dynamic;

const char *rma_version()
{
	static char text[MPI_MAX_LIBRARY_VERSION_STRING];
	int length;

	MPI_Get_library_version(text, &length);
	return text;
}

/* Buffers of the caller's come and go, which takes a dynamic window. */
void rma_open(enum memory memory)
{
	MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &(int){});
	dynamic = memory != MEMORY_ALLOCATED;
	if (dynamic) {
		MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &mpi_window);
		MPI_Win_lock_all(MPI_MODE_NOCHECK, mpi_window);
	}
}

void rma_close()
{
	MPI_Win_unlock_all(mpi_window);
	MPI_Win_free(&mpi_window);
	MPI_Finalize();
}

void *rma_expose(rma_region *region, enum memory memory, void *data, size_t length, struct rma_key *key)
{
	rma_remote remote = {};

	if (dynamic) {
		MPI_Win_attach(mpi_window, data, (MPI_Aint)length);
		MPI_Get_address(data, &remote.base);
	} else if (memory == MEMORY_ALLOCATED) {
		MPI_Win_allocate((MPI_Aint)length, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &data, &mpi_window);
		MPI_Win_lock_all(MPI_MODE_NOCHECK, mpi_window);
	} else {
		errx(EXIT_FAILURE, "MPI: an allocated window takes no other memory");
	}
	MPI_Comm_rank(MPI_COMM_WORLD, &remote.rank);
	key->length = sizeof(remote);
	memcpy(key->bytes, &remote, sizeof(remote));
	*region = data;
	return data;
}

void rma_withdraw(rma_region *region)
{
	if (dynamic)
		MPI_Win_detach(mpi_window, *region);
}

void rma_import(rma_remote *remote, const struct rma_key *key)
{
	memcpy(remote, key->bytes, sizeof(*remote));
}

void rma_release(rma_remote *)
{
}
