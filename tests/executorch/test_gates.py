"""XNNPACK's sigmoid needs a clamp, which a tensor that is cut into gates gets once."""

import numpy as np

from tests.exporter.graphs import Case
from trainmod.backends.executorch.lower.rewrites import lower
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT

EXTREMES = [0, 1, -3, 90, -90, 200, -200, 1e30, -1e30, np.inf, -np.inf, np.nan]


def gates(case, last):
    x = case.given(np.resize(np.array(EXTREMES, FLOAT), (1, 32)).repeat(2, 0))
    product = ops.matmul(case.given(np.ones((48, 2), FLOAT)), x)
    first, second, third = (ops.slice_(product, 0, start, 16) for start in (0, 16, 32))
    return [ops.sigmoid(first), ops.gate(second), last(third)]


def test_extremes_are_right_whatever_else_reads_the_tensor(tmp_path):
    case, found = Case("executorch"), {}
    for name, last in {"tanh": ops.tanh, "doubled": lambda x: x * 2, "itself": lambda x: x}.items():
        found |= {f"{name} {i}": x for i, x in enumerate(gates(case, last))}
    case.check(found, tmp_path)


def test_the_product_does_the_clamping():
    graph = lower(Graph.of(gates(Case("executorch"), ops.tanh)), Sizes({}))
    assert not any(x.op is prims.CLAMP for x in graph)
