"""`load_checkpoint(strict=False)`: an export that trains more, or whose head has grown."""

import copy
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import trainmod
from tests.unit.small_model import X, Y, snapshot, start
from trainmod import ArtifactError, InputError, Trainer, load_checkpoint, optim, save_checkpoint
from trainmod.optim import fused

BODY, HEAD = ["body.weight", "body.bias"], ["head.weight", "head.bias"]
BATCHES = [(X[i : i + 5], Y[i : i + 5]) for i in range(0, 20, 5)]


class Staged(nn.Module):
    def __init__(self, whole=False, classes=2):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 4).requires_grad_(whole), nn.Linear(4, classes)

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.head(self.body(x).tanh()), y)


@functools.cache
def artifact(suffix, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "staged" + suffix)
        example = tuple(map(torch.tensor, BATCHES[0]))
        trainmod.export(Staged(**options), example, path, verify=False)
        return path.read_bytes()


def stage(kind="AdamW", lr=0.05, settings=None, suffix=".onnx", **options):
    module = trainmod.load(artifact(suffix, **options), threads=1)
    return module, getattr(optim, kind)(module.named_parameters(), lr, **(settings or {}))


def trained(path, pair):
    Trainer(*pair).fit(BATCHES, checkpoint=path)
    return path


@pytest.mark.parametrize(
    ("kind", "settings", "suffix", "compiled"),
    [
        ("AdamW", {}, ".onnx", True),
        ("AdamW", {}, ".pte", True),
        ("Adam", {"amsgrad": True}, ".onnx", False),
        ("SGD", {"momentum": 0.9}, ".onnx", True),
    ],
)
def test_unfreezing_trains_as_pytorch_does(monkeypatch, tmp_path, kind, settings, suffix, compiled):
    monkeypatch.setattr(fused, "COMPILED", fused.COMPILED and compiled)
    head = trained(tmp_path / "head", stage(kind, 0.05, settings))
    pair = stage(kind, 0.01, settings, suffix, whole=True)
    assert load_checkpoint(head, *pair, strict=False) == (BODY, [])
    both = trained(tmp_path / "both", pair)
    module, optimizer = stage(kind, 0.01, settings, suffix, whole=True)
    load_checkpoint(both, module, optimizer)  # each weight's own count is saved too
    Trainer(module, optimizer).fit(BATCHES)

    model = Staged()
    theirs = getattr(torch.optim, kind)(model.parameters(), 0.05, **settings)
    for _ in range(3):
        for batch in BATCHES:
            theirs.zero_grad()
            model(*map(torch.tensor, batch)).backward()
            theirs.step()
        model.requires_grad_(True)
        theirs.param_groups[0]["lr"] = 0.01
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(module.named_parameters()[name], weight.detach(), atol=1e-6)


def test_a_grown_head_is_named_and_left_as_it_was(tmp_path):
    old, (module, optimizer) = stage(whole=True), stage(whole=True, classes=3)
    path = trained(tmp_path / "run", old)
    initial = snapshot(module, optimizer)
    assert load_checkpoint(path, module, optimizer, strict=False).missing == HEAD
    assert sorted(load_checkpoint(path, module, strict=False).unused) == sorted(HEAD)
    weights, state = snapshot(module, optimizer)
    for names, (expected, expected_state) in ((BODY, snapshot(*old)), (HEAD, initial)):
        for name in names:
            np.testing.assert_equal(weights[name], expected[name])
            np.testing.assert_equal(state["state"][name], expected_state["state"][name])
    assert (state["step"], state["steps"]) == (4, dict.fromkeys(HEAD, 0))
    assert copy.deepcopy(optimizer).state_dict()["steps"] == state["steps"]
    with pytest.raises(InputError, match="different numbers of updates"):
        optimizer._record()  # what `save` puts in a folder, which has one count for all


@pytest.mark.parametrize("options", [{"whole": True}, {"classes": 3}])
def test_the_strict_error_points_to_it(tmp_path, options):
    with pytest.raises(ArtifactError, match="strict=False"):
        load_checkpoint(trained(tmp_path / "run", stage()), *stage(**options))


def test_an_optimizer_that_gains_weights_and_groups(tmp_path):
    module, _ = stage(whole=True)
    head, body = ({name: module.named_parameters()[name] for name in part} for part in (HEAD, BODY))
    path = trained(tmp_path / "run", (module, optim.AdamW(head)))
    optimizer = optim.AdamW([{"params": body, "lr": 0.001}, {"params": head}], lr=0.02)
    with pytest.raises(ArtifactError, match="strict=False"):
        load_checkpoint(path, module, optimizer)
    assert load_checkpoint(path, module, optimizer, strict=False) == ([], [])
    state = optimizer.state_dict()
    assert (state["lr"], state["groups"][0]["lr"]) == (0.02, 0.001)
    assert state["steps"] == dict.fromkeys(BODY, 0)


def test_a_file_that_fits_loads_as_it_does_strictly(tmp_path):
    old, new = start(), start(seed=2)
    assert load_checkpoint(trained(tmp_path / "run", old), *new, strict=False) == ([], [])
    np.testing.assert_equal(snapshot(*new), snapshot(*old))


def test_a_plain_file_may_hold_any_part(tmp_path):
    module, _ = stage()
    values = {"head.bias": np.ones(2, np.float16), "head.weight": np.ones((2, 4), np.int32)}
    safetensors.numpy.save_file(values | {"other": np.ones(1)}, tmp_path / "plain")
    missing, unused = load_checkpoint(tmp_path / "plain", module, strict=False)
    assert (missing, sorted(unused)) == (["head.weight"], ["head.weight", "other"])
    assert (module.named_parameters()["head.bias"] == 1).all()


def test_what_would_silently_spoil_training_is_said(tmp_path):
    path = trained(tmp_path / "run", start())
    with pytest.warns(UserWarning, match="other frozen weights"):
        load_checkpoint(path, *start(frozen_value=0.25), strict=False)
    module, optimizer = start()
    optimizer.lr = optim.linear_schedule(0.1, total_steps=4)
    with pytest.warns(UserWarning, match="loaded step, 4, where it is 0"):
        load_checkpoint(path, module, optimizer, strict=False)
    with pytest.warns(UserWarning, match="no optimizer state"):
        load_checkpoint(save_checkpoint(path, module), module, optimizer, strict=False)


def test_another_kind_of_optimizer_is_refused_and_nothing_changes(tmp_path):
    pair = stage("SGD", whole=True)
    before = snapshot(*pair)
    with pytest.raises(ArtifactError, match="that of AdamW"):
        load_checkpoint(trained(tmp_path / "run", stage()), *pair, strict=False)
    np.testing.assert_equal(snapshot(*pair), before)
