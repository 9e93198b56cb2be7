/* SPDX-License-Identifier: BSD-3-Clause */
/* When connections are made, which path they take, and what the counters say about it. */
#include "harness.h"

#include <sched.h>

static void expect_path(p2prma_queue *queue, p2prma_remote *remote, const char *expected)
{
	const char *path;

	check_ok(p2prma_remote_connect(queue, remote, PATIENCE_MS, &path));
	check_contains(path, expected);
}

Scenario(connections, are_made_at_first_use_and_once, BOTH_MEMORIES)
{
	size_t descriptors = open_descriptors();
	struct target *first = target_open(rig, 8, READ_WRITE), *second = target_open(rig, 8, READ_WRITE);

	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_eq(open_descriptors(), descriptors);
	check_eq(counter(rig->context, "connections.made"), 0);
	check_eq(peer_counter(rig->owner, "connections.accepted"), 0);

	check_ok(outcome(rig->queue, p2prma_put(rig->queue, first->remote, 0, "x", 1)));
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, second->remote, 0, "x", 1)));
	expect_path(rig->queue, second->remote, test_path());
	check_eq(counter(rig->context, "connections.made"), 1);
	check_eq(peer_counter(rig->owner, "connections.accepted"), 1);
}

Scenario(connections, can_be_made_ahead_and_wait_for_a_stopped_owner, 0)
{
	struct target *target = target_open(rig, 8, READ_WRITE);

	peer_stop(rig->owner);
	p2prma_remote *remote = remote_import(rig->context, &target->handle);
	check_error(p2prma_remote_connect(rig->queue, remote, 20, NULL), ETIMEDOUT);
	check_ok(p2prma_put(rig->queue, remote, 0, "x", 1));
	check_error(p2prma_flush(rig->queue, 0), ETIMEDOUT);
	check_error(p2prma_flush(rig->queue, 20), ETIMEDOUT);
	peer_resume(rig->owner);
	check_ok(p2prma_remote_connect(rig->queue, remote, -1, NULL));
	check_ok(p2prma_flush(rig->queue, -1));
	target_expect(target, 0, "x", 1);
	check_eq(counter(rig->context, "connections.made"), 1);
}

static void give_way_to_all(void *unused)
{
	check_ok(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){}));
}

/* On one CPU, the origin runs as soon as the owner's answer wakes it. */
Standalone(connections, work_though_the_owner_is_preempted_while_it_accepts)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	check_ok(sched_setaffinity(0, sizeof(cpus), &cpus));
	struct peer *owner = peer_spawn_prepared(ASLEEP, "", give_way_to_all, nullptr);
	p2prma_context *context = context_open("");
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);

	for (uint64_t round = 1, seen; round <= 5; round++) {
		check_ok(p2prma_get_signal(queue, target->remote, 0, &seen, sizeof(seen), 1));
		check_ok(p2prma_flush(queue, PATIENCE_MS));
		check_ok(p2prma_disconnect(queue, target->remote));
	}
	check_eq(target_signal(target), 5);
	check_ok(p2prma_context_close(context));
}

Scenario(connections, an_owner_that_has_closed_is_not_found, 0)
{
	struct target *target = target_open(rig, 8, READ_WRITE);

	peer_quit(rig->owner);
	check_error(p2prma_remote_connect(rig->queue, target->remote, PATIENCE_MS, NULL), EHOSTUNREACH);
	check_error(outcome(rig->queue, p2prma_put(rig->queue, target->remote, 0, "x", 1)), EHOSTUNREACH);
	check(counter(rig->context, "errors") > 0);
}

Standalone(connections, take_the_best_path_that_both_have)
{
	const char *all = on_path("verbs") ? "paths=tcp,verbs,shm" : "paths=tcp,shm interface=lo";
	const char *no_shm = on_path("verbs") ? "paths=tcp,verbs" : "paths=tcp interface=lo";
	const char *far = on_path("verbs") ? "verbs" : "tcp";
	const struct {
		const char *owner, *origin, *path;
	} cases[] = {{NULL, all, test_path()},
		     {all, all, "shm"},
		     {no_shm, all, far},
		     {all, no_shm, far},
		     {"paths=shm", no_shm, NULL}};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		struct peer *owner = peer_spawn(ASLEEP, cases[i].owner);
		p2prma_context *context = context_open(cases[i].origin);
		struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);

		if (cases[i].path)
			expect_path(queue_open(context), target->remote, cases[i].path);
		else
			check_error(p2prma_remote_connect(queue_open(context), target->remote, PATIENCE_MS, NULL),
				    EHOSTUNREACH);
		check_ok(p2prma_context_close(context));
	}
}

static void forward_as_text(struct peer *self, void *argument)
{
	struct target *route = argument;
	char text[P2PRMA_HANDLE_TEXT_SIZE];

	check_ok(p2prma_handle_format(&route[0].handle, text, sizeof(text)));
	check_ok(perform(self->queue, (p2prma_op){.action = P2PRMA_PUT,
						  .remote = remote_import(self->context, &route[1].handle),
						  .count = strlen(text),
						  .local = text,
						  .signal_add = 1}));
}

Scenario(connections, a_forwarded_handle_works_after_the_forwarder_has_gone, BOTH_MEMORIES)
{
	struct peer *forwarder = peer_spawn(ASLEEP, NULL);
	struct target route[] = {*target_open_in(rig->owner, rig->memory, 8, READ_WRITE, NULL),
				 {.memory = REGISTERED, .length = P2PRMA_HANDLE_TEXT_SIZE, .rights = P2PRMA_WRITE}};
	p2prma_handle handle;

	target_create(rig->context, &route[1]);
	peer_call(forwarder, forward_as_text, &route);
	peer_quit(forwarder);
	check_ok(p2prma_signal_wait(route[1].region, 1, PATIENCE_MS));
	check_ok(p2prma_handle_parse((char *)route[1].data, &handle));
	check_ok(outcome(rig->queue, p2prma_put(rig->queue, remote_import(rig->context, &handle), 0, "relayed", 8)));
	target_expect(&route[0], 0, "relayed", 8);
}

/* The sum of the counters whose names have that start and end. */
static uint64_t total(p2prma_context *context, const char *start, const char *end)
{
	int count = p2prma_context_counters(context, NULL, 0);
	p2prma_counter *counters = scratch(count * sizeof(*counters));
	uint64_t sum = 0;

	check_eq(p2prma_context_counters(context, counters, count), count);
	for (int i = 0; i < count; i++)
		if (!strncmp(counters[i].name, start, strlen(start)) &&
		    !strcmp(strrchr(counters[i].name, '.') ?: "", end))
			sum += counters[i].value;
	return sum;
}

Scenario(connections, counters_add_up_by_path_and_route, BOTH_MEMORIES | ANY_OWNER)
{
	size_t large = 200000;
	struct target *target = target_open(rig, large, READ_WRITE);
	void *local = scratch(large);

	expect_path(rig->queue, target->remote, test_path());
	check_eq(total(rig->context, "", ".operations"), 0);
	for (int i = 0; i < 10; i++)
		check_ok(p2prma_put(rig->queue, target->remote, 0, local, 8));
	check_ok(p2prma_flush(rig->queue, PATIENCE_MS));
	check_ok(p2prma_get(rig->queue, target->remote, 0, local, large));
	/* The counts outlast the queue. */
	check_ok(p2prma_queue_close(rig->queue));
	check_eq(total(rig->context, test_path(), ".operations"), 11);
	check_eq(total(rig->context, "", ".operations"), 11);
	check_eq(total(rig->context, test_path(), ".bytes"), 80 + large);
	check_eq(counter(rig->context, "errors"), 0);
	if (on_path("shm"))
		check_eq(counter(rig->context, "shm.mapped.bytes"), rig->memory == ALLOCATED ? 80 + large : 0);
	if (on_path("tcp"))
		check(peer_counter(rig->owner, "requests.served") > 0);
}

static unsigned port_in_handles(p2prma_context *context, struct target *target)
{
	char text[1024], label[16];

	target_create(context, target);
	check(p2prma_handle_describe(&target->handle, text, sizeof(text)) > 0);
	snprintf(label, sizeof(label), "%s port: ", test_path());
	check_contains(text, label);
	return strtoul(strstr(text, label) + strlen(label), NULL, 10);
}

StandaloneIf(connections, reach_each_owner_of_a_range_of_ports, !on_path("shm"))
{
	require_isolation();
	p2prma_context *contexts[] = {context_open("port=7471-7472"), context_open("port=7471-7472")};

	for (size_t i = 0; i < COUNT_OF(contexts); i++) {
		struct target mine = {.memory = REGISTERED, .length = 8, .rights = READ_WRITE};

		check_eq(port_in_handles(contexts[i], &mine), 7471 + i);
		expect_path(queue_open(contexts[!i]), remote_import(contexts[!i], &mine.handle), test_path());
	}
	for (size_t i = 0; i < COUNT_OF(contexts); i++)
		check_ok(p2prma_context_close(contexts[i]));
}
