/* SPDX-License-Identifier: BSD-3-Clause */
/* What an event-driven runtime uses: completions and notices. */
#include <string.h>

#include "workloads/descriptors.h"
#include "workloads/scatter.h"

constexpr int TAKEN_AT_ONCE = 64;
constexpr int NOTICE_VARIETY = 251;
constexpr int CROWD_MAX = 256;

/* Returns how many it took, and takes their cookies off the sum. */
static inline size_t take_completions(uintptr_t *cookie_sum)
{
	p2prma_completion done[TAKEN_AT_ONCE];
	const int count = must(p2prma_queue_poll(rma_queue, done, TAKEN_AT_ONCE, -1));

	for (int i = 0; i < count; i++) {
		must(done[i].status);
		*cookie_sum -= (uintptr_t)done[i].cookie;
	}
	return (size_t)count;
}

static void run_submits(const struct job *job, uint64_t first, uint64_t rounds)
{
	p2prma_op op = {.action = P2PRMA_PUT, .remote = buffers.remote.remote, .count = job->size};
	const uint32_t *offset = scatter_window(job, first);

	while (rounds--) {
		uintptr_t cookie_sum = 0;
		size_t completed = 0;

		for (size_t slot = 0; slot < job->window; slot++) {
			int status;

			op.offset = buffers.their_sink + *offset++;
			op.cookie = op.local = buffers.source + slot * job->size;
			cookie_sum += (uintptr_t)op.cookie;
			while ((status = p2prma_submit(rma_queue, &op, 1)) == -EAGAIN)
				completed += take_completions(&cookie_sum);
			must(status);
		}
		while (completed < job->window)
			completed += take_completions(&cookie_sum);
		wrong_arrivals += cookie_sum != 0;
		offset = scatter_wrap(offset);
	}
}

const struct workload submit_rate = {
	.name = "submit",
	.timed = "puts with cookies, and their completions; polls per window",
	.default_sizes = {SMALL_SIZE},
	.default_window = RATE_WINDOW,
	.fit = scatter_fit,
	.prepare = scatter_prepare,
	.run = run_submits,
	.check = scatter_check_puts,
};

/* Neighbours differ, so that a notice out of order shows. */
static const unsigned char *notice_text(uint64_t number)
{
	return buffers.source + number % NOTICE_VARIETY;
}

static void send_notices(size_t size, uint64_t first, uint64_t count)
{
	p2prma_op op = {.action = P2PRMA_PUT, .remote = buffers.remote.remote, .notice_length = size};

	for (uint64_t number = first; number < first + count; number++) {
		op.notice = notice_text(number);
		submit(&op);
	}
}

/* If it `waits`, p2prma_wait does the waiting, as in a runtime that has completions to wait for too. */
static void receive_notices(size_t size, uint64_t first, uint64_t count, bool waits)
{
	static p2prma_notice notices[TAKEN_AT_ONCE];

	for (uint64_t number = first; number < first + count;) {
		const size_t wanted = smaller(TAKEN_AT_ONCE, first + count - number);

		if (waits)
			must(p2prma_wait(rma_queue, P2PRMA_COMPLETIONS | P2PRMA_NOTICES, PATIENCE_MS));
		const int taken = must(p2prma_notice_receive(rma_context, notices, wanted, waits ? 0 : PATIENCE_MS));

		if (taken == 0)
			pair_check_alive();
		for (int i = 0; i < taken; i++, number++)
			wrong_arrivals +=
				notices[i].length != size || memcmp(notices[i].bytes, notice_text(number), size) != 0;
	}
}

static void bounce_notices(const struct job *job, uint64_t first, uint64_t rounds)
{
	for (uint64_t round = first; round < first + rounds; round++) {
		if (pair_side == ORIGIN)
			send_notices(job->size, round, 1);
		receive_notices(job->size, round, 1, workloads[job->workload] == &wait_latency);
		if (pair_side == OWNER)
			send_notices(job->size, round, 1);
	}
}

/* To the receiver, each is a peer. */
static p2prma_queue *crowd[CROWD_MAX];

static void bounce_among_crowd(const struct job *job, uint64_t first, uint64_t rounds)
{
	p2prma_queue *usual = rma_queue;

	for (uint64_t number = first * job->window; number < (first + rounds) * job->window; number++) {
		rma_queue = crowd[number % job->window];
		bounce_notices(job, number, 1);
	}
	rma_queue = usual;
}

static void gather_crowd(const struct job *job)
{
	for (size_t i = 0; i < job->window; i++) {
		must(p2prma_queue_open(rma_context, &crowd[i]));
		must(p2prma_remote_connect(crowd[i], buffers.remote.remote, PATIENCE_MS, nullptr));
	}
}

static bool dismiss_crowd(const struct job *job, uint64_t)
{
	for (size_t i = 0; i < job->window; i++)
		must(p2prma_queue_close(crowd[i]));
	return true;
}

static void flood(const struct job *job, uint64_t first, uint64_t rounds)
{
	for (uint64_t round = first; round < first + rounds; round++) {
		send_notices(job->size, round * job->window, job->window);
		rma_flush(buffers.remote);
	}
}

static void drain(const struct job *job, uint64_t first, uint64_t rounds)
{
	receive_notices(job->size, first * job->window, rounds * job->window, false);
}

static size_t fit_notices(struct job *job)
{
	return job->size + NOTICE_VARIETY;
}

const struct workload notice_latency = {
	.name = "notice",
	.timed = "a notice until it is received: half a ping-pong",
	.default_sizes = {SMALL_SIZE, P2PRMA_NOTICE_MAX},
	.largest_size = P2PRMA_NOTICE_MAX,
	.round_trip = true,
	.fit = fit_notices,
	.run = bounce_notices,
	.answer = bounce_notices,
};

const struct workload wait_latency = {
	.name = "wait",
	.timed = "notice, but each side waits in p2prma_wait",
	.default_sizes = {SMALL_SIZE},
	.largest_size = P2PRMA_NOTICE_MAX,
	.round_trip = true,
	.fit = fit_notices,
	.run = bounce_notices,
	.answer = bounce_notices,
};

static size_t fit_crowd(struct job *job)
{
	job->window = smaller(job->window, CROWD_MAX);
	return fit_notices(job);
}

const struct workload crowd_latency = {
	.name = "many-peers",
	.timed = "notice, by each of a window of connections in turn",
	.default_sizes = {SMALL_SIZE},
	.largest_size = P2PRMA_NOTICE_MAX,
	.default_window = STREAM_WINDOW,
	.round_trip = true,
	.fit = fit_crowd,
	.prepare = gather_crowd,
	.run = bounce_among_crowd,
	.answer = bounce_among_crowd,
	.check = dismiss_crowd,
};

const struct workload notice_rate = {
	.name = "notice-rate",
	.timed = "notices that the owner receives; a flush per window",
	.default_sizes = {SMALL_SIZE, P2PRMA_NOTICE_MAX},
	.largest_size = P2PRMA_NOTICE_MAX,
	.default_window = RATE_WINDOW,
	.fit = fit_notices,
	.run = flood,
	.answer = drain,
};
