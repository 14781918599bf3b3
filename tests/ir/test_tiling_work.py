"""How much work the tiling pass adds to a graph, or saves."""

import math

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.tiling import tile

RANDOM = np.random.default_rng(0)


def given(name, *shape, dtype=FLOAT):
    return Value(prims.INPUT, name=name, shape=shape, dtype=dtype)


def matrix(*shape):
    return ops.constant(RANDOM.standard_normal(shape, FLOAT) / 4)


def work(graph):
    """The multiply-adds of all products."""
    return sum(
        math.prod(x.shape) * x.inputs[0].shape[-2 if x["transpose_a"] else -1]
        for x in graph
        if x.op is prims.MATMUL
    )


def tiled(results, limit):
    """The graph before and after tiling, which must compute the same."""
    graph = Graph.of(results)
    after = tile(graph, limit, {})
    inputs = [x for x in graph if x.op is prims.INPUT]
    feeds = {x["name"]: RANDOM.uniform(0, 3, x.shape).astype(x.dtype) for x in inputs}
    for ours, theirs in zip(evaluate(after.results, feeds), evaluate(results, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return graph, after


def attention(mask):
    q, k, v = (given(name, 8, 64, 2) for name in "qkv")
    scores = ops.matmul(q, k, transpose_b=True) + ops.where(mask, 0.0, -math.inf)
    return [ops.matmul(ops.softmax(scores), v)]


def test_a_graph_within_the_limit_is_left_alone():
    before, after = tiled(attention(ops.constant(np.tri(64, dtype=bool))), limit=8 * 64 * 64 * 4)
    assert after is before


def test_keys_that_a_constant_mask_hides_are_skipped():
    causal = ops.arange(64) <= ops.along(ops.arange(64), 0, 2)
    before, after = tiled(attention(causal & (given("padding", 64) >= 0)), limit=17_000)
    assert work(after) < 0.6 * work(before)


def test_keys_that_an_input_may_show_are_kept():
    causal = ops.constant(np.tri(64, dtype=bool))
    before, after = tiled(attention(causal | (given("prefix", 64) > 1)), limit=17_000)
    assert after is not before
    assert work(after) == work(before)


def test_a_frozen_head_and_its_gradient_take_one_pass():
    head, labels, scale = matrix(500, 8), given("labels", 20, 1, dtype=INT), given("scale", 20, 1)
    logits = ops.matmul(given("x", 20, 8), head, transpose_b=True)
    log_softmax = ops.softmax(logits, prims.LOG_SOFTMAX)
    gradient = ops.scatter(ops.exp(log_softmax) * scale, labels, -scale, 1, add=True)
    results = [ops.gather(log_softmax, labels, 1), ops.matmul(gradient, head)]
    before, after = tiled(results, limit=5_000)
    assert max(math.prod(x.shape) for x in after if x.inputs) * 4 <= 5_000
    assert work(after) == work(before)


def test_a_deep_chain_of_large_values_is_not_computed_once_a_layer():
    x = given("x", 64, 16)
    for _ in range(20):
        x = ops.matmul(x, matrix(16, 16))
        x = ops.tanh(x - ops.reduce(prims.MEAN, x, [0, 1]))
    before, after = tiled([ops.reduce(prims.SUM, x, [0, 1])], limit=1_000)
    assert work(after) <= 5 * work(before)
