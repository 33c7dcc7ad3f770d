"""Waiting for what sends no signal, in checks and drills."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T], timeout_s: float = 60, what: str | None = None) -> T:
    """Poll until the condition gives something true, and answer that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for {what or condition}")
        time.sleep(0.02)
    return value
