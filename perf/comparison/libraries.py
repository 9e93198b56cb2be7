# SPDX-License-Identifier: BSD-3-Clause
"""Finds the libraries, compiles the workloads against each, and knows their best settings."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

PERF = Path(__file__).resolve().parent.parent
SOURCES = ["rank.c", *(f"workloads/{name}.c" for name in ("buffers", "round_trips", "scatter", "session", "stream"))]
OURS = "p2prma"


@dataclass(frozen=True)
class Setting:
    """One way to run a library, and the groups in which it is worth trying."""

    groups: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    label: str = ""


@dataclass(frozen=True)
class Library:
    name: str
    package: str
    adapter: str
    settings: list[Setting]
    # Names to try for the MPI launcher, and its options.
    launchers: tuple[str, ...] = ()
    launcher_options: tuple[str, ...] = ()


HEAP = ("registered", "shared")
HOST = ("allocated", *HEAP)
TCP = ("tcp",)
TASKS_HOST = ("tasks-shm", "tasks-pool", "worker-shm")
TASKS_TCP = ("tasks-tcp", "worker-tcp")
# For UCX. With a single transport a fence need not flush; gets over TCP are three times as quick in long segments.
CHEAP_FENCE = {"UCX_FENCE_MODE": "weak"}
LONG_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "64k", "UCX_TCP_RX_SEG_SIZE": "256k"}
# Open MPI takes UCX only for certain network cards, unless it is told otherwise.
OVER_UCX = {f"OMPI_MCA_{name}": "ucx" for name in ("pml", "osc")} | {
    f"OMPI_MCA_pml_ucx_{name}": "any" for name in ("tls", "devices")
}
LIBRARIES = [
    Library(OURS, "p2prma", "p2prma", [Setting(HOST + TASKS_HOST), Setting(TCP + TASKS_TCP, {"P2PRMA_PATHS": "tcp"})]),
    Library(
        "UCX",
        "ucx",
        "ucx",
        [
            Setting(HOST),
            # Without CMA it copies through shared memory, which is quicker at some sizes.
            Setting(HOST, {"UCX_TLS": "posix,self", **CHEAP_FENCE}, "posix"),
            Setting(TCP, {"UCX_TLS": "tcp", **CHEAP_FENCE, **LONG_SEGMENTS}),
        ],
    ),
    Library(
        "libfabric",
        "libfabric",
        "fabric",
        [Setting(HEAP, {"FI_PROVIDER": "shm"}), Setting(TCP, {"FI_PROVIDER": "tcp"})],
    ),
    Library(
        "Open MPI",
        "ompi-c",
        "mpi",
        [
            # Its own one-sided components, since UCX is a contestant anyway.
            Setting(HOST + TASKS_HOST, {"OMPI_MCA_osc": "^ucx", "OMPI_MCA_pml": "ob1"}),
            Setting(
                TCP + TASKS_TCP,
                {
                    "OMPI_MCA_osc": "^ucx,sm",
                    "OMPI_MCA_pml": "ob1",
                    "OMPI_MCA_btl": "tcp,self",
                    "OMPI_MCA_btl_tcp_if_include": "lo",
                },
            ),
            Setting(TASKS_HOST, OVER_UCX, "over UCX"),
            Setting(TASKS_TCP, {**OVER_UCX, "UCX_TLS": "tcp,self", **LONG_SEGMENTS}, "over UCX"),
        ],
        ("mpiexec.openmpi", "mpiexec"),
        ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    ),
    Library(
        "MPICH",
        "mpich",
        "mpi",
        [
            Setting(HOST + TASKS_HOST),
            # It runs over UCX or libfabric, as it was built.
            Setting(
                TCP + TASKS_TCP,
                {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", **LONG_SEGMENTS, "FI_PROVIDER": "tcp"},
            ),
        ],
        ("mpiexec.mpich", "mpiexec"),
        ("-hosts", "127.0.0.1"),
    ),
]


@dataclass(frozen=True)
class Installation:
    library: Library
    identity: str  # the same for two copies of one version
    flags: list[str]
    prefix: Path


@dataclass(frozen=True)
class Program:
    library: Library
    title: str
    command: list[str]


def package_folders(prefix: Path) -> list[Path]:
    return [*prefix.glob("lib*/pkgconfig"), *prefix.glob("lib/*/pkgconfig"), *prefix.glob("meson-uninstalled")]


def from_package(library: Library, folders: list[Path] | None) -> Installation | None:
    """Asks pkg-config: about those folders, or else about its usual ones."""
    environment = dict(os.environ)
    if folders is not None:
        if not any(
            any(folder.glob(f"{library.package}{end}.pc")) for folder in folders for end in ("", "-uninstalled")
        ):
            return None
        environment["PKG_CONFIG_PATH"] = os.pathsep.join(map(str, folders))

    def ask(*question: str) -> str:
        command = ["pkg-config", *question, library.package]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()

    try:
        flags = shlex.split(ask("--cflags", "--libs"))
    except subprocess.CalledProcessError:
        return None
    flags += [f"-Wl,-rpath,{flag[2:]}" for flag in flags if flag.startswith("-L")]
    return Installation(library, ask("--modversion"), flags, Path(ask("--variable=prefix")))


def from_runtime(library: Library, prefix: Path) -> Installation | None:
    """libfabric keeps its ABI, so a prefix that has it without headers can be used with the system's."""
    runtime = prefix / "lib/libfabric.so.1"
    if library.package != "libfabric" or not runtime.exists() or not from_package(library, None):
        return None
    return Installation(library, runtime.resolve().name, [str(runtime), f"-Wl,-rpath,{runtime.parent}"], prefix)


def find(library: Library, prefixes: list[Path], system: bool) -> list[Installation]:
    """One installation of each version; the first prefix to have it wins."""
    found = [from_package(library, package_folders(prefix)) or from_runtime(library, prefix) for prefix in prefixes]
    found += [from_package(library, None)] if system else []
    return list({each.identity: each for each in reversed(found) if each}.values())[::-1]


def build_checkout() -> Path:
    """Builds the library of this checkout with its default options."""
    folder = PERF.parent / "build-compare"
    steps: list[list[str | Path]] = [["meson", "compile", "-C", folder, "p2prma:shared_library"]]
    if not (folder / "build.ninja").exists():
        steps.insert(0, ["meson", "setup", folder, PERF.parent, "-Dtests=disabled"])
    for step in steps:
        subprocess.run(step, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    return folder


def compile_program(installation: Installation, path: Path) -> Program:
    library = installation.library
    adapter = f"adapters/{library.adapter}_adapter"
    compiler = [os.environ.get("CC", "cc"), "-std=gnu23", "-O2", "-Wall", "-D_GNU_SOURCE", f"-I{PERF}"]
    # A build folder's package names no folder for p2prma.h.
    compiler += ["-idirafter", str(PERF.parent / "include")]
    sources = [f'-DRMA_ADAPTER="{adapter}.h"', *(str(PERF / name) for name in [*SOURCES, f"{adapter}.c"])]
    if (engine := PERF / f"adapters/{library.adapter}_engine.c").exists():
        sources += ["-DHAS_ENGINE", str(engine), *(str(PERF / f"workloads/{name}.c") for name in ("tasks", "worker"))]
    subprocess.run([*compiler, *sources, "-o", path, *installation.flags, "-lm", "-pthread"], check=True)
    version = re.search(r"\d+(\.\d+)+", subprocess.check_output([path, "--version"], text=True))

    command = [str(path)]
    if library.launchers:
        found = (shutil.which(name, path=installation.prefix / "bin") for name in library.launchers)
        launcher = next(filter(None, found), library.launchers[-1])
        command = [launcher, *library.launcher_options, "-n", "2", *command]
    return Program(library, f"{library.name} {version[0] if version else installation.identity}", command)


def build_programs(prefixes: list[Path], system: bool, work: Path) -> list[Program]:
    """p2prma comes first."""
    ours, *peers = LIBRARIES
    for prefix in prefixes:
        if not any(find(library, [prefix], system=False) for library in LIBRARIES):
            sys.exit(f"compare: {prefix} has none of the libraries (no lib/pkgconfig names one)")
    installations = (find(ours, prefixes, system=False) or find(ours, [build_checkout()], system=False))[:1]
    for library in peers:
        found = find(library, prefixes, system)
        if not found:
            print(f"compare: {library.name} is left out: pkg-config has no {library.package}", file=sys.stderr)
        installations += found
    if len(installations) < 2:
        sys.exit("compare: nothing to compare with; install libucx-dev, libfabric-dev, libopenmpi-dev or libmpich-dev")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = [work / f"{each.library.package}-{number}" for number, each in enumerate(installations)]
        return list(pool.map(compile_program, installations, paths))
