"""Bobbin beside the OpenTelemetry eBPF profiler, and the recorder on its own.

./dev bench peer [--peer PATH] [--workloads go,build] [--frequencies 20] [--rounds 3] [--seconds 30]

profilers.py describes PATH.

Each profiler in turn starts beside all the workloads at once, with empty caches: the first start.
They all go on until most of their files and processes have been sampled once, which takes longer
at a lower frequency: that is warm-up. Then each workload runs while the others are stopped: that
is the steady state. Last, the profiler is stopped and started beside all the workloads again, with
the files that it has left: the restart. A window ends when a report arrives, so that it spans
entire report intervals. Memory is measured at that moment.
"""

import argparse
import contextlib
import http.client
import itertools
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from profilers import (
    BOBBIN_NAME,
    LOADING_S,
    add_peer_option,
    get_profiler_starters,
    iterate_stacks,
    reap_orphans,
    start_collector_with_log,
    wait_for_report,
)

from support import otlp
from support.base import BOBBIN, compile_workload, run
from support.measure import print_table
from support.recording import run_in_background
from support.services import enter_pid_namespace
from support.usage import (
    count_bytes_read_from_storage,
    count_resident_bytes,
    enable_bpf_stats,
    evict_mapped_files,
    get_cpu_seconds,
    get_reaped_cpu_seconds,
    get_usage,
    list_process_tree,
    list_unlinked_files,
)
from support.workloads import WORKLOAD_FACTORIES

MIB = 1 << 20
FIRST_START, RESTART, WARM_UP = "First start", "Restart", "Warm-up"
START_UP_S = 14  # two of Bobbin's reports, or three of the peer's
WARM_UP_PERIODS = 700  # of the timer


@dataclass
class Window:
    start_ns: int
    end_ns: int
    usages: list  # of the privileged process, then of any other
    workload_cpu_s: float
    samples: int = 0  # that the Collector received
    received_s: float = 0  # of the workload
    complete_s: float = 0  # the part of `received_s` in complete stacks
    first_sample_s: float = math.inf

    @property
    def seconds(self):
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def privileged_cpu_s(self):
        return self.usages[0].privileged_cpu_s

    @property
    def cpu_s(self):
        return sum(u.bpf_ns / 1e9 + u.privileged_cpu_s + u.helpers_cpu_s for u in self.usages)

    @property
    def mib(self):
        return sum(u.process_bytes + u.bpf_bytes for u in self.usages) / MIB


def get_tree_cpu_seconds(pid):
    total = 0
    for member in list_process_tree(pid):
        with contextlib.suppress(OSError):
            total += get_reaped_cpu_seconds(member) + get_cpu_seconds(member)
    return total


def measure_window(collector, processes, workloads, seconds):
    """Resumes `workloads` for one measurement window, and then stops them."""

    def used():
        return sum(get_tree_cpu_seconds(workload.pid) for workload in workloads)

    used_before, before = used(), [get_usage(p.pid) for p in processes]
    start_ns = time.time_ns()
    for workload in workloads:
        os.killpg(workload.pid, signal.SIGCONT)
    time.sleep(seconds)
    wait_for_report(collector, processes)
    for workload in workloads:
        os.killpg(workload.pid, signal.SIGSTOP)
    end_ns = time.time_ns()
    usages = [get_usage(p.pid).since(u) for p, u in zip(processes, before, strict=True)]
    return Window(start_ns, end_ns, usages, used() - used_before)


def attribute_samples(windows, collector, hz, not_workloads):
    for request in collector.requests():
        for resource, stack, times in iterate_stacks(request):
            of_workload = resource.get("process.pid") not in not_workloads
            of_workload &= resource.get("process.executable.name") != "bobbin-examine"
            complete = stack and "abort-marker" not in stack
            for window, time_ns in itertools.product(windows, times):
                if window.start_ns <= time_ns < window.end_ns:
                    window.samples += 1
                    window.received_s += of_workload / hz
                    window.complete_s += bool(of_workload and complete) / hz
                    since_s = (time_ns - window.start_ns) / 1e9
                    window.first_sample_s = min(window.first_sample_s, since_s)


def warm_up_harness(collector, processes):
    """Exercises this script and the Collector, so that their one-time cost precedes the windows."""
    until = time.process_time() + 0.5
    while time.process_time() < until:
        get_usage(processes[0].pid)
    until = get_cpu_seconds(collector.process.pid) + 0.4
    while get_cpu_seconds(collector.process.pid) < until:
        connection = http.client.HTTPConnection("127.0.0.1", collector.ports["http/protobuf"])
        with contextlib.closing(connection):
            connection.request("GET", "/")
            connection.getresponse().read()


def measure_start_up(collector, processes, start_ns):
    time.sleep(max(0, START_UP_S - (time.time_ns() - start_ns) / 1e9))
    wait_for_report(collector, processes)
    usages = [get_usage(process.pid) for process in processes]
    return Window(start_ns, time.time_ns(), usages, 0)


@contextlib.contextmanager
def start_workloads(commands):
    with contextlib.ExitStack() as stack:
        workloads = {
            name: stack.enter_context(run_in_background(*argv)) for name, argv in commands.items()
        }
        time.sleep(1)
        yield workloads


def measure_profiler(directory, start, commands, hz, seconds):
    """Returns {FIRST_START, WARM_UP, a workload's name or RESTART: Window}."""
    with (
        start_collector_with_log(directory) as (collector, log),
        start_workloads(commands) as workloads,
    ):
        start_ns = time.time_ns()
        with start(directory, collector, hz, log) as processes:
            time.sleep(LOADING_S)
            warm_up_harness(collector, processes)
            windows = {FIRST_START: measure_start_up(collector, processes, start_ns)}
            windows[WARM_UP] = measure_window(
                collector, processes, workloads.values(), WARM_UP_PERIODS / hz
            )
            for name, workload in workloads.items():
                windows[name] = measure_window(collector, processes, [workload], seconds)
        for workload in workloads.values():
            os.killpg(workload.pid, signal.SIGCONT)
        start_ns = time.time_ns()
        with start(directory, collector, hz, log) as restarted:
            windows[RESTART] = measure_start_up(collector, restarted, start_ns)
    harness_pids = {1, collector.process.pid, *(p.pid for p in processes + restarted)}
    attribute_samples(windows.values(), collector, hz, harness_pids)
    return windows


def measure_page_cache(directory, start, commands, hz):
    """Returns the bytes that a first start reads into the page cache, and that it writes there.

    It is a separate run, because evicting the workloads' files changes the cost of reading them.
    """
    state_directory = directory / "state"
    state_directory.mkdir()
    with (
        start_collector_with_log(directory) as (collector, log),
        start_workloads(commands),
    ):
        evict_mapped_files(os.getpid())
        start_ns = time.time_ns()
        with start(state_directory, collector, hz, log) as processes:
            measure_start_up(collector, processes, start_ns)
            written = [path for path in state_directory.rglob("*") if path.is_file()]
            written += [path for p in processes for path in list_unlinked_files(p.pid)]
            read_bytes = sum(count_bytes_read_from_storage(p.pid) for p in processes)
            return read_bytes, count_resident_bytes(written)


def median(figure):
    return lambda windows: statistics.median(map(figure, windows))


def timer_us(windows):
    """Includes the program's run time for idle CPUs and for tasks that it filters out."""
    return (
        sum(w.usages[0].timer_ns for w in windows) / max(1, sum(w.samples for w in windows)) / 1e3
    )


@dataclass
class Figure:
    title: str
    compute: Callable  # of one profiler's windows in one phase
    style: str
    get_target: Callable = lambda phase: None  # the minimum ratio
    is_start_up: bool = False


# The other phases are those of runtimes, whose target is 3.
CPU_TARGETS = {WARM_UP: 4, "go": 4, "build": 4, "idle": 4, "burst": 12}
FIGURES = [
    Figure(
        "All CPU, in percent of one core",
        median(lambda w: 100 * w.cpu_s / w.seconds),
        ".2f",
        lambda phase: CPU_TARGETS.get(phase, 3),
    ),
    Figure(
        "Privileged user-space CPU, in percent of one core",
        median(lambda w: 100 * w.privileged_cpu_s / w.seconds),
        ".3f",
        lambda phase: 10,
    ),
    Figure("BPF time per sample, in µs", timer_us, ".1f", lambda phase: 2.5),
    Figure("Memory with BPF maps, in MiB", median(lambda w: w.mib), ".1f", lambda phase: 4),
    Figure(
        "Start-up: all CPU, in seconds",
        median(lambda w: w.cpu_s),
        ".2f",
        {FIRST_START: 1.5, RESTART: 3}.get,
        is_start_up=True,
    ),
    Figure(
        "Start-up: seconds until the first sample",
        median(lambda w: w.first_sample_s),
        ".2f",
        is_start_up=True,
    ),
]
PHASE_LABELS = {
    WARM_UP: "All workloads, warm-up",
    "go": "Go HTTP service",
    "build": "Parallel C++ build",
    "burst": "Short processes",
    "idle": "200 idle processes",
}


def format_cells(figure, phase, by_profiler):
    values = [figure.compute(windows) for windows in by_profiler.values()]
    cells = [format(value, figure.style) for value in values]
    if len(values) == 1:
        return cells
    ratio, target = values[1] / values[0], figure.get_target(phase)
    if target and ratio < target:
        return [*cells, f"**{math.floor(10 * ratio) / 10}**"]
    return [*cells, f"{ratio:.1f}"]


def print_figure(figure, results):
    """Prints a row for each phase, and a group of columns for each frequency."""
    rows = []
    for phase, by_frequency in results.items():
        if figure.is_start_up != (phase in (FIRST_START, RESTART)):
            continue
        header, row = [""], [PHASE_LABELS.get(phase, phase)]
        for hz, by_profiler in by_frequency.items():
            header += [f"{name}, {hz} Hz" for name in by_profiler]
            header += ["Ratio"] * (len(by_profiler) > 1)
            row += format_cells(figure, phase, by_profiler)
        if len(by_profiler) > 1 and figure.get_target(phase):
            header.append("Target ratio")
            row.append(figure.get_target(phase))
        rows.append(row)
    print_table(figure.title, header, rows)


def format_complete_fraction(windows, hz):
    """With the standard error that independent samples would have."""
    complete_s, used_s = sum(w.complete_s for w in windows), sum(w.workload_cpu_s for w in windows)
    busy = used_s / (sum(w.seconds for w in windows) * os.cpu_count())
    error = math.sqrt(complete_s / hz * max(0, 1 - busy * complete_s / used_s)) / used_s
    of_received = complete_s / (sum(w.received_s for w in windows) or 1)
    return f"{complete_s / used_s:.0%} ± {error:.0%}", f"{of_received:.1%}"


def print_results(results, profiler_names):
    for figure in FIGURES:
        print_figure(figure, results)
    complete, parts = [], []
    for phase, by_frequency in results.items():
        for hz, by_profiler in by_frequency.items():
            label = f"{PHASE_LABELS.get(phase, phase)}, {hz} Hz"
            parts.append([label, *format_breakdown(by_profiler[BOBBIN_NAME])])
            if phase not in (FIRST_START, RESTART):
                pairs = (format_complete_fraction(windows, hz) for windows in by_profiler.values())
                complete.append([label, *itertools.chain(*pairs)])
    bases = "of the workload's CPU time", "of received samples"
    header = [f"{name}, {base}" for name in profiler_names for base in bases]
    print_table("Complete stacks", ["", *header], complete)
    columns = ["BPF", "Recorder", "Examiners", "Uploader"]
    columns += ["Maps, MiB", "Recorder and examiners, MiB", "Uploader, MiB"]
    print_table("Bobbin's parts, in ms of CPU a second and MiB", ["", *columns], parts)


def format_breakdown(windows):
    def parts(window):
        recorder, uploader = window.usages
        cpu_s = recorder.bpf_ns / 1e9, recorder.privileged_cpu_s, recorder.helpers_cpu_s
        sizes = recorder.bpf_bytes, recorder.process_bytes, uploader.process_bytes
        rates = [
            1e3 * s / window.seconds
            for s in (*cpu_s, uploader.privileged_cpu_s + uploader.helpers_cpu_s)
        ]
        return *rates, *(size / MIB for size in sizes)

    return [f"{statistics.median(p):.2f}" for p in zip(*map(parts, windows), strict=True)]


def compare_profilers(directory, profilers, commands, options):
    results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    rounds = range(options.rounds)
    for _, hz, profiler_name in itertools.product(rounds, options.frequencies, profilers):
        print(f"{profiler_name} at {hz} Hz", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=directory) as run_directory:
            windows = measure_profiler(
                Path(run_directory), profilers[profiler_name], commands, hz, options.seconds
            )
        reap_orphans()
        for phase, window in windows.items():
            results[phase][hz][profiler_name].append(window)
    print_results(results, profilers)


def compare_page_cache(directory, profilers, commands, hz):
    rows = []
    for name, start in profilers.items():
        with tempfile.TemporaryDirectory(dir=directory) as run_directory:
            sizes = measure_page_cache(Path(run_directory), start, commands, hz)
        reap_orphans()
        rows.append([name, *(f"{size / MIB:.1f}" for size in (*sizes, sum(sizes)))])
    title = f"Page-cache growth in a first start at {hz} Hz, in MiB"
    print_table(title, ["", "Files that it reads", "Files that it writes", "Total"], rows)


def measure_recorder_alone(directory):
    """Each window holds one seal. In one, the kernel is usually sampled for the first time."""
    program, spool = compile_workload(directory / "deep", "deep.c"), directory / "alone"
    with run_in_background(program, 90000) as target:
        start_ns = time.time_ns()
        with run_in_background(
            BOBBIN, "record", "--spool", spool, "-F", 19, "-p", target.pid
        ) as recorder:
            time.sleep(2)
            readings = [get_usage(recorder.pid)]
            for _ in range(5):
                time.sleep(10)
                readings.append(get_usage(recorder.pid))
            recorder.terminate()
            recorder.wait()
    sent = run(BOBBIN, "report", spool, "--format", "otlp", "--no-cache", text=False).stdout
    first_ns = min(otlp.count_timestamps(otlp.decode_samples(sent)))
    windows = [later.since(earlier) for earlier, later in itertools.pairwise(readings)]
    cpu_fractions = [(window.privileged_cpu_s + window.bpf_ns / 1e9) / 10 for window in windows]
    used = readings[-1].since(readings[0])
    rows = [
        ["CPU with BPF, of a core, over 50 s", f"{statistics.mean(cpu_fractions):.3%}", "0.05%"],
        ["In each 10 s", ", ".join(f"{fraction:.3%}" for fraction in cpu_fractions), ""],
        ["Examiners, once for each new file, ms", f"{1000 * used.helpers_cpu_s:.0f}", ""],
        ["Memory with maps, MiB", f"{(used.process_bytes + used.bpf_bytes) / MIB:.1f}", "16"],
        ["First sample, ms", f"{(first_ns - start_ns) / 1e6:.0f}", "300"],
    ]
    print_table("The recorder alone, on one small program at 19 Hz", ["", "", "At most"], rows)


def parse_options():
    def workloads(text):
        if unknown := set(text.split(",")) - set(WORKLOAD_FACTORIES):
            parser.error(
                f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOAD_FACTORIES)}"
            )
        return text.split(",")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_peer_option(parser)
    parser.add_argument("--workloads", type=workloads, default="go,build,burst,idle")
    parser.add_argument(
        "--frequencies", type=lambda t: [*map(int, t.split(","))], help="20,99; without a peer, 20"
    )
    parser.add_argument("--rounds", type=int, help="2; without a peer, 1")
    parser.add_argument("--seconds", type=float, default=3, help="minimum window length")
    parser.add_argument("--only", choices=["alone", "side-by-side", "page-cache"])
    options = parser.parse_args()
    options.rounds = options.rounds or (2 if options.peer else 1)
    options.frequencies = options.frequencies or ([20, 99] if options.peer else [20])
    return options


if __name__ == "__main__":
    options = parse_options()
    enter_pid_namespace()
    os.environ.pop("SUDO_UID", None)
    with tempfile.TemporaryDirectory() as scratch, enable_bpf_stats():
        directory = Path(scratch)
        if options.only in (None, "alone"):
            measure_recorder_alone(directory)
        if options.only != "alone":
            profilers = get_profiler_starters(options.peer)
            commands = {name: WORKLOAD_FACTORIES[name](directory) for name in options.workloads}
        if options.only in (None, "side-by-side"):
            compare_profilers(directory, profilers, commands, options)
        if options.only in (None, "page-cache"):
            compare_page_cache(directory, profilers, commands, max(options.frequencies))
