"""`record --memory`: resident memory and page faults. The kernel's counters are the oracle."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from support.base import WORKLOADS, bobbin, compile_workload, require_root, run, skip_or_fail
from support.recording import (
    get_function_names,
    inspect,
    read_samples,
    record,
    run_in_background,
    run_recorder,
)
from support.runtimes.java import get_jdk_home
from support.runtimes.node import get_node_path
from support.runtimes.python import get_python_path
from support.segments import read_spool
from support.wait import wait_until

MIB = 1 << 20
PART = 32 * MIB  # as in leak.c
SOURCES = WORKLOADS / "memory"
REMAINDER = "[resident before recording, or untracked]"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_workload(tmp_path_factory.mktemp("memory") / "leak", "memory/leak.c")


def record_memory(spool, *command, **kwargs):
    """Returns the numbers that the command prints."""
    result = record(spool, *command, frequency=19, options=["--memory"], **kwargs)
    return [int(word) for word in result.stdout.split()]


def sum_bytes(samples, function=None):
    return sum(s["bytes"] for s in samples if not function or function in get_function_names(s))


def read_resident(spool, *options):
    return read_samples(spool, "--kind", "resident", *options)


def is_near(expected_bytes):
    """Stratified sampling errs by at most one block of 256 KiB at each end of a range."""
    return pytest.approx(expected_bytes, abs=MIB)


def assert_leak_is_found(spool, pid, anonymous_bytes, leak="leak", churn="churn"):
    samples = read_resident(spool, "--pid", pid)
    total, leaked, churned = (sum_bytes(samples, name) for name in (None, leak, churn))
    print(f"RssAnon {anonymous_bytes}, snapshot {total}, leak {leaked}, churn {churned}")
    assert leaked == pytest.approx(200 * MIB, rel=0.15)
    assert churned < 0.1 * total
    assert total == pytest.approx(anonymous_bytes, rel=0.1)
    assert not inspect(spool)["lost"].keys() - {"kernel_skipped"}


def test_leak_beside_churn_in_c(program, tmp_path):
    pid, anonymous_bytes, fault_count = record_memory(tmp_path / "spool", program, "churn")
    assert_leak_is_found(tmp_path / "spool", pid, anonymous_bytes)
    faults = read_samples(tmp_path / "spool", "--kind", "page-faults")
    assert sum_bytes(faults, "churn") == pytest.approx(3072 * MIB, rel=0.02)
    if "[always]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        assert sum(sample["count"] for sample in faults) == pytest.approx(fault_count, rel=0.02)


@pytest.mark.slow
def test_leak_beside_churn_in_python(tmp_path):
    output = record_memory(tmp_path / "spool", get_python_path(), SOURCES / "leak.py")
    assert_leak_is_found(tmp_path / "spool", *output)


@pytest.mark.slow
def test_leak_beside_churn_in_node(tmp_path):
    command = get_node_path(), "--expose-gc", SOURCES / "leak.js"
    output = record_memory(tmp_path / "spool", *command, status=None)
    assert_leak_is_found(tmp_path / "spool", *output)


@pytest.mark.slow
@pytest.mark.parametrize("location", ["heap", "direct"])
def test_leak_beside_churn_in_java(tmp_path, location):
    """The young generation stays resident, and belongs to whichever code first filled it."""
    java = get_jdk_home() / "bin" / "java"
    run(java.with_name("javac"), "-d", tmp_path, SOURCES / "Leak.java")
    flags = "-XX:+UseG1GC", "-Xms512m", "-Xmx512m", "-Xmn8m", "-XX:G1HeapRegionSize=1m"
    output = record_memory(tmp_path / "spool", java, *flags, "-cp", tmp_path, "Leak", location)
    assert_leak_is_found(tmp_path / "spool", *output, "Leak.leak", "Leak.churn")


def test_each_way_of_releasing_and_moving_memory(program, tmp_path):
    _, anonymous_bytes, _ = record_memory(tmp_path / "spool", program, "release")
    samples = read_resident(tmp_path / "spool")
    for function in "unmapped", "advised", "shrunk_break", "replaced", "shared", "read_pages":
        assert sum_bytes(samples, function) == 0, function
    retained = ["half_unmapped", "moved", "huge"]
    retained += ["made_inaccessible"] if os.uname().machine == "x86_64" else []
    for function in retained:
        assert sum_bytes(samples, function) == is_near(PART), function
    assert sum_bytes(samples, REMAINDER) > 0.9 * PART  # MAP_POPULATE
    assert sum_bytes(samples) == pytest.approx(anonymous_bytes, rel=0.02)

    faults = read_samples(tmp_path / "spool", "--kind", "page-faults")
    assert sum_bytes(faults, "huge") == is_near(PART) and sum_bytes(faults, "read_pages") == 0


def test_fault_types(program, tmp_path):
    record_memory(tmp_path / "spool", "sh", "-c", f"{program} file; {program} fork")
    faults = read_samples(tmp_path / "spool", "--kind", "page-faults")
    expected = {"read_pages": "file", "in_exited_child": "anonymous", "copied": "copy_on_write"}
    for function, fault_type in expected.items():
        selected = [sample for sample in faults if sample["labels"]["fault.type"] == fault_type]
        assert sum_bytes(selected, function) == pytest.approx(PART, rel=0.15), function


@contextlib.contextmanager
def run_scenario(program, scenario, **kwargs):
    with run_in_background(program, scenario, "wait", stdin=subprocess.PIPE, **kwargs) as process:
        yield process


def read_numbers(process):
    return [int(word) for word in process.stdout.readline().split()]


def test_forked_child_inherits_stacks_and_exited_child_leaves(program, tmp_path):
    spool, script = tmp_path / "spool", f"read line; exec {program} fork wait"
    with (
        run_in_background("sh", "-c", script, stdin=subprocess.PIPE) as process,
        run_recorder(spool, "--memory", "--pid", process.pid) as recorder,
    ):
        print(file=process.stdin, flush=True)
        child_pid, anonymous_bytes, _ = read_numbers(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            recorder.wait(1)  # exceeds the grace period of the exited child
        recorder.send_signal(signal.SIGINT)
        assert recorder.wait() == 0
    assert sum_bytes(read_resident(spool), "in_exited_child") == 0
    assert sum_bytes(read_resident(spool, "--pid", process.pid), "inherited") == is_near(2 * PART)
    child = read_resident(spool, "--pid", child_pid)
    assert sum_bytes(child, "inherited") == is_near(PART)
    assert sum_bytes(child, "copied") == is_near(PART)
    assert sum_bytes(child) == pytest.approx(anonymous_bytes, rel=0.02)


def test_idle_process_is_one_remainder_until_its_exec(program, tmp_path):
    def list_snapshot_times():
        samples = [sample for segment in read_spool(spool) for sample in segment.samples]
        return sorted(sample.time_ns for sample in samples if sample.kind == "resident")

    spool = tmp_path / "spool"
    with run_scenario(program, "exec", env={"OTEL_SERVICE_NAME": "idle"}) as process:
        _, anonymous_bytes, _ = read_numbers(process)
        with run_recorder(spool, "--memory", "--pid", process.pid) as recorder:
            wait_until(list_snapshot_times, "the first snapshot")
            print(file=process.stdin, flush=True)
            read_numbers(process)
            recorder.send_signal(signal.SIGINT)
            assert recorder.wait() == 0

    (before,) = read_resident(spool, "--until", f"@{list_snapshot_times()[0] / 1e9 + 0.001:.4f}")
    assert get_function_names(before) == [REMAINDER] and before["service"] == "idle"
    assert before["bytes"] == is_near(anonymous_bytes)
    after = read_resident(spool)
    assert sum_bytes(after, "leak") == is_near(PART) and sum_bytes(after) == is_near(PART)


@pytest.mark.slow
def test_each_segment_has_a_snapshot(program, tmp_path):
    with run_scenario(program, "leak") as process:
        read_numbers(process)
        with run_recorder(
            tmp_path / "spool", "--memory", "--pid", process.pid, "--duration=25s"
        ) as r:
            assert r.wait() == 0
    segments = read_spool(tmp_path / "spool")
    assert len(segments) >= 3
    assert all(any(s.kind == "resident" for s in segment.samples) for segment in segments)


@contextlib.contextmanager
def create_memory_cgroup(limit_bytes):
    """Yields the cgroup.procs file of a new cgroup without swap."""
    require_root()
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    parent = Path(f"/sys/fs/cgroup/memory{own[1]}" if own else "/sys/fs/cgroup")
    settings = {"memory.limit_in_bytes": limit_bytes, "memory.swappiness": 0}
    if not own:
        settings = {"memory.max": limit_bytes, "memory.swap.max": 0}
    group = parent / f"bobbin-memory-test-{os.getpid()}"
    if not os.access(parent, os.W_OK):
        skip_or_fail(f"needs write access to {parent}")
    group.mkdir()
    try:
        if not (group / next(iter(settings))).exists():
            skip_or_fail("needs the memory controller")
        for name, value in settings.items():
            if (group / name).exists():
                (group / name).write_text(str(value))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def test_oom_victim_keeps_its_last_snapshot(program, tmp_path):
    spool = tmp_path / "spool"
    with create_memory_cgroup(2 * PART) as procs:
        script = f"sh -c 'echo $$ > {procs} && echo $$ && exec {program} oom'; sleep 1"
        (pid,) = record_memory(spool, "sh", "-c", script)
    samples = read_resident(spool, "--pid", pid)
    assert sum_bytes(samples, "leak") == pytest.approx(2 * PART, rel=0.1)
    assert all(sample["labels"] == {"oom_killed": "true"} for sample in samples)
    assert re.search(
        rf"OOM killer ended leak at .* 6\d\.\d MiB resident; --kind resident --pid {pid} shows",
        bobbin("report", spool).stderr,
    )


def test_nothing_is_loaded_without_the_option():
    require_root()
    programs = {"on_fault_begin", "on_fault_end", "on_rss_change", "scan_resident", "on_counter"}
    assert not programs & set(re.findall(r"\w+", bobbin("record", "--check").stdout))
