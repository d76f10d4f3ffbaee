"""--wakers: the thread or the interrupt that ended each wait, from BPF to each output."""

import collections
import os
import subprocess
import time

import pytest

from support import segments
from support.base import WORKLOADS, bobbin, compile_workload
from support.receivers import Mock
from support.recording import (
    get_function_names,
    inspect,
    read_samples,
    record,
    run_in_background,
    run_recorder,
    sum_seconds,
)
from support.runtimes import java, python
from support.runtimes.adapter import record_command

Contention = collections.namedtuple("Contention", "spool holder_pid holder_tid waited_s")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_workload(tmp_path_factory.mktemp("wakers") / "wakers", "waits/wakers.c")


def record_contention(program, scenario):
    spool = program.parent / scenario
    output = record(spool, program, scenario, 150, options=["--off-cpu", "--wakers"]).stdout
    pid, tid, waited_us = map(int, output.split())
    return Contention(spool, pid, tid, waited_us / 1e6)


@pytest.fixture(scope="module")
def contention(program):
    return record_contention(program, "thread")


def select_waits(samples, function):
    return [s for s in samples if s["kind"] == "off_cpu" and function in get_function_names(s)]


def select_blocked(samples, function):
    return [s for s in select_waits(samples, function) if s["labels"]["thread.state"] == "blocked"]


def is_woken_by(function):
    return lambda sample: sample["waker"] and function in get_function_names(sample["waker"])


def assert_holder_is_named(samples, waiter, holder):
    blocked = select_blocked(samples, waiter)
    assert sum_seconds(blocked) > 0.05
    assert sum_seconds(blocked, is_woken_by(holder)) >= 0.9 * sum_seconds(blocked)


@pytest.mark.parametrize("scenario", ["thread", "process"])
def test_c_lock_wait_names_its_holder(program, contention, scenario):
    recorded = contention if scenario == "thread" else record_contention(program, scenario)
    samples = read_samples(recorded.spool)
    assert_holder_is_named(samples, "acquire_lock", "hold_lock")
    waits = select_waits(samples, "acquire_lock")
    assert sum_seconds(waits) == pytest.approx(recorded.waited_s, rel=0.1)
    for sample in filter(is_woken_by("hold_lock"), waits):
        waker = sample["waker"]
        assert (waker["pid"], waker["tid"]) == (recorded.holder_pid, recorded.holder_tid)
        assert (waker["type"], waker["thread"], waker["truncated"]) == ("thread", "holder", None)
        assert waker["frames"][0]["function"] == "try_to_wake_up"
        assert "hold_lock" not in get_function_names(sample)
    assert not any(s["waker"] for s in waits if s["labels"]["thread.state"] == "runnable")
    summary = inspect(recorded.spool, "--check")
    assert not summary["lost"] and "waker_lost" not in summary["incidents"]


def test_python_lock_wait_names_its_holder():
    interpreter = python.get_python_path()
    script = WORKLOADS / "waits" / "contention.py"
    recording = record_command(interpreter, script, preload=[interpreter], options=["--wakers"])
    assert_holder_is_named(read_samples(recording.spool), "acquire_lock", "hold_lock")


def test_java_lock_wait_names_its_holder():
    recording = java.record_class(java.DEFAULT_VERSION, [], "Contention", options=["--wakers"])
    samples = read_samples(recording.spool)
    assert_holder_is_named(samples, "Contention.acquireLock", "Contention.holdLock")
    # One waiter of a monitor parks with a timeout and retries, so timers end most of its intervals.
    assert_holder_is_named(samples, "Contention.acquireMonitor", "Contention.holdMonitor")


def test_timed_out_waits_join_only_an_immediate_retry(program, tmp_path):
    waited_us = record(tmp_path / "spool", program, "retry", options=["--wakers"]).stdout
    samples = read_samples(tmp_path / "spool")
    waits = select_waits(samples, "retry_at_once")
    assert sum_seconds(waits) == pytest.approx(int(waited_us) / 1e6, rel=0.1)
    # The event can arrive between two attempts, when it wakes no thread.
    blocked = select_blocked(samples, "retry_at_once")
    assert max(sample["nanoseconds"] / sample["count"] for sample in blocked) > 5 * 10**7
    separate = select_blocked(samples, "retry_after_work")
    assert sum_seconds(separate) > 0.1
    assert sum_seconds(separate, is_woken_by("post_events")) < 0.02


def test_timer_is_an_interrupt_and_never_the_interrupted_thread(program, tmp_path):
    cpu = min(os.sched_getaffinity(0))
    record(tmp_path / "spool", "taskset", "-c", cpu, program, "timer", 150, options=["--wakers"])
    sleeps = [
        sample
        for sample in select_blocked(read_samples(tmp_path / "spool"), "sleep_repeatedly")
        if sample["labels"]["wait.reason"] == "sleep" and sample["waker"]
    ]
    assert sum_seconds(sleeps) > 0.25
    for waker in (sample["waker"] for sample in sleeps):
        assert (waker["type"], waker["pid"], waker["tid"]) == ("interrupt", None, None)
        names = [frame["function"] for frame in waker["frames"]]
        assert "hrtimer_wakeup" in names and not get_function_names(waker)
        assert not any("syscall" in name or "idle" in name for name in names)


def test_waker_outside_the_targets_is_anonymous(program, tmp_path):
    with (
        run_in_background(program, "input", stdin=subprocess.PIPE) as process,
        run_recorder(tmp_path / "spool", "--wakers", "--pid", process.pid) as recorder,
    ):
        for _ in range(10):
            process.stdout.readline()
            time.sleep(0.03)
            os.write(process.stdin.fileno(), b"x")
        process.stdin.close()
        assert recorder.wait() == 0
    waits = select_blocked(read_samples(tmp_path / "spool"), "read_input")
    anonymous = dict(type="external", pid=None, tid=None, thread=None, truncated=None, frames=[])
    assert waits and all(sample["waker"] == anonymous for sample in waits)
    stored = [s for segment in segments.read_spool(tmp_path / "spool") for s in segment.samples]
    assert {sample.thread.process.pid for sample in stored} == {process.pid}


def test_waker_is_null_without_the_option(program, tmp_path):
    record(tmp_path / "spool", program, "thread", 10, options=["--off-cpu"])
    waits = read_samples(tmp_path / "spool", "--kind", "off-cpu")
    assert waits and all(sample["waker"] is None for sample in waits)


def report(contention, *options):
    return bobbin("report", contention.spool, "--kind", "off-cpu", *options).stdout


def test_top_charges_the_waiter_and_pairs_it_with_the_waker(contention):
    functions, pairs = report(contention, "--format", "top").split("WAITER")
    assert "acquire_lock" in functions and "try_to_wake_up" not in functions
    rows = [line.split(maxsplit=4)[3:] for line in pairs.splitlines()[1:]]
    assert ["acquire_lock", "hold_lock"] in rows
    assert ["hold_lock", "[woken by an interrupt]"] in rows


def test_flame_graphs_show_the_waker_after_the_waiter(contention):
    stacks = [line.rpartition(" ")[0] for line in report(contention, "-f", "folded").splitlines()]
    waiter, waker = next(
        stack.split(";[woken by];")
        for stack in stacks
        if "acquire_lock" in stack and "hold_" in stack
    )
    assert waiter.endswith(";__schedule") and ";main;contend;acquire_lock;" in waiter
    assert waker.endswith(";try_to_wake_up") and ";run_holder;hold_lock;" in waker
    svg = report(contention, "--format", "svg", "--focus", "acquire_lock")
    assert all(name in svg for name in ("acquire_lock", "[woken by]", "hold_lock"))


def sum_by_waiter_and_waker(samples):
    totals = collections.Counter()
    for sample in (sample for sample in samples if sample["kind"] == "off_cpu"):
        waker = sample["waker"] or {"type": None, "tid": None, "frames": []}
        stacks = (tuple(f["function"] for f in part["frames"]) for part in (sample, waker))
        totals[waker["type"], waker["tid"], *stacks] += sample["nanoseconds"]
    return totals


@pytest.mark.parametrize("name", ["pprof", "otlp", "pack", "trimmed pack"])
def test_wakers_survive_conversion(contention, tmp_path, name):
    output = tmp_path / "converted"
    stored = [s for segment in segments.read_spool(contention.spool) for s in segment.samples]
    expected = sum_by_waiter_and_waker(read_samples(contention.spool))
    if name == "trimmed pack":
        middle_ns = sorted(sample.time_ns for sample in stored)[len(stored) // 2]
        bobbin("pack", contention.spool, "--since", f"@{middle_ns / 1e9:.6f}", "-o", output)
        actual = sum_by_waiter_and_waker(read_samples(output))
        assert actual.total() < expected.total() and actual.keys() <= expected.keys()
        assert_holder_is_named(read_samples(output), "acquire_lock", "hold_lock")
        return
    if name == "pack":
        bobbin("pack", contention.spool, "-o", output)
    else:
        bobbin("report", contention.spool, "--format", name, "-o", output)
    assert sum_by_waiter_and_waker(read_samples(output)) == expected


def test_hiding_frames_retains_the_waker(contention):
    samples = read_samples(contention.spool, "--frame-type", "native")
    assert_holder_is_named(samples, "acquire_lock", "hold_lock")


def test_upload_has_both_stacks_and_the_wakers_identity(contention, tmp_path):
    pack = tmp_path / "contention.pack"
    bobbin("pack", contention.spool, "-o", pack)
    with Mock() as receiver:
        bobbin("upload", pack, *receiver.options())
        waits = [s for s in receiver.samples() if {"acquire_lock", "hold_lock"} <= {*s.names}]
    assert waits
    for sample in waits:
        names = sample.names
        assert names.index("hold_lock") < names.index("[woken by]") < names.index("acquire_lock")
        assert any(key.endswith("waker.thread") for key in sample.attributes)
