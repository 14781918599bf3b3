"""Fine-tune a PyTorch model on the device where it runs, on ExecuTorch or ONNX Runtime."""

import importlib
from typing import Any

from trainmod.backends import OrtArtifacts, available_backends, load
from trainmod.errors import (
    ArtifactError,
    BackendUnavailableError,
    ExportError,
    InputError,
    StateError,
    TrainmodError,
)
from trainmod.module import TrainingModule
from trainmod.signature import Signature, TensorSpec

__all__ = [
    "ArtifactError",
    "BackendUnavailableError",
    "ExportError",
    "InputError",
    "OrtArtifacts",
    "Signature",
    "StateError",
    "TensorSpec",
    "Trainer",
    "TrainingModule",
    "TrainmodError",
    "available_backends",
    "export",
    "load",
    "load_checkpoint",
    "optim",
    "save_checkpoint",
]

_HOMES = {
    "export": "exporter",
    "Trainer": "trainer",
    "load_checkpoint": "checkpoint",
    "save_checkpoint": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("trainmod.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'trainmod' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainmod.{_HOMES[name]}"), name)
