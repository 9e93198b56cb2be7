/* SPDX-License-Identifier: BSD-3-Clause */
#include "progress/loop.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/timerfd.h>

/* Gives a caller that is about to wait the time to take the lease instead. */
constexpr uint64_t SOON = 30 * MICROSECOND;

/* The holder may need this core to finish, and if its priority is lower only a sleep gives it that. */
bool source_lock_within(struct source *source, uint64_t patience)
{
	atomic_fetch_add(&source->contenders, 1);
	bool taken;
	for (uint64_t start = clock_now(), waited = 0;
	     !(taken = !load_relaxed(&source->locked) && !atomic_exchange(&source->locked, true)) && waited < patience;
	     waited = clock_now() - start) {
		if (waited > 100 * MICROSECOND)
			clock_pause(MIN(waited / 4, MILLISECOND));
		else if (waited > 2 * MICROSECOND)
			sched_yield();
	}
	atomic_fetch_sub(&source->contenders, 1);
	return taken;
}

void loop_set_timer(struct loop *loop, uint64_t delay)
{
	if (loop->timer && loop->timer <= delay)
		return;
	loop->timer = delay;
	timerfd_settime(loop->timer_fd, 0, &(struct itimerspec){.it_value = to_timespec(delay)}, nullptr);
}

struct source *loop_add(struct loop *loop, const struct source_handlers *handlers, void *object)
{
	pthread_mutex_lock(&loop->lock);
	struct source *source = loop->first_free;
	if (source) {
		loop->first_free = source->next_free;
	} else if ((source = aligned_alloc(alignof(struct source), sizeof(*source)))) {
		*source = (struct source){.next_made = loop->last_made};
		store_release(&loop->last_made, source); /* Pairs with the service thread's maintain_all. */
	}
	pthread_mutex_unlock(&loop->lock);
	if (!source) {
		cause_set("out of memory");
		return nullptr;
	}
	if (handlers->arm)
		source_lock(source);
	source->object = object;
	store_relaxed(&source->poller, nullptr);
	store_relaxed(&source->prompted, false);
	store_release(&source->handlers, handlers); /* Pairs with source_step, and the other users of `object`. */
	return source;
}

/* A walker that stands on it still finds the rest of the list. */
static void make_cold(struct loop *loop, struct source *source)
{
	if (!load_relaxed(&source->hot))
		return;
	struct source *next = load_relaxed(&source->next_hot), *previous = source->previous_hot;
	store_release(previous ? &previous->next_hot : &loop->first_hot, next); /* Pairs with for_each_hot. */
	if (next)
		next->previous_hot = previous;
	store_relaxed(&source->hot, false);
}

void loop_remove(struct loop *loop, struct source *source)
{
	store_relaxed(&source->handlers, nullptr);
	pthread_mutex_lock(&loop->lock);
	make_cold(loop, source);
	source->next_free = loop->first_free;
	loop->first_free = source;
	pthread_mutex_unlock(&loop->lock);
}

void loop_forget_input_word(struct loop *loop, struct source *source)
{
	if (!atomic_exchange(&source->input_word, nullptr))
		return;
	source_lock(&loop->input_words);
	source_unlock(&loop->input_words);
}

void loop_heat(struct loop *loop, struct source *source, bool soon)
{
	pthread_mutex_lock(&loop->lock);
	source_note_work(source);
	atomic_store(&source->heated, true); /* Pairs with loop_cool. */
	if (!load_relaxed(&source->hot)) {
		struct source *first = load_relaxed(&loop->first_hot);
		if (first)
			first->previous_hot = source;
		source->previous_hot = nullptr;
		store_release(&source->next_hot, first);
		store_release(&loop->first_hot, source); /* Both pair with for_each_hot. */
		store_relaxed(&source->hot, true);
	}
	loop_set_timer(loop, soon && !load_relaxed(&loop->leased) ? SOON : loop->tick);
	pthread_mutex_unlock(&loop->lock);
}

void loop_cool(struct loop *loop, struct source *source)
{
	if (!load_relaxed(&source->hot))
		return;
	const struct source_handlers *handlers = load_acquire(&source->handlers); /* Pairs with loop_add. */
	/* Pairs with loop_heat: the source sees what that caller changed, or stays hot. */
	atomic_exchange(&source->heated, false);
	if (handlers && handlers->arm && !handlers->arm(source->object))
		return;
	pthread_mutex_lock(&loop->lock);
	if (!load_relaxed(&source->heated))
		make_cold(loop, source);
	pthread_mutex_unlock(&loop->lock);
}

static void set_lease(struct loop *loop, bool leased)
{
	pthread_mutex_lock(&loop->lock);
	store_relaxed(&loop->leased, leased);
	store_relaxed(loop->advertised, leased);
	if (leased)
		loop_set_timer(loop, loop->tick);
	pthread_mutex_unlock(&loop->lock);
}

void loop_take_lease(struct loop *loop)
{
	set_lease(loop, true);
}

void loop_hand_over(struct loop *loop)
{
	if (load_relaxed(&loop->leased))
		set_lease(loop, false);
	for_each_hot(source, loop)
	{
		bool locked = source_try_lock(source);
		if (locked) {
			loop_cool(loop, source);
			source_unlock(source);
		}
		/* One that waits for its own thread's next poll can wait for the tick. */
		if (load_relaxed(&source->hot) && load_relaxed(&source->poller) == ANY_POLLER)
			loop_heat(loop, source, true);
	}
}

static int control(struct loop *loop, int operation, int fd, uint32_t events, struct source *source)
{
	return epoll_ctl(loop->epoll_fd, operation, fd, &(struct epoll_event){.events = events, .data.ptr = source});
}

int loop_watch(struct loop *loop, int fd, uint32_t events, struct source *source)
{
	return control(loop, EPOLL_CTL_ADD, fd, events, source) ? system_fault("add a descriptor to epoll") : 0;
}

void loop_rewatch(struct loop *loop, int fd, uint32_t events, struct source *source)
{
	control(loop, EPOLL_CTL_MOD, fd, events, source);
}

/* Closing is not enough: a child that has yet to exec keeps the file, and so its events, alive. */
void loop_unwatch(struct loop *loop, int fd)
{
	control(loop, EPOLL_CTL_DEL, fd, 0, nullptr);
}

int loop_open(struct loop *loop)
{
	*loop = (struct loop){.lock = PTHREAD_MUTEX_INITIALIZER, .tick = TICK_MIN, .timer_fd = -1};
	loop->epoll_fd = descriptor_own(epoll_create1(EPOLL_CLOEXEC));
	if (loop->epoll_fd < 0)
		return system_fault("make an epoll descriptor");
	loop->timer_fd = descriptor_own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
	/* Each expiry is an edge, so the timer need never be read. */
	return loop->timer_fd < 0 ? system_fault("make a timer")
				  : loop_watch(loop, loop->timer_fd, EPOLLIN | EPOLLET, nullptr);
}

void loop_close(struct loop *loop)
{
	for (struct source *source; (source = loop->last_made); free(source))
		loop->last_made = source->next_made;
	descriptor_close(loop->timer_fd);
	descriptor_close(loop->epoll_fd);
}
