#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# The MPI examples, under the implementation in MPI: openmpi or mpich.
load common
load nodes
load mpi

setup() {
	prepare_mpi "mpi_ring-$MPI"
}

teardown() {
	remove_scratch_folder
}

# launch RANKS PROGRAM ARGUMENT...
launch() {
	mpi_run "$1" "$2-$MPI" "${@:3}"
}

@test "mpi_ring passes handle strings" {
	expect 0 "rank 0: wrote to rank 1 over shm; the data from rank 2 is correct" launch 3 mpi_ring
	P2PRMA_PATHS=tcp expect 0 "rank 1: wrote to rank 0 over tcp" launch 2 mpi_ring
}

@test "halo exchanges faces, also with itself" {
	expect 0 "50 steps on 3 x 2 ranks: correct" launch 6 halo
	expect 0 "50 steps on 1 x 1 ranks: correct" launch 1 halo
}

@test "node_table fetches once and maps" {
	expect 0 "1 fetched and 2 mapped: correct" launch 3 node_table
}

@test "every program is correct across network namespaces" {
	place_on_two_nodes
	expect 0 "rank 1: wrote to rank 2 over tcp" launch 4 mpi_ring
	[[ $output == *"rank 0: wrote to rank 1 over shm"* ]]
	expect 0 "50 steps on 2 x 2 ranks: correct" launch 4 halo
	expect 0 "2 fetched and 2 mapped: correct" launch 4 node_table
}
