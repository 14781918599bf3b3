"""trainmod's three backends, through the public interface alone."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import trainmod
from benchmarks import LEARNING_RATE, THREADS
from benchmarks.contenders import Contender, forbid_torch


class Ours(Contender):
    backend: str
    file_name: str
    quantize: str | None = None

    @property
    def artifact(self) -> Path:
        return self.folder / self.file_name

    def export(self) -> None:
        from benchmarks import oracle

        model, example = oracle.build(self.workload).module, oracle.example(self.workload)
        trainmod.export(model, example, self.artifact, backend=self.backend, quantize=self.quantize)

    def load(self) -> None:
        self.module = trainmod.load(self.artifact, backend=self.backend, threads=THREADS)
        self.optimizer = trainmod.optim.AdamW(self.module.named_parameters(), lr=LEARNING_RATE)

    def forward_backward(self, batch: Any) -> None:
        self.module.execute_forward_backward("forward", batch)

    def gradients(self) -> Iterable[tuple[str, np.ndarray]]:
        return self.module.named_gradients().items()

    def update(self) -> None:
        self.optimizer.step(self.module.named_gradients("forward"))


class Onnx(Ours):
    backend = "onnxruntime"
    file_name = "model.onnx"

    def import_libraries(self) -> None:
        forbid_torch()
        # As trainmod's own import of the runtime does, leave out its tools for making artifacts.
        sys.modules["onnxruntime.training"] = None  # type: ignore[assignment]
        importlib.import_module("onnxruntime")
        importlib.import_module("trainmod.optim")


class OnnxTraining(Onnx):
    backend = "onnxruntime-training"
    file_name = "model"


class ExecuTorch(Ours):
    backend = "executorch"
    file_name = "model.pte"

    def import_libraries(self) -> None:
        for name in ("torch", "executorch.extension.pybindings._portable_lib", "trainmod.optim"):
            importlib.import_module(name)


class OnnxInt8(Onnx):
    quantize = "int8-dynamic"


class ExecuTorchInt8(ExecuTorch):
    quantize = "int8-dynamic"
