"""Results as Markdown, and their place in the manual."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import targets
from benchmarks.contenders import CONTENDERS, OURS

Results = dict[str, Any]
_START, _END = "<!-- results: written by python -m benchmarks --publish -->", "<!-- end results -->"
_LIBRARIES = {
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-training": "ONNX Runtime training",
    "xnnpack": "XNNPACK in ExecuTorch",
}


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{decimals}f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    padded = ([*row, *[""] * (len(header) - len(row))] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def models(results: Results) -> dict[str, Any]:
    """The measured models in their usual order, without the enlarged batches."""
    return {name: results["models"][name] for name in targets.MODELS if name in results["models"]}


def _machine(results: Results) -> str:
    machine = results["machine"]
    peaks = "; ".join(
        f"{_LIBRARIES[library]} {peak['version']}, {peak['gflops']:.0f}"
        for library, peak in results["peaks"].items()
    )
    return (
        f"Measured on {results['date']} with {machine['threads']} threads on "
        f"{machine['processor']}, under Python {machine['python']}.\n"
        f"Each library's matrix-product peak there, in GFLOP/s: {peaks or 'not measured'}."
    )


def _cells(result: dict[str, Any], flops: int, peak: dict[str, Any] | None) -> list[str]:
    step, alone = result["step"], result["forward_backward"]
    gflops = flops / alone["seconds"] / 1e9
    return [
        number(step["seconds"] * 1e3),
        f"±{step['spread']:.0%}",
        number(alone["seconds"] * 1e3),
        f"{gflops:.0f}" + (f" ({gflops / peak['gflops']:.0%})" if peak else ""),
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
                row += _cells(result, measured["flops"], results["peaks"].get(entry.library))
            if name == best:
                row[3] = f"**{row[3]}**"
            if name == "compile" and result["status"] != "failed":
                row[-1] += " (warm cache)"
            rows.append(row)
    header = ["model", "contender", "gradients", "step, ms", "spread", "forward and backward, ms"]
    header += ["GFLOP/s (of peak)", "peak MB", "MB above imports", "first step, s"]
    return _table(header, rows, text_columns=3)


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
        if result["status"] != "right"
    )


def _exports(results: Results) -> str:
    def cell(result: dict[str, Any]) -> str:
        if not (export := result.get("export")):
            return ""
        seconds, peak = export["seconds"], export["peak_mb"] / 1000
        return f"{seconds:.0f} s, {peak:.1f} GB, {number(export['size_mb'])} MB"

    rows = [
        [f"`{model}`", *(cell(measured["contenders"].get(name, {})) for name in OURS)]
        for model, measured in models(results).items()
    ]
    if not any(any(row[1:]) for row in rows):
        return ""
    table = _table(["model", *(f"`{name}`" for name in OURS)], rows, text_columns=1)
    return f"Time, peak memory and the size of what is written.\n\n{table}"


def _targets(results: Results) -> str:
    judged = targets.judge(results)
    rows = [(t.what, t.goal, t.measured, t.status) for t in judged if t.measured]
    left_out = f" This run left out {len(judged) - len(rows)} more." * (len(rows) < len(judged))
    table = _table(["what", "target", "measured", "result"], rows, text_columns=4)
    return f"A figure in bold misses its target.{left_out}\n\n{table}"


def markdown(results: Results, chart: str | None = None) -> str:
    sections = {
        "Steps": _steps(results),
        "Failures and wrong gradients": _faults(results),
        "Targets": _targets(results),
        "Export": _exports(results),
    }
    parts = [_machine(results)]
    if chart:
        parts.append(f"![Steps a second and peak memory of each contender]({chart})")
    parts += [f"### {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(parts)


def publish(results: Results, page: Path) -> None:
    """Replace what stands between the page's two markers, and draw the chart beside it."""
    from benchmarks import chart

    before, start, rest = page.read_text(encoding="utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not (start and end):
        raise SystemExit(f"{page} must hold the line {_START} and, below it, {_END}")
    picture = page.with_suffix(".svg")
    chart.draw(models(results), picture)
    text = f"{before}{_START}\n{markdown(results, picture.name)}\n{_END}{after}"
    page.write_text(text, encoding="utf-8")
