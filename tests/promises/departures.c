/* SPDX-License-Identifier: BSD-3-Clause */
/* Who sent a notice, the news that a sender was lost, and giving up on an owner. */
#include "harness.h"

#include <poll.h>

/* Several times what an owner waits for a farewell. */
constexpr int QUIET_MS = 150;

struct visit {
	p2prma_handle handle;
	unsigned queues, notices;
	uint64_t sender;
};

static void visit(struct peer *self, void *argument)
{
	struct visit *visit = argument;
	p2prma_remote *remote = remote_import(self->context, &visit->handle);

	visit->sender = p2prma_context_id(self->context);
	for (unsigned i = 0; i < visit->queues; i++) {
		p2prma_queue *queue = i ? queue_open(self->context) : self->queue;

		check_ok(p2prma_remote_connect(queue, remote, PATIENCE_MS, nullptr));
		for (unsigned number = 0; !i && number < visit->notices; number++)
			submit_patiently(queue, (p2prma_op){.action = P2PRMA_PUT,
							    .remote = remote,
							    .notice = &number,
							    .notice_length = sizeof(number)});
		check_ok(p2prma_flush(queue, PATIENCE_MS));
	}
}

static void expect_departure(struct peer *owner, uint64_t sender)
{
	p2prma_notice notice;

	check_eq(peer_receive(owner, &notice, PATIENCE_MS), 1);
	check_eq(notice.status, -ECONNRESET);
	check_eq(notice.length, 0);
	check_eq(notice.sender, sender);
}

static void expect_quiet(struct peer *owner)
{
	p2prma_notice notice;

	check_eq(peer_receive(owner, &notice, QUIET_MS), 0);
}

static void read_id(struct peer *self, void *id)
{
	*(uint64_t *)id = p2prma_context_id(self->context);
}

Scenario(departures, contexts_have_numbers_that_their_handles_carry, 0)
{
	uint64_t id = 0;

	peer_call(rig->owner, read_id, &id);
	check(id && p2prma_context_id(rig->context) && id != p2prma_context_id(rig->context));
	check_eq(p2prma_remote_owner(target_open(rig, 0, 0)->remote), id);
	check_eq(p2prma_context_id(nullptr) | p2prma_remote_owner(nullptr), 0);
	check_error(p2prma_context_open("departures=maybe", &(p2prma_context *){}), EINVAL);
	check_contains(p2prma_last_error(), "departures");
}

Standalone(departures, one_for_each_queue_follows_a_full_inbox)
{
	struct peer *owner = peer_spawn(ASLEEP, "departures=ON"), *origin = peer_spawn(ASLEEP, nullptr);
	struct visit full = {target_open_in(owner, ALLOCATED, 8, 0, nullptr)->handle, 1, .notices = P2PRMA_INBOX_DEPTH};
	struct visit silent = {full.handle, .queues = 3};
	p2prma_notice notice;

	peer_call(origin, visit, &full);
	peer_kill(origin);
	for (unsigned number = 0; number < full.notices; number++) {
		check_eq(peer_receive(owner, &notice, PATIENCE_MS), 1);
		check(!notice.status && notice.sender == full.sender);
		check_bytes(notice.bytes, &number, sizeof(number));
	}
	expect_departure(owner, full.sender);

	origin = peer_spawn(ASLEEP, nullptr);
	peer_call(origin, visit, &silent);
	peer_kill(origin);
	for (unsigned i = 0; i < silent.queues; i++)
		expect_departure(owner, silent.sender);
	expect_quiet(owner);
}

Standalone(departures, none_for_a_close_or_without_the_option)
{
	struct peer *owner = peer_spawn(POLLING, "departures=on"), *plain = peer_spawn(ASLEEP, nullptr);
	struct peer *closing = peer_spawn(ASLEEP, nullptr), *dying = peer_spawn(ASLEEP, nullptr);

	peer_call(closing, visit,
		  (&(struct visit){target_open_in(owner, REGISTERED, 8, 0, nullptr)->handle, .queues = 3}));
	peer_call(dying, visit,
		  (&(struct visit){target_open_in(plain, REGISTERED, 8, 0, nullptr)->handle, .queues = 1}));
	peer_quit(closing);
	peer_kill(dying);
	expect_quiet(owner);
	expect_quiet(plain);
}

/* Leaves atomics, which only the owner can finish, queued behind more than any buffer holds. Returns their number. */
static int jam(p2prma_queue *queue, struct target *target, void *source)
{
	p2prma_op op = {.action = P2PRMA_SWAP,
			.type = P2PRMA_U64,
			.remote = target->remote,
			.count = target->length / 8,
			.local = source,
			.cookie = target};
	int count = 0;

	for (; count < 100; count++)
		check_eq(p2prma_submit(queue, &op, 1), 1);
	return count;
}

Standalone(departures, none_for_a_disconnect_even_from_a_stopped_owner)
{
	struct peer *owner = peer_spawn(ASLEEP, "departures=on");
	p2prma_context *context = context_open(nullptr);
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, 128 * KIB, READ_WRITE, context);

	for (int round = 0; round < 3; round++) {
		check_ok(outcome(queue, p2prma_put(queue, target->remote, 0, "x", 1)));
		check_ok(p2prma_disconnect(queue, target->remote));
	}
	check_ok(outcome(queue, p2prma_put_signal(queue, target->remote, 0, "x", 1, 1)));
	expect_quiet(owner);
	peer_stop(owner);
	jam(queue, target, scratch(target->length));
	check_ok(p2prma_disconnect(queue, target->remote));
	check_ok(p2prma_context_close(context));
	peer_resume(owner);
	expect_quiet(owner);
}

Scenario(disconnect, ends_what_is_under_way_and_nothing_old_lands_later, 0)
{
	struct target *target = target_open(rig, 128 * KIB, READ_WRITE);
	struct target *other = target_open_in(peer_spawn(ASLEEP, nullptr), REGISTERED, 8, READ_WRITE, rig->context);
	void *fresh = pattern(target->length, 2);
	uint64_t previous = 1;

	check_ok(p2prma_disconnect(rig->queue, target->remote));
	check_ok(p2prma_remote_connect(rig->queue, other->remote, PATIENCE_MS, nullptr));
	for (int round = 0; round < 3; round++) {
		void *old = malloc(target->length);

		check_ok(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, nullptr));
		peer_stop(rig->owner);
		peer_stop(other->owner);
		int count = jam(rig->queue, target, memset(old, 1, target->length));
		check_ok(p2prma_fetch_add(rig->queue, target->remote, 0, 1, nullptr));
		check_ok(p2prma_fetch_add(rig->queue, other->remote, 0, 1, &previous));
		check_ok(p2prma_disconnect(rig->queue, target->remote));
		free(old);
		check_eq(poll(&(struct pollfd){.fd = p2prma_queue_fd(rig->queue), .events = POLLIN}, 1, 0), 1);
		for (int left = count + 1; left; left--) {
			p2prma_completion completion;

			check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 1);
			check_eq(completion.status, -ECONNRESET);
			check_contains(p2prma_last_error(), "p2prma_disconnect");
		}
		check_ok(p2prma_put_signal(rig->queue, target->remote, 0, fresh, target->length, 1));
		peer_resume(rig->owner);
		peer_resume(other->owner);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		check_eq(previous, round);
		check_eq(target_signal(target), round + 1);
		/* Time for what the old connection had buffered to land, if it could. */
		poll(nullptr, 0, 20);
		target_expect(target, 0, fresh, target->length);
	}
	check_eq(peer_counter(other->owner, "connections.accepted"), 1);
	check_error(p2prma_disconnect(rig->queue, nullptr), EINVAL);
}
