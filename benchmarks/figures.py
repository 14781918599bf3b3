"""The ratios and sizes in one run's results, for the report and for the targets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from benchmarks import ratios
from benchmarks.contenders import CONTENDERS, PEERS
from benchmarks.ratios import Ratio
from benchmarks.workload import MODELS

_EAGER = ("eager", "eager-channels-last")


class UnusableError(Exception):
    """A backend of ours failed or was wrong, so it has no figure."""


class NoRivalError(Exception):
    """The peer to beat could not train this model at all."""


class Figures:
    """Reads the results. A KeyError means that the run left something out."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.results = results

    def of(self, model: str, name: str) -> dict[str, Any]:
        result = self.results["models"][model]["contenders"][name]
        if CONTENDERS[name].ours and result["status"] in ("wrong", "failed"):
            raise UnusableError(result["status"])
        if result["status"] == "failed":
            raise NoRivalError
        return result

    def rounds(self, model: str, name: str, part: str = "step") -> list[float]:
        return self.of(model, name)[part]["rounds"]

    def speed(self, model: str, name: str, rival: str) -> Ratio:
        """How many times as fast as `rival` a contender's step is."""
        return ratios.paired(self.rounds(model, rival), self.rounds(model, name))

    def closest(self, model: str, name: str, rivals: Iterable[str] = PEERS) -> str:
        """Of the rivals whose gradients are right, the one that is fastest beside `name`."""
        contenders = self.results["models"][model]["contenders"]
        ran = [rival for rival in rivals if rival in contenders]
        if not ran:
            raise KeyError(model)
        right = [rival for rival in ran if contenders[rival]["status"] == "right"]
        if not right:
            raise NoRivalError
        return min(right, key=lambda rival: self.speed(model, name, rival).value)

    def over_peers(self, model: str, name: str) -> Ratio:
        return self.speed(model, name, self.closest(model, name))

    def over_eager(self, model: str, name: str) -> Ratio:
        return ratios.median(self._over_eager(model, name))

    def mean_over_eager(self, name: str) -> Ratio:
        """The geometric mean of the usual models, less `xor`, which measures only overhead."""
        return ratios.geometric_mean([self._over_eager(model, name) for model in MODELS[1:]])

    def _over_eager(self, model: str, name: str) -> list[float]:
        eager = self.closest(model, name, _EAGER)
        return ratios.by_round(self.rounds(model, eager), self.rounds(model, name))

    def growth(self, larger: str, smaller: str, name: str, part: str = "step") -> Ratio:
        """How many times as long a contender takes on one model as on another of the same race."""
        return ratios.paired(self.rounds(larger, name, part), self.rounds(smaller, name, part))

    def export_growth(self, larger: str, smaller: str, name: str, what: str) -> float:
        return self.of(larger, name)["export"][what] / self.of(smaller, name)["export"][what]

    def peak_over_eager(self, model: str, name: str) -> float:
        return self.of(model, name)["peak_mb"] / self.of(model, "eager")["peak_mb"]

    def above_imports(self, model: str, name: str) -> float:
        result = self.of(model, name)
        return result["peak_mb"] - result["imports_mb"]

    def overhead(self, name: str) -> float:
        return self.of("xor", name)["overhead"]["above"] * 1e6

    def adamw(self, model: str) -> Ratio:
        times = self.results["optimizer"][model]
        return ratios.paired(times["torch"]["rounds"], times["trainmod"]["rounds"])
