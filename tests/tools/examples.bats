#!/usr/bin/env bats
# SPDX-License-Identifier: BSD-3-Clause
# The examples that need no MPI.
load common
load nodes

setup() {
	PATH=$BUILD/docs/examples:$PATH
	set -o pipefail
}

pipeline_between_nodes() {
	timeout 100 "$ON_NODE" "$NODE_A" pipeline consume | timeout 100 "$ON_NODE" "$NODE_B" pipeline produce
}

@test "put_signal delivers its greeting" {
	need put_signal
	for path in shm tcp; do
		P2PRMA_PATHS=$path greets put_signal
	done
}

@test "pipeline streams its blocks" {
	need pipeline
	for path in shm tcp; do
		P2PRMA_PATHS=$path pipeline_streams
	done
}

@test "pipeline streams its blocks between network namespaces" {
	need pipeline
	make_nodes
	expect 0 "2000 blocks through 8 slots: correct" pipeline_between_nodes
}

@test "the code on the page about runtimes is the transfer layer's" {
	local layer excerpt excerpts

	layer=$(tr -d '\t' <"$SOURCE/docs/examples/starpu/transfer.c")
	# shellcheck disable=SC2016 # Those are Markdown's backquotes.
	mapfile -d '' excerpts < <(sed -n '/^```c$/,/^```$/{/^```c$/d; s/^```$/\x00/; p}' "$SOURCE/docs/runtime.md" | tr -d '\t')
	((${#excerpts[@]} > 5))
	for excerpt in "${excerpts[@]}"; do
		[[ $layer == *"${excerpt%$'\n'}"* ]] || { echo "not in transfer.c: $excerpt" && false; }
	done
}
