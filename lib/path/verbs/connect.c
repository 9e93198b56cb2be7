/* SPDX-License-Identifier: BSD-3-Clause */
/* Channels ask here for their connections, and the service thread takes those requests and rdma_cm's events. */
#include "path/network.h"
#include "path/verbs/connection.h"

#include <sys/timerfd.h>

/* The channel then halts, as if a completion had told it. */
static void mark_failed(struct verbs_channel *verbs)
{
	pthread_mutex_lock(&verbs->lock);
	if (verbs->newest)
		atomic_compare_exchange_strong(&verbs->newest->failure, &(enum ibv_wc_status){}, IBV_WC_WR_FLUSH_ERR);
	pthread_mutex_unlock(&verbs->lock);
	channel_wake(verbs, false);
}

static void take_event(struct verbs_channel *verbs, const struct cm_event *event)
{
	struct connection *connection = &verbs->connection;
	enum rdma_cm_event_type type = event->type;
	if (type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
		channel_end(verbs, fault(ENETDOWN, "its RDMA device was removed"));
		id_destroy(verbs->path, &connection->old_id);
		return connection_end_attempt(verbs);
	}
	if (event->id == connection->probe_id)
		return call_take_probe_event(verbs, event);
	if (event->id != connection->id || connection->has_ended || type == RDMA_CM_EVENT_ADDR_CHANGE ||
	    type == RDMA_CM_EVENT_TIMEWAIT_EXIT)
		return;
	if (!verbs->owner && connection->step != SETTLED)
		connection_settle(verbs, call_take_event(verbs, event));
	else if (type == RDMA_CM_EVENT_ESTABLISHED && connection->building) /* Its replies can't go before. */
		connection_hand_over(verbs);
	else if (type == RDMA_CM_EVENT_ESTABLISHED)
		return;
	else if (type == RDMA_CM_EVENT_DISCONNECTED && !verbs->device->iwarp)
		channel_end(verbs, fault(ECONNRESET, "its process has ended, or closed the connection"));
	else if (type == RDMA_CM_EVENT_REJECTED && !connection->attempts)
		channel_end(verbs, fault(ECONNRESET, "it gave up connecting"));
	else
		mark_failed(verbs);
}

static void read_event(struct verbs_path *path)
{
	struct rdma_cm_event *raw;
	if (rdma_get_cm_event(path->events, &raw))
		return;
	const struct rdma_conn_param *peer = &raw->param.conn;
	struct cm_event event = {
		raw->event, raw->status, raw->id, peer->responder_resources, peer->initiator_depth, .acceptance = {}};
	if (peer->private_data)
		memcpy(&event.acceptance, peer->private_data, MIN(peer->private_data_len, sizeof(event.acceptance)));
	rdma_ack_cm_event(raw);
	if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
		(event.resumption.magic == RESUME_MAGIC ? accept_resumption : accept_call)(path, &event);
	else if (event.id->context)
		take_event(event.id->context, &event);
}

/* A channel has called. Once it has closed, that was its last call. */
static void attend(struct verbs_channel *verbs, bool closed)
{
	if (closed)
		return connection_free(verbs);
	pthread_mutex_lock(&verbs->lock);
	bool halted = verbs->newest && verbs->newest->halted;
	enum ibv_wc_status failure = halted ? atomic_load(&verbs->newest->failure) : IBV_WC_SUCCESS;
	struct region_facts wanted = verbs->wanted;
	pthread_mutex_unlock(&verbs->lock);
	if (!verbs->connection.started) {
		connection_enlist(verbs);
		call_attempt(verbs, ATTEMPT_MIN);
	} else if (halted && !verbs->connection.resuming && !verbs->connection.has_ended) {
		call_resume(verbs, failure);
	}
	if (!wanted.key)
		return;
	region_expose(verbs->device, wanted.slot, wanted.key);
	pthread_mutex_lock(&verbs->lock);
	verbs->wanted.key *= verbs->wanted.key != wanted.key;
	atomic_store(&verbs->has_news, true); /* Pairs with work_reap. */
	pthread_mutex_unlock(&verbs->lock);
	channel_wake(verbs, false);
}

/* One event and one caller at a time, so that the service thread serves requests in between. */
void connections_step(struct verbs_path *path)
{
	read_event(path);
	pthread_mutex_lock(&path->lock);
	struct verbs_channel *caller = STAILQ_FIRST(&path->callers);
	bool closed = caller && caller->has_left;
	if (caller) {
		STAILQ_REMOVE_HEAD(&path->callers, in_callers);
		caller->calling = false;
	}
	pthread_mutex_unlock(&path->lock);
	if (caller)
		attend(caller, closed);
	uint64_t now = clock_now();
	bool ticks = now >= path->next_tick;
	path->next_tick = ticks ? now + CONNECT_TICK : path->next_tick;
	for (struct verbs_channel *verbs = LIST_FIRST(&path->connecting), *next; verbs; verbs = next) {
		next = LIST_NEXT(verbs, connection.in_connecting);
		if (ticks || verbs->connection.step == PROBING)
			call_check_progress(verbs);
	}
	pthread_mutex_lock(&path->lock);
	uint64_t delay = !STAILQ_EMPTY(&path->callers) ? 1 : LIST_EMPTY(&path->connecting) ? 0 : path->next_tick - now;
	timerfd_settime(path->timer_fd, 0, &(struct itimerspec){.it_value = to_timespec(delay)}, nullptr);
	pthread_mutex_unlock(&path->lock);
}

/* What channels call, under their sources' locks. */

int verbs_connect(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		  struct counters *counters, struct channel **channel)
{
	struct address here, there;
	if (!address_set_get(&contact->addresses, way, &there) || !(contact->addresses.rdma >> way & 1))
		return -ENOENT;
	if (!network_rdma_source(path->host, &there, &here))
		return fault(ENETUNREACH, "no RDMA port that is up has a route to it");
	struct verbs_channel *verbs = connection_open(verbs_path_of(path), false);
	if (!verbs)
		return fault(ENOMEM, "out of memory");
	verbs->channel.source = source;
	verbs->channel.counters = counters;
	address_to_socket(&here, 0, &verbs->connection.here);
	address_to_socket(&there, contact->verbs_port, &verbs->connection.there);
	verbs->connection.tcp_port = contact->tcp_port;
	*channel = &verbs->channel;
	return 0;
}

int verbs_establish(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	if (!verbs->dialled) {
		verbs->dialled = true;
		verbs_arm(channel, ARM_INPUT);
		channel_call_service(verbs);
	}
	work_reap(verbs);
	channel->reached = atomic_load(&verbs->reached);
	if (channel->broken)
		return fault(-verbs->end_status, "%s", verbs->cause);
	return verbs->pair ? 0 : -EAGAIN;
}

int verbs_accept(struct channel *channel)
{
	verbs_arm(channel, ARM_INPUT);
	return 0;
}

/* The queue pairs go at once, since they could reach the caller's buffers. */
void verbs_disconnect(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	atomic_store(&verbs->armed, false);
	pthread_mutex_lock(&verbs->lock);
	struct queue_pair *newest = verbs->newest;
	verbs->newest = nullptr;
	verbs->closed = true;
	pthread_mutex_unlock(&verbs->lock);
	/* An empty SEND spares the peer a wait, or a call, to find out why the connection has gone. */
	if (verbs->running && verbs->device->iwarp)
		ibv_post_send(verbs->pair->qp, &(struct ibv_send_wr){.opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){});
	if (newest != verbs->pair)
		queue_pair_close(verbs, newest);
	if (verbs->pair) {
		queue_pair_close(verbs, verbs->pair);
		work_abandon(verbs);
	}
	questions_close(verbs);
	channel_call_service(verbs);
}
