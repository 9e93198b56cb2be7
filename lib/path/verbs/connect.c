/* SPDX-License-Identifier: BSD-3-Clause */
/* Connects, accepts and replaces queue pairs through rdma_cm, on the service thread. Channels only ask for that. */
#include "base/descriptor.h"
#include "path/listener.h"
#include "path/network.h"
#include "path/verbs/verbs.h"

#include <poll.h>
#include <search.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/timerfd.h>

constexpr int RESOLVE_MS = 4000;
constexpr uint64_t TICK = 100 * MILLISECOND;
constexpr uint64_t ATTEMPT_MIN = SECOND;
constexpr uint64_t ATTEMPT_MAX = 4 * SECOND;
constexpr uint64_t PROBE_AFTER = 200 * MILLISECOND;
/* TCP rides out partitions itself. So an iWARP origin that hangs up has either gone, or met a released region. */
constexpr uint64_t IWARP_RETURN = 3 * SECOND;
constexpr int REJECTED_TIMEOUT = 4;
constexpr int REJECTED_STALE = 10; /* The reasons of InfiniBand's that pass. */

/* An event, copied so that it can be acknowledged at once. */
struct cm_event {
	enum rdma_cm_event_type type;
	int status;
	struct rdma_cm_id *id;
	uint8_t reads_in, reads_out;
	union {
		struct call call;
		struct resumption resumption;
		struct acceptance acceptance;
	};
};

int id_create(struct verbs_path *path, void *context, enum rdma_port_space space, struct rdma_cm_id **id)
{
	unsigned tos = path->path.host->options.tos;
	if (rdma_create_id(path->events, id, context, space) ||
	    (tos != NO_TOS && rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){(uint8_t)tos}, 1)))
		return system_fault("make an RDMA connection");
	return 0;
}

static bool port_is_down(const struct rdma_cm_id *id)
{
	struct ibv_port_attr port;
	return id->verbs && !ibv_query_port(id->verbs, id->port_num, &port) && port.state != IBV_PORT_ACTIVE;
}

/* Destroying an id tells the peer once. While the port is down that would be lost, so the id is parked until it is up.
 */
static void id_destroy(struct verbs_path *path, struct rdma_cm_id **id)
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

static struct verbs_channel *channel_open(struct verbs_path *path, bool owner)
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

static void set_step(struct verbs_channel *verbs, enum connect_step step)
{
	if (verbs->connection.step == SETTLED && step != SETTLED)
		LIST_INSERT_HEAD(&verbs->path->connecting, verbs, connection.in_connecting);
	if (verbs->connection.step != SETTLED && step == SETTLED)
		LIST_REMOVE(verbs, connection.in_connecting);
	verbs->connection.step = step;
}

static void end_probe(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	if (connection->probe_fd >= 0)
		loop_unwatch(&verbs->channel.host->loop, connection->probe_fd);
	descriptor_close(connection->probe_fd);
	connection->probe_fd = -1;
	id_destroy(verbs->path, &connection->probe_id);
}

static void end_attempt(struct verbs_channel *verbs)
{
	end_probe(verbs);
	queue_pair_close(verbs, verbs->connection.building);
	verbs->connection.building = nullptr;
	id_destroy(verbs->path, &verbs->connection.id);
}

static int compare_tokens(const void *left, const void *right)
{
	uint64_t one = *(const uint64_t *)left, other = *(const uint64_t *)right;
	return (one > other) - (one < other);
}

static void enlist(struct verbs_channel *verbs)
{
	LIST_INSERT_HEAD(&verbs->path->channels, verbs, connection.in_path);
	verbs->connection.started = true;
}

static void channel_free(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	end_attempt(verbs);
	id_destroy(verbs->path, &connection->old_id);
	set_step(verbs, SETTLED);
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

/* Afterwards the peer can no longer act on what it holds. Returns whether the channel is still open. */
static bool stop_newest(struct verbs_channel *verbs)
{
	pthread_mutex_lock(&verbs->lock);
	bool open = !verbs->closed && !verbs->end_status;
	if (open && verbs->newest)
		queue_pair_stop(verbs, verbs->newest);
	pthread_mutex_unlock(&verbs->lock);
	return open;
}

static void hand_over(struct verbs_channel *verbs)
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
	set_step(verbs, SETTLED);
	channel_wake(verbs, false);
	queue_pair_close(verbs, unused);
	end_probe(verbs);
	id_destroy(verbs->path, &connection->old_id);
}

static void mark_reached(struct verbs_channel *verbs)
{
	end_probe(verbs);
	atomic_store(&verbs->reached, true); /* Pairs with verbs_establish, behind verbs_arm. */
	channel_wake(verbs, false);
}

static int take_device(struct verbs_channel *verbs, struct rdma_cm_id *id)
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

static int take_ring(struct verbs_channel *verbs, struct ring_offer ring)
{
	verbs->peer_ring = ring;
	return ring.size < RING_SIZE_MIN || !powerof2(ring.size) ? protocol_fault("an impossible ring") : 0;
}

static struct ring_offer own_ring(const struct verbs_channel *verbs)
{
	return (struct ring_offer){(uint32_t)verbs->ring_size, verbs->inbound.mr->rkey, verbs->inbound.address};
}

/* An owner reads only on iWARP, to confirm its replies. */
static struct rdma_conn_param parameters_for(const struct verbs_channel *verbs, const void *data, uint8_t size)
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

/* The origin's side. */

static int call_owner(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	int status = queue_pair_open(verbs, &connection->building);
	if (status)
		return status;
	struct call call = {verbs->channel.hello, own_ring(verbs)};
	pthread_mutex_lock(&verbs->lock);
	struct resumption resumption = {RESUME_MAGIC,	     ++connection->attempts,
					connection->token,   verbs->suspect.key,
					verbs->suspect.slot, atomic_load(&verbs->updates_received)};
	pthread_mutex_unlock(&verbs->lock);
	struct rdma_conn_param parameters = connection->resuming
						    ? parameters_for(verbs, &resumption, sizeof(resumption))
						    : parameters_for(verbs, &call, sizeof(call));
	set_step(verbs, CALLING);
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
	set_step(verbs, PROBING);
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
static void take_probe_event(struct verbs_channel *verbs, const struct cm_event *event)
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
	int status = connection->resuming ? 0 : take_ring(verbs, acceptance->ring);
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
	hand_over(verbs);
	return 0;
}

/* -EAGAIN: another attempt may do better. */
static int take_origin_event(struct verbs_channel *verbs, const struct cm_event *event)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return take_device(verbs, event->id)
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

/* Only the owner's refusal ends a channel that resumes. An address or a route may come back. */
static void settle(struct verbs_channel *verbs, int status)
{
	if (!status)
		return;
	bool again = status == -EAGAIN || (verbs->connection.resuming && status != -ECONNRESET);
	if (!again)
		channel_end(verbs, status);
	end_attempt(verbs);
	set_step(verbs, !again ? SETTLED : verbs->owner ? AWAITING : PAUSING);
}

static void attempt(struct verbs_channel *verbs, uint64_t patience)
{
	end_attempt(verbs);
	verbs->connection.attempt_deadline = deadline_after(MIN(patience, ATTEMPT_MAX));
	verbs->connection.probed = verbs->connection.resuming;
	set_step(verbs, RESOLVING);
	settle(verbs, resolve(verbs, RDMA_PS_TCP, &verbs->connection.id));
}

/* An origin that has heard nothing has already waited for as long as its NIC tried. */
static void begin_resuming(struct verbs_channel *verbs, enum ibv_wc_status failure)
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
		return set_step(verbs, AWAITING);
	/* It stays until the owner has moved on, or that would take the origin to have left. */
	connection->old_id = connection->id;
	connection->id = nullptr;
	if (!stop_newest(verbs))
		return;
	if (failure == IBV_WC_REM_ACCESS_ERR || failure == IBV_WC_RETRY_EXC_ERR || verbs->device->iwarp)
		return attempt(verbs, ATTEMPT_MIN);
	/* Its port may be on the way down, and the event that says so has yet to come. */
	connection->attempt_deadline = deadline_after(ATTEMPT_MIN);
	set_step(verbs, PAUSING);
}

/* A partition may end just before the deadline, so one more attempt starts then. */
static void check_progress(struct verbs_channel *verbs)
{
	struct connection *connection = &verbs->connection;
	struct deadline *deadline = &connection->attempt_deadline;
	struct pollfd probe = {.fd = connection->probe_fd, .events = POLLOUT};
	bool overdue = connection->resuming && deadline_passed(&connection->deadline, true);
	bool attempt_overdue = !verbs->owner && deadline_passed(deadline, false);
	if (connection->has_ended) {
		end_attempt(verbs);
		set_step(verbs, SETTLED);
	} else if (overdue && (verbs->owner || connection->last_attempt)) {
		settle(verbs, fault(ECONNRESET, "its NIC does not answer, or its queue pair was not replaced in time"));
	} else if (overdue) {
		connection->last_attempt = true;
		connection->deadline = deadline_after(ATTEMPT_MIN * 3 / 4);
		attempt(verbs, ATTEMPT_MIN);
	} else if (connection->step == PROBING && poll(&probe, 1, 0) > 0) {
		int code = 0;
		getsockopt(probe.fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){sizeof(code)});
		if (!code || code == ECONNREFUSED)
			mark_reached(verbs);
		settle(verbs, !code || code == ECONNREFUSED ? call_owner(verbs) : -EAGAIN);
	} else if (connection->step == PAUSING && clock_now() - deadline->start >= TICK) {
		attempt(verbs, deadline->patience);
	} else if (attempt_overdue && (connection->resuming || !load_relaxed(&verbs->reached))) {
		attempt(verbs, 2 * deadline->patience);
	} else if (connection->step == CALLING && !verbs->device->iwarp && !connection->probed &&
		   !load_relaxed(&verbs->reached) && clock_now() - deadline->start >= PROBE_AFTER) {
		connection->probed = true;
		resolve(verbs, RDMA_PS_UDP, &connection->probe_id);
	}
}

/* The owner's side. */

static int accept_request(struct verbs_channel *verbs, const struct cm_event *request, struct acceptance acceptance)
{
	acceptance.magic = WELCOME_MAGIC;
	struct rdma_conn_param parameters = parameters_for(verbs, &acceptance, sizeof(acceptance));
	parameters.responder_resources = MIN(parameters.responder_resources, request->reads_in);
	parameters.initiator_depth = MIN(parameters.initiator_depth, request->reads_out);
	return rdma_accept(request->id, &parameters) ? system_fault("accept a queue pair") : 0;
}

static int prepare_queue_pair(struct verbs_channel *verbs, struct rdma_cm_id *id)
{
	id->context = verbs;
	verbs->connection.id = id;
	return take_device(verbs, id)
		       ?: queue_pair_open(verbs, &verbs->connection.building)
				  ?: queue_pair_ready(verbs, verbs->connection.building);
}

static void turn_away(struct verbs_path *path, struct rdma_cm_id *id, int status)
{
	path_report_refusal(&path->path, status);
	rdma_reject(id, nullptr, 0);
	rdma_destroy_id(id);
}

static void take_resumption(struct verbs_path *path, const struct cm_event *request)
{
	const struct resumption *resumption = &request->resumption;
	struct token **token = tfind(&resumption->token, &path->accepted, compare_tokens);
	struct verbs_channel *verbs = token ? container_of(*token, struct verbs_channel, connection.token) : nullptr;
	if (!verbs || (*token)->secret != resumption->token.secret ||
	    resumption->attempt <= verbs->connection.attempts || !stop_newest(verbs))
		return turn_away(path, request->id, fault(ECONNRESET, "the connection that it would resume has ended"));
	verbs->connection.attempts = resumption->attempt;
	end_attempt(verbs);
	begin_resuming(verbs, IBV_WC_WR_FLUSH_ERR);
	int status = prepare_queue_pair(verbs, request->id);
	if (!status) {
		struct acceptance acceptance = {
			.seen = atomic_load(&verbs->updates_received),
			.signal_end = cells_last_signal(verbs),
			.suspect = {.key = resumption->suspect_key, .slot = resumption->suspect_slot},
		};
		region_look_up(verbs->device, &acceptance.suspect, nullptr);
		verbs->connection.building->accepted.seen = resumption->seen;
		status = accept_request(verbs, request, acceptance);
	}
	if (status)
		rdma_reject(request->id, nullptr, 0);
	settle(verbs, status);
}

static void take_call(struct verbs_path *path, const struct cm_event *request)
{
	struct host *host = path->path.host;
	struct address called = address_from_socket(rdma_get_local_addr(request->id));
	struct hello hello = request->call.hello;
	struct local_address local;
	if (!hello_matches(&hello, &host->identity) || !network_nearest(host, &called, true, &local) ||
	    !address_equals(&local.subnet.address, &called))
		return turn_away(path, request->id,
				 fault(EACCES, "it lacks this context's secret, or called another address"));
	if (!host->greet(host, &hello))
		return turn_away(path, request->id, fault(ECONNRESET, "it is leaving"));
	struct verbs_channel *verbs = channel_open(path, true);
	if (!verbs)
		return turn_away(path, request->id, fault(ENOMEM, "out of memory"));
	struct connection *connection = &verbs->connection;
	verbs->channel.hello = hello;
	enlist(verbs);
	int status = getrandom(&connection->token, sizeof(connection->token), 0) < 0 ||
				     !tsearch(&connection->token, &path->accepted, compare_tokens)
			     ? system_fault("name a connection")
			     : take_ring(verbs, request->call.ring) ?: prepare_queue_pair(verbs, request->id);
	if (status) {
		turn_away(path, request->id, status);
		connection->id = nullptr;
		return channel_free(verbs);
	}
	/* Accepting comes last, since requests may follow at once. */
	verbs->handle_keys_work = verbs->device == path->home;
	status = host->adopt(host, &verbs->channel)
			 ?: accept_request(verbs, request,
					   (struct acceptance){.ring = own_ring(verbs),
							       .token = connection->token,
							       .cell_count = verbs->cell_count,
							       .handle_keys_work = verbs->handle_keys_work});
	if (status) {
		path_report_refusal(&path->path, status);
		rdma_reject(request->id, nullptr, 0);
		settle(verbs, status);
	} else {
		hand_over(verbs);
	}
}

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
		return end_attempt(verbs);
	}
	if (event->id == connection->probe_id)
		return take_probe_event(verbs, event);
	if (event->id != connection->id || connection->has_ended || type == RDMA_CM_EVENT_ADDR_CHANGE ||
	    type == RDMA_CM_EVENT_TIMEWAIT_EXIT)
		return;
	if (!verbs->owner && connection->step != SETTLED)
		settle(verbs, take_origin_event(verbs, event));
	else if (type == RDMA_CM_EVENT_ESTABLISHED && connection->building) /* Its replies can't go before. */
		hand_over(verbs);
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
		(event.resumption.magic == RESUME_MAGIC ? take_resumption : take_call)(path, &event);
	else if (event.id->context)
		take_event(event.id->context, &event);
}

/* A channel has called. Once it has closed, that was its last call. */
static void attend(struct verbs_channel *verbs, bool closed)
{
	if (closed)
		return channel_free(verbs);
	pthread_mutex_lock(&verbs->lock);
	bool halted = verbs->newest && verbs->newest->halted;
	enum ibv_wc_status failure = halted ? atomic_load(&verbs->newest->failure) : IBV_WC_SUCCESS;
	struct region_facts wanted = verbs->wanted;
	pthread_mutex_unlock(&verbs->lock);
	if (!verbs->connection.started) {
		enlist(verbs);
		attempt(verbs, ATTEMPT_MIN);
	} else if (halted && !verbs->connection.resuming && !verbs->connection.has_ended) {
		begin_resuming(verbs, failure);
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
	path->next_tick = ticks ? now + TICK : path->next_tick;
	for (struct verbs_channel *verbs = LIST_FIRST(&path->connecting), *next; verbs; verbs = next) {
		next = LIST_NEXT(verbs, connection.in_connecting);
		if (ticks || verbs->connection.step == PROBING)
			check_progress(verbs);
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
	struct verbs_channel *verbs = channel_open(verbs_path_of(path), false);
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
