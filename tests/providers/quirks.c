/* SPDX-License-Identifier: BSD-3-Clause */
#include "quirks.h"

#include <dlfcn.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>

#define original(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

/* The device sees a send request's place in line, marked so, instead of its id. */
constexpr uint64_t SEND_MARK = UINT64_C(0x5e) << 56;

struct send_queue {
	struct send_queue *next;
	uint32_t number, inline_max, depth;
	uint64_t posted, retired;
	uint64_t ids[];
};

struct quirks quirks = {.inline_limit = UINT_MAX, .inline_granted = UINT_MAX};

static struct ibv_context_ops device;
static struct send_queue *newest;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct send_queue *find(uint32_t number)
{
	pthread_mutex_lock(&lock);
	struct send_queue *queue = newest;
	pthread_mutex_unlock(&lock);
	while (queue->number != number)
		queue = queue->next;
	return queue;
}

static int post_one(struct ibv_qp *qp, struct ibv_send_wr request)
{
	struct send_queue *queue = find(qp->qp_num);
	bool is_inline = request.send_flags & IBV_SEND_INLINE;

	if (queue->posted - queue->retired == queue->depth ||
	    (is_inline && request.num_sge && request.sg_list->length > queue->inline_max))
		return ENOMEM;
	quirks.inlined += is_inline && request.num_sge;
	if (quirks.before_request)
		quirks.before_request(&request);
	queue->ids[queue->posted % queue->depth] = request.wr_id;
	request.wr_id = SEND_MARK | queue->posted++;
	request.next = nullptr;
	return device.post_send(qp, &request, &(struct ibv_send_wr *){});
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	*refused = nullptr;
	if (quirks.posts_fail)
		return EIO;
	for (; request; request = request->next) {
		int code = post_one(qp, *request);

		if (code) {
			*refused = request;
			return code;
		}
	}
	return 0;
}

static int poll_cq(struct ibv_cq *cq, int max, struct ibv_wc *completions)
{
	int count = device.poll_cq(cq, max, completions);

	for (struct ibv_wc *completion = completions; completion < completions + count; completion++) {
		if (completion->wr_id >> 56 != SEND_MARK >> 56)
			continue;
		struct send_queue *queue = find(completion->qp_num);
		if (completion->status == IBV_WC_SUCCESS)
			queue->retired = completion->wr_id - SEND_MARK;
		completion->wr_id = queue->ids[queue->retired++ % queue->depth];
		if (completion->status != IBV_WC_REM_ACCESS_ERR)
			continue;
		if (quirks.before_refusal)
			quirks.before_refusal();
		quirks.refusals++;
	}
	return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	struct pollfd unread = {.fd = cq->channel->fd, .events = POLLIN};

	return poll(&unread, 1, 0) == 1 ? 0 : device.req_notify_cq(cq, solicited_only);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	pthread_mutex_lock(&lock);
	if (!device.post_send)
		device = context->ops;
	pthread_mutex_unlock(&lock);
	context->ops.post_send = post_send;
	context->ops.poll_cq = poll_cq;
	context->ops.req_notify_cq = req_notify_cq;
	return original(ibv_alloc_pd)(context);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
	struct ibv_qp_cap *granted = &attributes->cap;

	if (granted->max_inline_data > quirks.inline_limit) {
		errno = EINVAL;
		return nullptr;
	}
	struct ibv_qp *qp = original(ibv_create_qp)(domain, attributes);
	if (!qp)
		return nullptr;
	if (granted->max_inline_data > quirks.inline_granted)
		granted->max_inline_data = quirks.inline_granted;
	struct send_queue *queue = calloc(1, sizeof(*queue) + granted->max_send_wr * sizeof(*queue->ids));
	if (!queue)
		abort();
	pthread_mutex_lock(&lock);
	*queue = (struct send_queue){.next = newest,
				     .number = qp->qp_num,
				     .inline_max = granted->max_inline_data,
				     .depth = granted->max_send_wr};
	newest = queue;
	pthread_mutex_unlock(&lock);
	return qp;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	int status = original(ibv_get_cq_event)(channel, cq, cq_context);

	quirks.events += !status;
	return status;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return quirks.deregistrations_fail ? EBUSY : original(ibv_dereg_mr)(mr);
}
