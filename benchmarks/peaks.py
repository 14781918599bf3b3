"""Peak memory of two steps of a large model on each backend and in eager PyTorch.

Nothing is timed or checked, so this needs no float64 copy of the model, as a whole run does.
"""

from __future__ import annotations

import argparse
import pkgutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import ROOT
from benchmarks.contenders import CONTENDERS, OURS, Contender
from benchmarks.process import Limits, Worker, WorkerError, megabytes
from benchmarks.workload import OPTIONAL_MODELS, Workload


def _contender(folder: str, model: str, name: str) -> Contender:
    work = Workload(str(ROOT / "benchmarks/reference/models.py"), folder, model)
    kind = pkgutil.resolve_name(f"benchmarks.contenders.{CONTENDERS[name].code}")
    return kind(work, Path(folder))


def export(folder: str, model: str, names: list[str]) -> None:
    import trainmod
    from benchmarks.reference import large

    case = large.build(model)
    batch = case.batch()
    np.savez(Path(folder, "batch.npz"), *(x.numpy() for x in batch))
    for name in names:
        path = _contender(folder, model, name).artifact
        trainmod.export(case.module, batch, path, backend=name, verify=False)


def peak(folder: str, model: str, name: str) -> float:
    contender = _contender(folder, model, name)
    if CONTENDERS[name].ours:
        contender.import_libraries()
    contender.load()
    batch = contender.convert(tuple(np.load(Path(folder, "batch.npz")).values()))
    for _ in range(2):
        contender.forward_backward(batch)
        contender.update()
    return megabytes("VmHWM")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peaks", description=__doc__)
    parser.add_argument("model", choices=OPTIONAL_MODELS)
    parser.add_argument("--stock-python", default=ROOT / ".venv-stock/bin/python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, task = Path(folder, "log"), {"folder": folder, "model": options.model}
        with Worker(Limits(), log) as worker:
            worker.call("benchmarks.peaks:export", names=OURS, **task)
        for name in (*OURS, "eager"):
            python = options.stock_python if name == "onnxruntime" else sys.executable
            with Worker(Limits(), log, python=python) as worker:
                try:
                    result = f"{worker.call('benchmarks.peaks:peak', name=name, **task):,.0f} MB"
                except WorkerError as error:
                    result = str(error)
            print(f"{CONTENDERS[name].label}: {result}", flush=True)


if __name__ == "__main__":
    main()
