"""A large batch of images is cut into tiles, and the step gives what it gave whole."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.exporter import agreement
from tests.exporter.tiled import Stack
from trainmod import passes
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.passes.expand_draws import expand_draws
from trainmod.passes.simplify import simplify
from trainmod.passes.tile_batches import tile_batches


class Classifier(nn.Sequential):
    def forward(self, x):
        logits = super().forward(x)
        return nn.functional.cross_entropy(logits, torch.arange(len(x)) % 3), logits.detach()


class Contrastive(nn.Sequential):
    def forward(self, x):
        z = super().forward(x)
        return (z @ z.T).logsumexp(1).mean() + (z.roll(1, 0) * z).sum()


def layers(*between, width=3):
    first = nn.Conv2d(2, 4, 3, padding=1, bias=False), *between, nn.ReLU(), nn.MaxPool2d(2)
    return *first, nn.Conv2d(4, 4, 3, padding=1), nn.Flatten(), nn.Linear(64, width)


# Each with the number of convolutions that it has once tiled.
MODELS = {
    "plain": (lambda: Classifier(*layers()), 8),
    "batch norm": (lambda: Classifier(*layers(nn.BatchNorm2d(4))), 8),
    "batch norms": (lambda: Stack(*layers(nn.BatchNorm2d(4))[:5], nn.BatchNorm2d(4)), 2),
    "dropout": (lambda: Classifier(*layers(nn.Dropout(0.5), nn.GroupNorm(2, 4))), 8),
    "a loss across the batch": (lambda: Contrastive(*layers(width=14)), 8),
    "a heavy layer": (lambda: Stack(*layers()[:3], nn.Conv2d(4, 64, 4)), 5),
    "patches": (lambda: Stack(nn.Conv2d(2, 16, 2, 2)), 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_tiles_give_the_same_results(name):
    build, convolutions = MODELS[name]
    x = torch.randn(14, 2, 8, 8)
    traced = TorchFrontEnd(build(), example_inputs=(x,)).trace()
    whole = simplify(expand_draws(traced.methods["forward"].graphs.training))
    tiled = tile_batches(whole, 800)
    assert sum(value.op is prims.CONV for value in tiled) == convolutions
    (ready,) = passes.optimise([tiled], passes.Target(channels_last=False, has_budget=True))
    feeds = {"x": x.numpy(), **traced.state}
    for ours, expected in zip(*(evaluate(g.results, feeds) for g in (ready, whole)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * max(1, np.abs(expected).max()))


def test_a_tile_goes_through_both_passes_before_the_next():
    traced = TorchFrontEnd(
        Classifier(*layers()), example_inputs=(torch.randn(14, 2, 8, 8),)
    ).trace()
    tiled = tile_batches(simplify(traced.methods["forward"].graphs.training), 800)
    pools = [x.op for x in tiled if x.op in (prims.MAX_POOL, prims.MAX_POOL_GRADIENT)]
    assert pools == [prims.MAX_POOL, prims.MAX_POOL_GRADIENT] * 4


@pytest.mark.thorough
@pytest.mark.once_a_lowering
def test_a_large_batch_agrees_with_pytorch(backend, tmp_path):
    model = Classifier(
        nn.Conv2d(1, 32, 3), nn.Tanh(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(512, 3)
    )
    agreement.assert_exports(model, (torch.randn(67, 1, 34, 34),), tmp_path, backend)
