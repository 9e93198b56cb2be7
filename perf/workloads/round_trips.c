/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Workloads in which each step waits for the last. Rounds take their bytes from two places in turn, so that a look at
 * the last byte tells fresh data from the round before's, and no source has to be written.
 */
#include <string.h>

#include "workloads/workload.h"

static size_t shift_of(uint64_t round)
{
	return round % 2 * PATTERN_SHIFT;
}

static void glance_at_sink(size_t size, uint64_t round)
{
	wrong_arrivals += buffers.sink[size - 1] != buffers.source[shift_of(round) + size - 1];
}

static size_t fit(struct job *job)
{
	return job->size + PATTERN_SHIFT;
}

static bool check_received(const struct job *job, uint64_t rounds)
{
	return buffers_take(0, shift_of(rounds - 1), job->size);
}

static void run_fetch_add(const struct job *, uint64_t first, uint64_t rounds)
{
	const rma_remote remote = buffers.remote;
	uint64_t wrong = 0;

	for (uint64_t round = first; round < first + rounds; round++)
		wrong += rma_fetch_increment(remote, COUNTER_OFFSET) != round;
	wrong_arrivals += wrong;
}

static bool check_fetch_add(const struct job *, uint64_t rounds)
{
	if (pair_side == ORIGIN)
		return true;
	return __atomic_exchange_n((uint64_t *)(buffers.header + COUNTER_OFFSET), 0, __ATOMIC_SEQ_CST) == rounds;
}

const struct workload fetch_add = {
	.name = "fetch-add",
	.timed = "a 64-bit fetch-and-add, until its result is back",
	.default_sizes = {sizeof(uint64_t)},
	.fixed_size = sizeof(uint64_t),
	.fit = fit,
	.run = run_fetch_add,
	.check = check_fetch_add,
};

static void ping_pong(const struct job *job, uint64_t first, uint64_t rounds)
{
	for (uint64_t round = first; round < first + rounds; round++) {
		const unsigned char *source = buffers.source + shift_of(round);
		const uint64_t sequence = ++buffers.signals;

		if (pair_side == ORIGIN)
			rma_put_signal(buffers.remote, buffers.their_sink, source, job->size, sequence);
		rma_wait_signal(buffers.region, sequence);
		glance_at_sink(job->size, round);
		if (pair_side == OWNER)
			rma_put_signal(buffers.remote, buffers.their_sink, source, job->size, sequence);
	}
}

const struct workload put_signal = {
	.name = "put-signal",
	.timed = "a put-with-signal until it is seen: half a ping-pong",
	.default_sizes = {SMALL_SIZE, 4 * KIB},
	.round_trip = true,
	.fit = fit,
	.run = ping_pong,
	.answer = ping_pong,
	.check = check_received,
};

/* The owner's buffer for handoffs lies outside its main region, as a task's result would. */
static struct {
	unsigned char *memory, *bytes;
	rma_region region;
	struct rma_key key;
} offer;

static void prepare_handoff(const struct job *job)
{
	const size_t misalign = (size_t)(buffers.source - buffers.header) % PAGE_BYTES;

	if (pair_side == OWNER) {
		offer.memory = allocate(misalign + job->size + PATTERN_SHIFT);
		offer.bytes = memcpy(offer.memory + misalign, buffers.source, job->size + PATTERN_SHIFT);
	}
}

static void fetch_offers(const struct job *job, uint64_t first, uint64_t rounds)
{
	for (uint64_t round = first; round < first + rounds; round++) {
		rma_remote offered;

		/* This says that the last offer may go, and asks for the next. */
		rma_put_signal(buffers.remote, MAILBOX_OFFSET, buffers.source, 1, ++buffers.signals);
		rma_wait_signal(buffers.region, buffers.signals);
		rma_import(&offered, (const struct rma_key *)(buffers.header + MAILBOX_OFFSET));
		rma_get(offered, 0, buffers.sink, job->size);
		rma_flush(offered);
		glance_at_sink(job->size, round);
		rma_release(&offered);
	}
}

static void make_offers(const struct job *job, uint64_t first, uint64_t rounds)
{
	for (uint64_t round = first; round < first + rounds; round++) {
		rma_wait_signal(buffers.region, ++buffers.signals);
		if (round > 0)
			rma_withdraw(&offer.region);
		rma_expose(&offer.region, MEMORY_REGISTERED, offer.bytes + shift_of(round), job->size, &offer.key);
		rma_put_signal(buffers.remote, MAILBOX_OFFSET, &offer.key,
			       offsetof(struct rma_key, bytes) + offer.key.length, buffers.signals);
	}
}

static bool check_handoff(const struct job *job, uint64_t rounds)
{
	if (pair_side == ORIGIN)
		return check_received(job, rounds);
	rma_withdraw(&offer.region);
	free(offer.memory);
	return true;
}

const struct workload handoff = {
	.name = "handoff",
	.timed = "register, pass the handle, import, get, reply, release",
	.default_sizes = {4 * KIB},
	.fit = fit,
	.prepare = prepare_handoff,
	.run = fetch_offers,
	.answer = make_offers,
	.check = check_handoff,
};
