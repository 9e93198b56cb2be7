/* SPDX-License-Identifier: BSD-3-Clause */
/* Every atomic on every type against the model, then all paths and the owner at one word together. */
#include "harness.h"
#include "model.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>

#define VALUES 9
#define CONTENDERS 3
#define PAIRS (VALUES * VALUES)

static const void *edge_values(unsigned type)
{
	static const uint32_t narrow[VALUES] = {0, 1, 2, 0x55aa55aa, INT32_MAX, 0x80000000, 0x80000001, -2, -1};
	static const uint64_t wide[VALUES] = {0,	 1,	    UINT32_MAX, 0x100000000, 0x55aa55aa55aa55aa,
					      INT64_MAX, INT64_MIN, -2,		-1};
	static const float floats[VALUES] = {0, 1, -1, 0.1F, -2.5F, 1e30F, 1e-40F, INFINITY, NAN};
	static const double doubles[VALUES] = {0, 1, -1, 0.1, -2.5, 1e300, 1e-310, INFINITY, NAN};

	if (type >= P2PRMA_F32)
		return type == P2PRMA_F32 ? (const void *)floats : doubles;
	return element_size(type) == 4 ? (const void *)narrow : wide;
}

/* Sets each edge value against each other, in one array operation. */
static void try_all_pairs(struct rig *rig, struct target *target, unsigned action, unsigned type, bool fetching)
{
	_Alignas(8) unsigned char shadow[8 * PAIRS + 16] = {0}, compared[8 * PAIRS];
	_Alignas(8) unsigned char operands[2][8 * PAIRS] = {0}, previous[2][8 * PAIRS] = {0};
	const char *values = edge_values(type);
	size_t size = element_size(type);
	p2prma_op op = {.action = action,
			.type = type,
			.remote = target->remote,
			.offset = size,
			.count = PAIRS,
			.expected = action == P2PRMA_COMPARE_SWAP ? compared : NULL};

	for (size_t i = 0; i < PAIRS; i++) {
		memcpy(shadow + op.offset + i * size, values + i / VALUES * size, size);
		memcpy(operands[0] + i * size, values + i % VALUES * size, size);
		memcpy(compared + i * size, values + (i + 1) % VALUES * size, size);
	}
	memcpy(operands[1], operands[0], sizeof(operands[0]));
	target_write(target, 0, shadow, sizeof(shadow));
	for (int real = 0; real < 2; real++) {
		op.local = operands[real];
		op.previous = fetching ? previous[real] : NULL;
		if (real)
			check_ok(perform(rig->queue, op));
		else
			model_apply(&op, shadow);
	}
	unsigned char actual[sizeof(shadow)];
	target_read(target, 0, actual, sizeof(actual));
	if (memcmp(actual, shadow, sizeof(shadow)) || memcmp(previous[0], previous[1], sizeof(previous[0])) ||
	    memcmp(operands[0], operands[1], sizeof(operands[0])))
		fail("action %u on type %u, %s, differs from the model", action, type,
		     fetching ? "fetching" : "not fetching");
}

Scenario(atomics, every_action_and_type_matches_the_model, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 4096, READ_WRITE);

	for (unsigned action = P2PRMA_LOAD; action <= P2PRMA_XOR; action++)
		for (unsigned type = P2PRMA_I32; type <= (action < P2PRMA_AND ? P2PRMA_F64 : P2PRMA_U64); type++) {
			try_all_pairs(rig, target, action, type, false);
			try_all_pairs(rig, target, action, type, true);
		}
}

Scenario(atomics, compare_swap_compares_the_bits_of_floats, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 16, READ_WRITE);
	double before[] = {-0.0, NAN}, expected[] = {0.0, NAN}, desired[] = {1, 2}, after[] = {-0.0, 2};

	target_write(target, 0, before, sizeof(before));
	check_ok(perform(rig->queue, (p2prma_op){.action = P2PRMA_COMPARE_SWAP,
						 .type = P2PRMA_F64,
						 .remote = target->remote,
						 .count = 2,
						 .local = desired,
						 .expected = expected}));
	target_expect(target, 0, after, sizeof(after));
}

Scenario(atomics, the_simple_calls_fetch_and_update, ANY_MEMORY | ANY_OWNER)
{
	struct target *target = target_open(rig, 3 * 4096, READ_WRITE);

	/* With shared pages, the first word is in a partial page and the second in a whole one. */
	for (size_t at = 0; at <= 4096; at += 4096) {
		uint64_t seen[4], expected[] = {0, 40, 39, 39}, last = 8;
		p2prma_queue *queue = rig->queue;

		check_ok(outcome(queue, p2prma_fetch_add(queue, target->remote, at, 40, &seen[0])));
		check_ok(outcome(queue, p2prma_fetch_add(queue, target->remote, at, -1, &seen[1])));
		check_ok(outcome(queue, p2prma_compare_swap(queue, target->remote, at, 40, 1, &seen[2])));
		check_ok(outcome(queue, p2prma_compare_swap(queue, target->remote, at, 39, 2, &seen[3])));
		check_ok(outcome(queue, p2prma_compare_swap(queue, target->remote, at, 2, 3, NULL)));
		check_ok(outcome(queue, p2prma_fetch_add(queue, target->remote, at, 5, NULL)));
		check_bytes(seen, expected, sizeof(seen));
		target_expect(target, at, &last, 8);
	}
}

Scenario(atomics, long_arrays_fetch_every_element, ANY_MEMORY)
{
	size_t length = 800000;
	struct target *target = target_open(rig, length, READ_WRITE);
	unsigned char *shadow = pattern(length, 1);
	p2prma_op op = {.action = P2PRMA_ADD,
			.type = P2PRMA_U32,
			.remote = target->remote,
			.count = length / 4,
			.local = pattern(length, 2),
			.previous = scratch(length),
			.signal_add = 1};

	target_write(target, 0, shadow, length);
	check_ok(perform(rig->queue, op));
	check_bytes(op.previous, shadow, length);
	model_apply(&op, shadow);
	target_expect(target, 0, shadow, length);
	check_eq(target_signal(target), 1);
}

struct words {
	_Atomic uint64_t tickets, total;
	_Atomic uint64_t present; /* How many are ready to contend, the owner included. */
};

struct contender {
	p2prma_handle handle;
	const char *path;
	uint64_t rounds, added, ticket_sum;
};

static void await_the_others(p2prma_queue *queue, p2prma_remote *remote)
{
	for (uint64_t add = 1, present = 0; present <= CONTENDERS; add = 0, sched_yield())
		check_ok(outcome(queue,
				 p2prma_fetch_add(queue, remote, offsetof(struct words, present), add, &present)));
}

/* Changes the total in three ways, and keeps account of what each really added. */
static void contend(struct peer *self, void *argument)
{
	struct contender *me = argument;
	p2prma_remote *remote = remote_import(self->context, &me->handle);
	size_t total_at = offsetof(struct words, total);
	const char *path;

	check_ok(p2prma_remote_connect(self->queue, remote, PATIENCE_MS, &path));
	check(!strcmp(path, me->path));
	await_the_others(self->queue, remote);
	for (uint64_t round = 0, first_ticket = 0; round < me->rounds; round++) {
		uint64_t ticket, seen, found, swapped_out;

		check_ok(p2prma_fetch_add(self->queue, remote, 0, 1, &ticket));
		check_ok(outcome(self->queue, p2prma_fetch_add(self->queue, remote, total_at, 3, &seen)));
		check_ok(outcome(self->queue,
				 p2prma_compare_swap(self->queue, remote, total_at, seen + 3, seen + 8, &found)));
		check_ok(perform(self->queue, (p2prma_op){.action = P2PRMA_SWAP,
							  .type = P2PRMA_U64,
							  .remote = remote,
							  .offset = total_at,
							  .count = 1,
							  .local = &round,
							  .previous = &swapped_out}));
		me->added += 3 + (found == seen + 3 ? 5 : 0) + round - swapped_out;
		me->ticket_sum += ticket;
		first_ticket = round ? first_ticket : ticket;
		/* It goes on until somebody else has taken a ticket between two of its own. */
		me->rounds += round + 1 == me->rounds && ticket == first_ticket + round;
	}
	check_ok(outcome(self->queue, p2prma_put_signal(self->queue, remote, 0, NULL, 0, 1)));
}

static void contend_on(enum memory memory)
{
	static const char *const options[CONTENDERS] = {"paths=shm", "paths=tcp interface=lo", NULL};
	struct contender contenders[] = {{.path = "shm"}, {.path = "tcp"}, {.path = test_path()}};
	struct target mine = {.memory = memory, .length = sizeof(struct words), .rights = READ_WRITE};
	uint64_t tickets = 0, ticket_sum = 0, added = 0;
	struct peer *peers[COUNT_OF(options)];

	for (size_t i = 0; i < COUNT_OF(peers); i++)
		peers[i] = peer_spawn(ASLEEP, options[i]);
	p2prma_context *context = context_open(on_path("verbs") ? "paths=shm,tcp,verbs" : "paths=shm,tcp interface=lo");
	target_create(context, &mine);
	struct words *words = (struct words *)mine.data;
	for (size_t i = 0; i < COUNT_OF(peers); i++) {
		contenders[i].handle = mine.handle;
		contenders[i].rounds = scaled(2000);
		peer_start(peers[i], contend, &contenders[i]);
	}
	words->present++;
	while (p2prma_signal_read(mine.region) < COUNT_OF(peers)) {
		for (int i = 0; i < 200; i++, tickets++, added++) {
			ticket_sum += atomic_fetch_add(&words->tickets, 1);
			atomic_fetch_add(&words->total, 1);
		}
		sched_yield();
	}
	for (size_t i = 0; i < COUNT_OF(peers); i++) {
		peer_finish(peers[i], &contenders[i]);
		tickets += contenders[i].rounds;
		ticket_sum += contenders[i].ticket_sum;
		added += contenders[i].added;
	}
	check_eq(words->total, added);
	check_eq(words->tickets, tickets);
	check_eq(ticket_sum, tickets * (tickets - 1) / 2);
	check_ok(p2prma_context_close(context));
}

Standalone(atomics, every_path_and_the_owner_at_once)
{
	contend_on(ALLOCATED);
	contend_on(REGISTERED);
}
