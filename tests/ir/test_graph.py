"""Values, their operators, schedules, and graphs as text."""

import operator

import numpy as np
import pytest

from tests.conformance.checks import run_python
from tests.ir.support import given
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.printer import format_graph
from trainmod.ir.value import INT

ARITHMETIC = ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge"]


def test_the_ir_the_passes_and_the_lowerings_import_without_torch():
    program = """
import importlib, pkgutil, sys
sys.modules["torch"] = None
import trainmod
for found in pkgutil.walk_packages(trainmod.__path__, "trainmod."):
    if {"ir", "passes", "lower"} & set(found.name.split(".")):
        print(importlib.import_module(found.name).__name__)
"""
    assert "trainmod.ir.evaluate" in run_python("-c", program).split()


@pytest.mark.parametrize("name", [*ARITHMETIC, "and_", "or_", "xor"])
def test_an_operator_means_what_it_does_in_numpy(name):
    function, n = getattr(operator, name), dims.symbol("n", 3)
    x, array = given("x", n, dtype=INT), np.array([1, 3, 6])
    pairs = [(x, 3), (3, x), (np.int64(3), x), (x, n), (n, x), (x, x + 1)]
    arrays = [(array, 3), (3, array), (3, array), (array, 3), (3, array), (array, array + 1)]
    found = evaluate([function(*pair) for pair in pairs], {"x": array}, {"n": 3})
    for ours, pair in zip(found, arrays, strict=True):
        np.testing.assert_allclose(ours, function(*pair), rtol=1e-6)


def test_a_comparison_cannot_be_taken_for_a_python_condition():
    with pytest.raises(TypeError, match=r"ops\.where"):
        bool(given("x") < 1)


def test_the_schedule_follows_the_given_order_and_not_the_order_of_making():
    x = given("x", 3)
    a, b, unused = ops.exp(x), -x, abs(x)
    total = a + b
    assert Graph.of([total]).schedule == (x, a, b, total)
    assert Graph.of([total], order=[unused, b, a]).schedule == (x, b, a, total)


def test_what_a_rewrite_builds_takes_the_turn_of_what_it_replaces():
    x = given("x", 3)
    a, b = ops.exp(x), -x
    graph = Graph.of([a + b], order=[b, a])
    after = graph.replace(lambda value: ops.tanh(abs(x)) if value is b else None)
    assert [value.op.name for value in after] == ["input", "abs", "tanh", "exp", "add"]
    assert a in after.schedule


def test_a_long_chain_needs_no_recursion():
    x = given("x", 1)
    for _ in range(5000):
        x = -x
    assert len(Graph.of([x]).replace(lambda _: None).schedule) == 5001


def test_a_graph_prints_one_value_a_line():
    x = given("x", dims.symbol("batch", 5), 4)
    assert format_graph(Graph.of([ops.reduce(prims.SUM, x * 2, [1]), x])).splitlines() == [
        "%0: float32[batch, 4] = input(name='x')",
        "%1: float32[] = constant(2.0)",
        "%2: float32[batch, 4] = mul(%0, %1)",
        "%3: float32[batch, 1] = sum(%2, axes=(1,))",
        "return %3, %0",
    ]
