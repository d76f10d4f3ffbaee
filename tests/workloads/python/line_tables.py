"""Prints the line tables of real code, each with the interpreter's (offset, line) decoding."""

import argparse
import dis
import json
import sys


def walk_code_objects(code):
    yield code
    for constant in code.co_consts:
        if hasattr(constant, "co_code"):
            yield from walk_code_objects(constant)


def describe_code(code):
    if sys.version_info >= (3, 10):  # noqa: UP036
        table = code.co_linetable
        lines = [
            (offset, n)
            for start, end, n in code.co_lines()
            for offset in (start, end - 2)
            if start < end
        ]
    else:
        table, lines = code.co_lnotab, list(dis.findlinestarts(code))
    return {"first_line": code.co_firstlineno, "table": table.hex(), "lines": lines}


with open(argparse.__file__) as source:
    text = source.read() + "f(" + "\n" * 5000 + "g(" + "x," * 200 + "))"
print(
    json.dumps([describe_code(code) for code in walk_code_objects(compile(text, "source", "exec"))])
)
