"""Replays the samples of a many-CPU host into the recorder's ring consumer and spool writer.

The stacks come from a C++ compiler and rarely repeat, which is the expensive case. Reading the ring
buffer and examining files are not measured. A recorder is saturated when its event loop uses 100%
of one core.
"""

import random
import tempfile
from pathlib import Path

from support import programs
from support.base import BUILD, ROOT, run
from support.measure import print_table
from support.recording import get_physical_frames, inspect, read_samples, record

HOSTS = [(256, 19, 10), (256, 99, 10), (1024, 99, 10), (2048, 99, 10)]  # CPUs, Hz, seconds


def build_replay(directory):
    archives = ["recorder/librecorder.a", "format/libformat.a", "common/libcommon.a"]
    packages = "libbpf", "liburing", "libzstd", "libxxhash", "libseccomp", "libcap"
    libraries = run("pkg-config", "--libs", *packages).stdout
    source = ROOT / "tests" / "bench" / "replay.c"
    command = ["gcc", "-O2", "-D_GNU_SOURCE", f"-I{ROOT}", source, "-o", directory / "replay"]
    run(*command, *(BUILD / archive for archive in archives), *libraries.split())
    return directory / "replay"


def record_compiler_stacks(directory):
    record(directory / "real", *programs.cxx_compile(directory), options=["--symbols", "names"])
    files, lines = {}, []
    for sample in read_samples(directory / "real", "--no-cache"):
        if frames := get_physical_frames(sample):
            fields = [f"{files.setdefault(f['object'], len(files))} {f['address']}" for f in frames]
            lines += [f"{len(frames)} {' '.join(fields)}\n"] * sample["count"]
    random.Random(1).shuffle(lines)
    return "".join(lines)


def run_benchmark(directory):
    program, stacks, rows = build_replay(directory), record_compiler_stacks(directory), []
    for cpus, hz, seconds in HOSTS:
        spool = directory / f"spool-{cpus}-{hz}"
        result = run("time", "-f", "%M", program, spool, cpus, hz, seconds, input=stacks)
        submitted, cpu_ns = map(int, result.stdout.split())
        summary, core_fraction = inspect(spool), cpu_ns / 1e9 / seconds
        lost = sum(summary["lost"].values())
        assert summary["samples"] + lost == submitted
        peak_mib = int(result.stderr.split()[-1]) / 1024
        columns = [
            f"{cpu_ns / submitted / 1e3:.2f}",
            f"{core_fraction:.1%}",
            f"{peak_mib:.0f}",
            lost,
        ]
        rows.append([f"{cpus} CPUs at {hz} Hz", *columns, f"{cpus / core_fraction:,.0f}"])
    header = [
        "",
        "µs per sample",
        "CPU usage of one core",
        "Peak MiB",
        "Lost",
        "CPUs at saturation (extrapolated)",
    ]
    print_table("Replaying busy hosts into one recorder", header, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory))
