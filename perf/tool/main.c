/* SPDX-License-Identifier: BSD-3-Clause */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "command.h"
#include "tool/tool.h"

constexpr int COUNTERS_MAX = 64;

const struct workload *const workloads[] = {
	&put_latency,	  &get_latency,	  &put_signal,	  &fetch_add,	&get_from_busy,	  &notice_latency,
	&wait_latency,	  &crowd_latency, &wake_latency,  &handoff,	&registration,	  &pool_allocation,
	&heap_allocation, &put_rate,	  &get_rate,	  &submit_rate, &notice_rate,	  &thread_rate,
	&region_rate,	  &put_bandwidth, &get_bandwidth, &put_tile,	&get_tile,	  &put_list,
	&get_list,	  &put_pieces,	  &get_pieces,	  &array_add,	&array_fetch_add, &put_kind,
	&get_kind,	  &first_touch,	  &first_advised, &kernel_cold, &kernel_advised,  &message_latency,
	&message_rate,	  &deliveries,	  &offers,	  nullptr,
};

struct jobs {
	struct job *items;
	size_t count;
	size_t capacity; /* the most that any needs */
};

static void add_job(struct jobs *jobs, struct job job)
{
	jobs->capacity = larger(jobs->capacity, workloads[job.workload]->fit(&job));
	/* Fitting may round two sizes to one. */
	for (size_t i = 0; i < jobs->count; i++)
		if (memcmp(&jobs->items[i], &job, sizeof(job)) == 0)
			return;
	jobs->items = reallocarray(jobs->items, jobs->count + 1, sizeof(job));
	if (!jobs->items)
		err(EXIT_FAILURE, "can't list the tests");
	jobs->items[jobs->count++] = job;
}

static void add_size(struct jobs *jobs, const struct settings *settings, size_t test, size_t size)
{
	const struct workload *workload = workloads[test];
	struct job job = job_for(test, workload->fixed_size ?: size, settings->window);

	if (size == 0 || (workload->largest_size && size > workload->largest_size))
		return;
	job.span = settings->span;
	job.owner_sleeps = settings->owner_sleeps;
	job.beside_worker = workload->uses_worker && settings->beside_worker;
	job.kinds[ORIGIN] = settings->kinds[ORIGIN];
	job.kinds[OWNER] = settings->kinds[OWNER];
	job.row = workload->default_row && settings->row ? settings->row : workload->default_row;
	for (size_t t = 0; t < (workload->uses_threads ? settings->threads.count : 1); t++) {
		for (size_t r = 0; r < (workload->uses_regions ? settings->regions.count : 1); r++) {
			job.threads = workload->uses_threads ? settings->threads.items[t] : 1;
			job.regions = workload->uses_regions ? settings->regions.items[r] : 1;
			add_job(jobs, job);
		}
	}
}

static struct jobs list_jobs(const struct settings *settings)
{
	struct jobs jobs = {};

	for (size_t i = 0; i < settings->tests.count; i++) {
		const size_t test = settings->tests.items[i];
		const size_t *sizes = settings->sizes.count ? settings->sizes.items : workloads[test]->default_sizes;

		for (size_t k = 0; k < (settings->sizes.count ?: DEFAULT_SIZES); k++)
			add_size(&jobs, settings, test, sizes[k]);
	}
	return jobs;
}

/* Of the counters named PATH.ROUTE and then unit, the ROUTE of that which has grown most since before. */
static const char *busiest_route(const p2prma_counter *before, const char *unit)
{
	static p2prma_counter after[COUNTERS_MAX];
	const size_t count = smaller(COUNTERS_MAX, (size_t)p2prma_context_counters(rma_context, after, COUNTERS_MAX));
	uint64_t most = 1; /* the message that starts the run */
	const char *route = nullptr;

	for (size_t i = 0; i < count; i++) {
		char *ending = strstr(after[i].name, unit);

		if (ending && after[i].value - before[i].value > most) {
			most = after[i].value - before[i].value;
			route = strchr(after[i].name, '.') + 1;
			*ending = '\0';
		}
	}
	return route;
}

static void measure(struct row *row, struct effort effort)
{
	const struct plan plan = session_warm_up(&row->job, effort);
	p2prma_counter before[COUNTERS_MAX];

	p2prma_context_counters(rma_context, before, COUNTERS_MAX);
	row->result = session_time(plan);
	/* Around each first touch are several messages. */
	row->route = busiest_route(before, workloads[row->job.workload]->counts_faults ? ".bytes" : ".operations");
	session_check(&row->result);
}

static void run_client(const struct settings *settings, const p2prma_handle *server)
{
	const char *path = mailbox_connect(server);
	struct jobs jobs = list_jobs(settings);

	if (settings->cpus.count) {
		pin_to_cpu((int)settings->cpus.items[ORIGIN]);
		session_pin_owner((int)settings->cpus.items[OWNER]);
	}
	report_start(settings, path);
	for (size_t m = 0; m < settings->memories.count; m++) {
		const enum memory memory = (enum memory)settings->memories.items[m];

		session_open(&(struct layout){memory, jobs.capacity, {settings->misalign[0], settings->misalign[1]}});
		for (size_t i = 0; i < jobs.count; i++) {
			struct row row = {.memory = memory, .job = jobs.items[i]};

			report_progress(&row, m * jobs.count + i, settings->memories.count * jobs.count);
			measure(&row, settings->effort);
			report_row(&row);
		}
		session_close();
	}
	session_end();
	rma_close();
	free(jobs.items);
	report_finish();
}

static void run_server(int announcements, bool for_people)
{
	char text[P2PRMA_HANDLE_TEXT_SIZE + 1];
	p2prma_handle handle;

	mailbox_open(&handle);
	must(p2prma_handle_format(&handle, text, sizeof(text)));
	memcpy(text + strlen(text), "\n", sizeof("\n"));
	if (!write_all(announcements, text, strlen(text)))
		err(EXIT_FAILURE, "can't write the handle");
	if (for_people)
		warnx("waiting for one client: run p2prma-perf --connect with that handle");
	mailbox_accept();
	session_serve();
	rma_close();
}

static void await_success(pid_t server)
{
	int status;

	if (waitpid(server, &status, 0) < 0)
		err(EXIT_FAILURE, "can't wait for the server");
	if (WIFSIGNALED(status))
		errx(EXIT_FAILURE, "lost the server: %s", strsignal(WTERMSIG(status)));
	/* It has said why. */
	if (WEXITSTATUS(status) != EXIT_SUCCESS)
		exit(EXIT_FAILURE);
}

static void run_both(const struct settings *settings)
{
	char text[P2PRMA_HANDLE_TEXT_SIZE + 1] = "";
	const pid_t client = getpid();
	p2prma_handle handle;
	int channel[2];
	pid_t server;

	signal(SIGCHLD, SIG_DFL);
	if (pipe2(channel, O_CLOEXEC) || (server = fork()) < 0)
		err(EXIT_FAILURE, "can't start the server");
	if (server == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		if (getppid() == client)
			run_server(channel[1], false);
		exit(EXIT_SUCCESS);
	}
	close(channel[1]);
	if (read(channel[0], text, sizeof(text) - 1) <= 0)
		await_success(server);
	close(channel[0]);
	must(p2prma_handle_parse(text, &handle));
	/* Both can't listen on one port, and only the server's is ever chosen to suit a firewall. */
	unsetenv("P2PRMA_PORT");
	run_client(settings, &handle);
	await_success(server);
}

int main(int argc, char **argv)
{
	static struct settings settings;

	prepare_standard_streams();
	parse_command_line(argc, argv, &settings);
	if (settings.serve) {
		run_server(STDOUT_FILENO, isatty(STDOUT_FILENO));
	} else if (settings.connect) {
		const p2prma_handle server = handle_from(settings.connect);

		run_client(&settings, &server);
	} else {
		run_both(&settings);
	}
	return EXIT_SUCCESS;
}
