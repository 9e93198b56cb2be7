/* SPDX-License-Identifier: BSD-3-Clause */
/* Connects, accepts and replaces queue pairs through rdma_cm. Each channel has its own events, under its own lock. */
#include "base/descriptor.h"
#include "path/network.h"
#include "path/verbs/verbs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/random.h>

constexpr uint8_t RETRIES = 6;		/* Soft-RoCE takes 7 to mean for ever. */
constexpr uint8_t ACK_TIMEOUT_MAX = 18; /* 4.096 us << 18 is about a second. */
constexpr uint8_t RNR_TIMER = 12;	/* 0.64 ms. Credits should make it needless. */
constexpr unsigned CHAIN_MAX = 32;
constexpr unsigned OWNER_DEPTH = 64; /* An owner posts nothing but replies. */

/* Just below 2^32, so that every connection soon crosses what would otherwise take hours to reach. */
constexpr uint64_t FIRST_WORK = UINT32_MAX - 20;
constexpr uint32_t FIRST_UPDATE = UINT32_MAX - 3;

/* The private data of a request and of its answer. */
struct offer {
	struct hello hello; /* The answer has only the magic. */
	uint32_t ring_size;
	uint32_t ring_rkey;
	uint32_t resuming;
	uint64_t token;
};

static_assert(sizeof(struct offer) <= 56, "a connect request carries no more");

/* An event, copied so that it can be acknowledged at once. */
struct cm_event {
	enum rdma_cm_event_type type;
	struct rdma_cm_id *id;
	unsigned reads_wanted;
	struct offer offer;
};

static void adopt_descriptor(int fd)
{
	fcntl(descriptor_note(fd), F_SETFL, O_NONBLOCK);
}

struct rdma_event_channel *events_open()
{
	struct rdma_event_channel *events = rdma_create_event_channel();
	if (events)
		adopt_descriptor(events->fd);
	return events;
}

void events_close(struct loop *loop, struct rdma_event_channel *events)
{
	if (!events)
		return;
	loop_unwatch(loop, events->fd);
	descriptor_disown(events->fd);
	rdma_destroy_event_channel(events);
}

static bool read_event(struct rdma_event_channel *events, struct cm_event *event)
{
	struct rdma_cm_event *raw;
	if (rdma_get_cm_event(events, &raw))
		return false;
	const struct rdma_conn_param *peer = &raw->param.conn;
	*event = (struct cm_event){.type = raw->event, .id = raw->id, .reads_wanted = peer->responder_resources};
	if (peer->private_data && peer->private_data_len >= sizeof(event->offer))
		memcpy(&event->offer, peer->private_data, sizeof(event->offer));
	rdma_ack_cm_event(raw);
	return true;
}

/* The longest for which all the retries fit the context's timeout. */
static uint8_t ack_timeout(const struct options *options)
{
	uint8_t exponent = ACK_TIMEOUT_MAX;
	while ((RETRIES + 2) * ((uint64_t)4096 << exponent) > options->timeout * SECOND)
		exponent--;
	return exponent;
}

static int queue_pair_advance(struct verbs_channel *verbs, enum ibv_qp_state state)
{
	struct ibv_qp_attr attributes = {.qp_state = state};
	int mask;
	if (rdma_init_qp_attr(verbs->id, &attributes, &mask))
		return system_fault("ask for a queue pair's settings");
	attributes.min_rnr_timer = RNR_TIMER;
	attributes.retry_cnt = RETRIES;
	attributes.timeout = ack_timeout(&verbs->channel.host->options);
	attributes.max_dest_rd_atomic = (uint8_t)MIN(attributes.max_dest_rd_atomic, verbs->path->reads_in);
	attributes.max_rd_atomic = (uint8_t)MIN(attributes.max_rd_atomic, verbs->path->reads_out);
	return (errno = ibv_modify_qp(verbs->qp, &attributes, mask)) ? system_fault("set up a queue pair") : 0;
}

static int queue_pair_create(struct verbs_channel *verbs, bool replacing)
{
	/* An error completes every request, signalled or not. */
	unsigned depth = (unsigned)verbs->depth;
	verbs->cq = ibv_create_cq(verbs->path->device, (int)depth + UPDATE_SLOTS, nullptr, verbs->wakeups, 0);
	if (!verbs->cq)
		return system_fault("make a completion queue");
	/* No attribute gives the inline limit. A replacement must take all that its predecessor was given. */
	for (;; verbs->inline_max /= 2) {
		struct ibv_qp_init_attr wanted = {
			.send_cq = verbs->cq,
			.recv_cq = verbs->cq,
			.cap = {depth, UPDATE_SLOTS, 1, 1, (uint32_t)verbs->inline_max},
			.qp_type = IBV_QPT_RC,
		};
		verbs->qp = ibv_create_qp(verbs->path->domain, &wanted);
		if (verbs->qp) {
			verbs->inline_max = MIN(verbs->inline_max, wanted.cap.max_inline_data);
			break;
		}
		if (!verbs->inline_max || replacing)
			return system_fault("make a queue pair");
	}
	int status = queue_pair_advance(verbs, IBV_QPS_INIT);
	for (unsigned slot = 0; !status && slot < UPDATE_SLOTS; slot++)
		status = work_post_receive(verbs, slot);
	return status;
}

static void destroy_queues(struct ibv_qp *qp, struct ibv_cq *cq)
{
	if (qp)
		ibv_destroy_qp(qp);
	if (cq)
		ibv_destroy_cq(cq);
}

/* An old one goes last, or a NIC might give its number out again, and the peer's kernel refuse that as stale. */
static int queue_pair_open(struct verbs_channel *verbs)
{
	struct ibv_qp *old_qp = verbs->qp;
	struct ibv_cq *old_cq = verbs->cq;
	if (old_qp) {
		/* What it received counts as delivered. */
		ibv_modify_qp(old_qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
		work_reap(verbs);
	}
	verbs->qp = nullptr;
	verbs->posted = verbs->finished;
	int status = queue_pair_create(verbs, old_qp);
	destroy_queues(old_qp, old_cq);
	verbs_arm(&verbs->channel, ARM_INPUT);
	return status;
}

/* A welcome asks the origin to call again later. */
static void refuse_request(struct cm_event *request, bool welcome)
{
	if (!request)
		return;
	rdma_reject(request->id, &(struct offer){.hello.magic = welcome ? WELCOME_MAGIC : 0}, sizeof(struct offer));
	rdma_destroy_id(request->id);
	free(request);
}

void verbs_disconnect(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	destroy_queues(verbs->qp, verbs->cq);
	if (verbs->id)
		rdma_destroy_id(verbs->id);
	if (verbs->old_id)
		rdma_destroy_id(verbs->old_id);
	if (verbs->owner) {
		pthread_mutex_lock(&verbs->path->lock);
		LIST_REMOVE(verbs, in_accepted);
		pthread_mutex_unlock(&verbs->path->lock);
		refuse_request(verbs->request, false);
	}
	events_close(&channel->host->loop, verbs->events);
	if (verbs->wakeups) {
		loop_unwatch(&channel->host->loop, verbs->wakeups->fd);
		descriptor_disown(verbs->wakeups->fd);
		ibv_destroy_comp_channel(verbs->wakeups);
	}
	work_abandon(verbs);
	buffers_close(verbs);
	free(verbs);
}

static int channel_open(struct verbs_path *path, bool owner, struct verbs_channel **opened)
{
	size_t depth = owner ? MIN(path->depth, OWNER_DEPTH) : path->depth;
	struct verbs_channel *verbs = calloc(1, sizeof(*verbs) + depth * sizeof(*verbs->works));
	if (!verbs)
		return fault(ENOMEM, "out of memory");
	*verbs = (struct verbs_channel){
		.channel = {.ops = &verbs_ops, .host = path->path.host, .grant.store_fd = -1},
		.path = path,
		.owner = owner,
		.staged = FIRST_WORK,
		.posted = FIRST_WORK,
		.finished = FIRST_WORK,
		.updates_sent = FIRST_UPDATE,
		.updates_acknowledged = FIRST_UPDATE,
		.updates_seen = FIRST_UPDATE,
		.updates_told = FIRST_UPDATE,
		.first_arrival = FIRST_UPDATE,
		.depth = depth,
		.mask = depth - 1,
		.chain = MIN(depth / 2, CHAIN_MAX),
		.inline_max = path->path.host->options.verbs_inline,
	};
	for (size_t i = 0; i < depth; i++) {
		verbs->works[i].request.next = &verbs->works[(i + 1) % depth].request;
		verbs->works[i].request.sg_list = &verbs->works[i].piece;
	}
	pthread_mutex_lock(&path->lock);
	if (owner)
		LIST_INSERT_HEAD(&path->accepted, verbs, in_accepted);
	pthread_mutex_unlock(&path->lock);
	int status;
	if ((verbs->events = events_open()) && (verbs->wakeups = ibv_create_comp_channel(path->device))) {
		adopt_descriptor(verbs->wakeups->fd);
		status = buffers_open(verbs);
	} else {
		status = system_fault("open an RDMA event channel");
	}
	if (status)
		verbs_disconnect(&verbs->channel);
	else
		*opened = verbs;
	return status;
}

static int watch(struct verbs_channel *verbs)
{
	struct loop *loop = &verbs->channel.host->loop;
	return loop_watch(loop, verbs->events->fd, EPOLLIN | EPOLLET, verbs->channel.source)
		       ?: loop_watch(loop, verbs->wakeups->fd, EPOLLIN | EPOLLET, verbs->channel.source);
}

/* Connects or accepts. Only the origin ever reads. */
static int make_offer(struct verbs_channel *verbs, unsigned reads)
{
	struct offer offer = {
		.hello = verbs->owner ? (struct hello){.magic = WELCOME_MAGIC} : verbs->channel.hello,
		.ring_size = (uint32_t)verbs->outbound.size,
		.ring_rkey = verbs->inbound_mr->rkey,
		.resuming = verbs->state == RESUMING,
		.token = verbs->token,
	};
	struct rdma_conn_param parameters = {
		.private_data = &offer,
		.private_data_len = sizeof(offer),
		.responder_resources = verbs->owner ? (uint8_t)reads : 0,
		.initiator_depth = verbs->owner ? 0 : (uint8_t)reads,
		.retry_count = RETRIES,
		.rnr_retry_count = 7,
		.qp_num = verbs->qp->qp_num,
	};
	if ((verbs->owner ? rdma_accept : rdma_connect)(verbs->id, &parameters))
		return system_fault("connect a queue pair");
	return 0;
}

/* Both rings take the smaller size. Room is acknowledged by quarters, which a claim and its skip must leave over. */
static int take_offer(struct verbs_channel *verbs, const struct offer *offer)
{
	if (offer->ring_size < RING_SIZE_MIN || !powerof2(offer->ring_size))
		return protocol_fault("an impossible ring");
	if (!verbs->channel.chunk) {
		verbs->outbound.size = MIN(verbs->outbound.size, offer->ring_size);
		verbs->channel.chunk = verbs->outbound.size / 8 * 3;
		verbs->peer_rkey = offer->ring_rkey;
	}
	return 0;
}

/* The peer's rights on the queue pair are known only now, hence INIT again. */
static int make_ready(struct verbs_channel *verbs)
{
	return queue_pair_advance(verbs, IBV_QPS_INIT)
		       ?: queue_pair_advance(verbs, IBV_QPS_RTR) ?: queue_pair_advance(verbs, IBV_QPS_RTS);
}

static int finish_connecting(struct verbs_channel *verbs, const struct cm_event *event)
{
	if (event->offer.hello.magic != WELCOME_MAGIC)
		return fault(ECONNRESET, "something else listens on its port");
	int status = take_offer(verbs, &event->offer);
	/* On iWARP the kernel has done the rest. */
	if (!status && event->type == RDMA_CM_EVENT_CONNECT_RESPONSE)
		status = make_ready(verbs) ?: rdma_establish(verbs->id) ? system_fault("connect a queue pair") : 0;
	if (status)
		return status;
	if (verbs->old_id)
		rdma_destroy_id(verbs->old_id);
	verbs->old_id = nullptr;
	verbs->state = CONNECTED;
	work_post(verbs);
	return 0;
}

static int take_event(struct verbs_channel *verbs, const struct cm_event *event)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		verbs->channel.reached = true;
		return rdma_resolve_route(verbs->id, RESOLVE_MS) ? system_fault("resolve its RDMA route") : 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return queue_pair_open(verbs) ?: make_offer(verbs, verbs->path->reads_out);
	case RDMA_CM_EVENT_CONNECT_RESPONSE:
	case RDMA_CM_EVENT_ESTABLISHED:
		return verbs->owner ? 0 : finish_connecting(verbs, event);
	case RDMA_CM_EVENT_ADDR_CHANGE:
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
		return 0;
	case RDMA_CM_EVENT_DISCONNECTED:
		return fault(ECONNRESET, "its process has ended, or closed the connection");
	case RDMA_CM_EVENT_REJECTED:
		if (event->offer.hello.magic == WELCOME_MAGIC)
			return fault(EBUSY, "the owner has no descriptor left");
		return fault(ECONNRESET, "the RDMA connection was refused");
	default:
		return fault(ECONNRESET, "%s", rdma_event_str(event->type));
	}
}

/* Gives the channel the id of the listener's request, if there is one, and a new queue pair. */
static int take_request(struct verbs_channel *verbs)
{
	pthread_mutex_lock(&verbs->path->lock);
	struct cm_event *request = verbs->request;
	verbs->request = nullptr;
	pthread_mutex_unlock(&verbs->path->lock);
	if (!request || verbs->channel.broken) {
		refuse_request(request, false);
		return 0;
	}
	if (verbs->id)
		rdma_destroy_id(verbs->id);
	verbs->id = request->id;
	int status = rdma_migrate_id(verbs->id, verbs->events) ? system_fault("take over an RDMA connection")
							       : take_offer(verbs, &request->offer) ?: queue_pair_open(verbs);
	verbs->state = CONNECTED;
	status = status ?: make_ready(verbs) ?: make_offer(verbs, MIN(request->reads_wanted, verbs->path->reads_in));
	if (status)
		rdma_reject(verbs->id, nullptr, 0);
	else
		work_post(verbs); /* What the old queue pair had not finished. */
	free(request);
	return status;
}

void connection_poll(struct verbs_channel *verbs)
{
	defer_cancellation();
	if (verbs->owner && take_request(verbs))
		verbs_break(verbs);
	for (struct cm_event event; read_event(verbs->events, &event);)
		if (event.id == verbs->id && !verbs->channel.broken && (verbs->failure = take_event(verbs, &event)))
			verbs_break(verbs);
}

int verbs_connect(struct path *path, const struct contact *contact, unsigned way, struct source *source,
		  struct counters *counters, struct channel **channel)
{
	struct address there;
	struct subnet here;
	if (!address_set_get(&contact->addresses, way, &there) || !(contact->addresses.rdma >> way & 1))
		return -ENOENT;
	if (!network_nearest(path->host, &there, true, &here))
		return fault(EAFNOSUPPORT, "this RDMA device has no address of that family");
	struct verbs_channel *verbs;
	int status = channel_open(verbs_path_of(path), false, &verbs);
	if (status)
		return status;
	verbs->channel.source = source;
	verbs->channel.counters = counters;
	address_to_socket(&here.address, 0, &verbs->here);
	address_to_socket(&there, contact->verbs_port, &verbs->there);
	status = getrandom(&verbs->token, sizeof(verbs->token), 0) < 0 ? system_fault("draw random bytes")
									: watch(verbs) ?: verbs_resolve(verbs);
	if (status)
		verbs_disconnect(&verbs->channel);
	else
		*channel = &verbs->channel;
	return status;
}

int verbs_establish(struct channel *channel)
{
	struct verbs_channel *verbs = verbs_of(channel);
	connection_poll(verbs);
	bool passing = verbs->failure == -EBUSY || is_shortage(verbs->failure);
	if (channel->broken)
		return fault(passing ? -verbs->failure : ECONNRESET, "%s", verbs->cause);
	return verbs->state == CONNECTED ? 0 : -EAGAIN;
}

int verbs_accept(struct channel *channel)
{
	return watch(verbs_of(channel)) ?: take_request(verbs_of(channel));
}

/* Leaves the request to its channel, which is under another lock. Takes it over only if it returns 0. */
static int pass_on(struct verbs_path *path, struct cm_event *request)
{
	struct host *host = path->path.host;
	struct verbs_channel *verbs;
	struct address called = address_from_socket(rdma_get_local_addr(request->id));
	struct subnet local;
	if (!hello_matches(&request->offer.hello, &host->identity) || !network_nearest(host, &called, true, &local) ||
	    !address_equals(&local.address, &called) || request->id->verbs->device != path->device->device)
		return fault(EACCES, "it lacks this context's secret, or called another address");
	if (!request->offer.resuming) {
		if (!host->greet(host, &request->offer.hello))
			return fault(ECONNRESET, "it is leaving");
		int status = channel_open(path, true, &verbs);
		if (status)
			return status;
		verbs->request = request;
		verbs->channel.hello = request->offer.hello;
		verbs->token = request->offer.token;
		if ((status = host->adopt(host, &verbs->channel)))
			path_report_refusal(&path->path, status);
		return 0;
	}
	pthread_mutex_lock(&path->lock);
	LIST_FOREACH(verbs, &path->accepted, in_accepted)
		if (verbs->token == request->offer.token && !verbs->request)
			break;
	if (verbs) {
		verbs->request = request;
		store_relaxed(&verbs->channel.source->signalled, true);
		loop_heat(&host->loop, verbs->channel.source, true);
	}
	pthread_mutex_unlock(&path->lock);
	return verbs ? 0 : fault(ECONNRESET, "the connection that it would resume has ended");
}

void verbs_listen(struct verbs_path *path)
{
	struct cm_event *request = malloc(sizeof(*request));
	if (request && read_event(path->events, request) && request->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
		int status = pass_on(path, request);
		if (status) {
			path_report_refusal(&path->path, status);
			refuse_request(request, status == -EMFILE || status == -ENFILE);
		}
	} else {
		free(request);
	}
	loop_rewatch(&path->path.host->loop, path->events->fd, EPOLLIN | EPOLLONESHOT, path->source);
}
