"""Which ExecuTorch is installed, what it needs, and how to say that it is the cause."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re

OLDEST_TESTED, NEWEST_TESTED = (1, 4, 1), (1, 6, 0)
# The oldest that is known to run our files. Anything from here on gets a try.
_OLDEST = (1, 3, 1)
_FIRST_WITHOUT_TORCH = (1, 6, 0)

_INSTALL = 'Run `pip install ".[executorch]"` in a clone of trainmod.'


def installed() -> tuple[int, ...] | None:
    """The release's numbers, or None for a build that does not give them."""
    try:
        found = re.match(r"(\d+)\.(\d+)\.(\d+)", importlib.metadata.version("executorch") or "")
    except importlib.metadata.PackageNotFoundError:
        return None
    return tuple(map(int, found.groups())) if found else None


def needs_torch() -> bool:
    """Whether torch must be imported before the bindings."""
    if os.environ.get("EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT") == "torch":
        return True
    version = installed()
    return _is_installed("torch") if version is None else version < _FIRST_WITHOUT_TORCH


def problem() -> str | None:
    """Why the backend cannot run here and how to mend that, or None if it can."""
    if not _is_installed("executorch"):
        return f"executorch is not installed. {_INSTALL}"
    if (version := installed()) is not None and version < _OLDEST:
        return f"{_name()} is too old: trainmod needs {_dotted(OLDEST_TESTED)} or newer. {_INSTALL}"
    if needs_torch() and not _is_installed("torch"):
        return (
            f"{_name()} needs torch, which is not installed. {_INSTALL} Or install executorch "
            f"{_dotted(_FIRST_WITHOUT_TORCH)}, which runs without torch."
        )
    return None


def import_failure(error: Exception) -> str:
    if "libcudart" in str(error):
        remedy = "It links to CUDA's runtime, GPU or not: run `pip install nvidia-cuda-runtime`."
    elif needs_torch():
        remedy = f"It works only with the torch that it was built for. {_INSTALL}"
    else:
        remedy = "Install it again."
    return f"{_name()} is installed, but does not import ({error}). {remedy}{remark()}"


def remark() -> str:
    """A sentence to end a runtime's error with, if its version may be the cause."""
    version = installed()
    if version is None or OLDEST_TESTED <= version <= NEWEST_TESTED:
        return ""
    return (
        f" The cause may be that {_name()} is too {'old' if version < OLDEST_TESTED else 'new'}: "
        f"trainmod is tested on {_dotted(OLDEST_TESTED)} to {_dotted(NEWEST_TESTED)}."
    )


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def _name() -> str:
    version = installed()
    return "executorch" if version is None else f"executorch {_dotted(version)}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
