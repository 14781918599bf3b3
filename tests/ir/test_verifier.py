"""A malformed graph is caught, and the error names the pass that made it."""

import pytest

from tests.ir.support import given
from trainmod.ir import dims, ops, random
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import INT, Value
from trainmod.ir.verifier import MalformedGraphError
from trainmod.passes import Target, optimise
from trainmod.passes.checked import graph_pass, has_no_twins

N, M = dims.symbol("n", 3), dims.symbol("m", 5)
X = given("x", N, 4)
Y = ops.exp(X)

FAULTS = {
    "before one of its inputs": lambda: Graph((Y,), (Y, X)),
    "scheduled twice": lambda: Graph((Y,), (X, Y, Y)),
    "nothing uses it": lambda: Graph((Y,), (X, -X, Y)),
    "not in the schedule": lambda: Graph((Y, X), (X,)),
    "attributes must be": lambda: Graph.of([Value(prims.CLAMP, [X], low=0.0)]),
    "does not take 2 operands": lambda: Graph.of([Value(prims.EXP, [X, X])]),
    "may not be int64": lambda: Graph.of([Value(prims.EXP, [ops.cast(X, INT)])]),
    "do not broadcast": lambda: Graph.of([X + given("z", M, 4)]),
    "cannot reshape": lambda: Graph.of([ops.reshape(given("z", M, 4), (N, 4))]),
    "is outside": lambda: Graph.of([ops.slice_(given("z", M, 4), 0, N, N)]),
    "cannot multiply": lambda: Graph.of([ops.matmul(X, given("z", 5, 4))]),
    "the results were": lambda: Graph.of([ops.reduce(prims.SUM, X, [1])]),
    "still has uniform": lambda: Graph.of([random.uniform(0, X.shape, coarse=False)]),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_fault_is_named_with_its_pass(problem):
    @graph_pass(removes=[prims.UNIFORM])
    def careless(graph):
        return FAULTS[problem]()

    with pytest.raises(MalformedGraphError, match=f"careless: .*{problem}"):
        careless(Graph.of([Y]))


def test_a_pass_is_held_to_what_it_requires():
    @graph_pass(requires=[has_no_twins])
    def demanding(graph):
        return graph

    demanding(Graph.of([Y, Y]))
    with pytest.raises(MalformedGraphError, match=r"demanding requires .* has_no_twins"):
        demanding(Graph.of([Y, ops.exp(X)]))


def test_the_graph_is_dumped_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMOD_DUMP_PASSES", str(tmp_path / "dump"))
    optimise([Graph.of([Y * 1.0])], Target(channels_last=False))
    files = sorted((tmp_path / "dump").iterdir())
    assert [file.name for file in files[:6]] == [
        "000-trace.txt",
        "001-expand_draws.txt",
        "002-expand_requirements.txt",
        "003-prune_loops.txt",
        "004-unroll_loops.txt",
        "005-simplify.txt",
    ]
    assert ["mul(" in file.read_text() for file in files[:6]] == [True] * 5 + [False]
