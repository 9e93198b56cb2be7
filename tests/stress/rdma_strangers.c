/* SPDX-License-Identifier: BSD-3-Clause */
/* Connection requests without the secret, at the RDMA listener of an owner that the test started. */
#include "base/wire.h"
#include "stress.h"

#include <poll.h>
#include <rdma/rdma_cma.h>

/* As much of a true request as an owner needs. */
struct offer {
	struct hello hello;
	uint32_t ring_size, rest[4];
};

static enum rdma_cm_event_type next_event(struct rdma_event_channel *events)
{
	struct rdma_cm_event *event;

	check_eq(poll(&(struct pollfd){.fd = events->fd, .events = POLLIN}, 1, PATIENCE_MS), 1);
	check_ok(rdma_get_cm_event(events, &event));
	enum rdma_cm_event_type type = event->event;
	check_ok(rdma_ack_cm_event(event));
	return type;
}

/* Asks for a connection, with a queue pair that does not exist, and returns the answer. */
static enum rdma_cm_event_type request(const struct contact *contact, const void *bytes, size_t length)
{
	static struct rdma_event_channel *events;
	struct rdma_conn_param parameters = {.private_data = bytes, .private_data_len = length, .qp_num = 0xfffff};
	union socket_address there;
	struct address address;
	struct rdma_cm_id *id;

	check(events = events ?: rdma_create_event_channel());
	check(address_set_get(&contact->addresses, __builtin_ctz(contact->addresses.rdma), &address));
	address_to_socket(&address, contact->verbs_port, &there);
	check_ok(rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	check_ok(rdma_resolve_addr(id, NULL, &there.any, PATIENCE_MS));
	check_eq(next_event(events), RDMA_CM_EVENT_ADDR_RESOLVED);
	check_ok(rdma_resolve_route(id, PATIENCE_MS));
	check_eq(next_event(events), RDMA_CM_EVENT_ROUTE_RESOLVED);
	check_ok(rdma_connect(id, &parameters));
	enum rdma_cm_event_type answer = next_event(events);
	check_ok(rdma_destroy_id(id));
	return answer;
}

Standalone(rdma_strangers, get_no_queue_pair_while_peers_work)
{
	static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
	require_isolation();
	struct peer *owner = peer_spawn(ASLEEP, NULL);
	p2prma_context *context = context_open(NULL);
	p2prma_queue *queue = queue_open(context);
	struct target *target = target_open_in(owner, REGISTERED, 8, READ_WRITE, context);
	struct handle fields;

	check_ok(handle_decode(&target->handle, &fields));
	check_ok(p2prma_remote_connect(queue, target->remote, PATIENCE_MS, NULL));
	struct offer true_offer = {.ring_size = 4 * KIB};
	hello_prove(&true_offer.hello, &fields.contact.identity);
	struct footprint before = footprint_of(owner);
	check_eq(request(&fields.contact, NULL, 0), RDMA_CM_EVENT_REJECTED);
	check_eq(request(&fields.contact, http, strlen(http)), RDMA_CM_EVENT_REJECTED);
	check_eq(request(&fields.contact, &true_offer, sizeof(true_offer.hello) / 2), RDMA_CM_EVENT_REJECTED);
	for (size_t i = 0; i < scaled(1000); i++) {
		struct offer offer = true_offer;

		if (i % 4 == 3)
			fill_pattern(&offer, sizeof(offer), i);
		else
			((unsigned char *)&offer)[(i - i / 4) % offsetof(struct hello, origin)] ^= 1 << i % 8;
		check_eq(request(&fields.contact, &offer, sizeof(offer)), RDMA_CM_EVENT_REJECTED);
		check_ok(outcome(queue, p2prma_put_signal(queue, target->remote, 0, &i, sizeof(i), 1)));
	}
	check_eq(target_signal(target), scaled(1000));
	check_eq(peer_counter(owner, "connections.accepted"), 1);

	/* The secret is all that they lacked. One who has it and then leaves half-way costs nothing for long, either.
	 */
	check_eq(request(&fields.contact, &true_offer, sizeof(true_offer)), RDMA_CM_EVENT_CONNECT_RESPONSE);
	check_eq(request(&fields.contact, &true_offer, sizeof(true_offer.hello)), RDMA_CM_EVENT_REJECTED);
	await_footprint(owner, before, .resident = MIB, .heap = 24 * KIB);
	check_ok(p2prma_context_close(context));
}
