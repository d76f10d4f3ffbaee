"""What a bundle omits, how its corruption is detected, and what writing one costs the host."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from support import segments as sg
from support.base import BOBBIN, bobbin, compile_workload, require_program, require_root, run
from support.recording import (
    count_samples,
    get_function_names,
    inspect,
    read_samples,
    record,
    run_in_background,
)
from support.symbols import (
    build_shop,
    clear_unsymbolized,
    get_code_addresses,
    get_inline_chains,
    make_stripped_copy,
    read_build_id,
    read_report_locations,
    read_sections,
    symbolize_text_section,
    write_address_spool,
)
from support.wait import wait_until


def find_file(spool, path):
    (summary,) = (f for f in inspect(spool)["files"] if f["path"] == str(path))
    return summary


def find_bundle(spool, path):
    return spool / "objects" / find_file(spool, path)["content_id"]


def count_function_samples(function, *inputs_and_options):
    samples = read_samples(*inputs_and_options)
    return count_samples(samples, lambda sample: function in get_function_names(sample))


def read_decompressed(path):
    """Returns the bytes of an ELF file, followed by those of its zlib sections, decompressed."""
    data = Path(path).read_bytes()
    contents = [data]
    empty_sections = re.findall(r"(\S+) +NOBITS", run("readelf", "-SW", path).stdout)
    for name, (_, offset, size) in read_sections(path).items():
        section = b"" if name in empty_sections else data[offset : offset + size]
        if name.startswith(".zdebug") and section.startswith(b"ZLIB"):
            contents.append(zlib.decompress(section[12:]))
        elif name.startswith(".debug") and section[:8] + section[24:25] == b"\1" + bytes(7) + b"x":
            contents.append(zlib.decompress(section[24:]))
    return b"".join(contents)


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", "-g3"),
        ("gcc", "-g3 -gdwarf-4 -gz=zlib-gnu"),
        ("gcc", "-g3 -gz -flto"),
        ("clang-19", "-g -fdebug-macro"),
    ],
)
def test_macro_text_is_omitted(tmp_path, compiler, flags):
    # The linker merges the string `spin` into the tail of the second macro.
    macros = '-DTOKEN="swordfish"', "-DFAVOURITE=spin"
    options = *flags.split(), *macros
    program = compile_workload(tmp_path / "spinner", "spinner.c", *options, compiler=compiler)
    assert b"swordfish" in read_decompressed(program)

    record(tmp_path / "spool", program, 100)
    bundle = find_bundle(tmp_path / "spool", program)
    assert not re.search(b"swordfish|FAVOURITE", read_decompressed(bundle))
    original = symbolize_text_section(program)
    assert symbolize_text_section(bundle) == original and any(
        len(chain) > 1 for chain in get_inline_chains(original)
    )


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("g++", "-g"),
        ("g++", "-gdwarf-4 -gz -fdebug-types-section"),
        ("g++", "-g -gdwarf64 -fdebug-types-section"),
        ("clang++-19", "-g -gembed-source -grecord-command-line -DUNUSED=SECRET"),
    ],
)
def test_constant_values_are_omitted(tmp_path, compiler, flags):
    source = "symbols/constants.cc"
    program = compile_workload(tmp_path / "program", source, *flags.split(), compiler=compiler)
    assert read_decompressed(program).count(b"SECRET") >= 5

    record(tmp_path / "spool", program)
    bundle = find_bundle(tmp_path / "spool", program)
    assert b"SECRET" not in read_decompressed(bundle)
    # Integers in LEB128 are not visible as text.
    entries = run("llvm-dwarfdump-19", "--debug-info", bundle, status=None).stdout
    values = re.findall(r"DW_AT_const_value\s+\((-?\d+|0x\w+)\)", entries)
    assert {int(value, 0) for value in values} == {0}
    original = symbolize_text_section(program)
    assert symbolize_text_section(bundle) == original
    assert any(len(chain) > 2 for chain in get_inline_chains(original))


def test_only_the_symbols_of_gnu_debugdata_are_copied(tmp_path):
    full = compile_workload(tmp_path / "full", "symbols/constants.cc", "-g", compiler="g++")
    run("objcopy", "--only-keep-debug", full, tmp_path / "mini")
    assert b"SECRET" in (tmp_path / "mini").read_bytes()
    run("xz", tmp_path / "mini")
    program = make_stripped_copy(full, tmp_path / "program")
    run("objcopy", f"--add-section=.gnu_debugdata={tmp_path}/mini.xz", program)

    record(tmp_path / "spool", program)
    bundle = find_bundle(tmp_path / "spool", program)
    assert b"SECRET" not in bundle.read_bytes() and b"\xfd7zXZ" not in bundle.read_bytes()
    assert symbolize_text_section(bundle) == symbolize_text_section(program)
    assert ("main",) in get_inline_chains(symbolize_text_section(bundle))


@pytest.mark.parametrize("kind", ["unstripped", "debug_link", "dwz", "dwo", "dwp"])
def test_debug_files_in_a_pack_omit_constants_and_code(tmp_path, kind):
    host = tmp_path / "host"
    compiler = "clang++-19" if kind == "dwp" else "g++"
    flags = ["-gsplit-dwarf"] if kind in ("dwo", "dwp") else []
    flags += ["-D_GNU_SOURCE", "-Wno-macro-redefined"] if kind == "dwp" else []
    full = build_shop(host, *flags, compiler=compiler, sources=["constants.cc"])
    expected = clear_unsymbolized(symbolize_text_section(full, "--no-cache"))
    _, text_offset, text_size = read_sections(full)[".text"]
    code = full.read_bytes()[text_offset : text_offset + text_size]

    if kind == "dwz":
        shutil.copy(full, host / "duplicate")
        run("dwz", "-m", "common.debug", "shop", "duplicate", cwd=host)
        assert b"SECRET" in (host / "common.debug").read_bytes()
    stripped = make_stripped_copy(full, host / "bin/shop")
    if kind == "dwp":
        run("llvm-dwp-19", "constants.dwo", "-o", "bin/shop.dwp", cwd=host)
    if kind == "debug_link":
        run("objcopy", "-R", ".note.gnu.build-id", full)
        run("objcopy", f"--add-gnu-debuglink={full}", stripped)
    spool = write_address_spool(host / "spool", stripped, get_code_addresses(stripped))
    bobbin("pack", "--spool", spool, "--debug-dir", host, "-o", tmp_path / "pack")
    shutil.rmtree(host)

    members = sg.decode_pack((tmp_path / "pack").read_bytes())
    debug_files = [data for name, data in members.items() if name.startswith("debug/")]
    assert len(debug_files) == (2 if kind in ("dwz", "dwo", "dwp") else 1)
    assert not any(b"SECRET" in data or code in data for data in debug_files)
    assert read_report_locations(tmp_path / "pack") == expected


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A program that spins in checkout() and is no longer at its recorded path, and its spool."""
    directory = tmp_path_factory.mktemp("recorded")
    program = compile_workload(directory / "shop", "spinner.c", "-DNAME=checkout")
    record(directory / "spool", program, 100)
    bundle_name = find_bundle(directory / "spool", program).name
    return program.rename(directory / "moved"), directory / "spool", bundle_name


@pytest.mark.parametrize("damage", ["flipped_name", "flipped_last_bit", "truncated", "swapped"])
def test_corrupt_bundle_is_reported_and_never_used(tmp_path, recorded, damage):
    program, original_spool, bundle_name = recorded
    spool = Path(shutil.copytree(original_spool, tmp_path / "spool"))
    bundle = spool / "objects" / bundle_name
    data = bundle.read_bytes()
    other = next(path for path in bundle.parent.iterdir() if path != bundle)
    bundle.write_bytes(
        {
            "flipped_name": data.replace(b"checkout\0", b"checkgut\0"),
            "flipped_last_bit": data[:-1] + bytes([data[-1] ^ 1]),
            "truncated": data[: len(data) // 2],
            "swapped": other.read_bytes(),
        }[damage]
    )

    assert "damaged" in bobbin("report", spool).stderr
    frames = [f for s in read_samples(spool) for f in s["frames"] if f["object"].endswith("/shop")]
    assert frames and not any(frame["function"] for frame in frames)
    assert bundle_name in bobbin("inspect", "--check", spool, status=1).stderr
    assert "is damaged" in bobbin("pack", "--spool", spool, "-o", tmp_path / "pack").stderr
    bobbin("inspect", "--check", tmp_path / "pack", status=1)
    assert count_function_samples("checkout", spool, "--binary", program) > 0


def test_recording_again_replaces_a_corrupt_bundle(tmp_path, recorded):
    program, original_spool, bundle_name = recorded
    spool = Path(shutil.copytree(original_spool, tmp_path / "spool"))
    bundle = spool / "objects" / bundle_name
    intact = bundle.read_bytes()
    bundle.write_bytes(intact.replace(b"checkout\0", b"checkgut\0"))
    record(spool, program, 100)
    assert bundle.read_bytes() == intact


def test_file_without_build_id_is_not_trusted_by_its_path(tmp_path):
    """The two builds have the same size and the same first and last 4 KiB."""
    flags = "-Wl,--build-id=none", "-static"
    program = compile_workload(tmp_path / "shop", "spinner.c", "-DNAME=checkout", *flags)
    record(tmp_path / "spool", program, 100)
    find_bundle(tmp_path / "spool", program).unlink()
    identity = replace(sg.elf_file(program), content_id=None)
    program.write_bytes(program.read_bytes().replace(b"checkout\0", b"shipping\0"))
    assert replace(sg.elf_file(program), content_id=None) == identity
    assert count_function_samples("shipping", tmp_path / "spool") == 0


def test_padding_of_a_large_program_is_not_read(tmp_path):
    program = compile_workload(tmp_path / "large", "spinner.c")
    os.truncate(program, 1500 << 20)
    record(tmp_path / "spool", program, 100)
    assert int(run(require_program("fincore"), "-bno", "RES", program).stdout) < 32 << 20
    program.unlink()
    assert count_function_samples("spin", tmp_path / "spool") > 0


def list_child_pids(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def test_file_with_unfinished_bundle_is_reported_and_repairable(tmp_path):
    """strace delays ftruncate(), which only the jobs that write a bundle call."""
    require_root()
    program = compile_workload(tmp_path / "shop", "spinner.c", "-DNAME=checkout")
    spool = tmp_path / "spool"
    script = f"echo started; read line; {program} 200; read line; echo finished"
    command = [BOBBIN, "record", "--spool", spool, "--", "sh", "-c", script]
    with run_in_background(*command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as recorder:
        assert recorder.stdout.readline() == "started\n"
        (server,) = (
            pid
            for pid in list_child_pids(recorder.pid)
            if Path(f"/proc/{pid}/comm").read_text() == "bobbin-examine\n"
        )
        strace = [require_program("strace"), "-f", "-o/dev/null", "-etrace=ftruncate"]
        strace += ["-einject=ftruncate:delay_enter=600s", f"-p{server}"]
        with run_in_background(*strace, stderr=subprocess.PIPE) as tracer:
            assert "attached" in tracer.stderr.readline()
            print(file=recorder.stdin, flush=True)
            wait_until(
                lambda: any(
                    f["path"] == str(program) and f["build_id"] for f in inspect(spool)["files"]
                ),
                "the program's build ID",
            )
            print(file=recorder.stdin, flush=True)
            assert recorder.stdout.readline() == "finished\n"

            def interrupt_wait_for_bundles():
                recorder.send_signal(signal.SIGTERM)
                return recorder.poll() is not None

            wait_until(interrupt_wait_for_bundles, "the recorder to exit")
        errors = recorder.stderr.read()

    assert re.search(rf"no symbols for {program}: .*--binary", errors)
    summary = find_file(spool, program)
    assert (summary["bundle"], summary["build_id"]) == ("unfinished", read_build_id(program))
    bobbin("inspect", "--check", spool, status=1)
    moved = program.rename(tmp_path / "moved")
    assert count_function_samples("checkout", spool) == 0
    assert count_function_samples("checkout", spool, "--binary", moved) > 0


@pytest.mark.parametrize(
    ("lease", "expected_states"), [("write", {"unreachable", "not_elf"}), ("read", {"not_elf"})]
)
def test_lease_on_a_mapped_file_is_not_broken(tmp_path, lease, expected_states):
    program = compile_workload(tmp_path / "holder", "symbols/lease_holder.c")
    record(tmp_path / "spool", program, tmp_path / "code", lease)
    summary = find_file(tmp_path / "spool", tmp_path / "code")
    # A retry can open the file once the program has exited.
    assert summary["leaf_samples"] > 0 and summary["bundle"] in expected_states


def test_lease_on_a_program_that_the_command_only_names_is_not_broken(tmp_path):
    leased = shutil.copy("/bin/true", tmp_path / "python3")
    with open(leased, "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # ignored, unlike SIGIO
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        record(tmp_path / "spool", "sh", "-c", f"true || {leased}", leased)
        assert fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_WRLCK
