"""Decodes OTLP requests with OpenTelemetry's bindings, and asserts receivers' constraints."""

import re
from collections import Counter
from dataclasses import dataclass

from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest as Request,
)

TABLES = ["mapping", "location", "function", "link", "string", "attribute", "stack"]
HTLHASH = "process.executable.build_id.htlhash"
DEVFILER_FRAME_TYPES = set(
    "native kernel jvm perl cpython php phpjit ruby dotnet v8js beam go abort-marker".split()
)
SAMPLE_TYPES = {
    **dict.fromkeys(
        ["samples", "events", "perf_events", "alloc_objects", "inuse_objects"], "count"
    ),
    **dict.fromkeys(["off_cpu", "goroutine_wait"], "nanoseconds"),
    **dict.fromkeys(["resident_space", "page_fault_space", "alloc_space", "inuse_space"], "bytes"),
}


@dataclass(frozen=True)
class Location:
    type: str
    address: int
    lines: tuple  # of (function, file, line), innermost first
    mapping: dict  # its attributes, and "filename"


@dataclass
class Sample:
    resource: dict
    attributes: dict
    stack: list  # of Location, leaf first
    times: list
    values: list
    link: tuple | None  # the trace ID and the span ID, in hex
    type: str
    profile: object
    profile_attributes: dict

    @property
    def count(self):
        is_weighted = self.values and self.type != "off_cpu"
        return len(self.times) if self.times and not is_weighted else sum(self.values)

    @property
    def names(self):
        return [line[0] for location in self.stack for line in location.lines]


def _decode_value(any_value):
    kind = any_value.WhichOneof("value")
    assert kind in ("string_value", "int_value"), "Parca needs a value, and no string indices"
    return getattr(any_value, kind)


def _make_unique_dict(pairs):
    result = dict(pairs)
    assert len(result) == len(pairs) and "" not in result, f"duplicate or empty key: {pairs}"
    return result


class _Resolver:
    """Resolves a request's table indexes, and records which entries are referenced."""

    def __init__(self, request):
        self.tables = {name: getattr(request.dictionary, f"{name}_table") for name in TABLES}
        self.used = {name: {0} for name in TABLES}
        self.locations = {}

    def get_entry(self, table, index):
        assert 0 <= index < len(self.tables[table])
        self.used[table].add(index)
        return self.tables[table][index]

    def get_string(self, index):
        return self.get_entry("string", index)

    def resolve_attributes(self, message):
        entries = [self.get_entry("attribute", index) for index in message.attribute_indices]
        return _make_unique_dict(
            [(self.get_string(entry.key_strindex), _decode_value(entry.value)) for entry in entries]
        )

    def resolve_resource(self, message, is_wire_format):
        """String table references are allowed only in the Collector's JSON, which adds them."""
        pairs = []
        for pair in message.attributes:
            index = pair.value.string_value_strindex
            assert not is_wire_format or not (index or pair.key_strindex)
            value = self.get_string(index) if index else _decode_value(pair.value)
            pairs.append((pair.key or self.get_string(pair.key_strindex), value))
        return _make_unique_dict(pairs)

    def resolve_mapping(self, location):
        mapping = self.get_entry("mapping", location.mapping_index)
        if mapping.memory_start or mapping.memory_limit:
            assert mapping.memory_start <= location.address < mapping.memory_limit
        ids = self.resolve_attributes(mapping)
        assert bool(ids) == bool(location.mapping_index), "a mapping needs a build ID"
        assert not ids or re.fullmatch("[0-9a-f]{32}", ids[HTLHASH])
        return {"filename": self.get_string(mapping.filename_strindex), **ids}

    def resolve_line(self, line):
        function = self.get_entry("function", line.function_index)
        name, _, file = texts = [
            self.get_string(getattr(function, f"{field}_strindex"))
            for field in ("name", "system_name", "filename")
        ]
        assert any(texts) and min(line.line, line.column, function.start_line) >= 0
        return name, file, line.line

    def resolve_location(self, index):
        if index not in self.locations:
            location = self.get_entry("location", index)
            kind = self.resolve_attributes(location)["profile.frame.type"]
            assert kind in DEVFILER_FRAME_TYPES
            assert location.address or location.lines, "Pyroscope would drop the sample"
            lines = tuple(map(self.resolve_line, location.lines))
            self.locations[index] = Location(
                kind, location.address, lines, self.resolve_mapping(location)
            )
        return self.locations[index]

    def resolve_link(self, index):
        if not index:
            return None
        link = self.get_entry("link", index)
        assert (len(link.trace_id), len(link.span_id)) == (16, 8)
        return link.trace_id.hex(), link.span_id.hex()

    def resolve_value_type(self, message):
        return self.get_string(message.type_strindex), self.get_string(message.unit_strindex)

    def resolve_profile(self, profile, resource):
        assert profile.HasField("sample_type") and profile.HasField("period_type")
        kind, unit = self.resolve_value_type(profile.sample_type)
        assert SAMPLE_TYPES[kind] == unit
        period_type = self.resolve_value_type(profile.period_type)
        assert period_type == (("cpu", "nanoseconds") if kind == "samples" else (kind, unit))
        assert (profile.period > 0) == (kind != "off_cpu") and profile.duration_nano
        assert 0 < len(profile.samples) <= 16_000
        identities = {
            (s.stack_index, frozenset(s.attribute_indices), s.link_index) for s in profile.samples
        }
        # Pyroscope accepts several values in one sample only for off-CPU time.
        is_weighted = kind != "off_cpu" and all(
            len(s.values) == len(s.timestamps_unix_nano) == 1 for s in profile.samples
        )
        assert is_weighted or len(identities) == len(profile.samples), "unmerged equal samples"
        assert len({bool(s.timestamps_unix_nano) for s in profile.samples}) == 1

        metadata = kind, profile, self.resolve_attributes(profile)
        start, end = profile.time_unix_nano, profile.time_unix_nano + profile.duration_nano
        for sample in profile.samples:
            times, values = list(sample.timestamps_unix_nano), list(sample.values)
            assert all(start <= time < end for time in times)
            assert len(values) == (
                1 if is_weighted or not times else len(times) if kind == "off_cpu" else 0
            )
            stack = list(
                map(
                    self.resolve_location,
                    self.get_entry("stack", sample.stack_index).location_indices,
                )
            )
            assert stack, "Pyroscope and Parca would not show the sample"
            link = self.resolve_link(sample.link_index)
            yield Sample(
                resource, self.resolve_attributes(sample), stack, times, values, link, *metadata
            )

    def check_tables(self):
        for name, table in self.tables.items():
            entries = [e if name == "string" else e.SerializeToString() for e in table]
            assert not entries[0], f"entry 0 of the {name} table must be empty"
            assert len(set(entries)) == len(entries), f"duplicates in the {name} table"
            assert len(self.used[name]) == len(entries), f"orphans in the {name} table"


def decode_samples(request):
    """Returns the samples of `request`: its bytes, or the Request that the Collector decoded.

    Asserts the constraints of profcheck, Parca, Pyroscope and devfiler.
    """
    is_wire_format = isinstance(request, bytes)
    if is_wire_format:
        request = Request.FromString(request)
    resolver, samples = _Resolver(request), []
    assert request.resource_profiles
    for entry in request.resource_profiles:
        assert entry.HasField("resource") and entry.scope_profiles
        resource = resolver.resolve_resource(entry.resource, is_wire_format)
        assert resource["service.name"]
        for scope in entry.scope_profiles:
            assert scope.scope.name and scope.profiles
            for profile in scope.profiles:
                samples += resolver.resolve_profile(profile, resource)
    if is_wire_format:
        resolver.check_tables()
    return samples


def count_timestamps(samples):
    """Returns a Counter of the timestamps of `samples`."""
    return Counter(time for sample in samples for time in sample.times)
