"""The kernels that fail on an empty tensor are never given one."""

import numpy as np
import pytest

from tests.exporter.graphs import Case
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.passes.avoid_empty_operands import avoid_empty_operands

N = dims.symbol("n", 9)


@pytest.mark.parametrize("size", [1, 9])
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_a_tensor_may_be_empty_at_some_sizes(size, backend, tmp_path):
    graph = Case(backend, {"n": size})
    x = ops.slice_(graph.floats(3, N, 40), 1, 1, N - 1)
    rows, last = ops.reshape(x, (3 * (N - 1), 40)), ops.move_axis(x, 1, 2)
    weight = graph.floats(40, 40)
    results = {
        "no rows": ops.matmul(rows, weight),
        "no terms": ops.matmul(rows, rows, transpose_a=True),
        "batched": ops.matmul(x, x, transpose_b=True),
        "softmax": ops.softmax(last),
        "log_softmax": ops.softmax(x, prims.LOG_SOFTMAX),
        "amax": ops.reduce(prims.AMAX, x, [2]),
        "mean": ops.reduce(prims.MEAN, x, [1]),
        "prod": ops.reduce(prims.PROD, x, [1]),
        "topk": ops.topk(x, 2),
        "take": ops.take(x, ops.arange(N - 1), 1),
        "add_rows": ops.add_rows(weight, ops.arange(rows.shape[0]), rows),
    }
    expected = evaluate(list(results.values()), graph.feeds, graph.sizes)
    safe = avoid_empty_operands(Graph.of(results.values()), {"n": (1, 12)}, ())
    with graph.load(safe.results, tmp_path) as module:
        found = module.execute_forward_backward("forward", graph.feeds)
    for name, ours, theirs in zip(results, found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=name, strict=True)
