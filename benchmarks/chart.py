"""The manual's chart: a row of bars for each model, speed on the left and memory on the right."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS
from benchmarks.formatting import number

_OURS, _PEER, _INK = "#1f6fb2", "#a9afb7", "#24292f"


def _bars(axes: Axes, contenders: dict[str, Any], values: dict[str, tuple[float, str]]) -> None:
    for row, (name, result) in enumerate(contenders.items()):
        length, text = values.get(name, (0, "fails" if values else ""))
        colour = _OURS if CONTENDERS[name].ours else _PEER
        filled = result["status"] != "wrong"
        if length:
            axes.barh(row, length, 0.72, color=colour if filled else "white", edgecolor=colour)
        axes.annotate(text, (length, row), (4, 0), textcoords="offset points", va="center")
    axes.set_xlim(0, 1.3 * max((length for length, _ in values.values()), default=1))
    axes.set_ylim(len(contenders) - 0.4, -0.6)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(models: dict[str, Any], path: Path) -> None:
    style = {"font.size": 8, "text.color": _INK, "svg.hashsalt": "trainmod", "svg.fonttype": "none"}
    heights = [len(measured["contenders"]) + 1.5 for measured in models.values()]
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(8.5, 0.18 * sum(heights) + 0.3), layout="constrained")
        grid = figure.subplots(
            len(models), 2, squeeze=False, height_ratios=heights, width_ratios=(3, 2)
        )
        for (model, measured), (left, right) in zip(models.items(), grid, strict=True):
            contenders = measured["contenders"]
            speed, memory = {}, {}
            for name, result in contenders.items():
                if result["status"] != "failed":
                    rate = 1 / result["step"]["seconds"]
                    note = ", wrong gradients" if result["status"] == "wrong" else ""
                    speed[name] = rate, number(rate) + note
                    memory[name] = result["peak_mb"], f"{result['peak_mb']:,.0f}"
            _bars(left, contenders, speed)
            _bars(right, contenders, memory)
            left.set_yticks(range(len(contenders)), [CONTENDERS[n].label for n in contenders])
            right.set_yticks([])
            title: dict[str, Any] = {"loc": "left", "fontsize": 9, "fontweight": "bold"}
            left.set_title(f"{model}: whole steps a second (more is better)", **title)
            right.set_title("peak MB (less is better)", **title)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
