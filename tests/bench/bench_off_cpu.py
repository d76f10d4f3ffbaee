"""The overhead of --off-cpu and --wakers on programs with a high context-switch rate, and that of
--goroutines."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support import toolchains
from support.base import BOBBIN, WORKLOADS, compile_workload, run
from support.measure import print_table
from support.recording import run_in_background, run_recorder
from support.usage import enable_bpf_stats, get_cpu_seconds, get_usage

ROUNDS = 7
SECONDS = 0.7
GOROUTINE_COUNT = 10_000


def ping_pong(directory, program, cpus, options):
    record = [BOBBIN, "record", "--spool", directory / "spool", *options, "--"]
    return int(run(*record, *cpus, program, "ping_pong", int(1000 * SECONDS)).stdout)


@contextlib.contextmanager
def recording(directory, pid, options):
    with run_recorder(directory / "spool", *options, "--pid", pid) as recorder:
        time.sleep(1.2)
        yield recorder


def measure_cpu_seconds(directory, pid, options, duration_s):
    """Returns the CPU time of BPF and the recorder, and that of the process `pid`."""
    with enable_bpf_stats(), recording(directory, pid, options) as recorder:
        before, workload_cpu_s = get_usage(recorder.pid), get_cpu_seconds(pid)
        time.sleep(duration_s)
        used = get_usage(recorder.pid).since(before)
        return used.bpf_ns / 1e9, used.privileged_cpu_s, get_cpu_seconds(pid) - workload_cpu_s


def measure_overhead(directory, pid, options):
    """The time of BPF and of the recorder, as a fraction of the service's CPU time."""
    bpf_s, recorder_s, workload_s = measure_cpu_seconds(directory, pid, options, 3)
    return (bpf_s + recorder_s) / workload_s


def measure_goroutines(directory):
    """The recorder's CPU time as a fraction of a core. It includes the scans' BPF time."""
    program = toolchains.get_go_toolchain().build(WORKLOADS / "go" / "parked")
    with run_in_background(program, "static", GOROUTINE_COUNT, stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        _, recorder_s, _ = measure_cpu_seconds(directory, process.pid, ["--goroutines"], 10)
    return recorder_s / 10


def main(directory):
    program = compile_workload(directory / "off_cpu", "off_cpu.c")
    one_cpu = ["taskset", "-c", min(os.sched_getaffinity(0))]
    rows = []
    for title, cpus in [("Pipe ping-pong on one CPU", one_cpu), ("Pipe ping-pong, unpinned", [])]:
        pairs = [
            [ping_pong(directory, program, cpus, options) for options in ([], ["--off-cpu"])]
            for _ in range(ROUNDS)
        ]
        rate = statistics.median(without for without, _ in pairs) / SECONDS
        slowdown = statistics.median(without / with_off_cpu for without, with_off_cpu in pairs) - 1
        rows.append([f"{title}, {rate:,.0f} rounds a second", f"{slowdown:.1%}", "10%"])

    with run_in_background(
        toolchains.get_go_toolchain().build(WORKLOADS / "go" / "service")
    ) as service:
        without, with_off_cpu, with_wakers = (
            measure_overhead(directory, service.pid, o) for o in ([], ["--off-cpu"], ["--wakers"])
        )
    title = "A loaded Go HTTP service: added BPF and recorder time"
    rows.append([title, f"{with_off_cpu - without:.2%}", "1%"])
    print_table("--off-cpu, beside recording without it", ["Workload", "Slower by", "Target"], rows)

    rows = [
        ["--wakers, beside --off-cpu, on that service", f"{with_wakers - with_off_cpu:.2%}", "1%"],
        [
            f"--goroutines for {GOROUTINE_COUNT:,} goroutines, of one core",
            f"{measure_goroutines(directory):.2%}",
            "1%",
        ],
    ]
    print_table("--wakers and --goroutines", ["Option", "CPU time", "Target"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("SUDO_UID", None)
        main(Path(scratch))
