"""Replacing functions for one thread, and silencing what the model does to the world outside."""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_SILENCED: dict[Any, tuple[str, ...]] = {
    builtins: ("print", "breakpoint"),
    logging.Logger: ("handle",),
    torch: ("save",),
    os: ("remove", "unlink", "rename", "replace", "mkdir", "rmdir", "symlink", "system"),
    shutil: ("copy", "copy2", "copyfile", "copytree", "move", "rmtree"),
}


@contextlib.contextmanager
def in_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Other threads go on calling the original, as does whoever keeps the patch for later."""
    original, own = getattr(owner, name), vars(owner).get(name)
    thread: int | None = threading.get_ident()

    def patched(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, patched)
    try:
        yield
    finally:
        thread = None
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """A branch that the model did not choose to take must not log, or overwrite a checkpoint."""
    real_open = io.open

    def open_nothing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not isinstance(file, int) and set(mode) & set("wax+")
        return real_open(os.devnull if writes else file, mode.replace("x", "w"), *args, **kwargs)

    def forbid(*_: Any, **__: Any) -> None:
        raise PermissionError("export does not let the model start a process or a connection")

    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (builtins, "open", open_nothing),
        (io, "open", open_nothing),
        (subprocess.Popen, "_execute_child", forbid),
        (socket.socket, "connect", forbid),
    ]
    for owner, names in _SILENCED.items():
        replacements += [(owner, name, lambda *_, **__: None) for name in names]
    with contextlib.ExitStack() as patches:
        for replacement in replacements:
            patches.enter_context(in_this_thread(*replacement))
        yield
