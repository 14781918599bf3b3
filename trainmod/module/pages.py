"""Asking Linux which pages of an array have been written, and giving pages back to it.

A page of private memory reads as zeros until it is first written, and again once it is given back.
So the page table says where an array of zeros may have changed, whoever changed it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from trainmod.arrays import Array, address

PAGE = mmap.PAGESIZE

# linux/fs.h
_PAGEMAP_SCAN = 0xC0606610
_SCAN_ARGUMENTS = struct.Struct("12Q")
_PRESENT, _SWAPPED, _ZERO_PAGE = 8, 16, 32
# The bits of an entry of the page map for a page that is swapped or present.
_IN_USE = 3 << 62

# Takes the open page map, an address and a length.
_Finder = Callable[[int, int, int], Array]


class Pages:
    """The whole pages within a C-ordered array on the heap.

    A run is a row of two offsets into `bytes`: where some pages start, and where they end.
    """

    def __init__(self, array: Array, finder: _Finder) -> None:
        whole = array.reshape(-1).view(np.uint8)
        start = -address(whole) % PAGE
        end = start + max(whole.size - start, 0) // PAGE * PAGE
        self.bytes = whole[start:end]
        # What lies before and after them.
        self.margins = whole[:start], whole[end:]
        self._address = address(self.bytes)
        self._finder = finder
        # A write to one row would otherwise fill megabytes.
        _madvise()(self._address, self.bytes.size, mmap.MADV_NOHUGEPAGE)

    def written(self) -> Array:
        """Runs outside of which every byte is zero."""
        try:
            # A descriptor that was kept would give a forked child its parent's pages.
            with open("/proc/self/pagemap", "rb", buffering=0) as page_map:
                return self._finder(page_map.fileno(), self._address, self.bytes.size)
        except OSError:
            return np.array([[0, self.bytes.size]])

    def give_back(self, runs: Array) -> None:
        """Make these runs zeros that take no memory."""
        for start, end in runs.tolist():
            if _madvise()(self._address + start, end - start, mmap.MADV_DONTNEED):
                self.bytes[start:end] = 0  # they are locked in memory


def pages_of(array: Array) -> Pages | None:
    """The pages of `array`, if this system can tell which are written."""
    finder = _working_finder()
    return None if finder is None else Pages(array, finder)


def scan_page_map(page_map: int, start: int, length: int) -> Array:
    """The runs that have memory of their own. This needs Linux 6.7."""
    import fcntl

    found = np.empty((length // PAGE // 2 + 1, 3), np.int64)
    arguments = _SCAN_ARGUMENTS.pack(
        *(_SCAN_ARGUMENTS.size, 0, start, start + length, 0, address(found), len(found), 0),
        # Which categories to invert, to require, to require one of, and to report.
        *(_ZERO_PAGE, _ZERO_PAGE, _PRESENT | _SWAPPED, 0),
    )
    count = fcntl.ioctl(page_map, _PAGEMAP_SCAN, bytearray(arguments))
    return found[:count, :2] - start


def read_page_map(page_map: int, start: int, length: int) -> Array:
    """The runs that are in use, which includes those that have only been read."""
    data = os.pread(page_map, length // PAGE * 8, start // PAGE * 8)
    if len(data) != length // PAGE * 8:
        raise OSError("the page map ends early")
    in_use = np.frombuffer(data, np.uint64) & np.uint64(_IN_USE) != 0
    edges = np.flatnonzero(np.diff(in_use, prepend=False, append=False))
    return edges.reshape(-1, 2) * PAGE


@functools.cache
def _working_finder() -> _Finder | None:
    """The best way that passes a trial. An emulator or a sandbox may give wrong answers."""
    if sys.platform != "linux":
        return None
    for finder in (scan_page_map, read_page_map):
        memory = mmap.mmap(-1, 4 * PAGE, flags=mmap.MAP_PRIVATE)
        pages = Pages(np.frombuffer(memory, np.uint8), finder)
        pages.bytes[PAGE] = 1
        runs = pages.written()
        pages.give_back(runs)
        if runs.tolist() == [[PAGE, 2 * PAGE]] and not pages.bytes.any():
            return finder
    return None


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
