"""How many threads to use when the caller does not say."""

import functools
import os
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may use. The runtimes would count the whole machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores or 1, _quota())))


@functools.cache
def _quota() -> int | None:
    """A container's share of the processor, in cores."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return -(-int(quota) // int(period))
    except (OSError, ValueError):
        return None
