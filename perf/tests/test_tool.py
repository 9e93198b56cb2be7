# SPDX-License-Identifier: BSD-3-Clause
"""Runs p2prma-perf as a user would. Meson names the program in PERF, and the path to use in TEST_PATH."""

import csv
import json
import os
import pty
import re
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PERF = os.environ["PERF"]
PATH = os.environ["TEST_PATH"]
SKIPPED = 77
PATIENCE = 120
KIND_TESTS = {"put-kind", "get-kind", "first-touch", "first-advised"}
TASK_TESTS = {"message", "message-rate", "deliver", "offer"}
KERNEL_TESTS = {"kernel-cold", "kernel-advised"}
LOCAL_TESTS = {"wake", "memory-alloc", "malloc"}
TESTS = {
    *("put", "get", "put-signal", "fetch-add", "get-busy", "notice", "handoff", "register"),
    *("put-rate", "get-rate", "submit", "notice-rate", "threads", "regions"),
    *("put-bw", "get-bw", "put-tile", "get-tile", "array-add", "array-fetch-add"),
    *("put-list", "get-list", "put-pieces", "get-pieces", "wait", "many-peers"),
    *LOCAL_TESTS,
    *KIND_TESTS,
    *TASK_TESTS,
}
MEMORIES = ["allocated", "registered", "shared", "pool"]
SMALL = "--span 256k --regions 1,100"
Row = dict[str, Any]


def run(arguments: str, *more: str, program: str = PERF, text_in: str = "") -> "subprocess.CompletedProcess[str]":
    command = [program, "--path", PATH, *arguments.split(), *more]
    return subprocess.run(command, input=text_in, capture_output=True, text=True, timeout=PATIENCE, check=False)


@contextmanager
def started(arguments: str) -> Iterator["subprocess.Popen[str]"]:
    command = [PERF, "--path", PATH, *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    return process.stdout.readline()


class ToolTest(unittest.TestCase):
    def output(self, arguments: str, *more: str, text_in: str = "") -> str:
        done = run(arguments, *more, text_in=text_in)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def rows(self, arguments: str, *more: str, text_in: str = "") -> list[Row]:
        rows: list[Row] = json.loads(self.output(f"--format json {arguments}", *more, text_in=text_in))["results"]
        self.assertEqual({row["path"] for row in rows}, {PATH})
        return rows

    def assert_fails(self, done: "subprocess.CompletedProcess[str]", status: int, cause: str) -> None:
        self.assertEqual(done.returncode, status, done.stderr)
        self.assertIn(cause, done.stderr)

    def assert_every_test_ran(self, rows: list[Row], memories: list[str]) -> None:
        self.assertEqual({(row["test"], row["memory"]) for row in rows}, {(t, m) for t in TESTS for m in memories})

    def assert_survivor_reports(self, victim: str, test: str) -> None:
        with started("--serve") as server:
            settings = f"{SMALL} -m registered -t {test} -n 1000G --connect {next_line(server)}"
            with started(settings) as client:
                self.assertIn(f"over {PATH}", next_line(client))
                killed, survivor = (server, client) if victim == "server" else (client, server)
                # Time to get into the test's loop; dying sooner must be reported just the same.
                with self.assertRaises(subprocess.TimeoutExpired):
                    client.wait(0.2)
                killed.kill()
                self.assertIn(f"lost the {victim}", survivor.communicate(timeout=PATIENCE)[1])
                self.assertEqual(survivor.returncode, 1)


class Workloads(ToolTest):
    def test_every_test_on_every_kind_of_memory(self) -> None:
        self.assert_every_test_ran(self.rows(f"{SMALL} -D 0.002 -m {','.join(MEMORIES)}"), MEMORIES)

    def test_odd_sizes_windows_and_alignments(self) -> None:
        rows = self.rows(f"{SMALL} -n 20 -s 1,251,70001 -w 7 --row 999 --misalign 1,4093 -m {','.join(MEMORIES)}")
        self.assert_every_test_ran(rows, MEMORIES)
        shapes = {(row["test"], row["bytes"], row["window"]) for row in rows}
        self.assertLessEqual({("put-bw", 251, 7), ("put-bw", 70001, 3)}, shapes)
        self.assertLessEqual({("put-tile", 69930, 3), ("get-list", 69930, 3)}, shapes)

    def test_a_window_deeper_than_the_queue_and_the_inbox(self) -> None:
        rows = self.rows("-t submit,notice-rate -w 5000 -n 10000")
        self.assertEqual({(row["window"], row["operations"]) for row in rows}, {(5000, 10000)})

    def test_a_runtime_at_any_depth_and_beside_a_worker(self) -> None:
        tests = f"-m registered --span 64k -s 100 -t {','.join(TASK_TESTS)}"
        for arguments, window in {"-w 1 -n 1200": 1, "-w 5000 -n 2000": 256, "-w 3 -n 30 --worker": 3}.items():
            rows = self.rows(f"{tests} {arguments}")
            self.assertEqual({row["test"] for row in rows}, TASK_TESTS)
            self.assertEqual({row["window"] for row in rows if row["test"] != "message"}, {window})
            self.assertEqual({row["worker"] for row in rows}, {"--worker" in arguments})

    def test_a_sleeping_owner_leaves_large_copies_to_the_kernel(self) -> None:
        arguments = "-t get-bw,put-signal,fetch-add -m registered -s 70001 --span 1M -n 200 --asleep"
        # An owner that is slow to fall asleep finds requests, and serves them.
        routes = (self.rows(arguments)[0]["route"] for _ in range(20))
        self.assertIn("moved" if PATH == "shm" else "served", routes)

    def test_the_pool_is_mapped_where_the_heap_is_not(self) -> None:
        pool, heap = self.rows("-t put-list -m pool,registered -s 64k --span 1M -n 64")
        self.assertEqual((pool["row_bytes"], pool["route"]), (4096, "mapped" if PATH == "shm" else "served"))
        self.assertNotEqual(heap["route"], "mapped")

    def test_a_size_beyond_the_span(self) -> None:
        rows = self.rows("-t put-bw,get-tile,put-signal -s 3MiB --span 1M -n 2")
        self.assertEqual({(row["bytes"], row["window"]) for row in rows}, {(3 << 20, 1)})


class Cuda(ToolTest):
    def test_every_kind_on_each_side(self) -> None:
        for kinds in ("pinned,host", "host,device", "device,device", "device,managed", "managed,pinned"):
            with self.subTest(kinds):
                rows = self.rows(f"--kind {kinds} -s 300001 -n 2")
                kernels = KERNEL_TESTS if kinds.endswith("managed") else set()
                self.assertEqual({row["test"] for row in rows}, KIND_TESTS | kernels)
                self.assertEqual({f"{row['origin_kind']},{row['owner_kind']}" for row in rows}, {kinds})
                self.assertEqual(rows[0]["cuda_copy_ns"] is None, kinds.startswith("host"))

    def test_wrong_data_is_noticed(self) -> None:
        for test in sorted(KIND_TESTS):
            done = run(f"--kind device -t {test} -s 200 -n 2", program=os.environ["LOSSY_PERF"])
            self.assert_fails(done, 1, "received wrong data")


class Checks(ToolTest):
    def test_every_test_notices_wrong_data(self) -> None:
        for test in sorted(TESTS - LOCAL_TESTS):
            with self.subTest(test):
                done = run(f"{SMALL} -t {test} -s 200 -n 10 -f csv", program=os.environ["LOSSY_PERF"])
                self.assert_fails(done, 1, "received wrong data")
                self.assertEqual(done.stdout, "")


class Output(ToolTest):
    def test_the_table_explains_itself(self) -> None:
        done = run("-t put,get-bw -s 4k -n 32 --span 1M")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        for expected in (f"over {PATH}", "# allocated memory", "# registered memory", "batch", "a put and its flush"):
            self.assertIn(expected, done.stdout)
        self.assertEqual(len(re.findall(r"^get-bw +4 KiB +16 +[\d.]+ [num]s ", done.stdout, re.MULTILINE)), 2)

    def test_csv_and_json_agree(self) -> None:
        arguments = f"{SMALL} -t get,put-tile,register -n 32"
        lines = list(csv.DictReader(self.output(f"{arguments} -f csv").splitlines()))
        rows = self.rows(arguments)
        self.assertEqual([list(line) for line in lines], [list(row) for row in rows])
        for line, row in zip(lines, rows, strict=True):
            for field in ("test", "memory", "bytes", "window", "row_bytes", "operations"):
                self.assertEqual(line[field], str(row[field] or ""))
            self.assertAlmostEqual(float(line["mean_ns"]) * float(line["operations_per_s"]) / 1e9, 1, places=4)

    def test_figures_are_consistent(self) -> None:
        mapped, heap = self.rows("-t put-rate -s 64 -w 100 -n 20001")
        self.assertEqual(mapped["route"], "mapped")
        self.assertIn(heap["route"], ("moved", "served"))
        self.assertEqual(heap["operations"], 20100)
        self.assertEqual(heap["batch"] % 100, 0)
        self.assertAlmostEqual(heap["bytes_per_s"] / heap["operations_per_s"], 64, places=2)

    def test_p99_needs_enough_samples(self) -> None:
        few, many = (self.rows(f"-t get -m allocated -s 1M -n {count}")[0] for count in (99, 1000))
        self.assertIsNone(few["p99_ns"])
        self.assertLessEqual(many["p50_ns"], many["p99_ns"])

    def test_first_touch_reports_faults_and_advice(self) -> None:
        cold, advised = self.rows("-t first-touch,first-advised -m registered -s 32M -n 1")
        self.assertIsNone(cold["advice_ns"])
        self.assertGreater(advised["advice_ns"], 0)
        self.assertGreaterEqual(cold["page_faults"], 1)

    def test_a_sweep_has_odd_sizes(self) -> None:
        rows = self.rows("-t put -m allocated -n 1", "--size", " 1:20, 4K ,1 MiB")
        self.assertEqual([row["bytes"] for row in rows], [1, 2, 3, 4, 7, 8, 13, 16, 20, 4096, 1 << 20])

    def test_threads_regions_and_pinning(self) -> None:
        cpu = min(os.sched_getaffinity(0))
        arguments = f"-f json -m allocated -t threads,regions --threads 3 --regions 100000 -n 1 -c {cpu},{cpu}"
        document = json.loads(self.output(arguments))
        threads, regions = document["results"]
        self.assertEqual(document["cpus"], {"origin": cpu, "owner": cpu})
        self.assertEqual((threads["threads"], threads["operations"]), (3, 3 * 256))
        self.assertGreater(regions["bytes_per_region"], 0)

    def test_progress_shows_on_a_terminal(self) -> None:
        screen, terminal = pty.openpty()
        command = [PERF, "--path", PATH, "-t", "put", "-n", "1", "-f", "json"]
        output = subprocess.check_output(command, stderr=terminal, timeout=PATIENCE)
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        os.close(screen)
        self.assertIn(b"[2/2", shown)
        self.assertEqual(len(json.loads(output)["results"]), 2)

    def test_a_full_disk_is_a_failure(self) -> None:
        command = [PERF, "--path", PATH, "-t", "put", "-n", "1", "-f", "json"]
        with open("/dev/full", "w") as full:
            done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
        self.assert_fails(done, 1, "can't write the results")


class CommandLine(ToolTest):
    def test_help_and_version(self) -> None:
        listed = re.search(r"^Tests:\n(.*?)\n\n", self.output("--help"), re.MULTILINE | re.DOTALL)
        assert listed
        self.assertEqual({line.split()[0] for line in listed[1].splitlines()}, TESTS | KERNEL_TESTS)
        self.assertRegex(self.output("--version"), r"^p2prma-perf \d+\.\d+\.\d+\n$")

    def test_bad_arguments_name_their_cause(self) -> None:
        for arguments, cause in {
            "--test putt": "no test 'putt'",
            "--size 0": "not between 1 and",
            "--size 2G": "not between 1 and",
            "--size 4x": "'4x' is not a whole number",
            "--size 8,": "'' is not a whole number",
            "--size 8k:4k": "backwards",
            "--iterations -1": "'-1' is not a whole number",
            "--duration nan": "not a number of seconds",
            "-n 1 -D 1": "not both",
            "--memory stack": "not allocated, registered, shared or pool",
            "--kind device,tape": "not host, pinned, device or managed",
            "--kind host,device -t put": "'put' takes only host memory",
            "-t kernel-cold": "takes only managed memory at the owner",
            "--path udp": "not shm, verbs or tcp",
            "--format xml": "not table, csv or json",
            "--misalign 4096": "not between 0 and 4095",
            "--cpus 0": "give two CPUs",
            "--cpus 1023,1023": "may not use CPU 1023",
            "-t notice -s 4097": "at most 4096 bytes",
            "--serve --size 8": "--size belongs on the client",
            "--serve --connect -": "--connect belongs on the client",
            "--speed": "unrecognized option",
            "stray": "after --connect",
        }.items():
            with self.subTest(arguments):
                self.assert_fails(run(arguments), 2, cause)

    def test_bad_handles_name_their_cause(self) -> None:
        self.assert_fails(run("--connect no-such-file"), 1, "no-such-file")
        self.assert_fails(run("--connect -"), 1, "empty")
        self.assert_fails(run("--connect -", text_in="p2prma-0123\n"), 1, "handle")

    def test_completion(self) -> None:
        script = Path(__file__).parent.parent / "p2prma-perf.bash"
        complete = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))'
        complete += '; _p2prma_perf "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}"'
        for words, expected in {
            "--mi": "--misalign",
            "--test get,put-t": "get,put-tile",
            "--memory = s": "shared",
            "--size 4": "",
        }.items():
            offered = subprocess.check_output(["bash", "-c", complete, script, PERF, *words.split()], text=True)
            self.assertEqual(offered.strip(), expected)


class TwoSides(ToolTest):
    def test_a_handle_as_argument_file_or_input(self) -> None:
        for form in ("argument", "file", "input"):
            with self.subTest(form), started("--serve") as server, tempfile.NamedTemporaryFile() as file:
                handle = next_line(server).strip()
                pasted = f"\ufeff {handle.upper()}\r\n"
                Path(file.name).write_bytes(pasted.encode())
                source = {"argument": handle, "file": file.name, "input": "-"}[form]
                self.assertEqual(len(self.rows("-t put-signal,handoff -n 10 --connect", source, text_in=pasted)), 6)
                self.assertEqual(server.communicate(timeout=PATIENCE), ("", ""))
                self.assertEqual(server.returncode, 0)

    def test_a_second_client_is_turned_away(self) -> None:
        with started("--serve") as server:
            handle = next_line(server)
            with started(f"-t put -n 1000G --connect {handle}") as client:
                self.assertIn(f"over {PATH}", next_line(client))
                self.assert_fails(run(f"--connect {handle}"), 1, "already has a client")

    def test_a_server_that_has_gone(self) -> None:
        with started("--serve") as server:
            handle = next_line(server)
        self.assert_fails(run(f"--connect {handle}"), 1, "can't reach the server")

    def test_neither_side_outwaits_the_other(self) -> None:
        for test in ("put-rate", "put-signal", "notice", "notice-rate", "get-busy", "threads", "offer"):
            for victim in ("server", "client"):
                with self.subTest(test=test, victim=victim):
                    self.assert_survivor_reports(victim, test)


class OnDevice(ToolTest):
    """The same in brief, since the device may be emulated."""

    def test_every_test_between_a_server_and_a_client(self) -> None:
        with started("--serve") as server:
            settings = f"{SMALL} -n 8 -w 4 -s 13,70001 --misalign 1,3 -m registered"
            self.assert_every_test_ran(self.rows(f"{settings} --connect {next_line(server)}"), ["registered"])
            self.assertEqual(server.wait(PATIENCE), 0)


if __name__ == "__main__":
    if PATH != "verbs":
        os.environ["P2PRMA_INTERFACE"] = "lo"
    elif not any(Path("/sys/class/infiniband").glob("*")):
        print("skipped: this host has no RDMA device")
        sys.exit(SKIPPED)
    unittest.main()
