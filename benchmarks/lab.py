"""Where the driver starts workers, and the cache of what they have prepared."""

from __future__ import annotations

import hashlib
import json
import shutil
import sys
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.contenders import CONTENDERS
from benchmarks.process import Limits, Worker, WorkerError
from benchmarks.workload import Workload

_PACKAGES = ("torch", "executorch", "onnxruntime-training-cpu", "onnx", "transformers", "peft")


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def cache_folder(root: Path, reference: Path) -> Path:
    """A folder of its own for each set of library versions and model definitions."""
    models = reference.read_bytes() + (ROOT / "benchmarks/reference/large.py").read_bytes()
    digest = hashlib.sha256(json.dumps(versions()).encode() + models)
    return root / digest.hexdigest()[:12]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Lab:
    reference: Path
    cache: Path
    stock_python: Path
    limits: Limits
    keep_exports: bool = False
    # An interpreter with an ExecuTorch that needs no torch.
    executorch_python: Path = ROOT / ".venv-executorch/bin/python"

    def python(self, runtime: str | None) -> str | Path:
        """The interpreter that has this backend's runtime and no torch, or else this one."""
        without_torch = {"onnxruntime": self.stock_python, "executorch": self.executorch_python}
        return without_torch.get(runtime or "", sys.executable)

    def workload(self, model: str, scale: int = 1) -> Workload:
        return Workload(str(self.reference), str(self.cache), model, scale)

    def worker(self, folder: Path, task: str, *, runtime: str | None = None) -> Worker:
        """A worker for the files in `folder`, with its log beside that."""
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # no pool of idle compiler processes
        }
        if task == "prepare":
            # Two run at once, and an OpenMP thread that spins would hold the other's core.
            environment["OMP_WAIT_POLICY"] = "PASSIVE"
        log = folder.with_name(f"{folder.name}.{task}.log")
        return Worker(self.limits, log, python=self.python(runtime), environment=environment)

    def prepared(
        self, folder: Path, function: str, *, fresh: bool = False, **arguments: Any
    ) -> dict[str, Any]:
        """`{"value": ...}` or `{"error": ...}` from a function that fills `folder`, run once.

        A failure is kept too, as long as the limits are no wider than those it failed under.
        """
        file = folder / "prepared.json"
        if file.exists() and not fresh:
            record = json.loads(file.read_text())
            limits = asdict(self.limits)
            if "value" in record or all(limits[key] <= record["limits"][key] for key in limits):
                return record
        say(f"preparing {folder.relative_to(self.cache)}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with self.worker(folder, "prepare") as worker:
            if function == "benchmarks.session:export":
                arguments["started"] = worker.started
            try:
                record = {"value": worker.call(function, **arguments)}
            except WorkerError as error:
                record = {"error": str(error), "limits": asdict(self.limits)}
                say(f"  {folder.relative_to(self.cache)} failed: {str(error)[:200]}")
        file.write_text(json.dumps(record))
        return record

    def prepare_oracle(self, work: Workload) -> None:
        record = self.prepared(work.oracle, "benchmarks.oracle:prepare", workload=asdict(work))
        if "error" in record:
            shutil.rmtree(work.oracle)
            raise WorkerError(f"PyTorch could not run {work.name}: {record['error']}")

    def export(self, work: Workload, name: str) -> dict[str, Any]:
        entry = CONTENDERS[name]
        if not entry.exports:
            return {}
        return self.prepared(
            work.folder / name,
            "benchmarks.session:export",
            fresh=entry.ours and not self.keep_exports,
            workload=asdict(work),
            name=name,
        )
