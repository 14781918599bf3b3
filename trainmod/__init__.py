"""Fine-tune a PyTorch model on the device where it runs, on ExecuTorch or ONNX Runtime."""

from trainmod import optim
from trainmod.backends.loading import load
from trainmod.backends.options import OrtArtifacts
from trainmod.backends.table import available_backends
from trainmod.checkpoint import load_checkpoint, save_checkpoint
from trainmod.errors import (
    ArtifactError,
    BackendUnavailableError,
    ExportError,
    InputError,
    StateError,
    TrainmodError,
)
from trainmod.export import export
from trainmod.importing import from_onnx
from trainmod.module.signature import Signature, TensorSpec
from trainmod.module.training_module import TrainingModule
from trainmod.standalone import checkpoint_to_state, export_standalone, state_to_checkpoint
from trainmod.trainer import Trainer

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
    "checkpoint_to_state",
    "export",
    "export_standalone",
    "from_onnx",
    "load",
    "load_checkpoint",
    "optim",
    "save_checkpoint",
    "state_to_checkpoint",
]
