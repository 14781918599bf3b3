"""`save_checkpoint` and `load_checkpoint`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import trainmod
from tests.conformance.checks import (
    assert_close,
    assert_identical,
    optimizer_for,
    refused,
    replay,
    state,
    train,
    unchanged,
)
from tests.support import BACKENDS
from trainmod import ArtifactError, TrainmodError, load_checkpoint, optim, save_checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_checkpoint_holds_pytorchs_names_and_loads_into_the_live_arrays(case, path):
    with case.load() as module:
        replay(case, module, "SGD")
        save_checkpoint(path, module)
        expected = state(module)
    stored = load_file(path)
    assert_identical({fqn: stored[fqn] for fqn in expected}, expected)
    assert not [name for name in stored if name.startswith(("frozen.", "fixed_norm."))]
    with case.load() as module:
        held = {}
        for method in module.method_names:
            held |= {**module.named_parameters(method), **module.named_buffers(method)}
        load_checkpoint(path, module)
        assert_identical(held, expected)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(dropout, path, name):
    def start(seed):
        module = dropout.load(seed=seed)
        schedule = optim.cosine_schedule(0.01, 20, warmup_steps=3)
        return module, optimizer_for(module, name, lr=schedule)

    unbroken, optimizer = start(seed=1)
    train(unbroken, dropout.batches[:8], optimizer)
    save_checkpoint(path, unbroken, optimizer)
    expected = train(unbroken, dropout.batches[8:], optimizer)

    resumed, optimizer = start(seed=2)
    load_checkpoint(path, resumed, optimizer)
    assert train(resumed, dropout.batches[8:], optimizer) == expected
    assert_identical(state(resumed), state(unbroken))


@pytest.mark.parametrize("source", BACKENDS)
def test_a_checkpoint_moves_between_backends(recordings, batchnorm, source):
    # It is kept with the recordings, so that it also reaches environments that lack its backend.
    path = recordings.folder / "batchnorm" / f"halfway-{source}.safetensors"
    if not path.exists():
        if source not in trainmod.available_backends():
            pytest.skip(f"the {source} backend is not installed, and recorded no checkpoint")
        with recordings.case("batchnorm", source).load() as module:
            optimizer = optimizer_for(module)
            train(module, batchnorm.batches[:10], optimizer)
            save_checkpoint(path, module, optimizer)
    with batchnorm.load() as module:
        optimizer = optimizer_for(module)
        load_checkpoint(path, module, optimizer)
        losses = train(module, batchnorm.batches[10:], optimizer)
        buffers = {fqn: module.named_buffers()[fqn] for fqn in batchnorm.buffers}
    np.testing.assert_allclose(losses, batchnorm.runs["AdamW"].losses[10:], rtol=2e-4)
    assert_close(buffers, batchnorm.runs["AdamW"].buffers, tolerance=1e-3)


def test_a_checkpoint_fits_an_artifact_saved_since(module, classifier, path, tmp_path):
    save_checkpoint(path, module)
    train(module, classifier.batches[:2])
    module.save(tmp_path / f"saved{classifier.suffix}")
    with trainmod.load(tmp_path / f"saved{classifier.suffix}") as saved:
        load_checkpoint(path, saved)
        assert_identical(state(saved), classifier.parameters["forward"])


def test_weights_load_without_the_optimizer_that_was_saved_with_them(module, classifier, path):
    optimizer = optimizer_for(module)
    train(module, classifier.batches[:2], optimizer)
    save_checkpoint(path, module, optimizer)
    with classifier.load() as fresh:
        load_checkpoint(path, fresh)
        assert_identical(state(fresh), state(module))


def trained_weights(case):
    return {fqn: w.astype(np.float32) for fqn, w in case.runs["SGD"].parameters["forward"].items()}


def test_a_plain_safetensors_file_of_the_trained_weights_loads(module, classifier, path):
    save_file(trained_weights(classifier), path)
    load_checkpoint(path, module)
    assert_identical(state(module), trained_weights(classifier))


@pytest.mark.parametrize("bias", [None, np.zeros(5, np.float32), np.zeros(1, np.float32)])
def test_a_missing_or_misshapen_last_weight_changes_nothing(module, classifier, path, bias):
    weights = trained_weights(classifier) | {"head.bias": bias}
    save_file({fqn: array for fqn, array in weights.items() if array is not None}, path)
    with unchanged(module), refused(ArtifactError, "head.bias"):
        load_checkpoint(path, module)


def test_a_checkpoint_of_another_model_changes_nothing(module, batchnorm, path):
    with batchnorm.load() as other:
        save_checkpoint(path, other)
    with unchanged(module), refused(ArtifactError, path.name):
        load_checkpoint(path, module)


def test_a_checkpoint_made_on_other_frozen_weights_changes_nothing(module, other_base, path):
    with other_base.load() as other:
        train(other, other_base.batches[:1])
        save_checkpoint(path, other)
    with unchanged(module), refused(ArtifactError, "frozen"):
        load_checkpoint(path, module)


@pytest.mark.parametrize("saved_with", [None, "SGD"])
def test_a_checkpoint_without_this_optimizers_state_changes_nothing(classifier, path, saved_with):
    with classifier.load() as other:
        optimizer = saved_with and optimizer_for(other, saved_with)
        train(other, classifier.batches[:3], optimizer)
        save_checkpoint(path, other, optimizer)
    with classifier.load() as module:
        optimizer = optimizer_for(module)
        with unchanged(module), refused(TrainmodError, "optimizer|AdamW"):
            load_checkpoint(path, module, optimizer)
        losses = train(module, classifier.batches, optimizer)
    np.testing.assert_allclose(losses, classifier.runs["AdamW"].losses, rtol=2e-4)


def test_what_is_not_a_checkpoint_is_refused(module, classifier, tmp_path):
    (tmp_path / "blank").touch()
    (tmp_path / "huge").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    for path in (*(tmp_path / name for name in ("absent", "blank", "huge", "")), classifier.path):
        with unchanged(module), refused(ArtifactError, path.name):
            load_checkpoint(path, module)
