"""A reader and a writer of segments and packs that share no code with Bobbin.

They follow docs/spool-format.md, so they test that document too. To make a spool:

    shop = File("/srv/shop")
    stack = (Frame(shop, 0x1234), Frame(shop, 0x1000))  # leaf first
    write_spool(path, [Segment(1, [Sample(START_NS, stack)] * 100)])
"""

import ctypes
import hashlib
import struct
from collections import Counter
from dataclasses import astuple, dataclass, field
from pathlib import Path

START_NS = 1_700_000_000 * 10**9
PERIOD_NS = 10_000_000

MAGIC = b"\xb0\xbbIN"
PACK_MAGIC = MAGIC + b"PACK"
HEADER = struct.Struct("<4sBBBBQQIIIQ")
HEADER_SIZE = HEADER.size + 4
POSITION, HOST, FILE, PROCESS, THREAD, LABELS, SAMPLES, LOSS, INCIDENT, CODE = range(1, 11)
EXTENDED_SAMPLES = 11
TABLES = ["files", "processes", "threads", "labels", "frames", "nodes", "codes"]
COLUMNS = "time ns kind truncation thread labels prefix_node new_node_count".split()
COLUMNS += "frame file type offset code".split()

BASIC_KINDS = ["cpu", "off_cpu", "probe"]
WAKER_ROW_KIND = 127
WAKER_TYPES = [None, "thread", "interrupt", "kernel", "external"]
KINDS = [*BASIC_KINDS, "resident", "page_fault", "alloc", "heap", "goroutine", "event"]
FRAME_TYPES = [
    *"unknown native kernel go cpython jvm v8js ruby php phpjit perl dotnet beam".split(),
    *"process_context lua luajit go".split(),
]
BUNDLES = "unfinished full names unreachable not_elf failed no_space hidden function".split()
TRUNCATIONS = [
    None,
    *"too_deep table_pending table_budget no_unwind_info unsupported_rule stack_unreadable".split(),
    *"no_mapping bad_frame too_many_files foreign_abi kernel_stack damaged runtime_frames".split(),
]
LOSSES = [
    *"ring_full no_memory disk_slow disk_full write_failed evicted damaged rejected".split(),
    "throttled",
    "kernel_skipped",
]
INCIDENTS = [
    *"label_cut examiner_failed table_evicted file_unverified file_queue_full".split(),
    *"debug_data_omitted child_unmarked jit_names_skipped probe_detached cache_evicted".split(),
    "live_set_full",
    "allocations_unattached",
    "go_sampling_off",
    "heap_incomplete",
    "waker_lost",
    "goroutines_not_found",
]

_zstd = ctypes.CDLL("libzstd.so.1")
_xxhash = ctypes.CDLL("libxxhash.so.0")
_BYTES = [ctypes.c_char_p, ctypes.c_size_t]
_zstd.ZSTD_compress.argtypes = [*_BYTES, *_BYTES, ctypes.c_int]
_zstd.ZSTD_decompress.argtypes = [*_BYTES, *_BYTES]
_zstd.ZSTD_compress.restype = _zstd.ZSTD_decompress.restype = ctypes.c_ssize_t
_xxhash.XXH3_64bits.argtypes = _BYTES
_xxhash.XXH3_64bits.restype = ctypes.c_uint64


def xxh3(data):
    return _xxhash.XXH3_64bits(data, len(data))


def compress(raw):
    out = ctypes.create_string_buffer(len(raw) + len(raw) // 64 + 128)
    size = _zstd.ZSTD_compress(out, len(out), raw, len(raw), 1)
    assert size > 0
    return out.raw[:size]


def decompress(stored, size):
    out = ctypes.create_string_buffer(size)
    assert _zstd.ZSTD_decompress(out, size, stored, len(stored)) == size
    return out.raw


# Strings are str, with bytes that are not UTF-8 as os.fsdecode() returns them.
@dataclass(frozen=True)
class Host:
    id: str = "0123456789abcdef0123456789abcdef"
    name: str = "example"
    arch: str = "amd64"
    kernel_release: str = "6.1.0"
    boot_id: str = "00000000-0000-4000-8000-000000000001"
    recorder_version: str = "0.1.0"


@dataclass(frozen=True)
class File:
    path: str
    bundle: str = "unfinished"
    content_id: bytes = bytes(16)
    htlhash: bytes = bytes(16)
    gnu_build_id: bytes = b""
    go_build_id: str = ""
    code: tuple = ()  # of (file offset, virtual address, size)


@dataclass(frozen=True)
class Process:
    pid: int = 41
    exec_count: int = 0
    start_boot_ns: int = 0
    name: str = "shop"
    executable: str = "/srv/shop"
    cgroup: str = "/"
    service_name: str = ""
    invoked_path: str = ""
    title: str = ""
    pod_directory: str = ""
    container_log: str = ""


@dataclass(frozen=True)
class Thread:
    process: Process = Process()
    tid: int = 41
    name: str = "shop"


@dataclass(frozen=True)
class Frame:
    file: File
    offset: int
    type: str = "native"
    code: bytes | None = None  # of a runtime, in which the offset is a position


@dataclass(frozen=True)
class Sample:
    time_ns: int  # stored to the microsecond
    frames: tuple  # leaf first
    thread: Thread = Thread()
    labels: tuple = ()  # of (key, value, is_truncated)
    nanoseconds: int = PERIOD_NS  # or bytes
    kind: str = "cpu"
    truncated: str | None = None
    count: int = 1


@dataclass
class Segment:
    sequence: int
    samples: list
    start_ns: int = START_NS
    duration_ns: int = 10 * 10**9
    period_ns: int = PERIOD_NS
    host: Host = Host()
    lost: dict = field(default_factory=dict)
    incidents: dict = field(default_factory=dict)
    recording_start_ns: int = 0  # 0 omits this field and the next, as release 0.1.0 did
    is_interrupted: bool = False

    @property
    def name(self):
        return f"{self.sequence:012}-{len(self.samples)}-{sum(self.lost.values())}.seg"


def elf_file(path, recorded_path=None):
    """Describes an ELF file so that the file itself can be its bundle. Omits build IDs."""
    data = Path(path).read_bytes()
    table, size, count = struct.unpack_from("<Q14xHH", data, 32)
    rows = [struct.unpack_from("<IIQQ8xQ", data, table + i * size) for i in range(count)]
    return File(
        recorded_path or str(path),
        "full",
        hashlib.sha256(data).digest()[:16],
        hashlib.sha256(data[:4096] + data[-4096:] + len(data).to_bytes(8, "big")).digest()[:16],
        code=tuple(row[2:] for row in rows if row[0] == 1 and row[1] & 1),
    )


def fields(*values):
    """Encodes numbers and strings as the format specifies; bytes are copied unchanged."""
    out = bytearray()
    for value in values:
        if isinstance(value, int):
            while value >= 0x80:
                out.append(value & 0x7F | 0x80)
                value >>= 7
            out.append(value)
        elif isinstance(value, str):
            out += value.encode(errors="surrogateescape") + b"\0"
        else:
            out += value
    return bytes(out)


def record(kind, *values):
    body = fields(*values)
    return fields(kind, len(body), body)


def checked_header(*values):
    header = HEADER.pack(*values)
    return header + struct.pack("<I", xxh3(header) & 0xFFFFFFFF)


def block(raw, sequence, samples, lost=0, *, compatible=0, incompatible=0, version=1):
    stored = compress(raw)
    identity = MAGIC, HEADER_SIZE, version, compatible, incompatible, sequence
    return checked_header(*identity, lost, samples, len(stored), len(raw), xxh3(stored)) + stored


class _Encoder:
    def __init__(self):
        self.tables = {name: {} for name in TABLES}
        self.extended_tables = dict(frames={}, nodes={})
        self.stacks = {}

    def declare(self, table, key, make_record):
        numbers = self.tables[table]
        if key not in numbers:
            new_record = make_record()
            self.records += new_record
            numbers[key] = len(numbers)
        return numbers[key]

    def file(self, f):
        return self.declare("files", f, lambda: self.file_record(f))

    def file_record(self, f):
        metadata = f.path, BUNDLES.index(f.bundle), f.content_id, f.htlhash
        ids = len(f.gnu_build_id), f.gnu_build_id, f.go_build_id
        return record(
            FILE, len(self.tables["files"]), *metadata, *ids, len(f.code), *sum(f.code, ())
        )

    def thread(self, t):
        process = self.declare("processes", t.process, lambda: record(PROCESS, *astuple(t.process)))
        return self.declare("threads", t, lambda: record(THREAD, process, t.tid, t.name))

    def labels(self, labels):
        if not labels:
            return 0
        values = len(labels), *sum(labels, ())
        return 1 + self.declare("labels", labels, lambda: record(LABELS, *values))

    def code(self, code):
        return 0 if code is None else 1 + self.declare("codes", code, lambda: record(CODE, code))

    def put(self, **values):
        for column, value in values.items():
            self.columns[column].append(value)

    def stack(self, stack, record_type):
        if (record_type, stack) in self.stacks:
            return self.put(prefix_node=self.stacks[record_type, stack], new_node_count=0)
        tables = self.tables if record_type == SAMPLES else self.extended_tables
        frames, nodes = tables["frames"], tables["nodes"]
        node = prefix_node = new_node_count = 0
        for frame in reversed(stack):
            if (node, frame) in nodes:
                node = prefix_node = nodes[node, frame]
                continue
            self.put(frame=frames.get(frame, 0))
            if frame not in frames:
                frames[frame] = len(frames) + 1
                kind = FRAME_TYPES.index(frame.type)
                self.put(file=self.file(frame.file), type=kind, offset=frame.offset)
                self.put(code=self.code(frame.code))
            node = nodes.setdefault((node, frame), len(nodes) + 1)
            new_node_count += 1
        self.stacks[record_type, stack] = node
        return self.put(prefix_node=prefix_node, new_node_count=new_node_count)

    def encode(self, samples, time_us):
        self.records = bytearray()
        basic = [s for s in samples if s.kind in BASIC_KINDS]
        extended = [s for s in samples if s.kind not in BASIC_KINDS]
        encoded = self.encode_samples(basic, time_us, SAMPLES)
        if extended:
            encoded += self.encode_samples(extended, time_us, EXTENDED_SAMPLES)
        return self.records + encoded

    def encode_samples(self, samples, time_us, record_type):
        self.columns = {name: [] for name in COLUMNS}
        for s in samples:
            step, time_us = s.time_ns // 1000 - time_us, s.time_ns // 1000
            self.put(time=step << 1 ^ step >> 63, ns=s.nanoseconds, kind=KINDS.index(s.kind))
            self.put(truncation=TRUNCATIONS.index(s.truncated))
            self.put(thread=self.thread(s.thread), labels=self.labels(s.labels))
            self.stack(s.frames, record_type)
        columns = [fields(*column) for column in self.columns.values()]
        if any(s.count != 1 for s in samples):
            columns.append(fields(*(s.count - 1 for s in samples)))
        return record(record_type, len(samples), *(fields(len(c), c) for c in columns))


def encode_blocks(segment, block_samples=100_000):
    """The counters go in the last block."""
    encoder, blocks = _Encoder(), []
    window = segment.start_ns, segment.duration_ns, segment.period_ns
    for before in range(0, len(segment.samples) or 1, block_samples):
        samples = segment.samples[before : before + block_samples]
        total = before + len(samples)
        last = total == len(segment.samples)
        trailing = segment.recording_start_ns, segment.is_interrupted
        trailing += tuple(map(len, encoder.extended_tables.values()))
        counts = map(len, encoder.tables.values())
        raw = record(POSITION, *window, before, *counts, *(trailing if any(trailing) else ()))
        if len(blocks) < 2:
            raw += record(HOST, *astuple(segment.host))
        raw += encoder.encode(samples, segment.start_ns // 1000)
        if last:
            for name, count in segment.lost.items():
                raw += record(LOSS, LOSSES.index(name), count)
            for name, count in segment.incidents.items():
                raw += record(INCIDENT, INCIDENTS.index(name), count)
        lost = sum(segment.lost.values()) if last else 0
        blocks.append(block(raw, segment.sequence, total, lost, compatible=last))
    return blocks


def encode(segment, block_samples=100_000):
    return b"".join(encode_blocks(segment, block_samples))


def write_spool(path, segments=(), bundles=(), area="ready", block_samples=100_000):
    """Creates a spool or appends to one. `bundles` are paths of ELF files, as for elf_file()."""
    path = Path(path)
    for directory in "open", "ready", "sent", "rejected", "objects":
        (path / directory).mkdir(parents=True, exist_ok=True)
    (path / "recorder.lock").touch()
    for bundle in bundles:
        (path / "objects" / elf_file(bundle).content_id.hex()).write_bytes(
            Path(bundle).read_bytes()
        )
    for segment in segments:
        name = f"{segment.sequence:012}.seg" if area == "open" else segment.name
        (path / "open" / "new").write_bytes(encode(segment, block_samples))
        (path / "open" / "new").rename(path / area / name)
    return path


class _Fields:
    def __init__(self, data):
        self.data, self.at = data, 0

    def __bool__(self):
        return self.at < len(self.data)

    def bytes(self, size):
        self.at += size
        assert self.at <= len(self.data)
        return self.data[self.at - size : self.at]

    def number(self):
        value = shift = 0
        while True:
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value

    def string(self):
        text = self.bytes(self.data.index(0, self.at) - self.at + 1)
        return text[:-1].decode(errors="surrogateescape")

    def sized(self):
        return self.bytes(self.number())

    def read(self, layout):
        return [self.number() if kind == "n" else self.string() for kind in layout]


def split_blocks(data):
    """Yields each block's header fields and payload, up to the first truncated block."""
    at = 0
    while at + HEADER_SIZE <= len(data):
        header = list(HEADER.unpack_from(data, at))
        assert data[at : at + HEADER_SIZE] == checked_header(*header)
        at += HEADER_SIZE + header[8]
        if at <= len(data):
            stored = data[at - header[8] : at]
            assert xxh3(stored) == header[10]
            yield header, stored


def records(data):
    """Yields each record's type and body."""
    for header, stored in split_blocks(data):
        raw = _Fields(decompress(stored, header[9]))
        while raw:
            yield raw.number(), raw.sized()


def _read_file(f):
    metadata = f.string(), BUNDLES[f.number()], f.bytes(16), f.bytes(16), f.sized(), f.string()
    return File(*metadata, tuple(tuple(f.read("nnn")) for _ in range(f.number())))


def _read_samples(f, tables, stack_tables, time_us):
    count = f.number()
    columns = {name: _Fields(f.sized()) for name in COLUMNS}
    extra_counts = _Fields(f.sized() if f else b"")
    frames, nodes = stack_tables["frames"], stack_tables["nodes"]
    for _ in range(count):
        step, ns, kind, truncation, thread, labels, node, new_node_count = (
            columns[name].number() for name in COLUMNS[:8]
        )
        time_us += step >> 1 ^ -(step & 1)
        stack = nodes[node]
        for _ in range(new_node_count):
            frame = columns["frame"].number()
            if not frame:
                file, type_, offset, code = (columns[name].number() for name in COLUMNS[9:])
                type_and_code = FRAME_TYPES[type_], tables["codes"][code]
                frames.append(Frame(tables["files"][file], offset, *type_and_code))
            stack = (frames[frame - 1], *stack)
            nodes.append(stack)
        thread_and_labels = tables["threads"][thread], tables["labels"][labels]
        weight = 1 + (extra_counts.number() if extra_counts else 0)
        if kind == WAKER_ROW_KIND:  # not a sample
            continue
        details = KINDS[kind], TRUNCATIONS[truncation], weight
        yield Sample(time_us * 1000, stack, *thread_and_labels, ns, *details)
    assert not any(columns.values())


def decode(data):
    """Reads an undamaged segment, sealed or not."""
    parsed_records = [(kind, _Fields(body)) for kind, body in records(data)]
    files = {f.number(): _read_file(f) for kind, f in parsed_records if kind == FILE}
    tables = dict(files=files, processes=[], threads=[], labels=[()], frames=[], nodes=[()])
    tables["codes"] = [None, *(f.data for kind, f in parsed_records if kind == CODE)]
    stack_tables = {SAMPLES: tables, EXTENDED_SAMPLES: dict(frames=[], nodes=[()])}
    sequence = HEADER.unpack_from(data)[5] if parsed_records else 0
    s = Segment(sequence, [], lost=Counter(), incidents=Counter())
    for kind, f in parsed_records:
        if kind == POSITION:
            s.start_ns, s.duration_ns, s.period_ns, before = f.read("nnnn")
            assert before == len(s.samples)
            f.read("n" * len(TABLES))
            if f:
                s.recording_start_ns, s.is_interrupted = f.number(), bool(f.number() & 1)
        elif kind == HOST:
            s.host = Host(*f.read("ssssss"))
        elif kind == PROCESS:
            tables["processes"].append(Process(*f.read("nnnssss"), *(f.read("ssss") if f else ())))
        elif kind == THREAD:
            tables["threads"].append(Thread(tables["processes"][f.number()], *f.read("ns")))
        elif kind == LABELS:
            tables["labels"].append(tuple(tuple(f.read("ssn")) for _ in range(f.number())))
        elif kind in stack_tables:
            s.samples += _read_samples(f, tables, stack_tables[kind], s.start_ns // 1000)
        elif kind == LOSS:
            s.lost.update({LOSSES[f.number()]: f.number()})
        elif kind == INCIDENT:
            s.incidents.update({INCIDENTS[f.number()]: f.number()})
    return s


def segment_paths(spool):
    return sorted(Path(spool).glob("*/*.seg"), key=lambda path: path.name)


def read_spool(spool):
    return [decode(path.read_bytes()) for path in segment_paths(spool)]


def renumbered(data, sequence, shift_ns=0):
    """Rewrites a segment's sequence number and start time, without re-encoding its samples."""
    out = []
    for header, stored in split_blocks(data):
        raw = _Fields(decompress(stored, header[9]))
        assert raw.number() == POSITION
        old = _Fields(raw.sized())
        new = record(POSITION, old.number() + shift_ns, old.data[old.at :]) + raw.data[raw.at :]
        out.append(block(new, sequence, header[7], header[6], compatible=header[3]))
    return b"".join(out)


def encode_pack(members, version=1):
    """`members` is {name: bytes}."""
    index = b"".join(
        fields(name) + struct.pack("<QQ", len(data), xxh3(data)) for name, data in members.items()
    )
    index += struct.pack("<QQ", version, len(index))
    return b"".join(
        [PACK_MAGIC, *members.values(), index, struct.pack("<Q", xxh3(index)), PACK_MAGIC]
    )


def decode_pack(data):
    version, size, checksum = struct.unpack("<QQQ", data[-32:-8])
    assert (data[:8], data[-8:], version) == (PACK_MAGIC, PACK_MAGIC, 1)
    assert xxh3(data[-32 - size : -16]) == checksum
    index, body, members = _Fields(data[-32 - size : -32]), _Fields(data[8:]), {}
    while index:
        name = index.string()
        size, checksum = struct.unpack("<QQ", index.bytes(16))
        members[name] = body.bytes(size)
        assert xxh3(members[name]) == checksum
    return members
