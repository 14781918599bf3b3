"""The planner's orders, on chains whose best orders are known."""

import numpy as np
import pytest

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.planner import Job
from trainmod.planner.cheap import cheap_recipes
from trainmod.planner.recompute import Recomputation
from trainmod.planner.steps import Steps

ROWS = 32


def chain(layers, narrow, wide):
    """Layers of `sin(x @ up) @ down`, and their backward pass."""
    generator = np.random.default_rng(0)
    x = first = Value(prims.INPUT, name="x", shape=(ROWS, narrow), dtype=FLOAT)
    order, saved = [], []
    for _ in range(layers):
        up = ops.constant(generator.normal(size=(narrow, wide)) / narrow**0.5, FLOAT)
        down = ops.constant(generator.normal(size=(wide, narrow)) / wide**0.5, FLOAT)
        inner = ops.matmul(x, up)
        x = ops.matmul(ops.unary(prims.SIN, inner), down)
        order.append(x)
        saved.append((inner, up, down))
    loss = ops.reduce(prims.SUM, x, [0, 1])
    gradient = ops.expand(loss, x.shape)
    order += [loss, gradient]
    for inner, up, down in reversed(saved):
        through = ops.matmul(gradient, down, transpose_b=True) * ops.unary(prims.COS, inner)
        gradient = ops.matmul(through, up, transpose_b=True)
        order.append(gradient)
    return Job(inputs=(first,), graph=Graph.of([loss, gradient], order), bounds={}, trains=True)


def products(graph):
    return sum(value.op is prims.MATMUL for value in graph)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_every_amount_gives_the_same_results(depth):
    job = chain(12, narrow=20, wide=40)
    steps = Steps(job)
    recomputation = Recomputation(steps, cheap_recipes(steps, 0), depth)
    feeds = {"x": np.ones((ROWS, 20), FLOAT)}
    expected = evaluate(job.graph.results, feeds, {})
    assert recomputation.most > 1
    for amount in range(recomputation.most + 1):
        found = evaluate(steps.graph(recomputation.order(amount)).results, feeds, {})
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_array_equal(a, b)


def test_blocks_are_cut_where_they_are_narrow():
    job = chain(16, narrow=20, wide=2000)
    steps = Steps(job)
    recomputation = Recomputation(steps, {}, 1)
    order = recomputation.order(recomputation.most)
    assert steps.peak(order) <= 4 * ROWS * (16 * 20 + 4 * 2000)
    assert products(steps.graph(order)) <= products(job.graph) + 16


def test_a_second_level_holds_less_of_a_deep_net_for_one_more_forward_pass():
    job = chain(512, narrow=20, wide=20)
    steps = Steps(job)
    held = []
    for depth in (1, 2):
        recomputation = Recomputation(steps, {}, depth)
        order = recomputation.order(recomputation.most)
        held.append(steps.peak(order) / (4 * ROWS * 20))
        assert held[-1] <= 1.3 * (depth + 1) * 512 ** (1 / (depth + 1))
        assert products(steps.graph(order)) <= products(job.graph) + depth * 2 * 512
    assert held[1] < 0.7 * held[0]
