"""The HTML report's comparisons, selections, search, history and panels, in Chromium."""

import random
import re

import pytest

from support.base import run
from support.browser import DOWN, ENTER, ESCAPE, RIGHT
from support.page import (
    click_frame,
    drag_timeline,
    get_frame_position,
    hover_frame,
    read_table_rows,
    read_tooltip,
)
from support.segments import START_NS, Process, Sample, Segment, Thread, write_spool
from support.synthetic import (
    SECOND,
    SHOP_NAMES,
    Program,
    spread,
    write_every_kind,
    write_next_release,
)


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    return write_next_release(tmp_path_factory.mktemp("next"))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("program"), "/srv/shop", SHOP_NAMES)


def write_samples(directory, program, samples, **segment_members):
    segment = Segment(1, sorted(samples, key=lambda s: s.time_ns), **segment_members)
    return write_spool(directory / "spool", [segment], [program.elf])


def read_names(page):
    return page.get_texts("#rows .name")


def read_options(page, name):
    script = "return [...document.getElementsByName(arguments[0])[0].options].map(o => o.text)"
    return page.run_script(script, name)[1:]


def count_history_entries(page):
    return page.run_script("return navigation.currentEntry.index")


def test_diff_omits_kinds_that_one_side_lacks(open_page, shop, tmp_path):
    page = open_page(shop, "--diff", write_every_kind(tmp_path), fragment="kind=wall")
    assert page.get_text("#total") == "3.00 s → 10.00 s (+233.3%) of CPU"
    assert not page.get_texts("#views button")
    assert page.get_text("#one-sided summary") == "Not compared: Waiting, Wall time, Probe hits"


def test_diff_compares_a_range_with_the_same_fraction_of_the_base(open_page, shop, next_release):
    page = open_page(next_release, "--diff", shop, fragment="process=shop&range=0-10")
    assert page.get_text("#total") == "4.00 s → 5.00 s (+25.0%) of CPU"
    assert "scaled by 0.5" in page.get_text("#period")


def test_diff_marks_and_filters_changes(open_page, shop, next_release):
    page = open_page(next_release, "--diff", shop, fragment="process=shop")
    assert page.get_texts("#rows mark.new + .name") == ["audit"]
    gone = ["walk", "[truncated: too_deep]"]
    assert page.get_texts("#rows mark.gone + .name") == gone
    expected = {"increased": ["render", "audit"], "decreased": ["hash"], "gone": gone}
    for choice, names in expected.items():
        page.click(f'#changes option[value="{choice}"]')
        assert read_names(page) == names


def test_tooltip_of_recursive_function_names_the_working_line(open_page, program, tmp_path):
    samples = spread(100, 0, 1, program.stack("main;" + "walk;" * 30 + "walk'"))
    page = open_page(write_samples(tmp_path, program, samples))
    assert hover_frame(page, 2, 0.5)["Source"] == "/src/program.c:52"
    page.run_script("document.querySelector('#rows tr').focus()")
    assert read_tooltip(page)["Source"] == "/src/program.c:52"


def test_tid_menu_shows_the_name_after_exec(open_page, program, tmp_path):
    stack = program.stack("main")
    samples = [
        *spread(60, 0, 1, stack, thread=Thread(Process(41, 0, name="bash"), 41, "bash")),
        *spread(20, 1, 1, stack, thread=Thread(Process(41, 1), 41, "shop")),
        *spread(20, 1, 1, stack, thread=Thread(Process(41, 1), 42, "worker")),
    ]
    page = open_page(write_samples(tmp_path, program, samples))
    assert read_options(page, "tid") == ["41 shop (80.0%)", "42 worker (20.0%)"]


def test_search_does_not_backtrack(open_page, tmp_path):
    """A backtracking engine needs about 10^11 steps for the first name, and the test times out."""
    names = ["map_vector_" * 1000, "map_vector_" * 1000 + "insert"]
    program = Program(tmp_path, "/srv/templates", names)
    samples = [s for i in (0, 1) for s in spread(10 + i, 0, 1, program.stack(names[i]))]
    page = open_page(write_samples(tmp_path, program, samples))
    page.send_keys("/.*map.*vector.*insert")
    assert page.get_text("#matches") == "Matched: 110 ms (52.4%)"


def test_search_agrees_with_grep(open_page, tmp_path):
    rng = random.Random(1)
    names = sorted({"".join(rng.choices("abC_1:", k=rng.randint(3, 7))) for _ in range(80)})
    program = Program(tmp_path, "/srv/names", names)
    samples = [Sample(START_NS, program.stack(name)) for name in names]
    page = open_page(write_samples(tmp_path, program, samples))
    patterns = r"""^a.*b$ (ab|c_)+ a{2} ^.{3,4}$ ^[^a]{,4}$ [[:digit:]][a-b] ^(a|b)?c \<b c\> \bc
        a\Bb ^\w+$ ^(a*)*b (|a)1: []a]c ^(.c){2,} a\.|::""".split()
    for pattern in patterns:
        page.run_script("location.hash = new URLSearchParams({search: arguments[0]})", pattern)
        page.wait_for_render()
        found = run("grep", "-Ei", pattern, input="\n".join(names), status=None).stdout.split()
        assert sorted(read_names(page)) == found, pattern


def test_search_for_a_bracketed_name_is_literal(open_page, shop):
    page = open_page(shop, fragment="search=[truncated: too_deep]")
    assert read_names(page) == ["[truncated: too_deep]"]
    assert not read_names(open_page(shop, fragment="search=[anonymous]"))


def test_table_matches_menus_and_badge_follow_the_zoom(open_page, shop):
    page = open_page(shop, fragment="search=hash|parse")
    assert page.get_text("#losses summary") == "7 lost, 5.0% truncated"
    click_frame(page, 3, 0.3)
    assert read_table_rows(page) == [("3.00 s", "3.00 s", "hash"), ("1.00 s", "1.00 s", "parse")]
    assert page.get_texts("#rows .percent") == ["50.0%", "50.0%", "16.7%", "16.7%"]
    assert page.get_text("#matches") == "Matched: 4.00 s (66.7%) in the zoom"
    assert read_options(page, "thread") == ["shop (66.7%)", "worker (33.3%)"]
    assert page.get_text("#losses summary") == "7 lost"

    page = open_page(shop, fragment="inverted=1")
    click_frame(page, 2, 0.4)
    assert read_table_rows(page)[0] == ("1.50 s", "1.50 s", "hash")
    assert read_names(page) == ["hash", "main", "walk"]


def test_menus_and_badge_follow_the_range_and_kind(open_page, shop, program, tmp_path):
    page = open_page(shop, fragment="range=0-5")
    assert read_options(page, "thread") == ["shop (70.0%)", "gc (20.0%)", "worker (10.0%)"]
    assert page.get_text("#losses summary") == "7 lost, 10.0% truncated"

    samples = [
        *spread(30, 0, 1, program.stack("main")),
        *spread(10, 1, 1, program.stack("parse"), kind="off_cpu", truncated="too_deep"),
    ]
    page = open_page(write_samples(tmp_path, program, samples))
    assert page.get_text("#losses summary") == "Nothing lost"
    page.send_keys("k")
    assert page.get_text("#losses summary") == "Nothing lost, 100.0% truncated"


@pytest.mark.parametrize("thread_count", [1, 2])
def test_peak_load_of_busy_threads(open_page, program, tmp_path, thread_count):
    """The timer runs at 99 Hz, and its interrupts are up to 8 ms late."""
    rng, period_ns = random.Random(1), SECOND // 99
    samples = [
        Sample(
            START_NS + i * period_ns + rng.randrange(8_000_000),
            program.stack("main"),
            Thread(tid=41 + thread),
            nanoseconds=period_ns,
        )
        for i in range(290)
        for thread in range(thread_count)
    ]
    members = {"period_ns": period_ns, "duration_ns": 3 * SECOND}
    page = open_page(write_samples(tmp_path, program, samples, **members))
    assert page.get_text("#peak") == f"peak {thread_count}.00 CPUs"


def test_back_returns_to_each_search(open_page, shop):
    page = open_page(shop)
    page.send_keys("/hash" + ESCAPE + "walk")
    drag_timeline(page, 0.1, 0.5)
    for expected in "search=walk", "", "search=hash", "":
        page.go_back()
        assert page.get_fragment() == expected


def test_arrow_keys_add_one_history_entry(open_page, shop):
    page = open_page(shop)
    before = count_history_entries(page)
    page.run_script("document.getElementById('timeline').focus()")
    page.send_keys(RIGHT * 6)
    assert page.get_fragment() == "range=0.5-1.5"
    assert count_history_entries(page) == before + 1


def test_arrow_keys_visit_every_filter_value(open_page, shop):
    page = open_page(shop)
    before = count_history_entries(page)
    page.run_script("document.getElementsByName('thread')[0].focus()")
    for expected in "shop", "worker", "gc", "gc":
        page.send_keys(DOWN)
        assert page.get_fragment() == f"thread={expected}"
    assert count_history_entries(page) == before + 1


def test_keys_are_inactive_behind_the_help(open_page, shop):
    page = open_page(shop)
    page.send_keys("?itg")
    assert page.get_texts("#help") and page.get_fragment() == ""
    page.send_keys(ESCAPE + "i")
    assert page.get_fragment() == "inverted=1"


def test_narrow_screen_keeps_the_tooltip_off_the_graph(open_page, shop):
    page = open_page(shop, fragment="lanes=1&transforms=1")
    with page.emulate_screen(400, 800):
        assert hover_frame(page, 4, 0.1)["name"] == "hash"
        assert page.get_box("#tip")["top"] >= page.get_box("#graph")["bottom"]
        assert page.run_script("return document.documentElement.scrollWidth") <= 400


def test_empty_recording_is_explained(open_page, tmp_path):
    page = open_page(write_spool(tmp_path / "empty"))
    assert page.get_text("#empty h2") == "This recording has no samples"
    assert not page.get_texts("#graph") and page.get_text("#period") == "0 samples"


def test_truncated_or_corrupt_file_is_explained(open_page, shop, tmp_path):
    page, path = open_page(shop), tmp_path / "page.html"
    text = path.read_text()
    for length in text.index("<main"), len(text) // 2, len(text) - 200:
        path.write_text(text[:length])
        page.open(path)
        assert page.get_text("#total").startswith("This file is truncated")
    path.write_text(re.sub(r".{8}</script>\n<i", "</script><i", text))
    page.open(path)
    assert "its data is corrupt" in page.get_text("#total")


def test_sandwich_counts_a_recursive_function_once(open_page, shop):
    page = open_page(shop)
    page.click("#rows tr")
    page.click("#action-sandwich")
    callers = [hover_frame(page, *position) for position in [(-1, 0.5), (-2, 0.6), (-2, 0.7)]]
    assert [(frame["name"], frame["Through here"]) for frame in callers] == [
        ("hash", "4.50 s (45.0%)"),
        ("serve", "3.00 s (30.0%)"),
        ("walk", "1.50 s (15.0%)"),
    ]
    click_frame(page, -2, 0.9)
    frames = [hover_frame(page, depth, 0.99) for depth in (-2, 0, 1)]
    assert [frame["name"] for frame in frames] == ["main", "walk", "hash"]
    assert frames[1]["Total"] == frames[2]["Total"] == "1.50 s (15.0%)"
    page.send_keys(ESCAPE)
    assert not page.get_texts("#callers")


def test_hiding_and_ignoring_by_click(open_page, shop):
    page = open_page(shop, fragment="process=shop")
    click_frame(page, 4, 0.1)
    page.click("#action-hidden")
    page.send_keys("f" + ESCAPE)
    assert read_table_rows(page)[0] == ("3.00 s", "6.00 s", "serve")
    assert page.get_text("#total") == "8.00 s of CPU" and "hash" not in read_names(page)

    page.send_pointer_actions(get_frame_position(page, 3, 0.1))
    page.send_keys("x")
    assert page.get_text("#total") == "2.00 s of CPU"
    assert page.get_texts("#chips button") == ["hidden: hash", "ignored: serve"]
    page.click("#chips button")
    assert read_table_rows(page)[0] == ("1.50 s", "1.50 s", "hash")
    page.click("#reset")
    assert page.get_text("#total") == "10.00 s of CPU"


def test_hiding_and_ignoring_by_pattern(open_page, shop):
    page = open_page(shop)
    page.click("#transforms")
    page.click("#ignore")
    page.send_keys("serve|walk" + ENTER)
    page.click("#hide")
    page.send_keys("/bin/cached")
    assert read_table_rows(page)[:2] == [
        ("1.20 s", "1.20 s", "[hidden]"),
        ("800 ms", "800 ms", "libz.so.1+0x2345"),
    ]
    assert page.get_text("#total") == "2.50 s of CPU"


def test_thread_lanes(open_page, shop):
    page = open_page(shop, fragment="range=0-5")
    page.click("#lanes")
    assert page.get_texts("#lane-list span") == [
        *("41 shop", "3.50 s", "42 worker", "500 ms", "77 gc", "1.00 s")
    ]
    page.click("#reset")
    # The main thread is 70% busy in the first half and 10% in the second; the worker, the reverse.
    main, worker, _ = page.run_script("""
        return [...document.querySelectorAll("#lane-list canvas")].map(canvas =>
            [0.35, 0.8].map(fraction => {
                const copy = new OffscreenCanvas(100, 1).getContext("2d");
                copy.drawImage(canvas, -fraction * canvas.width, -9);
                const blue = copy.getImageData(0, 0, 100, 1).data.filter((_, i) => i % 4 == 2);
                return blue.reduce((darkness, value) => darkness + 255 - value, 0);
            }));
    """)
    assert main[0] > main[1] and worker[0] < worker[1]
    page.click("#lane-list div:nth-child(3) button")
    assert page.get_text("#total") == "2.00 s of CPU"


def test_source_is_embedded_only_on_request(open_page, program, tmp_path):
    """walk has lines 51 and 52, and hash 31 and 32."""
    (tmp_path / "program.c").write_text("".join(f"\t<b>line {n}</b>\r\n" for n in range(1, 99)))
    samples = [
        *spread(30, 0, 1, program.stack("main;walk;walk;walk'")),
        *spread(10, 1, 1, program.stack("main;walk;hash")),
    ]
    spool = write_samples(tmp_path, program, samples)

    def read_source(page, row):
        page.click(f"#rows tr:nth-child({row})")
        page.send_keys("" if page.get_texts("#source") else "o")
        cells = page.get_texts("#source td")
        return [tuple(cells[i : i + 4]) for i in range(0, len(cells), 4)]

    page = open_page(spool)
    assert read_source(page, 1) == [("", "400 ms", "51", ""), ("300 ms", "300 ms", "52", "")]
    assert "add --list REGEX" in page.get_text("#source")

    page = open_page(spool, "--list", "walk", "--source-dir", tmp_path)
    rows = read_source(page, 1)
    assert [int(line) for _, _, line, _ in rows] == list(range(46, 58))
    assert rows[6] == ("300 ms", "300 ms", "52", "\t<b>line 52</b>")
    assert read_source(page, 2) == [("100 ms", "100 ms", "31", "")]
