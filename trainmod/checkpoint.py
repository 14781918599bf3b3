"""A run's state in one safetensors file, the same on every backend."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.errors import ArtifactError, InputError, quoted
from trainmod.interrupts import Call, assignment, commit
from trainmod.io import checkpoint_file
from trainmod.io.atomic import as_path
from trainmod.module.manifest import RANDOM_STATE
from trainmod.module.training_module import TrainingModule
from trainmod.optim import checks
from trainmod.optim.base import Optimizer

# Followed by the slot's name, a slash and the weight's FQN.
_OPTIMIZER = "__trainmod_optimizer__/"
_OTHER_MODEL = "Load it into the model that it was saved from."


def save_checkpoint(
    path: str | os.PathLike[str], module: TrainingModule, optimizer: Optimizer | None = None
) -> Path:
    """Write the trained weights, the buffers and the optimizer's state, whole or not at all."""
    destination = as_path(path)
    save(destination, module, optimizer, None)
    return destination


def load_checkpoint(
    path: str | os.PathLike[str], module: TrainingModule, optimizer: Optimizer | None = None
) -> None:
    """Load a checkpoint, or a plain safetensors file of the trained weights, in place.

    If anything does not fit, it raises and changes nothing.
    """
    source = as_path(path)
    check_pair(module, optimizer)
    Checkpoint(source).restore(module, optimizer)


def check_pair(module: TrainingModule, optimizer: Optimizer | None) -> None:
    """Refuse an optimizer that does not update this module's own arrays."""
    checks.module(module)
    live = module._state()
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"optimizer must be one of trainmod.optim's, but is a {type(optimizer).__name__}."
        )
    for name, weight in optimizer._weights.items():
        if name not in live or (weight.size and not np.may_share_memory(weight, live[name])):
            raise InputError(
                f"the optimizer's weight {name!r} is not this module's. Build the optimizer from "
                "this module's named_parameters(), not from copies or from another module's."
            )


def save(
    path: Path, module: TrainingModule, optimizer: Optimizer | None, run: Mapping[str, Any] | None
) -> None:
    """`save_checkpoint`, with a `Trainer`'s position."""
    check_pair(module, optimizer)
    with module._lock:
        module._files.check_other(path, "a checkpoint")
        tensors = module._state()
        if optimizer is not None:
            for name, slots in optimizer._state.items():
                tensors |= {f"{_OPTIMIZER}{slot}/{name}": array for slot, array in slots.items()}
        description = {
            "frozen_hash": module._frozen().hash,
            "optimizer": None if optimizer is None else optimizer._settings(),
            "run": run,
        }
        checkpoint_file.write(path, tensors, description)


class Checkpoint:
    """A file that has been read and found whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors, description = checkpoint_file.read(path)
        self._plain = description is None
        self._description = description or {}
        self.run = self._description.get("run")

    def restore(self, module: TrainingModule, optimizer: Optimizer | None) -> None:
        """Check everything, then change the module and the optimizer as one."""
        with module._lock:
            live = module._state()
            values = self._fitted(module, live)
            calls = [assignment(live[name], value) for name, value in values.items()]
            if optimizer is not None:
                calls += self._loading(optimizer)
            commit(calls)

    def _fitted(self, module: TrainingModule, live: Mapping[str, Array]) -> dict[str, Array]:
        """The file's values for the live arrays, if they are of this model."""
        path, frozen = self._path, module._frozen()
        given = {n: t for n, t in self._tensors.items() if not n.startswith(_OPTIMIZER)}
        if self._plain:
            needed = [fqn for name in module.method_names for fqn in module.signature(name).fqns]
        else:
            needed = [name for name in live if name != RANDOM_STATE]
        missing = [name for name in needed if name not in given]
        values = {name: value for name, value in given.items() if name in live}
        extra = [name for name in given if name not in live and name != RANDOM_STATE]
        skipped = []
        if self._plain:
            # A whole state_dict also holds tied weights' other names, and what does not train.
            extra = [name for name in extra if not _among(given[name], values)]
            if frozen.tensors:
                extra, skipped = [], extra
        if missing or extra:
            raise ArtifactError(
                f"{path} is of another model. Weights that it lacks: {quoted(missing, 4)}. Weights "
                f"that this module does not train: {quoted(extra, 4)}. {_OTHER_MODEL}"
            )
        for name, value in values.items():
            target = live[name]
            converts = self._plain and value.dtype.kind == target.dtype.kind
            if value.shape != target.shape or not (value.dtype == target.dtype or converts):
                raise ArtifactError(
                    f"{name!r} must be {target.dtype} with shape {target.shape}, but in {path} is "
                    f"{value.dtype} with shape {value.shape}. {_OTHER_MODEL}"
                )
            values[name] = value.astype(target.dtype, copy=False)
        saved_hash = self._description.get("frozen_hash")
        if saved_hash and frozen.hash and saved_hash != frozen.hash:
            raise ArtifactError(
                f"{path} was trained on top of other frozen weights than this module's. "
                + _OTHER_MODEL
            )
        if skipped:
            warnings.warn(
                f"{quoted(skipped, 4)} in {path} will not be loaded: this module does not train "
                "them, and keeps the frozen weights that it was exported with.",
                stacklevel=4,
            )
        return values

    def _loading(self, optimizer: Optimizer) -> list[Call]:
        settings = self._description.get("optimizer")
        if not isinstance(settings, dict):
            raise ArtifactError(
                f"{self._path} holds no optimizer state. Load it without the optimizer."
            )
        state: dict[str, dict[str, Array]] = {name: {} for name in optimizer._state}
        for key, array in self._tensors.items():
            if key.startswith(_OPTIMIZER):
                slot, _, name = key.removeprefix(_OPTIMIZER).partition("/")
                state.setdefault(name, {})[slot] = array
        try:
            return optimizer._loading({**settings, "state": state})
        except InputError as error:
            raise ArtifactError(f"{self._path} does not fit this optimizer: {error}") from error


def _among(array: Array, others: Mapping[str, Array]) -> bool:
    return any(np.array_equal(array, other) for other in others.values())
