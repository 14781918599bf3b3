"""Kinds of model that people have asked to train, and what is said of those that are refused."""

import importlib.util

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.ao import quantization

import trainmod
from tests.exporter.agreement import export
from tests.exporter.test_capture import Around
from tests.exporter.test_refusals import refusal


class Aware(nn.Module):
    def __init__(self, qconfig):
        super().__init__()
        torch.manual_seed(0)
        block = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU())
        quantization.fuse_modules_qat(block, ["0", "1", "2"], inplace=True)
        self.net = nn.Sequential(quantization.QuantStub(), block, nn.Flatten(), nn.Linear(12, 3))
        self.qconfig = qconfig
        quantization.prepare_qat(self, inplace=True)

    def forward(self, x, label):
        return F.cross_entropy(self.net(x), label)


def images(scale=1.0):
    return torch.randn(4, 1, 4, 4) * scale, torch.randint(3, (4,))


# Version 1 has fused observers. Those of x86 have a range for each channel of a weight.
@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("engine", "version", "backend_name"),
    [("qnnpack", 0, "onnxruntime"), ("x86", 1, "executorch"), ("x86", 0, "onnxruntime")],
)
def test_observers_follow_pytorchs(engine, version, backend_name, tmp_path):
    model = Aware(quantization.get_default_qat_qconfig(engine, version))
    if engine == "x86":
        assert "the model once before" in refusal(tmp_path, model, images()).replace(
            "prepared ", ""
        )
        model(*images())
    with trainmod.load(export(model, images(), tmp_path, backend_name)) as module:
        for inputs in (images(3.0), images(1e-4), images()):
            loss = module.execute_forward_backward("forward", inputs)[0]
            np.testing.assert_allclose(loss, model(*inputs).item(), rtol=1e-2)
        buffers = dict(model.named_buffers())
        assert any(name.endswith("min_val") for name in module.named_buffers())
        for name, ours in module.named_buffers().items():
            np.testing.assert_allclose(ours, buffers[name], rtol=1e-3, atol=1e-6, err_msg=name)


class Derivatives(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, x):
        return self.function(self.net, x).square().mean()


DERIVATIVES = {
    "marked by the caller": lambda f, x: torch.autograd.grad(f(x).sum(), x, create_graph=True)[0],
    "hessian": lambda f, x: torch.func.vmap(torch.func.hessian(lambda p: f(p)[0]))(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_loss_on_derivatives(name, tmp_path):
    x = torch.randn(3, 2, requires_grad=name == "marked by the caller")
    export(Derivatives(DERIVATIVES[name]), (x,), tmp_path)
    assert x.grad is None


def wav2vec2(**options):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 6}
    sizes |= {"conv_dim": (4,), "conv_stride": (4,), "conv_kernel": (4,), "num_hidden_layers": 1}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(mask_time_length=2, **sizes, **options)).train()


def speech(label=3, masked=True):
    inputs = {"input_values": torch.randn(2, 24), "labels": torch.tensor([[1, label], [2, -100]])}
    mask = (torch.arange(24) < torch.tensor([[24], [16]])).long()
    return inputs | {"attention_mask": mask} if masked else inputs


@pytest.mark.thorough
def test_wav2vec2_with_its_own_loss(tmp_path):
    model = wav2vec2(layerdrop=0.0, apply_spec_augment=False)
    with (
        trainmod.load(export(model, speech(), tmp_path)) as module,
        pytest.raises(trainmod.InputError, match="Label values must be <= vocab_size: 6"),
    ):
        module.execute_forward_backward("forward", speech(label=6))


def test_unsigned_integers_inside_a_model(tmp_path):
    def unsigned(x):
        wrapped = sum((x * 9e4).long().to(dtype).float() for dtype in (torch.uint16, torch.uint32))
        return x @ torch.eye(300)[:6, :6] + (wrapped > 7e4)

    export(Around(unsigned), (torch.randn(5, 4),), tmp_path)


@pytest.mark.thorough
def test_dora_at_a_real_width(tmp_path):
    peft = pytest.importorskip("peft")
    model = Around(nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 6)))
    config = peft.LoraConfig(r=2, use_dora=True, target_modules=["function.0", "function.1"])
    export(peft.inject_adapter_in_model(config, model), (torch.randn(5, 4),), tmp_path)


@pytest.mark.thorough
def test_deberta_with_its_own_loss(tmp_path):
    labels = torch.tensor([2, -100, 0])
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_labels": 3}
    config = hf.DebertaV2Config(
        vocab_size=9, num_hidden_layers=1, pooler_hidden_size=8, relative_attention=True, **sizes
    )
    model = hf.DebertaV2ForSequenceClassification(config).train()
    export(model, {"input_ids": torch.randint(9, (3, 5)), "labels": labels}, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "masked", "words"),
    [
        ({"layerdrop": 0.0}, True, ("SpecAugment", "NumPy", "apply_spec_augment=False")),
        ({"layerdrop": 0.0}, False, ("SpecAugment", "NumPy", "apply_spec_augment=False")),
        ({"apply_spec_augment": False}, False, ("LayerDrop", "layerdrop=0.0")),
    ],
)
def test_a_refusal_names_the_setting(options, masked, words, tmp_path):
    message = refusal(tmp_path, wav2vec2(**options), speech(masked=masked))
    assert all(word in message for word in words), message


def test_a_branch_on_a_draw_is_named(tmp_path):
    model = Around(lambda x: x if torch.rand(()) < 0.1 else x.tanh())
    assert "branches on a random number" in refusal(tmp_path, model)


@pytest.mark.thorough
@pytest.mark.skipif(importlib.util.find_spec("scipy") is None, reason="it needs SciPy")
def test_scipy_is_named_with_the_line_that_calls_it(tmp_path):
    from scipy import optimize, special

    def matched(x):
        return x[optimize.linear_sum_assignment(x.detach())[0]]

    for function in (matched, lambda x: x * special.logsumexp(x.detach())):
        message = refusal(tmp_path, Around(function))
        assert "SciPy" in message and "test_reported.py" in message, message
