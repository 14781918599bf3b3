"""Trainer.fit's metrics, early stopping and batch weights."""

import functools
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainmod
from tests.unit.small_model import X, Y, snapshot, start
from trainmod import ArtifactError, InputError, StateError, Trainer, load_checkpoint, optim

BATCHES = [(X[i : i + 5], Y[i : i + 5]) for i in range(0, 22, 5)]

_rng = np.random.default_rng(1)
IDS, LABELS = _rng.integers(1, 6, size=(2, 11, 5))
LABELS[_rng.random(LABELS.shape) < np.linspace(0, 0.7, 11)[:, None]] = -100
LABELS[4:6] = -100
TOKENS = [(IDS[i : i + 2], LABELS[i : i + 2]) for i in range(0, 11, 2)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(6, 6)

    def forward(self, ids, labels):
        logits = self.table(ids)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


class Shifted(Tagger):
    def forward(self, ids, labels):
        return F.cross_entropy(self.table(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Padded(Tagger):
    def forward(self, ids, labels):
        return F.cross_entropy(self.table(ids).transpose(1, 2), labels, ignore_index=0)


class Masked(Tagger):
    def forward(self, ids, mask):
        return (self.table(ids).square().sum(-1) * mask).sum() / mask.sum()


@functools.cache
def artifact(model, rows):
    example = tuple(torch.tensor(IDS[: rows or 3]) for _ in range(2))
    shapes = None if rows else [{0: torch.export.Dim("rows", max=64)}] * 2
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tagger.onnx")
        trainmod.export(model(), example, path, dynamic_shapes=shapes, verify=False)
        return path.read_bytes()


def tagger(model=Tagger, rows=None, lr=0.5, **options):
    module = trainmod.load(artifact(model, rows), threads=1)
    return module, Trainer(module, optim.SGD(module.named_parameters(), lr), **options)


def tokens(batch):
    return (batch[1] != -100).sum()


def accuracy(outputs, batch):
    return (outputs[1].argmax(-1) == batch[1]).sum() / tokens(batch)


def pytorchs_scores(model, rows):
    ids, labels = torch.tensor(IDS[rows]), torch.tensor(LABELS[rows])
    loss, logits = model(ids, labels)
    used = labels != -100
    return loss, (logits.argmax(-1) == labels)[used].float().mean().item(), used.sum().item()


def test_token_weights_give_pytorchs_updates_losses_and_metrics_on_large_batches():
    module, trainer = tagger(accumulate=3)
    options = {"metrics": {"accuracy": accuracy}, "batch_weight": tokens}
    history = trainer.fit(TOKENS, epochs=2, validation=TOKENS, **options)

    model = Tagger()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for epoch in range(2):
        scores = []
        for rows in (slice(0, 8), slice(8, 11)):  # a skipped batch is not one of the three
            loss, right, count = pytorchs_scores(model, rows)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scores.append((loss.item(), right, count))
        *means, counts = np.transpose(scores)
        loss, right, _ = pytorchs_scores(model, slice(None))
        expected = [*np.average(means, axis=1, weights=counts), loss.item(), right, 0.5]
        assert [values[epoch] for values in history.values()] == pytest.approx(expected, rel=1e-5)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy", "lr"]
    weight = module.named_parameters()["table.weight"]
    np.testing.assert_allclose(weight, model.table.weight.detach(), atol=1e-6)


def test_a_skipped_batch_touches_no_buffer_dropout_or_schedule():
    skipping, without = start(), start()
    poison = (X[:3] * np.nan, Y[:3])
    padded = [poison, *BATCHES[:2], poison, *BATCHES[2:], poison]
    history = Trainer(*skipping).fit(
        padded, epochs=2, batch_weight=lambda batch: 0 if batch is poison else len(batch[0])
    )
    assert history == Trainer(*without).fit(BATCHES, epochs=2)
    np.testing.assert_equal(snapshot(*skipping), snapshot(*without))


def test_metrics_cost_no_pass_and_show_in_the_bar_and_the_callback(capsys):
    module, trainer = tagger()
    passes, logs = [], []
    for hook in ("_step", "_infer"):
        run = getattr(module, hook)
        setattr(module, hook, lambda *arguments, run=run: passes.append(1) or run(*arguments))
    options = {"metrics": {"accuracy": accuracy}, "callback": logs.append, "progress": True}
    history = trainer.fit(TOKENS[:2], validation=TOKENS[3:], **options)
    assert len(passes) == 5
    assert logs == [{"epoch": 1} | {key: values[0] for key, values in history.items()}]
    assert f" accuracy={logs[0]['accuracy']:.4g}, val_loss" in capsys.readouterr().err


def test_a_metric_sees_only_the_real_rows_of_a_filled_batch():
    _, trainer = tagger(rows=4, lr=0)
    options = {"metrics": {"accuracy": accuracy}, "batch_weight": tokens}
    history = trainer.fit([(IDS[:4], LABELS[:4])], validation=(IDS, LABELS), **options)
    assert history["val_accuracy"] == pytest.approx([pytorchs_scores(Tagger(), slice(None))[1]])


@pytest.mark.parametrize("one", [1, True, np.True_, np.float16(1), np.ones(1), torch.tensor(1.0)])
def test_any_kind_of_number_serves_as_a_metric_and_a_weight(one):
    history = Trainer(*start()).fit(
        BATCHES[:2], metrics={"m": lambda *_: one}, batch_weight=lambda _: one
    )
    assert history["m"] == [1] and type(history["m"][0]) is float


IGNORED = {
    Tagger: np.full((2, 5), -100),
    Shifted: np.array([[3, -100, -100, -100, -100]] * 2),
    Padded: np.zeros((2, 5), int),
    Masked: np.zeros((2, 5), int),
}


@pytest.mark.parametrize("model", IGNORED)
def test_a_batch_with_no_labels_is_named_as_that(model):
    good = [(IDS[:2], IDS[2:4])]
    bad = [*good, (IDS[:2], IGNORED[model])]
    with pytest.warns(UserWarning, match="validation left out 1 .*labels.* ignored"):
        tagger(model)[1].fit(good, validation=bad)
    with pytest.raises(StateError, match=r"at batch 2.*labels.* ignored.*batch_weight") as caught:
        tagger(model)[1].fit(bad)
    assert "nan" not in str(caught.value).lower() and "lr" not in str(caught.value)


def test_weights_that_diverged_are_not_blamed_on_the_labels():
    module, trainer = tagger()
    module.named_parameters()["table.weight"][:] = np.nan
    with pytest.raises(StateError, match="the loss is nan"):
        trainer.fit([(IDS[:2], np.zeros((2, 5), int))])


def test_validation_leaves_out_a_batch_whose_labels_are_all_ignored_and_says_so():
    labelled = [batch for batch in TOKENS if tokens(batch)]
    with pytest.warns(UserWarning, match="left out 1 of its batches: .*ignored") as caught:
        history = tagger()[1].fit(TOKENS[:1], validation=TOKENS)
    assert caught[0].filename == __file__
    assert history == tagger()[1].fit(TOKENS[:1], validation=labelled)


def test_an_epoch_whose_validation_failed_is_not_lost(tmp_path):
    options = {"validation": TOKENS, "checkpoint": tmp_path / "run", "resume": True}
    module, trainer = tagger()
    module._infer = None
    with pytest.raises(Exception, match="not callable"):
        trainer.fit(TOKENS[:1], batch_weight=tokens, **options)
    module, trainer = tagger()
    module._step = None
    history = trainer.fit(TOKENS[:1], batch_weight=tokens, **options)
    expected = tagger()[1].fit(TOKENS[:1], validation=TOKENS, batch_weight=tokens)
    assert history == expected


def scripted(values, **options):
    """A run whose metric takes these values, one an epoch, and its state after each epoch."""
    module, optimizer = start()
    states = {}
    history = Trainer(module, optimizer).fit(
        BATCHES[:1],
        metrics={"score": lambda *_: values[optimizer.state_dict()["step"]]},
        monitor="score",
        callback=lambda logs: states.update({logs["epoch"]: snapshot(module, optimizer)}),
        batch_weight=lambda _: 1,
        **{"epochs": len(values)} | options,
    )
    return history["score"], states


@pytest.mark.parametrize(
    ("values", "mode", "patience", "best", "last"),
    [
        ([5, 3, 4, 4, 1], "min", 2, 2, 4),
        ([5, 3, 4, 2, 3, 3, 1], "min", 2, 4, 6),
        ([1, 2, 2, 2, 3], "max", 2, 2, 4),
        ([-3, -2, -4, -1], "max", None, 4, 4),
        ([2, 1, 3, 0], "min", 0, 2, 3),
        ([math.nan, 2, math.nan, math.nan, 1], "min", 2, 2, 4),
    ],
)
def test_patience_and_best_are_the_same_wherever_a_run_is_resumed(
    tmp_path, values, mode, patience, best, last
):
    for pause in range(1, last + 1):
        files = {name: tmp_path / f"{name}{pause}" for name in ("checkpoint", "best")}
        options = {"mode": mode, "patience": patience, "resume": True, **files}
        if math.isnan(values[0]) and pause == 1:
            with pytest.warns(UserWarning, match="no epoch had a finite 'score'"):
                _, early = scripted(values, epochs=pause, **options)
        else:
            _, early = scripted(values, epochs=pause, **options)
        scores, late = scripted(values, **options)
        np.testing.assert_equal(scores, values[:last])
        assert [*early, *late] == list(range(1, last + 1))
        loaded = start()
        load_checkpoint(files["best"], *loaded)
        np.testing.assert_equal(snapshot(*loaded), (early | late)[best])


def test_more_patience_takes_up_a_run_that_stopped_early(tmp_path):
    values, options = [2, 3, 3, 1], {"checkpoint": tmp_path / "run", "resume": True}
    assert scripted(values, patience=1, **options)[0] == [2, 3]
    with pytest.warns(UserWarning, match="best in epoch 1, before"):
        scripted(values, patience=1, best=tmp_path / "best", **options)
    assert scripted(values, patience=3, **options)[0] == values


def fails(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"patience": 2}, InputError, "'val_loss'.*Pass validation="),
        ({"best": "best"}, InputError, "'val_loss'.*Pass validation="),
        ({"monitor": "val_acc", "validation": BATCHES}, InputError, "'val_acc'.*'val_loss'"),
        ({"monitor": None}, InputError, "monitor"),
        ({"mode": "auto"}, InputError, "'min' or 'max'"),
        ({"monitor": "loss", "patience": -1}, InputError, "patience"),
        ({"monitor": "loss", "best": "no such folder/best"}, ArtifactError, "folder"),
        ({"monitor": "loss", "best": "run", "checkpoint": "./run"}, InputError, "two paths"),
        ({"checkpoint_every": 2}, InputError, "checkpoint="),
        ({"checkpoint_every": 0, "checkpoint": "run"}, InputError, "checkpoint_every"),
        ({"metrics": [len]}, InputError, "map names"),
        ({"metrics": {"m": 1}}, InputError, "function"),
        ({"metrics": {1: len}}, InputError, "string"),
        *(({"metrics": {name: len}}, InputError, name) for name in ("loss", "lr", "epoch")),
        ({"metrics": {"m": len, "val_m": len}}, InputError, "'val_m'"),
        ({"metrics": {"m": lambda *_: None}}, InputError, "'m'.*None for batch 1"),
        ({"metrics": {"m": lambda *_: "1"}}, InputError, "one number"),
        ({"metrics": {"m": lambda *_: np.ones(5)}}, InputError, r"shape \(5,\)"),
        ({"metrics": {"m": fails}}, ZeroDivisionError, "metric 'm', on batch 1 of epoch 1"),
        ({"batch_weight": 3}, InputError, "function"),
        ({"batch_weight": lambda _: 0}, InputError, "skipped every batch"),
        ({"batch_weight": lambda _: None}, InputError, "one number"),
        *(
            ({"batch_weight": lambda _, weight=weight: weight}, InputError, "at least 0")
            for weight in (-1, math.nan, math.inf)
        ),
    ],
)
def test_bad_options_are_refused_and_change_nothing(monkeypatch, tmp_path, options, error, message):
    monkeypatch.chdir(tmp_path)
    pair = start()
    before = snapshot(*pair)
    with pytest.raises(error, match=message):
        Trainer(*pair).fit(BATCHES, **options)
    np.testing.assert_equal(snapshot(*pair), before)
    assert not list(tmp_path.iterdir())
