"""A budget shrinks a long recurrent layer, whose loop the planner cannot cut as it does a graph."""

import numpy as np
import pytest
from torch.export import Dim

import trainmod
from tests.exporter.agreement import wrong_gradients
from tests.planner import models
from tests.planner.support import least_budget, measured_peak, needs_proc, planned_peak
from tests.support import SUFFIXES

pytestmark = [needs_proc, pytest.mark.thorough, pytest.mark.once_a_lowering]


def test_the_least_budget_holds_no_gates(backend, tmp_path):
    rows, length, path = 32, 1000, tmp_path / f"model{SUFFIXES[backend]}"
    model, batch = models.lstm(rows, length)
    options = {"dynamic_shapes": ({1: Dim("time", max=length)}, None), "verify": False}
    roomy = planned_peak(trainmod.export(model, batch, path, max_memory=1e12, **options))
    least = least_budget(model, batch, path, **options)
    trainmod.export(model, batch, path, max_memory=least, **options)
    gates = 4 * rows * length * 64 * np.float32().nbytes
    assert measured_peak(path, batch) <= least < roomy - gates
    with trainmod.load(path, threads=1) as module:
        assert not wrong_gradients(module, model, batch)
