"""Results as Markdown, and their place in the manual."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import chart, targets
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.figures import Figures, NoRivalError, UnusableError
from benchmarks.formatting import number, table
from benchmarks.workload import DEFAULT_MODELS, GROWTH, GROWTH_MODELS, OPTIONAL_MODELS, SMALLER

Results = dict[str, Any]
# Each row's label, and its figure for a backend.
Rows = dict[str, Callable[[str], object]]
_LIBRARIES = {
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-training": "ONNX Runtime training",
    "xnnpack": "XNNPACK in ExecuTorch",
}


def models(results: Results) -> dict[str, Any]:
    """The measured models in their usual order, without their other sizes."""
    measured = results["models"]
    return {name: measured[name] for name in DEFAULT_MODELS + OPTIONAL_MODELS if name in measured}


def _machine(results: Results) -> str:
    def peak(library: str) -> str:
        peaks = [measured["peaks"][library] for measured in results["models"].values()]
        return f"{min(peaks):.0f} to {max(peaks):.0f}"

    machine = results["machine"]
    peaks = "; ".join(
        f"{_LIBRARIES[library]} {version}, {peak(library)}"
        for library, version in results["libraries"].items()
    )
    return (
        f"Measured on {results['date']} with {machine['threads']} threads on "
        f"{machine['processor']}, under Python {machine['python']}.\n"
        f"Each library's peak in the models' rounds, in GFLOP/s: {peaks or 'not measured'}."
    )


def _cells(result: dict[str, Any], flops: int, peak: float | None) -> list[str]:
    step, alone = result["step"], result["forward_backward"]
    gflops = flops / alone["seconds"] / 1e9
    return [
        number(step["seconds"] * 1e3),
        number(alone["seconds"] * 1e3),
        f"{gflops:.0f}" + (f" ({gflops / peak:.0%})" if peak else ""),
        f"{result['peak_mb']:,.0f}",
        f"{result['peak_mb'] - result['imports_mb']:,.0f}",
        number(result["first_step_seconds"]),
    ]


def _steps(results: Results) -> str:
    rows = []
    for model, measured in models(results).items():
        contenders = measured["contenders"]
        right = [name for name, result in contenders.items() if result["status"] == "right"]
        best = min(right, key=lambda name: contenders[name]["step"]["seconds"], default=None)
        for index, (name, result) in enumerate(contenders.items()):
            entry = CONTENDERS[name]
            row = ["" if index else f"`{model}`", entry.label, result["status"]]
            if result["status"] != "failed":
                peak = None if entry.approximate else measured["peaks"].get(entry.library)
                row += _cells(result, measured["flops"], peak)
            if name == best:
                row[3] = f"**{row[3]}**"
            if name == "compile" and result["status"] != "failed":
                row[-1] += " (warm cache)"
            rows.append(row)
    header = ["model", "contender", "gradients", "step, ms", "forward and backward, ms"]
    header += ["GFLOP/s (of peak)", "peak MB", "MB above imports", "first step, s"]
    return table(header, rows, text_columns=3)


def brief(reason: str) -> str:
    """An error on one line, without the paths of the machine that it was raised on."""
    reason = re.sub(r"(?<![\w.])(?:/[\w.+@-]+){2,}/", "", " ".join(reason.split()))
    reason = reason.replace("`", "'")
    return reason if len(reason) <= 200 else f"{reason[:70]} … {reason[-125:]}"


def _faults(results: Results) -> str:
    return "\n".join(
        f"- {CONTENDERS[name].label} on `{model}`: `{brief(result['reason'])}`"
        for model, measured in results["models"].items()
        for name, result in measured["contenders"].items()
        if result["status"] in ("wrong", "failed")
    )


def _by_backend(first: str, rows: Rows, caption: str) -> str:
    """A table with a column for each backend. A row that has no figure is left out."""

    def cell(figure: Callable[[str], object], name: str) -> str:
        try:
            return f"{figure(name)}"
        except (KeyError, UnusableError, NoRivalError):
            return ""

    cells = {label: [cell(figure, name) for name in OURS] for label, figure in rows.items()}
    filled = [[label, *row] for label, row in cells.items() if any(row)]
    text = table([first, *(f"`{name}`" for name in OURS)], filled, text_columns=1)
    return f"{caption}\n\n{text}" if filled else ""


def _by_model(results: Results, figure: Callable[[str, str], object]) -> Rows:
    return {f"`{model}`": partial(figure, model) for model in models(results)}


def _against_eager(results: Results) -> str:
    f = Figures(results)
    rows = _by_model(results, f.over_eager)
    rows["geometric mean, `mlp` to `smollm_lora`"] = f.mean_over_eager
    rows["`smollm_lora`, int8-dynamic"] = lambda name: f.over_eager("smollm_lora", f"{name}-int8")
    return _by_backend("model", rows, "Each backend's speed, as a multiple of the faster eager's.")


def _against_peers(results: Results) -> str:
    f = Figures(results)

    def figure(model: str, name: str) -> str:
        ratio = f.over_peers(model, name)
        return f"**{ratio}**" if ratio.wins else f"{ratio}"

    caption = "The same against the fastest peer whose gradients are right. A win is in bold."
    return _by_backend("model", _by_model(results, figure), caption)


def _growth(results: Results) -> str:
    f = Figures(results)

    def row(larger: str, smaller: str, part: str = "step") -> Callable[[str], str]:
        return lambda name: f"{f.growth(larger, smaller, name, part):.1f}"

    rows: Rows = {f"`{m}`, ten times the batch": row(f"{m}-x{GROWTH}", m) for m in GROWTH_MODELS}
    rows["`lstm_long`, ten times the steps"] = row("lstm_long", SMALLER["lstm_long"])
    rows["`large_table`, a hundred times the rows; forward and backward"] = row(
        "large_table", SMALLER["large_table"], "forward_backward"
    )
    return _by_backend("case", rows, "A step's time, as a multiple of the smaller case's.")


def _exports(results: Results) -> str:
    def figure(model: str, name: str) -> str:
        export = Figures(results).of(model, name)["export"]
        seconds, peak = export["seconds"], export["peak_mb"] / 1000
        return f"{seconds:.0f} s, {peak:.1f} GB, {number(export['size_mb'])} MB"

    rows = _by_model(results, figure)
    rows[f"`{SMALLER['lstm_long']}`"] = partial(figure, SMALLER["lstm_long"])
    return _by_backend("model", rows, "Time, peak memory and the size of what is written.")


def verdicts(results: Results) -> str:
    """The project's targets as this run meets or misses them. The manual leaves these out."""
    judged = targets.judge(results)
    rows = [(t.what, t.goal, t.measured, t.status) for t in judged if t.measured]
    note = "A figure in bold misses its target."
    if len(rows) < len(judged):
        note += f" This run left out {len(judged) - len(rows)} more."
    text = table(["what", "target", "measured", "result"], rows, text_columns=4)
    return f"### Targets\n\n{note}\n\n{text}"


def markdown(results: Results, picture: str | None = None) -> str:
    sections = {
        "Against eager": _against_eager(results),
        "Against the fastest peer": _against_peers(results),
        "Growth": _growth(results),
        "Steps": _steps(results),
        "Failures and wrong gradients": _faults(results),
        "Export": _exports(results),
    }
    parts = [_machine(results)]
    if picture:
        parts.append(f"![Steps a second and peak memory of each contender]({picture})")
    parts += [f"### {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(parts)


def replace_section(page: Path, name: str, text: str) -> None:
    """Replace what stands between the page's two markers of this name."""
    first, last = (
        f"<!-- {name}: written by python -m benchmarks --publish -->",
        f"<!-- end {name} -->",
    )
    before, start, rest = page.read_text(encoding="utf-8").partition(first)
    _, end, after = rest.partition(last)
    if not (start and end):
        raise SystemExit(f"{page} must hold the line {first} and, below it, {last}")
    page.write_text(f"{before}{first}\n{text.strip()}\n{last}{after}", encoding="utf-8")


def publish(results: Results, page: Path) -> None:
    """Write the results into the page, and draw the chart beside it."""
    picture = page.with_suffix(".svg")
    replace_section(page, "results", markdown(results, picture.name))
    chart.draw(models(results), picture)
