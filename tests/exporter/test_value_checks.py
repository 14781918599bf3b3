"""A branch whose other way only raises, and an assertion, fail a step and change nothing."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, MultivariateNormal, Normal
from torch.export import Dim

import trainmod
from tests.exporter.agreement import export


class Checked(nn.Module):
    def __init__(self, *checks):
        super().__init__()
        torch.manual_seed(0)
        self.checks = checks
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def forward(self, x, weights):
        h = self.net(x)
        for column, check in enumerate(self.checks):
            check(weights[:, column])
        return (h.square().mean(1, keepdim=True) * weights).mean(), h


def raises(w):
    if w.min() < 0:
        raise ValueError("weights must be positive")


def asserts(w):
    assert (w > 0).all(), "an assertion"


def either(w):
    if w.isnan().any() or not (w > 0).all():
        raise RuntimeError(f"bad weights of shape {tuple(w.shape[1:])}: {w}")


def both(w):
    if w[0] < 0 and w[1] < 0:
        raise ValueError("the first two")


def reads_for_its_message(w):
    if w.min().item() < 0:
        raise ValueError(f"the least of {w.tolist()} is negative")


def finite(w):
    if not math.isfinite(float(w.log().sum())):
        raise FloatingPointError("not finite")


def equal(w):
    assert torch.equal(w, w.abs()), "not its own magnitude"


def selects_some(w):
    assert len(w[w > 0]) > 0, "no positive weight"


# Each passes positive weights, and fails on negative ones with these words.
CHECKS = {
    "ValueError: weights must be positive": raises,
    "AssertionError: an assertion": asserts,
    "bad weights of shape": either,
    "the first two": both,
    "is negative": reads_for_its_message,
    "not finite": finite,
    "not its own magnitude": equal,
    "no positive weight": selects_some,
    "by _check": lambda w: torch._check((w < 0).sum().item() == 0, lambda: "by _check"),
    "of a float": lambda w: torch._check_value(w.sum().item() > 0, lambda: "of a float"),
    "of a tensor": lambda w: torch._check_tensor_all(w > 0, lambda: "of a tensor"),
    "by _assert": lambda w: torch._assert((w > 0).all(), "by _assert"),
    "later": lambda w: torch._assert_async((w > 0).all(), "later"),
    "scale of Normal": lambda w: Normal(0.0, w),
    "support of Categorical": lambda w: Categorical(w.abs()).log_prob((w < 0).long() * 99),
    "loc of MultivariateNormal": lambda w: MultivariateNormal(w[:2].sqrt(), w[:2].abs().diag()),
    "variance is negative": lambda w: F.gaussian_nll_loss(w, w, w),
    "max of an empty selection": lambda w: w[w > 0].max(),
    "out of range": lambda w: w[w > 0][0],
}


def inputs(columns, bad=None, rows=5):
    weights = torch.rand(rows, columns) + 0.5
    if bad is not None:
        weights[:, bad] *= -1
    return torch.randn(rows, 3), weights


def state_of(module):
    return {name: array.copy() for name, array in module._state().items()}


def assert_each_fails(checks, backend, folder, **options):
    model, count = Checked(*checks.values()), len(checks)
    with trainmod.load(export(model, inputs(count), folder, backend, **options)) as module:
        module.execute_forward_backward("forward", inputs(count))
        before = state_of(module)
        for column, words in enumerate(checks):
            for run in (module.execute_forward_backward, module.evaluate):
                with pytest.raises(trainmod.InputError, match=words) as caught:
                    run("forward", inputs(count, bad=column))
                assert "test_value_checks.py:" in str(caught.value)
                assert "/tests/" not in str(caught.value)
            np.testing.assert_equal(state_of(module), before)
        assert np.isfinite(module.execute_forward_backward("forward", inputs(count))[0])
        assert module.predict("forward", [torch.randn(5, 3)])[0].shape == (5, 4)


def test_a_check_fails_the_step_with_its_message(backend, tmp_path):
    words = "ValueError: weights must be positive", "later"
    assert_each_fails({key: CHECKS[key] for key in words}, backend, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("words", CHECKS)
def test_each_kind_of_check(words, tmp_path):
    assert_each_fails({words: CHECKS[words]}, "onnxruntime", tmp_path)


@pytest.mark.thorough
def test_checks_with_dynamic_shapes(tmp_path):
    axes = {0: Dim("rows", min=2, max=8)}
    checks = {key: CHECKS[key] for key in ("AssertionError: an assertion", "by _check")}
    assert_each_fails(checks, "executorch", tmp_path, dynamic_shapes=(axes, axes))


def test_a_check_is_in_the_inference_model(tmp_path):
    class Positive(nn.Linear):
        def forward(self, x):
            raises(x)
            return super().forward(x).sum(), super().forward(x)

    import onnxruntime

    with trainmod.load(export(Positive(3, 2), (torch.rand(4, 3),), tmp_path)) as module:
        session = onnxruntime.InferenceSession(module.export_inference(tmp_path / "alone.onnx"))
    session.run(None, {"x": np.ones((4, 3), np.float32)})
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": -np.ones((4, 3), np.float32)})


def test_an_error_that_the_model_catches_is_no_check(tmp_path):
    def caught(w):
        try:
            raises(w)
        except ValueError:
            w.abs_()

    with pytest.raises(trainmod.ExportError, match="data-dependent control flow"):
        export(Checked(caught), inputs(1), tmp_path)


def test_a_model_that_raises_either_way_is_refused_with_its_error(tmp_path):
    def always(w):
        raise KeyError("one way" if w.sum() > 0 else "the other way")

    with pytest.raises(trainmod.ExportError, match=r"KeyError: .* way"):
        export(Checked(always), inputs(1), tmp_path)
