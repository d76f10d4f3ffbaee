"""--memory: allocations and live heaps, against each runtime's own accounting."""

import collections
import contextlib
import math
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.base import bobbin, compile_workload, require_program, run
from support.recording import (
    create_cgroups,
    get_function_names,
    inspect,
    is_complete,
    read_samples,
    record,
    run_in_background,
    run_recorder,
)
from support.runtimes import go, java
from support.runtimes.adapter import create_cases
from support.stats import assert_total_near
from support.wait import wait_until

GO_RATE = 512 * 1024
GO_BUILDS = create_cases(
    [go.Build(version) for version in go.DEFAULT_VERSIONS],
    slow=[
        *map(go.Build, go.INTERMEDIATE_VERSIONS + go.OTHER_VERSIONS),
        go.Build("newest", "pie", "external"),
    ],
)


def sum_bytes(samples, function):
    return sum(s["bytes"] for s in samples if function in get_function_names(s))


def parse_totals(lines):
    return {name: int(total) for name, total in (line.split() for line in lines if line)}


def read_top_functions(spool, count):
    """Reports charge an allocation to the allocator's caller."""
    rows = re.findall(r"%.*%  (\S+)", bobbin("report", spool, "--kind", "alloc").stdout)
    return set(rows[1 : 1 + count])  # after the header


def start_workload(*argv, **kwargs):
    return run_in_background(*argv, stdin=subprocess.PIPE, **kwargs)


def send_command(process, command):
    """Returns the lines of the reply."""
    print(command, file=process.stdin, flush=True)
    return list(iter(lambda: process.stdout.readline().strip(), ""))


def has_breakpoints(pid):
    """A breakpoint is written to a private copy of a page of code."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return any(map(int, re.findall(r" r-xp .* /.*\n(?:.*\n)*?Anonymous: *(\d+)", smaps)))


def wait_for_breakpoints(process):
    def spin_and_check():
        send_command(process, "spin")
        return has_breakpoints(process.pid)

    wait_until(spin_and_check, "the recorder to attach")


def stop_recorder(recorder):
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait() == 0


def assert_go_totals_match(spool, output_lines):
    samples = read_samples(spool, "--kind", "alloc")
    totals = parse_totals(output_lines)
    assert len(totals) == 3
    for function, expected in totals.items():
        # Every large object is sampled, so the 2048 samples of the others bound its error too.
        assert_total_near(sum_bytes(samples, function), expected, 2048, limit=0.1, bias=0.01)
    assert inspect(spool)["lost"] == {}
    return samples


@pytest.mark.parametrize("build", GO_BUILDS)
def test_go_allocation_totals_match_memstats(tmp_path, build):
    spool, program = tmp_path / "spool", build.build_package("allocations")
    output = record(spool, program, "churn", frequency=99, options=["--memory"]).stdout
    samples = assert_go_totals_match(spool, output.splitlines())
    small = [s for s in samples if "main.allocateSmall" in get_function_names(s)]
    assert all(map(is_complete, small))
    assert sum(s["count"] for s in small) == pytest.approx(
        sum(s["bytes"] for s in small) / 1024, 0.01
    )

    assert read_top_functions(spool, 3) == parse_totals(output.splitlines()).keys()


def test_only_targets_get_breakpoints_even_if_they_start_later(tmp_path):
    spool = tmp_path / "spool"
    program = shutil.copy(go.Build("newest").build_package("allocations"), tmp_path)
    with create_cgroups() as (_, cgroup, _), contextlib.ExitStack() as stack:
        other = stack.enter_context(start_workload(program))
        recorder = stack.enter_context(run_recorder(spool, "--memory", "--cgroup", cgroup))
        script = 'echo $$ >"$0/cgroup.procs" && exec "$1"'
        target = stack.enter_context(start_workload("sh", "-c", script, cgroup, program))
        wait_for_breakpoints(target)
        send_command(other, "spin")
        assert not has_breakpoints(other.pid)
        output_lines = send_command(target, "churn")

        # An attachment would keep the file's mount busy.
        def count_pidfds():
            return run("ls", "-l", f"/proc/{recorder.pid}/fd", status=None).stdout.count("pidfd")

        attached_count = count_pidfds()
        target.stdin.close()
        wait_until(lambda: count_pidfds() < attached_count, "the recorder to detach")
        stop_recorder(recorder)
    assert_go_totals_match(spool, output_lines)


def parse_heap_profile(lines):
    """Returns the estimated bytes of each stack in package main, scaled as runtime/pprof does."""
    totals = collections.Counter()
    for count, size, *frames in map(str.split, lines):
        scale = 1 / (1 - math.exp(-int(size) / int(count) / GO_RATE))
        totals[select_heap_frames(frames)] += int(size) * scale
    return totals


def select_heap_frames(frames):
    """A MemProfileRecord has 32 frames, some of which may be the allocator's."""
    return tuple(frame for frame in frames if frame.startswith("main."))[:24]


def read_heap(spool):
    samples = read_samples(spool, "--kind", "heap")
    totals = collections.Counter()
    for sample in samples:
        frames = [f"{frame['function']}:{frame['line']}" for frame in sample["frames"]]
        totals[select_heap_frames(frames)] += sample["bytes"]
    return samples, totals


def select_retained(totals):
    return {stack: size for stack, size in totals.items() if "main.retain:" in " ".join(stack)}


@pytest.mark.parametrize("command", ["retain", "grow"])
@pytest.mark.parametrize("build", GO_BUILDS)
def test_go_live_heap_matches_the_heap_profile(tmp_path, build, command):
    """The heap is built before recording starts, and the process is idle afterwards."""
    spool = tmp_path / "spool"
    with start_workload("env", "GOGC=off", build.build_package("allocations")) as process:
        send_command(process, command)
        with run_recorder(spool, "--memory", "--pid", process.pid) as recorder:
            stop_recorder(recorder)
        expected = select_retained(parse_heap_profile(send_command(process, "profile")))
    samples, totals = read_heap(spool)
    assert len(expected) >= 4
    assert select_retained(totals) == pytest.approx(expected, rel=0.001)
    for sample in samples:
        names = get_function_names(sample)
        if "main.retain" in names:
            assert sample["truncated"] == (None if "runtime.goexit" in names else "too_deep")
    assert any(sample["truncated"] for sample in samples)


def test_freed_go_objects_leave_the_heap(tmp_path):
    spool = tmp_path / "spool"
    with start_workload(go.Build("newest").build_package("allocations")) as process:
        send_command(process, "retain")
        with run_recorder(spool, "--memory", "--pid", process.pid) as recorder:

            def has_snapshot():
                return bobbin("report", spool, "--kind", "heap", status=None).stdout.count("main.")

            wait_until(has_snapshot, "the first snapshot", interval=0.3)
            send_command(process, "release")
            stop_recorder(recorder)
    assert not select_retained(read_heap(spool)[1])


def test_go_program_with_sampling_switched_off_is_reported(tmp_path):
    """The linker switches it off, because this program cannot write a heap profile."""
    spool, program = tmp_path / "spool", go.Build("newest").build_package("unsampled")
    with run_in_background(program) as process:
        process.stdout.readline()
        options = ["--memory", "--pid", process.pid]
        with run_recorder(spool, *options, stderr=subprocess.PIPE) as recorder:
            stop_recorder(recorder)
            messages = recorder.stderr.read()
    assert messages.count(f"unsampled (process {process.pid}) has Go's memory sampling") == 1
    assert inspect(spool)["incidents"]["go_sampling_off"] == 1
    for kind in "alloc", "heap":
        assert "runtime/pprof" in bobbin("report", spool, "--kind", kind, status=None).stderr


@pytest.mark.parametrize("version", java.VERSIONS)
def test_java_allocation_totals_match_the_jvm_counter(tmp_path, version):
    spool, home = tmp_path / "spool", java.get_jdk_home(version)
    command = [home / "bin/java", "-Xmx64m", "-cp", java.build_workloads(), "Allocations"]
    output = record(spool, *command, frequency=99, options=["--memory"]).stdout
    samples = read_samples(spool, "--kind", "alloc")
    totals = parse_totals(output.splitlines())
    for method, expected_class in {
        "Allocations.allocateLargeArrays": "long[]",
        "Allocations.allocateInstances": "Allocations$Order",
        "Allocations.allocateArrays": "java.lang.String[]",
    }.items():
        of_class = [s for s in samples if s["labels"].get("object.class") == expected_class]
        assert sum_bytes(of_class, method) == pytest.approx(totals[method], rel=0.1), method
        assert all(is_complete(s) for s in of_class if method in get_function_names(s))
    classes = {s["labels"].get("object.class", "") for s in samples}
    assert any(name.startswith("Allocations$$Lambda") for name in classes)
    assert not any("0x" in name for name in classes)
    assert read_top_functions(spool, 3) == totals.keys()


@pytest.mark.parametrize("optimization", ["-O0", "-O2"])  # arguments in memory, and in registers
def test_otel_memory_probes_of_a_library_that_is_loaded_later(tmp_path, optimization):
    spool, source = tmp_path / "spool", "sampling/otel_memory.c"
    flags = ["-DLIBRARY", "-shared", "-fPIC", optimization]
    library = compile_workload(tmp_path / "libsampler.so", source, *flags)
    with start_workload(compile_workload(tmp_path / "program", source), library) as process:
        options = ["--memory", "--pid", process.pid, "--preload", library]
        with run_recorder(spool, *options) as recorder:
            send_command(process, "spin")
            send_command(process, "load")
            wait_for_breakpoints(process)
            send_command(process, "allocate")
            stop_recorder(recorder)
    allocations, heap = (read_samples(spool, "--kind", kind) for kind in ("alloc", "heap"))
    assert all(map(is_complete, allocations + heap))
    assert sum_bytes(allocations, "retain_objects") == 1600 * 10000
    assert sum_bytes(allocations, "churn_objects") == 3200 * 20000
    assert sum(s["count"] for s in allocations) == 1600 + 3200
    assert sum_bytes(heap, "retain_objects") == sum(s["bytes"] for s in heap) == 1200 * 10000


def test_unsupported_probes_are_reported(tmp_path):
    """The probe's argument is a symbol."""
    source = tmp_path / "unsupported.c"
    source.write_text(
        "#include <sys/sdt.h>\nvolatile long total;\n"
        "int main(void) { __asm__(STAP_PROBE_ASM(otel_memory, free, 8@total)); }\n"
    )
    program = compile_workload(tmp_path / "unsupported", source)
    messages = record(tmp_path / "spool", program, options=["--memory"]).stderr
    assert f"cannot record the allocations of {program}" in messages
    assert inspect(tmp_path / "spool")["incidents"]["allocations_unattached"] == 1


def test_nothing_is_loaded_or_attached_without_the_option(tmp_path):
    with start_workload(go.Build("newest").build_package("allocations")) as process:
        with run_recorder(tmp_path / "spool", "--pid", process.pid) as recorder:
            send_command(process, "spin")
            assert not has_breakpoints(process.pid)
            descriptors = "".join(
                path.read_text() for path in Path(f"/proc/{recorder.pid}/fdinfo").iterdir()
            )
            ids = set(re.findall(r"^(prog|map)_id:\s*(\d+)", descriptors, re.MULTILINE))
            bpftool = require_program("bpftool")
            names = [run(bpftool, kind, "show", "id", n).stdout.split()[3] for kind, n in ids]
    assert "on_timer" in names
    assert not [name for name in names if re.search("allocation|heap_s|_heaps|watch", name)]
