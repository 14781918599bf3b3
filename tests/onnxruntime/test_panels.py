"""Linear layers that a session multiplies in panels give what PyTorch does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import export, wrong_gradients
from trainmod.backends.onnxruntime import opening
from trainmod.backends.onnxruntime.format.proto import ModelProto
from trainmod.io import blob


class Layers(nn.Module):
    """A trained layer, a frozen one with no bias, and one whose outputs make no whole panels."""

    def __init__(self):
        super().__init__()
        self.trained = nn.Linear(512, 512)
        self.frozen = nn.Linear(512, 512, bias=False).requires_grad_(False)
        self.odd = nn.Linear(512, 130)

    def forward(self, x):
        hidden = self.trained(self.trained(x * 2).tanh() / 3)
        y = self.odd(hidden + self.frozen(hidden))
        return y.square().mean(), hidden


@pytest.fixture
def panel_counts(monkeypatch):
    """How many products in panels each session was opened with."""
    counts, open_session = [], opening.open_session

    def counting(data, *rest):
        nodes = ModelProto.FromString(data).graph.node
        counts.append(sum(node.op_type == "FusedMatMul" for node in nodes))
        return open_session(data, *rest)

    monkeypatch.setattr(opening, "open_session", counting)
    monkeypatch.setattr(opening, "_PACK_UP_TO", 0)
    monkeypatch.setattr(blob, "MAP_ABOVE", 0)
    return counts


@pytest.mark.parametrize("backend", ["onnxruntime", "onnxruntime-training"])
def test_any_batch_sees_the_latest_weights(backend, tmp_path, panel_counts):
    torch.manual_seed(0)
    model = Layers()
    shapes = [{0: Dim("rows")}]
    path = export(
        model, (torch.randn(64, 512),), tmp_path, backend, dynamic_shapes=shapes, verify=False
    )
    with trainmod.load(path, threads=1) as module:
        for rows in 64, 1, 7:
            assert not wrong_gradients(module, model, (torch.randn(rows, 512),))
            model.trained.weight.data += torch.randn(512, 512) / 50
            module.named_parameters()["trained.weight"][...] = model.trained.weight.detach()
        x = torch.randn(3, 512)
        np.testing.assert_allclose(module.evaluate("forward", [x])[0], model(x)[0].item(), 1e-5)
    assert panel_counts == [4, 3]  # a step also multiplies a gradient by the frozen weight
