#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# The StarPU example's task graphs. Each comes with data that fits a notice, and with data that does not.
load ../tools/common
load ../tools/nodes
load ../tools/mpi

graphs=(cholesky:8x5 cholesky:48x7 stencil:5x1x9 stencil:1000x3x6 chain:1x3x41 chain:3000x2x21)

setup() {
	export MPI=openmpi
	prepare_mpi graphs
	export STARPU_HOME=$PWD OPENBLAS_NUM_THREADS=1
	# Every start of StarPU would read the PCI bus.
	export HWLOC_COMPONENTS=-pci,-linuxio
}

teardown() {
	remove_scratch_folder
}

# all_are_correct RANKS TEXT OPTION...
all_are_correct() {
	expect 0 "$2" mpi_run "$1" graphs -r 1 "${@:3}" "${graphs[@]}"
	for graph in "${graphs[@]}"; do
		[[ $output == *"$graph on $1 ranks: correct"* ]]
	done
}

@test "every layer gives the right results in one job" {
	all_are_correct 2 "rank 1 over shm"
	[[ $output == *"  p2prma "*"  mpi "*speed-up*"  mpi-inline "*speed-up* ]]
}

@test "so do one rank, and three over tcp" {
	all_are_correct 1 p2prma -l p2prma
	P2PRMA_PATHS=tcp all_are_correct 3 "rank 2 over tcp" -l p2prma
}

@test "so do four ranks across network namespaces" {
	place_on_two_nodes
	all_are_correct 4 "rank 1 over shm" -l p2prma
	[[ $output == *"rank 2 over tcp"*"rank 3 over tcp"* ]]
}

@test "a bad argument is named" {
	PATH=$BUILD/docs/examples:$PATH
	expect 2 usage graphs
	expect 2 "'lu:8x8' is not a graph" graphs lu:8x8
	expect 2 "and then an x, at '64'" graphs cholesky:64
	expect 2 "from 1 to 16777216, and then no more, at '0'" graphs chain:1x1x0
	expect 2 "'ucx' is not a layer" graphs -l ucx chain:1x1x1
}

# It needs the machine's own network, so Meson runs it apart.
# bats test_tags=verbs
@test "four ranks give the right results over verbs" {
	export P2PRMA_PATHS=verbs
	"$BUILD/tools/p2prma" info || skip "no RDMA device"
	export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
	# The usual encoding of host names refuses the virtual machine's.
	export OMPI_MCA_regx=naive
	graphs=(cholesky:32x4 stencil:600x2x3 chain:1x2x9)
	all_are_correct 4 "rank 3 over verbs" -l p2prma
}
