"""What it takes to add an optimizer."""

from typing import NamedTuple

import numpy as np
import torch

from trainmod.optim.base import Optimizer


def test_an_optimizer_of_two_hooks_gives_pytorchs_weights():
    class Update(NamedTuple):
        lr: float
        eps: float

        def apply(self, g, w, total):
            total += g * g
            w -= self.lr * g / (np.sqrt(total) + self.eps)

    class Adagrad(Optimizer):
        _kind = "Adagrad"

        def _slots(self, options):
            return ("sum",)

        def _update(self, options, lr, step):
            return Update(lr, options["eps"])

    weight, theirs = np.ones(40_000, np.float32), torch.ones(40_000)
    ours, oracle = Adagrad({"w": weight}, 0.1, {"eps": 1e-10}), torch.optim.Adagrad([theirs], 0.1)
    for gradient in np.random.default_rng(0).standard_normal((3, 40_000), np.float32):
        ours.step({"w": gradient})
        theirs.grad = torch.tensor(gradient)
        oracle.step()
    np.testing.assert_allclose(weight, theirs.numpy(), rtol=1e-5)
