"""Tests specific to HotSpot. test_contract.py has those common to all runtimes."""

import re

import pytest

from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    is_complete,
    page_out,
    record_off_cpu,
)
from support.runtimes.adapter import (
    SampleFraction,
    combine_cases,
    create_cases,
    record_running_process,
    select_samples,
    separate_inexact_suffix,
)
from support.runtimes.java import (
    DONT_INLINE_SPIN,
    INEXACT_SUFFIX,
    MODES,
    SOURCES,
    SPIN,
    VERSIONS,
    VERSIONS_AND_MODES,
    build_workloads,
    check_calls_exist,
    check_prologues_and_stubs,
    check_virtual_thread,
    get_callers,
    get_jdk_home,
    get_method_frames,
    get_scenario_command,
    list_vm_libraries,
    parse_scenarios,
    record_class,
    record_javac,
    record_scenario,
    record_scenarios,
    start_blocked_threads,
)

for_each_version = pytest.mark.parametrize("version", VERSIONS)
for_each_mode = pytest.mark.parametrize(("version", "mode"), VERSIONS_AND_MODES)


def get_thread_samples(version, mode, thread):
    return [s for s in record_scenarios(version, MODES[mode]).samples if s["thread"] == thread]


@for_each_mode
def test_deep_recursion_is_unwound(version, mode):
    samples = record_scenario(version, mode, "recursion").samples
    assert max(len(get_method_frames(sample)) for sample in samples) > 570


@for_each_mode
def test_modified_utf8_names_are_decoded(version, mode):
    assert select_samples(record_scenario(version, mode, "calls").samples, "Scenarios$Größe𝒳.描く")


@for_each_mode
def test_samples_in_prologues_and_stubs_have_complete_valid_stacks(version, mode):
    check_prologues_and_stubs(record_scenarios(version, MODES[mode]))


@for_each_mode
def test_leaf_frame_has_line_number(version, mode):
    source = (SOURCES / "Oracle.java").read_text().split("\n")
    loop_line = 1 + next(i for i, text in enumerate(source) if "i < iterations" in text)
    samples = get_thread_samples(version, mode, "native")
    samples = [sample for sample in samples if get_function_names(sample)[:1] == [SPIN]]
    lines = loop_line, loop_line + 1
    assert get_fraction(samples, lambda s: get_method_frames(s)[0]["line"] in lines) > 0.8


@for_each_mode
def test_inlined_methods_are_marked(version, mode):
    frames = [f for s in get_thread_samples(version, mode, "inlined") for f in get_method_frames(s)]
    inlined = {frame["function"] for frame in frames if frame["inlined"]}
    assert ("Scenarios.inner" in inlined) if mode != "interpreted" else not inlined
    assert "java.lang.Thread.run" not in inlined


@for_each_mode
def test_method_names_contain_no_addresses(version, mode):
    samples = record_scenarios(version, MODES[mode]).samples
    assert not [f for s in samples for f in get_method_frames(s) if "0x" in f["function"]]


@pytest.mark.parametrize("debug_non_safepoints", [False, True])
@for_each_version
def test_inlined_leaf_is_symbolized_only_with_exact_debug_info(version, debug_non_safepoints):
    flags = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"] * debug_non_safepoints
    recording = record_scenarios(version, (*MODES["c2"], *flags), 300, ("siblings",))
    samples = [sample for sample in recording.samples if sample["thread"] == "siblings"]
    samples = select_samples(samples, "Scenarios.siblings")
    # The spin method has callees only while it prints traces, which is not part of the scenario.
    samples = [sample for sample in samples if SPIN not in get_function_names(sample)[1:]]
    assert get_fraction(samples, lambda s: get_function_names(s)[0] == "Scenarios.light") < 0.25
    # The remaining samples are in the spin method.
    expected = "Scenarios.heavy" if debug_non_safepoints else "Scenarios.siblings"
    assert get_fraction(samples, lambda s: get_function_names(s)[0] == expected) > 0.7
    inexact = [s for s in samples if any(frame.get("is_inexact") for frame in s["frames"])]
    if debug_non_safepoints:
        assert not inexact
    else:
        assert count_samples(inexact) > 0.7 * count_samples(samples)
        assert not [f for s in inexact for f in get_method_frames(s)[1:] if f.get("is_inexact")]


@for_each_version
def test_stubs_have_their_own_names(version):
    recording = record_scenarios(version, MODES["c2"], 300, ("copies",))
    samples = [sample for sample in recording.samples if sample["thread"] == "copies"]
    leaves = {name for sample in samples for name in get_function_names(sample)[:1]}
    pattern = r"Stub Generator \w+_arraycopy_stub" if version >= 26 else r"\w+_arraycopy"
    assert any(re.fullmatch(pattern, name or "") for name in leaves), leaves


BARRIER_CASES = create_cases([(17, "Z")], slow=[(17, "G1"), (21, "Z"), (25, "G1"), (25, "Z")])


@pytest.mark.parametrize(("version", "collector"), BARRIER_CASES)
def test_gc_barrier_slow_paths_have_their_callers(version, collector):
    flags = [f"-XX:+Use{collector}GC", "-Xmx64m", "-Xbatch", "-XX:-TieredCompilation"]
    flags += ["-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Barriers::replace"]
    recording = record_class(version, flags, "Barriers", frequency=1999)
    samples = select_samples(recording.samples, "Barriers.replace")

    def is_in_barrier(sample):
        names = [None, *get_function_names(sample)]
        callee = names[names.index("Barriers.replace") - 1]
        return re.match(r"G1|SATB|[XZ]Barrier", callee or "")

    in_barrier = list(filter(is_in_barrier, samples))
    assert count_samples(in_barrier) >= 10
    callers = "Barriers.run", "Barriers.main"

    def has_callers(sample):
        return tuple(frame[0] for frame in get_callers(sample, "Barriers.replace")) == callers

    assert all(map(has_callers, filter(is_complete, samples)))
    SampleFraction(in_barrier, is_complete, at_least=0.98).check()

    def has_inexact_caller(sample):
        return any(
            f["function"] == "Barriers.replace" and "is_inexact" in f for f in sample["frames"]
        )

    # The call of a barrier has no debug info, so it may be in an inlined method.
    SampleFraction(in_barrier, has_inexact_caller, at_least=0.98).check()


@pytest.mark.slow
def test_samples_in_upcall_stub_have_their_callers():
    recording = record_class(25, ["--enable-native-access=ALL-UNNAMED"], "Upcalls", frequency=1999)
    samples = [s for s in recording.samples if get_function_names(s)[:1] == ["upcall_stub"]]
    assert count_samples(samples) >= 10
    SampleFraction(samples, is_complete, at_least=0.98).check()
    assert all("Upcalls.sort" in get_function_names(s) for s in filter(is_complete, samples))


VIRTUAL_THREAD_MODES = {
    "default": MODES["default"],
    "interpreted": MODES["interpreted"],
    "zgc": ("-XX:+UseZGC", *DONT_INLINE_SPIN),
}


@pytest.mark.parametrize(
    ("version", "mode"),
    combine_cases(create_cases([], slow=[21, 25]), create_cases(VIRTUAL_THREAD_MODES)),
)
def test_virtual_thread_has_its_frames_from_the_heap(version, mode):
    library = build_workloads() / "libscenarios.so"
    flags = [*VIRTUAL_THREAD_MODES[mode], "-Djdk.virtualThreadScheduler.parallelism=1"]
    check_virtual_thread(record_class(version, flags, "VirtualThreads", library, preload=[library]))


@for_each_version
def test_every_call_in_javac_stacks_exists_in_bytecode(version, tmp_path):
    check_calls_exist(record_javac(version).samples, version, tmp_path)


def test_running_vm_that_never_leaves_compiled_code_is_symbolized():
    home = get_jdk_home()
    command = get_scenario_command(home, MODES["c1"], 600000, ["inlined"])
    preload = list_vm_libraries(home)
    recording = record_running_process(*command, preload=preload, options=["--frequency", 2999])
    separate_inexact_suffix(recording, INEXACT_SUFFIX)
    samples = [
        s
        for s in recording.samples
        if s["thread"] == "inlined" and s["truncated"] != "table_pending"
    ]
    scenarios = parse_scenarios(recording, {"inlined"}, samples)
    scenarios.check()
    assert count_samples(scenarios.samples) > count_samples(samples) / 4


@for_each_version
def test_compiled_frames_are_unwound_with_libjvm_rodata_paged_out(version, tmp_path):
    """The VM never reads the names of its code blobs, so the kernel reclaims those pages first."""
    with start_blocked_threads(version, 20000, 20) as (process, traces):
        page_out(process.pid, r"r--p .*/libjvm\.so")
        samples = [s for s in record_off_cpu(tmp_path, process) if s["thread"] == "sleep"]
    assert get_fraction(samples, is_complete) > 0.9
    assert {get_callers(s, "OffCpu.pause") for s in samples if is_complete(s)} == traces["sleep"]
