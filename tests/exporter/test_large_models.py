"""What a large export needs: verification without copies of frozen weights, and progress."""

import io
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn

from tests.exporter.agreement import export
from trainmod import progress
from trainmod.frontends.torch import verification
from trainmod.frontends.torch.verification import cosines
from trainmod.frontends.torch.verification.oracle import eagerly

X = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))


class Wide(nn.Module):
    def __init__(self, before=lambda model: None):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.ones(256))
        self.base = nn.Linear(256, 256).requires_grad_(False)
        self.half_of_it = self.base.weight[128:]
        self.before = before

    def forward(self, x):
        self.before(self)
        return self.base(x * self.scale).square().mean() + (x @ self.half_of_it.T).mean()


def subject(model, **options):
    return verification.Subject(model, (X,), (), None, **options)


@pytest.mark.parametrize("floats", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_large_frozen_weight_is_read_in_place_with_the_artifacts_values(floats, is_rounded):
    model, expected = Wide(), Wide()
    weight, address = model.base.weight.detach().clone(), model.base.weight.data_ptr()
    stored = {"base.weight": lambda: weight.round(decimals=2)} if is_rounded else {}
    with eagerly(subject(model, stored=stored), floats) as oracle:
        answer = oracle.run([X], {})
        assert (model.base.weight.data_ptr(), model.base.weight.dtype) == (address, torch.float32)
    assert torch.equal(model.base.weight, weight)

    if is_rounded:
        expected.base.weight.round_(decimals=2)
    expected.to(floats)
    expected.half_of_it = expected.base.weight[128:]
    loss = expected(X.to(floats))
    loss.backward()
    precision = 100 * torch.finfo(floats).eps
    np.testing.assert_allclose(answer.outputs[0], loss.item(), rtol=precision)
    np.testing.assert_allclose(answer.gradients["scale"], expected.scale.grad, rtol=precision)


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.base.weight.mul_(2),
        lambda model: model.base.weight.data[:].add_(model.base.weight),
        lambda model: torch.mul(model.base.weight, 2, out=model.base.weight),
        lambda model: torch._foreach_mul_([model.base.weight], 2),
    ],
)
def test_a_write_to_a_lent_weight_counts_and_never_reaches_the_users_memory(write):
    model, expected = Wide(write), Wide(write)
    weight = model.base.weight.detach().clone()
    with eagerly(subject(model), torch.float32) as oracle:
        for _ in range(2):
            assert oracle.run([X], {}).outputs[0] == pytest.approx(expected(X).item())
        assert oracle.loans.has_changed(model.base.weight)
    assert torch.equal(model.base.weight, weight)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda g: g + 0.05 * g[::-1], None),
        (lambda g: g + 0.5 * g[::-1], "the whole gradient has a cosine of 0.9"),
        (lambda g: 2 * g, "2 times as long"),
        (lambda g: 0 * g, "cosine of nan"),
        (lambda g: np.where(g > 2, np.nan, g), "NaN or infinite"),
    ],
)
def test_an_approximate_gradient_needs_the_direction_and_the_length(change, words):
    gradient = np.random.default_rng(0).standard_normal(1000)
    name = "the gradient of 'w'"
    with np.errstate(all="ignore"):
        found = " ".join(
            m.message for m in cosines.misses({name: change(gradient)}, {name: gradient})
        )
    assert words in found if words else not found


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_shows_on_a_terminal_alone_and_is_wiped(stream, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_INTERVAL", 0.001)
    report = progress.report

    def report_and_wait(doing):
        report(doing)
        deadline = time.monotonic() + 30
        while stream is Terminal and "verif" in doing and doing not in sys.stderr.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.001)

    monkeypatch.setattr(progress, "report", report_and_wait)
    export(Wide(), (X,), tmp_path)
    shown = sys.stderr.getvalue()
    if stream is Terminal:
        assert "verifying 'forward', call 1 of" in shown
        assert shown.endswith(" \r")
    else:
        assert not shown
