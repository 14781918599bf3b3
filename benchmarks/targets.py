"""The project's speed and memory targets, judged on one run's results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from benchmarks.contenders import OURS
from benchmarks.figures import Figures, NoRivalError, UnusableError
from benchmarks.probes import OPTIMIZER_MODELS
from benchmarks.race import DRIFT_MODELS, DRIFT_STEPS
from benchmarks.ratios import Ratio
from benchmarks.workload import GROWTH, GROWTH_MODELS, LARGE_MODELS, MODELS, SMALLER

_Figure = TypeVar("_Figure", float, Ratio)
_BUT_XOR = MODELS[1:]
_MEANS = {"onnxruntime": 2, "executorch": 2.2}
_FLAT_MB = 1


@dataclass(frozen=True)
class Target:
    what: str
    goal: str
    measured: str
    status: str  # "met", "missed" or "not measured"


def _judge(
    what: str,
    goal: str,
    cases: Iterable[str],
    measure: Callable[[str], _Figure],
    holds: Callable[[_Figure], bool],
    form: str = "{:.2f}",
) -> Target:
    """A target that must hold in every case. One miss misses it, whatever was left out."""
    cases = list(cases)
    parts, missed, judged, skipped = [], False, False, False
    for case in cases:
        try:
            value = measure(case)
            text = form.format(value) if holds(value) else f"**{form.format(value)}**"
            missed, judged = missed or not holds(value), True
        except UnusableError as cause:
            text, missed = f"**{cause}**", True
        except NoRivalError:
            text = "the peer fails"
        except KeyError:
            skipped = True
            continue
        parts.append(f"{case} {text}" if len(cases) > 1 else text)
    status = "missed" if missed else "met" if judged and not skipped else "not measured"
    return Target(what, goal, ", ".join(parts), status)


def _at_least(goal: float) -> Callable[[Ratio], bool]:
    return lambda ratio: ratio.value >= goal


def _at_most(goal: float) -> Callable[[Ratio], bool]:
    return lambda ratio: ratio.value <= goal


def _against_eager(f: Figures) -> Iterator[Target]:
    for name, mean in _MEANS.items():
        what, each = f"`{name}` against eager", functools.partial(f.over_eager, name=name)
        goal = f"{mean}x as the geometric mean without `xor`"
        yield _judge(what, goal, [name], f.mean_over_eager, _at_least(mean))
        yield _judge(what, "1.3x on each", _BUT_XOR, each, _at_least(1.3))
        yield _judge(what, "4x on `xor`", ["xor"], each, _at_least(4))
        yield _judge(what, "2x on `lstm_long`", ["lstm_long"], each, _at_least(2))
    each = functools.partial(f.over_eager, name="onnxruntime-int8")
    what = "`onnxruntime` with int8-dynamic against eager"
    yield _judge(what, "2.3x on `smollm_lora`", ["smollm_lora"], each, _at_least(2.3))


def _against_peers(f: Figures) -> Iterator[Target]:
    for name in _MEANS:
        what = f"`{name}` against the fastest correct peer"
        each = functools.partial(f.over_peers, name=name)
        yield _judge(what, "a win on every model", MODELS, each, lambda ratio: ratio.wins)
    what = "`onnxruntime-training` against ONNX Runtime's recipe"
    each = functools.partial(f.speed, name="onnxruntime-training", rival="onnxruntime-recipe")
    yield _judge(what, "no slower, `xor` aside", _BUT_XOR, each, _at_least(1))
    what = "`executorch` against ExecuTorch's recipe"
    each = functools.partial(f.speed, name="executorch", rival="executorch-recipe")
    yield _judge(what, "50x", ("mlp", "cnn", "mobilenet_v2"), each, _at_least(50), "{:.0f}")
    yield _judge(what, "5x on `lstm_state`", ["lstm_state"], each, _at_least(5), "{:.0f}")
    what = "AdamW alone against PyTorch's fused AdamW"
    yield _judge(what, "no slower", OPTIMIZER_MODELS, f.adamw, _at_least(1))
    what = "Whole step on `xor` above the bare runtime call"
    yield _judge(what, "under 15 µs", OURS, f.overhead, lambda x: x < 15, "{:.1f} µs")


def _memory(f: Figures) -> Iterator[Target]:
    peak = functools.partial(f.peak_over_eager, name="onnxruntime")
    what = "Peak memory of `onnxruntime` over eager's"
    small = [model for model in MODELS if model not in LARGE_MODELS]
    yield _judge(what, "at most 0.5", small, peak, lambda x: x <= 0.5)
    yield _judge(what, "at most 0.75", LARGE_MODELS, peak, lambda x: x <= 0.75)
    yield _judge(
        "The same, above each one's size after imports",
        "at most 1",
        MODELS,
        lambda model: f.above_imports(model, "onnxruntime") / f.above_imports(model, "eager"),
        lambda x: x <= 1,
    )
    yield _judge(
        "Peak memory of `executorch` on `smollm_lora`",
        "under 1,000 MB",
        ["smollm_lora"],
        lambda model: float(f.of(model, "executorch")["peak_mb"]),
        lambda x: x < 1000,
        "{:,.0f} MB",
    )


def _growth(f: Figures, name: str) -> Iterator[Target]:
    yield _judge(
        f"Time of ten times the batch, `{name}`",
        "at most 11x",
        GROWTH_MODELS,
        lambda model: f.growth(f"{model}-x{GROWTH}", model, name),
        _at_most(11),
        "{:.1f}",
    )
    yield _judge(
        f"Forward and backward with a hundred times the table's rows, `{name}`",
        "at most 10x",
        ["large_table"],
        lambda model: f.growth(model, SMALLER[model], name, "forward_backward"),
        _at_most(10),
        "{:.1f}",
    )
    export = functools.partial(f.export_growth, "lstm_long", SMALLER["lstm_long"], name)
    what = f"Export of ten times the sequence, `{name}`"
    # An export is timed once, beside another, so its time gets more room than its size.
    yield _judge(what, "at most 1.5x the time", ["seconds"], export, lambda x: x <= 1.5)
    yield _judge(what, "at most 1.05x the size", ["size_mb"], export, lambda x: x <= 1.05)
    yield _judge(
        f"Memory gained over {DRIFT_STEPS:,} steps, `{name}`",
        f"under {_FLAT_MB} MB",
        DRIFT_MODELS,
        lambda model: float(f.of(model, name)["drift_mb"]),
        lambda x: x < _FLAT_MB,
        "{:.2f} MB",
    )


def judge(results: dict[str, Any]) -> list[Target]:
    figures = Figures(results)
    growth = (target for name in OURS for target in _growth(figures, name))
    return [*_against_eager(figures), *_against_peers(figures), *_memory(figures), *growth]
