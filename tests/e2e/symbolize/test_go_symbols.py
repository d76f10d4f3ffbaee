"""`bobbin symbolize` on Go programs, compared with the runtime's results and with DWARF."""

import json
import random
import re
import shutil
import struct

import pytest

from support import toolchains
from support.base import bobbin, require_program, run
from support.runtimes.go import (
    ALL_BUILDS,
    DEFAULT_VERSIONS,
    SOURCES,
    Build,
    find_elf_section,
    parse_oracle_frames,
    read_load_segments,
)


def symbolize(path, addresses, *options):
    text = "".join(f"{address:x}\n" for address in addresses)
    result = bobbin("symbolize", "--exe", path, "--json", "--no-cache", *options, input=text)
    return [json.loads(line)["frames"] for line in result.stdout.splitlines()], result.stderr


def read_runtime_frames(build):
    """{ELF address: (function, file, line)} as reported by the program's runtime."""
    output = run(*build.get_command(), env={"SCAN_ADDRESSES": 1}).stderr
    path = build.build_package()
    start = re.search(rf"^(\w+)-.* {re.escape(str(path))}$", output, re.M)[1]
    bias = int(start, 16) - read_load_segments(path)[0][2]
    frames = {pc - bias: tuple(rest) for pc, *rest in parse_oracle_frames(output, "scan")}
    # Padding and C code have no line, and the runtime treats name offset 0 as no name.
    return {address: frame for address, frame in frames.items() if frame[0] and frame[2] > 0}


def assert_symbolizes_to(path, expected, *options):
    assert len(expected) > 1000
    results, _ = symbolize(path, expected, *options)
    actual = [
        frames and (frames[0]["function"], frames[0]["file"], frames[0]["line"])
        for frames in results
    ]
    assert dict(zip(expected, actual, strict=True)) == expected
    assert {frame["type"] for frames in results for frame in frames} == {"go"}
    assert sum(len(frames) > 1 for frames in results) > len(results) / 20


@pytest.mark.parametrize("build", ALL_BUILDS)
def test_frames_match_runtime_symbolization(build):
    shortens_brackets = toolchains.get_go_toolchain(build.version).release >= (1, 18)
    assert_symbolizes_to(
        build.build_package(),
        read_runtime_frames(build),
        *([] if shortens_brackets else ["--no-demangle"]),
    )


def remove_section_table(data):
    struct.pack_into("<Q", data, 0x28, 0)


def rename_pclntab(data):
    offset = data.rindex(b".gopclntab\0")
    data[offset : offset + 10] = b".something"


@pytest.mark.parametrize("version", DEFAULT_VERSIONS)
@pytest.mark.parametrize(
    ("patch", "stripped"),
    [(remove_section_table, True), (rename_pclntab, True), (rename_pclntab, False)],
)
def test_table_is_found_without_its_section(tmp_path, version, patch, stripped):
    build = Build(version, stripped=stripped)
    data = bytearray(build.build_package().read_bytes())
    patch(data)
    (tmp_path / "changed").write_bytes(data)
    assert_symbolizes_to(tmp_path / "changed", read_runtime_frames(build))


@pytest.mark.parametrize(
    ("version", "cpu"),
    [("1.19", "amd64"), ("newest", "amd64")]
    + [pytest.param("newest", cpu, marks=pytest.mark.slow) for cpu in ("arm64", "386")],
)
def test_inline_chains_match_dwarf(tmp_path, version, cpu):
    go = toolchains.get_go_toolchain(version)
    program = go.build(SOURCES / "frames", "-ldflags=-compressdwarf=false", env={"GOARCH": cpu})
    run(require_program("llvm-strip-19"), "--strip-all", program, "-o", tmp_path / "stripped")
    text = find_elf_section(program, ".text")
    addresses = random.Random(1).sample(range(text.address, text.address + text.size), 5000)
    results, _ = symbolize(tmp_path / "stripped", addresses, "--no-demangle")
    llvm_result = run(
        *(require_program("llvm-symbolizer-19"), "--output-style=JSON", "--obj", program),
        input="".join(f"{address:#x}\n" for address in addresses),
    )

    compared_count = match_count = 0
    for frames, line in zip(results, llvm_result.stdout.splitlines(), strict=True):
        expected = [(f["FunctionName"], f["Line"]) for f in json.loads(line)["Symbol"]]
        actual = [(frame["function"], frame["line"]) for frame in frames]
        if actual[0][0]:  # otherwise the address is padding
            # The outermost name is the symbol's, which may have an ABI suffix.
            expected[-1] = (expected[-1][0].removesuffix(".abi0"), expected[-1][1])
            compared_count += 1
            match_count += actual == expected
    assert compared_count > 4500
    assert match_count / compared_count > 0.99
    assert max(map(len, results)) >= 4


def test_start_lines_point_to_function_declarations():
    build = Build("newest")
    results, _ = symbolize(build.build_package(), read_runtime_frames(build))
    frames = [f for frames in results for f in frames if f["file"].endswith("/runtime/malloc.go")]
    source = (toolchains.get_go_toolchain().root / "src/runtime/malloc.go").read_text().split("\n")
    assert {frame["inlined"] for frame in frames} == {True, False}
    for frame in frames:
        assert re.search(r"\b(func|defer|go)\b", source[frame["start_line"] - 1]), frame
        assert frame["start_line"] <= frame["line"]


@pytest.mark.parametrize("version", DEFAULT_VERSIONS)
def test_c_functions_in_go_program_are_native_frames(version):
    program = Build(version, "exe", "external", stripped=False).build_package("scenarios")
    symbols = [line.split() for line in run("nm", program).stdout.splitlines()]
    expected = {"c_spin", "c_call_back", "x_cgo_init", "_start"}
    addresses = {row[2]: int(row[0], 16) for row in symbols if row[-1] in expected}
    results, _ = symbolize(program, addresses.values())
    actual = [(frames[-1]["type"], frames[-1]["function"]) for frames in results]
    assert actual == [("native", name) for name in addresses]
    assert len(actual) == len(expected)


def patch_pclntab(tmp_path, build, offset, replacement):
    path = shutil.copy(build.build_package(), tmp_path)
    with open(path, "r+b") as file:
        file.seek(find_elf_section(path, ".gopclntab").offset + offset)
        file.write(replacement)
    return path


@pytest.mark.parametrize(
    ("offset", "replacement", "message"),
    [
        (0, b"\xf2", "unknown format"),  # a future magic number
        (0, b"\xfb", "unknown format"),  # Go 1.15
        (8, b"\x07\0", "is damaged"),  # the count of functions
        (32, b"\xff" * 8, "is damaged"),  # the offset of the name table
    ],
)
def test_invalid_pclntab_is_reported_and_yields_no_symbols(tmp_path, offset, replacement, message):
    build = Build("newest")
    path = patch_pclntab(tmp_path, build, offset, replacement)
    results, errors = symbolize(path, read_runtime_frames(build))
    assert message in errors
    assert not any(frame["function"] for frames in results for frame in frames)


def test_pclntab_corruption_affects_only_overwritten_functions(tmp_path):
    build = Build("newest")
    expected = read_runtime_frames(build)
    header = find_elf_section(build.build_package(), ".gopclntab").offset
    count, functions = struct.unpack_from("<Q48xQ", build.build_package().read_bytes(), header + 8)
    path = patch_pclntab(tmp_path, build, functions + 8 * count + 20000, b"\xff" * 20000)
    results, errors = symbolize(path, expected)
    symbolized = {a: f[0] for a, f in zip(expected, results, strict=True) if f and f[0]["function"]}
    assert "is damaged" in errors
    assert len(expected) / 2 < len(symbolized) < len(expected)
    assert all(frame["function"] == expected[address][0] for address, frame in symbolized.items())
