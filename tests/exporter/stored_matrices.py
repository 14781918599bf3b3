"""Each format of a stored matrix, and each way to use one."""

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.narrow import rounding
from trainmod.passes.narrow.layout import Encoding, Uses, lay_out

N = dims.symbol("n", 3)
LAYER = Uses(multiplied=True, looked_up=False)
TABLE = Uses(multiplied=False, looked_up=True)
TIED = Uses(multiplied=True, looked_up=True)


def grouped(levels):
    def encode(matrix):
        random, shape = np.random.default_rng(0), (len(matrix), -(-matrix.shape[1] // 24))
        codes = random.integers(0, 16, matrix.shape).astype(np.int8 if levels is None else np.uint8)
        scales, offsets = random.standard_normal((2, *shape), FLOAT) / 8
        return Encoding(codes=codes, scales=scales, offsets=offsets, group=24, levels=levels)

    return encode


FORMATS = {
    "int8": (rounding.to_int8, LAYER, (70, 45)),
    "int8 table": (rounding.to_int8, TABLE, (70, 45)),
    "int8 tied": (rounding.to_int8, TIED, (70, 45)),
    "int4 tall": (rounding.to_int4, LAYER, (70, 45)),
    "int4 wide": (rounding.to_int4, LAYER, (21, 135)),
    "int4 table": (rounding.to_int4, TIED, (70, 45)),
    "int4 thin": (rounding.to_int4, LAYER, (70, 16)),
    "float16": (rounding.to_float16, TIED, (70, 45)),
    "grouped bytes": (grouped(None), LAYER, (21, 135)),
    "grouped nibbles": (grouped(np.arange(16, dtype=FLOAT) - 8), LAYER, (70, 45)),
}


def leaf(matrix, start=0, count=None):
    return Value(prims.STORED, matrix=matrix, start=start, count=count or matrix.shape[0])


def uses_of(case, w):
    rows, columns = w.shape
    x, gradient = case.floats(N, columns), case.floats(12, rows)
    return {
        "a few rows": ops.matmul(x, w, transpose_b=True),
        "one row": ops.matmul(case.floats(1, columns), w, transpose_b=True),
        "many rows": ops.matmul(case.floats(12, columns), w, transpose_b=True),
        "backward": ops.matmul(gradient, w),
        "on the left": ops.matmul(w, x, transpose_b=True),
        "on the left, transposed": ops.matmul(w, case.floats(rows, 2), transpose_a=True),
        "lookup": ops.take(w, case.integers(0, rows, N, 2), 0),
        "sum": ops.transpose(w * 2, (1, 0)) + case.floats(rows),
        "itself": w,
    }


def each_use(case, names):
    results = {}
    for name in names:
        encode, uses, shape = FORMATS[name]
        matrix = lay_out(encode(case.random.standard_normal(shape, FLOAT)), uses)
        for part, w in {"all": leaf(matrix), "some": leaf(matrix, 3, shape[0] - 5)}.items():
            results |= {f"{name}, {part}: {use}": y for use, y in uses_of(case, w).items()}
    return results
