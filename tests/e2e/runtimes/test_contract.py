"""The tests that are common to all runtimes. The adapters in support/runtimes/ supply the cases."""

import collections
import importlib

import pytest

from support import runtimes
from support.base import bobbin
from support.recording import count_samples, read_samples
from support.runtimes import adapter
from support.runtimes.adapter import (
    Contract,
    SampleFraction,
    for_each_case,
    get_cases,
    select_samples,
    summarize_stacks,
    write_code_record_spool,
)

# Importing an adapter registers its cases.
ADAPTERS = [importlib.import_module(name) for name in runtimes.MODULES if name != adapter.__name__]


@pytest.mark.parametrize("module", ADAPTERS, ids=lambda module: module.__name__.split(".")[-1])
def test_adapter_has_a_backtrace_case_that_is_not_slow(module):
    assert any(not case.marks for case in get_cases(Contract.BACKTRACES, module.__name__))


@for_each_case(Contract.BACKTRACES)
def test_stacks_equal_runtime_backtraces(run_case):
    run_case().check()


@for_each_case(Contract.NATIVE_FRAMES)
def test_native_frames_interleave_in_call_order(run_case):
    frame_orders = run_case().frame_orders
    assert frame_orders
    for order in frame_orders:
        assert order.get_actual() == order.expected


@for_each_case(Contract.CONTAINER)
def test_stacks_equal_runtime_backtraces_in_container(run_case):
    run_case().check()


@for_each_case(Contract.DELETED_FILES)
def test_symbols_outlive_process_and_its_files(run_case):
    run_case().check()


@for_each_case(Contract.CALLS)
def test_callers_are_correct_during_call_entry_and_exit(run_case):
    run_case().check()


@for_each_case(Contract.CHURN)
def test_code_churn_never_yields_stale_symbols(run_case):
    churn = run_case()
    assert [frame for frame in churn.frames if frame.actual not in frame.allowed] == []
    assert len({frame.generation for frame in churn.frames}) > churn.generation_count_above
    assert len(churn.frames) >= churn.min_frame_count
    for fraction in churn.fractions:
        fraction.check()


@for_each_case(Contract.DEEP_STACK)
def test_too_deep_stack_is_marked_and_keeps_innermost_frames(run_case):
    stack = run_case()
    recursing = select_samples(stack.samples, stack.recursive_function)
    truncated = [sample for sample in recursing if sample["truncated"] == "too_deep"]
    full_depth_count = count_samples(truncated, stack.is_at_full_depth)
    assert full_depth_count > 0.5 * count_samples(stack.samples), summarize_stacks(stack.samples)
    assert not summarize_stacks(s for s in truncated if not stack.has_innermost_frames(s))


@for_each_case(Contract.APPLICATION)
def test_application_stacks_are_complete_and_symbolized(run_case):
    run_case().check()


@for_each_case(Contract.ATTACH)
def test_running_process_is_symbolized_in_every_format(run_case, tmp_path):
    process = run_case()
    profiles = [tmp_path / "otlp", tmp_path / "pprof"]
    for profile in profiles:
        bobbin("report", process.recording.spool, "--format", profile.name, "-o", profile)
    for source in process.recording.spool, *profiles:
        samples = [sample for sample in read_samples(source) if sample["kind"] == "cpu"]
        SampleFraction(samples, process.is_expected, above=process.fraction_above).check()


@for_each_case(Contract.OFF_CPU)
def test_off_cpu_samples_have_runtime_stacks(run_case):
    threads = run_case()
    assert threads
    for thread in threads:
        unexpected = [sample for sample in thread.samples if not thread.is_expected(sample)]
        assert len(unexpected) < len(thread.samples), summarize_stacks(unexpected)
        if thread.expects_all:
            assert not summarize_stacks(unexpected)
        assert sum(sample["nanoseconds"] for sample in thread.samples) > thread.nanoseconds_above


@for_each_case(Contract.UNSUPPORTED_VERSION)
def test_unsupported_version_warns_once_and_keeps_native_frames(run_case):
    unsupported = run_case()
    assert unsupported.recording.stderr.count(unsupported.warning) == 1
    if unsupported.get_frames:
        assert not any(map(unsupported.get_frames, unsupported.recording.samples))
        unsupported.native_frames.check()


@for_each_case(Contract.CODE_RECORDS)
def test_code_records_are_decoded_and_malformed_ones_are_unsymbolized(run_case, tmp_path):
    case = run_case()
    records = [(code, position) for code, position, _ in case.records]
    spool = write_code_record_spool(tmp_path / "spool", case.frame_type, records)
    time_range = "--since", "2023-11-14T22:13:15Z", "--until", "2023-11-14T22:13:25Z"
    bobbin("pack", "--spool", spool, *time_range, "-o", tmp_path / "pack")

    expected = collections.Counter(symbol for _, _, symbol in case.records)
    for source in spool, tmp_path / "pack":
        assert {case.get_symbols(s)[0]: s["count"] for s in read_samples(source)} == expected


@for_each_case(Contract.BUNDLE_PRIVACY)
def test_bundle_contains_only_symbolization_data(run_case):
    contents = run_case()
    bundles = [path.read_bytes() for path in (contents.recording.spool / "objects").iterdir()]
    [bundle] = [data for data in bundles if contents.symbol in data]
    assert len(bundle) < contents.size_below
    program = contents.program.read_bytes()
    assert [secret for secret in contents.secrets if secret not in program] == []
    assert [secret for secret in contents.secrets if secret in bundle] == []
