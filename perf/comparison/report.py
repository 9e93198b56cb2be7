# SPDX-License-Identifier: BSD-3-Clause
"""The Markdown tables and the plot."""

import os
import platform
import re
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

from .samples import Cell, Group, Method

# No single cell, such as one in which the peers stall, may carry a score.
RATIO_CAP = 10
# A get-busy this slow waited for the owner to stop computing.
STALL_NANOSECONDS = 5e6


class Row(NamedTuple):
    cell: Cell
    ours: float
    best: float
    peer: str

    @property
    def ratio(self) -> float:
        return self.best / self.ours


def rows_of(group: Group) -> list[Row]:
    """The cells in which p2prma and a peer both have a time under the usual placement."""
    line = group.usual_line()
    return [
        Row(cell, ours, peers[0][0], peers[0][1].title)
        for cell in group.cells
        if (ours := group.ours.time(cell, line)) and (peers := group.peer_times(cell, line))
    ]


def three_figures(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def cell_name(cell: Cell) -> str:
    unit, scale = next(each for each in (("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)) if cell.size % each[1] == 0)
    return f"{cell.test}, {cell.size // scale} {unit}" + (f", window {cell.window}" if cell.window else "")


def figure(cell: Cell, nanoseconds: float) -> str:
    if cell.test.endswith("-bw"):
        return f"{three_figures(cell.size / nanoseconds)} GB/s"
    if cell.test.endswith("-rate"):
        return f"{three_figures(1e3 / nanoseconds)} M/s"
    if cell.test == "get-busy" and nanoseconds > STALL_NANOSECONDS + cell.size:
        return "stalls"
    unit, scale = next(each for each in (("ms", 1e6), ("µs", 1e3), ("ns", 0)) if nanoseconds >= each[1])
    return f"{three_figures(nanoseconds / (scale or 1))} {unit}"


def print_method(groups: list[Group], method: Method) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    titles = dict.fromkeys(each.program.title for group in groups for each in [group.ours, *group.peers])
    print(f"{', '.join(titles)}.")
    print(f"{model[1] if model else platform.machine()}, {os.cpu_count()} CPUs, Linux {platform.release()}.")
    print(f"Each figure is the median of up to {method.rounds} interleaved runs of {method.milliseconds:g} ms.")
    if method.window or any(method.misalign):
        print(
            f"Window: {method.window or 'default'}. Misalignment: {method.misalign[0]} and {method.misalign[1]} bytes."
        )
    print(f"A ratio above 1 means that p2prma is quicker. A score is their geometric mean, each capped at {RATIO_CAP}.")


def print_group(group: Group) -> None:
    rows = rows_of(group)
    print(f"\n### {group.name}\n\n| cell | p2prma | best peer | which | ratio |\n|---|---:|---:|---|---:|")
    for row in rows:
        ours, best = figure(row.cell, row.ours), figure(row.cell, row.best)
        ratio = "-" if "stalls" in (ours, best) else f"{row.ratio:.2f}"
        print(f"| {cell_name(row.cell)} | {ours} | {best} | {row.peer} | {ratio} |")
    line = group.usual_line()
    print(f"\nA cache line took about {line:.0f} ns between the CPUs; samples under another placement are left out.")
    if missing := [cell for cell in group.cells if all(row.cell != cell for row in rows)]:
        print(f"No comparison for: {'; '.join(map(cell_name, missing))}.")
    for peer in group.peers:
        if unsettled := group.unsettled(peer, line):
            print(f"{peer.title} has no sample under that placement for: {'; '.join(map(cell_name, unsettled))}.")
        for failure in dict.fromkeys(peer.failures):
            print(f"{peer.title} {failure}")


def print_scores(groups: list[Group]) -> None:
    print("\n### Scores\n\n| group | score | cells | lowest ratio | in |\n|---|---:|---:|---:|---|")
    for group in groups:
        if rows := rows_of(group):
            score = statistics.geometric_mean(min(row.ratio, RATIO_CAP) for row in rows)
            worst = min(rows, key=lambda row: row.ratio)
            print(f"| {group.name} | {score:.2f} | {len(rows)} | {worst.ratio:.2f} | {cell_name(worst.cell)} |")


def plot(groups: list[Group], path: Path) -> None:
    """A panel for each group and test: p2prma, and the best peer at each size."""
    tests = list(dict.fromkeys(cell.test for group in groups for cell in group.cells))
    script = [
        f"set terminal svg size {400 * len(tests)},{290 * len(groups)} font 'sans-serif,12' background 'white'",
        f"set multiplot layout {len(groups)},{len(tests)}",
        "set logscale xy; set grid; set format y '%g'",
        "set xtics ('1 B' 1, '64 B' 64, '4 KiB' 4096, '256 KiB' 2**18, '16 MiB' 2**24)",
    ]
    for group in groups:
        for test in tests:
            rows = [row for row in rows_of(group) if row.cell.test == test]
            if not rows:
                script.append("set multiplot next")
                continue
            bandwidth = test.endswith("-bw")
            script += [
                "$times << END",
                *(f"{row.cell.size} {row.ours} {row.best}" for row in rows),
                "END",
                f"set title '{group.name}: {test}'; set key {'bottom right' if bandwidth else 'top left'}",
                f"set ylabel '{'GB/s (higher is better)' if bandwidth else 'microseconds (lower is better)'}'",
                f"y(size, time) = {'size / time' if bandwidth else 'time / 1e3'}",
                "plot [1:2**28] $times using 1:(y($1, $3)) with lines lw 2 dt 2 lc '#d55e00' title 'best peer', "
                "$times using 1:(y($1, $2)) with lines lw 2 lc '#0072b2' title 'p2prma'",
            ]
    script.append("unset multiplot")
    path.write_text(subprocess.check_output(["gnuplot"], input="\n".join(script), text=True))
