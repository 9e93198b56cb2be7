/* SPDX-License-Identifier: BSD-3-Clause */
/* Connections that begin at the same moment, and objects that end in every order. */
#include "failures.h"

#include <pthread.h>
#include <sys/mman.h>

#define PARTY_MAX 3
#define LENGTH (256 * KIB)

struct party {
	pthread_barrier_t *barrier;
	size_t size, me;
	struct target targets[PARTY_MAX];
};

/* Each round's new queue makes new connections, and closes them while the others may still be using theirs. */
static void greet_everybody(struct peer *self, void *argument)
{
	const struct party *party = argument;
	p2prma_remote *remotes[PARTY_MAX] = {0};
	uint64_t rounds = scaled(100);

	for (size_t i = 0; i < party->size; i++)
		remotes[i] = remote_import(self->context, &party->targets[i].handle);
	for (uint64_t round = 1; round <= rounds; round++) {
		p2prma_queue *queue = queue_open(self->context);
		const struct target *mine = &party->targets[party->me];

		pthread_barrier_wait(party->barrier);
		for (size_t i = 0; i < party->size; i++)
			if (i != party->me)
				check_ok(p2prma_put_signal(queue, remotes[i], 8 * party->me, &round, 8, 1));
		check_ok(p2prma_signal_wait(mine->region, round * (party->size - 1), PATIENCE_MS));
		for (size_t i = 0; i < party->size; i++)
			check_eq(((uint64_t *)mine->data)[i], i == party->me ? 0 : round);
		check_ok(p2prma_queue_close(queue));
	}
	check_eq(counter(self->context, "connections.made"), rounds * (party->size - 1));
}

Scenario(closing, two_and_then_three_connect_to_each_other_at_once, BOTH_MEMORIES)
{
	struct party party = {.barrier = mmap(NULL, sizeof(*party.barrier), PROT_READ | PROT_WRITE,
					      MAP_SHARED | MAP_ANONYMOUS, -1, 0)};
	pthread_barrierattr_t shared;

	check(party.barrier != MAP_FAILED);
	check_ok(pthread_barrierattr_init(&shared) ?: pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
	for (size_t size = 2; size <= PARTY_MAX; size++) {
		party.size = size;
		check_ok(pthread_barrier_init(party.barrier, &shared, size));
		for (size_t i = 0; i < size; i++)
			party.targets[i] =
				*target_open_in(peer_spawn(ASLEEP, NULL), rig->memory, 8 * size, READ_WRITE, NULL);
		for (party.me = 0; party.me < size; party.me++)
			peer_start(party.targets[party.me].owner, greet_everybody, &party);
		for (size_t i = 0; i < size; i++)
			peer_finish(party.targets[i].owner, &(struct party){0});
		check_ok(pthread_barrier_destroy(party.barrier));
	}
}

enum step {
	CLOSE_QUEUE = 1,
	RELEASE_REMOTE = 2,
	RELEASE_LOCAL_REGION = 4,
	CLOSE_CONTEXT = 8,
	OWNER_RELEASES = 16,
	OWNER_CLOSES = 32,
	OWNER_DIES = 64,
};
#define ORIGINS_STEPS (CLOSE_QUEUE | RELEASE_REMOTE | RELEASE_LOCAL_REGION | CLOSE_CONTEXT)
#define OWNERS_STEPS (OWNER_RELEASES | OWNER_CLOSES | OWNER_DIES)

struct order {
	enum step steps[6];
	size_t length;
};

/* Work may fail only for a reason that the owner has given it, and must fail if it is `doomed`. */
static void expect_explained(int status, unsigned done, bool doomed)
{
	bool lost = status == -ECONNRESET || status == -EHOSTUNREACH;

	if (!status && doomed)
		fail("no failure after the steps %#x", done);
	if (status && !(status == -ESTALE && (done & (OWNER_RELEASES | OWNER_CLOSES))) &&
	    !(lost && (done & (OWNER_CLOSES | OWNER_DIES))))
		fail("%d after the steps %#x: %s", status, done, p2prma_last_error());
}

static void follow(const struct order *order, enum memory memory, bool connected)
{
	static unsigned char local[2 * LENGTH];
	struct peer *owner = peer_spawn(ASLEEP, NULL);
	p2prma_context *context = context_open(NULL);
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, memory, 2 * LENGTH, READ_WRITE, context);
	p2prma_region *region;
	unsigned done = 0;

	check_ok(p2prma_region_register(context, local, sizeof(local), READ_WRITE, &region));
	if (connected)
		check_ok(p2prma_remote_connect(queue, target->remote, PATIENCE_MS, NULL));
	p2prma_op ops[] = {
		{P2PRMA_PUT, 0, target->remote, 0, LENGTH, local, .notice = "x", .notice_length = 1},
		{P2PRMA_GET, 0, target->remote, LENGTH, LENGTH, local + LENGTH, .cookie = local},
		{P2PRMA_ADD, P2PRMA_U64, target->remote, .count = 1, .local = local},
	};
	/* An owner that dies before it has run again never takes the notice. */
	bool doomed = connected && order->steps[0] == OWNER_DIES;
	if (doomed)
		peer_stop(owner);
	check_eq(p2prma_submit(queue, ops, COUNT_OF(ops)), COUNT_OF(ops));
	for (const enum step *step = order->steps; step < order->steps + order->length; done |= *step++) {
		int64_t start = now_ms();

		switch (*step) {
		case CLOSE_QUEUE:
			expect_explained(p2prma_queue_close(queue), done, doomed);
			break;
		case RELEASE_REMOTE:
			p2prma_remote_release(target->remote);
			break;
		case RELEASE_LOCAL_REGION:
			check_ok(p2prma_region_release(region));
			break;
		case CLOSE_CONTEXT:
			if (done & CLOSE_QUEUE)
				check_ok(p2prma_context_close(context));
			else
				expect_explained(p2prma_context_close(context), done, doomed);
			break;
		case OWNER_RELEASES:
			check_ok(target_release(target));
			break;
		case OWNER_CLOSES:
			peer_quit(owner);
			break;
		case OWNER_DIES:
			peer_kill(owner);
			break;
		}
		/* The first work may have finished in time, but this can't. */
		if (!doomed && (*step & OWNERS_STEPS) && !(done & (CLOSE_QUEUE | RELEASE_REMOTE | CLOSE_CONTEXT))) {
			check_eq(p2prma_submit(queue, &ops[2], 1), 1);
			doomed = true;
		}
		/* No close waits for a stopped owner, so no step may sit out the five seconds that a close allows. */
		check_le(now_ms() - start, 4500);
	}
}

/* Lists every way to finish `order`. A context's end takes its objects with it. */
static void list_orders(struct order order, unsigned possible, struct order *orders, size_t *count)
{
	if (!possible)
		orders[(*count)++] = order;
	for (unsigned step = CLOSE_QUEUE; step <= OWNER_DIES; step *= 2) {
		unsigned ended = step == CLOSE_CONTEXT ? ORIGINS_STEPS : step >= OWNER_CLOSES ? OWNERS_STEPS : step;
		struct order longer = order;

		if (!(possible & step))
			continue;
		longer.steps[longer.length++] = step;
		list_orders(longer, possible & ~ended, orders, count);
	}
}

Standalone(closing, objects_end_in_every_order_with_work_pending)
{
	static struct order orders[472];
	size_t count = 0;
	uint64_t seed = 1;

	list_orders((struct order){0}, ORIGINS_STEPS | OWNERS_STEPS, orders, &count);
	check_eq(count, COUNT_OF(orders));
	/* librdmacm keeps a descriptor from its first use. */
	check_ok(p2prma_context_close(context_open(NULL)));
	size_t descriptors = open_descriptors();
	for (size_t i = 0; i < scaled(count); i++) {
		follow(&orders[i * count / scaled(count)], random_below(&seed, 2) ? ALLOCATED : REGISTERED,
		       random_below(&seed, 4));
		check_eq(open_descriptors(), descriptors);
	}
}
