/* SPDX-License-Identifier: BSD-3-Clause */
/* Lists of pieces with GPU memory at either end. */
#include "buffers.h"

#include <sys/param.h>

constexpr size_t LENGTH = 3 * MIB / 2;
constexpr size_t PIECES = 24;

struct side {
	struct buffer *buffer;
	unsigned char *model;
};

static struct side side_open(struct rig *rig, struct peer *peer, enum kind kind, uint64_t seed)
{
	struct buffer *buffer = buffer_open(rig, peer, kind, LENGTH, READ_WRITE);

	return (struct side){buffer, buffer_fill(buffer, seed)};
}

/* Each piece joins either local buffer to either remote one. One outgrows a stage, and some are empty. */
static void scatter(p2prma_piece *pieces, unsigned action, struct side locals[2], struct side remotes[2],
		    uint64_t *state)
{
	const size_t large = random_below(state, PIECES);

	for (size_t i = 0, at = 0; i < PIECES; i++) {
		struct side *local = &locals[random_below(state, 2)], *remote = &remotes[random_below(state, 2)];
		size_t width = i == large ? 600 * KIB : random_below(state, (size_t)1 << random_below(state, 16));
		size_t offset = LENGTH - at - width;
		unsigned char *near = local->model + at, *far = remote->model + offset;

		pieces[i] =
			(p2prma_piece){remote->buffer->target.remote, offset, local->buffer->target.data + at, width};
		memcpy(action == P2PRMA_PUT ? far : near, action == P2PRMA_PUT ? near : far, width);
		at += width + random_below(state, 100);
	}
}

Scenario(cuda, lists_mix_kinds_of_memory, ASLEEP | POLLING)
{
	static const enum kind kinds[][4] = {{DEVICE, HOST, DEVICE, MAPPABLE},
					     {MANAGED, DEVICE, MANAGED, POOL},
					     {HOST, PINNED, DEVICE, MANAGED},
					     {DEVICE, MANAGED, HOST, MAPPABLE}};
	p2prma_piece pieces[PIECES];
	p2prma_notice notice;
	uint64_t state = 3;

	for (size_t i = 0; i < MIN(COUNT_OF(kinds), scaled(20)); i++) {
		struct side sides[4], *locals = sides, *remotes = sides + 2;

		for (size_t k = 0; k < COUNT_OF(sides); k++)
			sides[k] = side_open(rig, k < 2 ? nullptr : rig->owner, kinds[i][k], k);
		for (uint64_t round = 0; round < 4; round++) {
			const p2prma_op op = {.action = round % 2 ? P2PRMA_GET : P2PRMA_PUT,
					      .remote = remotes->buffer->target.remote,
					      .pieces = pieces,
					      .piece_count = PIECES,
					      .cookie = pieces,
					      .signal_add = 1,
					      .notice = "list",
					      .notice_length = 4};

			scatter(pieces, op.action, locals, remotes, &state);
			check_eq(p2prma_submit(rig->queue, &op, 1), 1);
			/* The notice alone vouches for every piece. */
			check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
			for (int k = 0; k < 2; k++)
				buffer_expect(remotes[k].buffer, remotes[k].model);
			check_ok(next_completion(rig->queue).status);
			for (int k = 0; k < 2; k++)
				buffer_expect(locals[k].buffer, locals[k].model);
			check_eq(target_signal(&remotes->buffer->target), round + 1);
		}
	}
}

/* The halves of `local`, crossed over. */
static p2prma_op halves(unsigned action, struct buffer *local, struct buffer *remote, p2prma_piece pieces[2])
{
	const size_t half = local->target.length / 2;

	pieces[0] = (p2prma_piece){nullptr, half, local->target.data, half};
	pieces[1] = (p2prma_piece){nullptr, 0, local->target.data + half, half};
	return (p2prma_op){.action = action, .remote = remote->target.remote, .pieces = pieces, .piece_count = 2};
}

Scenario(cuda, a_list_may_name_its_local_region, 0)
{
	p2prma_piece pieces[2];

	for (enum kind kind = DEVICE; kind <= MANAGED; kind++) {
		struct buffer *local = buffer_open(rig, nullptr, kind, 16, 0);
		struct buffer *remote = buffer_open(rig, rig->owner, kind, 16, READ_WRITE);
		const unsigned char *bytes = buffer_fill(local, kind);
		unsigned char crossed[16];
		p2prma_op op = halves(P2PRMA_PUT, local, remote, pieces);

		op.local_region = local->target.region;
		check_ok(perform(rig->queue, op));
		memcpy(mempcpy(crossed, bytes + 8, 8), bytes, 8);
		buffer_expect(remote, crossed);
		buffer_fill(local, 0);
		op.action = P2PRMA_GET;
		check_ok(perform(rig->queue, op));
		buffer_expect(local, bytes);
	}
}

Scenario(cuda, a_list_s_bad_piece_is_named_before_any_byte_moves, 0)
{
	struct buffer *host = buffer_open(rig, nullptr, HOST, 16, 0),
		      *device = buffer_open(rig, nullptr, DEVICE, 16, 0);
	struct buffer *remote = buffer_open(rig, rig->owner, HOST, 16, READ_WRITE);
	const unsigned char *before = buffer_fill(remote, 1);
	const struct {
		unsigned action;
		p2prma_remote *remote;
		void *local;
		int error;
	} cases[] = {
		{P2PRMA_PUT, nullptr, device->target.data + 12, ERANGE},
		{P2PRMA_ADD, nullptr, device->target.data, EOPNOTSUPP},
		{P2PRMA_ADD, buffer_open(rig, rig->owner, MANAGED, 16, READ_WRITE)->target.remote, host->target.data,
		 EOPNOTSUPP},
	};

	buffer_fill(host, 2);
	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		const p2prma_piece pieces[] = {{nullptr, 0, host->target.data, 1},
					       {cases[i].remote, 8, cases[i].local, 1}};
		const p2prma_op op = {.action = cases[i].action,
				      .type = P2PRMA_U64,
				      .remote = remote->target.remote,
				      .pieces = pieces,
				      .piece_count = COUNT_OF(pieces)};

		check_error(p2prma_submit(rig->queue, &op, 1), cases[i].error);
		check_contains(p2prma_last_error(), "piece 1: ");
	}
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	buffer_expect(remote, before);
}

Scenario(cuda, a_failed_copy_in_a_list_cancels_its_signal, 0)
{
	struct peer *owner = peer_spawn(ASLEEP, "log=off");
	struct buffer *local = buffer_open(rig, nullptr, DEVICE, 8 * KIB, 0);
	struct buffer *remote = buffer_open(rig, owner, POOL, 8 * KIB, READ_WRITE);
	p2prma_piece pieces[2];

	for (unsigned trial = 0; trial < 8; trial++) {
		p2prma_op op = halves(trial & 1 ? P2PRMA_GET : P2PRMA_PUT, local, remote, pieces);

		/* A get's signal says only that the owner's bytes have been read. */
		op.signal_add = op.action == P2PRMA_PUT;
		sabotage(trial & 2 ? owner : nullptr, (struct stand_in){.failing_copy = 1 + trial / 4});
		check_error(perform(rig->queue, op), EIO);
	}
	check_eq(target_signal(&remote->target), 0);
	check_ok(perform(rig->queue, halves(P2PRMA_PUT, local, remote, pieces)));
}
