"""The versions of torch that export works on. This file can be imported without torch."""

from __future__ import annotations

import importlib
import re
import warnings

from trainmod.errors import BackendUnavailableError, ExportError

OLDEST_TESTED, NEWEST_TESTED = (2, 13), (2, 16)


def require() -> None:
    """Raise if torch is missing or too old, and warn if it is newer than those tested."""
    try:
        installed = str(importlib.import_module("torch").__version__)
    except ImportError as error:
        raise BackendUnavailableError(
            f"exporting needs torch, which cannot be imported ({error}). Run "
            '`pip install ".[export]"` in a clone of trainmod.'
        ) from error
    version = tuple(int(number) for number in re.findall(r"\d+", installed)[:2])
    oldest, newest = _dotted(OLDEST_TESTED), _dotted(NEWEST_TESTED)
    mismatch = (
        f"exporting is tested with torch {oldest} to {newest}, but torch {installed} is installed."
    )
    if version < OLDEST_TESTED:
        raise ExportError(
            f"{mismatch} Run `pip install torch=={oldest}.0`, or a later one; only the machine "
            "that exports needs it."
        )
    if version > NEWEST_TESTED:
        warnings.warn(
            f"{mismatch} Keep verify=True, which checks the file against this torch. If the "
            f"export fails, run `pip install torch=={newest}.0`.",
            stacklevel=3,
        )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
