/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Tests between real processes. Write a body once:
 *
 *	Scenario(put, arrives, ANY_MEMORY | ANY_OWNER)
 *	{
 *		struct target *target = target_open(rig, 64, READ_WRITE);
 *		check_ok(p2prma_put(rig->queue, target->remote, 0, "hello", 5));
 *		check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
 *		target_expect(target, 0, "hello", 5);
 *	}
 *
 * It runs once for each kind of memory and owner that it names, each time in a new process (the origin) with a new
 * owner process. Meson runs the program once for each path, which it names in TEST_PATH. Standalone(suite, name) is the
 * same with nothing opened or spawned for you.
 *
 * The check macros work in any thread of any of these processes. The first failure, or the deadline, ends them all.
 *
 * On shm and tcp a test runs as an ordinary user with default limits, even if root started it. One that calls skip()
 * there is then run again as root.
 */
#ifndef HARNESS_H
#define HARNESS_H

#include <errno.h>
#include <p2prma.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define READ_WRITE (P2PRMA_READ | P2PRMA_WRITE)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
/* For waits that must succeed. It is no measure of speed. */
#define PATIENCE_MS 30000

/* ---- Scenarios (runner.c, scenario.c) ---- */

enum memory { ALLOCATED = 1, REGISTERED = 2, SHARED_PAGES = 4 };
/* What a peer does between calls: it blocks, spins outside the library, or spins in p2prma_progress(). */
enum activity { ASLEEP = 8, BUSY = 16, POLLING = 32 };
#define BOTH_MEMORIES (ALLOCATED | REGISTERED)
#define ANY_MEMORY (BOTH_MEMORIES | SHARED_PAGES)
#define ANY_OWNER (ASLEEP | BUSY | POLLING)

struct rig {
	enum memory memory;
	enum activity activity;
	struct peer *owner;
	/* The origin's, closed after the body. Set them to NULL if you close them yourself. */
	p2prma_context *context;
	p2prma_queue *queue;
};

struct test {
	const char *name;
	void (*standalone)(void);
	void (*scenario)(struct rig *);
	unsigned variants;
	bool inapplicable;
	void (*restore)(void);
	struct test *next;
};

struct report {
	enum { PASSED, FAILED, SKIPPED } verdict;
	bool needed_root;
	char text[1024];
};

#define DEFINE_TEST(suite, title, parameters, kind, ...)                                                               \
	static void suite##_##title##_body parameters;                                                                 \
	[[gnu::constructor]] static void suite##_##title##_enlist(void)                                                \
	{                                                                                                              \
		static struct test test;                                                                               \
		test = (struct test){.name = #suite "/" #title, .kind = suite##_##title##_body, __VA_ARGS__};          \
		if (!test.inapplicable)                                                                                \
			enlist(&test);                                                                                 \
	}                                                                                                              \
	static void suite##_##title##_body parameters

/* Naming no memory means REGISTERED, and naming no owner means ASLEEP. */
#define Scenario(suite, name, wanted) DEFINE_TEST(suite, name, (struct rig * rig), scenario, .variants = (wanted))
/* A Scenario that exists only where it applies. */
#define ScenarioIf(suite, name, wanted, applies)                                                                       \
	DEFINE_TEST(suite, name, (struct rig * rig), scenario, .variants = (wanted), .inapplicable = !(applies))
#define Standalone(suite, name) DEFINE_TEST(suite, name, (void), standalone)
/* A Standalone about something that only some paths have. On the others it does not exist. */
#define StandaloneIf(suite, name, applies) DEFINE_TEST(suite, name, (void), standalone, .inapplicable = !(applies))
/* A Standalone that changes the machine. Unless it is skipped, the function runs afterwards in a new process. */
#define Restoring(suite, name, function) DEFINE_TEST(suite, name, (void), standalone, .restore = (function))

void enlist(struct test *test);
struct report run_test(const struct test *test);
[[noreturn]] void fail_at(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
[[noreturn]] void skip(const char *reason);
/* Ends a process of the test successfully, unless LeakSanitizer objects. */
[[noreturn]] void exit_cleanly(void);

/* ---- Checks and odds and ends (support.c) ---- */

#define fail(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define check(condition) ((condition) ? (void)0 : fail("false: %s", #condition))
#define check_compare(left, operator, right)                                                                           \
	do {                                                                                                           \
		long long left_ = (long long)(left), right_ = (long long)(right);                                      \
		if (!(left_ operator right_))                                                                          \
			fail("false: %s %s %s (%lld, %lld); last error: %s", #left, #operator, #right, left_, right_,  \
			     p2prma_last_error());                                                                     \
	} while (0)
#define check_eq(left, right) check_compare(left, ==, right)
#define check_le(left, right) check_compare(left, <=, right)
#define check_ok(call) check_eq(call, 0)
/* The call gives -error, and leaves a new sentence in p2prma_last_error(). */
#define check_error(call, error)                                                                                       \
	do {                                                                                                           \
		plant_error();                                                                                         \
		check_eq(call, -(error));                                                                              \
		check(error_is_new());                                                                                 \
	} while (0)
#define check_contains(text, part) (strstr(text, part) ? (void)0 : fail("no \"%s\" in \"%s\"", part, text))
#define check_bytes(actual, expected, length) check_bytes_at(__FILE__, __LINE__, actual, expected, length)

void plant_error(void);
bool error_is_new(void);
void check_bytes_at(const char *file, int line, const void *actual, const void *expected, size_t length);

/* "shm", "tcp" or "verbs". */
const char *test_path(void);
bool on_path(const char *path);
/* Divides an amount of work by TEST_SLOWDOWN, which is set under emulation and sanitizers. Never 0. */
size_t scaled(size_t amount);
/* Opens a context on the path under test, on loopback unless that is verbs. Options that name paths replace both. */
p2prma_context *context_open(const char *options);
p2prma_queue *queue_open(p2prma_context *context);
p2prma_remote *remote_import(p2prma_context *context, const p2prma_handle *handle);
uint64_t counter(p2prma_context *context, const char *name);
/* For errors that may come at once or from the flush: the posting call's result if it failed, else the flush's. */
int outcome(p2prma_queue *queue, int posted);
/* Waits for a signal in the manner of that activity. */
void await_signal(p2prma_context *context, enum activity activity, p2prma_region *region, uint64_t at_least);
/* Submits one descriptor and gives its outcome(). */
int perform(p2prma_queue *queue, p2prma_op op);
/* Submits one descriptor, waiting for room if need be. For queues that hold no cookies. */
void submit_patiently(p2prma_queue *queue, p2prma_op op);
p2prma_completion next_completion(p2prma_queue *queue);
/* Zeroed memory that lasts until the process ends. */
void *scratch(size_t length);
/* The same seed gives the same bytes. */
void fill_pattern(void *data, size_t length, uint64_t seed);
void *pattern(size_t length, uint64_t seed);
uint64_t random_next(uint64_t *state);
uint64_t random_below(uint64_t *state, uint64_t limit);
int64_t now_ms(void);
size_t open_descriptors(void);
/* A field such as "Pss:" of a file such as "/proc/self/smaps_rollup", in bytes. */
size_t proc_bytes(const char *file, const char *field);
/* For tests that exec or dlopen what was built: skips the test if root built it where the test's user can't reach. */
void require_build_folder(void);
/* Moves this process to a network with only loopback, or skips the test. Call it before opening or spawning. */
void isolate_network(void);
/* The same, except that on verbs it skips the test anywhere but in tools/rxe-vm. For tests that alter a handle. */
void require_isolation(void);

/* ---- Other processes (peer.c) ---- */

struct peer {
	pid_t pid; /* 0 once it has ended. */
	int socket;
	enum activity activity;
	p2prma_context *context; /* Valid in the peer alone. Set it to NULL there if you close it yourself. */
	p2prma_queue *queue;	 /* Likewise. */
	struct peer *next;
};

/* Runs in the peer. The argument is copied there and back; pointers in it are not followed. */
typedef void peer_function(struct peer *self, void *argument);

/* Forks a process with a context_open(options) and a queue. At the end of the body it must close and exit cleanly. */
struct peer *peer_spawn(enum activity activity, const char *options);
/* The same, but prepare(argument) runs in it first, say to enter a namespace or lower a limit. */
struct peer *peer_spawn_prepared(enum activity activity, const char *options, void (*prepare)(void *), void *argument);
#define peer_call(peer, function, argument) (peer_start(peer, function, argument), peer_finish(peer, argument))
/* peer_call() in two halves, so that you can work meanwhile. */
#define peer_start(peer, function, argument) peer_start_sized(peer, function, argument, sizeof(*(argument)))
#define peer_finish(peer, argument) peer_finish_sized(peer, argument, sizeof(*(argument)))
void peer_start_sized(struct peer *peer, peer_function *function, const void *argument, size_t size);
void peer_finish_sized(struct peer *peer, void *argument, size_t size);
/* The peer's own CPU does the copying. */
void peer_read(struct peer *peer, const void *there, void *here, size_t length);
void peer_write(struct peer *peer, void *there, const void *here, size_t length);
uint64_t peer_counter(struct peer *peer, const char *name);
/* What p2prma_notice_receive() gives in that peer when asked for one. */
int peer_receive(struct peer *peer, p2prma_notice *notice, int timeout_ms);
/* These return once it has happened. */
void peer_stop(struct peer *peer);
void peer_resume(struct peer *peer);
void peer_kill(struct peer *peer);
void peer_quit(struct peer *peer);
void peer_quit_all(void);

/* ---- Regions in other processes (target.c) ---- */

struct target {
	struct peer *owner;
	enum memory memory;
	size_t length;
	unsigned rights;
	p2prma_handle handle;
	p2prma_region *region; /* Valid in the owner alone. */
	unsigned char *data;   /* Likewise. It starts zeroed. Unless allocated, it outlasts the region. */
	p2prma_remote *remote; /* In the importing context. */
};

/* A region of the rig's kind of memory in the rig's owner, imported into the rig's context. */
struct target *target_open(struct rig *rig, size_t length, unsigned rights);
/* The importer may be NULL. Registered memory is 8-byte aligned, but starts in the middle of a page. */
struct target *target_open_in(struct peer *owner, enum memory memory, size_t length, unsigned rights,
			      p2prma_context *importer);
struct target *target_slice(struct target *parent, size_t offset, size_t length, unsigned rights,
			    p2prma_context *importer);
/* Makes the region that the target's memory, length and rights describe in this process. */
void target_create(p2prma_context *context, struct target *target);
void target_write(struct target *target, size_t offset, const void *bytes, size_t length);
void target_read(struct target *target, size_t offset, void *bytes, size_t length);
#define target_expect(target, offset, bytes, length) target_expect_at(__FILE__, __LINE__, target, offset, bytes, length)
void target_expect_at(const char *file, int line, struct target *target, size_t offset, const void *bytes,
		      size_t length);
uint64_t target_signal(struct target *target);
void target_await_signal(struct target *target, uint64_t at_least);
/* The result of p2prma_region_release() in the owner. */
int target_release(struct target *target);

#endif
