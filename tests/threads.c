/* SPDX-License-Identifier: BSD-3-Clause */
/* Many threads in one context. tools/check also runs these under ThreadSanitizer. */
#include "harness.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#define THREADS 4
#define SHARE (20 * KIB)

struct worker {
	pthread_t thread;
	size_t index;
	p2prma_context *context;
	struct target *target;
};

static atomic_bool finished;
static atomic_size_t steps; /* What the other threads have done so far. */

static void await_steps(size_t count)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS; steps < count; sched_yield())
		check_le(now_ms(), deadline);
}

static struct worker *start_workers(void *(*work)(void *), struct worker model)
{
	struct worker *workers = scratch(THREADS * sizeof(*workers));

	for (size_t i = 0; i < THREADS; i++) {
		workers[i] = model;
		workers[i].index = i;
		check_ok(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	return workers;
}

static void join_workers(struct worker *workers)
{
	for (size_t i = 0; i < THREADS; i++)
		check_ok(pthread_join(workers[i].thread, NULL));
}

static struct worker worker_for(struct rig *rig, struct target *target)
{
	return (struct worker){.context = rig->context, .target = target};
}

static size_t rounds(void)
{
	return scaled(500);
}

/* The threads share one remote, and all make its first use at once. */
static void *transfer(void *argument)
{
	struct worker *me = argument;
	p2prma_queue *queue = queue_open(me->context);
	p2prma_remote *remote = me->target->remote;
	unsigned char *source = scratch(SHARE), *copy = scratch(SHARE);
	size_t at = 8 + me->index * SHARE;
	uint64_t random = me->index;

	for (size_t round = 0; round < rounds(); round++) {
		size_t size = 1 + random_below(&random, round % 4 ? 200 : SHARE);

		fill_pattern(source, size, random);
		check_ok(p2prma_fetch_add(queue, remote, 0, 1, NULL));
		check_ok(p2prma_put_signal(queue, remote, at, source, size, 1));
		check_ok(p2prma_fence(queue));
		check_ok(outcome(queue, p2prma_get(queue, remote, at, copy, size)));
		check_bytes(copy, source, size);
	}
	check_ok(p2prma_queue_close(queue));
	return NULL;
}

static void transfer_in_threads(struct rig *rig)
{
	struct target *target = target_open(rig, 8 + THREADS * SHARE, READ_WRITE);
	uint64_t count = THREADS * rounds();

	join_workers(start_workers(transfer, worker_for(rig, target)));
	check_eq(target_signal(target), count);
	target_expect(target, 0, &count, 8);
}

Scenario(threads, each_has_a_queue, BOTH_MEMORIES | ASLEEP | POLLING)
{
	transfer_in_threads(rig);
}

static void *churn(void *argument)
{
	struct worker *me = argument;
	unsigned char buffer[64] = "";
	int64_t deadline = now_ms() + 3 * PATIENCE_MS;

	for (size_t i = 0; !finished; i++, steps++) {
		p2prma_region *region, *slice;
		p2prma_handle handle;

		check_le(now_ms(), deadline);
		if (me->index % 2)
			check_ok(p2prma_region_alloc(me->context, 64 + i % 5000, READ_WRITE, &region));
		else
			check_ok(p2prma_region_register(me->context, buffer, sizeof(buffer), READ_WRITE, &region));
		check_ok(p2prma_region_slice(region, 8, 8, P2PRMA_READ, &slice));
		check_ok(p2prma_region_export(slice, &handle));
		p2prma_remote_release(remote_import(me->context, me->target && i % 2 ? &me->target->handle : &handle));
		check_eq(counter(me->context, "errors"), 0);
		check_ok(p2prma_progress(me->context));
		check_ok(p2prma_region_release(slice));
		check_ok(p2prma_region_release(region));
		sched_yield();
	}
	return NULL;
}

static void start_churn(struct peer *self, void *workers)
{
	*(struct worker **)workers = start_workers(churn, (struct worker){.context = self->context});
}

static void stop_churn(struct peer *self, void *workers)
{
	finished = true;
	join_workers(*(struct worker **)workers);
}

static void read_steps(struct peer *self, void *count)
{
	*(size_t *)count = steps;
}

static size_t steps_of(struct peer *peer)
{
	size_t count = 0;

	peer_call(peer, read_steps, &count);
	return count;
}

Scenario(threads, regions_and_remotes_come_and_go_on_both_sides_during_transfers, BOTH_MEMORIES)
{
	struct worker *theirs = NULL, *ours = start_workers(churn, worker_for(rig, target_open(rig, 8, READ_WRITE)));

	peer_call(rig->owner, start_churn, &theirs);
	for (bool overlapped = false; !overlapped;) {
		size_t their_steps = steps_of(rig->owner), our_steps = steps;

		transfer_in_threads(rig);
		overlapped = steps > our_steps + THREADS && steps_of(rig->owner) > their_steps + THREADS;
	}
	peer_call(rig->owner, stop_churn, &theirs);
	stop_churn(NULL, &ours);
}

static void *put_until_revoked(void *argument)
{
	struct worker *me = argument;
	p2prma_queue *queue = queue_open(me->context);
	void *source = memset(scratch(SHARE), 1, SHARE);
	int status = 0;

	for (size_t puts = 0; !status; puts++) {
		steps += puts == 5;
		status = outcome(queue, p2prma_put_signal(queue, me->target->remote, me->index * SHARE, source,
							  me->index % 2 ? SHARE : 8, 1));
	}
	check_eq(status, -ESTALE);
	check_ok(p2prma_queue_close(queue));
	return NULL;
}

Scenario(threads, a_release_stops_them_all, ANY_MEMORY)
{
	void *zeros = scratch(THREADS * SHARE);

	for (size_t round = 0; round < scaled(20); round++) {
		struct target *target = target_open(rig, THREADS * SHARE, READ_WRITE);
		struct worker *workers = start_workers(put_until_revoked, worker_for(rig, target));

		await_steps((round + 1) * THREADS);
		check_ok(target_release(target));
		/* The memory is the owner's again, or goes to its next allocation. */
		if (rig->memory == ALLOCATED)
			target = target_open(rig, THREADS * SHARE, READ_WRITE);
		else
			target_write(target, 0, zeros, target->length);
		join_workers(workers);
		target_expect(target, 0, zeros, target->length);
	}
}

static void *flush_for_ever(void *queue)
{
	check_eq(p2prma_flush(queue, 1), -ETIMEDOUT);
	steps++;
	check_ok(p2prma_flush(queue, -1));
	finished = true;
	return NULL;
}

Standalone(threads, a_flush_waits_only_for_its_own_queue)
{
	struct peer *stopped = peer_spawn(ASLEEP, NULL);
	struct rig rig = {.memory = REGISTERED, .owner = peer_spawn(ASLEEP, NULL)};
	pthread_t thread;

	rig.context = context_open(NULL);
	rig.queue = queue_open(rig.context);
	struct target *stuck = target_open_in(stopped, REGISTERED, 8, READ_WRITE, rig.context);
	peer_stop(stopped);
	check_ok(p2prma_fetch_add(rig.queue, stuck->remote, 0, 1, NULL));
	check_ok(pthread_create(&thread, NULL, flush_for_ever, rig.queue));
	await_steps(1);
	transfer_in_threads(&rig);
	check(!finished);
	peer_resume(stopped);
	check_ok(pthread_join(thread, NULL));
	check_ok(p2prma_context_close(rig.context));
}

static void *send_notices(void *argument)
{
	struct worker *me = argument;
	p2prma_queue *queue = queue_open(me->context);

	for (size_t i = 0; i < 4 * rounds(); i++) {
		size_t number = i * THREADS + me->index;

		submit_patiently(queue, (p2prma_op){.action = P2PRMA_PUT,
						    .remote = me->target->remote,
						    .signal_add = 1,
						    .notice = &number,
						    .notice_length = sizeof(number)});
	}
	check_ok(outcome(queue, 0));
	return NULL;
}

static atomic_uchar *deliveries;

/* Threads that wait for the signal and threads that wait for notices all take turns at serving. */
static void *receive_notices(void *argument)
{
	struct worker *me = argument;
	p2prma_notice notice;
	size_t number;

	for (size_t i = 0; i < 4 * rounds(); i++) {
		check_ok(p2prma_signal_wait(me->target->region, i + 1, PATIENCE_MS));
		check_eq(p2prma_notice_receive(me->context, &notice, 1, PATIENCE_MS), 1);
		memcpy(&number, notice.bytes, sizeof(number));
		check_compare(number, <, THREADS * 4 * rounds());
		check_eq(deliveries[number]++, 0);
	}
	return NULL;
}

static void receive_in_threads(struct peer *self, void *target)
{
	deliveries = scratch(THREADS * 4 * rounds());
	join_workers(start_workers(receive_notices, (struct worker){.context = self->context, .target = target}));
}

Scenario(threads, many_send_and_many_receive_each_notice_once, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 0, 0);

	peer_start(rig->owner, receive_in_threads, target);
	join_workers(start_workers(send_notices, worker_for(rig, target)));
	peer_finish(rig->owner, target);
}

static void *fail_differently(void *argument)
{
	struct worker *me = argument;
	char option[] = "thread_0=1";
	p2prma_context *context;

	option[7] += me->index;
	check_eq(p2prma_context_open(option, &context), -EINVAL);
	option[8] = '\0';
	check_contains(p2prma_last_error(), option);
	return NULL;
}

Standalone(threads, each_has_its_own_last_error)
{
	plant_error();
	join_workers(start_workers(fail_differently, (struct worker){0}));
	check(!error_is_new());
}
