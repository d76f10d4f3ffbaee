"""Leaks 200 MiB beside 3 GiB of churn, and prints its PID and RssAnon in bytes."""

import os
import re
from pathlib import Path

MIB = 1 << 20
leaked = []


def leak():
    leaked.extend(b"x" * (MIB // 16) for _ in range(32))


def churn():
    return len(b"y" * (32 * MIB))


for _ in range(100):
    churn()
    leak()
anonymous_kib = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
print(os.getpid(), 1024 * int(anonymous_kib), flush=True)
os._exit(0)  # Finalization would free the leak.
