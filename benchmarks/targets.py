"""The project's speed and memory targets, judged on one run's results."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.contenders import OURS, PEERS
from benchmarks.probes import OPTIMIZER_MODELS
from benchmarks.race import DRIFT_MODELS, DRIFT_STEPS
from benchmarks.workload import MODELS

LARGE_MODELS = ("minilm", "smollm_lora")
GROWTH_MODELS = ("mlp", "cnn")
GROWTH = 10
_BUT_XOR = MODELS[1:]
_FLAT_MB = 1


@dataclass(frozen=True)
class Target:
    what: str
    goal: str
    measured: str
    status: str  # "met", "missed" or "not measured"


class _Unusable(Exception):
    """A backend of ours failed or was wrong, which misses every target that needs it."""


class _NoRival(Exception):
    """The peer to beat could not train this model at all."""


class Figures:
    """Reads the results. A KeyError means that the run left something out."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.results = results

    def of(self, model: str, name: str) -> dict[str, Any]:
        result = self.results["models"][model]["contenders"][name]
        if name in OURS and result["status"] != "right":
            raise _Unusable(result["status"])
        if result["status"] == "failed":
            raise _NoRival
        return result

    def step(self, model: str, name: str) -> float:
        return self.of(model, name)["step"]["seconds"]

    def fastest(self, model: str, names: Iterable[str]) -> float:
        """The shortest step of those contenders whose gradients are right."""
        contenders = self.results["models"][model]["contenders"]
        ran = [contenders[name] for name in names if name in contenders]
        if not ran:
            raise KeyError(model)
        times = [result["step"]["seconds"] for result in ran if result["status"] == "right"]
        if not times:
            raise _Unusable("none right") if set(names) <= set(OURS) else _NoRival
        return min(times)

    def eager(self, model: str) -> float:
        return self.fastest(model, ("eager", "eager-channels-last"))

    def over_eager(self, model: str, names: Iterable[str] = OURS) -> float:
        return self.eager(model) / self.fastest(model, names)

    def mean_over_eager(self, names: Iterable[str]) -> float:
        return statistics.geometric_mean(self.over_eager(model, names) for model in _BUT_XOR)

    def above_imports(self, model: str, name: str) -> float:
        result = self.of(model, name)
        return result["peak_mb"] - result["imports_mb"]

    def overhead(self, name: str) -> float:
        return self.of("xor", name)["overhead"]["above"] * 1e6

    def adamw(self, model: str) -> float:
        times = self.results["optimizer"][model]
        return times["torch"]["seconds"] / times["trainmod"]["seconds"]


def _judge(
    what: str,
    goal: str,
    cases: Iterable[str],
    measure: Callable[[str], float],
    holds: Callable[[float], bool],
    form: str = "{:.2f}x",
) -> Target:
    """A target that must hold in every case. One miss misses it, whatever was left out."""
    cases = list(cases)
    parts, missed, judged, skipped = [], False, False, False
    for case in cases:
        try:
            value = measure(case)
            text = form.format(value) if holds(value) else f"**{form.format(value)}**"
            missed, judged = missed or not holds(value), True
        except _Unusable as cause:
            text, missed = f"**{cause}**", True
        except _NoRival:
            text = "the peer fails"
        except KeyError:
            skipped = True
            continue
        parts.append(f"{case} {text}" if len(cases) > 1 else text)
    status = "missed" if missed else "met" if judged and not skipped else "not measured"
    return Target(what, goal, ", ".join(parts), status)


def _speed(f: Figures) -> Iterator[Target]:
    def versus(peer: str, ours: str) -> Callable[[str], float]:
        return lambda model: f.step(model, peer) / f.step(model, ours)

    what, mean = "Best backend against eager", "as the geometric mean without `xor`"
    yield _judge(what, f"1.5x {mean}", [""], lambda _: f.mean_over_eager(OURS), lambda x: x >= 1.5)
    yield _judge(what, "4x on `xor`", ["xor"], f.over_eager, lambda x: x >= 4)
    yield _judge(what, "slower on none", MODELS, f.over_eager, lambda x: x >= 1)
    yield _judge(
        "Best backend against the fastest correct peer",
        "ahead on each",
        MODELS,
        lambda model: f.fastest(model, PEERS) / f.fastest(model, OURS),
        lambda x: x > 1,
    )
    yield _judge(
        "`onnxruntime-training` against ONNX Runtime's recipe",
        "no slower, `xor` aside",
        _BUT_XOR,
        versus("onnxruntime-recipe", "onnxruntime-training"),
        lambda x: x >= 1,
    )
    what, ratio = (
        "`executorch` against ExecuTorch's recipe",
        versus("executorch-recipe", "executorch"),
    )
    yield _judge(what, "20x", ("mlp", "cnn"), ratio, lambda x: x >= 20, "{:.1f}x")
    yield _judge(what, "50x", ("mlp", "cnn", "mobilenet_v2"), ratio, lambda x: x >= 50, "{:.1f}x")
    yield _judge(what, "5x on `lstm_state`", ["lstm_state"], ratio, lambda x: x >= 5, "{:.1f}x")
    yield _judge(
        "`executorch` against eager",
        f"1x {mean}",
        [""],
        lambda _: f.mean_over_eager(["executorch"]),
        lambda x: x >= 1,
    )
    yield _judge(
        "Whole step on `xor` above the bare runtime call",
        "under 15 µs",
        OURS,
        f.overhead,
        lambda x: x < 15,
        "{:.1f} µs",
    )
    what = "AdamW alone against PyTorch's fused AdamW"
    yield _judge(what, "no slower", OPTIMIZER_MODELS, f.adamw, lambda x: x >= 1)


def _memory(f: Figures) -> Iterator[Target]:
    def peak(model: str) -> float:
        return f.of(model, "onnxruntime")["peak_mb"] / f.of(model, "eager")["peak_mb"]

    what = "Peak memory of `onnxruntime` over eager's"
    small = [model for model in MODELS if model not in LARGE_MODELS]
    yield _judge(what, "at most 0.5", small, peak, lambda x: x <= 0.5, "{:.2f}")
    yield _judge(what, "at most 0.75", LARGE_MODELS, peak, lambda x: x <= 0.75, "{:.2f}")
    yield _judge(
        "The same, above each one's size after imports",
        "at most 1",
        MODELS,
        lambda model: f.above_imports(model, "onnxruntime") / f.above_imports(model, "eager"),
        lambda x: x <= 1,
        "{:.2f}",
    )


def _growth(f: Figures, name: str) -> Iterator[Target]:
    yield _judge(
        f"Time of ten times the batch, `{name}`",
        "at most 11x",
        GROWTH_MODELS,
        lambda model: f.step(f"{model}-x{GROWTH}", name) / f.step(model, name),
        lambda x: x <= 11,
        "{:.1f}x",
    )
    yield _judge(
        f"Memory gained over {DRIFT_STEPS:,} steps, `{name}`",
        f"under {_FLAT_MB} MB",
        DRIFT_MODELS,
        lambda model: f.of(model, name)["drift_mb"],
        lambda x: x < _FLAT_MB,
        "{:.2f} MB",
    )


def standings(results: dict[str, Any]) -> dict[str, dict[str, tuple[float, float]]]:
    """By backend and model: its speed, and its peak memory, as multiples of eager's."""
    figures = Figures(results)
    found: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in OURS}
    for name, model in itertools.product(OURS, results["models"]):
        with contextlib.suppress(KeyError, _Unusable, _NoRival):
            memory = figures.of(model, name)["peak_mb"] / figures.of(model, "eager")["peak_mb"]
            found[name][model] = figures.over_eager(model, [name]), memory
    return found


def judge(results: dict[str, Any]) -> list[Target]:
    figures = Figures(results)
    growth = (target for name in OURS for target in _growth(figures, name))
    return [*_speed(figures), *_memory(figures), *growth]
