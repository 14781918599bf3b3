"""What a run reports: each batch's weight, loss and metrics, and their weighted means."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from trainmod.arrays import Outputs
from trainmod.errors import InputError, quoted
from trainmod.trainer.batches import Batch
from trainmod.trainer.interrupts import Interrupts

Metric: TypeAlias = Callable[[Any, Any], Any]
BatchWeight: TypeAlias = Callable[[Any], Any]

VALIDATION = "val_"
_BUILT_IN = ("epoch", "loss", "lr", "val_loss")


@dataclass(frozen=True)
class Totals:
    """Some batches: how many, their summed weight, and the weighted sum of each score."""

    batches: int = 0
    weight: float = 0
    sums: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of_batch(cls, weight: float, scores: Mapping[str, float]) -> Totals:
        return cls(1, weight, {name: score * weight for name, score in scores.items()})

    def __add__(self, later: Totals) -> Totals:
        # A metric that a resumed run adds inside an epoch has no value for that epoch.
        absent = math.nan if self.weight else 0.0
        sums = {name: self.sums.get(name, absent) + total for name, total in later.sums.items()}
        return Totals(self.batches + later.batches, self.weight + later.weight, sums or self.sums)

    def means(self) -> dict[str, float]:
        return {name: total / self.weight for name, total in self.sums.items()}


class Scorer:
    """Calls the user's `metrics` and `batch_weight`, and checks what they return."""

    def __init__(
        self,
        metrics: Mapping[str, Metric] | None,
        weight: BatchWeight | None,
        interrupts: Interrupts,
    ) -> None:
        if weight is not None and not callable(weight):
            raise InputError(f"batch_weight must be a function of the batch, but is {weight!r}.")
        self._metrics = {} if metrics is None else _checked(metrics)
        self._weight = weight
        self._allow = interrupts.allow
        self.names = ("loss", *self._metrics)

    def history_keys(self, *, validation: bool) -> list[str]:
        held_out = [VALIDATION + name for name in self.names] if validation else []
        return [*self.names, *held_out, "lr"]

    def weight(self, batch: Batch) -> float | None:
        """The batch's share in every mean, or None if it is to be skipped."""
        if self._weight is None:
            return batch.rows
        weight = self._allow(_call, "batch_weight", batch.place, self._weight, batch.given)
        if not 0 <= weight < math.inf:
            raise InputError(
                f"batch_weight must return a finite number of at least 0, but returned {weight} "
                f"for {batch.place}. Return what the loss is a mean over, such as the tokens that "
                "are not ignored."
            )
        return weight or None

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, float]:
        if not self._metrics:
            return {}
        arguments = batch.without_filling(outputs)
        return {
            name: self._allow(_call, f"metric {name!r}", batch.place, metric, *arguments)
            for name, metric in self._metrics.items()
        }


def loss_of(outputs: Outputs) -> float:
    first = outputs[0]
    return float(first.item() if first.size == 1 else first.mean())


def _checked(metrics: object) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"metrics must map names to functions, but is a {type(metrics).__name__}. Pass "
            "{'accuracy': f}, where f(outputs, batch) returns a number."
        )
    taken = {*_BUILT_IN, *(f"{VALIDATION}{name}" for name in metrics)}
    for name, metric in metrics.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"each name in metrics must be a string, but one is {name!r}.")
        if name in taken:
            raise InputError(
                f"metrics cannot have the name {name!r}, as the logs use {quoted(_BUILT_IN)}, and "
                f"{VALIDATION!r} before each metric's name. Choose another."
            )
        if not callable(metric):
            raise InputError(
                f"metric {name!r} must be a function of (outputs, batch), but is {metric!r}."
            )
    return dict(metrics)


def _call(what: str, place: str, function: Callable[..., Any], *arguments: Any) -> float:
    """The number that a function of the user's returns, which may be in an array or a tensor."""
    try:
        result = function(*arguments)
    except Exception as error:
        error.add_note(f"This was raised by {what}, on {place}.")
        raise
    shape = tuple(getattr(result, "shape", ()))
    value = result.item() if hasattr(result, "item") and math.prod(shape) == 1 else result
    if isinstance(value, numbers.Real):
        return float(value)
    came = f"an array of shape {shape}" if math.prod(shape) != 1 else f"{value!r:.60}"
    raise InputError(
        f"{what} must return one number, but returned {came} for {place}. Reduce it to a float."
    )
