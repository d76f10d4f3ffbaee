"""The overhead of a running profiler: its BPF run time, CPU time and memory."""

import contextlib
import ctypes
import functools
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from support.base import require_program, run

MAPS_OF_MAPS = ("12", "13")  # of enum bpf_map_type


@functools.cache
def _libbpf():
    return ctypes.CDLL("libbpf.so.1")


@contextlib.contextmanager
def enable_bpf_stats():
    """Enables BPF run-time statistics while the context is active."""
    fd = _libbpf().bpf_enable_stats(0)
    assert fd >= 0, "cannot enable BPF statistics"
    try:
        yield
    finally:
        os.close(fd)


def list_process_tree(pid):
    """Returns the PIDs of the process and its descendants."""
    result = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                result += list_process_tree(int(child))
    return result


def get_cpu_seconds(pid):
    """Returns the CPU time of all its threads, including exited ones, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) makes it


def get_reaped_cpu_seconds(pid):
    """Returns the CPU time of its reaped children, with clock-tick resolution."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def _read_fields(fdinfo):
    return dict(re.findall(r"(\w+):\s*(\S+)", Path(fdinfo).read_text()))


@contextlib.contextmanager
def _open_map(map_id):
    fd = _libbpf().bpf_map_get_fd_by_id(map_id)
    if fd < 0:
        raise FileNotFoundError
    try:
        yield fd
    finally:
        os.close(fd)


def _inner_maps(outer):
    """Yields the fdinfo of each inner map, whose descriptor the owner may have closed."""
    key, inner_id = ctypes.create_string_buffer(int(outer["key_size"])), ctypes.c_int()
    with _open_map(int(outer["map_id"])) as fd:
        previous = None
        while _libbpf().bpf_map_get_next_key(fd, previous, key) == 0:
            previous = key.raw
            if _libbpf().bpf_map_lookup_elem(fd, key, ctypes.byref(inner_id)) == 0:
                with contextlib.suppress(OSError), _open_map(inner_id.value) as inner:
                    yield _read_fields(f"/proc/self/fdinfo/{inner}")


def list_bpf_objects(pid):
    """The fields of /proc/PID/fdinfo for each BPF map and program of it and its descendants."""
    result = []
    for member in list_process_tree(pid):
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{member}/fdinfo").iterdir():
                with contextlib.suppress(OSError):
                    result.append(_read_fields(path))
    result = {(f.get("map_id"), f.get("prog_id")): f for f in result if "memlock" in f}
    for outer in [f for f in result.values() if f.get("map_type") in MAPS_OF_MAPS]:
        with contextlib.suppress(OSError):
            result |= {(inner["map_id"], None): inner for inner in _inner_maps(outer)}
    return list(result.values())


def _is_privileged(pid):
    return int(_read_fields(f"/proc/{pid}/status")["CapPrm"], 16) != 0


def get_bpf_bytes(pid):
    return sum(int(fields["memlock"]) for fields in list_bpf_objects(pid))


def count_open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def get_process_pss(pid):
    """Returns the process's PSS in bytes, excluding mapped BPF maps."""
    total = 0
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text()):
        size = re.search(r"^Pss: +(\d+)", mapping, re.MULTILINE)
        if size and "bpf-map" not in mapping.partition("\n")[0]:
            total += 1024 * int(size[1])
    return total


def evict_mapped_files(pid):
    """Evicts the files that a process tree executes from the page cache, except mapped pages."""
    paths = set()
    for member in list_process_tree(pid):
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{member}/maps").read_text()
            paths.update(re.findall(r"^\S+ r-xp [^/\n]*(/.*)$", maps, re.MULTILINE))
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def count_bytes_read_from_storage(pid):
    """Includes its descendants, and those that they have reaped."""
    total = 0
    for member in list_process_tree(pid):
        with contextlib.suppress(OSError):
            total += int(_read_fields(f"/proc/{member}/io")["read_bytes"])
    return total


def list_unlinked_files(pid):
    """Returns the paths in /proc of the process's open temporary files."""
    paths = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if path.is_file() and not path.stat().st_nlink:
                paths.append(path)
    return paths


def count_resident_bytes(paths):
    """Returns how much of the files is in the page cache. A deleted file counts as 0."""
    if not paths:
        return 0
    options = "--bytes", "--noheadings", "--output", "RES"
    output = run(require_program("fincore"), *options, *paths, status=None).stdout
    return sum(map(int, output.split()))


@dataclass
class Usage:
    timer_ns: int  # in perf_event programs
    timer_runs: int
    bpf_ns: int  # in every program
    privileged_cpu_s: float  # including helper processes that hold capabilities
    helpers_cpu_s: float
    process_bytes: int  # helpers included
    bpf_bytes: int

    def since(self, earlier):
        """Returns the times elapsed since `earlier`, with the current sizes."""
        times = {k: v - getattr(earlier, k) for k, v in vars(self).items() if "bytes" not in k}
        return Usage(**times, process_bytes=self.process_bytes, bpf_bytes=self.bpf_bytes)


def get_usage(pid):
    """Returns the usage of a profiler and its descendants, which must not include its workload."""
    objects = list_bpf_objects(pid)
    timers = [fields for fields in objects if fields.get("prog_type") == "7"]
    privileged_cpu_s, helpers_cpu_s, process_bytes = 0, 0, 0
    for member in list_process_tree(pid):
        with contextlib.suppress(OSError):
            is_privileged = member == pid or _is_privileged(member)
            privileged_cpu_s += get_cpu_seconds(member) if is_privileged else 0
            helpers_cpu_s += get_reaped_cpu_seconds(member) + (
                0 if is_privileged else get_cpu_seconds(member)
            )
            process_bytes += get_process_pss(member)
    return Usage(
        timer_ns=sum(int(fields["run_time_ns"]) for fields in timers),
        timer_runs=sum(int(fields["run_cnt"]) for fields in timers),
        bpf_ns=sum(int(fields.get("run_time_ns", 0)) for fields in objects),
        privileged_cpu_s=privileged_cpu_s,
        helpers_cpu_s=helpers_cpu_s,
        process_bytes=process_bytes,
        bpf_bytes=get_bpf_bytes(pid),
    )
