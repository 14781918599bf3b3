"""The two loops of the standalone suite. Each runs in a process of its own."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

import trainmod
from benchmarks import LEARNING_RATE, THREADS
from benchmarks.timing import median_seconds
from benchmarks.workload import Workload


def export(workload: dict[str, Any], backend: str, target: str) -> None:
    from benchmarks import oracle

    work = Workload(**workload)
    model, example = oracle.build(work).module, oracle.example(work)
    trainmod.export_standalone(model, example, Path(target, "standalone"), backend=backend)
    # That has verified the same program already.
    trainmod.export(model, example, Path(target, "model"), backend=backend, verify=False)


class _Loop:
    def step(self) -> float:
        """Make one update with AdamW, and return the loss."""
        raise NotImplementedError

    def round(self, seconds: float) -> float:
        return median_seconds(self.step, seconds)


class PythonLoop(_Loop):
    def __init__(self, workload: dict[str, Any], backend: str, target: str) -> None:
        self.batch = Workload(**workload).batch(0)
        self.module = trainmod.load(Path(target, "model"), backend=backend, threads=THREADS)
        self.optimizer = trainmod.optim.AdamW(self.module.named_parameters(), lr=LEARNING_RATE)

    def step(self) -> float:
        outputs = self.module.execute_forward_backward("forward", self.batch)
        self.optimizer.step(self.module.named_gradients())
        return float(outputs[0])


class AppLoop(_Loop):
    """The runtime's plain API, with no option set but the number of threads."""

    def __init__(self, workload: dict[str, Any], backend: str, target: str) -> None:
        folder = Path(target, "standalone")
        listing = json.loads((folder / "trainmod.json").read_text())
        path = str(folder / listing["models"]["train"]["file"])
        self.batch = Workload(**workload).batch(0)
        self.state = np.fromfile(folder / "state.bin", "<f4")
        self.lr = np.array([LEARNING_RATE], np.float32)
        if backend == "executorch":
            self.run = _executorch(path, listing["weights"] and str(folder / listing["weights"]))
        else:
            self.run = _onnxruntime(path)

    def step(self) -> float:
        loss, *_, state = self.run([*self.batch, self.state, self.lr])
        self.state = np.asarray(state)
        return float(np.asarray(loss))


def _onnxruntime(path: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _executorch(path: str, weights: str | None) -> Any:
    from executorch.extension.pybindings import _C

    _C._unsafe_reset_threadpool(THREADS)
    module = _C._load_for_executorch(path, weights)
    # As in C++, the outputs are the runtime's own memory.
    return lambda inputs: module.forward(inputs, clone_outputs=False)
