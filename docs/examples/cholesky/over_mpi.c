/* SPDX-License-Identifier: BSD-3-Clause */
/* For comparison: the dependency message holds the tile itself, or its address in a dynamic window. */
#include "cholesky.h"

enum { MAX_TILES = MAX_SIDE * (MAX_SIDE + 1) / 2 };

static struct matrix *matrix;

/* Transfers under way. */
static MPI_Request requests[MAX_TILES];
static struct tile *requested[MAX_TILES];
static int request_count;

static MPI_Request *new_request(struct tile *tile)
{
	requested[request_count] = tile;
	return &requests[request_count++];
}

static struct tile *poll_requests(void)
{
	int index, done;

	if (!request_count)
		return nullptr;
	MPI_Testany(request_count, requests, &index, &done, MPI_STATUS_IGNORE);
	if (!done)
		return nullptr;

	struct tile *tile = requested[index];

	request_count--;
	requests[index] = requests[request_count];
	requested[index] = requested[request_count];
	return tile;
}

/* ---- Send and receive ---- */

static void remember_matrix(struct matrix *opened)
{
	matrix = opened;
}

static struct message offer_data(struct tile *tile, int)
{
	return (struct message){tile->data, matrix->tile_bytes};
}

static void receive_data(struct tile *tile, MPI_Message *message)
{
	MPI_Imrecv(tile->data, matrix->tile_bytes, MPI_BYTE, message, new_request(tile));
}

static void do_nothing(void)
{
}

const struct transport over_send = {
	"send", remember_matrix, offer_data, receive_data, poll_requests, do_nothing, do_nothing,
};

/* ---- A dynamic window ---- */

static MPI_Win window;
static MPI_Aint addresses[MAX_TILES];

/* All the tiles are attached as one, since Open MPI limits the number of attachments. */
static void open_window(struct matrix *opened)
{
	matrix = opened;
	MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_attach(window, matrix->storage, (MPI_Aint)matrix->storage_bytes);
	MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
}

static struct message offer_address(struct tile *tile, int)
{
	MPI_Win_sync(window);
	MPI_Get_address(tile->data, &addresses[tile->number]);
	return (struct message){&addresses[tile->number], sizeof(MPI_Aint)};
}

static void fetch_by_address(struct tile *tile, MPI_Message *message)
{
	int bytes = matrix->tile_bytes;
	MPI_Aint address;

	MPI_Mrecv(&address, sizeof(address), MPI_BYTE, message, MPI_STATUS_IGNORE);
	MPI_Rget(tile->data, bytes, MPI_BYTE, tile->owner, address, bytes, MPI_BYTE, window, new_request(tile));
}

/* An owner does not hear of gets. */
static void wait_for_everybody(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
}

static void close_window(void)
{
	MPI_Win_unlock_all(window);
	MPI_Win_detach(window, matrix->storage);
	MPI_Win_free(&window);
}

const struct transport over_window = {
	"window", open_window, offer_address, fetch_by_address, poll_requests, wait_for_everybody, close_window,
};
