"""usage: killed_fit ARTIFACT FOLDER

Run `fit` in forked processes, each of which gets SIGKILL a little later than the last and is then
resumed. Every try leaves its files in FOLDER/NUMBER, and a run with no kill in FOLDER/unbroken.
A run that reaches its end prints how many batches it ran.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

import trainmod
from trainmod import optim

ROWS, BATCH_SIZE = 14, 4


def fit(artifact, folder, seed, moment):
    """Train, and die at the `moment`th batch, or just before or after a file is put in place."""
    events, batches = itertools.count(), itertools.count()

    def event():
        if next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def error(outputs, batch):
        event()
        next(batches)
        return np.abs(outputs["prediction"] - batch[1]).mean()

    def watch(_frame, kind, function):
        if kind in ("c_call", "c_return") and function is os.replace:
            event()

    x, target = np.split(np.random.default_rng(0).standard_normal((ROWS, 8)), [6], axis=1)
    with trainmod.load(artifact, seed=seed, threads=1) as module:
        optimizer = optim.AdamW(module.named_parameters(), optim.cosine_schedule(0.05, 20))
        sys.setprofile(None if moment is None else watch)
        history = trainmod.Trainer(module, optimizer, accumulate=2).fit(
            (x, target),
            epochs=9,
            batch_size=BATCH_SIZE,
            validation=[(x[:8], target[:8])],
            metrics={"error": error},
            batch_weight=lambda batch: np.abs(batch[1]).sum(),
            monitor="lr",
            mode="max",
            patience=1,
            best=folder / "best",
            checkpoint=folder / "run",
            checkpoint_every=1,
            resume=True,
        )
    (folder / "history").write_text(json.dumps(history))
    print(next(batches), flush=True)


def attempt(artifact, folder, moment=None):
    """Whether the run was killed."""
    folder.mkdir(exist_ok=True)
    # Dropout's seed must come from the checkpoint, once there is one.
    seed = 2 if (folder / "run").exists() else 1
    if (child := os.fork()) == 0:
        try:
            fit(artifact, folder, seed, moment)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def main(artifact, folder):
    (folder / "unbroken").mkdir()
    fit(artifact, folder / "unbroken", seed=1, moment=None)  # here, so that no child need import
    for moment in itertools.count():
        if not attempt(artifact, folder / str(moment), moment):
            break
        attempt(artifact, folder / str(moment))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
