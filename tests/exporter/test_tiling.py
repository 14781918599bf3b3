"""Tiled graphs agree with eager PyTorch, and their largest value is within the limit."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.exporter import agreement, tiled
from tests.exporter.same_draws import SameDraws

pytestmark = pytest.mark.once_a_lowering

ROWS, LENGTH = torch.export.Dim("rows", max=3), torch.export.Dim("length", min=2, max=48)
DYNAMIC = [{0: ROWS, 1: LENGTH}] * 2


def cases(names, quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.thorough) for x in names]


def check(model, batches, folder, backend, limit, within=None, **options):
    """Export on the first batch, and compare a step and an evaluation on each."""
    with tiled.load_tiled(model, batches[0], folder, backend, limit, **options) as loaded:
        module, before, after = loaded
        assert after <= (within or limit) < before / 2
        for step, batch in enumerate(batches):
            with SameDraws(seed=3, step=step):
                outputs, gradients = agreement.autograd(model.train(), batch, torch.float64)
            found = module.execute_forward_backward("forward", batch)
            for ours, theirs in zip(found, outputs, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
            floor = 1e-5 * max(np.abs(np.nan_to_num(x)).max() for x in gradients.values())
            for name, ours in module.named_gradients().items():
                np.testing.assert_allclose(ours, gradients[name], 1e-3, floor, err_msg=name)
            loss = agreement.call(model.eval(), batch)[0].item()
            np.testing.assert_allclose(module.evaluate("forward", batch)[0], loss, rtol=1e-4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", cases(tiled.ATTENTIONS, quick=["rows that see nothing"]))
def test_attention_is_never_held_whole(name, backend, tmp_path):
    model = tiled.Attention(tiled.ATTENTIONS[name])
    check(model, [tiled.attention_batch()], tmp_path, backend, limit=12_000)


@pytest.mark.parametrize("name", cases(["causal", "rows that see nothing", "multihead"], quick=[]))
def test_attention_is_tiled_at_every_dynamic_size(name, backend, tmp_path):
    model = tiled.Attention(tiled.ATTENTIONS[name])
    batches = [tiled.attention_batch(*sizes) for sizes in [(2, 45), (3, 48), (1, 2), (2, 17)]]
    check(model, batches, tmp_path, backend, limit=22_000, dynamic_shapes=DYNAMIC)


@pytest.mark.parametrize(
    ("rows", "length"), [(2, 131), pytest.param(1, 256, marks=pytest.mark.thorough)]
)
def test_dropout_draws_the_same_masks_in_tiles(rows, length, backend, tmp_path):
    batches = [tiled.attention_batch(rows, length) for _ in range(2)]
    check(tiled.Attention(tiled.with_dropout), batches, tmp_path, backend, 90_000, within=100_000)


@pytest.mark.thorough
def test_dropout_draws_the_same_masks_at_every_dynamic_size(backend, tmp_path):
    batches = [tiled.attention_batch(*sizes) for sizes in [(2, 131), (1, 2), (3, 40)]]
    shapes = [{0: ROWS, 1: torch.export.Dim("length", min=2, max=140)}] * 2
    model = tiled.Attention(tiled.with_dropout)
    check(model, batches, tmp_path, backend, 200_000, within=220_000, dynamic_shapes=shapes)


@pytest.mark.parametrize("name", cases(tiled.LOSSES, quick=["shifted", "banned classes"]))
def test_logits_are_never_held_whole(name, backend, tmp_path):
    check(tiled.Head(tiled.LOSSES[name]), [tiled.head_batch()], tmp_path, backend, limit=6_000)


@pytest.mark.parametrize("kind", cases(["trained", "tied", "adapted"], quick=["adapted"]))
def test_a_head_that_learns_is_tiled(kind, backend, tmp_path):
    model = tiled.Head(tiled.cross_entropy, kind)
    check(model, [tiled.head_batch()], tmp_path, backend, limit=6_000)


@pytest.mark.parametrize("kind", cases(["frozen", "tied"], quick=[]))
def test_a_head_is_tiled_at_every_dynamic_size(kind, backend, tmp_path):
    model = tiled.Head(tiled.LOSSES["shifted"], kind)
    batches = [tiled.head_batch(*sizes) for sizes in [(2, 20), (3, 48), (2, 2)]]
    check(model, batches, tmp_path, backend, limit=30_000, dynamic_shapes=DYNAMIC)


STACKS = {
    "wide layer": lambda: (
        tiled.Stack(nn.Linear(4, 200), nn.GELU(), nn.Dropout(0.2), nn.Linear(200, 3)),
        torch.randn(3, 30, 4),
    ),
    "convolutions": lambda: (
        tiled.Stack(
            nn.Conv2d(1, 6, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(6, 4, 3),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(36, 2),
        ),
        torch.randn(13, 1, 8, 8),
    ),
}


@pytest.mark.parametrize("name", cases(STACKS, quick=[]))
def test_other_large_values_are_tiled(name, backend, tmp_path):
    model, x = STACKS[name]()
    check(model, [(x,)], tmp_path, backend, limit=25_000, within=26_000)


@pytest.mark.thorough
def test_batch_statistics_are_those_of_the_whole_batch(backend, tmp_path):
    layers = nn.Linear(3, 90), nn.BatchNorm1d(7), nn.Tanh(), nn.LayerNorm(90), nn.Linear(90, 2)
    model, x = tiled.Stack(*layers), torch.randn(16, 7, 3)
    with tiled.load_tiled(model, (x,), tmp_path, backend, 9_000) as (module, before, after):
        assert after < before / 2
        assert not agreement.wrong_gradients(module, model, (x,))


@pytest.mark.thorough
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_gives_a_nan_loss(bad, backend, tmp_path):
    model, batch = tiled.Head(tiled.cross_entropy, "trained"), tiled.head_batch()
    model.head.bias.data[150] = bad
    assert model(*batch).isnan()
    with tiled.load_tiled(model, batch, tmp_path, backend, 6_000) as (module, _, _):
        assert np.isnan(module.execute_forward_backward("forward", batch)[0])


@pytest.mark.thorough
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_quantised_head_gives_the_same_step_in_slices(quantize, backend, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.body = nn.Embedding(2500, 32).requires_grad_(False), nn.Linear(32, 32)

        def forward(self, ids):
            return tiled.cross_entropy(self.body(self.table(ids)) @ self.table.weight.T, ids)

    model, batch, steps = Model(), (torch.randint(2500, (2, 10)),), []
    for limit in (200_000, 90_000):
        with tiled.load_tiled(model, batch, tmp_path, backend, limit, quantize=quantize) as loaded:
            module, _, largest = loaded
            assert limit / 2 < largest <= limit
            (loss,) = module.execute_forward_backward("forward", batch)
            steps.append(np.append(module.named_gradients()["body.weight"], loss))
    np.testing.assert_allclose(*steps, rtol=1e-4, atol=1e-4)


@pytest.mark.thorough
def test_a_sliced_head_is_stored_once(backend, tmp_path):
    model = tiled.Stack(nn.Linear(2, 256), nn.Linear(256, 1000).requires_grad_(False))
    model.append(nn.LogSoftmax(-1))
    with tiled.load_tiled(model, (torch.randn(200, 2),), tmp_path, backend, 250_000) as loaded:
        assert loaded[2] <= 250_000
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert size < 1.3 * model[1].weight.nbytes
