"""The CPU time that `record -- COMMAND` adds to three short scripts: Python, Node.js and Ruby.

./dev bench startup [--baseline PATH] [--rounds 3]

PATH is the `bobbin` of another build. Each recording writes a new spool. The first start has an
empty cache, and the next start has the cache that the first has left.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from support.base import BOBBIN
from support.measure import cost_of, print_table
from support.runtimes.node import get_node_path
from support.runtimes.python import get_python_path
from support.runtimes.ruby import get_ruby_command
from support.workloads import join_shell_words

TARGET_RATIOS = {"First start": 2, "Next start": 3}


def write_script(directory):
    """The script writes its own CPU time to its first argument."""
    commands = [
        [get_python_path(), "-c", "sum(i * i for i in range(1500000))"],
        [get_node_path(), "-e", "for (let i = 0, s = 0; i < 5e7; i++) s += i % 7"],
        [*get_ruby_command(), "-e", "s = 0; 2000000.times { |i| s += i }"],
    ]
    path = directory / "three.sh"
    path.write_text("\n".join([*map(join_shell_words, commands), 'times >"$1"\n']))
    return path


def measure_start(program, script, cache_directory):
    with tempfile.TemporaryDirectory() as scratch:
        times_path = Path(scratch, "times")
        argv = ["record", "--spool", Path(scratch, "spool"), "--", "bash", script, times_path]
        total_s = cost_of(program, *argv, env={"XDG_CACHE_HOME": cache_directory}).cpu_s
        times = re.findall(r"(\d+)m([\d.]+)s", times_path.read_text())
    return total_s - sum(60 * int(minutes) + float(seconds) for minutes, seconds in times)


def measure(script, programs, rounds):
    costs = {start: {name: [] for name in programs} for start in TARGET_RATIOS}
    for _ in range(rounds):
        for name, program in programs.items():
            with tempfile.TemporaryDirectory() as cache_directory:
                for start in TARGET_RATIOS:
                    costs[start][name].append(measure_start(program, script, cache_directory))
    has_baseline, rows = len(programs) > 1, []
    for start, target in TARGET_RATIOS.items():
        medians = [statistics.median(values) for values in costs[start].values()]
        comparison = [f"{medians[1] / medians[0]:.1f}", target] if has_baseline else []
        rows.append([start, *(f"{median:.2f}" for median in medians), *comparison])
    header = ["", *programs, *["Ratio", "Target ratio"] * has_baseline]
    print_table("Recording three short scripts: CPU seconds, without their own", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--baseline", metavar="PATH")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    programs = {"Bobbin": BOBBIN} | ({"Baseline": options.baseline} if options.baseline else {})
    with tempfile.TemporaryDirectory() as scratch:
        measure(write_script(Path(scratch)), programs, options.rounds)
