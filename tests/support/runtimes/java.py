"""The HotSpot adapter. JDKs other than Debian's are installed under TOOLS on first use."""

import collections
import contextlib
import functools
import re
import shlex
import shutil
import struct
import zipfile
from itertools import pairwise
from pathlib import Path

from vm import debian
from vm.guest import boot

from support.base import (
    TOOLS,
    WORKLOADS,
    compile_workload,
    run,
)
from support.bytecode import ClassIndex
from support.recording import (
    get_fraction,
    get_function_names,
    is_complete,
    record_off_cpu,
    run_in_background,
)
from support.runtimes.adapter import (
    CONTAINER,
    ONE_SLOW_CASE,
    Application,
    BlockedThread,
    Churn,
    Contract,
    FrameOrder,
    GeneratedFrame,
    NativeCalls,
    SampleFraction,
    Scenarios,
    UnsupportedVersion,
    combine_cases,
    create_cases,
    create_directory,
    create_frame_accessors,
    implements,
    record_command,
    record_guest_command,
    select_samples,
    separate_inexact_suffix,
    write_executable,
)
from support.toolchains import (
    get_debian_command,
    install_conda_packages,
    install_debian_root,
)

DEFAULT_VERSION = 17
VERSIONS = create_cases([DEFAULT_VERSION], slow=[11, 21, 25, 26])
DEBIAN_SUITES = {26: "sid"}
SOURCES = WORKLOADS / "java"
UTF8_LOCALE = ["env", "LC_ALL=C.UTF-8"]
SPIN = "Oracle.spin"
INEXACT_SUFFIX = " [or an inlined method]"
SCENARIOS = ("inlined", "recursion", "calls", "native", "deoptimized")

# -Xbatch compiles synchronously, so that a loaded machine reaches the same compiled code. If C2
# inlined the spin method, few samples would be attributed to it.
DONT_INLINE_SPIN = ("-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Oracle::spin")
MODES = {
    "default": DONT_INLINE_SPIN,
    "interpreted": ("-Xint",),
    "c1": ("-Xbatch", "-XX:TieredStopAtLevel=1"),
    "c2": ("-Xbatch", "-XX:-TieredCompilation", *DONT_INLINE_SPIN),
}
VERSIONS_AND_MODES = combine_cases(VERSIONS, create_cases(MODES))

get_frames, get_names = create_frame_accessors("jvm")


def _install_conda_jdk(version):
    prefix = install_conda_packages(TOOLS / "java" / str(version), f"openjdk={version}")
    return prefix / "lib" / "jvm"


def _install_debian_jdk(version):
    """The JDK needs its suite's glibc, so each launcher becomes a script that uses that loader."""
    root = install_debian_root(DEBIAN_SUITES[version], f"openjdk-{version}-jdk-headless")
    launcher_names = ["java", "javac", "jimage"]

    def populate(directory):
        original = root / f"usr/lib/jvm/java-{version}-openjdk-amd64"
        run("cp", "-al", f"{original}/.", directory)
        for link in filter(Path.is_symlink, list(directory.rglob("*"))):
            if (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(root / target.relative_to("/"))
        for launcher in (directory / "bin" / name for name in launcher_names):
            command = get_debian_command(root, launcher.rename(launcher.with_suffix(".elf")))
            write_executable(
                launcher, f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'.encode()
            )

    return debian.cached(f"jdk-{version}", [str(root), *launcher_names], populate)


def get_jdk_home(version=DEFAULT_VERSION):
    """Prefers Debian's JDK, if it is installed, to conda-forge's."""
    if version in DEBIAN_SUITES:
        return _install_debian_jdk(version)
    home = Path(f"/usr/lib/jvm/java-{version}-openjdk-amd64")
    return home if (home / "bin" / "javac").exists() else _install_conda_jdk(version)


def create_javac_command(version, directory):
    """Extracts java.util.concurrent and java.util.stream into `directory`, and returns the command
    that compiles them."""
    home = get_jdk_home(version)
    source_home = home if (home / "lib/src.zip").exists() else _install_conda_jdk(min(version, 25))
    with zipfile.ZipFile(source_home / "lib/src.zip") as archive:
        pattern = r"java.base/java/util/(conc|stream).*a$"
        sources = [
            archive.extract(n, directory) for n in archive.namelist() if re.match(pattern, n)
        ]
    options = ["-nowarn", "--patch-module", f"java.base={directory}/java.base"]
    return [home / "bin" / "javac", *options, "-d", directory / "out", *sources]


def list_vm_libraries(home):
    return [home / "lib/server/libjvm.so", home / "lib/libjava.so", home / "lib/libjimage.so"]


@functools.cache
def build_workloads():
    """Returns the directory of the class files and of libscenarios.so."""
    directory, home = create_directory(), get_jdk_home()
    options = ["--release", 11, "-encoding", "UTF-8", "-d", directory]
    run(*UTF8_LOCALE, home / "bin" / "javac", *options, *SOURCES.glob("*.java"))
    flags = ["-shared", "-fPIC", f"-I{home}/include", f"-I{home}/include/linux"]
    compile_workload(directory / "libscenarios.so", "java/scenarios.c", *flags)
    return directory


def get_scenario_command(home, flags, millis, scenarios, class_path=None):
    class_path = class_path or build_workloads()
    arguments = [class_path / "libscenarios.so", millis, *scenarios]
    return [*UTF8_LOCALE, home / "bin" / "java", *flags, "-cp", class_path, "Scenarios", *arguments]


def record_class(version, flags, name, *arguments, preload=(), **kwargs):
    """Records a class of tests/workloads/java. Those in recent/ need JDK 21 or later."""
    home, class_path = get_jdk_home(version), build_workloads()
    if (SOURCES / "recent" / f"{name}.java").exists():
        class_path = f"{class_path}:{build_recent_workload(version, name)}"
    command = *UTF8_LOCALE, home / "bin" / "java", *flags, "-cp", class_path, name, *arguments
    preload = [*list_vm_libraries(home), *preload]
    return separate_inexact_suffix(
        record_command(*command, preload=preload, **kwargs), INEXACT_SUFFIX
    )


@functools.cache
def build_recent_workload(version, name):
    directory, source = create_directory(), SOURCES / "recent" / f"{name}.java"
    run(get_jdk_home(version) / "bin" / "javac", "-cp", build_workloads(), "-d", directory, source)
    return directory


def is_method(frame):
    """The name of a stub has no dot."""
    return frame["type"] == "jvm" and "." in frame["function"]


def get_method_frames(sample):
    return [frame for frame in sample["frames"] if is_method(frame)]


def get_callers(sample, function):
    """Returns the callers of `function` in the form of parse_traces(), or None if it is absent."""
    frames = [(f["function"], f["file"], f["line"] or 0) for f in get_method_frames(sample)]
    functions = [frame[0] for frame in frames]
    return tuple(frames[functions.index(function) + 1 :]) if function in functions else None


def parse_traces(output):
    """Returns {thread name: set of the callers of the method that printed a stack trace}."""
    traces = collections.defaultdict(set)
    for line in output.splitlines():
        thread, _, *callers = line.split("\t")
        frames = [caller.split(" ") for caller in callers]
        traces[thread].add(tuple((name, file, max(int(line), 0)) for name, file, line in frames))
    return traces


def parse_scenarios(recording, threads, samples=None):
    """Each backtrace starts with its thread's name, so that no other thread's sample matches it."""
    traces = parse_traces(recording.stdout)
    samples = recording.samples if samples is None else samples
    return Scenarios(
        recording=recording,
        samples=[s for s in samples if s["thread"] in threads and get_callers(s, SPIN) is not None],
        backtraces={(thread, *trace) for thread in threads for trace in traces[thread]},
        get_callers=lambda sample: (sample["thread"], *get_callers(sample, SPIN)),
        compares_truncated_stacks=True,
        samples_every_backtrace=False,
        min_sample_count=10,
    )


@functools.cache
def record_scenarios(version, flags, millis=200, scenarios=SCENARIOS, launcher=()):
    home = get_jdk_home(version)
    preload = [*list_vm_libraries(home), build_workloads() / "libscenarios.so"]
    command = get_scenario_command(home, flags, millis, scenarios)
    return separate_inexact_suffix(
        record_command(*launcher, *command, frequency=2999, preload=preload), INEXACT_SUFFIX
    )


@implements(Contract.BACKTRACES, cases=combine_cases(VERSIONS_AND_MODES, create_cases(SCENARIOS)))
def record_scenario(version, mode, scenario):
    return parse_scenarios(record_scenarios(version, MODES[mode]), {scenario})


GUEST_SCENARIOS = ["recursion", "native"]


@functools.cache
def record_guest_scenarios(kernel):
    home = get_jdk_home()
    with boot(kernel) as guest:
        class_path = shutil.copytree(build_workloads(), guest.shared / "classes")
        preload = [*list_vm_libraries(home), class_path / "libscenarios.so"]
        flags = ["-XX:TieredStopAtLevel=1"]
        command = get_scenario_command(home, flags, 1000, GUEST_SCENARIOS, class_path)
        recording = record_guest_command(guest, *command, frequency=299, preload=preload)
    return separate_inexact_suffix(recording, INEXACT_SUFFIX)


@implements(Contract.BACKTRACES, cases=create_cases([], slow=[("6.1", s) for s in GUEST_SCENARIOS]))
def record_guest(kernel, scenario):
    return parse_scenarios(record_guest_scenarios(kernel), {scenario})


@implements(Contract.NATIVE_FRAMES, cases=VERSIONS_AND_MODES)
def record_jni(version, mode):
    downcall = ["native_middle", "Java_Scenarios_callNative", "Scenarios.callNative"]
    round_trip = [*downcall, "Scenarios.callBack"]
    orders = [["native_spin", *round_trip * depth, *downcall] for depth in range(3)]
    orders.append([SPIN, "Scenarios.callBack", *round_trip * 2, *downcall])
    samples = [
        sample
        for sample in filter(is_complete, record_scenarios(version, MODES[mode]).samples)
        if sample["thread"] == "native"
        and get_function_names(sample)[:1] in (["native_spin"], [SPIN])
    ]
    return NativeCalls(frame_orders=[FrameOrder(samples, *orders)])


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    recording = record_scenarios(DEFAULT_VERSION, MODES["c1"], launcher=CONTAINER)
    return parse_scenarios(recording, set(SCENARIOS))


CHURN_SCENARIOS = ("unloaded", "redefined")
CHURN_MODES = {
    "interpreted": ("-Xint",),
    "compiled": ("-Xbatch", *DONT_INLINE_SPIN),
    "no_perf_data": ("-Xint", "-XX:-UsePerfData"),
}


@implements(
    Contract.CHURN,
    cases=combine_cases(VERSIONS, create_cases(CHURN_MODES), create_cases(CHURN_SCENARIOS)),
)
def record_churn(version, mode, scenario):
    """Each generation runs in a separate thread."""
    recording = record_scenarios(version, (*CHURN_MODES[mode], "-Xmx32m"), 10, CHURN_SCENARIOS)
    traces = parse_traces(recording.stdout)
    threads = {thread for thread in traces if thread.startswith(scenario)}
    assert len({frozenset(traces[thread]) for thread in threads}) == 24
    scenarios = parse_scenarios(recording, threads)
    return Churn(
        frames=[
            GeneratedFrame(s["thread"], scenarios.get_callers(s), scenarios.get_allowed_callers(s))
            for s in scenarios.samples
        ],
        generation_count_above=19,
        fractions=[SampleFraction(scenarios.samples, is_complete, at_least=0.98)],
    )


def check_prologues_and_stubs(recording):
    """Checks each sample of the scenario `calls`, whatever its leaf frame is."""
    traces = parse_traces(recording.stdout)
    stacks = {tuple(frame[0] for frame in trace) for trace in traces["calls"]}
    valid_stacks = {stack[i:] for stack in stacks for i in range(len(stack))}
    samples = [sample for sample in recording.samples if sample["thread"] == "calls"]
    for sample in select_samples(samples, "Scenarios.calls"):
        functions = [frame["function"] for frame in get_method_frames(sample)]
        indexes = [i for i, name in enumerate(functions) if re.match(r"Scenarios(?!\$\$)", name)]
        assert sample["truncated"] or tuple(functions[indexes[0] :]) in valid_stacks
    assert get_fraction(list(filter(get_method_frames, samples)), is_complete) >= 0.98


def check_virtual_thread(recording):
    traces = parse_traces(recording.stdout)["virtual"]
    assert len(traces) == 6
    samples = select_samples(recording.samples, SPIN)
    SampleFraction(samples, is_complete, at_least=0.95).check()
    for sample in filter(is_complete, samples):
        callers = get_callers(sample, SPIN)
        assert any(callers[: len(trace)] == trace for trace in traces), callers
        assert callers[-1][0] == "java.util.concurrent.ForkJoinWorkerThread.run"


def check_calls_exist(samples, version, directory):
    """Checks that the bytecode has each call of `samples`, even in a truncated stack."""
    calls = {
        (caller["function"], caller["line"], callee["function"])
        for sample in samples
        for callee, caller in pairwise(sample["frames"])
        if is_method(callee) and is_method(caller) and caller["line"]
    }
    assert len(calls) > 1000
    classes = ClassIndex(get_jdk_home(version), directory / "classes")
    assert not [call for call in calls if not classes.may_call(*call)]


def parse_javac(recording):
    def is_in_java(sample):
        frames = [frame for frame in sample["frames"] if frame["type"] != "kernel"]
        return any(frame["type"] == "jvm" or frame["object"] == "[anonymous]" for frame in frames)

    samples = list(filter(is_in_java, recording.samples))
    main = "com.sun.tools.javac.Main.main"
    return Application(
        samples=samples,
        is_symbolized=lambda sample: all(get_names(sample)),
        fractions=[SampleFraction(samples, lambda s: main in get_function_names(s), at_least=0.9)],
    )


@implements(Contract.APPLICATION, cases=VERSIONS)
@functools.cache
def record_javac(version):
    command = create_javac_command(version, create_directory())
    preload = list_vm_libraries(get_jdk_home(version))
    recording = separate_inexact_suffix(
        record_command(*command, frequency=499, preload=preload), INEXACT_SUFFIX
    )
    return parse_javac(recording)


@contextlib.contextmanager
def start_blocked_threads(version, warm_up_iterations, block_millis):
    """Yields the VM's process and the threads' stack traces, once all threads have printed them."""
    java = get_jdk_home(version) / "bin" / "java"
    arguments = "OffCpu", warm_up_iterations, block_millis
    with run_in_background(java, "-Xbatch", "-cp", build_workloads(), *arguments) as process:
        yield process, parse_traces("".join(iter(process.stdout.readline, "\n")))


WARM_UP_ITERATIONS = {"interpreted": 0, "compiled": 20000}
BLOCK_MILLIS = {"waking": 20, "never_waking": 1000000}
OFF_CPU_CASES = combine_cases(
    VERSIONS, create_cases(WARM_UP_ITERATIONS), create_cases(BLOCK_MILLIS)
)


@implements(Contract.OFF_CPU, cases=OFF_CPU_CASES)
def record_blocked_threads(version, mode, duration):
    """A thread that never wakes is unwound from another task, with no cached code record."""
    with start_blocked_threads(version, WARM_UP_ITERATIONS[mode], BLOCK_MILLIS[duration]) as (
        process,
        traces,
    ):
        samples = record_off_cpu(create_directory(), process)
    assert len(traces) == 4
    assert mode != "compiled" or any(f["inlined"] for s in samples for f in get_method_frames(s))

    def expect_thread(name):
        [trace] = traces[name]
        return BlockedThread(
            [sample for sample in samples if sample["thread"] == name],
            lambda sample: is_complete(sample) and get_callers(sample, "OffCpu.pause") == trace,
            expects_all=True,
            nanoseconds_above=1e9,
        )

    return list(map(expect_thread, traces))


def set_major_version(library, version):
    symbol = re.search(r"(\w+) . \w+_vm_major_versionE", run("nm", library).stdout)
    data = re.search(r" \.data +\w+ +(\w+) (\w+)", run("readelf", "-SW", library).stdout)
    content = bytearray(library.read_bytes())
    struct.pack_into(
        "<i", content, int(symbol[1], 16) - int(data[1], 16) + int(data[2], 16), version
    )
    library.write_bytes(content)


@implements(Contract.UNSUPPORTED_VERSION)
def record_future_version():
    home = create_directory() / "jdk"
    run("cp", "--recursive", "--symbolic-link", f"{get_jdk_home()}/.", home)
    for name in ("bin/java", "lib/server/libjvm.so"):  # These locate the JDK by their real paths.
        run("cp", "--remove-destination", get_jdk_home() / name, home / name)
    set_major_version(home / "lib/server/libjvm.so", 99)
    command = get_scenario_command(home, [], 200, ["native"])
    recording = record_command(*command, preload=list_vm_libraries(home))
    in_jni = SampleFraction(
        recording.samples, lambda s: "Java_Scenarios_callNative" in get_function_names(s), above=0
    )
    return UnsupportedVersion(recording, "HotSpot 99", get_frames, in_jni)


MOCK_VM_WARNINGS = {
    0: "HotSpot of an unknown version",
    22: "HotSpot 22 ",
    21: "HotSpot 21 without CodeCache",
}


@implements(Contract.UNSUPPORTED_VERSION, cases=create_cases(MOCK_VM_WARNINGS))
def record_mock_vm(version):
    """The VM is detected by its VMStructs under any file name, and the warning has the reason."""
    flags = ["-shared", "-fPIC", f"-DVERSION={version}"]
    library = compile_workload(create_directory() / "engine.bin", "java/vm_structs.c", *flags)
    return UnsupportedVersion(record_command("true", preload=[library]), MOCK_VM_WARNINGS[version])
