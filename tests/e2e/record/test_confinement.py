"""Each process's sandbox, tested by injecting system calls, and the effect of a hung file."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.base import BOBBIN, NOBODY, WORKLOADS, compile_workload, require_root, run
from support.receivers import Mock, Reply
from support.recording import (
    count_samples,
    get_function_names,
    inspect,
    read_samples,
    run_in_background,
)
from support.uploading import fill_spool, get_received_times, run_upload_service, upload_once
from support.wait import wait_until

AT_FDCWD = -100
PROT_READ_EXEC, MAP_PRIVATE_ANONYMOUS = 5, 0x22
SYS_ADMIN, DAC_OVERRIDE, PERFMON, BPF = 1 << 21, 1 << 1, 1 << 38, 1 << 39

# Each call is harmless if it is allowed, and only a seccomp filter would fail it with EPERM.
FORBIDDEN_CALLS = [
    "execve /nonexistent 0 0",
    "execveat -1 x 0 0 0",
    "fork",
    f"clone {signal.SIGCHLD:d}",
    f"socket {socket.AF_INET:d} {socket.SOCK_STREAM:d}",
    f"socket {socket.AF_UNIX:d} {socket.SOCK_STREAM:d}",
    "connect -1",
    "ptrace 2 -1",
    "process_vm_readv -1",
    "process_vm_writev -1",
    "kill 2147483647 0",
    "tgkill -1",
    "pidfd_open -1",
    "pidfd_getfd -1",
    "io_uring_setup 0 0",
    "bpf 5",  # load a program
    "bpf 14",  # open another process's map
    "setuid -1",
    "capset 0 0",
    "unshare 0",
    "setns -1",
    "mount 0",
    "open_by_handle_at -1",
    "ioctl -1 0x5412",  # TIOCSTI
    f"mmap 0 4096 {PROT_READ_EXEC} {MAP_PRIVATE_ANONYMOUS} -1 0",
    f"mprotect 1 4096 {PROT_READ_EXEC}",
]


def read_proc_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.strip() for key, value in (line.split(":", 1) for line in lines)}


def get_capabilities(pid):
    status = read_proc_status(pid)
    return int(status["CapPrm"], 16) | int(status["CapEff"], 16) | int(status["CapAmb"], 16)


def get_child_pids(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def list_descriptors(pid):
    return {int(link.name): os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}


@pytest.fixture(scope="module")
def injector(tmp_path_factory):
    require_root()
    if os.uname().machine != "x86_64":
        pytest.skip("the injector knows only x86-64")
    return compile_workload(tmp_path_factory.mktemp("inject") / "inject", "inject.c")


@contextlib.contextmanager
def attach_injector(injector, pid, *filters, after_attach=lambda: None):
    """Yields a function that injects a system call, and returns "ok" or the errno's name."""
    with run_in_background(injector, pid, *filters, stdin=subprocess.PIPE) as tracer:

        def inject_call(call):
            name, *arguments = call.split()
            number = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name(name.encode())
            assert number >= 0
            print(number, *arguments, file=tracer.stdin, flush=True)
            result = int(tracer.stdout.readline())
            return errno.errorcode[-result] if result < 0 else "ok"

        if tracer.stdout.readline() != "attached\n":
            raise ProcessLookupError(f"cannot attach to process {pid}")
        after_attach()
        assert tracer.stdout.readline() == "held\n"
        yield inject_call
        tracer.communicate()


def find_allowed_calls(inject_call, calls):
    return {call: result for call in calls if (result := inject_call(call)) != "EPERM"}


class Session:
    """A recorder whose command is a shell that reads commands from the test."""

    def __init__(self, stack, directory, *prefix):
        require_root()
        self.directory, self.spool = directory, directory / "spool"
        argv = [*prefix, BOBBIN, "record", "--spool", self.spool, "--", "sh"]
        self.process = stack.enter_context(run_in_background(*argv, stdin=subprocess.PIPE))
        self.pid = self.process.pid
        self.send_command("echo started")
        assert self.process.stdout.readline() == "started\n"

    def send_command(self, line):
        print(line, file=self.process.stdin, flush=True)

    def start_program(self, function):
        """Runs a new program, which spins in `function`."""
        program = compile_workload(self.directory / function, "spinner.c", f"-DNAME={function}")
        self.send_command(f"{program} 500")

    def has_symbolized(self, function):
        return (
            count_samples(
                read_samples(self.spool), lambda sample: function in get_function_names(sample)
            )
            > 5
        )

    def find_child(self, name):
        (pid,) = (p for p in get_child_pids(self.pid) if read_proc_status(p)["Name"] == name)
        return pid

    def wait_for_idle_examiner(self):
        parent = self.find_child("bobbin-examine")
        wait_until(
            lambda: (
                len(os.listdir(f"/proc/{self.pid}/task")) <= 2 and len(get_child_pids(parent)) == 1
            ),
            "an idle examiner",
        )
        return get_child_pids(parent)[-1]

    def finish(self):
        self.process.communicate(timeout=120)
        assert self.process.returncode == 0
        return inspect(self.spool)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


def suspend_next_job(stack, injector, session):
    filters = int(read_proc_status(session.find_child("bobbin-examine"))["Seccomp_filters"]) + 1

    def try_attach():
        """An idle examiner can get a job, and exit, before the injector has attached."""
        examiner = session.wait_for_idle_examiner()
        with contextlib.suppress(ProcessLookupError):
            return examiner, stack.enter_context(
                attach_injector(
                    injector, examiner, filters, after_attach=lambda: session.start_program("first")
                )
            )
        return None

    return wait_until(try_attach, "the injector to attach")


def kernel_allows_io_uring():
    """RHEL disables it by sysctl, and Linux 5.15 lacks the flags that the recorder sets."""
    io_uring_setup, single_issuer, defer_taskrun = 425, 1 << 12, 1 << 13
    parameters = (ctypes.c_uint32 * 30)(0, 0, single_issuer | defer_taskrun)
    fd = ctypes.CDLL(None).syscall(io_uring_setup, 1, parameters)
    if fd >= 0:
        os.close(fd)
    return fd >= 0


def test_recorder_sandbox(stack, injector, tmp_path):
    session = Session(stack, tmp_path)
    session.start_program("spin")
    wait_until(lambda: session.has_symbolized("spin"), "symbolized samples of spin()")
    for thread in os.listdir(f"/proc/{session.pid}/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            permitted = get_capabilities(thread)
            assert 0 < permitted.bit_count() <= 6 and not permitted & SYS_ADMIN
    assert read_proc_status(session.pid)["NoNewPrivs"] == "1"

    rings = [fd for fd, name in list_descriptors(session.pid).items() if "io_uring" in name]
    assert len(rings) == int(kernel_allows_io_uring())
    with attach_injector(injector, session.pid) as inject_call:
        assert inject_call("getpid") == "ok"
        assert find_allowed_calls(inject_call, FORBIDDEN_CALLS) == {}
        for ring in rings:
            assert inject_call(f"io_uring_register {ring} 9") == "EACCES"  # register a personality
    assert session.finish()["lost"] == {}


def test_loader_sandbox(stack, injector, tmp_path):
    session = Session(stack, tmp_path)
    loader = session.find_child("bobbin-load")

    def list_programs():
        return [name for name in list_descriptors(loader).values() if "bpf-prog" in name]

    assert (
        get_capabilities(loader) == BPF | PERFMON and read_proc_status(loader)["NoNewPrivs"] == "1"
    )
    fds = [
        name for fd, name in list_descriptors(loader).items() if fd > 2 and "bpf-map" not in name
    ]
    assert len(fds) == 1 and fds[0].startswith("socket")
    with attach_injector(injector, loader) as inject_call:
        assert inject_call("getpid") == "ok"
        assert (
            find_allowed_calls(
                inject_call, [c for c in FORBIDDEN_CALLS if not c.startswith(("bpf", "mmap"))]
            )
            == {}
        )

    assert not list_programs()
    session.send_command("/usr/bin/python3 -c 'def late():\n while True: pass\nlate()' & last=$!")
    wait_until(lambda: session.has_symbolized("late"), "symbolized samples of late()")
    session.send_command("kill $last")
    assert len(list_programs()) == 1
    assert session.finish()["lost"] == {}


@pytest.mark.parametrize("name", ["bobbin-load", "bobbin-examine"])
def test_recorder_exits_with_tempfail_when_a_helper_process_dies(stack, tmp_path, name):
    session = Session(stack, tmp_path)
    os.kill(session.find_child(name), signal.SIGKILL)
    wait_until(
        lambda: "perf_event" not in run("ls", "-l", f"/proc/{session.pid}/fd", status=None).stdout,
        "the recorder to close its perf events",
    )
    session.process.communicate(timeout=120)
    assert session.process.returncode == 75


def test_examiner_sandbox(stack, injector, tmp_path):
    session = Session(stack, tmp_path)
    with contextlib.ExitStack() as holding:
        examiner, inject_call = suspend_next_job(holding, injector, session)
        status = read_proc_status(examiner)
        assert get_capabilities(examiner) == 0 and status["NoNewPrivs"] == "1"
        assert {*status["Uid"].split(), *status["Gid"].split()} == {str(NOBODY)}
        assert Path(f"/proc/{examiner}/mem").stat().st_uid == 0  # not dumpable
        assert re.search(r"address space +\d", Path(f"/proc/{examiner}/limits").read_text())
        assert not [
            name for name in list_descriptors(examiner).values() if re.match("socket|anon", name)
        ]

        files = ["open /etc/passwd 0", f"openat {AT_FDCWD} /etc/passwd 0", "openat2 -1"]
        files += [f"newfstatat {AT_FDCWD} /etc/passwd 0 0", "unlink /nonexistent", "recvmsg -1"]
        escapes = ["timer_delete 0", "prlimit64 0 0", "prctl 3", "bpf 0", "perf_event_open 0"]
        assert inject_call("lseek -1") == "EBADF"
        assert inject_call("close -1") == "EPERM"
        assert find_allowed_calls(inject_call, FORBIDDEN_CALLS + files + escapes) == {}
    assert "examiner_failed" not in session.finish()["incidents"]


@pytest.mark.parametrize(
    "failure_mode", ["killed", pytest.param("timed out", marks=pytest.mark.slow)]
)
def test_hung_examiner_affects_only_one_file(stack, injector, tmp_path, failure_mode):
    session = Session(stack, tmp_path)
    with contextlib.ExitStack() as holding:
        examiner, _ = suspend_next_job(holding, injector, session)
        open_paths = set(list_descriptors(examiner).values())
        session.start_program("second")
        wait_until(lambda: session.has_symbolized("second"), "symbolized samples of second()")
        if failure_mode == "killed":
            os.kill(examiner, signal.SIGKILL)
        wait_until(
            lambda: read_proc_status(examiner)["State"].startswith("Z"), "the examiner to exit"
        )

    summary = session.finish()
    assert summary["incidents"] == {"examiner_failed": 1} and summary["lost"] == {}
    failed_paths = {f["path"] for f in summary["files"] if f["bundle"] not in ("full", "function")}
    assert len(failed_paths) <= 1 and failed_paths <= {*open_paths, "[kernel]", "[vdso]"}
    assert (
        count_samples(read_samples(session.spool), lambda sample: sample["process"] == "first") > 5
    )


@pytest.mark.parametrize("operation", ["getattr", "open", "read"])
def test_a_hung_file_system_does_not_stall_recording(stack, tmp_path, operation):
    session = Session(stack, tmp_path, "unshare", "--mount")
    served = compile_workload(tmp_path / "served", "spinner.c")
    (tmp_path / "mount").mkdir()
    server = [sys.executable, WORKLOADS / "hanging_fs.py", tmp_path / "mount", served, operation]
    with run_in_background(
        "nsenter", "-m", "-t", session.pid, *server, stdin=subprocess.PIPE
    ) as fuse:
        assert fuse.stdout.readline() == "mounted\n"
        # The recorder receives the file record only after the file system has started to hang.
        os.kill(session.pid, signal.SIGSTOP)
        session.send_command(f"{tmp_path}/mount/program 100000 & hung=$!; echo $hung")
        hung = int(session.process.stdout.readline())
        wait_until(
            lambda: int(Path(f"/proc/{hung}/stat").read_text().split()[13]) > 10,
            "10 ticks of user time",
        )
        print(file=fuse.stdin, flush=True)
        assert fuse.stdout.readline() == "armed\n"
        os.kill(session.pid, signal.SIGCONT)
        assert fuse.stdout.readline() == "hanging\n"

        session.send_command("kill $hung")
        session.start_program("healthy")
        wait_until(lambda: session.has_symbolized("healthy"), "symbolized samples of healthy()")
        assert (
            count_samples(
                read_samples(session.spool), lambda sample: sample["process"] == "program"
            )
            > 0
        )
    assert session.finish()["lost"] == {}


def test_uploader_sandbox(injector, tmp_path):
    spool, secret = tmp_path / "spool", tmp_path / "secret"
    secret.write_text("its owner may read it")
    recorded = fill_spool(spool)
    with Mock() as receiver, run_upload_service(spool, *receiver.options()) as uploader:
        wait_until(lambda: get_received_times(receiver) == recorded, "all samples to be delivered")
        assert (
            get_capabilities(uploader.pid) == 0
            and read_proc_status(uploader.pid)["NoNewPrivs"] == "1"
        )
        with attach_injector(injector, uploader.pid) as inject_call:
            assert inject_call(f"mkdir {spool}/new 0700") == "ok"
            for call in [
                f"open {secret} {os.O_RDONLY}",
                f"open {secret} {os.O_WRONLY}",
                f"open {tmp_path}/new {os.O_CREAT} 0600",
                f"open /etc/passwd {os.O_WRONLY}",
                f"open /proc/{os.getpid()}/environ 0",
                f"unlink {secret}",
                f"rename {secret} {spool}/taken",
                f"symlink {secret} {spool}/link",
                "execve /bin/true 0 0",
            ]:
                assert inject_call(call) == "EACCES", call
            assert (
                find_allowed_calls(inject_call, [f"ptrace 0x4206 {os.getpid()}", "setuid 1"]) == {}
            )


def test_root_uploader_retains_only_dac_override(public_path):
    require_root()
    spool = public_path / "spool"
    recorded = fill_spool(spool)
    run("chown", "-R", str(NOBODY), spool)
    run("chmod", "-R", "go=", spool)
    with Mock() as receiver, run_upload_service(spool, *receiver.options()) as uploader:
        wait_until(lambda: get_received_times(receiver) == recorded, "all samples to be delivered")
        assert get_capabilities(uploader.pid) == DAC_OVERRIDE


def test_root_uploader_creates_files_as_the_spool_owner(public_path):
    require_root()
    spool = public_path / "spool"
    fill_spool(spool)
    for name in "sent", "rejected":
        shutil.rmtree(spool / name, ignore_errors=True)
    run("chown", "-R", f"{NOBODY}:{NOBODY}", spool)
    run("chmod", "-R", "g=u,o=", spool)
    with Mock() as receiver:
        receiver.respond = lambda exchange: Reply(400)
        upload_once(spool, *receiver.options(), status=1, umask=0o077)
    created_paths = [spool / "uploader.prom", spool / "sent", *spool.glob("rejected/*.reason")]
    assert len(created_paths) == 5
    for path in created_paths:
        status, for_group = path.stat(), 0o070 if path.is_dir() else 0o040
        assert (status.st_uid, status.st_gid, status.st_mode & 0o077) == (NOBODY, NOBODY, for_group)


def test_both_services_send_ready_and_watchdog_notifications(tmp_path):
    require_root()
    record = ["record", "--spool", tmp_path / "spool", "--pid", os.getpid()]
    with Mock() as receiver:
        for argv in (record, ["upload", "--spool", tmp_path / "spool", *receiver.options()]):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.bind("")
                manager.settimeout(120)
                address = "@" + manager.getsockname()[1:].decode()
                env = {**os.environ, "NOTIFY_SOCKET": address, "WATCHDOG_USEC": "100000"}
                with run_in_background(BOBBIN, *argv, env=env):
                    messages = [manager.recv(64) for _ in range(4)]
            assert sorted(messages) == [b"READY=1"] + [b"WATCHDOG=1"] * 3
