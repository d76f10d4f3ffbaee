"""Spins in leaf(), below caller_of_leaf(). The other files in this directory do the same."""

import time


def leaf():
    while time.process_time() < end_s:
        for _ in range(10000):
            pass


def caller_of_leaf():
    leaf()


end_s = time.process_time() + 0.5
caller_of_leaf()
