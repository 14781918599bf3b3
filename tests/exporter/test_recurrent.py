"""Recurrent layers as loops: right at every length, and no larger for a longer one."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import trainmod
from tests.exporter.agreement import export, wrong_gradients
from tests.exporter.graphs import Case
from trainmod.ir import ops


class Layers(nn.Module):
    """Every step of each layer is in the loss, as are its last state and its input's gradient."""

    def __init__(self, *layers):
        super().__init__()
        self.first, self.layers = nn.Linear(3, 3), nn.ModuleList(layers)

    def forward(self, x):
        x, loss = self.first(x), 0
        for layer in self.layers:
            steps, last = layer(x.transpose(0, 1) if layer.batch_first else x)
            last = last if isinstance(last, tuple) else (last,)
            loss = loss + sum((y + 1).sin().mean() for y in (steps, *last))
        return loss, steps


def every_kind():
    return Layers(
        nn.LSTM(3, 8, bidirectional=True),
        nn.LSTM(3, 5, 2, bias=False, proj_size=2),
        nn.GRU(3, 4, bidirectional=True, batch_first=True),
        nn.RNN(3, 6, nonlinearity="relu"),
        nn.RNN(3, 2, bias=False),
    )


def assert_right(model, path, *batches):
    with trainmod.load(path, threads=1) as module:
        for batch in batches:
            assert not wrong_gradients(module, model, batch)


@pytest.fixture
def short_blocks(monkeypatch):
    """Blocks of four steps, so that a short sequence has several."""
    monkeypatch.setattr("trainmod.passes.block_loops._block_length", lambda *_: 4)


@pytest.mark.thorough
@pytest.mark.once_a_lowering
@pytest.mark.parametrize("rows", [5, 16], ids=["examples in rows", "examples in columns"])
def test_every_kind_of_layer_in_blocks_and_a_rest(rows, backend, tmp_path, short_blocks):
    model, batch = every_kind(), (torch.randn(13, rows, 3),)
    assert_right(model, export(model, batch, tmp_path, backend, verify=False), batch)


@pytest.mark.thorough
@pytest.mark.once_a_lowering
def test_a_dynamic_length_needs_a_bound_only_where_every_size_does(backend, tmp_path, short_blocks):
    model = Layers(nn.LSTM(3, 8))
    time = Dim("time", max=5000) if backend == "executorch" else Dim("time")
    options = {"dynamic_shapes": ({0: time, 1: Dim("rows", max=9)},), "verify": False}
    path = export(model, (torch.randn(11, 7, 3),), tmp_path, backend, **options)
    sizes = [(1, 1), (4, 2), (5, 9), (8, 3), (41, 2)]
    assert_right(model, path, *((torch.randn(steps, rows, 3),) for steps, rows in sizes))


@pytest.mark.thorough
@pytest.mark.once_a_lowering
def test_a_file_does_not_grow_with_the_length(backend, tmp_path):
    model, sizes = Layers(nn.LSTM(3, 16)), []
    for steps in (600, 6000):
        batch = (torch.randn(steps, 32, 3),)
        sizes.append(export(model, batch, tmp_path, backend, verify=False).stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]


def test_a_gate_is_near_the_sigmoid_and_keeps_nan(backend, tmp_path):
    case, special = Case(backend), [np.nan, np.inf, -np.inf, 1e30, -1e30]
    x = case.given(np.array([*special, *np.linspace(-30, 30, 2001), *special], np.float32))
    case.check({"gate": ops.gate(x)}, tmp_path, rtol=0, atol=3e-7)


class Ends(nn.Module):
    """A loss on one step of the output."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.layers = nn.ModuleList([nn.LSTM(3, 4), nn.GRU(3, 4, bidirectional=True)])

    def forward(self, x):
        return sum(layer(x)[0][self.step].sin().sum() for layer in self.layers)


@pytest.mark.thorough
@pytest.mark.parametrize("step", [0, 2, -1])
def test_a_loss_on_one_step(step, tmp_path):
    model, batch, shapes = Ends(step), (torch.randn(6, 2, 3),), ({0: Dim("time", min=3, max=9)},)
    path = export(model, batch, tmp_path, dynamic_shapes=shapes, verify=False)
    assert_right(model, path, batch, (torch.randn(3, 2, 3),))


class Penalised(nn.Module):
    """A gradient penalty, which differentiates the layer's backward pass."""

    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(3, 3)

    def forward(self, x):
        x = x.detach().requires_grad_()
        score = self.layer(self.layer(x)[0])[1].sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + slope.square().sum()


@pytest.mark.thorough
def test_a_gradient_penalty(tmp_path):
    model, batch = Penalised(), (torch.randn(5, 2, 3),)
    assert_right(model, export(model, batch, tmp_path, verify=False), batch)


class Selected(nn.Module):
    """A layer over the steps and the rows that a mask picks."""

    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(3, 4, bidirectional=True)

    def forward(self, x, steps, rows):
        y, last = self.layer(x[steps][:, rows])
        return y.cumsum(0).sin().sum() + last.square().sum()


@pytest.mark.thorough
def test_a_length_and_a_batch_that_depend_on_values(tmp_path):
    def batch(steps, rows):
        return torch.randn(6, 3, 3), torch.tensor(steps).bool(), torch.tensor(rows).bool()

    model, first = Selected(), batch([1, 0, 1, 1, 0, 1], [1, 0, 1])
    others = batch([1] * 6, [1] * 3), batch([0, 0, 1, 0, 0, 0], [0, 1, 0])
    assert_right(model, export(model, first, tmp_path, verify=False), first, *others)


class Branching(nn.Module):
    """One way gives the layer other inputs, and takes another of its results."""

    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 4)

    def forward(self, x):
        if (x > 0).any():
            y, (h, _) = self.layer(x)
            return (y * h).sum()
        y, (_, c) = self.layer(x * 2)
        return (y * c).sum()


@pytest.mark.thorough
def test_loops_in_both_ways_of_a_branch(tmp_path):
    model, x = Branching(), torch.rand(6, 2, 3)
    assert_right(model, export(model, (x,), tmp_path, verify=False), (x,), (-x,))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 8, bidirectional=True)

    def forward(self, x, lengths):
        y, (h, c) = self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return y.data.sin().sum() + (h * c).sum()


@pytest.mark.thorough
def test_packed_sequences_need_no_bound(tmp_path, short_blocks):
    def batch(*lengths):
        return torch.randn(max(lengths) + 1, len(lengths), 3), torch.tensor(lengths)

    model, shapes = Packed(), ({0: Dim("time")}, None)
    path = export(model, batch(5, 2, 4), tmp_path, dynamic_shapes=shapes, verify=False)
    assert_right(model, path, batch(1, 1, 1), batch(3, 17, 8))


class Fading(nn.Module):
    """Each step passes 0.62 of the cell's gradient back, and no other."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2).requires_grad_(False)
        for weight in self.lstm.parameters():
            weight.zero_()
        self.lstm.bias_hh_l0.fill_(0.5)
        self.first = nn.Parameter(torch.ones(1, 1, 2))

    def forward(self, x):
        return self.lstm(x, (torch.zeros_like(self.first), self.first))[1][1].sum()


@pytest.mark.once_a_lowering
def test_a_fading_gradient_is_kept_until_it_nears_the_denormals(backend, tmp_path):
    shapes = [{0: Dim("length", max=300)}]
    path = export(Fading(), (torch.ones(5, 1, 1),), tmp_path, backend, dynamic_shapes=shapes)
    with trainmod.load(path) as module:
        for length, expected in ((100, torch.tensor(0.5).sigmoid().item() ** 100), (300, 0)):
            module.execute_forward_backward("forward", (torch.ones(length, 1, 1),))
            np.testing.assert_allclose(module.named_gradients()["first"], expected, rtol=1e-3)
