"""Tables whose gradients a module makes from a batch's rows, against PyTorch."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import trainmod
from tests.executorch.support import upstream_losses
from tests.onnxruntime.programs import training_api
from tests.support import SUFFIXES
from trainmod import optim

ROWS = 40_000
AS_ROWS = {"plain", "padded", "twice", "thrice", "bag", "counted", "indexed", "small"}


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Embedding(ROWS, 24)
        self.padded = nn.Embedding(300, 3, padding_idx=2)
        self.twice = nn.Embedding(300, 3)
        self.thrice = nn.Embedding(300, 3)
        self.bag = nn.EmbeddingBag(300, 3)
        self.counted = nn.Embedding(300, 3, scale_grad_by_freq=True)
        self.indexed = nn.Parameter(torch.randn(300, 2, 3))
        self.small = nn.Embedding(3, 3)
        self.tied = nn.Embedding(300, 3)
        self.decayed = nn.Embedding(300, 3)

    def forward(self, ids):
        few = ids % 300
        parts = [
            self.plain(ids),
            self.padded(few),
            self.twice(few) * self.twice(few[:, :1]),
            self.thrice(few) * self.thrice(few // 2) + self.thrice(299 - few),
            self.bag(few),
            self.counted(few),
            self.indexed[-few],
            self.small(few % 3),
            F.linear(self.tied(few), self.tied.weight) / 8,
            self.decayed(few) + self.decayed.weight.square().mean(),
        ]
        return sum(part.sin().mean() for part in parts)


class Other(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.plain = tables.plain

    def forward(self, ids):
        return self.plain(ids.flip(0) // 2).cos().sum()


def batch(seed, size=4):
    ids = np.random.default_rng(seed).integers(ROWS, size=(size, 3))
    ids[0] = 2, 2, ROWS - 1
    return (ids,)


def assert_right(module, model, inputs, method="forward"):
    module.execute_forward_backward(method, inputs)
    model.zero_grad()
    (model if method == "forward" else Other(model))(torch.from_numpy(*inputs)).backward()
    for name, gradient in module.named_gradients(method).items():
        expected = model.get_parameter(name).grad
        assert_allclose(gradient, expected, atol=2e-6, rtol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = Tables()

    @functools.cache
    def export(backend, dynamic=True):
        path = tmp_path_factory.mktemp("rows") / f"tables{SUFFIXES[backend]}"
        example = tuple(map(torch.from_numpy, batch(0)))
        sizes = ({0: torch.export.Dim("batch", max=400)},)
        trainmod.export(
            {"forward": model, "other": Other(model)},
            {"forward": example, "other": example},
            path,
            dynamic_shapes={"forward": sizes, "other": sizes} if dynamic else None,
            verify=False,
        )
        return path, model

    return export


@pytest.mark.parametrize("dynamic", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_each_kind_of_lookup_is_right_and_gives_rows(exported, backend, dynamic):
    path, model = exported(backend, dynamic)
    with trainmod.load(path, threads=1) as module:
        tables = module._manifest.methods["forward"].row_gradients
        assert {fqn.removesuffix(".weight") for fqn in tables} == AS_ROWS
        for seed, size in enumerate([4, 1, 400, 7] if dynamic else [4, 4]):
            assert_right(module, model, batch(seed, size))
            module.evaluate("forward", batch(seed, size))
            assert_right(module, model, batch(seed + 9, size), "other")


def test_what_is_written_into_a_gradient_never_reaches_the_next_step(exported, backend):
    path, model = exported(backend)
    with trainmod.load(path, threads=1) as module:
        module.execute_forward_backward("other", batch(0))
        held = module.named_gradients("other")["plain.weight"]
        tensor = torch.from_numpy(held)
        for seed, where in enumerate([(12_345, 7), slice(None), 0, -1, slice(None, None, 997)]):
            tensor[where] = np.nan
            assert_right(module, model, batch(seed), "other")
            assert_array_equal(held, module.named_gradients("other")["plain.weight"])
        with pytest.raises(trainmod.InputError, match="out of range"):
            module.execute_forward_backward("other", (np.full((4, 3), 4 * ROWS),))
        held[5] = 1
        assert_right(module, model, batch(7), "other")


@pytest.mark.thorough
def test_clipped_training_follows_pytorch_through_a_save(exported, backend, tmp_path):
    path, model = exported(backend)
    model = copy.deepcopy(model)
    theirs = torch.optim.SGD(model.parameters(), lr=0.5)
    with trainmod.load(path, threads=1) as module:
        ours = optim.SGD(module.named_parameters(), lr=0.5)
        for seed in range(3):
            assert_right(module, model, batch(seed))
            gradients = module.named_gradients()
            optim.clip_grad_norm(gradients, 0.1)
            optim.clip_grad_value(gradients, 1e-3)
            ours.step(gradients)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            theirs.step()
        saved = module.save(tmp_path / path.name)
    with trainmod.load(saved, threads=1) as module:
        assert_right(module, model, batch(0))


def pytorch_losses(model, optimizer, **options):
    model = copy.deepcopy(model)
    optimizer, losses = optimizer(model.parameters(), **options), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.from_numpy(*batch(0)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["executorch"])
def test_executorchs_own_trainer_gets_dense_gradients_also_after_a_save(
    exported, backend, tmp_path
):
    path, model = exported(backend)
    with trainmod.load(path, threads=1) as module:
        module.execute_forward_backward("forward", batch(0))
        saved = module.save(tmp_path / path.name)
    losses = upstream_losses(saved, [(torch.from_numpy(*batch(0)),)] * 3)
    assert_allclose(losses, pytorch_losses(model, torch.optim.SGD, lr=0.1), atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["onnxruntime-training"])
def test_onnx_runtimes_own_trainer_gets_dense_gradients(exported, backend):
    api = training_api()
    path, model = exported(backend)
    state = api.CheckpointState.load_checkpoint(path / "checkpoint")
    module = api.Module(path / "training_model.onnx", state)
    optimizer, losses = api.Optimizer(path / "optimizer_model.onnx", module), []
    for _ in range(3):
        losses.append(float(module(*batch(0))))
        optimizer.step()
        module.lazy_reset_grad()
    assert_allclose(losses, pytorch_losses(model, torch.optim.AdamW), atol=1e-5)
