"""`Trainer.fit`'s metrics and batch weights, and a run that the system kills."""

import json

import numpy as np
import pytest

from tests.conformance.checks import (
    assert_close,
    contents,
    optimizer_for,
    refused,
    run_python,
    state,
    unchanged,
)
from trainmod import StateError, Trainer


def labelled(batch):
    return (batch[2] != -100).sum()


def accuracy(outputs, batch):
    return (outputs["logits"].argmax(-1) == batch[2]).sum() / labelled(batch)


def test_accumulating_by_tokens_equals_the_large_batch(tagger):
    tokens, mask, labels = tagger.batches[3]
    labels = np.where(np.arange(16) < np.array([[16, 9, 0, 0, 1, 2, 5, 3]]).T, labels, -100)
    results = []
    for batch_size, accumulate in ((8, 1), (2, 4)):
        with tagger.load() as module:
            history = Trainer(module, optimizer_for(module, "SGD"), accumulate=accumulate).fit(
                (tokens, mask, labels),
                epochs=2,
                batch_size=batch_size,
                shuffle=False,
                validation=(tokens, mask, labels),
                metrics={"accuracy": accuracy},
                batch_weight=labelled,
            )
            results.append(state(module) | {key: np.array(history[key]) for key in history})
    assert_close(*results)


def test_a_batch_whose_labels_are_all_ignored_is_named_as_that(tagger):
    tokens, mask, labels = tagger.batch
    with tagger.load() as module, unchanged(module), refused(StateError, "labels are ignored"):
        Trainer(module, optimizer_for(module)).fit([(tokens, mask, np.full_like(labels, -100))])


@pytest.mark.thorough
def test_after_sigkill_at_any_moment_a_run_resumes_bit_for_bit(dropout, tmp_path):
    printed = run_python("-m", "tests.conformance.children.killed_fit", dropout.path, tmp_path)
    expected = contents(tmp_path / "unbroken")
    assert len(json.loads(expected["history"])["val_error"]) == 2  # it stopped early
    for folder in tmp_path.iterdir():
        assert contents(folder) == expected, folder.name
    # Two epochs of two updates of two batches, and one to validate: no update is made twice.
    assert set(map(int, printed.split())) == {10, 8, 6, 5, 3, 1, 0}
