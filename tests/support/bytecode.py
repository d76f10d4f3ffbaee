"""The callees of each source line of the JDK's classes, from the class files (JVMS chapter 4)."""

import collections
import contextlib
import io
import itertools

from support.base import run

CONSTANT_BYTES = {3: 4, 4: 4, 5: 8, 6: 8, 7: 2, 8: 2, 15: 3, 16: 2, 19: 2, 20: 2}  # others: 4
INVOKES = range(0xB6, 0xBA)
INVOKE_INTERFACE, INVOKE_DYNAMIC = 0xB9, 0xBA
ANY_METHOD = "*"
HIDDEN_FRAME_OWNERS = (b"java/lang/invoke/", b"java/security/AccessController")


class ClassFileReader(io.BytesIO):
    def read_integer(self, size):
        return int.from_bytes(self.read(size), "big")

    def read_constant_pool(self):
        pool, count = [b""], self.read_integer(2)
        while len(pool) < count:
            tag = self.read_integer(1)
            content = self.read(self.read_integer(2) if tag == 1 else CONSTANT_BYTES.get(tag, 4))
            pool += [content] * (2 if tag in (5, 6) else 1)
        return pool

    def read_attributes(self, pool):
        pairs = range(self.read_integer(2))
        return {
            pool[self.read_integer(2)]: ClassFileReader(self.read(self.read_integer(4)))
            for _ in pairs
        }

    def read_members(self, pool):
        for _ in range(self.read_integer(2)):
            _flags, name, _type = self.read_integer(2), self.read_integer(2), self.read_integer(2)
            yield pool[name], self.read_attributes(pool)


def _find_callees(code, pool):
    """Treats every byte of `code` as an opcode: false positives, but no false negatives."""
    for offset, opcode in enumerate(code):
        if opcode == INVOKE_DYNAMIC:
            yield ANY_METHOD
        elif opcode in INVOKES:
            with contextlib.suppress(IndexError):
                reference = pool[int.from_bytes(code[offset + 1 : offset + 3], "big")]
                name_and_type = pool[int.from_bytes(reference[2:], "big")]
                yield pool[int.from_bytes(name_and_type[:2], "big")].decode(errors="replace")
                owner = pool[int.from_bytes(pool[int.from_bytes(reference[:2], "big")], "big")]
                if opcode == INVOKE_INTERFACE or owner.startswith(HIDDEN_FRAME_OWNERS):
                    yield ANY_METHOD


def _parse_calls_by_line(content):
    reader, calls = ClassFileReader(content[8:]), collections.defaultdict(set)
    pool = reader.read_constant_pool()
    reader.read(6)
    reader.read(2 * reader.read_integer(2))  # interfaces
    list(reader.read_members(pool))  # fields
    for name, attributes in reader.read_members(pool):
        if body := attributes.get(b"Code"):
            body.read(4)
            code = body.read(body.read_integer(4))
            body.read(8 * body.read_integer(2))  # exception handlers
            table = body.read_attributes(pool).get(b"LineNumberTable", ClassFileReader())
            rows = sorted(
                (table.read_integer(2), table.read_integer(2)) for _ in range(table.read_integer(2))
            )
            for (start, line), (end, _) in itertools.pairwise([*rows, (len(code), 0)]):
                calls[name.decode(), line].update(_find_callees(code[start:end], pool))
    return calls


class ClassIndex:
    """The classes of jdk.compiler and java.util, extracted from the JDK into `directory`."""

    def __init__(self, home, directory):
        pattern = "regex:/jdk.compiler/.*,regex:/java.base/java/util/.*"
        run(
            home / "bin/jimage",
            "extract",
            "--include",
            pattern,
            "--dir",
            directory,
            home / "lib/modules",
        )
        self.modules, self.parsed = list(directory.iterdir()), {}

    def may_call(self, caller, line, callee):
        """Also true if `caller` is not indexed, or if hidden frames may separate the two."""
        owner, _, method = caller.rpartition(".")
        if owner not in self.parsed:
            paths = [module / f"{owner.replace('.', '/')}.class" for module in self.modules]
            tables = [_parse_calls_by_line(path.read_bytes()) for path in paths if path.exists()]
            self.parsed[owner] = tables[0] if tables else None
        calls = self.parsed[owner]
        return calls is None or bool(calls[method, line] & {ANY_METHOD, callee.rpartition(".")[2]})
