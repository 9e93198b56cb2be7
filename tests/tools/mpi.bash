# shellcheck shell=bash
# SPDX-License-Identifier: BSD-3-Clause
# Launching an example under the implementation in MPI: openmpi or mpich.

# prepare_mpi PROGRAM: skips the test without that example. It enters a scratch folder.
prepare_mpi()
{
	need "mpiexec.$MPI" "$BUILD/docs/examples/$1"
	# Inside the user namespace everybody is root.
	export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
	export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
	# Both implementations leak.
	export ASAN_OPTIONS=${ASAN_OPTIONS-}:detect_leaks=0
	# Open MPI's own folder there may belong to the real root.
	enter_scratch_folder
	export TMPDIR=$PWD
	placement=()
}

# mpi_run RANKS PROGRAM ARGUMENT...
mpi_run()
{
	timeout -k 5 100 "mpiexec.$MPI" "${placement[@]}" -n "$1" "$BUILD/docs/examples/$2" "${@:3}" </dev/null
}

place_on_two_nodes()
{
	make_nodes
	case $MPI in
	openmpi) placement=(--host "$NODE_A:2,$NODE_B:2" --mca plm_rsh_agent "$ON_NODE" --mca plm_rsh_no_tree_spawn 1) ;;
	mpich) placement=(-hosts "$NODE_A:2,$NODE_B:2" -launcher rsh -launcher-exec "$ON_NODE" -iface switch) ;;
	esac
}
