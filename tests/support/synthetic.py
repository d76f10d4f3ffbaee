"""Synthetic spools with known totals and arbitrary function names."""

import dataclasses
import hashlib
import itertools
import os
import struct
from pathlib import Path
from xml.etree import ElementTree

from support.base import require_program, run
from support.segments import (
    START_NS,
    File,
    Frame,
    Process,
    Sample,
    Segment,
    Thread,
    elf_file,
    write_spool,
)

FUNCTION_SIZE = 16
MIB = 1 << 20
SECOND = 10**9
TEXT_ADDRESS = 0x401000


class Program:
    """An ELF file with a function for each name. Function i has lines 10i + 1 and 10i + 2."""

    def __init__(self, directory, path, names, type="native"):
        self.type = type
        self.index = {name: i for i, name in enumerate(names)}
        self.elf = Path(directory) / f"{hashlib.sha1(repr((path, names)).encode()).hexdigest()}.elf"
        build_id = self.elf.stem

        # The assembler rejects some bytes, so such names are patched over placeholders after
        # linking.
        raw = [os.fsencode(name) for name in names]
        symbols = [
            name if name.isidentifier() and name.isascii() else f"Q{i}".ljust(len(raw[i]), "Q")
            for i, name in enumerate(names)
        ]
        text = '.file 1 "/src/program.c"\n.text\n'
        for i, symbol in enumerate(symbols):
            halves = "".join(f".loc 1 {10 * i + line}\n" + "nop\n" * 8 for line in (1, 2))
            text += f".type {symbol},@function\n{symbol}:\n{halves}.size {symbol},.-{symbol}\n"
        flags = f"-Wl,-Ttext={TEXT_ADDRESS:#x},-e0,--build-id=0x{build_id}"
        gcc = require_program("gcc")
        run(gcc, "-xassembler", "-nostdlib", "-static", flags, "-o", self.elf, "-", input=text)

        data = self.elf.read_bytes()
        for symbol, name, raw_name in zip(symbols, names, raw, strict=True):
            if symbol != name:
                data = data.replace(f"{symbol}\0".encode(), raw_name.ljust(len(symbol) + 1, b"\0"))
        self.elf.write_bytes(data)
        self.file = dataclasses.replace(
            elf_file(self.elf, path), gnu_build_id=bytes.fromhex(build_id)
        )

    def frame(self, name, offset=0):
        file_offset, address, _ = self.file.code[0]
        start = TEXT_ADDRESS - address + file_offset + self.index[name] * FUNCTION_SIZE
        return Frame(self.file, start + offset, self.type)

    def stack(self, path):
        """Returns the frames of "root;...;leaf". A trailing ' selects a function's second line."""
        names = reversed(path.split(";"))
        return tuple(self.frame(name.rstrip("'"), 8 * name.endswith("'")) for name in names)


def make_javascript_frame(name, file, start_line, line=None):
    strings = (struct.pack("<H", len(s) << 1) + s.encode() + bytes(2) for s in (name, str(file)))
    code = struct.pack("<I", start_line) + b"".join(strings)
    return Frame(File(""), line or start_line, "v8js", code)


def spread(count, first_second, seconds, frames, **members):
    """Returns `count` evenly spaced samples."""
    start, span = START_NS + first_second * SECOND, seconds * SECOND
    times = (start + span * (2 * i + 1) // (2 * count) for i in range(count))
    return [Sample(time, frames, **members) for time in times]


CONTAINER = "4f1c" * 16
POD = "0b9a1f5e-7c2d-4e8f-9a3b-5d6e7f8a9b0c"
SHOP = Process(41, name="shop", executable="/srv/shop", cgroup="/system.slice/store.service")
CACHE = Process(
    77, name="cache", executable="/bin/cached", cgroup=f"/kubepods/pod{POD}/{CONTAINER}"
)
MAIN, WORKER, EVICTOR = (
    Thread(SHOP, 41, "shop"),
    Thread(SHOP, 42, "worker"),
    Thread(CACHE, 77, "gc"),
)
SHOP_NAMES = ["main", "serve", "parse", "hash", "render", "walk", "audit"]


def write_shop(directory):
    """Ten seconds and 1,000 samples of 10 ms: hash runs in the first half, render in the second.

    shop/shop    main;serve;hash           300  first half   route=/pay (100 on hash's 2nd line)
    shop/shop    main;serve;parse          100  throughout   route=/cart
    shop/worker  main;serve;render         200  second half  route=/cart tier=gold
    shop/worker  main;walk;walk;walk;hash  150  second half
    shop/worker  [truncated];parse          50  first half
    cache/gc     main;evict                120  throughout
    cache/gc     main;libz.so.1+0x2345      80  throughout
    """
    shop = Program(directory, "/srv/shop", SHOP_NAMES)
    cache = Program(directory, "/bin/cached", ["main", "evict"])
    stripped = Frame(File("/lib/libz.so.1", gnu_build_id=b"\xab\xcd"), 0x2345)
    pay, cart = (("route", "/pay", False),), (("route", "/cart", False),)
    gold = (*cart, ("tier", "gold", False))
    samples = [
        *spread(200, 0, 5, shop.stack("main;serve;hash"), thread=MAIN, labels=pay),
        *spread(100, 0, 5, shop.stack("main;serve;hash'"), thread=MAIN, labels=pay),
        *spread(100, 0, 10, shop.stack("main;serve;parse"), thread=MAIN, labels=cart),
        *spread(200, 5, 5, shop.stack("main;serve;render"), thread=WORKER, labels=gold),
        *spread(150, 5, 5, shop.stack("main;walk;walk;walk;hash"), thread=WORKER),
        *spread(50, 0, 5, shop.stack("parse"), thread=WORKER, truncated="too_deep"),
        *spread(120, 0, 10, cache.stack("main;evict"), thread=EVICTOR),
        *spread(80, 0, 10, (stripped, *cache.stack("main")), thread=EVICTOR),
    ]
    segment = Segment(1, sorted(samples, key=lambda s: s.time_ns), lost={"ring_full": 7})
    return write_spool(Path(directory) / "shop", [segment], [shop.elf, cache.elf])


def write_next_release(directory):
    """Another build of the shop alone, a minute later and for twice as long.

    Against write_shop(): hash is 150 samples faster, render 300 slower, and audit is new.
    """
    shop = Program(directory, "/srv/shop-2", SHOP_NAMES[::-1])
    counts = {
        "main;serve;hash": 300,
        "main;serve;parse": 150,
        "main;serve;render": 500,
        "main;audit": 50,
    }
    samples = [s for path, n in counts.items() for s in spread(n, 60, 20, shop.stack(path))]
    segment = Segment(1, samples, START_NS + 60 * SECOND, 20 * SECOND)
    return write_spool(Path(directory) / "next", [segment], [shop.elf])


def write_every_kind(directory):
    """Ten seconds of one thread.

    cpu      main;serve;hash    3 s       first 3 s
    off_cpu  main;serve;render  6 s       one interval, blocked until the end
    off_cpu  main;serve;hash    1 s       100 intervals, runnable
    probe    main;serve;parse   40 hits
    """
    shop = Program(directory, "/srv/shop", SHOP_NAMES)
    cpu_stack, blocked_stack, probe_stack = (
        shop.stack(f"main;serve;{f}") for f in ("hash", "render", "parse")
    )
    blocked, runnable = ((("thread.state", state, False),) for state in ("blocked", "runnable"))
    samples = [
        *spread(300, 0, 3, cpu_stack),
        *spread(100, 3, 1, cpu_stack, kind="off_cpu", labels=runnable),
        *spread(
            40, 0, 10, probe_stack, kind="probe", nanoseconds=0, labels=(("probe", "p", False),)
        ),
        Sample(START_NS + 10 * SECOND - 1000, blocked_stack, MAIN, blocked, 6 * SECOND, "off_cpu"),
    ]
    segment = Segment(1, sorted(samples, key=lambda s: s.time_ns))
    return write_spool(Path(directory) / "kinds", [segment], [shop.elf])


def write_memory_kinds(directory):
    """Three segments of ten seconds, with the kinds that need extended samples.

    resident    shop: hash 10 and parse 30 MiB, then 50 and 5, then 90 and 0
                cache: evict 20 MiB, then 20, then it has exited
    heap        hash: 4 MiB in 100 objects, and in the last segment 6 MiB in 150
    page_fault  parse: 1 MiB           in each segment
    alloc       render: 8 MiB          in each segment, 1,000 objects
    goroutine   serve: 16 times 5 s    in each segment
    event       audit: 101             in each segment
    """
    shop = Program(directory, "/srv/shop", [*SHOP_NAMES, "evict"])

    def make_sample(second, kind, leaf, value, count, thread=MAIN):
        stack = shop.stack(f"main;{leaf}") if leaf else ()
        return Sample(START_NS + second * SECOND, stack, thread, (), value, kind, count=count)

    resident = [{"hash": 10, "parse": 30}, {"hash": 50, "parse": 5}, {"hash": 90}]
    cached = [("evict", 20 * MIB, 20 * 256)] * 2 + [(None, 0, 1)]
    heaps = [[(4 * MIB, 100)], [], [(6 * MIB, 150)]]
    segments = []
    for i, start in enumerate((0, 10, 20)):
        samples = [
            *(
                make_sample(start + 1, "resident", f, n * MIB, n * 256)
                for f, n in resident[i].items()
            ),
            make_sample(start + 1, "resident", *cached[i], thread=EVICTOR),
            *(make_sample(start + 2, "heap", "hash", *heap) for heap in heaps[i]),
            make_sample(start + 3, "page_fault", "parse", MIB, 256),
            make_sample(start + 4, "alloc", "render", 8 * MIB, 1000),
            make_sample(start + 6, "goroutine", "serve", 80 * SECOND, 16),
            make_sample(start + 7, "event", "audit", 0, 101),
        ]
        segment_start_ns = START_NS + start * SECOND
        segments.append(Segment(i + 1, samples, segment_start_ns, recording_start_ns=START_NS))
    return write_spool(Path(directory) / "memory", segments, [shop.elf])


def write_export_edge_cases(directory):
    """Samples that receivers tend to drop or change: very deep and empty stacks, unsymbolized
    frames with and without an address or a build ID, and three spans."""
    shop = Program(directory, "/srv/shop", SHOP_NAMES)
    library = File("/lib/libz.so.1", gnu_build_id=b"\xab\xcd")
    leaves = Frame(File("[anonymous]"), 0), Frame(library, 0), Frame(library, 0x2345)

    def make_deep_stack(depth):
        callers = [SHOP_NAMES[1 + i * i % 5] for i in range(depth - 2)]
        return shop.stack(";".join(["main", *callers, "audit"]))

    def make_link(i):
        return ("trace_id", f"{i:032x}", False), ("span_id", f"{0xA0 + i:016x}", False)

    samples = [
        *(s for depth in (1000, 1001, 1100) for s in spread(2, 0, 10, make_deep_stack(depth))),
        *spread(2, 0, 10, make_deep_stack(4096), truncated="too_deep"),
        *(s for leaf in leaves for s in spread(3, 0, 10, (leaf, *shop.stack("main")))),
        *spread(4, 0, 10, ()),
        *(s for i in (1, 2, 3) for s in spread(i, 0, 10, shop.stack("main"), labels=make_link(i))),
    ]
    segment = Segment(1, sorted(samples, key=lambda s: s.time_ns))
    return write_spool(Path(directory) / "edge", [segment], [shop.elf])


def write_many_stacks(directory, count):
    """Ten seconds with `count` samples, whose stacks all differ."""
    shop = Program(directory, "/srv/shop", SHOP_NAMES)
    paths = itertools.islice(itertools.product(SHOP_NAMES, repeat=6), count)
    samples = [
        Sample(START_NS + i * (10 * SECOND // count), shop.stack(";".join(path)))
        for i, path in enumerate(paths)
    ]
    return write_spool(Path(directory) / "wide", [Segment(1, samples)], [shop.elf])


def write_day(directory, start_ns, segment_count):
    """Ten-second segments of two services, evenly spaced over 24 hours."""
    shop = Program(directory, "/srv/shop", SHOP_NAMES)
    segments = []
    for i in range(segment_count):
        segment_start_ns = start_ns + i * (86400 * SECOND // segment_count)
        stack = shop.stack(f"main;{SHOP_NAMES[1 + i % 6]}")
        samples = [
            Sample(segment_start_ns + second * SECOND, stack, (MAIN, EVICTOR)[second % 2])
            for second in range(2 + i % 7)
        ]
        segments.append(Segment(i + 1, samples, segment_start_ns))
    return write_spool(Path(directory) / "day", segments, [shop.elf])


def svg_titles(text):
    """Fails unless the text is well-formed XML."""
    return [title.text for title in ElementTree.fromstring(text).findall(".//{*}title")]
