# SPDX-License-Identifier: BSD-3-Clause
"""Checks perf/compare's arithmetic on given samples, and runs it briefly. Meson names its build folder in BUILD."""

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from contextlib import redirect_stdout
from pathlib import Path

PERF = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PERF))

from comparison import libraries, report, samples  # noqa: E402

GET, RATE = samples.Cell("get", 8), samples.Cell("put-rate", 8)
FAR, NEAR = 250, 25


def compare(*arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [sys.executable, "-B", str(PERF / "compare"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Arithmetic(unittest.TestCase):
    def setUp(self) -> None:
        programs = [libraries.Program(each, each.name, [each.package]) for each in libraries.LIBRARIES]
        (self.group,) = samples.form_groups(["tcp"], [GET, RATE], programs)
        self.ucx, self.fabric, *_ = self.group.peers
        self.add(self.group.ours, GET, [90, 100, 900])
        self.add(self.group.ours, RATE, [10])
        self.add(self.ucx, GET, [40])
        self.add(self.ucx, RATE, [2000])
        self.add(self.fabric, GET, [400])
        self.add(self.fabric, RATE, [1000])

    def add(self, who: samples.Contestant, cell: samples.Cell, times: list[float], line: float = FAR) -> None:
        who.samples[cell] += [samples.Sample(time, FAR, line) for time in times]

    def test_each_cell_takes_its_best_peer_under_the_usual_placement(self) -> None:
        self.add(self.fabric, GET, [1, 1], NEAR)
        self.assertEqual(
            [(row.peer, row.ratio) for row in report.rows_of(self.group)], [("UCX", 0.4), ("libfabric", 100)]
        )

    def test_a_rarer_placement_may_be_asked_for(self) -> None:
        self.group.ours.samples[GET].append(samples.Sample(2, NEAR, NEAR))
        self.fabric.samples[GET].append(samples.Sample(6, NEAR, NEAR))
        self.group.chosen_line = NEAR + 5
        self.assertEqual([(row.peer, row.ratio) for row in report.rows_of(self.group)], [("libfabric", 3)])

    def test_the_score_caps_each_ratio(self) -> None:
        with redirect_stdout(io.StringIO()) as output:
            report.print_scores([self.group])
        self.assertIn("| tcp | 2.00 | 2 | 0.40 | get, 8 B |", output.getvalue())

    def test_a_peer_repeats_where_it_is_close_or_unsettled(self) -> None:
        self.assertEqual(self.group.to_repeat(self.ucx, spare=False), [GET])
        self.assertEqual(self.group.to_repeat(self.ucx, spare=True), [])
        self.ucx.samples[RATE].clear()
        self.add(self.ucx, RATE, [2000], NEAR)
        self.assertEqual(self.group.to_repeat(self.ucx, spare=True), [RATE])


class Command(unittest.TestCase):
    def test_bad_arguments_name_their_cause(self) -> None:
        causes = {
            "udp": "no group",
            "--sizes 0": "not between",
            "--tests jump": "no test",
            "tcp --tests offer": "none of",
        }
        for arguments, cause in causes.items():
            done = compare(*arguments.split())
            self.assertEqual(done.returncode, 2)
            self.assertIn(cause, done.stderr)

    def peers_in(self, group: str) -> list[libraries.Library]:
        entered = [peer for peer in libraries.LIBRARIES[1:] if any(group in each.groups for each in peer.settings)]
        peers = [peer for peer in entered if libraries.find(peer, [], system=True)]
        isolated = subprocess.run(["unshare", "--net", "--map-root-user", "true"], check=False).returncode == 0
        if not (peers and isolated and shutil.which("gnuplot") and len(os.sched_getaffinity(0)) > 1):
            self.assertFalse(os.environ.get("P2PRMA_TEST_NO_SKIP"), "what the comparison needs is missing")
            self.skipTest("it needs a peer library, gnuplot, two CPUs and network namespaces")
        return peers

    def test_a_runtime_against_mpi(self) -> None:
        peers = self.peers_in("tasks-shm")
        done = compare("tasks-shm", "worker-tcp", "--prefix", os.environ["BUILD"], "--rounds=1", "--milliseconds=1")
        self.assertEqual(done.returncode, 0, done.stderr)
        for expected in ("### tasks-shm", "### worker-tcp", "offer, 4 KiB, window 16", *(peer.name for peer in peers)):
            self.assertIn(expected, done.stdout)
        self.assertNotIn("wrong data", done.stdout)
        self.assertNotRegex(done.stdout, r"MPICH \S+ stopped")

    def test_a_brief_comparison(self) -> None:
        peers = self.peers_in("shared")
        with tempfile.TemporaryDirectory() as folder:
            plot = Path(folder, "plot.svg")
            brief = ["--rounds=1", "--milliseconds=1", "--sizes=13,70001", "--tests=put-signal,get,fetch-add,handoff"]
            done = compare("shared", "--prefix", os.environ["BUILD"], "--sweep", str(plot), *brief)
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertIn("shared: handoff", plot.read_text())
        for peer in peers:
            self.assertIn(peer.name, done.stdout)
        self.assertNotIn("wrong data", done.stdout)
        self.assertTrue(re.search(r"^\| shared \| \d+\.\d\d \|", done.stdout, re.MULTILINE), done.stdout)


if __name__ == "__main__":
    unittest.main(verbosity=2)
