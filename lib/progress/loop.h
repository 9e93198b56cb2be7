/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The connections of a context, as sources of work that any thread may do.
 *
 * A source is cold, and then an event on its descriptors wakes the service thread; or it is hot, and polls visit it.
 * Callers that poll regularly hold the lease. While it lasts, hot sources are left unarmed, and the service thread only
 * checks on them at each tick. Idle ones go cold, so the cost of a poll does not grow with idle connections.
 */
#pragma once

#include "base/common.h"

#include <sys/epoll.h>

/* Any of them may remove its source. */
struct source_handlers {
	/* Does a bounded amount of work, and returns whether there was any. `overdue`: none was done for a tick. */
	bool (*step)(void *object, bool overdue);
	/*
	 * Arms its descriptors, looks for work once more, and returns whether it may go cold. A source without this,
	 * such as a listener, is never hot, and only the service thread runs it, with no lock.
	 */
	bool (*arm)(void *object);
	/* About twice a second. May be missing. */
	void (*maintain)(void *object, uint64_t now);
};

/* Its memory stays a source until the loop closes, so a stale pointer leads only to a needless step. */
struct source {
	/*
	 * The connection's own lock. Every poll takes it, and a mutex's release is a second locked instruction, which
	 * also waits for the last record's stores to cross to the reader's core.
	 */
	alignas(CACHE_LINE) atomic_bool locked;
	atomic_bool hot;
	atomic_bool signalled;	/* A descriptor has had an event. */
	atomic_bool prompted;	/* It has work that no input announces. */
	atomic_uint contenders; /* Pollers stand back for them, or they would starve. */
	const struct source_handlers *_Atomic handlers;
	void *object;
	void *_Atomic poller; /* The thread whose every poll should step it, or ANY_POLLER. Others seldom do. */
	struct source *_Atomic next_hot;
	/* Optional: a word that input changes, its value when all had been served, and where the next input goes. */
	const _Atomic uint64_t *_Atomic input_word;
	_Atomic uint64_t idle_value;
	const char *_Atomic next_input;
	struct source *previous_hot, *next_made, *next_free;
	unsigned idle_ticks;
	atomic_bool heated; /* Since it last began to cool. */
	atomic_bool active; /* It has had work since the last tick. */
};

#define ANY_POLLER ((void *)1)

struct loop {
	/* Read by every poll, and seldom written. */
	struct source *_Atomic first_hot;
	atomic_bool leased, stopping;
	atomic_uint polls; /* Since the last tick, and only as many as matter. */

	alignas(CACHE_LINE)
		pthread_mutex_t lock; /* For the lists, the lease and the timer. Its holder takes no other. */
	struct source *_Atomic last_made;
	struct source *first_free;
	uint64_t tick, timer; /* The delay that the timer was last set to, or 0 if it has gone off. */
	uint64_t ticked_at;
	_Atomic uint32_t *advertised; /* Tells peers on this host whether there is a lease. */
	int epoll_fd, timer_fd;

	struct source input_words; /* Only its lock is used, which keeps them all mapped. Its holder takes no other. */
};

/* A request waits up to two ticks after the last poll, and each tick interrupts some thread. */
constexpr uint64_t TICK_MIN = 500 * MICROSECOND;
constexpr uint64_t TICK_MAX = 2 * MILLISECOND;
/* Callers hold the lease if they poll at least this often. */
constexpr uint64_t POLL_GAP_MAX = 400 * MICROSECOND;

int loop_open(struct loop *loop);
void loop_close(struct loop *loop);

/* Gives a cold source, locked if it is a connection's; or nullptr with a fault. */
struct source *loop_add(struct loop *loop, const struct source_handlers *handlers, void *object);
/* Under the source's lock, once its descriptors are unwatched. */
void loop_remove(struct loop *loop, struct source *source);

/* Under the source's lock, before its input word is unmapped. */
void loop_forget_input_word(struct loop *loop, struct source *source);

/* `events` has EPOLLET or EPOLLONESHOT, since the source may be busy when they come. */
int loop_watch(struct loop *loop, int fd, uint32_t events, struct source *source);
void loop_rewatch(struct loop *loop, int fd, uint32_t events, struct source *source);
void loop_unwatch(struct loop *loop, int fd);

/* Makes a source hot. If nobody polls, the service thread comes to it `soon`, or else at its next tick. */
void loop_heat(struct loop *loop, struct source *source, bool soon);
/* Under the source's lock: arms it, and makes it cold unless it has work. */
void loop_cool(struct loop *loop, struct source *source);

void loop_take_lease(struct loop *loop);
/* Ends the lease and cools all that it can. The service thread sees to the rest. */
void loop_hand_over(struct loop *loop);
/* Under the loop's lock. */
void loop_set_timer(struct loop *loop, uint64_t delay);

/* A walk that others change the list under may meet a source twice, or one that has left. It misses none that stays. */
#define for_each_hot(source, loop)                                                                                     \
	for (struct source *source = load_acquire(&(loop)->first_hot); source; source = load_acquire(&source->next_hot))

/* False: it was not to be had in so many nanoseconds. */
bool source_lock_within(struct source *source, uint64_t patience);

static inline bool source_try_lock(struct source *source)
{
	return likely(!load_relaxed(&source->contenders) && !load_relaxed(&source->locked)) &&
	       !atomic_exchange_explicit(&source->locked, true, memory_order_acquire); /* Pairs with source_unlock. */
}

static inline void source_lock(struct source *source)
{
	if (unlikely(!source_try_lock(source)))
		source_lock_within(source, UINT64_MAX);
}

static inline void source_unlock(struct source *source)
{
	store_release(&source->locked, false); /* Pairs with the exchanges that take it. */
}

static inline void source_note_work(struct source *source)
{
	store_relaxed(&source->active, true);
}

static inline bool source_take_signal(struct source *source)
{
	return load_relaxed(&source->signalled) && atomic_exchange(&source->signalled, false);
}

/* Asked for while polling, it crosses between the cores with the word that announces it, instead of after that. */
static inline void prefetch_record(const char *record)
{
	__builtin_prefetch(record);
	__builtin_prefetch(record + CACHE_LINE);
}

/* Under the lock of `input_words`: whether a step would find nothing. This touches far less memory than the step. */
static inline bool source_is_idle(const struct source *source)
{
	const _Atomic uint64_t *word = load_acquire(&source->input_word); /* Pairs with the store in shm_note_idle. */
	if (!word)
		return false;
	prefetch_record(load_relaxed(&source->next_input));
	return load_relaxed(word) == load_relaxed(&source->idle_value) && !load_relaxed(&source->signalled) &&
	       !load_relaxed(&source->prompted);
}

/* Steps a hot source, unless another thread is at it. Returns whether there was work. */
static inline bool source_step(struct source *source, bool overdue)
{
	if (!source_try_lock(source))
		return false;
	const struct source_handlers *handlers = load_acquire(&source->handlers); /* Pairs with loop_add. */
	/* A step may take the input whose event was to heat a cold source, and nobody would finish that work. */
	bool worked =
		load_relaxed(&source->hot) && handlers && handlers->arm && handlers->step(source->object, overdue);
	if (worked)
		source_note_work(source);
	source_unlock(source);
	return worked;
}
