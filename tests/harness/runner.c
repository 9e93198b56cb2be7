/* SPDX-License-Identifier: BSD-3-Clause */
/* A test program's main(): it chooses tests by name, and reports in TAP. */
#include "harness.h"

#include <err.h>
#include <fnmatch.h>
#include <stdio.h>

static struct test *tests, **last = &tests;

void enlist(struct test *test)
{
	*last = test;
	last = &test->next;
}

static bool matches(const struct test *test, const char *pattern)
{
	return fnmatch(pattern, test->name, FNM_EXTMATCH) == 0;
}

static bool run_and_report(const struct test *test, int number)
{
	struct report report = {.verdict = SKIPPED, .text = "TEST_EXCLUDE names it"};

	if (!matches(test, getenv("TEST_EXCLUDE") ?: ""))
		report = run_test(test);
	printf("%sok %d - %s%s", report.verdict == FAILED ? "not " : "", number, test->name,
	       report.needed_root ? " (as root)" : "");
	if (report.verdict == SKIPPED)
		printf(" # SKIP %s", report.text);
	putchar('\n');
	/* Of a failed program, Meson shows only standard error. */
	if (report.verdict == FAILED)
		fprintf(stderr, "%s: %s\n", test->name, report.text);
	return report.verdict != FAILED;
}

int main(int argc, char **argv)
{
	const char *pattern = argc > 1 ? argv[1] : "*";
	int count = 0, failures = 0;

	if (argc > 2 || *pattern == '-') {
		fprintf(stderr, "usage: %s [PATTERN]\nRuns those of these tests that match a shell pattern:\n", *argv);
		for (struct test *test = tests; test; test = test->next)
			fprintf(stderr, "  %s\n", test->name);
		return 2;
	}
	setlinebuf(stdout);
	for (struct test *test = tests; test; test = test->next)
		if (matches(test, pattern))
			failures += !run_and_report(test, ++count);
	if (!count)
		errx(2, "no test matches '%s'; --help lists them", pattern);
	printf("1..%d\n", count);
	return failures > 0;
}
