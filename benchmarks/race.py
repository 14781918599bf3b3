"""One model's contenders: start each, check its gradients, then time them turn by turn."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import gradients
from benchmarks.contenders import CONTENDERS
from benchmarks.lab import Lab, say
from benchmarks.process import Worker, WorkerError
from benchmarks.ratios import FEWEST_ROUNDS
from benchmarks.workload import Workload

DRIFT_MODELS = ("xor", "mlp")
DRIFT_STEPS = 10_000
# A step this long, and so many times the fastest on its model, needs few rounds to lose.
_CRAWLING_SECONDS = 0.5
_CRAWLING_TIMES = 10

Result = dict[str, Any]
Key = tuple[Workload, str]


@dataclass(frozen=True)
class Schedule:
    rounds: int = 21
    seconds: float = 0.12


def summarise(medians: Sequence[float]) -> dict[str, Any]:
    return {"seconds": statistics.median(medians), "rounds": list(medians)}


def in_turn(names: Sequence[Any], number: int) -> list[Any]:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    return list(reversed(names) if number % 2 else names)


@contextmanager
def _gradients(worker: Worker, work: Workload, draw: int) -> Iterator[list[dict[str, np.ndarray]]]:
    """The contender's gradients on a batch, and the true ones."""
    with tempfile.TemporaryDirectory(dir=work.folder) as folder:
        worker.call("save_gradients", draw=draw, folder=folder)
        yield [gradients.load(Path(folder)), gradients.load(work.gradients(draw))]


def _comparisons(worker: Worker, work: Workload) -> Iterator[gradients.Comparison]:
    for draw, allowed in enumerate(work.facts()["allowances"]):
        with _gradients(worker, work, draw) as (found, exact):
            comparison = gradients.compare(found, exact, allowed)
        yield comparison


def _status(worker: Worker, work: Workload, name: str) -> Result:
    if CONTENDERS[name].approximate:
        with _gradients(worker, work, 0) as (found, exact):
            cosine = gradients.cosine(found, exact)
        if cosine >= gradients.LEAST_COSINE:
            return {"status": f"cosine {cosine:.3f}"}
        return {"status": "wrong", "reason": f"its gradient has a cosine of {cosine:.3f}"}
    draws = _comparisons(worker, work)
    # In a batch ten times the size some ReLU tips on nearly every draw, so only the 5% bound holds.
    wrong = gradients.verdict(draws) if work.scale == 1 else next(draws).fault
    return {"status": "wrong", "reason": wrong} if wrong else {"status": "right"}


def _start(worker: Worker, work: Workload, name: str) -> Result:
    worker.create(
        "benchmarks.session:Session", workload=asdict(work), name=name, started=worker.started
    )
    return _status(worker, work, name) | {"first_step_seconds": worker.call("first_update")}


def _crawls(key: Key, rounds: Mapping[Key, list[Result]]) -> bool:
    if len(rounds[key]) < FEWEST_ROUNDS:
        return False
    fastest = min(done[-1]["step"] for (work, _), done in rounds.items() if done and work == key[0])
    return rounds[key][-1]["step"] > max(_CRAWLING_SECONDS, _CRAWLING_TIMES * fastest)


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
    lab: Lab,
    exports: Mapping[Key, Result],
    multipliers: Mapping[str, Worker],
    schedule: Schedule,
    extras: bool,
) -> tuple[dict[Key, Result], dict[str, float]]:
    """Measure each (workload, contender), given the record of its export.

    Also returns the best GFLOP/s that each library's multiplier reached in the same rounds.
    """
    results: dict[Key, Result] = {key: {} for key in exports}
    workers: dict[Key, Worker] = {}
    rounds: dict[Key, list[Result]] = {key: [] for key in exports}
    peaks = dict.fromkeys(multipliers, 0.0)

    def fail(key: Key, stage: str, error: object) -> None:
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
            runtime = "onnxruntime" if CONTENDERS[name].library == "onnxruntime" else None
            worker = lab.worker(work.folder / name, "run", runtime=runtime)
            workers[key] = stack.enter_context(worker)
            try:
                results[key] |= _start(worker, work, name)
            except WorkerError as error:
                fail(key, "first step", error)
        for number in range(schedule.rounds):
            for library, worker in multipliers.items():
                peaks[library] = max(peaks[library], worker.call("gflops"))
            for key in in_turn(list(workers), number):
                # One that has missed a round stays out, or its rounds would no longer pair up.
                if len(rounds[key]) < number or _crawls(key, rounds):
                    continue
                try:
                    rounds[key].append(workers[key].call("round", seconds=schedule.seconds))
                except WorkerError as error:
                    fail(key, "timing", error)
        for key, worker in list(workers.items()):
            try:
                results[key] |= _finish(worker, *key, rounds[key], extras)
            except WorkerError as error:
                fail(key, "after timing", error)
    return results, peaks
