"""A run's state in one safetensors file, the same on every backend."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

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
from trainmod.optim.partial import merged_state

# Followed by the slot's name, a slash and the weight's FQN.
OPTIMIZER_PREFIX = "__trainmod_optimizer__/"
_OTHER_MODEL = (
    "Load it into the model that it was saved from, or take what fits with "
    "load_checkpoint(..., strict=False)."
)


class Unmatched(NamedTuple):
    """The module's tensors that were not filled, and the file's that were not used."""

    missing: list[str]
    unused: list[str]


def save_checkpoint(
    path: str | os.PathLike[str], module: TrainingModule, optimizer: Optimizer | None = None
) -> Path:
    """Write the trained weights, the buffers and the optimizer's state, whole or not at all."""
    destination = as_path(path)
    save(destination, module, optimizer, None)
    return destination


def load_checkpoint(
    path: str | os.PathLike[str],
    module: TrainingModule,
    optimizer: Optimizer | None = None,
    *,
    strict: bool = True,
) -> Unmatched | None:
    """Load a checkpoint, or a plain safetensors file of the trained weights, in place.

    If anything does not fit, it raises and changes nothing. With `strict=False` it loads each
    tensor whose name and shape match, with its optimizer state, and returns `(missing, unused)`:
    the names that it could not fill, and those in the file that it left.
    """
    source = as_path(path)
    check_pair(module, optimizer)
    if not checks.flag("strict", strict):
        return Checkpoint(source).restore_matching(module, optimizer)
    Checkpoint(source).restore(module, optimizer)
    return None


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
    path: Path,
    module: TrainingModule,
    optimizer: Optimizer | None,
    run: Mapping[str, Any] | None,
    version: int = 1,
) -> None:
    """`save_checkpoint`, with a `Trainer`'s position and the format version that it needs."""
    check_pair(module, optimizer)
    with module._lock:
        module._files.check_other(path, "a checkpoint")
        tensors = module._state()
        if optimizer is not None:
            for name, slots in optimizer._state.items():
                tensors |= {
                    f"{OPTIMIZER_PREFIX}{slot}/{name}": array for slot, array in slots.items()
                }
            if optimizer._offsets:
                version = max(version, 2)
        description = {
            "frozen_hash": module._frozen().hash,
            "optimizer": None if optimizer is None else optimizer._settings(),
            "run": run,
        }
        checkpoint_file.write(path, tensors, description, version)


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

    def restore_matching(self, module: TrainingModule, optimizer: Optimizer | None) -> Unmatched:
        """`restore` for the tensors whose names and shapes match. The rest stay as they are."""
        with module._lock:
            live, given = module._state(), self._weights()
            values = {
                name: value.astype(live[name].dtype, copy=False)
                for name, value in given.items()
                if name in live and _alike(value, live[name])
            }
            calls = [assignment(live[name], value) for name, value in values.items()]
            if optimizer is not None and self._description.get("optimizer") is None:
                _warn(f"{self._path} holds no optimizer state, so the optimizer stays as it is.")
                optimizer = None
            if optimizer is not None:
                calls += self._loading(optimizer, only=values.keys())
            # An export that trains other weights has other frozen ones by that alone.
            if given.keys() == live.keys() and self._has_other_frozen_weights(module):
                _warn(
                    f"{self._path} was trained on top of other frozen weights than this module's."
                )
            commit(calls)
        if optimizer is not None and _schedule_is_over(optimizer):
            _warn(
                f"the optimizer's schedule goes on from the loaded step, {optimizer._steps}, where "
                "it is 0. Count the earlier steps in its total_steps."
            )
        done = values.keys() | {RANDOM_STATE}
        return Unmatched([n for n in live if n not in done], [n for n in given if n not in done])

    def _weights(self) -> dict[str, Array]:
        return {
            name: t for name, t in self._tensors.items() if not name.startswith(OPTIMIZER_PREFIX)
        }

    def _has_other_frozen_weights(self, module: TrainingModule) -> bool:
        saved, own = self._description.get("frozen_hash"), module._frozen().hash
        return bool(saved and own and saved != own)

    def _fitted(self, module: TrainingModule, live: Mapping[str, Array]) -> dict[str, Array]:
        """The file's values for the live arrays, if they are of this model."""
        path, frozen, given = self._path, module._frozen(), self._weights()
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
            if not _alike(value, target) or not (self._plain or value.dtype == target.dtype):
                raise ArtifactError(
                    f"{name!r} must be {target.dtype} with shape {target.shape}, but in {path} is "
                    f"{value.dtype} with shape {value.shape}. {_OTHER_MODEL}"
                )
            values[name] = value.astype(target.dtype, copy=False)
        if self._has_other_frozen_weights(module):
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

    def _loading(self, optimizer: Optimizer, only: Collection[str] | None = None) -> list[Call]:
        """The calls that load the optimizer's state: all of it, or that of the weights `only`."""
        settings = self._description.get("optimizer")
        if not isinstance(settings, dict):
            raise ArtifactError(
                f"{self._path} holds no optimizer state. Load it without the optimizer."
            )
        state: dict[str, dict[str, Array]] = {name: {} for name in optimizer._state}
        for key, array in self._tensors.items():
            if key.startswith(OPTIMIZER_PREFIX):
                slot, _, name = key.removeprefix(OPTIMIZER_PREFIX).partition("/")
                state.setdefault(name, {})[slot] = array
        saved = {**settings, "state": state}
        try:
            return optimizer._loading(
                saved if only is None else merged_state(optimizer, saved, only)
            )
        except InputError as error:
            problem = f"{self._path} does not fit this optimizer: {error}"
            if only is None and settings.get("kind") == optimizer._kind:
                problem += " Or take what fits with load_checkpoint(..., strict=False)."
            raise ArtifactError(problem) from error


def _alike(value: Array, target: Array) -> bool:
    return value.shape == target.shape and value.dtype.kind == target.dtype.kind


def _schedule_is_over(optimizer: Optimizer) -> bool:
    rates = (optimizer._rate_now(group) for group in optimizer._groups)
    scheduled = callable(optimizer.lr) or any(callable(group.lr) for group in optimizer._groups)
    return scheduled and optimizer._steps > 0 and not any(rates)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _among(array: Array, others: Mapping[str, Array]) -> bool:
    return any(np.array_equal(array, other) for other in others.values())
