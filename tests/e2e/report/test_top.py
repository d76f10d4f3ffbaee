"""`bobbin top`, driven through a pty. support.synthetic has the totals."""

import fcntl
import os
import signal
import subprocess
import time

import pytest

from support.base import BOBBIN, bobbin, compile_workload, require_root
from support.segments import START_NS, Segment, write_spool
from support.synthetic import SECOND, SHOP_NAMES, Program, spread, write_every_kind
from support.top import parse_table_rows
from support.wait import wait_until


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("program"), "/srv/shop", SHOP_NAMES)


def read_names(screen):
    return [name for *_, name in parse_table_rows(screen)]


def test_table_sorts_and_searches(run_top, shop):
    with run_top(shop) as top:
        screen = top.wait_for("q quit")
        assert screen.startswith("10.00 s of CPU, 1000 samples in 10.0 s from 2023-11-14 22:13:20")
        assert "samples lost: 7 (ring_full 7); stacks truncated: 50" in screen
        assert parse_table_rows(screen)[0] == ("4.50 s", "4.50 s", "hash")
        assert read_names(top.press("s", "*TOTAL"))[:3] == ["main", "serve", "hash"]
        screen = top.press("/ WALK|hashx BSpace Enter", "Matched 4.50 s (45.0%)")
        assert read_names(screen) == ["hash", "walk"]
        assert "main" in read_names(top.press("Escape", "main"))


def test_flame_graph_zooms_and_the_table_follows(run_top, shop):
    with run_top(shop, "--process", "shop", size=(80, 24)) as top:
        top.wait_for("q quit")
        rows = top.press("Tab", "|all").splitlines()[3:]
        # A column is 100 ms.
        assert [rows[1].index("|[tru"), rows[2].index("|walk"), rows[3].index("|render")] == [
            75,
            60,
            30,
        ]
        top.press("Down Down Right", "Total 1.50 s (18.8%)  Self 0 (0.0%)  walk")
        rows = top.press("Left Enter", "Total 6.00 s (75.0%)").splitlines()[3:]
        assert [rows[3].index("|render"), rows[3].index("|parse")] == [40, 67]

        screen = top.press("Tab", "Zoomed to 6.00 s (75.0%)  serve")
        assert "3.00 s  50.0%    3.00 s  50.0%  hash" in screen and "walk" not in screen
        top.press("Down Enter", "Total 2.00 s (25.0%)  Self 2.00 s (25.0%)  render")
        top.press("BSpace BSpace Tab", "Zoomed to 7.50 s (93.8%)  main")


def test_switching_sample_kinds(run_top, tmp_path):
    with run_top(write_every_kind(tmp_path)) as top:
        assert top.wait_for("[cpu] off-cpu wall probe").startswith("3.00 s of CPU")
        screen = top.press("k", "7.00 s of waiting")
        assert parse_table_rows(screen)[0] == ("6.00 s", "6.00 s", "render")
        top.press("k", "10.00 s of wall time")
        assert parse_table_rows(top.press("k", "40 probe hits"))[0] == ("40", "40", "parse")
        top.press("k", "[cpu]")


def test_stepping_through_time(run_top, program, tmp_path):
    """Each of 30 segments lasts 10 s, and segment i has i + 1 samples."""
    segments = [
        Segment(
            i + 1, spread(i + 1, 10 * i, 10, program.stack("main;hash")), START_NS + 10 * i * SECOND
        )
        for i in range(30)
    ]
    with run_top(write_spool(tmp_path / "spool", segments, [program.elf])) as top:
        assert "465 samples" in top.wait_for("entire recording")
        assert "87 samples" in top.press("[", "last 30.0 s")
        assert "78 samples" in top.press("[", "30.0 s until 22:17:50, 30.0 s before the end")
        assert "27 samples" in top.press("-", "10.0 s until 22:17:50")
        assert "28 samples" in top.press("]", "10.0 s until 22:18:00")
        assert " 5 samples" in top.press("g 22:14 Enter", "10.0 s until 22:14:10")
        assert " 1 sample " in top.press("[ " * 9, "10.0 s until 22:13:30")
        top.press("g noonish Enter", "noonish")
        assert "30 samples" in top.press("x l", "last 10.0 s")
        assert "465 samples" in top.press("e", "entire recording")


def test_a_window_clips_waits_like_report(run_top, tmp_path):
    spool = write_every_kind(tmp_path)
    with run_top(spool, "--kind", "off-cpu", "--window", "2s") as top:
        assert top.wait_for("last 2.0 s").startswith("2.00 s of waiting")
        assert top.press("[ [ [", "until 22:13:24").startswith("1.00 s of waiting")
    times = "--since", "2023-11-14T22:13:22Z", "--until", "2023-11-14T22:13:24Z"
    assert bobbin("report", spool, "--kind", "off-cpu", *times).stdout.startswith("1.00 s")


def test_following_a_spool_keeps_the_zoom_and_can_pause(run_top, program, tmp_path):
    def append_segment(sequence, path, count, area):
        offset = int(time.time()) - START_NS // SECOND + (-1 if sequence == 1 else 2)
        samples = spread(count, offset, 1, program.stack(path))
        segment = Segment(sequence, samples, START_NS + offset * SECOND, SECOND)
        write_spool(spool, [segment], area=area)

    spool = write_spool(tmp_path / "bobbin.spool", bundles=[program.elf])
    with open(spool / "recorder.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with run_top("--window", "1h", "--focus", "serve", cwd=tmp_path) as top:
            assert "This window has no samples" in top.wait_for("live, last 60.0 min")
            append_segment(1, "main;serve;hash", 10, "ready")
            top.wait_for("10 samples")
            top.press("Tab Down Down Enter Tab p", "before the end")
            append_segment(2, "main;serve;render", 30, "open")
            assert "10 samples" in top.press("s", "*TOTAL")
            screen = top.press("p", "40 samples")
            assert "render" in screen and "Zoomed to 400 ms (100.0%)  serve" in screen


def test_following_a_real_recording(run_top, tmp_path):
    require_root()
    spool, program = tmp_path / "spool", compile_workload(tmp_path / "phases", "terminal/phases.c")
    command = [BOBBIN, "record", "--spool", spool, "--", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as recorder:
        wait_until(lambda: list(spool.glob("*/*.seg")), "the first segment")
        with run_top(spool) as top:
            screen = top.wait_for("phase_0")
            assert "live, last 30.0 s" in screen and "phase_1" not in screen
            recorder.stdin.write(b"\n")
            top.wait_for("phase_1")
            recorder.stdin.close()
            assert recorder.wait() == 0
            top.wait_for("[cpu]  last 30.0 s")


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_names_are_shown_as_text(run_top, tmp_path, locale):
    expected = {
        "\x1b[2J\x1b]0;title\x07": r"\x1b[2J\x1b]0;title\x07",
        "line\nbreak\t%s%n": r"line\x0abreak\x09%s%n",
        "c1\x9b31m\u202e": r"c1\xc2\x9b31m\xe2\x80\xae",
        os.fsdecode(b"bad\xff\xc3("): r"bad\xff\xc3(",
        "函数é": "函数é" if locale != "C" else r"\xe5\x87\xbd\xe6\x95\xb0\xc3\xa9",
    }
    program = Program(tmp_path, "/srv/\x1b[31m", list(expected))
    frames = tuple(program.frame(name) for name in expected)
    spool = write_spool(tmp_path / "spool", [Segment(1, spread(5, 0, 1, frames))], [program.elf])
    with run_top(spool, env={"LC_ALL": locale}) as top:
        screen = top.wait_for("q quit")
        assert set(read_names(screen)) == set(expected.values()) and r"\x1b[31m" in screen
        screen = top.press("Tab", "|all")
        assert all(f"|{escaped} " in screen for escaped in expected.values())
        assert top.query("#{pane_title}") != "title"


def test_resizing_and_scrolling(run_top, program, tmp_path):
    frames = program.stack("main;" + "walk;" * 50 + "hash")
    spool = write_spool(tmp_path / "spool", [Segment(1, spread(5, 0, 1, frames))], [program.elf])
    with run_top(spool, size=(60, 12)) as top:
        top.wait_for("q quit")
        assert "|hash" in top.press("Tab" + " Down" * 60, "Self 50 ms")
        for width, height in (1, 1), (9, 7), (200, 70):
            top.call("resize-window", "-x", width, "-y", height)
            top.call("send-keys", "Tab", "Tab")
        wait_until(
            lambda: len(top.wait_for("|all").splitlines()[3]) == 199, "a frame of the new width"
        )


@pytest.mark.parametrize("name", ["q", "C-c", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGABRT"])
def test_terminal_is_restored_on_exit(run_top, shop, name):
    with run_top(shop) as top:
        top.wait_for("q quit")
        assert not top.is_restored()
        if name.startswith("SIG"):
            os.kill(top.get_pid(), getattr(signal, name))
            top.wait_for(f"status={128 + getattr(signal, name)}")
        else:
            top.press(name, "status=0" if name == "q" else "status=130")
        assert top.is_restored()


def test_terminal_is_restored_while_suspended(run_top, shop):
    with run_top(shop, job_control=True) as top:
        top.wait_for("q quit")
        top.press("C-z", "suspended")
        assert top.is_restored()
        top.press("Enter", "q quit")
        top.press("Tab", "|all")


def test_profile_file_has_no_time_window(run_top, shop, tmp_path):
    bobbin("report", shop, "-o", tmp_path / "cpu.pprof")
    with run_top(tmp_path / "cpu.pprof") as top:
        top.wait_for("q quit")
        assert top.press("[ s", "*TOTAL").startswith("10.00 s of CPU")


def test_errors_are_left_on_the_screen(run_top, shop, tmp_path):
    assert "must be a terminal" in bobbin("top", shop, status=2).stderr
    assert "no ./bobbin.spool" in bobbin("top", cwd=tmp_path, status=2).stderr
    cases = [
        ([tmp_path / "absent"], {}, "cannot read"),
        ([shop, "--process", "absent"], {}, "no sample matches --process 'absent'"),
        ([shop], {"TERM": "dumb"}, "TERM='dumb' is unknown or cannot move its cursor"),
        ([shop], {"TERM": "absent"}, "TERM='absent' is unknown"),
    ]
    for arguments, env, message in cases:
        with run_top(*arguments, env=env, cwd=tmp_path) as top:
            assert message in top.wait_for("status=1") and top.is_restored()
