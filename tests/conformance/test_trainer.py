"""`Trainer.fit`: its data, its results, and how it stops."""

import os
import signal

import numpy as np
import pytest

from tests.conformance.checks import (
    assert_close,
    assert_identical,
    optimizer_for,
    refused,
    state,
    train,
    unchanged,
)
from trainmod import InputError, StateError, Trainer, TrainmodError, load_checkpoint, optim


def examples(case, count=22):
    """Whole arrays, of a length that leaves a short last batch."""
    return tuple(np.concatenate(arrays)[:count] for arrays in zip(*case.batches, strict=True))


def fit(case, data, *, optimizer="AdamW", trainer=None, dropout_seed=1, **options):
    with case.load(seed=dropout_seed) as module:
        loop = Trainer(module, optimizer_for(module, optimizer), **(trainer or {}))
        return loop.fit(data, **options), state(module)


@pytest.mark.parametrize("form", [tuple, dict])
def test_fit_on_batches_trains_as_pytorch_does(batchnorm, form):
    names = batchnorm.input_names["forward"]
    batches = [b if form is tuple else dict(zip(names, b, strict=True)) for b in batchnorm.batches]
    history, weights = fit(batchnorm, batches, optimizer="SGD", validation=batches[:1])
    run = batchnorm.runs["SGD"]
    assert history["loss"] == pytest.approx([np.mean(run.losses)], rel=2e-4)
    assert history["val_loss"] == pytest.approx([float(run.eval_outputs["loss"])], rel=1e-3)
    expected = run.parameters["forward"] | run.buffers
    assert_close({fqn: weights[fqn] for fqn in expected}, expected, tolerance=1e-3)


@pytest.mark.parametrize("form", [tuple, dict])
def test_fit_on_arrays_takes_the_short_last_batch_too(regressor, form):
    x, target = examples(regressor)
    data = (x, target) if form is tuple else {"target": target, "x": x}
    history, weights = fit(regressor, data, epochs=2, batch_size=8, shuffle=False)
    with regressor.load() as module:
        losses = train(module, [(x[at : at + 8], target[at : at + 8]) for at in (0, 8, 16)] * 2)
        assert_identical(weights, state(module))
    expected = np.average(np.reshape(losses, (2, 3)), axis=1, weights=[8, 8, 6])
    assert history["loss"] == pytest.approx(expected)


def test_fit_takes_a_data_loader(regressor):
    torch = pytest.importorskip("torch", reason="there is no DataLoader without torch")
    data = examples(regressor)
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, data))
    _, weights = fit(regressor, torch.utils.data.DataLoader(dataset, batch_size=8), epochs=2)
    assert_identical(weights, fit(regressor, data, epochs=2, batch_size=8, shuffle=False)[1])


def test_fit_trains_the_method_that_it_is_given(two_methods):
    with two_methods.load() as module:
        optimizer = optimizer_for(module, method="reconstruct")
        trainer = Trainer(module, optimizer, method_name="reconstruct")
        losses = trainer.fit(two_methods.batches[1::2], epochs=3)["loss"]
        head = module.named_parameters("classify")["head.weight"]
    assert losses[0] > losses[1] > losses[2]
    assert (head == two_methods.parameters["classify"]["head.weight"]).all()


def test_shuffling_follows_the_seed(regressor):
    def losses(**options):
        return fit(regressor, examples(regressor), epochs=2, batch_size=8, **options)[0]["loss"]

    assert losses(seed=1) == losses(seed=1)
    assert losses(seed=1) != losses(seed=2)
    assert losses() != losses(shuffle=False)


def test_accumulating_uneven_batches_equals_the_large_batch(regressor):
    options = {"optimizer": "SGD", "epochs": 3, "shuffle": False}
    data = examples(regressor)
    _, large = fit(regressor, data, batch_size=15, **options)
    _, accumulated = fit(regressor, data, batch_size=5, trainer={"accumulate": 3}, **options)
    assert_close(accumulated, large)


def test_max_grad_norm_bounds_the_update(module, classifier):
    Trainer(module, optim.SGD(module.named_parameters(), 1.0), max_grad_norm=0.01).fit(
        [classifier.batch]
    )
    gradients = classifier.steps[0].gradients
    scale = 0.01 / np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    initial = classifier.parameters["forward"]
    expected = {fqn: initial[fqn] - scale * gradients[fqn] for fqn in initial}
    assert_close(module.named_parameters(), expected, tolerance=1e-4)


def test_the_callback_sees_each_epoch_and_can_stop_the_run(regressor):
    seen = []

    def callback(logs):
        seen.append(logs["loss"])
        return len(seen) == 2

    history, _ = fit(regressor, regressor.batches, epochs=5, callback=callback)
    assert history["loss"] == seen
    assert len(seen) == 2


def test_the_progress_bar_is_quiet_off_a_terminal_unless_asked_for(regressor, capfd):
    capfd.readouterr()
    fit(regressor, regressor.batches)
    assert capfd.readouterr() == ("", "")
    fit(regressor, regressor.batches, progress=True)
    assert "loss" in capfd.readouterr().err


def test_a_spent_generator_is_an_error(regressor):
    assert len(fit(regressor, iter(regressor.batches))[0]["loss"]) == 1
    with refused(TrainmodError, "generator|iterator"):
        fit(regressor, (batch for batch in regressor.batches), epochs=2)
    with refused(TrainmodError, "generator|iterator"):
        fit(regressor, regressor.batches, epochs=2, validation=iter(regressor.batches))


WRONG_DATA = {
    "no batches": lambda x, y: {"data": []},
    "no rows": lambda x, y: {"data": (x[:0], y[:0]), "batch_size": 4},
    "unequal lengths": lambda x, y: {"data": (x, y[:-1]), "batch_size": 4},
    "arrays with no batch size": lambda x, y: {"data": (x, y)},
    "a bare array": lambda x, y: {"data": x, "batch_size": 4},
    "batch size zero": lambda x, y: {"data": (x, y), "batch_size": 0},
    "negative epochs": lambda x, y: {"data": [(x, y)], "epochs": -1},
    "resume from nowhere": lambda x, y: {"data": [(x, y)], "resume": True},
}


@pytest.mark.parametrize("form", WRONG_DATA)
def test_wrong_data_is_refused_before_any_training(regressor, form):
    with regressor.load() as module, unchanged(module), refused(InputError):
        Trainer(module, optimizer_for(module)).fit(**WRONG_DATA[form](*examples(regressor)))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_stops_the_run_as_it_was_before_that_step(dropout, poison):
    x, target = dropout.batches[3]
    with dropout.load(seed=1) as module, dropout.load(seed=1) as undisturbed:
        optimizer = optimizer_for(module)
        with refused(StateError, "(?i)nan|inf|finite"):
            Trainer(module, optimizer).fit([*dropout.batches[:3], (x * poison, target)])
        reference = optimizer_for(undisturbed)
        train(undisturbed, dropout.batches[:3], reference)
        assert_identical(state(module), state(undisturbed))
        rest = dropout.batches[3:6]
        assert train(module, rest, optimizer) == train(undisturbed, rest, reference)


def test_a_gradient_that_is_not_finite_stops_the_run_too(regressor):
    x, target = regressor.batch
    with regressor.load() as module:
        assert np.isfinite(module.evaluate("forward", (x * 0, target))["loss"])
        with unchanged(module), refused(StateError, "gradient"):
            Trainer(module, optimizer_for(module)).fit([(x * 0, target)])


def test_a_resumed_fit_equals_an_unbroken_one_bit_for_bit(dropout, tmp_path):
    data = examples(dropout)
    options = {"batch_size": 8, "seed": 3, "validation": data, "epochs": 4}
    expected_history, expected = fit(dropout, data, **options)
    options |= {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    epochs = []
    fit(dropout, data, callback=lambda logs: epochs.append(logs) or len(epochs) == 2, **options)
    history, weights = fit(dropout, data, dropout_seed=2, **options)
    assert_identical(weights, expected)
    assert (history["loss"], history["val_loss"]) == (
        expected_history["loss"],
        expected_history["val_loss"],
    )
    assert_identical(fit(dropout, data, **options)[1], expected)  # nothing is left to do


@pytest.mark.parametrize("accumulate", [1, 2])
def test_ctrl_c_ends_at_a_steps_boundary_with_a_checkpoint(dropout, tmp_path, accumulate):
    def schedule(step):
        if step == 4 and not pressed:  # in the middle of an update, in the middle of an epoch
            pressed.append(True)
            os.kill(os.getpid(), signal.SIGINT)
        return 0.01

    def start(module):
        return Trainer(module, optimizer_for(module, lr=schedule), accumulate=accumulate)

    pressed = []
    path = tmp_path / "run.safetensors"
    options = {"data": examples(dropout), "epochs": 3, "batch_size": 4}
    handler = signal.getsignal(signal.SIGINT)
    with dropout.load(seed=1) as module, pytest.raises(KeyboardInterrupt):
        try:
            start(module).fit(checkpoint=path, **options)
        finally:
            stopped = state(module)
    assert signal.getsignal(signal.SIGINT) is handler

    with dropout.load(seed=2) as module, dropout.load(seed=1) as unbroken:
        load_checkpoint(path, module)
        assert_identical(state(module), stopped)
        start(module).fit(checkpoint=path, resume=True, **options)
        start(unbroken).fit(**options)
        assert_identical(state(module), state(unbroken))
