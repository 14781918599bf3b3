"""One small model with a buffer, dropout and a frozen layer, for the tests of the training loop."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainmod

FIXED_ROWS = 4

_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((22, 3), np.float32), _rng.integers(2, size=22)


class Small(nn.Module):
    def __init__(self, noisy=True, frozen_value=0.5):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(3, 4, bias=False), nn.Linear(4, 2)
        self.noise = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3)) if noisy else nn.Tanh()
        self.shift = nn.Parameter(torch.full((4,), frozen_value), requires_grad=False)

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.last(self.noise(self.first(x)) + self.shift), y)


@functools.cache
def artifact(fixed=False, **options):
    example = torch.tensor(X[:FIXED_ROWS]), torch.tensor(Y[:FIXED_ROWS])
    shapes = None if fixed else [{0: torch.export.Dim("rows", max=64)}] * 2
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "small.onnx")
        trainmod.export(Small(**options), example, path, dynamic_shapes=shapes, verify=False)
        return path.read_bytes()


def start(seed=1, **options):
    """A new module, and its optimizer."""
    module = trainmod.load(artifact(**options), seed=seed, threads=1)
    schedule = trainmod.optim.cosine_schedule(0.05, 30, warmup_steps=2)
    return module, trainmod.optim.AdamW(module.named_parameters(), schedule)


def snapshot(module, optimizer):
    return {name: a.copy() for name, a in module._state().items()}, optimizer.state_dict()
