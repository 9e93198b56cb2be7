/* SPDX-License-Identifier: BSD-3-Clause */
/* Notices, the inbox's depth, and event loops that wait on descriptors alone. */
#include "harness.h"

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Numbered notices going one way, the other, or both. */
struct stream {
	p2prma_handle to;
	uint64_t to_send, sent, to_receive, received;
};

static bool readable(int descriptor, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, timeout_ms) == 1;
}

/* False means no room. */
static bool send_numbered(p2prma_queue *queue, p2prma_remote *remote, uint64_t number, void *cookie)
{
	p2prma_op op = {.action = P2PRMA_PUT,
			.remote = remote,
			.notice = &number,
			.notice_length = sizeof(number),
			.cookie = cookie};
	int accepted = p2prma_submit(queue, &op, 1);

	if (accepted != -EAGAIN)
		check_eq(accepted, 1);
	return accepted == 1;
}

static void receive_numbered(p2prma_context *context, struct stream *stream, int timeout_ms)
{
	p2prma_notice notices[37];
	uint64_t left = stream->to_receive - stream->received;
	int count = p2prma_notice_receive(context, notices, left < COUNT_OF(notices) ? left : COUNT_OF(notices),
					  timeout_ms);

	check_compare(count, >=, timeout_ms != 0);
	for (int i = 0; i < count; i++, stream->received++) {
		check_eq(notices[i].length, sizeof(stream->received));
		check_bytes(notices[i].bytes, &stream->received, sizeof(stream->received));
	}
}

static void receive_rest(struct peer *self, void *argument)
{
	struct stream *stream = argument;

	while (stream->received < stream->to_receive)
		receive_numbered(self->context, stream, PATIENCE_MS);
}

/* Sends until even an idle link refuses, which leaves only the inbox to blame. Gives the next number. */
static uint64_t fill_inbox(p2prma_queue *queue, p2prma_remote *remote, uint64_t number)
{
	uint64_t limit = number + P2PRMA_INBOX_DEPTH;

	while (send_numbered(queue, remote, number, NULL)) {
		while (send_numbered(queue, remote, ++number, NULL))
			check_compare(number, <, limit);
		check_ok(p2prma_flush(queue, PATIENCE_MS));
	}
	return number;
}

/* Each short length, and then those around each multiple of 256. */
static size_t next_length(size_t length)
{
	return length > 256 && length % 256 == 1 ? length + 254 : length + 1;
}

Scenario(notices, every_length_arrives_intact_and_names_its_sender, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 0, 0);
	unsigned char bytes[P2PRMA_NOTICE_MAX];
	p2prma_notice notice;

	for (size_t length = 1; length <= P2PRMA_NOTICE_MAX; length = next_length(length)) {
		fill_pattern(bytes, length, length);
		submit_patiently(rig->queue, (p2prma_op){.action = P2PRMA_PUT,
							 .remote = target->remote,
							 .notice = bytes,
							 .notice_length = length});
	}
	for (size_t length = 1; length <= P2PRMA_NOTICE_MAX; length = next_length(length)) {
		check_eq(peer_receive(rig->owner, &notice, PATIENCE_MS), 1);
		check_eq(notice.length, length);
		check_bytes(notice.bytes, pattern(length, length), length);
		check_eq(notice.sender, p2prma_context_id(rig->context));
		check_ok(notice.status);
	}
	check_eq(peer_receive(rig->owner, &notice, 0), 0);
	check_eq(target_signal(target), 0);
}

static void expect_data_at_notice(struct peer *self, void *argument)
{
	struct target *target = argument;
	void *expected = pattern(target->length, target->length);
	p2prma_notice notice;

	check_eq(p2prma_notice_receive(self->context, &notice, 1, PATIENCE_MS), 1);
	check_bytes(target->data, expected, target->length);
}

static void reuse_at_notice(struct peer *self, void *argument)
{
	struct target *target = argument;
	p2prma_notice notice;

	check_eq(p2prma_notice_receive(self->context, &notice, 1, PATIENCE_MS), 1);
	memset(target->data, 0, target->length);
	check_ok(p2prma_region_release(target->region));
}

Scenario(notices, travel_behind_their_own_data, ANY_MEMORY)
{
	static const size_t sizes[] = {8, 3000, 50000, MIB + 1};

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct target *target = target_open(rig, sizes[i], READ_WRITE);
		void *source = pattern(sizes[i], sizes[i]);
		p2prma_op op = {.action = P2PRMA_PUT,
				.remote = target->remote,
				.count = sizes[i],
				.local = source,
				.notice = "done",
				.notice_length = 4};

		peer_start(rig->owner, expect_data_at_notice, target);
		submit_patiently(rig->queue, op);
		peer_finish(rig->owner, target);

		op.action = P2PRMA_GET;
		op.local = scratch(sizes[i]);
		peer_start(rig->owner, reuse_at_notice, target);
		submit_patiently(rig->queue, op);
		peer_finish(rig->owner, target);
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		check_bytes(op.local, source, sizes[i]);
	}
}

Scenario(notices, the_inbox_holds_its_stated_depth_for_each_queue, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 8, READ_WRITE);
	p2prma_queue *second = queue_open(rig->context);
	int room = p2prma_queue_fd(rig->queue);
	struct stream stream = {.to_receive = 1};

	check_eq(fill_inbox(rig->queue, target->remote, 0), P2PRMA_INBOX_DEPTH);
	check(!readable(room, 0));
	/* A full inbox holds up nothing but notices. */
	check_ok(outcome(rig->queue, p2prma_put_signal(rig->queue, target->remote, 0, "x", 1, 1)));
	check(!send_numbered(rig->queue, target->remote, P2PRMA_INBOX_DEPTH, NULL));

	peer_call(rig->owner, receive_rest, &stream);
	check(readable(room, PATIENCE_MS));
	check(readable(room, 0));
	check_eq(fill_inbox(rig->queue, target->remote, P2PRMA_INBOX_DEPTH), P2PRMA_INBOX_DEPTH + 1);
	check(!readable(room, 0));

	check_eq(fill_inbox(second, target->remote, 0), P2PRMA_INBOX_DEPTH);
}

Scenario(notices, outlast_their_sender, 0)
{
	struct target *target = target_open(rig, 0, 0);
	struct stream stream = {.to_receive = P2PRMA_INBOX_DEPTH};

	check_eq(fill_inbox(rig->queue, target->remote, 0), stream.to_receive);
	check_ok(p2prma_context_close(rig->context));
	rig->context = NULL;
	peer_call(rig->owner, receive_rest, &stream);
}

/* Sleeps with no timer, so a lost wake-up hangs the test; and counts the wake-ups that brought nothing. */
static void run_event_loop(p2prma_context *context, p2prma_queue *queue, struct stream *stream)
{
	p2prma_remote *remote = remote_import(context, &stream->to);
	int epoll = epoll_create1(0), descriptors[] = {p2prma_queue_fd(queue), p2prma_notice_fd(context)};
	uint64_t completed = stream->sent, idle_wakeups = 0;
	p2prma_completion completions[29];
	struct epoll_event event;

	for (size_t i = 0; i < COUNT_OF(descriptors); i++)
		check_ok(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptors[i], &(struct epoll_event){EPOLLIN, {.u64 = i}}));
	for (bool woken = false; completed < stream->to_send || stream->received < stream->to_receive; woken = true) {
		uint64_t before = stream->sent + stream->received + completed;

		if (woken)
			check_eq(epoll_wait(epoll, &event, 1, -1), 1);
		if (woken && event.data.u64) {
			receive_numbered(context, stream, 0);
		} else {
			int count = p2prma_queue_poll(queue, completions, COUNT_OF(completions), 0);

			for (int i = 0; i < count; i++, completed++)
				check_ok(completions[i].status);
			while (stream->sent < stream->to_send && send_numbered(queue, remote, stream->sent, stream))
				stream->sent++;
		}
		idle_wakeups += before == stream->sent + stream->received + completed;
	}
	/* A descriptor stuck readable would spin here many thousands of times. */
	check_le(idle_wakeups, 10 + stream->to_send / 10);
	close(epoll);
}

static void flood_and_flush(struct peer *self, void *argument)
{
	struct stream *stream = argument;

	stream->sent = fill_inbox(self->queue, remote_import(self->context, &stream->to), 0);
	check_eq(stream->sent, P2PRMA_INBOX_DEPTH);
}

static void finish_by_events(struct peer *self, void *stream)
{
	run_event_loop(self->context, self->queue, stream);
}

Scenario(notices, peers_flood_each_other_and_finish_in_event_loops, BOTH_MEMORIES)
{
	struct peer *peers[] = {rig->owner, peer_spawn(ASLEEP, NULL)};
	peer_function *stages[] = {flood_and_flush, finish_by_events};
	uint64_t count = P2PRMA_INBOX_DEPTH + scaled(30000);
	struct stream streams[2];

	for (int i = 0; i < 2; i++)
		streams[i] = (struct stream){.to = target_open_in(peers[!i], rig->memory, 0, 0, NULL)->handle,
					     .to_send = count,
					     .to_receive = count};
	for (size_t stage = 0; stage < COUNT_OF(stages); stage++) {
		for (int i = 0; i < 2; i++)
			peer_start(peers[i], stages[stage], &streams[i]);
		for (int i = 0; i < 2; i++)
			peer_finish(peers[i], &streams[i]);
	}
}

static void answer_each(struct peer *self, void *argument)
{
	struct stream *stream = argument;
	p2prma_remote *remote = remote_import(self->context, &stream->to);

	while (stream->received < stream->to_receive) {
		check(readable(p2prma_notice_fd(self->context), -1));
		receive_numbered(self->context, stream, 0);
		while (stream->sent < stream->received)
			check(send_numbered(self->queue, remote, stream->sent++, NULL));
	}
}

/* With one notice at a time, no later event can make up for a missed one. */
Scenario(notices, descriptors_wake_for_every_single_event, BOTH_MEMORIES)
{
	struct target *target = target_open(rig, 0, 0), mine = {.memory = rig->memory};
	int completions = p2prma_queue_fd(rig->queue), inbox = p2prma_notice_fd(rig->context);
	p2prma_completion completion;

	target_create(rig->context, &mine);
	struct stream theirs = {.to = mine.handle, .to_receive = scaled(2000)}, ours = theirs;
	peer_start(rig->owner, answer_each, &theirs);
	for (uint64_t number = 0; number < ours.to_receive; number++) {
		check(!readable(completions, 0));
		check(!readable(inbox, 0));
		check(send_numbered(rig->queue, target->remote, number, target));
		check(readable(completions, -1));
		check(readable(inbox, -1));
		check(readable(completions, 0) && readable(inbox, 0));
		check_eq(p2prma_queue_poll(rig->queue, &completion, 1, 0), 1);
		receive_numbered(rig->context, &ours, 0);
		check_eq(ours.received, number + 1);
	}
	peer_finish(rig->owner, &theirs);
}

Scenario(notices, descriptors_show_what_came_before_they_were_asked_for, BOTH_MEMORIES)
{
	struct target mine = {.memory = rig->memory};

	target_create(rig->context, &mine);
	check(send_numbered(rig->queue, remote_import(rig->context, &mine.handle), 0, &mine));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check(readable(p2prma_queue_fd(rig->queue), 0));
	check(readable(p2prma_notice_fd(rig->context), 0));
}

Scenario(notices, a_failed_transfer_gives_its_notice_credit_back, 0)
{
	struct target *gone = target_open(rig, 64 * MIB, READ_WRITE), *live = target_open(rig, 8, READ_WRITE);
	p2prma_op big = {.action = P2PRMA_PUT,
			 .remote = gone->remote,
			 .count = 1024,
			 .rows = 32768,
			 .remote_stride = 2048,
			 .local = scratch(32 * MIB),
			 .notice = "x",
			 .notice_length = 1,
			 .cookie = gone};
	p2prma_op notice = {.action = P2PRMA_PUT, .remote = live->remote, .notice = "x", .notice_length = 1};
	check_ok(target_release(gone));
	for (int i = 0; i < 5; i++) {
		check_eq(p2prma_submit(rig->queue, &big, 1), 1);
		check_eq(next_completion(rig->queue).status, -ESTALE);
	}
	int accepted = 0;
	for (int pass = 0; pass < 3; pass++) {
		while (p2prma_submit(rig->queue, &notice, 1) == 1)
			accepted++;
		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
		usleep(20000);
	}
	check_eq(accepted, P2PRMA_INBOX_DEPTH);
}
