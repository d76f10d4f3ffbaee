"""The Node.js adapter. Node and the TypeScript compiler are installed under TOOLS on first use."""

import functools
import json
import shlex
import shutil
import subprocess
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
    count_samples,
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
    RunningProcess,
    SampleFraction,
    Scenarios,
    UnsupportedVersion,
    combine_cases,
    create_cases,
    create_deep_stack,
    create_directory,
    create_frame_accessors,
    implements,
    record_command,
    record_guest_command,
    record_running_process,
    select_samples,
    separate_inexact_suffix,
    summarize_stacks,
)
from support.toolchains import (
    get_debian_command,
    install_conda_packages,
    install_debian_root,
)

DEFAULT_VERSION = 20
VERSIONS = create_cases([DEFAULT_VERSION], slow=[22, 24, 26])
TYPESCRIPT_VERSION = "5.6.3"
SOURCES = WORKLOADS / "node"
SCENARIOS = SOURCES / "scenarios.js"

# V8's default configuration, and one that restricts it to each tier.
SYNCHRONOUS_JIT = "--no-concurrent-recompilation"
TIERS = {
    "default": [],
    "interpreter": ["--no-sparkplug", "--no-maglev", "--no-turbofan"],
    "baseline": ["--always-sparkplug", "--no-maglev", "--no-turbofan"],
    "maglev": ["--maglev", "--no-turbofan", SYNCHRONOUS_JIT],
    "turbofan": ["--no-maglev", SYNCHRONOUS_JIT],
}

NO_INLINING = "--no-turbo-inlining", "--no-turbo-inline-array-builtins"
INEXACT_SUFFIX = " [or an inlined function]"

get_frames, get_names = create_frame_accessors("v8js")


@functools.cache
def get_node_path(version=DEFAULT_VERSION):
    """Prefers the `node` on PATH, if it has the major `version`, to conda-forge's."""
    path = shutil.which("node")
    if path and run(path, "--version").stdout.startswith(f"v{version}."):
        return Path(path).resolve()
    return (
        install_conda_packages(TOOLS / "node" / str(version), f"nodejs={version}") / "bin" / "node"
    )


def install_npm_package(name, version):
    """Returns the package's directory."""
    prefix = TOOLS / "node" / f"{name}-{version}"
    if not (prefix / "node_modules" / ".package-lock.json").exists():
        npm = get_node_path().with_name("npm")
        flags = ["--prefix", prefix, "--ignore-scripts", "--no-audit"]
        run(get_node_path(), npm, "install", *flags, f"{name}@{version}")
    return prefix / "node_modules" / name


def get_typescript_directory():
    return install_npm_package("typescript", TYPESCRIPT_VERSION)


@functools.cache
def get_addon():
    return compile_workload(create_directory() / "native.node", "node/native.c", "-shared", "-fPIC")


@functools.cache
def list_mapped_files(program):
    return json.loads(run(program, SCENARIOS, get_addon(), 0).stdout)["files"]


def normalize_backtrace(frames):
    """Reduces Node's internal frames to their file: it renames those functions at run time, and
    their source need not be resident."""
    return tuple(
        file if file.startswith("node:") else (name or "<anonymous>", file, line)
        for name, file, line in frames
    )


def has_caller_lines(sample):
    """The first samples in a long script precede the end of the scan for its line breaks."""
    return all(frame.line or frame.file.startswith("node:") for frame in get_frames(sample)[1:])


def parse_scenarios(recording, samples, output):
    samples = [s for s in samples if get_names(s)[:1] == ["spin"] and "warmUp" not in get_names(s)]
    comparable = [s for s in samples if is_complete(s) and has_caller_lines(s)]
    native = ["native_inner", "native_outer"]
    order = ["calledBack", *native, "between", *native, "runScenarios"]
    return Scenarios(
        recording=recording,
        samples=samples,
        backtraces=set(map(normalize_backtrace, output["stacks"])),
        get_callers=lambda sample: normalize_backtrace(get_frames(sample)[1:]),
        is_comparable=has_caller_lines,
        backtrace_count=13,
        depth_above=500,
        min_complete_fraction=0.95,
        min_comparable_fraction=0.9,
        frame_orders=[FrameOrder(select_samples(comparable, "calledBack"), order)],
    )


@functools.cache
def record_all_tiers(version):
    """One recording, with one process for each of TIERS."""
    program = get_node_path(version)
    commands = [[program, *flags, SCENARIOS, get_addon(), 25] for flags in TIERS.values()]
    script = " && ".join(shlex.join(map(str, command)) for command in commands)
    recording = record_command("sh", "-c", script, preload=list_mapped_files(program))
    return separate_inexact_suffix(recording, INEXACT_SUFFIX)


@implements(
    Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=combine_cases(VERSIONS, create_cases(TIERS))
)
@functools.cache
def record_scenarios(version, tier):
    recording = record_all_tiers(version)
    output = json.loads(dict(zip(TIERS, recording.stdout.splitlines(), strict=True))[tier])
    samples = [sample for sample in recording.samples if sample["pid"] == output["pid"]]
    return parse_scenarios(recording, samples, output)


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=create_cases([], slow=["6.1"]))
@functools.cache
def record_guest(kernel):
    with boot(kernel) as guest:
        addon = shutil.copy(get_addon(), guest.shared)
        command = get_node_path(), SYNCHRONOUS_JIT, SCENARIOS, addon, 150
        recording = record_guest_command(guest, *command, frequency=99, preload=[addon])
    return parse_scenarios(recording, recording.samples, json.loads(recording.stdout))


def check_calls(recording, sample_count_above):
    """Checks a recording of calls.js."""
    samples = select_samples(recording.samples, "descend")
    SampleFraction(samples, is_complete, at_least=0.98).check()

    def has_all_callers(sample):
        names = get_function_names(sample)
        frames = [frame for frame in get_frames(sample) if frame.function == "descend"]
        if "Builtins_ArrayMap" in names or "leaf" in names:
            return "Builtins_ArrayMap" in names and len(frames) == 4
        # These builtins are called only by map().
        if names[0] in ("Builtins_MathAbs", "Builtins_StringConstructor"):
            return False
        # Each outer level is at its recursive call, and `outer` calls the outermost.
        return all(frame.line in (18, None) for frame in frames[1:]) and "outer" in names

    complete = list(filter(is_complete, samples))
    assert count_samples(complete) > sample_count_above
    assert not summarize_stacks(s for s in complete if not has_all_callers(s))


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=ONE_SLOW_CASE)
@functools.cache
def record_debian_libnode():
    """The library is stripped, and loads some built-in modules from /usr/share."""
    root = install_debian_root("trixie", "nodejs")
    script = f'mount --bind {root}/usr/share /usr/share && exec "$@"'
    launcher = "unshare", "--mount", "sh", "-c", script, "sh"
    command = *launcher, *get_debian_command(root, "usr/bin/node")
    preload = json.loads(run(*command, SCENARIOS, get_addon(), 0).stdout)["files"]
    recording = record_command(*command, SCENARIOS, get_addon(), 25, preload=preload)
    return parse_scenarios(recording, recording.samples, json.loads(recording.stdout))


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    command = *CONTAINER, get_node_path(), SCENARIOS, get_addon(), 25
    recording = record_command(*command, preload=list_mapped_files(get_node_path()))
    return parse_scenarios(recording, recording.samples, json.loads(recording.stdout))


@implements(Contract.CHURN, cases=VERSIONS)
def record_churn(version):
    flags = "--expose-gc", "--compact-on-every-full-gc"
    command = get_node_path(version), *flags, SOURCES / "churn.js", 200
    frames = []
    recording = separate_inexact_suffix(record_command(*command, frequency=2999), INEXACT_SUFFIX)
    for sample in recording.samples:
        for frame, caller in pairwise(get_frames(sample)):
            if caller.function.startswith("caller_"):
                n = int(caller.function.removeprefix("caller_"))
                name = f"generated_{n}"
                allowed = [(name, f"{name}.js", line) for line in (None, 1 + n % 5)]
                frames.append(GeneratedFrame(n, frame, allowed))
    return Churn(frames=frames, generation_count_above=30)


@implements(Contract.DEEP_STACK, cases=ONE_SLOW_CASE)
def record_recursion():
    script = """
function spin() { for (let i = 0; i < 3e8; i++); }
function recurse(depth) { depth ? recurse(depth - 1) : spin(); }
recurse(5000);
"""
    program = get_node_path()
    recording = record_command(program, "-e", script, preload=list_mapped_files(program))
    return create_deep_stack(recording, get_names)


@implements(Contract.APPLICATION, cases=VERSIONS)
@functools.cache
def record_typescript_compiler(version):
    def is_in_javascript(sample):
        frames = [frame for frame in sample["frames"] if frame["type"] != "kernel"]
        return get_frames(sample) or any(
            f["object"] == "[anonymous]" or (f["function"] or "").startswith("Builtins_")
            for f in frames
        )

    def is_symbolized(sample):
        frames = get_frames(sample)
        has_anonymous_frame = any(frame["object"] == "[anonymous]" for frame in sample["frames"])
        return frames and all(f.function and f.file for f in frames) and not has_anonymous_frame

    program = get_node_path(version)
    command = program, SOURCES / "compile.js", get_typescript_directory(), 1
    recording = record_command(*command, preload=list_mapped_files(program))
    separate_inexact_suffix(recording, INEXACT_SUFFIX)
    return Application(
        samples=list(filter(is_in_javascript, recording.samples)),
        sample_count_above=300,
        is_symbolized=is_symbolized,
    )


@implements(Contract.ATTACH, cases=ONE_SLOW_CASE)
def record_loop():
    script = "function work() { for (;;); } require('fs').writeSync(1, '\\n'); work();"
    program = get_node_path()
    preload = list_mapped_files(program)
    recording = record_running_process(program, "-e", script, preload=preload, options=["-F", 999])
    return RunningProcess(recording, lambda s: get_names(s)[:1] == ["work"], 0.9)


WARM_UP_ROUNDS = {"interpreted": 0, "baseline": 100, "optimized": 30000}


@implements(Contract.OFF_CPU, cases=combine_cases(VERSIONS, create_cases(WARM_UP_ROUNDS)))
def record_blocked_threads(version, tier):
    """A thread that never wakes is unwound from another task, with no cached code record."""
    flags = TIERS["baseline"] if tier == "baseline" else [SYNCHRONOUS_JIT]
    command = get_node_path(version), *flags, SOURCES / "off_cpu.js", WARM_UP_ROUNDS[tier]
    with run_in_background(*command, stdin=subprocess.PIPE) as process:
        outputs = [json.loads(process.stdout.readline()) for _ in range(3)]
        samples = record_off_cpu(create_directory(), process)

    def expect_thread(name, stack):
        def has_backtrace(sample):
            callers = get_frames(sample)[get_names(sample).index("pause") + 1 :]
            return normalize_backtrace(callers) == normalize_backtrace(stack)

        in_call = [sample for sample in samples if name in get_names(sample)]
        return BlockedThread(in_call, has_backtrace, nanoseconds_above=1e9)

    threads = [expect_thread(**output) for output in outputs]
    return [BlockedThread(samples, is_complete, expects_all=True), *threads]


@implements(Contract.UNSUPPORTED_VERSION)
def record_future_version():
    source = create_directory() / "future.c"
    source.write_text(
        "int _ZN2v88internal7Version6major_E = 99, _ZN2v88internal7Version6minor_E = 1;\n"
        "int main(void) { for (volatile int i = 0; i < 1e8; i++); }\n"
    )
    program = compile_workload(source.with_suffix(""), source, "-rdynamic")
    recording = record_command("sh", "-c", f"{program}; {program}", preload=[program])
    in_main = SampleFraction(
        recording.samples, lambda s: get_function_names(s)[:1] == ["main"], above=0.5
    )
    return UnsupportedVersion(recording, "V8 99.1 is not supported", get_frames, in_main)
