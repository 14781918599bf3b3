"""The quicker forms of large operators compute what the evaluator does, and only where they may."""

import numpy as np

from tests.exporter.graphs import Case
from trainmod.backends.onnxruntime.lower.raw_node import NODE
from trainmod.backends.onnxruntime.lower.speed import speed_up
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT


def kinds(*results):
    return sorted(x["kind"] for x in speed_up(Graph.of(results)) if x.op is NODE)


def extremes(case):
    entries = [np.nan, np.inf, -np.inf, 0, 1e30, -1e30, *np.linspace(-40, 40, 8186)]
    return case.given(np.array(entries, FLOAT))


def test_the_normal_distribution_keeps_nan(tmp_path):
    case = Case("onnxruntime")
    x = extremes(case)
    z = x * 0.75
    cdf = ops.unary(prims.ERF, z) * 0.5 + 0.5
    results = {"gelu": x * cdf, "gradient": z * ops.exp(-z * z) + cdf}
    assert kinds(*results.values()) == ["Erf", "HardSigmoid"]
    case.check(results, tmp_path, atol=1e-5)
    assert kinds(x * cdf, cdf * 2) == kinds(x * cdf, cdf) == []


def test_a_wide_gradient_transposes_once(tmp_path):
    case, rows = Case("onnxruntime", {"rows": 5}), dims.symbol("rows", 200)
    gradient = case.floats(rows, 130)
    wide, narrow = (ops.matmul(gradient, case.floats(rows, n), transpose_a=True) for n in (384, 8))
    assert (kinds(wide), kinds(narrow)) == (["Transpose"], [])
    case.check({"wide": wide, "added": wide + case.floats(130, 384)}, tmp_path)
