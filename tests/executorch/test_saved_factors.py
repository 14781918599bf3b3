"""A gated activation holds two tensors for its gradient, not three."""

import pytest

from tests.exporter.graphs import Case
from trainmod.backends.executorch.lower.factors import join_saved_factors
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph


def held_at(graph, turn_of):
    """The computed tensors that are read after `turn_of` and made before it."""
    turn = graph.schedule.index(turn_of)
    read = {x for value in graph.schedule[turn + 1 :] for x in value.inputs if x.inputs}
    return read & set(graph.schedule[:turn])


@pytest.mark.parametrize(("is_up_read_again", "held"), [(False, 2), (True, 3)])
def test_a_swiglu(is_up_read_again, held, tmp_path):
    case = Case("executorch")
    gate, up = case.floats(8, 16) * 2, case.floats(8, 16) * 3
    s = ops.sigmoid(gate)
    silu = gate * s
    loss = ops.reduce(prims.SUM, silu * up, [0, 1])
    g = case.floats(8, 16) * loss
    results = {"loss": loss, "up": g * silu, "gate": g * up * (s + silu * (1.0 - s))}
    if is_up_read_again:
        results["again"] = g + up
    graph = Graph.of(results.values())
    assert len(held_at(graph, loss)) == 3
    assert len(held_at(join_saved_factors(graph), loss)) == held
    case.check(results, tmp_path, rtol=1e-4, atol=1e-3)
