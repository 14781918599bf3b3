"""A whole run: prepare every file, then measure one model at a time."""

from __future__ import annotations

import datetime
import json
import os
import platform
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from benchmarks import THREADS, probes
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.lab import Lab
from benchmarks.probes.peaks import multipliers
from benchmarks.race import Key, Result, Schedule, race
from benchmarks.workload import (
    GROWTH,
    GROWTH_MODELS,
    LARGE_MODELS,
    OPTIONAL_MODELS,
    SMALLER,
    Workload,
)

Exports = dict[Key, Result]


def _processor() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = info.get("flags", "").split()
    # A virtual machine often hides the model's name, but not its numbers.
    details = [f"family {info['cpu family']}, model {info['model']}"] if "model" in info else []
    details += ["AVX-512"] if "avx512f" in flags else ["AVX2"] if "avx2" in flags else []
    return f"{info.get('model name', 'a processor')} ({', '.join(details) or platform.machine()})"


def machine() -> dict[str, str | int]:
    return {
        "processor": _processor(),
        "threads": min(THREADS, len(os.sched_getaffinity(0))),
        "python": platform.python_version(),
    }


def _enters(name: str, work: Workload) -> bool:
    if name == "eager-channels-last":
        return work.facts()["has_conv2d"]
    only = CONTENDERS[name].models
    return only is None or work.model in only


def _other_size(lab: Lab, model: str) -> Workload | None:
    """What the model's growth is measured against."""
    if model in GROWTH_MODELS:
        return lab.workload(model, GROWTH)
    return lab.workload(SMALLER[model]) if model in SMALLER else None


def _prepare_model(lab: Lab, model: str, contenders: Sequence[str], extras: bool) -> Exports:
    work = lab.workload(model)
    lab.prepare_oracle(work)
    entries = [(work, name) for name in contenders if _enters(name, work)]
    ours = [name for name in contenders if name in OURS]
    if extras and ours and (other := _other_size(lab, model)):
        lab.prepare_oracle(other)
        entries += [(other, name) for name in ours]
    return {entry: lab.export(*entry) for entry in entries}


def prepare(
    lab: Lab, models: Sequence[str], contenders: Sequence[str], extras: bool
) -> dict[str, Exports]:
    """Exporting keeps about one core busy, so the small models go beside the large ones."""

    def lane(large: bool) -> dict[str, Exports]:
        chosen = (model for model in models if (model in LARGE_MODELS + OPTIONAL_MODELS) == large)
        return {model: _prepare_model(lab, model, contenders, extras) for model in chosen}

    with ThreadPool(1) as pool:  # its thread is a daemon, so Ctrl-C does not wait for it
        small = pool.apply_async(lane, (False,))
        exports = lane(large=True) | small.get()
    return {model: exports[model] for model in models}


def measure(
    lab: Lab, exports: dict[str, Exports], schedule: Schedule, extras: bool, output: Path
) -> dict[str, Any]:
    """Write `output` after each model, so that an interrupted run keeps what it has."""
    results: dict[str, Any] = {
        "version": 2,
        "date": datetime.date.today().isoformat(),
        "machine": machine(),
        "models": {},
        "optimizer": {},
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    names = [name for entries in exports.values() for _, name in entries]
    any_ours = any(CONTENDERS[name].ours for name in names)
    libraries = dict.fromkeys(CONTENDERS[name].library for name in names if extras)
    with multipliers(lab, libraries) as workers:
        results["libraries"] = {name: worker.call("version") for name, worker in workers.items()}
        for model, entries in exports.items():
            found, peaks = race(lab, entries, workers, schedule, extras)
            for (work, name), result in found.items():
                empty = {"flops": work.facts()["flops"], "peaks": peaks, "contenders": {}}
                results["models"].setdefault(work.name, empty)["contenders"][name] = result
            if extras and any_ours and model in probes.OPTIMIZER_MODELS:
                work = lab.workload(model)
                results["optimizer"][model] = probes.optimizer_alone(lab, work, schedule)
            output.write_text(json.dumps(results, indent=1) + "\n")
    return results
