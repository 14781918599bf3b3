"""Standalone models on a plain runtime, beside PyTorch's answers and the Python loop."""

import shutil
from itertools import cycle, islice

import numpy as np
import pytest
from safetensors.numpy import load_file

import trainmod
from tests.conformance.app import App
from tests.conformance.checks import (
    assert_close,
    assert_identical,
    optimizer_for,
    refused,
    run_python,
    state,
    train,
)
from tests.conformance.recordings import OPTIMIZERS
from tests.support import ROOT, SUFFIXES

pytestmark = pytest.mark.once_a_lowering

LR = OPTIMIZERS["AdamW"]["lr"]
COUNTER = "__trainmod_random_state__"
MODELS = ("train", "evaluate", "predict")


@pytest.fixture
def app_of(recordings, backend):
    return lambda name, optimizer="AdamW": App(recordings.standalone(name, backend, optimizer))


def call(app, title, batch, state, lr=LR):
    """Run one of the models on as many of the batch's tensors as it takes."""
    count = sum(
        not x["name"].startswith("trainmod_") for x in app.listing["models"][title]["inputs"]
    )
    return app.run(title, *batch[:count], state, *([np.float32([lr])] * (title == "train")))


def assert_fails(app, title, batch, state, reason, lr=LR):
    """The run fails. Only ONNX Runtime's errors can carry a reason."""
    with pytest.raises(Exception, match=reason if app.is_onnx else "(?i)fail|expects") as caught:
        call(app, title, batch, state, lr)
    # These would come from the test itself, unless ExecuTorch 1.6 is refusing another rank.
    is_own = isinstance(caught.value, AssertionError | KeyError | ValueError)
    assert not is_own or "the method expects rank" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("classifier", "AdamW"),
        ("recurrent", "AdamW"),
        ("batchnorm", "SGD"),
        ("tagger", "AdamW"),
        ("regressor", "SGD"),
        ("echo", "SGD"),
    ],
)
def test_training_follows_pytorch(app_of, recordings, backend, name, optimizer):
    case, app = recordings.case(name, backend), app_of(name, optimizer)
    run, losses, outputs = case.runs[optimizer], [], {}
    for step in case.steps:
        fed = {at: outputs[key] for at, key in case.feedback["forward"].items() if outputs}
        batch = [fed.get(at, given) for at, given in enumerate(step.inputs)]
        outputs = app.train(batch, OPTIMIZERS[optimizer]["lr"])
        losses.append(outputs["loss"])
    np.testing.assert_allclose(losses, run.losses, rtol=1e-3)
    expected = run.parameters["forward"] | run.buffers
    assert_close(app.tensors(expected), expected, tolerance=1e-3)
    evaluated = app.run("evaluate", *case.batch, app.state)
    assert_close(evaluated, run.eval_outputs, tolerance=1e-3)
    if "predict" in app.listing["models"]:
        by_name = dict(zip(case.input_names["forward"], case.batch, strict=True))
        needed = [by_name[x["name"]] for x in app.listing["models"]["predict"]["inputs"][:-1]]
        predicted = app.run("predict", *needed, app.state)
        assert_close(predicted, {key: evaluated[key] for key in predicted})


def test_a_hundred_steps_with_dropout_follow_the_python_loop(app_of, dropout):
    app, batches = app_of("dropout"), list(islice(cycle(dropout.batches), 100))
    batches = [[x[: 8 - step % 3] for x in batch] for step, batch in enumerate(batches)]
    with dropout.load(seed=0) as module:
        losses = train(module, batches)
        np.testing.assert_allclose([app.train(b, LR)["loss"] for b in batches], losses, rtol=2e-3)
        assert_close(app.tensors(state(module)), state(module), tolerance=2e-3)


def test_a_run_moves_between_an_app_and_python(app_of, dropout, tmp_path):
    app, there, back = app_of("dropout"), tmp_path / "there", tmp_path / "back"
    with dropout.load(seed=0) as module:
        expected = train(module, dropout.batches[:9])
    losses = [app.train(batch, LR)["loss"] for batch in dropout.batches[:3]]
    trainmod.state_to_checkpoint(app.folder, app.state, there)
    assert trainmod.checkpoint_to_state(app.folder, there).tobytes() == app.state.tobytes()
    with dropout.load(seed=5) as module:
        optimizer = optimizer_for(module)
        optimizer.lr = 2 * LR
        trainmod.load_checkpoint(there, module, optimizer)
        assert optimizer.lr == 2 * LR  # the state does not know the app's
        optimizer.lr = LR
        losses += train(module, dropout.batches[3:6], optimizer)
        trainmod.save_checkpoint(back, module, optimizer)
    app.state = trainmod.checkpoint_to_state(app.folder, back)
    trainmod.state_to_checkpoint(app.folder, app.state, there)
    assert_identical(load_file(there), load_file(back))
    losses += [app.train(batch, LR)["loss"] for batch in dropout.batches[6:9]]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize("start", [2**24 - 2, 2**48 - 2, 2**62 + 1])
def test_counters_stay_exact(app_of, dropout, tmp_path, start):
    app, file = app_of("dropout"), tmp_path / "checkpoint"
    with dropout.load(seed=0) as module:
        optimizer = optimizer_for(module)
        optimizer.load_state_dict(optimizer.state_dict() | {"step": start})
        module.named_buffers()["norm.num_batches_tracked"][...] = -start
        module._state()[COUNTER][2:] = 2**24 - 2, 7
        trainmod.save_checkpoint(file, module, optimizer)
        app.state = trainmod.checkpoint_to_state(app.folder, file)
        losses = [app.train(batch, LR)["loss"] for batch in dropout.batches[:5]]
        np.testing.assert_allclose(losses, train(module, dropout.batches[:5], optimizer), rtol=1e-4)
        trainmod.state_to_checkpoint(app.folder, app.state, file)
        optimizer = optimizer_for(module)
        trainmod.load_checkpoint(file, module, optimizer)
    assert optimizer.state_dict()["step"] == start + 5
    assert load_file(file)["norm.num_batches_tracked"] == 5 - start
    assert load_file(file)[COUNTER][2:].tolist() == [3, 8]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_step_whose_loss_is_not_finite_changes_no_bit(app_of, dropout, bad):
    app = app_of("dropout")
    app.train(dropout.batch, LR)
    app.state[:4] = -0.0, 1e-42, -1e-42, np.nan if np.isnan(bad) else 1
    before, (x, target) = app.state.tobytes(), dropout.batch
    assert not np.isfinite(app.train((x, target + np.float32(bad)), LR)["loss"])
    assert app.state.tobytes() == before


def test_a_step_whose_gradient_is_not_finite_changes_no_bit(app_of, regressor):
    app = app_of("regressor", "SGD")
    before, (x, target) = app.state.tobytes(), regressor.batch
    assert np.isfinite(app.train((np.where(np.arange(8)[:, None], x, 0), target), LR)["loss"])
    assert app.state.tobytes() == before
    app.train(regressor.batch, LR)
    assert app.state.tobytes() != before


@pytest.mark.parametrize("title", MODELS)
def test_another_state_is_refused(app_of, classifier, title):
    app, other = app_of("classifier"), app_of("other_base").state
    assert other.shape == app.state.shape
    for wrong in (other, np.zeros_like(other), other * np.nan, app.state.byteswap()):
        assert_fails(app, title, classifier.batch, wrong, "another model")
    for wrong in (app.state[:-1], app.state[:0], np.tile(app.state, 2)):
        assert_fails(app, title, classifier.batch, wrong, "trainmod_state")
    call(app, title, classifier.batch, app.state)


@pytest.mark.parametrize("title", ["train", "evaluate"])
@pytest.mark.parametrize("label", [4, -1, 2**32, -(2**63)])
def test_a_label_out_of_range_is_refused(app_of, classifier, title, label):
    app, (x, labels) = app_of("classifier"), classifier.batch
    wrong = np.where(np.arange(8) == 5, label, labels)
    assert_fails(app, title, (x, wrong), app.state, "label is out of range.*from 0 to 3")


@pytest.mark.parametrize("title", MODELS)
def test_a_token_out_of_range_is_refused(app_of, tagger, title):
    app, (tokens, *rest) = app_of("tagger"), tagger.batch
    for wrong in (tokens - 11, tokens + 11):
        assert_fails(app, title, (wrong, *rest), app.state, "tokens is out of range")


@pytest.mark.parametrize("lr", [-0.1, np.nan, np.inf])
def test_an_impossible_rate_is_refused(app_of, classifier, lr):
    app = app_of("classifier")
    assert_fails(app, "train", classifier.batch, app.state, "trainmod_lr must be", lr)


@pytest.mark.parametrize("title", ["train", "evaluate"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 6), (1, 2)],  # under the least
        [(0, 6), (0, 2)],
        [(33, 6), (33, 2)],
        [(8, 6), (1, 2)],  # would broadcast
        [(4, 6), (8, 2)],
        [(8, 6), (8, 1)],
        [(8, 3), (8, 2)],
        [(4, 12), (4, 2)],
        [(48,), (8, 2)],
    ],
    ids=str,
)
def test_sizes_that_python_refuses_are_refused(app_of, dropout, title, shapes):
    app = app_of("dropout")
    assert_fails(app, title, [np.ones(shape, np.float32) for shape in shapes], app.state, ".")
    assert np.isfinite(call(app, title, dropout.batch, app.state)["loss"])


def test_load_says_what_the_folder_and_its_files_are(app_of, tmp_path):
    app = app_of("classifier")
    train_model = app.folder / app.listing["models"]["train"]["file"]
    moved = shutil.copy(train_model, tmp_path / "moved")
    for source in (app.folder, *app.folder.iterdir(), moved, train_model.read_bytes()):
        with refused(trainmod.ArtifactError, "export_standalone", "state_to_checkpoint"):
            trainmod.load(source)


def test_the_conversions_import_neither_the_compiler_nor_a_runtime(app_of, tmp_path):
    script = (
        "import sys, trainmod; folder, file = sys.argv[1:];"
        "trainmod.state_to_checkpoint(folder, folder + '/state.bin', file);"
        "trainmod.checkpoint_to_state(folder, file); print(*sys.modules)"
    )
    imported = run_python("-c", script, app_of("classifier").folder, tmp_path / "file").split()
    heavy = {"torch", "sympy", "onnx", "onnxruntime", "executorch", "trainmod.ir"}
    assert "trainmod.standalone" in imported and not heavy.intersection(imported)


def test_a_folder_of_version_1_trains_and_converts(backend, tmp_path):
    """The fixture is `y = w @ tanh(F @ x)` with a squared error, and SGD with momentum 0.5."""
    kind = SUFFIXES[backend].lstrip(".") or "onnx"
    app = App(ROOT / "tests" / "fixtures" / f"standalone_v1_{kind}")
    frozen, w = np.sin(np.arange(80.0)).reshape(4, 20), np.array([1, -2, 3, -4]) / 4
    x, y, velocity = (
        np.linspace(-1, 1, 60, dtype=np.float32).reshape(3, 20),
        np.float32([1, 0, 2]),
        0,
    )
    hidden = np.tanh(x @ frozen.T)
    for _ in range(2):
        error = hidden @ w - y
        assert app.train((x, y), 0.1)["loss"] == pytest.approx(np.mean(error**2), rel=1e-4)
        velocity = 0.5 * velocity + 2 * error @ hidden / 3
        w = w - 0.1 * velocity
    assert_close(app.run("predict", x, app.state), {"prediction": hidden @ w})
    file = trainmod.state_to_checkpoint(app.folder, app.state, tmp_path / "checkpoint")
    saved = load_file(file)
    assert_close({"w": saved["w"]}, {"w": w})
    assert_close({"v": saved["__trainmod_optimizer__/momentum_buffer/w"]}, {"v": velocity})
    assert trainmod.checkpoint_to_state(app.folder, file).tobytes() == app.state.tobytes()
