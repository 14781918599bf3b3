"""The arguments of `load`, as the user gives them and as a backend's loader gets them."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from trainmod.errors import InputError
from trainmod.io.atomic import as_path

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True, repr=False)
class OrtArtifacts:
    """ONNX Runtime's training artifacts as separate files, each a path or bytes."""

    checkpoint: File
    training_model: File
    eval_model: File | None = None
    optimizer_model: File | None = None


Source: TypeAlias = Path | bytes | OrtArtifacts


@dataclass(frozen=True)
class LoadOptions:
    """`load`'s options, checked. One that the backend does not take is None."""

    data: Path | bytes | None
    threads: int | None
    seed: int | None
    providers: tuple[Any, ...] | None


def check_options(*, data: object, threads: object, seed: object, providers: object) -> LoadOptions:
    return LoadOptions(
        data=None if data is None else as_file(data, "data"),
        threads=None if threads is None else _threads(threads),
        seed=None if seed is None else _whole_number(seed, "seed"),
        providers=None if providers is None else _providers(providers),
    )


def as_file(file: object, what: str) -> Path | bytes:
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"{what} must be a path or bytes, but is a {type(file).__name__}.")
    return as_path(file, what)


def _whole_number(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be an integer or None, but is {value!r}.")
    return int(value)


def _threads(threads: object) -> int:
    count = _whole_number(threads, "threads")
    if not 1 <= count <= MAX_THREADS:
        raise InputError(
            f"threads must be from 1 to {MAX_THREADS}, but is {count}. Leave it out to use every "
            "core."
        )
    return count


def _providers(providers: object) -> tuple[Any, ...]:
    if isinstance(providers, str):
        return (providers,)
    if not isinstance(providers, Sequence) or not providers:
        raise InputError(
            f"providers must be a list such as ['CPUExecutionProvider'], but is {providers!r}."
        )
    return tuple(providers)
