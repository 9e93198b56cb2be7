/* SPDX-License-Identifier: BSD-3-Clause */
/* Every wait ends when its own condition holds, however many other threads wait beside it. */
#include "harness.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr size_t WAITERS = 4;

static thread_local uint64_t jitter; /* A waiter's random state; 0 in other threads. */
static long (*system_call)(long, ...);

[[gnu::constructor]] static void find_system_call(void)
{
	system_call = dlsym(RTLD_NEXT, "syscall");
}

/* Wake-ups get lost between a thread's last check and its sleep, so a waiter is held up there as if preempted. */
long preempted_syscall(long number, long a, long b, long c, long d, long e, long f) __asm__("syscall");
[[gnu::no_sanitize_address]] long preempted_syscall(long number, long a, long b, long c, long d, long e, long f)
{
	long command = b & FUTEX_CMD_MASK;

	if (jitter && number == SYS_futex && (command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET))
		usleep(random_below(&jitter, 4000));
	return system_call(number, a, b, c, d, e, f);
}

enum event { SIGNAL, NOTICE };

static struct target mine;
static p2prma_context *context;
static pthread_barrier_t round_start;
static atomic_size_t ended[2]; /* Waits, by their event. */
static atomic_bool finished;

struct waiter {
	pthread_t thread;
	enum event event;
	size_t rank, peers; /* Among those that wait for the same kind of event. */
};

static size_t rounds(void)
{
	return 20 + scaled(60);
}

static void *wait_each_round(void *argument)
{
	const struct waiter *me = argument;
	p2prma_notice notice;

	for (size_t round = 0; round < rounds(); round++) {
		pthread_barrier_wait(&round_start);
		jitter = 1 + (round * WAITERS + me->rank) * 2 + me->event;
		if (me->event == SIGNAL) {
			uint64_t value = round * me->peers + me->rank + 1;

			check_ok(p2prma_signal_wait(mine.region, value, -1));
			check_le(value, p2prma_signal_read(mine.region));
		} else {
			check_eq(p2prma_notice_receive(context, &notice, 1, -1), 1);
		}
		ended[me->event]++;
	}
	return nullptr;
}

/* A wait that runs out must leave the others as it found them. */
static void *keep_giving_up(void *)
{
	for (int64_t deadline = now_ms() + 3 * PATIENCE_MS; !finished; usleep(500)) {
		check_eq(p2prma_signal_wait(mine.region, UINT64_MAX, 1), -ETIMEDOUT);
		check_le(now_ms(), deadline);
	}
	return nullptr;
}

struct order {
	p2prma_handle handle;
	enum event event;
	size_t count;
};

static void announce(struct peer *self, void *argument)
{
	static p2prma_remote *remote;
	const struct order *order = argument;

	remote = remote ?: remote_import(self->context, &order->handle);
	for (size_t i = 0; i < order->count; i++)
		submit_patiently(self->queue, (p2prma_op){.action = P2PRMA_PUT,
							  .remote = remote,
							  .signal_add = order->event == SIGNAL,
							  .notice = "!",
							  .notice_length = order->event == NOTICE});
	check_ok(p2prma_flush(self->queue, PATIENCE_MS));
}

/* Nothing more happens until the waits that it satisfies have ended, so no later event makes up for a lost one. */
static void satisfy(struct peer *sender, enum event event, size_t count)
{
	struct order order = {mine.handle, event, count};
	size_t due = ended[event] + count;

	peer_call(sender, announce, &order);
	for (int64_t deadline = now_ms() + PATIENCE_MS; ended[event] < due; usleep(100))
		if (now_ms() > deadline)
			fail("a thread sleeps on, though its %s has come", event == SIGNAL ? "value" : "notice");
}

static void wait_together(struct rig *rig, size_t for_signals, bool beside_timeouts)
{
	const size_t counts[] = {[SIGNAL] = for_signals, [NOTICE] = WAITERS - for_signals};
	struct waiter waiters[WAITERS];
	pthread_t impatient;
	uint64_t random = 1;

	mine = (struct target){.memory = rig->memory, .length = 8};
	target_create(context = rig->context, &mine);
	check_ok(pthread_barrier_init(&round_start, nullptr, WAITERS + 1));
	for (size_t i = 0; i < WAITERS; i++) {
		enum event event = i < for_signals ? SIGNAL : NOTICE;

		waiters[i] = (struct waiter){.event = event, .rank = event == SIGNAL ? i : 0, .peers = counts[event]};
		check_ok(pthread_create(&waiters[i].thread, nullptr, wait_each_round, &waiters[i]));
	}
	if (beside_timeouts)
		check_ok(pthread_create(&impatient, nullptr, keep_giving_up, nullptr));
	for (size_t round = 0; round < rounds(); round++) {
		pthread_barrier_wait(&round_start);
		for (size_t left[] = {counts[SIGNAL], counts[NOTICE]}; left[SIGNAL] + left[NOTICE];) {
			enum event event =
				random_below(&random, left[SIGNAL] + left[NOTICE]) < left[SIGNAL] ? SIGNAL : NOTICE;
			size_t count = round % 4 ? 1 : left[event];

			usleep(random_below(&random, 4000));
			satisfy(rig->owner, event, count);
			left[event] -= count;
		}
	}
	finished = true;
	for (size_t i = 0; i < WAITERS; i++)
		check_ok(pthread_join(waiters[i].thread, nullptr));
	if (beside_timeouts)
		check_ok(pthread_join(impatient, nullptr));
}

Scenario(waiters, for_different_values_of_one_signal, BOTH_MEMORIES)
{
	wait_together(rig, WAITERS, false);
}

Scenario(waiters, for_notices, 0)
{
	wait_together(rig, 0, false);
}

Scenario(waiters, for_both, BOTH_MEMORIES)
{
	wait_together(rig, WAITERS / 2, false);
}

Scenario(waiters, beside_one_that_keeps_timing_out, BOTH_MEMORIES)
{
	wait_together(rig, WAITERS / 2, true);
}
