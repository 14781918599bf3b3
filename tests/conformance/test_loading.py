"""`load`, `close`, and modules beside each other and beside threads."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import trainmod
from tests.conformance.checks import (
    assert_close,
    assert_identical,
    assert_outputs,
    contents,
    in_memory,
    optimizer_for,
    refused,
    run_python,
    state,
    train,
    unchanged,
)
from trainmod import InputError, StateError, TrainmodError


def assert_steps_rightly(module, case):
    step = case.steps[0]
    assert_outputs(module.execute_forward_backward("forward", step.inputs), step.outputs)
    assert_close(module.named_gradients(), step.gradients)


@pytest.mark.parametrize("form", [str, in_memory])
def test_a_source_may_be_a_string_or_bytes(classifier, form):
    with trainmod.load(form(classifier.path)) as module:
        assert isinstance(module, trainmod.TrainingModule)
        assert module.backend == classifier.backend
        assert_steps_rightly(module, classifier)


def test_training_leaves_the_callers_bytes_alone(classifier):
    source = in_memory(classifier.path)
    with trainmod.load(source) as module:
        train(module, classifier.batches[:2])
    with trainmod.load(source) as module:
        assert_steps_rightly(module, classifier)


def test_the_format_is_detected_from_the_contents(classifier, tmp_path):
    path = classifier.copy_to(tmp_path).rename(tmp_path / "download.bin")
    with trainmod.load(path) as module:
        assert module.backend == classifier.backend


def test_a_backend_may_be_named(classifier):
    with classifier.load(backend=classifier.backend) as module:
        assert_steps_rightly(module, classifier)


def test_a_backend_that_cannot_read_the_file_is_refused(classifier):
    other = "onnxruntime" if classifier.backend == "executorch" else "executorch"
    with refused(TrainmodError, other):
        classifier.load(backend=other)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("backend", "tensorflow"),
        ("threads", 0),
        ("threads", -1),
        ("threads", 1.5),
        ("threads", 10**9),
        ("seed", "7"),
        ("seed", 0.5),
        ("providers", ["NoSuchExecutionProvider"]),
        ("data", "no-such-file.ptd"),
    ],
)
def test_a_bad_option_is_refused(classifier, option, value):
    with refused(TrainmodError, f"(?i){option.rstrip('s')}|ptd"):
        classifier.load(**{option: value})


@pytest.mark.parametrize("source", [None, 3, ["model.pte"]])
def test_a_source_of_the_wrong_type_is_refused(source):
    with refused(InputError, "path"):
        trainmod.load(source)


def test_nothing_is_written_beside_the_artifact(batchnorm, tmp_path):
    path = batchnorm.copy_to(tmp_path)
    before = contents(tmp_path), os.stat(tmp_path).st_mtime_ns, os.stat(path).st_mtime_ns
    with trainmod.load(path) as module:
        train(module, batchnorm.batches[:2])
        module.evaluate("forward", batchnorm.batch)
        module.predict("forward", batchnorm.batch[:1])
    assert (contents(tmp_path), os.stat(tmp_path).st_mtime_ns, os.stat(path).st_mtime_ns) == before


def test_a_module_needs_its_file_no_longer(classifier, tmp_path):
    with trainmod.load(classifier.copy_to(tmp_path / "gone")) as module:
        shutil.rmtree(tmp_path / "gone")
        assert_steps_rightly(module, classifier)
        assert_outputs(module.evaluate("forward", classifier.batch), classifier.steps[0].outputs)
        module.save(tmp_path / f"saved{classifier.suffix}")
    with trainmod.load(tmp_path / f"saved{classifier.suffix}") as module:
        assert_steps_rightly(module, classifier)


def test_two_modules_from_one_file_are_independent(batchnorm):
    with batchnorm.load() as watched:
        watched.execute_forward_backward("forward", batchnorm.batch)
        with unchanged(watched), batchnorm.load() as trained:
            train(trained, batchnorm.batches[1:4])
        assert_close(watched.named_gradients(), batchnorm.steps[0].gradients)
        assert_steps_rightly(watched, batchnorm)


def test_every_call_after_close_raises(module, classifier, tmp_path):
    optimizer = optimizer_for(module)
    train(module, classifier.batches[:1], optimizer)
    trainmod.save_checkpoint(tmp_path / "run.safetensors", module)
    module.close()
    module.close()
    calls = [
        partial(module.execute_forward_backward, "forward", classifier.batch),
        partial(module.evaluate, "forward", classifier.batch),
        partial(module.predict, "forward", classifier.batch[:1]),
        module.named_parameters,
        module.named_gradients,
        module.named_buffers,
        module.signature,
        partial(module.save, tmp_path / f"saved{classifier.suffix}"),
        partial(module.export_inference, tmp_path / f"deployed{classifier.suffix or '.onnx'}"),
        partial(trainmod.save_checkpoint, tmp_path / "other.safetensors", module),
        partial(trainmod.load_checkpoint, tmp_path / "run.safetensors", module),
    ]
    for call in calls:
        with refused(StateError, "closed"):
            call()
    assert os.listdir(tmp_path) == ["run.safetensors"]


def test_leaving_a_with_block_closes_even_on_an_error(classifier):
    with pytest.raises(ZeroDivisionError), classifier.load() as module:
        raise ZeroDivisionError
    with refused(StateError, "closed"):
        module.named_parameters()


def test_lifetimes_and_thread_counts_cannot_end_the_process(batchnorm, tmp_path):
    path = batchnorm.copy_to(tmp_path)
    assert run_python("-m", "tests.conformance.children.lifetimes", path).endswith("survived\n")


def test_threads_on_one_module_are_serialised_or_refused(tagger):
    def work(index):
        step = tagger.steps[index % len(tagger.steps)]
        call = module.evaluate if index % 3 == 0 else module.execute_forward_backward
        try:
            outputs = call("forward", step.inputs)
        except StateError:
            return False
        assert_outputs(outputs, step.outputs)
        return True

    with tagger.load() as module, ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(work, range(400))))
        assert_steps_rightly(module, tagger)


def test_modules_in_their_own_threads_train_as_they_would_alone(batchnorm):
    def work(_):
        with batchnorm.load() as module:
            train(module, batchnorm.batches)
            return state(module)

    alone = work(None)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(work, range(3)):
            assert_identical(result, alone)
