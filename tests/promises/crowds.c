/* SPDX-License-Identifier: BSD-3-Clause */
/* A poll that visits many connections misses no input, and makes no system call for each. */
#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>

constexpr size_t QUEUES = 24;
constexpr size_t LENGTH_MAX = 40 * KIB;

static thread_local size_t receives;
static typeof(recv) *real_recv;

[[gnu::constructor]] static void find_recv(void)
{
	real_recv = dlsym(RTLD_NEXT, "recv");
}

ssize_t counted_recv(int fd, void *bytes, size_t length, int flags) __asm__("recv");
ssize_t counted_recv(int fd, void *bytes, size_t length, int flags)
{
	receives++;
	return real_recv(fd, bytes, length, flags);
}

static struct target mine;
static p2prma_queue *queues[QUEUES];
static p2prma_context *sender;
static p2prma_remote *remote;

static void gather_crowd(struct rig *rig)
{
	mine = (struct target){.memory = REGISTERED, .length = QUEUES * LENGTH_MAX, .rights = READ_WRITE};
	target_create(rig->context, &mine);
	sender = context_open(nullptr);
	remote = remote_import(sender, &mine.handle);
	for (size_t i = 0; i < QUEUES; i++)
		check_ok(p2prma_remote_connect(queues[i] = queue_open(sender), remote, PATIENCE_MS, nullptr));
}

static void announce(size_t queue, void *source, size_t length)
{
	submit_patiently(queues[queue], (p2prma_op){.action = P2PRMA_PUT,
						    .remote = remote,
						    .offset = queue * LENGTH_MAX,
						    .count = length,
						    .local = source,
						    .notice = &queue,
						    .notice_length = sizeof(queue)});
}

/* Returns the queue that it came by. */
static size_t poll_for_notice(p2prma_context *context, size_t *polls)
{
	static p2prma_notice notice;
	size_t queue;

	for (int64_t deadline = now_ms() + PATIENCE_MS; ++*polls, !p2prma_notice_receive(context, &notice, 1, 0);)
		check_le(now_ms(), deadline);
	check_eq(notice.length, sizeof(queue));
	memcpy(&queue, notice.bytes, sizeof(queue));
	return queue;
}

Scenario(crowds, any_of_many_senders_is_heard, 0)
{
	unsigned char *source = pattern(2 * LENGTH_MAX, 1);
	uint64_t random = 1;

	gather_crowd(rig);
	for (size_t round = 0, polls = 0; round < scaled(1000); round++) {
		size_t lengths[QUEUES], skip = random_below(&random, LENGTH_MAX), first = random_below(&random, QUEUES);
		size_t count = 1 + random_below(&random, round % 8 ? 3 : QUEUES);

		for (size_t i = 0; i < count; i++) {
			size_t queue = (first + i) % QUEUES;

			lengths[queue] = random_below(&random, 2) ? 0 : random_below(&random, LENGTH_MAX);
			announce(queue, source + skip, lengths[queue]);
		}
		for (size_t i = 0; i < count; i++) {
			size_t queue = poll_for_notice(rig->context, &polls);

			check((queue + QUEUES - first) % QUEUES < count);
			check_bytes(mine.data + queue * LENGTH_MAX, source + skip, lengths[queue]);
		}
	}
	check_ok(p2prma_context_close(sender));
}

Scenario(crowds, each_sender_gets_its_credit_back, 0)
{
	size_t polls = 0, number = 0;
	p2prma_op notice = {.action = P2PRMA_PUT, .notice = &number, .notice_length = sizeof(number)};

	gather_crowd(rig);
	notice.remote = remote;
	for (number = 0; number < QUEUES; number++) {
		for (size_t i = 0; i < P2PRMA_INBOX_DEPTH; i++)
			submit_patiently(queues[number], notice);
		check_ok(p2prma_flush(queues[number], PATIENCE_MS));
		check_eq(p2prma_submit(queues[number], &notice, 1), -EAGAIN);
		check_eq(poll_for_notice(rig->context, &polls), number);
		for (int64_t deadline = now_ms() + PATIENCE_MS; p2prma_submit(queues[number], &notice, 1) != 1;) {
			check_le(now_ms(), deadline);
			check_ok(p2prma_progress(rig->context));
		}
		check_ok(p2prma_flush(queues[number], PATIENCE_MS));
		for (size_t i = 0; i < P2PRMA_INBOX_DEPTH; i++)
			check_eq(poll_for_notice(rig->context, &polls), number);
	}
	check_ok(p2prma_context_close(sender));
}

/* Nobody asks for an answer to these puts, so polls soon stop visiting their connections. */
Scenario(crowds, a_late_failure_among_quiet_connections_is_polled, 0)
{
	struct target *targets[4];
	p2prma_completion completion;

	for (size_t i = 0; i < COUNT_OF(targets); i++) {
		targets[i] = target_open_in(peer_spawn(ASLEEP, nullptr), REGISTERED, 8, READ_WRITE, rig->context);
		check_ok(p2prma_remote_connect(rig->queue, targets[i]->remote, PATIENCE_MS, nullptr));
	}
	for (size_t lost = 0; lost < COUNT_OF(targets); lost++) {
		check_ok(target_release(targets[lost]));
		peer_stop(targets[lost]->owner);
		for (size_t i = lost; i < COUNT_OF(targets); i++)
			submit_patiently(rig->queue, (p2prma_op){.action = P2PRMA_PUT,
								 .remote = targets[i]->remote,
								 .notice = "!",
								 .notice_length = 1});
		for (size_t i = 0; i < 100; i++)
			check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 0);
		peer_resume(targets[lost]->owner);
		check_eq(next_completion(rig->queue).status, -ESTALE);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	}
}

static atomic_bool finished;

static void *keep_polling(void *context)
{
	while (!finished)
		check_ok(p2prma_progress(context));
	return nullptr;
}

Scenario(crowds, senders_may_leave_while_other_threads_poll, 0)
{
	pthread_t pollers[2];
	size_t polls = 0;

	gather_crowd(rig);
	for (size_t i = 0; i < COUNT_OF(pollers); i++)
		check_ok(pthread_create(&pollers[i], nullptr, keep_polling, rig->context));
	for (size_t round = 0; round < scaled(200); round++) {
		size_t queue = round % 4;

		announce(queue, nullptr, 0);
		check_eq(poll_for_notice(rig->context, &polls), queue);
		check_ok(p2prma_queue_close(queues[(queue + 2) % 4]));
		queues[(queue + 2) % 4] = queue_open(sender);
	}
	finished = true;
	for (size_t i = 0; i < COUNT_OF(pollers); i++)
		check_ok(pthread_join(pollers[i], nullptr));
	check_ok(p2prma_context_close(sender));
}

ScenarioIf(crowds, idle_sockets_are_not_asked_one_by_one, 0, on_path("tcp"))
{
	constexpr size_t MESSAGES = 20 * QUEUES;
	constexpr size_t IDLE_POLLS = 10;
	size_t polls = 0;

	gather_crowd(rig);
	receives = 0;
	for (size_t i = 0; i < MESSAGES; i++, polls += IDLE_POLLS) {
		announce(i % QUEUES, nullptr, 0);
		check_eq(poll_for_notice(rig->context, &polls), i % QUEUES);
		for (size_t idle = 0; idle < IDLE_POLLS; idle++)
			check_ok(p2prma_progress(rig->context));
	}
	check_le(receives, 4 * polls + 8 * MESSAGES);
	check_ok(p2prma_context_close(sender));
}
