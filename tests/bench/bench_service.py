"""The throughput and latency of Redis under load: alone, with Bobbin and with the peer.

./dev bench service [--peer PATH] [--frequency 99] [--rounds 4] [--seconds 10]

profilers.py describes PATH. Each round measures every configuration once, in a rotating order, and
after the profiler's first report. A change is relative to the same round's run without a profiler,
and its 95% confidence interval is computed over the rounds.
"""

import argparse
import contextlib
import csv
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

from profilers import (
    add_peer_option,
    get_profiler_starters,
    reap_orphans,
    start_collector_with_log,
    wait_for_report,
)

from support.base import require_program, run
from support.measure import print_table
from support.recording import run_in_background
from support.services import enter_pid_namespace
from support.wait import wait_until

NO_PROFILER = "No profiler"
REQUESTS_PER_RUN = 50_000

# The 97.5th percentile of Student's t distribution, by degrees of freedom from 1. The last value is
# an upper bound for more.
T_QUANTILES = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23]


@contextlib.contextmanager
def start_redis(directory):
    """Yields the path of its socket. Debian's redis-server package links to the same program."""
    program, socket_path = directory / "redis-server", directory / "redis.sock"
    program.symlink_to(require_program("redis-check-rdb"))
    options = ["--port", 0, "--unixsocket", socket_path, "--save", "", "--logfile", os.devnull]
    with run_in_background(program, *options, cwd=directory):
        wait_until(socket_path.exists, "the socket of Redis")
        yield socket_path


def measure_load(socket_path, seconds):
    """Returns the requests per second, and the mean of the runs' 99th percentiles in ms."""
    options = ["-s", socket_path, "-t", "set", "-r", 100_000, "-n", REQUESTS_PER_RUN, "--csv"]
    rows, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        rows += csv.DictReader(run("redis-benchmark", *options).stdout.splitlines())
    return (
        statistics.harmonic_mean(float(row["rps"]) for row in rows),
        statistics.mean(float(row["p99_latency_ms"]) for row in rows),
    )


def measure_with_profiler(directory, start, socket_path, options):
    with (
        tempfile.TemporaryDirectory(dir=directory) as run_directory,
        start_collector_with_log(Path(run_directory)) as (collector, log),
        start(Path(run_directory), collector, options.frequency, log) as processes,
    ):
        with run_in_background("redis-benchmark", "-s", socket_path, "-t", "set", "-l", "--csv"):
            wait_for_report(collector, processes)
        result = measure_load(socket_path, options.seconds)
    reap_orphans()
    return result


def format_interval(values, style):
    quantile = T_QUANTILES[min(len(values) - 1, len(T_QUANTILES)) - 1]
    margin = quantile * statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):{style}} ± {margin:{style.lstrip('+')}}"


def format_row(name, results):
    row = [name]
    for index, style in enumerate([",.0f", ".3f"]):
        values, baselines = ([r[index] for r in results[key]] for key in (name, NO_PROFILER))
        changes = [value / baseline - 1 for value, baseline in zip(values, baselines, strict=True)]
        row.append(format_interval(values, style))
        row.append("" if name == NO_PROFILER else format_interval(changes, "+.1%"))
    return row


def compare_profilers(directory, options):
    profilers = get_profiler_starters(options.peer)
    names = [NO_PROFILER, *profilers]
    results = {name: [] for name in names}
    with start_redis(directory) as socket_path:
        measure_load(socket_path, 2)  # creates the keys
        for _ in range(options.rounds):
            for name in names:
                results[name].append(
                    measure_with_profiler(directory, profilers[name], socket_path, options)
                    if name in profilers
                    else measure_load(socket_path, options.seconds)
                )
            names.append(names.pop(0))
    print_table(
        f"Redis under load, sampled at {options.frequency} Hz, with 95% confidence intervals",
        ["", "Requests per second", "Change", "99th-percentile latency, ms", "Change"],
        [format_row(name, results) for name in results],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_peer_option(parser)
    parser.add_argument("--frequency", type=int, default=99)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=10, help="of load in each measurement")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("a confidence interval needs --rounds 2 or more")
    enter_pid_namespace()
    os.environ.pop("SUDO_UID", None)
    with tempfile.TemporaryDirectory() as scratch:
        compare_profilers(Path(scratch), options)
