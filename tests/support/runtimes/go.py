"""The Go adapter: the workloads in each build mode, and the parsers of the Go tools' output."""

import collections
import functools
import re
import shutil
import struct
import uuid
from dataclasses import dataclass
from pathlib import Path

from support import toolchains
from support.base import (
    BUILD,
    WORKLOADS,
    compile_workload,
    run,
)
from support.recording import (
    get_function_names,
    read_samples,
    record,
)
from support.runtimes.adapter import (
    CONTAINER,
    ONE_SLOW_CASE,
    BundleContents,
    Contract,
    FrameOrder,
    NativeCalls,
    Scenarios,
    create_cases,
    create_directory,
    create_frame_accessors,
    format_preload_options,
    implements,
    record_command,
    select_samples,
)

SOURCES = WORKLOADS / "go"
SCENARIO_PACKAGE = "scenarios"
DEFAULT_VERSIONS = [toolchains.OLDEST, "newest"]
INTERMEDIATE_VERSIONS = ["1.21", "1.24"]
OTHER_VERSIONS = ["1.16", "1.17", "1.18", "1.20", "1.22", "1.23", "1.25", "1.26"]

get_frames, get_names = create_frame_accessors("go")


@dataclass(frozen=True)
class Build:
    version: str
    mode: str = "exe"
    link: str = "internal"  # or "external", or "lld"
    stripped: bool = True

    def __str__(self):
        symbols = "stripped" if self.stripped else "unstripped"
        return f"{self.version}-{self.mode}-{self.link}-{symbols}"

    def build_package(self, package=None):
        """Returns the output's path. The default package is the one that runs package chain."""
        package = package or {"c-shared": "library", "plugin": "plugin"}.get(self.mode, "frames")
        link = {"lld": "external -extldflags=-fuse-ld=lld"}.get(self.link, self.link)
        flags = f"-ldflags=-linkmode={link}{' -s -w' if self.stripped else ''}"
        env = {"COMPILER_PATH": "/usr/lib/llvm-19/bin"} if self.link == "lld" else None
        go = toolchains.get_go_toolchain(self.version)
        return go.build(SOURCES / package, f"-buildmode={self.mode}", flags, env=env)

    def get_command(self, *packages):
        files = [self.build_package(package) for package in packages or [None]]
        if self.mode == "plugin":
            return [Build(self.version, "exe", "external").build_package("host"), *files]
        return [_compile_loader(), *files] if self.mode == "c-shared" else files


@functools.cache
def _compile_loader():
    return compile_workload(BUILD / "go_loader", "go_loader.c")


def create_build_matrix(version):
    """Go links libraries and plugins only externally."""
    modes = [(mode, link) for mode in ("exe", "pie") for link in ("internal", "external")]
    modes += [("c-shared", "external"), ("plugin", "external")]
    builds = [Build(version, *mode, stripped) for mode in modes for stripped in (False, True)]
    return [*builds, Build(version, "pie", "lld")]


ALL_BUILDS = create_cases(
    [build for version in DEFAULT_VERSIONS for build in create_build_matrix(version)],
    slow=[build for version in INTERMEDIATE_VERSIONS for build in create_build_matrix(version)]
    + [Build(version, *mode) for version in OTHER_VERSIONS for mode in [("exe",), ("pie", "lld")]],
)


def create_scenario_build(version, mode="exe"):
    """Unstripped, because C functions need the symbol table. Go functions never use it."""
    return Build(version, mode, "external", stripped=False)


# In each of the three modes, code locates the current g in a different way.
DEFAULT_SCENARIO_BUILDS = [
    *map(create_scenario_build, DEFAULT_VERSIONS),
    *(create_scenario_build("newest", mode) for mode in ("pie", "c-shared")),
]
SCENARIO_BUILDS = create_cases(
    DEFAULT_SCENARIO_BUILDS,
    slow=[
        *map(create_scenario_build, INTERMEDIATE_VERSIONS + OTHER_VERSIONS),
        create_scenario_build(toolchains.OLDEST, "pie"),
    ],
)
STACK_SWITCH_SCENARIOS = (
    "copies prologues systemStack clock stackGrowth yields signals signals signals faults"
    " callC nestedCallbacks foreignThread cgoTransitions"
)


def parse_oracle_frames(output, kind):
    """Returns (pc, function, file, line) of each line of `kind` that package oracle printed."""
    rows = (line.split("\t") for line in output.splitlines() if line.startswith(kind + "\t"))
    return [(int(pc), function, file, int(line)) for _, pc, function, file, line in rows]


def read_load_segments(path):
    """Returns (flags, offset, address, size) of each PT_LOAD."""
    data = path.read_bytes()
    start, count = struct.unpack_from("<Q16xH", data, 32)
    headers = (struct.unpack_from("<IIQQ8xQ", data, start + 56 * i) for i in range(count))
    return [header[1:] for header in headers if header[0] == 1]


Section = collections.namedtuple("Section", "address offset size")


def find_elf_section(path, name):
    pattern = rf"\] {re.escape(name)} +\w+ +(\w+) (\w+) (\w+)"
    match = re.search(pattern, run("readelf", "-SW", path).stdout)
    return Section(*(int(number, 16) for number in match.groups()))


def run_pprof_top(profile, *options):
    """Returns {function: flat sample count} according to `go tool pprof`."""
    flags = ["-top", "-sample_index=samples", "-nodefraction=0", "-symbolize=none", *options]
    go = toolchains.get_go_toolchain(toolchains.OLDEST)
    text = go.run("tool", "pprof", *flags, profile).stdout
    rows = re.findall(
        r"^ +([1-9]\d*) +\S+% +\S+% +\d+ +\S+% +(.*?)(?: \((?:partial-)?inline\))?$", text, re.M
    )
    return {name: int(flat) for flat, name in rows}


def record_build(go, directory, *preload):
    """Returns the samples of compiling go/types. The compiler writes its runtime/pprof profile to
    theirs.pprof in `directory`."""
    go.run("build", "go/types")  # Fills the build cache with the package's dependencies.
    # -D affects only relative imports. A unique value defeats the cache if `directory` recurs.
    flags = f"-gcflags=go/types=-cpuprofile={directory}/theirs.pprof -D=/{uuid.uuid4()}"
    command, options = [go.path, "build", flags, "go/types"], format_preload_options(preload)
    record(directory / "spool", *command, options=options, env=go.env, cwd=directory)
    return read_samples(directory / "spool")


def record_program(command, launcher=(), **kwargs):
    """Every word of `command` is a file, and is preloaded."""
    return record_command(*launcher, *command, preload=command, **kwargs)


@functools.cache
def record_scenarios(build, scenarios=STACK_SWITCH_SCENARIOS, frequency=1999):
    command = build.get_command(SCENARIO_PACKAGE)
    return record_program(command, env={"SCENARIOS": scenarios}, frequency=frequency)


@functools.cache
def record_deleted_copy(build, launcher):
    """Returns the recording of a copy of the default package, and the copy's former path."""
    *host, original = build.get_command()
    copy = Path(shutil.copy(original, create_directory()))
    recording = record_program([*host, copy], launcher)
    copy.unlink()
    return recording, copy


@implements(Contract.BACKTRACES, cases=ALL_BUILDS)
@implements(Contract.DELETED_FILES, cases=create_cases([Build("newest")]))
def record_call_chain(build, launcher=()):
    recording, _ = record_deleted_copy(build, launcher)
    backtrace = tuple(frame[1:] for frame in parse_oracle_frames(recording.stderr, "stack"))
    assert "workload/chain.inner" in [function for function, _, _ in backtrace]
    # In a library, runtime.Callers ends with runtime.goexit where C called Go. A sample continues.
    depth = len(backtrace) - 1 if build.mode == "c-shared" else None
    return Scenarios(
        recording=recording,
        samples=[
            s for s in recording.samples if get_function_names(s)[:1] == ["workload/chain.spin"]
        ],
        backtraces={backtrace[:depth]},
        get_callers=lambda sample: tuple(get_frames(sample)[2:][:depth]),  # above spin and burn
        min_sample_count=51,
        min_complete_fraction=1,
    )


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    return record_call_chain(Build("newest"), CONTAINER)


@implements(Contract.NATIVE_FRAMES, cases=create_cases(DEFAULT_SCENARIO_BUILDS))
def record_cgo(build):
    callback = ["main.calledBack", "c_call_back"]
    orders = [
        ["c_spin", "main.callC", "main.runScenario"],
        ["c_spin", *callback, *callback, "main.nestedCallbacks", "main.runScenario"],
        ["c_spin", *callback, "c_thread"],
    ]
    samples = select_samples(record_scenarios(build).samples, "c_spin")
    return NativeCalls(frame_orders=[FrameOrder(samples, *orders)])


@implements(Contract.BUNDLE_PRIVACY, cases=create_cases(DEFAULT_VERSIONS))
def record_executable(version):
    """The secrets are string constants and build settings."""
    program = Build(version).build_package()
    return BundleContents(
        recording=record_command(program),
        program=program,
        symbol=b"workload/chain.spin",
        secrets=[b"/proc/self/maps", b"Go buildinf", b"-ldflags", b"fatal error"],
    )
