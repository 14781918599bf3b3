"""The artifacts of `generate_artifacts` train to the same losses by way of `from_onnx`."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trainmod
from tests.exporter.agreement import export
from trainmod.backends.onnxruntime import runtime

needs_training_build = pytest.mark.skipif(
    runtime.problem(training=True) is not None, reason="the oracle is the training build"
)


def losses(source, batch):
    """Those of three steps, and then of an evaluation."""
    with trainmod.load(source, threads=1) as module:
        optimizer, seen = trainmod.optim.SGD(module.named_parameters(), 0.01), []
        for _ in range(3):
            seen.append(module.execute_forward_backward("forward", batch)[0])
            optimizer.step(module.named_gradients())
        return [*seen, module.evaluate("forward", batch)[0]]


@pytest.mark.thorough
def test_the_published_run_is_reproduced(backend, shared, tmp_path):
    folder = shared / "data" / "onnxruntime_go"
    rows = np.loadtxt(folder / "inputs.csv", np.float32, delimiter=",").reshape(10, 10, 1, 4)
    targets = np.stack([rows.sum(3), np.ptp(rows, axis=3)], 3)
    path = export(trainmod.from_onnx(folder), (rows[0], targets[0]), tmp_path, backend)
    with trainmod.load(path, threads=1) as module:
        optimizer = trainmod.optim.AdamW(module.named_parameters(), 1e-3, eps=1e-6, weight_decay=0)
        total = 0
        for batch in zip(rows, targets, strict=True):
            total += module.execute_forward_backward("forward", batch)[0]
            optimizer.step(module.named_gradients())
    assert total / 100 == pytest.approx(0.125085, abs=2e-6)


@needs_training_build
@pytest.mark.thorough
def test_seizureguard_keeps_its_losses_and_its_choice_of_weights(backend, shared, tmp_path):
    folder = shared / "data" / "seizureguard"
    module = trainmod.from_onnx(folder)
    trained = [name for name, x in module.named_parameters() if x.requires_grad]
    assert trained == [f"classifier.{i}.{role}" for i in (0, 1) for role in ("weight", "bias")]
    assert not module.conv1.weight.requires_grad
    torch.manual_seed(0)
    batch = torch.randn(3, 18, 1024), torch.tensor([0, 1, 1])
    rows = {0: torch.export.Dim("rows", max=4)}
    example = tuple(x[:2] for x in batch)
    path = export(module, example, tmp_path, backend, dynamic_shapes=(rows, rows))
    np.testing.assert_allclose(losses(path, batch), losses(folder, batch), rtol=1e-4, atol=1e-6)


def test_separate_files_need_no_eval_model(shared):
    folder = shared / "data" / "seizureguard"
    files = trainmod.OrtArtifacts(
        checkpoint=(folder / "checkpoint").read_bytes(),
        training_model=folder / "training_model.onnx",
    )
    batch = torch.randn(1, 18, 1024), torch.tensor([1])
    torch.testing.assert_close(
        trainmod.from_onnx(files)(*batch), trainmod.from_onnx(folder)(*batch)
    )


def test_files_that_do_not_belong_together_are_refused(shared):
    ours, other = (shared / "data" / name for name in ("seizureguard", "onnxruntime_go"))
    model = ours / "training_model.onnx"
    with pytest.raises(trainmod.ArtifactError, match="checkpoint of another model"):
        trainmod.from_onnx(
            trainmod.OrtArtifacts(checkpoint=other / "checkpoint", training_model=model)
        )
    with pytest.raises(trainmod.ArtifactError, match="Pass their folder"):
        trainmod.from_onnx(model)


def generate(net, x, folder):
    from onnxruntime.training import artifacts

    file = io.BytesIO()
    mode = torch.onnx.TrainingMode.TRAINING
    torch.onnx.export(
        net, (x,), file, dynamo=False, training=mode, do_constant_folding=False, opset_version=17
    )
    artifacts.generate_artifacts(
        onnx.load_from_string(file.getvalue()),
        requires_grad=[name for name, _ in net.named_parameters()],
        frozen_params=[name for name, _ in net.named_buffers() if "running" in name],
        loss=artifacts.LossType.CrossEntropyLoss,
        artifact_directory=folder,
    )


@needs_training_build
@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
def test_batch_norm_and_dropout_train_as_in_the_training_model(tmp_path):
    torch.manual_seed(0)
    batch = torch.randn(6, 2, 3, 3), torch.tensor([0, 1, 2, 0, 1, 2])
    norm = nn.BatchNorm2d(3)
    for tensor in (norm.weight, norm.bias):
        nn.init.normal_(tensor)
    generate(nn.Sequential(nn.Conv2d(2, 3, 3), norm, nn.Flatten()), batch[0], tmp_path)
    path = export(trainmod.from_onnx(tmp_path), batch, tmp_path)
    np.testing.assert_allclose(losses(path, batch), losses(tmp_path, batch), rtol=1e-4)

    generate(nn.Sequential(nn.Flatten(), nn.Linear(18, 3), nn.Dropout()), batch[0], tmp_path)
    module = trainmod.from_onnx(tmp_path)
    assert module(*batch) != module(*batch)
    assert module.eval()(*batch) == module(*batch)
