"""Real Pyroscope and Parca servers return what `bobbin report` shows.

BOBBIN_PYROSCOPE and BOBBIN_PARCA are the paths of their binaries. The tests of a server whose
variable is unset are deselected. test_receivers.py checks the same rules without the servers.
"""

import dataclasses
import itertools
import os
import re
import shutil
import subprocess
import time
from collections import Counter

import pytest

from support import recording, synthetic, toolchains, uploading
from support.backends import Parca, Pyroscope
from support.base import BOBBIN, bobbin, compile_workload, run
from support.runtimes.go import SOURCES as GO_SOURCES
from support.segments import START_NS, Process, Segment, Thread, read_spool, write_spool
from support.wait import wait_until

LABEL = "process.context.label."
SECOND, DAY = 10**9, 86400 * 10**9
UPLOADER_COUNT = 4
COMPACTION_BATCH_AGE_S = 37  # Pyroscope compacts a partial batch only at a write after this age.
NO_STACK = ("[no stack]",)
EXTENDED_TYPES = [  # (kind, OTLP type, unit)
    ("resident", "resident_space", "bytes"),
    ("page_fault", "page_fault_space", "bytes"),
    ("alloc", "alloc_space", "bytes"),
    ("alloc", "alloc_objects", "count"),
    ("heap", "inuse_space", "bytes"),
    ("heap", "inuse_objects", "count"),
    ("goroutine", "goroutine_wait", "nanoseconds"),
    ("event", "perf_events", "count"),
]

pyroscope_test = pytest.mark.needs_variable(Pyroscope.VARIABLE)
parca_test = pytest.mark.needs_variable(Parca.VARIABLE)
each_route = pytest.mark.parametrize(
    ("backend", "protocol"),
    [
        *(pytest.param("pyroscope", name, marks=pyroscope_test) for name in Pyroscope.PROTOCOLS),
        *(pytest.param("parca", name, marks=parca_test) for name in Parca.PROTOCOLS),
    ],
    indirect=["backend"],
)


def get_profile_type(backend, name, unit):
    return backend.IMPORTED_PROFILE_TYPE.format(name=name, unit=unit)


def count_reported_stacks(samples, kind, value_key=None):
    """Returns the stacks of `report --format json`, in the form of a query result."""
    stacks, value_key = Counter(), value_key or ("count" if kind == "probe" else "nanoseconds")
    for sample in (sample for sample in samples if sample["kind"] == kind):
        names = [
            frame["function"] or os.path.basename(frame["object"] or "[unknown]") + "+OFFSET"
            for frame in sample["frames"]
        ]
        names += [f"[truncated: {sample['truncated']}]"] if sample["truncated"] else []
        stacks[tuple(reversed(names)) or NO_STACK] += sample.get("value") or sample[value_key]
    return stacks


def mask_offsets(stacks):
    """The JSON report has addresses, from which the file offsets cannot be computed."""
    masked = Counter()
    for stack, value in stacks.items():
        masked[tuple(re.sub(r"\+0x[0-9a-f]+$", "+OFFSET", name) for name in stack)] += value
    return masked


def assert_query_matches(server, samples, labels, **query):
    assert samples
    for kind in {sample["kind"] for sample in samples}:
        returned = mask_offsets(server.query_stacks(kind, labels, **query))
        expected = count_reported_stacks(samples, kind)
        # pytest takes minutes to format the difference of large tables.
        is_equal = returned == expected
        totals = f"{sum(returned.values())} returned, {sum(expected.values())} expected"
        assert is_equal, (kind, labels, query, totals, len(returned), len(expected))


def wait_until_visible(server, samples, labels):
    """Pyroscope's queries can miss data for about a minute after it has been accepted."""
    total = count_reported_stacks(samples, "cpu").total()
    wait_until(
        lambda: server.query_stacks("cpu", labels).total() >= total,
        f"a total of {total} for {labels}",
        timeout=180,
        interval=2,
    )


def move_to_recent_past(spool):
    """Returns a copy of a synthetic spool that starts five minutes ago."""
    shift_ns = (int(time.time()) - 300) * SECOND - START_NS
    segments = read_spool(spool)
    for segment in segments:
        segment.start_ns += shift_ns
        segment.samples = [
            dataclasses.replace(sample, time_ns=sample.time_ns + shift_ns)
            for sample in segment.samples
        ]
    return write_spool(f"{spool}-recent", segments, spool.glob("objects/*"))


def record_real_programs(directory):
    """Inlined, stripped, JIT and anonymous code, with samples of every kind."""
    duty = compile_workload(directory / "duty", "duty.c", "-g", "-Wl,--build-id")
    compile_workload(directory / "stripped", "duty.c", "-O1", "-s", "-Wl,--build-id")
    compile_workload(directory / "toy", "toy_jit.c", "-fno-omit-frame-pointer")
    script = (
        "./duty 20 & ./stripped 20 & ./toy dump +0:jitted =0:jitted; ./toy dump - +0:a =0:a; wait"
    )
    options = "--off-cpu", "--probe", f"{duty}:outer"
    recording.record(directory / "spool", "sh", "-c", script, options=options, cwd=directory)
    return directory / "spool"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Returns {scenario: the input and the options of its upload}."""
    directory = tmp_path_factory.mktemp("inputs")
    wide = move_to_recent_past(synthetic.write_many_stacks(directory, 1500))
    bobbin("report", wide, "--format", "pprof", "-o", directory / "wide.pprof")
    return {
        "recorded": [record_real_programs(directory)],
        "shop": [move_to_recent_past(synthetic.write_shop(directory))],
        "kinds": [move_to_recent_past(synthetic.write_every_kind(directory))],
        "memory": [move_to_recent_past(synthetic.write_memory_kinds(directory))],
        "edge cases": [move_to_recent_past(synthetic.write_export_edge_cases(directory))],
        "split segment": [wide, "--max-request-size", "8K"],
        "split pprof": [directory / "wide.pprof", "--max-request-size", "4K"],
    }


def get_scenario_labels(scenario, protocol):
    return {"scenario": f"{scenario} over {protocol}"}


def upload_scenarios(server, inputs):
    for protocol in server.PROTOCOLS:
        for scenario, arguments in inputs.items():
            (label,) = get_scenario_labels(scenario, protocol).values()
            server.upload(*arguments, "--resource", f"scenario={label}", protocol=protocol)


def wait_for_compaction(server):
    """Compaction deduplicates profiles, so totals can change until it has merged all segments."""
    queued = r'pyroscope_metastore_compaction_block_queue_blocks\{[^}]*level="0"'
    scheduled = r"pyroscope_metastore_compaction_scheduler_queue_jobs\{"
    trigger = server.directory / "trigger"
    uploading.fill_spool(trigger, [1], count=1)
    last_write_time = time.monotonic()

    def is_compacted():
        nonlocal last_write_time
        if not server.sum_metric(queued):
            return not server.sum_metric(scheduled)
        if time.monotonic() > last_write_time + COMPACTION_BATCH_AGE_S:
            server.upload(trigger, "--shift-to-now", "--resource", "scenario=trigger")
            last_write_time = time.monotonic()
        return False

    wait_until(is_compacted, "compaction of all segments", timeout=600, interval=3)
    assert server.sum_metric(r'pyroscope_compaction_worker_jobs_completed_total\{[^}]*"success"')


@pytest.fixture(scope="module")
def pyroscope(tmp_path_factory, inputs):
    with Pyroscope(tmp_path_factory.mktemp("pyroscope")) as server:
        upload_scenarios(server, inputs)
        wait_for_compaction(server)
        yield server


@pytest.fixture(scope="module")
def parca(tmp_path_factory, inputs):
    with Parca(tmp_path_factory.mktemp("parca")) as server:
        upload_scenarios(server, inputs)
        yield server


@pytest.fixture
def backend(request):
    return request.getfixturevalue(request.param)


@each_route
@pytest.mark.parametrize(
    "scenario", ["recorded", "shop", "kinds", "edge cases", "split segment", "split pprof"]
)
def test_stacks_and_totals_equal_the_report(backend, protocol, inputs, scenario):
    samples = recording.read_samples(inputs[scenario][0])
    assert_query_matches(backend, samples, get_scenario_labels(scenario, protocol))


@each_route
def test_recording_has_every_kind_of_sample_and_frame(backend, protocol):
    labels = get_scenario_labels("recorded", protocol)
    stacks = {kind: backend.query_stacks(kind, labels) for kind in backend.PROFILE_TYPES}
    assert all(stacks.values())
    folded = "\n".join(";".join(stack) for stack in stacks["cpu"])
    for expected in "main;outer;inner;burn", ";stripped+0x", ";jitted", "[anonymous]+0x0":
        assert expected in folded


@each_route
def test_profile_types_have_the_documented_units(backend, protocol):
    extended = {get_profile_type(backend, name, unit) for _, name, unit in EXTENDED_TYPES}
    assert backend.list_profile_types() == {*backend.PROFILE_TYPES.values(), *extended}


@each_route
def test_memory_goroutine_and_event_kinds_equal_the_report(backend, protocol, inputs):
    """A receiver adds up snapshots, and each segment has one of a process."""
    segment_paths = inputs["memory"][0].glob("*/*.seg")
    samples = [sample for path in segment_paths for sample in recording.read_samples(path)]
    for kind, name, unit in EXTENDED_TYPES:
        labels = get_scenario_labels("memory", protocol)
        returned = backend.query_stacks(get_profile_type(backend, name, unit), labels)
        expected = count_reported_stacks(samples, kind, value_key=unit)
        assert returned and +returned == expected, name


@each_route
def test_unsymbolized_frame_has_its_file_and_offset(backend, protocol):
    stacks = backend.query_stacks("cpu", get_scenario_labels("shop", protocol))
    assert stacks["main", "libz.so.1+0x2345"] == 80 * 10**7


@each_route
@pytest.mark.parametrize("scenario", ["shop", "kinds"])
def test_labels_select_the_same_samples(backend, protocol, inputs, scenario):
    def list_labels(sample):
        labels = {LABEL + key: value for key, value in sample["labels"].items()}
        return (
            labels | {"service.name": sample["service"], "thread.name": sample["thread"]}
        ).items()

    samples = recording.read_samples(inputs[scenario][0])
    for key, value in {pair for sample in samples for pair in list_labels(sample)}:
        selected = [sample for sample in samples if (key, value) in list_labels(sample)]
        labels = get_scenario_labels(scenario, protocol) | {key: value}
        assert_query_matches(backend, selected, labels)


@each_route
def test_span_ids_select_the_same_samples(backend, protocol, inputs):
    samples = recording.read_samples(inputs["edge cases"][0])
    span_ids = {sample["span_id"] for sample in samples} - {None}
    assert len(span_ids) == 3
    for span_id in span_ids:
        selected = [sample for sample in samples if sample["span_id"] == span_id]
        labels = get_scenario_labels("edge cases", protocol)
        assert_query_matches(backend, selected, labels, span_id=span_id)


@pyroscope_test
@pytest.mark.parametrize("protocol", Pyroscope.PROTOCOLS)
def test_traces_create_no_series(pyroscope, protocol):
    series = pyroscope.list_series(get_scenario_labels("edge cases", protocol))
    assert series and not any({"trace_id", "span_id"} & labels.keys() for labels in series)


@pyroscope_test
def test_four_uploaders_at_the_default_rate_limit_deliver_exact_totals(tmp_path, pyroscope):
    """Long function names exceed the limit with few samples."""
    names = [f"f{i}_".ljust(4000, "x") for i in range(200)]
    program = synthetic.Program(tmp_path, "/bin/long", names)
    threads = [Thread(Process(pid, service_name=f"service-{pid}")) for pid in (1, 2, 3)]
    samples = [
        sample
        for thread in threads
        for name in names
        for sample in synthetic.spread(1, 5, 10, program.stack(name), thread=thread)
    ]
    segments = [Segment(i, samples, START_NS + i * SECOND, 20 * SECOND) for i in range(1, 4)]
    template = move_to_recent_past(write_spool(tmp_path / "spool", segments, [program.elf]))
    spools = [shutil.copytree(template, tmp_path / str(i)) for i in range(UPLOADER_COUNT)]
    with pyroscope.enter_network():
        processes = [
            subprocess.Popen(
                [BOBBIN, "upload", "--spool", spool, "--once", "--resource", f"uploader={i}"]
                + ["--timeout", "5m"]  # A request that times out may arrive twice.
                + list(pyroscope.options(Pyroscope.PROTOCOLS[i % 2]))
            )
            for i, spool in enumerate(spools)
        ]
    assert [process.wait() for process in processes] == [0] * UPLOADER_COUNT
    throttled = 'bobbin_upload_requests_total{outcome="throttled"}'
    assert sum(uploading.read_metrics(spool)[throttled] for spool in spools) > 0
    assert not [path for spool in spools for path in spool.glob("*/*.seg")]

    # A duplicate would be visible before compaction, and a loss after it. Before compaction, only a
    # query with a service_name finds data.
    reported = recording.read_samples(template)
    for _ in range(2):
        for i, service in itertools.product(
            range(UPLOADER_COUNT), {s["service"] for s in reported}
        ):
            expected = [sample for sample in reported if sample["service"] == service]
            labels = {"uploader": str(i), "service_name": service}
            wait_until_visible(pyroscope, expected, labels)
            assert_query_matches(pyroscope, expected, labels)
        wait_for_compaction(pyroscope)


@pytest.fixture(scope="module")
def day_pack(tmp_path_factory):
    """Returns a pack of a day that ended two days ago, and its start in Unix seconds."""
    directory = tmp_path_factory.mktemp("day")
    start_ns = int(time.time()) * SECOND - 3 * DAY
    spool = synthetic.write_day(directory, start_ns, segment_count=480)
    bobbin("pack", "--spool", spool, "-o", directory / "day.pack")
    return directory / "day.pack", start_ns // SECOND


@pyroscope_test
def test_old_day_arrives_with_shift_to_now(pyroscope, day_pack):
    pack, _ = day_pack
    pyroscope.upload(pack, "--shift-to-now", "--resource", "scenario=day")
    wait_for_compaction(pyroscope)
    assert_query_matches(pyroscope, recording.read_samples(pack), {"scenario": "day"})


@pyroscope_test
def test_old_day_keeps_its_times_with_the_server_setting(tmp_path, day_pack):
    """Pyroscope finds a block only for a query range that ends at most a day before its upload."""
    pack, start = day_pack
    flags = "-validation.reject-older-than=7d", "-querier.max-query-length=7d"
    with Pyroscope(tmp_path, *flags) as server:
        assert "range ends" in server.upload(pack, "--resource", "scenario=day").stderr
        wait_for_compaction(server)
        for since in start - 1, start + 12 * 3600:
            expected = recording.read_samples(pack, "--since", f"@{since}")
            assert_query_matches(
                server, expected, {"scenario": "day"}, seconds=(since, int(time.time()))
            )


@each_route
def test_go_heap_profile_keeps_its_sample_types(tmp_path, backend, protocol):
    heap = tmp_path / "heap.pprof"
    run(toolchains.get_go_toolchain(toolchains.OLDEST).build(GO_SOURCES / "heap"), heap)
    backend.upload(heap, "--resource", f"service.name=heap over {protocol}", protocol=protocol)
    samples = recording.read_samples(heap)
    for name, unit in ("inuse_space", "bytes"), ("alloc_objects", "count"):
        profile_type = get_profile_type(backend, name, unit)
        returned = backend.query_stacks(profile_type, {"service_name": f"heap over {protocol}"})
        assert returned and returned == count_reported_stacks(samples, name)
