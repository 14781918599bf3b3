"""Which epoch was best, and when to stop. Both are read from the history, which a resume keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from trainmod.errors import InputError, quoted
from trainmod.optim import checks

History = Mapping[str, Sequence[float]]


class Monitor:
    def __init__(self, key: str, mode: str, patience: int | None) -> None:
        if not isinstance(key, str):
            raise InputError(f"monitor must name an entry of the history, but is {key!r}.")
        if not isinstance(mode, str) or mode not in ("min", "max"):
            raise InputError(f"mode must be 'min' or 'max', but is {mode!r}.")
        self.key = key
        self._sign = 1 if mode == "min" else -1
        self._patience = None if patience is None else checks.count("patience", patience, least=0)

    def check_among(self, keys: Sequence[str]) -> None:
        if self.key not in keys:
            remedy = "Pass validation=" if self.key.removeprefix("val_") in keys else "Add a metric"
            raise InputError(
                f"monitor is {self.key!r}, but the history will hold only {quoted(keys)}. "
                f"{remedy}, or monitor one of those."
            )

    def best_epoch(self, history: History) -> int:
        """The first epoch with the best value, from 1, or 0 if there is none. NaN is never best."""
        best, least = 0, math.inf
        for epoch, value in enumerate(history.get(self.key, ()), 1):
            if self._sign * value < least:
                best, least = epoch, self._sign * value
        return best

    def out_of_patience(self, history: History) -> bool:
        if self._patience is None:
            return False
        waited = len(history.get(self.key, ())) - self.best_epoch(history)
        return waited >= max(self._patience, 1)
