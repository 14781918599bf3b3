"""Models give PyTorch's answers at infinities, NaN, tails, ties and integers of any width."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainmod
from tests.exporter.agreement import export

inf, nan = math.inf, math.nan
ROWS = torch.tensor([0, 1, 2, 2, 1, 0])
FLIP = torch.tensor([[0.0, 1.0], [1.0, 0.0]])


class Table(nn.Module):
    """Each function of `x` and `y`. With `gradients`, each has a weight of zeros added to `x`."""

    def __init__(self, functions, shape, gradients):
        super().__init__()
        self.functions, self.gradients = list(functions.values()), gradients
        self.weights = nn.ParameterList(torch.zeros(shape) for _ in range(len(functions)))

    def forward(self, x, y):
        if not self.gradients:
            return sum(w.sum() for w in self.weights), [f(x, y) for f in self.functions]
        results = [f(x + w, y) for f, w in zip(self.functions, self.weights, strict=True)]
        return sum(result.sum() for result in results), results


def assert_like_pytorch(functions, x, y, backend, folder, gradients=False, atol=1e-35):
    model = Table(functions, x.shape if gradients else (), gradients)
    path = export(model, (torch.ones_like(x), torch.ones_like(y)), folder, backend, verify=False)
    with trainmod.load(path, threads=1) as module:
        ours = module.execute_forward_backward("forward", (x, y))[1:]
        our_gradients = [g.copy() for g in module.named_gradients().values()]
    loss, theirs = model(x, y)
    loss.backward()
    names = [*functions, *(f"gradient of {name}" for name in functions)]
    theirs += [w.grad for w in model.weights]
    wrong = []
    for name, a, b in zip(names, [*ours, *our_gradients], theirs, strict=True):
        b = b.detach().numpy()
        assert (name, a.dtype, a.shape) == (name, b.dtype, b.shape)
        off = ~np.isclose(a, b, 1e-4, atol, equal_nan=True) if b.dtype.kind == "f" else a != b
        if off.any():
            at = np.flatnonzero(off)[:6]
            where = f"{x.flatten()[at]}, {y.flatten()[at]}" if b.shape == x.shape == y.shape else at
            wrong.append(f"{name} at {where}: {a.flat[at]}, not {b.flat[at]}")
    assert not wrong, "\n".join(wrong)


def pairs(values, repeats, dtype=torch.float32):
    return torch.tensor(list(itertools.product(values, values)) * repeats, dtype=dtype).t().clone()


SINGULAR = {
    "sqrt of relu": lambda x, y: x.relu().sqrt(),
    "acos of hardtanh": lambda x, y: F.hardtanh(x).acos(),
    "asin of clamp": lambda x, y: x.clamp(-1, 1).asin(),
    "acosh of relu": lambda x, y: (x.relu() + 1).acosh(),
    "erfinv of hardtanh": lambda x, y: F.hardtanh(x).erfinv().clamp(-9, 9),
    "entropy of relu6": lambda x, y: (F.relu6(x) * F.relu6(x).log()).nan_to_num(),
    "through a product": lambda x, y: (x.relu().view(-1, 2) @ FLIP).square().sum(1).sqrt(),
    "threshold": lambda x, y: F.threshold(x, 0.5, 0.0).pow(0.3),
    "relu by anything": lambda x, y: x.relu() * y,
    "leaky_relu by anything": lambda x, y: F.leaky_relu(x) * y,
    "pool by anything": lambda x, y: F.max_pool1d(x[None], 2) * y[::2],
    "wide pool by anything": lambda x, y: F.max_pool1d(x[None], 16) * y[::16],
    "pool of relu": lambda x, y: F.max_pool2d(x.view(1, 1, 2, -1).relu(), 2).sqrt(),
    "pool of hardtanh": lambda x, y: F.max_pool2d(F.hardtanh(x.view(1, 1, 2, -1)), 2).acos(),
    "embedding": lambda x, y: F.embedding(ROWS, x.view(8, -1)) * y.view(8, -1)[1:7],
    "fixed rows": lambda x, y: x.view(8, -1)[ROWS[:2]] * y.view(8, -1)[1:3],
    "index_add": lambda x, y: torch.zeros(3, len(x) // 8).index_add(
        0, ROWS, (x * y).view(8, -1)[1:7]
    ),
}


@pytest.mark.parametrize("repeats", [1, 160])
def test_a_gradient_that_is_not_finite_goes_only_where_pytorchs_does(backend, repeats, tmp_path):
    x = torch.tensor([-3, -2, 0, 0, 0.5, -1, 1, 0.25, 7, 7, -0.5, 2, 3, 2, -1, -1] * 4 * repeats)
    y = torch.tensor([inf, 1, nan, -inf, 2]).repeat(len(x))[: len(x)]
    y.view(8, -1)[2] = 1
    assert_like_pytorch(SINGULAR, x, y, backend, tmp_path, gradients=True, atol=1e-6)


def finite(x):
    return x.nan_to_num(0, 0, 0)


MAXIMA = {
    "amax": lambda x, y: x.view(-1, 4).amax(1),
    "max": lambda x, y: x.view(-1, 4).max(1).values,
    "min": lambda x, y: x.view(4, -1).min(0).values,
    "max of all": lambda x, y: x.max(),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "relu": lambda x, y: x.relu(),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "abs": lambda x, y: x.abs(),
    "greatest size": lambda x, y: torch.linalg.vector_norm(x.view(-1, 4), inf, 1),
    "logsumexp": lambda x, y: x.view(-1, 4).logsumexp(1),
    "pool": lambda x, y: F.max_pool2d(x.view(1, 1, -1, 2), 2),
    "pool of relu": lambda x, y: F.max_pool2d(x.view(1, 1, -1, 2).relu(), 2),
    "frozen pool": lambda x, y: F.max_pool2d(y.view(1, 1, -1, 2), 2) + finite(x[0]),
    "adaptive pool": lambda x, y: F.adaptive_max_pool1d(y.view(-1, 4), 1) + finite(x[0]),
    "cummax": lambda x, y: x.view(-1, 4).cummax(1).values,
    "sorted": lambda x, y: x.view(-1, 4).sort(stable=True).values[:, 2:],
}


@pytest.mark.parametrize("repeats", [1, 20])
def test_maxima_keep_nan_and_break_ties_as_pytorchs_do(backend, repeats, tmp_path):
    x = torch.tensor(list(itertools.product([nan, -inf, 0.5, inf], repeat=4)) * repeats)
    x = x[::17].flatten() if repeats == 1 else x.flatten()
    assert_like_pytorch(MAXIMA, x, x.roll(5), backend, tmp_path, gradients=True, atol=1e-6)


TAILS = {
    "sigmoid": lambda x, y: x.sigmoid(),
    "log of sigmoid": lambda x, y: x.sigmoid().log(),
    "cross-entropy of sigmoid": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y),
    "with logits": lambda x, y: F.binary_cross_entropy_with_logits(x, 1 - y, reduction="none"),
    "silu": lambda x, y: F.silu(x),
    "mish": lambda x, y: F.mish(x),
    "glu": lambda x, y: F.glu(torch.cat([y, x])),
    "softplus": lambda x, y: F.softplus(x),
    "logsigmoid": lambda x, y: F.logsigmoid(-x),
    "log1p of exp": lambda x, y: x.exp().log1p(),
    "expm1 of exp": lambda x, y: x.exp().expm1(),
    "softmax": lambda x, y: torch.stack([x, y], 1).softmax(1)[:, 0],
}


@pytest.mark.parametrize("count", [15, 700])
def test_tails_and_their_gradients_have_a_small_relative_error(backend, count, tmp_path):
    x = torch.linspace(-75, -2, count)
    assert_like_pytorch(TAILS, x, torch.ones(count), backend, tmp_path, gradients=True)


def test_functions_of_infinities_and_nan(backend, tmp_path):
    of_one = """sign abs sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p trunc frac round
        erf erfc sigmoid tanh atan asinh isinf isfinite nan_to_num square"""
    of_two = "atan2 hypot fmax fmin fmod remainder pow logaddexp xlogy"
    layers = "relu6 elu selu softplus hardsigmoid hardshrink softshrink logsigmoid leaky_relu"
    unary = {name: getattr(torch, name) for name in of_one.split()}
    unary |= {name: getattr(F, name) for name in layers.split()}
    functions = {name: lambda x, y, f=f: f(x) for name, f in unary.items()}
    functions |= {name: getattr(torch, name) for name in of_two.split()}
    functions |= {f"power {n}": lambda x, y, n=n: x**n for n in (-2, -0.5, 0, 0.5, 1.5, -2.5, 3)}
    functions |= {"argmax": lambda x, y: torch.stack([x, y]).argmax(0)}
    functions |= {"argmin": lambda x, y: torch.stack([x, y], 1).argmin(1)}
    x, y = pairs([nan, inf, -inf, 0, 1, -1, 2.5, -0.3], 10)
    assert_like_pytorch(functions, x, y, backend, tmp_path)


def wide(x):
    return x.view(-1, 4)


INTEGERS = {
    "power of 3": lambda x, y: 3 ** (y % 70),
    "power 5": lambda x, y: x**5,
    "power 0": lambda x, y: x**0,
    "power": lambda x, y: x**y,
    "narrow power": lambda x, y: (x % 9).int() ** (y % 30).int(),
    "byte power": lambda x, y: x.byte() ** 3,
    "square": lambda x, y: x.square(),
    "floor_divide": lambda x, y: x // (y.abs() % 1000 + 1),
    "remainder": lambda x, y: x % (2**40 + 1),
    "fmod": lambda x, y: x.fmod(2**53 + 1),
    "shifts": lambda x, y: (x >> 3) + (x << 5),
    "sign": lambda x, y: x.sign() * x.abs(),
    "clamp": lambda x, y: x.clamp(2**24 + 1, 2**60 + 1),
    "relu": lambda x, y: x.relu(),
    "rounding": lambda x, y: x.round() + x.floor() + x.trunc(),
    "add with alpha": lambda x, y: x.add(y, alpha=2**25 + 1),
    "compare": lambda x, y: (x < y) ^ (x == 2**60 + 1),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2**60 + 1),
    "pad": lambda x, y: F.pad(x, (1, 0), value=2**24 + 1),
    "arange": lambda x, y: x + torch.arange(2**40, 2**40 + len(x)),
    "sum": lambda x, y: wide(y).sum(1),
    "sum of int32": lambda x, y: y.int().sum(),
    "prod": lambda x, y: wide(y).prod(1),
    "cumsum": lambda x, y: y.cumsum(0),
    "cumprod": lambda x, y: wide(y).cumprod(1),
    "max": lambda x, y: torch.stack(wide(y).max(1)),
    "min": lambda x, y: torch.stack(wide(y).min(1)),
    "sort": lambda x, y: torch.stack(wide(y).sort(stable=True)),
    "median": lambda x, y: wide(y).median(1).values,
    "searchsorted": lambda x, y: torch.searchsorted(y[:16].sort().values, x),
    "isin": lambda x, y: torch.isin(x, y[:5]),
    "matmul": lambda x, y: wide(x)[:4] @ wide(y).t(),
    "index_add": lambda x, y: x[:3].index_add(0, ROWS, y[:6]),
    "scatter amin": lambda x, y: x[-3:].scatter_reduce(0, ROWS, y[:6], "amin"),
    "max_pool": lambda x, y: F.max_pool2d(wide(y)[None], 2, padding=1),
    "diff": lambda x, y: torch.where(x > y, x, y).diff(),
}


def test_integers_never_go_through_floats(backend, tmp_path):
    near = [2**60, 2**60 + 1, -(2**63), 2**60 + 2, 2**31, 2**24 + 1, -(2**53) - 1, 2**63 - 1]
    x, y = pairs([*near, 0, 1, -1, 2, 3, 17, -7, 39], 1, torch.int64)
    assert_like_pytorch(INTEGERS, x, y, backend, tmp_path)
