"""Every lowering computes with a stored matrix what the evaluator does with its values."""

import numpy as np
import pytest

from tests.exporter.graphs import Case
from tests.exporter.stored_matrices import (
    FORMATS,
    LAYER,
    each_use,
    leaf,
    uses_of,
)
from trainmod.ir import ops, stored
from trainmod.ir.value import FLOAT
from trainmod.passes.narrow import rounding
from trainmod.passes.narrow.layout import lay_out


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(stored, "TILE", 1024)


@pytest.mark.thorough
@pytest.mark.once_a_lowering
def test_each_use_of_each_format(backend, tmp_path):
    case = Case(backend, {"n": 3})
    case.check(each_use(case, FORMATS), tmp_path)


def test_integer_products_are_near(backend, tmp_path):
    case = Case(backend, {"n": 3})
    values = case.random.standard_normal((70, 45), FLOAT)
    matrix = lay_out(rounding.to_int8(values, rotated=True), LAYER)
    whole, some = uses_of(case, leaf(matrix)), uses_of(case, leaf(matrix, 3, 60))
    case.check(whole | {f"some: {use}": y for use, y in some.items()}, tmp_path, atol=0.7)


def test_a_few_rows_keep_their_precision_and_their_nan(backend, tmp_path):
    case = Case(backend)
    w = leaf(lay_out(rounding.to_int8(case.random.standard_normal((20, 64), FLOAT)), LAYER))
    rows = case.random.standard_normal((5, 64), FLOAT)
    rows[0, 7], rows[1, 9], rows[2] = 30, np.nan, 0
    scales = np.array([[1], [1], [1], [1e30], [1e-30]], FLOAT)
    product = ops.matmul(case.given(rows * scales), w, transpose_b=True)
    case.check({"product": product / ops.constant(scales)}, tmp_path)
