"""What only the lowering to ExecuTorch does. tests/exporter/test_primitives.py has the rest."""

import numpy as np
import pytest

import trainmod
from tests.exporter.graphs import Case
from trainmod.backends.executorch import lower
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT


def test_the_quicker_erf_that_only_gradients_use(monkeypatch, tmp_path):
    graph = Case("executorch")
    x = graph.given(np.array([np.nan, np.inf, -np.inf, 1e33, *np.linspace(-6, 6, 601)], FLOAT))
    real = lower.lower
    monkeypatch.setattr(lower, "lower", lambda g, sizes, *_: real(g, sizes, range(len(g.results))))
    graph.check({"erf": ops.unary(prims.ERF, x)}, tmp_path, atol=3e-7)


def test_bounds_too_large_for_memory_are_refused(tmp_path):
    graph, size = Case("executorch", {"n": 2**20}), dims.symbol("n", 2**20)
    x = graph.floats(size, 1)
    with pytest.raises(trainmod.ExportError, match="smaller max="):
        graph.load([x * ops.reshape(x, (1, size))], tmp_path)
