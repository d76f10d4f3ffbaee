"""Timing programs side by side. Only benchmarks use this: no test depends on speed."""

import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass

from support.base import require_program


@dataclass
class Cost:
    cpu_s: float
    wall_s: float
    peak_mib: float


def cost_of(*argv, stdin=os.devnull, env=None):
    """Runs `argv` once. GNU time measures peak RSS, which fork() would otherwise inherit."""
    with open(stdin, "rb") as source, tempfile.NamedTemporaryFile("r") as peak:
        with tempfile.TemporaryFile() as errors:
            start = time.perf_counter()
            child = subprocess.Popen(
                [require_program("time"), "-f", "%M", "-o", peak.name, *map(str, argv)],
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env={**os.environ, **(env or {})},
            )
            _, status, usage = os.wait4(child.pid, 0)
            wall_s = time.perf_counter() - start
            child.returncode = os.waitstatus_to_exitcode(status)
            errors.seek(0)
            assert child.returncode == 0, f"{argv}: {errors.read()[-2000:]}"
        return Cost(usage.ru_utime + usage.ru_stime, wall_s, int(peak.read()) / 1024)


def side_by_side(contenders, rounds=3):
    """Runs {name: function returning a Cost} round-robin, and returns each one's medians."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            runs[name].append(function())
    return {
        name: Cost(*map(statistics.median, zip(*(vars(c).values() for c in costs), strict=True)))
        for name, costs in runs.items()
    }


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
