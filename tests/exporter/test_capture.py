"""Python code as people write it: custom gradients, in-place writes, containers, shared weights."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import assert_exports, assert_right, export, wrong_gradients


class Around(nn.Module):
    """`function` between two layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(4, 6), function, nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.function(self.first(x))).square().mean()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient * (ctx.saved_tensors[0].abs() < 1)


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def writes_through_views(x):
    y = x.clone()
    row, corner = y[1], y.t()[::2, 1:]
    y[:, :2] *= 3
    corner.add_(1)
    y[0] = row * 2
    y.diagonal().zero_()
    y[y > 2] = 0.5
    return y + row


def fills_a_new_tensor(x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    for i in range(3):
        y[:, i] = x[:, i] * x[:, i + 3]
    return y.unsqueeze_(0).squeeze_(0).relu_()


def hooks_its_gradient(x):
    x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return x


FUNCTIONS = {
    "custom backward": Reversal.apply,
    "custom operator": lambda x: cube(x),
    "views": writes_through_views,
    "new tensor": fills_a_new_tensor,
    "gradient hook": hooks_its_gradient,
    "constant read": lambda x: x * torch.arange(4).sum().item() if torch.ones(2).all() else x,
    "root of a relu": lambda x: x.relu().sqrt(),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    "spectral norm": nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_pytorchs(name, backend, tmp_path):
    assert_exports(Around(FUNCTIONS[name]), (torch.randn(5, 4),), tmp_path, backend)


def test_a_loss_may_hold_a_derivative(backend, tmp_path):
    class Physics(Around):
        def forward(self, x):
            x = x.requires_grad_()
            (slope,) = torch.autograd.grad(super().forward(x), x, create_graph=True)
            return slope.square().sum()

    assert_exports(Physics(torch.tanh), (torch.randn(5, 4),), tmp_path, backend)


Pair = collections.namedtuple("Pair", "loss doubled")


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda loss, x: loss, ["loss"]),
        (lambda loss, x: (loss, None, [x, (x, "text")]), ["loss", "output_1", "output_2"]),
        (lambda loss, x: Pair(loss, x), ["loss", "doubled"]),
        (lambda loss, x: {"a": (x, x), "loss": loss}, ["loss", "a_0", "a_1"]),
    ],
)
def test_results_are_flattened_and_named(pack, names, backend, tmp_path):
    class Packing(Around):
        def forward(self, x):
            return pack(super().forward(x), x * 2)

    x = torch.randn(5, 4)
    with trainmod.load(export(Packing(torch.tanh), (x,), tmp_path, backend)) as module:
        assert [spec.name for spec in module.signature().outputs] == names
        for output in module.execute_forward_backward("forward", (x,))[1:]:
            np.testing.assert_array_equal(output, x * 2)


def test_nested_inputs_are_flattened_and_other_arguments_are_fixed(tmp_path):
    class Nested(Around):
        def forward(self, x, state, extras, scale):
            return super().forward(x + state[0] * state[1] + extras["shift"]) * scale

    x = torch.randn(5, 4)
    model, example = Nested(torch.tanh), (x, (x, x), {"shift": x, "nothing": None}, 3.0)
    with trainmod.load(export(model, example, tmp_path)) as module:
        names = [spec.name for spec in module.signature().inputs]
        assert names == ["x", "state_0", "state_1", "extras_shift"]
        (loss,) = module.execute_forward_backward("forward", (x, x + 1, x + 2, x + 3))
        expected = model(x, (x + 1, x + 2), {"shift": x + 3}, 3.0).item()
        np.testing.assert_allclose(loss, expected, rtol=1e-5)


def test_a_buffer_may_be_replaced_instead_of_written_to(backend, tmp_path):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))

        def forward(self, x):
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
            return x - self.mean

    model, x = Around(Average()), torch.randn(5, 4)
    with trainmod.load(export(model, (x,), tmp_path, backend)) as module:
        for _ in range(3):
            (loss,) = module.execute_forward_backward("forward", (x,))
            np.testing.assert_allclose(loss, model(x).item(), rtol=1e-5)
        mean = module.named_buffers()["function.mean"]
        np.testing.assert_allclose(mean, model.function.mean, rtol=1e-5)


def test_the_model_and_the_random_state_are_left_as_they_were(backend, tmp_path):
    class Forgetful(Around):
        def forward(self, x):
            self.seen.append(x)
            self.last_input = x
            return super().forward(x)

    model = Forgetful(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.BatchNorm1d(6).eval()))
    model.seen, x = [], torch.randn(5, 4)
    before, weights = copy.deepcopy(model), list(model.parameters())
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    with torch.no_grad():
        export(model, (x,), tmp_path, backend, capture=("first",))
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    np.testing.assert_array_equal(np.random.get_state()[1], states[2])
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), weights, strict=True))
    assert not model.seen
    assert not hasattr(model, "last_input")
    assert not model.first._forward_hooks


def size_of(path):
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


class Frozen(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("weight", torch.randint(-100, 100, (2000, 6 * 50)).to(dtype))
        self.register_buffer("scale", torch.rand(2000, 1) / 1000)

    def forward(self, x):
        weight = self.weight.to(x.dtype) * self.scale
        return (F.linear(x.repeat(1, 50), weight).tanh() @ weight)[:, :6]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_frozen_weight_is_stored_once_and_in_its_own_type(dtype, backend, tmp_path):
    model, x = Around(Frozen(dtype)), torch.randn(5, 4)
    path = export(model, (x,), tmp_path, backend)
    assert size_of(path) < 1.15 * model.function.weight.nbytes
    with trainmod.load(path) as module:
        assert_right(module, model, lambda: (torch.randn(5, 4),))


def test_fake_quantisation_passes_gradients_straight_through(backend, tmp_path):
    def quantised(x):
        scales, zeros = (
            torch.full((6,), 0.1, dtype=torch.float32),
            torch.zeros(6, dtype=torch.int32),
        )
        by_channel = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -4, 3)
        return by_channel + torch.fake_quantize_per_tensor_affine(x, 0.25, 1, 0, 3)

    model, x = Around(quantised), torch.randn(5, 4)
    with trainmod.load(export(model, (x,), tmp_path, backend)) as module:
        module.execute_forward_backward("forward", (x,))
        model(x).backward()
        gradient = module.named_gradients()["first.weight"]
        np.testing.assert_allclose(gradient, model.first.weight.grad, atol=1e-6)


def test_a_half_precision_models_own_casts_are_widened(tmp_path):
    model = Around(lambda x: x.float().tanh().to(torch.bfloat16)).bfloat16()
    assert export(model, (torch.randn(5, 4).bfloat16(),), tmp_path).exists()


def test_weights_packed_in_half_bytes_are_unpacked_by_the_graph(backend, tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("packed", torch.randint(256, (6, 3), dtype=torch.uint8))

        def forward(self, x):
            halves = torch.stack([self.packed >> 4, self.packed & 15], -1)
            return x @ (halves.flatten(1).to(x.dtype) - 8)

    assert_exports(Around(Packed()), (torch.randn(5, 4),), tmp_path, backend)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 3, stride=2, padding=1)
        self.rnn = nn.LSTM(4, 3, batch_first=True, bidirectional=True)

    def forward(self, x):
        steps, (h, _) = self.rnn(self.conv(x).transpose(1, 2))
        return steps.sum() / x.shape[2] ** 0.5 + h.square().mean() + x[:, :, 1].mean()


def test_convolutions_and_recurrent_layers_take_any_length(backend, tmp_path):
    model, shapes = Sequence(), [{0: Dim("rows", max=20), 2: Dim("time", max=9)}]
    path = export(model, (torch.randn(1, 3, 6),), tmp_path, backend, dynamic_shapes=shapes)
    with trainmod.load(path) as module:
        for rows, time in ((20, 9), (1, 2), (3, 5)):
            assert not wrong_gradients(module, model, (torch.randn(rows, 3, time),))
        with pytest.raises(trainmod.InputError, match="time"):
            module.execute_forward_backward("forward", (torch.randn(2, 3, 1),))


def test_a_branch_on_a_size_limits_the_batches_that_are_taken(backend, tmp_path):
    model = Around(lambda x: x * len(x) if len(x) > 3 else x)
    shapes = [{0: Dim("rows", max=9)}]
    path = export(model, (torch.randn(5, 4),), tmp_path, backend, dynamic_shapes=shapes)
    with trainmod.load(path) as module:
        assert not wrong_gradients(module, model, (torch.randn(9, 4),))
        with pytest.raises(trainmod.InputError, match="rows"):
            module.execute_forward_backward("forward", (torch.randn(3, 4),))


@pytest.mark.parametrize("shapes", [[{0: Dim.AUTO, 1: Dim.AUTO}] * 2, [[Dim.DYNAMIC, None]] * 2])
def test_automatic_dimensions_are_tied_as_the_code_ties_them(shapes, backend, tmp_path):
    class Difference(Around):
        def forward(self, x, y):
            return super().forward(x - y)

    model, example = Difference(torch.tanh), (torch.randn(5, 4), torch.randn(5, 4))
    with trainmod.load(export(model, example, tmp_path, backend, dynamic_shapes=shapes)) as module:
        assert [spec.shape for spec in module.signature().inputs] == [(None, 4)] * 2
        assert not wrong_gradients(module, model, (torch.randn(2, 4), torch.randn(2, 4)))
        with pytest.raises(trainmod.InputError):
            module.execute_forward_backward("forward", (torch.randn(2, 4), torch.randn(3, 4)))


def test_dropout_masks_are_independent_coin_flips(backend, tmp_path):
    class Masks(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, x):
            a, b = (F.dropout(x * self.weight, 0.1) for _ in range(2))
            return (a + b).mean(), a, b

    x = torch.ones(512, 256)
    with trainmod.load(export(Masks(), (x,), tmp_path, backend), seed=1) as module:
        masks = [
            m == 0 for _ in range(2) for m in module.execute_forward_backward("forward", (x,))[1:]
        ]
    first = masks[0]
    error = 5 * np.sqrt(0.1 * 0.9 / first.size)
    assert all(abs(mask.mean() - 0.1) < error for mask in masks)
    for other in (*masks[1:], np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs((first & other).mean() - 0.01) < error / 3
    for axis, size in enumerate(first.shape):
        assert 0.7 < first.sum(axis).var() / (size * 0.1 * 0.9) < 1.3
