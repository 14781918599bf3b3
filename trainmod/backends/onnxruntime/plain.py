"""The `onnxruntime` backend: our joint graph as plain ONNX, on any build of ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from trainmod.backends import Options
from trainmod.backends.onnxruntime import runtime as ort_runtime

if TYPE_CHECKING:
    from trainmod.module.training_module import TrainingModule


def problem() -> str | None:
    return ort_runtime.problem()


def load(source: Path | bytes, options: Options) -> TrainingModule:
    from trainmod.backends.onnxruntime.files import OnnxFileModule

    return OnnxFileModule(source, options)
