"""Tests specific to Node.js. test_contract.py has those common to all runtimes."""

import collections
import json
import re
import shutil

import pytest

from support.base import (
    bobbin,
)
from support.recording import (
    get_fraction,
    get_function_names,
)
from support.runtimes.adapter import (
    SampleFraction,
    record_command,
)
from support.runtimes.node import (
    NO_INLINING,
    SOURCES,
    TIERS,
    VERSIONS,
    check_calls,
    get_frames,
    get_names,
    get_node_path,
    get_typescript_directory,
    list_mapped_files,
    record_guest,
    record_scenarios,
    record_typescript_compiler,
)

# Spins on line 2 for 300 ms of CPU time, however much the start-up has used.
SPIN = (
    "function work() { const start = process.cpuUsage();\n"
    " while (process.cpuUsage(start).user < 3e5) for (let i = 0; i < 1e5; i++);\n}"
)


def get_inlined_functions(scenarios):
    frames = (frame for sample in scenarios.comparable_samples for frame in sample["frames"])
    return {frame["function"] for frame in frames if frame["inlined"]}


@pytest.mark.parametrize("version", VERSIONS)
def test_functions_inlined_by_turbofan_are_marked(version):
    assert {"innermost", "deoptimized"} <= get_inlined_functions(
        record_scenarios(version, "turbofan")
    )


@pytest.mark.slow
def test_inlined_functions_are_marked_on_oldest_kernel():
    assert "innermost" in get_inlined_functions(record_guest("6.1"))


@pytest.mark.parametrize("version", VERSIONS)
def test_bytecode_handler_is_native_leaf_of_interpreted_frame(version):
    samples = record_scenarios(version, "interpreter").comparable_samples
    assert any(get_function_names(sample)[0] == "Builtins_AddHandler" for sample in samples)


@pytest.mark.parametrize("version", VERSIONS)
def test_typescript_compiler_lines_are_inside_their_functions(version):
    """A function ends at the first closing brace that has its indentation."""
    source = (get_typescript_directory() / "lib" / "typescript.js").read_text().split("\n")
    definitions = collections.defaultdict(list)
    for line, text in enumerate(source, 1):
        if match := re.match(r"( *)function (\w+)\(", text):
            definitions[match[2]].append((line, match[1] + "}"))

    samples = record_typescript_compiler(version).samples
    frames = [
        f for s in samples for f in get_frames(s) if f.file and f.file.endswith("typescript.js")
    ]
    locations = {(name, line) for name, _, line in frames if line and name.startswith("check")}
    assert len(locations) > 30
    for name, line in locations:
        ranges = [(first, source.index(brace, first) + 1) for first, brace in definitions[name]]
        assert any(first <= line <= last for first, last in ranges), (name, line)


def test_data_url_in_renamed_node_leaks_no_source_into_spool(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib").symlink_to(get_node_path().parents[1] / "lib")
    program = shutil.copy(get_node_path(), tmp_path / "bin" / "service")
    source = f"/* hunter2 */ {SPIN} work()".replace("\n", "%0A")
    script = f"import({json.dumps('data:text/javascript,' + source)})"
    recording = record_command(program, "-e", script)

    samples = [sample for sample in recording.samples if "work" in get_names(sample)]
    assert get_fraction(samples, lambda s: ("work", "data:", 2) in get_frames(s)) > 0.5
    records = bobbin("inspect", recording.spool, "--records").stdout
    assert any(encoding in records for encoding in ("work", b"work".hex()))
    assert not any(encoding in records for encoding in ("hunter2", b"hunter2".hex()))


def test_functions_are_symbolized_with_coverage_enabled(tmp_path):
    """In Node 20, a SharedFunctionInfo then reaches its Script only through a DebugInfo."""
    script = tmp_path / "covered.js"
    script.write_text(f"{SPIN} work()")
    program, env = get_node_path(), {"NODE_V8_COVERAGE": tmp_path}
    samples = record_command(program, script, env=env).samples
    assert get_fraction(samples, lambda s: ("work", str(script), 2) in get_frames(s)) > 0.3


def test_workers_with_equal_script_ids_have_distinct_symbols():
    """Every isolate assigns the same script and function IDs."""
    script = """
const { Worker } = require("worker_threads");
const body = "{ for (let i = 0; i < 3e7; i++); }";
const start = (n) => n < 4 && new Worker(`(function job${n}() ${body})()`, { eval: true })
  .on("exit", () => start(n + 1));
start(0);
"""
    samples = record_command(get_node_path(), "-e", script).samples
    names = {name for sample in samples for name in get_names(sample) if name.startswith("job")}
    assert names == {"job0", "job1", "job2", "job3"}


@pytest.mark.parametrize("tier", ["baseline", "turbofan"])
@pytest.mark.parametrize("version", VERSIONS)
def test_prologues_and_epilogues_skip_no_caller(version, tier):
    program = get_node_path(version)
    command = program, *TIERS[tier], *NO_INLINING, SOURCES / "calls.js", 400
    recording = record_command(*command, preload=list_mapped_files(program), frequency=9999)
    check_calls(recording, sample_count_above=2000)


@pytest.mark.parametrize("tier", ["baseline", "turbofan"])
@pytest.mark.parametrize("version", VERSIONS)
def test_prologue_in_recursion_is_attributed_to_its_own_level(version, tier):
    """The outer level runs its prologue once for 10,000 times of the inner one."""
    script = """
function twice(count) {
  if (count)
    for (let i = 0; i < count; i++) twice(0);
}
const start = process.cpuUsage();
while (process.cpuUsage(start).user < 2e5) twice(10000);
"""
    program = get_node_path(version)
    command = program, *TIERS[tier], *NO_INLINING, "-e", script
    recording = record_command(*command, preload=list_mapped_files(program), frequency=4999)
    in_prologue = [s for s in recording.samples if get_frames(s)[:1] == [("twice", "[eval]", 2)]]
    SampleFraction(in_prologue, lambda s: get_names(s).count("twice") == 2, above=0.95).check()
