/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A completion queue and receive buffers that channels share. Whoever polls it leaves each completion with its channel.
 *
 * Neither can run out, whatever other channels do. Each has UPDATE_SLOTS receives to count on. An error completes every
 * request, signalled or not, so each also has entries of its own for those, and borrows more before it posts more.
 */
#include "path/verbs/verbs.h"

#include <stdlib.h>
#include <sys/timerfd.h>

constexpr uint64_t RECEIVE_ID = (uint64_t)1 << 63;

static struct loop *loop_of(const struct device *device)
{
	return &device->path->path.host->loop;
}

void channel_wake(struct verbs_channel *verbs, bool soon)
{
	if (!atomic_load(&verbs->armed) || !atomic_exchange(&verbs->armed, false)) /* Pairs with verbs_arm. */
		return;
	store_relaxed(&verbs->channel.source->signalled, true);
	loop_heat(&verbs->channel.host->loop, verbs->channel.source, soon);
}

void channel_call_service(struct verbs_channel *verbs)
{
	struct verbs_path *path = verbs->path;
	pthread_mutex_lock(&path->lock);
	if (!verbs->calling)
		STAILQ_INSERT_TAIL(&path->callers, verbs, in_callers);
	verbs->calling = true;
	verbs->has_left = verbs->closed;
	timerfd_settime(path->timer_fd, 0, &(struct itimerspec){.it_value.tv_nsec = 1}, nullptr);
	pthread_mutex_unlock(&path->lock);
}

static struct update *slot_at(const struct group *group, size_t slot)
{
	return (struct update *)group->updates.bytes + slot;
}

struct update *group_send_slot(const struct verbs_channel *verbs, uint32_t number)
{
	return slot_at(verbs->group, (verbs->group->capacity + verbs->seat) * UPDATE_SLOTS + number % UPDATE_SLOTS);
}

static int post_receive(struct group *group, struct ibv_qp *qp, size_t slot)
{
	struct ibv_sge piece = {(uintptr_t)slot_at(group, slot), sizeof(struct update), group->updates.mr->lkey};
	struct ibv_recv_wr request = {.wr_id = RECEIVE_ID | slot, .sg_list = &piece, .num_sge = 1}, *refused;
	int code =
		group->srq ? ibv_post_srq_recv(group->srq, &request, &refused) : ibv_post_recv(qp, &request, &refused);
	return code ? fault(EIO, "cannot post a receive") : 0;
}

static struct seat *find_seat(struct group *group, uint32_t number)
{
	uint8_t *hint = &group->seat_hints[number % array_length(group->seat_hints)];
	for (unsigned i = 0, at = *hint; i < group->capacity; i++, at = (at + 1) % group->capacity) {
		if (group->seats[at].number == number && group->seats[at].pair) {
			*hint = (uint8_t)at;
			return &group->seats[at];
		}
	}
	return nullptr;
}

static void deliver(struct verbs_channel *verbs, const struct update *update)
{
	uint32_t number = load_relaxed(&verbs->updates_received) + 1;
	/* The acquire pairs with take_updates. */
	if (update->number != number || number - load_acquire(&verbs->updates_freed) > UPDATE_SLOTS) {
		atomic_store(&verbs->overrun, true);
		return;
	}
	verbs->received[number % UPDATE_SLOTS] = *update;
	atomic_store(&verbs->updates_received, number); /* Pairs with take_updates, also behind verbs_arm. */
}

/* The stores pair with work_reap, also behind verbs_arm. */
static void take_completion(struct group *group, const struct ibv_wc *completion, const struct verbs_channel *poller)
{
	struct seat *seat = find_seat(group, completion->qp_num);
	bool is_receive = completion->wr_id & RECEIVE_ID, succeeded = completion->status == IBV_WC_SUCCESS;
	size_t slot = completion->wr_id & ~RECEIVE_ID;
	if (seat && !succeeded && (!load_relaxed(&seat->pair->failure) || completion->status != IBV_WC_WR_FLUSH_ERR)) {
		store_relaxed(&seat->pair->failed_work, completion->wr_id);
		atomic_store(&seat->pair->failure, completion->status);
	} else if (seat && succeeded && is_receive && !completion->byte_len) {
		atomic_store(&seat->channel->peer_has_left, true);
	} else if (seat && succeeded && is_receive) {
		deliver(seat->channel, slot_at(group, slot));
	} else if (seat && succeeded) {
		counter_add(&seat->pair->completions, 1);
		atomic_store(&seat->pair->completed, completion->wr_id + 1);
	}
	if (is_receive && (group->srq || (seat && succeeded)))
		post_receive(group, seat ? seat->pair->qp : nullptr, slot);
	if (seat)
		channel_wake(seat->channel, poller && seat->channel != poller);
}

/* The channels that it wakes are then hot, and whoever steps a group goes on to step those. */
static bool dispatch(struct group *group, const struct verbs_channel *poller)
{
	struct ibv_wc completions[16];
	bool worked = false;
	for (int count = array_length(completions); count == array_length(completions); worked |= count > 0) {
		count = ibv_poll_cq(group->cq, array_length(completions), completions);
		for (int i = 0; i < count; i++)
			take_completion(group, &completions[i], poller);
	}
	if (worked)
		source_note_work(group->source);
	return worked;
}

void group_poll(struct verbs_channel *verbs)
{
	if (source_try_lock(verbs->group->source)) {
		dispatch(verbs->group, verbs);
		source_unlock(verbs->group->source);
	}
}

static bool step(void *group, bool)
{
	return dispatch(group, nullptr);
}

/* Some NICs ignore an arm that comes behind an unread event. */
static bool arm(void *object)
{
	struct group *group = object;
	if (!atomic_exchange(&group->notifying, true))
		ibv_req_notify_cq(group->cq, 0);
	return !dispatch(group, nullptr);
}

bool groups_take_wakeup(void *object, bool)
{
	struct device *device = object;
	struct ibv_cq *cq;
	struct group *group;
	if (ibv_get_cq_event(device->wakeups, &cq, (void **)&group)) {
		if (errno != EAGAIN) /* The device has gone. */
			loop_unwatch(loop_of(device), device->wakeups->fd);
		return false;
	}
	ibv_ack_cq_events(cq, 1);
	atomic_store(&group->notifying, false);
	loop_heat(loop_of(device), group->source, false);
	source_step(group->source, false);
	/* A link's own thread may be asleep, and callers that hold the lease seldom step other threads' links. */
	for_each_hot(source, loop_of(device))
	{
		if (load_relaxed(&source->signalled) && load_relaxed(&source->poller) != ANY_POLLER)
			source_step(source, false);
	}
	return false;
}

static void group_close(struct group *group)
{
	if (group->source) {
		source_lock(group->source);
		loop_remove(loop_of(group->device), group->source);
		source_unlock(group->source);
	}
	if (group->srq)
		ibv_destroy_srq(group->srq);
	if (group->cq)
		ibv_destroy_cq(group->cq);
	pinned_buffer_close(&group->updates);
	pinned_buffer_close(&group->scratch);
	LIST_REMOVE(group, in_device);
	free(group);
}

/* Both queues ask for one entry under a power of two, since NICs add one and round up. */
static int group_open(struct device *device, unsigned capacity, struct group **opened)
{
	static const struct source_handlers handlers = {.step = step, .arm = arm};
	struct group *group = calloc(1, sizeof(*group) + capacity * sizeof(*group->seats));
	if (!group)
		return fault(ENOMEM, "out of memory");
	group->capacity = capacity;
	group->device = device;
	LIST_INSERT_HEAD(&device->groups, group, in_device);
	unsigned entries = capacity * ENTRIES_PER_SEAT - 1, slots = capacity * UPDATE_SLOTS;
	group->spare_entries = (int)(entries - capacity * (UPDATE_SLOTS + OWN_SEND_ENTRIES));
	struct ibv_srq_init_attr receives = {.attr = {.max_wr = slots - 1, .max_sge = 1}};
	bool made = pinned_buffer_open(device, &group->updates, 2 * sizeof(struct update) * slots,
				       IBV_ACCESS_LOCAL_WRITE) &&
		    pinned_buffer_open(device, &group->scratch, 2 * (size_t)capacity, sink_access(device)) &&
		    (group->cq = ibv_create_cq(device->context, (int)entries, group, device->wakeups, 0)) &&
		    (!device->has_srq || (group->srq = ibv_create_srq(device->domain, &receives)));
	int status = made ? 0 : system_fault("make a completion queue");
	for (unsigned slot = 0; !status && group->srq && slot < slots - 1; slot++)
		status = post_receive(group, nullptr, slot);
	if (status || !(group->source = loop_add(loop_of(device), &handlers, group))) {
		group_close(group);
		return status ?: -ENOMEM;
	}
	store_relaxed(&group->source->poller, ANY_POLLER);
	arm(group);
	source_unlock(group->source);
	*opened = group;
	return 0;
}

int group_join(struct verbs_channel *verbs, unsigned capacity)
{
	struct device *device = verbs->device;
	struct group *group;
	LIST_FOREACH(group, &device->groups, in_device)
		if (group->population < group->capacity)
			break;
	int status = group ? 0 : group_open(device, MIN(capacity, device->group_max), &group);
	if (status)
		return status;
	for (verbs->seat = 0; group->seats[verbs->seat].channel; verbs->seat++)
		;
	group->seats[verbs->seat].channel = verbs;
	group->population++;
	verbs->group = group;
	return 0;
}

void group_leave(struct verbs_channel *verbs)
{
	verbs->group->seats[verbs->seat].channel = nullptr;
	verbs->group->population--;
	verbs->group = nullptr;
}

void groups_close_empty(struct device *device)
{
	for (struct group *group = LIST_FIRST(&device->groups), *next; group; group = next) {
		next = LIST_NEXT(group, in_device);
		if (!group->population)
			group_close(group);
	}
}

/* An earlier queue pair may have had the same number, so its completions go first. */
int group_attach(struct verbs_channel *verbs, struct queue_pair *pair)
{
	struct group *group = verbs->group;
	source_lock(group->source);
	dispatch(group, verbs);
	group->seats[verbs->seat].pair = pair;
	group->seats[verbs->seat].number = pair->qp->qp_num;
	source_unlock(group->source);
	int status = 0;
	for (unsigned slot = 0; !status && !group->srq && slot < UPDATE_SLOTS; slot++)
		status = post_receive(group, pair->qp, verbs->seat * UPDATE_SLOTS + slot);
	return status;
}

void group_detach(struct verbs_channel *verbs, struct queue_pair *pair)
{
	struct group *group = verbs->group;
	source_lock(group->source);
	dispatch(group, verbs);
	if (group->seats[verbs->seat].pair == pair)
		group->seats[verbs->seat].pair = nullptr;
	source_unlock(group->source);
}
