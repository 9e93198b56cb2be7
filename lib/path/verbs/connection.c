/* SPDX-License-Identifier: BSD-3-Clause */
/* The parts of a connection that both ends make, hand to their channel and free. */
#include "path/verbs/connection.h"

#include "base/descriptor.h"

#include <search.h>
#include <stdlib.h>

int id_create(struct verbs_path *path, void *context, enum rdma_port_space space, struct rdma_cm_id **id)
{
	unsigned tos = path->path.host->options.tos;
	if (rdma_create_id(path->events, id, context, space) ||
	    (tos != NO_TOS && rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){(uint8_t)tos}, 1)))
		return system_fault("make an RDMA connection");
	return 0;
}

bool port_is_down(const struct rdma_cm_id *id)
{
	struct ibv_port_attr port;
	return id->verbs && !ibv_query_port(id->verbs, id->port_num, &port) && port.state != IBV_PORT_ACTIVE;
}

/* Destroying an id tells the peer once. While the port is down that would be lost, so the id is parked until it is up.
 */
void id_destroy(struct verbs_path *path, struct rdma_cm_id **id)
{
	struct parked_id *parked = *id && port_is_down(*id) ? malloc(sizeof(*parked)) : nullptr;
	if (parked) {
		*parked = (struct parked_id){*id, path->parked};
		path->parked = parked;
		(*id)->context = nullptr;
	} else if (*id) {
		rdma_destroy_id(*id);
	}
	*id = nullptr;
}

void parked_ids_destroy(struct verbs_path *path, bool all)
{
	for (struct parked_id **place = &path->parked, *parked; (parked = *place);) {
		if (!all && port_is_down(parked->id)) {
			place = &parked->next;
			continue;
		}
		rdma_destroy_id(parked->id);
		*place = parked->next;
		free(parked);
	}
}

struct verbs_channel *connection_open(struct verbs_path *path, bool owner)
{
	struct verbs_channel *verbs = malloc(sizeof(*verbs));
	if (!verbs)
		return nullptr;
	*verbs = (struct verbs_channel){
		.channel = {.ops = &verbs_ops, .host = path->path.host, .grant.store_fd = -1},
		.path = path,
		.owner = owner,
		.doorbells_agreed = true, /* Most owners wait for their first signals. */
		.wants_doorbells = owner,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.connection.probe_fd = -1,
	};
	verbs->staged = verbs->posted = verbs->finished = FIRST_WORK;
	verbs->signal_end = verbs->signal_told = verbs->peer_signal_end = FIRST_WORK;
	verbs->updates_sent = verbs->updates_acknowledged = verbs->updates_taken = verbs->updates_told = FIRST_UPDATE;
	verbs->updates_received = verbs->updates_freed = verbs->first_arrival = FIRST_UPDATE;
	return verbs;
}

void connection_set_step(struct verbs_channel *verbs, enum connect_step step)
{
	if (verbs->connection.step == SETTLED && step != SETTLED)
		LIST_INSERT_HEAD(&verbs->path->connecting, verbs, connection.in_connecting);
	if (verbs->connection.step != SETTLED && step == SETTLED)
		LIST_REMOVE(verbs, connection.in_connecting);
	verbs->connection.step = step;
}

void connection_end_probe(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	if (connection->probe_fd >= 0)
		loop_unwatch(&verbs->channel.host->loop, connection->probe_fd);
	descriptor_close(connection->probe_fd);
	connection->probe_fd = -1;
	id_destroy(verbs->path, &connection->probe_id);
}

void connection_end_attempt(struct verbs_channel *verbs)
{
	connection_end_probe(verbs);
	queue_pair_close(verbs, verbs->connection.building);
	verbs->connection.building = nullptr;
	id_destroy(verbs->path, &verbs->connection.id);
}

int compare_tokens(const void *left, const void *right)
{
	uint64_t one = *(const uint64_t *)left, other = *(const uint64_t *)right;
	return (one > other) - (one < other);
}

void connection_enlist(struct verbs_channel *verbs)
{
	LIST_INSERT_HEAD(&verbs->path->channels, verbs, connection.in_path);
	verbs->connection.started = true;
}

void connection_free(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	connection_end_attempt(verbs);
	id_destroy(verbs->path, &connection->old_id);
	connection_set_step(verbs, SETTLED);
	if (connection->started)
		LIST_REMOVE(verbs, connection.in_path);
	if (verbs->owner)
		tdelete(&connection->token, &verbs->path->accepted, compare_tokens);
	if (verbs->device) {
		channel_free_resources(verbs);
		verbs->device->channels--;
		reserve_fill(verbs->path);
	}
	free(verbs);
}

bool connection_stop_newest(struct verbs_channel *verbs)
{
	pthread_mutex_lock(&verbs->lock);
	bool open = !verbs->closed && !verbs->end_status;
	if (open && verbs->newest)
		queue_pair_stop(verbs, verbs->newest);
	pthread_mutex_unlock(&verbs->lock);
	return open;
}

void connection_hand_over(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	pthread_mutex_lock(&verbs->lock);
	struct queue_pair *unused = verbs->closed			     ? connection->building
				    : verbs->newest && !verbs->newest->taken ? verbs->newest
									     : nullptr;
	if (!verbs->closed)
		verbs->newest = connection->building;
	atomic_store(&verbs->has_news, true); /* Pairs with work_reap. */
	pthread_mutex_unlock(&verbs->lock);
	connection->building = nullptr;
	connection->resuming = false;
	connection_set_step(verbs, SETTLED);
	channel_wake(verbs, false);
	queue_pair_close(verbs, unused);
	connection_end_probe(verbs);
	id_destroy(verbs->path, &connection->old_id);
}

int connection_take_device(struct verbs_channel *verbs, struct rdma_cm_id *id)
{
	struct device *device;
	int status = device_get(verbs->path, id->verbs->device, &device);
	if (status || verbs->device)
		return status ?: device == verbs->device ? 0 : fault(ENETDOWN, "its address has left its RDMA device");
	verbs->device = device;
	verbs->connection.port = id->port_num;
	device->channels++;
	return 0;
}

int connection_take_ring(struct verbs_channel *verbs, struct ring_offer ring)
{
	verbs->peer_ring = ring;
	return ring.size < RING_SIZE_MIN || !powerof2(ring.size) ? protocol_fault("an impossible ring") : 0;
}

struct ring_offer connection_own_ring(const struct verbs_channel *verbs)
{
	return (struct ring_offer){(uint32_t)verbs->ring_size, verbs->inbound.mr->rkey, verbs->inbound.address};
}

/* An owner reads only on iWARP, to confirm its replies. */
struct rdma_conn_param connection_parameters(const struct verbs_channel *verbs, const void *data, uint8_t size)
{
	uint8_t reads = (uint8_t)verbs->device->reads;
	return (struct rdma_conn_param){
		.private_data = data,
		.private_data_len = size,
		.responder_resources = verbs->owner || verbs->device->iwarp ? reads : 0,
		.initiator_depth = !verbs->owner || verbs->device->iwarp ? reads : 0,
		.retry_count = RETRIES,
		.rnr_retry_count = 7,
		.srq = verbs->device->has_srq,
		.qp_num = verbs->connection.building->qp->qp_num,
	};
}

/* Only the owner's refusal ends a channel that resumes. An address or a route may come back. */
void connection_settle(struct verbs_channel *verbs, int status)
{
	if (!status)
		return;
	bool again = status == -EAGAIN || (verbs->connection.resuming && status != -ECONNRESET);
	if (!again)
		channel_end(verbs, status);
	connection_end_attempt(verbs);
	connection_set_step(verbs, !again ? SETTLED : verbs->owner ? AWAITING : PAUSING);
}
