/* SPDX-License-Identifier: BSD-3-Clause */
/* Assembles a context, takes it apart, and keeps it safe across fork. */
#include "context.h"

#include "origin/queue.h"
#include "owner/session.h"
#include "path/network.h"
#include "progress/wait.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

static const struct path_ops *const all_paths[PATH_COUNT] = {&shm_ops, &verbs_ops, &tcp_ops};

static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, p2prma_context) contexts;

static void before_fork()
{
	defer_cancellation();
	p2prma_context *context;
	pthread_mutex_lock(&contexts_lock);
	LIST_FOREACH(context, &contexts, in_process) {
		if (context->host.inherited)
			continue;
		owner_before_fork(&context->owner);
		pthread_mutex_lock(&context->origin.lock);
	}
	descriptors_before_fork();
}

static void after_fork(bool in_child)
{
	defer_cancellation();
	p2prma_context *context;
	p2prma_queue *queue;
	descriptors_after_fork(in_child);
	if (in_child)
		gpu_after_fork();
	LIST_FOREACH(context, &contexts, in_process) {
		if (context->host.inherited)
			continue;
		if (in_child) {
			context->host.inherited = true;
			LIST_FOREACH(queue, &context->origin.queues, in_origin)
				queue_make_inert(queue);
		}
		pthread_mutex_unlock(&context->origin.lock);
		owner_after_fork(&context->owner, in_child);
	}
	pthread_mutex_unlock(&contexts_lock);
}

static void after_fork_in_parent()
{
	after_fork(false);
}

static void after_fork_in_child()
{
	after_fork(true);
}

static void watch_forks()
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static int adopt(struct host *host, struct channel *channel)
{
	return session_open(&container_of(host, p2prma_context, host)->owner, channel);
}

static bool greet(struct host *host, const struct hello *hello)
{
	sessions_end_earlier(&container_of(host, p2prma_context, host)->owner, hello);
	return !hello->farewell;
}

/* A path that the host lacks is passed over. One that is there but fails is worth a warning, or an error. */
static int open_path(p2prma_context *context, enum path_id id)
{
	struct host *host = &context->host;
	if (!(host->options.paths >> id & 1)) {
		snprintf(context->unavailable[id], sizeof(*context->unavailable), "the paths option leaves it out");
		return 0;
	}
	int status = all_paths[id]->open(host, &host->paths[id]);
	if (!status) {
		host->pinning = all_paths[id]->pin_open ? host->paths[id] : host->pinning;
		return 0;
	}
	snprintf(context->unavailable[id], sizeof(*context->unavailable), "%s", last_cause());
	if (is_shortage(status) || status == -EADDRINUSE)
		return status;
	bool expected = (status == -ENODEV && !host->options.paths_chosen) || host->options.paths == 1U << id;
	host_log(host, expected ? LOG_INFO : LOG_WARN, "%s is unavailable: %s", path_names[id], last_cause());
	return 0;
}

static int open_paths(p2prma_context *context)
{
	char reasons[ERROR_TEXT_SIZE] = "";
	struct text text = {reasons, sizeof(reasons), 0};
	bool any = false;
	for (enum path_id id = 0; id < PATH_COUNT; id++) {
		int status = open_path(context, id);
		if (status)
			return status;
		any = any || context->host.paths[id];
		if (context->host.options.paths >> id & 1)
			text_add(&text, "; %s: %s", path_names[id], context->unavailable[id]);
	}
	return any ? 0 : fault(ENODEV, "no path is available%s", reasons);
}

static int assemble(p2prma_context *context, const char *options)
{
	struct host *host = &context->host;
	struct identity *identity = &host->identity;
	int status = options_read(options, &host->options) ?: network_open(host);
	if (status)
		return status;
	if (TEMP_FAILURE_RETRY(getrandom(identity, sizeof(*identity), 0)) != sizeof(*identity))
		return system_fault("draw random bytes");
	identity->uuid[6] = (identity->uuid[6] & 0x0f) | 0x40; /* RFC 9562's version 4, and its variant. */
	identity->uuid[8] = (identity->uuid[8] & 0x3f) | 0x80;
	host->greet = greet;
	host->adopt = adopt;
	status = loop_open(&host->loop) ?: origin_open(&context->origin, host) ?: owner_open(&context->owner, host);
	if (status)
		return status;
	struct store *store = &context->owner.store;
	host->store_fd = store->shareable ? store->fd : -1;
	status = open_paths(context) ?: network_start(host);
	if (status)
		return status;
	host->loop.advertised = &store->header->polling;
	return service_start(&context->service, &host->loop, store->shareable ? &store->header->life : nullptr,
			     &host->options);
}

static void dismantle(p2prma_context *context)
{
	struct host *host = &context->host;
	service_stop(&context->service);
	if (context->origin.host)
		origin_close(&context->origin);
	sessions_close(&context->owner);
	for (enum path_id id = 0; id < PATH_COUNT; id++)
		if (host->paths[id])
			all_paths[id]->close(host->paths[id]);
	if (context->owner.host)
		owner_close(&context->owner);
	network_close(host);
	loop_close(&host->loop);
	free(context);
}

int p2prma_context_open(const char *options, p2prma_context **opened)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	if (!opened)
		return fail(EINVAL, "the place for the context is NULL");
	defer_cancellation();
	pthread_once(&once, watch_forks);
	p2prma_context *context = aligned_alloc(alignof(p2prma_context), sizeof(*context));
	if (!context)
		return fail(ENOMEM, "out of memory");
	*context = (p2prma_context){.host.loop = {.epoll_fd = -1, .timer_fd = -1}, .host.network.netlink_fd = -1};
	int status = surface(above_stdio(assemble(context, options)));
	if (status) {
		dismantle(context);
		return status;
	}
	pthread_mutex_lock(&contexts_lock);
	LIST_INSERT_HEAD(&contexts, context, in_process);
	pthread_mutex_unlock(&contexts_lock);
	*opened = context;
	return 0;
}

struct failure {
	int status;
	char text[ERROR_TEXT_SIZE];
};

/* Keeps the first failure, and its message. */
static void keep_first(struct failure *first, int status)
{
	if (!status || first->status)
		return;
	first->status = status;
	snprintf(first->text, sizeof(first->text), "%s", p2prma_last_error());
}

int p2prma_context_close(p2prma_context *context)
{
	if (!context || context->host.inherited)
		return 0;
	defer_cancellation();
	struct failure first = {};
	while (!LIST_EMPTY(&context->origin.queues))
		keep_first(&first, p2prma_queue_close(LIST_FIRST(&context->origin.queues)));
	keep_first(&first, owner_release_regions(&context->owner));
	pthread_mutex_lock(&contexts_lock);
	LIST_REMOVE(context, in_process);
	pthread_mutex_unlock(&contexts_lock);
	dismantle(context);
	return first.status ? fail(-first.status, "%s", first.text) : 0;
}

uint64_t p2prma_context_id(const p2prma_context *context)
{
	return context ? identity_number(&context->host.identity) : 0;
}

int p2prma_progress(p2prma_context *context)
{
	int status = check_call(context, &context->host);
	if (!status)
		loop_progress(&context->host.loop);
	return status;
}

const char *p2prma_version()
{
	return P2PRMA_VERSION;
}

static void describe_limits(struct text *text)
{
	struct rlimit memlock;
	if (getrlimit(RLIMIT_MEMLOCK, &memlock) || memlock.rlim_cur == RLIM_INFINITY)
		text_add(text, "memlock: unlimited\n");
	else
		text_add(text, "memlock: %zu KiB; on verbs, what can't be pinned is slower, so raise it (ulimit -l)\n",
			 (size_t)memlock.rlim_cur / KIB);
	FILE *file = fopen("/proc/sys/kernel/yama/ptrace_scope", "re");
	int scope = file ? fgetc(file) : '0';
	if (file)
		fclose(file);
	if (scope == '0')
		text_add(text, "Yama: no restriction\n");
	else
		text_add(text,
			 "Yama: ptrace_scope %c; on shm, owners must copy for their registered regions, so prefer "
			 "allocated ones or P2PRMA_SHARE_PAGES\n",
			 scope);
}

int p2prma_context_describe(p2prma_context *context, char *bytes, size_t size)
{
	int status = check_call(context && (bytes || !size), &context->host);
	if (status)
		return status;
	struct host *host = &context->host;
	defer_cancellation();
	struct text text = {bytes, size, 0};
	for (enum path_id id = 0; id < PATH_COUNT; id++) {
		text_add(&text, "%s: %s", path_names[id], host->paths[id] ? "available: " : "unavailable: ");
		if (host->paths[id])
			all_paths[id]->describe(host->paths[id], &text);
		text_add(&text, "%s\n", context->unavailable[id]);
	}
	network_describe(host, &text);
	text_add(&text, "CUDA: %s\n", gpu_support);
	above_stdio(describe_limits(&text));
	text_add(&text, "timeout: %u s\n", host->options.timeout);
	return (int)text.length;
}

int p2prma_context_counters(p2prma_context *context, p2prma_counter *counters, size_t max)
{
	int status = check_call(context && (counters || !max), &context->host);
	if (status)
		return status;
	struct counters sum = {};
	p2prma_queue *queue;
	pthread_mutex_lock(&context->origin.lock);
	counters_merge(&sum, &context->origin.closed_links);
	LIST_FOREACH(queue, &context->origin.queues, in_origin)
		queue_add_counters(queue, &sum);
	pthread_mutex_unlock(&context->origin.lock);
	sessions_add_counters(&context->owner, &sum);
	return counters_list(&sum, counters, max);
}
