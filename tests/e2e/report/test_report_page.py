"""The HTML report, driven by mouse and keyboard in Chromium. support.synthetic has the totals."""

import http.server
import re
import threading
from urllib.parse import parse_qs

import pytest

from support.base import bobbin, compile_workload, run
from support.browser import DOWN, ENTER, ESCAPE, RIGHT, SHIFT, TAB
from support.page import (
    click_frame,
    drag_timeline,
    hover_frame,
    read_pixel,
    read_table_rows,
    read_tooltip,
)
from support.recording import read_samples
from support.segments import START_NS, Frame, Sample, Segment, elf_file, write_spool
from support.synthetic import CONTAINER, write_every_kind, write_next_release


def test_totals_losses_and_missing_symbols(open_page, shop):
    page = open_page(shop)
    assert page.get_text("#total") == "10.00 s of CPU"
    assert page.get_text("#period") == "1,000 samples in 10.0 s, from 2023-11-14 22:13:20 UTC"
    assert read_table_rows(page)[0] == ("4.50 s", "4.50 s", "hash")
    assert ("0", "1.50 s", "walk") in read_table_rows(page)

    page.click("#losses summary")
    assert page.get_texts("#losses dd") == ["ring_full: 7", "too_deep: 50", "none"]
    page.click("#symbols summary")
    assert page.get_texts("#symbols dd") == ["/lib/libz.so.1\nabcd"]


def test_tooltip_shows_source_line_file_and_build_id(open_page, shop):
    page = open_page(shop)
    assert hover_frame(page, 4, 0.1) == {
        "name": "hash",
        "Total": "3.00 s (30.0%)",
        "Self": "3.00 s (30.0%)",
        "Type": "native",
        "Source": "/src/program.c:31 (66.7%)\n/src/program.c:32 (33.3%)",
        "File": "/srv/shop",
        "Build ID": read_samples(shop, "--pid", 41)[0]["frames"][0]["build_id"],
    }
    assert hover_frame(page, 2, 0.77)["name"] == "[truncated: too_deep]"
    assert hover_frame(page, 3, 0.97)["Type"] == "native, no symbol"
    colours = [
        read_pixel(page, *position) for position in [(1, 0.5), (2, 0.5), (2, 0.77), (3, 0.97)]
    ]
    assert len(set(map(tuple, colours))) == 4


def test_inlined_frames_are_marked(open_page, tmp_path):
    source = tmp_path / "inline.c"
    source.write_text(
        'static inline void inner(void) { __asm__ volatile("nop; here: nop"); }\n'
        "int main(void) { inner(); }\n"
    )
    program = compile_workload(tmp_path / "program", source, "-g")
    address = int(re.search(r"(\w+) t here", run("nm", program).stdout)[1], 16)
    samples = [Sample(START_NS, (Frame(elf_file(program), address),))]
    spool = write_spool(tmp_path / "spool", [Segment(1, samples)], [program])

    page = open_page(spool)
    outer, inner = hover_frame(page, 1, 0.5), hover_frame(page, 2, 0.5)
    assert (outer["name"], outer["Type"], outer["Source"]) == ("main", "native", f"{source}:2")
    assert (inner["name"], inner["Type"]) == ("inner", "native, inlined")
    assert "inlined" in page.get_text("#legend")
    assert read_table_rows(open_page(spool, "--no-inlines")) == [("10 ms", "10 ms", "main")]


def test_zoom(open_page, shop):
    page = open_page(shop)
    click_frame(page, 3, 0.3)
    assert page.get_text("#zoom") == "Zoomed to 6.00 s (60.0%): serve"
    assert [hover_frame(page, 4, position)["name"] for position in (0.48, 0.52, 0.81, 0.86)] == [
        *("hash", "render", "render", "parse")
    ]
    click_frame(page, 1, 0.9)
    assert page.get_text("#zoom") == "Zoomed to 8.00 s (80.0%): shop"
    page.go_back()
    assert page.get_text("#zoom").endswith("serve")


def test_search_counts_each_sample_once(open_page, shop):
    page = open_page(shop)
    before = read_pixel(page, 3, 0.7)
    page.send_keys("/WALK|hash")
    assert page.get_text("#matches") == "Matched: 4.50 s (45.0%)"
    assert [name for *_, name in read_table_rows(page)] == ["hash", "walk"]
    assert read_pixel(page, 3, 0.7) != before

    page.send_keys(ESCAPE + "so.1+0x")
    assert page.get_text("#matches") == "Matched: 800 ms (8.0%)"
    page.send_keys("(")
    assert page.get_text("#matches") == "Matched: 0 (0.0%)" and not read_table_rows(page)


def test_inverted(open_page, shop):
    page = open_page(shop)
    page.click("#inverted")
    tooltips = [
        hover_frame(page, *position)
        for position in [(1, 0.1), (2, 0.1), (2, 0.4), (5, 0.4), (6, 0.4)]
    ]
    assert [(f["name"], f["Through here"]) for f in tooltips] == [
        ("hash", "4.50 s (45.0%)"),
        ("serve", "3.00 s (30.0%)"),
        ("walk", "1.50 s (15.0%)"),
        ("main", "1.50 s (15.0%)"),
        ("shop", "1.50 s (15.0%)"),
    ]


def test_grouping(open_page, shop):
    page = open_page(shop)
    page.click("#grouped")
    assert (hover_frame(page, 1, 0.1)["name"], read_tooltip(page)["Total"]) == (
        "main",
        "7.50 s (75.0%)",
    )
    assert hover_frame(open_page(shop, "--by", "label:tier"), 1, 0.9)["name"] == "tier=gold"


def test_table_sorts_and_selects_functions(open_page, shop):
    page = open_page(shop)
    page.click("th:nth-child(3) button")
    assert [name for *_, name in read_table_rows(page)[:3]] == ["main", "serve", "hash"]
    page.click("th:nth-child(5) button")
    page.click("th:nth-child(5) button")
    assert read_table_rows(page)[0][2] == "walk"
    page.click("#rows tr")
    assert page.get_text("#matches") == "Matched: 1.50 s (15.0%)"


def test_dragging_selects_time_range(open_page, shop):
    page = open_page(shop)
    drag_timeline(page, 0.8, 0.3)
    first, last = map(float, parse_qs(page.get_fragment())["range"][0].split("-"))
    assert (first, last) == pytest.approx((3, 8), abs=0.02)

    start = START_NS // 10**9
    times = "--since", f"@{start + first:.3f}", "--until", f"@{start + last:.3f}"
    selected = read_samples(shop, *times)
    total = sum(s["count"] for s in selected)
    hashing = sum(s["count"] for s in selected if s["frames"][0]["function"] == "hash")
    assert page.get_text("#total") == f"{total / 100:.2f} s of CPU" and 495 < total < 505
    assert read_table_rows(page)[0] == (f"{hashing / 100:.2f} s", f"{hashing / 100:.2f} s", "hash")

    page.go_back()
    assert page.get_text("#total") == "10.00 s of CPU"


@pytest.mark.parametrize(
    "choices, total",
    [
        ({"process": "cache"}, "2.00 s"),
        ({"pid": "41 shop"}, "8.00 s"),
        ({"thread": "worker"}, "4.00 s"),
        ({"container": CONTAINER[:12]}, "2.00 s"),
        ({"label.route": "/cart"}, "3.00 s"),
        ({"label.route": "/cart", "tid": "41 shop"}, "1.00 s"),
    ],
    ids=str,
)
def test_filters(open_page, shop, choices, total):
    page = open_page(shop)
    for name, value in choices.items():
        page.click(f'select[name="{name}"] option[value="{value}"]')
    assert page.get_text("#total") == f"{total} of CPU"
    assert hover_frame(page, 0, 0.5)["Total"] == f"{total} (100.0%)"
    page.click("#reset")
    assert page.get_text("#total") == "10.00 s of CPU"


def test_command_line_filters_apply(open_page, shop):
    page = open_page(
        shop, "--since", "2023-11-14T22:13:25Z", "--focus", "serve", fragment="range=0-1"
    )
    assert page.get_text("#total") == "500 ms of CPU"
    assert page.get_text("#period") == "50 samples in 1.0 s, from 2023-11-14 22:13:25 UTC"


def test_diff_of_two_inputs(open_page, shop, tmp_path):
    page = open_page(write_next_release(tmp_path), "--diff", shop, fragment="process=shop")
    assert page.get_text("#total") == "8.00 s → 10.00 s (+25.0%) of CPU"
    assert read_table_rows(page)[:3] == [
        ("+3.00 s", "+3.00 s", "render"),
        ("−1.50 s", "−1.50 s", "hash"),
        ("+500 ms", "+500 ms", "audit"),
    ]
    assert hover_frame(page, 3, 0.1)["Total"] == "2.00 s → 5.00 s (+150.0%)"
    assert hover_frame(page, 2, 0.9)["Total"] == "1.50 s → 0 (gone)"
    (slower_red, _, slower_blue), (faster_red, _, faster_blue) = (
        read_pixel(page, 3, 0.1),
        read_pixel(page, 3, 0.9),
    )
    assert slower_red > slower_blue and faster_blue > faster_red

    page.click('#scale option[value="duration"]')
    assert page.get_text("#total") == "16.00 s → 10.00 s (−37.5%) of CPU"


def test_diff_of_two_ranges_in_the_page(open_page, shop):
    page = open_page(shop, fragment="range=0-5")
    page.click("#compare")
    drag_timeline(page, 0.5, 1.005)
    assert read_table_rows(page)[0] == ("+2.00 s", "+2.00 s", "render")
    page = open_page(shop, fragment="base=0-5&range=5-10")
    assert page.get_text("#total") == "5.00 s → 5.00 s (+0.0%) of CPU"
    assert read_table_rows(page)[1] == ("−1.50 s", "−1.50 s", "hash")


def test_keyboard_navigation(open_page, shop):
    page = open_page(shop)
    page.send_pointer_actions((0, 0))
    page.send_keys("f" + DOWN * 3 + RIGHT)
    assert (read_tooltip(page)["name"], read_tooltip(page)["Total"]) == ("walk", "1.50 s (15.0%)")
    page.send_keys(ENTER)
    assert page.get_text("#zoom") == "Zoomed to 1.50 s (15.0%): walk"
    page.send_keys(ESCAPE + TAB * 4 + DOWN + ENTER)
    assert (
        page.get_text("#matches") == "Matched: 2.00 s (20.0%)"
        and read_tooltip(page)["name"] == "render"
    )

    page.send_keys("/")
    page.send_keys(TAB, holding=SHIFT)
    page.send_keys(RIGHT * 11)
    page.send_keys(RIGHT * 10, holding=SHIFT)
    assert page.get_text("#period").startswith("200 samples in 2.0 s, from 2023-11-14 22:13:21")
    page.send_keys(ESCAPE + "i")
    assert page.get_text("#total") == "10.00 s of CPU" and "inverted=1" in page.get_fragment()


def test_url_fragment_restores_view_state(open_page, shop):
    page = open_page(shop)
    drag_timeline(page, 0.2, 0.9)
    page.click('select[name="thread"] option[value="worker"]')
    page.click("#inverted")
    click_frame(page, 1, 0.1)
    page.click("#theme")
    page.send_keys("/r")
    page.send_pointer_actions((0, 0))
    page_text, colour = page.get_text("header, #when, main"), read_pixel(page, 1, 0.5)

    page = open_page(shop, fragment=page.get_fragment())
    assert (page.get_text("header, #when, main"), read_pixel(page, 1, 0.5)) == (page_text, colour)
    assert "Zoomed" in page_text and "Matched" in page_text
    page = open_page(shop, fragment="range=x-9e99&zoom=99.-1&function=1e9&sort=%00&theme=1&scale=y")
    assert page.get_text("#total") == "10.00 s of CPU"


def read_background_level(page):
    colour = page.run_script("return getComputedStyle(document.body).backgroundColor")
    return int(re.findall(r"\d+", colour)[0])


def test_theme_follows_prefers_color_scheme(open_page, shop):
    page = open_page(shop)
    brightness = {}
    for scheme in "dark", "light":
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.send_devtools_command("Emulation.setEmulatedMedia", features=features)
        # The page receives the change event in a later animation frame.
        page.wait_until(
            lambda scheme=scheme: (read_background_level(page) < 128) == (scheme == "dark"),
            f"the {scheme} theme",
        )
        page.wait_for_render()
        brightness[scheme] = read_background_level(page), sum(read_pixel(page, 2, 0.5))
    assert brightness["dark"][0] < 50 and brightness["light"][0] > 200
    assert brightness["dark"][1] < brightness["light"][1]


def test_page_makes_no_requests_and_csp_blocks_them(open_page, shop):
    page = open_page(shop)
    assert page.run_script("return performance.getEntriesByType('resource').length") == 0
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        probe = "return fetch(arguments[0], {mode: 'no-cors'}).then(() => 'sent', () => 'refused')"
        outcome = page.run_script(probe, f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    assert outcome == "refused" and "Content Security Policy" in page.read_console_errors()[0]


def test_inputs_without_timestamps(open_page, shop, tmp_path):
    bobbin("report", shop, "-o", tmp_path / "cpu.pprof")
    page = open_page(tmp_path / "cpu.pprof")
    assert page.get_text("#total") == "10.00 s of CPU" and not page.get_texts("#timeline")


def test_switching_sample_kinds(open_page, tmp_path):
    spool = write_every_kind(tmp_path)
    page = open_page(spool)
    assert page.get_texts("#views button") == ["CPU", "Waiting", "Wall time", "Probe hits"]
    assert page.get_text("#total") == "3.00 s of CPU"
    page.click("#views button:nth-child(2)")
    assert (
        page.get_text("#total") == "7.00 s of waiting" and read_table_rows(page)[0][2] == "render"
    )
    page.send_keys("k")
    assert page.get_text("#total") == "10.00 s of wall time"
    assert page.get_text("#views [aria-pressed=true]") == "Wall time"
    page.send_keys("k")
    assert page.get_text("#total") == "40 probe hits" and read_table_rows(page)[0] == (
        "40",
        "40",
        "parse",
    )

    assert (
        open_page(spool, fragment="kind=off-cpu&range=5-7").get_text("#total")
        == "2.00 s of waiting"
    )
    page = open_page(spool, "--kind", "wall")
    assert page.get_text("#total") == "10.00 s of wall time"
    assert "Probe hits" not in page.get_texts("#views button")
