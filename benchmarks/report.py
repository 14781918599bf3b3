"""Results as Markdown, and their place in the manual."""

from __future__ import annotations

import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks import chart, targets
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.formatting import number, table
from benchmarks.workload import MODELS, OPTIONAL_MODELS

Results = dict[str, Any]
_LIBRARIES = {
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-training": "ONNX Runtime training",
    "xnnpack": "XNNPACK in ExecuTorch",
}


def models(results: Results) -> dict[str, Any]:
    """The measured models in their usual order, without the enlarged batches."""
    measured = results["models"]
    return {name: measured[name] for name in MODELS + OPTIONAL_MODELS if name in measured}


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
    text = table(["model", *(f"`{name}`" for name in OURS)], rows, text_columns=1)
    return f"Time, peak memory and the size of what is written.\n\n{text}"


def _against_eager(results: Results) -> str:
    standings = {name: found for name, found in targets.standings(results).items() if found}
    if not standings:
        return ""

    def cell(name: str, model: str) -> str:
        if model not in standings[name]:
            return ""
        speed, memory = standings[name][model]
        return f"{speed:.2f}x, {memory:.2f}"

    def mean(name: str) -> str:
        averaged = MODELS[1:]
        if not set(averaged) <= standings[name].keys():
            return ""
        return f"{statistics.geometric_mean(standings[name][m][0] for m in averaged):.2f}x"

    rows = [[f"`{model}`", *(cell(name, model) for name in standings)] for model in models(results)]
    rows.append(["geometric mean, `mlp` to `smollm_lora`", *map(mean, standings)])
    text = table(["model", *(f"`{name}`" for name in standings)], rows, text_columns=1)
    return f"Each backend's speed, and its peak memory, as multiples of eager's.\n\n{text}"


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
