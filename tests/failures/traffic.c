/* SPDX-License-Identifier: BSD-3-Clause */
/* Work that one peer does on another's regions, so that the test itself can stay outside their hosts. */
#include "failures.h"

#include <stdio.h>

enum { OWNERS_SEED = 1, ORIGINS_SEED };

struct errand {
	p2prma_handle handle;
	char path[8];
};

static void run_errand(struct peer *self, void *argument)
{
	static const size_t ends[] = {8, 200, 5000, 40000, EXCHANGE_LENGTH};
	struct errand *errand = argument;
	p2prma_remote *remote = remote_import(self->context, &errand->handle);
	unsigned char *fetched = scratch(EXCHANGE_LENGTH), *source = pattern(EXCHANGE_LENGTH, ORIGINS_SEED);
	const char *path;
	uint64_t word;

	for (size_t i = 0, start = 0; i < COUNT_OF(ends); start = ends[i++]) {
		check_ok(
			outcome(self->queue, p2prma_get(self->queue, remote, start, fetched + start, ends[i] - start)));
		check_ok(p2prma_put_signal(self->queue, remote, start, source + start, ends[i] - start,
					   ends[i] - start));
	}
	check_ok(p2prma_fence(self->queue));
	check_ok(perform(self->queue, (p2prma_op){.action = P2PRMA_LOAD,
						  .type = P2PRMA_U64,
						  .remote = remote,
						  .count = 1,
						  .local = &word,
						  .notice = source,
						  .notice_length = P2PRMA_NOTICE_MAX}));
	check_bytes(fetched, pattern(EXCHANGE_LENGTH, OWNERS_SEED), EXCHANGE_LENGTH);
	check_bytes(&word, source, sizeof(word));
	check_ok(p2prma_remote_connect(self->queue, remote, 0, &path));
	snprintf(errand->path, sizeof(errand->path), "%s", path);
	p2prma_remote_release(remote);
}

void exchange_with(struct peer *origin, struct target *target, const char *expected_path)
{
	struct errand errand = {.handle = target->handle};
	uint64_t signal = target_signal(target);
	p2prma_notice notice;

	target_write(target, 0, pattern(EXCHANGE_LENGTH, OWNERS_SEED), EXCHANGE_LENGTH);
	peer_call(origin, run_errand, &errand);
	check_contains(errand.path, expected_path);
	check_eq(target_signal(target), signal + EXCHANGE_LENGTH);
	target_expect(target, 0, pattern(EXCHANGE_LENGTH, ORIGINS_SEED), EXCHANGE_LENGTH);
	check_eq(peer_receive(target->owner, &notice, 0), 1);
	check_eq(notice.length, P2PRMA_NOTICE_MAX);
	check_bytes(notice.bytes, pattern(EXCHANGE_LENGTH, ORIGINS_SEED), P2PRMA_NOTICE_MAX);
}

void exchange(struct peer *origin, struct peer *owner, const char *expected_path)
{
	for (enum memory memory = ALLOCATED; memory <= SHARED_PAGES; memory *= 2) {
		struct target *target = target_open_in(owner, memory, EXCHANGE_LENGTH, READ_WRITE, NULL);

		exchange_with(origin, target, expected_path);
		check_ok(target_release(target));
	}
}

void run_attempt(struct peer *self, void *argument)
{
	struct attempt *attempt = argument;
	void *source = calloc(1, attempt->length);
	int64_t start = now_ms();

	attempt->remote = attempt->remote ?: remote_import(self->context, &attempt->handle);
	int posted = p2prma_put_signal(self->queue, attempt->remote, 0, source, attempt->length, 1);
	attempt->status = outcome(self->queue, posted);
	attempt->elapsed_ms = now_ms() - start;
	snprintf(attempt->error, sizeof(attempt->error), "%s", attempt->status ? p2prma_last_error() : "no error");
	const char *path = "none";
	if (!attempt->status)
		check_ok(p2prma_remote_connect(self->queue, attempt->remote, 0, &path));
	snprintf(attempt->path, sizeof(attempt->path), "%s", path);
	free(source);
}

void start_attempt(struct peer *self, void *argument)
{
	struct attempt *attempt = argument;

	attempt->remote = remote_import(self->context, &attempt->handle);
	check_ok(p2prma_put_signal(self->queue, attempt->remote, 0, "x", 1, 1));
	check_error(p2prma_flush(self->queue, 20), ETIMEDOUT);
}

static void expect_status(const struct attempt *attempt, int status)
{
	if (attempt->status != status)
		fail("a put gave %d, not %d, after %jd ms: %s", attempt->status, status, (intmax_t)attempt->elapsed_ms,
		     attempt->error);
}

void expect_attempt(struct peer *origin, struct attempt *attempt, int status)
{
	peer_call(origin, run_attempt, attempt);
	expect_status(attempt, status);
}

static void count_descriptors(struct peer *self, void *count)
{
	*(size_t *)count = open_descriptors();
}

size_t peer_descriptors(struct peer *peer)
{
	size_t count = 0;

	peer_call(peer, count_descriptors, &count);
	return count;
}

void expect_silence_reported(struct peer *origin, struct attempt *attempt, int error, int64_t silent_since_ms)
{
	peer_finish(origin, attempt);
	expect_status(attempt, -error);
	/* The library looks twice a second. */
	check_le(now_ms() - silent_since_ms, SHORT_TIMEOUT_MS + allowance_ms(1500));
}

void expect_partition_and_healing(struct peer *origin, struct peer *owner, void (*cut)(bool))
{
	struct target *target = target_open_in(owner, REGISTERED, EXCHANGE_LENGTH, READ_WRITE, NULL);
	struct attempt attempt = {.handle = target->handle, .length = target->length};
	size_t unconnected = peer_descriptors(owner);

	expect_attempt(origin, &attempt, 0);
	cut(true);
	peer_start(origin, run_attempt, &attempt);
	expect_silence_reported(origin, &attempt, ECONNRESET, now_ms());
	peer_start(origin, run_attempt, &attempt);
	expect_silence_reported(origin, &attempt, EHOSTUNREACH, now_ms());
	/* The owner gives its end up too, though it has nothing to send. */
	check_soon(peer_descriptors(owner) == unconnected);
	cut(false);
	expect_attempt(origin, &attempt, 0);
	check_eq(target_signal(target), 2);
	exchange_with(origin, target, test_path());
}
