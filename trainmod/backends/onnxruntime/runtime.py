"""Finding and importing ONNX Runtime, whose stock and training builds share one package name."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any

from trainmod.errors import BackendUnavailableError
from trainmod.interrupts import is_interrupt

_IMPORTING = threading.RLock()
_TRAINING = "onnxruntime.training"
# The distributions that unpack into the folder "onnxruntime".
_BUILD = re.compile(
    r"(onnxruntime(?:_(?:training|cpu|gpu|rocm|directml|openvino|qnn|migraphx|silicon))*)"
    r"-(.+)\.dist-info"
)
# The first release that reads IR version 10.
_OLDEST = (1, 18)


def problem(*, training: bool = False) -> str | None:
    """Why ONNX Runtime, or its training build, cannot be used here, without importing it."""
    install = _install(training)
    folder = _package_folder("onnxruntime")
    has_training = folder is not None and (folder / "training" / "api" / "__init__.py").is_file()
    if training and not has_training and sys.version_info >= (3, 13):
        return f"that build has no wheel for this Python. Use Python 3.12, and run {install}."
    if folder is None:
        return f"ONNX Runtime is not installed. Run {install}."
    builds = _builds(folder.parent)
    uninstall = f"`pip uninstall -y {' '.join(builds) or 'onnxruntime'}`"
    if len(builds) > 1 and any("training" in name for name in builds):
        both = " and ".join(f"{name} {version}" for name, version in builds.items())
        return (
            f"{both} are both installed, over each other in one folder, so their files are "
            f"mixed. Run {uninstall}, then {install}."
        )
    if builds and all(map(_is_too_old, builds.values())):
        return _too_old(next(iter(builds.values())))
    if training and not has_training:
        return f"the stock build is installed. Run {uninstall}, then {install}."
    if _package_folder("onnx") is None:
        return f"the onnx package is not installed. Run {_install(has_training)}."
    return None


def folder_limit() -> str | None:
    """Which folders of training artifacts can be trained here, or None if all can."""
    if problem(training=True) is None:
        return None
    return "if trainmod wrote it; other tools' need the onnxruntime-training extra"


def _install(training: bool) -> str:
    extra = "onnxruntime-training" if training else "onnxruntime"
    return f'`pip install ".[{extra}]"` in a clone of trainmod'


def _is_too_old(version: str) -> bool:
    match = re.match(r"(\d+)\.(\d+)", version)
    return match is not None and (int(match[1]), int(match[2])) < _OLDEST


def _too_old(version: str) -> str:
    return (
        f"ONNX Runtime {version} is too old: trainmod needs {_OLDEST[0]}.{_OLDEST[1]} or newer. "
        "Upgrade it, as with `pip install --upgrade onnxruntime`."
    )


def _package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    # What is left of an uninstalled package has no __init__.py, and so no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def _builds(site: Path) -> dict[str, str]:
    found = (_BUILD.fullmatch(path.name) for path in sorted(site.glob("onnxruntime*.dist-info")))
    return {match[1].replace("_", "-"): match[2] for match in found if match}


def package() -> Any:
    """The `onnxruntime` package, imported on first use."""
    with _IMPORTING, contextlib.ExitStack() as undo:
        if "onnxruntime" not in sys.modules:
            # The training build imports torch, if it is there, through this subpackage. With None
            # in its place that import fails at once, which the package takes calmly.
            if _TRAINING not in sys.modules:
                sys.modules[_TRAINING] = None  # type: ignore[assignment]
                undo.callback(sys.modules.pop, _TRAINING)
            # Newer builds report their use over the network, which training must not start.
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            imported = importlib.import_module("onnxruntime")
        except Exception as error:
            if is_interrupt(error):
                raise
            raise BackendUnavailableError(
                f"ONNX Runtime is installed but does not import ({type(error).__name__}: {error}). "
                "Uninstall every onnxruntime package, then install one of them again."
            ) from error
    if _is_too_old(imported.__version__):  # a build that pip did not install has no other record
        raise BackendUnavailableError(_too_old(imported.__version__))
    return imported


def _renew_lock() -> None:
    """A forked child lacks the thread that may have held the lock."""
    global _IMPORTING
    _IMPORTING = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
