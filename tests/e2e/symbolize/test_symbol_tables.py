"""Symbolization from symbol tables, and the command-line interface of `bobbin symbolize`."""

import json
import re
import subprocess

import pytest

from support.base import BOBBIN, bobbin, require_program, run
from support.recording import read_samples
from support.symbols import (
    FREESTANDING,
    ICF_SUFFIX,
    SOURCES,
    build_shop,
    find_symbol_address,
    format_addresses,
    get_code_addresses,
    parse_frames,
    read_symbol_table,
    symbolize,
    symbolize_text_section,
    write_address_spool,
)
from support.usage import list_unlinked_files


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return build_shop(tmp_path_factory.mktemp("shop"))


def get_outermost_functions(path, addresses, *options):
    return [frames[-1]["function"] for frames in parse_frames(symbolize(path, addresses, *options))]


@pytest.mark.parametrize("flags", [[], ["-no-pie"], ["-fuse-ld=mold"], ["-static"]], ids=str)
def test_symbols_apply_only_within_their_size(tmp_path, flags):
    program = build_shop(tmp_path, "-g0", *flags)
    table = read_symbol_table(program)
    probes = [
        a for start, size, _ in table if size for a in (start, start + size - 1, start + size)
    ]
    for address, name in zip(probes, get_outermost_functions(program, probes), strict=True):
        sized = {n for start, size, n in table if 0 <= address - start < size}
        nearest = max(start for start, _, _ in table if start <= address)
        unsized = {n for start, size, n in table if start == nearest and not size}
        name = name and name.removesuffix(ICF_SUFFIX)
        assert name in (sized or unsized | {None}) or name.endswith("@plt"), hex(address)


def test_stripped_code_is_not_attributed_to_preceding_dynamic_symbol(tmp_path):
    full, stripped = tmp_path / "full.so", tmp_path / "stripped.so"
    sources = SOURCES / "unsized.s", SOURCES / "digest.c"
    run("gcc", "-shared", "-fPIC", "-fvisibility=hidden", *sources, "-o", full)
    run("strip", full, "-o", stripped)
    unsized, hidden = find_symbol_address(full, "unsized"), find_symbol_address(full, "checksum")
    assert unsized < hidden
    assert get_outermost_functions(full, [unsized + 2, hidden]) == ["unsized", "checksum"]
    assert get_outermost_functions(stripped, [unsized + 2, hidden]) == [None, None]


@pytest.mark.parametrize("linker", ["lld-19", "gold"])
@pytest.mark.parametrize("flags", ["-xc -g", "-xc", "-xc++ -g", "-xc++"])
def test_folded_functions_have_icf_suffix_and_aliases_do_not(tmp_path, flags, linker):
    program, source = tmp_path / "identical", SOURCES / "identical_functions.c"
    icf_flags = "-O2", "-ffunction-sections", f"-fuse-ld={linker}", "-Wl,--icf=all"
    run(require_program("clang-19"), *icf_flags, *flags.split(), source, "-o", program)
    (folded,), (aliased,) = (
        {address for address, _, name in read_symbol_table(program) if word in name}
        for word in ("price", "cart")
    )
    folded_frame, cart = (
        frames[0] for frames in parse_frames(symbolize(program, [folded, aliased]))
    )
    assert re.fullmatch(
        rf"price(_with_tax)?(\(int, int\))?{re.escape(ICF_SUFFIX)}", folded_frame["function"]
    )
    assert cart["function"] in ("cart", "cart::cart(int)")
    if "-g" in flags:
        declared = source.read_text().splitlines()[folded_frame["start_line"] - 1]
        assert re.match(r"\w+", folded_frame["function"])[0] + "(" in declared


def test_unsized_symbol_ends_at_distant_small_symbol(tmp_path):
    def define_function(name, size):
        return f".type {name},@function\n{name}: .skip {size}\n.size {name},{size}\n"

    text = ".text\nunsized: .skip 20000\n" + define_function("small", 8) + ".skip 20000\n"
    program = tmp_path / "sparse"
    run(
        "gcc",
        "-xassembler",
        "-nostdlib",
        "-static",
        "-Wl,-e0",
        "-o",
        program,
        "-",
        input=text + define_function("large", 20000),
    )
    start = find_symbol_address(program, "unsized")
    expected_names = {19000: "unsized", 20004: "small", 39000: None, 59000: "large"}
    for offset, name in expected_names.items():
        assert get_outermost_functions(program, [start + offset]) == [name]


@pytest.mark.parametrize("has_temporary_directory", [True, False])
def test_later_batches_resolve_a_table_in_hash_order(tmp_path, has_temporary_directory):
    """From the second batch on, the table is read from a sorted copy if one can be written."""
    names = [f"function_{number}" for number in range(5000)]
    source = tmp_path / "many.s"
    source.write_text(
        "".join(
            f".globl {name}, __{name}\n.type {name}, %function\n.type __{name}, %function\n"
            f"{name}: __{name}: .zero 12\n.size {name}, 8\n.size __{name}, 8\n"
            for name in names
        )
    )
    library = tmp_path / "many.so"
    run("gcc", "-shared", "-nostdlib", "-s", source, "-o", library)
    symbols = [line.split() for line in run("nm", "-D", library).stdout.splitlines()]
    starts = {name: int(address, 16) for address, _, name in symbols}

    env = {"TMPDIR": str(tmp_path if has_temporary_directory else tmp_path / "missing")}
    command = [BOBBIN, "symbolize", "--exe", library, "--json", "--no-cache"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=env, **pipes) as child:

        def query_functions(address):
            print(hex(address), file=child.stdin, flush=True)
            return [frame["function"] for frame in json.loads(child.stdout.readline())["frames"]]

        for name in [*names[::49], names[-1]]:
            assert query_functions(starts[name] + 7) == [name]
            assert query_functions(starts[name] + 8) == [None]
        assert len(list_unlinked_files(child.pid)) == has_temporary_directory


def test_public_alias_is_preferred():
    libc = run("gcc", "-print-file-name=libc.so.6").stdout.strip()
    exported = run("nm", "-D", "--defined-only", libc).stdout
    expected = ["malloc", "read", "write"]
    addresses = [int(re.search(rf"(\w+) . {name}@", exported)[1], 16) for name in expected]
    assert get_outermost_functions(libc, addresses) == expected


@pytest.mark.parametrize(
    "flags",
    ["", "-Wl,-z,now", "-fcf-protection -Wl,-z,ibtplt", "-fuse-ld=lld-19", "-fuse-ld=gold"],
)
def test_plt_stub_names_match_objdump(tmp_path, flags):
    program = build_shop(tmp_path, *flags.split(), compiler="clang-19")
    listing = run("objdump", "-d", "-j", ".plt", "-j", ".plt.sec", program).stdout
    stubs = {int(a, 16): name for a, name in re.findall(r"^(\w+) <(\w+@plt)>:", listing, re.M)}
    assert {"printf@plt", "abort@plt"} <= set(stubs.values())
    assert get_outermost_functions(program, [address + 1 for address in stubs]) == list(
        stubs.values()
    )


def test_arm64_plt_stubs(tmp_path):
    flags = "--target=aarch64-linux-gnu", *FREESTANDING.split()
    program = build_shop(tmp_path, *flags, compiler="clang-19")
    listing = run(require_program("llvm-objdump-19"), "-d", "-j", ".plt", program).stdout
    stubs = {int(a, 16): name for a, name in re.findall(r"^(\w+) <(\w+@plt)>:", listing, re.M)}
    assert "printf@plt" in stubs.values()
    assert get_outermost_functions(program, stubs) == list(stubs.values())


def test_cpp_demangling_matches_cxxfilt():
    library = run("g++", "-print-file-name=libstdc++.so").stdout.strip()
    addresses = get_code_addresses(library, 3000)
    mangled = [name or "" for name in get_outermost_functions(library, addresses, "--no-demangle")]
    assert sum(name.startswith("_Z") for name in mangled) > 1000
    expected = run("c++filt", "--no-verbose", input="\n".join(mangled) + "\n").stdout.splitlines()
    assert [name or "" for name in get_outermost_functions(library, addresses)] == expected


@pytest.mark.parametrize(
    ("mangled", "demangled"),
    [
        (
            "_ZN5tally8counting5Tally9add_words17h0123456789abcdefE",
            "tally::counting::Tally::add_words",
        ),
        ("_ZN4core3ptr13drop$LT$T$GT$17h0123456789abcdefE.llvm.123", "core::ptr::drop<T>"),
        (
            "_RNvMNtCs1234_5tally8countingNtB2_5Tally9add_words",
            "<tally::counting::Tally>::add_words",
        ),
        ("_ZN3foo3barEi.cold", "foo::bar(int) [clone .cold]"),
        ("_ZN3foo", "_ZN3foo"),
        ("i", "i"),
    ],
)
def test_demangling(tmp_path, shop, mangled, demangled):
    run("objcopy", "-g", f"--redefine-sym=serve={mangled}", shop, tmp_path / "renamed")
    assert get_outermost_functions(tmp_path / "renamed", [find_symbol_address(shop, "serve")]) == [
        demangled
    ]


def test_a_name_that_expands_exponentially_stays_mangled(tmp_path, shop):
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    name = "_Z1f1AIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in digits)
    run("objcopy", "-g", f"--redefine-sym=serve={name}", shop, tmp_path / "renamed")
    assert get_outermost_functions(tmp_path / "renamed", [find_symbol_address(shop, "serve")]) == [
        name
    ]


def test_control_and_invalid_utf8_bytes_in_names_are_escaped(tmp_path, shop):
    renamed, address = tmp_path / "renamed", find_symbol_address(shop, "serve")
    run("objcopy", "-g", b'--redefine-sym=serve=a\x1b[2J"\\\n\xff', shop, renamed)
    assert get_outermost_functions(renamed, [address]) == ['a\x1b[2J"\\\n\ufffd']
    text = bobbin("symbolize", "--exe", renamed, hex(address)).stdout
    assert text.count("\n") == 1 and "\x1b" not in text and "\\xff" in text


def test_json_frames_match_report_frames(tmp_path, shop):
    addresses = [find_symbol_address(shop, "serve") + offset for offset in range(0, 60, 3)]
    reported = [
        sample["frames"] for sample in read_samples(write_address_spool(tmp_path, shop, addresses))
    ]
    reported.sort(key=lambda frames: frames[0]["address"])
    assert parse_frames(symbolize(shop, addresses)) == reported


def test_text_output_shows_inline_chain(shop):
    locations = zip(get_code_addresses(shop), symbolize_text_section(shop), strict=True)
    address, frames = next((address, frames) for address, frames in locations if len(frames) == 3)
    lines = [
        f"{define_function} at {file}:{line}:{column}"
        for define_function, file, line, column, _ in frames
    ]
    expected = f"{address:#x} " + "\n  inlined into ".join(lines) + "\n0x0 ??\n"
    assert bobbin("symbolize", "--exe", shop, f"{address:x}", "0").stdout == expected


def test_results_preserve_input_order_and_duplicates(shop):
    addresses = get_code_addresses(shop, 5000)
    lines = symbolize(shop, addresses).stdout.splitlines()
    assert [json.loads(line)["address"] for line in lines] == addresses


@pytest.mark.parametrize(
    "template",
    ["{:x}\n{:x}", "\ufeff0X{:X}\r\n\r\n  0x{:016x} \r\n", "{:#x}, {:#x}\n", "{:x}\t{:x}\r"],
)
def test_address_formats_and_separators_are_accepted(shop, template):
    addresses = find_symbol_address(shop, "main"), find_symbol_address(shop, "serve")
    clean = bobbin("symbolize", "--exe", shop, input=format_addresses(addresses)).stdout
    assert bobbin("symbolize", "--exe", shop, input=template.format(*addresses)).stdout == clean


@pytest.mark.parametrize(
    "word", ["main", "0x", "-1", "1" * 17, "f" * 100_000], ids=lambda w: w[:17]
)
def test_invalid_address_is_reported_and_yields_empty_result(shop, word):
    text = f"0\n{word}\n{find_symbol_address(shop, 'main'):x}\n"
    result = bobbin("symbolize", "--exe", shop, "--json", input=text, status=1)
    assert "line 2" in result.stderr and "hex" in result.stderr
    assert [[f["function"] for f in frames] for frames in parse_frames(result)] == [
        [None],
        [],
        ["main"],
    ]


def test_each_result_is_flushed_before_next_input_line(shop):
    command = [require_program("timeout"), "60", BOBBIN, "symbolize", "--exe", shop, "--json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as child:
        for name in "main", "checksum", "main", "serve":
            print(hex(find_symbol_address(shop, name)), file=child.stdin, flush=True)
            assert json.loads(child.stdout.readline())["frames"][-1]["function"] == name
    assert child.returncode == 0


def test_invalid_arguments_report_their_cause(tmp_path, shop):
    (tmp_path / "script").write_text("#!/bin/sh\n" * 20)
    for arguments, status, message in [
        (["0"], 2, "--exe"),
        (["--exe", shop, "main"], 2, "'main' is not an address"),
        (["--exe", tmp_path / "absent", "0"], 1, "No such file"),
        (["--exe", tmp_path, "0"], 1, "Is a directory"),
        (["--exe", tmp_path / "script", "0"], 1, "ELF"),
        (["--exe", shop.parent / "shop.o", "0"], 1, "object file"),
        (["--exe", shop, "--debug-dir", tmp_path / "absent", "0"], 1, "--debug-dir"),
    ]:
        result = bobbin("symbolize", *arguments, status=status)
        assert message in result.stderr and result.stdout == ""
