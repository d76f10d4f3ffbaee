"""End to end: real programs, the recorder, the uploader and the OpenTelemetry Collector."""

import os
import re
from collections import Counter

import pytest

from support import recording
from support.base import compile_workload, run
from support.receivers import Collector
from support.recording import create_cgroups
from support.segments import elf_file
from support.stats import assert_total_near
from support.uploading import (
    get_received_times,
    list_segments,
    read_sample_times,
    run_upload_service,
    upload_once,
)
from support.wait import wait_until


@pytest.fixture(scope="module")
def duty(tmp_path_factory):
    directory = tmp_path_factory.mktemp("duty")
    return compile_workload(directory / os.fsdecode(b"duty\xff"), "duty.c", "-g", "-Wl,--build-id")


@pytest.fixture(scope="module")
def two_cgroups(tmp_path_factory, duty):
    """Runs one program at 90% and at 5% duty cycle. Returns the received samples, and each
    cgroup's CPU time in microseconds."""
    directory = tmp_path_factory.mktemp("cgroups")
    script = """(echo 0 > "$1/cgroup.procs"; exec "$0" 90) &
                (echo 0 > "$2/cgroup.procs"; exec "$0" 5); wait"""
    with create_cgroups() as (_, busy, idle):
        output = recording.record(
            directory / "spool", "sh", "-c", script, duty, busy, idle, frequency=2999
        ).stdout
    used_us = dict(map(int, line.split()) for line in output.splitlines())
    with Collector(directory) as collector:
        upload_once(directory / "spool", *collector.options("grpc"))
        samples = [s for s in collector.samples() if "main" in s.names]
    return samples, {busy.name: used_us[90], idle.name: used_us[5]}


def test_cpu_time_is_attributed_per_cgroup(two_cgroups):
    samples, used_us = two_cgroups
    sent_us, sample_counts = Counter(), Counter()
    for sample in samples:
        cgroup = os.path.basename(sample.resource["process.linux.cgroup"])
        sent_us[cgroup] += sample.count * sample.profile.period / 1000
        sample_counts[cgroup] += sample.count
    assert sent_us.keys() == used_us.keys()
    for cgroup, expected_us in used_us.items():
        limit = max(0.1, 20_000 / expected_us)
        # The bias covers the samples whose stacks are not yet unwound as far as main().
        assert_total_near(
            sent_us[cgroup], expected_us, sample_counts[cgroup], limit=limit, bias=0.05
        )


def test_symbols_inlined_frames_and_build_ids_are_exported(two_cgroups, duty):
    sample = max((s for s in two_cgroups[0] if s.names[0] == "burn"), key=lambda s: s.count)
    leaf, root = sample.stack[0], sample.stack[-1]
    assert [(name, os.path.basename(file)) for name, file, _ in leaf.lines] == [
        ("burn", "spin.h"),
        ("inner", "duty.c"),
        ("outer", "duty.c"),
    ]
    assert run("addr2line", "-e", duty, hex(leaf.address)).stdout.split(":")[1].split()[0] == str(
        leaf.lines[0][2]
    )
    assert root.lines[0][0] == "_start"
    assert leaf.mapping == {
        "filename": f"{duty.parent}/duty\ufffd",
        "process.executable.build_id.gnu": re.search(
            r"Build ID: (\w+)", run("readelf", "-n", duty).stdout
        )[1],
        "process.executable.build_id.htlhash": elf_file(duty).htlhash.hex(),
    }
    assert sample.attributes == {"thread.name": "ééééééé\ufffd"}
    assert sample.resource["process.executable.name"] == "duty\ufffd"
    assert sample.resource["host.name"] == os.uname().nodename


def test_service_runs_concurrently_with_recorder(tmp_path, duty):
    spool = tmp_path / "spool"
    with (
        Collector(tmp_path) as collector,
        run_upload_service(spool, *collector.options(), "--keep"),
    ):
        for _ in range(2):
            recording.record(spool, duty, 10)
        wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
        assert get_received_times(collector) == read_sample_times(spool, "sent")
        assert get_received_times(collector).total() == recording.inspect(spool)["samples"] > 0
        assert any("outer" in sample.names for sample in collector.samples())
