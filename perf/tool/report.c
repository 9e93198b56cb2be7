/* SPDX-License-Identifier: BSD-3-Clause */
/* The three forms of output, and the progress line. CSV and JSON come from one record, so they have the same fields. */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <unistd.h>

#include "tool/tool.h"

constexpr int SAMPLES_FOR_P99 = 100;
constexpr int JSON_DIGITS = 6;

#define COLUMNS "%-15s %10s %6s %9s %9s %9s %9s %8s %9s %6s  %s"

static const struct settings *settings;
static const char *path;
static json_t *records;
static uint64_t tests_shown;
static double started_ns;
static bool progress_shown;

/* A short text that can be returned, and passed straight to printf. */
struct word {
	char text[40];
};

static struct word word_for_size(uint64_t bytes)
{
	const bool mebibytes = bytes % MIB == 0, kibibytes = bytes % KIB == 0;
	struct word word;

	snprintf(word.text, sizeof(word.text), "%" PRIu64 " %s",
		 bytes / (mebibytes   ? MIB
			  : kibibytes ? KIB
				      : 1),
		 mebibytes   ? "MiB"
		 : kibibytes ? "KiB"
			     : "B");
	return word;
}

static struct word word_for_count(uint64_t count)
{
	struct word word;

	snprintf(word.text, sizeof(word.text), "%" PRIu64, count);
	return word;
}

/* Three significant figures, and never an exponent. */
static struct word word_for_real(double value, const char *unit)
{
	struct word word;
	int decimals = 0;

	for (double scaled = value; scaled < 99.95 && decimals < 6; decimals++)
		scaled *= 10;
	snprintf(word.text, sizeof(word.text), "%.*f%s", decimals, value, unit);
	return word;
}

static struct word word_for_time(double ns)
{
	if (ns >= 999.5e3)
		return word_for_real(ns / 1e6, " ms");
	return ns >= 999.5 ? word_for_real(ns / 1e3, " us") : word_for_real(ns, " ns");
}

static void hide_progress()
{
	if (progress_shown)
		fputs("\r\033[K", stderr);
	progress_shown = false;
}

/* Rows show as they come, also through a pipe. */
static void flush_output()
{
	if (fflush(stdout) || ferror(stdout))
		err(EXIT_FAILURE, "can't write the results");
}

void report_start(const struct settings *chosen, const char *path_taken)
{
	settings = chosen;
	path = path_taken;
	records = json_array();
	started_ns = now_ns();
	if (settings->format != FORMAT_TABLE)
		return;
	printf("# p2prma %s over %s, with %s", rma_version(), path,
	       settings->connect ? "the given server" : "a server on this host");
	if (settings->cpus.count)
		printf("; pinned to CPUs %zu and %zu\n", settings->cpus.items[ORIGIN], settings->cpus.items[OWNER]);
	else
		printf("; not pinned (see --cpus)\n");
	if (settings->misalign[ORIGIN] || settings->misalign[OWNER])
		printf("# Buffers are misaligned by %zu bytes at the origin and %zu at the owner\n",
		       settings->misalign[ORIGIN], settings->misalign[OWNER]);
	if (settings->owner_sleeps)
		printf("# The owner sleeps where it would poll\n");
	flush_output();
}

void report_progress(const struct row *next, size_t done, size_t total)
{
	if (!isatty(STDERR_FILENO))
		return;
	/* The cursor goes back to the start of the line, so that a failure's message overwrites this. */
	fprintf(stderr, "\033[K[%zu/%zu, %.0f s] %s %s\r", done + 1, total, (now_ns() - started_ns) / 1e9,
		workloads[next->job.workload]->name, word_for_size(next->job.size).text);
	progress_shown = true;
}

static void print_details(const struct row *row)
{
	const struct workload *test = workloads[row->job.workload];
	const struct findings *found = &row->result.findings;

	if (row->job.row)
		printf(", %s of %s", test->row_name, word_for_size(row->job.row).text);
	if (test->uses_threads)
		printf(", %" PRIu64 " thread%s", row->job.threads, row->job.threads == 1 ? "" : "s");
	if (test->uses_regions)
		printf(", %" PRIu64 " live", row->job.regions);
	if (row->result.bytes_per_region > 0)
		printf(" of %.0f B each", row->result.bytes_per_region);
	if (test->uses_kinds)
		printf(", %s origin, %s owner", kind_names[row->job.kinds[ORIGIN]], kind_names[row->job.kinds[OWNER]]);
	if (row->job.beside_worker)
		printf(", beside a worker");
	if (test->counts_faults)
		printf(", %.0f page faults", found->page_faults);
	if (found->advice_ns > 0)
		printf(", advice took %s", word_for_time(found->advice_ns).text);
	if (found->cuda_copy_ns > 0)
		printf(", %.2f of cuMemcpy's speed", found->cuda_copy_ns / row->result.mean_ns);
	putchar('\n');
}

static void print_table_row(const struct row *row)
{
	static enum memory section = MEMORY_KINDS;
	const struct workload *test = workloads[row->job.workload];
	const struct result *result = &row->result;

	if (row->memory != section) {
		section = row->memory;
		printf("\n# %s memory\n" COLUMNS "\n", memory_names[section], "test", "size", "window", "p50", "p99",
		       "mean", "Mops/s", "GB/s", "ops", "batch", "route");
	}
	printf(COLUMNS, test->name, word_for_size(row->job.size).text, word_for_count(row->job.window).text,
	       word_for_time(result->p50_ns).text,
	       result->samples >= SAMPLES_FOR_P99 ? word_for_time(result->p99_ns).text : "-",
	       word_for_time(result->mean_ns).text, word_for_real(1e3 / result->mean_ns, "").text,
	       test->moves_nothing ? "-" : word_for_real((double)row->job.size / result->mean_ns, "").text,
	       word_for_count(result->operations).text, word_for_count(result->batch).text, row->route ?: "-");
	print_details(row);
	tests_shown |= UINT64_C(1) << row->job.workload;
}

static void print_legend()
{
	printf("\n# Times are for one operation. Reading the clock takes %.0f ns, so it is read once in each batch of\n"
	       "# operations: p50 and p99 are over the batches' means, and p99 needs %d batches. The rates come from\n"
	       "# the mean. 1 GB is 10^9 bytes. The bytes that arrived were checked. What each test timed:\n",
	       clock_cost_ns(), SAMPLES_FOR_P99);
	for (size_t i = 0; workloads[i]; i++)
		if (tests_shown >> i & 1)
			printf("#   %-16s %s\n", workloads[i]->name, workloads[i]->timed);
}

static json_t *real_if(bool known, double value)
{
	return known ? json_real(value) : json_null();
}

static json_t *record_for(const struct row *row)
{
	const struct workload *test = workloads[row->job.workload];
	const struct result *result = &row->result;
	const struct {
		const char *name;
		json_t *value;
	} fields[] = {
		{"test", json_string(test->name)},
		{"path", json_string(path)},
		{"route", row->route ? json_string(row->route) : json_null()},
		{"memory", json_string(memory_names[row->memory])},
		{"bytes", json_integer((json_int_t)row->job.size)},
		{"window", json_integer((json_int_t)row->job.window)},
		{"row_bytes", row->job.row ? json_integer((json_int_t)row->job.row) : json_null()},
		{"threads", json_integer((json_int_t)row->job.threads)},
		{"regions", json_integer((json_int_t)row->job.regions)},
		{"worker", json_boolean(row->job.beside_worker)},
		{"operations", json_integer((json_int_t)result->operations)},
		{"batch", json_integer((json_int_t)result->batch)},
		{"p50_ns", json_real(result->p50_ns)},
		{"p99_ns", real_if(result->samples >= SAMPLES_FOR_P99, result->p99_ns)},
		{"mean_ns", json_real(result->mean_ns)},
		{"operations_per_s", json_real(1e9 / result->mean_ns)},
		{"bytes_per_s", real_if(!test->moves_nothing, (double)row->job.size * 1e9 / result->mean_ns)},
		{"bytes_per_region", real_if(result->bytes_per_region > 0, result->bytes_per_region)},
		{"origin_kind", json_string(kind_names[row->job.kinds[ORIGIN]])},
		{"owner_kind", json_string(kind_names[row->job.kinds[OWNER]])},
		{"page_faults", real_if(test->counts_faults, result->findings.page_faults)},
		{"advice_ns", real_if(result->findings.advice_ns > 0, result->findings.advice_ns)},
		{"cuda_copy_ns", real_if(result->findings.cuda_copy_ns > 0, result->findings.cuda_copy_ns)},
	};
	json_t *record = json_object();

	for (size_t i = 0; i < sizeof(fields) / sizeof(*fields); i++)
		json_object_set_new(record, fields[i].name, fields[i].value);
	return record;
}

/* No field needs quoting: the only texts are this program's own names. */
static void print_csv_line(json_t *record, bool heading)
{
	const char *name, *separator = "";
	json_t *value;

	json_object_foreach(record, name, value)
	{
		fputs(separator, stdout);
		separator = ",";
		if (heading || json_is_string(value))
			fputs(heading ? name : json_string_value(value), stdout);
		else if (!json_is_null(value))
			json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(JSON_DIGITS));
	}
	putchar('\n');
}

void report_row(const struct row *row)
{
	json_t *record = record_for(row);

	if (json_array_append_new(records, record))
		errx(EXIT_FAILURE, "out of memory for the results");
	hide_progress();
	if (settings->format == FORMAT_TABLE) {
		print_table_row(row);
	} else if (settings->format == FORMAT_CSV) {
		if (json_array_size(records) == 1)
			print_csv_line(record, true);
		print_csv_line(record, false);
	}
	flush_output();
}

static json_t *pair_of(const size_t values[2])
{
	return json_pack("{sIsI}", "origin", (json_int_t)values[ORIGIN], "owner", (json_int_t)values[OWNER]);
}

static void print_json()
{
	json_t *timed = json_object(), *document;

	for (size_t i = 0; i < settings->tests.count; i++) {
		const struct workload *test = workloads[settings->tests.items[i]];

		json_object_set_new(timed, test->name, json_string(test->timed));
	}
	document = json_pack("{ss ss so so sI sb sf so sO}", "version", rma_version(), "path", path, "cpus",
			     settings->cpus.count ? pair_of(settings->cpus.items) : json_null(), "misalign",
			     pair_of(settings->misalign), "span_bytes", (json_int_t)settings->span, "asleep",
			     settings->owner_sleeps, "clock_ns", clock_cost_ns(), "timed", timed, "results", records);
	if (json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(JSON_DIGITS)))
		err(EXIT_FAILURE, "can't write the results");
	putchar('\n');
	json_decref(document);
}

void report_finish()
{
	if (settings->format == FORMAT_TABLE)
		print_legend();
	else if (settings->format == FORMAT_JSON)
		print_json();
	json_decref(records);
	flush_output();
}
