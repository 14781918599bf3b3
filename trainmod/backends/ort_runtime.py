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

_IMPORTING = threading.RLock()
_TRAINING = "onnxruntime.training"
# The distributions that unpack into the folder "onnxruntime".
_BUILD = re.compile(
    r"(onnxruntime(?:_(?:training|cpu|gpu|rocm|directml|openvino|qnn|migraphx|silicon))*)"
    r"-(.+)\.dist-info"
)


def problem(*, training: bool) -> str | None:
    """Why the stock or the training build cannot be used here, without importing it."""
    extra = "onnxruntime-training" if training else "onnxruntime"
    install = f"pip install 'trainmod[{extra}]'"
    folder = _package_folder("onnxruntime")
    if folder is None:
        if training and sys.version_info >= (3, 13):
            return (
                "ONNX Runtime's training build has no wheel for this Python. Use Python 3.12 and "
                f"run `{install}`, or export to an .onnx file for the onnxruntime backend."
            )
        return f"ONNX Runtime is not installed. Run `{install}`."
    builds = _builds(folder.parent)
    uninstall = f"pip uninstall -y {' '.join(builds) or 'onnxruntime'}"
    if len(builds) > 1 and any("training" in name for name in builds):
        both = " and ".join(f"{name} {version}" for name, version in builds.items())
        return (
            f"{both} are both installed, over each other in one folder, so their files are "
            f"mixed. Run `{uninstall}`, then `{install}`."
        )
    if training and not (folder / "training" / "api" / "__init__.py").is_file():
        return (
            "it needs ONNX Runtime's training build, but the stock build is installed. Run "
            f"`{uninstall}`, then `{install}`; or export to an .onnx file for the onnxruntime "
            "backend."
        )
    if _package_folder("onnx") is None:
        return f"the onnx package is not installed. Run `{install}`."
    return None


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


def runtime() -> Any:
    """The `onnxruntime` package."""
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
            return importlib.import_module("onnxruntime")
        except Exception as error:
            raise BackendUnavailableError(
                f"ONNX Runtime is installed but does not import ({type(error).__name__}: {error}). "
                "Uninstall every onnxruntime package, then install one of them again."
            ) from error
