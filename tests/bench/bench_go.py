"""Symbolizing the Go compiler against `go tool addr2line`, and unwinding a Go build."""

import random
import tempfile
from pathlib import Path

from support import toolchains
from support.base import BOBBIN, run
from support.measure import cost_of, print_table, side_by_side
from support.recording import count_samples, get_fraction
from support.runtimes.go import find_elf_section, record_build

TARGETS = {1000: 2, 100_000: 4}


def compare(program, addr2line, addresses, rounds):
    ours = [BOBBIN, "symbolize", "--no-cache", "--exe", program]
    contenders = {
        "theirs": lambda: cost_of(addr2line, program, stdin=addresses),
        "ours": lambda: cost_of(*ours, stdin=addresses),
    }
    return side_by_side(contenders, rounds).values()


def measure_symbolization(go):
    # The tool itself: `go tool` would add its own start-up time.
    addr2line = go.build("cmd/addr2line")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        program, addresses = Path(directory, "compile"), Path(directory, "addresses")
        run("strip", Path(go.run("env", "GOTOOLDIR").stdout.strip(), "compile"), "-o", program)
        text = find_elf_section(program, ".text")
        for size, target in TARGETS.items():
            offsets = random.Random(size).sample(range(text.size), size)
            addresses.write_text("".join(f"{text.address + at:#x}\n" for at in offsets))
            theirs, ours = compare(program, addr2line, addresses, 21 if size == 1000 else 5)
            rows.append(
                [
                    f"{size:,}",
                    f"{theirs.cpu_s * 1000:.1f} ms, {theirs.peak_mib:.0f} MiB",
                    f"{ours.cpu_s * 1000:.1f} ms, {ours.peak_mib:.0f} MiB",
                    f"{theirs.cpu_s / ours.cpu_s:.1f}x",
                    f"{target}x, in less memory",
                ]
            )
    header = ["Addresses", "go tool addr2line", "Bobbin, with inlines", "CPU time", "Target"]
    print_table(f"Go: stripped cmd/compile {toolchains.NEWEST}", header, rows)


def measure_unwinding(go):
    with tempfile.TemporaryDirectory() as directory:
        samples = record_build(go, Path(directory))
    complete_fraction = get_fraction(samples, lambda sample: sample["truncated"] is None)
    rows = [[count_samples(samples), f"{complete_fraction:.2%}", "99%"]]
    print_table(
        "Go: `go build go/types`, nothing preloaded", ["Samples", "Complete", "Target"], rows
    )


if __name__ == "__main__":
    measure_symbolization(toolchains.get_go_toolchain())
    measure_unwinding(toolchains.get_go_toolchain())
