"""One call of `Trainer.fit`: updates, epochs, validation, progress and checkpoints."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from trainmod import checkpoint as checkpoints
from trainmod.arrays import Array, Outputs
from trainmod.errors import InputError, StateError, quoted
from trainmod.interrupts import is_interrupt, snapshot
from trainmod.module.inputs import InputChecker
from trainmod.module.training_module import TrainingModule
from trainmod.optim.base import Optimizer
from trainmod.optim.gradients import GradientAccumulator, norm, scale_to
from trainmod.trainer.batches import Batch, Batches
from trainmod.trainer.ignored_labels import why_no_labels
from trainmod.trainer.interrupts import Interrupts
from trainmod.trainer.monitor import Monitor
from trainmod.trainer.position import Position
from trainmod.trainer.random_state import RandomState
from trainmod.trainer.scores import VALIDATION, Scorer, Totals, loss_of

Callback: TypeAlias = Callable[[dict[str, Any]], object]
# A batch and its weight, which is None if it is to be skipped.
Weighted: TypeAlias = tuple[Batch, float | None]

_SKIPPED = Totals(batches=1)


class Updating(NamedTuple):
    """What is trained, and how an update is made."""

    module: TrainingModule
    optimizer: Optimizer
    method: str
    accumulate: int
    max_norm: float


class Saving(NamedTuple):
    """Where the run's checkpoint goes, after how many updates, and where the best epoch's goes."""

    path: Path | None
    every: int | None
    best: Path | None


@dataclasses.dataclass
class Run:
    updating: Updating
    training: Batches
    held_out: Batches | None
    scorer: Scorer
    monitor: Monitor
    saving: Saving
    position: Position
    interrupts: Interrupts

    def __post_init__(self) -> None:
        self.module, self.optimizer = self.updating.module, self.updating.optimizer
        self.method = self.module._method(self.updating.method)
        data = [batches for batches in (self.training, self.held_out) if batches is not None]
        if self.position.epochs:
            for batches in data:
                batches.start_persistent_workers()
        self.random_state = RandomState(data)
        self.random_state.set(self.position.random_state)
        self.position = dataclasses.replace(self.position, random_state=self.random_state.get())

    def until(self, epochs: int, callback: Callback | None, progress: bool | None) -> None:
        try:
            while self.position.epochs < epochs:
                if self.monitor.out_of_patience(self.position.history):
                    break
                logs = self._epoch(epochs, progress)
                finished = self.position.after_epoch(logs, self.random_state.get())
                # The best file comes first: a run that is killed between the two ends this epoch
                # again, and so writes both.
                if self.monitor.best_epoch(finished.history) == finished.epochs:
                    self._write(self.saving.best, finished)
                self.position = finished
                self._save()
                if callback is not None and self._call(callback, logs):
                    break
        except BaseException as error:
            if is_interrupt(error):
                self._save()
            raise
        self._warn_if_no_best()

    def _call(self, callback: Callback, logs: dict[str, float]) -> object:
        lr = self.optimizer.lr
        stop = self.interrupts.allow(callback, {"epoch": self.position.epochs, **logs})
        random_state = self.random_state.get()
        if self.optimizer.lr != lr or random_state != self.position.random_state:
            self.position = dataclasses.replace(self.position, random_state=random_state)
            self._save()
        return stop

    def _save(self) -> None:
        self._write(self.saving.path, self.position)

    def _write(self, path: Path | None, position: Position) -> None:
        if path is not None:
            checkpoints.save(path, self.module, self.optimizer, *position.record())

    def _warn_if_no_best(self) -> None:
        path, key = self.saving.best, self.monitor.key
        if path is None or not self.position.epochs:
            return
        if not (epoch := self.monitor.best_epoch(self.position.history)):
            cause = f"no epoch had a finite {key!r}"
        elif not path.exists():
            cause = f"{key!r} was best in epoch {epoch}, before this run was resumed"
        else:
            return
        warnings.warn(f"{path} was not written: {cause}.", stacklevel=5)

    def _epoch(self, epochs: int, progress: bool | None) -> dict[str, float]:
        from tqdm import tqdm

        done = self.position.done.batches
        batches = self._weighted(self.training, skip=done)
        with tqdm(
            desc=f"epoch {self.position.epochs + 1}/{epochs}",
            total=self.training.length(),
            initial=done,
            unit="batch",
            disable=None if progress is None else not progress,
        ) as bar:
            while (update := self._update(batches)).weight:
                if self.saving.every and self.optimizer._steps % self.saving.every == 0:
                    self._save()
                if not bar.disable:
                    bar.set_postfix_str(_shown(self.position.done.means()), refresh=False)
                    bar.update(update.batches)
            bar.update(update.batches)
            totals = self.position.done + update
            bar.total = totals.batches  # one fewer, if a short batch was left out
            logs = self._means(totals, self.training)
            if self.held_out is not None:
                logs |= self._validate(self.held_out)
            bar.set_postfix_str(_shown(logs), refresh=False)
        return logs | {"lr": self.position.lr}

    def _weighted(self, data: Batches, skip: int = 0) -> Iterator[Weighted]:
        """The epoch's batches after the first `skip`, drawn where Ctrl-C can end the wait."""
        epoch = data.epoch(self.position.epochs)
        batches = iter(partial(self.interrupts.allow, next, epoch, None), None)
        if sum(1 for _ in itertools.islice(batches, skip)) < skip:
            raise InputError(
                f"the checkpoint stopped after batch {skip} of an epoch, but data has fewer. "
                "Resume with the same data."
            )
        for batch in batches:
            yield batch, self.scorer.weight(batch)

    def _means(self, totals: Totals, data: Batches) -> dict[str, float]:
        if not totals.weight:
            raise InputError(
                f"batch_weight skipped every batch of {data.what} in epoch "
                f"{self.position.epochs + 1}. Check it, and that not all labels are ignored."
            )
        means = totals.means()
        return {name: means.get(name, math.nan) for name in self.scorer.names}

    def _update(self, batches: Iterator[Weighted]) -> Totals:
        """Make one update, or change nothing. Its totals have no weight at the epoch's end."""
        optimizer = self.optimizer
        steps = optimizer._steps
        restore_buffers = snapshot(self.method.updated)
        advanced = self.position
        try:
            gradients, totals = self._gradients(batches)
            if totals.weight:
                self._clip(gradients, totals)
                advanced = self.position.after_update(totals, optimizer._rate_now())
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
        return totals

    def _gradients(self, batches: Iterator[Weighted]) -> tuple[dict[str, Array], Totals]:
        """The next update's mean gradient, and the totals of the batches that it took."""
        accumulate = self.updating.accumulate
        step = partial(self.module.execute_forward_backward, self.method.name)
        accumulator = GradientAccumulator()
        gradients: dict[str, Array] = {}
        totals, taken = Totals(), 0
        for batch, weight in batches:
            if weight is None:
                totals += _SKIPPED
                continue
            outputs = step(batch.inputs)
            if not math.isfinite(loss := loss_of(outputs)):
                if cause := self._why_no_labels(batch, loss, self.method.step_inputs, step):
                    raise _without_labels(batch.place, cause)
                raise _diverged(batch.place, f"the loss is {loss}")
            totals += Totals.of_batch(weight, {"loss": loss, **self.scorer.metrics(outputs, batch)})
            live = self.module.named_gradients(self.method.name)
            gradients = {name: live[name] for name in self.optimizer._weights}
            if accumulate > 1:
                accumulator.add(gradients, weight)
            if (taken := taken + 1) == accumulate:
                break
        if totals.weight and accumulate > 1:
            gradients = accumulator.mean()
        return gradients, totals

    def _clip(self, gradients: Mapping[str, Array], totals: Totals) -> None:
        total = norm(gradients.values())
        if not math.isfinite(total):
            bad = [name for name, array in gradients.items() if not math.isfinite(norm([array]))]
            number = self.position.done.batches + totals.batches
            raise _diverged(
                self.training.place(number, self.position.epochs),
                f"the gradient of {quoted(bad, 4)} is NaN or infinite",
            )
        scale_to(gradients.values(), total, self.updating.max_norm)

    def _validate(self, held_out: Batches) -> dict[str, float]:
        evaluate = partial(self.module.evaluate, self.method.name)
        totals, unlabelled = Totals(), []
        try:
            for batch, weight in self._weighted(held_out):
                if weight is None:
                    continue
                outputs = evaluate(batch.inputs)
                loss = loss_of(outputs)
                if cause := self._why_no_labels(batch, loss, self.method.eval_inputs, evaluate):
                    unlabelled.append(cause)
                    continue
                scores = {"loss": loss, **self.scorer.metrics(outputs, batch)}
                totals += Totals.of_batch(weight, scores)
            if unlabelled and not totals.weight:
                means = dict.fromkeys(self.scorer.names, math.nan)
            else:
                means = self._means(totals, held_out)
            if unlabelled:
                text = f"validation left out {len(unlabelled)} of its batches: {unlabelled[0]}."
                warnings.warn(text, stacklevel=6)
        except Exception:
            self._save()  # the epoch's updates are good, so a resumed run need only validate
            raise
        return {VALIDATION + name: mean for name, mean in means.items()}

    def _why_no_labels(
        self, batch: Batch, loss: float, checker: InputChecker, run: Callable[[Any], Outputs]
    ) -> str | None:
        ranges = self.method.manifest.index_ranges
        return why_no_labels(batch.inputs, checker, ranges, run) if math.isnan(loss) else None


def _without_labels(place: str, cause: str) -> StateError:
    return StateError(
        f"training stopped at {place}: {cause}, so the loss is a mean over nothing. This batch "
        "changed nothing. Leave such batches out, or pass a batch_weight that counts the labels "
        "in use, as a weight of 0 skips a batch."
    )


def _diverged(place: str, problem: str) -> StateError:
    return StateError(
        f"training stopped at {place}: {problem}. Weights, buffers and optimizer are as they were "
        "before this step. Check the data for NaN or infinite values, or lower lr."
    )


def _shown(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:.4g}" for name, value in scores.items())
