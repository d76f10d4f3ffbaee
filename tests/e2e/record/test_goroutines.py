"""--goroutines: the stacks, wait reasons, labels and durations of parked goroutines."""

import json
import re
import subprocess

import pytest

from support import toolchains
from support.base import bobbin, require_root
from support.recording import (
    get_function_names,
    inspect,
    is_complete,
    read_samples,
    record,
    run_in_background,
    sum_seconds,
)
from support.runtimes.adapter import create_cases
from support.runtimes.go import INTERMEDIATE_VERSIONS, OTHER_VERSIONS, Build

RECURSION_DEPTH = 300
PROFILE_DEPTH = 32  # of runtime.GoroutineProfile
GOROUTINES_PER_SCAN = 128
SCANS_PER_SECOND_MAX = 20


def read_goroutine_samples(spool):
    return [sample for sample in read_samples(spool) if sample["kind"] == "goroutine"]


def record_static(build, spool, idle_count=0):
    """Returns the runtime's dump, the goroutine samples and the recording's duration in seconds."""
    require_root()
    command = build.build_package("parked"), "static", idle_count
    with run_in_background(*command, stdin=subprocess.PIPE) as process:
        dump = json.loads(process.stdout.readline())
        options = ["--goroutines", "--pid", process.pid, "--duration", "1s"]
        stderr = bobbin("record", "--spool", spool, *options).stderr
    return dump, read_goroutine_samples(spool), float(re.search(r" in ([\d.]+)", stderr)[1])


def format_stack(sample):
    return tuple(f"{frame['function']}:{frame['line']}" for frame in sample["frames"])


def parse_reasons(dump_text):
    """Returns {innermost function of package main: wait reason} for each parked goroutine."""
    goroutines = re.findall(
        r"^goroutine \d+ \[([^],]+).*?^(main\.[\w.]+)\(", dump_text, re.M | re.S
    )
    return {function: reason for reason, function in goroutines if reason != "running"}


def get_main_function(sample):
    return next((name for name in get_function_names(sample) if name.startswith("main.")), None)


BUILDS = create_cases(
    [Build("newest"), Build(toolchains.OLDEST, "pie", "lld")],
    slow=[Build(version) for version in INTERMEDIATE_VERSIONS + OTHER_VERSIONS],
)


@pytest.mark.parametrize("build", BUILDS)
def test_stripped_stacks_and_reasons_equal_the_runtimes_dump(build, tmp_path):
    dump, samples, recorded_s = record_static(build, tmp_path / "spool")
    assert all(map(is_complete, samples))
    # The main goroutine is in a system call, and is not parked.
    expected = {tuple(s) for s in dump["stacks"] if not any("main.main" in f for f in s)}
    assert {format_stack(sample)[:PROFILE_DEPTH] for sample in samples} == expected
    reasons = {get_main_function(s): s["labels"]["wait.reason"] for s in samples}
    assert reasons == parse_reasons(dump["text"])

    for sample in samples:
        assert recorded_s * 0.85 < sum_seconds([sample]) < recorded_s + 5
        function = get_main_function(sample)
        labels = {"route": "/pay", "tenant": "7"} if function == "main.receive" else {}
        assert sample["labels"] == {"wait.reason": reasons[function], **labels}
        if function == "main.recurse":
            assert get_function_names(sample).count(function) == RECURSION_DEPTH + 1


def test_time_on_a_contended_mutex_matches_the_programs_measurement(tmp_path):
    program = Build("newest").build_package("parked")
    result = record(tmp_path / "spool", program, "mutex", 3000, options=["--goroutines"])
    samples = read_goroutine_samples(tmp_path / "spool")
    waits = [sample for sample in samples if "main.acquire" in get_function_names(sample)]
    assert {sample["labels"]["wait.reason"] for sample in waits} == {"sync.Mutex.Lock"}
    assert sum_seconds(waits) == pytest.approx(int(result.stdout) / 1e9, rel=0.15)
    top = bobbin("report", tmp_path / "spool", "--kind", "goroutine", "--limit", 1).stdout
    assert "main.acquire" in top


@pytest.mark.parametrize("count", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_work_is_bounded_and_the_total_is_unbiased(count, tmp_path):
    _, samples, recorded_s = record_static(Build("newest"), tmp_path / "spool", count)
    summary = inspect(tmp_path / "spool")
    idle_s = sum_seconds(samples, lambda sample: get_main_function(sample) == "main.idle")
    assert idle_s == pytest.approx(count * recorded_s, rel=0.15)
    assert summary["samples"] <= GOROUTINES_PER_SCAN * (SCANS_PER_SECOND_MAX * recorded_s + 1)
    assert not summary["lost"] and not summary["incidents"]


def test_other_programs_have_no_goroutine_samples(tmp_path):
    record(tmp_path / "spool", "sleep", "0.3", options=["--goroutines", "--off-cpu"])
    assert "off_cpu" in (kinds := {s["kind"] for s in read_samples(tmp_path / "spool")})
    assert "goroutine" not in kinds
