#!/usr/bin/env python3
# SPDX-License-Identifier: BSD-3-Clause
"""Reads a Meson JSON log. Prints how many tests passed, failed and were skipped, counting each line of TAP output.

Each failed program's name, its failed tests and its last words go to standard error.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path


def count(result: str, output: str) -> Counter[str]:
    verdicts: Counter[str] = Counter()
    for line in re.findall(r"^(?:not )?ok\b.*", output, re.MULTILINE):
        skipped = re.search(r"#\s*skip", line, re.IGNORECASE)
        verdicts["failed" if line.startswith("not") else "skipped" if skipped else "passed"] += 1
    overall = {"OK": "passed", "EXPECTEDFAIL": "passed", "SKIP": "skipped"}.get(result, "failed")
    # A program may also crash or hang after a clean report, or not speak TAP at all.
    verdicts[overall] = max(verdicts[overall], 1)
    return verdicts


def describe(heading: str, output: str, errors: str) -> str:
    # Bats explains a failure in the comments that follow it.
    failures = "".join(re.findall(r"^not ok\b.*\n(?:#.*\n)*", output, re.MULTILINE))
    explanation = failures.splitlines()
    lines = explanation[:4] + explanation[4:][-24:] + errors.splitlines()[-8:]
    return "\n    ".join([heading, *(line[:300] for line in lines)])


def main() -> None:
    total: Counter[str] = Counter()
    for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines():
        program = json.loads(line)
        output, errors = program.get("stdout") or "", program.get("stderr") or ""
        verdicts = count(program["result"], output)
        if verdicts["failed"]:
            print(describe(f"{program['name']}: {program['result']}", output, errors), file=sys.stderr)
        total += verdicts
    print(total["passed"], total["failed"], total["skipped"])


if __name__ == "__main__":
    main()
