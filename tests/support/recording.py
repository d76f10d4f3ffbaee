"""Recording programs, and reading a spool back through `bobbin report` and `inspect`."""

import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import uuid
from pathlib import Path

from support.base import BOBBIN, bobbin, require_root, run, skip_or_fail


def record(spool, *command, frequency=999, options=(), **kwargs):
    require_root()
    return bobbin(
        "record", "--spool", spool, "--frequency", frequency, *options, "--", *command, **kwargs
    )


def record_off_cpu(spool, process):
    """Records `process` for 1.2 s with its files preloaded, and returns the off-CPU samples."""
    require_root()
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    preloads = [f"--preload={path}" for path in set(re.findall(r" r-xp .* (/.*)", maps))]
    options = ["--off-cpu", "--pid", process.pid, "--duration", "1.2s", *preloads]
    bobbin("record", "--spool", spool, *options)
    return [sample for sample in read_samples(spool) if sample["kind"] == "off_cpu"]


def page_out(pid, pattern):
    """Pages out the mappings whose lines in /proc/PID/maps match `pattern`."""
    require_root()
    process_madvise, madv_pageout = 440, 21
    pidfd = os.pidfd_open(pid)
    maps = Path(f"/proc/{pid}/maps").read_text()
    for match in re.finditer(rf"^(\w+)-(\w+) {pattern}", maps, re.MULTILINE):
        start, end = int(match[1], 16), int(match[2], 16)
        extent = (ctypes.c_size_t * 2)(start, end - start)
        assert ctypes.CDLL(None).syscall(process_madvise, pidfd, extent, 1, madv_pageout, 0) > 0
    os.close(pidfd)


def read_samples(*inputs_and_options, **kwargs):
    """Returns the parsed lines of `report --format json`."""
    output = bobbin("report", *inputs_and_options, "--format", "json", **kwargs).stdout
    return [json.loads(line) for line in output.split("\n") if line]


def inspect(*inputs):
    return json.loads(bobbin("inspect", *inputs, "--json").stdout)


def get_function_names(sample):
    """Returns the sample's user-space function names, leaf first."""
    return [frame["function"] for frame in sample["frames"] if frame["type"] != "kernel"]


def has_functions_in_order(sample, *expected):
    return [name for name in get_function_names(sample) if name in expected] == list(expected)


def count_samples(samples, where=lambda sample: True):
    return sum(sample["count"] for sample in samples if where(sample))


def sum_seconds(samples, where=lambda sample: True):
    return sum(sample["nanoseconds"] for sample in samples if where(sample)) / 1e9


def get_fraction(samples, where):
    assert samples, "no samples"
    return count_samples(samples, where) / count_samples(samples)


def get_physical_frames(sample):
    """Returns the user-space frames that are not inlined, leaf first."""
    return [f for f in sample["frames"] if f["type"] != "kernel" and not f["inlined"]]


def has_call_chain(sample, *functions):
    """Returns whether `functions` are adjacent physical frames of the stack, leaf first."""
    stack = [frame["function"] for frame in get_physical_frames(sample)]
    return any(tuple(stack[i : i + len(functions)]) == functions for i in range(len(stack)))


def is_complete(sample):
    return sample["truncated"] is None


@contextlib.contextmanager
def run_in_background(*argv, **kwargs):
    """Yields a child process, and kills its process group afterwards."""
    with subprocess.Popen(
        [str(arg) for arg in argv],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **kwargs,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def run_recorder(spool, *options, **kwargs):
    """Runs `bobbin record` in the background, and yields it once it is sampling."""
    require_root()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        address = f"bobbin-test-{uuid.uuid4()}"
        listener.bind(f"\0{address}")
        listener.settimeout(120)
        env = {**os.environ, "NOTIFY_SOCKET": f"@{address}"}
        argv = [BOBBIN, "record", "--spool", spool, *options]
        with run_in_background(*argv, env=env, **kwargs) as recorder:
            assert listener.recv(100) == b"READY=1"
            yield recorder


@contextlib.contextmanager
def create_cgroups():
    """Yields a new cgroup v2 directory and its two children."""
    require_root()
    mounts = run("findmnt", "-n", "-t", "cgroup2", "-o", "TARGET", status=None).stdout.split()
    top = (
        Path(mounts[0] if mounts else skip_or_fail("needs cgroup v2"))
        / f"bobbin-test-{os.getpid()}"
    )
    groups = [top, top / "inside", top / "excluded"]
    for group in groups:
        group.mkdir()
    try:
        yield groups
    finally:
        for group in reversed(groups):
            group.rmdir()
