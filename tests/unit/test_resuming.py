"""Resuming from `checkpoint_every`'s file, whatever orders the data, and the format's versions."""

import random
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from tests.support import ROOT
from tests.unit.small_model import X, Y, snapshot, start
from trainmod import Trainer

DATASET = TensorDataset(torch.tensor(X), torch.tensor(Y))


class Augmented(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + random.random() + np.random.rand() + torch.rand(()), y


class Reshuffled:
    def __iter__(self):
        for x, y in DataLoader(DATASET, batch_size=5, shuffle=True):
            yield x * np.random.rand(), y


def seeded():
    return torch.Generator().manual_seed(3)


SOURCES = {
    "arrays": lambda: {"data": (X, Y), "batch_size": 5},
    "augmented": lambda: {"data": DataLoader(Augmented(*DATASET.tensors), 5, shuffle=True)},
    "wrapped loader": lambda: {"data": Reshuffled()},
    "batch sampler": lambda: {
        "data": DataLoader(
            DATASET,
            batch_sampler=BatchSampler(RandomSampler(DATASET, generator=seeded()), 5, False),
        )
    },
    "persistent workers": lambda: {
        "data": DataLoader(DATASET, 5, shuffle=True, num_workers=1, persistent_workers=True)
    },
    "shuffled validation": lambda: {
        "data": [(X[:11], Y[:11]), (X[11:], Y[11:])] * 3,
        "validation": DataLoader(DATASET, 5, shuffle=True, generator=seeded()),
    },
    "generator": lambda: {"data": (b for _ in range(3) for b in Reshuffled()), "epochs": 1},
}


def seed_everything(seed):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)


def first_input(_outputs, batch):
    return batch[0][0, 0]


@pytest.mark.parametrize("source", SOURCES)
def test_what_a_kill_would_leave_inside_an_epoch_resumes_bit_for_bit(tmp_path, source):
    def fit(pair, metric, name):
        options = {"epochs": 3, "checkpoint": tmp_path / name, "resume": True} | SOURCES[source]()
        trainer = Trainer(*pair, accumulate=2)
        return trainer.fit(metrics={"first": metric}, checkpoint_every=2, **options)

    def copying(outputs, batch):
        if unbroken[1].state_dict()["step"] == 5:
            shutil.copy(tmp_path / "unbroken", tmp_path / "killed")
        return first_input(outputs, batch)

    unbroken, resumed = start(), start(seed=9)
    seed_everything(0)
    history = fit(unbroken, copying, "unbroken")
    with safe_open(tmp_path / "killed", "np") as file:
        assert '"step":4' in file.metadata()["trainmod.description"]
    seed_everything(1)
    assert fit(resumed, first_input, "killed") == history
    np.testing.assert_equal(snapshot(*resumed), snapshot(*unbroken))


def test_a_run_that_needs_nothing_new_writes_the_first_version(tmp_path):
    Trainer(*start()).fit((X, Y), batch_size=8, checkpoint=tmp_path / "run")
    with safe_open(tmp_path / "run", "np") as file:
        assert file.metadata()["trainmod.version"] == "1"


def test_the_first_version_goes_on_with_a_new_metric(tmp_path):
    path = shutil.copy(ROOT / "tests" / "fixtures" / "checkpoint-v1.safetensors", tmp_path)
    options = {"metrics": {"one": lambda *_: 1}, "monitor": "one", "patience": 1}
    history = Trainer(*start()).fit(
        (X, Y), epochs=9, batch_size=8, checkpoint=path, resume=True, **options
    )
    np.testing.assert_equal(history["one"], [np.nan, np.nan, 1, 1])


def test_the_second_version_still_resumes(tmp_path):
    """The file stopped after one batch of 8 rows, whose metric was 11, in the second epoch."""
    path = shutil.copy(ROOT / "tests" / "fixtures" / "checkpoint-v2.safetensors", tmp_path)
    module, optimizer = start()
    batches = DataLoader(DATASET, batch_size=8)
    history = Trainer(module, optimizer).fit(
        batches, epochs=2, metrics={"score": lambda *_: 0}, checkpoint=path, resume=True
    )
    assert history["score"] == [11, 11 * 8 / 22]
    state = optimizer.state_dict()
    assert (state["step"], state["steps"]) == (9, {"last.bias": 6})
    seeded_then = random.Random(7)
    assert random.random() == seeded_then.random()
