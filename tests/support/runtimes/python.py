"""The CPython adapter. Versions other than Debian's are installed under TOOLS on first use."""

import functools
import json
import struct
from itertools import pairwise
from pathlib import Path

from vm import cross, debian
from vm.guest import boot

from support import segments
from support.base import TOOLS, WORKLOADS, compile_workload, run, skip_or_fail
from support.recording import (
    count_samples,
    get_function_names,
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
    FrameOrder,
    GeneratedFrame,
    RunningProcess,
    SampleFraction,
    Scenarios,
    UnsupportedVersion,
    create_cases,
    create_deep_stack,
    create_directory,
    create_frame_accessors,
    implements,
    record_command,
    record_deleted_script,
    record_guest_command,
    record_running_process,
    select_samples,
    write_executable,
)
from support.toolchains import (
    install_conda_packages,
)

DEBIAN_VERSION = "3.11"
SHARED_LIBRARY_VERSIONS = create_cases(
    [DEBIAN_VERSION], slow=["3.9", "3.10", "3.12", "3.13", "3.13t", "3.14", "3.14t"]
)
# conda-forge has no libpython for 3.15.
VERSIONS = SHARED_LIBRARY_VERSIONS + create_cases([], slow=["3.15"])
SOURCES = WORKLOADS / "python"
SCENARIOS = SOURCES / "scenarios.py"

get_frames, get_names = create_frame_accessors("cpython")


def get_python_path(version=DEBIAN_VERSION):
    """A `version` with the suffix `t` is free-threaded."""
    if version == DEBIAN_VERSION:
        path = Path(f"/usr/bin/python{version}")
        return path if path.exists() else skip_or_fail(f"needs {path}")
    name = "python-freethreading" if version.endswith("t") else "python"
    prefix = install_conda_packages(TOOLS / "python" / version, f"{name}={version.rstrip('t')}")
    return (prefix / "bin" / "python3").resolve()


def install_arm64_python():
    """Returns a root with Debian's arm64 interpreter, and the libraries that a guest lacks."""
    packages = [
        f"python{DEBIAN_VERSION}-minimal",
        f"libpython{DEBIAN_VERSION}-minimal",
        f"libpython{DEBIAN_VERSION}-stdlib",
    ]
    packages += ["libexpat1", "libffi8"]

    def populate(directory):
        (directory / "usr" / "lib").mkdir(parents=True)
        (directory / "lib").symlink_to("usr/lib")
        with debian.private_apt("arm64") as (apt, archives):
            apt("apt-get", "download", *packages)
            debian.unpack(archives, directory)
        # Compiling the modules in an emulated guest would be slow.
        run(get_python_path(), "-m", "compileall", "-q", directory / "usr" / "lib")

    return debian.cached("python-arm64", packages, populate)


def compile_extension(directory, compiler="gcc"):
    flags = "-shared", "-fPIC"
    return compile_workload(directory / "native.so", "python/native.c", *flags, compiler=compiler)


@functools.cache
def get_extension():
    return compile_extension(create_directory())


def list_mapped_files(program, extension, env=None, runner=run):
    return json.loads(runner(program, SCENARIOS, extension, 0, env=env).stdout)["files"]


def parse_scenarios(recording):
    samples = [s for s in recording.samples if get_names(s)[:1] == ["spin"]]
    in_callback = select_samples(filter(is_complete, samples), "called_back")
    native = ["native_inner", "native_outer"]
    return Scenarios(
        recording=recording,
        samples=samples,
        backtraces={tuple(map(tuple, stack)) for stack in json.loads(recording.stdout)["stacks"]},
        get_callers=lambda sample: tuple(get_frames(sample)[1:]),
        backtrace_count=13,
        depth_above=500,
        frame_orders=[
            FrameOrder(in_callback, ["called_back", *native, "between", *native, "calls_out"])
        ],
    )


def run_scenarios(program, env=None, launcher=()):
    preload = list_mapped_files(program, get_extension(), env)
    command = *launcher, program, SCENARIOS, get_extension(), 0.03
    return parse_scenarios(record_command(*command, preload=preload, env=env))


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=VERSIONS)
@functools.cache
def record_scenarios(version):
    return run_scenarios(get_python_path(version))


@functools.cache
def get_embedder(version):
    prefix = get_python_path(version).parents[1]
    library_directory = "lib/*-linux-gnu" if version == DEBIAN_VERSION else "lib"
    [library] = prefix.glob(f"{library_directory}/libpython{version}.so.1.0")
    rpath = f"-Wl,-rpath,{library.parent}"
    return compile_workload(create_directory() / "service", "python/embedder.c", library, rpath)


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=SHARED_LIBRARY_VERSIONS)
@functools.cache
def record_embedded(version):
    prefix = get_python_path(version).parents[1]
    return run_scenarios(get_embedder(version), {"PYTHONHOME": prefix})


@implements(
    Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=create_cases([], slow=["6.1", "6.1-arm64"])
)
@functools.cache
def record_guest(kernel):
    with boot(kernel) as guest:
        is_arm64 = guest.arch == "arm64"
        root = install_arm64_python() if is_arm64 else Path("/")
        env = {"LD_LIBRARY_PATH": root / "usr/lib/aarch64-linux-gnu", "PYTHONHOME": root / "usr"}
        extension = compile_extension(guest.shared, cross.COMPILER if is_arm64 else "gcc")
        program = root / f"usr/bin/python{DEBIAN_VERSION}"
        preload = list_mapped_files(program, extension, env, guest.run)
        command = program, SCENARIOS, extension, 0.2
        recording = record_guest_command(guest, *command, frequency=99, preload=preload, env=env)
    return parse_scenarios(recording)


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    return run_scenarios(get_python_path(), launcher=CONTAINER)


@implements(Contract.DELETED_FILES)
def record_short_script():
    source = "import time\ndef work():\n while time.process_time() < 0.2: sum(range(999))\nwork()"
    samples, script = record_deleted_script(get_python_path(), source, env={"PYTHONHOME": "/usr"})
    stack = [("work", script, 3), ("<module>", script, 4)]
    return SampleFraction(samples, lambda s: get_frames(s) == stack and is_complete(s), above=0.7)


@implements(Contract.CALLS, cases=VERSIONS)
def record_calls(version):
    """Also detects a missed fragment of an evaluation loop that the compiler has split."""
    program, extension = get_python_path(version), get_extension()
    command = program, SOURCES / "calls.py", extension, 0.5
    preload = list_mapped_files(program, extension)
    recording = record_command(*command, preload=preload, frequency=4999)
    samples = select_samples(recording.samples, "native_inner")
    order = ["middle", "native_inner", "main", "<module>"]
    return Calls(
        samples=samples,
        sample_count_above=500,
        get_calls=lambda sample: pairwise(get_names(sample)),
        callers={
            "leaf": {"produce", "middle"},
            "produce": {"middle"},
            "middle": {"main"},
            "main": {"<module>"},
        },
        fractions=[
            SampleFraction(
                samples, lambda s: has_functions_in_order(s, *order) and is_complete(s), above=0.98
            )
        ],
        frame_orders=[FrameOrder(select_samples(filter(is_complete, samples), "leaf"), order)],
    )


@implements(Contract.CHURN, cases=VERSIONS)
def record_churn(version):
    recording = record_command(get_python_path(version), SOURCES / "churn.py", 500)
    function_count, address_count = map(int, recording.stdout.split())
    assert address_count < function_count / 2, "the workload did not reuse addresses"

    frames = []
    for sample in recording.samples:
        for frame, caller in pairwise(get_frames(sample)):
            if caller.function.startswith("caller_"):
                digits = caller.function.removeprefix("caller_")
                name = f"generated_{digits}"
                allowed = [(name, f"{name}.py", line) for line in (1, 2 + int(digits) % 5)]
                frames.append(GeneratedFrame(digits, frame, allowed))
    return Churn(frames=frames, generation_count_above=30)


@implements(Contract.DEEP_STACK, cases=ONE_SLOW_CASE)
def record_recursion():
    script = """
import sys
sys.setrecursionlimit(9999)
def spin(): sum(range(10**7))
def recurse(depth): recurse(depth - 1) if depth else spin()
recurse(5000)
"""
    recording = record_command(get_python_path(), "-c", script, preload=[get_python_path()])
    return create_deep_stack(recording, get_names)


@implements(Contract.APPLICATION)
def record_test_suite():
    program = get_python_path()
    if run(program, "-c", "import test.test_json", status=None).returncode:
        skip_or_fail("needs libpython3.11-testsuite")
    suites = "grammar generators coroutines descr dataclasses enum fractions re".split()
    command = program, "-m", "unittest", *(f"test.test_{suite}" for suite in suites)
    samples = record_command(*command, cwd=create_directory()).samples
    return Application(
        samples=[
            s
            for s in samples
            if get_frames(s) or "_PyEval_EvalFrameDefault" in get_function_names(s)
        ],
        sample_count_above=0.8 * count_samples(samples),
        is_symbolized=lambda s: get_frames(s) and all(f.function and f.file for f in get_frames(s)),
    )


@implements(Contract.ATTACH)
def record_many_threads():
    script = """import sys; sys.setswitchinterval(1e-5)
import threading, time
def work():
    while True: sum(range(999))
threading.Thread(target=work).start()
for _ in range(300): threading.Thread(target=time.sleep, args=(999,)).start()
print(flush=True)
"""
    program = get_python_path()
    recording = record_running_process(
        program, "-c", script, preload=[program], options=["-F", 999]
    )
    return RunningProcess(recording, lambda s: get_frames(s)[:1] == [("work", "<string>", 4)], 0.9)


@implements(Contract.OFF_CPU, cases=ONE_SLOW_CASE)
def record_sleep():
    script = "import time\ndef block(): print(flush=True); time.sleep(999)\nblock()"
    program = get_python_path()
    recording = record_running_process(
        program, "-c", script, preload=[program], options=["--off-cpu"]
    )
    stack = [("block", "<string>", 2), ("<module>", "<string>", 3)]
    return [BlockedThread(recording.off_cpu_samples, lambda s: get_frames(s) == stack)]


@implements(Contract.UNSUPPORTED_VERSION)
def record_future_version():
    program, directory = get_python_path(), create_directory()
    image = bytearray(program.read_bytes())
    symbols = run("nm", "-D", program).stdout.split("\n")
    [address] = [int(line.split()[0], 16) for line in symbols if line.endswith(" Py_Version")]
    [(offset, start, _), *_] = segments.elf_file(program).code
    minor_version_offset = address - start + offset + 2
    assert image[minor_version_offset] == 11
    image[minor_version_offset] = 99
    copies = [write_executable(directory / name, image).name for name in ("first", "second")]

    command = "sh", "-c", "for p in first second; do ./$p -c 'sum(range(10**7))'; done"
    recording = record_command(*command, preload=copies, cwd=directory, env={"PYTHONHOME": "/usr"})
    in_interpreter = SampleFraction(
        recording.samples, lambda s: "_PyEval_EvalFrameDefault" in get_function_names(s), above=0.5
    )
    return UnsupportedVersion(
        recording, "CPython 3.99 is not supported", get_frames, in_interpreter
    )


def encode_code_record(minor_version, first_line, name, line_table):
    strings = [struct.pack("<BH", 1, len(text)) + text for text in (name.encode(), b"file.py")]
    return struct.pack("<BI", minor_version, first_line) + b"".join(strings) + line_table


@implements(Contract.CODE_RECORDS)
def create_code_records():
    valid = encode_code_record(11, 7, "f", b"\xd8\0\0")
    records = [
        (valid, 0, ("f", "file.py", 8)),
        (valid, 2, ("f", "file.py", None)),
        (valid[:9], 0, UNSYMBOLIZED),
        (b"", 0, UNSYMBOLIZED),
    ]
    return CodeRecords("cpython", records, get_frames)
