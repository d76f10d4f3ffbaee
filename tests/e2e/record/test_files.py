"""Frames are symbolized from the file that ran, even if that file is replaced or deleted."""

import os
import re
import shutil
import stat

import pytest

from support.base import BOBBIN, NOBODY, compile_workload, require_root, run
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    get_physical_frames,
    has_call_chain,
    inspect,
    read_samples,
    record,
)
from support.stats import assert_fraction_near


def compile_spinner(directory, name, *flags, **kwargs):
    """A program, or with -shared a library, that spins in a function called `name`."""
    return compile_workload(directory / name, "spinner.c", f"-DNAME={name}", *flags, **kwargs)


def compile_library(directory, name):
    return compile_spinner(directory, name, "-shared", "-fPIC")


@pytest.fixture(scope="module")
def lifecycle(tmp_path_factory):
    return compile_workload(
        tmp_path_factory.mktemp("lifecycle") / "lifecycle", "process_lifecycle.c"
    )


def record_samples(tmp_path, *command, **kwargs):
    record(tmp_path / "spool", *command, **kwargs)
    return read_samples(tmp_path / "spool", "--no-inlines")


def assert_equal_fractions(samples, *functions):
    expected, sample_count = 1 / len(functions), count_samples(samples)
    for function in functions:
        fraction = get_fraction(samples, lambda s, f=function: f in get_function_names(s))
        assert_fraction_near(fraction, expected, sample_count, limit=0.15, bias=0.08)


@pytest.mark.parametrize(
    "flags",
    [
        ["-fuse-ld=lld", "-B/usr/lib/llvm-19/bin"],
        ["-fuse-ld=mold"],
        ["-no-pie"],
        ["-static-pie"],
        ["-no-pie", '-DSECTION=".hot"', "-Wl,--section-start=.hot=0x10000000"],
        ["-no-pie", '-DSECTION=".hot"', "-Wl,--section-start=.hot=0x10000000", "-DBSS_BYTES=1<<24"],
    ],
    ids=["lld", "mold", "no_pie", "static_pie", "two_segments", "bss_between"],
)
def test_addresses_are_elf_virtual_addresses(tmp_path, flags):
    program = compile_spinner(tmp_path, "hot", *flags)
    samples = record_samples(tmp_path, program, 150)
    assert get_fraction(samples, lambda s: has_call_chain(s, "hot", "caller", "main")) > 0.9

    symbol = re.search(r"(\w+) (\w+) [tT] hot", run("nm", "-S", program).stdout)
    start, size = int(symbol[1], 16), int(symbol[2], 16)
    frames = [f for sample in samples for f in sample["frames"] if f["function"] == "hot"]
    assert all(start <= frame["address"] < start + size for frame in frames)


def test_programs_with_the_same_build_id_have_separate_symbols(tmp_path):
    first, second = (
        compile_spinner(tmp_path, n, "-Wl,--build-id=0x0123456789abcdef") for n in ("aa", "bb")
    )
    samples = record_samples(tmp_path, first, 200, second, 200)
    assert_equal_fractions(samples, "aa", "bb")
    for frame in (
        f for sample in samples for f in sample["frames"] if f["function"] in ("aa", "bb")
    ):
        assert frame["object"] == str(tmp_path / frame["function"])
        assert frame["build_id"] == "0123456789abcdef"


def test_exec_starts_a_new_identity_at_the_same_addresses(tmp_path):
    first, second = (compile_spinner(tmp_path, name, "-no-pie") for name in ("aa", "bb"))
    samples = record_samples(tmp_path, first, 200, second, 200)
    assert_equal_fractions(samples, "aa", "bb")
    assert len({sample["pid"] for sample in samples}) == 1
    assert all(
        s["process"] == name for s in samples for name in {"aa", "bb"} & {*get_function_names(s)}
    )


def test_exec_from_a_second_thread(lifecycle, tmp_path):
    samples = record_samples(
        tmp_path, lifecycle, "exec_from_thread", 200, compile_spinner(tmp_path, "bb"), 200
    )
    assert_equal_fractions(samples, "exec_later", "bb")
    assert all(
        sample["process"] == "bb" for sample in samples if "bb" in get_function_names(sample)
    )


def test_a_library_loaded_after_the_main_thread_has_exited(lifecycle, tmp_path):
    plugin = compile_library(tmp_path, "late")
    samples = record_samples(tmp_path, lifecycle, "main_exits", 400, plugin, env={"UNLINK": 1})
    assert (
        get_fraction(
            samples, lambda s: has_call_chain(s, "late", "caller", "plugins", "surviving_thread")
        )
        > 0.7
    )


def test_libraries_loaded_at_the_same_address(lifecycle, tmp_path):
    plugins = [compile_library(tmp_path, name) for name in ("aa", "bb")]
    result = record(tmp_path / "spool", lifecycle, "plugins", 200, *plugins, env={"UNLINK": 1})
    assert len(set(result.stdout.split())) == 1
    assert_equal_fractions(read_samples(tmp_path / "spool"), "aa", "bb")


@pytest.mark.parametrize(
    "script",
    [
        "./aa 300 & sleep 0.1; mv bb aa; ./aa 300; wait",
        "./aa 300 & sleep 0.1; mv aa old; cp bb aa; ./aa 300; wait; rm aa old",
        "./aa 300 & sleep 0.02; rm aa; ./bb 300; wait; rm bb",
        "./aa 300; cp -p bb aa; ./aa 300",
    ],
    ids=["replaced", "renamed", "deleted", "overwritten"],
)
def test_replaced_or_deleted_program_is_symbolized(tmp_path, script):
    first, second = compile_spinner(tmp_path, "aa"), compile_spinner(tmp_path, "bb")
    shutil.copystat(first, second)
    assert first.stat().st_size == second.stat().st_size
    samples = record_samples(tmp_path, "sh", "-c", script, cwd=tmp_path)
    assert_equal_fractions(samples, "aa", "bb")
    for pid in {sample["pid"] for sample in samples}:
        assert (
            len(
                {"aa", "bb"}
                & {n for s in samples if s["pid"] == pid for n in get_function_names(s)}
            )
            <= 1
        )


def test_a_library_that_is_overwritten_while_it_runs(lifecycle, tmp_path):
    """Both libraries have identical code, so the process continues in the other's function."""
    compile_library(tmp_path, "aa"), compile_library(tmp_path, "bb")
    script = f"{lifecycle} plugins 1000 ./aa & sleep 0.5; dd if=bb of=aa conv=notrunc; wait"
    samples = record_samples(tmp_path, "sh", "-c", script, cwd=tmp_path)
    assert (
        min(
            count_samples(samples, lambda s, f=name: f in get_function_names(s))
            for name in ("aa", "bb")
        )
        > 50
    )


def test_program_executed_from_memfd(lifecycle, tmp_path):
    samples = record_samples(
        tmp_path, lifecycle, "from_memory", 0, compile_spinner(tmp_path, "aa"), 200
    )
    assert get_fraction(samples, lambda s: "aa" in get_function_names(s)) > 0.9
    assert {f["object"] for s in samples for f in s["frames"] if f["function"] == "aa"} == {
        "/memfd:hidden"
    }


def test_two_files_mounted_on_one_path(tmp_path):
    compile_spinner(tmp_path, "aa"), compile_spinner(tmp_path, "bb")
    (tmp_path / "path").touch()
    script = 'for f in aa bb; do unshare -m sh -c "mount --bind $f path; ./path 200" & done; wait'
    assert_equal_fractions(record_samples(tmp_path, "sh", "-c", script, cwd=tmp_path), "aa", "bb")


def test_overlays_and_devices_with_high_minor_numbers(tmp_path):
    """`aa` is copied up and overwritten while it runs, so one inode number has two contents."""
    (
        compile_spinner(tmp_path, "aa"),
        compile_spinner(tmp_path, "bb"),
        compile_spinner(tmp_path, "cc"),
    )
    script = """
        mkdir m; mount -t tmpfs none m; mkdir m/lower m/upper m/work m/merged m/many
        cp aa m/lower/program
        mount -t overlay none -o lowerdir=m/lower,upperdir=m/upper,workdir=m/work m/merged
        for i in $(seq 260); do mount -t tmpfs none m/many; done
        cp cc m/many; test "$(stat -c %Ld m/many/cc)" -gt 255
        "$0" record --spool spool -F 999 -- sh -ec '
            m/merged/program 200; cp bb m/merged/program; m/merged/program 200; m/many/cc 200'
    """
    require_root()
    run("unshare", "-m", "sh", "-ec", script, BOBBIN, cwd=tmp_path)
    assert_equal_fractions(read_samples(tmp_path / "spool"), "aa", "bb", "cc")


def test_file_modified_during_analysis_never_gets_wrong_symbols(tmp_path):
    """Each program is large enough to be truncated and rewritten before it has been hashed."""
    for name in ("aa", "bb"):
        os.truncate(compile_spinner(tmp_path, name), 64 << 20)
    script = (
        "for i in 1 2 3 4; do for f in aa bb; do cp $f p; ln -sf p run_$f; ./run_$f 15; done; done"
    )
    samples = record_samples(tmp_path, "sh", "-c", script + "; truncate -s 0 p", cwd=tmp_path)
    program_samples = [sample for sample in samples if sample["process"].startswith("run_")]
    assert count_samples(program_samples) > 50
    for sample in program_samples:
        assert {"aa", "bb"} & {*get_function_names(sample)} <= {sample["process"][-2:]}
    assert "examiner_failed" not in inspect(tmp_path / "spool")["incidents"]


def test_debug_link_file_is_stored_in_the_spool(tmp_path):
    program = compile_spinner(tmp_path, "aa", "-g")
    run("objcopy", "--only-keep-debug", program, tmp_path / "aa.debug")
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={tmp_path}/aa.debug", program)
    record(tmp_path / "spool", program, 150)
    program.unlink(), (tmp_path / "aa.debug").unlink()
    frames = [
        get_physical_frames(s)[0]
        for s in read_samples(tmp_path / "spool")
        if "aa" in get_function_names(s)
    ]
    assert any(f["function"] == "aa" and f["file"].endswith("spinner.c") for f in frames)


@pytest.mark.parametrize("symbols", ["names", "full"])
def test_spool_contains_only_symbolization_data(tmp_path, symbols):
    secret = tmp_path / "secret.c"
    secret.write_text('const char constant[] = "rodata-4711";\n')
    program = compile_spinner(tmp_path, "aa", "-g3", secret)
    spool = tmp_path / "spool"
    options = ["--symbols", symbols]
    record(spool, program, "150 argument-4711", options=options, env={"TOKEN": "environment-4711"})

    assert "-4711" not in run(BOBBIN, "inspect", spool, "--records").stdout
    for path in [spool, *spool.rglob("*")]:
        assert not path.stat().st_mode & stat.S_IRWXO, path
    for bundle in (spool / "objects").iterdir():
        assert not re.search(rb"(rodata|argument|environment)-4711", bundle.read_bytes())
        sections = run("readelf", "-SW", bundle)
        assert not sections.stderr and re.search(r"\.text +NOBITS", sections.stdout)
        assert not re.search(r"\.(debug_macro|debug_loc|data|rodata)\w* +PROGBITS", sections.stdout)
    lines = {f["line"] for s in read_samples(spool) for f in s["frames"] if f["function"] == "aa"}
    assert (lines == {None}) == (symbols == "names")


def test_moved_spool_is_symbolized_by_another_user(public_path):
    program = compile_spinner(public_path, "aa")
    record(public_path / "spool", program, 150, options=["--user", NOBODY])
    program.unlink()
    (public_path / "spool").rename(public_path / "moved")
    reader = shutil.copy(BOBBIN, public_path)
    report = run(
        reader, "report", public_path / "moved", "--format", "folded", "--no-cache", user=NOBODY
    )
    assert "main;caller;aa" in report.stdout
