"""An AdamW step with no model."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from benchmarks import LEARNING_RATE, THREADS
from benchmarks.timing import median_seconds


class AdamW:
    step: Callable[[], object]

    def __init__(self, library: str, shapes: dict[str, list[int]]) -> None:
        random = np.random.default_rng(0)
        weights, gradients = (
            {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
            for _ in range(2)
        )
        if library == "torch":
            import torch

            torch.set_num_threads(THREADS)
            # Cloned into torch's own allocations, which are aligned as its kernels like them.
            tensors = [torch.from_numpy(weight).clone() for weight in weights.values()]
            for tensor, gradient in zip(tensors, gradients.values(), strict=True):
                tensor.grad = torch.from_numpy(gradient).clone()
            self.step = torch.optim.AdamW(tensors, lr=LEARNING_RATE, fused=True).step
        else:
            from trainmod import optim

            self.step = functools.partial(optim.AdamW(weights, lr=LEARNING_RATE).step, gradients)
        self.step()

    def round(self, seconds: float) -> float:
        self.step()
        return median_seconds(self.step, seconds)
