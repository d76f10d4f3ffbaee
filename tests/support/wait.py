"""Polling for a condition that another process makes true."""

import time


def wait_until(condition, description, timeout=120, interval=0.01):
    """Calls `condition` every `interval` seconds, and returns its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(interval)
    return result
