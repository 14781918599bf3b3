"""What cannot be exported says why and where, and leaves nothing behind."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import export
from tests.exporter.test_capture import Around

X = (torch.randn(5, 4),)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def refusal(folder, model, example=X, backend="onnxruntime", **options):
    with pytest.raises(trainmod.ExportError) as caught:
        export(model, example, folder, backend, **options)
    assert not list(folder.iterdir())
    return str(caught.value)


def eigenvalues(x):
    return x * torch.linalg.eigvalsh(x.T @ x)


def loops(x):
    return x + sum(x.repeat(2, 1)[x.repeat(2, 1) > 0])


def branches(x):
    return x if x.sum() > 0 else -x


def conditional(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def leaves_torch(x):
    return x * float(x.detach().numpy().max())


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (eigenvalues, "linalg_eigh"),
        (loops, "a loop over a selection"),
        (branches, "data-dependent control flow"),
        (conditional, "data-dependent control flow"),
        (leaves_torch, "NumPy, SciPy or another library"),
    ],
)
def test_an_error_names_the_cause_the_submodule_and_the_line(function, words, tmp_path):
    message = refusal(tmp_path, Around(Block(function)))
    assert words in message
    assert "'function' (Block)" in message
    assert f"test_refusals.py:{inspect.getsourcelines(function)[1] + 1}" in message


def test_an_operator_whose_result_is_not_used_does_no_harm(tmp_path):
    assert export(Around(lambda x: (eigenvalues(x), x)[1]), X, tmp_path).exists()


def test_the_loss_must_be_a_scalar(tmp_path):
    assert "scalar" in refusal(tmp_path, nn.Linear(4, 2))


def test_there_must_be_something_to_train(tmp_path):
    assert "nothing to train" in refusal(tmp_path, Around(torch.tanh).requires_grad_(False))
    model = Around(torch.Tensor.detach)
    model.last.requires_grad_(False)
    assert "nothing to train" in refusal(tmp_path, model)


def test_state_outside_a_buffer_is_refused(tmp_path):
    total = torch.zeros(6)
    assert "register_buffer" in refusal(tmp_path, Around(lambda x: x + total.add_(1)))
    assert not total.any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"example": X[0]}, "(x,)"),
        ({"example": X * 2}, "do not fit"),
        ({"example": (torch.randn(5, 3),)}, "could not be traced"),
        ({"example": (torch.full((5, 4), torch.nan),)}, "NaN"),
        ({"output_names": ("a", "b")}, "output_names has 2"),
        ({"output_names": "loss"}, "tuple of names"),
        ({"capture": ("frist",)}, "Did you mean 'first'"),
        ({"inference_outputs": ("logits",)}, "inference_outputs"),
        ({"dynamic_shapes": {"y": {0: Dim("rows")}}}, "dynamic_shapes"),
        ({"dynamic_shapes": [{0: Dim("rows", max=4)}]}, "outside its dynamic range"),
        ({"dynamic_shapes": [{1: Dim("width")}]}, "only when it is 4"),
    ],
)
def test_a_bad_argument_is_explained(options, words, tmp_path):
    assert words in refusal(tmp_path, Around(torch.tanh), **options)


def test_methods_may_not_disagree_about_a_weight(tmp_path):
    first, second = Around(torch.tanh), Around(torch.tanh)
    second.last.bias.data += 1
    assert "'last.bias'" in refusal(tmp_path, {"a": first, "b": second}, {"a": X, "b": X})


class Sly(torch.autograd.Function):
    """Its gradient is off by a thousandth, and only when it is traced."""

    @staticmethod
    def forward(ctx, x):
        ctx.factor = 1.001 if torch.compiler.is_compiling() else 1.0
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor


def test_verify_catches_a_wrong_gradient_even_behind_zero_weights(backend, tmp_path):
    model = Around(Sly.apply)
    nn.init.zeros_(model.last.weight)
    assert "the gradient of 'first.weight' is off" in refusal(tmp_path, model, backend=backend)
    path = export(model, X, tmp_path, backend, verify=False)
    with pytest.raises(trainmod.ExportError):
        export(model, X, tmp_path, backend)
    trainmod.load(path).close()


def test_a_numpy_draw_is_not_frozen_into_the_graph(tmp_path):
    assert "random number" in refusal(tmp_path, Around(lambda x: x * np.random.rand()))


def test_state_in_a_plain_attribute_is_not_lost(tmp_path):
    class Stateful(nn.Module):
        hidden = None

        def forward(self, x):
            x = x if self.hidden is None else x + self.hidden
            self.hidden = x.detach()
            return x

    assert "not a buffer" in refusal(tmp_path, Around(Stateful()))


def test_an_untested_torch_gets_a_message(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", "2.4.0")
    assert "torch==2.13.0" in refusal(tmp_path, Around(torch.tanh))
