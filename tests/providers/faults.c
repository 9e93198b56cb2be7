/* SPDX-License-Identifier: BSD-3-Clause */
/* What a device and the connection manager may report on a real fabric. */
#include "harness.h"
#include "quirks.h"

static void expect_put(p2prma_queue *queue, struct target *target, const char *word)
{
	const char *path;

	check_ok(outcome(queue, p2prma_put(queue, target->remote, 0, word, 4)));
	target_expect(target, 0, word, 4);
	check_ok(p2prma_remote_connect(queue, target->remote, 0, &path));
	check_contains(path, "verbs");
}

Scenario(connecting, is_tried_again_after_a_slow_arp_a_path_timeout_and_a_stale_connection, 0)
{
	quirks.failing_steps = 1 << RDMA_CM_EVENT_ADDR_RESOLVED | 1 << RDMA_CM_EVENT_ROUTE_RESOLVED |
			       1 << RDMA_CM_EVENT_CONNECT_RESPONSE;
	expect_put(rig->queue, target_open(rig, 8, READ_WRITE), "once");
	check_eq(quirks.failing_steps, 0);
}

static void read_class(struct peer *self, void *class)
{
	*(unsigned *)class = quirks.traffic_class;
}

Standalone(connecting, takes_the_traffic_class_from_tos)
{
	struct peer *owner = peer_spawn(ASLEEP, "tos=106");
	p2prma_context *context = context_open("tos=106");
	unsigned owners = 0;

	expect_put(queue_open(context), target_open_in(owner, REGISTERED, 8, READ_WRITE, context), "fast");
	peer_call(owner, read_class, &owners);
	check_eq(quirks.traffic_class, 106);
	check_eq(owners, 106);
	check_ok(p2prma_context_close(context));
	check_error(p2prma_context_open("tos=256", &context), EINVAL);
}

Standalone(events, end_operations_with_their_cause_and_the_same_handles_work_again)
{
	struct peer *owner = peer_spawn(ASLEEP, nullptr);
	quirks.takes_injected_events = true;
	p2prma_context *context = context_open("log=off");
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);

	for (int fatal = 0; fatal < 2; fatal++) {
		expect_put(queue, target, "fine");
		peer_stop(owner);
		check_ok(p2prma_fetch_add(queue, target->remote, 0, 0, nullptr));
		quirks_inject_event(fatal ? IBV_EVENT_DEVICE_FATAL : IBV_EVENT_PORT_ERR);
		check_error(p2prma_flush(queue, PATIENCE_MS), ECONNRESET);
		check_contains(p2prma_last_error(), fatal ? "had a fatal error" : "port 1 of the RDMA device");
		peer_resume(owner);
	}
	expect_put(queue, target, "anew");
	check_ok(p2prma_context_close(context));
}

static void take_injected_events(void *unused)
{
	quirks.takes_injected_events = true;
}

static void fail_fatally(struct peer *self, void *unused)
{
	quirks_inject_event(IBV_EVENT_DEVICE_FATAL);
}

Standalone(events, at_the_owner_leave_its_old_and_new_handles_one_sided)
{
	struct peer *owner = peer_spawn_prepared(ASLEEP, "log=off", take_injected_events, nullptr);
	p2prma_context *context = context_open(nullptr);
	p2prma_queue *queue = queue_open(context);
	struct target *old = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);

	expect_put(queue, old, "fine");
	peer_call(owner, fail_fatally, &(int){});
	for (int64_t deadline = now_ms() + PATIENCE_MS; counter(context, "connections.made") < 2;) {
		outcome(queue, p2prma_put(queue, old->remote, 0, "lost", 4));
		check_le(now_ms(), deadline);
	}
	expect_put(queue, old, "kept");
	expect_put(queue, target_open_in(owner, REGISTERED, 8, READ_WRITE, context), "made");
	check_eq(peer_counter(owner, "requests.served"), 0);
	check_ok(target_release(old));
	check_ok(p2prma_context_close(context));
}
