"""Keras 3 models on the torch backend export as they are, with a dynamic batch."""

import pytest
import torch

import trainmod
from tests.exporter.agreement import export
from tests.support import BACKENDS

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:Layer .* was passed")]

# Keras takes seconds to trace, so only the slow run has each model on every backend.
USUAL = {
    "images": "executorch",
    "recurrent": "onnxruntime",
    "masked": "executorch",
    "attention": "onnxruntime-training",
}
CASES = [
    pytest.param(name, backend, marks=() if backend == usual else pytest.mark.slow)
    for name, usual in USUAL.items()
    for backend in BACKENDS
]


@pytest.mark.parametrize(("name", "backend"), CASES, indirect=["backend"])
def test_a_model_exports(name, backend, tmp_path):
    from tests.importing import keras_models

    model, batch = keras_models.build(name)
    rows = {0: torch.export.Dim("rows", max=8)}
    path = export(model, batch, tmp_path, backend, dynamic_shapes=(rows, rows))
    with trainmod.load(path, threads=1) as module:
        assert len(module.named_parameters()) == len(model.net.trainable_weights)
        for count in (1, 3):
            part = [x[:count] for x in batch]
            expected = model.eval()(*part).item()
            assert module.evaluate("forward", part)[0] == pytest.approx(expected, rel=1e-4)
