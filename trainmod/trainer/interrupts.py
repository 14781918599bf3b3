"""Holding Ctrl-C back so that an update or a checkpoint under way is finished, not dropped."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupts:
    """Inside `hold`, Ctrl-C raises only within `allow`, or at the end.

    A program that has its own handler keeps it.
    """

    def __init__(self) -> None:
        self._allowed = self._pending = self._ended = False

    def hold(self, call: Callable[..., object], *arguments: Any) -> None:
        if (
            threading.current_thread() is not threading.main_thread()
            or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        ):
            call(*arguments)
            return
        try:
            signal.signal(signal.SIGINT, self._handle)
            call(*arguments)
        finally:
            # Another signal may prevent the rest, and Ctrl-C must work even then.
            self._ended = True
            if signal.getsignal(signal.SIGINT) == self._handle:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._pending:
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
        if self._allowed or self._ended:
            self._allowed = False
            raise KeyboardInterrupt
