"""The DWARF reader: comparison with llvm-symbolizer, and corrupt input."""

import json
import random
import struct
import subprocess
import zlib

import pytest

from support.base import BOBBIN, bobbin, require_program, run
from support.measure import cost_of
from support.recording import get_fraction, get_function_names, read_samples, record
from support.segments import compress
from support.symbols import (
    FREESTANDING,
    ICF_SUFFIX,
    LARGE_BINARIES,
    SOURCES,
    build_shop,
    find_large_binary,
    find_llvm_mismatches,
    find_symbol_address,
    format_addresses,
    get_code_addresses,
    get_inline_chains,
    get_system_debug_path,
    has_lines,
    matches_reference,
    parse_frames,
    read_sections,
    read_symbol_table,
    symbolize,
    symbolize_text_section,
    symbolize_with_llvm,
    to_locations,
)

MIB = 1 << 20
SHF_COMPRESSED = 0x800


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return build_shop(tmp_path_factory.mktemp("shop"))


def replace_section(program, copy, name, data, flags=0):
    """Copies `program`, replacing the contents of section `name` with `data` at an odd offset."""
    image = bytearray(program.read_bytes())
    _, offset, size = read_sections(program)[name]
    header = image.rindex(struct.pack("<QQ", offset, size)) - 24
    image += b"\0" * (1 - len(image) % 2)
    struct.pack_into("<QQQQ", image, header + 8, flags, 0, len(image), len(data))
    copy.write_bytes(image + data)
    return copy


def replace_with_compressed(program, copy, name, kind, size, stream):
    header = struct.pack("<QQQ", {"zlib": 1, "zstd": 2, "other": 77}[kind], size, 1)
    return replace_section(program, copy, name, header + stream, SHF_COMPRESSED)


def read_section_bytes(program, name):
    _, offset, size = read_sections(program)[name]
    return program.read_bytes()[offset : offset + size]


def measure_peak_mib(directory, program, addresses):
    (directory / "addresses").write_text(format_addresses(addresses))
    return cost_of(BOBBIN, "symbolize", "--exe", program, stdin=directory / "addresses").peak_mib


LINKERS = {"gcc": ["bfd", "mold"], "clang-19": ["bfd", "lld-19", "mold"]}
BUILDS = [
    *((cc, f"-gdwarf-{v} -fuse-ld={ld}") for cc in LINKERS for ld in LINKERS[cc] for v in (4, 5)),
    *((cc, flags) for cc in LINKERS for flags in ("-gdwarf-2", "-gdwarf-3", "-gdwarf64", "-O0")),
    *((cc, "-ffunction-sections -Wl,--gc-sections -no-pie") for cc in LINKERS),
    *((cc, f"-gdwarf-{v} -gsplit-dwarf -ffunction-sections") for cc in LINKERS for v in (4, 5)),
    ("gcc", "-B/usr/lib/llvm-19/bin -fuse-ld=lld"),
    ("gcc", "-fdebug-types-section"),
    ("gcc", "-flto"),
    ("gcc", "-flto -gdwarf-4"),
    ("clang-19", "-flto -fuse-ld=lld-19"),
    ("clang-19", "-gline-tables-only"),
    *(("clang-19", f"--target={cpu}-linux-gnu {FREESTANDING}") for cpu in ("aarch64", "i386")),
]


@pytest.mark.parametrize(("compiler", "flags"), BUILDS)
def test_c_matches_llvm_at_every_address(tmp_path, compiler, flags):
    program = build_shop(tmp_path, *flags.split(), compiler=compiler)
    actual = symbolize_text_section(program)
    assert ("scramble", "mix", "serve") in get_inline_chains(actual)
    if "-flto" in flags:
        assert ("scramble", "mix", "digest", "serve") in get_inline_chains(actual)
    # llvm-symbolizer misreads the ranges in GCC's split units, so it reads a non-split build.
    unsplit_flags = [flag for flag in flags.split() if flag != "-gsplit-dwarf"]
    reference = (
        build_shop(tmp_path, *unsplit_flags, compiler=compiler) if "split" in flags else program
    )
    expected = symbolize_with_llvm(reference, get_code_addresses(reference))
    assert [
        pair for pair in zip(actual, expected, strict=True) if not matches_reference(*pair)
    ] == []


@pytest.mark.parametrize(
    ("compiler", "flags"), [("g++", "-fuse-ld=bfd"), ("clang++-19", "-fuse-ld=lld-19")]
)
def test_cpp_matches_llvm_at_every_address(tmp_path, compiler, flags):
    program = build_shop(tmp_path, flags, compiler=compiler, sources=["shapes.cc"])
    assert find_llvm_mismatches(program, get_code_addresses(program)) == []
    local = [
        c
        for c in get_inline_chains(symbolize_text_section(program))
        if "Square::area(int) const" in (c[-1] or "")
    ]
    assert any(len(chain) > 1 for chain in local)


def test_rust_with_lto_matches_llvm(tmp_path):
    program = tmp_path / "tally"
    run(require_program("rustc"), "-g", "-O", "-Clto", SOURCES / "tally.rs", "-o", program)
    assert find_llvm_mismatches(program, get_code_addresses(program, 3000)) == []
    start, size, _ = next(row for row in read_symbol_table(program) if "add_words" in row[2])
    actual = get_inline_chains(
        to_locations(parse_frames(symbolize(program, range(start, start + size))))
    )
    assert max(map(len, actual)) > 3
    assert {chain[-1].replace("<", "").replace(">", "") for chain in actual} == {
        "tally::counting::Tally::add_words"
    }


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("glibc", 5000),
        ("libstd", 2000),
        *(pytest.param(name, 100_000, marks=pytest.mark.slow) for name in LARGE_BINARIES),
    ],
)
def test_large_binaries_match_llvm(name, count):
    binary = find_large_binary(name)
    addresses = get_code_addresses(binary, count)
    actual = find_llvm_mismatches(binary, addresses, "--no-cache")
    assert len(actual) <= count // 1000, actual[:3]


def test_outermost_function_is_a_symtab_alias_of_the_address():
    binary = find_large_binary("glibc")
    table = [row for row in read_symbol_table(get_system_debug_path(binary)) if row[1]]
    chosen = random.Random(1).sample(table, 500)
    results = parse_frames(symbolize(binary, [start + size // 2 for start, size, _ in chosen]))
    for (start, size, _), frames in zip(chosen, results, strict=True):
        aliases = [
            name for offset, length, name in table if 0 <= start + size // 2 - offset < length
        ]
        actual = frames[-1]["function"].removesuffix(ICF_SUFFIX)
        assert actual in aliases + [name.split(".")[0] for name in aliases]


@pytest.mark.parametrize(("compiler", "name"), [("gcc", "check"), ("g++", "check(int)")])
def test_cold_part_is_attributed_to_its_function(tmp_path, compiler, name):
    source = """
        static __attribute__((noipa)) int check(int x) { if (x) __builtin_abort(); return 0; }
        int main(int argc, char **argv) { return check(argc); }
    """
    (tmp_path / "cold.c").write_text(source)
    program = build_shop(tmp_path, compiler=compiler, sources=[tmp_path / "cold.c"])
    [cold] = [
        address for address, _, symbol in read_symbol_table(program) if symbol.endswith(".cold")
    ]
    assert get_inline_chains(to_locations(parse_frames(symbolize(program, [cold])))) == {(name,)}


def test_constprop_clone_is_attributed_to_its_function(tmp_path):
    source = """
        namespace { __attribute__((noinline)) int scale(int x, int by) { return x * x / by; } }
        int main(int argc, char **argv) { return scale(argc, 7); }
    """
    (tmp_path / "copy.c").write_text(source)
    program = build_shop(tmp_path, compiler="g++", sources=[tmp_path / "copy.c"])
    [copy] = [
        address for address, _, symbol in read_symbol_table(program) if ".constprop" in symbol
    ]
    assert get_inline_chains(to_locations(parse_frames(symbolize(program, [copy])))) == {
        ("(anonymous namespace)::scale(int, int)",)
    }


def test_no_inlines_returns_outermost_frame_with_call_line(shop):
    assert symbolize_text_section(shop, "--no-inlines") == [
        frames[-1:] for frames in symbolize_text_section(shop)
    ]


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("compiler", "linker"),
    [("gcc", "bfd"), ("gcc", "gold"), ("gcc", "mold"), ("clang-19", "lld-19")],
)
def test_discarded_function_range_does_not_shadow_live_code(tmp_path, compiler, linker, version):
    flags = f"-gdwarf-{version} -ffunction-sections -Wl,--gc-sections -fuse-ld={linker}".split()
    program = build_shop(tmp_path, *flags, compiler=compiler, sources=["dropped.c"])
    start, size, _ = next(row for row in read_symbol_table(program) if row[2] == "main")
    assert start < 0x4000 and "dropped" not in [name for *_, name in read_symbol_table(program)]
    for address, frames in zip(
        get_code_addresses(program), symbolize_text_section(program), strict=True
    ):
        [(function, _, line, _, _)] = frames
        if 0 <= address - start < size:
            assert function == "main" and line >= 7
        else:
            assert function != "dropped" and line is None


def test_units_missing_from_debug_aranges_are_found(tmp_path):
    run("gcc", "-O2", "-g", "-c", SOURCES / "shop.c", cwd=tmp_path)
    run("clang-19", "-O2", "-g", "-c", SOURCES / "digest.c", cwd=tmp_path)
    run("gcc", "shop.o", "digest.o", "-o", "shop", cwd=tmp_path)
    assert run("readelf", "-wr", tmp_path / "shop").stdout.count("Offset into") == 1
    actual = get_inline_chains(symbolize_text_section(tmp_path / "shop"))
    assert {("scramble", "mix", "serve"), ("scramble", "mix", "checksum")} <= actual


@pytest.mark.parametrize("kind", ["zlib", "zlib-gnu", "zstd"])
def test_compressed_sections(tmp_path, shop, kind):
    compressed, linked = tmp_path / "compressed", tmp_path / "linked"
    run("objcopy", f"--compress-debug-sections={kind}", shop, compressed)
    assert compressed.stat().st_size < shop.stat().st_size
    assert symbolize_text_section(compressed) == symbolize_text_section(shop)
    if kind != "zlib-gnu":
        flags = "-fuse-ld=mold", f"-Wl,--compress-debug-sections={kind}"
        program = build_shop(linked, *flags)
        assert symbolize_text_section(program) == symbolize_text_section(
            build_shop(linked, flags[0], name="plain")
        )


def test_several_zstd_frames_unaligned(tmp_path, shop):
    info = read_section_bytes(shop, ".debug_info")
    frames = b"".join(compress(info[offset : offset + 100]) for offset in range(0, len(info), 100))
    compressed = replace_with_compressed(
        shop, tmp_path / "compressed", ".debug_info", "zstd", len(info), frames
    )
    assert symbolize_text_section(compressed) == symbolize_text_section(shop)


def make_type_unit(size):
    return struct.pack("<IHBB", size - 4, 5, 2, 8).ljust(size, b"\0")


@pytest.mark.parametrize("kind", ["zlib", "zstd"])
@pytest.mark.unsanitized
def test_memory_is_independent_of_uncompressed_size(tmp_path, shop, kind):
    parts = [make_type_unit(MIB)] * 200 + [read_section_bytes(shop, ".debug_info")]
    if kind == "zlib":
        compressor = zlib.compressobj(1)
        stream = b"".join(map(compressor.compress, parts)) + compressor.flush()
    else:
        stream = b"".join(map(compress, parts))
    huge = replace_with_compressed(
        shop, tmp_path / "huge", ".debug_info", kind, sum(map(len, parts)), stream
    )
    assert measure_peak_mib(tmp_path, huge, get_code_addresses(shop)) < 24
    assert symbolize_text_section(huge, "--no-cache") == symbolize_text_section(shop)


@pytest.mark.unsanitized
def test_oversized_unit_is_streamed(tmp_path, shop):
    info = read_section_bytes(shop, ".debug_info")
    end = 4 + int.from_bytes(info[:4], "little")
    info = struct.pack("<I", 64 * MIB) + info[4:end].ljust(64 * MIB, b"\0") + info[end:]
    stream = zlib.compress(info, 1)
    huge = replace_with_compressed(
        shop, tmp_path / "huge", ".debug_info", "zlib", len(info), stream
    )
    assert measure_peak_mib(tmp_path, huge, get_code_addresses(shop)) < 24
    assert symbolize_text_section(huge, "--no-cache") == symbolize_text_section(shop)


@pytest.mark.slow
def test_librbd_fits_in_128_mib(tmp_path):
    binary = find_large_binary("librbd")
    assert measure_peak_mib(tmp_path, binary, get_code_addresses(binary, 100_000)) <= 128


@pytest.mark.parametrize("kind", ["zlib", "zstd"])
def test_single_address_queries_match_batch_results(tmp_path, kind):
    binary, debug = find_large_binary("glibc"), tmp_path / "libc.debug"
    run("objcopy", "--decompress-debug-sections", get_system_debug_path(binary), debug)
    run("objcopy", f"--compress-debug-sections={kind}", debug)
    addresses, results = get_code_addresses(binary, 300), []
    command = [BOBBIN, "symbolize", "--exe", debug, "--json", "--no-cache"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        for address in addresses:
            print(hex(address), file=child.stdin, flush=True)
            results.append(json.loads(child.stdout.readline())["frames"])
    assert to_locations(results) == to_locations(parse_frames(symbolize(binary, addresses)))


def generate_corrupt_copies(shop, copy):
    """Rewrites `copy` with each kind of corruption, and yields it with the expected message."""
    info, strings = read_section_bytes(shop, ".debug_info"), read_section_bytes(shop, ".debug_str")
    for name in ".debug_info", ".debug_abbrev", ".debug_line", ".debug_str", ".debug_rnglists":
        data = read_section_bytes(shop, name)
        yield replace_section(shop, copy, name, data[: len(data) // 8]), "damaged"
        yield replace_section(shop, copy, name, b"\xff" * len(data)), "damaged"
    for kind, stream in ("zlib", zlib.compress(info)), ("zstd", compress(info)):
        yield (
            replace_with_compressed(shop, copy, ".debug_info", kind, len(info), stream[:-40]),
            "damaged",
        )
        yield replace_with_compressed(shop, copy, ".debug_info", kind, 1 << 60, stream), "limits"
    yield (
        replace_with_compressed(shop, copy, ".debug_info", "other", len(info), info),
        "unknown format",
    )
    altered = zlib.compress(strings, 0).replace(b"scramble", b"scrAmble")
    yield (
        replace_with_compressed(shop, copy, ".debug_str", "zlib", len(strings), altered),
        "damaged",
    )
    bomb = compress(struct.pack("<IHBB", 2000 * MIB, 5, 1, 8).ljust(MIB, b"\1"))
    bomb += compress(b"\1" * MIB) * 2000
    yield replace_with_compressed(shop, copy, ".debug_info", "zstd", 2001 * MIB, bomb), "damaged"


def test_corrupt_dwarf_falls_back_to_symbol_table(tmp_path, shop):
    addresses = get_code_addresses(shop)
    for copy, message in generate_corrupt_copies(shop, tmp_path / "damaged"):
        result = symbolize(copy, addresses)
        actual = to_locations(parse_frames(result))
        assert result.stderr.count("\n") == 1 and message in result.stderr
        assert str(copy) in result.stderr
        assert not has_lines(actual) and ("serve",) in get_inline_chains(actual)
        assert measure_peak_mib(tmp_path, copy, addresses) < 64


def test_unit_of_unknown_version_does_not_affect_other_units(tmp_path, shop):
    info = read_section_bytes(shop, ".debug_info")
    copy = replace_section(shop, tmp_path / "copy", ".debug_info", info[:4] + b"\x09" + info[5:])
    result = symbolize(
        copy, [find_symbol_address(shop, "serve"), find_symbol_address(shop, "checksum")]
    )
    assert [bool(frames[0]["line"]) for frames in parse_frames(result)] == [False, True]
    assert "DWARF 2 to 5" in result.stderr


def test_random_corruption_never_fails_the_command(tmp_path, shop):
    rng, image = random.Random(4), shop.read_bytes()
    first = read_sections(shop)[".debug_aranges"][1]
    text = format_addresses(get_code_addresses(shop))
    for _ in range(100):
        damaged = bytearray(image)
        for _ in range(rng.choice([1, 4, 30])):
            damaged[rng.randrange(first, len(image))] = rng.randrange(256)
        (tmp_path / "damaged").write_bytes(damaged)
        result = bobbin("symbolize", "--exe", tmp_path / "damaged", "--json", input=text)
        assert len(parse_frames(result)) == text.count("\n")


def test_recording_has_inlined_frames_after_program_is_deleted(tmp_path):
    program = build_shop(tmp_path, "-gz")
    record(tmp_path / "spool", program, *["order"] * 15_000)
    program.unlink()
    samples = read_samples(tmp_path / "spool")
    assert (
        get_fraction(
            samples, lambda sample: get_function_names(sample)[1:4] == ["mix", "serve", "main"]
        )
        > 0.5
    )
    leaves = [s["frames"][0] for s in samples if s["frames"][0]["function"] == "scramble"]
    assert {(f["file"], f["inlined"]) for f in leaves} == {(str(SOURCES / "mix.h"), True)}
