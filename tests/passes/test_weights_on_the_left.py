"""A small batch's layers, computed with the weights on the left, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import trainmod


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(400, 128), between, nn.Linear(128, 48), nn.Tanh(), nn.Linear(48, 5)
        )

    def forward(self, x):
        return self.layers(x).square().mean()


@pytest.mark.parametrize("backend", ["onnxruntime"])
@pytest.mark.parametrize(
    ("between", "rows", "is_flipped"),
    [
        (nn.ReLU(), 32, True),
        pytest.param(nn.LayerNorm(128), 17, True, marks=pytest.mark.thorough),
        pytest.param(nn.BatchNorm1d(128), 16, True, marks=pytest.mark.thorough),
        pytest.param(nn.Softmax(1), 32, False, marks=pytest.mark.thorough),
        pytest.param(nn.ReLU(), 64, False, marks=pytest.mark.thorough),
    ],
)
def test_gradients_are_right_on_either_side(backend, tmp_path, between, rows, is_flipped):
    torch.manual_seed(0)
    model, x = Net(between), torch.randn(rows, 400)
    path = trainmod.export(model, (x,), tmp_path / "net.onnx", backend=backend, verify=False)
    products = [node for node in onnx.load(path).graph.node if node.op_type == "Gemm"]
    assert any(node.input[0] == "layers.0.weight" for node in products) == is_flipped
    model(x).backward()
    with trainmod.load(path, threads=2) as module:
        module.execute_forward_backward("forward", (x,))
        results = module._steps["forward"].session.session.get_outputs()
        assert [1, 2, 64, 400] in [result.shape for result in results]  # one share a thread
        for name, gradient in module.named_gradients().items():
            expected = model.get_parameter(name).grad.numpy()
            assert_allclose(gradient, expected, atol=1e-4 * np.abs(expected).max() + 1e-7)
