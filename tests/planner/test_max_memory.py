"""`max_memory`: what it takes, what it refuses, and that the results stay the same."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import trainmod
from tests.planner import models
from tests.planner.support import least_budget, planned_peak
from tests.support import SUFFIXES
from trainmod import cli

MB = 10**6


class Net(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.net = classifier.net

    def forward(self, x):
        return self.net(x)


def noisy_net(rows=2048):
    def block():
        return nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2)

    model = models.Classifier(*(layer for _ in range(6) for layer in block()), nn.Linear(32, 3))
    return model, (torch.randn(rows, 32), torch.randint(3, (rows,)))


def tiny():
    return models.Classifier(nn.Linear(4, 3)), (torch.randn(5, 4), torch.randint(3, (5,)))


def two_steps(path, batch):
    with trainmod.load(path, seed=1, threads=1) as module:
        for _ in range(2):
            outputs = module.execute_forward_backward("forward", batch)
            evaluated = module.evaluate("forward", batch)
            predicted = module.predict("forward", batch[:1])
        named = module.named_gradients() | module.named_buffers()
        return [x.copy() for x in (*outputs, *evaluated, *predicted, *named.values())]


@pytest.mark.parametrize(
    ("build", "suffix"),
    [
        (noisy_net, ".onnx"),
        pytest.param(noisy_net, ".pte", marks=pytest.mark.thorough),
        pytest.param(noisy_net, "", marks=pytest.mark.thorough),
        pytest.param(lambda: models.lstm(512, 16), ".pte", marks=pytest.mark.thorough, id="lstm"),
    ],
)
def test_the_least_budget_gives_the_same_masks_statistics_and_gradients(build, suffix, tmp_path):
    model, batch = build()
    roomy, tight = tmp_path / f"roomy{suffix}", tmp_path / f"tight{suffix}"
    least = least_budget(model, batch, tight)
    assert not tight.exists()
    trainmod.export(model, batch, roomy, max_memory=1e12, verify=False)
    trainmod.export(model, batch, tight, max_memory=least, verify=False)
    assert planned_peak(tight) <= least < planned_peak(roomy)
    for found, expected in zip(two_steps(tight, batch), two_steps(roomy, batch), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.thorough
def test_a_larger_budget_recomputes_less(tmp_path):
    model, batch = noisy_net(rows=16384)
    path = tmp_path / "model.onnx"
    least, sizes = least_budget(model, batch, path), []
    for budget in (least, least + 25 * MB, 10**12):
        trainmod.export(model, batch, path, max_memory=budget, verify=False)
        assert planned_peak(path) <= budget
        sizes.append(path.stat().st_size)
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize("budget", [0, -1, True, "200MB", float("nan"), float("inf"), [1]], ids=str)
def test_what_is_no_number_of_bytes_is_refused(budget, tmp_path):
    with pytest.raises(trainmod.InputError, match="max_memory must be a positive number"):
        trainmod.export(*tiny(), tmp_path / "model.onnx", max_memory=budget)


def test_a_size_with_no_maximum_is_refused(tmp_path):
    rows = torch.export.Dim("rows")
    with pytest.raises(trainmod.ExportError, match="'rows' has no maximum"):
        trainmod.export(
            *tiny(), tmp_path / "m.onnx", dynamic_shapes=({0: rows}, {0: rows}), max_memory=10**9
        )


def test_inspect_shows_the_planned_peak_of_a_saved_module(backend, tmp_path, capsys):
    path, saved = (tmp_path / f"{name}{SUFFIXES[backend]}" for name in ("model", "saved"))
    trainmod.export(*tiny(), path, max_memory=np.int64(50 * MB), verify=False)
    with trainmod.load(path) as module:
        module.save(saved)
        module.export_inference(tmp_path / f"deployed{SUFFIXES[backend] or '.onnx'}")
    cli.main(["inspect", "--json", str(saved)])
    report = json.loads(capsys.readouterr().out)
    assert MB < report["planned_peak"] <= report["max_memory"] == 50 * MB
    cli.main(["inspect", str(saved)])
    assert f"planned peak {report['planned_peak']:,} bytes" in capsys.readouterr().out


@pytest.mark.thorough
def test_methods_share_one_budget(backend, tmp_path):
    first, batch = noisy_net()
    methods = {"forward": first, "short": models.Classifier(*first.net[:8]), "encode": Net(first)}
    batches = {"forward": batch, "short": batch, "encode": batch[:1]}
    path, options = tmp_path / f"model{SUFFIXES[backend]}", {"inference_methods": ["encode"]}
    least = least_budget(methods, batches, path, **options)
    assert least > least_budget(first, batch, path)
    assert (
        planned_peak(trainmod.export(methods, batches, path, max_memory=least, **options)) <= least
    )
