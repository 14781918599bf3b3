"""How far a run has come: what a checkpoint needs, beside the weights, to go on exactly."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainmod.errors import ArtifactError, InputError


@dataclass(frozen=True)
class Position:
    """It is replaced and never changed, so that no interrupt finds it half way."""

    # What decides which rows each update of an epoch sees.
    order: dict[str, Any]
    epochs: int = 0
    history: dict[str, list[float]] = field(default_factory=dict)
    # Of the epoch under way: the batches whose update is made, and their rows and summed loss.
    batches: int = 0
    rows: int = 0
    loss: float = 0.0
    # The rate of the last update.
    lr: float = 0.0
    # The data's random state when that epoch began.
    random_state: list[str] = field(default_factory=list)

    def after_update(self, batches: int, rows: int, loss: float, lr: float) -> Position:
        return replace(
            self,
            batches=self.batches + batches,
            rows=self.rows + rows,
            loss=self.loss + loss,
            lr=lr,
        )

    def after_epoch(self, logs: dict[str, float], random_state: list[str]) -> Position:
        history = {}
        for key in self.history | logs:
            earlier = self.history.get(key, [math.nan] * self.epochs)
            history[key] = [*earlier, logs.get(key, math.nan)]
        return Position(self.order, self.epochs + 1, history, lr=self.lr, random_state=random_state)

    def resumed(self, saved: Any, path: Path) -> Position:
        """The position that a checkpoint holds, if this run can go on from it."""
        if saved is None:
            return self
        try:
            position = Position(**saved)
        except TypeError as error:
            raise ArtifactError(f"{path} has a damaged record of its run ({error}).") from error
        if position.batches and position.order != self.order:
            raise InputError(
                f"{path} stopped inside an epoch of a run with {json.dumps(position.order)}, but "
                f"this run has {json.dumps(self.order)}. Resume with the same, or call "
                "load_checkpoint and start a new run from its weights."
            )
        return replace(position, order=self.order)
