/* SPDX-License-Identifier: BSD-3-Clause */
#include "progress/readiness.h"

#include "base/descriptor.h"
#include "base/error.h"
#include "progress/wait.h"

constexpr uint64_t MANY_SOCKETS = 4;

int readiness_open(struct readiness_set *set)
{
	set->fd = descriptor_own(epoll_create1(EPOLL_CLOEXEC));
	return set->fd < 0 ? system_fault("make an epoll descriptor") : 0;
}

void readiness_close(struct readiness_set *set)
{
	descriptor_close(set->fd);
}

static void signal_ready_sources(const struct readiness_set *set)
{
	defer_cancellation();
	struct epoll_event events[64];
	for (int count = array_length(events); count == array_length(events);) {
		count = epoll_wait(set->fd, events, array_length(events), 0);
		for (int i = 0; i < count; i++)
			store_relaxed(&((struct source *)events[i].data.ptr)->signalled, true);
	}
}

bool readiness_visit(struct readiness_set *set, struct readiness_entry *entry, int fd, struct source *source)
{
	uint64_t last = entry->visited_at;
	uint64_t now = entry->visited_at = load_relaxed(&set->visits) + (load_relaxed(&set->last_visited) != entry);
	store_relaxed(&set->visits, now);
	store_relaxed(&set->last_visited, entry);
	/* Only input that comes to an empty socket is sure to be an edge. */
	if (!entry->was_empty || now - last < MANY_SOCKETS)
		return true;
	if (!entry->joined) {
		struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = source};
		entry->joined = !epoll_ctl(set->fd, EPOLL_CTL_ADD, fd, &event);
		return true;
	}
	if (source_take_signal(source))
		return true;
	/* An answer holds for one poll, and for one visit to each socket. */
	static thread_local unsigned asked_in_poll;
	if (asked_in_poll == thread_polls && now - load_relaxed(&set->asked_at) < now - last)
		return false;
	asked_in_poll = thread_polls;
	store_relaxed(&set->asked_at, now);
	signal_ready_sources(set);
	return source_take_signal(source);
}

void readiness_leave(struct readiness_set *set, const struct readiness_entry *entry, int fd)
{
	if (entry->joined)
		epoll_ctl(set->fd, EPOLL_CTL_DEL, fd, nullptr);
}
