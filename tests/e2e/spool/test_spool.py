"""The recorder's spool: permissions, crash recovery and full disks."""

import ctypes
import errno
import os
import random
import re
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import segments as sg
from support.base import BOBBIN, NOBODY, ROOT, bobbin, compile_workload, require_root, run
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    inspect,
    read_samples,
    record,
)
from support.wait import wait_until

SAMPLE = ROOT / "tests" / "samples" / "format-1"
UNRELATED_UID = 61001


@contextmanager
def run_until_exit(*argv, **kwargs):
    with subprocess.Popen(list(map(str, argv)), **kwargs) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    require_root()
    path = tmp_path_factory.mktemp("shop") / "shop"
    return compile_workload(path, "tiny_shop.c", "-g", "-static", "-nostdlib")


@pytest.fixture
def shop(program):
    with run_until_exit(program) as process:
        yield process.pid


def recorder(spool, pid, *options, **kwargs):
    return run_until_exit(
        BOBBIN, "record", "--spool", spool, "--pid", pid, "-F999", *options, **kwargs
    )


def stop(process, status=0):
    process.terminate()
    assert process.wait(120) == status


def count_spooled_samples(spool):
    with suppress(FileNotFoundError):
        return sum(len(segment.samples) for segment in sg.read_spool(spool))
    return 0


def read_counter(path, name):
    """The sum of the lines that start with `name`."""
    text = path.read_text() if path.exists() else ""
    return sum(map(int, re.findall(rf"^bobbin_recorder_{name}\S* (\d+)$", text, re.M)))


def count_accounted_samples(spool):
    summary = inspect(spool)
    assert summary["damaged_bytes"] == 0
    return summary["samples"] + sum(summary["lost"].values())


def deny_io_uring():
    """As container runtimes do."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
    call = seccomp.seccomp_syscall_resolve_name(b"io_uring_setup")
    assert seccomp.seccomp_rule_add(rules, 0x50000 | errno.EPERM, call, 0) == 0
    assert seccomp.seccomp_load(rules) == 0


@pytest.mark.parametrize("before_start", [None, deny_io_uring])
def test_with_and_without_io_uring(tmp_path, shop, before_start):
    with recorder(tmp_path, shop, preexec_fn=before_start) as process:
        wait_until(lambda: count_spooled_samples(tmp_path) > 100, "100 samples", interval=0.05)
        assert inspect(tmp_path)["recording"]
        if before_start:
            assert "[io_uring]" not in run("ls", "-l", f"/proc/{process.pid}/fd").stdout
        second = bobbin("record", "--spool", tmp_path, "--pid", shop, status=1)
        assert "another recorder" in second.stderr
        stop(process)

    summary = inspect(tmp_path, "--check")
    assert not summary["recording"] and not summary["folders"]["open"]["segments"]
    written = read_counter(tmp_path / "recorder.prom", "samples_total")
    assert summary["samples"] == count_spooled_samples(tmp_path) == written
    assert (
        get_fraction(read_samples(tmp_path), lambda sample: "serve" in get_function_names(sample))
        > 0.9
    )


def kill_repeatedly(spool, pid, seeds):
    """Returns the interval between each kill and the last surviving sample, in seconds."""
    gaps = []
    for seed in seeds:
        rng = random.Random(seed)
        at_start = count_spooled_samples(spool)
        with recorder(spool, pid, stderr=subprocess.DEVNULL) as process:
            if seed % 2:  # even seeds kill during start-up and recovery
                wait_until(
                    lambda at_start=at_start: count_spooled_samples(spool) > at_start,
                    "a new block",
                    interval=0.05,
                )
            time.sleep(rng.uniform(0, 1 if seed % 2 else 0.5))
            seen = count_spooled_samples(spool)
            assert process.poll() is None
            killed_ns = time.time_ns()

        surviving_times = [
            sample.time_ns for segment in sg.read_spool(spool) for sample in segment.samples
        ]
        assert len(surviving_times) >= max(seen, at_start) and len(set(surviving_times)) == len(
            surviving_times
        )
        if seed % 2:
            gaps.append((killed_ns - max(surviving_times)) / 1e9)

    summary = inspect(spool)
    assert summary["samples"] == count_spooled_samples(spool) == count_samples(read_samples(spool))
    assert summary["folders"]["open"]["segments"] <= 1
    assert all(file["bundle"] != "missing" for file in summary["files"])
    return gaps


@pytest.mark.parametrize("points", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_killed_recorder_loses_only_its_last_second(tmp_path, shop, points):
    runs = [range(first, min(first + 10, points)) for first in range(0, points, 10)]
    with ThreadPoolExecutor(5) as pool:
        gaps = pool.map(lambda seeds: kill_repeatedly(tmp_path / str(seeds[0]), shop, seeds), runs)
        gaps = sum(gaps, [])

    # On a busy machine the recorder or the workload is occasionally descheduled.
    assert statistics.median(gaps) < 1.2


def test_killed_recorder_leaves_symbols(tmp_path, shop):
    with recorder(tmp_path, shop):
        wait_until(
            lambda: count_spooled_samples(tmp_path) and list(tmp_path.glob("objects/" + "?" * 32)),
            "samples and a bundle",
        )
        wait_until(
            lambda: any("serve" in get_function_names(sample) for sample in read_samples(tmp_path)),
            "a symbolized sample",
        )
    assert not inspect(tmp_path)["recording"]
    assert (
        get_fraction(read_samples(tmp_path), lambda sample: "serve" in get_function_names(sample))
        > 0.9
    )


@pytest.fixture
def small_disk():
    """A tmpfs of 4 MiB that is mounted only in another process's namespace."""
    require_root()
    script = "mount -t tmpfs -o size=4M none /mnt && echo && exec sleep 600"
    with run_until_exit("unshare", "-m", "sh", "-c", script, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/root/mnt")


def fill_disk(path, free_bytes=0):
    path.write_bytes(bytes(shutil.disk_usage(path.parent).free - free_bytes))


@pytest.mark.parametrize("recovers", [True, False])
def test_full_disk(small_disk, tmp_path, shop, recovers):
    spool, metrics, log = small_disk / "spool", tmp_path / "metrics.prom", tmp_path / "log"
    with (
        log.open("w") as errors,
        recorder(spool, shop, "--metrics-file", metrics, stderr=errors) as process,
    ):
        wait_until(lambda: count_spooled_samples(spool), "the first block")
        with suppress(OSError):  # the recorder may take a page meanwhile
            fill_disk(small_disk / "filler")
        wait_until(lambda: "no space" in log.read_text(), "the disk-full warning")
        if recovers:
            count_before = count_spooled_samples(spool)
            (small_disk / "filler").unlink()
            wait_until(lambda: count_spooled_samples(spool) > count_before, "recording to resume")
        stop(process, 0 if recovers else 1)

    summary = inspect(spool)
    assert summary["samples"] and summary["lost"]["disk_full"]
    assert count_accounted_samples(spool) == read_counter(metrics, "samples_total") + read_counter(
        metrics, "lost_samples"
    )
    assert metrics.stat().st_mode & 0o777 == 0o644


def test_minimum_free_space_is_preserved(small_disk, shop):
    spool, floor = small_disk / "spool", (4 << 20) // 20
    bobbin("record", "--spool", spool, "--pid", shop, "--duration", "100ms")
    before = count_accounted_samples(spool)
    old = [sg.Segment(i, [sg.Sample(sg.START_NS, ())] * 5) for i in range(1, 41)]
    sg.write_spool(spool, old)
    fill_disk(small_disk / "filler", free_bytes=floor - 16384)

    bobbin("record", "--spool", spool, "--pid", shop, "--duration", "300ms")
    assert shutil.disk_usage(small_disk).free >= floor
    assert inspect(spool)["lost"]["evicted"] and (spool / "ready" / old[-1].name).exists()
    assert count_accounted_samples(spool) == before + 200 + read_counter(
        spool / "recorder.prom", "samples_total"
    )


def succeeds_as(uid, groups, *argv):
    return run(*argv, status=None, user=uid, group=uid, extra_groups=groups).returncode == 0


@pytest.mark.parametrize("umask", [0, 0o077])
def test_group_can_read_all_and_change_only_the_queue(public_path, shop, umask):
    spool = public_path / "spool"
    options = "--pid", shop, "--duration", "500ms", "-F999", "--group", NOBODY
    bobbin("record", "--spool", spool, *options, umask=umask)
    all_entries = [spool, *spool.rglob("*")]
    assert all(not p.stat().st_mode & 0o007 and p.stat().st_gid == NOBODY for p in all_entries)
    assert not succeeds_as(UNRELATED_UID, [], "ls", spool)

    segment, bundle = next(spool.glob("ready/*")), next(spool.glob("objects/*"))
    assert succeeds_as(UNRELATED_UID, [NOBODY], "cat", *filter(Path.is_file, all_entries))
    for path in spool / "x", spool / "open/x", spool / "objects/x", segment, bundle:
        assert not succeeds_as(UNRELATED_UID, [NOBODY], "truncate", "-s0", path)
    assert not succeeds_as(UNRELATED_UID, [NOBODY], "rm", "-f", bundle)
    assert not succeeds_as(UNRELATED_UID, [NOBODY], "mv", spool / "ready", spool / "sent")
    assert succeeds_as(UNRELATED_UID, [NOBODY], "mv", segment, spool / "sent")
    assert succeeds_as(
        UNRELATED_UID, [NOBODY], "mv", spool / "sent" / segment.name, spool / "rejected"
    )
    assert succeeds_as(UNRELATED_UID, [NOBODY], "rm", "-f", spool / "rejected" / segment.name)


def test_user_option_sets_ownership_and_group_change_is_rejected(public_path):
    spool = public_path / "new" / "spool"
    record(spool, "true", options=["--user", "nobody"], umask=0)
    assert all(p.stat().st_uid == NOBODY for p in (public_path / "new").rglob("*"))
    assert not succeeds_as(UNRELATED_UID, [0, NOBODY], "ls", spool)
    record(spool, "true", options=["--user", "nobody"])
    assert inspect(spool)["segments"] == 2
    assert "chown -R" in record(spool, "true", status=1).stderr
    regrouped = ["--user", "nobody", "--group", "daemon"]
    assert "chgrp -R" in record(spool, "true", options=regrouped, status=1).stderr


def test_non_spool_directory_is_not_modified(tmp_path):
    (tmp_path / "thesis.tex").touch()
    tmp_path.chmod(0o755)
    assert "not empty" in record(tmp_path, "true", status=1).stderr
    assert os.listdir(tmp_path) == ["thesis.tex"] and tmp_path.stat().st_mode & 0o777 == 0o755


def test_symlinked_subdirectory_is_not_followed(tmp_path):
    for directory in "spool", "elsewhere":
        (tmp_path / directory).mkdir()
    (tmp_path / "spool" / "ready").symlink_to("../elsewhere")
    record(tmp_path / "spool", "true", status=1)
    assert not os.listdir(tmp_path / "elsewhere")


@pytest.mark.parametrize("name", ["spool", "spool.pack"])
def test_format_1_stays_readable(name):
    """Release 0.1.0 recorded tiny_shop.c twice, and was killed the second time.

    Only the host's and the process's identities were replaced. Never regenerate these files.
    """
    summary = inspect(SAMPLE / name, "--check")
    written = [sample for s in sg.read_spool(SAMPLE / "spool") for sample in s.samples]
    assert summary["samples"] == len(written) and summary["hosts"] == ["example"]
    assert summary["folders"]["open"]["segments"] == 1
    folded = bobbin("report", SAMPLE / name, "--format", "folded").stdout
    assert sorted(folded.splitlines()) == (SAMPLE / "expected.folded").read_text().splitlines()
