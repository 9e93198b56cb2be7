/* SPDX-License-Identifier: BSD-3-Clause */
/*
 * Weakly ordered memory. A model defines THREADS and WORDS, includes this, and then starts its threads before any other
 * process. Addresses run from 1 to WORDS.
 *
 * A store waits in its thread's buffer, which holds three, and only that thread sees it there. It may reach memory
 * before older stores to other addresses, unless it is a release. So later loads and later stores can both overtake a
 * store.
 *
 * Loads run in program order, and a store reaches all other threads at once. So a missing acquire goes unnoticed, as
 * does a release that only orders loads. A model's ordinary variables are sequentially consistent.
 */
#define DEPTH 3

byte memory[WORDS + 1];
byte buffered[THREADS], addresses[THREADS * DEPTH], values[THREADS * DEPTH];
bool releases[THREADS * DEPTH];
hidden byte moving;

#define me (_pid - THREADS)
#define entry(index) (_pid % THREADS * DEPTH + (index))
#define newest(index, address, older) (addresses[entry(index)] == (address) -> values[entry(index)] : older)
#define load(address) newest(2, address, newest(1, address, newest(0, address, memory[address])))

inline buffer(address, value, is_release)
{
	d_step {
		buffered[me] < DEPTH;
		values[entry(buffered[me])] = value;
		addresses[entry(buffered[me])] = address;
		releases[entry(buffered[me])] = is_release;
		buffered[me]++
	}
}

#define store_relaxed(address, value) buffer(address, value, false)
#define store_release(address, value) buffer(address, value, true)
#define fence() (buffered[me] == 0)
/* A sequentially consistent read-modify-write, whose statements use `memory` itself. */
#define update(statements) d_step { fence(); statements }

/* Locking is only an acquire, and unlocking only a release. */
#define mutex_lock(address) d_step { !load(address) && !memory[address]; memory[address] = true }
#define mutex_unlock(address) store_release(address, false)

inline commit(index)
{
	memory[addresses[entry(index)]] = values[entry(index)];
	for (moving : index .. DEPTH - 2) {
		addresses[entry(moving)] = addresses[entry(moving + 1)];
		values[entry(moving)] = values[entry(moving + 1)];
		releases[entry(moving)] = releases[entry(moving + 1)]
	}
	addresses[entry(DEPTH - 1)] = 0;
	values[entry(DEPTH - 1)] = 0;
	releases[entry(DEPTH - 1)] = false;
	buffered[_pid]--
}

#define differ(one, other) (addresses[entry(one)] != addresses[entry(other)])

active [THREADS] proctype store_buffer()
{
end:	do
	:: d_step { buffered[_pid] > 0; commit(0) }
	:: d_step { buffered[_pid] > 1 && !releases[entry(1)] && differ(1, 0); commit(1) }
	:: d_step { buffered[_pid] > 2 && !releases[entry(2)] && differ(2, 0) && differ(2, 1); commit(2) }
	od
}
