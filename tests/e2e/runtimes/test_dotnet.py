"""Tests specific to .NET. test_contract.py has those common to all runtimes."""

import json
import re
import struct
from pathlib import Path

import pytest

from support.base import bobbin
from support.recording import count_samples, get_fraction, get_function_names, is_complete, record
from support.runtimes import dotnet
from support.runtimes.adapter import Contract, get_cases, record_command, select_samples
from support.runtimes.dotnet import (
    FIRST_TIER,
    MODES,
    SOURCES,
    VERSIONS,
    VERSIONS_AND_MODES,
    create_csc_command,
    get_callers,
    get_dotnet_sdk,
    get_names,
    parse_traces,
    record_running_scenario,
    record_scenario,
    record_scenarios,
    select_spin_samples,
)

for_each_version = pytest.mark.parametrize("version", VERSIONS)
for_each_mode = pytest.mark.parametrize(("version", "mode"), VERSIONS_AND_MODES)


@pytest.mark.parametrize(
    "run_case",
    get_cases(Contract.BACKTRACES, dotnet.__name__)
    + get_cases(Contract.DELETED_FILES, dotnet.__name__),
)
def test_jit_code_leaves_no_anonymous_frames(run_case):
    assert not [f for s in run_case().samples for f in s["frames"] if f["object"] == "[anonymous]"]


@for_each_mode
def test_deep_recursion_is_unwound(version, mode):
    assert len(get_names(record_scenario(version, mode, "recursion").samples[0])) > 500


@for_each_mode
def test_generic_dynamic_and_osr_methods_are_symbolized(version, mode):
    samples = record_scenario(version, mode, "calls").samples
    names = {name for sample in samples for name in get_function_names(sample)}
    assert {"Shop.Stock.Größe`1.Inner.描く", "emitted größe", "Scenarios.RunOsrLoop"} <= names


@for_each_version
def test_ready_to_run_code_is_symbolized_from_its_assembly(version):
    samples = record_scenario(version, "first_tier", "library").samples
    method = "System.Collections.Generic.List`1.Sort"
    frames = [frame for s in samples for frame in s["frames"] if frame["function"] == method]
    assert frames and all(frame["address"] < 1 << 31 for frame in frames)
    assert {frame["object"].rpartition("/")[2] for frame in frames} == {
        "System.Private.CoreLib.dll"
    }


@for_each_mode
def test_prologues_epilogues_and_stubs_lose_no_caller(version, mode):
    in_thread = [s for s in record_scenarios(version, MODES[mode]).samples if s["thread"] == "busy"]
    samples = select_samples(in_thread, "Busy.Run")
    callees = [
        [],
        ["Busy.Leaf"],
        ["Square.Area"],
        ["Frameless.Area"],
        ["Busy.Leaf", "Frameless.Area"],
    ]
    valid_stacks = [[], *([*stack, "Busy.SaveRegisters"] for stack in callees)]
    stacks = [
        [m for m in get_names(s) if m != "[stub]" and not m.startswith("System.")] for s in samples
    ]
    stacks = [stack[: stack.index("Busy.Run")] for stack in stacks if "Busy..cctor" not in stack]
    assert [stack for stack in stacks if stack not in valid_stacks] == []
    assert count_samples(samples, is_complete) >= 0.9 * count_samples(in_thread) >= 50
    assert get_fraction(in_thread, is_complete) >= 0.98


@for_each_mode
def test_catch_funclet_runs_on_top_of_throwing_frame(version, mode):
    scenarios = record_scenario(version, mode, "throwing")
    [trace] = scenarios.backtraces
    outer = trace[len(trace) - trace[::-1].index("Scenarios.Throwing") - 1 :]
    stacks = set(map(get_callers, scenarios.complete_samples))
    assert {(stack[0], stack[-len(outer) :]) for stack in stacks} == {(trace[0], outer)}


@for_each_version
def test_methods_keep_their_names_during_tiered_recompilation(version):
    scenarios = "calls", "library"
    recording = record_scenarios(version, ("DOTNET_TC_CallCountingDelayMs=0",), 200, scenarios)
    traces = parse_traces(recording.stdout)
    for scenario in scenarios:
        samples = select_spin_samples(recording, scenario)
        assert get_fraction(samples, is_complete) >= 0.98
        for sample in samples:
            # Inlining removes frames, so the callers are a subsequence of a trace.
            callers = [name for name in get_callers(sample) if not name.startswith("System.")]
            iterators = map(iter, traces[scenario])
            assert any(all(name in trace for name in callers) for trace in iterators), callers


@for_each_version
def test_huge_method_with_unexecuted_tail_is_unwound(version, tmp_path):
    """The nibble map search is long, and the unwind data is in a page that was never accessed."""
    sdk = get_dotnet_sdk(version)
    filler = "".join(f"n = n * {i} + 1;" for i in range(9000))
    text = (SOURCES / "Huge.cs").read_text().replace("/* filler */", filler)
    (tmp_path / "Huge.cs").write_text(text)
    assembly = sdk.build_assembly(tmp_path, "Scenarios", tmp_path / "Huge.cs", "-main:Huge")
    command = sdk.get_command(assembly, env=[FIRST_TIER])
    samples = select_spin_samples(
        record_command(*command, preload=sdk.list_runtime_files()), "dotnet"
    )
    callers = "Huge.Run", "Huge.Main"
    assert get_fraction(samples, lambda s: is_complete(s) and get_callers(s) == callers) > 0.9


@for_each_version
def test_running_process_stacks_equal_backtraces_without_preloading(version):
    recording = record_running_scenario(version)
    samples = filter(is_complete, select_spin_samples(recording, "library"))
    assert set(map(get_callers, samples)) == parse_traces(recording.stdout)["library"]


def parse_precompiled_methods(jitdump):
    """Yields (address, size, name) of each ReadyToRun method that the process used."""
    offset = struct.unpack_from("<I", jitdump, 8)[0]
    while offset + 56 < len(jitdump):
        kind, size, address, code_size = struct.unpack_from("<II24xQQ", jitdump, offset)
        text = jitdump[offset + 56 : jitdump.find(0, offset + 56)].decode(errors="replace")
        offset += size
        if kind == 0 and (match := re.search(r"\] ([^ ]+)::([^(]+)\(.*\[PreJIT\]$", text)):
            owner = re.sub(r"(?<=\d)\[.*|\[.*\]$", "", match[1]).replace("+", ".")
            yield address, code_size, f"{owner}.{match[2]}"


def test_ready_to_run_symbols_equal_jitdump_names(tmp_path):
    """Only .NET 8 reports ReadyToRun methods and the base addresses of their images."""
    env = ["env", "DOTNET_PerfMapEnabled=1", f"DOTNET_PerfMapJitDumpPath={tmp_path}"]
    command = create_csc_command(get_dotnet_sdk(8), tmp_path, 1)
    record(tmp_path / "spool", *env, *command, frequency=99)
    [jitdump], [images] = tmp_path.glob("jit-*.dump"), tmp_path.glob("perfinfo-*.map")
    methods = list(parse_precompiled_methods(jitdump.read_bytes()))
    for name, symbol in (("CoreLib", b"ThreadPoolWorkQueue\0"), ("CSharp", b"BindExpression\0")):
        path, base = re.search(rf"(/.*\.{name}\.dll);.*;(0x\w+)", images.read_text()).groups()
        data = Path(path).read_bytes()
        size, rva, _, file_offset = struct.unpack_from("<IIII", data, data.index(b".text\0") + 8)
        start = int(base, 16) + rva
        expected = {
            address - start + file_offset + code_offset: method
            for address, code_size, method in methods
            for code_offset in (0, code_size - 1)
            if 0 <= address - start < size
        }
        [bundle] = (p for p in tmp_path.glob("spool/objects/*") if symbol in p.read_bytes())
        addresses = "\n".join(map(hex, expected))
        output = bobbin("symbolize", "--exe", bundle, "--json", input=addresses).stdout
        results = map(json.loads, output.splitlines())
        assert len(expected) > 1000
        assert {r["address"]: r["frames"][0]["function"] for r in results} == expected
