"""Trainer.fit: its arithmetic, resuming, and the ways a run ends early."""

import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.unit.small_model import Small, X, Y, snapshot, start
from trainmod import ArtifactError, InputError, StateError, Trainer, optim

BATCHES = [(X[i : i + 5], Y[i : i + 5]) for i in range(0, 22, 5)]
DATASET = TensorDataset(torch.tensor(X), torch.tensor(Y))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, Y), {"batch_size": 5, "shuffle": False}),
        ({"y": list(Y), "x": torch.tensor(X)}, {"batch_size": 5, "shuffle": False}),
        (BATCHES, {}),
        ([{"x": x, "y": y} for x, y in BATCHES], {}),
        (DataLoader(DATASET, batch_size=5), {}),
    ],
)
def test_accumulated_and_clipped_updates_are_pytorchs_on_large_batches(data, options):
    module, _ = start(noisy=False)
    optimizer = optim.SGD(module.named_parameters(), 0.5)
    trainer = Trainer(module, optimizer, accumulate=3, max_grad_norm=0.2)
    history = trainer.fit(data, epochs=2, validation=data, **options)

    model = Small(noisy=False)
    theirs = torch.optim.SGD(model.parameters(), 0.5)
    for epoch in range(2):
        total = 0
        for x, y in DataLoader(DATASET, batch_size=15):
            theirs.zero_grad()
            (loss := model(x, y)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            theirs.step()
            total += loss.item() * len(x)
        assert history["loss"][epoch] == pytest.approx(total / 22, rel=1e-5)
        assert history["val_loss"][epoch] == pytest.approx(model(*DATASET[:]).item(), rel=1e-5)
    assert history["lr"] == [0.5, 0.5]


def test_the_order_is_new_each_epoch_and_follows_the_seed():
    def losses(**options):
        module, _ = start()
        module.named_parameters()["first.weight"][:] *= 5
        trainer = Trainer(module, optim.SGD(module.named_parameters(), 0))
        return trainer.fit((X, Y), epochs=2, batch_size=8, **options)["loss"]

    assert losses(seed=1) == losses(seed=1) != losses(seed=2)
    assert losses(seed=1, shuffle=False) == losses(seed=2, shuffle=False)


def shuffled_arrays():
    return {"data": (X, Y), "batch_size": 5}


def shuffled_loader():
    return {"data": DataLoader(DATASET, batch_size=5, shuffle=True)}


def seeded_loader():
    generator = torch.Generator().manual_seed(3)
    return {"data": DataLoader(DATASET, batch_size=5, shuffle=True, generator=generator)}


def press_ctrl_c_during(module, method, call):
    original, calls = getattr(module, method), iter(range(1, 1000))

    def pressed(*arguments):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    setattr(module, method, pressed)


@pytest.fixture
def default_sigint():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("source", [shuffled_arrays, shuffled_loader, seeded_loader])
@pytest.mark.parametrize(
    ("method", "call", "updates"),
    [
        ("execute_forward_backward", 1, 0),
        ("execute_forward_backward", 7, 4),
        ("execute_forward_backward", 8, 4),
        ("execute_forward_backward", 10, 5),
        ("evaluate", 7, 6),
        ("evaluate", 15, 9),
    ],
)
def test_after_ctrl_c_a_run_resumes_bit_for_bit(
    default_sigint, tmp_path, source, method, call, updates
):
    def fit(pair, **options):
        trainer = Trainer(*pair, accumulate=2)
        return trainer.fit(**source(), epochs=3, validation=BATCHES, **options)

    unbroken, broken, resumed = start(), start(), start(seed=9)
    torch.manual_seed(0)
    history = fit(unbroken)

    press_ctrl_c_during(broken[0], method, call)
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, checkpoint=tmp_path / "run", resume=True)
    assert broken[1].state_dict()["step"] == updates

    torch.manual_seed(1)
    assert fit(resumed, checkpoint=tmp_path / "run", resume=True) == history
    np.testing.assert_equal(snapshot(*resumed), snapshot(*unbroken))


def test_ctrl_c_ends_a_wait_for_data(default_sigint, tmp_path):
    def stalling():
        yield from BATCHES[:2]
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the interrupt was held back")

    with pytest.raises(KeyboardInterrupt):
        Trainer(*start()).fit(stalling(), checkpoint=tmp_path / "run")
    with pytest.raises(InputError, match="inside an epoch"):
        Trainer(*start()).fit((X, Y), batch_size=5, checkpoint=tmp_path / "run", resume=True)
    with pytest.raises(InputError, match="has fewer"):
        Trainer(*start()).fit(BATCHES[:1], checkpoint=tmp_path / "run", resume=True)


def test_a_callback_stops_the_run_and_the_rate_it_set_is_resumed(tmp_path):
    def fit(stop_at):
        module, _ = start()
        optimizer = optim.Adam(module.named_parameters(), 0.5)

        def halve(logs):
            optimizer.lr = logs["lr"] / 2
            return logs["epoch"] == stop_at

        options = {"checkpoint": tmp_path / "run", "resume": True, "callback": halve}
        return Trainer(module, optimizer).fit(BATCHES, epochs=4, **options)["lr"]

    assert fit(stop_at=2) == [0.5, 0.25]
    assert fit(stop_at=None) == [0.5, 0.25, 0.125, 0.0625]


@pytest.mark.parametrize("fault", ["loss", "gradient", "label"])
def test_a_failed_step_leaves_everything_as_it_was(fault):
    expected, (module, optimizer) = start(), start()
    Trainer(*expected, accumulate=2).fit(BATCHES[:2])
    x, y = BATCHES[3]
    last = {"loss": (x * np.nan, y), "label": (x, y + 5), "gradient": (x, y)}[fault]
    if fault == "gradient":
        original = module.named_gradients

        def overflowed(method):
            gradients = original(method)
            if optimizer.state_dict()["step"]:
                gradients["last.bias"][0] = np.inf
            return gradients

        module.named_gradients = overflowed
    with pytest.raises(InputError if fault == "label" else StateError, match=fault):
        Trainer(module, optimizer, accumulate=2).fit([*BATCHES[:3], last])
    np.testing.assert_equal(snapshot(module, optimizer), snapshot(*expected))


def test_a_spent_generator_is_an_error():
    class Once:
        batches = iter(BATCHES)

        def __iter__(self):
            return self.batches

    module, optimizer = start()
    with pytest.raises(InputError, match="spent"):
        Trainer(module, optimizer).fit((batch for batch in BATCHES), epochs=2)
    assert optimizer.state_dict()["step"] == 0
    with pytest.raises(InputError, match=r"epoch 2.*spent"):
        Trainer(module, optimizer).fit(Once(), epochs=2)


def test_a_fixed_batch_size_drops_a_short_batch_in_training_and_fills_it_in_validation():
    module, optimizer = start(fixed=True, noisy=False)
    trainer = Trainer(module, optim.SGD(module.named_parameters(), 0))
    with pytest.warns(UserWarning, match="2 rows and is left out"):
        history = trainer.fit((X, Y), batch_size=4, shuffle=False, validation={"x": X, "y": Y})
    model = Small(noisy=False)
    assert history["loss"] == pytest.approx([model(*DATASET[:20]).item()])
    assert history["val_loss"] == pytest.approx([model(*DATASET[:]).item()])
    with pytest.raises(InputError, match=r"shape \(4, 3\)"):
        Trainer(module, optimizer).fit((X, Y), batch_size=3)


def test_the_bar_is_quiet_off_a_terminal_unless_asked_for(capsys):
    trainer = Trainer(*start())
    trainer.fit(BATCHES)
    assert capsys.readouterr() == ("", "")
    trainer.fit(BATCHES, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_it_runs_off_the_main_thread():
    module, optimizer = start()
    thread = threading.Thread(target=Trainer(module, optimizer).fit, args=(BATCHES,))
    thread.start()
    thread.join()
    assert optimizer.state_dict()["step"] == len(BATCHES)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((X, Y), {}, InputError, "Pass batch_size"),
        (None, {}, InputError, "iterable of batches"),
        (X, {"batch_size": 4}, InputError, "tuple or dict"),
        ((X, Y[1:]), {"batch_size": 4}, InputError, r"\[22, 21\]"),
        ((X, Y), {"batch_size": 0}, InputError, "batch_size"),
        ([], {}, InputError, "empty"),
        ([(X,)], {}, InputError, "2 inputs"),
        (BATCHES, {"epochs": 1.5}, InputError, "epochs"),
        (BATCHES, {"callback": 1}, InputError, "callback"),
        (BATCHES, {"resume": True}, InputError, "checkpoint="),
        (BATCHES, {"checkpoint": "no such folder/run"}, ArtifactError, "folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(data, options, error, message):
    pair = start()
    before = snapshot(*pair)
    with pytest.raises(error, match=message):
        Trainer(*pair).fit(data, **options)
    np.testing.assert_equal(snapshot(*pair), before)


def test_another_modules_optimizer_is_refused():
    with pytest.raises(InputError, match="not this module's"):
        Trainer(start()[0], start()[1])
