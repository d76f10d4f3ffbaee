"""The upload service's memory use between batches, and consistent symbolization across them."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from support import toolchains
from support.base import WORKLOADS
from support.receivers import Mock
from support.segments import START_NS, Frame, Sample, Segment, elf_file, write_spool
from support.symbols import (
    find_large_binary,
    get_code_addresses,
    make_stripped_copy,
    parse_frames,
    symbolize,
)
from support.synthetic import Program
from support.uploading import list_segments, run_upload_service
from support.wait import wait_until


class Service:
    """A running uploader that receives one segment at a time."""

    def __init__(self, spool, receiver, pid):
        self.spool, self.receiver, self.proc = spool, receiver, Path(f"/proc/{pid}")

    def deliver(self, frames, bundles):
        """Uploads one sample per frame, and returns the received lines by address."""
        first = len(self.receiver.exchanges)
        samples = [Sample(START_NS + i, (frame,)) for i, frame in enumerate(frames)]
        write_spool(self.spool, [Segment(first + 1, samples)], bundles)
        wait_until(lambda: not list_segments(self.spool, "ready"), "ready/ to be empty")
        received = [s for exchange in self.receiver.exchanges[first:] for s in exchange.samples]
        return {s.stack[0].address: s.stack[0].lines for s in received}

    def read_anonymous_kib(self):
        return int(re.search(r"RssAnon:\s+(\d+)", (self.proc / "status").read_text())[1])

    def list_temporary_files(self):
        """Returns (inode, mtime) pairs: mtime distinguishes files that reuse an inode."""
        files = set()
        for fd in (self.proc / "fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(fd).startswith(f"{self.spool.parent}/#"):
                    files.add((fd.stat().st_ino, fd.stat().st_mtime_ns))
        return files


@pytest.fixture
def uploader(tmp_path):
    spool, env = write_spool(tmp_path / "spool"), {**os.environ, "TMPDIR": str(tmp_path)}
    with (
        Mock() as receiver,
        run_upload_service(spool, *receiver.options(), "--no-cache", env=env) as process,
    ):
        yield Service(spool, receiver, process.pid)


def make_frames(path, addresses):
    file = elf_file(path)
    return [
        Frame(file, a - start + file_offset)
        for a in addresses
        for file_offset, start, size in file.code
        if 0 <= a - start < size
    ]


@pytest.mark.unsanitized
def test_large_symbol_table_is_released_when_idle(uploader, tmp_path):
    small = Program(tmp_path, "/srv/small", ["only"])
    uploader.deliver([small.frame("only")], [small.elf])
    before = uploader.read_anonymous_kib()

    names = [f"function_{i}" for i in range(100_000)]  # 2.4 MB of entries
    large = Program(tmp_path, "/srv/large", names)
    for expected in names[::500], names[7::500]:
        lines_by_address = uploader.deliver([large.frame(name) for name in expected], [large.elf])
        assert [lines[0][0] for _, lines in sorted(lines_by_address.items())] == expected
    wait_until(
        lambda: uploader.read_anonymous_kib() < before + 700, "RssAnon to return to its baseline"
    )


@pytest.mark.parametrize("program", ["glibc", "go", "stripped"])
def test_small_batches_symbolize_like_one_large_batch(uploader, tmp_path, program):
    path = {
        "glibc": lambda: find_large_binary("glibc"),
        "go": lambda: toolchains.get_go_toolchain().build(WORKLOADS / "go" / "service"),
        "stripped": lambda: make_stripped_copy("/usr/bin/perl", tmp_path / "perl"),
    }[program]()
    addresses = get_code_addresses(path, 5000)
    expected = dict(zip(addresses, parse_frames(symbolize(path, addresses)), strict=True))
    symbolized_count = 0
    for start in range(0, 200, 20):
        batch = addresses[start : start + 20]
        for address, lines in uploader.deliver(make_frames(path, batch), [path]).items():
            functions = [f["function"] for f in expected[address] if f["function"]]
            assert bool(lines) == bool(functions), hex(address)
            assert {name for name, _, _ in lines} <= set(functions), hex(address)
            symbolized_count += bool(lines)
    assert symbolized_count > 50


def test_files_without_dwarf_do_not_evict_decompressed_debug_data(uploader, tmp_path):
    libc = find_large_binary("glibc")
    uploader.deliver(make_frames(libc, get_code_addresses(libc, 20)), [libc])
    decompressed = uploader.list_temporary_files()

    small_binaries = [tmp_path / f"plain{i}" for i in range(60)]
    for path in small_binaries:
        path.write_bytes(Path("/usr/bin/true").read_bytes() + path.name.encode())
    address = get_code_addresses(small_binaries[0], 1)
    uploader.deliver([make_frames(path, address)[0] for path in small_binaries], small_binaries)
    assert decompressed and uploader.list_temporary_files() == decompressed
