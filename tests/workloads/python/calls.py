"""Enters and leaves functions in a tight loop, through a native callback."""

import ctypes
import sys
import time

native = ctypes.PyDLL(sys.argv[1]).native_outer
native.argtypes, native.restype = [ctypes.py_object], ctypes.py_object


def leaf(_=None):
    pass


def produce():
    yield leaf()


def middle():
    for _ in range(200):
        list(map(leaf, produce()))


def main():
    end = time.process_time() + float(sys.argv[2])
    while time.process_time() < end:
        native(middle)


main()
