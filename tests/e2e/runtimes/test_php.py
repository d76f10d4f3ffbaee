"""Tests specific to PHP. test_contract.py has those common to all runtimes."""

import functools

import pytest

from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    is_complete,
)
from support.runtimes.adapter import GAP, select_samples
from support.runtimes.php import (
    SOURCES,
    VERSIONS,
    VERSIONS_AND_JIT_MODES,
    get_frame_types,
    get_frames,
    get_names,
    get_php_command,
    is_at_full_depth,
    record_nested_calls,
    record_scenarios,
    record_script,
)
from support.stats import assert_fraction_near


@pytest.mark.parametrize(("version", "jit"), VERSIONS_AND_JIT_MODES)
def test_jit_compiled_frames_have_type_phpjit(version, jit):
    samples = record_scenarios(version, jit).complete_samples
    jit_fraction = get_fraction(samples, lambda s: get_frame_types(s, "Shop\\spin") == ["phpjit"])
    assert jit_fraction > 0.8 if jit else jit_fraction == 0


@functools.cache
def record_lines(version):
    return record_script(get_php_command(version), SOURCES / "lines.php", frequency=1999).samples


@pytest.mark.parametrize("version", VERSIONS)
def test_leaf_frame_has_current_line_without_saved_opline(version):
    samples = [s for s in record_lines(version) if get_names(s) == ["add", "{main}"]]
    for line in 8, 9:
        fraction = get_fraction(samples, lambda s, line=line: get_frames(s)[0].line == line)
        # The loop header takes about 5%. The opcodes of the two lines differ in cost: hence `bias`.
        assert_fraction_near(
            fraction, 0.475, count_samples(samples), limit=0.225, bias=0.2, comparisons=2
        )


@pytest.mark.parametrize("version", VERSIONS)
def test_pcre_jit_code_is_unwound_to_its_php_callers(version):
    samples = [
        s
        for s in record_lines(version)
        if "add" not in get_function_names(s) and (get_frames(s) or s["truncated"])
    ]
    stack = ["{regular expression}", "preg_match", "search", "{main}"]
    assert get_fraction(samples, lambda s: get_names(s) == stack and is_complete(s)) > 0.8


def test_forked_worker_that_runs_only_jit_code_has_complete_stacks(tmp_path):
    script = tmp_path / "fork.php"
    script.write_text(
        "<?php function work($n) { for ($i = $x = 0; $i < $n; $i++) $x ^= $i; return $x; }\n"
        "pcntl_fork() ? pcntl_wait($status) : work(2e8);"
    )
    samples = record_script(get_php_command(jit="function"), script, frequency=199).samples
    in_jit_code = [s for s in samples if s["frames"][0]["type"] == "phpjit" and is_complete(s)]
    assert count_samples(in_jit_code) > 0.5 * count_samples(samples)
    # The page of the function's name is mapped in the child only if fault-around has covered it.
    assert all(get_names(s) in (["work", "{main}"], [None, "{main}"]) for s in in_jit_code)


def test_stack_during_fiber_switch_is_correct_or_truncated():
    script = """
        function inner() { for (;;) Fiber::suspend(); }
        function outer() {
            ($fiber = new Fiber("inner"))->start();
            for ($i = 0; $i < 2e6; $i++) $fiber->resume();
        }
        outer();"""
    samples = record_script(get_php_command(), "-r", script, frequency=4999).samples
    complete = select_samples(filter(is_complete, samples), "inner")
    assert count_samples(complete) > 30
    assert all(get_names(sample)[-2:] == ["outer", "{main}"] for sample in complete)


def test_stack_that_overflows_in_native_frames_is_marked_and_keeps_all_php_frames():
    """4,093 PHP frames fit into the limit of 4,096, but the native frames below them do not."""
    samples = list(filter(is_at_full_depth, record_nested_calls(4091)))
    assert {sample["truncated"] for sample in samples} == {"too_deep"}
    assert all(get_names(sample) == ["f"] * 4092 + ["{main}"] for sample in samples)


@pytest.mark.parametrize("version", VERSIONS)
def test_frames_without_matching_loops_follow_a_gap(version):
    """The destructor has a loop without a call frame above it, and the iterator the reverse."""
    script = """
        function spin() {
            foreach (debug_backtrace() as $f)
                echo isset($f["class"]) ? "$f[class]::" : "", "$f[function] ";
            echo "\\n";
            for ($i = 0; $i < 1e7; $i++);
        }
        class Guard { function __destruct() { spin(); } }
        class Rows extends ArrayIterator { function valid(): bool { spin(); return false; } }
        function callback() { $guard = new Guard; }
        function delegate() { yield from new Rows; }
        function outer() { array_map("callback", [1]); foreach (delegate() as $row); }
        outer();"""
    recording = record_script(get_php_command(version), "-r", script)
    backtraces = {(*line.split(), "{main}") for line in recording.stdout.splitlines()}
    samples = select_samples(recording.samples, "spin")
    assert {tuple(get_names(sample)) for sample in samples} == backtraces and len(backtraces) == 2
    for sample in samples:
        stack = get_function_names(sample)
        # Before 8.1, the generator's call frame is not linked while the iterator runs.
        if "Rows::valid" in stack and "delegate" not in stack:
            assert is_complete(sample)
        else:
            assert sample["truncated"] == "runtime_frames"
            assert stack[stack.index(GAP) + 1 :] == get_names(sample)
