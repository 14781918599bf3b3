"""`save` and `export_inference`, and what a kill or a full disk leaves of any save."""

import json
import os
from pathlib import Path

import pytest

import trainmod
from tests.conformance.checks import (
    assert_close,
    assert_identical,
    assert_outputs,
    contents,
    copied,
    in_memory,
    inference_path,
    optimizer_for,
    refused,
    replay,
    run_python,
    run_stock,
    state,
    train,
    unchanged,
)
from trainmod import ArtifactError, InputError


def test_a_saved_artifact_goes_on_from_todays_weights(case, tmp_path, pytestconfig):
    # A GPU adds up an embedding's gradient in another order at each step.
    rounding = 1e-5 if pytestconfig.getoption("providers") else 0
    path = tmp_path / f"saved{case.suffix}"
    with case.load() as module:
        replay(case, module, "SGD")
        with unchanged(module):
            module.save(path)
        with trainmod.load(path) as reloaded:
            assert reloaded.backend == case.backend
            assert_identical(state(reloaded), state(module))
            expected = pytest.approx(replay(case, module, "SGD"), rel=rounding, abs=0)
            assert replay(case, reloaded, "SGD") == expected


def test_saving_over_the_file_that_was_loaded_works(batchnorm, tmp_path):
    path = batchnorm.copy_to(tmp_path)
    with trainmod.load(path) as module:
        for batch in batchnorm.batches[:2]:
            train(module, [batch])
            module.save(path)
            with trainmod.load(path) as reloaded:
                assert_identical(state(reloaded), state(module))
    assert os.listdir(tmp_path) == [path.name]


def test_saving_leaves_the_gradients_alone(module, classifier, tmp_path):
    module.execute_forward_backward("forward", classifier.batch)
    gradients = copied(module.named_gradients())
    module.save(tmp_path / f"saved{classifier.suffix}")
    module.export_inference(inference_path(classifier, tmp_path))
    assert_identical(module.named_gradients(), gradients)


def test_the_stock_runtime_gives_predicts_values(batchnorm, tmp_path):
    path = inference_path(batchnorm, tmp_path)
    inputs = {"image": batchnorm.batch[0]}
    with batchnorm.load() as module:
        replay(batchnorm, module, "SGD")
        module.export_inference(path)
        (logits,) = module.predict("forward", inputs)
    assert_outputs(run_stock(path, inputs), {"logits": logits})
    expected = batchnorm.runs["SGD"].eval_outputs["logits"]
    assert_close({"logits": logits}, {"logits": expected}, tolerance=1e-3)


def test_an_inference_model_keeps_dynamic_shapes_and_captured_outputs(tagger, tmp_path):
    path = inference_path(tagger, tmp_path)
    with tagger.load() as module:
        module.export_inference(path)
    for step in tagger.steps[:5]:
        outputs = run_stock(path, {"tokens": step.inputs[0], "mask": step.inputs[1]})
        assert_outputs(outputs, {name: step.eval_outputs[name] for name in ("logits", "encoder")})


def test_an_inference_model_can_give_integers_and_todays_weights(echo, tmp_path):
    path = inference_path(echo, tmp_path)
    with echo.load() as module:
        replay(echo, module, "SGD")
        module.export_inference(path)
    expected = {name: echo.runs["SGD"].eval_outputs[name] for name in ("choice", "bias")}
    assert_outputs(run_stock(path, {"x": echo.batch[0]}), expected)


def test_an_inference_model_drops_nothing(dropout, tmp_path):
    path = inference_path(dropout, tmp_path)
    with dropout.load() as module:
        module.export_inference(path, ["prediction"])
    expected = {"prediction": dropout.steps[0].eval_outputs["prediction"]}
    assert_outputs(run_stock(path, {"x": dropout.batch[0]}), expected)


@pytest.mark.parametrize("names", [("first",), ("first", "logits")])
def test_an_inference_model_gives_the_outputs_asked_for(module, classifier, tmp_path, names):
    path = inference_path(classifier, tmp_path)
    module.export_inference(path, names)
    expected = {name: classifier.steps[0].eval_outputs[name] for name in names}
    assert_outputs(run_stock(path, {"x": classifier.batch[0]}), expected)


def test_any_method_can_be_the_inference_model(two_methods, tmp_path):
    path = inference_path(two_methods, tmp_path)
    step = two_methods.steps[1]
    with two_methods.load() as module:
        module.export_inference(path, method_name="reconstruct")
    assert_outputs(run_stock(path, {"x": step.inputs[0]}), {"copy": step.eval_outputs["copy"]})


def test_an_unknown_inference_output_is_refused(module, classifier, tmp_path):
    with refused(InputError, "nonsense", "logits"):
        module.export_inference(inference_path(classifier, tmp_path), ["nonsense"])
    assert not os.listdir(tmp_path)


def test_a_module_from_bytes_saves_to_a_path_with_any_letters(classifier, tmp_path):
    folder = tmp_path / "mes modèles 模型 %s #1"
    folder.mkdir()
    saved = folder / f"réseau 1{classifier.suffix}"
    with trainmod.load(in_memory(classifier.path)) as module:
        train(module, classifier.batches[:2])
        module.save(str(saved))
        module.export_inference(str(inference_path(classifier, folder)))
        trainmod.save_checkpoint(str(folder / "état 1.safetensors"), module)
        expected = module.predict("forward", classifier.batch[:1])
    with trainmod.load(str(saved)) as module:
        trainmod.load_checkpoint(str(folder / "état 1.safetensors"), module)
        predicted = module.predict("forward", classifier.batch[:1])
    stock = run_stock(inference_path(classifier, folder), {"x": classifier.batch[0]})
    for outputs in (predicted, stock):
        assert_outputs(outputs, {"logits": expected[0], "first": expected[1]})


def test_a_relative_path_means_the_current_folder(classifier, tmp_path, monkeypatch):
    name = classifier.copy_to(tmp_path / "here").name
    monkeypatch.chdir(tmp_path / "here")
    with trainmod.load(name) as module:
        monkeypatch.chdir(tmp_path)
        module.save(name)
        with trainmod.load(tmp_path / name) as reloaded:
            assert_identical(state(reloaded), state(module))


def test_a_destination_that_cannot_be_written_is_an_artifact_error(module, classifier, tmp_path):
    (tmp_path / "file").write_text("mine")
    for save, name in [
        (module.save, f"saved{classifier.suffix}"),
        (module.export_inference, inference_path(classifier, tmp_path).name),
        (lambda path: trainmod.save_checkpoint(path, module), "run.safetensors"),
    ]:
        with refused(ArtifactError, "file"):
            save(tmp_path / "file" / name)
    assert contents(tmp_path) == {"file": b"mine"}


def test_a_save_never_takes_the_users_other_files_with_it(module, classifier, tmp_path):
    folder = tmp_path / f"work{classifier.suffix}"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    try:
        module.save(folder)
    except ArtifactError:
        assert os.listdir(folder) == ["notes.txt"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_saved_files_get_the_usual_permissions(module, classifier, tmp_path):
    (tmp_path / "plain").touch()
    (tmp_path / "folder").mkdir()
    module.save(tmp_path / f"saved{classifier.suffix}")
    module.export_inference(inference_path(classifier, tmp_path))
    trainmod.save_checkpoint(tmp_path / "run.safetensors", module, optimizer_for(module))
    for path in tmp_path.rglob("*"):
        usual = tmp_path / ("folder" if path.is_dir() else "plain")
        assert path.stat().st_mode == usual.stat().st_mode, path


@pytest.fixture(scope="session")
def interrupted_saves(recordings, backend, tmp_path_factory):
    artifact = recordings.case("batchnorm", backend).path
    folder = tmp_path_factory.mktemp("interrupted")
    printed = run_python("-m", "tests.conformance.children.interrupted_saves", artifact, folder)
    return [json.loads(line) for line in printed.splitlines()]


def age(attempt):
    """Which save the destination now holds, whole: "old", "new", or None if there is nothing."""
    path = Path(attempt["path"])
    if not path.exists():
        return None
    for name in ("old", "new"):
        if contents(path) == contents(path.parent.parent / name / path.name):
            return name
    pytest.fail(f"neither the old save nor the new one: {attempt}")


KINDS = ["save", "export_inference", "save_checkpoint"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_at_any_moment_leaves_the_old_save_or_the_new(interrupted_saves, kind):
    attempts = [a for a in interrupted_saves if (a["kind"], a["fault"]) == (kind, "kill")]
    assert sum(attempt["ending"] == "killed" for attempt in attempts) >= 10
    assert any(attempt["ending"] == "saved" for attempt in attempts)
    for attempt in attempts:
        before = "old" if attempt["over_old"] else None
        allowed = {"killed": (before, "new"), "saved": ("new",), "refused": (before,)}
        assert age(attempt) in allowed.get(attempt["ending"], ()), attempt


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_is_an_error_that_leaves_the_old_save_and_no_litter(interrupted_saves, kind):
    attempts = [a for a in interrupted_saves if (a["kind"], a["fault"]) == (kind, "full")]
    assert len(attempts) == 8
    for attempt in attempts:
        path = Path(attempt["path"])
        if attempt["ending"] == "saved":  # it had no need to rewrite the file that was too large
            assert attempt["over_old"] and age(attempt) == "new", attempt
            continue
        assert attempt["ending"] == "refused", attempt
        expected = contents(path.parent.parent / "old") if attempt["over_old"] else {}
        assert contents(path.parent) == expected, attempt
        assert path.exists() == attempt["over_old"], attempt
