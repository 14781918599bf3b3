"""LoRA on a language model in a phone's memory, beside PyTorch with and without checkpointing."""

from __future__ import annotations

import statistics
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.formatting import number, table
from benchmarks.lab import Lab, say
from benchmarks.process import Worker, WorkerError, megabytes
from benchmarks.race import in_turn
from benchmarks.ratios import FEWEST_ROUNDS, paired

_CODE = "benchmarks.contenders.language_models"
_POLL_SECONDS = 0.001
_CHECKPOINTED = "PyTorch, checkpointed"


@dataclass(frozen=True)
class Export:
    model: str
    backend: str
    suffix: str
    # `max_memory`, and the goal for the whole process, in MB.
    budget: int
    target: int

    def folder(self, lab: Lab) -> Path:
        return lab.cache / f"{self.model}-int4" / self.backend


EXPORTS = (
    Export("qwen_lora", "onnxruntime", ".onnx", budget=182, target=200),
    Export("qwen_lora", "executorch", ".pte", budget=370, target=400),
    Export("smollm_long", "onnxruntime", ".onnx", budget=230, target=250),
    Export("smollm_long", "executorch", ".pte", budget=370, target=400),
)


def _peaks(worker: Worker, kind: str, **arguments: Any) -> dict[str, float]:
    """Load and make two steps, which are not timed, as watching them takes part of a core."""
    status, done, private = f"{worker.pid}/status", threading.Event(), [0.0]

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            private[0] = max(private[0], megabytes("RssAnon", status))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        worker.create(f"{_CODE}:{kind}", **arguments)
        worker.call("step")
        worker.call("step")
    finally:
        done.set()
        watcher.join()
    return {"private": private[0], "resident": megabytes("VmHWM", status)}


def _prepared(lab: Lab, entry: Export) -> dict[str, Any]:
    folder = entry.folder(lab)
    arguments = {"model": entry.model, "budget": entry.budget}
    path = folder / f"model{entry.suffix}"
    fresh = not lab.keep_exports
    return lab.prepared(folder, f"{_CODE}:export", fresh=fresh, path=path, **arguments)


def _rows(lab: Lab, model: str, exports: dict[Export, dict[str, Any]]) -> list[list[str]]:
    peaks, workers, notes = {}, {}, {}
    with ExitStack() as stack:

        def start(label: str, folder: Path, runtime: str | None, kind: str, **options: Any) -> None:
            say(f"starting {model}, {label}")
            worker = stack.enter_context(lab.worker(folder, "run", runtime=runtime))
            try:
                peaks[label], workers[label] = _peaks(worker, kind, **options), worker
            except WorkerError as error:
                notes[label] = [f"failed: {error}"]

        for entry, record in exports.items():
            label, folder = f"trainmod {entry.backend}, int4", entry.folder(lab)
            if "error" in record:
                notes[label] = [f"not exported: {record['error']}"]
                continue
            seconds, peak, size = (record["value"][k] for k in ("seconds", "peak_mb", "size_mb"))
            notes[label] = [
                f"{entry.budget} ({entry.target})",
                f"{seconds:.0f} s, {peak / 1000:.1f} GB, {size:.0f} MB",
            ]
            start(label, folder, entry.backend, "Ours", path=folder / f"model{entry.suffix}")
        for label, checkpointed in ((_CHECKPOINTED, True), ("PyTorch", False)):
            folder = lab.cache / f"{model}-int4" / f"torch-{checkpointed}"
            start(label, folder, None, "PyTorch", model=model, checkpointed=checkpointed)
        times: dict[str, list[float]] = {label: [] for label in workers}
        for turn in range(FEWEST_ROUNDS):
            for label in in_turn(list(workers), turn):
                times[label].append(workers[label].call("step"))

    def figures(label: str) -> list[str]:
        if label not in times:
            return [""] * 4
        is_compared = _CHECKPOINTED in times and label != _CHECKPOINTED
        return [
            f"{peaks[label]['private']:,.0f}",
            f"{peaks[label]['resident']:,.0f}",
            number(statistics.median(times[label])),
            f"{paired(times[_CHECKPOINTED], times[label])}" if is_compared else "",
        ]

    return [
        [f"`{model}`", label, *figures(label), *notes.get(label, ())] for label in notes | times
    ]


def prepare(lab: Lab) -> dict[Export, dict[str, Any]]:
    return {entry: _prepared(lab, entry) for entry in EXPORTS}


def run(lab: Lab) -> str:
    """Export, measure, and return the table."""
    exports, rows = prepare(lab), []
    for model in dict.fromkeys(entry.model for entry in EXPORTS):
        rows += _rows(lab, model, {e: record for e, record in exports.items() if e.model == model})
    header = ["model", "contender", "private MB", "resident MB", "step, s", "speed"]
    return table([*header, "`max_memory` (goal), MB", "export, verified"], rows, text_columns=2)
