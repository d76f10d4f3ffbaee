"""Keeps a CPU busy in the standard library, a few dozen frames deep, until it is killed."""

import argparse
import ast
import asyncio
import difflib
import inspect
import json
import pydoc
import textwrap


async def handle(module):
    source = inspect.getsource(module)
    unparsed = ast.unparse(ast.parse(source))
    changes = list(difflib.unified_diff(source.splitlines(), unparsed.splitlines()))
    return json.dumps({"changes": changes, "manual": pydoc.render_doc(module)}, indent=1)


async def serve():
    while True:
        await asyncio.gather(*map(handle, [argparse, ast, difflib, textwrap]))


asyncio.run(serve())
