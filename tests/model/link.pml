/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * A link's lock-free writer: link_enter in lib/origin/link.h, and take_over and free_if_ended in connection.c. Whoever
 * works on the link is alone there and sees all earlier work, and nobody touches it once it has been freed.
 *
 * The user posts three times, and the service thread comes twice. Left out: mapped operations, which the same barrier
 * guards, and a queue that changes threads.
 */
#define THREADS 2
#define USER 0

#define USE 1
#define GONE 2 /* Its place in the table is empty. */
#define WRITER 3
#define CONTENTS 4
#define LINK_LOCK 5
#define ORIGIN_LOCK 6
#define WORDS 6
#include "memory.pml"

#define WRITING 1
#define LOCKING 2

bool connected, freed;
byte changes;

/* Each other thread passes through a fence, at some time during the call. */
inline membarrier()
{
	fence();
	buffered[USER] == 0
}

inline work_on_link()
{
	atomic {
		assert(!freed && load(CONTENTS) == changes);
		changes++
	}
	store_relaxed(CONTENTS, changes)
}

#ifdef FAULT_LEAVING_NOT_RELEASED
#define link_leave() store_relaxed(USE, 0)
#else
#define link_leave() store_release(USE, 0)
#endif

active proctype user()
{
	byte posts;
	bool done;

	for (posts : 1 .. 3) {
		store_relaxed(USE, WRITING);
		done = !load(GONE);
		d_step { assert(!done || !freed); done = done && load(WRITER) }
		if
		:: done -> work_on_link()
		:: else
		fi;
		link_leave();
		if
		:: !done ->
			store_relaxed(USE, LOCKING);
			if
			:: load(GONE) -> mutex_lock(ORIGIN_LOCK); done = load(GONE); mutex_unlock(ORIGIN_LOCK)
			:: else
			fi;
			if
			:: done -> break /* It would open a new link. */
			:: else
			fi;
			mutex_lock(LINK_LOCK);
			work_on_link();
			connected = true;
			if
			:: store_relaxed(WRITER, true)
			:: store_relaxed(WRITER, false)
			fi;
			mutex_unlock(LINK_LOCK);
			link_leave()
		:: else
		fi
	}
}

inline take_over()
{
	if
	:: load(WRITER) ->
		store_relaxed(WRITER, false);
#ifdef FAULT_TAKE_OVER_WITH_A_PLAIN_FENCE
		fence();
#else
		membarrier();
#endif
#ifndef FAULT_WRITER_NOT_AWAITED
		load(USE) != WRITING
#endif
	:: else
	fi
}

inline free_if_ended()
{
	mutex_lock(ORIGIN_LOCK);
	update(memory[GONE] = true);
#ifndef FAULT_FREE_WITH_A_PLAIN_FENCE
	membarrier();
#endif
	if
#ifndef FAULT_FREE_IGNORES_THE_USER
	:: load(USE) -> update(memory[GONE] = false)
#endif
	:: else -> freed = true
	fi;
	mutex_unlock(ORIGIN_LOCK)
}

active proctype service()
{
	byte visits;

	for (visits : 1 .. 2) {
		mutex_lock(LINK_LOCK);
		if
		:: !freed ->
			take_over();
			work_on_link();
			if
			:: connected = false
			:: skip
			fi;
			if
			:: !connected -> free_if_ended()
			:: else
			fi
		:: else
		fi;
		mutex_unlock(LINK_LOCK)
	}
}
