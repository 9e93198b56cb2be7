/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The dependency message holds a handle. A reader gets the tile while its owner computes, and the get's signal tells
 * the owner when it may release the tile. Nothing here is collective.
 */
#include "cholesky.h"
#include <string.h>

static struct matrix *matrix;
static p2prma_context *context;
static p2prma_queue *queue;

static struct offer {
	p2prma_region *region;
	p2prma_handle handle;
	int readers;
} *offers;
static int offer_count;

/* Gets wait here while the queue has no room. */
static p2prma_op *fetches;
static int fetch_count, fetches_submitted;

static void open_context(struct matrix *opened)
{
	matrix = opened;
	offers = allocate(matrix->tile_count, sizeof(*offers));
	fetches = allocate(matrix->tile_count, sizeof(*fetches));
	check(p2prma_context_open(nullptr, &context));
	check(p2prma_queue_open(context, &queue));
}

static struct message offer_handle(struct tile *tile, int readers)
{
	struct offer *offer = &offers[offer_count++];

	offer->readers = readers;
	check(p2prma_region_register(context, tile->data, matrix->tile_bytes, P2PRMA_READ, &offer->region));
	check(p2prma_region_export(offer->region, &offer->handle));
	return (struct message){&offer->handle, sizeof(offer->handle)};
}

static void fetch_by_handle(struct tile *tile, MPI_Message *message)
{
	p2prma_handle handle;
	p2prma_remote *remote;

	MPI_Mrecv(&handle, sizeof(handle), MPI_BYTE, message, MPI_STATUS_IGNORE);
	check(p2prma_remote_import(context, &handle, &remote));
	fetches[fetch_count++] = (p2prma_op){
		.action = P2PRMA_GET,
		.remote = remote,
		.local = tile->data,
		.count = matrix->tile_bytes,
		.signal_add = 1,
		.cookie = tile,
	};
}

/* Even with no get under way: polling between tasks also serves peers, which spares the service thread a wake-up. */
static struct tile *poll_queue(void)
{
	p2prma_completion completion;

	while (fetches_submitted < fetch_count && try_submit(queue, &fetches[fetches_submitted]))
		p2prma_remote_release(fetches[fetches_submitted++].remote);
	if (!check(p2prma_queue_poll(queue, &completion, 1, 0)))
		return nullptr;
	if (completion.status < 0)
		errx(1, "a tile did not arrive: %s", strerror(-completion.status));
	return completion.cookie;
}

static void release_tiles(void)
{
	for (int i = 0; i < offer_count; i++) {
		check(p2prma_signal_wait(offers[i].region, offers[i].readers, TIMEOUT_MS));
		check(p2prma_region_release(offers[i].region));
	}
	offer_count = fetch_count = fetches_submitted = 0;
}

static void close_context(void)
{
	check(p2prma_context_close(context));
	free(fetches);
	free(offers);
}

const struct transport over_p2prma = {
	"p2prma", open_context, offer_handle, fetch_by_handle, poll_queue, release_tiles, close_context,
};
