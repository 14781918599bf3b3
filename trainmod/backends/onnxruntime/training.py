"""The `onnxruntime-training` backend: ONNX Runtime's training artifacts.

Ours run on any build of ONNX Runtime. Those of other tools need its training build.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from trainmod.backends import Options, OrtArtifacts
from trainmod.backends.onnxruntime import runtime as ort_runtime

if TYPE_CHECKING:
    from trainmod.module.training_module import TrainingModule


def problem() -> str | None:
    return ort_runtime.problem()


def limit() -> str | None:
    if ort_runtime.problem(training=True) is None:
        return None
    return "if trainmod wrote it; other tools' need the onnxruntime-training extra"


def load(source: Path | OrtArtifacts, options: Options) -> TrainingModule:
    from trainmod.backends.onnxruntime.files import OrtFolderModule

    return OrtFolderModule(source, options)
