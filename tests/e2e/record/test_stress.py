"""Under stress the recorder's memory stays bounded, and it accounts for every sample."""

import contextlib
import os
import platform
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import workloads
from support.base import BOBBIN, WORKLOADS, compile_workload, require_program, require_root, run
from support.receivers import Mock
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    has_call_chain,
    inspect,
    is_complete,
    read_samples,
    record,
    run_in_background,
)
from support.stats import assert_total_near
from support.symbols import find_large_binary
from support.uploading import run_upload_service
from support.usage import count_open_files, get_bpf_bytes, get_process_pss
from support.wait import wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def stress(directory):
    return compile_workload(directory / "stress", "stress.c")


@pytest.fixture(scope="module")
def lifecycle(directory):
    return compile_workload(directory / "lifecycle", "process_lifecycle.c")


@dataclass
class StressResult:
    samples: list
    summary: dict
    bytes_read: int  # by the recorder


@pytest.fixture
def record_under_stress(lifecycle, tmp_path):
    """Records a command, and checks the recorder's peak memory and its sample accounting."""
    require_root()

    def record_and_check(*command, hz=999, max_memory_mib=32):
        spool, heap, maps, io = tmp_path / "spool", 0, 0, None
        options = ["--spool", spool, "-F", hz, "--max-memory", f"{max_memory_mib}M"]
        options += ["--symbols", "names"]
        with run_in_background(
            BOBBIN, "record", *options, "--", lifecycle, "repeat", 1, *command
        ) as recorder:
            while recorder.poll() is None:
                with contextlib.suppress(OSError):
                    io = Path(f"/proc/{recorder.pid}/io").read_text()
                    maps = max(maps, get_bpf_bytes(recorder.pid))
                    if (spool / "recorder.prom").exists():  # BPF loading has finished
                        heap = max(heap, get_process_pss(recorder.pid))
                time.sleep(0.1)
            assert recorder.returncode == 0
            used_s = int(recorder.stdout.read().split()[-1]) / 1e6
        assert 0 < maps <= max_memory_mib * MIB and heap < 32 * MIB
        summary = inspect(spool)
        accounted = summary["samples"] + sum(summary["lost"].values())
        assert_total_near(accounted, used_s * hz, accounted, limit=0.2, bias=0.15)
        return StressResult(read_samples(spool), summary, int(io.split()[1]))

    return record_and_check


def test_5000_hz_on_all_cpus(record_under_stress, tmp_path):
    deep = compile_workload(tmp_path / "deep", "deep.c")
    samples = record_under_stress(
        *workloads.make_parallel_command([f"{deep} 1000"] * os.cpu_count()), hz=5000
    ).samples
    assert get_fraction(samples, lambda s: has_call_chain(s, "level_26", "level_27", "main")) > 0.8


def test_10000_threads(record_under_stress, stress):
    result = record_under_stress(stress, "threads", 10_000, hz=1999)
    assert get_fraction(result.samples, is_complete) > 0.95
    assert get_fraction(result.samples, lambda s: "worker" in get_function_names(s)) > 0.3
    assert "no_memory" not in result.summary["lost"]


def test_maximum_exec_rate(record_under_stress, stress, tmp_path):
    """A static program starts some thousands of times a second on each idle CPU."""
    program = compile_workload(tmp_path / "short_lived", "spinner.c", "-static")
    result = record_under_stress(
        *workloads.make_parallel_command([f"{stress} execs 3000 {program} 0"] * 2)
    )
    assert len({sample["pid"] for sample in result.samples}) > 300
    assert get_fraction(result.samples, is_complete) > 0.9
    assert "child_unmarked" not in result.summary["incidents"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the generated code is x86-64's")
def test_60000_mappings_of_generated_code(record_under_stress, stress):
    result = record_under_stress(stress, "mappings", 60_000)
    generated = [s for s in result.samples if s["frames"][0]["object"] == "[anonymous]"]
    assert count_samples(generated) > 100
    assert result.bytes_read < 32 * MIB  # one read of its /proc/PID/maps is 3 MiB
    assert get_fraction(result.samples, is_complete) > 0.95
    assert get_fraction(result.samples, lambda s: has_call_chain(s, "mappings", "main")) > 0.1


def test_a_loop_of_dlopen_and_dlclose(record_under_stress, stress, tmp_path):
    libraries = [
        compile_workload(
            tmp_path / f"{n}.so", "stress.c", "-shared", "-fPIC", f"-DPLUGIN=plugin_{n}"
        )
        for n in range(2)
    ]
    samples = record_under_stress(stress, "libraries", 4000, *libraries).samples
    for n in range(2):
        inside = [s for s in samples if f"plugin_{n}" in get_function_names(s) and is_complete(s)]
        assert count_samples(inside) > 50
        assert all(has_call_chain(sample, f"plugin_{n}", f"visit_{n}") for sample in inside)
    assert get_fraction(samples, is_complete) > 0.8


@pytest.mark.slow
def test_large_programs_together_under_a_small_budget(record_under_stress, tmp_path):
    (tmp_path / "Spin.java").write_text(
        "class Spin { public static void main(String[] a) { System.out.println(a.length); } }"
    )
    commands = [
        [require_program("clang++-19"), "-c", WORKLOADS / "templates.cc", "-o", tmp_path / "out.o"],
        [
            require_program("rustc"),
            "-O",
            WORKLOADS / "symbols" / "tally.rs",
            "-o",
            tmp_path / "tally",
        ],
        [require_program("node"), "-e", "for (let i = 0; i < 1e6; i++) JSON.stringify({i})"],
        [require_program("java"), tmp_path / "Spin.java"],
    ]
    scripts = [workloads.join_shell_words(argv) + " >/dev/null" for argv in commands]
    result = record_under_stress(
        *workloads.make_parallel_command(scripts), hz=199, max_memory_mib=8
    )
    assert {"rustc", "node", "java"} < {sample["process"] for sample in result.samples}
    truncated_count = count_samples(
        result.samples, lambda sample: sample["truncated"] == "table_budget"
    )
    assert result.summary["truncated"]["table_budget"] == truncated_count > 0
    assert get_fraction(result.samples, is_complete) > 0


def test_service_caches_decompressed_debug_data_on_disk(stress, tmp_path):
    """Caching it in memory would dominate the uploader's RSS, and decompressing it its CPU time."""
    find_large_binary("glibc")
    spool, scratch = tmp_path / "spool", tmp_path / "scratch"
    scratch.mkdir()
    record(spool, stress, "threads", 500)
    env = {**os.environ, "TMPDIR": str(scratch)}
    with Mock() as receiver, run_upload_service(spool, *receiver.options(), env=env) as uploader:
        wait_until(lambda: not any((spool / "ready").iterdir()), "the spool to drain")
        open_scratch_files = run(
            "find", f"/proc/{uploader.pid}/fd", "-lname", f"{scratch}/*", status=None
        )
        assert open_scratch_files.stdout
    lines = {line for s in receiver.samples() for location in s.stack for line in location.lines}
    assert any(name == "start_thread" and number for name, _, number in lines)


class Shell:
    """A shell that is being recorded."""

    def __init__(self, recorder):
        self.recorder = recorder
        self.run("true")

    def run(self, script):
        print(f"{script}\necho done", file=self.recorder.stdin, flush=True)
        assert self.recorder.stdout.readline() == "done\n"


@contextlib.contextmanager
def record_shell(spool):
    require_root()
    command = [BOBBIN, "record", "--spool", spool, "-F", 499, "--symbols", "names", "--", "sh"]
    with run_in_background(*command, stdin=subprocess.PIPE) as recorder:
        yield Shell(recorder)
        recorder.stdin.close()
        assert recorder.wait() == 0


def compile_with_large_table(path, name, functions):
    """The spinner, with functions that are never called."""
    body = ".cfi_startproc; nop; .cfi_adjust_cfa_offset 16; nop; .cfi_endproc\n"
    filler = path.with_suffix(".s")
    filler.write_text(".text\n" + body * functions)
    return compile_workload(path, "spinner.c", filler, "-Wa,--noexecstack", f"-DNAME={name}")


@pytest.mark.slow
def test_tables_return_to_their_baseline_after_thousands_of_programs(stress, tmp_path):
    """The table of an idle process is not evicted meanwhile."""
    original = compile_with_large_table(tmp_path / "original", "short_lived", 2000)
    (tmp_path / "many").mkdir()
    for n in range(2000):
        workloads.copy_with_unique_content(original, tmp_path / "many" / str(n))
    spool, pipe = tmp_path / "spool", tmp_path / "pipe"
    os.mkfifo(pipe)

    with record_shell(spool) as shell:
        pid = shell.recorder.pid
        shell.run(f"{stress} wait_then_work 300 {pipe} & sleep 2")
        maps, heap, descriptors = get_bpf_bytes(pid), get_process_pss(pid), count_open_files(pid)
        shell.run(f"for program in {tmp_path}/many/*; do $program 3; done")
        assert get_bpf_bytes(pid) > maps + 3 * MIB
        wait_until(lambda: get_bpf_bytes(pid) <= maps + MIB, "unused tables to be evicted")
        assert get_process_pss(pid) < heap + 6 * MIB
        assert count_open_files(pid) <= descriptors + 4
        newest = compile_workload(tmp_path / "newest", "spinner.c", "-DNAME=last_program")
        shell.run(f"echo >{pipe}; wait; {newest} 500")

    samples = read_samples(spool)
    assert (
        count_samples(
            samples,
            lambda s: has_call_chain(s, "last_program", "caller", "main") and is_complete(s),
        )
        > 50
    )
    assert (
        len({f["object"] for s in samples for f in s["frames"] if f["function"] == "short_lived"})
        > 500
    )
    idle_samples = [sample for sample in samples if sample["process"] == "stress"]
    assert count_samples(idle_samples, lambda s: has_call_chain(s, "wait_then_work", "main")) > 50
    assert all(
        is_complete(sample)
        for sample in idle_samples
        if "wait_then_work" in get_function_names(sample)
    )
    assert not inspect(spool)["lost"] and "too_many_files" not in inspect(spool)["truncated"]
