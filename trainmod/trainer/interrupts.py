"""Holding Ctrl-C back while the weights, the optimizer and the run's position could disagree."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Interrupts:
    """Inside it, Ctrl-C raises only within `allow`, or at the end.

    A program that has its own handler keeps it.
    """

    def __init__(self) -> None:
        self._installed = self._allowed = self._pending = False

    def __enter__(self) -> Self:
        self._installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._installed:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._pending and kind is None:
            raise KeyboardInterrupt

    def allow(self, call: Callable[..., T], *arguments: Any) -> T:
        """Run the user's code, which may block for ever, where Ctrl-C can end it."""
        self._allowed = True
        try:
            if self._pending:
                raise KeyboardInterrupt
            return call(*arguments)
        finally:
            self._allowed = False

    def _handle(self, *_: object) -> None:
        self._pending = True
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt
