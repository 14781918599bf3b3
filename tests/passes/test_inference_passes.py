"""The passes that make a decoder step quick."""

import numpy as np
import pytest

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.share_repeated_operands import share_repeated_operands
from trainmod.passes.sink_reshapes import sink_reshapes
from trainmod.passes.sink_transposes import sink_transposes

PAST = dims.symbol("past", 2, may_be_zero=True)
SIZES = {"past": 5}


def given(name, *shape):
    return Value(prims.INPUT, name=name, shape=shape, dtype=FLOAT)


def rewritten(apply, result):
    """The graph after a pass, which must not have changed its result."""
    before, generator = Graph.of([result]), np.random.default_rng(0)
    feeds = {
        x["name"]: generator.standard_normal([dims.substitute(n, SIZES) for n in x.shape], FLOAT)
        for x in before
        if x.op is prims.INPUT
    }
    after = apply(before)
    ours, theirs = (evaluate(graph.results, feeds, SIZES)[0] for graph in (after, before))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    return after


def count(graph, op):
    return sum(x.op is op for x in graph)


@pytest.mark.parametrize(
    ("stored", "repeated", "is_shared"),
    [
        ((2, 3, 1), (2, 3, 2), True),
        ((2, 1, 3), (2, 2, 3), False),  # the copies of one matrix are not neighbours
        ((1, 3, 1), (2, 3, 2), False),
    ],
)
def test_keys_are_not_repeated_for_each_group(stored, repeated, is_shared):
    keys = ops.expand(given("keys", *stored, PAST, 4), (*repeated, PAST, 4))
    scores = ops.matmul(given("q", 12, 7, 4), ops.reshape(keys, (12, PAST, 4)), transpose_b=True)
    assert count(rewritten(share_repeated_operands, scores), prims.EXPAND) == (not is_shared)


def test_a_cache_is_not_transposed():
    new = ops.transpose(given("new", 9, 3, 4), (1, 0, 2))
    graph = rewritten(sink_transposes, ops.concat([given("cache", 3, PAST, 4), new], 1))
    assert graph.results[0].op is prims.CONCAT


def test_a_norm_between_linear_layers_needs_no_reshape():
    x = ops.reshape(given("x", 6, 4), (2, 3, 4))
    normed = x / (ops.reduce(prims.MEAN, x * x, [2]) + 1.0) * given("weight", 4)
    product = ops.matmul(ops.reshape(normed, (6, 4)), given("matrix", 4, 5))
    assert count(rewritten(sink_reshapes, product), prims.RESHAPE) == 0


@pytest.mark.parametrize("other", [(2, 1, 4), (1, 3, 4), (3, 4), (3, 1)])
def test_a_reshape_stays_before_a_broadcast_along_its_axes(other):
    x = ops.reshape(given("x", 6, 4), (2, 3, 4))
    y = ops.reshape(given("y", dims.numel(other[:-1]), other[-1]), other)
    assert rewritten(sink_reshapes, x + y).results[0].op is prims.ADD
