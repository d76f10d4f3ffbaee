"""`bobbin record` as a command: its targets, its exit status and its messages."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from support.base import BOBBIN, BUILD, NOBODY, bobbin, compile_workload, require_root, run
from support.recording import (
    count_samples,
    create_cgroups,
    get_fraction,
    get_function_names,
    has_call_chain,
    inspect,
    read_samples,
    record,
    run_in_background,
    run_recorder,
)
from support.wait import wait_until


@pytest.fixture(scope="module")
def spinner(tmp_path_factory):
    return compile_workload(tmp_path_factory.mktemp("spinner") / "spinner", "spinner.c")


@pytest.fixture
def installed(public_path):
    """A copy of the programs that another user can execute."""
    for name in ("bobbin", "bobbin-record", "bobbin-examine"):
        shutil.copy(BUILD / name, public_path)
    return public_path / "bobbin"


def record_briefly(spool, *target, prefix=()):
    require_root()
    run(*prefix, BOBBIN, "record", "--spool", spool, "-F", 999, "--duration", "600ms", *target)
    return read_samples(spool)


def test_only_the_command_is_recorded(spinner, tmp_path):
    with run_in_background(spinner, 20000) as unrelated_process:
        record(tmp_path / "spool", spinner, 200)
    samples = read_samples(tmp_path / "spool")
    assert unrelated_process.pid not in {sample["pid"] for sample in samples}
    assert {sample["process"] for sample in samples} == {"spinner"}


def test_pid_includes_existing_and_new_descendants(spinner, tmp_path):
    old, new = (shutil.copy(spinner, tmp_path / name) for name in ("old", "new"))
    script = f"({old} 20000 & wait) & echo; while :; do {new} 30; done"
    with run_in_background(spinner, 20000), run_in_background("sh", "-c", script) as parent:
        parent.stdout.readline()
        samples = record_briefly(tmp_path / "spool", "--pid", parent.pid)
    assert {sample["process"] for sample in samples} - {"sh"} == {"old", "new"}
    assert get_fraction(samples, lambda s: has_call_chain(s, "spin", "caller", "main")) > 0.8


def test_pid_takes_lists_and_records_until_the_last_exit(spinner, tmp_path):
    script = f"read _; exec {spinner} 50"
    with contextlib.ExitStack() as stack:
        stack.enter_context(run_in_background(spinner, 20000))
        processes = [
            stack.enter_context(run_in_background("sh", "-c", script, stdin=subprocess.PIPE))
            for _ in range(5)
        ]
        a, b, c, d, e = pids = [process.pid for process in processes]
        options = ["-F", 999, "-p", f"{d},{a}", "--pid", f"{e}\r\n{b} {a}\n", f"--pid={c}"]
        recorder = stack.enter_context(run_recorder(tmp_path / "spool", *options))
        for index in 0, 4, 2, 1, 3:
            processes[index].stdin.close()
            processes[index].wait()
        assert recorder.wait() == 0
    assert {sample["pid"] for sample in read_samples(tmp_path / "spool")} == set(pids)


def test_recording_ends_with_the_pid(spinner, tmp_path):
    require_root()
    spool = tmp_path / "spool"
    with (
        run_in_background(spinner, 600_000) as process,
        run_in_background(BOBBIN, "record", "--spool", spool, "--pid", process.pid) as recorder,
    ):
        wait_until(
            lambda: any(spool.glob("open/*.seg")) and inspect(spool)["samples"] > 10, "samples"
        )
        process.kill()
        assert recorder.wait(60) == 0
    assert count_samples(read_samples(spool)) > 10


def test_cgroup_includes_descendant_cgroups(spinner, tmp_path):
    enter = 'echo $$ > "$1/cgroup.procs"; echo; exec "$0" 20000'
    with (
        create_cgroups() as (top, inside, excluded_group),
        run_in_background(spinner, 20000),
        run_in_background("sh", "-c", enter, spinner, inside) as expected,
        run_in_background("sh", "-c", enter, spinner, excluded_group) as excluded,
    ):
        expected.stdout.readline(), excluded.stdout.readline()
        target = ["--cgroup", top.name, "--exclude-cgroup", excluded_group]
        samples = record_briefly(tmp_path / "spool", *target)
    assert {sample["pid"] for sample in samples} == {expected.pid}


def test_recreated_cgroup_is_matched_by_path(spinner, tmp_path):
    require_root()
    enter = 'echo $$ > "$1/cgroup.procs"; exec "$0" 300'
    with create_cgroups() as groups:
        top, inside, excluded_group = groups
        similar = top / "excluded2"
        target = ["--cgroup", top, "--exclude-cgroup", excluded_group]
        with run_in_background(
            BOBBIN, "record", "--spool", tmp_path / "spool", *target
        ) as recorder:
            wait_until((tmp_path / "spool" / "recorder.prom").exists, "the first metrics file")
            for group in reversed(groups):
                group.rmdir()
            for group in (*groups, similar):
                group.mkdir()
            for group in (excluded_group, inside, similar, excluded_group):
                run("sh", "-c", enter, spinner, group)
            similar.rmdir()
            recorder.terminate()
            assert recorder.wait() == 0
    records = bobbin("inspect", "--records", tmp_path / "spool").stdout
    assert set(re.findall(rf"{top.name}/([\w-]+)", records)) == {inside.name, similar.name}


def test_a_shifted_boot_clock_is_refused():
    require_root()
    check = BOBBIN, "record", "--check"
    assert "time namespace" in run("unshare", "-Tf", "--boottime", 900, *check, status=1).stderr
    run("unshare", "-Tf", "--monotonic", 900, *check)


def test_max_size_below_the_minimum_is_rejected(tmp_path):
    result = record(tmp_path / "spool", "true", options=["--max-size", "1K"], status=2)
    assert "at least 64" in result.stderr and not (tmp_path / "spool").exists()


def test_all_means_the_recorders_pid_namespace(spinner, tmp_path):
    inner = shutil.copy(spinner, tmp_path / "inner")
    namespace = ["unshare", "-pf", "--mount-proc", "sh", "-c", f'{inner} 20000 & exec "$@"', "sh"]
    with run_in_background(spinner, 20000):
        samples = record_briefly(tmp_path / "spool", "--all", prefix=namespace)
    assert {(s["process"], s["pid"]) for s in samples if "spin" in get_function_names(s)} == {
        ("inner", 2)
    }


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -9 $$"], 137),
        (["no-such"], 127),
        (["/"], 126),
    ],
)
def test_the_exit_status_is_the_commands(tmp_path, command, status):
    result = record(tmp_path / "spool", *command, status=status)
    assert ("cannot run" in result.stderr) == (status in (126, 127))


@pytest.mark.parametrize("flags", [[], ["-static"], ["-static-pie"]])
def test_command_runs_once_and_inherits_no_recorder_state(tmp_path, flags):
    program = compile_workload(tmp_path / "spinner", "spinner.c", *flags)
    script = (
        "echo ran >> log; ls /proc/$$/fd; grep -E 'Sig[BI]|Seccomp:|NoNew' /proc/self/status; cat"
    )
    command = [program, 1, "/bin/sh", "-c", script]
    expected_output = run(*command, cwd=tmp_path, input="typed").stdout
    assert (
        record(tmp_path / "spool", *command, cwd=tmp_path, input="typed").stdout == expected_output
    )
    assert (tmp_path / "log").read_text() == "ran\nran\n"


def test_the_command_outlives_the_duration(tmp_path):
    command = ["sh", "-c", "sleep 0.7; exit 3"]
    record(tmp_path / "spool", *command, options=["--duration", "100ms"], status=3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_and_the_spool_is_sealed(spinner, tmp_path, number):
    require_root()
    command = ["sh", "-c", f"{spinner} 200; echo; exec {spinner} 20000"]
    record = [BOBBIN, "record", "--spool", tmp_path / "spool", "--", *command]
    with run_in_background(*record) as recorder:
        recorder.stdout.readline()
        time.sleep(0.1)
        recorder.send_signal(number)
        assert recorder.wait(60) == 128 + number
    assert not list((tmp_path / "spool" / "open").iterdir())
    assert (
        get_fraction(read_samples(tmp_path / "spool"), lambda s: "spin" in get_function_names(s))
        > 0.7
    )


def test_under_sudo_the_caller_runs_the_command_and_gets_the_spool(public_path):
    spool = public_path / "it's a spool"
    script = "id -u; grep CapEff /proc/self/status"
    result = record(spool, "sh", "-c", script, env={"SUDO_UID": NOBODY})
    assert result.stdout.split() == [str(NOBODY), "CapEff:", "0" * 16]
    assert {path.stat().st_uid for path in [spool, *spool.rglob("*")]} == {NOBODY}
    suggested = result.stderr.split("bobbin report ")[1].strip()
    assert run("sh", "-c", f"printf %s {suggested}").stdout == str(spool)


def test_spool_owned_by_another_user_is_rejected(public_path):
    record(public_path / "spool", "true", options=["--user", NOBODY])
    assert f"belongs to user {NOBODY}" in record(public_path / "spool", "true", status=1).stderr


def test_missing_capabilities_are_reported(installed, public_path):
    user = NOBODY if os.geteuid() == 0 else None
    result = run(
        installed, "record", "--spool", public_path / "s", "--", "true", user=user, status=1
    )
    assert all(word in result.stderr for word in ("CAP_BPF", "CAP_PERFMON", "sudo"))
    assert not (public_path / "s").exists()


def test_hidden_kernel_addresses_yield_one_unsymbolized_frame(tmp_path):
    require_root()
    lifecycle = compile_workload(tmp_path / "lifecycle", "process_lifecycle.c")
    without_syslog = ["setpriv", "--bounding-set=-syslog", "--inh-caps=-syslog", BOBBIN]
    command = ["--spool", tmp_path / "spool", "-F", 999, "--", lifecycle, "system_calls", 100]
    assert "CAP_SYSLOG" in run(*without_syslog, "record", *command).stderr

    samples = read_samples(tmp_path / "spool")
    kernel_parts = [[f for f in s["frames"] if f["type"] == "kernel"] for s in samples]
    assert {tuple((f["object"], f["function"]) for f in part) for part in kernel_parts if part} == {
        (("[kernel]", None),)
    }
    assert (
        get_fraction(samples, lambda s: {"call_getppid", "read_zeros"} & {*get_function_names(s)})
        > 0.9
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message_fragment"),
    [
        ("--spool s", 2, "missing target"),
        ("--spool s --pid 1 -- true", 2, "only one of"),
        ("--spool s --frequence 5 -- true", 2, "did you mean '--frequency'"),
        ("--spool s --frequency 0 -- true", 2, "whole number above 0"),
        ("--spool s --duration soon -- true", 2, "such as 500ms"),
        ("--spool s --symbols some -- true", 2, "names|full"),
        ("--spool s --group no-such-group -- true", 2, "no group"),
        ("--spool s --pid 2147483647", 1, "no process 2147483647"),
        ("--spool s --pid 1,x", 2, "needs process IDs, separated by commas, not 'x'"),
        ("--spool s --pid ,", 2, "needs process IDs"),
        ("--spool s --cgroup /etc", 1, "is not a cgroup"),
        ("--spool s --preload /no/such -- true", 1, "cannot open '/no/such'"),
    ],
)
def test_invalid_arguments_are_explained(tmp_path, arguments, status, message_fragment):
    if status == 1:
        require_root()
    assert (
        message_fragment in bobbin("record", *arguments.split(), cwd=tmp_path, status=status).stderr
    )
    assert not list(tmp_path.iterdir())


def get_needed_libraries(program):
    return set(re.findall(r"NEEDED.*\[lib([\w-]+)", run("readelf", "-d", BUILD / program).stdout))


def test_each_program_links_only_what_its_privilege_allows():
    assert get_needed_libraries("bobbin-record") <= {"bpf", "uring", "zstd", "cap", "seccomp", "c"}
    assert get_needed_libraries("bobbin-examine") <= {
        "elf",
        "isal",
        "lzma",
        "z",
        "zstd",
        "Zydis",
        "nettle",
        "cap",
        "seccomp",
        "c",
    }
    assert not get_needed_libraries("bobbin") & {"bpf", "uring"}
    assert not re.search(
        r" (elf|go|cfi)_\w+", run("nm", "--defined-only", BUILD / "bobbin-record").stdout
    )
