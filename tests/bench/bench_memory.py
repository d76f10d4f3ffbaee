"""The overhead of --memory, beside recording without it."""

import os
import re
import statistics
import tempfile
from pathlib import Path

from support.base import compile_workload, require_program, run
from support.measure import print_table
from support.recording import record, run_in_background, run_recorder
from support.usage import get_cpu_seconds
from support.wait import wait_until

ROUNDS = 5
REDIS_REQUESTS = 400_000


def measure_redis(directory, options):
    """Returns the server's CPU seconds for a load whose SETs make it grow throughout."""
    socket_path = directory / "redis.socket"
    socket_path.unlink(missing_ok=True)
    flags = "--port", 0, "--unixsocket", socket_path, "--save", "", "--dir", directory
    load = "-n", REDIS_REQUESTS, "-r", 10**6, "-d", 100, "-P", 8, "-t", "set,get"
    with run_in_background(directory / "redis-server", *flags) as server:
        wait_until(socket_path.exists, "the socket of Redis")
        with run_recorder(directory / "spool", *options, "--pid", server.pid) as recorder:
            start_s = get_cpu_seconds(server.pid)
            run(require_program("redis-benchmark"), "-q", "-s", socket_path, *load)
            used_s = get_cpu_seconds(server.pid) - start_s
            recorder.terminate()
            recorder.wait()
    return used_s


def measure_page_faults(directory, options):
    """Returns the CPU seconds of a program that does nothing but fault."""
    command = require_program("time"), "-f", "%U %S", directory / "leak", "churn"
    result = record(directory / "spool", *command, frequency=99, options=options)
    return sum(map(float, re.search(r"^([\d.]+) ([\d.]+)$", result.stderr, re.M).groups()))


def measure_slowdown(measure, directory, rounds=ROUNDS):
    pairs = [[measure(directory, options) for options in ([], ["--memory"])] for _ in range(rounds)]
    return f"{statistics.median(with_memory / without for without, with_memory in pairs) - 1:.1%}"


def main(directory):
    # The programs are one binary, and only this name comes without a system service.
    (directory / "redis-server").symlink_to(require_program("redis-check-rdb"))
    compile_workload(directory / "leak", "memory/leak.c")
    rows = [
        ["Redis, growing under SET and GET", measure_slowdown(measure_redis, directory), "2%"],
        ["Only page faults", measure_slowdown(measure_page_faults, directory, rounds=3), "none"],
    ]
    print_table("--memory, beside recording without it", ["Workload", "More CPU", "Target"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("SUDO_UID", None)
        main(Path(scratch))
