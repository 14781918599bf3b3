"""Changing the process for the length of a trace, unseen by other threads and safe from Ctrl-C."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from trainmod.frontends.torch.tracing.location import is_users

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_export_lock = threading.RLock()
_held = threading.local()


def one_export_at_a_time() -> contextlib.AbstractContextManager[Any]:
    """Torch's tracing machinery keeps state for the whole process."""
    return _export_lock


def _forget_other_threads() -> None:
    global _export_lock
    _export_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


class _Here:
    """True in the thread that made it, until it is closed."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()

    def __bool__(self) -> bool:
        return self._thread == threading.get_ident()

    def match(self, _message: str) -> bool:
        """What a warnings filter asks of its pattern."""
        return bool(self)

    def close(self) -> None:
        self._thread = None


class _Flag:
    """Stands for a global bool, with another value in one thread."""

    def __init__(self, here: _Here, inside: bool, outside: Any) -> None:
        self._here, self._inside, self._outside = here, inside, outside

    def __bool__(self) -> bool:
        return self._inside if self._here else bool(self._outside)

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(bool(self))

    def __repr__(self) -> str:
        return repr(bool(self))


@contextlib.contextmanager
def replaced_here(owner: Any, name: str, replacement: Callable[..., Any] | bool) -> Iterator[None]:
    """Replace a function or a flag of a module or class. Other threads get the original."""
    original, here = getattr(owner, name), _Here()
    is_own = name in vars(owner)
    patch: Any
    if isinstance(replacement, bool):
        patch = _Flag(here, replacement, original)
    else:

        @functools.wraps(original)
        def patch(*args: Any, **kwargs: Any) -> Any:
            return (replacement if here else original)(*args, **kwargs)

    try:
        setattr(owner, name, patch)
        yield
    finally:
        here.close()
        if is_own:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Ignore this thread's warnings. `catch_warnings` would silence every thread."""
    here = _Here()
    entry = ("ignore", here, Warning, None, 0)
    filters: Any = warnings.filters
    try:
        filters.insert(0, entry)
        yield
    finally:
        here.close()
        # Another thread's `catch_warnings` may have put a copy in the list's place.
        lists: Any = filters, warnings.filters
        for each in lists:
            with contextlib.suppress(ValueError):
                each.remove(entry)


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Hold a Ctrl-C back until `deliver_interrupt` or the end, so that no clean-up is cut short.

    The model's code may never return, so one that lands in it is not held, nor is a second.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(number: int, frame: Any) -> None:
        is_second = getattr(_held, "interrupt", None) is not None
        _held.interrupt = functools.partial(handler, number, frame)
        file = "<" if frame is None else frame.f_code.co_filename
        if is_second or (is_users(file) and not file.startswith(_LIBRARIES)):
            deliver_interrupt()

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver_interrupt()


def deliver_interrupt() -> None:
    """Run the handler of a Ctrl-C that was held back, which as a rule raises KeyboardInterrupt."""
    interrupt = getattr(_held, "interrupt", None)
    if interrupt is not None:
        _held.interrupt = None
        interrupt()
