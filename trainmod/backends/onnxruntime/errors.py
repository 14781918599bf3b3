"""ONNX Runtime's failures, as errors that name their cause."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainmod.backends.onnxruntime import runtime
from trainmod.backends.onnxruntime.foreign.gradient_shapes import FIT
from trainmod.backends.onnxruntime.foreign.guards import GUARD
from trainmod.errors import (
    ArtifactError,
    BackendUnavailableError,
    InputError,
    TrainmodError,
    quoted,
)

_NEWER_FILE = r"Unsupported model IR version|Current official support for domain"


def _reason(error: Exception) -> str:
    """The runtime's message, without its status codes and C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S*/\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\)(?: const)? )?", "", text)
    return " ".join(text.split()).rstrip(".")[:600]


def load_error(error: Exception, devices: Sequence[str]) -> TrainmodError:
    """For a session that could not be made. `devices` are the providers other than the CPU's."""
    release = f"ONNX Runtime {runtime.package().__version__}"
    if re.search(_NEWER_FILE, str(error)):
        return ArtifactError(
            f"{release} is too old for this artifact's graph: {_reason(error)}. If the files are "
            "not damaged, upgrade ONNX Runtime, or make them again for an older opset."
        )
    if devices:
        return BackendUnavailableError(
            f"{release} cannot load this artifact's graph on {quoted(devices)}: {_reason(error)}. "
            "Check the device and its driver, or leave providers= out to use the CPU."
        )
    return ArtifactError(
        f"{release} cannot load this artifact's graph: {_reason(error)}. If the files are not "
        "damaged, export the model again."
    )


def run_error(error: Exception) -> Exception:
    if misfit := re.search(f"Name:'{FIT}[^:]*:(.*?)' Status", str(error)):
        return ArtifactError(
            f"this training model is wrong for a batch of these sizes: its gradient {misfit[1]!r} "
            "does not have the shape of the tensor that it belongs to. The tool that wrote it "
            "relied on declared shapes that do not hold. Correct those and make it again, or use "
            "trainmod.export. Weights and buffers are as they were."
        )
    text = _reason(error)
    found = re.search(r"idx=(-?\d+) must be within the inclusive range \[(-\d+)", text)
    if found and GUARD in text:
        return guard_error(int(found[1]), -int(found[2]))
    if re.search(r"(Gather|Scatter)\w* node", text) and re.search(r"(?i)range|bounds|indice", text):
        return index_error(text)
    return RuntimeError(text)


def guard_error(index: int, size: int) -> InputError:
    """For the `index` that a foreign graph's guard saw, which is `size` too low if negative."""
    if index < 0:
        index += size
    return InputError(
        f"the batch's labels or token ids must be from 0 to {size - 1}, but one is {index}, "
        "which is out of range. Check them; weights and buffers are as they were."
    )


def index_error(detail: str) -> InputError:
    return InputError(
        f"the batch holds an index that is out of range ({detail}). Check its labels and token "
        "ids; weights and buffers are as they were."
    )
