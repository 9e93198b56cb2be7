/* SPDX-License-Identifier: BSD-3-Clause */
/* An origin's attempts to reach its owner, and both ends' patience while a queue pair is replaced. */
#include "path/listener.h"
#include "path/verbs/connection.h"

#include <poll.h>

constexpr int RESOLVE_MS = 4000;
constexpr uint64_t ATTEMPT_MAX = 4 * SECOND;
constexpr uint64_t PROBE_AFTER = 200 * MILLISECOND;
/* TCP rides out partitions itself. So an iWARP origin that hangs up has either gone, or met a released region. */
constexpr uint64_t IWARP_RETURN = 3 * SECOND;
constexpr int REJECTED_TIMEOUT = 4;
constexpr int REJECTED_STALE = 10; /* The reasons of InfiniBand's that pass. */

static void mark_reached(struct verbs_channel *verbs)
{
	connection_end_probe(verbs);
	atomic_store(&verbs->reached, true); /* Pairs with verbs_establish, behind verbs_arm. */
	channel_wake(verbs, false);
}

static int call_owner(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	int status = queue_pair_open(verbs, &connection->building);
	if (status)
		return status;
	struct call call = {verbs->channel.hello, connection_own_ring(verbs)};
	pthread_mutex_lock(&verbs->lock);
	struct resumption resumption = {RESUME_MAGIC,	     ++connection->attempts,
					connection->token,   verbs->suspect.key,
					verbs->suspect.slot, atomic_load(&verbs->updates_received)};
	pthread_mutex_unlock(&verbs->lock);
	struct rdma_conn_param parameters = connection->resuming
						    ? connection_parameters(verbs, &resumption, sizeof(resumption))
						    : connection_parameters(verbs, &call, sizeof(call));
	connection_set_step(verbs, CALLING);
	if (!rdma_connect(connection->id, &parameters))
		return 0;
	return errno == ECONNREFUSED ? fault(ECONNRESET, "the RDMA connection was refused")
				     : system_fault("connect a queue pair");
}

static int resolve(struct verbs_channel *verbs, enum rdma_port_space space, struct rdma_cm_id **id)
{
	struct connection *connection = &verbs->connection;
	int status = id_create(verbs->path, verbs, space, id);
	if (!status && rdma_resolve_addr(*id, &connection->here.any, &connection->there.any, RESOLVE_MS))
		return system_fault("resolve its RDMA address");
	return status;
}

/*
 * On iWARP, the owner's kernel shows that it is there by accepting or refusing plain TCP. That goes first, since siw
 * connects within the caller's system call, which a silent host would hold up for minutes.
 */
static int probe_by_tcp(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	int fd = socket_open(connection->there.any.sa_family);
	if (fd < 0)
		return fd;
	connection->probe_fd = fd;
	connection_set_step(verbs, PROBING);
	union socket_address where;
	struct address there = address_from_socket(&connection->there.any);
	socklen_t size = address_to_socket(&there, connection->tcp_port, &where);
	if (connect(fd, &where.any, size) && errno != EINPROGRESS && errno != ECONNREFUSED)
		return system_fault("reach it");
	return loop_watch(&verbs->channel.host->loop, fd, EPOLLOUT | EPOLLET, verbs->path->source);
}

/*
 * A silent address and a stopped or busy owner look alike. But the owner's kernel itself refuses a request for a
 * datagram service that nobody offers.
 */
void call_take_probe_event(struct verbs_channel *verbs, const struct cm_event *event)
{
	if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED)
		rdma_resolve_route(event->id, RESOLVE_MS);
	else if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED)
		rdma_connect(event->id, &(struct rdma_conn_param){});
	else if (event->type == RDMA_CM_EVENT_ESTABLISHED ||
		 (event->type == RDMA_CM_EVENT_UNREACHABLE && event->status > 0))
		mark_reached(verbs);
}

static int take_acceptance(struct verbs_channel *verbs, const struct cm_event *event)
{
	struct connection *connection = &verbs->connection;
	const struct acceptance *acceptance = &event->acceptance;
	if (acceptance->magic != WELCOME_MAGIC)
		return fault(ECONNRESET, "something else listens on its port");
	int status = connection->resuming ? 0 : connection_take_ring(verbs, acceptance->ring);
	if (!connection->resuming) {
		connection->token = acceptance->token;
		verbs->cell_count = MIN(acceptance->cell_count, CELLS_MAX);
		verbs->handle_keys_work = acceptance->handle_keys_work;
	}
	/* On iWARP the kernel has done the rest. */
	if (!status && event->type == RDMA_CM_EVENT_CONNECT_RESPONSE)
		status = queue_pair_ready(verbs, connection->building)
				 ?: rdma_establish(connection->id) ? system_fault("connect a queue pair")
								   : 0;
	if (status)
		return status;
	connection->building->accepted = *acceptance;
	connection_hand_over(verbs);
	return 0;
}

int call_take_event(struct verbs_channel *verbs, const struct cm_event *event)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return connection_take_device(verbs, event->id)
			       ?: rdma_resolve_route(event->id, RESOLVE_MS) ? system_fault("resolve its RDMA route")
									    : 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		if (port_is_down(event->id))
			return fault(ENETDOWN, "port %u of the RDMA device %s is down", event->id->port_num,
				     ibv_get_device_name(event->id->verbs->device));
		/* A firewall may drop what comes to port 0, which is all that an owner without tcp has. */
		return verbs->device->is_siw || (verbs->device->iwarp && verbs->connection.tcp_port)
			       ? probe_by_tcp(verbs)
			       : call_owner(verbs);
	case RDMA_CM_EVENT_CONNECT_RESPONSE:
	case RDMA_CM_EVENT_ESTABLISHED:
		return verbs->connection.step == CALLING ? take_acceptance(verbs, event) : 0;
	case RDMA_CM_EVENT_REJECTED:
		if (event->status == REJECTED_STALE || event->status == REJECTED_TIMEOUT)
			return -EAGAIN;
		return fault(ECONNRESET, "the RDMA connection was refused");
	case RDMA_CM_EVENT_ADDR_ERROR:
		return event->status == -ENETUNREACH ? fault(ENETUNREACH, "there is no route to it") : -EAGAIN;
	default:
		return -EAGAIN;
	}
}

void call_attempt(struct verbs_channel *verbs, uint64_t patience)
{
	connection_end_attempt(verbs);
	verbs->connection.attempt_deadline = deadline_after(MIN(patience, ATTEMPT_MAX));
	verbs->connection.probed = verbs->connection.resuming;
	connection_set_step(verbs, RESOLVING);
	connection_settle(verbs, resolve(verbs, RDMA_PS_TCP, &verbs->connection.id));
}

/* An origin that has heard nothing has already waited for as long as its NIC tried. */
void call_resume(struct verbs_channel *verbs, enum ibv_wc_status failure)
{
	struct connection *connection = &verbs->connection;
	const struct options *options = &verbs->channel.host->options;
	uint64_t patience = options->timeout * SECOND;
	if (verbs->owner)
		patience = verbs->device->iwarp ? IWARP_RETURN : patience + ATTEMPT_MIN;
	else if (failure == IBV_WC_RETRY_EXC_ERR)
		patience -= retry_time(options);
	host_log(verbs->channel.host, LOG_DEBUG, "verbs: a queue pair has failed, and is to be replaced");
	connection->deadline = deadline_after(patience);
	connection->resuming = true;
	connection->last_attempt = false;
	if (verbs->owner)
		return connection_set_step(verbs, AWAITING);
	/* It stays until the owner has moved on, or that would take the origin to have left. */
	connection->old_id = connection->id;
	connection->id = nullptr;
	if (!connection_stop_newest(verbs))
		return;
	if (failure == IBV_WC_REM_ACCESS_ERR || failure == IBV_WC_RETRY_EXC_ERR || verbs->device->iwarp)
		return call_attempt(verbs, ATTEMPT_MIN);
	/* Its port may be on the way down, and the event that says so has yet to come. */
	connection->attempt_deadline = deadline_after(ATTEMPT_MIN);
	connection_set_step(verbs, PAUSING);
}

/* A partition may end just before the deadline, so one more attempt starts then. */
void call_check_progress(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	struct deadline *deadline = &connection->attempt_deadline;
	struct pollfd probe = {.fd = connection->probe_fd, .events = POLLOUT};
	bool overdue = connection->resuming && deadline_passed(&connection->deadline, true);
	bool attempt_overdue = !verbs->owner && deadline_passed(deadline, false);
	if (connection->has_ended) {
		connection_end_attempt(verbs);
		connection_set_step(verbs, SETTLED);
	} else if (overdue && (verbs->owner || connection->last_attempt)) {
		connection_settle(verbs, fault(ECONNRESET,
					       "its NIC does not answer, or its queue pair was not replaced in time"));
	} else if (overdue) {
		connection->last_attempt = true;
		connection->deadline = deadline_after(ATTEMPT_MIN * 3 / 4);
		call_attempt(verbs, ATTEMPT_MIN);
	} else if (connection->step == PROBING && poll(&probe, 1, 0) > 0) {
		int code = 0;
		getsockopt(probe.fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof(code)});
		if (!code || code == ECONNREFUSED)
			mark_reached(verbs);
		connection_settle(verbs, !code || code == ECONNREFUSED ? call_owner(verbs) : -EAGAIN);
	} else if (connection->step == PAUSING && clock_now() - deadline->start >= CONNECT_TICK) {
		call_attempt(verbs, deadline->patience);
	} else if (attempt_overdue && (connection->resuming || !load_relaxed(&verbs->reached))) {
		call_attempt(verbs, 2 * deadline->patience);
	} else if (connection->step == CALLING && !verbs->device->iwarp && !connection->probed &&
		   !load_relaxed(&verbs->reached) && clock_now() - deadline->start >= PROBE_AFTER) {
		connection->probed = true;
		resolve(verbs, RDMA_PS_UDP, &connection->probe_id);
	}
}
