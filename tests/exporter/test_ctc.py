"""The CTC loss, which is a loop over time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import autograd, export, wrong_gradients


class Recogniser(nn.Module):
    def __init__(self, loss=F.ctc_loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.loss = nn.Linear(3, 6), loss

    def forward(self, x, labels, frames, counts):
        return self.loss(self.linear(x).log_softmax(2), labels, frames, counts)


def batch(frames, counts, time=None, width=None):
    labels = torch.randint(1, 5, (len(counts), width or max(counts)))
    labels[0, 1:2] = labels[0, 0]  # a repeated label needs a blank between
    x = torch.randn(time or max(frames), len(frames), 3)
    return x, labels, torch.tensor(frames), torch.tensor(counts)


def every_option(x, labels, frames, counts):
    safe = {"zero_infinity": True}
    joined = torch.cat([labels[0, :3], labels[2, :1], labels[3, :2]])
    losses = [
        F.ctc_loss(x, labels, frames, counts, reduction="none", **safe).square(),
        F.ctc_loss(x, labels, frames, counts, blank=5, reduction="sum", **safe),
        F.ctc_loss(x * 1.5, labels.int(), frames.int(), counts.int(), **safe),
        F.ctc_loss(x, joined, (7, 2, 1, 6), (3, 0, 1, 2)),
        F.ctc_loss(x, labels[:, :0], frames, counts * 0),
        F.ctc_loss(x[:, 0], labels[0], frames[0], counts[0], **safe),
        F.ctc_loss(x[:1], labels, (1, 1, 1, 1), (1, 0, 1, 0)),
    ]
    return sum(loss.sum() for loss in losses), *losses


@pytest.mark.thorough
def test_every_option_with_lengths_at_their_edges(backend, tmp_path):
    model, first = Recogniser(every_option), batch([7, 5, 6, 3], [3, 2, 1, 1])
    with trainmod.load(export(model, first, tmp_path, backend, verify=False)) as module:
        assert not wrong_gradients(module, model, first)
        # Just enough frames, no labels, no frames, and too few frames.
        assert not wrong_gradients(module, model, batch([4, 7, 0, 2], [3, 0, 0, 3]))
        assert not wrong_gradients(module, model, batch([3, 1, 0, 7], [3, 1, 2, 3]))


@pytest.mark.thorough
def test_sizes_may_be_dynamic_and_need_a_bound_only_on_executorch(backend, tmp_path):
    bounds = (5000, 4, 64) if backend == "executorch" else (None,) * 3
    time, rows, width = (Dim(name, max=most) for name, most in zip("tbw", bounds, strict=True))
    shapes = ({0: time, 1: rows}, {0: rows, 1: width}, {0: rows}, {0: rows})
    model, first = Recogniser(), batch([9, 8, 6], [4, 2, 3])
    path = export(model, first, tmp_path, backend, dynamic_shapes=shapes, verify=False)
    with trainmod.load(path, threads=1) as module:
        for inputs in (batch([600, 450], [60, 9]), batch([1], [1]), first):
            assert not wrong_gradients(module, model, inputs)
        loss = module.evaluate("forward", first)[0]
        np.testing.assert_allclose(loss, model(*first).item(), rtol=1e-5)


@pytest.mark.thorough
def test_frames_past_the_end_are_ignored_and_an_impossible_loss_is_infinite(backend, tmp_path):
    class Direct(nn.Module):
        def __init__(self, x):
            super().__init__()
            self.x = nn.Parameter(x)

        def forward(self, labels, frames, counts):
            losses = F.ctc_loss(self.x, labels, frames, counts, reduction="none")
            return losses.sum(), losses

    x = torch.randn(8, 3, 6).log_softmax(2)
    x[5:, 0], x[6:, 1] = torch.nan, torch.inf
    model, (_, *inputs) = Direct(x), batch([5, 6, 2], [3, 2, 3])
    (_, losses), gradients = autograd(model, inputs, torch.float64)
    with trainmod.load(export(model, tuple(inputs), tmp_path, backend, verify=False)) as module:
        np.testing.assert_allclose(
            module.execute_forward_backward("forward", inputs)[1], losses, 1e-5
        )
        np.testing.assert_allclose(module.named_gradients()["x"], gradients["x"], atol=1e-5)


@pytest.mark.thorough
def test_the_file_does_not_grow_with_the_frames(backend, tmp_path):
    sizes = []
    for time in (100, 3000):
        path = export(Recogniser(), batch([time, 50], [5, 3]), tmp_path, backend, verify=False)
        sizes.append(sum(x.stat().st_size for x in (path, *path.glob("*")) if x.is_file()))
    assert sizes[1] < 1.1 * sizes[0]
