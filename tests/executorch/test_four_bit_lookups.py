"""A large 4-bit base is looked up two bytes at a time, with the same results."""

import dataclasses

import numpy as np

from tests.exporter.graphs import Case
from trainmod.backends.executorch.lower import stored as lowering
from trainmod.ir import ops, stored
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.narrow import rounding
from trainmod.passes.narrow.layout import Uses, lay_out


def test_each_set_of_levels_gets_one_table(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "TILE", 1024)
    case, results, sizes = Case("executorch"), {}, []
    even = np.arange(16, dtype=FLOAT) / 8 - 1
    for shape, levels, looked_up in [
        ((70, 45), stored.NORMAL_LEVELS, False),
        ((21, 135), stored.NORMAL_LEVELS, False),
        ((71, 45), stored.NORMAL_LEVELS, True),
        ((69, 45), even, False),
    ]:
        codes = rounding.to_int4(case.random.standard_normal(shape, FLOAT))
        uses = Uses(multiplied=True, looked_up=looked_up)
        matrix = lay_out(dataclasses.replace(codes, levels=levels), uses)
        for start, rows in ((0, shape[0]), (3, shape[0] - 5)):
            w = Value(prims.STORED, matrix=matrix, start=start, count=rows)
            results |= {
                f"{shape} from {start}, forward": ops.matmul(
                    case.floats(12, shape[1]), w, transpose_b=True
                ),
                f"{shape} from {start}, backward": ops.matmul(case.floats(12, rows), w),
                f"{shape} from {start}, lookup": ops.take(w, case.integers(0, rows, 3), 0),
            }
    for worth in (1 << 20, 0):
        monkeypatch.setattr(lowering, "_WORTH_FOURS", worth)
        case.check(results, tmp_path)
        sizes.append((tmp_path / "graph.pte").stat().st_size)
    assert round((sizes[1] - sizes[0]) / 2**20) == 2
