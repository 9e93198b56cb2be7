/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Hot and cold sources, the lease and the timer: lib/progress/loop.[ch] and service.c, and link_unlock. Once all
 * callers have left, the service thread finishes whatever work there is, and then sleeps with the source cold and
 * armed.
 *
 * There is one source, a session or a link, on a one-shot descriptor like tcp's. A caller takes three actions and
 * leaves. The timer goes off once at any moment, and otherwise only when all else is still, so the model shows that
 * work gets done, but not how soon. Only PROMPTED and HEATED are weakly ordered. Left out: the list's links, and
 * removal.
 */
#define ACTIONS 3
#define EARLY_TICKS 1
#define IDLE_TICKS_MAX 2
#define QUIET_TICKS_MAX 8

#define THREADS 3
#define CALLER 0
#define PROMPTED 1 /* What a thread changes, without the source's lock, before it heats the source. */
#define HEATED 2
#define WORDS 2
#include "memory.pml"

#define SOON 1
#define TICK 2

bool chosen, is_link;
bool input;   /* In the socket. Epoll looks again before it reports, so an event goes when its input is read. */
bool backlog; /* What input leads to, such as a long reply. No event comes for it. */
bool held;    /* A link's burst, which only its writer or an overdue step may send. */
bool armed = true, hot, was_active, leased, polled, expired, source_locked, loop_locked;
byte timer, idle_ticks;

#define due_within(delay) (timer && timer <= (delay))
#define set_timer(delay) expired = expired && due_within(delay); timer = (due_within(delay) -> timer : (delay))
#define lock_loop() d_step { !loop_locked; loop_locked = true }
#define unlock_loop() d_step { fence(); loop_locked = false }
/* A whole critical section that others can't see the middle of. */
#define under_loop_lock(statements) d_step { !loop_locked && fence(); statements }

inline heat(soon)
{
	lock_loop();
#ifdef FAULT_HEAT_NOT_RELEASED
	store_relaxed(HEATED, true);
#else
	store_release(HEATED, true);
#endif
	d_step {
		was_active = true;
		hot = true;
#ifndef FAULT_HEAT_SETS_NO_TIMER
		set_timer((soon && !leased -> SOON : TICK))
#endif
	}
	unlock_loop()
}

inline step(overdue)
{
	d_step {
		if
		:: held && me != CALLER && !overdue -> worked = false
		:: else ->
			worked = input || backlog || load(PROMPTED);
			backlog = input;
			input = false;
			held = false;
			memory[PROMPTED] = false;
			was_active = was_active || worked
		fi
	}
}

/* The caller found the source in the hot list, but it may have left since. */
#ifdef FAULT_COLD_SOURCE_STEPPED
#define may_step (!source_locked)
#else
#define may_step (!source_locked && hot)
#endif
#ifdef FAULT_COLD_SOURCE_COOLED
#define may_cool (!source_locked)
#else
#define may_cool (!source_locked && hot)
#endif

inline source_step(overdue)
{
	if
	:: atomic { may_step -> source_locked = true } step(overdue); source_locked = false
	:: else
	fi
}

inline try_to_cool()
{
	if
	:: atomic { may_cool -> source_locked = true }
		update(memory[HEATED] = false);
		if
		:: held && me != CALLER
		:: else ->
			armed = true;
#ifndef FAULT_NO_LOOK_AFTER_ARMING
			step(false);
#endif
#ifdef FAULT_COOLING_IGNORES_HEAT
			under_loop_lock(hot = hot && worked; worked = false)
#else
			under_loop_lock(hot = hot && (worked || memory[HEATED]); worked = false)
#endif
		fi;
		source_locked = false
	:: else
	fi
}

inline hand_over()
{
	under_loop_lock(leased = false);
	if
	:: hot ->
		try_to_cool();
		if
		:: hot && !is_link -> heat(true)
		:: else
		fi
	:: else
	fi
}

/* A post that is held back, and link_unlock. */
inline post()
{
	d_step { !source_locked; source_locked = true; held = true; was_active = true }
	if
	:: !hot ->
		armed = armed && !leased;
#ifndef FAULT_HELD_BURST_LEFT_COLD
		heat(false)
#endif
	:: else
	fi;
	source_locked = false
}

active proctype caller()
{
	byte actions;
	bool worked;

	chosen;
	do
	:: d_step { actions < ACTIONS; actions++; worked = false }
		if
		:: under_loop_lock(leased = true; polled = true; set_timer(TICK))
		:: d_step { hot; polled = true } source_step(false)
		:: hand_over()
		:: is_link -> post()
		fi
	:: break
	od
}

inline tick()
{
	d_step {
		!loop_locked;
		whole = timer == TICK;
		lapsed = whole && leased && !polled;
		polled = polled && !whole;
		expired = false;
#ifdef FAULT_TICK_STOPS_WHILE_HOT
		timer = (leased && !lapsed -> TICK : 0)
#else
		timer = ((leased && !lapsed) || hot -> TICK : 0)
#endif
	}
	if
	:: whole && hot ->
		d_step {
			idle_ticks = (was_active -> 0 : (idle_ticks < IDLE_TICKS_MAX -> idle_ticks + 1 : idle_ticks));
			was_active = false;
			whole = false;
#ifdef FAULT_TICK_CLEARS_HEAT
			memory[HEATED] = false
#endif
		}
		if
#ifndef FAULT_NO_OVERDUE_STEP
		:: idle_ticks && is_link -> source_step(true)
#endif
		:: else
		fi;
		if
		:: idle_ticks == IDLE_TICKS_MAX -> try_to_cool()
		:: else
		fi
	:: else -> whole = false
	fi
}

active proctype service()
{
	bool worked, whole, lapsed;

end:	do
	::	if
		:: d_step { armed && input; armed = false; worked = false } heat(false); source_step(false)
		:: expired -> tick()
		:: d_step { worked; worked = false }
		fi;
		if
#ifndef FAULT_LEASE_NEVER_LAPSES
		:: d_step { lapsed; lapsed = false } hand_over()
#endif
		:: else
		fi;
		if
		:: !leased && hot -> source_step(false)
		:: else
		fi;
		if
		:: !worked && !leased -> hand_over()
		:: else
		fi
	od
}

/* A peer sends, or another thread prompts the source, twice. */
active proctype others()
{
	byte events;

	chosen;
	do
	:: d_step { events < 2; events++; input = true }
	:: d_step { events < 2 && !is_link; events++ } store_relaxed(PROMPTED, true); heat(true)
	:: break
	od
}

init
{
	byte early, quiet;

	if
	:: is_link = true
	:: skip
	fi;
	chosen = true;
	do
	:: d_step { timer && !expired && early < EARLY_TICKS; early++; expired = true }
	:: timeout ->
		if
		:: d_step { timer; quiet++; assert(quiet <= QUIET_TICKS_MAX); expired = true }
		:: else -> break
		fi
	od;
	assert(!input && !backlog && !held && !memory[PROMPTED] && !hot && armed && !leased)
}
