"""Tests specific to Go: files, stack switches and labels. test_contract.py has the common ones."""

import collections
import re
import struct
from pathlib import Path

import pytest

from support import segments, toolchains
from support.base import (
    bobbin,
    run,
)
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    inspect,
    is_complete,
    read_samples,
)
from support.runtimes.adapter import (
    create_cases,
    record_command,
    select_samples,
    write_executable,
)
from support.runtimes.go import (
    ALL_BUILDS,
    DEFAULT_VERSIONS,
    INTERMEDIATE_VERSIONS,
    SCENARIO_BUILDS,
    SCENARIO_PACKAGE,
    Build,
    create_scenario_build,
    find_elf_section,
    record_call_chain,
    record_deleted_copy,
    record_program,
    record_scenarios,
)
from support.stats import assert_fraction_near

for_each_build = pytest.mark.parametrize("build", SCENARIO_BUILDS)
RUN = "main.runScenario"


def select_frames(sample, frame_type="go"):
    return [frame for frame in sample["frames"] if frame["type"] == frame_type]


def has_call_path(sample, *functions):
    """Whether `functions`, root first, are a subsequence of the sample's stack."""
    stack = reversed(get_function_names(sample))
    return all(function in stack for function in functions)


def get_samples_in(build, function):
    """Returns the samples of the stack switch scenarios that contain `function`."""
    samples = select_samples(record_scenarios(build).samples, function)
    assert count_samples(samples) >= 5, function
    return samples


def get_label_sets(samples, function):
    return {tuple(sorted(s["labels"].items())) for s in select_samples(samples, function)}


def get_file_identities(samples):
    keys = ("object", "go_build_id", "build_id", "htlhash")
    return {tuple(f[key] for key in keys) for sample in samples for f in select_frames(sample)}


@pytest.mark.parametrize("build", ALL_BUILDS)
def test_leaf_is_in_deleted_file_and_library_stack_continues_in_c(build):
    _, path = record_deleted_copy(build, ())
    for sample in record_call_chain(build).samples:
        leaf, caller, *_ = select_frames(sample)
        assert (caller["function"], leaf["object"]) == ("workload/chain.burn", str(path))
        if build.mode == "c-shared":
            assert has_call_path(
                sample, "_start", "main", "Run", "crosscall2", "runtime.cgocallback"
            )


@pytest.mark.parametrize("version", create_cases(DEFAULT_VERSIONS, slow=INTERMEDIATE_VERSIONS))
def test_same_function_name_in_two_plugins_is_not_merged(version, tmp_path):
    command = Build(version, "plugin", "external").get_command("fib_small", "fib_large")
    recording = record_program(command)
    samples = [
        s
        for s in recording.samples
        if any(".Fib" in (name or "") for name in get_function_names(s)[:1])
    ]

    for path in command:
        frames = [f for s in samples for f in select_frames(s) if f["object"] == str(path)]
        assert {(f["go_build_id"], f["build_id"], f["htlhash"]) for f in frames} == {
            (
                toolchains.get_go_toolchain(version).run("tool", "buildid", path).stdout.strip(),
                re.search(r"Build ID: ([0-9a-f]{40})", run("readelf", "-n", path).stdout)[1],
                segments.elf_file(path).htlhash.hex(),
            )
        }
    leaves = [select_frames(sample)[0] for sample in samples]
    for path in command[1:]:
        assert {Path(f["file"]).parent.name for f in leaves if f["object"] == str(path)} == {
            path.name
        }
    # fib_large makes 30 of the 40 calls. They run last, so a change of CPU speed is a bias.
    fraction = get_fraction(samples, lambda s: select_frames(s)[0]["object"] == str(command[2]))
    assert_fraction_near(fraction, 0.75, count_samples(samples), limit=0.15, bias=0.1)

    for profile in tmp_path / "pprof", tmp_path / "otlp":
        bobbin("report", recording.spool, "--format", profile.name, "-o", profile)
        assert get_file_identities(read_samples(profile)) == get_file_identities(recording.samples)


@for_each_build
def test_stacks_are_complete_and_end_at_valid_roots(build):
    samples = list(filter(select_frames, record_scenarios(build).samples))
    assert get_fraction(samples, lambda sample: sample["truncated"]) < 0.002
    go_roots = {"goexit", "mcall", "morestack", "mstart", "rt0_go", "clone", "gogo"}
    for root in {get_function_names(sample)[-1] for sample in samples if is_complete(sample)}:
        assert root.removeprefix("runtime.") in go_roots or re.match("_start|_*clone|_rt0", root)


@for_each_build
def test_frameless_functions_and_prologues_keep_their_callers(build):
    samples = select_samples(get_samples_in(build, "runtime.memmove"), RUN)
    assert (
        get_fraction(samples, lambda s: has_call_path(s, RUN, "main.copies", "runtime.memmove"))
        > 0.9
    )
    for stack in map(get_function_names, samples):
        assert stack[stack.index("runtime.memmove") + 1] != RUN
    for function, callers in {
        "main.frameless": ["main.framed", "main.prologues", RUN],
        "main.framed": ["main.prologues", RUN],
    }.items():
        for stack in map(get_function_names, get_samples_in(build, function)):
            assert stack[stack.index(function) + 1 :][: len(callers)] == callers


@for_each_build
def test_system_stack_vdso_and_stack_growth_unwind_into_goroutine(build):
    traceback = "runtime.tracebackPCs"
    if toolchains.get_go_toolchain(build.version).release < (1, 21):
        traceback = "runtime.gentraceback"
    samples = select_samples(get_samples_in(build, traceback), "runtime.callers.func1")
    path = (RUN, "runtime.Callers", "runtime.callers", "runtime.systemstack", traceback)
    assert get_fraction(samples, lambda sample: has_call_path(sample, *path)) > 0.95

    in_vdso = [
        sample
        for sample in record_scenarios(build).samples
        if any(frame["object"] == "[vdso]" for frame in sample["frames"])
    ]
    assert count_samples(in_vdso, lambda sample: has_call_path(sample, RUN, "main.clock")) > 50
    from_time_package = [
        s for s in in_vdso if {"time.Now", "time.Since"} & {*get_function_names(s)}
    ]
    assert get_fraction(from_time_package, lambda sample: RUN in get_function_names(sample)) > 0.95
    assert all(map(is_complete, in_vdso))

    path = ("runtime.goexit", "main.grow", "main.recurse", "runtime.morestack", "runtime.newstack")
    samples = get_samples_in(build, "runtime.copystack")
    assert get_fraction(samples, lambda sample: has_call_path(sample, *path)) > 0.9


@for_each_build
def test_scheduler_stack_has_no_goroutine_frames(build):
    for sample in get_samples_in(build, "runtime.schedule"):
        assert not any((name or "").startswith("main.") for name in get_function_names(sample))


@for_each_build
def test_signal_handlers_and_panics_unwind_into_interrupted_code(build):
    in_handler = get_samples_in(build, "runtime.sigtrampgo")
    assert all(map(is_complete, in_handler))
    path = (RUN, "main.signals", "runtime.sigtramp")
    assert count_samples(in_handler, lambda sample: has_call_path(sample, *path)) >= 3
    for sample in select_samples(get_samples_in(build, "main.faults.func1"), "runtime.sigpanic"):
        assert has_call_path(sample, RUN, "main.faults", "main.load", "runtime.sigpanic")
    assert count_samples(get_samples_in(build, "runtime.sigpanic")) > 100


@pytest.mark.parametrize("link", ["internal", "external"])
def test_bundle_has_dwarf_only_if_there_is_code_outside_pclntab(link):
    command = Build("newest", link=link, stripped=False).get_command()
    assert find_elf_section(command[0], ".debug_info").size
    bundles = (record_program(command).spool / "objects").iterdir()
    tables = [run("readelf", "-SW", bundle).stdout for bundle in bundles]
    [table] = [table for table in tables if ".bobbin.go" in table]
    assert bool(re.search(r"\.debug_info +PROGBITS", table)) == (link == "external")


@for_each_build
def test_cgo_calls_and_callbacks_have_transition_frames(build):
    to_c = ("runtime.cgocall", "runtime.asmcgocall")
    to_go = ("c_call_back", "crosscall2", "runtime.cgocallback", "main.calledBack")
    from_c_thread = ("start_thread", "c_thread", *to_go)
    paths = [
        (RUN, "main.callC", *to_c),
        (RUN, "main.nestedCallbacks", *to_c, *to_go, *to_c, *to_go),
        from_c_thread,
    ]
    in_c = get_samples_in(build, "c_spin")
    assert all(any(has_call_path(sample, *path, "c_spin") for path in paths) for sample in in_c)
    for path in paths:
        assert count_samples(in_c, lambda sample, path=path: has_call_path(sample, *path)) >= 10
    from_goroutine = ("main.nestedCallbacks", *to_c, *to_go)
    for sample in get_samples_in(build, "main.calledBack"):
        assert has_call_path(sample, *from_c_thread) or has_call_path(sample, *from_goroutine)
    for sample in get_samples_in(build, "c_bounce"):
        assert has_call_path(sample, RUN, "main.cgoTransitions", *to_c, "c_bounce")


@for_each_build
def test_c_frames_are_native_and_have_correct_files(build):
    functions = collections.defaultdict(set)
    for sample in get_samples_in(build, "main.callC"):
        for frame in select_frames(sample, "native"):
            functions[Path(frame["object"]).name].add(frame["function"])
    assert {"c_spin", "c_memset"} <= functions[SCENARIO_PACKAGE]
    assert any("memset" in name for name in functions["libc.so.6"])
    assert not any(
        "." in name for name in functions[SCENARIO_PACKAGE] if name.startswith(("main", "runt"))
    )


@for_each_build
def test_samples_have_pprof_labels_of_current_goroutine(build):
    recording = record_scenarios(build, "routes")
    assert get_label_sets(recording.samples, "main.spin") == {
        (("route", "/pay"), ("tenant", "")),
        (("route", "/cart"),),
    }
    assert get_label_sets(recording.samples, "c_spin") == {(("route", "/native"),)}
    assert get_label_sets(recording.samples, "main.systemStack") == {(("route", "/system"),)}
    assert get_label_sets(recording.samples, "main.copies") == {()}
    assert not inspect(recording.spool)["incidents"].get("label_cut")


@for_each_build
def test_labels_over_limits_are_marked_truncated_and_counted(build):
    recording = record_scenarios(build, "manyLabels tooManyLabels longLabel")
    samples_by_label_count = collections.Counter()
    for sample in select_samples(recording.samples, "main.spin"):
        labels = dict(sample["labels"])
        if "query" in labels:
            assert labels == {"query": "é" * 256 + "…"}
        elif labels.pop("[more labels]", None):
            assert len(labels) == 32
        else:
            assert set(labels) == {f"key{i}" for i in range(13)}
        assert all(value == f"value{key[3:]}" for key, value in labels.items() if key != "query")
        samples_by_label_count[len(labels)] += sample["count"]
    assert set(samples_by_label_count) == {1, 13, 32}
    truncated_count = samples_by_label_count[1] + samples_by_label_count[32]
    assert inspect(recording.spool)["incidents"]["label_cut"] >= truncated_count


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exe", "pie", "c-shared"])
def test_stack_switches_and_labels_at_low_frequency_for_emulators(mode):
    to_c = ("runtime.asmcgocall", "c_call_back")
    paths = {
        "systemStack": ("main.systemStack", "runtime.systemstack", "runtime.callers.func1"),
        "clock": ("main.clock", "time.Now", "time.now"),
        "stackGrowth": ("main.grow", "main.recurse", "runtime.morestack", "runtime.copystack"),
        "faults": ("main.faults", "main.load", "runtime.sigpanic", "main.spin"),
        "nestedCallbacks": ("main.nestedCallbacks", *to_c, "main.calledBack", *to_c, "c_spin"),
        "routes": ("main.routes", "main.spin"),
    }
    # The first scenario absorbs the start-up time.
    scenarios = " ".join(f"{scenario} " * 3 for scenario in ["copies", *paths])
    samples = record_scenarios(create_scenario_build("newest", mode), scenarios, 199).samples
    for path in paths.values():
        assert any(has_call_path(sample, *path) and is_complete(sample) for sample in samples), path
    assert (("route", "/cart"),) in get_label_sets(samples, "main.spin")


def test_unknown_release_warns_and_disables_labels_and_stack_switches(tmp_path):
    image = create_scenario_build("newest").build_package(SCENARIO_PACKAGE).read_bytes()
    image = image.replace(f"go{toolchains.NEWEST}".encode(), b"go1.99.0")
    program = write_executable(tmp_path / "future", image)
    recording = record_command(program, env={"SCENARIOS": "routes"})
    assert "Go 1.99" in recording.stderr
    samples = recording.samples
    assert not any(sample["labels"] for sample in samples)
    assert {s["truncated"] for s in select_samples(samples, "main.spin")} == {None}
    assert {s["truncated"] for s in select_samples(samples, "c_spin")} == {"unsupported_rule"}


def test_damaged_pclntab_leaves_only_its_file_unsymbolized(tmp_path):
    host, small, large = Build("newest", "plugin", "external").get_command("fib_small", "fib_large")
    image, damaged = bytearray(small.read_bytes()), tmp_path / "damaged"
    # The runtime reads the table offsets from its moduledata instead, so the plugin still runs.
    struct.pack_into("<Q", image, find_elf_section(small, ".gopclntab").offset + 32, 2**63)
    damaged.write_bytes(image)
    recording = record_program([host, damaged, large])

    samples = recording.samples
    assert "damaged: its Go table" in bobbin("report", recording.spool).stderr
    assert {f["object"] for s in samples for f in select_frames(s)} == {str(host), str(large)}
    assert count_samples(samples, lambda s: s["frames"][0]["object"] == str(damaged)) > 10
