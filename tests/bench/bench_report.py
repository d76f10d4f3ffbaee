"""A million samples over 100,000 distinct stacks: writing reports, and using the page."""

import random
import statistics
import tempfile
from pathlib import Path

from support import toolchains
from support.base import BOBBIN, bobbin
from support.browser import browser
from support.measure import cost_of, print_table, side_by_side
from support.segments import (
    START_NS,
    Frame,
    Process,
    Sample,
    Segment,
    Thread,
    encode,
    renumbered,
    write_spool,
)
from support.synthetic import FUNCTION_SIZE, SECOND, Program

STACKS, FUNCTIONS, SEGMENT_SAMPLES, REPEATS = 100_000, 20_000, 10_000, 10


class SharedFrame(Frame):
    """Equal only to itself, which makes encoding several times quicker."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def random_stacks(program, rng):
    """Walks of 10 to 50 calls in a graph in which each function has one usual callee."""
    firsts = [program.frame(name) for name in program.index]
    frames = [
        [SharedFrame(f.file, f.offset + FUNCTION_SIZE // 4 * site) for site in range(4)]
        for f in firsts
    ]
    callees = [[rng.randrange(FUNCTIONS) for _ in range(4)] for _ in range(FUNCTIONS)]
    stacks = {}
    while len(stacks) < STACKS:
        function, stack = 0, []
        for site in rng.choices(range(4), (86, 9, 3, 2), k=rng.randint(10, 50)):
            stack.append(frames[function][site])
            function = callees[function][site]
        stacks[tuple(reversed(stack))] = None
    return rng.sample(list(stacks), STACKS)


def write_large_spool(directory):
    """No stack occurs twice in a segment, which is the costliest way to spread them."""
    rng = random.Random(1)
    names = [f"module{i % 97}_handle_request_{i}" for i in range(FUNCTIONS)]
    program = Program(directory, "/srv/large", names)
    stacks = random_stacks(program, rng)
    threads = [Thread(Process(), 41 + i, f"worker-{i}") for i in range(8)]
    spool = write_spool(directory / "spool", bundles=[program.elf])

    kinds = STACKS // SEGMENT_SAMPLES
    for kind in range(kinds):
        samples = [
            Sample(START_NS + i * 10 * SECOND // SEGMENT_SAMPLES, stack, rng.choice(threads))
            for i, stack in enumerate(stacks[kind::kinds])
        ]
        data = encode(Segment(0, samples))
        for sequence in range(kind, kinds * REPEATS, kinds):
            path = spool / "ready" / Segment(sequence + 1, samples).name
            path.write_bytes(renumbered(data, sequence + 1, sequence * 10 * SECOND))
    return spool


def measure_reports(directory, spool):
    env = {"XDG_CACHE_HOME": str(directory / "cache")}
    pprof = directory / "large.pb.gz"
    bobbin("report", spool, "-o", pprof, env=env)
    go = toolchains.get_go_toolchain()
    go.run("tool", "pprof", "-h", status=None)  # builds the tool

    def report(*arguments):
        return lambda: cost_of(BOBBIN, "report", *arguments, env=env)

    reference = "`go tool pprof -top`, from pprof"
    contenders = {
        reference: lambda: cost_of(go.path, "tool", "pprof", "-top", pprof, env=go.env),
        "html": report(spool, "-o", directory / "large.html"),
        "html, from pprof": report(pprof, "--format", "html"),
        **{name: report(spool, "--format", name) for name in ("top", "svg", "folded", "pprof")},
    }
    costs = side_by_side(contenders)
    targets = dict.fromkeys(["html", "html, from pprof"], "under 2 s; 5x")
    print_table(
        "Reports of 1,000,000 samples over 100,000 stacks, warm cache",
        ["Output", "CPU s", "Peak MiB", "Faster than pprof", "Target"],
        [
            [
                name,
                f"{c.cpu_s:.2f}",
                f"{c.peak_mib:.0f}",
                f"{costs[reference].cpu_s / c.cpu_s:.1f}x",
            ]
            + [targets.get(name, "")]
            for name, c in costs.items()
        ],
    )
    return directory / "large.html"


STEP = """
    const start = performance.now();
    location.hash = arguments[0];
    await new Promise(resolve => addEventListener("hashchange", resolve, {once: true}));
    await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - start;
"""


def measure_page(page):
    steps = {
        "Time range": [f"range=100-{end}" for end in range(500, 1000, 100)],
        "Search": [f"search=module{i}_" for i in range(5)],
        "Filter": [f"thread=worker-{i}" for i in range(5)],
        "Invert": ["inverted=1&scale=total", "inverted=1", "inverted=1&scale=duration"],
    }
    with browser() as b:
        opening = []
        for _ in range(3):
            b.open(page)
            opening.append(b.run_script("return performance.now()"))
        assert b.get_text("#period").startswith("1,000,000 samples")
        rows = [["Open", f"{statistics.median(opening):.0f}", "under 2,000"]]
        for name, fragments in steps.items():
            rows.append(
                [name, f"{statistics.median(b.run_script(STEP, f) for f in fragments):.0f}", ""]
            )
    size = f"{page.stat().st_size / 2**20:.1f} MiB"
    print_table(f"The page ({size}) in headless Chromium", ["Step", "ms", "Target"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_page(measure_reports(Path(scratch), write_large_spool(Path(scratch))))
