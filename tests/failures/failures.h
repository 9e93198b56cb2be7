/* SPDX-License-Identifier: BSD-3-Clause */
/* What the tests of failing peers and awkward hosts have in common. */
#ifndef FAILURES_H
#define FAILURES_H

#include "harness.h"

/* ---- The machine (machine.c) ---- */

/* Stretches a promised time under emulation and sanitizers, but keeps it short of the timeouts that could mask it. */
int64_t allowance_ms(int64_t promised_ms);
void sleep_ms(int64_t duration_ms);
#define check_soon(condition)                                                                                          \
	for (int64_t deadline_ = now_ms() + PATIENCE_MS; !(condition); sleep_ms(2))                                    \
		if (now_ms() > deadline_)                                                                              \
	fail("never true: %s", #condition)

/* Runs a program whose arguments are separated by spaces. It must succeed; if it isn't installed, the test skips. */
void run_command(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Returns false, with errno, if the file can't be written. */
bool write_file(const char *path, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* These skip the test if they may not. Call them before opening a context. Mounts are private to a CLONE_NEWNS. */
void enter_namespaces(int flags);
/* Goes on in a child, which is pid 1 and has its own /proc. */
void become_pid_1(int more_namespaces);
void become_user(uid_t user);
void mount_tmpfs(const char *folder, const char *options);

/* For peer_spawn_prepared(): sends the peer's stderr to the log that `fd` points at, which is from log_open(). */
void log_to(void *fd);
int log_open(void);
void expect_logged(int log, const char *words, int times);

/* ---- Work between two peers (traffic.c) ---- */

/* Every kind of operation at sizes for every route, with the results checked at both ends. */
void exchange_with(struct peer *origin, struct target *target, const char *expected_path);
#define EXCHANGE_LENGTH (300 * KIB)
/* The same on a new region of every kind of memory, which is then released. */
void exchange(struct peer *origin, struct peer *owner, const char *expected_path);

/* One put with a signal, and its flush, in the origin. Use it again, and it keeps its remote. */
struct attempt {
	p2prma_handle handle;
	size_t length;
	p2prma_remote *remote;
	int status;
	int64_t elapsed_ms;
	char error[512], path[8];
};
void run_attempt(struct peer *self, void *attempt);
/* A first put, which must still be connecting afterwards. */
void start_attempt(struct peer *self, void *attempt);
void expect_attempt(struct peer *origin, struct attempt *attempt, int status);

size_t peer_descriptors(struct peer *peer);

/* Both peers have the option SHORT_TIMEOUT, and `cut` drops every packet between them or stops doing so. */
#define SHORT_TIMEOUT "timeout=2"
#define SHORT_TIMEOUT_MS 2000
void expect_partition_and_healing(struct peer *origin, struct peer *owner, void (*cut)(bool));
/* The flush of an attempt that has been started fails once the timeout has passed. */
void expect_silence_reported(struct peer *origin, struct attempt *attempt, int error, int64_t silent_since_ms);

#endif
