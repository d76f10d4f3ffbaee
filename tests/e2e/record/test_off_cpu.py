"""--off-cpu: the stacks and durations of off-CPU intervals."""

import collections
import os
import time

import pytest

from support.base import BOBBIN, bobbin, compile_workload, require_root, run
from support.recording import (
    count_samples,
    get_function_names,
    has_call_chain,
    inspect,
    is_complete,
    read_samples,
    record,
    run_in_background,
    sum_seconds,
)


@pytest.fixture(scope="module")
def off_cpu_workload(tmp_path_factory):
    return compile_workload(tmp_path_factory.mktemp("off_cpu") / "off_cpu", "off_cpu.c")


def has_thread_state(state):
    return lambda s: s["kind"] == "off_cpu" and s["labels"]["thread.state"] == state


def test_wall_time_of_each_phase_matches_the_programs_measurement(off_cpu_workload, tmp_path):
    output = record(
        tmp_path / "spool", off_cpu_workload, "parts", 600, options=["--off-cpu"]
    ).stdout
    measured = {name: int(us) / 1e6 for name, us in map(str.split, output.splitlines())}
    main = [sample for sample in read_samples(tmp_path / "spool") if sample["pid"] == sample["tid"]]
    for phase, wall_s in measured.items():
        assert sum_seconds(main, lambda s, p=phase: p in get_function_names(s)) == pytest.approx(
            wall_s, rel=0.1
        ), phase
    assert sum_seconds(main) == pytest.approx(sum(measured.values()), rel=0.05)

    (sleep,) = [
        s for s in main if "sleep_once" in get_function_names(s) and has_thread_state("blocked")(s)
    ]
    assert sleep["count"] == 1 and sleep["nanoseconds"] == pytest.approx(6e8, rel=0.02)
    assert is_complete(sleep) and sleep["frames"][0]["function"] == "__schedule"


def test_runnable_is_distinguished_from_blocked(tmp_path):
    spinner = compile_workload(tmp_path / "spinner", "spinner.c")
    cpu = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", cpu, "sh", "-c", f"{spinner} 400 & {spinner} 400; wait"]
    record(tmp_path / "spool", *command, options=["--off-cpu"])
    spinning = [
        sample
        for sample in read_samples(tmp_path / "spool")
        if "spin" in get_function_names(sample)
    ]
    assert sum_seconds(spinning, has_thread_state("runnable")) > 0.6
    assert sum_seconds(spinning, has_thread_state("blocked")) < 0.05 * sum_seconds(spinning)


def test_interval_that_outlasts_the_recording_has_its_stack(off_cpu_workload, tmp_path):
    require_root()
    with run_in_background(
        off_cpu_workload, "idle", 60000, env={"OTEL_SERVICE_NAME": "idler"}
    ) as process:
        process.stdout.readline()
        options = ["--off-cpu", "--pid", process.pid, "--duration", "1s"]
        result = bobbin("record", "--spool", tmp_path / "spool", *options)
    recorded_s = float(result.stderr.split(" samples in ")[1].split()[0])
    samples = read_samples(tmp_path / "spool")
    for function in ("sleep_forever", "sleep_once"):
        assert (
            0.95 * recorded_s
            <= sum_seconds(samples, lambda s, f=function: f in get_function_names(s))
            < 3
        )
    assert all(is_complete(sample) and sample["service"] == "idler" for sample in samples)


@pytest.mark.slow
def test_long_interval_is_split_across_segments(off_cpu_workload, tmp_path):
    record(tmp_path / "spool", off_cpu_workload, "idle", 12000, options=["--off-cpu"])
    durations = [
        sum_seconds(read_samples(segment), lambda s: has_call_chain(s, "sleep_once", "main"))
        for segment in sorted((tmp_path / "spool" / "ready").iterdir())
    ]
    assert (
        len(durations) == 2 and durations[0] > 8 and sum(durations) == pytest.approx(12, rel=0.02)
    )


PYTHON_SLEEPER = """
import threading, time
def forever():
    time.sleep(60)
def briefly():
    time.sleep(0.5)
threading.Thread(target=forever, daemon=True).start()
print(flush=True)
while True:
    briefly()
"""


def test_unfinished_intervals_have_runtime_frames(tmp_path):
    require_root()
    with run_in_background("/usr/bin/python3", "-c", PYTHON_SLEEPER) as process:
        process.stdout.readline()
        options = ["--off-cpu", "--pid", process.pid, "--preload", "/usr/bin/python3"]
        bobbin("record", "--spool", tmp_path / "spool", *options, "--duration", "1.2s")
    samples = read_samples(tmp_path / "spool")
    for function in ("forever", "briefly"):
        assert (
            sum_seconds(
                samples, lambda s, f=function: is_complete(s) and f in get_function_names(s)
            )
            > 1.1
        )


def test_rapid_switching_is_sampled_at_a_bounded_rate_without_bias(off_cpu_workload, tmp_path):
    """Sixteen processes share one CPU, so each is nearly always off-CPU, in short intervals."""
    cpu = min(os.sched_getaffinity(0))
    script = f"for i in 1 2 3 4 5 6 7 8; do {off_cpu_workload} ping_pong 1500 & done; wait"
    record(tmp_path / "spool", "taskset", "-c", cpu, "sh", "-c", script, options=["--off-cpu"])
    samples = [
        sample for sample in read_samples(tmp_path / "spool") if sample["process"] == "off_cpu"
    ]
    assert sum_seconds(samples) == pytest.approx(16 * 1.5, rel=0.1)
    assert count_samples(samples, lambda s: s["kind"] == "off_cpu") < 4000  # of 24,000 periods
    assert not inspect(tmp_path / "spool")["lost"]


def test_all_records_existing_and_new_threads(off_cpu_workload, tmp_path):
    require_root()
    script = (
        f"{off_cpu_workload} idle 60000 & (sleep 1; exec {off_cpu_workload} parts 50) & exec $@"
    )
    namespace = ["unshare", "-pf", "--mount-proc", "sh", "-c", script, "sh", BOBBIN, "record"]
    started = time.monotonic()
    run(*namespace, "--spool", tmp_path / "spool", "--all", "--off-cpu", "--duration", "2s")
    by_function = collections.Counter()
    for sample in read_samples(tmp_path / "spool"):
        by_function.update(dict.fromkeys(get_function_names(sample), sample["nanoseconds"] / 1e9))
    assert 1.9 < by_function["sleep_forever"] < time.monotonic() - started


def test_off_cpu_and_probe_programs_are_not_loaded_by_default():
    require_root()
    programs = bobbin("record", "--check").stdout
    assert "on_timer" in programs
    assert not any(
        word in programs for word in ("switch", "resume", "waking", "scan", "probe", "tracepoint")
    )
