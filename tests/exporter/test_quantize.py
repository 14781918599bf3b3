"""`quantize=`. Each export is verified against the rounded model as it is written."""

import copy
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainmod
from tests.conformance.checks import run_stock
from tests.exporter.agreement import autograd, export
from tests.support import BACKENDS
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.passes.narrow import rounding

WORDS, WIDTH = 300, 120
# The share of float32's bytes that the matrices may take, and the gradient's least cosine.
MODES = {"int8": (0.3, 0.999), "int4": (0.2, 0.9), "int8-dynamic": (0.3, 0.99)}


class LanguageModel(nn.Module):
    """A tied table and head, a linear layer, and one that is laid out as GPT-2's are."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH)
        self.up = nn.Linear(WIDTH, 500)
        self.down = nn.Parameter(torch.randn(500, WIDTH) / 20)
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.adapter(x)
        logits = F.linear(x + F.gelu(self.up(x)) @ self.down, self.table.weight) / 8
        return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()), logits


def ids(rows=3):
    return (torch.randint(WORDS, (rows, 5), generator=torch.Generator().manual_seed(rows)),)


def size(path):
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def frozen_bytes(model):
    return sum(4 * x.numel() for x in model.parameters() if not x.requires_grad)


def cosine(module, model, batch):
    module.execute_forward_backward("forward", batch)
    _, exact = autograd(model, batch, torch.float64)
    ours, theirs = (
        np.concatenate([x.ravel() for x in gradients.values()])
        for gradients in (module.named_gradients(), exact)
    )
    return ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "mode",
    ["int4", *(pytest.param(m, marks=pytest.mark.thorough) for m in ("int8", "int8-dynamic"))],
)
def test_a_file_is_small_and_near_the_model_which_is_unchanged(backend, mode, tmp_path):
    model, (share, least) = LanguageModel(), MODES[mode]
    before = copy.deepcopy(model.state_dict())
    path = export(model, ids(), tmp_path, backend, quantize=mode)
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert size(path) < share * frozen_bytes(model) + 100_000
    with trainmod.load(path) as module:
        assert cosine(module, model, ids()) > least


@pytest.mark.thorough
def test_every_way_out_gives_the_same_outputs(backend, tmp_path):
    mode = "int8-dynamic" if backend == "onnxruntime-training" else "int4"
    shapes = [{0: torch.export.Dim("rows", max=9)}]
    path = export(LanguageModel(), ids(), tmp_path, backend, quantize=mode, dynamic_shapes=shapes)
    saved, inference = tmp_path / f"saved{path.suffix}", tmp_path / f"plain{path.suffix or '.onnx'}"
    with trainmod.load(path) as module:
        module.execute_forward_backward("forward", ids(7))
        trainmod.optim.SGD(module.named_parameters(), lr=1).step(module.named_gradients())
        (logits,) = module.predict("forward", ids(1))
        module.save(saved)
        module.export_inference(inference)
    with trainmod.load(saved) as module:
        np.testing.assert_allclose(module.evaluate("forward", ids(1))[1], logits, atol=1e-5)
    (plain,) = run_stock(inference, {"ids": ids(1)[0].numpy()})
    np.testing.assert_allclose(plain, logits, atol=1e-4)
    assert size(inference) < size(saved) < size(path) + 20_000


def test_a_checkpoint_goes_between_roundings_of_one_base(tmp_path):
    model, checkpoint = LanguageModel(), tmp_path / "adapter.safetensors"
    with trainmod.load(export(model, ids(), tmp_path, quantize="int4", verify=False)) as module:
        module.named_parameters()["adapter.0.bias"][:] = 7
        trainmod.save_checkpoint(checkpoint, module)
    with trainmod.load(export(model, ids(), tmp_path, verify=False)) as module:
        trainmod.load_checkpoint(checkpoint, module)
        assert (module.named_parameters()["adapter.0.bias"] == 7).all()


class Assorted(nn.Module):
    """Frozen weights that are sliced, stacked, added to, masks, kernels, or hard to round."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention = nn.MultiheadAttention(72, 2, batch_first=True)
        self.recurrent = nn.GRU(72, 72, batch_first=True)
        self.convolution = nn.Conv1d(72, 72, 1)
        self.experts = nn.Parameter(torch.randn(3, 72, 72) / 8)
        self.positions = nn.Parameter(torch.randn(100, 72))
        self.merged = nn.Parameter(torch.randn(72, 72) / 8)
        self.extreme = nn.Parameter(torch.randn(72, 72) / 8)
        self.infinite = nn.Parameter(torch.randn(72, 72))
        self.register_buffer("mask", torch.randn(72, 72))
        self.requires_grad_(False)
        self.extreme[:3] *= torch.tensor([[0], [1e-42], [1e30]])
        self.infinite[0, :2] = torch.tensor([torch.inf, torch.nan])
        self.low_rank = nn.Parameter(torch.randn(72, 2) / 8)

    def forward(self, x):
        x = F.linear(x + self.positions[:3], self.merged + self.low_rank @ self.low_rank.T)
        x = x + self.attention(x, x * 2, x * 2)[0] + self.recurrent(x)[0]
        x = x + self.convolution(x.mT).mT + F.linear(x, self.extreme).tanh() + self.mask[:3]
        x = x + x @ self.experts[1] + (x.transpose(0, 1) @ self.experts).transpose(0, 1)
        return (x + self.infinite[1:4]).square().mean()


@pytest.mark.thorough
def test_weights_of_every_kind(backend, tmp_path):
    mode = dict(zip(BACKENDS, ("int4", "int8", "int8-dynamic"), strict=True))[backend]
    export(Assorted(), (torch.randn(2, 3, 72),), tmp_path, backend, quantize=mode)


@pytest.mark.thorough
def test_only_matrices_are_rounded():
    front_end = TorchFrontEnd(Assorted(), example_inputs=(torch.randn(2, 3, 72),), quantize="int8")
    assert set(front_end.trace().stored_bytes) == {
        *("attention.in_proj_weight", "attention.out_proj.weight"),
        *("recurrent.weight_ih_l0", "recurrent.weight_hh_l0"),
        *("experts", "positions", "merged", "extreme"),
    }


def test_the_smallest_layers_get_more_bits():
    model = nn.Sequential(*map(nn.Linear, (64, 64, 256), (64, 256, 512))).requires_grad_(False)
    model.append(nn.Linear(512, 1))
    model.register_forward_hook(lambda _module, _inputs, y: y.sum())
    traced = TorchFrontEnd(model, example_inputs=(torch.randn(2, 64),), quantize="int4").trace()
    bits = [8 * n / traced.frozen[name].size for name, n in traced.stored_bytes.items()]
    assert bits == [8.5, 6, 5]


@pytest.mark.thorough
def test_a_weight_that_another_method_trains_is_not_rounded(tmp_path):
    models = {"adapt": LanguageModel(), "tune": LanguageModel()}
    models["tune"].up.requires_grad_()
    path = export(models, dict.fromkeys(models, ids()), tmp_path, quantize="int4")
    with trainmod.load(path) as module:
        assert (module.named_parameters("tune")["up.weight"] == models["tune"].up.weight).all()


def test_nothing_to_round_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="changed nothing"):
        export(LanguageModel().requires_grad_(), ids(), tmp_path, quantize="int8", verify=False)


@pytest.mark.parametrize("mode", ["int2", "INT8", True, 8, ["int8"]])
def test_an_unknown_mode_is_refused(mode, tmp_path):
    with pytest.raises(trainmod.InputError, match="'int8', 'int4', 'int8-dynamic'"):
        export(LanguageModel(), ids(), tmp_path, quantize=mode)


def test_a_wrong_rounding_is_caught(tmp_path, monkeypatch):
    right = rounding.to_int4
    monkeypatch.setattr(rounding, "to_int4", lambda matrix, **_: right(matrix[::-1]))
    with pytest.raises(trainmod.ExportError, match="far from its own values"):
        export(LanguageModel(), ids(), tmp_path, quantize="int4")


@pytest.mark.thorough
def test_a_base_stays_in_its_file_which_may_be_replaced_but_not_overwritten(backend, tmp_path):
    model = LanguageModel()
    model.table = nn.Embedding(20_000, WIDTH).requires_grad_(False)
    path = export(model, ids(), tmp_path, backend, quantize="int8", verify=False)
    with trainmod.load(path) as module:
        module.save(path)
        loss, logits = module.evaluate("forward", ids())
    with trainmod.load(path) as module:
        assert module.execute_forward_backward("forward", ids())[0] == pytest.approx(loss)
        np.testing.assert_allclose(module.predict("forward", ids())[0], logits, atol=1e-5)
        os.truncate(path / "checkpoint" if path.is_dir() else path, 1000)
        with pytest.raises(trainmod.ArtifactError, match="overwritten"):
            module.execute_forward_backward("forward", ids())
