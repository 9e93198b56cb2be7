/* SPDX-License-Identifier: BSD-3-Clause */
#include "progress/wait.h"

#include <sched.h>
#include <sys/resource.h>

constexpr unsigned POLLS_FOR_LEASE = 3;
constexpr unsigned THOROUGH_EVERY = 128; /* Such a poll steps every hot source. */
constexpr unsigned CLOCK_EVERY = 32;	 /* Idle polls. */

/* A wait spins for a few times what it costs to sleep and be woken, or less if spinning has not been paying. */
constexpr uint64_t SPIN_MAX = 200 * MICROSECOND;
constexpr uint64_t SPIN_MIN = 25 * MICROSECOND;
constexpr uint64_t YIELD_AFTER = 20 * MICROSECOND;
constexpr uint64_t TIGHT_GAP = 3 * MICROSECOND; /* A caller that polls this often does nothing else. */
/* The least that a yield takes if another thread ran, and if that one computed. */
constexpr uint64_t SWITCHED = 3 * MICROSECOND / 2;
constexpr uint64_t COMPUTED = 500 * MICROSECOND;
constexpr unsigned CROWDED_YIELDS = 5;	 /* The scheduler lets some yields pass, though another thread is waiting. */
constexpr unsigned SWITCHES_ASSUMED = 7; /* Of the slow yields after one that the kernel has confirmed. */

constexpr size_t PREFETCH_MAX = 64 * KIB; /* A small part of a core's own cache. */
constexpr size_t PREFETCH_STEP = KIB;	  /* More would stall the poll. */

static thread_local struct poller {
	unsigned regular_polls, idle_polls, long_yields;
	uint64_t polled_at, idle_since, idle_at, yielded_at;
	uint64_t outrun_until; /* Till then, a yield would only hand a whole time slice to a computing thread. */
	unsigned crowded;      /* Counts down from the last yield that let another thread run. */
	long switches;	       /* As the kernel last counted them. */
	unsigned switches_assumed;
	bool slept_long;
	uintptr_t prefetched, prefetch_end;
} this_poller;

thread_local unsigned thread_polls;

void prefetch_when_idle(const void *bytes, size_t length)
{
	struct poller *self = &this_poller;
	length = MIN(length, PREFETCH_MAX);
	if (self->prefetched - (uintptr_t)bytes >= length + CACHE_LINE) /* Else it goes on where it was. */
		self->prefetched = (uintptr_t)bytes;
	self->prefetch_end = (uintptr_t)bytes + length;
}

static void prefetch_some(struct poller *self)
{
	uintptr_t at = self->prefetched;
	for (uintptr_t end = MIN(self->prefetch_end, at + PREFETCH_STEP); at < end; at += CACHE_LINE)
		__builtin_prefetch((const void *)at, 0, 2);
	self->prefetched = at;
}

uint64_t cpu_yield(uint64_t now)
{
	struct poller *self = &this_poller;
	sched_yield();
	uint64_t away = clock_now() - now;
	if (away <= SWITCHED)
		return 0;
	/* Where system calls are slow, so is a yield to nobody. The kernel knows, but asking costs as much again. */
	if (self->switches_assumed) {
		self->switches_assumed--;
		return away;
	}
	struct rusage usage;
	getrusage(RUSAGE_THREAD, &usage);
	self->switches_assumed = usage.ru_nivcsw != self->switches ? SWITCHES_ASSUMED : 0;
	self->switches = usage.ru_nivcsw;
	return self->switches_assumed ? away : 0;
}

/*
 * What is waited for may need this very core, so an idle poller yields now and then, and at every poll while that lets
 * others run. Several long yields in a row show a thread that computes. A waiter never looks like one, as it yields or
 * soon sleeps, so the rule settles when all follow it.
 */
static void share_core(struct poller *self, uint64_t now, uint64_t idle_since)
{
	if (now < self->outrun_until || (!self->crowded && now - MAX(idle_since, self->yielded_at) < YIELD_AFTER))
		return;
	uint64_t away = cpu_yield(now);
	self->idle_at = self->yielded_at = now + away;
	self->long_yields = away > COMPUTED ? self->long_yields + 1 : away ? 0 : self->long_yields;
	bool outrun = away > COMPUTED && self->long_yields >= 3;
	self->crowded = outrun ? 0 : away ? CROWDED_YIELDS : self->crowded - (self->crowded > 0);
	if (outrun)
		self->outrun_until = now + (away << MIN(self->long_yields - 3, 6));
}

static void ask_for_lease(struct loop *loop, struct poller *self)
{
	uint64_t now = clock_now();
	self->regular_polls = now - self->polled_at < POLL_GAP_MAX ? self->regular_polls + 1 : 0;
	self->polled_at = now;
	if (self->regular_polls >= POLLS_FOR_LEASE)
		loop_take_lease(loop);
}

/* Returns whether there was work. */
static always_inline_ bool poll_once(struct loop *loop, struct poller *self, bool with_links)
{
	unsigned polls = load_relaxed(&loop->polls);
	if (unlikely(polls < TICK_MAX / POLL_GAP_MAX))
		store_relaxed(&loop->polls, polls + 1);
	if (unlikely(!load_relaxed(&loop->leased)))
		ask_for_lease(loop, self);
	bool thorough = ++thread_polls % THOROUGH_EVERY == 0, worked = false;
	bool several = false, peeking = false;
	for_each_hot(source, loop)
	{
		void *poller = load_relaxed(&source->poller);
		if (poller != ANY_POLLER && !(with_links && poller == this_thread()) && !thorough)
			continue;
		/* A lone connection is quicker to step than to look at first. */
		bool has_word = load_relaxed(&source->input_word);
		if (has_word && several && (peeking = peeking || source_try_lock(&loop->input_words)) &&
		    source_is_idle(source))
			continue;
		if (peeking)
			source_unlock(&loop->input_words);
		peeking = false;
		several |= has_word;
		worked |= source_step(source, false);
	}
	if (peeking)
		source_unlock(&loop->input_words);
	if (!worked && self->prefetched < self->prefetch_end)
		prefetch_some(self);
	return worked;
}

/* A caller that polls in a tight loop is waiting, though it can't be put to sleep. */
static always_inline_ void note_poll(struct poller *self, bool worked)
{
	self->idle_polls = worked ? 0 : self->idle_polls + 1;
	if (likely(worked || (self->idle_polls % CLOCK_EVERY && !self->crowded)))
		return;
	uint64_t now = clock_now(), gap = (now - self->idle_at) / (self->crowded ? 1 : CLOCK_EVERY);
	self->idle_at = now;
	self->idle_since = self->idle_polls > CLOCK_EVERY ? self->idle_since : now;
	if (gap < TIGHT_GAP && (self->crowded || self->idle_polls > CLOCK_EVERY))
		share_core(self, now, self->idle_since);
}

void loop_progress(struct loop *loop)
{
	struct poller *self = &this_poller;
	note_poll(self, poll_once(loop, self, true));
}

static never_inline bool wait_for(struct loop *loop, struct event_count *event, enum readiness (*check)(void *),
				  void *argument, int timeout_ms, bool check_steps_links)
{
	struct poller *self = &this_poller;
	uint64_t deadline = 0, idle_since = 0;
	for (unsigned spins = 1;; spins++) {
		enum readiness readiness = check(argument);
		if (readiness == READY)
			return true;
		bool worked = poll_once(loop, self, !check_steps_links) || readiness == ADVANCING;
		if (worked) {
			idle_since = 0;
			self->slept_long = false;
		} else {
			cpu_relax();
		}
		if (spins % CLOCK_EVERY && (worked || !self->crowded))
			continue;

		uint64_t now = clock_now();
		if (!deadline)
			deadline = timeout_ms < 0 ? INT64_MAX : now + (uint64_t)timeout_ms * MILLISECOND;
		if (now >= deadline)
			return check(argument) == READY;
		idle_since = idle_since ?: now;
		if (now - idle_since < (self->slept_long || now < self->outrun_until ? SPIN_MIN : SPIN_MAX)) {
			if (!worked)
				share_core(self, now, idle_since);
			continue;
		}

		uint32_t ticket = event_count_prepare(event);
		loop_hand_over(loop);
		readiness = check(argument);
		if (readiness == READY)
			return true;
		if (readiness == NOT_READY)
			event_count_sleep(event, ticket, deadline);
		self->slept_long = clock_now() - now > 2 * SPIN_MAX;
		self->regular_polls = 0;
		idle_since = 0;
	}
}

bool loop_wait(struct loop *loop, struct event_count *event, enum readiness (*check)(void *), void *argument,
	       int timeout_ms, bool check_steps_links)
{
	if (timeout_ms)
		return wait_for(loop, event, check, argument, timeout_ms, check_steps_links);
	enum readiness readiness = check(argument);
	if (readiness == READY)
		return true;
	struct poller *self = &this_poller;
	bool served = poll_once(loop, self, !check_steps_links);
	note_poll(self, served || readiness == ADVANCING);
	return served && check(argument) == READY;
}
