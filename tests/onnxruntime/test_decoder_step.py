"""The nodes that make a quantised decoder's step quick compute what the evaluator does."""

import dataclasses

import numpy as np
import pytest

from tests.exporter.graphs import Case
from trainmod.backends.onnxruntime.lower.graph import prepared
from trainmod.backends.onnxruntime.lower.stored import _DEEPEST
from trainmod.ir import dims, ops, stored
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.narrow import rounding
from trainmod.passes.narrow.layout import Uses, lay_out

PAST = dims.symbol("past", 5)


def matrix(case, rows, columns, *, rotated=False, approximate=False):
    codes = rounding.to_int8(case.random.standard_normal((rows, columns), FLOAT), rotated=rotated)
    held = lay_out(codes, Uses(multiplied=True, looked_up=True))
    held = dataclasses.replace(held, approximate=approximate)
    return Value(prims.STORED, matrix=held, start=0, count=rows)


def linear(x, weight):
    return ops.matmul(x, weight, transpose_b=True)


def kinds(y):
    return [value.attrs.get("kind") for value in prepared(Graph.of([y]), in_order=False)]


def normed(x):
    return x * (1 / ops.unary(prims.SQRT, ops.reduce(prims.MEAN, x * x, [1]) + 1e-5))


def test_a_step_has_no_small_nodes_left(tmp_path):
    case = Case("onnxruntime", {"past": 5})
    x = normed(case.floats(1, 64))
    adapter = linear(linear(x, case.floats(4, 64)), case.floats(24, 4)) * 0.5
    queries = ops.reshape(linear(x, matrix(case, 24, 64)) + adapter, (2, 3, 4))
    scores = linear(queries, case.floats(2, PAST, 4))
    case.check({"scores": scores}, tmp_path, atol=1e-4)
    graph = prepared(Graph.of([scores]), in_order=False)
    assert not {value.op for value in graph} & {prims.ADD, prims.MEAN, prims.SQRT, prims.AMAX}
    assert graph.results[0].op is prims.TRANSPOSE


def test_one_row_keeps_its_precision_and_its_nan(tmp_path):
    case, results = Case("onnxruntime"), {}
    weight, row = matrix(case, 20, 64), case.random.standard_normal((1, 64), FLOAT)
    for scale in (1, 1e30, 1e-30):
        results[f"times {scale}"] = linear(case.given(row * scale), weight) / scale
    for place, entry in ((7, 30), (0, np.nan), (9, np.nan), (63, np.nan), (slice(None), 0)):
        changed = row.copy()
        changed[0, place] = entry
        x = case.given(changed)
        results |= {f"{entry} at {place}": linear(x, weight), f"norm, {entry} {place}": normed(x)}
    case.check(results, tmp_path)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_deepest_product_of_extreme_codes_does_not_overflow(rows, tmp_path):
    case = Case("onnxruntime")
    signs = np.repeat(np.array([[1], [-1]] * 8, FLOAT), _DEEPEST, 1)
    held = lay_out(rounding.to_int8(signs, rotated=False), Uses(multiplied=True, looked_up=False))
    weight = Value(prims.STORED, matrix=held, start=0, count=16)
    near_one = 1 + case.random.random((rows, _DEEPEST), FLOAT) / 1000
    y = linear(case.given(near_one), weight)
    assert "MatMulIntegerToFloat" in kinds(y)
    case.check({"y": y}, tmp_path, rtol=2e-6)


@pytest.mark.parametrize(("form", "error"), [("rotated", 0.4), ("approximate", 0.01)])
def test_each_rounded_row_keeps_its_own_scale_and_its_nan(form, error, tmp_path):
    case = Case("onnxruntime")
    rows = case.random.standard_normal((6, 64), FLOAT)
    rows[0, 7], rows[1, 9], rows[2] = 8, np.nan, 0
    scales = np.array([[1], [1], [1], [1e30], [1e-30], [1]], FLOAT)
    weight = matrix(case, 20, 64, **{form: True})
    y = linear(case.given(rows * scales), weight)
    assert "MatMulIntegerToFloat" in kinds(y)
    case.check({"y": y / ops.constant(scales)}, tmp_path, atol=error)


@pytest.mark.once_a_lowering
def test_a_head_with_gaps_between_its_codes(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "TILE", 1 << 14)
    case = Case(backend)
    head = matrix(case, 4096, 16)
    assert head["matrix"].blocks[0].codes.shape[1] > 4096
    results = {rows: linear(case.floats(rows, 16), head) for rows in (3, 1, 12)}
    results["backward"] = ops.matmul(case.floats(2, 4096) / 64, head)
    results["lookup"] = ops.take(head, case.given([0, 17, 4095]), 0)
    case.check(results | {"itself": head}, tmp_path)
