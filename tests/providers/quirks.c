/* SPDX-License-Identifier: BSD-3-Clause */
#include "quirks.h"

#include <dlfcn.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>

#define original(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

/* The device sees a send request's place in line, marked so, instead of its id. */
constexpr uint64_t SEND_MARK = UINT64_C(0x5e) << 56;

struct send_queue {
	struct send_queue *next;
	uint32_t number, inline_max, depth;
	uint64_t posted, retired;
	bool failed;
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
	quirks.most_pieces = MAX(quirks.most_pieces, (unsigned)request.num_sge);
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
	int found = device.poll_cq(cq, max, completions), count = 0;

	for (int i = 0; i < found; i++)
		if (!quirks.acknowledgements_late || completions[i].wr_id >> 56 != SEND_MARK >> 56)
			completions[count++] = completions[i];
	for (struct ibv_wc *completion = completions; completion < completions + count; completion++) {
		if (completion->wr_id >> 56 != SEND_MARK >> 56)
			continue;
		struct send_queue *queue = find(completion->qp_num);
		if (queue->failed)
			completion->status = IBV_WC_WR_FLUSH_ERR;
		else if ((queue->failed = atomic_exchange(&quirks.acknowledgements_lost, false)))
			completion->status = IBV_WC_RETRY_EXC_ERR;
		if (completion->status == IBV_WC_SUCCESS)
			queue->retired = completion->wr_id - SEND_MARK;
		completion->wr_id = queue->ids[queue->retired++ % queue->depth];
		if (completion->status != IBV_WC_REM_ACCESS_ERR && completion->status != IBV_WC_RETRY_EXC_ERR)
			continue;
		if (quirks.before_refusal)
			quirks.before_refusal();
		quirks.refusals++;
	}
	return count;
}

/* What is kept about a queue or a registration. */
static struct note {
	const void *object;
	struct ibv_mr *charge;
	size_t writable_bytes;
	bool armed;
} notes[4096];

static struct note *note_on(const void *object)
{
	static struct note *end = notes;
	struct note *note = notes, *vacant = nullptr;

	pthread_mutex_lock(&lock);
	for (; note < end && note->object != object; note++)
		vacant = note->object ? vacant : note;
	if (note == end)
		*(note = vacant ?: end++) = (struct note){.object = object};
	pthread_mutex_unlock(&lock);
	return note;
}

static void forget(const void *object)
{
	struct note *note = note_on(object);

	if (note->charge) {
		struct ibv_pd *domain = note->charge->pd;

		original(ibv_dereg_mr)(note->charge);
		ibv_dealloc_pd(domain);
	}
	quirks.writable_bytes -= note->writable_bytes;
	pthread_mutex_lock(&lock);
	note->object = nullptr;
	pthread_mutex_unlock(&lock);
}

static size_t power_of_two(size_t least)
{
	size_t size = 4096;

	while (size < least)
		size *= 2;
	return size;
}

static bool charge(const void *queue, struct ibv_context *context, size_t bytes)
{
	alignas(4096) static char pages[1 << 21];

	if (!quirks.queues_are_charged)
		return true;
	struct ibv_pd *domain = original(ibv_alloc_pd)(context);
	if ((note_on(queue)->charge = original(ibv_reg_mr)(domain, pages, bytes, 0)))
		return true;
	ibv_dealloc_pd(domain);
	return false;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	struct pollfd unread = {.fd = cq->channel->fd, .events = POLLIN};
	bool was_armed = __atomic_exchange_n(&note_on(cq)->armed, true, __ATOMIC_SEQ_CST);

	return was_armed && poll(&unread, 1, 0) == 1 ? 0 : device.req_notify_cq(cq, solicited_only);
}

static struct ibv_context *_Atomic last_context;
static atomic_int injection_fd;
static _Atomic enum ibv_event_type injected_event;

struct ibv_context *ibv_open_device(struct ibv_device *wanted)
{
	struct ibv_context *context = original(ibv_open_device)(wanted);

	if (context && quirks.sysfs)
		snprintf(wanted->ibdev_path, sizeof(wanted->ibdev_path), "%s/%s", quirks.sysfs, wanted->name);
	last_context = context;
	quirks.iwarp = wanted->transport_type == IBV_TRANSPORT_IWARP;
	return context;
}

/* An injected event wakes whoever watches the device's descriptor. */
int epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	if (quirks.takes_injected_events && operation == EPOLL_CTL_ADD && last_context && fd == last_context->async_fd)
		original(epoll_ctl)(epoll_fd, operation, injection_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), event);
	return original(epoll_ctl)(epoll_fd, operation, fd, event);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	int code = original(ibv_query_device)(context, attributes);

	if (quirks.lacks_srq)
		attributes->max_srq = 0;
	attributes->vendor_id = quirks.vendor ?: attributes->vendor_id;
	return code;
}

void quirks_inject_event(enum ibv_event_type type)
{
	injected_event = type;
	eventfd_write(injection_fd, 1);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	if (!quirks.takes_injected_events)
		return original(ibv_get_async_event)(context, event);
	*event = (struct ibv_async_event){.element.port_num = 1, .event_type = injected_event};
	return eventfd_read(injection_fd, &(eventfd_t){});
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

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *channel,
			     int vector)
{
	struct ibv_cq *cq = original(ibv_create_cq)(context, entries, user, channel, vector);

	quirks.completion_queues++;
	if (!cq || charge(cq, context, power_of_two(((size_t)entries + 1) * 64)))
		return cq;
	ibv_destroy_cq(cq);
	errno = ENOMEM;
	return nullptr;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attributes)
{
	size_t bytes = power_of_two(((size_t)attributes->attr.max_wr + 1) * 32);
	struct ibv_srq *srq = original(ibv_create_srq)(domain, attributes);

	quirks.shared_receive_queues++;
	if (!srq || charge(srq, domain->context, bytes))
		return srq;
	ibv_destroy_srq(srq);
	errno = ENOMEM;
	return nullptr;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	forget(cq);
	return original(ibv_destroy_cq)(cq);
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	forget(srq);
	return original(ibv_destroy_srq)(srq);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	forget(qp);
	return original(ibv_destroy_qp)(qp);
}

/* Each send entry has room for binding a window, 192 bytes, and then for the pieces or the inline data. */
static size_t mlx5_queue_pair_size(const struct ibv_qp_init_attr *attributes)
{
	const struct ibv_qp_cap *wanted = &attributes->cap;
	size_t entry = roundup(192 + MAX(16 * wanted->max_send_sge, wanted->max_inline_data + 4), 64);

	return power_of_two(entry * wanted->max_send_wr) +
	       (attributes->srq ? 0 : power_of_two(wanted->max_recv_wr * 16UL));
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
	struct ibv_qp_cap *granted = &attributes->cap;

	if (granted->max_inline_data > quirks.inline_limit) {
		errno = EINVAL;
		return nullptr;
	}
	if (quirks.before_queue_pair)
		quirks.before_queue_pair();
	size_t bytes = mlx5_queue_pair_size(attributes);
	struct ibv_qp *qp = original(ibv_create_qp)(domain, attributes);
	if (!qp)
		return nullptr;
	if (!charge(qp, domain->context, bytes)) {
		ibv_destroy_qp(qp);
		errno = ENOMEM;
		return nullptr;
	}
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
	if (!status)
		__atomic_store_n(&note_on(*cq)->armed, false, __ATOMIC_SEQ_CST);
	return status;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	if (mask & IBV_QP_AV) {
		quirks.traffic_class = attributes->ah_attr.grh.traffic_class;
		quirks.device = qp->context->device->name;
	}
	return original(ibv_modify_qp)(qp, attributes, mask);
}

/* The header turns every other form into this one, when the access flags are not constant. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *bytes, size_t length, uint64_t address, unsigned access)
{
	if (quirks.before_registration)
		quirks.before_registration();
	struct ibv_mr *mr = original(ibv_reg_mr_iova2)(domain, bytes, length, address, access);

	quirks.registrations++;
	if (mr && access & IBV_ACCESS_REMOTE_WRITE)
		quirks.writable_bytes += note_on(mr)->writable_bytes = length;
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	if (quirks.deregistrations_fail)
		return EBUSY;
	forget(mr);
	return original(ibv_dereg_mr)(mr);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **taken)
{
	int status = original(rdma_get_cm_event)(channel, taken);
	struct rdma_cm_event *event = status ? nullptr : *taken;

	if (!event || !(atomic_fetch_and(&quirks.failing_steps, ~(1U << event->event)) >> event->event & 1))
		return status;
	bool rejected = event->event == RDMA_CM_EVENT_CONNECT_RESPONSE;
	event->status = rejected ? 10 /* Stale connection. */ : -ETIMEDOUT;
	event->event = rejected ? RDMA_CM_EVENT_REJECTED : event->event + 1; /* Each step's error follows it. */
	return 0;
}
