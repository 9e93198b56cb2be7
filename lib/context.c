/* SPDX-License-Identifier: BSD-3-Clause */
/* Assembles a context, takes it apart, and keeps it safe across fork. */
#include "context.h"

#include "origin/queue.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/single_threaded.h>
#include <uuid.h>

static const struct path_ops *const all_paths[PATH_COUNT] = {&shm_ops, &verbs_ops, &tcp_ops};

static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, p2prma_context) contexts;

static void before_fork(void)
{
	p2prma_context *context;
	pthread_mutex_lock(&contexts_lock);
	LIST_FOREACH(context, &contexts, in_process) {
		if (context->host.inherited)
			continue;
		pthread_mutex_lock(&context->owner.lock);
		pthread_mutex_lock(&context->origin.lock);
		shares_before_fork(&context->owner.shares);
	}
	descriptors_before_fork();
}

static void after_fork(bool in_child)
{
	p2prma_context *context;
	p2prma_queue *queue;
	descriptors_after_fork(in_child);
	if (in_child)
		gpu_after_fork();
	LIST_FOREACH(context, &contexts, in_process) {
		if (context->host.inherited)
			continue;
		shares_after_fork(&context->owner.shares, in_child);
		if (in_child) {
			context->host.inherited = true;
			context->owner.store.nonce = 0;
			LIST_FOREACH(queue, &context->origin.queues, in_origin)
				queue_make_inert(queue);
		}
		pthread_mutex_unlock(&context->origin.lock);
		pthread_mutex_unlock(&context->owner.lock);
	}
	pthread_mutex_unlock(&contexts_lock);
}

static void after_fork_in_parent(void)
{
	after_fork(false);
}

static void after_fork_in_child(void)
{
	after_fork(true);
}

static void watch_forks(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static int adopt(struct host *host, struct channel *channel)
{
	return session_open(&container_of(host, p2prma_context, host)->owner, channel);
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
		host->contact.paths |= 1U << id;
		host->pinning = all_paths[id]->pin_open ? host->paths[id] : host->pinning;
		return 0;
	}
	snprintf(context->unavailable[id], sizeof(*context->unavailable), "%s", last_cause());
	if (status == -EMFILE || status == -ENFILE || status == -ENOMEM || status == -EADDRINUSE)
		return status;
	bool expected = (status == -ENODEV && !host->options.paths_chosen) || host->options.paths == 1U << id;
	host_log(host, expected ? LOG_INFO : LOG_WARN, "%s is unavailable: %s", path_names[id], last_cause());
	return 0;
}

static int open_paths(p2prma_context *context)
{
	char reasons[ERROR_TEXT_SIZE] = "";
	struct text text = {reasons, sizeof(reasons), 0};
	for (enum path_id id = 0; id < PATH_COUNT; id++) {
		int status = open_path(context, id);
		if (status)
			return status;
		if (context->host.options.paths >> id & 1)
			text_add(&text, "; %s: %s", path_names[id], context->unavailable[id]);
	}
	return context->host.contact.paths ? 0 : fault(ENODEV, "no path is available%s", reasons);
}

static void fill_in_contact(struct host *host)
{
	struct contact *contact = &host->contact;
	const struct local_address *picked[CONTACT_ADDRESSES];
	if (!host->paths[PATH_TCP] && !host->paths[PATH_VERBS])
		return;
	contact->address_count = (uint8_t)addresses_pick(&host->addresses, picked, CONTACT_ADDRESSES);
	for (unsigned i = 0; i < contact->address_count; i++) {
		contact->addresses[i] = picked[i]->address;
		contact->rdma_addresses |= picked[i]->rdma << i;
	}
	if (!contact->address_count)
		contact->addresses[contact->address_count++] = address_loopback(true);
	contact->bound = host->options.interface[0] != '\0';
	contact->tcp_port = host->paths[PATH_TCP] ? (uint16_t)host->paths[PATH_TCP]->port : 0;
	contact->verbs_port = host->paths[PATH_VERBS] ? (uint16_t)host->paths[PATH_VERBS]->port : 0;
}

static int assemble(p2prma_context *context, const char *options)
{
	struct host *host = &context->host;
	struct identity *identity = &host->contact.identity;
	int status = options_read(options, &host->options) ?: addresses_list(host->options.interface, &host->addresses);
	if (status)
		return status;
	uuid_generate_random(identity->uuid);
	if (getrandom(identity->secret, sizeof(identity->secret), 0) != sizeof(identity->secret))
		return system_fault("draw random bytes");
	host->adopt = adopt;
	host->disown = session_disown;
	origin_open(&context->origin, host);
	status = loop_open(&host->loop) ?: owner_open(&context->owner, host);
	if (status)
		return status;
	struct store *store = &context->owner.store;
	host->store_fd = store->shareable ? store->fd : -1;
	status = open_paths(context);
	if (status)
		return status;
	fill_in_contact(host);
	/* Free now. Once there is a second thread it takes milliseconds, and is left to the first connection. */
	if (__libc_single_threaded)
		hazards_enable();
	return loop_start(&host->loop, &store->header->polling, store->shareable ? &store->header->life : NULL);
}

static void dismantle(p2prma_context *context)
{
	struct host *host = &context->host;
	loop_stop(&host->loop);
	sessions_close(&context->owner);
	for (enum path_id id = 0; id < PATH_COUNT; id++)
		if (host->paths[id])
			all_paths[id]->close(host->paths[id]);
	if (context->owner.host)
		owner_close(&context->owner);
	loop_close(&host->loop);
	free(host->addresses.list);
	free(context);
}

int p2prma_context_open(const char *options, p2prma_context **opened)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	if (!opened)
		return fail(EINVAL, "the place for the context is NULL");
	pthread_once(&once, watch_forks);
	p2prma_context *context = aligned_alloc(_Alignof(p2prma_context), sizeof(*context));
	if (!context)
		return fail(ENOMEM, "out of memory");
	*context = (p2prma_context){.host.loop = {.epoll_fd = -1, .timer_fd = -1}};
	int status = surface(assemble(context, options));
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

/* Keeps the first failure, and its sentence. */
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
	struct failure first = {0};
	while (!LIST_EMPTY(&context->origin.queues))
		keep_first(&first, p2prma_queue_close(LIST_FIRST(&context->origin.queues)));
	origin_close(&context->origin);
	keep_first(&first, owner_release_regions(&context->owner));
	pthread_mutex_lock(&contexts_lock);
	LIST_REMOVE(context, in_process);
	pthread_mutex_unlock(&contexts_lock);
	dismantle(context);
	return first.status ? fail(-first.status, "%s", first.text) : 0;
}

int p2prma_progress(p2prma_context *context)
{
	int status = check_call(context, &context->host);
	if (!status)
		loop_poll(&context->host.loop);
	return status;
}

const char *p2prma_version(void)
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
	const struct host *host = &context->host;
	struct text text = {bytes, size, 0};
	for (enum path_id id = 0; id < PATH_COUNT; id++) {
		text_add(&text, "%s: %s", path_names[id], host->paths[id] ? "available: " : "unavailable: ");
		if (host->paths[id])
			all_paths[id]->describe(host->paths[id], &text);
		text_add(&text, "%s\n", context->unavailable[id]);
	}
	for (size_t i = 0; i < host->addresses.count; i++) {
		const struct local_address *local = &host->addresses.list[i];
		char address[INET6_ADDRSTRLEN];
		bool in_handles = memmem(host->contact.addresses, host->contact.address_count * sizeof(struct address),
					 &local->address, sizeof(struct address));
		text_add(&text, "interface: %s %s%s%s\n", local->interface, address_format(&local->address, address),
			 local->rdma ? ", RDMA" : "", in_handles ? ", in handles" : "");
	}
	text_add(&text, "CUDA: %s\n", gpu_support);
	describe_limits(&text);
	text_add(&text, "timeout: %u s\n", host->options.timeout);
	return (int)text.length;
}

int p2prma_context_counters(p2prma_context *context, p2prma_counter *counters, size_t max)
{
	int status = check_call(context && (counters || !max), &context->host);
	if (status)
		return status;
	struct counters sum = {0};
	p2prma_queue *queue;
	pthread_mutex_lock(&context->origin.lock);
	counters_merge(&sum, &context->origin.closed_queues);
	LIST_FOREACH(queue, &context->origin.queues, in_origin)
		queue_add_counters(queue, &sum);
	pthread_mutex_unlock(&context->origin.lock);
	counters_merge(&sum, &context->owner.counters);
	return counters_list(&sum, counters, max);
}
