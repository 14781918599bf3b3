"""The modules that this process has loaded: their locks after a fork, and their threads."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from trainmod.arrays import Array, address


class Module(Protocol):
    _lock: threading.RLock
    _threads: int | None
    _arrays: dict[str, Array]


_modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def register(module: Module) -> None:
    _modules[id(module)] = module


def threads_of(weights: Iterable[Array]) -> int | None:
    """The least `threads` given to the `load` of a module that holds one of these weights."""
    starts = np.array([address(weight) for weight in weights], np.uint64)

    def holds_one(array: Array) -> bool:
        start = address(array)
        return bool(((start <= starts) & (starts < start + array.nbytes)).any())

    limits = [
        module._threads
        for module in _live_modules()
        if module._threads and any(map(holds_one, module._arrays.values()))
    ]
    return min(limits, default=None)


def _live_modules() -> list[Module]:
    """A list that another thread's `load` cannot change."""
    return [module for reference in _modules.valuerefs() if (module := reference()) is not None]


def _renew_locks() -> None:
    """Give each module a new lock, as a forked child lacks any thread that held the old one."""
    for module in _live_modules():
        module._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
