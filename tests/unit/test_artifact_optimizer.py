"""`optim.from_artifact` against ONNX Runtime's own optimizer, and a run that others published."""

import numpy as np
import onnx
import pytest
from onnxruntime.training import api, artifacts, onnxblock

import trainmod
from trainmod import optim

PUBLISHED_LOSSES = [
    0.125085, 0.097187, 0.062333, 0.024307, 0.019963,
    0.018476, 0.017160, 0.015982, 0.014845, 0.013867,
]  # fmt: skip
PUBLISHED_PREDICTIONS = [
    2.4054, 0.6951, 2.4568, 0.7069, 1.7813, 0.6298, 1.8751, 0.6311, 2.9182, 0.7623,
    2.0207, 0.6253, 2.0600, 0.5547, 1.0742, 0.3861, 1.5138, 0.5453, 2.1158, 0.5817,
]  # fmt: skip


def test_the_published_run_is_replayed(shared, tmp_path):
    import onnxruntime

    folder = shared / "data" / "onnxruntime_go"
    x = np.loadtxt(folder / "inputs.csv", np.float32, delimiter=",").reshape(10, 10, 1, 4)
    y = np.stack([x.sum(-1), np.ptp(x, -1)], -1)
    with trainmod.load(folder) as module:
        signature = module.signature()
        assert [spec.name for spec in signature.inputs] == ["input", "target"]
        assert [spec.name for spec in signature.outputs] == ["onnx::reducemean_output::5"]
        trainer = trainmod.Trainer(module, optim.from_artifact(module, 0.001))
        history = trainer.fit(list(zip(x, y, strict=True)), epochs=100, checkpoint=tmp_path / "run")
    # The published figure is the sum of ten losses over 100: a tenth of their mean.
    np.testing.assert_allclose(np.array(history["loss"][::10]) / 10, PUBLISHED_LOSSES, 0, 1e-6)

    with trainmod.load(folder) as module:
        trainmod.load_checkpoint(tmp_path / "run", module)
        path = module.export_inference(tmp_path / "model.onnx", ["output"])
    (predictions,) = onnxruntime.InferenceSession(path).run(["output"], {"input": x[0]})
    np.testing.assert_allclose(predictions.ravel(), PUBLISHED_PREDICTIONS, 0, 1e-3)


def generate(folder, optimizer, **attributes):
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        linear (float[8, 2] x) => (float[8, 2] y)
        <float[2, 2] w = {0.5, -1, 2, 0.25}, float[2] b = {1, -1}>
        { product = MatMul(x, w)  y = Add(product, b) }""")
    artifacts.generate_artifacts(
        graph,
        requires_grad=["w", "b"],
        loss=artifacts.LossType.MSELoss,
        optimizer=optimizer,
        artifact_directory=folder,
    )
    model = onnx.load(folder / "optimizer_model.onnx")
    model.ir_version = 10  # today's onnx writes one that the runtime refuses
    for attribute in model.graph.node[-1].attribute:
        if attribute.name in attributes:
            attribute.i = attributes[attribute.name]
    onnx.save(model, folder / "optimizer_model.onnx")


def batches(first, last):
    for step in range(first, last):
        yield tuple(np.random.default_rng(step).standard_normal((2, 8, 2), np.float32))


def train_natively(folder, steps):
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.05)
    for batch in steps:
        module(*batch)
        optimizer.step()
        module.lazy_reset_grad()
    return state


def assert_same_weights(module, state):
    for name, weight in module.named_parameters().items():
        np.testing.assert_allclose(weight, state.parameters[name].data, atol=3e-6)


def adamw(**options):
    return onnxblock.optim.AdamW(betas=(0.8, 0.95), eps=1e-2, weight_decay=0.3, **options)


@pytest.mark.parametrize(
    ("block", "attributes"),
    [
        (onnxblock.optim.SGD, {}),
        (onnxblock.optim.AdamW, {}),
        (adamw, {"adam_mode": 0}),
        (adamw, {"adam_mode": 1}),
        (adamw, {"adam_mode": 1, "correct_bias": 0}),
        (lambda: adamw(clip_grad=onnxblock.optim.ClipGradNorm(0.5)), {}),
    ],
)
def test_a_run_passes_from_onnx_runtime_to_us_and_back(tmp_path, block, attributes):
    generate(tmp_path, block(), **attributes)
    expected = train_natively(tmp_path, batches(0, 60))

    state = train_natively(tmp_path, batches(0, 10))
    api.CheckpointState.save_checkpoint(state, tmp_path / "checkpoint", True)
    with trainmod.load(tmp_path) as module:
        optimizer = optim.from_artifact(module, 0.05)
        trainmod.Trainer(module, optimizer).fit(batches(10, 50))
        assert_same_weights(module, train_natively(tmp_path, batches(10, 50)))
        module.save(tmp_path / "saved", optimizer=optimizer)

    resumed = train_natively(tmp_path / "saved", batches(50, 60))
    for name in ("w", "b"):
        np.testing.assert_allclose(
            resumed.parameters[name].data, expected.parameters[name].data, atol=3e-6
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda w: optim.SGD(w, momentum=0.9),
        lambda w: optim.Adam(w, weight_decay=0.1),
        lambda w: optim.AdamW(w, amsgrad=True),
        lambda w: optim.AdamW([{"params": {"w": w["w"]}, "lr": 1}, {"params": {"b": w["b"]}}]),
    ],
)
def test_an_optimizer_that_the_artifacts_cannot_hold_is_refused(tmp_path, build):
    generate(tmp_path, artifacts.OptimType.AdamW)
    with trainmod.load(tmp_path) as module, pytest.raises(trainmod.InputError, match="checkpoint"):
        module.save(tmp_path / "saved", optimizer=build(module.named_parameters()))
    assert not (tmp_path / "saved").exists()


def test_without_an_optimizer_model_it_says_so(tmp_path):
    generate(tmp_path, artifacts.OptimType.AdamW)
    (tmp_path / "optimizer_model.onnx").unlink()
    with trainmod.load(tmp_path) as module, pytest.raises(trainmod.ArtifactError, match="has none"):
        optim.from_artifact(module)
