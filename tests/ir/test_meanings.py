"""The evaluator's own kernels against PyTorch. The lowerings are held to the evaluator."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.value import Value

torch.manual_seed(0)
X = torch.randn(2, 4, 9, 8)
INDEX = torch.randint(4, X.shape)


def fixed(tensor):
    return ops.constant(tensor.detach().numpy())


def assert_means(value, expected):
    np.testing.assert_allclose(evaluate([value])[0], expected, rtol=1e-5, atol=1e-5, strict=True)


def test_functions_and_scatters():
    x, index, rows = fixed(X), fixed(INDEX), torch.tensor([1, 1, 0])
    assert_means(ops.unary(prims.ERF, x), X.erf())
    assert_means(ops.gelu(x, False), functional.gelu(X))
    assert_means(ops.gelu(x, True), functional.gelu(X, approximate="tanh"))
    assert_means(ops.softmax(x), X.softmax(-1))
    assert_means(ops.softmax(x, prims.LOG_SOFTMAX), X.log_softmax(-1))
    assert_means(ops.gather(x, index, 1), X.gather(1, INDEX))
    assert_means(ops.scatter(x, index, -x, 1, add=True), X.scatter_add(1, INDEX, -X))
    first, source = INDEX[:, :1], X[:, 3:]
    scattered = ops.scatter(x, fixed(first), fixed(source), 1, add=False)
    assert_means(scattered, X.scatter(1, first, source))
    table, source = X[0, 0], X[1, 1, :3]
    assert_means(ops.add_rows(*map(fixed, (table, rows, source))), table.index_add(0, rows, source))


@pytest.mark.parametrize(
    ("stride", "padding", "dilation"), list(itertools.product((1, 2), (0, 1), (1, 2)))
)
def test_windows(stride, padding, dilation):
    kernels, bias, x = torch.randn(6, 2, 3, 2), torch.randn(6), X.round().requires_grad_()
    window = {"stride": (stride, 1), "dilation": (dilation, 1)}
    convolved = functional.conv2d(x, kernels, bias, padding=padding, groups=2, **window).detach()
    pooled = functional.max_pool2d(x, (3, 2), padding=padding, **window)
    gradient = torch.randn_like(pooled)
    pooled.backward(gradient)

    attrs = window | {"padding": ((padding, padding),) * 2, "places": tuple(pooled.shape[2:])}
    for last in (False, True):
        image, weight, y, pool = (
            t.detach().movedim(1, -1) if last else t.detach()
            for t in (x, kernels, convolved, pooled)
        )
        attrs["channels_last"] = last
        assert_means(Value(prims.CONV, [*map(fixed, (image, weight, bias))], groups=2, **attrs), y)
        assert_means(Value(prims.MAX_POOL, [fixed(image)], kernel=(3, 2), **attrs), pool)
    window |= {"kernel": (3, 2), "padding": (padding, padding)}
    assert_means(Value(prims.MAX_POOL_GRADIENT, [fixed(gradient), fixed(x)], **window), x.grad)
