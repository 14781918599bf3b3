"""ExecuTorch's own recipe: its joint export, its portable kernels and its `TrainingModule`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import LEARNING_RATE, THREADS, oracle
from benchmarks.contenders import Contender
from benchmarks.workload import Batch


class _Detached(torch.nn.Module):
    """The joint export refuses any output but the loss that needs a gradient."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.inner(*inputs)
        loss, *rest = (outputs,) if isinstance(outputs, Tensor) else outputs
        return loss, *(output.detach() for output in rest)


class Recipe(Contender):
    def export(self) -> None:
        from executorch.exir import EdgeCompileConfig, to_edge
        from torch.export.experimental import _export_forward_backward

        model = _Detached(oracle.build(self.workload).module)
        joint = _export_forward_backward(torch.export.export(model, oracle.example(self.workload)))
        edge = to_edge(joint, compile_config=EdgeCompileConfig(_check_ir_validity=False))
        (self.folder / "model.pte").write_bytes(edge.to_executorch().buffer)

    def import_libraries(self) -> None:
        import executorch.extension.training  # noqa: F401
        from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

        torch.set_num_threads(THREADS)
        _unsafe_reset_threadpool(THREADS)

    def load(self) -> None:
        from executorch.extension.training import _load_for_executorch_for_training

        self.module = _load_for_executorch_for_training(str(self.folder / "model.pte"))
        self.optimizer: torch.optim.AdamW | None = None

    def convert(self, batch: Batch) -> Any:
        return tuple(map(torch.from_numpy, batch))

    def forward_backward(self, batch: Any) -> None:
        self.module.forward_backward("forward", batch)

    def gradients(self) -> Iterable[tuple[str, np.ndarray]]:
        for name, gradient in self.module.named_gradients().items():
            yield name.removeprefix("inner."), gradient.numpy()

    def update(self) -> None:
        # ExecuTorch has only SGD, so it borrows PyTorch's AdamW. Its weights appear after a step.
        weights = self.module.named_parameters()
        if self.optimizer is None:
            self.optimizer = torch.optim.AdamW(weights.values(), lr=LEARNING_RATE, fused=True)
        for name, gradient in self.module.named_gradients().items():
            weights[name].grad = gradient
        self.optimizer.step()
