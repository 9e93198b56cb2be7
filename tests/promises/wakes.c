/* SPDX-License-Identifier: BSD-3-Clause */
/* p2prma_wait and p2prma_wake. */
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

constexpr unsigned BOTH = P2PRMA_COMPLETIONS | P2PRMA_NOTICES;

static p2prma_queue *woken_queue;
static atomic_size_t rounds_seen;

static p2prma_op notice_to(p2prma_remote *remote, size_t length)
{
	static const char bytes[P2PRMA_NOTICE_MAX];

	return (p2prma_op){.action = P2PRMA_PUT, .remote = remote, .notice = bytes, .notice_length = length};
}

static void send_notice_soon(struct peer *self, void *handle)
{
	p2prma_remote *remote = remote_import(self->context, handle);

	usleep(20'000);
	check_ok(perform(self->queue, notice_to(remote, 1)));
}

static void *wait_for_notices(void *context)
{
	check_eq(p2prma_wait(queue_open(context), P2PRMA_NOTICES, -1), P2PRMA_NOTICES);
	return nullptr;
}

Scenario(wakes, a_wait_reports_what_is_ready_and_takes_nothing, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE), mine = {.memory = REGISTERED};
	p2prma_op get = {
		.action = P2PRMA_GET, .remote = target->remote, .count = 8, .local = scratch(8), .cookie = rig};
	p2prma_notice notice;
	pthread_t thread;

	check_eq(p2prma_wait(rig->queue, BOTH, 0), 0);
	check_eq(p2prma_wait(rig->queue, BOTH, 5), 0);
	check_error(p2prma_wait(rig->queue, 8, 0), EINVAL);
	check_error(p2prma_wait(nullptr, BOTH, 0), EINVAL);
	p2prma_wake(nullptr);

	check_eq(p2prma_submit(rig->queue, &get, 1), 1);
	check_eq(p2prma_wait(rig->queue, BOTH, -1), P2PRMA_COMPLETIONS);
	check_eq(p2prma_wait(rig->queue, P2PRMA_NOTICES, 5), 0);
	check_eq(p2prma_wait(rig->queue, 0, 5), 0);

	target_create(rig->context, &mine);
	check_ok(pthread_create(&thread, nullptr, wait_for_notices, rig->context));
	peer_start(rig->owner, send_notice_soon, &mine.handle);
	check_eq(p2prma_wait(rig->queue, P2PRMA_NOTICES, -1), P2PRMA_NOTICES);
	check_ok(pthread_join(thread, nullptr));
	peer_finish(rig->owner, &mine.handle);

	p2prma_wake(rig->queue);
	p2prma_wake(rig->queue);
	check_eq(p2prma_wait(rig->queue, BOTH, 0), BOTH | P2PRMA_WOKEN);
	check_eq(p2prma_wait(rig->queue, BOTH, 0), BOTH);
	check_ok(next_completion(rig->queue).status);
	check_eq(p2prma_notice_receive(rig->context, &notice, 1, 0), 1);
	check_eq(p2prma_wait(rig->queue, BOTH, 0), 0);
}

static void *wake_each_round(void *rounds)
{
	uint64_t random = 1;

	for (size_t round = 0; round < *(size_t *)rounds; round++) {
		while (rounds_seen < round)
			sched_yield();
		/* Around the time at which a wait stops spinning, and sleeps. */
		if (round % 2)
			usleep(random_below(&random, 250));
		p2prma_wake(woken_queue);
	}
	return nullptr;
}

Standalone(wakes, none_is_lost_and_the_queue_may_close_at_the_last)
{
	p2prma_context *context = context_open(nullptr);
	size_t rounds = scaled(2000);
	pthread_t thread;

	woken_queue = queue_open(context);
	check_ok(pthread_create(&thread, nullptr, wake_each_round, &rounds));
	for (; rounds_seen < rounds; rounds_seen++)
		check_eq(p2prma_wait(woken_queue, rounds_seen % 3 ? BOTH : 0, -1), P2PRMA_WOKEN);
	check_ok(p2prma_context_close(context));
	check_ok(pthread_join(thread, nullptr));
}

static void wake_from_handler(int)
{
	p2prma_wake(woken_queue);
}

static void *interrupt_soon(void *thread)
{
	usleep(20'000);
	check_ok(pthread_kill(*(pthread_t *)thread, SIGUSR1));
	return nullptr;
}

Standalone(wakes, come_from_a_signal_handler_too)
{
	p2prma_context *context = context_open(nullptr);
	pthread_t self = pthread_self(), thread;

	woken_queue = queue_open(context);
	check_ok(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = wake_from_handler, .sa_flags = SA_RESTART},
			   nullptr));
	check_ok(pthread_create(&thread, nullptr, interrupt_soon, &self));
	/* ThreadSanitizer holds a signal back until a call that it knows. */
	while (!p2prma_wait(woken_queue, BOTH, 500))
		usleep(1);
	check_ok(pthread_join(thread, nullptr));
	check_ok(p2prma_context_close(context));
}

Scenario(wakes, a_long_notice_counts_for_each_256_bytes_and_waits_for_that_much_room, 0)
{
	p2prma_remote *remote = target_open(rig, 0, 0)->remote;
	p2prma_op longest = notice_to(remote, P2PRMA_NOTICE_MAX - 255), shortest = notice_to(remote, 1);
	p2prma_notice notice;

	for (int i = 0; i < 16; i++)
		check_eq(p2prma_submit(rig->queue, &shortest, 1), 1);
	for (int i = 0; i < P2PRMA_INBOX_DEPTH / 16 - 1; i++)
		check_eq(p2prma_submit(rig->queue, &longest, 1), 1);
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_error(p2prma_submit(rig->queue, &longest, 1), EAGAIN);
	for (int i = 0; i < 16; i++) {
		check_eq(p2prma_wait(rig->queue, P2PRMA_COMPLETIONS, 2), 0);
		check_eq(peer_receive(rig->owner, &notice, 0), 1);
	}
	check_eq(p2prma_wait(rig->queue, P2PRMA_COMPLETIONS, PATIENCE_MS), P2PRMA_COMPLETIONS);
	check_eq(p2prma_submit(rig->queue, &longest, 1), 1);
	check_error(p2prma_submit(rig->queue, &shortest, 1), EAGAIN);
}
