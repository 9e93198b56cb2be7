/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * One direction of a shm channel: lib/path/ring.h and lib/path/shm/stream.c. Every byte arrives once and in order, and
 * neither end sleeps while it has work, which would leave a process blocked.
 *
 * The ring has four bytes, and records have one or two. To keep the search short, ends that sleep go into a second lap,
 * and only ends that poll into a third. Left out: the echo, the other direction, trimming, and a peer that dies or lies.
 */
#define SIZE 4
#define TOTAL (may_sleep -> 5 : 10)
#define TELL_AFTER 2

#define THREADS 2
#define WRITER 0
#define READER 1

#define TAIL 1
#define LAP_END 2
#define FREED 3
#define ARMED(end) (4 + (end))
#define BYTE(position) (6 + (position) % SIZE)
#define WORDS (5 + SIZE)
#include "memory.pml"

#define ARM_INPUT 1
#define ARM_ROOM 2
#define next_lap(position) ((position) / SIZE * SIZE + SIZE)

bool chosen, may_sleep;
/* A doorbell that epoll has yet to report. It never reports one that has been read from the socket. */
bool rung[2];

inline ring_doorbell(reason)
{
#ifndef FAULT_NO_FENCE_BEFORE_DOORBELL
	fence();
#endif
	if
	:: load(ARMED(1 - me)) & reason ->
		update(due = memory[ARMED(1 - me)] != 0; memory[ARMED(1 - me)] = 0);
		d_step { rung[1 - me] = rung[1 - me] || due; due = false }
	:: else
	fi
}

inline answer_doorbell()
{
	d_step { rung[me] = rung[me] && !signalled; signalled = false }
}

inline arm(interest)
{
#ifndef FAULT_OLD_DOORBELL_ANSWERED_AFTER_ARMING
	answer_doorbell();
#endif
	store_relaxed(ARMED(me), interest);
#ifndef FAULT_NO_FENCE_AFTER_ARMING
	fence()
#endif
}

/* Another thread may cool the source again before the service thread has stepped it. */
inline sleep_unless_worked()
{
	if
	:: d_step { !worked && rung[me]; rung[me] = false; signalled = true }
	:: d_step { worked; worked = false }
	fi
}

inline publish()
{
	if
	:: atomic {
		unsent;
#ifdef FAULT_TAIL_NOT_RELEASED
		store_relaxed(TAIL, head + unsent);
#else
		store_release(TAIL, head + unsent);
#endif
		head = head + unsent;
		unsent = 0;
		doorbell_due = true
	}
	:: else
	fi
}

inline ring_if_due()
{
	if
	:: doorbell_due -> ring_doorbell(ARM_INPUT); doorbell_due = false
	:: else
	fi
}

#define start (head + need > next_lap(head) -> next_lap(head) : head)
#ifdef FAULT_SKIPPED_BYTES_COUNT_AS_ROOM
#define has_room (head - freed <= SIZE - need)
#else
#define has_room (start - freed <= SIZE - need)
#endif

/* shm_reserve and a record, and then shm_send unless the burst goes on. */
inline write_burst()
{
	do
	::	publish();
		if
		:: doorbell_due && load(ARMED(READER)) -> ring_if_due()
		:: else
		fi;
		d_step { freed = (has_room -> freed : load(FREED)) }
		if
		:: atomic {
			has_room;
			if
			:: start / SIZE != lap -> store_relaxed(LAP_END, head)
			:: else
			fi;
			head = start;
			lap = head / SIZE;
			do
			:: unsent < need -> store_relaxed(BYTE(head + unsent), sent + 1); sent++; unsent++
			:: else -> break
			od;
			worked = true;
			if
			:: need = 1
			:: sent + 2 <= TOTAL -> need = 2
			fi
		}
		:: else -> ring_if_due(); answer_doorbell(); break
		fi;
		if
		:: sent < TOTAL
		:: break
		fi
	od;
	publish();
#ifndef FAULT_NO_DOORBELL_AT_END_OF_BURST
	ring_if_due()
#endif
}

active proctype writer()
{
	byte head, freed, lap, unsent, sent, need = 1;
	bool doorbell_due, due, signalled, worked;

	chosen;
	do
	:: sent < TOTAL -> write_burst(); worked = false
	:: sent < TOTAL && may_sleep ->
		arm(ARM_INPUT | ARM_ROOM);
#ifndef FAULT_NO_LOOK_FOR_ROOM_AFTER_ARMING
		write_burst();
#endif
		sleep_unless_worked()
	:: sent == TOTAL -> break
	od
}

inline tell_freed_after(least)
{
	if
	:: atomic { read - freed_told >= least; store_release(FREED, read); freed_told = read }
#ifndef FAULT_NO_DOORBELL_FOR_ROOM
		ring_doorbell(ARM_ROOM)
#endif
	:: else
	fi
}

/* shm_receive, with a window of one byte. */
inline receive()
{
	tell_freed_after(TELL_AFTER);
	if
	:: read == tail -> answer_doorbell(); tail = load(TAIL)
	:: else
	fi;
	if
	:: d_step {
		read != tail;
#ifndef FAULT_LAP_END_IGNORED
		read = (tail > next_lap(read) && load(LAP_END) == read -> next_lap(read) : read);
#endif
		assert(tail - read <= SIZE && load(BYTE(read)) == received + 1);
		memory[BYTE(read)] = 0; /* Fewer states. */
		read++;
		received++;
		worked = true
	}
	:: else
	fi
}

active proctype reader()
{
	byte read, tail, freed_told, received;
	bool due, signalled, worked;

	chosen;
	do
	:: received < TOTAL -> receive(); worked = false
	:: received < TOTAL && may_sleep ->
		tell_freed_after(1);
		arm(ARM_INPUT);
#ifndef FAULT_NO_LOOK_FOR_INPUT_AFTER_ARMING
		receive();
#endif
		sleep_unless_worked()
	:: received == TOTAL -> break
	od
}

init
{
	if
	:: may_sleep = true
	:: skip
	fi;
	chosen = true
}
