"""Bobbin's profiles compared with those of runtime/pprof, and as input to Go's PGO."""

import re
from collections import Counter
from pathlib import Path

import pytest

from support import toolchains
from support.base import bobbin
from support.recording import count_samples, get_fraction, get_function_names, read_samples, record
from support.runtimes.adapter import create_cases
from support.runtimes.go import DEFAULT_VERSIONS, SOURCES, record_build
from support.stats import assert_fraction_near

# Go's profiles lack the first two. On a busy machine SIGPROF often arrives together with the
# preemption signal, and then samples the third.
IGNORED = {"runtime.goexit", "runtime.morestack", "runtime.asyncPreempt"}


@pytest.mark.parametrize("version", create_cases(DEFAULT_VERSIONS[1:], DEFAULT_VERSIONS[:1]))
def test_go_build_has_complete_stacks_and_matches_runtime_pprof(tmp_path, version):
    go = toolchains.get_go_toolchain(version)
    # Preloaded: the latency of a new unwind table depends on machine load, and is benchmarked.
    tools = [Path(go.run("env", "GOTOOLDIR").stdout.strip(), name) for name in ("compile", "asm")]
    samples = record_build(go, tmp_path, *tools)
    assert get_fraction(samples, lambda sample: sample["truncated"] is None) >= 0.99

    # Go's profile has unabbreviated names, and attributes kernel time to the interrupted function.
    bobbin_samples = [
        s for s in read_samples(tmp_path / "spool", "--no-demangle") if s["process"] == "compile"
    ]
    go_samples = read_samples(tmp_path / "theirs.pprof")
    for frames in (slice(1), slice(None)):  # self time, then total time
        bobbin_fractions, go_fractions = (
            get_function_fractions(bobbin_samples, frames),
            get_function_fractions(go_samples, frames),
        )
        for function, _ in bobbin_fractions.most_common(20) + go_fractions.most_common(20):
            # Go samples at only 100 Hz, so its sample count determines the tolerance.
            low, high = sorted([bobbin_fractions[function], go_fractions[function]])
            count = count_samples(go_samples)
            limit = 5 * (high * (1 - high) / count) ** 0.5 + 0.02
            assert_fraction_near(low, high, count, limit=limit, bias=0.02, comparisons=80)
    assert count_samples(go_samples) > 50


def get_function_fractions(samples, frames):
    total, result = count_samples(samples), Counter()
    for sample in samples:
        for name in set(
            [name for name in get_function_names(sample) if name not in IGNORED][frames]
        ):
            result[name] += sample["count"] / total
    return result


@pytest.mark.parametrize("version", create_cases(["newest"], ["1.21"]))
def test_exported_profile_enables_pgo_inlining(tmp_path, version):
    go = toolchains.get_go_toolchain(version)
    record(tmp_path / "spool", go.build(SOURCES / "hot", "-ldflags=-s -w"))
    samples = read_samples(tmp_path / "spool")
    inlined = [
        f"workload/hot/mixer.{name}" for name in ("point.square", "point.norm", "mix", "Work")
    ]
    assert count_samples(samples, lambda sample: get_function_names(sample)[:4] == inlined) > 10
    bobbin("report", tmp_path / "spool", "-o", tmp_path / "default.pgo")

    def get_inlined_calls(*flags):
        # Only this package: building an entire program would recompile the runtime.
        output = go.run("build", *flags, cwd=SOURCES / "hot" / "mixer").stderr
        return set(re.findall(r"inlining call to (\S+)", output))

    assert "mix" not in get_inlined_calls("-gcflags=-m")
    assert "mix" in get_inlined_calls("-gcflags=-m", f"-pgo={tmp_path}/default.pgo")
