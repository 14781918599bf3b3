"""`Trainer`: checks a run's arguments, and finds the place where it starts."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainmod import checkpoint as checkpoints
from trainmod.errors import ArtifactError, InputError, quoted
from trainmod.io.atomic import as_path
from trainmod.module.training_module import TrainingModule
from trainmod.optim import checks
from trainmod.optim.base import Optimizer
from trainmod.trainer.batches import Arrays, Batches, fixed_rows, holds_arrays
from trainmod.trainer.interrupts import Interrupts
from trainmod.trainer.loop import Callback, Run, Saving, Updating
from trainmod.trainer.monitor import Monitor
from trainmod.trainer.position import Position
from trainmod.trainer.scores import BatchWeight, Metric, Scorer

_VALIDATION_ROWS = 32


class Trainer:
    """Trains one method of a module.

    Each update takes the mean gradient of `accumulate` batches, weighted by their rows or by
    `fit`'s `batch_weight`, and clips it to `max_grad_norm`.
    """

    def __init__(
        self,
        module: TrainingModule,
        optimizer: Optimizer,
        *,
        method_name: str = "forward",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
    ) -> None:
        if optimizer is None:
            raise InputError("optimizer must be one of trainmod.optim's, but is None.")
        checkpoints.check_pair(module, optimizer)
        trained = module.named_parameters(method_name)
        if others := [name for name in optimizer._weights if name not in trained]:
            raise InputError(
                f"method {method_name!r} has no gradient for the optimizer's {quoted(others, 4)}. "
                f"Build the optimizer from named_parameters({method_name!r})."
            )
        accumulate = checks.count("accumulate", accumulate)
        max_norm = math.inf
        if max_grad_norm not in (None, math.inf):
            max_norm = checks.number("max_grad_norm", max_grad_norm, positive=True)
        self._module, self._method = module, method_name
        self._updating = Updating(module, optimizer, method_name, accumulate, max_norm)

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        validation: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        callback: Callback | None = None,
        progress: bool | None = None,
        metrics: Mapping[str, Metric] | None = None,
        monitor: str = "val_loss",
        mode: str = "min",
        patience: int | None = None,
        best: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        batch_weight: BatchWeight | None = None,
    ) -> dict[str, list[float]]:
        """Train until `epochs` are done, and return each one's `loss`, `lr` and any `val_loss`.

        With `batch_size`, `data` is a tuple or dict of arrays; without, an iterable of batches.
        `batch_weight(batch)` weights a batch in place of its rows, and 0 skips it. Each of
        `metrics` is `f(outputs, batch) -> float`, and joins the history as `name` and `val_name`.

        `checkpoint` is written after each epoch, each `checkpoint_every` updates and on Ctrl-C, and
        `resume` goes on from it if it exists. `best` is written whenever the history's `monitor`
        reaches a new `mode` ("min" or "max"), and the run stops after `patience` epochs without.
        `callback(logs)` runs after each epoch, and stops the run by returning true.
        """
        epochs = checks.count("epochs", epochs, least=0)
        seed = checks.count("seed", seed, least=0)
        order: dict[str, Any] = {"accumulate": self._updating.accumulate}
        if batch_size is not None:
            batch_size = checks.count("batch_size", batch_size)
            order["seed"] = seed if checks.flag("shuffle", shuffle) else None
            data = Arrays("data", data, batch_size, order["seed"])
            order |= {"batch_size": batch_size, "rows": data.rows}
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of the logs, but is {callback!r}.")
        training = Batches("data", data, self._module.signature(self._method).inputs, fill=False)
        held_out = None if validation is None else self._held_out(validation, batch_size)
        interrupts = Interrupts()
        scorer = Scorer(metrics, batch_weight, interrupts)
        watched = Monitor(monitor, mode, patience)
        if monitor != "val_loss" or patience is not None or best is not None:
            watched.check_among(scorer.history_keys(validation=held_out is not None))
        saving = self._saving(checkpoint, checkpoint_every, best)

        position, saved = Position(order), None
        if checks.flag("resume", resume):
            if saving.path is None:
                raise InputError("resume needs a file to go on from. Pass checkpoint= too.")
            if saving.path.exists():
                saved = checkpoints.Checkpoint(saving.path)
                position = position.resumed(saved.run, saving.path)
        for batches in (training, held_out):
            if batches is not None and batches.one_shot and epochs - position.epochs > 1:
                raise InputError(
                    f"{batches.what} is a generator or iterator, which is spent after one epoch, "
                    f"but epochs is {epochs}. Pass something that can be iterated again, such as "
                    "a list."
                )
        if saved is not None:
            saved.restore(self._module, self._updating.optimizer)
            del saved
        run = Run(self._updating, training, held_out, scorer, watched, saving, position, interrupts)
        interrupts.hold(run.until, epochs, callback, progress)
        return run.position.history

    def _held_out(self, validation: Any, batch_size: int | None) -> Batches:
        signature = self._module.signature(self._method)
        if not signature.eval_outputs:
            raise ArtifactError(
                f"validation needs an eval graph, but this artifact has none for method "
                f"{self._method!r}. Load it with its eval model, or leave validation out."
            )
        if holds_arrays(validation):
            rows = fixed_rows(signature.eval_inputs) or batch_size or _VALIDATION_ROWS
            validation = Arrays("validation", validation, rows, None)
        return Batches("validation", validation, signature.eval_inputs, fill=True)

    def _saving(self, checkpoint: object, every: object, best: object) -> Saving:
        saving = Saving(
            path=self._writable(checkpoint, "checkpoint"),
            every=None if every is None else checks.count("checkpoint_every", every),
            best=self._writable(best, "best"),
        )
        if saving.every and saving.path is None:
            raise InputError("checkpoint_every needs a file to write. Pass checkpoint= too.")
        if saving.path and saving.best and saving.path.resolve() == saving.best.resolve():
            raise InputError(
                f"best and checkpoint are both {saving.path}, so a later epoch would replace the "
                "best one. Give them two paths."
            )
        return saving

    def _writable(self, given: object, option: str) -> Path | None:
        """Check a checkpoint's path now, so that an epoch's work is not lost to a mistyped one."""
        if given is None:
            return None
        path = as_path(given, option)
        if os.path.isdir(path):
            raise ArtifactError(
                f"{path} is a folder, but a checkpoint is one file. Give a file's path."
            )
        if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise ArtifactError(
                f"cannot write {path}: {path.parent} is missing or read-only. Create that folder "
                "first."
            )
        self._module._files.check_other(path, "a checkpoint")
        return path
