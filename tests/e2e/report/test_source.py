"""--peek and --list, checked against `go tool pprof`; source files, checksums and source maps."""

import json
import os
import random
import re
import shutil

import pytest

from support import toolchains
from support.base import bobbin, require_program, run
from support.recording import read_samples, record
from support.runtimes.node import get_node_path, get_typescript_directory
from support.segments import START_NS, Frame, Sample, Segment, elf_file, write_spool
from support.symbols import find_symbol_address
from support.synthetic import Program, make_javascript_frame
from support.top import WEIGHT

NAMES = ["alpha", "beta", "gamma", "delta"]


def to_sample_count(weight):
    """Converts a weight such as "1.50 s" to samples of 10 ms."""
    number, _, unit = weight.partition(" ")
    return round(float(number) * (100 if unit == "s" else 0.1))


def read_listed_lines(*arguments, **kwargs):
    """Returns the self samples, total samples and text of each line that has samples."""
    output = bobbin("report", *arguments, **kwargs).stdout
    rows = re.findall(rf"^ *{WEIGHT} +{WEIGHT} +(\d+)(?:  (.*))?$", output, re.M)
    return {int(r[4]): (to_sample_count(r[0]), to_sample_count(r[2]), r[5]) for r in rows}


def write_samples(path, stacks, programs=()):
    return write_spool(path, [Segment(1, [Sample(START_NS, s) for s in stacks])], programs)


@pytest.fixture(scope="module")
def recursive(tmp_path_factory):
    """A directory with a spool of random recursive stacks, its pprof file and its source."""
    directory, rng = tmp_path_factory.mktemp("recursive"), random.Random(3)
    program = Program(directory, "/srv/any", NAMES)
    frames = [*NAMES, *(f"{name}'" for name in NAMES)]
    paths = [";".join(rng.choices(frames, k=rng.randint(1, 8))) for _ in range(600)]
    write_samples(directory / "spool", map(program.stack, paths), [program.elf])
    bobbin("report", directory / "spool", "-o", directory / "cpu.pprof")
    (directory / "program.c").write_text("".join(f"line {n}\n" for n in range(1, 50)))
    return directory


def run_pprof(directory, *options):
    options = "-sample_index=samples", "-nodefraction=0", "-edgefraction=0", *options
    go = toolchains.get_go_toolchain(toolchains.OLDEST)
    return go.run("tool", "pprof", *options, directory / "cpu.pprof").stdout


@pytest.mark.parametrize("filters", [{}, {"hide": "alpha", "ignore": "delta"}], ids=str)
def test_peek_agrees_with_go_tool_pprof(recursive, filters):
    options = [f"--{name}={pattern}" for name, pattern in filters.items()]
    output = run_pprof(recursive, "-peek=beta", *options)
    function = re.search(r"^ +(\d+) +\S+% +\S+% +(\d+) +\S+% +\| beta", output, re.M)
    expected_edges = {
        ("caller" if edge.start() < function.start() else "callee", edge[2], int(edge[1]))
        for edge in re.finditer(r"^ +(\d+) +\S+% \|   (\w+)", output, re.M)
    }
    assert len(expected_edges) == (2 if filters else 6)

    output = bobbin("report", recursive / "spool", "--peek", "beta", *options).stdout
    weights = re.search(rf"{WEIGHT} +{WEIGHT}  beta", output)
    assert [to_sample_count(weights[i]) for i in (1, 3)] == [int(function[i]) for i in (1, 2)]
    edges = re.findall(rf"(caller|callee) +{WEIGHT} +(\w+)", output)
    assert {(role, name, to_sample_count(w)) for role, w, _, name in edges} == expected_edges


def test_list_agrees_with_go_tool_pprof(recursive):
    output = run_pprof(recursive, "-list=gamma", "-trim_path=/src", f"-source_path={recursive}")
    rows = re.findall(r"^ +(\d+) +(\d+) +(\d+):(.*)$", output, re.M)
    expected = {int(line): (int(flat), int(cum), text) for flat, cum, line, text in rows}
    assert list(expected) == [21, 22]
    assert (
        read_listed_lines(recursive / "spool", "--list", "gamma", "--source-dir", recursive)
        == expected
    )


def test_list_without_source_shows_line_numbers_and_the_remedy(recursive):
    assert list(read_listed_lines(recursive / "spool", "--list", "gamma")) == [21, 22]
    assert "--source-dir DIR" in bobbin("report", recursive / "spool", "--list", "gamma").stdout


def test_source_text_is_normalized_and_escaped(recursive, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/program.c").write_bytes(b"\tfirst\r\n\x1b[2J\xff")
    lines = read_listed_lines(recursive / "spool", "--list", "alpha", "--source-dir", tmp_path)
    assert [text for _, _, text in lines.values()] == [" " * 8 + "first", r"\x1b[2J\xff"]


def test_source_path_that_is_a_fifo_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "app.js")
    spool = write_samples(
        tmp_path / "spool", [(make_javascript_frame("f", tmp_path / "app.js", 1),)]
    )
    assert "was not found" in bobbin("report", spool, "--list", "f").stdout


@pytest.mark.parametrize(
    "options, status, expected_hint",
    [
        (["--peek", "omega"], 1, "no function matches --peek 'omega'"),
        (["--list", "omega"], 1, "--all-frames"),
        (["--peek", "beta", "-f", "json"], 2, "only with top"),
        (["--list", "beta", "-f", "folded"], 2, "top and html"),
        (["--list", "beta", "--diff", "other"], 2, "cannot compare"),
        (["--peek", "beta", "--by", "thread"], 2, "--by thread"),
        (["--list", "beta", "--source-dir", "absent"], 2, "No such file"),
    ],
    ids=str,
)
def test_invalid_request_names_the_cause(recursive, options, status, expected_hint):
    result = bobbin("report", recursive / "spool", *options, status=status)
    assert expected_hint in result.stderr and not result.stdout


def compile_sampled_program(directory, compiler):
    """Returns a spool with one sample in work(), which is on line 1 of directory/work.c."""
    (directory / "work.c").write_text("int work(void) { return 1; }\n")
    library = directory / "library"
    run(require_program(compiler), "-gdwarf-5", "-shared", "work.c", "-o", library, cwd=directory)
    file = elf_file(library, "/srv/library")
    [(offset, start, _)] = file.code
    frame = Frame(file, find_symbol_address(library, "work") - start + offset)
    return write_samples(directory / "spool", [(frame,)], [library])


def test_source_is_checked_against_dwarf_checksum(tmp_path):
    arguments = compile_sampled_program(tmp_path, "clang-19"), "--list", "work"
    output = bobbin("report", *arguments).stdout
    assert "return 1;" in output and "modified" not in output

    for name in "compiled", "edited":
        (tmp_path / name).mkdir()
    shutil.copy(tmp_path / "work.c", tmp_path / "compiled")
    for directory in tmp_path, tmp_path / "edited":
        (directory / "work.c").write_text("int work(void) { return 2; }\n")
    output = bobbin("report", *arguments).stdout
    assert "checksum" in output and "return" not in output
    directories = "--source-dir", tmp_path / "edited", "--source-dir", tmp_path / "compiled"
    assert "return 1;" in bobbin("report", *arguments, *directories).stdout


def test_source_without_checksum_is_marked_if_newer_than_the_recording(tmp_path):
    arguments = compile_sampled_program(tmp_path, "gcc"), "--list", "work"
    assert "modified after the recording" in bobbin("report", *arguments).stdout
    os.utime(tmp_path / "work.c", ns=(START_NS, START_NS))
    output = bobbin("report", *arguments).stdout
    assert "return 1;" in output and "modified" not in output


TYPESCRIPT_SOURCE = """\
interface Item {
    price: number;
}

type Cart = Item[];

// Comments and types are not in the output, so the lines move.
function addPrices(cart: Cart): Error {
    const unused: number = cart.length;

    return new Error();
}

console.log(addPrices([]).stack);
"""


def compile_typescript(directory, *flags):
    """Returns the generated script, and a spool with the stack at which it creates an Error."""
    (directory / "src").mkdir()
    (directory / "src/my shop.ts").write_text(TYPESCRIPT_SOURCE)
    options = "--outDir", "dist", "--removeComments", "--noCheck", "--noLib", *flags
    tsc = get_typescript_directory() / "bin/tsc"
    run(get_node_path(), tsc, *options, "src/my shop.ts", cwd=directory, status=None)
    script = directory / "dist/my shop.js"
    os.utime(script, ns=(START_NS, START_NS))
    inner, outer = (line for _, line in read_node_backtrace(script))
    frames = (
        make_javascript_frame("addPrices", script, 1, inner),
        make_javascript_frame("<anonymous>", script, 1, outer),
    )
    return script, write_samples(directory / "spool", [frames])


def read_node_backtrace(script, *flags):
    output = run(get_node_path(), *flags, script).stdout
    return [(file, int(line)) for file, line in re.findall(r"\((/.*):(\d+):\d+\)", output)]


def read_positions(*arguments):
    [sample] = read_samples(*arguments)
    return [(frame["file"], frame["line"]) for frame in sample["frames"]]


@pytest.mark.parametrize("flag", ["--sourceMap", "--inlineSourceMap"])
def test_source_map_agrees_with_node(tmp_path, flag):
    script, spool = compile_typescript(tmp_path, flag)
    expected = read_node_backtrace(script, "--enable-source-maps")
    assert read_positions(spool) == expected != read_node_backtrace(script)
    assert read_listed_lines(spool, "--list", "addPrices") == {
        11: (1, 1, "    return new Error();")
    }

    # On another host, the files are found in --source-dir.
    (tmp_path / "copy").mkdir()
    (tmp_path / "dist").rename(tmp_path / "copy/dist")
    assert read_positions(spool)[0][0] == str(script)
    assert read_positions(spool, "--source-dir", tmp_path / "copy") == expected


MINIFIED_SOURCES = {
    "prices.js": """\
const banner = "Preise in € 🛒";

function addPrices(count) {
    let sum = 0;
    for (let i = 0; i < count; i++) sum += Math.sqrt(i + banner.length);
    return sum;
}
""",
    "shop.js": """\
const checkOut = (count) => addPrices(count) + 1;
function serveRequests() {
    while (process.cpuUsage().user < 1500000) checkOut(100000);
}
serveRequests();
""",
}


@pytest.mark.unsanitized
def test_minified_functions_get_their_original_names_and_positions(tmp_path):
    for name, text in MINIFIED_SOURCES.items():
        (tmp_path / name).write_text(text)
    terser = toolchains.install_npm_package("terser", "5.36.0") / "bin/terser"
    options = "--mangle", "--toplevel", "--source-map", "-o", "app.min.js"
    run(get_node_path(), terser, *MINIFIED_SOURCES, *options, cwd=tmp_path)
    script = (tmp_path / "app.min.js").read_text()
    assert "\n" not in script and "addPrices" not in script and "🛒" in script
    record(tmp_path / "spool", get_node_path(), tmp_path / "app.min.js")
    functions = {
        (frame["function"], frame["file"], frame["start_line"])
        for sample in read_samples(tmp_path / "spool")
        for frame in sample["frames"]
        if frame["function"] != "<anonymous>" and (frame["file"] or "").startswith(str(tmp_path))
    }
    assert functions == {
        ("addPrices", str(tmp_path / "prices.js"), 3),
        ("checkOut", str(tmp_path / "shop.js"), 1),
        ("serveRequests", str(tmp_path / "shop.js"), 2),
    }


def write_mapped_script(directory, mappings, text="function pay() {\n}\n", **members):
    """Returns a spool with one sample on line 1 of directory/app.js, which has a source map."""
    script = directory / "app.js"
    script.write_text(text + "//# sourceMappingURL=app.js.map\r\n")
    os.utime(script, ns=(START_NS, START_NS))
    source_map = {"version": 3, "sources": ["a.ts", "b.ts"], "mappings": mappings, **members}
    (directory / "app.js.map").write_text(json.dumps(source_map))
    return write_samples(directory / "spool", [(make_javascript_frame("pay", script, 1),)])


@pytest.mark.parametrize(
    "mappings, members, expected_position, expected_warning",
    [
        ("AAIA", {"sourceRoot": "src"}, ("src/a.ts", 5), None),
        ("AAIA,CCAA", {}, ("app.js", 1), None),  # one generated line from two sources
        ("AAIA,CAgCA", {}, ("app.js", 1), None),  # or from lines that are far apart
        ("AEAA", {}, ("app.js", 1), "not a valid source map"),
        ("AA!A", {}, ("app.js", 1), "not a valid source map"),
        ("AAIA", {"sections": []}, ("app.js", 1), "index maps"),
        ("AAIA", {"text": "\nfunction pay() {}\n"}, ("app.js", 1), "has changed"),
    ],
    ids=str,
)
def test_source_map_applies_only_if_certain(
    tmp_path, mappings, members, expected_position, expected_warning
):
    spool = write_mapped_script(tmp_path, mappings, **members)
    file, line = expected_position
    assert read_positions(spool) == [(str(tmp_path / file), line)]
    messages = bobbin("report", spool).stderr
    assert expected_warning in messages if expected_warning else "warning" not in messages
