"""What becomes of ONNX Runtime's sessions when the process forks or exits."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import weakref
from typing import Protocol

from trainmod.errors import StateError


class SessionOwner(Protocol):
    def _forget_sessions(self) -> None: ...


# Every live session, and every module that keeps some.
sessions: weakref.WeakSet[object] = weakref.WeakSet()
owners: weakref.WeakSet[SessionOwner] = weakref.WeakSet()

# WebGPU's sessions share one queue, which two threads must not use at once.
device_lock = threading.RLock()
_device_process: int | None = None


def claim_devices() -> None:
    """Note that this process uses a device, or raise if one that it was forked from did."""
    global _device_process
    if _device_process not in (None, os.getpid()):
        raise StateError(
            "this process was forked from one that had used a provider other than the CPU's, and "
            "a device's driver does not survive a fork. Start the process with multiprocessing's "
            "'spawn' method, and load the artifact there."
        )
    _device_process = os.getpid()


def _forget_sessions() -> None:
    for owner in list(owners):
        owner._forget_sessions()


def _after_fork() -> None:
    global device_lock
    device_lock = threading.RLock()
    # Freeing a session waits for its threads, which a child does not have. A reference that
    # nothing owns keeps it from being freed even at exit.
    for session in list(sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    sessions.clear()
    _forget_sessions()


def _at_exit() -> None:
    # A device's session crashes if the interpreter's teardown frees it after the runtime's state.
    if _device_process is not None:
        _forget_sessions()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
