"""Polling for conditions that another thread or process makes true."""

import time


def wait_until(condition, timeout_seconds=150):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition!r} was still false after {timeout_seconds} s"
        time.sleep(0.1)
    return result
