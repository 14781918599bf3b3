"""The line that says, on a terminal, what a long export is doing."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

# An export that takes fewer seconds shows nothing.
_DELAY = 2.0
_INTERVAL = 0.25

_doing = ""


def report(doing: str) -> None:
    """Say what the export does from now on, such as "verifying 'forward'"."""
    global _doing
    _doing = doing


@contextlib.contextmanager
def shown(title: str) -> Iterator[None]:
    """Keep the latest report and the time on standard error, if that is a terminal."""
    report("starting")
    if not _is_terminal(sys.stderr):
        yield
        return
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(sys.stderr, title, done), daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # a stand-in for a stream, or a closed one
        return False


def _paint(stream: TextIO, title: str, done: threading.Event) -> None:
    start, width = time.monotonic(), 0
    done.wait(_DELAY)
    with contextlib.suppress(OSError, ValueError):
        while not done.is_set():
            minutes, seconds = divmod(int(time.monotonic() - start), 60)
            line = f"[{minutes}:{seconds:02}] {title}: {_doing}"
            line = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:<{width}}", end="", file=stream, flush=True)
            width = len(line)
            done.wait(_INTERVAL)
        if width:
            print(f"\r{'':<{width}}\r", end="", file=stream, flush=True)
