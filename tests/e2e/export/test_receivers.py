"""The rules that Pyroscope and Parca impose, on mocks. test_query_back.py runs the real servers."""

import itertools
import json
import time
from collections import Counter

import pytest

from support import otlp, recording, synthetic, uploading
from support.base import bobbin, compile_workload, run
from support.receivers import Collector, Mock, Reply, build_profcheck
from support.segments import PERIOD_NS, START_NS, Process, Sample, Segment, Thread, write_spool
from support.uploading import list_segments, read_metrics, run_upload_service, upload_once
from support.wait import wait_until

TEXT = {"Content-Type": "text/plain"}
PUSH_ERROR = "failed to make a GRPC request: push series with index 0 and id 1f failed: "
RATE_LIMIT = (
    PUSH_ERROR + "resource_exhausted: push rate limit (4.0 MiB) exceeded while adding 1 MiB"
)
THROTTLED = 'bobbin_upload_requests_total{outcome="throttled"}'
STACK = uploading.make_segment(1).samples[0].frames
DAY_NS = 86400 * 10**9


def make_error(status, message, **headers):
    return Reply(status, message.encode(), TEXT | headers)


def make_pyroscope(*replies, version="2.0.6", **kwargs):
    build_info = json.dumps({"status": "success", "data": {"version": version}})
    return Mock(
        *replies,
        pages={"/api/v1/status/buildinfo": build_info.encode()},
        empty_reply=make_error(500, "InvalidArgument desc = missing profile metadata dictionary"),
        **kwargs,
    )


def upload_to(mock, *inputs_and_options):
    with mock:
        bobbin("upload", *inputs_and_options, *mock.options())
    return mock.samples()


def write_services(spool, service_count=3, segment_count=2):
    """Each service has 10 samples in each segment."""
    threads = [Thread(Process(i, service_name=f"s{i}")) for i in range(service_count)]
    segments = [
        Segment(
            i + 1,
            [s for t in threads for s in synthetic.spread(10, 10 * i, 10, STACK, thread=t)],
            START_NS + i * uploading.SEGMENT_NS,
        )
        for i in range(segment_count)
    ]
    return write_spool(spool, segments)


def count_by_service(mock):
    counts = Counter()
    for sample in mock.samples():
        counts[sample.resource["service.name"]] += sample.count
    return counts


def list_profile_keys(samples):
    """Returns the keys by which Pyroscope's compaction deduplicates, one for each profile."""
    profiles = {id(s.profile): s for s in samples}.values()
    return [(s.type, repr(s.resource), s.profile.time_unix_nano) for s in profiles]


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture(scope="module")
def edge_cases(tmp_path_factory):
    return synthetic.write_export_edge_cases(tmp_path_factory.mktemp("edge"))


@pytest.mark.parametrize("receiver", ["otlp", "pyroscope", "pyroscope-symbolizer", "parca"])
def test_every_encoding_passes_profcheck(tmp_path, edge_cases, receiver):
    with Mock() as mock:
        bobbin("upload", edge_cases, *mock.options(), "--receiver", receiver)
    assert mock.exchanges and not mock.identification_paths
    for exchange in mock.exchanges:
        (tmp_path / "request").write_bytes(exchange.body)
        run(build_profcheck(), "-check-dupes", tmp_path / "request")
        # Only the encoding for Parca has unreferenced entries, which decoding the bytes asserts.
        assert otlp.decode_samples(
            otlp.Request.FromString(exchange.body) if receiver == "parca" else exchange.body
        )


@pytest.mark.parametrize("route", ["named", "unidentified gRPC"])
def test_function_indexes_are_correct_when_counted_from_one(tmp_path, edge_cases, route):
    options = ("--receiver", "parca") if route == "named" else ()
    with Collector(tmp_path) as collector:
        protocol = "http/protobuf" if route == "named" else "grpc"
        bobbin("upload", edge_cases, *collector.options(protocol), *options)
        requests = collector.requests()
    lines = [
        (request.dictionary.function_table, line.function_index)
        for request in requests
        for location in request.dictionary.location_table
        for line in location.lines
    ]
    assert lines and all(table[index - 1] == table[index] for table, index in lines)


def test_parca_is_identified_and_gets_trace_ids_as_labels(tmp_path, edge_cases):
    with Mock(pages={"/api/v1/status/buildinfo": b"{}"}) as mock:
        mock.empty_reply = make_error(500, "invalid request: resource profiles are empty")
        bobbin("upload", edge_cases, *mock.options())
    requests = [otlp.Request.FromString(exchange.body) for exchange in mock.exchanges]
    linked = [s for request in requests for s in otlp.decode_samples(request) if s.link]
    assert len(linked) == 3
    assert all((s.attributes["trace_id"], s.attributes["span_id"]) == s.link for s in linked)


@pytest.mark.parametrize("version", ["1.20.0", "2.0.6", "", "2.1.0", "v2.10.1", "3.0.0"])
def test_pyroscope_gets_trace_ids_only_from_version_2_1(edge_cases, version):
    samples = upload_to(make_pyroscope(version=version), edge_cases)
    links = [sample.link for sample in samples if sample.link]
    span_ids = [s.attributes["span_id"] for s in samples if "span_id" in s.attributes]
    is_old = version in ("1.20.0", "2.0.6", "")
    assert (len(links), len(span_ids)) == ((0, 3) if is_old else (3, 0))
    assert not any("trace_id" in sample.attributes for sample in samples)


@pytest.mark.parametrize(
    ("receiver", "expected_lines"),
    [("otlp", []), ("pyroscope-symbolizer", []), ("pyroscope", ["libz.so.1+0x2345"])],
)
def test_frame_with_build_id_is_named_only_if_the_receiver_cannot_symbolize(
    edge_cases, receiver, expected_lines
):
    samples = upload_to(Mock(), edge_cases, "--receiver", receiver)
    leaves = [sample.stack[0] for sample in samples]
    (leaf,) = [location for location in leaves if location.address == 0x2345]
    assert [line[0] for line in leaf.lines] == expected_lines
    assert leaf.mapping["process.executable.build_id.gnu"] == "abcd"
    assert {"[anonymous]+0x0", "libz.so.1+0x0"} <= {n for s in samples for n in s.names}


def test_otlp_file_preserves_frames_without_a_build_id(tmp_path, edge_cases):
    bobbin("report", edge_cases, "--format", "otlp", "-o", tmp_path / "edge.otlp")
    original, decoded = (
        sorted(map(repr, recording.read_samples(path)))
        for path in (edge_cases, tmp_path / "edge.otlp")
    )
    assert decoded == original


def test_deep_stacks_reach_pyroscope_in_1000_locations_with_every_frame(edge_cases):
    def list_deep_stacks(samples):
        return sorted(sample.names for sample in samples if len(sample.names) > 900)

    samples = upload_to(make_pyroscope(), edge_cases)
    assert max(len(sample.stack) for sample in samples) == 1000
    assert max(len(location.lines) for s in samples for location in s.stack) <= 255
    expected = list_deep_stacks(upload_to(Mock(), edge_cases))
    assert sorted(map(len, expected)) == [1000, 1001, 1100, 4097]
    assert list_deep_stacks(samples) == expected


@pytest.mark.parametrize("receiver", ["otlp", "pyroscope"])
@pytest.mark.parametrize("source", ["pprof", "equal timestamps", "several periods"])
def test_profiles_of_one_series_have_distinct_times(tmp_path, spool, receiver, source):
    path = synthetic.write_many_stacks(tmp_path, 300)
    samples = uploading.make_segment(0, count=300).samples
    if source == "pprof":
        bobbin("report", path, "--format", "pprof", "-o", path := tmp_path / "wide.pprof")
    elif source == "equal timestamps":
        path = write_spool(spool, [Segment(1, [Sample(START_NS, s.frames) for s in samples])])
    else:
        periods = itertools.cycle([PERIOD_NS, 7000, 9000])
        samples = [Sample(s.time_ns, s.frames, nanoseconds=next(periods)) for s in samples]
        path = write_spool(spool, [Segment(1, samples)])
    received = upload_to(Mock(), path, "--receiver", receiver, "--max-request-size", "2K")
    keys = list_profile_keys(received)
    assert len(set(keys)) == len(keys) > 3 and sum(s.count for s in received) == 300


def test_profile_that_is_split_differently_gets_another_time(spool):
    """Otherwise compaction could keep the smaller of the two, and lose samples."""
    uploading.fill_spool(spool, [1], count=300)
    options = "--receiver", "pyroscope", "--max-request-size"
    first, second, third = (
        set(list_profile_keys(upload_to(Mock(), spool, *options, size)))
        for size in ("4K", "4K", "8K")
    )
    assert first == second and not first & third


@pytest.mark.parametrize(
    "reply",
    [
        make_error(429, "no"),
        make_error(500, RATE_LIMIT),
        make_error(500, "rpc error: code = ResourceExhausted desc = no"),
        make_error(400, "Ingestion Rate-Limit exceeded"),
        make_error(403, "monthly QUOTA reached"),
        make_error(413, "request rate too large"),
        make_error(503, "SlowDown"),
        make_error(422, "bitte warten", **{"Retry-After": "1"}),
    ],
    ids=lambda reply: f"{reply.status} {reply.body[-20:].decode()}",
)
def test_rate_limit_in_any_wording_rejects_nothing(spool, reply):
    recorded = uploading.fill_spool(spool, [1], count=1)
    with Mock(reply) as mock:
        upload_once(spool, *mock.options(), "--receiver", "otlp")
    assert uploading.get_received_times(mock) == recorded and read_metrics(spool)[THROTTLED] == 1


@pytest.mark.parametrize("refusal", [{"code": 8}, {"code": 2, "message": "push rate limit"}])
def test_grpc_rate_limit_without_retry_info_rejects_nothing(tmp_path, spool, refusal):
    recorded = uploading.fill_spool(spool, [1], count=1)
    with Collector(tmp_path, refusals=[refusal] * 2) as collector:
        upload_once(spool, *collector.options("grpc"))
        assert uploading.get_received_times(collector) == recorded
    assert read_metrics(spool)[THROTTLED] == 2


def test_persistent_rate_limit_leaves_segments_queued(spool):
    recorded = uploading.fill_spool(spool)
    with Mock(respond=lambda exchange: make_error(500, RATE_LIMIT)) as mock:
        upload_once(spool, *mock.options(), "--retry-for", "300ms", status=75)
    assert uploading.read_sample_times(spool, "ready") == recorded


def test_requests_shrink_below_the_burst_size(spool):
    recorded = uploading.fill_spool(spool, [1], count=200)
    with Mock(respond=lambda exchange: len(exchange.body) > 12_000 and Reply(429)) as mock:
        upload_once(spool, *mock.options())
    assert len(mock.stored()) > 1 and uploading.get_received_times(mock) == recorded


@pytest.mark.parametrize(
    ("message", "is_content_error"),
    [
        (PUSH_ERROR + "no healthy segment writer", False),
        ("dial tcp 127.0.0.1:1: connect: connection refused", False),
        ("zu viele Anfragen", False),
        ('transport connection broken: malformed HTTP response "x"', False),
        ("cannot unmarshal the tenant's overrides", False),
        ("malformed request", True),
        ("<html><body>Internal Server Error</body></html>", False),
        ("invalid request: sample timestamp 1 out of bounds", True),
        ("""profile with labels '{service_name="rate-limiter"}' is too old""", True),
        (PUSH_ERROR + "invalid_argument: label value too long: 'quota'", True),
    ],
)
def test_server_error_rejects_a_segment_only_for_its_content(spool, message, is_content_error):
    uploading.fill_spool(spool, [1])
    with Mock(make_error(500, message)) as mock:
        upload_once(spool, *mock.options(), status=int(is_content_error))
    assert len(list_segments(spool, "rejected")) == is_content_error
    assert sum(sample.count for sample in mock.samples()) == (0 if is_content_error else 20)


@pytest.mark.parametrize("mode", ["once", "service"])
def test_unexplained_error_for_one_segment_neither_rejects_it_nor_blocks_others(spool, mode):
    others = uploading.fill_spool(spool, [1, 3, 4])
    failing = uploading.fill_spool(spool, [2])

    def fail_one_segment(exchange):
        return otlp.count_timestamps(exchange.samples) & failing and make_error(500, "panic")

    with Mock(respond=fail_one_segment) as mock:
        if mode == "once":
            log = upload_once(spool, *mock.options(), "--retry-for", "1s", status=75).stderr
            assert list_segments(spool, "ready")[0].name[:20] in log and "panic" in log
        else:
            with run_upload_service(spool, *mock.options()):
                wait_until(lambda: len(list_segments(spool, "ready")) == 1, "the other segments")
    assert uploading.get_received_times(mock) == others
    assert uploading.read_sample_times(spool, "ready") == failing


def test_once_stops_if_every_segment_gets_an_unexplained_error(spool):
    recorded = uploading.fill_spool(spool, range(1, 41))
    with Mock(respond=lambda exchange: make_error(500, "panic")) as mock:
        upload_once(spool, *mock.options(), "--retry-for", "300ms", status=75)
    assert len(mock.exchanges) < 20 and uploading.read_sample_times(spool, "ready") == recorded


def test_size_error_is_recognized_after_long_labels(spool):
    recorded = uploading.fill_spool(spool, [1])
    message = f"""the profile with labels '{{cgroup="{"x" * 2000}"}}' exceeds the size limit"""
    with Mock(make_error(400, message)) as mock:
        upload_once(spool, *mock.options())
    assert len(mock.stored()) > 1 and uploading.get_received_times(mock) == recorded


@pytest.mark.parametrize("mode", ["once", "service"])
@pytest.mark.parametrize("error", [RATE_LIMIT, PUSH_ERROR + "unavailable"], ids=["limit", "outage"])
def test_pyroscope_failure_for_one_profile_duplicates_no_other(spool, mode, error):
    write_services(spool, service_count=20)
    failures = [make_error(500, error)] * 3

    def fail_one_service(exchange):
        return failures and exchange.samples[0].resource["service.name"] == "s1" and failures.pop()

    with make_pyroscope(respond=fail_one_service) as mock:
        if mode == "once":
            upload_once(spool, *mock.options())
        else:
            with run_upload_service(spool, *mock.options()):
                wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
    assert all(len(list_profile_keys(exchange.samples)) == 1 for exchange in mock.exchanges)
    assert not failures and count_by_service(mock) == {f"s{i}": 20 for i in range(20)}


def test_profile_that_pyroscope_refuses_rejects_only_its_segment(spool):
    write_services(spool)

    def refuse_one_profile(exchange):
        (sample,) = exchange.samples
        is_first_segment = sample.profile.time_unix_nano < START_NS + uploading.SEGMENT_NS
        return is_first_segment and sample.resource["service.name"] == "s1" and Reply(400)

    with make_pyroscope(respond=refuse_one_profile) as mock:
        log = upload_once(spool, *mock.options(), status=1).stderr
    assert count_by_service(mock) == {"s0": 20, "s1": 10, "s2": 20}
    assert len(list_segments(spool, "rejected")) == 1 and "duplicates the accepted" in log


def test_no_samples_are_sent_before_the_receiver_is_identified(spool):
    write_services(spool)
    with make_pyroscope() as mock:
        pages, signature = mock.pages, mock.empty_reply
        mock.pages, mock.empty_reply = dict.fromkeys(pages, 503), Reply(503)
        with run_upload_service(spool, *mock.options()):
            wait_until(lambda: len(mock.identification_paths) > 2, "a second identification")
            assert not mock.exchanges
            mock.empty_reply, mock.pages = signature, pages
            wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
    assert len(mock.exchanges) == 6


def test_shift_to_now_fits_a_day_into_pyroscopes_window(tmp_path):
    start_ns = time.time_ns() // 10**9 * 10**9 - 3 * DAY_NS
    day = synthetic.write_day(tmp_path, start_ns, segment_count=48)
    with make_pyroscope() as mock:
        before_ns = time.time_ns()
        log = bobbin("upload", day, *mock.options(), "--shift-to-now").stderr
    samples = mock.samples()
    assert "factor of 48" in log
    assert sum(s.count for s in samples) == recording.inspect(day)["samples"]
    shifted = sorted(
        {s.profile.time_unix_nano for s in samples if s.resource["service.name"] == "store"}
    )
    assert before_ns - 1801 * 10**9 < shifted[0] and shifted[-1] < time.time_ns()
    assert {later - earlier for earlier, later in itertools.pairwise(shifted)} == {DAY_NS // 48**2}


@pytest.mark.parametrize("options", [(), ("--shift-to-now",)])
def test_data_outside_pyroscopes_index_window_gets_one_warning(spool, options):
    write_services(spool)
    with make_pyroscope() as mock:
        log = bobbin("upload", spool, *mock.options(), *options).stderr
    assert log.count("-querier.max-query-length") == (0 if options else 1)


def test_grpc_endpoint_accepts_the_dns_scheme(tmp_path, spool):
    recorded = uploading.fill_spool(spool, [1])
    with Collector(tmp_path) as collector:
        endpoint = collector.url("grpc").replace("http://", "dns:///")
        env = {"OTEL_EXPORTER_OTLP_INSECURE": "true"}
        upload_once(spool, "--protocol", "grpc", "--endpoint", endpoint, env=env)
        assert uploading.get_received_times(collector) == recorded


def test_unknown_receiver_is_a_usage_error(spool):
    assert "pyroscope" in upload_once(spool, "--receiver", "pyro", status=2).stderr


@pytest.mark.unsanitized
def test_option_that_libcurl_refuses_stops_the_request(tmp_path, spool):
    recorded = uploading.fill_spool(spool, [1])
    compile_workload(tmp_path / "libcurl.so.4", "old_libcurl.c", "-shared", "-fPIC")
    real_library = run("gcc", "-print-file-name=libcurl.so.4").stdout.strip()
    env = {"LD_LIBRARY_PATH": tmp_path, "REAL_LIBCURL": real_library}
    with Mock() as mock:
        result = upload_once(spool, *mock.options(), env=env | {"REFUSED_OPTION": 10025}, status=1)
        assert "CURLOPT_SSLCERT" in result.stderr and "install libcurl" in result.stderr
        assert not mock.exchanges and not mock.identification_paths
        upload_once(spool, *mock.options(), env=env)
    assert uploading.get_received_times(mock) == recorded
