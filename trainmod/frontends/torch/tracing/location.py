"""Where in the user's model something happened, for error messages."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import sympy
import torch

from trainmod.frontends.torch import compat

_NOT_THE_USERS = (
    *(package.__path__[0] + os.sep for package in (torch, sympy)),
    str(Path(__file__).parents[3]) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
    os.path.dirname(os.__file__) + os.sep + "functools",
    "<",
)
_NUMERICAL = ("numpy", "scipy")


@dataclass(frozen=True)
class Location:
    submodule: str | None
    file: str | None
    line: int

    def __str__(self) -> str:
        text = f"in {self.submodule or 'the model'}"
        if self.file is None:
            return text
        code = linecache.getline(self.file, self.line).strip()
        return f"{text}, at {self.file}:{self.line}" + (f" (`{code}`)" if code else "")


def _is_numerical(file: str) -> bool:
    """Whether `file` is NumPy's or SciPy's, whose lines say less than the one that calls them."""
    return any(f"{os.sep}{name}{os.sep}" in file.partition("-packages")[2] for name in _NUMERICAL)


def is_users(file: str) -> bool:
    return file in ("<string>", "<stdin>") or not file.startswith(_NOT_THE_USERS)


def frames_from(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


def locate(frames: Iterable[tuple[FrameType, int]], names: Mapping[int, str]) -> Location:
    """The innermost submodule and line of user code. `names` describes modules by their id."""
    submodule, file, line = None, None, 0
    for frame, number in frames:
        code = frame.f_code
        if file is None and is_users(code.co_filename) and not _is_numerical(code.co_filename):
            file, line = code.co_filename, number
        if submodule is None and compat.is_module_call(frame):
            submodule = names.get(id(frame.f_locals.get("self")))
        if submodule is not None and file is not None:
            break
    return Location(submodule, file, line)


def describe_modules(model: torch.nn.Module) -> dict[int, str]:
    return {
        id(module): f"submodule {name!r} ({type(module).__name__})"
        if name
        else f"the model itself ({type(module).__name__})"
        for name, module in model.named_modules()
    }
