"""Operators that are composed from many primitives, where that is easiest to get wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import batchnorm, transformer

import trainmod
from tests.exporter.agreement import assert_exports, export


class Expression(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight)

    def forward(self, *inputs):
        results = self.function(self.weight.clone(), *inputs)
        ramps = (torch.linspace(1, 2, y.numel()).view(y.shape) for y in results)
        terms = ((y * ramp).sum() for y, ramp in zip(results, ramps, strict=True))
        return sum(terms), *results


def ties(w, index):
    return [
        *w.sort(dim=1, stable=True),
        *w.sort(dim=1, descending=True, stable=True),
        *w.median(1),
        *w.cummax(1),
        w.cumprod(1)[:, :5],
        w[:, :4].prod(1),
        w[:, :3].scatter_reduce(1, index, w, "amax", include_self=False),
        F.adaptive_max_pool2d(w[None], (2, 7)),
        F.embedding_bag(index[:, :4], w, mode="max"),
    ]


def masks(w, mask):
    filled, replaced = w.clone(), w.clone()
    filled[mask[:, 0]] = w[0] * 2
    replaced[mask] = 0.5
    fixed = torch.ones(4, 6).tril().bool()
    return [filled, replaced, w.masked_scatter(mask, w * w), w[fixed], w.masked_select(~fixed)]


def positions(w, index):
    written = w.clone()
    written[index] = w[:2].sin()
    return [written, w.index_fill(1, index.abs(), w[0, 0]), w.take(index), w.T.diagonal(-1)]


def complex_numbers(w, audio):
    turn = torch.polar(torch.ones(4, 3), torch.arange(12.0).view(4, 3))
    rotated = torch.view_as_real(torch.view_as_complex(w.view(4, 3, 2)) * turn)
    spectrum = torch.stft(audio * w.flatten(), 8, window=torch.hann_window(8), return_complex=True)
    return [rotated, spectrum.abs(), torch.fft.irfft(torch.fft.rfft(w) * turn[:, 0].conj())]


def matrices(w, target):
    square = w[:, :4]
    factor = torch.linalg.cholesky(w @ w.T + torch.eye(4))
    gaussian = torch.distributions.MultivariateNormal(w[:, 5], scale_tril=factor)
    return [
        gaussian.log_prob(target),
        torch.linalg.slogdet(square)[1],
        torch.linalg.solve(square, target),
        torch.linalg.matrix_exp(square - square.T),
    ]


CASES = {
    ties: lambda: (torch.randint(-1, 2, (3, 40)).float(), torch.randint(3, (3, 40))),
    masks: lambda: (torch.randn(4, 6), torch.arange(24).view(4, 6) % 5 < 2),
    positions: lambda: (torch.randn(4, 6), torch.tensor([-1, 2])),
    complex_numbers: lambda: (torch.randn(4, 6), torch.randn(24)),
    matrices: lambda: (torch.randn(4, 6), torch.randn(4)),
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_outputs_and_gradients_are_pytorchs(function, backend, tmp_path):
    torch.manual_seed(0)
    weight, given = CASES[function]()
    assert_exports(Expression(function, weight), (given,), tmp_path, backend)


SPECIAL = [
    (torch.erfc, torch.linspace(-5, 9, 200)),
    (torch.erfinv, torch.linspace(-7, 7, 200).tanh()),
    (torch.special.ndtri, torch.logspace(-30, -0.01, 200)),
    (torch.special.log_ndtr, torch.linspace(-30, 4, 200)),
    (torch.i0, torch.linspace(-30, 30, 200)),
    (torch.lgamma, torch.logspace(-6, 6, 200)),
    (torch.lgamma, torch.linspace(-9.9, 0.9, 200)),
    (torch.digamma, torch.linspace(-9.9, 30, 200)),
    (lambda x: x % 0.375, torch.linspace(-1e5, 1e5, 200)),
]


def test_special_functions_hold_entry_by_entry_over_their_range(backend, tmp_path):
    def functions(w):
        return [function(row) for (function, _), row in zip(SPECIAL, w, strict=True)]

    model = Expression(functions, torch.stack([points for _, points in SPECIAL]))
    with trainmod.load(export(model, (), tmp_path, backend, verify=False)) as module:
        outputs = module.execute_forward_backward("forward", ())
        gradient = module.named_gradients()["weight"]
    loss, *expected = model.double()()
    loss.backward()
    for ours, exact in zip(outputs[1:], expected, strict=True):
        np.testing.assert_allclose(ours, exact.detach(), rtol=2e-5, atol=3e-6)
    np.testing.assert_allclose(gradient, model.weight.grad, rtol=3e-4, atol=1e-5)


INDEXED = {
    "take": lambda w, i: w[0].take(i),
    "index_fill": lambda w, i: w.index_fill(0, i, 1.0),
    "scatter_reduce": lambda w, i: w[0].scatter_reduce(0, i, w[1, :2], "amin"),
    "embedding_bag": lambda w, i: F.embedding_bag(i[None], w),
    "offsets": lambda w, i: F.embedding_bag(torch.arange(3), w, i),
    "max_unpool": lambda w, i: F.max_unpool1d(w[None, :1, :2], i[None, None], 2),
    "ctc_labels": lambda w, i: F.ctc_loss(w[:2, None], i[None, 1:], [2], [1]),
    "ctc_lengths": lambda w, i: F.ctc_loss(w[:2, None], i[None, :1] + 1, i[1:], i[:1] + 1),
}


def test_an_index_out_of_range_fails_the_step_and_harms_nothing(backend, tmp_path):
    def everything(w, indices):
        return [function(w, i) for function, i in zip(INDEXED.values(), indices, strict=True)]

    good = torch.tensor([[0, 1]] * len(INDEXED))
    model = Expression(everything, torch.randn(4, 4))
    with trainmod.load(export(model, (good,), tmp_path, backend, verify=False)) as module:
        before = module.execute_forward_backward("forward", (good,))[0]
        for row in range(len(INDEXED)):
            for value in (4, -5, 1 << 40):
                bad = good.clone()
                bad[row, 1] = value
                with pytest.raises(trainmod.TrainmodError):
                    module.execute_forward_backward("forward", (bad,))
        assert module.execute_forward_backward("forward", (good,))[0] == before


def test_a_mixture_of_experts_routes_each_batch_afresh(backend, tmp_path):
    def experts(w, rows, choices):
        chosen, order = choices.sort(stable=True)
        ends = torch.histc(chosen.float(), 3, 0, 2).cumsum(0, dtype=torch.int32)
        return [F.grouped_mm(rows[order] * w[0, 0], w, offs=ends)]

    model, rows = Expression(experts, torch.randn(3, 4, 4)), torch.randn(4, 4)
    path = export(model, (rows, torch.tensor([0, 1, 2, 1])), tmp_path, backend)
    batch = rows, torch.tensor([2, 0, 2, 2])
    model(*batch)[0].backward()
    with trainmod.load(path) as module:
        module.execute_forward_backward("forward", batch)
        np.testing.assert_allclose(module.named_gradients()["weight"], model.weight.grad, atol=1e-4)


def test_an_output_may_be_empty(backend, tmp_path):
    model = Expression(lambda w: [w[:0].cos(), w.sin()], torch.randn(2, 3))
    with trainmod.load(export(model, (), tmp_path, backend)) as module:
        assert module.execute_forward_backward("forward", ())[1].shape == (0, 3)


def test_an_empty_index_may_have_another_rank(tmp_path):
    index = torch.zeros(2, 0, dtype=torch.int64)
    model = Expression(lambda w: [w.gather(0, index), w.sin()], torch.randn(5))
    with trainmod.load(export(model, (), tmp_path)) as module:
        assert module.execute_forward_backward("forward", ())[1].shape == (2, 0)


def test_a_complex_output_is_refused(tmp_path):
    class Spectrum(nn.Linear):
        def forward(self, x):
            spectrum = torch.fft.rfft(super().forward(x))
            return spectrum.abs().sum(), spectrum

    with pytest.raises(trainmod.ExportError, match="'output_1' is complex"):
        export(Spectrum(4, 4), (torch.randn(4),), tmp_path)


def test_an_export_leaves_torch_as_it_found_it(tmp_path):
    def patched():
        return (
            batchnorm._BatchNorm.forward,
            transformer._detect_is_causal_mask,
            torch.distributions.Distribution._validate_args,
            dict(torch.ops.aten.index_put_.default.py_kernels),
            dict(torch.ops.aten.upsample_nearest2d.vec.py_kernels),
        )

    before = patched()
    with pytest.raises(trainmod.ExportError, match="nothing to train"):
        export(Expression(lambda w: [w.detach()], torch.ones(2)), (), tmp_path)
    assert patched() == before
