/* SPDX-License-Identifier: BSD-3-Clause */
/* After -EAGAIN the queue's descriptor tells of room, whatever calls come before there is any. */
#include "harness.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

enum call {
	NOTHING,
	POLL,
	SUBMIT_ELSEWHERE,
	FENCE,
	BRIEF_FLUSH,
	PROGRESS,
	/* These may wait for the owner. */
	PUT,
	LARGE_PUT,
	GET,
	PUT_SIGNAL,
	FETCH_ADD,
	CONNECT,
	FLUSH,
	CALLS
};

static void make_call(struct rig *rig, enum call call, p2prma_remote *remote, p2prma_remote *elsewhere)
{
	static uint64_t words[4 * KIB / 8];
	p2prma_queue *queue = rig->queue;

	switch (call) {
	case POLL:
		check_eq(p2prma_queue_poll(queue, &(p2prma_completion){}, 1, 0), 0);
		break;
	case SUBMIT_ELSEWHERE:
		check_eq(p2prma_submit(queue, &(p2prma_op){.action = P2PRMA_PUT, .remote = elsewhere}, 1), 1);
		break;
	case FENCE:
		check_ok(p2prma_fence(queue));
		break;
	case BRIEF_FLUSH:
		check_eq(p2prma_flush(queue, 0) ?: -ETIMEDOUT, -ETIMEDOUT);
		break;
	case PROGRESS:
		check_ok(p2prma_progress(rig->context));
		break;
	case PUT:
	case LARGE_PUT:
		check_ok(p2prma_put(queue, remote, 8, words, call == PUT ? 8 : sizeof(words)));
		break;
	case GET:
		check_ok(p2prma_get(queue, remote, 8, words, 8));
		break;
	case PUT_SIGNAL:
		check_ok(p2prma_put_signal(queue, remote, 8, words, 8, 1));
		break;
	case FETCH_ADD:
		check_ok(p2prma_fetch_add(queue, remote, 0, 1, words));
		break;
	case CONNECT:
		check_ok(p2prma_remote_connect(queue, remote, PATIENCE_MS, nullptr));
		break;
	case FLUSH:
		check_ok(p2prma_flush(queue, PATIENCE_MS));
		break;
	default:
	}
}

static bool tells_of_room(p2prma_queue *queue, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = p2prma_queue_fd(queue), .events = POLLIN}, 1, timeout_ms) == 1;
}

/* Room may yet come as what was accepted drains into buffers, so this goes on until no more does. */
static void fill(p2prma_queue *queue, p2prma_op op)
{
	size_t accepted = 0;
	int status;

	do {
		while ((status = p2prma_submit(queue, &op, 1)) == 1)
			check_le(++accepted, 10'000'000);
		check_eq(status, -EAGAIN);
	} while (tells_of_room(queue, 100));
}

static void expect_news(p2prma_queue *queue, p2prma_op op, enum call call)
{
	if (!tells_of_room(queue, PATIENCE_MS))
		fail("call %d lost the news of room", call);
	check(tells_of_room(queue, 0));
	check_eq(p2prma_submit(queue, &op, 1), 1);
	check_ok(p2prma_flush(queue, PATIENCE_MS));
	check(!tells_of_room(queue, 0));
}

static void *resume_soon(void *peer)
{
	usleep(100'000);
	peer_resume(peer);
	return nullptr;
}

static p2prma_remote *remote_of_another_owner(struct rig *rig)
{
	return target_open_in(peer_spawn(ASLEEP, nullptr), REGISTERED, 8, READ_WRITE, rig->context)->remote;
}

Scenario(room, on_the_way_to_an_owner_that_was_stopped, 0)
{
	p2prma_remote *remote = target_open(rig, 8 * KIB, READ_WRITE)->remote,
		      *elsewhere = remote_of_another_owner(rig);
	p2prma_op op = {.action = P2PRMA_ADD, .type = P2PRMA_U64, .remote = remote, .count = 1, .local = scratch(KIB)};
	pthread_t thread;

	/* Sockets' buffers grow to hold over a million of those. There a put needs its owner too. */
	if (on_path("tcp"))
		op = (p2prma_op){.action = P2PRMA_PUT, .remote = remote, .count = KIB, .local = op.local};
	check_ok(p2prma_remote_connect(rig->queue, remote, PATIENCE_MS, nullptr));
	for (enum call call = NOTHING; call < CALLS; call++) {
		peer_stop(rig->owner);
		fill(rig->queue, op);
		if (call >= PUT)
			check_ok(pthread_create(&thread, nullptr, resume_soon, rig->owner));
		make_call(rig, call, remote, elsewhere);
		if (call >= PUT)
			check_ok(pthread_join(thread, nullptr));
		else
			peer_resume(rig->owner);
		expect_news(rig->queue, op, call);
	}
}

Scenario(room, in_an_inbox_that_was_full, BOTH_MEMORIES)
{
	p2prma_remote *remote = target_open(rig, 8 * KIB, READ_WRITE)->remote,
		      *elsewhere = remote_of_another_owner(rig);
	p2prma_op message = {.action = P2PRMA_PUT, .remote = remote, .notice = "!", .notice_length = 1};
	p2prma_notice notice;

	for (enum call call = NOTHING; call < CALLS; call++) {
		fill(rig->queue, message);
		make_call(rig, call, remote, elsewhere);
		check(!tells_of_room(rig->queue, 0));
		check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
		expect_news(rig->queue, message, call);
	}
}

Scenario(room, outlasts_calls_other_than_a_poll_or_a_submit_to_that_owner, 0)
{
	p2prma_remote *remote = target_open(rig, 8 * KIB, READ_WRITE)->remote;
	p2prma_op message = {.action = P2PRMA_PUT, .remote = remote, .notice = "!", .notice_length = 1};
	p2prma_notice notice;

	fill(rig->queue, message);
	check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
	check(tells_of_room(rig->queue, PATIENCE_MS));
	p2prma_remote *elsewhere = remote_of_another_owner(rig);
	for (enum call call = SUBMIT_ELSEWHERE; call < CALLS; call++) {
		make_call(rig, call, remote, elsewhere);
		if (!tells_of_room(rig->queue, 0))
			fail("call %d ended the news of room", call);
	}
	make_call(rig, POLL, remote, nullptr);
	check(!tells_of_room(rig->queue, 0));
}
