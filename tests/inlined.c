/* SPDX-License-Identifier: BSD-3-Clause */
/* Calls that GCC compiles into the program keep the library's promises. Their lengths have to be constants. */
#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

#define LENGTH (64 * KIB)
#define MIDDLE (LENGTH / 2)
#define MAPPED (ALLOCATED | SHARED_PAGES)

/* The first operations connect, map, and open the lane. */
static struct target *mapped_target(struct rig *rig, unsigned rights)
{
	struct target *target = target_open(rig, LENGTH, rights);
	char byte = 0;

	for (int i = 0; i < 2; i++)
		check_ok(outcome(rig->queue, rights & P2PRMA_READ
						     ? p2prma_get(rig->queue, target->remote, MIDDLE, &byte, 1)
						     : p2prma_put(rig->queue, target->remote, MIDDLE, &byte, 1)));
	return target;
}

#define ROUND_TRIP(length)                                                                                             \
	for (size_t offset = 0; offset <= LENGTH - (length); offset += offset < LENGTH - 300 ? 211 : 1) {              \
		unsigned char source[length], back[length];                                                            \
		fill_pattern(source, length, offset);                                                                  \
		check_ok(outcome(rig->queue, p2prma_put(rig->queue, target->remote, offset, source, length)));         \
		check_ok(outcome(rig->queue, p2prma_get(rig->queue, target->remote, offset, back, length)));           \
		check_bytes(back, source, length);                                                                     \
		memcpy(expected + offset, source, length);                                                             \
	}                                                                                                              \
	target_expect(target, 0, expected, LENGTH);                                                                    \
	check_error(p2prma_put(rig->queue, target->remote, LENGTH - (length) + 1, expected, length), ERANGE);          \
	check_error(p2prma_get(rig->queue, target->remote, SIZE_MAX - (length) + 1, expected, length), ERANGE)

Scenario(inlined, reach_every_byte_and_no_further, MAPPED)
{
	struct target *target = mapped_target(rig, READ_WRITE);
	unsigned char *expected = scratch(LENGTH);

	ROUND_TRIP(1);
	ROUND_TRIP(8);
	ROUND_TRIP(37);
	ROUND_TRIP(64);
	ROUND_TRIP(65);
}

Scenario(inlined, are_counted, MAPPED)
{
	struct target *target = mapped_target(rig, READ_WRITE);
	uint64_t before = counter(rig->context, "shm.mapped.bytes"), words[3] = {5};

	check_ok(p2prma_put(rig->queue, target->remote, MIDDLE, words, 24));
	check_ok(p2prma_fetch_add(rig->queue, target->remote, MIDDLE, 2, &words[1]));
	check_ok(p2prma_get(rig->queue, target->remote, MIDDLE, &words[2], 8));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_bytes(words, ((uint64_t[]){5, 5, 7}), sizeof(words));
	check_eq(counter(rig->context, "shm.mapped.bytes") - before, 40);
}

Scenario(inlined, refuse_what_the_library_does, MAPPED)
{
	p2prma_remote *readable = mapped_target(rig, P2PRMA_READ)->remote;
	p2prma_remote *writable = mapped_target(rig, P2PRMA_WRITE)->remote;
	p2prma_remote *both = mapped_target(rig, READ_WRITE)->remote;
	p2prma_context *other = context_open(NULL);
	uint64_t word = 0;

	check_error(p2prma_put(rig->queue, readable, MIDDLE, &word, 8), EACCES);
	check_error(p2prma_fetch_add(rig->queue, readable, MIDDLE, 1, NULL), EACCES);
	check_error(p2prma_get(rig->queue, writable, MIDDLE, &word, 8), EACCES);
	check_error(p2prma_fetch_add(rig->queue, writable, MIDDLE, 1, &word), EACCES);
	check_error(p2prma_fetch_add(rig->queue, both, MIDDLE + 4, 1, &word), EINVAL);
	check_error(p2prma_put(rig->queue, both, MIDDLE, NULL, 8), EINVAL);
	check_error(p2prma_get(NULL, both, MIDDLE, &word, 8), EINVAL);
	check_error(p2prma_get(rig->queue, NULL, MIDDLE, &word, 8), EINVAL);
	check_error(p2prma_put(queue_open(other), both, MIDDLE, &word, 8), EINVAL);
	check_error(p2prma_flush(NULL, 0), EINVAL);
	check_ok(p2prma_context_close(other));
}

static void expect_all_to_fail(p2prma_queue *queue, p2prma_remote *remote, int error)
{
	uint64_t word = 7;

	check_eq(outcome(queue, p2prma_put(queue, remote, MIDDLE, &word, 8)), -error);
	check_eq(outcome(queue, p2prma_get(queue, remote, MIDDLE, &word, 8)), -error);
	check_eq(outcome(queue, p2prma_fetch_add(queue, remote, MIDDLE, 1, &word)), -error);
	check_eq(word, 7);
}

Scenario(inlined, notice_a_fork_a_release_and_a_death, MAPPED)
{
	struct target *released = mapped_target(rig, READ_WRITE), *orphaned = mapped_target(rig, READ_WRITE);
	int status;

	pid_t child = fork();
	if (!child) {
		expect_all_to_fail(rig->queue, released->remote, EINVAL);
		_exit(p2prma_flush(rig->queue, 0) != -EINVAL);
	}
	check(waitpid(child, &status, 0) == child && !status);
	check_ok(target_release(released));
	expect_all_to_fail(rig->queue, released->remote, ESTALE);
	peer_kill(rig->owner);
	status = outcome(rig->queue, p2prma_put(rig->queue, orphaned->remote, MIDDLE, &status, 4));
	check(status == -ECONNRESET || status == -EHOSTUNREACH); /* The connection may have ended first. */
}
