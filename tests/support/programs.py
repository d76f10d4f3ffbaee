"""Real programs without frame pointers, each of which runs for a few seconds."""

import random

from support.base import WORKLOADS, require_program

PYTHON_SCRIPT = """
import json, re, time, zlib
data = [{"n": i, "text": "spool " * (i % 40)} for i in range(2000)]
while time.process_time() < 2:
    text = json.dumps(sorted(data, key=lambda item: item["text"]))
    re.findall(r"(\\w+) \\1", zlib.decompress(zlib.compress(text.encode())).decode())
"""


def cxx_compile(directory):
    return [
        require_program("g++"),
        "-O2",
        "-c",
        WORKLOADS / "templates.cc",
        "-o",
        directory / "out.o",
    ]


def python3(directory):
    return [require_program("/usr/bin/python3"), "-c", PYTHON_SCRIPT]


def xz(directory):
    rng = random.Random(1)
    (directory / "text").write_text(" ".join(str(rng.getrandbits(18)) for _ in range(500_000)))
    return [require_program("xz"), "-6", "-T2", "-k", "-f", directory / "text"]


def openssl(directory):
    return [
        require_program("openssl"),
        "speed",
        "-seconds",
        "1",
        "-bytes",
        "8192",
        "sha512",
        "rsa2048",
    ]
