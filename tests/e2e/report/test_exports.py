"""perf-script, firefox, llvm-sample and bolt output, each loaded by a real consumer."""

import re
from collections import Counter

import pytest

from support import synthetic
from support.base import WORKLOADS, bobbin, compile_workload, require_program, run
from support.consumers import read_firefox_profiler_self_weights, read_speedscope_self_weights
from support.recording import count_samples, read_samples, record

SHOP_SELF_COUNTS = {
    ("shop", "hash"): 300,
    ("shop", "parse"): 100,
    ("worker", "render"): 200,
    ("worker", "hash"): 150,
    ("worker", "parse"): 50,
    ("gc", "evict"): 120,
}


@pytest.fixture(scope="module")
def optimizable(tmp_path_factory):
    """Returns the program, its spool and {ELF address: count} of the leaves in the program."""
    directory = tmp_path_factory.mktemp("optimizable")
    flags = "-g", "-fdebug-info-for-profiling", "pgo/optimizable.c"
    unit = compile_workload(
        directory / "second.o", *flags, "-c", "-DSECOND_UNIT", compiler="clang-19"
    )
    program = compile_workload(
        directory / "program", *flags, unit, "-Wl,--emit-relocs", compiler="clang-19"
    )
    record(directory / "spool", program, 600)
    counts = Counter()
    for sample in read_samples(directory / "spool"):
        if (
            sample["frames"][0]["object"] == str(program)
            and sample["frames"][0]["line"] is not None
        ):
            counts[sample["frames"][0]["address"]] += sample["count"]
    return program, directory / "spool", counts


def test_perf_script_round_trip_preserves_stacks_threads_and_times(shop, tmp_path):
    bobbin("report", shop, "-o", tmp_path / "shop.perf")

    def summarize(source, *options):
        totals = Counter()
        for s in read_samples(source, *options):
            names = tuple(frame["function"] for frame in s["frames"])
            totals[s["pid"], s["tid"], s["thread"], s["truncated"], names] += s["nanoseconds"]
        return totals

    assert summarize(tmp_path / "shop.perf") == summarize(shop)
    second_half = "--since", f"@{synthetic.START_NS // 10**9 + 5}"
    assert summarize(tmp_path / "shop.perf", *second_half) == summarize(shop, *second_half)


def test_perf_script_needs_timestamps(shop, tmp_path):
    bobbin("report", shop, "-o", tmp_path / "shop.pprof")
    result = bobbin("report", tmp_path / "shop.pprof", "-f", "perf-script", status=1)
    assert "needs a timestamp" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shop.firefox.json", "shop.perf"])
def test_firefox_profiler_loads_export(shop, public_path, name):
    bobbin("report", shop, "-o", public_path / name)
    weights = read_firefox_profiler_self_weights(public_path / name)
    assert SHOP_SELF_COUNTS.items() <= weights.items()
    assert weights.total() == 1000


@pytest.mark.slow
def test_firefox_profiler_loads_export_without_timestamps(shop, public_path):
    bobbin("report", shop, "-o", public_path / "shop.pprof")
    bobbin("report", public_path / "shop.pprof", "-o", public_path / "shop.firefox.json")
    weights = read_firefox_profiler_self_weights(public_path / "shop.firefox.json")
    assert SHOP_SELF_COUNTS.items() <= weights.items()


def test_speedscope_loads_perf_script(shop, chromium, tmp_path):
    text = bobbin("report", shop, "--thread", "gc", "-f", "perf-script").stdout
    weights = read_speedscope_self_weights(chromium, tmp_path / "shop.txt", text)
    assert set(weights) == {"main", "evict", "??? (/lib/libz.so.1)"}
    assert weights["main"] == "0.00ns" != weights["evict"]


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("a.speedscope.json", 2, "speedscope reads --format perf-script"),
        ("a.trace.json", 0, "unknown double extension"),
    ],
)
def test_double_extension_is_not_silently_json_lines(shop, tmp_path, name, status, message):
    assert message in bobbin("report", shop, "-o", tmp_path / name, status=status).stderr
    assert "extension" not in bobbin("report", shop, "-o", tmp_path / "a.2025-03-01.json").stderr


def parse_llvm_profile(text):
    """Returns {(function, call site, inlined function, ..., line offset): count}."""
    counts, path = Counter(), []
    for line in text.splitlines():
        del path[len(line) - len(line.lstrip()) :]
        position, _, value = line.strip().rpartition(": ")
        if value.isdigit():
            counts[(*path, position)] += int(value)
        else:
            path.append((position, value.split(":")[0]))
    return counts


def test_llvm_sample_positions_equal_llvm_profgen(optimizable, tmp_path):
    program, spool, counts = optimizable
    ours = parse_llvm_profile(bobbin("report", spool, "-f", "llvm-sample").stdout)

    ranges = "".join(f"{address:x}-{address:x}:{count}\n" for address, count in counts.items())
    (tmp_path / "ranges").write_text(f"{len(counts)}\n{ranges}0\n")
    options = ["--binary", program, "--unsymbolized-profile", tmp_path / "ranges", "--use-offset=0"]
    run(
        require_program("llvm-profgen-19"),
        *options,
        "--format=text",
        "--output",
        tmp_path / "expected",
    )
    expected = parse_llvm_profile((tmp_path / "expected").read_text())

    # llvm-profgen keeps the highest count of a line's instructions, not their sum.
    assert {
        key for key, count in expected.items() if count and not key[-1].startswith("655")
    } == set(ours)
    assert any("." in key[-1] or "." in key[-2][0] for key in ours), "no discriminator"
    assert any(key[-2][1] == "mix" for key in ours), "no inlined function"
    assert ours.total() == counts.total()


def test_clang_applies_llvm_sample_profile(optimizable, tmp_path):
    _, spool, _ = optimizable
    bobbin("report", spool, "-o", tmp_path / "program.afdo")
    flags = ["-O2", "-g", "-fdebug-info-for-profiling", "-Rpass-analysis=sample-profile"]
    flags += [f"-fprofile-sample-use={tmp_path / 'program.afdo'}", "-c", "-o", tmp_path / "new.o"]
    remarks = run(require_program("clang-19"), *flags, WORKLOADS / "pgo/optimizable.c").stderr
    assert re.search(r"Applied \d+ samples from profile \(offset: \d+\.\d+\)", remarks), remarks


def test_llvm_bolt_attributes_samples_to_each_local_function(optimizable, tmp_path):
    program, spool, _ = optimizable
    bobbin("report", spool, "-o", tmp_path / "program.fdata")
    totals = Counter()
    for line in (tmp_path / "program.fdata").read_text().splitlines()[1:]:
        totals[line.split()[1]] += int(line.split()[3])
    samples = read_samples(spool, "--no-inlines")
    for symbol, caller in (("step/1", "main"), ("step/2", "run_second_unit")):
        stack = ["step", caller]
        assert totals[symbol] == count_samples(
            samples, lambda s, stack=stack: [f["function"] for f in s["frames"][:2]] == stack
        )

    options = [
        "-data",
        tmp_path / "program.fdata",
        "-reorder-blocks=ext-tsp",
        "--print-cfg",
        "--print-only=step.*",
    ]
    output = run(
        require_program("llvm-bolt-19"), program, "-o", tmp_path / "bolted", *options
    ).stdout
    assert len(re.findall(r"Exec Count +: [1-9]", output)) >= 2, output
    run(tmp_path / "bolted", 1)


def test_compiler_profile_describes_one_binary(optimizable):
    _, spool, _ = optimizable
    assert "samples of /" in bobbin("report", spool, "-f", "bolt", "--object", "prog*").stderr
    result = bobbin("report", spool, "-f", "llvm-sample", "--object", "other", status=1)
    assert "no sample of --object other" in result.stderr
