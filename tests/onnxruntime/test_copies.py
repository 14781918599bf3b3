"""A step's session does without the copies that its file has, and gives the same gradients."""

import pytest
import torch
from torch import nn

import trainmod
from tests.exporter import agreement
from trainmod.backends.onnxruntime import opening


class Model(nn.Module):
    """`twin` has the gradient of `conv`'s weight, in another shape."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 5, 1, bias=False)
        self.twin = nn.Parameter(torch.randn(30))

    def forward(self, x):
        y = torch.conv2d(x, self.conv.weight + self.twin.view(5, 6, 1, 1)).flatten(2)
        return (y @ y.sin().mT).square().mean()


@pytest.mark.parametrize("backend", ["onnxruntime"], indirect=True)
def test_products_are_fused_in_place_and_write_into_their_gradients(backend, tmp_path, monkeypatch):
    model, batch, graphs = Model(), (torch.randn(2, 6, 3, 4),), []
    path = agreement.export(model, batch, tmp_path, backend, verify=False)
    serialized = opening.serialized

    def spy(program, model, *rest):
        graphs.append(model.graph)
        return serialized(program, model, *rest)

    monkeypatch.setattr(opening, "serialized", spy)
    with trainmod.load(path) as module:
        assert not agreement.wrong_gradients(module, model, batch)
    (graph,) = graphs
    kinds = {node.output[0]: node.op_type for node in graph.node}
    assert "FusedMatMul" in kinds.values()
    assert sorted(kinds[x.name] for x in graph.output[1:]) == ["Gemm", "Reshape"]
