"""Every command that reads a recording, on a small real spool and a large generated one."""

import functools
import os
import re
import tempfile
from pathlib import Path

from bench_report import write_large_spool

from support import programs
from support.base import BOBBIN, bobbin
from support.measure import Cost, cost_of, print_table, side_by_side
from support.recording import inspect, record
from support.terminal import start_terminal_server
from support.usage import get_cpu_seconds

FORMATS = ["top", "folded", "json", "html", "svg", "pprof", "otlp", "perf-script", "firefox"]
COMPILER_FORMATS = ["llvm-sample", "bolt"]  # need DWARF functions, which the large spool lacks
IMPORTED_FORMATS = ["folded", "pprof", "otlp", "perf-script"]


def measure_top(spool):
    """Returns the cost until the first table is on the screen."""
    with start_terminal_server() as server, server.run_top(spool) as top:
        top.wait_for("FUNCTION")
        pid = top.get_pid()
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        return Cost(get_cpu_seconds(pid), 0, int(peak_kib) / 1024)


def measure_commands(spool, formats, pattern, rounds):
    pack = spool.with_suffix(".pack")
    exports = {name: spool.with_suffix(f".exported-{name}") for name in IMPORTED_FORMATS}
    for name, path in exports.items():
        bobbin("report", spool, "--format", name, "-o", path)

    def command(*arguments):
        return functools.partial(cost_of, BOBBIN, *arguments)

    def make_pack():
        pack.unlink(missing_ok=True)
        return command("pack", "--spool", spool, "-o", pack)()

    commands = {
        "`inspect`": command("inspect", spool),
        "`inspect --check`": command("inspect", "--check", spool),
        "`inspect --records`": command("inspect", "--records", spool),
        "`pack`": make_pack,
        **{f"`report`, {name}": command("report", spool, "--format", name) for name in formats},
        "`report`, top, of the pack, no cache": command("report", pack, "--no-cache"),
        "`report --peek`": command("report", spool, "--peek", pattern),
        "`report --list`": command("report", spool, "--list", pattern),
        **{f"`report`, top, of {name}": command("report", path) for name, path in exports.items()},
        "`upload --dry-run`": command("upload", spool, "--dry-run"),
        "`top`, first screen": functools.partial(measure_top, spool),
    }
    return side_by_side(commands, rounds)


def measure(directory):
    record(directory / "small", *programs.python3(directory), frequency=99)
    inputs = [
        (directory / "small", FORMATS + COMPILER_FORMATS, ".", 3),
        (write_large_spool(directory), FORMATS, "request_1", 1),
    ]
    header, rows = [""], {}
    for spool, *arguments in inputs:
        header += [f"{inspect(spool)['samples']:,} samples: CPU ms", "Peak MiB"]
        for name, cost in measure_commands(spool, *arguments).items():
            rows.setdefault(name, [name]).extend(
                [f"{cost.cpu_s * 1e3:.0f}", f"{cost.peak_mib:.0f}"]
            )
    print_table("Commands, with a warm cache", header, rows.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        measure(Path(scratch))
