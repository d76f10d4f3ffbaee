"""`bobbin inspect`, on spools from a writer that shares no code with Bobbin."""

import json
import os
import re
from dataclasses import replace

import pytest

from support import segments as sg
from support.base import BOBBIN, NOBODY, ROOT, bobbin, require_root, run
from support.recording import inspect
from support.segments import START_NS, File, Frame, Process, Sample, Segment, Thread

SHOP = sg.elf_file("/bin/true", "/srv/shop")
STACK = (Frame(SHOP, 0x2400), Frame(File("[anonymous]", "not_elf"), 7, "unknown"))


def segment(sequence, count=10, **kwargs):
    start = START_NS + (sequence - 1) * 10**10
    samples = [Sample(start + i * 10**6, STACK[: 1 + i % 2]) for i in range(count)]
    return Segment(sequence, samples, start, **kwargs)


def read_records(path, kind):
    lines = bobbin("inspect", path, "--records", "--json").stdout.splitlines()
    return [line for line in map(json.loads, lines) if line["record"] == kind]


def test_totals_cover_every_subdirectory(tmp_path):
    first = segment(1, lost={"ring_full": 3}, incidents={"label_cut": 2})
    first.samples[0] = replace(first.samples[0], truncated="too_deep", kind="off_cpu")
    sg.write_spool(tmp_path, [first, segment(2, 20, lost={"ring_full": 1, "evicted": 5})])
    for sequence, area in enumerate(["sent", "rejected", "open"], 3):
        sg.write_spool(tmp_path, [segment(sequence)], ["/bin/true"], area)

    summary = inspect(tmp_path)
    assert summary["samples"] == 60 and summary["kinds"] == {"cpu": 59, "off_cpu": 1}
    assert summary["lost"] == {"ring_full": 4, "evicted": 5}
    assert summary["truncated"] == {"too_deep": 1} and summary["incidents"] == {"label_cut": 2}
    assert summary["segments"] == 5 and summary["folders"]["ready"] == {
        "segments": 2,
        "samples": 30,
    }
    assert summary["segment_bytes"] == sum(p.stat().st_size for p in sg.segment_paths(tmp_path))
    assert summary["object_bytes"] == os.path.getsize("/bin/true") and summary["damaged_bytes"] == 0
    assert (summary["start_unix_ns"], summary["end_unix_ns"]) == (START_NS, START_NS + 5 * 10**10)
    assert {f["path"]: (f["bundle"], f["leaf_samples"]) for f in summary["files"]} == {
        "/srv/shop": ("full", 60),
        "[anonymous]": ("not_elf", 0),
    }
    assert inspect(tmp_path, tmp_path)["samples"] == 60

    text = bobbin("inspect", tmp_path, "--check").stdout
    assert re.search(r"Samples +60\n", text) and re.search(r"evicted +5 .*--max-size", text)


def test_single_segment_finds_its_bundles(tmp_path):
    path = (
        sg.write_spool(tmp_path / "spool", [segment(1)], ["/bin/true"]) / "ready" / segment(1).name
    )
    assert inspect(path)["object_bytes"] == os.path.getsize("/bin/true")

    moved = path.rename(tmp_path / "any name")
    assert inspect(moved)["samples"] == 10
    assert re.search("missing +/srv/shop", bobbin("inspect", moved, "--check", status=1).stdout)


def test_records_list_every_sample(tmp_path):
    written = segment(1, 50)
    unusual_thread = Thread(Process(7, 2, 99, "a\x1b[2Jb", "/odd\udcff"), 8, 'new\nline"')
    written.samples[3] = Sample(START_NS - 5000, (), unusual_thread, (("route", "/pay", 1),))
    sg.write_spool(tmp_path, [written], block_samples=7)

    frames, stacks = read_records(tmp_path, "frame"), [None, *read_records(tmp_path, "stack")]
    for sample, line in zip(written.samples, read_records(tmp_path, "sample"), strict=True):
        offsets, node = [], line["stack"]
        while node:
            offsets.append(frames[stacks[node]["frame"]]["offset"])
            node = stacks[node]["parent"]
        assert (line["time_unix_ns"], offsets) == (
            sample.time_ns,
            [f.offset for f in sample.frames],
        )
    assert [block["samples_so_far"] for block in read_records(tmp_path, "block")][-2:] == [49, 50]
    assert read_records(tmp_path, "thread")[1]["name"] == unusual_thread.name
    assert read_records(tmp_path, "label")[0]["value"] == "/pay"

    text = bobbin("inspect", tmp_path, "--records").stdout
    assert text.count("\nsample ") == 50 and all(line.isprintable() for line in text.split("\n"))


def test_every_truncation_and_byte_flip_is_counted(tmp_path):
    """One spool contains every truncation and every byte flip of one segment."""
    original = segment(1, 6, lost={"ring_full": 2})
    data = sg.encode(original, block_samples=2)
    variants = [data[:size] for size in range(len(data))]
    variants += [data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :] for at in range(len(data))]
    ready = sg.write_spool(tmp_path) / "ready"
    for sequence, variant in enumerate(variants):
        (ready / replace(original, sequence=sequence).name).write_bytes(variant)

    summary = inspect(tmp_path)
    assert summary["samples"] + sum(summary["lost"].values()) == 8 * len(variants)
    assert summary["samples"] > 4 * len(data) and summary["damaged_files"] == len(variants)
    assert "truncated or damaged" in bobbin("inspect", tmp_path, "--check", status=1).stderr


def test_forward_compatible_extensions_are_skipped(tmp_path):
    position = sg.record(sg.POSITION, START_NS, 1, 1, *[0] * 8, b"more")
    raw = position + sg.record(99, "new") + sg.record(sg.LOSS, 0, 4, 1) + sg.record(sg.LOSS, 99, 1)
    path = tmp_path / "segment"
    path.write_bytes(sg.block(raw, 1, 0, 5, compatible=0xFF))
    summary = inspect(path)
    assert summary["lost"] == {"ring_full": 4, "damaged": 1} and summary["damaged_bytes"] == 0

    for change in {"incompatible": 1}, {"version": 2}:
        path.write_bytes(sg.block(raw, 1, 0, **change))
        assert "later release" in bobbin("inspect", path, status=1).stderr


def test_decompression_bomb_is_counted_and_not_decompressed(tmp_path):
    path = tmp_path / "segment"
    path.write_bytes(sg.block(bytes(65 << 20), 1, 3))
    summary = inspect(path)
    assert summary["lost"] == {"damaged": 3} and summary["damaged_bytes"] == path.stat().st_size

    path.write_bytes(sg.block(sg.record(sg.POSITION, 1, 1, 1, 0, *[4_000_000] * 6), 1, 0))
    assert inspect(path)["damaged_bytes"] == path.stat().st_size


@pytest.mark.parametrize(
    ("content", "message_fragment"),
    [
        (b"", "empty"),
        (b"hello\n", "not a spool"),
        (b"\x7fELF\2", "ELF"),
        (b"PERFILE2", "perf.data"),
    ],
)
def test_unrecognized_file_is_rejected(tmp_path, content, message_fragment):
    (tmp_path / "file").write_bytes(content)
    result = bobbin("inspect", tmp_path / "file", status=1)
    assert message_fragment in result.stderr and not result.stdout


def test_invalid_paths_are_rejected(tmp_path):
    assert "not a spool" in bobbin("inspect", tmp_path, status=1).stderr
    assert "No such file" in bobbin("inspect", tmp_path / "nothing", status=1).stderr
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in bobbin("inspect", tmp_path / "pipe", status=1).stderr
    bobbin("inspect", status=2)
    assert inspect(sg.write_spool(tmp_path / "empty"))["samples"] == 0


def test_spool_of_another_user(public_path):
    require_root()
    spool = sg.write_spool(public_path / "spool", [segment(1)])
    spool.chmod(0o700)
    with BOBBIN.open() as program:
        argv = f"/proc/self/fd/{program.fileno()}", "inspect", spool
        result = run(*argv, status=1, user=NOBODY, pass_fds=[program.fileno()])
    assert "--group" in result.stderr


def test_format_document_and_python_codec_list_every_constant():
    document = (ROOT / "docs/spool-format.md").read_text()
    paths = [ROOT / "format" / name for name in ("frame_type.h", "sample_kind.h")]
    header = "".join(path.read_text() for path in paths)
    lists = dict(FRAME=sg.FRAME_TYPES, SAMPLE=sg.KINDS, TRUNCATED=sg.TRUNCATIONS)
    lists.update(LOST=sg.LOSSES, INCIDENT=sg.INCIDENTS, WAKER=sg.WAKER_TYPES)
    rows = re.findall(r'X\(([A-Z]+)_\w+, (\d+), "(\w+)"[,)]', header)
    assert len(rows) > 40 and {kind for kind, _, _ in rows} == set(lists)
    for kind, number, name in rows:
        assert lists[kind][int(number)] == name
        assert re.search(rf"\b{number} (\| )?`{name}`", document), name
