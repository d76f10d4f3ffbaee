"""Other kernels and architectures, dynamically loaded kernel code, and CPU hotplug."""

import re
import shlex
import sys

import pytest
from vm import cross
from vm.guest import KERNELS, boot

from support.base import BOBBIN, NOBODY, ROOT, compile_workload, run
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    has_call_chain,
    inspect,
    is_complete,
    read_samples,
    record,
)
from support.stats import assert_total_near

VERIFIER_LIMIT = 1_000_000
SERVICE_CAPABILITIES = "bpf perfmon sys_ptrace dac_read_search checkpoint_restore syslog sys_admin"
HASHES = ["md4", "rmd160"]
SIGNATURE_MAGIC = b"~Module signature appended~\n"

in_each_guest = pytest.mark.parametrize(
    "guest", [pytest.param(name, marks=pytest.mark.slow) for name in KERNELS], indirect=True
)


@pytest.fixture
def guest(request):
    with boot(request.param) as booted:
        yield booted


def compile_for_guest(guest, source, *flags):
    compiler = cross.COMPILER if guest.arch == "arm64" else "gcc"
    return compile_workload(guest.shared / source[:-2], source, *flags, compiler=compiler)


def record_in_guest(guest, script, *options):
    spool = guest.shared / "spool"
    guest.run(
        guest.programs / "bobbin", "record", "--spool", spool, *options, "--", "sh", "-ec", script
    )
    return spool


def get_kernel_frames_in(sample, *objects):
    return [f for f in sample["frames"] if f["type"] == "kernel" and f["object"] in objects]


@pytest.mark.parametrize("guest", [pytest.param("6.12", marks=pytest.mark.slow)], indirect=True)
def test_throttled_samples_are_counted_as_lost(guest):
    """At this limit the kernel stops the timer after each sample, until its next tick."""
    lifecycle = compile_for_guest(guest, "process_lifecycle.c")
    output = guest.shared / "used"
    script = f"""echo 100 >/proc/sys/kernel/perf_event_max_sample_rate; sleep 2
        {lifecycle} repeat 1 {lifecycle} split 4000 >{output}"""
    summary = inspect(record_in_guest(guest, script, "-F", 499))
    total = summary["samples"] + summary["lost"]["throttled"]
    assert summary["lost"]["throttled"] > total / 5
    expected = int(output.read_text()) * 499 / 10**6
    assert_total_near(total, expected, total, limit=0.15, bias=0.05)


# The oldest kernel has the strictest verifier, so it is always tested.
@pytest.mark.parametrize(
    "guest",
    [pytest.param(name, marks=[] if name == "6.1" else pytest.mark.slow) for name in KERNELS],
    indirect=True,
)
def test_verifier_instruction_count_is_below_half_the_limit(guest, capsys):
    """The target and the filters decide which code the verifier follows."""
    max_instructions = {}
    for options in ("--pid 1", "--all --off-cpu --exclude-user 1 --exclude-cgroup /", "--cgroup /"):
        output = guest.run(guest.programs / "bobbin", "record", "--check", *options.split()).stdout
        for name, number in re.findall(r"(\w+): (\d+) instructions verified", output):
            max_instructions[name] = max(max_instructions.get(name, 0), int(number))
    with capsys.disabled():
        kernel = guest.run("uname", "-rm").stdout.strip()
        print(f"\n{kernel}, instructions verified: {max_instructions}")
    assert (
        1000 < max_instructions["on_timer"] and max(max_instructions.values()) < VERIFIER_LIMIT // 2
    )

    # Load a runtime during the recording, which the executable's name does not hint at.
    if guest.arch != "arm64":
        spool, program = guest.shared / "spool", guest.shared / "interpreter"
        program.symlink_to("/usr/bin/python3")
        command = [
            program,
            "-ISc",
            "import time\nfor _ in range(3_000_000): pass\ndef pause(): time.sleep(0.5)\npause()",
        ]
        guest.run(
            guest.programs / "bobbin", "record", "--spool", spool, "--off-cpu", "--", *command
        )
        assert (
            count_samples(
                read_samples(spool), lambda sample: "<module>" in get_function_names(sample)
            )
            > 5
        )
        assert any(
            "pause" in get_function_names(s) for s in read_samples(spool) if s["kind"] == "off_cpu"
        )


def assert_bpf_programs_are_symbolized(spool, program_count):
    seen = set()
    for sample in read_samples(spool):
        for frame in get_kernel_frames_in(sample, "[bpf]"):
            assert not frame["address"]
            if match := re.fullmatch("bpf_prog_[0-9a-f]{16}_(prog[0-9]+)", frame["function"]):
                assert match[1] == sample["thread"]
                seen.add(match[1])
    assert len(seen) > 0.8 * program_count
    # BPF programs have no bundles: every bundle belongs to a file or the kernel.
    summary = inspect(spool)
    assert summary["objects"] == sum(
        file["bundle"] in ("full", "names") for file in summary["files"]
    )


def test_short_lived_bpf_programs_are_symbolized(tmp_path):
    program = compile_workload(tmp_path / "kernel_code", "kernel_code.c")
    record(tmp_path / "spool", program, "bpf", 200, 4)
    assert_bpf_programs_are_symbolized(tmp_path / "spool", 200)


@in_each_guest
def test_reloaded_modules_and_bpf_programs_are_symbolized(guest):
    program = compile_for_guest(guest, "kernel_code.c")
    guest.load_modules("algif_hash")
    for name in HASHES:
        # An unsigned module taints the kernel, and its line in /proc/modules has the flag (E).
        guest.copy_modules(guest.shared / name, name)
        (module,) = (guest.shared / name).iterdir()
        module.write_bytes(module.read_bytes().removesuffix(SIGNATURE_MAGIC))
    spool = record_in_guest(
        guest,
        f"""for name in {" ".join(HASHES * 3)}; do
            /run/busybox insmod {guest.shared}/$name/*
            /run/busybox grep $name /proc/modules >>{guest.shared}/loaded
            {program} hash $name 150
            /run/busybox rmmod $name
        done
        {program} bpf 20 50""",
    )
    loaded = re.findall(r"^(\w+) .* (0x\w+) \(E\)$", (guest.shared / "loaded").read_text(), re.M)
    assert len(loaded) == 6 and len({address for _, address in loaded}) < len(set(loaded))

    assert_bpf_programs_are_symbolized(spool, 20)
    for name, other in (HASHES, HASHES[::-1]):
        thread_samples = [sample for sample in read_samples(spool) if sample["thread"] == name]
        hashing = [s for s in thread_samples if get_kernel_frames_in(s, f"[{name}]")]
        assert count_samples(hashing) > 10 and not any(
            get_kernel_frames_in(s, f"[{other}]") for s in thread_samples
        )
        assert f"{name}_transform" in {sample["frames"][0]["function"] for sample in hashing}
        assert (
            get_fraction(
                hashing,
                lambda s: (
                    get_kernel_frames_in(s, "[algif_hash]") and "main" in get_function_names(s)
                ),
            )
            > 0.9
        )


@in_each_guest
def test_optional_programs_pass_the_verifier(guest):
    options = "--pid", 1, "--wakers", "--memory", "--goroutines"
    output = guest.run(guest.programs / "bobbin", "record", "--check", *options).stdout
    counts = dict(re.findall(r"(\w+): (\d+) instructions verified", output))
    assert {"on_waking", "on_fault_end", "on_allocation", "scan_goroutines"} <= counts.keys()
    assert max(map(int, counts.values())) < VERIFIER_LIMIT // 2


@pytest.mark.slow
def test_the_documented_capabilities_on_debians_kernel():
    all_capabilities = SERVICE_CAPABILITIES.split()
    with boot("6.1") as guest:
        guest.shell(f"cp {BOBBIN} {BOBBIN}-record {BOBBIN}-examine /run/tmp")

        def run_with_capabilities(capabilities, *argv, status=0):
            listed = ",".join(f"+{name}" for name in capabilities)
            user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            given = [f"--inh-caps={listed}", f"--ambient-caps={listed}"]
            return guest.run("setpriv", *user, *given, "/run/tmp/bobbin", *argv, status=status)

        assert "ok       recording" in run_with_capabilities(all_capabilities, "doctor").stdout
        for name in all_capabilities:
            others = [other for other in all_capabilities if other != name]
            result = run_with_capabilities(others, "doctor", status=int(name != "syslog"))
            assert result.stdout.startswith("limited" if name == "syslog" else "FAILED")
            assert f"CAP_{name.upper()}" in result.stderr

        guest.run("sysctl", "kernel.perf_event_paranoid=2")
        assert "ok       recording" in run_with_capabilities(all_capabilities[:-1], "doctor").stdout


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_cpu_hotplug(kernel):
    online = "/sys/devices/system/cpu/cpu1/online"
    with boot(kernel, cpus=2) as guest:
        program = compile_for_guest(guest, "spinner.c")
        recorder = f"{BOBBIN} record --spool {guest.shared}/spool -- sh -ec"

        # Debian's kernel requires SYS_ADMIN to open an event, so the recorder requests a restart.
        guest.shell(f"echo 0 >{online}")
        output = guest.shell(f"{recorder} 'echo 1 >{online}; sleep 3'", status=75).stderr
        assert "CPU 1" in output and "start the recorder again" in output

        guest.run("sysctl", "kernel.perf_event_paranoid=2")
        script = f"echo 0 >{online}; sleep 2; echo 1 >{online}; sleep 2; taskset 2 {program} 1000"
        guest.shell(f"{recorder} {shlex.quote(script)}")
        assert (
            count_samples(
                read_samples(guest.shared / "spool"), lambda s: "spin" in get_function_names(s)
            )
            > 30
        )


@pytest.mark.slow
@pytest.mark.parametrize("guest", ["6.1"], indirect=True)
def test_kernel_stack_over_max_depth_is_marked_truncated(guest):
    guest.run("sysctl", "kernel.perf_event_max_stack=4")
    script = "sleep 0.5; head -c 1 /dev/zero"
    samples = read_samples(
        record_in_guest(guest, script, "--off-cpu", "--probe", "tracepoint:sys_enter_read")
    )
    for kind, max_depth in ("off_cpu", 4), ("probe", 2):
        full = [
            s
            for s in samples
            if s["kind"] == kind and len(s["frames"]) - len(get_function_names(s)) >= max_depth
        ]
        assert {sample["truncated"] for sample in full} == {"kernel_stack"}, kind


@pytest.mark.slow
def test_pointer_authentication():
    """Also without unwind tables, where the chain of frame records holds the signed addresses."""
    no_unwind_tables = [
        "-fno-omit-frame-pointer",
        "-fno-asynchronous-unwind-tables",
        "-fno-unwind-tables",
    ]
    with boot("6.1-arm64") as guest:
        assert " paca " in guest.run("cat", "/proc/cpuinfo").stdout
        for flags in (
            ["-mbranch-protection=pac-ret+leaf+b-key"],
            ["-mbranch-protection=standard", *no_unwind_tables],
        ):
            program = compile_for_guest(guest, "spinner.c", *flags)
            assert re.search("paci[ab]sp", run("aarch64-linux-gnu-objdump", "-d", program).stdout)
            guest.shell(f"rm -rf {guest.shared}/spool")
            samples = read_samples(record_in_guest(guest, f"{program} 1000", "--preload", program))
            inside = [sample for sample in samples if get_function_names(sample)[:1] == ["spin"]]
            assert count_samples(inside) > 30
            for sample in inside:
                assert is_complete(sample) and has_call_chain(sample, "spin", "caller", "main"), (
                    get_function_names(sample)
                )
                assert get_function_names(sample)[-1] == "_start"


@pytest.mark.slow
def test_lazy_binding_on_arm64():
    """PLT stubs have no rules there, and those of glibc's resolver are wrong."""
    with boot("6.1-arm64") as guest:
        program = compile_for_guest(guest, "stacks.c", "-Wl,-z,lazy")
        script = f"LD_BIND_NOT=1 {program} through_plt 1000"
        samples = read_samples(
            record_in_guest(guest, script, "--frequency", 499, "--preload", program)
        )
        binding = [s for s in samples if "through_plt" in get_function_names(s)[1:]]
        assert count_samples(binding) > 0.7 * count_samples(samples) > 100
        assert all(
            is_complete(sample) and has_call_chain(sample, "through_plt", "main")
            for sample in binding
        )


@pytest.mark.slow
def test_containers_on_cgroup_v1():
    """One runs in a nested PID namespace, and the recorder in a cgroup namespace of its own."""
    included, excluded = "ab" * 32, "cd" * 32
    with boot("6.1") as guest:
        program, top = compile_for_guest(guest, "spinner.c"), "/sys/fs/cgroup/cpu/docker"
        guest.shell(f"""
            umount /sys/fs/cgroup; mount -t tmpfs cgroups /sys/fs/cgroup
            mkdir /sys/fs/cgroup/cpu; mount -t cgroup -o cpu cpu /sys/fs/cgroup/cpu
            mkdir -p {top}/{included} {top}/{excluded} {top}-engine
            echo $$ >{top}-engine/tasks
            unshare --cgroup {BOBBIN} record --spool {guest.shared}/spool --all \\
                --exclude-cgroup {top}/{excluded} &
            until ls {guest.shared}/spool/open/*; do sleep 0.2; done
            for id in {included} {excluded}; do
                sh -c "echo 0 >{top}/$id/tasks; exec unshare -pf unshare -pf {program} 500"
            done
            kill $!; wait $!
        """)
        spinning = [
            s for s in read_samples(guest.shared / "spool") if "spin" in get_function_names(s)
        ]
        assert count_samples(spinning) > 20
        assert {(s["container"], s["pid"] > 1) for s in spinning} == {(included, True)}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_end_to_end_subset_passes_in_guest(kernel):
    """Runs the tests that depend most on the kernel and the CPU. vm.plugin can run others too."""
    files = [
        *(f"tests/e2e/record/test_{name}.py" for name in "unwinding files off_cpu probes".split()),
        "tests/e2e/runtimes/test_go.py",
    ]
    selectors = [
        "callers_are_symbolized_at_the_call_site",
        "deep_stacks and 5000",
        "the_vdso",
        "unwind_rule_sources and (static or debug_frame or frame_pointers) and not musl",
        "exec_starts",
        "loaded_at_the_same_address",
        "executed_from_memfd",
        "emulator and exe",
        "runnable_is_distinguished",
        "kernel_tracepoint",
    ]
    output = run(
        *[sys.executable, "-m", "pytest", "-q", "-p", "vm.plugin", "--guest", kernel],
        *["-k", " or ".join(f"({selector})" for selector in selectors), *files],
        cwd=ROOT,
        env={"PYTHONPATH": ROOT / "tests"},
        status=None,
        timeout=3600,
    )
    assert output.returncode == 0, output.stdout[-8000:]
    assert int(re.search(r"(\d+) passed", output.stdout)[1]) >= 12
