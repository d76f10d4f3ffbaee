"""`bobbin report` in the terminal and to files, on spools whose totals are known."""

import fcntl
import json
import os
import pty
import random
import re
import resource
import signal
import struct
import subprocess
import termios
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

from support import toolchains
from support.base import BOBBIN, bobbin
from support.recording import count_samples, read_samples
from support.segments import START_NS, Frame, Sample, Segment, write_spool
from support.synthetic import (
    CONTAINER,
    POD,
    SECOND,
    Program,
    spread,
    svg_titles,
    write_next_release,
)
from support.uploading import SEGMENT_NS, fill_spool, list_segments
from support.wait import wait_until

HALF_TIME = "2023-11-14T22:13:25Z"
SHOP_FOLDED = {
    "[truncated: too_deep];parse": 50,
    "main;evict": 120,
    "main;libz.so.1+0x2345": 80,
    "main;serve;hash": 300,
    "main;serve;parse": 100,
    "main;serve;render": 200,
    "main;walk;walk;walk;hash": 150,
}


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    return write_next_release(tmp_path_factory.mktemp("next"))


def read_folded(*arguments):
    lines = bobbin("report", *arguments, "--format", "folded").stdout.splitlines()
    stacks = {line.rsplit(" ", 1)[0]: int(line.rsplit(" ", 1)[1]) for line in lines}
    assert len(stacks) == len(lines)
    return stacks


def read_top_rows(*arguments):
    """Returns the rows of the top table, with whitespace collapsed."""
    table = bobbin("report", *arguments).stdout.split("\n\n")[1]
    return [" ".join(line.split()) for line in table.splitlines()[1:]]


def test_top_shows_self_and_total_time_and_counts_recursion_once(shop):
    assert read_top_rows(shop) == [
        "4.50 s 45.0% 4.50 s 45.0% hash shop",
        "2.00 s 20.0% 2.00 s 20.0% render shop",
        "1.50 s 15.0% 1.50 s 15.0% parse shop",
        "1.20 s 12.0% 1.20 s 12.0% evict cached",
        "800 ms 8.0% 800 ms 8.0% libz.so.1+0x2345 libz.so.1",
        "0 0.0% 7.50 s 75.0% main shop",
        "0 0.0% 6.00 s 60.0% serve shop",
        "0 0.0% 2.00 s 20.0% main cached",
        "0 0.0% 1.50 s 15.0% walk shop",
        "0 0.0% 500 ms 5.0% [truncated: too_deep]",
    ]
    assert read_top_rows(shop, "--sort", "total", "-n", 1) == [
        "0 0.0% 7.50 s 75.0% main shop",
        "(9 more; --limit N shows N rows)",
    ]


def test_report_logs_unsymbolized_files_and_losses(shop):
    messages = bobbin("report", shop).stderr.splitlines()
    assert any("libz.so.1" in line for line in messages)
    assert (
        messages[-1] == "bobbin: samples lost: 7 (ring_full 7); stacks truncated: 50 (too_deep 50)"
    )


@pytest.mark.parametrize(
    "group, first_rows",
    [
        ("line", ["3.50 s 35.0% 3.50 s 35.0% hash /src/program.c:31 shop"]),
        ("file", ["9.20 s 92.0% 10.00 s 100.0% /src/program.c"]),
        (
            "object",
            ["8.00 s 80.0% 8.00 s 80.0% /srv/shop", "1.20 s 12.0% 2.00 s 20.0% /bin/cached"],
        ),
        ("process", ["8.00 s 80.0% shop", "2.00 s 20.0% cache"]),
        ("PID", ["8.00 s 80.0% 41 shop", "2.00 s 20.0% 77 cache"]),
        ("thread", ["4.00 s 40.0% 41 shop", "4.00 s 40.0% 42 worker", "2.00 s 20.0% 77 gc"]),
        ("container", ["8.00 s 80.0% [no container]", f"2.00 s 20.0% {CONTAINER[:12]}"]),
        ("label", ["4.00 s 40.0% [no label]", "3.00 s 30.0% route=/pay"]),
        ("label:route", ["4.00 s 40.0% [no route]", "3.00 s 30.0% route=/cart"]),
    ],
)
def test_top_groups(shop, group, first_rows):
    assert read_top_rows(shop, "--by", group)[: len(first_rows)] == first_rows


def run_in_terminal(*arguments, rows, columns):
    controller_fd, terminal_fd = pty.openpty()
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    with subprocess.Popen(
        [BOBBIN, *map(str, arguments)], stdout=terminal_fd, stderr=subprocess.PIPE
    ) as p:
        errors = p.stderr.read().decode()
    os.close(terminal_fd)
    with open(controller_fd, "rb", buffering=0) as screen:
        output = b""
        while True:
            try:
                output += screen.read(65536)
            except OSError:
                return output.decode().splitlines(), errors


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_top_fits_the_terminal(tmp_path, columns):
    names = [f"start{i}_" + ("漢" if i % 2 else "w") * 200 + "_end" for i in range(40)]
    program = Program(tmp_path, "/lib/libwith-a-rather-long-name.so.1.2.3", names)
    samples = [s for name in names for s in spread(1, 0, 1, (program.frame(name),))]
    spool = write_spool(tmp_path / "spool", [Segment(1, samples)], [program.elf])

    lines, _ = run_in_terminal("report", spool, rows=24, columns=columns)
    assert 10 < len(lines) < 24 and "more" in lines[-1]
    widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in lines[2:]]
    assert columns - 2 <= max(widths) <= columns
    assert sum("start" in line and "_end" in line for line in lines) >= 10


@pytest.mark.parametrize("name", ["html", "svg", "pprof", "otlp"])
def test_file_formats_are_not_written_to_terminal(shop, name):
    lines, errors = run_in_terminal("report", shop, "--format", name, rows=24, columns=80)
    assert not lines and "-o FILE" in errors


def test_json_sample_fields(shop):
    actual = read_samples(shop, "--pid", 77, "--focus", "evict")
    assert len(actual) == 1 and len(actual[0]["frames"]) == 2
    leaf = actual[0].pop("frames")[0]
    assert actual[0] == {
        **dict(kind="cpu", count=120, nanoseconds=1_200_000_000, labels={}, truncated=None),
        **dict(pid=77, tid=77, process="cache", thread="gc", executable="/bin/cached"),
        **dict(service="cached", container=CONTAINER, pod=POD, host="example"),
        **dict(resource={}, trace_id=None, span_id=None),
    }
    assert (len(leaf.pop("build_id")), len(leaf.pop("htlhash"))) == (40, 32)
    assert leaf == {
        **dict(type="native", function="evict", file="/src/program.c", line=11, inlined=False),
        **dict(column=None, start_line=leaf["start_line"], go_build_id=None),
        **dict(object="/bin/cached", address=0x401010),
    }
    [truncated] = [sample for sample in read_samples(shop) if sample["truncated"]]
    assert (truncated["truncated"], [f["function"] for f in truncated["frames"]]) == (
        "too_deep",
        ["parse"],
    )


def test_truncated_label_is_marked(tmp_path):
    samples = [
        Sample(START_NS, (), labels=(("query", "select", truncated),))
        for truncated in (False, True)
    ]
    actual = read_samples(write_spool(tmp_path, [Segment(1, samples)]))
    assert [sample["labels"]["query"] for sample in actual] == ["select", "select…"]


def test_folded_counts(shop, next_release):
    assert read_folded(shop) == SHOP_FOLDED
    assert read_folded(shop, next_release) == Counter(SHOP_FOLDED) + Counter(
        read_folded(next_release)
    )
    assert read_folded(shop, "--by", "process", "--pid", 77) == {
        "cache;main;evict": 120,
        "cache;main;libz.so.1+0x2345": 80,
    }


def test_random_stack_counts_are_preserved_across_segments(tmp_path):
    rng = random.Random(7)
    program = Program(tmp_path, "/srv/any", list("abcde"))
    paths = [";".join(rng.choices("abcde", k=rng.randint(1, 9))) for _ in range(400)]
    picks = [rng.choices(paths, k=500) for _ in range(6)]
    segments = [
        Segment(i + 1, [Sample(START_NS + i * SECOND, program.stack(path)) for path in picked])
        for i, picked in enumerate(picks)
    ]
    spool = write_spool(tmp_path / "spool", segments, [program.elf])
    expected_counts = Counter(sum(picks, []))

    assert read_folded(spool) == expected_counts
    assert read_folded(spool, "--since", f"@{START_NS // SECOND + 4}") == Counter(
        picks[4] + picks[5]
    )
    assert read_folded(spool, "--focus", "^c$") == {
        p: n for p, n in expected_counts.items() if "c" in p
    }
    assert len(read_samples(spool)) == len(expected_counts)
    for row in read_top_rows(spool):
        *_, total, _, _, name, _ = row.split()
        assert float(total) == sum(n for path, n in expected_counts.items() if name in path) / 100


def test_frames_outside_code_ranges_and_empty_stacks_stay_unsymbolized(tmp_path):
    program = Program(tmp_path, "/srv/any", ["main"])
    samples = [Sample(START_NS, (Frame(program.file, 0x10),)), Sample(START_NS, ())]
    spool = write_spool(tmp_path / "spool", [Segment(1, samples)], [program.elf])
    assert read_folded(spool) == {"any+0x10": 1, "[no stack]": 1}


def test_symbolizer_options_are_applied(tmp_path):
    program = Program(tmp_path, "/srv/any", ["_ZN4shop3payEi"])
    samples = [Sample(START_NS, program.stack("_ZN4shop3payEi"))]
    spool = write_spool(tmp_path / "spool", [Segment(1, samples)])

    assert read_folded(spool) == {"any+0x1000": 1}
    with_names = spool, "--binary", program.elf, "--no-cache"
    assert read_folded(*with_names) == {"shop::pay(int)": 1}
    assert read_folded(*with_names, "--no-demangle") == {"_ZN4shop3payEi": 1}
    assert not [path for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*") if path.is_file()]


def test_svg_frame_titles(shop):
    titles = svg_titles(bobbin("report", shop, "--format", "svg").stdout)
    assert {
        "all (10.00 s, 100.0%)",
        "main (9.50 s, 95.0%)",
        "hash (3.00 s, 30.0%)",
        "hash (1.50 s, 15.0%)",
        "[truncated: too_deep] (500 ms, 5.0%)",
    } < set(titles)


def count_samples_in_report(path):
    """Returns the sample count of a report in any format but HTML (see test_report_page.py)."""
    if path.suffix == ".svg":
        return round(
            100 * parse_seconds(re.match(r"all \((.*),", svg_titles(path.read_text())[0])[1])
        )
    if path.suffix in (".pprof", ".otlp"):
        return count_samples(read_samples(path))
    pattern = {".txt": r", (\d+) samples", ".folded": r" (\d+)\n", ".json": r'"count":(\d+)'}
    return sum(map(int, re.findall(pattern[path.suffix], path.read_text())))


def parse_seconds(text):
    return float(text.split()[0]) / (1000 if text.endswith("ms") else 1)


@pytest.mark.parametrize(
    "filters, expected",
    [
        ([], 1000),
        (["--since", HALF_TIME], 500),
        (["--since", "2023-11-14 23:13:21+01:00", "--until", "22:13:23Z"], 200),
        (["--pid", "77"], 200),
        (["--pid", "41, 77"], 1000),
        (["--process", "SHOP"], 800),
        (["--process", "store"], 800),
        (["--process", "*ched", "--process", "absent"], 200),
        (["--thread", "worker"], 400),
        (["--thread", "77"], 200),
        (["--container", CONTAINER[:12].upper()], 200),
        (["--container", f"containerd://{CONTAINER}"], 200),
        (["--container", POD], 200),
        (["--label", "route=/pay"], 300),
        (["--label", "route"], 600),
        (["--label", "route=/pay", "--label", "route=/cart"], 600),
        (["--label", "route=/cart", "--label", "tier=gold"], 200),
        (["--focus", "^(walk|evict)$"], 270),
        (["--focus", "libz.so.1+0x"], 80),
        (["--focus", "hash", "--thread", "worker", "--since", HALF_TIME], 150),
    ],
    ids=str,
)
def test_filters_apply_equally_to_every_format(shop, tmp_path, filters, expected):
    for extension in ".txt", ".folded", ".json", ".svg", ".pprof", ".otlp":
        path = (tmp_path / "out").with_suffix(extension)
        bobbin("report", shop, *filters, "-o", path)
        assert count_samples_in_report(path) == expected, extension


@pytest.mark.parametrize("name", ["pprof", "otlp"])
def test_export_round_trip_is_lossless_and_filterable(shop, tmp_path, name):
    bobbin("report", shop, "--format", name, "-o", tmp_path / "out")
    assert read_folded(tmp_path / "out") == SHOP_FOLDED
    assert (
        count_samples(read_samples(tmp_path / "out", "--pid", 41, "--label", "route=/cart")) == 300
    )
    assert read_top_rows(tmp_path / "out", "--diff", shop) == []


def test_filtered_export_omits_strings_of_excluded_samples(shop):
    request = bobbin("report", shop, "--pid", 77, "--format", "otlp", text=False).stdout
    assert b"evict" in request and b"shop" not in request and b"route" not in request


@pytest.mark.parametrize(
    "filters, expected_hint",
    [
        (["--pid", "5"], "800  41 shop"),
        (["--process", "shoq"], "200  cache"),
        (["--thread", "x"], "42 worker"),
        (["--container", "99"], CONTAINER[:12]),
        (["--label", "route=/none"], "route=/pay"),
        (["--pid", "77", "--focus", "hash"], "evict"),
        (["--since", "10m"], "from 2023-11-14 22:13:20 +0000 to 2023-11-14 22:13:30 +0000"),
    ],
    ids=str,
)
def test_filter_without_match_lists_available_values(shop, tmp_path, filters, expected_hint):
    result = bobbin(
        "report", shop, *filters, "-o", tmp_path / "a.html", status=1, env={"TZ": "UTC"}
    )
    assert "no sample" in result.stderr and expected_hint in result.stderr
    assert not list(tmp_path.iterdir())


def test_diff_between_builds_matches_by_name(shop, next_release):
    both = next_release, "--diff", shop, "--process", "shop"
    assert read_top_rows(*both) == [
        "+3.00 s +150.0% 2.00 s 5.00 s render",
        "-1.50 s -33.3% 4.50 s 3.00 s hash",
        "+500 ms new 0 500 ms audit",
    ]
    assert "-1.50 s gone 1.50 s 0 walk" in read_top_rows(*both, "--sort", "total")
    assert read_top_rows(*both, "--scale", "duration")[0] == "-6.00 s -66.7% 9.00 s 3.00 s hash"
    assert read_top_rows(*both, "--scale", "total")[0] == "-2.62 s -46.7% 5.62 s 3.00 s hash"
    assert read_top_rows(*both, "--focus", "audit") == ["+500 ms new 0 500 ms audit"]
    assert "--scale duration" in bobbin("report", *both).stderr

    assert "main;serve;render 200 500\n" in bobbin("report", *both, "-f", "folded").stdout
    svg = bobbin("report", *both, "-f", "svg").stdout
    assert "render (2.00 s to 5.00 s, +150.0%)" in svg_titles(svg)


def test_diff_between_time_ranges(shop):
    assert read_top_rows(shop, "--since", HALF_TIME, "--diff", f"..{HALF_TIME}") == [
        "+2.00 s new 0 2.00 s render",
        "-1.50 s -50.0% 3.00 s 1.50 s hash",
        "-500 ms -50.0% 1.00 s 500 ms parse",
    ]


def test_go_tool_pprof_sees_labels_and_mappings(shop, tmp_path):
    bobbin("report", shop, "-o", tmp_path / "cpu.pb.gz")

    def run_pprof(*options):
        return (
            toolchains.get_go_toolchain()
            .run("tool", "pprof", *options, tmp_path / "cpu.pb.gz")
            .stdout
        )

    assert re.search(r"3s +30\.00% .* hash", run_pprof("-top", "-tagfocus=route=/pay"))
    build_id = read_samples(shop, "--pid", 41)[0]["frames"][0]["build_id"]
    assert f"/srv/shop {build_id}" in run_pprof("-raw")


def test_output_file_has_mode_0600_and_is_replaced_atomically(shop, tmp_path):
    page = tmp_path / "out.HTML"
    page.write_text("earlier")
    page.chmod(0o666)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    result = bobbin("report", shop, "-o", page, "--no-cache", status=1, preexec_fn=limit_file_size)
    assert f"cannot write {page}" in result.stderr
    assert list(tmp_path.iterdir()) == [page] and page.read_text() == "earlier"

    bobbin("report", shop, "-o", page, umask=0)
    assert page.read_text().startswith("<!DOCTYPE html>") and page.stat().st_mode & 0o777 == 0o600


def test_unknown_extension_selects_top_with_warning(shop, tmp_path):
    assert ".svg" in bobbin("report", shop, "-o", tmp_path / "flame.png").stderr
    assert "FUNCTION" in (tmp_path / "flame.png").read_text()


def test_an_interrupted_report_leaves_no_file(tmp_path):
    os.mkfifo(tmp_path / "input")
    with subprocess.Popen([BOBBIN, "report", "input", "-o", "out.svg"], cwd=tmp_path) as report:
        wait_until(
            lambda: len(list(tmp_path.iterdir())) >= 2 or report.poll() is not None,
            "the temporary output file",
        )
        with open(tmp_path / "input", "wb"):
            report.terminate()
            assert report.wait() == -signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["input"]


def test_a_full_standard_output_is_an_error(shop):
    with open("/dev/full", "w") as full:
        assert subprocess.run([BOBBIN, "report", shop], stdout=full).returncode == 1


def test_empty_spool_produces_empty_report(tmp_path):
    spool = write_spool(tmp_path / "spool", [Segment(1, [], lost={"disk_full": 3})])
    for name in "top", "folded", "json", "html", "svg", "pprof":
        result = bobbin("report", spool, "--format", name, text=False)
        assert b"no samples" in result.stderr and b"disk_full 3" in result.stderr


def test_invalid_inputs_are_rejected(shop, tmp_path):
    (tmp_path / "notes").write_text("some notes\n")
    assert "is not a spool" in bobbin("report", tmp_path / "notes", status=1).stderr
    assert "is not a spool" in bobbin("report", tmp_path, status=1).stderr

    bobbin("report", shop, "-o", tmp_path / "cpu.pprof")
    original = (tmp_path / "cpu.pprof").read_bytes()
    (tmp_path / "truncated.pprof").write_bytes(original[:-20])
    assert "is truncated" in bobbin("report", tmp_path / "truncated.pprof", status=1).stderr

    result = bobbin("report", "cpu.pprof", "-o", "./cpu.pprof", cwd=tmp_path, status=2)
    assert "overwrite" in result.stderr and (tmp_path / "cpu.pprof").read_bytes() == original


@pytest.mark.parametrize(
    "arguments, expected_hint",
    [
        (["reprot"], "did you mean 'report'"),
        (["--verison"], "did you mean '--version'"),
        (["report"], "missing INPUT"),
        (["report", "x", "--fromat", "svg"], "did you mean '--format'"),
        (["report", "x", "--by", "colour"], "label:KEY"),
        (["report", "x", "--pid", "nginx"], "--process"),
        (["report", "x", "--since", "01/02/2025"], "14:05"),
        (["report", "x", "--diff", "y", "--format", "json"], "not with json"),
        (["report", "x", "--diff", "5m..10m"], "empty"),
    ],
    ids=str,
)
def test_usage_error_includes_hint(arguments, expected_hint):
    result = bobbin(*arguments, status=2)
    assert expected_hint in result.stderr and not result.stdout


def test_every_command_has_help_with_examples():
    commands = re.findall(r"^  ([a-z]+)  +[A-Z]", bobbin("--help").stdout, re.M)
    assert len(commands) == 8
    for command in commands:
        assert f"bobbin {command}" in bobbin("help", command).stdout.split("Examples:")[1]
    assert re.fullmatch(r"bobbin \d+\.\d+\.\d+\n", bobbin("--version").stdout)


def test_segments_before_time_range_are_skipped_unless_damaged(tmp_path):
    spool = tmp_path / "spool"
    times = fill_spool(spool, range(1, 40))
    since = START_NS + 30 * SEGMENT_NS + 5 * 10**9
    first = list_segments(spool, "ready")[0]
    first.write_bytes(first.read_bytes()[:-1])

    result = bobbin("report", spool, "--since", f"@{since // 10**9}", "--format", "json")
    actual = sum(json.loads(line)["count"] for line in result.stdout.splitlines())
    assert actual == sum(n for time, n in times.items() if time >= since) > 0
    assert f"{first.name} is truncated or damaged" in result.stderr
