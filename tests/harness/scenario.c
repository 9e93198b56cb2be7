/* SPDX-License-Identifier: BSD-3-Clause */
/* Runs each body in a process group of its own, and reports what becomes of it. */
#include "harness.h"

#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int DEADLINE_MS = 3 * PATIENCE_MS;
/* Not 65534, which stands for every user that a namespace does not map, so that the library trusts it less. */
constexpr uid_t ORDINARY_USER = 59999;

static int report_pipe = -1;

int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

[[noreturn]] static void send_report(const struct report *report)
{
	if (write(report_pipe, report, sizeof(*report)) < 0)
		fprintf(stderr, "%s\n", report->text);
	_exit(1);
}

void fail_at(const char *file, int line, const char *format, ...)
{
	struct report report = {.verdict = FAILED};
	int used = snprintf(report.text, sizeof(report.text), "%s:%d: ", basename(file), line);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(report.text + used, sizeof(report.text) - used, format, arguments);
	va_end(arguments);
	send_report(&report);
}

void skip(const char *reason)
{
	struct report report = {.verdict = SKIPPED};

	snprintf(report.text, sizeof(report.text), "%s", reason);
	send_report(&report);
}

void exit_cleanly(void)
{
	if (__lsan_do_recoverable_leak_check && __lsan_do_recoverable_leak_check())
		fail("memory leaked");
	/* Not exit(): it would flush streams that belong to the process that this one was forked from. */
	_exit(0);
}

static void run_with_rig(void (*body)(struct rig *), struct rig *rig)
{
	rig->owner = peer_spawn(rig->activity, NULL);
	rig->context = context_open(NULL);
	rig->queue = queue_open(rig->context);
	body(rig);
	check_ok(p2prma_context_close(rig->context));
}

static void lower_soft_limit(int resource, rlim_t most)
{
	struct rlimit limit;

	check_ok(getrlimit(resource, &limit));
	limit.rlim_cur = MIN(limit.rlim_cur, most);
	check_ok(setrlimit(resource, &limit));
}

/* Root is exempt from limits that users meet, such as that on descriptors in flight. */
static void become_ordinary(void)
{
	lower_soft_limit(RLIMIT_NOFILE, 1024);
	lower_soft_limit(RLIMIT_MEMLOCK, 8 * MIB);
	if (geteuid())
		return;
	if (setgroups(0, nullptr) || setgid(ORDINARY_USER) || setuid(ORDINARY_USER))
		skip("this namespace has no user but root");
	/* As after an exec. Otherwise the kernel would keep even the same user out. */
	check_ok(prctl(PR_SET_DUMPABLE, 1));
}

[[noreturn]] static void run_body(const struct test *test, struct rig rig, bool ordinary)
{
	setpgid(0, 0);
	/* Standard output is for the TAP report alone. */
	dup2(STDERR_FILENO, STDOUT_FILENO);
	if (ordinary)
		become_ordinary();
	/* A change of user would clear this. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (test->scenario)
		run_with_rig(test->scenario, &rig);
	else if (test->standalone)
		test->standalone();
	peer_quit_all();
	exit_cleanly();
}

/* The pipe yields the first report, or closes when every process of the test has ended. */
static struct report supervise(const struct test *test, struct rig rig, bool ordinary)
{
	struct report report = {.verdict = PASSED};
	int ends[2], status, ready;

	pid_t pid = pipe2(ends, O_CLOEXEC) ? -1 : fork();
	if (pid < 0)
		return (struct report){.verdict = FAILED, .text = "no process could be started"};
	if (pid == 0) {
		close(ends[0]);
		report_pipe = ends[1];
		run_body(test, rig, ordinary);
	}
	close(ends[1]);
	ready = TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, DEADLINE_MS));
	if (ready <= 0 || read(ends[0], &report, sizeof(report)) < 0)
		report = (struct report){.verdict = FAILED, .text = "it hung"};
	if (report.verdict != PASSED)
		kill(-pid, SIGKILL);
	waitpid(pid, &status, 0);
	close(ends[0]);
	if (report.verdict == PASSED && status != 0) {
		report.verdict = FAILED;
		snprintf(report.text, sizeof(report.text), "it ended with wait status %#x", status);
	}
	return report;
}

static struct report run_variant(const struct test *test, enum memory memory, enum activity activity, bool ordinary)
{
	static const char *const names[] = {
		[ALLOCATED] = "allocated",
		[REGISTERED] = "registered",
		[SHARED_PAGES] = "shared pages",
		[ASLEEP] = "asleep",
		[BUSY] = "busy",
		[POLLING] = "polling",
	};
	struct report report = supervise(test, (struct rig){.memory = memory, .activity = activity}, ordinary);
	size_t used = strlen(report.text);

	if (report.verdict == FAILED)
		snprintf(report.text + used, sizeof(report.text) - used, " [%s, %s, owner %s]", test_path(),
			 names[memory], names[activity]);
	return report;
}

static struct report run_variants(const struct test *test, bool ordinary)
{
	struct report report = {.verdict = PASSED};
	unsigned variants = test->variants;

	if (test->standalone)
		return supervise(test, (struct rig){}, ordinary);
	if (!(variants & ANY_MEMORY))
		variants |= REGISTERED;
	if (!(variants & ANY_OWNER))
		variants |= ASLEEP;
	for (unsigned memory = ALLOCATED; memory <= SHARED_PAGES; memory *= 2)
		for (unsigned activity = ASLEEP; activity <= POLLING; activity *= 2)
			if ((variants & memory) && (variants & activity) && report.verdict == PASSED)
				report = run_variant(test, memory, activity, ordinary);
	return report;
}

struct report run_test(const struct test *test)
{
	/* A machine with an RDMA device is set up with other limits than the defaults. */
	const bool ordinary = !on_path("verbs");
	struct report report = run_variants(test, ordinary);

	if (report.verdict == SKIPPED && ordinary && !geteuid()) {
		report = run_variants(test, false);
		report.needed_root = report.verdict != SKIPPED;
	}
	if (test->restore && report.verdict != SKIPPED) {
		struct report restored = supervise(&(struct test){.standalone = test->restore}, (struct rig){}, false);

		if (report.verdict == PASSED && restored.verdict != PASSED)
			return restored;
	}
	return report;
}
