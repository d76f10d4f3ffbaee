"""Kernels that lack features: this host's with features hidden, and the image in BOBBIN_KERNEL.

Loading the BPF programs takes most of a guest's time, so one recording serves nearly all tests.
"""

import os
import shlex
import shutil
import sys

import pytest
from vm.guest import boot

from support import toolchains
from support.base import (
    BOBBIN,
    TOOLS,
    WORKLOADS,
    compile_workload,
    require_program,
    require_root,
    run,
)
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    has_call_chain,
    is_complete,
    read_samples,
)

BTF = "/sys/kernel/btf/vmlinux"
NEWER_THAN_5_15 = [
    "BPF_FUNC_copy_from_user_task",
    "BPF_FUNC_kallsyms_lookup_name",
    "BPF_FUNC_loop",
    "bpf_rdonly_cast",
]
LEAF_SOURCES = WORKLOADS / "leaf"
RECURSION_DEPTH = 300
needs_image = pytest.mark.needs_variable("BOBBIN_KERNEL")


def hide_features(btf_names, *argv):
    """Returns a command that runs `argv`, which then finds none of `btf_names` in the BTF."""
    require_root()
    renames = "".join(rf"s/\x00{name}\x00/\x00{name[:-1]}_\x00/;" for name in btf_names)
    script = f"""copy=$(mktemp); LC_ALL=C sed '{renames}' {BTF} >"$copy"
        mount --bind "$copy" {BTF}; rm "$copy"; exec "$@" """
    return "unshare", "--mount", "sh", "-ec", script, "-", *argv


def test_refusal_names_the_missing_features():
    missing = ["BPF_FUNC_snprintf", "BPF_FUNC_task_pt_regs"]
    result = run(*hide_features(missing, BOBBIN, "record", "--check"), status=1)
    assert f"that recording requires: {', '.join(missing)};" in result.stderr


@pytest.mark.slow
def test_rewritten_loops_fit_the_verifier_limits():
    """Linux 6.1 limits the stack and the functions as 5.15 does, and Debian packages it."""
    with boot("6.1") as guest:
        result = guest.run(*hide_features(NEWER_THAN_5_15, BOBBIN, "record", "--check"))
    assert "on_timer" in result.stdout


def prepare_recording(directory, commands):
    """Returns a command that records the native, Go and Python workloads, and `commands`."""
    stacks = compile_workload(directory / "stacks", "stacks.c")
    go_program = shutil.copy(toolchains.get_go_toolchain().build(WORKLOADS / "go/hot"), directory)
    commands = [
        [stacks, "recurse", 300, RECURSION_DEPTH],
        [stacks, "in_signal", 300],
        [stacks, "in_vdso", 300],
        [compile_workload(directory / "off_cpu", "off_cpu.c"), "parts", 300],
        ["dd", "if=/dev/zero", "of=/dev/null", "bs=4k", "count=50k", "status=none"],
        [go_program],
        ["env", "OTEL_SERVICE_NAME=spinner", "/usr/bin/python3", "-S", LEAF_SOURCES / "leaf.py"],
        *commands,
    ]
    script = directory / "script"
    script.write_text("".join(f"{shlex.join(map(str, command))}\n" for command in commands))
    options = ["--spool", directory / "spool", "--frequency", 199, "--off-cpu"]
    return BOBBIN, "record", *options, "--", "sh", "-e", script


@pytest.fixture(scope="module")
def host_samples(tmp_path_factory):
    if os.uname().machine != "x86_64":
        pytest.skip("other CPUs require bpf_loop()")
    directory = tmp_path_factory.mktemp("features")
    result = run(*hide_features(NEWER_THAN_5_15, *prepare_recording(directory, [])))
    assert "an off-CPU interval is recorded only if it ends" in result.stderr
    return read_samples(directory / "spool")


@pytest.fixture(scope="module")
def guest():
    with boot(os.environ["BOBBIN_KERNEL"]) as booted:
        yield booted


@pytest.fixture(scope="module")
def guest_samples(guest):
    run(require_program("javac"), "-d", guest.shared, LEAF_SOURCES / "Leaf.java")
    commands = [
        [require_program("perl"), LEAF_SOURCES / "leaf.pl"],
        [require_program("ruby"), "--disable-gems", LEAF_SOURCES / "leaf.rb"],
        [require_program("php"), "-n", LEAF_SOURCES / "leaf.php"],
        [require_program("node"), LEAF_SOURCES / "leaf.js"],
        [require_program("java"), "-cp", guest.shared, "Leaf"],
    ]
    result = guest.run(*prepare_recording(guest.shared, commands), timeout=1800)
    assert "cannot load" not in result.stderr, result.stderr
    return read_samples(guest.shared / "spool")


@pytest.fixture(
    scope="module", params=["host_samples", pytest.param("guest_samples", marks=needs_image)]
)
def samples(request):
    return request.getfixturevalue(request.param)


def has_function(sample, suffix):
    """Runtimes prefix a function's name with its class or package."""
    return any(name and name.endswith(suffix) for name in get_function_names(sample))


def assert_stacks_are_complete(samples, function, caller):
    inside = [s for s in samples if s["kind"] == "cpu" and has_function(s, function)]
    assert count_samples(inside) > 20
    assert get_fraction(inside, lambda s: is_complete(s) and has_function(s, caller)) > 0.95


def assert_leaf_is_unwound(samples, source):
    in_source = [s for s in samples if any(source in (f["file"] or "") for f in s["frames"])]
    assert_stacks_are_complete(in_source, "leaf", "caller_of_leaf")


def test_native_stacks(samples):
    for function in ("recurse", "in_signal", "in_vdso"):
        assert_stacks_are_complete(samples, function, "main")
    for sample in samples:
        if has_call_chain(sample, "spin", "recurse"):
            assert get_function_names(sample).count("recurse") == RECURSION_DEPTH


def test_kernel_stacks(samples):
    in_dd = [s for s in samples if s["kind"] == "cpu" and s["process"] == "dd"]
    stacks = [[f["function"] for f in s["frames"] if f["type"] == "kernel"] for s in in_dd]
    reading = [stack for stack in stacks if "vfs_read" in stack]
    assert reading
    for stack in reading:
        assert "do_syscall_64" in stack and stack[-1].startswith("entry_SYSCALL_64"), stack


def test_off_cpu_stack_and_duration(samples):
    blocked = [
        sample
        for sample in samples
        if sample["labels"].get("thread.state") == "blocked" and has_function(sample, "sleep_once")
    ]
    assert sum(sample["nanoseconds"] for sample in blocked) > 2.9e8
    for sample in blocked:
        assert is_complete(sample) and has_call_chain(sample, "sleep_once", "main")
        assert sample["frames"][0]["function"] == "__schedule"


def test_go_stacks(samples):
    assert_stacks_are_complete(samples, "mixer.Work", "runtime.main")


def test_python_stacks_and_service_name(samples):
    assert_leaf_is_unwound([s for s in samples if s["service"] == "spinner"], "leaf.py")


@needs_image
@pytest.mark.parametrize("source", ["leaf.pl", "leaf.rb", "leaf.php", "leaf.js", "Leaf.java"])
def test_other_runtimes(guest_samples, source):
    assert_leaf_is_unwound(guest_samples, source)


@needs_image
def test_sandboxes_in_guest(guest):
    processes = ["recorder", "loader", "examiner"]
    get_landlock_abi = "import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1))"
    if int(guest.run(sys.executable, "-Sc", get_landlock_abi).stdout) >= 2:
        processes.append("uploader")
    tests = [f"tests/e2e/record/test_confinement.py::test_{name}_sandbox" for name in processes]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    env = {"BOBBIN_TOOLS": TOOLS, "PYTHONPATH": "tests", "CI": "true"}
    assert f"{len(tests)} passed" in guest.run(*command, env=env, timeout=1800).stdout
