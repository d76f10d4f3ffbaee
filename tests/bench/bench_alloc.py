"""The overhead of --memory on a Go program that allocates 1 GiB/s."""

import statistics
import subprocess
import tempfile
from pathlib import Path

from support.measure import print_table
from support.recording import run_in_background, run_recorder
from support.runtimes.go import Build
from support.usage import enable_bpf_stats, get_usage

ROUNDS = 4


def run_load(process):
    """Returns the process's CPU seconds, which include its traps and the BPF programs."""
    print("load", file=process.stdin, flush=True)
    seconds = float(process.stdout.readline())
    process.stdout.readline()
    return seconds


def measure_recording(directory, process, options):
    """Returns the CPU seconds of the process, of BPF and of the recorder."""
    with run_recorder(directory / "spool", "--pid", process.pid, *options) as recorder:
        before = get_usage(recorder.pid)
        seconds = run_load(process)
        used = get_usage(recorder.pid).since(before)
    return seconds, used.bpf_ns / 1e9, used.privileged_cpu_s


def main(directory):
    program = Build("newest").build_package("allocations")
    with enable_bpf_stats(), run_in_background(program, stdin=subprocess.PIPE) as process:
        run_load(process)
        pairs = [
            [measure_recording(directory, process, options) for options in ([], ["--memory"])]
            for _ in range(ROUNDS)
        ]
    baseline_s = statistics.median(without[0] for without, _ in pairs)
    titles = "The program's CPU time", "Of that, BPF programs", "The recorder's CPU time"
    rows = [
        [title, f"{statistics.median(b[i] - a[i] for a, b in pairs) / baseline_s:.2%}", target]
        for i, (title, target) in enumerate(zip(titles, ["2%", "", ""], strict=True))
    ]
    title = f"--memory on Go at 1 GiB/s and {baseline_s / 5:.2f} cores, beside recording without it"
    print_table(title, ["Added to", "Fraction of the program's CPU time", "Target"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
