"""The `onnxruntime-training` backend: ONNX Runtime's training artifacts, on its training build."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from trainmod.backends import Options, OrtArtifacts, ort_runtime

if TYPE_CHECKING:
    from trainmod.module import TrainingModule


def problem() -> str | None:
    return ort_runtime.problem(training=True)


def load(source: Path | OrtArtifacts, options: Options) -> TrainingModule:
    from trainmod.backends.ort_files import OrtFolderModule

    return OrtFolderModule(source, options)
