"""A report's memory follows its result, and not the size of its input."""

import json

import pytest

from support import segments as sg
from support.base import BOBBIN, bobbin, run
from support.segments import START_NS, Process, Sample, Segment, Thread
from support.synthetic import Program

SEGMENT_COUNT, SEGMENT_SAMPLES = 1200, 1000
PLACEHOLDER = "QQQQQQQQ"  # replaced by each segment's number
LAST_TRACE = f"{SEGMENT_COUNT:08x}{1:024x}"

pytestmark = pytest.mark.unsanitized


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    """Each sample has its own trace. In each segment, one is of the process and function `rare`."""
    directory = tmp_path_factory.mktemp("traces")
    program = Program(directory, "/srv/shop", ["common", "rare"])
    samples = []
    for i in range(SEGMENT_SAMPLES):
        name = "common" if i else "rare"
        labels = ("trace_id", f"{PLACEHOLDER}{i + 1:024x}", 0), ("route", f"/{name}", 0)
        thread = Thread(Process(41 + bool(i), name=name), 50 + i % 20, f"worker-{PLACEHOLDER}")
        samples.append(Sample(START_NS + i * 10**6, program.stack(name), thread, labels))
    ((header, stored),) = sg.split_blocks(sg.encode(Segment(1, samples)))
    raw = sg.decompress(stored, header[9])

    spool = sg.write_spool(directory / "spool", bundles=[program.elf])
    for sequence in range(1, SEGMENT_COUNT + 1):
        payload = raw.replace(PLACEHOLDER.encode(), b"%08x" % sequence)
        block = sg.block(payload, sequence, SEGMENT_SAMPLES, compatible=1)
        (spool / "ready" / Segment(sequence, samples).name).write_bytes(block)
    return spool


def run_report(spool, *options, status=0):
    """Returns the result, and the peak memory in MiB."""
    usage = spool.parent / "usage"
    result = run("time", "-qf%M", "-o", usage, BOBBIN, "report", spool, *options, status=status)
    return result, int(usage.read_text()) / 1024


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"common": 1198800, "rare": 1200}),
        (["--by", "label:route"], {"route=/common;common": 1198800, "route=/rare;rare": 1200}),
        (["--by", "pid", "--process", "rare"], {"41 rare;rare": 1200}),
        (["--thread", "worker-00000007", "--pid", "42"], {"common": 999}),
        (["--trace", LAST_TRACE], {"rare": 1}),
        (["--focus", "rare"], {"rare": 1200}),
    ],
    ids=str,
)
def test_aggregated_output(spool, options, expected):
    result, peak_mib = run_report(spool, "-f", "folded", *options)
    rows = (line.rsplit(" ", 1) for line in result.stdout.splitlines())
    assert {stack: int(count) for stack, count in rows} == expected
    assert peak_mib < 64  # Retaining every trace ID takes about 200 MiB.


@pytest.mark.parametrize(
    ("options", "limit_mib"),
    [
        (["--pid", "41"], 64),
        pytest.param(["--focus", "rare"], 128, marks=pytest.mark.slow),
        pytest.param(["--ignore", "common"], 128, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_selected_samples_keep_their_details(spool, options, limit_mib):
    result, peak_mib = run_report(spool, "-f", "json", *options)
    samples = [json.loads(line) for line in result.stdout.splitlines()]
    assert sorted((s["trace_id"], s["thread"], s["count"]) for s in samples) == [
        (f"{n:08x}{1:024x}", f"worker-{n:08x}", 1) for n in range(1, SEGMENT_COUNT + 1)
    ]
    assert peak_mib < limit_mib


@pytest.mark.slow
def test_error_names_the_filter_that_matches_nothing(spool):
    result, peak_mib = run_report(spool, "--pid", "42", "--trace", LAST_TRACE, status=1)
    assert "no sample matches --trace" in result.stderr and "first part" in result.stderr
    assert peak_mib < 96
    result = bobbin("report", spool, "--process", "rare", "--thread", "absent", status=1)
    assert "no sample matches --thread" in result.stderr and "and 1190 more" in result.stderr
