"""`bobbin symbolize` beside llvm-symbolizer 19 and blazesym, on random addresses of real programs.

All three print demangled names, files, lines and inlined frames, as text.
Usage: ./dev bench symbols [--rounds N] [BINARY...]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from support.base import BOBBIN, TOOLS, require_program, run
from support.measure import cost_of, print_table, side_by_side
from support.symbols import (
    LARGE_BINARIES,
    find_large_binary,
    format_addresses,
    get_code_addresses,
    get_system_debug_path,
    read_sections,
)

BLAZECLI_VERSION = "0.1.14"
LLVM_TARGETS = {1_000: 3, 100_000: 6}


def blazecli():
    root = TOOLS / "blazecli"
    if not (root / "bin/blazecli").exists():
        crate = f"blazecli@{BLAZECLI_VERSION}"
        run(require_program("cargo"), "install", "--locked", "--root", root, crate, timeout=1800)
    return root / "bin/blazecli"


def measure(binary, count, directory, rounds):
    addresses = get_code_addresses(binary, count)
    listing, cache = directory / "addresses", directory / "cache"
    listing.write_text(format_addresses(addresses))
    with_dwarf = binary if ".debug_info" in read_sections(binary) else get_system_debug_path(binary)

    def ours():
        environment = {"XDG_CACHE_HOME": str(cache), "DEBUGINFOD_URLS": ""}
        return cost_of(BOBBIN, "symbolize", "--exe", binary, stdin=listing, env=environment)

    def cold():
        shutil.rmtree(cache, ignore_errors=True)
        return ours()

    def warm():
        """A run takes only milliseconds, so each round has several."""
        return side_by_side({"warm": ours}, rounds=5)["warm"]

    llvm = [require_program("llvm-symbolizer-19"), "--no-debuginfod", "--obj", binary]
    blaze = [blazecli(), "symbolize", "elf", "--path", with_dwarf, *map(hex, addresses)]
    contenders = {
        "llvm": lambda: cost_of(*llvm, stdin=listing),
        "blaze": lambda: cost_of(*blaze),
        "cold": cold,
        "warm": warm,
    }
    return side_by_side(contenders, rounds)


def ratio(theirs, ours, target):
    times = theirs.cpu_s / ours.cpu_s
    return f"{times:.1f}x ({'' if times >= target else 'MISSES '}{target}x)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="default: 3, and 2 for librbd")
    parser.add_argument("binaries", nargs="*", default=LARGE_BINARIES)
    arguments = parser.parse_args()

    costs, ratios = [], []
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.binaries:
            rounds = arguments.rounds or (2 if name == "librbd" else 3)
            for count, target in LLVM_TARGETS.items():
                c = measure(find_large_binary(name), count, Path(directory), rounds)
                case = [name, f"{count:,}"]
                costs.append(case + [f"{x.cpu_s:.3f} / {x.peak_mib:.0f}" for x in c.values()])
                ratios.append(
                    case
                    + [ratio(c["llvm"], c["cold"], target), ratio(c["blaze"], c["cold"], 2)]
                    + [ratio(c["llvm"], c["warm"], 20)]
                )
    case = ["Binary", "Addresses"]
    print_table(
        "Symbolizing: CPU seconds / peak MiB (target: 128 MiB on librbd)",
        case + ["llvm-symbolizer 19", "blazecli", "bobbin, empty cache", "bobbin, warm cache"],
        costs,
    )
    print_table(
        "Symbolizing: times as fast by CPU time (target)",
        case + ["as llvm-symbolizer", "as blazecli", "as llvm-symbolizer, from a warm cache"],
        ratios,
    )


main()
