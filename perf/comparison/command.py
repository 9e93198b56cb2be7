# SPDX-License-Identifier: BSD-3-Clause
"""The command line of perf/compare."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import report
from .libraries import build_programs
from .samples import GROUPS, Cell, Method, belongs, form_groups, measure

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
TABLE = {
    "message": [48],
    "message-rate": [48],
    "deliver": [4 * KIB, 64 * KIB, MIB],
    "offer": [4 * KIB, 64 * KIB, MIB],
    "put": [8],
    "get": [8],
    "fetch-add": [8],
    "get-busy": [8],
    "put-rate": [8],
    "get-rate": [8],
    "put-bw": [64 * KIB, 4 * MIB],
    "get-bw": [64 * KIB, 4 * MIB],
    "put-signal": [8, 4 * KIB],
    "handoff": [4 * KIB],
}
FIXED_SIZE_TESTS = ("fetch-add", "message", "message-rate")
SWEEP_TESTS = ["put-bw", "get-bw", "put-signal"]
# Powers of four, with an odd size between each and the next up to 16 MiB.
SWEEP_SIZES = sorted([4**power for power in range(15)] + [2 * 4**power + 1 for power in range(12)])


def number(text: str) -> int:
    parts = re.fullmatch(r"\s*(\d+)\s*(?:([kmg])i?)?b?\s*", text.lower())
    if not parts:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number like 8, 4k or 1MiB")
    return int(parts[1]) * {"k": KIB, "m": MIB, "g": GIB}.get(parts[2], 1)


def positive(text: str) -> int:
    if not 0 < number(text) <= GIB:
        raise argparse.ArgumentTypeError(f"'{text}' is not between 1 and 1GiB")
    return number(text)


def sizes(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def pair(text: str) -> list[int]:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not two numbers with a comma between")
    return [number(part) for part in text.split(",")]


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    allowed_cpus = sorted(os.sched_getaffinity(0))
    add("groups", nargs="*", metavar="GROUP", type=str.lower, help="the groups to run (default: all)")
    add(
        "--prefix",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="also use the libraries installed under DIR, or p2prma built in it; may be repeated",
    )
    add("--no-system", action="store_true", help="leave out the libraries that pkg-config finds by itself")
    add("--sweep", type=Path, metavar="FILE.svg", help="sweep the sizes, and plot them there with gnuplot")
    add("--sizes", type=sizes, metavar="LIST", help="use these sizes in every test")
    add("--tests", type=lambda text: text.lower().replace(",", " ").split(), metavar="LIST", help=", ".join(TABLE))
    add(
        "--window",
        type=positive,
        default=0,
        metavar="N",
        help="operations per flush, or under way (default: each test's own)",
    )
    add("--misalign", type=pair, default=[0, 0], metavar="A,B", help="shift the origin's and the owner's buffers")
    add("--cpus", type=pair, default=allowed_cpus[:2], metavar="A,B", help="(default: the first two allowed)")
    add("--line", type=positive, metavar="NS", help="count only samples for which a cache line took about this long")
    add("--rounds", type=positive, metavar="N", help="repeats of each cell (default: 3, or 2 in a sweep)")
    add("--milliseconds", type=positive, metavar="N", help="time for each run (default: 30, or 8 in a sweep)")
    options = parser.parse_args()

    for kind, given, known in (("group", options.groups, GROUPS), ("test", options.tests or [], [*TABLE])):
        for name in set(given) - set(known):
            parser.error(f"no {kind} is called '{name}'; there are {', '.join(known)}")
    if len(set(options.cpus) & set(allowed_cpus)) != 2:
        parser.error(f"it takes two different CPUs, out of {allowed_cpus}")
    if max(options.misalign) >= 4 * KIB:
        parser.error("--misalign takes at most 4095 bytes")
    if options.sweep and not options.sweep.parent.is_dir():
        parser.error(f"there is no folder {options.sweep.parent} for the plot")
    if not any(belongs(cell, group) for cell in cells_for(options) for group in options.groups or GROUPS):
        parser.error("those groups have none of those tests")
    return options


def windows_for(test: str, size: int, options: argparse.Namespace) -> list[int]:
    if test not in ("deliver", "offer") or options.window or options.sweep:
        return [0]
    return [1, 16] if size < MIB else [16]


def cells_for(options: argparse.Namespace) -> list[Cell]:
    tests = options.tests or (SWEEP_TESTS if options.sweep else TABLE)
    chosen = options.sizes or (SWEEP_SIZES if options.sweep else None)
    return [
        Cell(test, size, window)
        for test in tests
        for size in (chosen if chosen and test not in FIXED_SIZE_TESTS else TABLE[test])
        for window in windows_for(test, size, options)
    ]


def compare(options: argparse.Namespace) -> None:
    for tool in ["pkg-config", "unshare", "ip", *(["gnuplot"] if options.sweep else [])]:
        if not shutil.which(tool):
            sys.exit(f"compare: it needs {tool}, which is not on the PATH")
    method = Method(
        rounds=options.rounds or (2 if options.sweep else 3),
        milliseconds=options.milliseconds or (8 if options.sweep else 30),
        window=options.window,
        cpus=options.cpus,
        misalign=options.misalign,
    )
    with tempfile.TemporaryDirectory(prefix="p2prma-compare-") as work:
        programs = build_programs([prefix.resolve() for prefix in options.prefix], not options.no_system, Path(work))
        groups = form_groups(list(dict.fromkeys(options.groups or GROUPS)), cells_for(options), programs, options.line)
        measure(groups, method)
    report.print_method(groups, method)
    for group in groups:
        report.print_group(group)
    report.print_scores(groups)
    if options.sweep:
        report.plot(groups, options.sweep)


def main(description: str | None) -> int:
    try:
        compare(parse(description))
    except subprocess.CalledProcessError as error:
        print(f"{error.output or ''}compare: {error.cmd[0]} failed", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
