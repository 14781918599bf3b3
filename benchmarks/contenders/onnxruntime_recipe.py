"""ONNX Runtime's own recipe: `generate_artifacts`, then its native `Module` and `Optimizer`."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import LEARNING_RATE, THREADS
from benchmarks.contenders import Contender, forbid_torch

_NEWEST_IR_VERSION = 10  # that 1.19.2 loads


class Recipe(Contender):
    def export(self) -> None:
        import onnx
        import torch
        from onnxruntime.training import artifacts

        from benchmarks import oracle

        class LossOnly(torch.nn.Module):
            def __init__(self, inner: torch.nn.Module) -> None:
                super().__init__()
                self.inner = inner

            def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
                return oracle.loss_of(self.inner(*inputs))

        model = LossOnly(oracle.build(self.workload).module)
        forward = self.folder / "forward.onnx"
        torch.onnx.export(
            model,
            oracle.example(self.workload),
            forward,
            dynamo=False,
            opset_version=14,
            do_constant_folding=False,  # it would fold trained weights away
            training=torch.onnx.TrainingMode.PRESERVE,
            output_names=["loss"],
        )
        names = list(oracle.trained(model))
        del model
        graph = onnx.load(forward)
        forward.unlink()
        for node in graph.graph.node:
            # The gradient builder reads the log-probabilities, which the exporter leaves out.
            if node.op_type == "SoftmaxCrossEntropyLoss" and len(node.output) == 1:
                node.output.append(node.output[0] + "_log_prob")
        # Frozen weights are left as constants, which the runtime can fold and pack.
        artifacts.generate_artifacts(
            graph,
            requires_grad=names,
            optimizer=artifacts.OptimType.AdamW,
            artifact_directory=self.folder,
        )
        (self.folder / "eval_model.onnx").unlink()
        optimizer = onnx.load(self.folder / "optimizer_model.onnx")
        optimizer.ir_version = min(optimizer.ir_version, _NEWEST_IR_VERSION)
        onnx.save(optimizer, self.folder / "optimizer_model.onnx")

    def import_libraries(self) -> None:
        forbid_torch()
        import onnxruntime

        # The training API needs no torch, but its parent package's __init__ imports it.
        package = types.ModuleType("onnxruntime.training")
        package.__path__ = [str(Path(onnxruntime.__file__).parent / "training")]
        sys.modules[package.__name__] = package
        self.api = importlib.import_module("onnxruntime.training.api")

    def load(self) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        self.state = self.api.CheckpointState.load_checkpoint(self.folder / "checkpoint")
        self.module = self.api.Module(
            self.folder / "training_model.onnx", self.state, session_options=options
        )
        self.optimizer = self.api.Optimizer(self.folder / "optimizer_model.onnx", self.module)
        self.optimizer.set_learning_rate(LEARNING_RATE)

    def forward_backward(self, batch: Any) -> None:
        self.module.lazy_reset_grad()
        self.module(*batch)

    def gradients(self) -> Iterable[tuple[str, np.ndarray]]:
        for name, parameter in self.state.parameters:
            if parameter.requires_grad:
                yield name.removeprefix("inner."), parameter.grad

    def update(self) -> None:
        self.optimizer.step()
