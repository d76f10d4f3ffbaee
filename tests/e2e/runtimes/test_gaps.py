"""After a failure of native unwinding, a runtime's frames follow a gap frame in a marked stack."""

import functools
import gzip
import os

import pytest

from support import toolchains
from support.base import bobbin, compile_workload, run
from support.recording import count_samples, get_function_names, read_samples
from support.runtimes import dotnet, erlang, go, java, node, perl, php, python, ruby
from support.runtimes.adapter import (
    GAP,
    FrameOrder,
    SampleFraction,
    create_cases,
    create_directory,
    record_command,
    record_running_process,
    select_samples,
    summarize_stacks,
)

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86-64 assembly")

LIBRARY_FLAGS = "-shared", "-fPIC"


@functools.cache
def get_library():
    return compile_workload(create_directory() / "gap.so", "gaps/opaque.c", *LIBRARY_FLAGS)


def record_with_library(*command, preload):
    env = {"LD_PRELOAD": get_library()}
    return record_command(*command, preload=[get_library(), *preload], env=env)


def check_gaps(recording, *expected_callers):
    """Each of `expected_callers` lists the (function, line) pairs that follow the gap."""
    samples = [s for s in recording.samples if get_function_names(s)[:1] == ["opaque_loop"]]
    samples = [sample for sample in samples if sample["truncated"]]
    assert count_samples(samples) > 30, summarize_stacks(recording.samples)

    def get_callers(sample):
        frames = [frame for frame in sample["frames"] if frame["type"] != "kernel"]
        return [(frame["function"], frame["line"]) for frame in frames[1:]]

    expected = [[(GAP, None), *callers] if callers else [] for callers in expected_callers]
    assert sorted(set(map(tuple, map(get_callers, samples)))) == sorted(map(tuple, expected))


PYTHON_SCRIPT = """import os
def inner(name): os.mkdir(name)
def outer(): list(map(inner, ["spin", "spin-in-thread"]))
sum(range(10**6))
outer()
"""
PYTHON_CALLERS = [("inner", 2), ("outer", 3), ("<module>", 5)]


@functools.cache
def record_python(version):
    program = python.get_python_path(version)
    return record_with_library(program, "-c", PYTHON_SCRIPT, preload=[program])


@pytest.mark.parametrize("version", python.VERSIONS)
def test_python_frames_follow_gap(version):
    check_gaps(record_python(version), PYTHON_CALLERS, [])


@pytest.mark.parametrize("version", python.VERSIONS)
def test_gap_between_python_frames(version):
    script = """import ctypes
def inner(): sum(range(10**7))
def outer(): ctypes.CDLL(None).opaque_call(ctypes.CFUNCTYPE(None)(inner))
outer()
"""
    program = python.get_python_path(version)
    preload = python.list_mapped_files(program, python.get_extension())
    recording = record_with_library(program, "-c", script, preload=preload)
    samples = select_samples(recording.samples, "inner")
    assert all(sample["truncated"] for sample in samples)
    assert {tuple(python.get_names(s)) for s in samples} == {("inner", "outer", "<module>")}
    outermost = ["opaque_call", GAP, "outer", "<module>"]
    SampleFraction(samples, lambda s: get_function_names(s)[-4:] == outermost, above=0.9).check()


def test_running_process_that_never_executes_its_shared_interpreter():
    program = python.get_embedder(python.DEBIAN_VERSION)
    script = """import ctypes
def outer(): print(flush=True); ctypes.CDLL(None).opaque_loop(-1)
outer()
"""
    environment = f"LD_PRELOAD={get_library()}", "PYTHONHOME=/usr"
    recording = record_running_process(
        "env", *environment, program, "-c", script, options=["-F", 999]
    )
    check_gaps(recording, [("outer", 2), ("<module>", 3)])


@pytest.mark.parametrize("name", ["folded", "svg", "top", "pprof", "otlp"])
def test_gap_is_in_every_format(name, tmp_path):
    output = tmp_path / "output"
    bobbin("report", record_python(python.DEBIAN_VERSION).spool, "--format", name, "-o", output)
    content = output.read_bytes()
    assert GAP.encode() in (gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content)
    if name in ("pprof", "otlp"):
        assert all(s["truncated"] for s in select_samples(read_samples(output), GAP))


@pytest.mark.parametrize("build", perl.VERSIONS)
def test_perl_frames_follow_gap(build):
    script = """use threads; use List::Util 'first';
sub inner { mkdir $_[0]; 0 }
sub outer { eval { inner($_) for "spin", "spin-in-thread" } }
sub in_thread { inner("spin") }
$n += $_ for 1 .. 500_000;
outer();
threads->create(\\&in_thread)->join;
"""
    command = perl.get_perl_command(build)
    recording = record_with_library(*command, "-e", script, preload=perl.list_mapped_files(command))
    in_main = [("main::inner", 2), ("(eval)", 3), ("main::outer", 3), ("(main)", 6)]
    in_thread = [("main::inner", 2), ("main::in_thread", 4), ("(eval)", 7)]
    # Before 5.36, only the main thread's interpreter can be found without a runloop frame.
    check_gaps(recording, in_main, [], *[in_thread] * (build >= "5.36"))


@pytest.mark.parametrize("config", ruby.MAIN_CONFIGS)
def test_ruby_frames_follow_gap(config):
    script = """def inner(name) = Dir.mkdir(name)
def outer = ["spin", "spin-in-thread"].each_slice(1) { |(name)| inner(name) }
outer
"""
    command = ruby.get_ruby_command(config)
    preload = ruby.list_mapped_files(*command, "-e", "")
    recording = record_with_library(*command, "-e", script, preload=preload)
    samples = select_samples(recording.samples, GAP)
    assert count_samples(samples) > 30
    assert {s["tid"] for s in select_samples(samples, "opaque_loop")} == {samples[0]["pid"]}
    expected = ["opaque_loop", GAP, "Dir.mkdir", "Object#inner", "block in Object#outer"]
    expected += ["Array#each", "Enumerable#each_slice", "Object#outer", "<main>"]
    for sample in select_samples(samples, "opaque_loop"):
        assert sample["truncated"] and get_function_names(sample) == expected


@pytest.mark.parametrize(("version", "jit"), php.VERSIONS_AND_JIT_MODES)
def test_php_frames_follow_gap(version, jit, tmp_path):
    script = tmp_path / "gap.php"
    script.write_text("""<?php
function inner($name) { mkdir($name); }
function outer($names) { return array_map("inner", $names); }
for ($i = 0; $i < 100000; $i++) md5($i);
outer(["spin", "spin-in-thread"]);
""")
    command = php.get_php_command(version, jit)
    recording = record_with_library(*command, script, preload=php.list_mapped_files(command))
    callers = [("mkdir", None), ("inner", 2), ("array_map", None), ("outer", 3), ("{main}", 5)]
    check_gaps(recording, callers, [])


@pytest.mark.parametrize("version", erlang.VERSIONS)
def test_erlang_frames_follow_gap(version, tmp_path):
    source = tmp_path / "scenarios.erl"
    source.write_text("""-module(scenarios).
-export([main/1]).
main([Library]) -> ok = erlang:load_nif(Library, 0), spawn(fun outer/0).
outer() -> inner(), halt().
inner() -> in_nif(),
    in_dirty_nif(), ok.
in_nif() -> erlang:nif_error(missing).
in_dirty_nif() -> erlang:nif_error(missing).
""")
    sources = "beam/native.c", "gaps/opaque.c", "-DNIF_WORK=spin_opaquely"
    library = compile_workload(tmp_path / "native.so", *sources, *LIBRARY_FLAGS)
    vm = erlang.get_erlang(version)
    run(*vm.get_compiler_command([source], tmp_path), cwd=tmp_path)
    command = vm.get_module_command(tmp_path, "scenarios", library.with_suffix(""))
    recording = record_command(*command, preload=[vm.vm, library], cwd=tmp_path)
    check_gaps(
        recording,
        *(
            [(f"scenarios:{nif}/0", None), ("scenarios:inner/0", line), ("scenarios:outer/0", 4)]
            for nif, line in [("in_nif", 5), ("in_dirty_nif", 6)]
        ),
    )


@pytest.mark.parametrize("version", java.VERSIONS)
def test_java_unwinding_continues_after_gap(version):
    """The first call has interpreted callers, and the second has compiled ones."""
    env = {"LD_PRELOAD": get_library()}
    recording = java.record_class(version, ["-Xbatch"], "Gaps", preload=[get_library()], env=env)
    samples = [s for s in select_samples(recording.samples, "opaque_loop") if s["truncated"]]
    in_main = select_samples(samples, GAP)
    assert len({sample["tid"] for sample in in_main}) == 1
    assert count_samples(in_main) == count_samples(samples, lambda s: s["tid"] == in_main[0]["tid"])
    for sample in in_main:
        assert java.get_callers(sample, "Gaps.inner") == (("Gaps.main", "Gaps.java", 12),)
        assert get_function_names(sample)[1] == GAP
        assert get_function_names(sample)[2].startswith("java.io.UnixFileSystem.createDirectory")
        assert any("libjvm" in (frame["object"] or "") for frame in sample["frames"])


def check_two_gaps(recording, *expected):
    """For a workload that calls opaque_loop() from a callback of opaque_call(). `expected` are the
    functions from the first gap on, and any others may be between them."""
    samples = [s for s in recording.samples if get_function_names(s)[:2] == ["opaque_loop", GAP]]
    assert count_samples(samples) > 30, summarize_stacks(recording.samples)
    assert all(sample["truncated"] for sample in samples)
    assert len({sample["tid"] for sample in samples}) == 1
    order = FrameOrder(samples, expected)
    assert order.get_actual() == order.expected


@pytest.mark.parametrize("version", node.VERSIONS)
def test_v8_unwinding_continues_after_gap(version, tmp_path):
    sources = "node/native.c", "gaps/opaque.c", "-DCALLS_OPAQUELY"
    addon = compile_workload(tmp_path / "opaque.node", *sources, *LIBRARY_FLAGS)
    script = f"""
function inner() {{ fs.mkdirSync("spin"); }}
function outer() {{ require("{addon}")(inner); }}
fs.mkdirSync("spin-in-thread");
outer();
"""
    program = node.get_node_path(version)
    preload = [*node.list_mapped_files(program), addon]
    recording = record_with_library(program, "-e", script, preload=preload)
    order = [GAP, "inner", "native_inner", "opaque_call", GAP, "outer", "__libc_start_main"]
    check_two_gaps(recording, *order)


@pytest.mark.parametrize("version", dotnet.VERSIONS)
def test_dotnet_unwinding_continues_after_gap(version, tmp_path):
    sdk = dotnet.get_dotnet_sdk(version)
    command = sdk.get_command(sdk.build_assembly(tmp_path, "Gaps"), get_library())
    recording = record_command(*command, preload=[*sdk.list_runtime_files(), get_library()])
    inner, outer = ["Gaps.Inner", "Gaps.CalledBack", "opaque_call"], ["Gaps.Outer", "Gaps.Main"]
    check_two_gaps(recording, GAP, *inner, GAP, *outer, "coreclr_execute_assembly")


@pytest.mark.parametrize("version", create_cases([toolchains.OLDEST], slow=["1.24", "newest"]))
def test_go_unwinding_continues_after_gap(version):
    program = go.create_scenario_build(version).build_package("gaps")
    recording = record_with_library(program, preload=[program])
    inner = ["runtime.cgocall", "main.inner", "main.calledBack", "opaque_call"]
    outer = ["runtime.cgocall", "main.outer", "main.main", "runtime.goexit"]
    check_two_gaps(recording, GAP, *inner, GAP, *outer)
