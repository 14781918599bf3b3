"""Hand-made graphs for the tests of the IR and its passes."""

from collections import Counter

import numpy as np

from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value


def given(name, *shape, dtype=FLOAT):
    return Value(prims.INPUT, name=name, shape=shape, dtype=dtype)


def weight(name, *shape):
    return Value(prims.STATE, name=name, shape=shape, dtype=FLOAT)


def window(op, x, *weights, size=2, stride=1, **attrs):
    """A convolution or max pool with square windows and no padding."""
    places = tuple((extent - size) // stride + 1 for extent in x.shape[2:])
    attrs |= {"groups": 1} if weights else {"kernel": (size, size)}
    attrs |= {"stride": (stride, stride), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    return Value(op, [x, *weights], places=places, channels_last=False, **attrs)


def unpooled(gradient, pool):
    attrs = {name: pool[name] for name in ("kernel", "stride", "dilation")}
    return Value(prims.MAX_POOL_GRADIENT, [gradient, *pool.inputs], padding=(0, 0), **attrs)


def kinds(graph):
    return Counter(value.op.name for value in graph)


def rewritten(rewrite, *results):
    """The graph after a pass, which must give what it gave before."""
    rng, graph = np.random.default_rng(0), Graph.of(results)
    leaves = [value for value in graph if value.op in (prims.INPUT, prims.STATE)]
    feeds = {
        x["name"]: rng.uniform(-5 if x.dtype == FLOAT else 0, 5, x.shape).astype(x.dtype)
        for x in leaves
    }
    after = rewrite(graph)
    for ours, expected in zip(
        evaluate(after.results, feeds), evaluate(results, feeds), strict=True
    ):
        allowed = 1e-5 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(ours, expected, atol=allowed, strict=True)
    return after
