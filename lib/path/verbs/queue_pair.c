/* SPDX-License-Identifier: BSD-3-Clause */
/* Makes a channel's queue pairs, and gives it buffers of the size that RLIMIT_MEMLOCK and its peers leave room for. */
#include "path/verbs/verbs.h"

#include <stdlib.h>

constexpr uint8_t ACK_TIMEOUT_MAX = 18; /* 4.096 us << 18 is about a second. */
constexpr uint8_t RNR_TIMER = 12;	/* 0.64 ms. Credits should make it needless. */
/* Unless so short a payload is inline, siw's own thread may read it from whichever process ran last. */
constexpr unsigned SIW_INLINE_MIN = 32;
constexpr unsigned CHAIN_MAX = 64;
constexpr unsigned ROOMY_CHANNELS = 4;

static const struct sizes {
	size_t memlock; /* The least limit that affords them. */
	size_t ring, bounce;
	unsigned depth, cells, group;
} all_sizes[] = {
	{4 * MIB, 64 * KIB, 64 * KIB, UINT16_MAX, CELLS_MAX, 64}, /* A device's first few. */
	{MIB, 16 * KIB, 8 * KIB, 80, CELLS_MAX, 64},		  /* So many work requests take 32 KiB on mlx5. */
	{0, RING_SIZE_MIN, 4 * KIB, 32, 0, 2},
};

/* The longest for which all the retries fit the context's timeout. */
static uint8_t ack_timeout(const struct options *options)
{
	uint8_t exponent = ACK_TIMEOUT_MAX;
	while ((RETRIES + 2) * ((uint64_t)4096 << exponent) > options->timeout * SECOND)
		exponent--;
	return exponent;
}

uint64_t retry_time(const struct options *options)
{
	return (RETRIES + 1) * ((uint64_t)4096 << ack_timeout(options));
}

static int advance(struct verbs_channel *verbs, struct queue_pair *pair, enum ibv_qp_state state)
{
	struct ibv_qp_attr attributes = {.qp_state = state};
	int mask;
	if (rdma_init_qp_attr(verbs->connection.id, &attributes, &mask))
		return system_fault("ask for a queue pair's settings");
	attributes.min_rnr_timer = RNR_TIMER;
	attributes.retry_cnt = RETRIES;
	attributes.timeout = ack_timeout(&verbs->channel.host->options);
	attributes.max_dest_rd_atomic = (uint8_t)MIN(attributes.max_dest_rd_atomic, verbs->device->reads);
	attributes.max_rd_atomic = (uint8_t)MIN(attributes.max_rd_atomic, verbs->device->reads);
	return (errno = ibv_modify_qp(pair->qp, &attributes, mask)) ? system_fault("set up a queue pair") : 0;
}

/* The peer's rights on the queue pair are known only now, hence INIT again. */
int queue_pair_ready(struct verbs_channel *verbs, struct queue_pair *pair)
{
	return advance(verbs, pair, IBV_QPS_INIT)
		       ?: advance(verbs, pair, IBV_QPS_RTR) ?: advance(verbs, pair, IBV_QPS_RTS);
}

void queue_pair_stop(struct verbs_channel *verbs, struct queue_pair *pair)
{
	ibv_modify_qp(pair->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
	group_detach(verbs, pair);
}

void queue_pair_close(struct verbs_channel *verbs, struct queue_pair *pair)
{
	if (!pair)
		return;
	queue_pair_stop(verbs, pair);
	ibv_destroy_qp(pair->qp);
	free(pair);
}

static struct ibv_qp *create(const struct verbs_channel *verbs, uint32_t *inline_max)
{
	const struct group *group = verbs->group;
	uint32_t receives = group->srq ? 0 : UPDATE_SLOTS;
	struct ibv_qp_init_attr wanted = {
		.send_cq = group->cq,
		.recv_cq = group->cq,
		.srq = group->srq,
		.cap = {(uint32_t)verbs->depth, receives, verbs->owner ? 1 : verbs->device->pieces, 1, *inline_max},
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *qp = ibv_create_qp(verbs->device->domain, &wanted);
	if (qp)
		*inline_max = MIN(*inline_max, wanted.cap.max_inline_data);
	return qp;
}

void channel_free_resources(struct verbs_channel *verbs)
{
	if (verbs->group)
		group_leave(verbs);
	pinned_buffer_close(&verbs->inbound);
	pinned_buffer_close(&verbs->own_bounce);
	free(verbs->works);
	verbs->works = nullptr;
	verbs->device->roomy_channels -= verbs->connection.roomy;
	verbs->connection.roomy = false;
}

static bool make_works(struct verbs_channel *verbs, unsigned depth)
{
	verbs->depth = MIN(MIN(depth, verbs->device->depth), verbs->owner ? OWNER_DEPTH : depth);
	verbs->mask = UINT32_MAX >> __builtin_clz((unsigned)verbs->depth - 1);
	verbs->chain = MIN(verbs->depth / 2, CHAIN_MAX);
	verbs->allowance = MIN(verbs->depth, OWN_SEND_ENTRIES);
	verbs->works = calloc(verbs->mask + 1, sizeof(*verbs->works));
	for (uint64_t i = 0; verbs->works && i <= verbs->mask; i++) {
		verbs->works[i].request.next = &work_at(verbs, i + 1)->request;
		verbs->works[i].request.sg_list = verbs->works[i].pieces;
	}
	return verbs->works;
}

/* The inbound buffer is all that the peer can reach: the ring, and at an owner the cells. */
static struct ibv_qp *create_first(struct verbs_channel *verbs, const struct sizes *sizes)
{
	struct device *device = verbs->device;
	verbs->ring_size = sizes->ring;
	verbs->cell_count = verbs->owner ? sizes->cells : 0;
	/* Groups grow with the job, so that thousands of channels need few. */
	unsigned group = sizes->group * (device->channels > 256 ? 4 : device->channels > 128 ? 2 : 1);
	unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
	bool equipped = !group_join(verbs, group) && make_works(verbs, sizes->depth) &&
			pinned_buffer_open(device, &verbs->inbound,
					   sizes->ring + verbs->cell_count * sizeof(struct cell), access) &&
			pinned_buffer_open(device, &verbs->own_bounce, sizes->bounce, sink_access(device));
	/* No attribute gives the inline limit. */
	uint32_t inline_max = MAX(verbs->channel.host->options.verbs_inline, device->is_siw ? SIW_INLINE_MIN : 0);
	for (; equipped; inline_max /= 2) {
		struct ibv_qp *qp = create(verbs, &inline_max);
		verbs->inline_max = inline_max;
		if (qp)
			return qp;
		equipped = inline_max;
	}
	int code = errno;
	channel_free_resources(verbs);
	errno = code;
	return nullptr;
}

static struct ibv_qp *create_largest_first(struct verbs_channel *verbs)
{
	struct verbs_path *path = verbs->path;
	const struct sizes *sizes = all_sizes + (verbs->device->roomy_channels >= ROOMY_CHANNELS);
	const struct sizes *smallest = all_sizes + array_length(all_sizes) - 1;
	for (errno = ENOMEM; sizes < smallest; sizes++) {
		struct ibv_qp *qp = path->memlock >= sizes->memlock ? create_first(verbs, sizes) : nullptr;
		verbs->connection.roomy = qp && sizes == all_sizes;
		verbs->device->roomy_channels += verbs->connection.roomy;
		if (qp)
			return qp;
	}
	report_unpinned(path, "a connection's buffer", smallest[-1].ring, "is cut down, which is slower");
	struct ibv_qp *qp;
	while (!(qp = create_first(verbs, smallest)) && reserve_spend(path))
		;
	return qp;
}

/* A replacement must take all that its predecessor was given. */
int queue_pair_open(struct verbs_channel *verbs, struct queue_pair **opened)
{
	struct queue_pair *pair = calloc(1, sizeof(*pair));
	if (pair)
		pair->qp = verbs->works ? create(verbs, &(uint32_t){(uint32_t)verbs->inline_max})
					: create_largest_first(verbs);
	if (!pair || !pair->qp) {
		int status =
			(errno == ENOMEM || errno == EPERM) && verbs->path->memlock != SIZE_MAX
				? fault(ENOBUFS, "cannot pin a connection's buffers; raise RLIMIT_MEMLOCK (ulimit -l)")
				: system_fault("make a queue pair");
		free(pair);
		return status;
	}
	*opened = pair;
	return advance(verbs, pair, IBV_QPS_INIT) ?: group_attach(verbs, pair);
}
