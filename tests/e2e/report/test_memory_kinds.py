"""Memory, goroutine and perf event samples in reports, packs and uploads."""

import dataclasses
import json
import re
import shutil
from collections import Counter

import pytest

from support import segments, synthetic
from support.base import bobbin
from support.page import read_table_rows
from support.receivers import Mock
from support.recording import inspect, read_samples
from support.synthetic import MIB
from support.uploading import upload_once

START = segments.START_NS // 10**9


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    return synthetic.write_memory_kinds(tmp_path_factory.mktemp("memory"))


def read_resident_mib(*arguments):
    totals = Counter()
    for sample in read_samples(*arguments, "--kind", "resident"):
        totals[sample["frames"][0]["function"]] += sample["bytes"] / MIB
    return totals


def sum_by_kind(*arguments):
    totals = {}
    for sample in read_samples(*arguments):
        value, count = totals.get(sample["kind"], (0, 0))
        value += sample.get("bytes") or sample["nanoseconds"] or 0
        totals[sample["kind"]] = value, count + sample["count"]
    return totals


TOTALS = {
    "resident": (90 * MIB, 90 * 256),
    "page_fault": (3 * MIB, 3 * 256),
    "alloc": (24 * MIB, 3000),
    "heap": (6 * MIB, 150),
    "goroutine": (240 * 10**9, 48),
    "event": (0, 3 * 101),
}


@pytest.mark.parametrize(
    ("kind", "heading", "folded"),
    [
        ("resident", "90.0 MiB of resident memory", f"main;hash {90 * MIB}"),
        ("page-faults", "3.0 MiB of page faults", f"main;parse {3 * MIB}"),
        ("alloc", "24.0 MiB of allocations, 3000 objects", f"main;render {24 * MIB}"),
        ("heap", "6.0 MiB of live heap, 150 objects", f"main;hash {6 * MIB}"),
        ("goroutine", "240.00 s of goroutine waiting", "main;serve 240000000"),
        ("event", "303 events", "main;audit 303"),
    ],
)
def test_each_kind_has_its_unit_in_top_svg_and_folded(spool, kind, heading, folded):
    assert bobbin("report", spool, "--kind", kind).stdout.startswith(heading)
    assert heading in bobbin("report", spool, "--kind", kind, "-f", "svg").stdout
    assert bobbin("report", spool, "--kind", kind, "-f", "folded").stdout == folded + "\n"


def test_firefox_and_perf_script_have_bytes(spool):
    profile = json.loads(bobbin("report", spool, "--kind", "alloc", "-f", "firefox").stdout)
    (samples,) = (thread["samples"] for thread in profile["threads"])
    assert (samples["weightType"], samples["weight"]) == ("bytes", [8 * MIB] * 3)
    text = bobbin("report", spool, "--kind", "resident", "-f", "perf-script").stdout
    assert text.count(" resident:") == text.count(f" {90 * MIB} resident:") == 1


def test_time_range_selects_the_last_snapshot_of_each_process(spool):
    assert sum_by_kind(spool) == TOTALS
    assert read_resident_mib(spool, "--until", f"@{START + 20}") == dict(hash=50, parse=5, evict=20)
    assert read_resident_mib(spool, "--until", f"@{START + 5}") == dict(hash=10, parse=30, evict=20)
    assert read_resident_mib(spool, "--since", f"@{START + 5}") == dict(hash=90)


def test_filter_does_not_select_a_superseded_snapshot(spool):
    for option in ("--focus", "parse"), ("--process", "cache"):
        result = bobbin("report", spool, "--kind", "resident", *option, status=1)
        assert "no sample matches" in result.stderr


def test_diff_between_two_times_shows_the_growth(spool):
    result = bobbin("report", spool, "--kind", "resident", "--diff", f"..@{START + 5}")
    assert re.search(r"\+80.0 MiB +\+800.0% .* hash", result.stdout)
    assert re.search(r"-30.0 MiB +gone .* parse", result.stdout)
    assert "--scale" not in result.stderr


@pytest.mark.parametrize("kind", ["resident", "heap"])
def test_empty_snapshot_is_a_result_of_zero_bytes(spool, tmp_path, kind):
    recorded = [s for segment in segments.read_spool(spool) for s in segment.samples]
    full, fault = (next(s for s in recorded if s.kind == k) for k in ("heap", "page_fault"))
    samples = [fault]
    for second, size in (4, 0), (6, 4 * MIB), (8, 0):
        time_ns, frames = segments.START_NS + second * 10**9, full.frames if size else ()
        samples.append(segments.Sample(time_ns, frames, full.thread, (), size, kind))
    copy = segments.write_spool(
        tmp_path / "spool", [segments.Segment(1, samples)], spool.glob("objects/*")
    )

    def report(*options):
        return bobbin("report", copy, "--kind", kind, *options)

    assert read_samples(copy, "--kind", kind) == []
    assert report().stdout.startswith("0 B of") and "--until" in report().stderr
    grown = report("--until", f"@{START + 7}", "--diff", f"@{START + 3.5}..@{START + 5}")
    assert re.search(r"\+4.0 MiB +new .* hash", grown.stdout)
    assert re.search(r"-4.0 MiB +gone .* hash", report("--diff", f"..@{START + 7}").stdout)


def test_packs_and_overlapping_inputs_in_any_order(spool, tmp_path):
    early, entire = tmp_path / "early.pack", tmp_path / "entire.pack"
    bobbin("pack", "--spool", spool, "--until", f"@{START + 15}", "-o", early)
    bobbin("pack", "--spool", spool, "-o", entire)
    assert read_resident_mib(early) == dict(hash=50, parse=5, evict=20)
    for inputs in (entire,), (early, entire), (entire, early), (spool, early, entire):
        assert sum_by_kind(*inputs) == TOTALS


def test_pprof_and_otlp_files_keep_values_and_object_counts(spool, tmp_path):
    bobbin("report", spool, "-o", pprof := tmp_path / "all.pprof")
    assert sum_by_kind(pprof) == TOTALS
    bobbin("report", spool, "-o", otlp := tmp_path / "all.otlp")
    totals = sum_by_kind(otlp)
    assert {k: v for k, (v, _) in totals.items()} == {k: v for k, (v, _) in TOTALS.items()}
    assert all(totals[kind] == TOTALS[kind] for kind in ("alloc", "heap", "event"))


def test_upload_sends_every_snapshot_and_one_value_in_each_sample(spool, tmp_path):
    totals = Counter()
    with Mock() as receiver:
        upload_once(shutil.copytree(spool, tmp_path / "spool"), *receiver.options())
        for sample in receiver.samples():
            (value,) = sample.values
            totals[sample.type] += value
    assert totals == {
        "resident_space": 225 * MIB,
        "page_fault_space": 3 * MIB,
        "alloc_space": 24 * MIB,
        "alloc_objects": 3000,
        "inuse_space": 10 * MIB,
        "inuse_objects": 250,
        "goroutine_wait": 240 * 10**9,
        "perf_events": 303,
    }


def test_inspect_counts_each_kind(spool):
    summed = dict.fromkeys(("page_fault", "alloc", "goroutine", "event"), 3)
    assert inspect(spool)["kinds"] == dict(resident=8, heap=2, **summed)
    assert f'"heap" bytes={6 * MIB} count=150' in bobbin("inspect", spool, "--records").stdout


def test_damaged_block_leaves_the_previous_snapshot(spool, tmp_path):
    recorded = [s for segment in segments.read_spool(spool) for s in segment.samples]
    snapshots = [s for s in recorded if s.kind == "resident" and s.thread == synthetic.MAIN]
    later = dataclasses.replace(snapshots[-1], kind="alloc")
    segment = segments.Segment(1, [*snapshots[:4], later], duration_ns=30 * 10**9)
    blocks = segments.encode_blocks(segment, block_samples=2)
    blocks[1] = blocks[1][:-4] + bytes(4)
    copy = segments.write_spool(tmp_path / "spool", bundles=spool.glob("objects/*"))
    (copy / "ready" / segment.name).write_bytes(b"".join(blocks))
    assert read_resident_mib(copy) == dict(hash=10, parse=30)
    assert sum_by_kind(copy)["alloc"][0] == 90 * MIB and inspect(copy)["lost"] == {"damaged": 2}


def test_page_shows_bytes_and_keeps_the_snapshot_in_a_time_range(open_page, spool):
    page = open_page(spool, fragment="kind=resident&range=0-5")
    assert page.get_text("#total") == "90.0 MiB of resident memory"
    assert read_table_rows(page)[0] == ("90.0 MiB", "90.0 MiB", "hash")
    page = open_page(spool, fragment="kind=alloc&range=0-10")
    assert page.get_text("#total") == "8.0 MiB of allocations"
