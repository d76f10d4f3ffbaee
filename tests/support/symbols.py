"""Helpers that run `bobbin symbolize` and the reference tools that it is compared with."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

from support.base import WORKLOADS, bobbin, require_program, run, skip_or_fail
from support.recording import read_samples
from support.segments import START_NS, Frame, Sample, Segment, elf_file, write_spool

SOURCES = WORKLOADS / "symbols"
LARGE_BINARIES = ["glibc", "python3.11", "libstd", "librbd"]
FREESTANDING = "-fPIC -shared -nostdlib -fuse-ld=lld-19"  # links for any CPU
ICF_SUFFIX = " [or an identical function]"
SYSTEM_DEBUG = Path("/usr/lib/debug/.build-id")


def read_build_id(path):
    return re.search(r"Build ID: (\w+)", run("readelf", "-n", path, status=None).stdout)[1]


def get_system_debug_path(path):
    """Returns the path at which a debug package installs the debug file of `path`."""
    digits = read_build_id(path)
    return SYSTEM_DEBUG / digits[:2] / f"{digits[2:]}.debug"


def find_large_binary(name):
    """Returns the path of `name`, one of LARGE_BINARIES. Requires its debug package."""
    if name == "libstd":
        sysroot = Path(run(require_program("rustc"), "--print", "sysroot").stdout.strip())
        return next(sysroot.glob("lib/**/libstd-*.so"), None) or skip_or_fail(
            "needs Rust's libstd.so"
        )
    pattern, package = {
        "glibc": ("lib/*-linux-gnu/libc.so.6", "libc6-dbg"),
        "python3.11": ("bin/python3.11", "python3.11-dbg"),
        "librbd": ("lib/*-linux-gnu/librbd.so.1", "librbd1-dbg"),
    }[name]
    paths = [path for path in Path("/usr").glob(pattern) if get_system_debug_path(path).exists()]
    return paths[0] if paths else skip_or_fail(f"needs {package}")


def read_sections(path):
    """{name: (address, offset, size)}"""
    table = run("readelf", "-SW", path, status=None).stdout
    rows = re.findall(r"\] (\S+) +\S+ +([0-9a-f]{8,}) ([0-9a-f]+) ([0-9a-f]+)", table)
    return {name: tuple(int(number, 16) for number in numbers) for name, *numbers in rows}


def get_code_addresses(path, count=None, seed=1):
    """Returns `count` random addresses in .text, or all of them if `count` is None."""
    start, _, size = read_sections(path)[".text"]
    if count is None:
        return list(range(start, start + size))
    rng = random.Random(seed)
    return [start + rng.randrange(size) for _ in range(count)]


def read_symbol_table(path):
    """[(address, size, name)] of the code symbols."""
    lines = run("nm", "-S", "--defined-only", path).stdout
    rows = re.findall(r"^(\w+) (?:(\w{8,}) )?[tTwWi] ([^@\n]+)", lines, re.MULTILINE)
    return [(int(address, 16), int(size or "0", 16), name) for address, size, name in rows]


def find_symbol_address(path, name):
    return next(address for address, _, symbol in read_symbol_table(path) if symbol == name)


def format_addresses(addresses):
    return "".join(f"{address:#x}\n" for address in addresses)


def parse_frames(result):
    return [json.loads(line)["frames"] for line in result.stdout.split("\n") if line]


def symbolize(path, addresses, *options, **kwargs):
    """Returns the completed process, whose output parse_frames() parses."""
    return bobbin(
        "symbolize", "--exe", path, "--json", *options, input=format_addresses(addresses), **kwargs
    )


def to_locations(results):
    """Reduces each frame to a tuple that omits the fields that depend on the path and hash."""
    keys = ("function", "file", "line", "column", "start_line")
    return [[tuple(frame[key] for key in keys) for frame in frames] for frames in results]


def symbolize_with_llvm(path, addresses):
    """Returns llvm-symbolizer's results in the format of to_locations(), with mangled names."""
    command = [require_program("llvm-symbolizer-19"), "--output-style=JSON", "--no-demangle"]
    output = run(*command, "--obj", path, input=format_addresses(addresses)).stdout
    keys = ("FunctionName", "FileName", "Line", "Column", "StartLine")
    return [
        [tuple(frame[key] or None for key in keys) for frame in json.loads(line)["Symbol"]]
        for line in output.splitlines()
    ]


def matches_reference(actual, reference):
    """Ignores the outermost function's name, because each tool may choose a different alias.

    Without DWARF, llvm-symbolizer reports the STT_FILE symbol as the file, and no line.
    """
    if len(actual) == len(reference) == 1 and actual[0][1] is None and reference[0][2] is None:
        return True
    return actual[:-1] == reference[:-1] and actual[-1][1:] == reference[-1][1:]


def find_llvm_mismatches(path, addresses, *options):
    """Returns (address, actual, llvm-symbolizer's result) for each mismatch."""
    result = symbolize(path, addresses, "--no-demangle", *options)
    assert result.stderr == ""
    rows = zip(
        addresses,
        to_locations(parse_frames(result)),
        symbolize_with_llvm(path, addresses),
        strict=True,
    )
    return [(hex(address), *pair) for address, *pair in rows if not matches_reference(*pair)]


def build_shop(directory, *flags, compiler="gcc", name="shop", sources=("shop.c", "digest.c")):
    """Builds a program of tests/workloads/symbols/, with any .dwo files in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    command = [require_program(compiler), "-O2", "-g", *flags]
    quiet = ["-Wno-unused-command-line-argument"] if "clang" in compiler else []
    run(*command, *quiet, "-c", *(SOURCES / source for source in sources), cwd=directory)
    objects = [Path(source).stem + ".o" for source in sources]
    run(*command, *quiet, "-Wl,--build-id", *objects, "-o", name, cwd=directory)
    return directory / name


def symbolize_text_section(path, *options, **kwargs):
    """Symbolizes every address of .text, and asserts that there is no warning."""
    result = symbolize(path, get_code_addresses(path), *options, **kwargs)
    assert result.stderr == ""
    return to_locations(parse_frames(result))


def get_inline_chains(results):
    """Returns the distinct inline chains, as tuples of function names."""
    return {tuple(frame[0] for frame in frames) for frames in results}


def has_lines(results):
    return any(frame[2] for frames in results for frame in frames)


def make_stripped_copy(path, copy):
    copy.parent.mkdir(parents=True, exist_ok=True)
    run("strip", path, "-o", copy)
    return copy


def write_address_spool(
    directory, path, addresses, *, has_bundle=True, mapping_path=None, kind="native"
):
    """Writes a spool with one sample at each ELF virtual address of the file."""
    file = replace(elf_file(path, mapping_path), gnu_build_id=bytes.fromhex(read_build_id(path)))
    if not has_bundle:
        file = replace(file, bundle="unreachable")
    offsets = [
        a - start + file_offset
        for a in addresses
        for file_offset, start, n in file.code
        if 0 <= a - start < n
    ]
    samples = [Sample(START_NS, (Frame(file, offset, kind),)) for offset in offsets]
    return write_spool(directory, [Segment(1, samples)], [path] if has_bundle else [])


def read_report_locations(*inputs_and_options, **kwargs):
    """Returns the frames of a report's samples in the format of to_locations(), by address."""
    samples = [sample["frames"] for sample in read_samples(*inputs_and_options, **kwargs)]
    return to_locations(sorted(samples, key=lambda frames: frames[0]["address"]))


def clear_unsymbolized(results):
    """Clears results without a function: a report shows only their address, without a line."""
    return [frames if frames[0][0] else [(None,) * 5] for frames in results]
