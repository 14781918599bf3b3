"""The `onnxruntime` backend: our joint graph as one plain ONNX model, on any build."""

from __future__ import annotations

from pathlib import Path

from trainmod.backends.onnxruntime.format import single_file
from trainmod.backends.onnxruntime.module import OrtModule
from trainmod.backends.options import LoadOptions
from trainmod.io import atomic
from trainmod.module.optimizer_record import OptimizerRecord


class OrtFileModule(OrtModule):
    def __init__(self, source: Path | bytes, options: LoadOptions) -> None:
        super().__init__(single_file.read(source), options)

    def _save(self, path: Path, optimizer: OptimizerRecord | None) -> None:
        self._check_files()
        with atomic.staged(path) as staged:
            single_file.rewrite(self._program, staged)
