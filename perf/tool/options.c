/* SPDX-License-Identifier: BSD-3-Clause */
#include <argp.h>
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "command.h"
#include "size.h"
#include "tool/tool.h"

enum {
	OPTION_SERVE = 256,
	OPTION_CONNECT,
	OPTION_MISALIGN,
	OPTION_SPAN,
	OPTION_ASLEEP,
	OPTION_WORKER,
	OPTION_ROW,
	OPTION_THREADS,
	OPTION_REGIONS,
	OPTION_KIND
};
constexpr int THREADS_MAX = 256;
constexpr int REGIONS_MAX = 100000000;
constexpr int WINDOW_MAX = 1 << 20;
constexpr int SECONDS_MAX = 3600;
constexpr size_t ITERATIONS_MAX = (size_t)1 << 40;
constexpr size_t SWEEP_END = 256 * MIB;

static const struct argp_option options[] = {
	{0, 0, 0, 0, "What to measure:", 1},
	{"test", 't', "LIST", 0, "These tests, from the list below (default: all)", 0},
	{"size", 's', "LIST", 0,
	 "Bytes in an operation, like 8,4k,1MiB. FROM:TO sweeps by doubling, with an odd size after each step "
	 "(default: one or two for each test)",
	 0},
	{"all", 'a', 0, 0, "Sweep from 1 byte to 256 MiB: --size 1:256MiB", 0},
	{"memory", 'm', "LIST", 0,
	 "allocated (by the library), registered (heap memory), shared (the same with P2PRMA_SHARE_PAGES) or pool "
	 "(registered, from p2prma_memory_alloc) "
	 "(default: allocated,registered)",
	 0},
	{"kind", OPTION_KIND, "A[,B]", 0,
	 "The origin's memory is A and the owner's B (default: A): host, or CUDA's pinned, device or managed. Any but "
	 "host leaves only the tests that mention it",
	 0},
	{"path", 'P', "NAME", 0, "shm, verbs or tcp (default: the best that reaches the server)", 0},
	{"window", 'w', "N", 0,
	 "Operations between flushes, or under way (default: 128 or 256 for rates, otherwise 16)", 0},
	{"misalign", OPTION_MISALIGN, "A[,B]", 0,
	 "Start the origin's buffers A bytes past a page boundary, and the owner's B (default: A)", 0},
	{"asleep", OPTION_ASLEEP, nullptr, 0, "The owner sleeps instead of polling, as perftest's server does", 0},
	{"worker", OPTION_WORKER, nullptr, 0,
	 "In the tests message, message-rate, deliver and offer, each side naps between polls beside a thread that "
	 "computes for each buffer",
	 0},
	{"span", OPTION_SPAN, "SIZE", 0, "Memory that bandwidth tests walk through (default: 64MiB)", 0},
	{"row", OPTION_ROW, "SIZE", 0, "Bytes in each row of a tile (default: 1KiB), or piece of a list (4KiB)", 0},
	{"threads", OPTION_THREADS, "LIST", 0, "Thread counts for threads, memory-alloc and malloc (default: 1,2)", 0},
	{"regions", OPTION_REGIONS, "LIST", 0, "Region counts for the test 'regions' (default: 1,100000)", 0},
	{0, 0, 0, 0, "How to measure:", 2},
	{"iterations", 'n', "N", 0, "Time N operations in each test, rounded up to whole windows", 0},
	{"duration", 'D', "SECONDS", 0, "Time each test for about this long instead (default: 0.04)", 0},
	{"cpus", 'c', "A,B", 0, "Pin the origin's thread to CPU A, and the owner's to CPU B", 0},
	{"format", 'f', "NAME", 0, "table, csv or json (default: table)", 0},
	{0, 0, 0, 0, "Between two hosts:", 3},
	{"serve", OPTION_SERVE, 0, 0, "Print a handle, serve one client, and exit. The client takes the settings", 0},
	{"connect", OPTION_CONNECT, "HANDLE", 0,
	 "Measure against that server. HANDLE is its text, a file that holds it, or - for standard input", 0},
	{},
};

static const char description[] =
	"Measures the latency, rate and bandwidth of p2prma, and checks the bytes that it moves. Without --serve or "
	"--connect it starts its own server on this host."
	"\v"
	"Sizes take the suffixes k, M and G, or KiB, MiB and GiB, all powers of 1024. The library's settings, such as "
	"P2PRMA_INTERFACE and P2PRMA_PORT, apply as in any program.\n"
	"\n"
	"The exit status is 0 for success, 1 for a failure or wrong data, and 2 for a wrong command line.\n"
	"\n"
	"Examples:\n"
	"  p2prma-perf\n"
	"  p2prma-perf --path tcp --test put,get-bw --size 4k,1MiB --cpus 0,1\n"
	"  p2prma-perf --all --test put-bw --memory shared --format csv > sweep.csv\n"
	"  p2prma-perf --serve > server.handle\n"
	"  p2prma-perf --connect server.handle\n"
	"  ssh node2 p2prma-perf --serve | p2prma-perf --connect -";

static const char *const path_names[] = {"shm", "verbs", "tcp"};
static const char *const format_names[FORMATS] = {"table", "csv", "json"};

/* The option in hand, for messages. */
static const struct argp_state *parser;
static const char *option_name;

#define REFUSE(format, ...) argp_error(parser, "--%s: " format, option_name __VA_OPT__(, ) __VA_ARGS__)

static char *trimmed(char *text)
{
	char *end = text + strlen(text);

	while (end > text && isspace((unsigned char)end[-1]))
		*--end = '\0';
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

static size_t number(const char *text, size_t least, size_t most)
{
	size_t value = 0;

	if (!size_parse(text, &value))
		REFUSE("'%s' is not a whole number like 100, 4k or 1MiB", text);
	if (value < least || value > most)
		REFUSE("'%s' is not between %zu and %zu", text, least, most);
	return value;
}

static size_t choice(char *text, const char *const *names, size_t count)
{
	text = trimmed(text);
	for (size_t i = 0; i < count; i++)
		if (strcasecmp(text, names[i]) == 0)
			return i;
	char others[128] = "";
	for (size_t i = 0; i + 1 < count; i++)
		snprintf(others + strlen(others), sizeof(others) - strlen(others), "%s%s", i ? ", " : "", names[i]);
	REFUSE("'%s' is not %s or %s", text, others, names[count - 1]);
	return 0;
}

static void append(struct list *list, size_t item)
{
	if (list->count == LIST_MAX)
		REFUSE("more than %d values", LIST_MAX);
	else
		list->items[list->count++] = item;
}

static void append_numbers(struct list *list, char *text, size_t least, size_t most)
{
	while (text)
		append(list, number(strsep(&text, ","), least, most));
}

/* The odd sizes find cliffs that powers of two would step over. */
static void append_sweep(struct list *sizes, size_t from, size_t to)
{
	if (from > to)
		REFUSE("the sweep from %zu to %zu runs backwards", from, to);
	for (size_t size = from; size < to; size *= 2) {
		size_t odd = (size + size / 2) | 1;

		append(sizes, size);
		if (odd > size && odd < to)
			append(sizes, odd);
	}
	append(sizes, to);
}

static void append_sizes(struct list *sizes, char *text)
{
	while (text) {
		char *to = strsep(&text, ",");
		size_t from = number(strsep(&to, ":"), 1, SIZE_LIMIT);

		append_sweep(sizes, from, to ? number(to, 1, SIZE_LIMIT) : from);
	}
}

static void append_tests(struct list *tests, char *text)
{
	while (text) {
		const char *name = trimmed(strsep(&text, ","));
		int test = workload_named(name);

		if (test < 0)
			REFUSE("there is no test '%s'; --help lists them", name);
		append(tests, (size_t)test);
	}
}

static void set_misalignment(size_t misalign[2], char *text)
{
	const char *first = strsep(&text, ",");

	misalign[ORIGIN] = number(first, 0, PAGE_BYTES - 1);
	misalign[OWNER] = number(text ?: first, 0, PAGE_BYTES - 1);
}

static void set_kinds(size_t kinds[2], char *text)
{
	char *first = strsep(&text, ",");

	kinds[ORIGIN] = choice(first, kind_names, KINDS);
	kinds[OWNER] = choice(text ?: first, kind_names, KINDS);
}

static bool suits_kinds(const struct settings *settings, size_t test)
{
	if (workloads[test]->needs_managed_owner)
		return settings->kinds[OWNER] == P2PRMA_MEMORY_MANAGED;
	return workloads[test]->uses_kinds || !(settings->kinds[ORIGIN] || settings->kinds[OWNER]);
}

static double seconds(char *text)
{
	char *end;
	double value = strtod(trimmed(text), &end);

	if (*end || !(value > 0 && value <= SECONDS_MAX))
		REFUSE("'%s' is not a number of seconds above 0 and up to %d", text, SECONDS_MAX);
	return value;
}

static void check_named_tests(const struct settings *settings)
{
	size_t smallest = SIZE_MAX;

	for (size_t i = 0; i < settings->tests.count; i++)
		if (!suits_kinds(settings, settings->tests.items[i]))
			argp_error(parser, "--kind: the test '%s' takes only %s",
				   workloads[settings->tests.items[i]]->name,
				   workloads[settings->tests.items[i]]->uses_kinds ? "managed memory at the owner"
										   : "host memory");
	for (size_t i = 0; i < settings->sizes.count; i++)
		smallest = smaller(smallest, settings->sizes.items[i]);
	for (size_t i = 0; i < settings->tests.count && settings->sizes.count; i++) {
		const struct workload *test = workloads[settings->tests.items[i]];

		if (test->largest_size && smallest > test->largest_size)
			argp_error(parser, "the test '%s' takes at most %zu bytes", test->name, test->largest_size);
	}
}

static void finish(struct settings *settings, const char *client_option)
{
	if (settings->serve && client_option)
		argp_error(parser, "--%s belongs on the client, not with --serve", client_option);
	if (settings->effort.operations && settings->effort.duration_ns > 0)
		argp_error(parser, "give --iterations or --duration, not both");
	for (size_t i = 0; i < settings->cpus.count; i++)
		if ((i == ORIGIN || !settings->connect) && !CPU_ISSET(settings->cpus.items[i], &usable_cpus))
			argp_error(parser, "--cpus: this process may not use CPU %zu", settings->cpus.items[i]);
	check_named_tests(settings);

	if (settings->effort.duration_ns == 0)
		settings->effort.duration_ns = 40e6;
	if (!settings->tests.count)
		for (size_t test = 0; workloads[test]; test++)
			if (suits_kinds(settings, test))
				append(&settings->tests, test);
	if (!settings->memories.count && settings->kinds[ORIGIN] && settings->kinds[OWNER])
		append(&settings->memories, MEMORY_REGISTERED);
	if (!settings->memories.count)
		settings->memories = (struct list){2, {MEMORY_ALLOCATED, MEMORY_REGISTERED}};
	if (!settings->threads.count)
		settings->threads = (struct list){2, {1, 2}};
	if (!settings->regions.count)
		settings->regions = (struct list){2, {1, 100000}};
}

static void set_client_option(struct settings *settings, int key, char *text)
{
	switch (key) {
	case 't':
		append_tests(&settings->tests, text);
		break;
	case 's':
		append_sizes(&settings->sizes, text);
		break;
	case 'a':
		append_sweep(&settings->sizes, 1, SWEEP_END);
		break;
	case 'm':
		while (text)
			append(&settings->memories, choice(strsep(&text, ","), memory_names, MEMORY_KINDS));
		break;
	case 'w':
		settings->window = number(text, 1, WINDOW_MAX);
		break;
	case OPTION_MISALIGN:
		set_misalignment(settings->misalign, text);
		break;
	case OPTION_KIND:
		set_kinds(settings->kinds, text);
		break;
	case OPTION_ASLEEP:
		settings->owner_sleeps = true;
		break;
	case OPTION_WORKER:
		settings->beside_worker = true;
		break;
	case OPTION_SPAN:
		settings->span = number(text, 1, SIZE_LIMIT);
		break;
	case OPTION_ROW:
		settings->row = number(text, 1, SIZE_LIMIT);
		break;
	case OPTION_THREADS:
		append_numbers(&settings->threads, text, 1, THREADS_MAX);
		break;
	case OPTION_REGIONS:
		append_numbers(&settings->regions, text, 1, REGIONS_MAX);
		break;
	case 'n':
		settings->effort.operations = number(text, 1, ITERATIONS_MAX);
		break;
	case 'D':
		settings->effort.duration_ns = seconds(text) * 1e9;
		break;
	case 'c':
		settings->cpus.count = 0;
		append_numbers(&settings->cpus, text, 0, CPU_SETSIZE - 1);
		if (settings->cpus.count != 2)
			REFUSE("give two CPUs, like 0,1");
		break;
	case 'f':
		settings->format = (enum format)choice(text, format_names, FORMATS);
		break;
	default:
		settings->connect = text;
		break;
	}
}

static const char *name_of(int key)
{
	for (const struct argp_option *option = options; option->doc; option++)
		if (option->key == key)
			return option->name;
	return nullptr;
}

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	static const char *client_option;
	struct settings *settings = state->input;

	parser = state;
	option_name = name_of(key);
	if (key == ARGP_KEY_ARG) {
		/* It may be a handle, so the message does not repeat it. */
		argp_error(state, "it takes options only; a handle goes after --connect");
	} else if (key == ARGP_KEY_END) {
		finish(settings, client_option);
	} else if (!option_name) {
		return ARGP_ERR_UNKNOWN;
	} else if (key == OPTION_SERVE) {
		settings->serve = true;
	} else if (key == 'P') {
		setenv("P2PRMA_PATHS", path_names[choice(text, path_names, sizeof(path_names) / sizeof(*path_names))],
		       1);
	} else {
		client_option = option_name;
		set_client_option(settings, key, text);
	}
	return 0;
}

static char *list_tests_in_help(int key, const char *text, void *)
{
	char *longer = nullptr;
	size_t length;
	FILE *stream;

	if (key != ARGP_KEY_HELP_POST_DOC || !(stream = open_memstream(&longer, &length)))
		return (char *)text;
	fputs("Tests:\n", stream);
	for (const struct workload *const *test = workloads; *test; test++)
		fprintf(stream, "  %-16s %s\n", (*test)->name, (*test)->timed);
	fprintf(stream, "\n%s", text);
	fclose(stream);
	return longer;
}

static void print_version(FILE *stream, struct argp_state *)
{
	fprintf(stream, "p2prma-perf %s\n", rma_version());
}

void parse_command_line(int argc, char **argv, struct settings *settings)
{
	const struct argp argp = {options, parse_option, nullptr, description, nullptr, list_tests_in_help, nullptr};

	argp_program_version_hook = print_version;
	argp_err_exit_status = EXIT_USAGE;
	*settings = (struct settings){.span = DEFAULT_SPAN};
	argp_parse(&argp, argc, argv, 0, nullptr, settings);
}
