"""Timing one action."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def median_seconds(
    action: Callable[[], object], seconds: float, before: Callable[[], object] | None = None
) -> float:
    """The median time of `action`, repeated for `seconds` and at least once."""
    samples: list[float] = []
    now = time.perf_counter()
    deadline = now + seconds
    while now < deadline or not samples:
        if before:
            before()
        start = time.perf_counter()
        action()
        now = time.perf_counter()
        samples.append(now - start)
    return statistics.median(samples)
