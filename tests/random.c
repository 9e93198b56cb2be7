/* SPDX-License-Identifier: BSD-3-Clause */
/* Seeded random operations of every kind, against a shadow copy. TEST_SEED picks another sequence. */
#include "harness.h"
#include "model.h"

#include <sys/param.h>

#define LENGTH (160 * KIB)
#define BATCH 48
#define PLACES 4
#define PIECES 12

/* A region or slice, and what it should hold. */
struct place {
	struct target *target;
	unsigned char *shadow;
	uint64_t signal;
};

/* An operation in flight, and its twin, whose buffers the model has already filled. */
struct pending {
	p2prma_op op, twin;
	p2prma_piece pieces[PIECES];
	struct span {
		const unsigned char *first, *end; /* In the shadows. */
	} spans[PIECES];
	char *local;
	size_t span_count, local_size, previous_size;
	bool completed;
};

struct trial {
	p2prma_queue *queue;
	uint64_t random, notices_sent, notices_seen;
	struct place places[PLACES];
	struct pending pending[BATCH];
	size_t count, fenced, fences, lists;
	unsigned actions_tried; /* A bit for each. */
};

static uint64_t below(struct trial *trial, uint64_t limit)
{
	return random_below(&trial->random, limit);
}

static p2prma_op random_shape(struct trial *trial, size_t room)
{
	static const size_t limits[] = {8, 8, 40, 300, 300, 5000, 5000, 64 * KIB};
	p2prma_op op = {.action = P2PRMA_PUT + below(trial, 2),
			.type = below(trial, 4) ? P2PRMA_BYTE : below(trial, P2PRMA_F64 + 1)};

	if (!below(trial, 3)) {
		op.action = P2PRMA_LOAD + below(trial, P2PRMA_XOR - P2PRMA_LOAD + 1);
		/* Arithmetic on random bits would depend on how NaNs propagate; atomics.c covers floats. */
		op.type = P2PRMA_I32 + below(trial, op.action < P2PRMA_ADD ? 6 : 4);
	}
	size_t size = element_size(op.type), bytes = 1 + below(trial, limits[below(trial, COUNT_OF(limits))]);
	op.rows = below(trial, 4) ? below(trial, 2) : 2 + below(trial, 9);
	op.count = howmany(bytes, size * MAX(op.rows, 1));
	if (op.rows > 1) {
		op.local_stride = below(trial, 3) ? (op.count + below(trial, 50)) * size : 0;
		op.remote_stride = below(trial, 3) ? (op.count + below(trial, 50)) * size : 0;
	}
	op.offset = below(trial, (room - extent(&op, op.remote_stride)) / size + 1) * size;
	return op;
}

static void *patterned(size_t length, uint64_t seed)
{
	void *buffer = malloc(length);

	fill_pattern(buffer, length, seed);
	return buffer;
}

static void give_buffers(p2prma_op *op, const unsigned char *shadow, uint64_t seed)
{
	op->local = patterned(extent(op, op->local_stride), seed);
	if (op->action >= P2PRMA_LOAD && seed & 1)
		op->previous = patterned(extent(op, 0), seed);
	if (op->action == P2PRMA_COMPARE_SWAP) {
		p2prma_op peek = *op;

		peek.action = P2PRMA_GET;
		op->expected = peek.local = patterned(extent(op, op->local_stride), ~seed);
		if (seed & 6)
			model_apply(&peek, (unsigned char *)shadow);
	}
}

static void free_buffers(p2prma_op *op)
{
	free(op->local);
	free(op->previous);
	free((void *)op->expected);
}

static void take_completion(struct trial *trial, p2prma_completion completion)
{
	struct pending *pending = completion.cookie;

	check_ok(completion.status);
	check(pending && !pending->completed);
	pending->completed = true;
}

static void take_completions(struct trial *trial, int timeout_ms)
{
	p2prma_completion completions[BATCH];
	int count = p2prma_queue_poll(trial->queue, completions, BATCH, timeout_ms);

	check(count >= 0);
	for (int i = 0; i < count; i++)
		take_completion(trial, completions[i]);
}

/* Uses one of the simple calls, if one can say it. */
static bool post_simply(p2prma_queue *queue, const p2prma_op *op)
{
	size_t length = extent(op, 0);
	bool word = op->type == P2PRMA_U64 && op->count == 1 && !op->signal_add;
	const uint64_t *operand = op->local, *expected = op->expected;

	if (op->cookie || op->notice || op->rows > 1 || op->pieces)
		return false;
	if (op->action == P2PRMA_PUT && op->signal_add)
		check_ok(p2prma_put_signal(queue, op->remote, op->offset, op->local, length, op->signal_add));
	else if (op->action == P2PRMA_PUT)
		check_ok(p2prma_put(queue, op->remote, op->offset, op->local, length));
	else if (op->action == P2PRMA_GET && op->signal_add)
		check_ok(p2prma_get_signal(queue, op->remote, op->offset, op->local, length, op->signal_add));
	else if (op->action == P2PRMA_GET)
		check_ok(p2prma_get(queue, op->remote, op->offset, op->local, length));
	else if (op->action == P2PRMA_ADD && word)
		check_ok(p2prma_fetch_add(queue, op->remote, op->offset, *operand, op->previous));
	else if (op->action == P2PRMA_COMPARE_SWAP && word)
		check_ok(p2prma_compare_swap(queue, op->remote, op->offset, *expected, *operand, op->previous));
	else
		return false;
	return true;
}

static bool touches(const struct pending *pending, struct span span)
{
	for (size_t i = 0; i < pending->span_count; i++)
		if (pending->spans[i].first < span.end && span.first < pending->spans[i].end)
			return true;
	return false;
}

/* Only operations that touch the same bytes get a fence between them; the rest may run in any order. */
static void fence_if_needed(struct trial *trial, const struct pending *next)
{
	for (size_t i = trial->fenced * next->span_count; i < trial->count * next->span_count; i++)
		if (touches(&trial->pending[i / next->span_count], next->spans[i % next->span_count])) {
			check_ok(p2prma_fence(trial->queue));
			trial->fenced = trial->count;
			trial->fences++;
			return;
		}
}

static void make_single(struct trial *trial, struct pending *pending, const struct place *place, uint64_t seed)
{
	p2prma_op *op = &pending->op;

	*op = pending->twin = random_shape(trial, place->target->length);
	give_buffers(op, place->shadow, seed);
	give_buffers(&pending->twin, place->shadow, seed);
	model_apply(&pending->twin, place->shadow);
	pending->spans[0] =
		(struct span){place->shadow + op->offset, place->shadow + op->offset + extent(op, op->remote_stride)};
	pending->span_count = 1;
	pending->local = op->local;
	pending->local_size = extent(op, op->local_stride);
	pending->previous_size = extent(op, 0);
}

/* Its pieces don't overlap, as they have no order. Their local buffers are one allocation, filled from the end. */
static void make_list(struct trial *trial, struct pending *pending, const struct place *own, uint64_t seed)
{
	p2prma_op kind, *op = &pending->op;
	unsigned char *shadows[PIECES] = {};
	size_t bytes = 0;

	while ((kind = random_shape(trial, LENGTH)).action == P2PRMA_COMPARE_SWAP)
		;
	*op = (p2prma_op){.action = kind.action, .type = kind.type, .pieces = pending->pieces};
	size_t size = element_size(op->type);
	pending->span_count = 0;
	for (size_t tries = below(trial, PIECES + 1); tries; tries--) {
		const struct place *place = below(trial, 2) ? own : &trial->places[below(trial, PLACES)];
		size_t count =
			below(trial, 10) ? below(trial, below(trial, 8) ? 2 * kind.count / 8 + 2 : 40000 / size) : 0;
		size_t offset = below(trial, place->target->length / size - count + 1) * size;
		struct span span = {place->shadow + offset, place->shadow + offset + count * size};

		if (touches(pending, span))
			continue;
		shadows[op->piece_count] = place->shadow;
		pending->spans[pending->span_count++] = span;
		pending->pieces[op->piece_count++] =
			(p2prma_piece){place == own && seed & 2 ? NULL : place->target->remote, offset, NULL, count};
		bytes += count * size;
	}
	bool fetches = op->action >= P2PRMA_LOAD && seed & 1;
	pending->local_size = pending->previous_size = bytes;
	pending->local = patterned(bytes + 1, seed);
	pending->twin = (p2prma_op){.local = patterned(bytes + 1, seed),
				    .previous = fetches ? patterned(bytes + 1, seed) : NULL};
	op->previous = fetches ? patterned(bytes + 1, seed) : NULL;
	for (size_t i = 0, done = 0; i < op->piece_count; done += pending->pieces[i++].count * size) {
		p2prma_piece *piece = &pending->pieces[i];
		size_t at = bytes - done - piece->count * size;

		piece->local = pending->local + at;
		model_apply(&(p2prma_op){.action = op->action,
					 .type = op->type,
					 .offset = piece->offset,
					 .count = piece->count,
					 .local = (char *)pending->twin.local + at,
					 .previous = fetches ? (char *)pending->twin.previous + done : NULL},
			    shadows[i]);
	}
	trial->lists++;
}

static void *numbered_notice(uint64_t number, size_t *length)
{
	static char bytes[P2PRMA_NOTICE_MAX];

	*length = number % 3 ? sizeof(number) : 1 + number * 997 % P2PRMA_NOTICE_MAX;
	fill_pattern(bytes, *length, number);
	return bytes;
}

static void post_one(struct trial *trial)
{
	struct place *place = &trial->places[below(trial, PLACES)];
	struct pending *pending = &trial->pending[trial->count];
	uint64_t seed = random_next(&trial->random);
	p2prma_op *op = &pending->op;
	int accepted;

	if (below(trial, 6))
		make_single(trial, pending, place, seed);
	else
		make_list(trial, pending, place, seed);
	op->remote = place->target->remote;
	op->signal_add = below(trial, 5) ? 0 : below(trial, 1000);
	place->signal += op->signal_add;
	op->cookie = below(trial, 3) ? NULL : pending;
	pending->completed = !op->cookie;
	if (!below(trial, 8))
		op->notice = numbered_notice(++trial->notices_sent, &op->notice_length);
	fence_if_needed(trial, pending);
	trial->count++;
	trial->actions_tried |= 1U << (op->action - P2PRMA_PUT);
	if (below(trial, 4) && post_simply(trial->queue, op))
		return;
	while ((accepted = p2prma_submit(trial->queue, op, 1)) == -EAGAIN)
		take_completions(trial, PATIENCE_MS);
	check_eq(accepted, 1);
}

static void settle(struct trial *trial, struct peer *owner)
{
	p2prma_notice notice;

	check_ok(p2prma_flush(trial->queue, PATIENCE_MS));
	take_completions(trial, 0);
	for (struct pending *pending = trial->pending; pending < trial->pending + trial->count; pending++) {
		check(pending->completed);
		check_bytes(pending->local, pending->twin.local, pending->local_size);
		if (pending->op.previous)
			check_bytes(pending->op.previous, pending->twin.previous, pending->previous_size);
		pending->op.local = pending->local;
		free_buffers(&pending->op);
		free_buffers(&pending->twin);
	}
	trial->count = trial->fenced = 0;
	while (trial->notices_seen < trial->notices_sent) {
		size_t length;
		const void *expected = numbered_notice(++trial->notices_seen, &length);

		check_eq(peer_receive(owner, &notice, 0), 1);
		check_eq(notice.length, length);
		check_bytes(notice.bytes, expected, length);
	}
	for (struct place *place = trial->places; place < trial->places + PLACES; place++) {
		target_expect(place->target, 0, place->shadow, place->target->length);
		check_eq(target_signal(place->target), place->signal);
	}
}

static bool has_tried_everything(const struct trial *trial)
{
	return trial->actions_tried == (2U << (P2PRMA_XOR - P2PRMA_PUT)) - 1 && trial->fences &&
	       trial->notices_sent >= 3 && trial->lists;
}

Scenario(random, operations_match_a_shadow_copy, ANY_OWNER)
{
	struct trial trial = {.queue = rig->queue,
			      .random = strtoull(getenv("TEST_SEED") ?: "1", NULL, 0) * 64 + rig->activity};
	size_t slice_at = 5000;

	for (int kind = 0; kind < 3; kind++) {
		struct place *place = &trial.places[kind];

		place->target = target_open_in(rig->owner, ALLOCATED << kind, LENGTH, READ_WRITE, rig->context);
		place->shadow = pattern(LENGTH, kind);
		target_write(place->target, 0, place->shadow, LENGTH);
	}
	struct place *parent = &trial.places[rig->activity == POLLING ? 2 : rig->activity == BUSY];
	trial.places[3].target = target_slice(parent->target, slice_at, LENGTH / 2, READ_WRITE, rig->context);
	trial.places[3].shadow = parent->shadow + slice_at;

	for (size_t batch = 0; batch < scaled(400) || !has_tried_everything(&trial); batch++) {
		for (size_t left = 1 + below(&trial, BATCH); left; left--)
			post_one(&trial);
		settle(&trial, rig->owner);
	}
}
