"""One model's contenders: start each, check its gradients, then time them turn by turn."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import gradients
from benchmarks.contenders import CONTENDERS
from benchmarks.lab import Lab, say
from benchmarks.process import Worker, WorkerError
from benchmarks.workload import Workload

DRIFT_MODELS = ("xor", "mlp")
DRIFT_STEPS = 10_000
_CRAWLING_STEP_SECONDS = 0.5
_CRAWLING_ROUNDS = 3

Result = dict[str, Any]


@dataclass(frozen=True)
class Schedule:
    rounds: int = 21
    seconds: float = 0.12


def summarise(medians: Sequence[float]) -> dict[str, Any]:
    """The median of the rounds, and half their range as a share of it."""
    middle = statistics.median(medians)
    spread = (max(medians) - min(medians)) / 2 / middle
    return {"seconds": middle, "spread": spread, "rounds": list(medians)}


def in_turn(names: Sequence[Any], number: int) -> list[Any]:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    return list(reversed(names) if number % 2 else names)


def _comparisons(worker: Worker, work: Workload) -> Iterator[gradients.Comparison]:
    for draw, allowed in enumerate(work.facts()["allowances"]):
        with tempfile.TemporaryDirectory(dir=work.folder) as folder:
            worker.call("save_gradients", draw=draw, folder=folder)
            found, exact = gradients.load(Path(folder)), gradients.load(work.gradients(draw))
            comparison = gradients.compare(found, exact, allowed)
        yield comparison


def _start(worker: Worker, work: Workload, name: str) -> Result:
    worker.create(
        "benchmarks.session:Session", workload=asdict(work), name=name, started=worker.started
    )
    draws = _comparisons(worker, work)
    # In a batch ten times the size some ReLU tips on nearly every draw, so only the 5% bound holds.
    wrong = gradients.verdict(draws) if work.scale == 1 else next(draws).fault
    result = {"status": "wrong", "reason": wrong} if wrong else {"status": "right"}
    return {**result, "first_step_seconds": worker.call("first_update")}


def _finish(
    worker: Worker, work: Workload, name: str, rounds: list[Result], extras: bool
) -> Result:
    result: Result = {kind: summarise([turn[kind] for turn in rounds]) for kind in rounds[0]}
    result |= worker.call("memory")
    if extras and CONTENDERS[name].ours and work.scale == 1:
        if work.model in DRIFT_MODELS:
            result["drift_mb"] = worker.call("drift", steps=DRIFT_STEPS)
        if work.model == "xor":
            try:
                result["overhead"] = worker.call("overhead", seconds=0.5)
            except WorkerError as error:  # the probe's fault, not the contender's
                say(f"could not time the bare call of {name}: {error}")
    return result


def race(
    lab: Lab, exports: dict[tuple[Workload, str], Result], schedule: Schedule, extras: bool
) -> dict[tuple[Workload, str], Result]:
    """Measure each (workload, contender), given the record of its export."""
    results: dict[tuple[Workload, str], Result] = {key: {} for key in exports}
    workers: dict[tuple[Workload, str], Worker] = {}
    rounds: dict[tuple[Workload, str], list[Result]] = {key: [] for key in exports}

    def fail(key: tuple[Workload, str], stage: str, error: object) -> None:
        results[key] |= {"status": "failed", "reason": f"{stage}: {error}"}
        workers.pop(key, None)

    with ExitStack() as stack:
        for key, record in exports.items():
            work, name = key
            if "error" in record:
                fail(key, "export", record["error"])
                continue
            if CONTENDERS[name].ours:
                results[key]["export"] = record["value"]
            say(f"starting {work.name}/{name}")
            runtime = name if name == "onnxruntime" else None
            worker = lab.worker(work.folder / name, "run", runtime=runtime)
            workers[key] = stack.enter_context(worker)
            try:
                results[key] |= _start(worker, work, name)
            except WorkerError as error:
                fail(key, "first step", error)
        for number in range(schedule.rounds):
            for key in in_turn(list(workers), number):
                done = rounds[key]
                if len(done) >= _CRAWLING_ROUNDS and done[-1]["step"] > _CRAWLING_STEP_SECONDS:
                    continue
                try:
                    done.append(workers[key].call("round", seconds=schedule.seconds))
                except WorkerError as error:
                    fail(key, "timing", error)
        for key, worker in list(workers.items()):
            try:
                results[key] |= _finish(worker, *key, rounds[key], extras)
            except WorkerError as error:
                fail(key, "after timing", error)
    return results
