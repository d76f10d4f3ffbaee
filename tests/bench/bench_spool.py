"""Reading and packing a large spool, beside tar, which only copies it."""

import tempfile
from pathlib import Path

from support import segments as sg
from support.base import BOBBIN, require_program
from support.measure import cost_of, print_table, side_by_side
from support.recording import inspect, record

SAMPLES = 5_000_000
SOURCE = (
    '#include <regex>\nbool f(const char *s) { return std::regex_match(s, std::regex("a")); }\n'
)


def repeat(spool, times):
    originals = [(path, path.read_bytes()) for path in sg.segment_paths(spool)]
    for round_ in range(1, times):
        for i, (path, data) in enumerate(originals):
            sequence = round_ * len(originals) + i
            name = f"{sequence:012}-{path.name.split('-', 1)[1]}"
            path.with_name(name).write_bytes(sg.renumbered(data, sequence, round_ * 60 * 10**9))


def main(directory):
    spool, source = directory / "spool", directory / "source.cc"
    source.write_text(SOURCE)
    record(spool, require_program("g++"), "-O2", "-c", source, "-o", directory / "source.o")
    repeat(spool, SAMPLES // inspect(spool)["samples"])
    summary = inspect(spool)

    copy = f"tar -cf {directory}/tar -C {spool} . && sync {directory}/tar"
    costs = side_by_side(
        {
            "inspect": lambda: cost_of(BOBBIN, "inspect", spool),
            "pack, verified": lambda: cost_of(BOBBIN, "pack", spool, "-o", directory / "pack"),
            "tar and sync": lambda: cost_of("sh", "-c", copy),
        }
    )
    rows = [
        [name, f"{c.cpu_s:.2f}", f"{c.wall_s:.2f}", f"{c.peak_mib:.0f}"]
        + [f"{summary['samples'] / c.cpu_s / 1e6:.1f}", "3 or more" if name == "inspect" else ""]
        for name, c in costs.items()
    ]
    size = summary["segment_bytes"] / summary["samples"]
    print_table(
        f"A g++ compile at 999 Hz, repeated to {summary['samples']:,} samples of {size:.1f} bytes",
        ["Command", "CPU s", "Wall s", "Peak MiB", "Million samples per CPU s", "Target"],
        rows,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
