"""The BEAM adapter. Erlang/OTP and Elixir are installed under TOOLS on first use.

A version is the number of a conda-forge release, or the name of a Debian suite.
"""

import functools
import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from vm.guest import boot

from support.base import (
    TOOLS,
    WORKLOADS,
    compile_workload,
    run,
)
from support.recording import (
    has_functions_in_order,
    is_complete,
)
from support.runtimes.adapter import (
    CONTAINER,
    ONE_SLOW_CASE,
    UNSYMBOLIZED,
    Application,
    BlockedThread,
    Calls,
    Churn,
    CodeRecords,
    Contract,
    DeepStack,
    FrameOrder,
    GeneratedFrame,
    RunningProcess,
    SampleFraction,
    Scenarios,
    UnsupportedVersion,
    create_cases,
    create_directory,
    create_frame_accessors,
    implements,
    record_command,
    record_guest_command,
    record_running_process,
    select_samples,
)
from support.toolchains import (
    get_debian_command,
    install_conda_packages,
    install_debian_root,
)

HOME = TOOLS / "erlang"
DEFAULT_VERSION = "28"
OTHER_VERSIONS = ["27", "29"]
STRIPPED_VERSIONS = ["trixie", "forky"]  # Debian's OTP 27 and 29
UNSUPPORTED_VERSION = "bookworm"
ELIXIR_VERSION = "1.19"
VERSIONS = create_cases([DEFAULT_VERSION], slow=OTHER_VERSIONS)
ALL_VERSIONS = VERSIONS + create_cases([], slow=STRIPPED_VERSIONS)
JIT_FLAGS = create_cases([], slow=["-JPperf fp", "-JMsingle true"])
SOURCES = WORKLOADS / "beam"
WORK = "scenarios:run_work/1"
MAX_TRACE_DEPTH = 63  # the VM's limit, excluding the function that requests the trace

get_frames, get_names = create_frame_accessors("beam")


@dataclass(frozen=True)
class Erlang:
    root: Path
    loader: tuple = ()  # the command prefix that selects the libraries that the VM was built for
    bindir: Path | None = None  # the directory of erl_child_setup, if not that of the VM

    @property
    def vm(self):
        return next(self.root.glob("erts-*/bin/beam.smp"))

    @property
    def boot_script(self):
        return next(self.root.glob("releases/*/start_clean.boot")).with_suffix("")

    def get_command(self, *arguments, flags=()):
        """Starts the VM as `erl` would. Emulator `flags` start with `-` here, and not with `+`."""
        bindir = self.bindir or self.vm.parent
        return [
            *["env", f"BINDIR={bindir}", *self.loader, self.vm, *flags, "--"],
            *["-root", self.root, "-bindir", bindir, "-progname", "erl", "--"],
            *["-noshell", "-mode", "minimal", "-boot", self.boot_script, *arguments],
        ]

    def get_module_command(self, directory, module, *arguments, flags=()):
        """Calls main/1 of `module`, which is in `directory`."""
        return self.get_command("-pa", directory, "-run", module, "main", *arguments, flags=flags)

    def get_compiler_command(self, sources, directory, rounds=1):
        """Compiles `sources` into `directory`, `rounds` times."""
        files, options = json.dumps(list(map(str, sources))), f'[report, {{outdir, "{directory}"}}]'
        compile_file = f"{{ok, _}} = compile:file(F, {options})"
        script = f"[{compile_file} || _ <- lists:seq(1, {rounds}), F <- {files}], halt()"
        return self.get_command("-eval", script)

    def find_stdlib_sources(self, *modules):
        return [next(self.root.glob(f"lib/stdlib-*/src/{module}.erl")) for module in modules]


def get_erlang(version=DEFAULT_VERSION):
    if version.isdigit():
        return Erlang(
            install_conda_packages(HOME / version, f"erlang={version}") / "lib" / "erlang"
        )
    root = install_debian_root(version, "erlang-base")
    [setup] = root.glob("usr/lib/erlang/erts-*/bin/erl_child_setup")
    command = get_debian_command(root, setup.relative_to(root))
    script = HOME / version / setup.name
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return Erlang(root / "usr" / "lib" / "erlang", tuple(command[:-1]), script.parent)


def install_elixir():
    """Returns the prefix, which includes an Erlang installation."""
    return install_conda_packages(HOME / "elixir", f"elixir={ELIXIR_VERSION}")


@functools.cache
def build_workloads(version):
    """Returns the directory of the workloads, compiled by the compiler of `version`."""
    directory = create_directory()
    run(*get_erlang(version).get_compiler_command(SOURCES.glob("*.erl"), directory), cwd=directory)
    compile_workload(directory / "native.so", "beam/native.c", "-shared", "-fPIC")
    return directory


def record_module(version, module, *arguments, flags=(), preload=(), launcher=(), **kwargs):
    erlang, directory = get_erlang(version), build_workloads(version)
    command = *launcher, *erlang.get_module_command(directory, module, *arguments, flags=flags)
    return record_command(*command, preload=[erlang.vm, *preload], cwd=directory, **kwargs)


def record_expression(expression, version=DEFAULT_VERSION):
    erlang = get_erlang(version)
    command = erlang.get_command("-eval", expression)
    return record_command(*command, preload=[erlang.vm], cwd=create_directory())


def get_callers(sample, function):
    return tuple(get_frames(sample)[get_names(sample).index(function) + 1 :])


def select_nif_samples(recording):
    return select_samples(filter(is_complete, recording.samples), "native_inner")


def parse_scenarios(recording):
    traces = [json.loads(line) for line in recording.stdout.splitlines()]
    assert len(traces) == 17 and max(map(len, traces)) == MAX_TRACE_DEPTH
    return Scenarios(
        recording=recording,
        samples=select_samples(recording.samples, WORK),
        backtraces={
            tuple((f"{m}:{f}/{a}", file, line) for m, f, a, file, line in t) for t in traces
        },
        get_callers=lambda sample: get_callers(sample, WORK)[:MAX_TRACE_DEPTH],
        frame_orders=[
            FrameOrder(select_nif_samples(recording), ["native_inner", "native_outer", WORK])
        ],
    )


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=ALL_VERSIONS)
@functools.cache
def record_scenarios(version, flags=(), launcher=()):
    preload = [build_workloads(version) / "native.so"]
    arguments = "scenarios", "./native", 40
    recording = record_module(version, *arguments, flags=flags, preload=preload, launcher=launcher)
    return parse_scenarios(recording)


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=JIT_FLAGS)
def record_jit_mode(flags):
    return record_scenarios(DEFAULT_VERSION, tuple(flags.split()))


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, Contract.DELETED_FILES)
@functools.cache
def record_stripped_renamed_vm():
    erlang, directory = get_erlang(), build_workloads(DEFAULT_VERSION)
    program = create_directory() / "service"
    run("strip", "-o", program, erlang.vm)
    command = erlang.get_module_command(directory, "scenarios", "./native", 40)
    command[command.index(erlang.vm)] = program
    preload, env = [program, directory / "native.so"], {"LD_LIBRARY_PATH": erlang.root.parent}
    recording = record_command(*command, preload=preload, cwd=directory, env=env)
    program.unlink()
    return parse_scenarios(recording)


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=create_cases([], slow=["6.1"]))
@functools.cache
def record_guest(kernel):
    erlang = get_erlang()
    with boot(kernel) as guest:
        directory = shutil.copytree(build_workloads(DEFAULT_VERSION), guest.shared / "beam")
        command = erlang.get_module_command(directory, "scenarios", directory / "native", 20)
        preload = [erlang.vm, directory / "native.so"]
        recording = record_guest_command(guest, *command, frequency=199, preload=preload)
    return parse_scenarios(recording)


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    return record_scenarios(DEFAULT_VERSION, launcher=CONTAINER)


def parse_calls(recording):
    """A new frame's uninitialized slots hold stale return addresses, which are not callers."""

    def get_calls(sample):
        return pairwise(re.split("[:/]", name)[1] for name in get_names(sample) if "calls:" in name)

    samples = select_samples(recording.samples, "calls:loop/4")
    return Calls(
        samples=samples,
        sample_count_above=1000,
        get_calls=get_calls,
        callers={
            "main": {"start_it"},
            "loop": {"main"},
            "first": {"loop"},
            "second": {"first"},
            "third": {"second"},
            "fourth": {"third"},
            "leaf": {"fourth", "wide", "late"},
            "wide": {"loop"},
            "late": {"loop"},
        },
        fractions=[SampleFraction(samples, is_complete, above=0.98)],
    )


@implements(Contract.CALLS, cases=VERSIONS)
def record_calls(version):
    return parse_calls(record_module(version, "calls", 2_000_000, frequency=9999))


def parse_yields(recording):
    """At the start of a context switch, Process.i still has the address of the previous yield."""

    def get_calls(sample):
        names = [name for name in get_names(sample) if name.startswith("yields:")]
        return pairwise(re.split("[:/]", name)[1] for name in names)

    samples = select_samples(recording.samples, "yields:main/1")
    chain = "leaf", "third", "second", "first", "loop", "main"
    return Calls(
        samples=samples,
        sample_count_above=1000,
        get_calls=get_calls,
        callers={callee: {caller} for callee, caller in pairwise(chain)},
        fractions=[SampleFraction(samples, is_complete, above=0.98)],
    )


@implements(Contract.CALLS, cases=VERSIONS)
def record_yields(version):
    return parse_yields(record_module(version, "yields", 4_000_000, frequency=9999))


@implements(Contract.CHURN, cases=VERSIONS)
def record_churn(version):
    frames = []
    for sample in record_module(version, "churn", 40).samples:
        for frame, caller in pairwise(get_frames(sample)):
            if frame.function.startswith("generated:") and caller.function.startswith("callers:"):
                n = caller.function.removeprefix("callers:caller_").removesuffix("/1")
                file = f"relocated_{n}.erl" if caller.line == 3 else f"generated_{n}.erl"
                expected = f"generated:generated_{n}/1", file, 10 * min(caller.line, 2)
                frames.append(GeneratedFrame(caller, frame, [expected]))
    return Churn(frames=frames, generation_count_above=40)


@implements(Contract.DEEP_STACK)
def record_recursion():
    """The process stack is larger than the recorder's scan limit."""

    def has_innermost_frames(sample):
        return has_functions_in_order(sample, "lists:seq_loop/3", "lists:foldr_1/3")

    sizes = "lists:duplicate(50000, 0) ++ [3000000]"
    recording = record_expression(
        f"lists:foldr(fun(N, _) -> lists:seq(1, N) end, 0, {sizes}), halt()"
    )
    return DeepStack(
        samples=list(filter(has_innermost_frames, recording.samples)),
        recursive_function="lists:foldr_1/3",
        has_innermost_frames=has_innermost_frames,
    )


def select_compiler_samples(samples):
    return select_samples(samples, "compile:fold_comp/4")


def parse_compiler(recording, compiler_fraction_above=0.5):
    def has_root_frame(sample):
        return "do_compile/2" in get_names(sample)[-1] and is_complete(sample)

    samples = [s for s in recording.samples if re.match("erts_(sched|dcpus|dios)_", s["thread"])]
    return Application(
        samples=samples,
        is_symbolized=lambda sample: all(get_names(sample)),
        fractions=[
            SampleFraction(
                samples, lambda s: select_compiler_samples([s]), above=compiler_fraction_above
            ),
            SampleFraction(select_compiler_samples(samples), has_root_frame, at_least=0.98),
        ],
    )


@implements(Contract.APPLICATION, cases=ALL_VERSIONS)
@functools.cache
def record_compiler(version):
    erlang, directory = get_erlang(version), create_directory()
    # Debian's package has no sources.
    source_version = version if version.isdigit() else OTHER_VERSIONS[0]
    sources = get_erlang(source_version).find_stdlib_sources("lists", "string", "gb_trees", "sofs")
    command = erlang.get_compiler_command(sources, directory)
    recording = record_command(*command, preload=[erlang.vm], cwd=directory, frequency=2999)
    return parse_compiler(recording)


def record_running_vm(expression, directory, options):
    erlang = get_erlang()
    command = erlang.get_command("-eval", f"io:nl(), {expression}")
    return record_running_process(*command, preload=[erlang.vm], options=options, cwd=directory)


@implements(Contract.ATTACH)
def record_loop():
    expression = "L = lists:seq(1, 9999), (fun F() -> lists:sum(L), F() end)()"
    recording = record_running_vm(expression, create_directory(), ["-F", 999])
    return RunningProcess(
        recording, lambda s: get_names(s)[:1] == ["lists:sum/2"] and is_complete(s), 0.5
    )


@implements(Contract.OFF_CPU)
def record_blocked_nif():
    """The thread is still blocked when the recording ends, so it is unwound from another task."""

    def has_process_stack(sample):
        names = get_names(sample)
        return is_complete(sample) and len(names) > 2 and names[0] == "prim_file:read_file_nif/1"

    directory = create_directory()
    os.mkfifo(directory / "pipe")
    recording = record_running_vm('file:read_file("pipe"), ok', directory, ["--off-cpu"])
    samples = select_samples(recording.off_cpu_samples, "read_file_nif")
    return [BlockedThread(samples, has_process_stack, expects_all=True)]


@implements(Contract.UNSUPPORTED_VERSION, cases=ONE_SLOW_CASE)
def record_old_release():
    recording = record_expression("lists:seq(1, 3000000), halt()", UNSUPPORTED_VERSION)
    with_frames = SampleFraction(recording.samples, lambda sample: sample["frames"], above=0)
    return UnsupportedVersion(recording, "Erlang/OTP 25 is not supported", get_frames, with_frames)


@implements(Contract.CODE_RECORDS)
def create_code_records():
    valid = b"\7\0\0\0\2" + b"\1\0m" + b"\1\0f" + b"a\xfc\x81\0.erl"
    expected = {valid: ("m:f/2", "aü.erl", 9), valid[:9]: UNSYMBOLIZED, valid[:13]: UNSYMBOLIZED}
    return CodeRecords("beam", [(code, 9, frame) for code, frame in expected.items()], get_frames)
