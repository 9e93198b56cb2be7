#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# tools/check-pair, between the two devices of tools/rxe-vm that have a cable between them.
# shellcheck disable=SC2154 # bats's run sets output
load common

setup() {
	[[ -e /sys/class/infiniband/rxe3 ]] && cmp /sys/class/net/{rdma2/iflink,rdma3/ifindex} ||
		cannot_run "it runs only in tools/rxe-vm, as tools/check boots it" || return
	enter_scratch_folder
	# The suite has its own turn in CI, and the other host is this one.
	mkdir bin
	# shellcheck disable=SC2016 # The scripts expand them.
	{
		echo 'echo "suite on $P2PRMA_DEVICE"; [ "$P2PRMA_DEVICE" != "${TEST_FAILS_ON-}" ]' >bin/meson
		echo 'shift 3; [ "$1" = node2 ] && exec env -i PATH="$PATH" bash -c "$2"; echo "no host $1" >&2' >bin/ssh
	}
	chmod +x bin/*
	PATH=$PWD/bin:$PATH
	check=("$SOURCE/tools/check-pair" --report report)
}

teardown() {
	remove_scratch_folder
}

@test "one report has both sides' tests, and both tools' figures across the cable" {
	need ib_write_bw
	before=$(cat /sys/class/net/rdma3/statistics/rx_bytes)
	TEST_FAILS_ON=rxe3 expect 1 "The report is in report" "${check[@]}" --host node2 --devices rxe2,rxe3
	cat report
	[[ $(grep '^suite on\|^Failed' report | paste -sd,) == 'suite on rxe2,suite on rxe3,Failed: the tests on side 2' ]]
	grep -E '^put-signal +4 KiB' report
	[[ $(grep -cE '(reads|writes|singly) +[1-9][0-9]* +[1-9][0-9]* +[0-9.]+$' report) == 4 ]]
	[[ $(<report) != *p2prma-[0-9a-z][0-9a-z][0-9a-z][0-9a-z][0-9a-z][0-9a-z]* ]]
	# Each tool wrote at least 128 times 64 KiB.
	(($(cat /sys/class/net/rdma3/statistics/rx_bytes) - before > 2 * 128 * 65536))
}

@test "a launcher's ranks are the sides, and a side that is not ready ends the run" {
	need mpiexec.mpich ib_write_bw
	expect 1 "has no active RDMA device named rxe9" "${check[@]}" --launcher 'mpiexec.mpich -n 2' --devices rxe2,rxe9
	[[ $output == *"Measuring on rxe2"*"Side 2 is not ready"* && $output != *"suite on"* ]]
	expect 2 "give one of --host and --launcher" "${check[@]}" --host node2 --launcher mpirun
}
