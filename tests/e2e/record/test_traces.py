"""Links from samples to traces, and the attributes that a process publishes."""

import dataclasses
import subprocess
from collections import defaultdict

import pytest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from support import otlp, toolchains
from support.base import BOBBIN, ROOT, bobbin, compile_workload, require_root
from support.receivers import Collector
from support.recording import (
    count_samples,
    get_function_names,
    read_samples,
    record,
    run_in_background,
)
from support.segments import START_NS, File, Frame, Sample, Segment, fields, write_spool
from support.uploading import LIBRARY, upload_once
from support.wait import wait_until

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
DASHED = "4BF92F35-77B3-4DA6-A3CE-929D0E0E4736"
MAIN_LINK = "03".ljust(32, "0"), "03".ljust(16, "0")  # of otel_context.c
LABEL = "process.context.label."


def write_labeled_spool(directory, *label_sets):
    written = [
        Sample(START_NS, (Frame(LIBRARY, i),), labels=tuple((*p, False) for p in labels.items()))
        for i, labels in enumerate(label_sets)
    ]
    return write_spool(directory / "spool", [Segment(1, written)])


def export_samples(spool):
    return otlp.decode_samples(bobbin("report", spool, "-f", "otlp", text=False).stdout)


def upload_and_collect(spool, directory):
    with Collector(directory) as receiver:
        upload_once(spool, "--keep", *receiver.options())
        return receiver.samples()


@pytest.mark.parametrize(
    ("labels", "trace", "span"),
    [
        ({"trace_id": TRACE, "span_id": SPAN}, TRACE, SPAN),
        ({"traceID": DASHED, "SpanId": f"0x{SPAN}"}, TRACE, SPAN),
        ({"otel.trace_id": TRACE, "span.id": SPAN}, TRACE, SPAN),
        ({"traceparent": f"00-{TRACE}-{SPAN}-01"}, TRACE, SPAN),
        ({"span_id": SPAN}, None, SPAN),
        ({"trace-id": TRACE[16:]}, TRACE[16:].zfill(32), None),
        ({"span id": str(int(SPAN, 16)), "local root span id": "7"}, None, SPAN),
        ({"trace_id": "0" * 32, "span_id": "0" * 16}, None, None),
    ],
)
def test_labels_become_links_and_not_attributes(tmp_path, labels, trace, span):
    spool = write_labeled_spool(tmp_path, {"route": "/pay", **labels})
    (sent,) = export_samples(spool)
    assert sent.link == ((trace or "0" * 32, span or "0" * 16) if trace or span else None)
    assert set(sent.attributes) == {"thread.name", "thread.id", f"{LABEL}route"}
    for extension in "otlp", "pprof":
        bobbin("report", spool, "-o", file := tmp_path / f"copy.{extension}")
        assert [(s["trace_id"], s["span_id"]) for s in read_samples(spool, file)][-1] == (
            trace,
            span,
        )


def test_invalid_id_stays_a_label(tmp_path):
    spool = write_labeled_spool(tmp_path, {"trace_id": "checkout", "span_id": "12"})
    (sent,) = export_samples(spool)
    assert not sent.link and sent.attributes[f"{LABEL}trace_id"] == "checkout"
    assert read_samples(spool)[0]["span_id"] is None


def test_link_index_out_of_range_is_rejected(tmp_path):
    spool = write_labeled_spool(tmp_path, {"span_id": SPAN})
    request = otlp.Request.FromString(bobbin("report", spool, "-f", "otlp", text=False).stdout)
    del request.dictionary.link_table[1]
    (tmp_path / "bad.otlp").write_bytes(request.SerializeToString())
    assert "damaged" in bobbin("report", tmp_path / "bad.otlp", status=1).stderr


def test_trace_filter_accepts_each_id_spelling(tmp_path):
    spans = [{"trace_id": TRACE, "span_id": span} for span in (SPAN, "1" * 16)]
    spool = write_labeled_spool(tmp_path, *spans, {"trace_id": "2" * 32}, {})
    for typed in TRACE, DASHED, f"0X{TRACE}", f" {TRACE}\r\n", f"00-{TRACE}-{SPAN}-01":
        assert count_samples(read_samples(spool, "--trace", typed)) == 2
    assert count_samples(read_samples(spool, "--trace", SPAN.upper())) == 1
    assert count_samples(read_samples(spool, "--trace", TRACE, "--trace", "2" * 32)) == 3
    assert TRACE in bobbin("report", spool, "--trace", "3" * 32, status=1).stderr
    assert "32 hex digits" in bobbin("report", spool, "--trace", TRACE[1:], status=2).stderr


def test_a_go_service_with_the_sdk(tmp_path):
    program = toolchains.get_go_toolchain().build(ROOT / "tests" / "collector" / "traced")
    output = record(tmp_path / "spool", program).stdout
    spans = {f"main.{name}": tuple(ids) for name, *ids in map(str.split, output.splitlines())}
    assert len(set(spans.values())) == 3

    links = defaultdict(set)
    for sample in upload_and_collect(tmp_path / "spool", tmp_path):
        assert not any("_id" in key for key in sample.attributes)
        if "main.burn" in sample.names:
            links[sample.names[sample.names.index("main.burn") + 1]].add(sample.link)
    assert links == {"main.outside": {None}, **{name: {ids} for name, ids in spans.items()}}

    samples = read_samples(tmp_path / "spool", "--trace", spans["main.pay"][0])
    assert {sample["labels"]["span_name"] for sample in samples} == {"pay", "hash"}


def encode_process_context(schema="tls_v1", version="1.2"):
    def make_attribute(key, **value):
        return KeyValue(key=key, value=value)

    resource = Resource(
        attributes=[
            make_attribute("service.name", string_value="checkout"),
            make_attribute("service.version", string_value=version),
            make_attribute("process.pid", int_value=1),
        ]
    )
    keys = {"values": [{"string_value": key} for key in ("http.route", "http.method")]}
    messages = [
        (1, resource),
        (2, make_attribute("threadlocal.schema_version", string_value=schema)),
        (2, make_attribute("threadlocal.attribute_key_map", array_value=keys)),
    ]
    return b"".join(fields(n << 3 | 2, m.ByteSize(), m.SerializeToString()) for n, m in messages)


# The compiler and flags for otel_variable.c, how it is linked, and the header's mapping type.
TLS_VARIANTS = {
    "local-exec": ("gcc", "", "within", "memfd"),
    "initial-exec": ("gcc", "-ftls-model=initial-exec", "linked", "anonymous"),
    "descriptor": ("gcc", "-mtls-dialect=gnu2", "linked", "memfd"),
    "dynamic descriptor": ("gcc", "-mtls-dialect=gnu2", "opened", "memfd"),
    "general dynamic": ("gcc", "", "opened", "memfd"),
    "musl descriptor": ("musl-gcc", "-mtls-dialect=gnu2", "opened", "memfd"),
    "musl dynamic": ("musl-gcc", "", "linked", "anonymous"),
}


def build_publisher(directory, compiler, flags, linkage, mapping):
    library = directory / "libvariable.so"
    shared = "-shared", "-fPIC", "-Wl,--no-as-needed", *flags.split()
    compile_workload(library, "otel_variable.c", *shared, compiler=compiler)
    link_flags = {
        "within": ["otel_variable.c", "-rdynamic"],
        "linked": ["-Wl,--no-as-needed", library],
    }
    program = directory / "publisher"
    compile_workload(program, "otel_context.c", *link_flags.get(linkage, []), compiler=compiler)
    (directory / "payload").write_bytes(encode_process_context())
    return program, directory / "payload", mapping, *([library] if linkage == "opened" else [])


def record_until(expected, spool, command, *options):
    """Records until the spool contains the `expected` links."""

    def has_every_link():
        result = bobbin("report", spool, "-f", "otlp", status=None, text=False)
        return result.stdout and expected <= {s.link for s in otlp.decode_samples(result.stdout)}

    require_root()
    # Without surplus static TLS, glibc allocates a separate block for a dlopen()ed library.
    command = "env", "GLIBC_TUNABLES=glibc.rtld.optional_static_tls=0", *command
    argv = BOBBIN, "record", "--spool", spool, "-F", 499, *options, "--", *command
    with run_in_background(*argv, stdin=subprocess.PIPE) as recorder:
        wait_until(has_every_link, "every span link to be recorded")
        recorder.stdin.close()
        assert recorder.wait() == 0


def test_off_cpu_sample_has_its_span(tmp_path):
    spool, command = tmp_path / "spool", build_publisher(tmp_path, *TLS_VARIANTS["general dynamic"])
    record_until({("01" * 16, "0a" * 8)}, spool, command, "--off-cpu")
    samples = read_samples(spool, "--trace", MAIN_LINK[0], "--label", "thread.state=blocked")
    assert all(s["span_id"] == MAIN_LINK[1] and "main" in get_function_names(s) for s in samples)


@pytest.mark.parametrize("variant", TLS_VARIANTS)
def test_otel_process_and_thread_contexts_are_read(tmp_path, variant):
    spool, command = tmp_path / "spool", build_publisher(tmp_path, *TLS_VARIANTS[variant])
    expected = {(f"{n:02}" * 16, span * 8) for n in (1, 2) for span in ("0a", "b0")}
    record_until(expected, spool, command)

    samples = [
        s for s in upload_and_collect(spool, tmp_path) if s.resource["service.name"] == "checkout"
    ]
    assert all(s.resource["service.version"] == "1.2" for s in samples)
    assert not any("process.pid" in s.resource for s in samples)
    assert {s.link for s in samples} - {MAIN_LINK} == {None, *expected}
    route = {f"{LABEL}http.route": "/pay", f"{LABEL}http.method": "GET"}
    for sample in samples:
        del sample.attributes["thread.name"]
        if "outside" in sample.names:
            assert not sample.link
        if sample.link:
            is_second = sample.link[1] == "b0" * 8
            assert ("first" if is_second else "second") not in sample.names
            assert sample.attributes == (route if is_second else {})
    for trace in {trace for trace, _ in expected}:
        assert len({sample["tid"] for sample in read_samples(spool, "--trace", trace)}) == 1


def test_contexts_in_a_spool(tmp_path):
    ids = bytes.fromhex(TRACE + SPAN)
    label = ("[thread context]", (ids + b"\1\0\3\0\0\1/").hex(), False)
    base_sample = Sample(START_NS, (Frame(LIBRARY, 1),), labels=(label,))

    def read_context(*payloads):
        frames = [Frame(File("[runtime]"), 0, "process_context", code) for code in payloads]
        written = [
            base_sample,
            *(dataclasses.replace(base_sample, frames=(*base_sample.frames, f)) for f in frames),
        ]
        spool = write_spool(tmp_path / str(hash(payloads)), [Segment(1, written)])
        bobbin("report", spool, "-o", tmp_path / "copy.otlp")
        (samples,), (copy,) = read_samples(spool), read_samples(tmp_path / "copy.otlp")
        assert samples["count"] == len(written) and len(get_function_names(samples)) == 1
        assert samples["resource"] == copy["resource"]
        return samples["resource"].get("service.version"), samples["labels"]

    linked = {"trace_id": TRACE, "span_id": SPAN, "http.route": "/"}
    assert read_context(
        encode_process_context(), encode_process_context("tlsdesc_v1_dev", "2")
    ) == ("2", linked)
    assert read_context(encode_process_context("tls_v9")) == ("1.2", {})
    assert read_context(encode_process_context()[:-1]) == (None, {})
