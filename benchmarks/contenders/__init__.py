"""Who is measured. The table names each one's code, so that only its own process imports it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workload import MODELS, Batch, Workload


@dataclass(frozen=True)
class Entry:
    label: str
    code: str
    library: str  # whose matrix products it runs on
    exports: bool = True
    ours: bool = False
    # Whether it multiplies integers, so that its gradients are only near the true ones.
    approximate: bool = False
    # The only models that it enters.
    models: tuple[str, ...] | None = None


def _int8(backend: str, code: str, library: str) -> Entry:
    label = f"trainmod {backend}, int8-dynamic"
    return Entry(label, code, library, ours=True, approximate=True, models=("smollm_lora",))


CONTENDERS = {
    "onnxruntime": Entry("trainmod onnxruntime", "ours:Onnx", "onnxruntime", ours=True),
    "onnxruntime-training": Entry(
        "trainmod onnxruntime-training", "ours:OnnxTraining", "onnxruntime-training", ours=True
    ),
    "executorch": Entry("trainmod executorch", "ours:ExecuTorch", "xnnpack", ours=True),
    "onnxruntime-int8": _int8("onnxruntime", "ours:OnnxInt8", "onnxruntime"),
    "executorch-int8": _int8("executorch", "ours:ExecuTorchInt8", "xnnpack"),
    "eager": Entry("PyTorch eager", "pytorch:Eager", "torch", exports=False),
    "eager-channels-last": Entry(
        "PyTorch eager, channels last", "pytorch:ChannelsLast", "torch", exports=False
    ),
    "compile": Entry("torch.compile", "pytorch:Compiled", "torch"),
    # It unrolls a sequence, and its kernels are slow, so it is kept from the large models.
    "executorch-recipe": Entry(
        "ExecuTorch's recipe", "executorch_recipe:Recipe", "xnnpack", models=MODELS
    ),
    "onnxruntime-recipe": Entry(
        "ONNX Runtime's recipe", "onnxruntime_recipe:Recipe", "onnxruntime-training"
    ),
}
OURS = tuple(name for name, entry in CONTENDERS.items() if entry.ours and not entry.approximate)
PEERS = tuple(name for name, entry in CONTENDERS.items() if not entry.ours)


class Contender:
    """The hooks of one way to train. `export` runs in one process, and the rest in another."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.folder = folder

    def export(self) -> None:
        """Write into `self.folder` whatever `load` needs."""
        raise NotImplementedError

    def import_libraries(self) -> None:
        """Import all that training needs; the size after imports is read next."""
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError

    def convert(self, batch: Batch) -> Any:
        """The batch in the form that this contender takes fastest."""
        return batch

    def forward_backward(self, batch: Any) -> None:
        raise NotImplementedError

    def gradients(self) -> Iterable[tuple[str, np.ndarray]]:
        raise NotImplementedError

    def update(self) -> None:
        """One AdamW step with the last gradients."""
        raise NotImplementedError


def forbid_torch() -> None:
    """Make this process a device without torch, which ONNX Runtime would import if it could."""
    assert sys.modules.get("torch") is None, "torch is already imported"
    sys.modules["torch"] = None  # type: ignore[assignment]
