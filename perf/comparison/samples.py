# SPDX-License-Identifier: BSD-3-Clause
"""Runs the contestants in turn, and reduces their samples to one time for each cell."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .libraries import OURS, TASKS_HOST, TASKS_TCP, Program, Setting

TASK_GROUPS = sorted(TASKS_HOST + TASKS_TCP)
GROUPS = [*TASK_GROUPS, "allocated", "registered", "shared", "tcp"]
TASK_TESTS = ("message", "message-rate", "deliver", "offer")
# The memory of these groups differs only for p2prma.
SAME_FOR_PEERS = {"shared": "registered", "tasks-pool": "tasks-shm"}
# Cache-line times within this factor of each other come from one placement of the two CPUs.
SAME_PLACEMENT = 1.7
# A peer this much slower than the best peer in every cell is not run again.
OUT_OF_THE_RACE = 1.3
# Further rounds, for cells that have no sample under the usual placement.
SPARE_ROUNDS = 3
SAMPLE_LINE = re.compile(r"^[a-z-]+ \d+ ([\d.e+]+) ([\d.e+]+) ([\d.e+]+)$", re.MULTILINE)


class Cell(NamedTuple):
    test: str
    size: int
    window: int = 0  # 0: the method's, or else the test's own


class Sample(NamedTuple):
    nanoseconds: float
    line_before: float
    line_after: float

    def taken_at(self, line: float) -> bool:
        return all(1 / SAME_PLACEMENT < each / line < SAME_PLACEMENT for each in (self.line_before, self.line_after))


@dataclass(frozen=True)
class Method:
    rounds: int
    milliseconds: float
    window: int
    cpus: list[int]
    misalign: list[int]


@dataclass
class Contestant:
    program: Program
    setting: Setting
    memory: str
    beside_worker: bool
    samples: dict[Cell, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    failures: list[str] = field(default_factory=list)

    @property
    def ours(self) -> bool:
        return self.program.library.name == OURS

    @property
    def title(self) -> str:
        return f"{self.program.title} {self.setting.label}".strip()

    def time(self, cell: Cell, line: float) -> float | None:
        """The median of its samples under that placement."""
        alike = [sample.nanoseconds for sample in self.samples[cell] if sample.taken_at(line)]
        return statistics.median(alike) if alike else None

    def run(self, cells: list[Cell], method: Method) -> None:
        """Keeps the cells that a peer finished before it failed."""
        isolate = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        isolate += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        # Inside an MPI job these would pass for the program's own rank.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PMI_", "OMPI_COMM"))}
        with tempfile.NamedTemporaryFile() as scratch:
            arguments = [scratch.name, self.memory, int(self.beside_worker), method.milliseconds]
            arguments += [*method.cpus, *method.misalign]
            arguments += [part for cell in cells for part in (cell.test, cell.size, cell.window or method.window)]
            done = subprocess.run(
                [*isolate, *self.program.command, *map(str, arguments)],
                env=environment | self.setting.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
        rows = SAMPLE_LINE.findall(done.stdout)
        for cell, times in zip(cells, rows, strict=False):
            self.samples[cell].append(Sample(*map(float, times)))
        if len(rows) < len(cells):
            cell = cells[len(rows)]
            said = [line.strip() for line in done.stderr.splitlines() if re.search(r"\w", line)]
            cause = said[0] if said else f"it hung or crashed (status {done.returncode})"
            self.failures.append(f"stopped at {cell.test} of {cell.size} bytes: {cause}")
            if self.ours:
                sys.exit(f"compare: {self.title} {self.failures[-1]}")


@dataclass
class Group:
    name: str
    cells: list[Cell]
    ours: Contestant
    peers: list[Contestant]
    chosen_line: float | None

    def usual_line(self) -> float:
        """The cache-line time of the placement that was asked for, or else that most samples had."""
        everyone = [self.ours, *self.peers]
        return self.chosen_line or statistics.median_low(
            s.line_before for each in everyone for cell in self.cells for s in each.samples[cell]
        )

    def peer_times(self, cell: Cell, line: float) -> list[tuple[float, Contestant]]:
        """The quickest first."""
        times = [(time, peer) for peer in self.peers if (time := peer.time(cell, line))]
        return sorted(times, key=lambda entry: entry[0])

    def unsettled(self, contestant: Contestant, line: float) -> list[Cell]:
        """Cells that it ran, but never under that placement."""
        return [cell for cell in self.cells if contestant.samples[cell] and not contestant.time(cell, line)]

    def to_repeat(self, contestant: Contestant, spare: bool) -> list[Cell]:
        line = self.usual_line()
        unsettled = self.unsettled(contestant, line)
        if spare or contestant.ours:
            return unsettled if spare else self.cells
        close = [
            cell
            for cell in self.cells
            if (time := contestant.time(cell, line)) and time < OUT_OF_THE_RACE * self.peer_times(cell, line)[0][0]
        ]
        # One failure may be chance; a peer that fails again is not kept at it.
        untried = [cell for cell in self.cells if not contestant.samples[cell] and len(contestant.failures) < 2]
        return close + unsettled + untried


def belongs(cell: Cell, group: str) -> bool:
    # A handoff registers a buffer, which an allocated MPI window can't take. Messages give a worker nothing to do.
    left_out = (group, cell.test) == ("allocated", "handoff") or ("worker" in group and cell.test == "message-rate")
    return (cell.test in TASK_TESTS) == (group in TASK_GROUPS) and not left_out


def form_groups(names: list[str], cells: list[Cell], programs: list[Program], line: float | None = None) -> list[Group]:
    """Groups that ask the same of a peer share it, and so its samples. Those with none of the cells are left out."""
    contestants: dict[tuple[str, int, str], Contestant] = {}
    groups = []
    for name in names:
        members = []
        for program in programs:
            like = name if program.library.name == OURS else SAME_FOR_PEERS.get(name, name)
            memory = like if like in ("allocated", "shared") else "pool" if like == "tasks-pool" else "registered"
            for number, setting in enumerate(program.library.settings):
                if name in setting.groups:
                    contestant = Contestant(program, setting, memory, beside_worker="worker" in name)
                    members.append(contestants.setdefault((program.command[-1], number, like), contestant))
        if own_cells := [cell for cell in cells if belongs(cell, name)]:
            groups.append(Group(name, own_cells, members[0], members[1:], line))
    return groups


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def measure(groups: list[Group], method: Method) -> None:
    """Every contestant runs once before any runs again, so that a drift in the machine falls on all alike."""
    for number in range(method.rounds + SPARE_ROUNDS):
        ran: set[int] = set()
        for group in groups:
            for contestant in [group.ours, *group.peers]:
                if id(contestant) in ran:
                    continue
                ran.add(id(contestant))
                cells = group.to_repeat(contestant, spare=number >= method.rounds) if number else group.cells
                if cells:
                    show_progress(f"round {number + 1} of {method.rounds}: {group.name}, {contestant.title}")
                    contestant.run(cells, method)
    show_progress("")
