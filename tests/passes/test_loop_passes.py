"""Loops in the IR: their meaning, and the passes that prune, unroll, cut up and replay them."""

import numpy as np
import pytest

from tests.ir.support import given, kinds, rewritten
from trainmod.ir import dims, loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.printer import format_graph
from trainmod.ir.value import FLOAT, Value
from trainmod.ir.verifier import MalformedGraphError, verify
from trainmod.passes.block_loops import block_loops
from trainmod.passes.prune_loops import prune_loops
from trainmod.passes.read_loop_ends import read_loop_ends
from trainmod.passes.replay_loops import replay_loops
from trainmod.passes.simplify import simplify
from trainmod.passes.unroll_loops import unroll_loops

either_way = pytest.mark.parametrize("reverse", [False, True])


def scans(graph):
    return [x for x in graph if x.op is loops.SCAN]


def running_sums(x, *, reverse=False):
    def step(state, entries):
        total = state[0] + entries[0]
        return [total], [total]

    return loops.scan(step, [ops.full(x.shape[1:], 1)], [x], x.shape[0], reverse=reverse)


def layer(steps, reverse=False):
    """The results of a recurrent layer's two loops."""
    x, w, u = given("x", steps, 2, 3), given("w", 4, 4) * 0.02, given("u", 4, 2) * 0.1
    bias = given("bias", 4, 1) * 0.1

    def forward(state, entries):
        h = ops.tanh(ops.matmul(w, state[0]) + (ops.matmul(u, entries[0]) + bias))
        return [h], [h, state[0]]

    def backward(state, entries):
        (d_h, d_w, d_bias), (h, before) = state, entries
        d = d_h * (1 - h * h)
        d_w = d_w + ops.matmul(d, before, transpose_b=True)
        following = [ops.matmul(w, d) + 1, d_w, d_bias + ops.reduce(prims.SUM, d, [1])]
        return following, [ops.matmul(u, d, transpose_a=True)]

    last, saved = loops.scan(forward, [given("h", 4, 3)], [x], steps, reverse=reverse)
    first = [*last, ops.full((4, 4), 0), bias]
    gradients, d_x = loops.scan(backward, first, saved, steps, reverse=not reverse)
    return [*gradients, *d_x]


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("trainmod.passes.block_loops._block_length", lambda *_: 4)


@either_way
def test_an_output_is_stacked_where_its_entry_was(reverse):
    x = np.arange(8, dtype=FLOAT).reshape(4, 2)
    (last,), (stack,) = running_sums(given("x", 4, 2), reverse=reverse)
    expected = 1 + (x[::-1].cumsum(0)[::-1] if reverse else x.cumsum(0))
    found = evaluate([last, stack], {"x": x})
    assert [y.tolist() for y in found] == [(1 + x.sum(0)).tolist(), expected.tolist()]


def test_what_no_step_changes_is_computed_before_the_loop():
    graph = Graph.of(layer(5))
    assert all(x.scalar != pytest.approx(0.02) for loop in scans(graph) for x in loop["body"].graph)
    assert "    %0: float32[4, 4] = parameter(position=2)" in format_graph(graph)


def test_loops_that_are_built_alike_are_merged():
    x = given("x", 4, 2)
    sums = [running_sums(x, reverse=reverse)[1][0] for reverse in (False, False, True)]
    assert kinds(rewritten(simplify, *sums))["scan"] == 2


def test_the_verifier_refuses_a_body_that_reads_around_it_and_a_scan_as_a_tensor():
    (loop,) = scans(Graph.of(running_sums(given("x", 4, 2))[0]))
    body = loop["body"]
    leaking = loops.Body(body.parameters, Graph.of([given("y", 2)]), 1, 1)
    other = Value(loops.SCAN, loop.inputs, body=leaking, steps=4, reverse=False)
    with pytest.raises(MalformedGraphError, match="not one of its parameters"):
        verify(Graph.of([loops.result(other, 0)]))
    with pytest.raises(MalformedGraphError, match="only a result"):
        verify(Graph.of([ops.cast(loop, FLOAT)]))


def test_pruning_goes_back_through_the_loops():
    forward, backward = scans(rewritten(prune_loops, layer(5)[0]))
    assert [len(x["body"].graph.results) for x in (forward, backward)] == [2, 1]


@either_way
def test_only_a_short_loop_is_unrolled(reverse):
    assert not scans(rewritten(unroll_loops, *layer(3, reverse)))
    assert len(scans(rewritten(unroll_loops, *layer(4, reverse)))) == 2


@either_way
@pytest.mark.parametrize(("steps", "count"), [(7, 2), (12, 2), (13, 4)])
def test_blocks_leave_one_product_in_a_step(steps, count, reverse, short_blocks):
    graph = rewritten(lambda graph: block_loops(graph, {}), *layer(steps, reverse))
    assert len(scans(graph)) == count
    for loop in scans(graph):
        (inner,) = scans(loop["body"].graph) or [loop]
        assert kinds(inner["body"].graph)["matmul"] == 1


@either_way
def test_blocks_of_a_dynamic_length(reverse, short_blocks):
    graph = Graph.of(layer(dims.symbol("n", 9, may_be_zero=True), reverse))
    blocked, random = block_loops(graph, {"n": (0, None)}), np.random.default_rng(0)
    for n in (0, 1, 4, 5, 14):
        shapes = {
            x["name"]: [dims.substitute(size, {"n": n}) for size in x.shape]
            for x in graph
            if x.op is prims.INPUT
        }
        feeds = {name: random.standard_normal(shape, FLOAT) for name, shape in shapes.items()}
        results = (evaluate(x.results, feeds, {"n": n}) for x in (blocked, graph))
        for found, expected in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


@either_way
def test_a_replayed_loop_keeps_one_state_for_each_block(reverse, short_blocks):
    def replayed(graph):
        return replay_loops(block_loops(graph, {}, has_budget=True))

    forward, _ = scans(rewritten(replayed, *layer(16, reverse)))
    assert [shape for shape, _ in forward["body"].result_types(4)] == [(4, 3), (4, 4, 3)]


@either_way
@pytest.mark.parametrize("place", [0, 2, 4])
def test_an_end_of_a_sequence_needs_no_sequence(place, reverse):
    _, (stack,) = running_sums(given("x", 5, 2), reverse=reverse)
    (loop,) = scans(rewritten(read_loop_ends, ops.slice_(stack, 0, place, 1)))
    assert (len(loop["body"].graph.results) == 1) == (place == (0 if reverse else 4))

    def step(state, entries):
        return [ops.tanh(state[0] + entries[1]) * entries[0]], []

    sequences = [given("x", 5, 2), ops.pad_axis(given("y", 1, 2), 0, place, 4 - place)]
    last, _ = loops.scan(step, [given("h", 2)], sequences, 5, reverse=reverse)
    assert (kinds(rewritten(read_loop_ends, *last))["pad"] == 0) == (place == (4 if reverse else 0))
