"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any


def trim_heap() -> None:
    """Release the pages that glibc holds on to after they are freed. Elsewhere, do nothing."""
    if (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
