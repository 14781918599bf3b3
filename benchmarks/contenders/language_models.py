"""What runs in each process of the memory suite."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np

import trainmod
from benchmarks import LEARNING_RATE, THREADS
from benchmarks.process import megabytes


def export(model: str, path: str, budget: int) -> dict[str, float]:
    from benchmarks.reference import large

    case = large.build(model)
    batch = case.batch()
    np.savez(Path(path).with_name("batch.npz"), *(x.numpy() for x in batch))
    start = time.monotonic()
    trainmod.export(case.module, batch, path, quantize="int4", max_memory=budget * 10**6)
    return {
        "seconds": time.monotonic() - start,
        "peak_mb": megabytes("VmHWM"),
        "size_mb": Path(path).stat().st_size / 1e6,
    }


class Ours:
    def __init__(self, path: str) -> None:
        self.batch = tuple(np.load(Path(path).with_name("batch.npz")).values())
        self.module = trainmod.load(path, threads=THREADS)
        self.optimizer = trainmod.optim.AdamW(self.module.named_parameters(), lr=LEARNING_RATE)

    def step(self) -> float:
        start = time.perf_counter()
        self.module.execute_forward_backward("forward", self.batch)
        self.optimizer.step(self.module.named_gradients())
        return time.perf_counter() - start


class PyTorch:
    def __init__(self, model: str, checkpointed: bool) -> None:
        import torch

        from benchmarks.reference import large

        case = large.build(model)
        self.model, self.batch = case.module.train(), case.batch()
        if checkpointed:
            self.model.net.gradient_checkpointing_enable({"use_reentrant": False})
        trained = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    def step(self) -> float:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.model(*self.batch).backward()
        self.optimizer.step()
        return time.perf_counter() - start
