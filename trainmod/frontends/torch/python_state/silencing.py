"""Keeping a rehearsal's logs and saves from the world outside."""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainmod.frontends.torch.process import replaced_here

_SILENCED: dict[Any, tuple[str, ...]] = {
    builtins: ("print", "breakpoint"),
    logging.Logger: ("handle",),
    torch: ("save",),
    os: ("remove", "unlink", "rename", "replace", "mkdir", "rmdir", "symlink", "system"),
    shutil: ("copy", "copy2", "copyfile", "copytree", "move", "rmtree"),
}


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
            patches.enter_context(replaced_here(*replacement))
        yield
