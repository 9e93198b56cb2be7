/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The event count: lib/progress/event.[ch], as loop_wait uses it. Two wakers each make a change. One waiter needs
 * either and the other needs both, and neither may stay asleep.
 *
 * Changes are sequentially consistent, like a signal and `needs_user`, or made under a lock, like the inbox's. Left
 * out: timeouts, and the word's wrapping.
 */
#define THREADS 4
#define WORD 1
#define LOCK 2
#define CHANGED(waker) (3 + (waker))
#define WORDS 4
#include "memory.pml"

bool chosen, under_lock;
byte sleepers; /* The futex's queue, with a bit for each thread. */

inline look()
{
	seen = load(CHANGED(0));
	seen = seen + load(CHANGED(1))
}

/* Under a lock it is `collect`, in inbox.c. */
inline check()
{
	look();
	if
#ifndef FAULT_SLEEPER_LOOKS_WITHOUT_THE_LOCK
	:: under_lock && seen <= me && (load(WORD) & 1) -> mutex_lock(LOCK); look(); mutex_unlock(LOCK)
#endif
	:: else
	fi
}

active [2] proctype waiter()
{
	byte ticket, seen;

	chosen;
	do
	:: seen > me -> break
	:: else ->
		update(memory[WORD] = memory[WORD] | 1; ticket = memory[WORD]);
#ifndef FAULT_NO_CHECK_AFTER_TICKET
		check();
#endif
		if
		:: seen <= me ->
			update(sleepers = sleepers | (memory[WORD] == ticket -> 1 << me : 0); ticket = 0);
			!(sleepers & 1 << me);
			check()
		:: else
		fi
	od
}

#ifdef FAULT_WAKE_ONLY_CLEARS_THE_BIT
#define WOKEN (memory[WORD] & ~1)
#else
#define WOKEN (memory[WORD] + 1)
#endif

active [2] proctype waker()
{
	byte word;

	chosen;
	if
	:: under_lock -> mutex_lock(LOCK); store_relaxed(CHANGED(me - 2), 1); mutex_unlock(LOCK)
	:: else ->
		store_release(CHANGED(me - 2), 1);
#ifndef FAULT_CHANGE_ONLY_RELEASED
		fence()
#endif
	fi;
	word = load(WORD);
	if
	:: word & 1 -> update(memory[WORD] = WOKEN; sleepers = 0; word = 0)
	:: else
	fi
}

init
{
	if
	:: under_lock = true
	:: skip
	fi;
	chosen = true
}
