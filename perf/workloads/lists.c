/* SPDX-License-Identifier: BSD-3-Clause */
/* Pieces that lie all over the span on both sides: as lists, and each posted by itself. */
#include <sys/param.h>

#include "workloads/descriptors.h"

/* This bounds the memory that their descriptions take. */
constexpr size_t PIECES_MAX = 4 * MIB;

static p2prma_piece *pieces;

static bool is_put(const struct job *job)
{
	return workloads[job->workload] == &put_list || workloads[job->workload] == &put_pieces;
}

static size_t lists_in(const struct job *job)
{
	return larger(1, smaller(job->span, PIECES_MAX * job->row) / job->size);
}

static size_t fit(struct job *job)
{
	job->row = larger(smaller(job->row, job->size), howmany(job->size, PIECES_MAX));
	job->size -= job->size % job->row;
	job->window = smaller(job->window, lists_in(job));
	return lists_in(job) * job->size;
}

/* The same on both sides. */
static uint32_t *shuffled(size_t count, unsigned seed)
{
	uint32_t *order = allocate(count * sizeof(*order));

	for (uint32_t i = 0; i < count; i++) {
		const uint32_t other = (uint32_t)rand_r(&seed) % (i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	return order;
}

static void prepare(const struct job *job)
{
	const size_t count = lists_in(job) * job->size / job->row;
	const size_t base = is_put(job) ? buffers.their_sink : buffers.their_source;
	unsigned char *local = is_put(job) ? buffers.source : buffers.sink;
	uint32_t *near = shuffled(count, 1), *far = shuffled(count, 2);

	pieces = allocate(count * sizeof(*pieces));
	for (size_t i = 0; i < count; i++)
		pieces[i] = (p2prma_piece){nullptr, base + far[i] * job->row, local + near[i] * job->row, job->row};
	free(near);
	free(far);
}

static void post_as_list(bool put, const p2prma_piece *first, size_t count)
{
	submit(&(p2prma_op){.action = put ? P2PRMA_PUT : P2PRMA_GET,
			    .remote = buffers.remote.remote,
			    .pieces = first,
			    .piece_count = count});
}

static void post_singly(bool put, const p2prma_piece *first, size_t count)
{
	for (const p2prma_piece *piece = first; piece < first + count; piece++) {
		if (put)
			rma_put(buffers.remote, piece->offset, piece->local, piece->count);
		else
			rma_get(buffers.remote, piece->offset, piece->local, piece->count);
	}
}

static void walk(typeof(post_singly) *post, const struct job *job, uint64_t first, uint64_t rounds)
{
	const size_t lists = lists_in(job), each = job->size / job->row;
	size_t list = first * job->window % lists;

	while (rounds--) {
		for (size_t left = job->window; left; left--) {
			post(is_put(job), pieces + list * each, each);
			list = list + 1 == lists ? 0 : list + 1;
		}
		rma_flush(buffers.remote);
	}
}

static void run_lists(const struct job *job, uint64_t first, uint64_t rounds)
{
	walk(post_as_list, job, first, rounds);
}

static void run_pieces(const struct job *job, uint64_t first, uint64_t rounds)
{
	walk(post_singly, job, first, rounds);
}

static bool check(const struct job *job, uint64_t rounds)
{
	const bool put = is_put(job), receives = put == (pair_side == OWNER);
	const size_t moved = receives ? smaller(rounds * job->window, lists_in(job)) * job->size / job->row : 0;
	bool right = true;

	for (const p2prma_piece *piece = pieces; piece < pieces + moved; piece++) {
		const size_t near = (size_t)((unsigned char *)piece->local - (put ? buffers.source : buffers.sink));
		const size_t far = piece->offset - (put ? buffers.their_sink : buffers.their_source);

		right &= buffers_take(put ? far : near, put ? near : far, job->row);
	}
	free(pieces);
	return right;
}

#define SCATTERED                                                                                                      \
	.default_sizes = {MIB}, .default_window = STREAM_WINDOW, .default_row = PAGE_BYTES, .row_name = "pieces",      \
	.fit = fit, .prepare = prepare, .check = check

const struct workload put_list = {
	.name = "put-list",
	.timed = "like put-bw, but each is a list of scattered pieces",
	.run = run_lists,
	SCATTERED,
};

const struct workload get_list = {
	.name = "get-list",
	.timed = "like get-bw, but each is a list of scattered pieces",
	.run = run_lists,
	SCATTERED,
};

const struct workload put_pieces = {
	.name = "put-pieces",
	.timed = "the pieces of a put-list, with a call for each",
	.run = run_pieces,
	SCATTERED,
};

const struct workload get_pieces = {
	.name = "get-pieces",
	.timed = "the pieces of a get-list, with a call for each",
	.run = run_pieces,
	SCATTERED,
};
