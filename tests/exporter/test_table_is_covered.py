"""Every lowering has every primitive of the table. A new row fails here until each does."""

import numpy as np

from tests.exporter.graphs import WEIGHT, Case
from tests.exporter.test_primitives import window
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.narrow.layout import Uses, lay_out
from trainmod.passes.narrow.rounding import to_int8

N = dims.symbol("n", 3)


def test_a_lowering_runs_one_of_each(backend, tmp_path):
    case = Case(backend, {"n": 3})
    x, y, index = case.floats(N, 4), abs(case.floats(N, 4)), case.integers(1, 3, N, 4)
    rows, image = case.integers(0, 3, N), case.floats(N, 4, 4, 2)
    kernels = ops.constant(np.ones((5, 2, 2, 2)), FLOAT)
    stored = lay_out(to_int8(np.eye(4, 5, dtype=FLOAT)), Uses(multiplied=True, looked_up=False))
    results = [ops.unary(op, x) for op in prims.UNARY]
    for op in prims.BINARY | prims.COMPARISONS:
        results.append(
            ops.binary(op, y, x) if FLOAT in op.operands[0] else ops.binary(op, 7, index)
        )
    results += [ops.reduce(op, x, [1]) for op in prims.REDUCTIONS]
    results += [
        ops.gelu(x, approximate=False),
        ops.gate(x),
        ops.clamp(x, 0, 1),
        ops.where(x < y, x, y),
        ops.argmax(x, 1),
        ops.topk(x, 2),
        ops.cumsum(x, 0),
        ops.softmax(x),
        ops.softmax(x, prims.LOG_SOFTMAX),
        ops.arange(N) + ops.as_value(N, INT),
        ops.expand(x, (2, N, 4)),
        ops.concat([ops.slice_(x, 1, 1, 2), ops.pad_axis(x, 1, 1, 0)], 1),
        ops.trim(x, ops.as_value(N - 1, INT), 1),
        ops.take(x, ops.check(rows, N), 0),
        ops.gather(x, index, 1),
        ops.scatter(x, index, y, 1, add=True),
        ops.add_rows(x, rows, y),
        ops.matmul(x, ops.transpose(y, (1, 0))),
        ops.matmul(x, Value(prims.STORED, matrix=stored, start=0, count=4)),
        window(case, prims.CONV, image, (kernels,), (2, 2), (1, 1), 0, 1),
        window(case, prims.MAX_POOL, image, (), (2, 2), (1, 1), 0, 1),
    ]
    results.append(WEIGHT + 1)
    assert {value.op for value in walk(results)} == set(prims.TABLE.values()) - prims.PLACEHOLDERS
    case.check({f"{i} {value.op}": value for i, value in enumerate(results)}, tmp_path)
