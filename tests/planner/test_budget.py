"""The budget is a promise: the measured private memory of a child process stays within it."""

import pytest
import torch
from torch import nn

import trainmod
from tests.planner import models
from tests.planner.support import least_budget, measured_peak, needs_proc, planned_peak
from tests.support import SUFFIXES

pytestmark = [needs_proc, pytest.mark.thorough]

MB = 10**6


@pytest.fixture
def path(backend, tmp_path):
    return tmp_path / f"model{SUFFIXES[backend]}"


@pytest.mark.parametrize(
    ("build", "budget"), [(models.transformer, 90), (models.cnn, 70), (models.lstm, 65)]
)
def test_training_stays_within_the_budget(build, budget, path):
    model, batch = build()
    trainmod.export(model, batch, path, max_memory=budget * MB, verify=False)
    planned = planned_peak(path)
    assert 0.5 * planned < measured_peak(path, batch) <= planned <= budget * MB


class Residual(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.net = nn.Sequential(nn.LayerNorm(width), up, nn.SiLU(), down)

    def forward(self, x):
        return x + self.net(x)


def test_a_deep_model_stays_within_its_budget_on_any_number_of_threads(tmp_path):
    """Its layers share sessions, and its blocks' inputs wait in the gradients."""
    model = models.Classifier(*(Residual() for _ in range(24)), nn.Linear(128, 10))
    batch, path = (torch.randn(1024, 128), torch.randint(10, (1024,))), tmp_path / "model.onnx"
    trainmod.export(model, batch, path, max_memory=100 * MB, verify=False)
    for threads in (2, 64):
        assert 70 * MB < measured_peak(path, batch, threads=threads) <= 100 * MB


@pytest.mark.once_a_lowering
def test_the_least_budget_holds_for_every_size_of_batch(path):
    model, (x, label) = models.cnn(rows=24)
    rows = torch.export.Dim("rows", max=24)
    options = {"dynamic_shapes": ({0: rows}, {0: rows}), "verify": False}
    least = least_budget(model, (x[:3], label[:3]), path, **options)
    trainmod.export(model, (x[:3], label[:3]), path, max_memory=least, **options)
    assert measured_peak(path, *((x[:n], label[:n]) for n in (5, 24, 21))) <= least


def test_frozen_weights_stay_in_their_file(path):
    frozen = [nn.Linear(2048, 2048).requires_grad_(False) for _ in range(3)]
    model = models.Classifier(nn.Linear(4, 2048), *frozen, nn.Linear(2048, 10))
    batch = torch.randn(8, 4), torch.randint(10, (8,))
    trainmod.export(model, batch, path, max_memory=45 * MB, verify=False)
    assert measured_peak(path, batch) <= 45 * MB
