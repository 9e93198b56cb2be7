/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * The echo in lib/path/shm/stream.c: a reader that takes it gets the very bytes between its position and the tail,
 * however often the writer replaces it meanwhile.
 *
 * The echo holds two bytes, and the writer publishes one to three at a time. Each byte is its own position plus 1.
 */
#define TOTAL 7

#define THREADS 2
#define TAIL 1
#define START 2
#define ECHO(index) (3 + (index))
#define WORDS 4
#include "memory.pml"

active proctype writer()
{
	byte head, length;

	do
	:: head < TOTAL ->
		select(length : 1 .. 3);
		if
		:: length <= 2 ->
			store_relaxed(START, head);
#ifdef FAULT_NO_FENCE_BEFORE_ECHO
			store_relaxed(ECHO(0), head + 1);
#else
			store_release(ECHO(0), head + 1);
#endif
			if
			:: length == 2 -> store_release(ECHO(1), head + 2)
			:: else
			fi
		:: else
		fi;
		head = head + length;
		store_release(TAIL, head)
	:: else -> break
	od
}

active proctype reader()
{
	byte read, tail, start, first, second;

	do
	:: read < TOTAL ->
		d_step { load(TAIL) != read; tail = load(TAIL) }
#ifdef FAULT_START_READ_FIRST
		start = load(START);
#endif
		first = load(ECHO(0));
		second = load(ECHO(1));
#ifndef FAULT_START_READ_FIRST
		start = load(START);
#endif
		assert(tail - read > 2 || start != read || (first == read + 1 && (tail - read == 1 || second == read + 2)));
		d_step { read = tail; start = 0; first = 0; second = 0 }
	:: else -> break
	od
}
