#!/bin/bash
# SPDX-License-Identifier: BSD-3-Clause
# exports.sh HEADER LIBRARY: the library exports the header's functions and nothing else.
set -euo pipefail

declared=$(sed -nE 's/^[a-z].*[ *](p2prma_[a-z_]+)\(.*/\1/p' "$1" | sort -u)
# Type A is a version node's own name.
exported=$(nm --dynamic --defined-only "$2" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort)
[[ -n $declared ]]
diff --label declared --label exported --unified=0 <(echo "$declared") <(echo "$exported")
