"""The share of complete stacks in real programs, and their agreement with gdb.

./dev bench stacks [--gdb] [--cached] [--peer PATH] [--verbose] [NAME...]

Each program of stack_programs.py is installed if it is missing, and recorded from its exec without
the cache, so the figures include its first samples. --cached adds the second of two recordings that
share a cache. PATH, or BOBBIN_PEER, is the OpenTelemetry profiler, as profilers.py describes it.

With --gdb, gdb stops each native program at several hundred signals, and Bobbin samples the
delivery of each signal, at the same instruction. A stack that Bobbin does not mark as truncated
must equal gdb's backtrace.
"""

import argparse
import collections
import contextlib
import ctypes
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import profilers
from stack_programs import PROGRAMS

from support.base import BOBBIN
from support.gdb import get_gdb_command, parse_backtraces
from support.measure import print_table
from support.receivers import Collector
from support.recording import get_physical_frames, inspect, is_complete, read_samples
from support.services import enter_pid_namespace
from support.usage import get_cpu_seconds, list_process_tree
from support.wait import wait_until

GAP = "[unwinding gap]"
FREQUENCY = 999
SERVER_CPU_S = 1
TARGET, MEDIAN_TARGET = 0.98, 0.995

GDB_STATE_COUNT = 300
GDB_ATTACH_CPU_S = 0.05  # of the process that gdb attaches to
GDB_INTERVAL_CPU_S = 0.0005
# SIGURG is ignored by default. SIGCONT would discard the SIGSTOP with which gdb stops a thread.
GDB_SCRIPT = f"""
import sys
gdb.execute("handle all nostop noprint pass", to_string=True)
gdb.execute("handle SIGURG stop print pass", to_string=True)
print("ready", flush=True)
gdb.execute("attach " + sys.stdin.readline(), to_string=True)
for _ in range({GDB_STATE_COUNT}):
    gdb.execute("continue", to_string=True)
    if not gdb.selected_inferior().pid:
        break
    print_backtrace()
"""


def list_workload_processes(pid):
    """Returns `pid` and its descendants, except for the recorder's own processes."""
    pids = []
    for member in list_process_tree(pid):
        with contextlib.suppress(OSError):
            if not Path(f"/proc/{member}/comm").read_text().startswith("bobbin"):
                pids.append(member)
    return pids


def get_process_cpu_seconds(pid):
    try:
        return get_cpu_seconds(pid)
    except OSError:  # it has exited
        return 0


def drive_server(workload, process):
    """Sends requests until the server has used SERVER_CPU_S for them, and then stops it."""

    def try_requests():
        assert process.poll() is None, "the server has exited"
        with contextlib.suppress(ConnectionRefusedError):
            workload.send_requests()
            return True
        return False

    def get_server_cpu_seconds():
        return sum(map(get_process_cpu_seconds, list_workload_processes(process.pid)))

    wait_until(try_requests, "the server to listen", interval=0.05)
    end = get_server_cpu_seconds() + SERVER_CPU_S
    while get_server_cpu_seconds() < end:
        workload.send_requests()
    os.kill(list_workload_processes(process.pid)[0], signal.SIGTERM)


def run_workload(workload, directory, prefix=(), on_start=lambda pid: None):
    """Runs `workload` to its end, as the arguments of the command `prefix`."""
    (directory / "stdin").write_text(workload.stdin)
    env = os.environ | {name: str(value) for name, value in workload.env.items()}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with (
        open(directory / "stdin") as stdin,
        open(directory / "stderr", "w+") as stderr,
        subprocess.Popen(
            [str(word) for word in (*prefix, *workload.command)],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            cwd=directory,
            env=env,
        ) as process,
    ):
        try:
            on_start(process.pid)
            if workload.send_requests:
                drive_server(workload, process)
            status = process.wait(timeout=300)
            assert status == 0 or workload.send_requests, f"exit status {status}"
        except BaseException:
            print((directory / "stderr").read_text()[-2000:], file=sys.stderr)
            for pid in list_process_tree(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise


@contextlib.contextmanager
def prepare_workload(name):
    """Yields the program's workload and its working directory."""
    print(name, file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        yield PROGRAMS[name].prepare(Path(directory)), Path(directory)


def get_record_prefix(directory, *options):
    return [BOBBIN, "record", "--spool", directory / "spool", "--no-cache", *options, "--"]


def format_frame(path, address):
    return f"{Path(path or '?').name}+{address or 0:#x}"


# ---- Complete stacks


def print_truncation_sites(spool):
    sites = collections.Counter()
    for sample in read_samples(spool, "--no-inlines"):
        if not is_complete(sample):
            # An interpreter's frames can follow the native frame at which unwinding stopped.
            frames = itertools.takewhile(
                lambda f: f["function"] != GAP, get_physical_frames(sample)
            )
            frame = [collections.defaultdict(str), *frames][-1]
            site = format_frame(frame["object"], frame["address"])
            if sample["truncated"] == "table_pending":
                site = site.partition("+0x")[0]
            sites[sample["truncated"], site] += sample["count"]
    for (reason, site), count in sites.most_common(6):
        print(f"  {count} {reason} at {site}", file=sys.stderr)


def measure_bobbin(name, is_verbose):
    """Returns the sample count, and the counts of truncated stacks by reason."""
    with prepare_workload(name) as (workload, directory):
        run_workload(workload, directory, get_record_prefix(directory, "-F", FREQUENCY))
        if is_verbose:
            print_truncation_sites(directory / "spool")
        summary = inspect(directory / "spool")
    return summary["samples"], summary["truncated"]


def measure_cached(name):
    """Returns the fraction of complete stacks in the second recording of the same command."""
    with prepare_workload(name) as (workload, directory):
        for spool in directory / "first", directory / "second":
            prefix = ["env", f"XDG_CACHE_HOME={directory}/cache", BOBBIN, "record", "-F", FREQUENCY]
            run_workload(workload, directory, [*prefix, "--spool", spool, "--"])
            for socket_path in filter(Path.is_socket, directory.iterdir()):
                socket_path.unlink()
        summary = inspect(spool)
    return 1 - sum(summary["truncated"].values()) / summary["samples"]


def measure_peer(name, start_peer):
    """Returns the fraction of complete stacks among the samples that the peer exports, or None."""
    with prepare_workload(name) as (workload, directory), open(directory / "log", "w") as log:
        with Collector(directory) as collector:
            with start_peer(directory, collector, FREQUENCY, log) as processes:
                time.sleep(profilers.LOADING_S)
                harness_pids = set(list_process_tree(os.getpid()))
                run_workload(workload, directory)
            harness_pids |= {process.pid for process in processes}
        counts = collections.Counter()
        for request in collector.requests():
            for resource, stack, times in profilers.iterate_stacks(request):
                if resource.get("process.pid") not in harness_pids:
                    counts[bool(stack) and "abort-marker" not in stack] += len(times)
    return counts[True] / counts.total() if counts else None


def report_complete_stacks(options):
    start_peer = options.peer and profilers.make_peer_starter(options.peer)
    rows, fractions = [], []
    for name in options.names or PROGRAMS:
        sample_count, truncated = measure_bobbin(name, options.verbose)
        fractions.append(1 - sum(truncated.values()) / sample_count)
        complete = f"{fractions[-1]:.1%}" + " (missed)" * (fractions[-1] < TARGET)
        reasons = ", ".join(
            f"{reason} {count / sample_count:.1%}"
            for reason, count in collections.Counter(truncated).most_common()
        )
        rows.append([name, PROGRAMS[name].category, sample_count, complete, reasons])
        if options.cached:
            rows[-1].append(f"{measure_cached(name):.1%}")
        if start_peer:
            fraction = measure_peer(name, start_peer)
            rows[-1].append("no samples" if fraction is None else f"{fraction:.1%}")
    header = ["Program", "Kind", "Samples", f"Complete ({TARGET:.0%})", "Truncated"]
    header += ["With the cache"] * options.cached + ["Peer"] * bool(start_peer)
    print_table("Complete stacks", header, rows)
    print(f"\nMedian: {statistics.median(fractions):.1%} (target {MEDIAN_TARGET:.1%})")


# ---- Comparison with gdb


def list_running_threads(pid):
    tids = []
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[0] == "R":
                tids.append(int(stat.parent.name))
    return tids


def interrupt_repeatedly(gdb, root_pid):
    """Attaches `gdb` to the first busy process, and signals its threads while they run."""

    def find_busy_process():
        pids = list_workload_processes(root_pid)
        return next((p for p in pids if get_process_cpu_seconds(p) > GDB_ATTACH_CPU_S), None)

    pid = wait_until(find_busy_process, "a busy process", interval=0.005)
    print(pid, file=gdb.stdin, flush=True)
    tgkill, signal_count, last_cpu_s = ctypes.CDLL(None).tgkill, 0, 0
    while gdb.poll() is None:
        time.sleep(0.001)
        cpu_s = get_process_cpu_seconds(pid)
        if cpu_s > last_cpu_s + GDB_INTERVAL_CPU_S and (tids := list_running_threads(pid)):
            tgkill(pid, tids[signal_count % len(tids)], signal.SIGURG)
            signal_count, last_cpu_s = signal_count + 1, cpu_s


def record_with_gdb(workload, directory):
    """Returns gdb's backtraces, and Bobbin's samples of signal deliveries."""
    output, command = directory / "gdb_output", get_gdb_command(directory, GDB_SCRIPT)
    prefix = get_record_prefix(directory, "--probe", "tracepoint:signal_deliver")
    with (
        open(output, "w") as stdout,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=stdout, text=True
        ) as gdb,
    ):
        wait_until(lambda: "ready" in output.read_text(), "gdb to start")

        def start_interrupting(pid):
            threading.Thread(target=interrupt_repeatedly, args=(gdb, pid), daemon=True).start()

        run_workload(workload, directory, prefix, start_interrupting)
    samples = read_samples(directory / "spool", "--kind", "probe", "--no-inlines")
    return parse_backtraces(output.read_text()), samples


def classify_backtrace(backtrace, stacks):
    """`stacks` has Bobbin's (frames, is_complete) for the same instruction."""
    if not stacks:
        return "Not sampled"
    # A leaf in a system call is reported at the last byte of that instruction.
    if any(complete and frames[1:] == backtrace[1:] for frames, complete in stacks):
        return "Equal"
    if None in backtrace:
        return "gdb failed"
    is_marked = any(
        not complete and frames[1:] == backtrace[1 : len(frames)] for frames, complete in stacks
    )
    return "Marked" if is_marked else "Different"


def compare_with_gdb(name):
    """Returns the number of gdb's backtraces in each class."""
    with prepare_workload(name) as (workload, directory):
        backtraces, samples = record_with_gdb(workload, directory)
    stacks_by_leaf = collections.defaultdict(list)
    for sample in samples:
        if frames := [(f["object"], f["address"]) for f in get_physical_frames(sample)]:
            path, address = frames[0]
            for leaf in (path, address), (path, (address or 0) + 1):
                stacks_by_leaf[leaf].append((frames, is_complete(sample)))

    counts = collections.Counter()
    for backtrace in backtraces:
        stacks = stacks_by_leaf[backtrace[0]]
        result = classify_backtrace(backtrace, stacks) if backtrace[0] else "gdb failed"
        counts[result] += 1
        if result == "Different":
            for label, frames in [("gdb", backtrace), *(("Bobbin", s) for s, _ in stacks[:3])]:
                print(f"  {label}:", *(format_frame(*f) for f in frames[:20]), file=sys.stderr)
    return counts


def report_gdb_comparison(options):
    names = options.names or [name for name, program in PROGRAMS.items() if program.is_native]
    classes = ["Equal", "Different", "Marked", "gdb failed", "Not sampled"]
    results = {name: compare_with_gdb(name) for name in names}
    rows = [[name, *(counts[key] for key in classes)] for name, counts in results.items()]
    print_table("Stopped states, compared with gdb", ["Program", *classes], rows)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--gdb", action="store_true", help="compare stopped states with gdb")
    parser.add_argument("--cached", action="store_true", help="also record with a filled cache")
    profilers.add_peer_option(parser)
    parser.add_argument("--verbose", action="store_true", help="show where stacks are truncated")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no program {', '.join(unknown)}; choose from {', '.join(PROGRAMS)}")
    return options


if __name__ == "__main__":
    options = parse_options()
    enter_pid_namespace()  # the peer samples all that it can see
    os.environ.pop("SUDO_UID", None)
    (report_gdb_comparison if options.gdb else report_complete_stacks)(options)
