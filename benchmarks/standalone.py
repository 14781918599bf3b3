"""A standalone step, as an app makes it, beside the Python loop's on the same runtime."""

from __future__ import annotations

import statistics
from contextlib import ExitStack
from dataclasses import asdict

from benchmarks.formatting import number, table
from benchmarks.lab import Lab, say
from benchmarks.process import WorkerError
from benchmarks.race import Schedule, in_turn
from benchmarks.ratios import paired
from benchmarks.workload import Workload

MODELS = ("cnn", "mobilenet_v2", "smollm_lora")
BACKENDS = ("onnxruntime", "executorch")
TARGET = 1.5
_CODE = "benchmarks.contenders.standalone"
_LOOPS = ("PythonLoop", "AppLoop")


def measure(lab: Lab, work: Workload, backend: str, schedule: Schedule) -> tuple[list[float], ...]:
    """The seconds of a step in each round: the Python loop's, and the app's."""
    folder = work.folder / f"standalone-{backend}"
    arguments = {"workload": asdict(work), "backend": backend, "target": folder}
    record = lab.prepared(folder, f"{_CODE}:export", fresh=not lab.keep_exports, **arguments)
    if "error" in record:
        raise WorkerError(record["error"])
    say(f"timing {work.name} on {backend}")
    with ExitStack() as stack:
        workers, losses = {}, []
        for loop in _LOOPS:
            workers[loop] = stack.enter_context(lab.worker(folder, loop, runtime=backend))
            workers[loop].create(f"{_CODE}:{loop}", **arguments)
            losses.append([workers[loop].call("step") for _ in range(3)])
        if any(abs(a - b) > 1e-3 * abs(a) for a, b in zip(*losses, strict=True)):
            raise WorkerError(f"the two loops have different losses: {losses}")
        rounds: dict[str, list[float]] = {loop: [] for loop in _LOOPS}
        for turn in range(schedule.rounds):
            for loop in in_turn(_LOOPS, turn):
                rounds[loop].append(workers[loop].call("round", seconds=schedule.seconds))
    return tuple(rounds.values())


def run(lab: Lab) -> str:
    """Export, measure, and return the table."""
    rows = []
    for model in MODELS:
        work = lab.workload(model)
        lab.prepare_oracle(work)
        for backend in BACKENDS:
            try:
                python, app = measure(lab, work, backend, Schedule())
            except WorkerError as error:
                rows.append([f"`{model}`", backend, "", "", "", f"failed: {error}"])
                continue
            times = [number(1000 * statistics.median(rounds)) for rounds in (python, app)]
            ratio = paired(app, python)
            verdict = "met" if ratio.value <= TARGET else "missed"
            rows.append([f"`{model}`", backend, *times, f"{ratio}", verdict])
    header = ["model", "runtime", "Python loop, ms", "standalone, ms", "ratio", f"at most {TARGET}"]
    return table(header, rows, text_columns=2)
