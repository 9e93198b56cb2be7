/* SPDX-License-Identifier: BSD-3-Clause */
#include "progress/service.h"

#include "progress/wait.h"

#include <linux/sched/types.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr uint64_t MAINTENANCE_PERIOD = 500 * MILLISECOND;
constexpr uint64_t SPIN_TIME = 50 * MICROSECOND; /* A few times what it costs to sleep and be woken. */
/* An interrupt takes no longer, nor an origin that posts a burst and then waits for this very thread. */
constexpr uint64_t BRIEF_SWITCH = 100 * MICROSECOND;
constexpr unsigned SELDOM = 32; /* Once in so many yields. */
constexpr unsigned BACKOFF_MAX = 100;
constexpr unsigned IDLE_TICKS_MAX = 16;
/* Alone on a core, it yields and looks at epoll only so often, since each takes as long as a round trip. */
constexpr uint64_t SYSTEM_CALL_GAP = 10 * MICROSECOND;

static void maintain_all(struct loop *loop, uint64_t now)
{
	/* Pairs with loop_add, as does the load of the handlers. */
	for (struct source *source = load_acquire(&loop->last_made); source; source = source->next_made) {
		const struct source_handlers *handlers = load_acquire(&source->handlers);
		if (!handlers || !handlers->maintain)
			continue;
		if (!handlers->arm) {
			handlers->maintain(source->object, now);
			continue;
		}
		/* Its holder may be waiting for a GPU, or have been preempted. */
		if (!source_lock_within(source, MILLISECOND))
			continue;
		if (load_acquire(&source->handlers) == handlers)
			handlers->maintain(source->object, now);
		source_unlock(source);
	}
}

/* Sees to the sources that their pollers have left alone. Returns whether callers have stopped polling. */
static bool tick(struct loop *loop)
{
	pthread_mutex_lock(&loop->lock);
	uint64_t now = clock_now();
	/* A stream of early calls must not put it off for ever. */
	bool whole = loop->timer >= TICK_MIN || now - loop->ticked_at >= TICK_MAX;
	loop->ticked_at = whole ? now : loop->ticked_at;
	bool polled = !whole || atomic_exchange(&loop->polls, 0) >= loop->timer / POLL_GAP_MAX;
	loop->timer = 0;
	bool leased = load_relaxed(&loop->leased);
	if (leased && whole)
		loop->tick = polled ? MIN(loop->tick + loop->tick / 4, TICK_MAX) : TICK_MIN;
	if ((leased && polled) || load_relaxed(&loop->first_hot))
		loop_set_timer(loop, loop->tick);
	pthread_mutex_unlock(&loop->lock);
	if (!whole)
		return false;
	for_each_hot(source, loop)
	{
		source->idle_ticks = atomic_exchange(&source->active, false) ? 0 : source->idle_ticks + 1;
		void *poller = load_relaxed(&source->poller);
		if (source->idle_ticks && poller && poller != ANY_POLLER)
			source_step(source, true);
		if (source->idle_ticks >= IDLE_TICKS_MAX && source_try_lock(source)) {
			loop_cool(loop, source);
			source_unlock(source);
		}
	}
	return leased && !polled;
}

/* Returns whether the lease has lapsed. */
static bool take_events(struct loop *loop, int timeout_ms, bool *worked)
{
	struct epoll_event events[64];
	bool lapsed = false;
	int count = epoll_wait(loop->epoll_fd, events, array_length(events), timeout_ms);
	for (int i = 0; i < count; i++) {
		struct source *source = events[i].data.ptr;
		if (!source) {
			lapsed = tick(loop);
			continue;
		}
		const struct source_handlers *handlers = load_acquire(&source->handlers); /* Pairs with loop_add. */
		if (handlers && handlers->arm) {
			store_relaxed(&source->signalled, true);
			loop_heat(loop, source, false);
			*worked |= source_step(source, false);
		} else if (handlers) {
			handlers->step(source->object, false);
		}
	}
	return lapsed;
}

/*
 * From Linux 6.12, a short slice lets it preempt a computing thread when it wakes. But a yield gives up only one
 * slice's turn, so with that it would take dozens to let an ordinary thread run.
 */
static void choose_slice(struct service *service, bool brief)
{
	struct sched_attr policy = {};
	if (service->has_brief_slice != brief && !syscall(SYS_sched_getattr, 0, &policy, sizeof(policy), 0) &&
	    policy.sched_policy == SCHED_OTHER) {
		policy.sched_runtime = brief ? 100 * MICROSECOND : 0;
		syscall(SYS_sched_setattr, 0, &policy, 0);
	}
	service->has_brief_slice = brief;
}

/* More work often follows, so it is worth spinning, but not on a core that another thread has work for. */
static bool may_spin(struct service *service, uint64_t now)
{
	if (now < service->next_spin)
		return false;
	if (now < service->next_yield)
		return true;
	choose_slice(service, false);
	uint64_t away = cpu_yield(now);
	service->next_yield = away ? 0 : now + SYSTEM_CALL_GAP;
	if (away > BRIEF_SWITCH) {
		/* A computing thread takes the core at nearly every yield; a hypervisor, seldom. */
		service->backoff = service->brief_yields < SELDOM ? MIN(4 * service->backoff + 1, BACKOFF_MAX) : 0;
		service->next_spin = now + service->backoff * away;
	}
	service->brief_yields = away > BRIEF_SWITCH ? 0 : service->brief_yields + 1;
	return away <= BRIEF_SWITCH;
}

static void *service_thread(void *argument)
{
	struct service *service = argument;
	struct loop *loop = service->loop;
	if (service->life)
		pthread_mutex_lock(service->life);
	sem_post(&service->started);

	bool awake = false;
	for (uint64_t now = clock_now(), last_work = 0, looked_at = 0; !atomic_load(&loop->stopping);) {
		bool worked = false;
		int patience_ms = (int)((MAX(service->next_maintenance, now) - now) / MILLISECOND) + 1;
		if (!awake)
			choose_slice(service, true);
		if (!awake || now - looked_at >= SYSTEM_CALL_GAP) {
			looked_at = now;
			if (take_events(loop, awake ? 0 : patience_ms, &worked))
				loop_hand_over(loop);
		}
		bool serving = !load_relaxed(&loop->leased);
		for_each_hot(source, loop) worked |= serving && source_step(source, false);
		now = clock_now();
		if (now >= service->next_maintenance) {
			service->next_maintenance = now + MAINTENANCE_PERIOD;
			maintain_all(loop, now);
		}
		last_work = worked ? now : last_work;
		awake = serving && (worked || (now - last_work < SPIN_TIME && may_spin(service, now)));
		if (!awake && !load_relaxed(&loop->leased))
			loop_hand_over(loop);
	}
	if (service->life)
		pthread_mutex_unlock(service->life);
	return nullptr;
}

int service_start(struct service *service, struct loop *loop, pthread_mutex_t *life, const struct options *options)
{
	*service = (struct service){.loop = loop, .life = life, .next_maintenance = clock_now() + MAINTENANCE_PERIOD};
	sem_init(&service->started, 0, 0);
	sigset_t all, before;
	sigfillset(&all);
	/* Blocked, a fault in a region's memory would kill the process without running its handler. */
	sigdelset(&all, SIGBUS);
	sigdelset(&all, SIGSEGV);
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	const cpu_set_t *cpus = options->has_service_cpus ? &options->service_cpus : nullptr;
	pthread_sigmask(SIG_BLOCK, &all, &before); /* Inherited, as sanitizers ignore a mask among the attributes. */
	errno = pthread_attr_setaffinity_np(&attributes, cpus ? sizeof(*cpus) : 0, cpus ?: &(cpu_set_t){})
			?: pthread_create(&service->thread, &attributes, service_thread, service);
	int status = errno == EINVAL ? fault(EINVAL, "option service_cpus: this process may run on none of those CPUs")
		     : errno	     ? system_fault("start the service thread")
				     : 0;
	pthread_sigmask(SIG_SETMASK, &before, nullptr);
	pthread_attr_destroy(&attributes);
	if (status) {
		service->loop = nullptr;
		return status;
	}
	while (sem_wait(&service->started))
		;
	pthread_setname_np(service->thread, "p2prma");
	return 0;
}

void service_stop(struct service *service)
{
	struct loop *loop = service->loop;
	if (!loop)
		return;
	atomic_store(&loop->stopping, true);
	pthread_mutex_lock(&loop->lock);
	loop_set_timer(loop, 1);
	pthread_mutex_unlock(&loop->lock);
	pthread_join(service->thread, nullptr);
	service->loop = nullptr;
}
