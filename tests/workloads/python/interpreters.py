"""Runs code in a subinterpreter, from a thread that also has frames in the main interpreter."""

import _testcapi

SOURCE = """
def inside():
    sum(range(10**7))
inside()
"""


def outside():
    _testcapi.run_in_subinterp(SOURCE)


outside()
