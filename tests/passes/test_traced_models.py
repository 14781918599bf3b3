"""The passes find their patterns in what the tracer really records."""

import numpy as np
import torch
from torch import nn

from tests.exporter.test_capture import Around
from tests.ir.support import kinds
from trainmod.backends.table import backend_named
from trainmod.compiler import compile_program
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.ir import primitives as prims


def training_step(model, x):
    traced = TorchFrontEnd(model, example_inputs=(x,)).trace()
    program = compile_program(traced, backend_named("onnxruntime"))
    return program.methods["forward"].training


def test_frozen_layers_cost_no_backward_work():
    model = Around(torch.tanh)
    assert kinds(training_step(model, torch.randn(5, 4)))["matmul"] == 5
    model.first.requires_grad_(False)
    assert kinds(training_step(model, torch.randn(5, 4)))["matmul"] == 3


def test_a_gelus_output_is_not_held_for_the_backward_pass():
    values = training_step(Around(nn.GELU()), torch.randn(5, 4))
    (gelu,) = (value for value in values if value.op is prims.GELU)
    assert sum(gelu in value.inputs for value in values) == 1
    assert kinds(values)["erf"] == 1


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = (
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval().requires_grad_(False)
        )
        self.trained = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, x):
        return self.trained(self.frozen(x)).square().sum()


def test_a_frozen_convolution_takes_in_its_batch_norm_and_a_relu_follows_its_pool():
    values = training_step(Convolutional(), torch.randn(2, 3, 12, 12))
    (conv,) = (value for value in values if value.op is prims.CONV)
    assert {value.op for value in values if conv in value.inputs} <= {
        prims.RESHAPE,
        prims.TRANSPOSE,
    }
    assert [np.prod(value.shape) for value in values if value.op is prims.CLAMP] == [2 * 8 * 4 * 4]
