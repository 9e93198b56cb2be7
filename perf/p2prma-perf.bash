# shellcheck shell=bash
# SPDX-License-Identifier: BSD-3-Clause
# Bash completion for p2prma-perf. Options and tests come from --help.

_p2prma_perf() {
	local current=$2 option=$3 words chosen=""

	# Bash makes a word of the = in --option=value.
	if [[ $current == = ]]; then
		current=""
	elif [[ $option == = ]]; then
		option=${COMP_WORDS[COMP_CWORD - 2]}
		[[ ${COMP_WORDS[COMP_CWORD]} == = ]] && option=${COMP_WORDS[COMP_CWORD - 1]}
	fi
	case $option in
	-t | --test) words=$("$1" --help | sed -n '/^Tests:/,/^$/s/^  \([a-z-]\+\).*/\1/p') ;;
	-m | --memory) words="allocated registered shared pool" ;;
	--kind) words="host pinned device managed" ;;
	-P | --path) words="shm verbs tcp" ;;
	-f | --format) words="table csv json" ;;
	--connect)
		compopt -o default 2>/dev/null
		return 0
		;;
	-[sw] | --size | --window | --misalign | --span | --row | --threads | --regions) return 0 ;;
	-[nDc] | --iterations | --duration | --cpus) return 0 ;;
	*) words=$("$1" --help | sed -n 's/^  \(-., \|    \)\(--[a-z]\+\).*/\2/p') ;;
	esac
	# In a list, only what follows the last comma is open.
	[[ $current == *,* ]] && chosen=${current%,*},
	mapfile -t COMPREPLY < <(compgen -P "$chosen" -W "$words" -- "${current##*,}")
}

complete -F _p2prma_perf p2prma-perf
