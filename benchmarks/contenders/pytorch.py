"""PyTorch itself, with its fused AdamW."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from benchmarks import LEARNING_RATE, THREADS, oracle
from benchmarks.contenders import Contender
from benchmarks.workload import Batch


class Eager(Contender):
    def import_libraries(self) -> None:
        # Transformers imports a model's code on first use, and torch.optim imports the compiler.
        for name in ("torch._dynamo", *self.workload.facts()["imports"]):
            importlib.import_module(name)
        torch.set_num_threads(THREADS)

    def load(self) -> None:
        model = oracle.build(self.workload).module
        self.model = self.adapt(model)
        self.weights = oracle.trained(model)
        self.optimizer = torch.optim.AdamW(self.weights.values(), lr=LEARNING_RATE, fused=True)

    def adapt(self, model: torch.nn.Module) -> Any:
        return model

    def convert(self, batch: Batch) -> Any:
        return tuple(map(torch.from_numpy, batch))

    def forward_backward(self, batch: Any) -> None:
        for weight in self.weights.values():  # zero_grad, less its profiler hooks
            weight.grad = None
        oracle.loss_of(self.model(*batch)).backward()

    def gradients(self) -> Iterable[tuple[str, np.ndarray]]:
        for name, weight in self.weights.items():
            yield name, (torch.zeros_like(weight) if weight.grad is None else weight.grad).numpy()

    def update(self) -> None:
        self.optimizer.step()


class ChannelsLast(Eager):
    """The layout that PyTorch recommends for convolutions on a CPU."""

    def adapt(self, model: torch.nn.Module) -> Any:
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def convert(self, batch: Batch) -> Any:
        return tuple(
            x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
            for x in super().convert(batch)
        )


class Compiled(Eager):
    def export(self) -> None:
        """Fill the compiler's cache, which the driver has placed in this contender's folder."""
        self.import_libraries()
        self.load()
        self.forward_backward(self.convert(self.workload.batch(0)))

    def adapt(self, model: torch.nn.Module) -> Any:
        return torch.compile(model, dynamic=False)
