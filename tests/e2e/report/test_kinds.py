"""CPU, off-CPU and probe samples in reports and uploads."""

import dataclasses
import json
from collections import Counter

import pytest

from support import synthetic
from support.base import bobbin
from support.receivers import Mock, Reply
from support.segments import BASIC_KINDS, write_spool
from support.uploading import make_segment, upload_once


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    return synthetic.write_every_kind(tmp_path_factory.mktemp("kinds"))


def read_folded(*arguments):
    lines = bobbin("report", *arguments, "-f", "folded").stdout.splitlines()
    return {path.split(";")[-1]: int(n) for path, n in (line.rsplit(" ", 1) for line in lines)}


def count_by_kind(*arguments):
    totals = Counter()
    for line in map(json.loads, bobbin("report", *arguments, "-f", "json").stdout.splitlines()):
        totals[line["kind"]] += line["count"]
    return totals


@pytest.mark.parametrize(
    ("kind", "heading", "first_row", "leaves"),
    [
        ("cpu", "3.00 s of CPU, 300 samples", "3.00 s 100.0%", {"hash": 300}),
        ("off-cpu", "7.00 s of waiting", "6.00 s 85.7%", {"render": 6e6, "hash": 1e6}),
        ("wall", "10.00 s of wall time", "6.00 s 60.0%", {"render": 6e6, "hash": 4e6}),
        ("probe", "40 probe hits in", "40 100.0%", {"parse": 40}),
    ],
)
def test_each_view_in_top_svg_and_folded(spool, kind, heading, first_row, leaves):
    lines = bobbin("report", spool, "--kind", kind).stdout.splitlines()
    assert lines[0].startswith(heading) and " ".join(lines[3].split()).startswith(first_row)
    assert heading in bobbin("report", spool, "--kind", kind, "-f", "svg").stdout
    assert read_folded(spool, "--kind", kind) == leaves


def test_default_view_depends_on_samples_and_others_are_listed(spool):
    result = bobbin("report", spool)
    assert result.stdout.startswith("3.00 s of CPU")
    assert "try --kind off-cpu, --kind wall, --kind probe" in result.stderr
    result = bobbin("report", spool, "--label", "thread.state=blocked")
    assert result.stdout.startswith("6.00 s of waiting") and "--kind" not in result.stderr
    assert read_folded(spool, "--focus", "parse") == {"parse": 40}


def test_diff_applies_kind_to_both_sides(spool, tmp_path):
    arguments = spool, "--since", "@1700000005", "--diff", "..@1700000005"
    assert "+4.00 s +400.0%" in bobbin("report", *arguments, "--kind", "off-cpu").stdout
    shop = synthetic.write_shop(tmp_path)
    assert "After:  3.00 s of CPU" in bobbin("report", spool, "--diff", shop).stdout
    error = bobbin("report", spool, "--diff", shop, "--kind", "probe", status=1).stderr
    assert "of the base" in error and "record --probe" in error and "try --kind cpu" in error


@pytest.mark.parametrize("extension", ["pprof", "otlp"])
def test_export_round_trip_preserves_sample_kinds(spool, tmp_path, extension):
    bobbin("report", spool, "-o", file := tmp_path / f"all.{extension}")
    assert count_by_kind(file) == count_by_kind(spool) == {"cpu": 300, "off_cpu": 101, "probe": 40}
    assert read_folded(file, "--kind", "wall") == read_folded(spool, "--kind", "wall")
    assert count_by_kind(file, "--kind", "probe") == {"probe": 40}


def test_off_cpu_interval_is_clipped_to_time_range(spool, tmp_path):
    bobbin("report", spool, "-o", file := tmp_path / "all.otlp")
    for source in spool, file:
        within = "--since", "@1700000005", "--until", "@1700000007"
        assert read_folded(source, "--kind", "wall", *within) == {"render": 2e6}


PARTIAL_SUCCESS = b"\x0a\x02\x08\x01"  # one profile was rejected


@pytest.mark.parametrize("rejection", [Reply(400), Reply(body=PARTIAL_SUCCESS, stored=False)])
def test_rejected_off_cpu_samples_neither_block_nor_duplicate_cpu_samples(tmp_path, rejection):
    generated = [make_segment(sequence, 30) for sequence in (1, 2, 3)]
    for item in generated:
        item.samples = [
            dataclasses.replace(s, kind=BASIC_KINDS[i % 3]) for i, s in enumerate(item.samples)
        ]
    spool = write_spool(tmp_path / "spool", generated)

    def get_recorded_times(kind):
        return sorted(s.time_ns for item in generated for s in item.samples if s.kind == kind)

    def get_received_times(kind):
        return sorted(time for s in receiver.samples() if s.type == kind for time in s.times)

    with Mock(respond=lambda e: rejection if e.samples[0].type == "off_cpu" else None) as receiver:
        assert "--cpu-only" in upload_once(spool, *receiver.options(), status=1).stderr
        assert get_received_times("samples") == get_recorded_times(
            "cpu"
        ) and not get_received_times("off_cpu")

        receiver.respond = lambda exchange: None
        upload_once(spool, *receiver.options(), "--retry-rejected")
        for kind, name in zip(BASIC_KINDS, ("samples", "off_cpu", "events"), strict=True):
            assert get_received_times(name) == get_recorded_times(kind)
        assert all(len({s.type for s in e.samples}) == 1 for e in receiver.exchanges)
