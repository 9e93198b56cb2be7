#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# p2prma expose, get and put, on the path in P2PRMA_PATHS.
load common

setup() {
	PATH=$BUILD/tools:$PATH
	enter_scratch_folder
	seq 500000 >data # over three chunks, no two alike
	size=$(wc -c <data)
	mkdir out
}

teardown() {
	stop_owner TERM && remove_scratch_folder
}

expose_zeros() {
	truncate -s "$1" target
	expose --writable target
}

is_all_zeros() {
	[[ $(tr -d '\0' <"$1" | wc -c) == 0 ]]
}

is_stopped() {
	! grep -h '^State:' /proc/"$1"/task/*/status | grep -v stopped
}

# Its threads stop some time after the signal is sent.
suspend_owner() {
	kill -STOP "$owner"
	eventually is_stopped "$owner"
}

has_temporary() {
	compgen -G 'out/.p2prma-*' >/dev/null
}

# start_stalled_get [ENV_OPTION]: the owner is stopped, so the get has begun and can't finish. It is $getter.
start_stalled_get() {
	[[ $owner ]] || expose data
	suspend_owner
	# A background job would ignore SIGINT and SIGQUIT.
	env --default-signal "$@" p2prma get handle out/copy 3>&- &
	getter=$!
	eventually has_temporary
}

@test "get copies a file, to a file or a pipe" {
	expose data
	(umask 027 && p2prma get handle out/copy)
	cmp data out/copy
	[[ $(stat -c %a out/copy) == 640 && $(ls -A out) == copy ]]
	p2prma get handle | cmp data
}

@test "get copies a range, on either side of a chunk's end" {
	expose data
	for length in 0 1 1048575 1048576 1048577 2097152; do
		p2prma get --offset 13 --length $length handle out/copy
		tail -c +14 data | head -c $length | cmp out/copy
	done
	[[ $(p2prma get --offset $((size - 7)) handle) == 500000 ]]
}

@test "an empty file is an empty region" {
	: >empty
	expose empty
	p2prma get handle out/copy
	cmp empty out/copy
}

@test "get keeps a link and a mode, and writes through a FIFO and /dev/stdout" {
	expose data
	install -m 600 /dev/null out/private
	ln -s private out/link
	p2prma get handle out/link
	cmp data out/private
	[[ -L out/link && $(stat -c %a out/private) == 600 ]]
	mkfifo out/pipe
	p2prma get handle out/pipe 3>&- &
	cmp data out/pipe
	wait $!
	echo before >out/log
	p2prma get --length 2 handle /dev/stdout >>out/log
	[[ $(<out/log) == $'before\n1' ]]
}

@test "a failed get leaves the old file, and nothing else" {
	expose data
	mount -t tmpfs -o size=2M tmpfs out
	echo old >out/copy
	expect 1 "outside the region of $size bytes" p2prma get --offset 1 --length "$size" handle out/copy
	expect 1 "outside the region of $size bytes" p2prma get --offset 1G handle out/copy
	expect 1 "No space left" p2prma get handle out/copy
	expect 1 "No such file" p2prma get handle absent/copy
	expect 1 "Is a directory" p2prma get handle out
	suspend_owner
	expect 1 "has not answered for 1 s" p2prma get --timeout 1 handle out/copy
	stop_owner TERM
	expect 1 "owner" p2prma get handle out/copy
	expect 1 "owner" p2prma get --length 0 handle out/copy
	[[ $(<out/copy) == old && $(ls -A out) == copy ]]
	umount out
}

@test "a get that any signal ends leaves nothing" {
	ulimit -c 0
	for name in HUP INT QUIT ABRT USR1 PIPE ALRM TERM XCPU IO SYS RTMIN+3; do
		start_stalled_get
		kill -s "$name" "$getter"
		wait "$getter" || ending=$?
		[[ $ending == $((128 + $(kill -l "$name"))) && $(ls -A out) == "" ]]
	done
}

@test "a get goes on after a signal that is harmless or ignored" {
	start_stalled_get --ignore-signal=HUP
	for name in HUP WINCH CHLD URG CONT; do
		kill -s "$name" "$getter"
	done
	kill -CONT "$owner"
	wait "$getter"
	cmp data out/copy
}

@test "get creates what dangling links lead to, and keeps them" {
	expose data
	mkdir far
	ln -s ../far/second out/first
	ln -s "$PWD/far/third" far/second
	ln -s copy far/third
	p2prma get handle out/first
	cmp data far/copy
	[[ -L out/first && -L far/second && -L far/third && $(ls -A out) == first ]]
	ln -s absent/copy out/lost
	ln -s loop out/loop
	expect 1 "out/absent/copy: No such file" p2prma get handle out/lost
	expect 1 "Too many levels" p2prma get handle out/loop
	[[ -L out/lost && -L out/loop ]]
}

@test "get writes to the open file that /dev/fd names, even one that was deleted" {
	expose data
	seq 600000 >out/open
	exec 8<>out/open
	p2prma get handle /dev/fd/8
	cmp data /dev/fd/8
	rm out/open
	p2prma get --length 2 handle /dev/fd/8
	[[ $(cat /dev/fd/8) == 1 && $(ls -A out) == "" ]]
}

@test "get, put and the handle wait on non-blocking pipes" {
	need python3
	expose_zeros "$size"
	"$SOURCE/tests/tools/non-blocking" in p2prma put handle <data
	cmp data target
	"$SOURCE/tests/tools/non-blocking" out p2prma get handle >out/copy
	cmp data out/copy
	"$SOURCE/tests/tools/non-blocking" in p2prma get - out/other <handle
	cmp data out/other
	"$SOURCE/tests/tools/non-blocking" out p2prma inspect handle >out/text
	p2prma inspect handle | cmp out/text
}

@test "with standard streams closed, messages reach no file, and data for them is a failure" {
	: >empty
	expect 1 "" bash -c 'p2prma expose --writable empty >&- 2>&-'
	expect 1 "" bash -c 'p2prma expose --writable empty >/dev/full 2>&-'
	[[ ! -s empty ]]
	expose --writable data
	P2PRMA_LOG=debug p2prma get handle out/copy <&- >&- 2>&-
	cmp data out/copy
	expect 1 "standard output: Bad file descriptor" bash -c 'p2prma get handle >&-'
	expect 1 "standard input: Bad file descriptor" bash -c 'p2prma put handle <&-'
}

@test "a writable file gets its room at once, so a disk that fills can't fail a put" {
	mount -t tmpfs -o size=5M tmpfs out
	truncate -s 6M out/large
	expect 1 "6291456 bytes of out/large: No space left" timeout 30 p2prma expose --writable out/large
	[[ $(stat -c %b out/large) == 0 ]]
	truncate -s "$size" out/target
	expose --writable out/target
	expect 1 "No space left" cp data out/filler
	p2prma put handle data
	stop_owner TERM
	cmp data out/target
	umount out
}

@test "a file that shrinks while it is exposed fails the transfer, and ends the owner with the cause or not at all" {
	faults=0
	for verb in get put; do
		seq 1000 >target
		expose --writable target 2>errors
		: >target
		expect 1 "" p2prma "$verb" --length 8 handle <<<12345678
		ending=0
		stop_owner TERM || ending=$?
		# Where the kernel made the copy, it failed with no signal.
		[[ $ending == 0 || ($ending == 1 && $(<errors) == *"target any longer: it was truncated"*) ]]
		faults=$((faults + ending))
	done
	[[ $faults != 0 || $P2PRMA_PATHS == shm ]]
}

@test "a get whose owner dies leaves nothing" {
	start_stalled_get
	kill -KILL "$owner"
	owner=
	wait "$getter" || ending=$?
	[[ $ending == 1 && $(ls -A out) == "" ]]
}

@test "put changes the file, from a file or a pipe, and Ctrl-C ends the owner cleanly" {
	expose_zeros "$size"
	p2prma put handle data
	cmp data target
	tac data | p2prma put handle
	stop_owner INT
	tac data | cmp target
}

@test "put changes only its range" {
	expose_zeros 10
	p2prma put --offset 2 --length 3 - data <handle
	printf z | p2prma put --offset 9 handle
	p2prma put --offset 10 handle /dev/null
	printf '\0\0001\n2\0\0\0\0z' | cmp target
}

@test "a file is read-only unless asked" {
	expose data
	expect 1 "" p2prma put handle <<<changed
	[[ ${output,,} == *writ* ]]
	seq 500000 | cmp data
}

@test "a file of the wrong length is refused before anything is written" {
	expose_zeros $((size + 1))
	expect 1 "has $size bytes but the region has room for $((size - 1))" p2prma put --offset 2 handle data
	expect 1 "has only $size of the $((size + 1)) bytes" p2prma put --length $((size + 1)) handle data
	expect 1 "can't read absent" p2prma put handle absent
	expect 1 "Is a directory" p2prma put handle out
	is_all_zeros target
}

@test "a pipe of the wrong length fails, and says what was written" {
	expose_zeros 1M
	expect 1 "ended after 3 of the 4 bytes" bash -c 'printf abc | p2prma put --length 4 handle'
	expect 1 "the first 1048576 bytes were written" bash -c 'cat data | p2prma put handle'
	head -c 1M data | cmp target
}
