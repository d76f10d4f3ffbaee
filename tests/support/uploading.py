"""Helpers for uploader tests. Every sample has a unique timestamp, which identifies it at the
receiver."""

import contextlib
import random
import subprocess
from collections import Counter

from support import otlp
from support.base import BOBBIN, bobbin
from support.segments import START_NS, File, Frame, Sample, Segment, decode, write_spool

SEGMENT_NS = 10 * 10**9
LIBRARY = File("/lib/libshop.so", htlhash=b"\x11" * 16, code=((0, 0x1000, 1 << 30),))


def make_segment(sequence, count=20, depth=4, start_ns=START_NS, **members):
    """Returns a Segment of `count` samples with distinct stacks."""
    start, rng = start_ns + sequence * SEGMENT_NS, random.Random(sequence)
    samples = [
        Sample(
            start + i * (SEGMENT_NS // count // 1000) * 1000,
            tuple(Frame(LIBRARY, rng.randrange(2000)) for _ in range(depth)),
        )
        for i in range(count)
    ]
    return Segment(sequence, samples, start, **members)


def fill_spool(path, sequences=(1, 2, 3), area="ready", **segment_options):
    """Writes one segment per sequence number, and returns a Counter of their timestamps."""
    segments = [make_segment(sequence, **segment_options) for sequence in sequences]
    write_spool(path, segments, area=area)
    return Counter(sample.time_ns for item in segments for sample in item.samples)


def list_segments(spool, area):
    return sorted((spool / area).glob("*.seg"))


def read_sample_times(spool, area):
    """Returns a Counter of the timestamps in the segments of `area`, ignoring upload progress."""
    segments = (decode(path.read_bytes()) for path in list_segments(spool, area))
    return Counter(sample.time_ns for item in segments for sample in item.samples)


def get_received_times(receiver):
    return otlp.count_timestamps(receiver.samples())


def upload_once(spool, *options, **kwargs):
    return bobbin("upload", "--spool", spool, "--once", *options, **kwargs)


def read_metrics(spool, program="uploader"):
    lines = (spool / f"{program}.prom").read_text().splitlines()
    return {name: int(value) for name, value in (x.split() for x in lines if x[0] != "#")}


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@contextlib.contextmanager
def run_upload_service(spool, *options, **kwargs):
    """Runs the uploader as a service. On exit, asserts status 0 after SIGTERM, and stores its
    stderr in `process.log`."""
    argv = [BOBBIN, "upload", "--spool", spool, *map(str, options)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, **kwargs) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.log = process.communicate(timeout=60)[1]
    assert process.returncode == 0, process.log
