"""The recorder and the uploader left running: `./dev bench soak [MINUTES]`.

The workload is light: idle processes, short ones, and a program never seen before each second.
Bundles stay until the spool's budget is reached, so the budget is small enough to be reached early.
The default duration is only a smoke test; a meaningful run takes 30 minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

from support import workloads
from support.base import compile_workload, run
from support.measure import print_table
from support.receivers import Collector
from support.recording import inspect, run_in_background
from support.services import enter_pid_namespace, recorder_and_uploader
from support.uploading import read_metrics
from support.usage import count_open_files, get_usage

MIB = 1 << 20
READINGS = 30
COLUMNS = ["Minute", "Maps, MiB", "Recorder, MiB", "Uploader, MiB"]
COLUMNS += ["Recorder's descriptors", "Uploader's descriptors", "Spool, MiB", "Cache, MiB"]


def disk_mib(path):
    return int((run("du", "-sk", path, status=None).stdout or "0").split()[0]) / 1024


def read_usage(directory, processes):
    recorder, uploader = (get_usage(process.pid) for process in processes)
    sizes = recorder.bpf_bytes, recorder.process_bytes, uploader.process_bytes
    descriptors = [count_open_files(process.pid) for process in processes]
    disk = disk_mib(directory / "spool"), disk_mib(directory / "bobbin")
    return [*(size / MIB for size in sizes), *descriptors, *disk]


def work(directory, program, seconds):
    for _ in range(round(seconds)):
        fresh = workloads.copy_with_unique_content(program, directory / "fresh")
        run("sh", "-c", f"ls -l /usr | sort | gzip; {fresh} 30", text=False)
        fresh.unlink()
        time.sleep(0.95)


def soak(directory, minutes):
    program = compile_workload(directory / "deep", "deep.c")
    rows, start = [], time.monotonic()
    with Collector(directory) as collector, run_in_background(*workloads.idle(directory, copies=1)):
        options = collector.options(), ["--max-size", "16M", "--symbols", "names"]
        with recorder_and_uploader(directory, 19, *options) as (recorder, uploader):
            print_table(f"A soak of {minutes:g} minutes at 19 Hz", COLUMNS, [])
            while time.monotonic() - start < 60 * minutes:
                work(directory, program, max(10, 60 * minutes / READINGS))
                rows.append(read_usage(directory, (recorder, uploader)))
                figures = [(time.monotonic() - start) / 60, *rows[-1]]
                print("| " + " | ".join(f"{round(f, 1):g}" for f in figures) + " |", flush=True)
            recorder.terminate()
            assert recorder.wait() == 0
            while inspect(directory / "spool")["segments"]:
                assert uploader.poll() is None
                time.sleep(0.5)
        received = sum(sample.count for sample in collector.samples())

    third = max(1, len(rows) // 3)
    columns = zip(COLUMNS[1:], zip(*rows, strict=True), strict=True)
    peaks = [
        [n, f"{max(c[-2 * third : -third]):.1f}", f"{max(c[-third:]):.1f}"] for n, c in columns
    ]
    print_table("Peaks", ["", "Middle third", "Last third"], peaks)
    counters = read_metrics(directory / "spool", "recorder")
    recorded = counters["bobbin_recorder_samples_total"]
    lost = {name: value for name, value in counters.items() if "lost" in name and value}
    print(f"\nSamples: {recorded} recorded, {received} received. Lost: {lost or 'none'}.")
    assert recorded == received


if __name__ == "__main__":
    enter_pid_namespace()
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), max(0.5, float(sys.argv[1]) if sys.argv[1:] else 0))
