"""How far a run has come: what a checkpoint needs, beside the weights, to go on exactly."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainmod.errors import ArtifactError, InputError
from trainmod.trainer.scores import Totals


@dataclass(frozen=True)
class Position:
    """It is replaced and never changed, so that no interrupt finds it half way."""

    # What decides which rows each update of an epoch sees.
    order: dict[str, Any]
    epochs: int = 0
    history: dict[str, list[float]] = field(default_factory=dict)
    # Of the epoch under way: the batches whose update is made.
    done: Totals = field(default_factory=Totals)
    # The rate of the last update.
    lr: float = 0.0
    # The data's random state when that epoch began.
    random_state: dict[str, Any] = field(default_factory=dict)

    def after_update(self, totals: Totals, lr: float) -> Position:
        return replace(self, done=self.done + totals, lr=lr)

    def after_epoch(self, logs: dict[str, float], random_state: dict[str, Any]) -> Position:
        history = {}
        for key in self.history | logs:
            earlier = self.history.get(key, [math.nan] * self.epochs)
            history[key] = [*earlier, logs.get(key, math.nan)]
        return Position(self.order, self.epochs + 1, history, lr=self.lr, random_state=random_state)

    def record(self) -> tuple[dict[str, Any], int]:
        """What a checkpoint stores, and the first version of the format that has all of it."""
        metrics, generators = dict(self.done.sums), dict(self.random_state)
        first = {
            "order": self.order,
            "epochs": self.epochs,
            "history": self.history,
            "batches": self.done.batches,
            "rows": self.done.weight,
            "loss": metrics.pop("loss", 0.0),
            "lr": self.lr,
            "random_state": generators.pop("torch", []),
        }
        if metrics or generators:
            return first | {"metrics": metrics, "generators": generators}, 2
        return first, 1

    def resumed(self, saved: Any, path: Path) -> Position:
        """The position that a checkpoint holds, if this run can go on from it."""
        if saved is None:
            return self
        try:
            position = _from_record(saved)
        except (KeyError, TypeError) as error:
            raise ArtifactError(f"{path} has a damaged record of its run ({error}).") from error
        if position.done.batches and position.order != self.order:
            raise InputError(
                f"{path} stopped inside an epoch of a run with {json.dumps(position.order)}, but "
                f"this run has {json.dumps(self.order)}. Resume with the same, or call "
                "load_checkpoint and start a new run from its weights."
            )
        return replace(position, order=self.order)


def _from_record(saved: dict[str, Any]) -> Position:
    sums = {"loss": saved["loss"], **saved.get("metrics", {})}
    return Position(
        order=saved["order"],
        epochs=saved["epochs"],
        history=saved["history"],
        done=Totals(saved["batches"], saved["rows"], sums),
        lr=saved["lr"],
        random_state={"torch": saved["random_state"], **saved.get("generators", {})},
    )
