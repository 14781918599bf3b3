"""A model with too many frozen weights to pack reads them where they lie in its file."""

import numpy as np
import pytest
import torch

import trainmod
from tests.executorch.support import Net, batch
from tests.exporter.agreement import export, wrong_gradients
from tests.exporter.graphs import Case
from trainmod.backends.executorch import loader
from trainmod.backends.executorch.format import container, ours
from trainmod.backends.executorch.lower import frozen, products
from trainmod.ir import dims, ops, stored
from trainmod.ir.value import FLOAT


@pytest.fixture(autouse=True)
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(frozen, "PACK_UP_TO", 0)
    monkeypatch.setattr(frozen, "SMALL", 1000)
    monkeypatch.setattr(products, "_LARGEST_PACKED", 10_000)
    monkeypatch.setattr(stored, "TILE", 1024)
    monkeypatch.setattr(loader, "MAP_ABOVE", 0)


def packed_bytes(path):
    named = container.read(path.read_bytes(), path.name).named
    return sum(len(block) for key, block in named.items() if key not in ours.METADATA)


def test_products_of_every_form_keep_no_packed_copy(tmp_path):
    case, results = Case("executorch", {"rows": 5}), {}
    for shape in (20, 30), (300, 20), (20, 300):
        weight = ops.constant(case.random.standard_normal(shape, FLOAT))
        for rows in 1, dims.symbol("rows", 5), 260:
            x, y = case.floats(rows, shape[0]), case.floats(rows, shape[1])
            results[f"{rows} by {shape}"] = ops.matmul(x, weight)
            results[f"{rows} by {shape}.T"] = ops.matmul(y, weight, transpose_b=True)
            results[f"{shape} by {rows}"] = ops.matmul(weight, y, transpose_b=True)
        x, y = case.floats(shape[0], 3), case.floats(shape[1], 3)
        results[f"x.T by {shape}"] = ops.matmul(x, weight, transpose_a=True)
        results[f"y.T by {shape}.T"] = ops.matmul(y, weight, transpose_a=True, transpose_b=True)
    case.check(results, tmp_path, atol=1e-4)
    assert packed_bytes(tmp_path / "graph.pte") == 0


def test_a_tied_table_is_mapped_and_still_trains_and_saves(tmp_path):
    torch.manual_seed(0)
    model = Net()
    path = export(model, batch(), tmp_path, "executorch", verify=False)
    with trainmod.load(path, threads=1) as module:
        assert not wrong_gradients(module, model, batch())
        expected = module.evaluate("forward", batch())
        with trainmod.load(module.save(tmp_path / "saved.pte"), threads=1) as saved:
            np.testing.assert_array_equal(saved.evaluate("forward", batch())[1], expected[1])
        with open(path, "ab") as file:
            file.write(b"more")
        with pytest.raises(trainmod.ArtifactError, match="overwritten"):
            module.evaluate("forward", batch())
