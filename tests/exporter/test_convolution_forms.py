"""Each form of a trained convolution is chosen for its shapes, and agrees with PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import trainmod
from tests.exporter import agreement
from tests.exporter.tiled import Stack
from tests.ir.support import kinds
from trainmod.backends.table import backend_named
from trainmod.compiler import compile_program
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct, few_channels, planar, winograd
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.evaluate import evaluate
from trainmod.ir.value import Value, constant
from trainmod.ir.windows import Windows
from trainmod.passes.convolution_forms import Forms
from trainmod.passes.target import Target

pytestmark = pytest.mark.once_a_lowering
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("form", "image", "weight", "options"),
    [
        (winograd, (2, 3, 8, 8), (4, 3, 3, 3), {"padding": (1, 1)}),
        (winograd, (1, 3, 7, 10), (2, 3, 3, 3), {"padding": (0, 2)}),
        (winograd, (3, 1, 3, 1), (1, 1, 3, 3), {"padding": (0, 1)}),
        (few_channels, (3, 3, 9, 8), (4, 3, 5, 3), {"padding": (2, 1), "stride": (2, 1)}),
        (few_channels, (2, 1, 7, 7), (2, 1, 2, 2), {"dilation": (2, 1)}),
        (planar, (3, 4, 5, 4), (4, 1, 3, 3), {"padding": (1, 2), "stride": (2, 1), "groups": 4}),
        (planar, (2, 3, 4, 4), (5, 3, 1, 1), {}),
        (direct, (1, 5, 3, 3), (9, 5, 3, 2), {"padding": (1, 0), "stride": (2, 1)}),
        (direct, (2, 6, 6, 5), (4, 3, 2, 3), {"dilation": (2, 1), "stride": (1, 3), "groups": 2}),
    ],
)
def test_a_form_and_its_gradients_mean_what_pytorchs_do(form, image, weight, options):
    x, w = torch.randn(image).requires_grad_(), torch.randn(weight).requires_grad_()
    y = torch.conv2d(x, w, **options)
    gradient = torch.randn_like(y)
    y.backward(gradient)
    steps = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1} | options
    groups = steps.pop("groups")
    layer = {"windows": Windows(image[2:], y.shape[2:], weight[2:], **steps), "groups": groups}
    xs, ws, gs = (constant(t.detach().numpy()) for t in (x, w, gradient))
    pairs = {
        form.forward(xs, ws, **layer): y.detach(),
        form.input_gradient(gs, ws, **layer): x.grad,
        form.weight_gradient(gs, xs, **layer): w.grad,
        Value(INPUT_GRADIENT, [gs, ws], **layer): x.grad,
        Value(WEIGHT_GRADIENT, [gs, xs], **layer): w.grad,
    }
    for ours, theirs in zip(evaluate(list(pairs), {}), pairs.values(), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-4, strict=True)


def block(inputs, outputs, *between, **options):
    conv = nn.Conv2d(inputs, outputs, 3, **{"padding": 1} | options)
    return conv, *between, nn.ReLU(), nn.MaxPool2d(2)


def pooled():
    return Stack(*block(3, 32), *block(32, 32), nn.Flatten(), nn.Linear(512, 4))


def normalised():
    stem = nn.Conv2d(3, 32, 5, 2, 2, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    middle = block(32, 32, nn.BatchNorm2d(32), padding=2, bias=False)
    return Stack(*stem, nn.MaxPool2d(3, 2, 1), *middle, nn.Conv2d(32, 200, 3))


def inverted():
    depthwise = nn.Conv2d(256, 256, 3, padding=1, groups=256)
    return Stack(nn.Conv2d(8, 256, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(256, 8, 1))


def frozen_between():
    frozen = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    return Stack(*block(3, 32), frozen, nn.ReLU(), nn.ConvTranspose2d(32, 32, 3, padding=1))


MODELS = {
    "pooled": (pooled, (8, 3, 16, 16), [few_channels, winograd]),
    "normalised": (normalised, (4, 3, 40, 56), [few_channels, winograd, direct]),
    "inverted": (inverted, (8, 8, 3, 3), [planar] * 3),
    "frozen between": (frozen_between, (8, 3, 16, 16), [few_channels, winograd]),
    "one image": (pooled, (1, 3, 16, 16), [direct, direct]),
}


@pytest.mark.parametrize("name", MODELS)
def test_forms_are_chosen_by_shapes_and_neighbours(name):
    build, shape, expected = MODELS[name]
    traced = TorchFrontEnd(build(), example_inputs=(torch.randn(shape),)).trace()
    graph = traced.methods["forward"].graphs.training
    varying = graph.dependents(prims.STATE, prims.INPUT)
    forms = Forms(graph, varying, Target(channels_last=True, small_products=True))
    assert [forms.of(x) for x in graph if x.op is prims.CONV and x.inputs[1] in varying] == expected
    forms = Forms(graph, varying, Target(channels_last=True, small_products=True, has_budget=True))
    assert {forms.of(x) for x in graph if x.op is prims.CONV} == {direct}


def test_a_pool_gathers_and_selects_nothing_after_a_convolution_in_tiles():
    model = Stack(*block(3, 32), *block(32, 32), nn.Flatten(), nn.Linear(2048, 4))
    traced = TorchFrontEnd(model, example_inputs=(torch.randn(8, 3, 32, 32),)).trace()
    method = compile_program(traced, backend_named("onnxruntime")).methods["forward"]
    assert kinds(method.evaluation)["take"] == 2  # each convolution's own
    assert kinds(method.training)["where"] == 0


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "pooled" else thorough) for x in MODELS]
)
def test_gradients_are_right(name, backend, tmp_path):
    build, shape, _ = MODELS[name]
    model = build()
    path = agreement.export(model, (torch.randn(shape),), tmp_path, backend, verify=False)
    with trainmod.load(path, threads=1) as module:
        agreement.assert_right(module, model, lambda: (torch.randn(shape),))


@thorough
@pytest.mark.parametrize("name", ["pooled", "inverted"])
def test_a_dynamic_batch_takes_the_same_forms(name, backend, tmp_path):
    build, shape, _ = MODELS[name]
    model, sizes = build(), [{0: torch.export.Dim("batch", max=11)}]
    path = agreement.export(model, (torch.randn(shape),), tmp_path, backend, dynamic_shapes=sizes)
    with trainmod.load(path, threads=1) as module:
        for batch in (1, 11):
            agreement.assert_right(module, model, lambda n=batch: (torch.randn(n, *shape[1:]),))


class Masked(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(x.shape[-1]) % 4 < 3, -math.inf)


@thorough
@pytest.mark.parametrize("between", [(), (Masked(),)], ids=["plain", "masked"])
def test_ties_and_exact_zeros_go_as_in_pytorch(between, backend, tmp_path):
    """Small whole numbers round nowhere, so that every tie and every zero is exact."""
    second = nn.Conv2d(32, 32, 3, padding=1), *between, nn.MaxPool2d(2), nn.ReLU()
    model = Stack(*block(3, 32), *second, nn.Flatten(), nn.Linear(2048, 4))
    for layer in (model[0], model[3]):
        layer.weight.data = torch.randint(-1, 2, layer.weight.shape).float()
        nn.init.zeros_(layer.bias)
    x = torch.randint(2, (8, 3, 32, 32)).float()
    x[:, :, 7:21] = 0
    agreement.assert_exports(model, (x,), tmp_path, backend)


@thorough
def test_nan_reaches_the_loss_and_a_shut_relu_still_stops_an_infinite_gradient(backend, tmp_path):
    class Root(nn.Sequential):
        def forward(self, x):
            return super().forward(x).sqrt().mean()

    model, x = Root(*block(3, 32), *block(32, 32)), torch.randn(8, 3, 32, 32)
    nn.init.constant_(model[3].bias, -0.5)
    with trainmod.load(agreement.export(model, (x,), tmp_path, backend, verify=False)) as module:
        module.execute_forward_backward("forward", (x,))
        assert all(np.isfinite(g).all() for g in module.named_gradients().values())
        x[3, 1, 5, 6] = math.nan
        assert np.isnan(module.execute_forward_backward("forward", (x,))[0])
