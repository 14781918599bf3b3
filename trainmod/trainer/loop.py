"""`Trainer`: epochs, validation, progress, checkpoints and resuming."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainmod import checkpoint as checkpoints
from trainmod.arrays import Array
from trainmod.errors import ArtifactError, InputError, StateError, quoted
from trainmod.interrupts import is_interrupt, snapshot
from trainmod.io.atomic import as_path
from trainmod.module.training_module import TrainingModule
from trainmod.optim import checks
from trainmod.optim.base import Optimizer
from trainmod.optim.gradients import GradientAccumulator, norm, scale_to
from trainmod.trainer.batches import Arrays, Batches, fixed_rows, holds_arrays
from trainmod.trainer.interrupts import Interrupts
from trainmod.trainer.position import Position

_VALIDATION_ROWS = 32


class Trainer:
    """Trains one method of a module.

    Each update takes the mean gradient of `accumulate` batches, weighted by their rows, and clips
    it to `max_grad_norm`.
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
        trained = set(module.signature(method_name).fqns)
        if others := [name for name in optimizer._weights if name not in trained]:
            raise InputError(
                f"method {method_name!r} has no gradient for the optimizer's {quoted(others, 4)}. "
                f"Build the optimizer from named_parameters({method_name!r})."
            )
        self._module, self._optimizer, self._method = module, optimizer, method_name
        self._accumulate = checks.count("accumulate", accumulate)
        self._max_norm = math.inf
        if max_grad_norm not in (None, math.inf):
            self._max_norm = checks.number("max_grad_norm", max_grad_norm, positive=True)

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
        callback: Callable[[dict[str, Any]], object] | None = None,
        progress: bool | None = None,
    ) -> dict[str, list[float]]:
        """Train until `epochs` are done, and return each one's `loss`, `lr` and any `val_loss`.

        With `batch_size`, `data` is a tuple or dict of arrays; without, an iterable of batches.
        `checkpoint` is written after each epoch and on Ctrl-C, and `resume` goes on from it if it
        exists. `callback(logs)` runs after each epoch, and stops the run by returning true.
        """
        epochs = checks.count("epochs", epochs, least=0)
        seed = checks.count("seed", seed, least=0)
        order: dict[str, Any] = {"accumulate": self._accumulate}
        if batch_size is not None:
            batch_size = checks.count("batch_size", batch_size)
            order["seed"] = seed if checks.flag("shuffle", shuffle) else None
            data = Arrays("data", data, batch_size, order["seed"])
            order |= {"batch_size": batch_size, "rows": data.rows}
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of the logs, but is {callback!r}.")
        training = Batches("data", data, self._module.signature(self._method).inputs, fill=False)
        held_out = None if validation is None else self._held_out(validation, batch_size)
        path = _checkpoint_path(checkpoint, checks.flag("resume", resume))
        if path is not None:
            self._module._files.check_other(path, "a checkpoint")

        position, saved = Position(order), None
        if resume and path is not None and path.exists():
            saved = checkpoints.Checkpoint(path)
            position = position.resumed(saved.run, path)
        for batches in (training, held_out):
            if batches is not None and batches.one_shot and epochs - position.epochs > 1:
                raise InputError(
                    f"{batches.what} is a generator or iterator, which is spent after one epoch, "
                    f"but epochs is {epochs}. Pass something that can be iterated again, such as "
                    "a list."
                )
        if saved is not None:
            saved.restore(self._module, self._optimizer)
            training.set_random_state(position.random_state)
            del saved
        position = dataclasses.replace(position, random_state=training.random_state())
        run = _Run(self, training, held_out, position, path)
        run.interrupts.hold(run.until, epochs, callback, progress)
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


def _checkpoint_path(checkpoint: object, resume: bool) -> Path | None:
    """Checked now, so that an epoch's work is not lost to a mistyped path."""
    if checkpoint is None:
        if resume:
            raise InputError("resume needs a file to go on from. Pass checkpoint= too.")
        return None
    path = as_path(checkpoint, "checkpoint")
    if os.path.isdir(path):
        raise ArtifactError(
            f"{path} is a folder, but a checkpoint is one file. Give a file's path."
        )
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ArtifactError(
            f"cannot write {path}: {path.parent} is missing or read-only. Create that folder first."
        )
    return path


@dataclasses.dataclass
class _Run:
    """One call of `fit`."""

    trainer: Trainer
    training: Batches
    held_out: Batches | None
    position: Position
    path: Path | None

    def __post_init__(self) -> None:
        self.module, self.optimizer = self.trainer._module, self.trainer._optimizer
        self.method = self.trainer._method
        self.buffers = self.module._method(self.method).updated
        self.interrupts = Interrupts()

    def until(
        self,
        epochs: int,
        callback: Callable[[dict[str, Any]], object] | None,
        progress: bool | None,
    ) -> None:
        try:
            while self.position.epochs < epochs:
                logs = self._epoch(epochs, progress)
                self.position = self.position.after_epoch(logs, self.training.random_state())
                self._save()
                if callback is not None and self._call(callback, logs):
                    break
        except BaseException as error:
            if is_interrupt(error):
                self._save()
            raise

    def _call(self, callback: Callable[[dict[str, Any]], object], logs: dict[str, float]) -> object:
        lr = self.optimizer.lr
        stop = self.interrupts.allow(callback, {"epoch": self.position.epochs, **logs})
        random_state = self.training.random_state()
        if self.optimizer.lr != lr or random_state != self.position.random_state:
            self.position = dataclasses.replace(self.position, random_state=random_state)
            self._save()
        return stop

    def _save(self) -> None:
        if self.path is not None:
            checkpoints.save(self.path, self.module, self.optimizer, vars(self.position))

    def _epoch(self, epochs: int, progress: bool | None) -> dict[str, float]:
        from tqdm import tqdm

        position = self.position
        batches = self._interruptible(self.training)
        skipped = sum(1 for _ in itertools.islice(batches, position.batches))
        if skipped < position.batches:
            raise InputError(
                f"the checkpoint stopped after batch {position.batches} of an epoch, but data has "
                "fewer. Resume with the same data."
            )
        with tqdm(
            desc=f"epoch {position.epochs + 1}/{epochs}",
            total=self.training.length(),
            initial=position.batches,
            unit="batch",
            disable=None if progress is None else not progress,
        ) as bar:
            while taken := self._update(batches):
                position = self.position
                if not bar.disable:
                    bar.set_postfix_str(f"loss={position.loss / position.rows:.4g}", refresh=False)
                    bar.update(taken)
            bar.total = position.batches  # one fewer, if a short batch was left out
            logs = {"loss": position.loss / position.rows}
            if self.held_out is not None:
                logs["val_loss"] = self._validation_loss(self.held_out)
            bar.set_postfix(logs, refresh=False)
        return logs | {"lr": position.lr}

    def _interruptible(self, batches: Batches) -> Iterator[tuple[Any, int]]:
        epoch = batches.epoch(self.position.epochs)
        while item := self.interrupts.allow(next, epoch, None):
            yield item

    def _update(self, batches: Iterator[tuple[Any, int]]) -> int:
        """Make one update, or change nothing. Returns how many batches it took."""
        optimizer = self.optimizer
        steps = optimizer._steps
        restore_buffers = snapshot(self.buffers)
        advanced = self.position
        try:
            gradients, taken, rows, loss = self._gradients(batches)
            if taken:
                self._clip(gradients, taken)
                advanced = self.position.after_update(taken, rows, loss, optimizer._rate_now())
                optimizer.step(gradients)
                self.position = advanced
        except BaseException:
            # The count says whether the update was made. No Python code is called here, which
            # leaves a second interrupt nowhere to land.
            if optimizer._steps == steps:
                restore_buffers()
            else:
                self.position = advanced
            raise
        return taken

    def _gradients(
        self, batches: Iterator[tuple[Any, int]]
    ) -> tuple[dict[str, Array], int, int, float]:
        """The next update's mean gradient, and its number of batches, rows and summed loss."""
        accumulate = self.trainer._accumulate
        accumulator = GradientAccumulator()
        gradients: dict[str, Array] = {}
        taken, rows, loss = 0, 0, 0.0
        for batch, size in itertools.islice(batches, accumulate):
            taken += 1
            value = _loss(self.module.execute_forward_backward(self.method, batch))
            if not math.isfinite(value):
                raise self._diverged(f"the loss is {value}", taken)
            rows += size
            loss += value * size
            live = self.module.named_gradients(self.method)
            gradients = {name: live[name] for name in self.optimizer._weights}
            if accumulate > 1:
                accumulator.add(gradients, size)
        if taken and accumulate > 1:
            gradients = accumulator.mean()
        return gradients, taken, rows, loss

    def _clip(self, gradients: Mapping[str, Array], taken: int) -> None:
        total = norm(gradients.values())
        if not math.isfinite(total):
            bad = [name for name, array in gradients.items() if not math.isfinite(norm([array]))]
            raise self._diverged(f"the gradient of {quoted(bad, 4)} is NaN or infinite", taken)
        scale_to(gradients.values(), total, self.trainer._max_norm)

    def _diverged(self, problem: str, taken: int) -> StateError:
        return StateError(
            f"training stopped at batch {self.position.batches + taken} of epoch "
            f"{self.position.epochs + 1}: {problem}. Weights, buffers and optimizer are as they "
            "were before this step. Check the data for NaN or infinite values, or lower lr."
        )

    def _validation_loss(self, held_out: Batches) -> float:
        rows, loss = 0, 0.0
        for batch, size in self._interruptible(held_out):
            loss += _loss(self.module.evaluate(self.method, batch)) * size
            rows += size
        return loss / rows


def _loss(outputs: tuple[Array, ...]) -> float:
    first = outputs[0]
    return float(first.item() if first.size == 1 else first.mean())
