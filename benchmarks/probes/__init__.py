"""Measurements other than a model's step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from benchmarks.lab import Lab, say
from benchmarks.process import WorkerError
from benchmarks.race import Schedule, in_turn, summarise
from benchmarks.workload import Workload

OPTIMIZER_MODELS = ("mlp", "minilm")


def optimizer_alone(lab: Lab, work: Workload, schedule: Schedule) -> dict[str, Any]:
    """Our AdamW and PyTorch's fused one, on weights of this model's shapes."""
    say(f"measuring AdamW alone on {work.name}")
    rounds: dict[str, list[float]] = {"trainmod": [], "torch": []}
    with ExitStack() as stack:
        try:
            workers = {}
            for name in rounds:
                worker = stack.enter_context(lab.worker(work.folder / f"adamw-{name}", "run"))
                shapes = work.facts()["shapes"]
                worker.create("benchmarks.probes.adamw:AdamW", library=name, shapes=shapes)
                workers[name] = worker
            for number in range(schedule.rounds):
                for name in in_turn(list(workers), number):
                    rounds[name].append(workers[name].call("round", seconds=schedule.seconds / 2))
        except WorkerError as error:
            say(f"  failed: {error}")
            return {}
    return {name: summarise(medians) for name, medians in rounds.items()}
