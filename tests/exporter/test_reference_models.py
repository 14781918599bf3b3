"""The models that the project is measured on, on every backend."""

import numpy as np
import pytest
import torch

import trainmod
from benchmarks.reference import models as reference
from tests.exporter.agreement import assert_right, call, export

NAMES = [
    *("xor", "mlp", "cnn", "cnn_batchnorm", "cnn_groupnorm", "keyword_spotter"),
    *("vit", "autoencoder", "lstm_state", "gru_tagger", "recommender"),
    *("gpt2_tied", "llama_lora_small"),
]
MEDIUM = ["resnet", "mobilenet_v2"]
LARGE = ["minilm", "smollm_lora"]


def test_every_reference_model_is_listed():
    assert set(reference.CASES) == {*NAMES, *MEDIUM, *LARGE}


@pytest.mark.parametrize(
    "name",
    [
        *NAMES,
        *(pytest.param(n, marks=pytest.mark.thorough) for n in MEDIUM),
        *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE),
    ],
)
def test_gradients_and_ten_steps_follow_pytorch(name, backend, tmp_path):
    case = reference.build(name)
    model = case.module
    with trainmod.load(export(model, case.batch(), tmp_path, backend, verify=False)) as module:
        assert_right(module, model, case.batch)
        for fqn, buffer in module.named_buffers().items():
            buffer[...] = model.get_buffer(fqn).numpy()
        ours = trainmod.optim.SGD(module.named_parameters(), 1e-4, momentum=0.9)
        theirs = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        for _ in range(10):
            batch = case.batch()
            loss = module.execute_forward_backward("forward", batch)[0]
            ours.step(module.named_gradients())
            theirs.zero_grad()
            expected = call(model, batch)[0]
            expected.backward()
            theirs.step()
            np.testing.assert_allclose(loss, expected.item(), rtol=2e-3)
        for fqn, buffer in module.named_buffers().items():
            np.testing.assert_allclose(buffer, model.get_buffer(fqn), rtol=1e-2, atol=1e-3)
        expected = call(model.eval(), batch)[0].item()
        np.testing.assert_allclose(module.evaluate("forward", batch)[0], expected, rtol=2e-3)
