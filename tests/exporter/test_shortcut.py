"""A small model's later steps skip most of the Python code, and none of its checks."""

import functools
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from torch import nn

import trainmod
from tests.support import SUFFIXES
from trainmod import InputError, StateError
from trainmod.module import shortcut

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LABELS, PLACES = np.array([1, 3]), np.array([0, 1])


class Net(nn.Linear):
    def forward(self, x, labels, places):
        logits = super().forward(x)
        # Only the runtime can tell whether `places + 1` is in range.
        return F.cross_entropy(logits, labels), logits.detach().index_select(1, places + 1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = Net(3, 4)

    @functools.cache
    def export(backend):
        path = tmp_path_factory.mktemp("shortcut") / f"net{SUFFIXES[backend]}"
        example = tuple(map(torch.from_numpy, (X, LABELS, PLACES)))
        return trainmod.export(model, example, path, verify=False), model

    return export


@pytest.fixture(params=["compiled", "python"])
def stepped(request, exported, backend, monkeypatch):
    """A module that has made a step, and a function that makes and checks another."""
    if request.param == "python":
        monkeypatch.setattr(shortcut, "COMPILED", False)
    elif not shortcut.COMPILED:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the extension was not compiled")
    path, model = exported(backend)

    def assert_right(inputs, x, labels=LABELS):
        outputs = module.execute_forward_backward("forward", inputs)
        loss, picked = model(*map(torch.tensor, (x, labels, PLACES)))
        (gradient,) = torch.autograd.grad(loss, model.weight)
        assert_allclose(outputs["loss"], loss.item(), rtol=1e-5, atol=1e-6)
        assert_allclose(outputs[1], picked, atol=1e-5)
        assert_allclose(module.named_gradients()["weight"], gradient, atol=1e-5)
        return outputs

    with trainmod.load(path, threads=1) as module:
        module.execute_forward_backward("forward", (X + 9, LABELS * 0, PLACES * 0))
        assert (module._methods["forward"].shortcut is None) == (request.param == "python")
        yield module, assert_right


def test_every_form_of_a_batch_gives_the_same_step(stepped):
    module, assert_right = stepped
    forms = [
        np.copy,
        np.asfortranarray,
        np.float64,
        np.ndarray.tolist,
        torch.from_numpy,
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: pickle.loads(pickle.dumps(x)),
    ]
    first = assert_right((X, LABELS, PLACES), X)
    kept = first[1].copy()
    for shift, form in enumerate(forms, 1):
        assert_right([form(X - shift), LABELS, PLACES], X - shift)
        module.evaluate("forward", (X, LABELS, PLACES))
    assert_right({"places": PLACES, "labels": LABELS.astype(np.int32), "x": X / 2}, X / 2)
    assert (first[1] == kept).all()


def test_batches_with_and_without_ignored_labels_may_alternate(stepped):
    _, assert_right = stepped
    for labels in np.array([[2, -100], [0, 0], [-100, -100], [3, 1], [-100, 0]]):
        assert_right((X, labels, PLACES), X, labels)


def test_a_bad_batch_is_refused_and_leaves_the_gradients(stepped):
    module, assert_right = stepped
    before = module.named_gradients()["weight"].copy()
    for inputs, message in [
        ((X, LABELS), "takes 3 inputs"),
        ((X, LABELS, PLACES, PLACES), "takes 3 inputs"),
        ((X.reshape(3, 2), LABELS, PLACES), "shape"),
        ((X.reshape(2, 3, 1), LABELS, PLACES), "shape"),
        ((np.ma.masked_array(X), LABELS, PLACES), "masked"),
        ((X, np.array([0.5, 1]), PLACES), "cannot hold"),
        ((X, np.array([0, 4]), PLACES), "holds 4"),
        ((X, np.array([-1, 0]), PLACES), "holds -1"),
        ((X, np.array([0, 1 << 32]), PLACES), "out of range"),
        ((X, np.array([0, 1], "M8[s]"), PLACES), "real numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            module.execute_forward_backward("forward", inputs)
        assert (module.named_gradients()["weight"] == before).all()
    assert_right((X, LABELS, PLACES), X)


def test_a_run_that_fails_is_explained_and_leaves_no_gradients(stepped):
    module, assert_right = stepped
    with pytest.raises(InputError, match="out of range"):
        module.execute_forward_backward("forward", (X, LABELS, PLACES + 5))
    with pytest.raises(StateError, match="failed"):
        module.named_gradients()
    assert_right((X, LABELS, PLACES), X)


def test_steps_go_on_after_another_load_has_changed_the_threads(stepped, exported, backend):
    _, assert_right = stepped
    with trainmod.load(exported(backend)[0], threads=2):
        assert_right((X, LABELS, PLACES), X)
    assert_right((X + 1, LABELS, PLACES), X + 1)
