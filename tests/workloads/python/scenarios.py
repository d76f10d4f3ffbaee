"""Consumes CPU time in each scenario, and prints the `traceback` of each.

Usage: scenarios.py NATIVE_LIBRARY SECONDS_PER_SCENARIO
"""

import asyncio
import ctypes
import json
import sys
import threading
import time
import traceback

SECONDS = float(sys.argv[2])
native = ctypes.PyDLL(sys.argv[1]).native_outer
native.argtypes, native.restype = [ctypes.py_object], ctypes.py_object
stacks = []


def spin():
    callers = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
    stacks.append([(getattr(c, "co_qualname", c.co_name), c.co_filename, n) for c, n in callers])
    end = time.thread_time() + SECONDS
    while time.thread_time() < end:
        sum(range(1000))


def recurse(depth):
    if depth:
        return recurse(depth - 1)
    return spin()


def called_back():
    spin()


def between():
    native(called_back)


def calls_out():
    native(between)


def produce():
    yield spin()
    yield spin()


def delegate():
    yield from produce()


async def inner_task():
    await asyncio.sleep(0)
    spin()


async def outer_task():
    await inner_task()


class Shop:
    def __init__(self, busy):
        if busy:
            spin()

    @property
    def total(self):
        def nested():
            return [spin() for _ in range(1)]

        return nested()


def café():
    計算()


def 計算():
    𠮷()


def 𠮷():
    spin()


def handles():
    try:
        raise ValueError
    except ValueError:
        sorted([1], key=lambda _: spin())


def main():
    recurse(500)
    calls_out()
    for _ in delegate():
        pass
    asyncio.run(outer_task())
    for iteration in range(2000):  # until the call has been specialized
        Shop(iteration == 1999)
    assert Shop(False).total
    café()
    handles()
    exec(compile("\n" * 70000 + "spin()", "/nowhere/größe.py", "exec"))

    threads = [threading.Thread(target=recurse, args=(depth,)) for depth in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    with open("/proc/self/maps") as maps:
        files = {line.split()[-1] for line in maps if " r-xp " in line and " /" in line}
    print(json.dumps({"stacks": stacks, "files": sorted(files)}))


main()
