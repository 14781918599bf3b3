"""Between a standalone state and an ordinary checkpoint, exactly."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.checkpoint import OPTIMIZER_PREFIX
from trainmod.errors import ArtifactError, quoted
from trainmod.io import checkpoint_file
from trainmod.io.atomic import as_path
from trainmod.io.standalone_folder import DESCRIPTION
from trainmod.module.manifest import RANDOM_STATE
from trainmod.standalone import description as described
from trainmod.standalone import state as states
from trainmod.standalone.description import STATE_FILE, Description

_OTHER_MODEL = "Pass the folder that was exported from the checkpoint's model."
_OTHER_OPTIMIZER = (
    "Export with the checkpoint's optimizer, or save the checkpoint without one to start afresh."
)


def state_to_checkpoint(
    folder: str | os.PathLike[str], state: Any, path: str | os.PathLike[str]
) -> Path:
    """Write `state`, an array or a file's path, as a checkpoint with the optimizer's state.

    `load_checkpoint` takes it on any ordinary export of the model that `folder` was made from.
    """
    source, destination = as_path(folder, "folder"), as_path(path)
    description = described.read(source)
    values = states.checked(description, state)
    _check_destination(destination, source, description, state)
    layout = description.state
    tensors = {fqn: place.read(values) for fqn, place in layout.tensors.items()}
    for fqn, slot, place in layout.named_moments():
        tensors[f"{OPTIMIZER_PREFIX}{slot}/{fqn}"] = place.read(values)
    # The app chose each step's rate, so the optimizer that loads this keeps its own.
    optimizer = description.optimizer | {"step": int(layout.step.read(values)), "lr": None}
    facts = {"frozen_hash": description.frozen_hash, "optimizer": optimizer, "run": None}
    checkpoint_file.write(destination, tensors, facts)
    return destination


def checkpoint_to_state(folder: str | os.PathLike[str], path: str | os.PathLike[str]) -> Array:
    """The state, for the models in `folder`, that holds what the checkpoint at `path` does.

    If that has no optimizer state, the optimizer starts afresh. A plain safetensors file needs
    only the trained weights: buffers that it lacks come from the folder's `state.bin`.
    """
    source, file = as_path(folder, "folder"), as_path(path)
    description = described.read(source)
    saved, facts = checkpoint_file.read(file)
    given = {name: x for name, x in saved.items() if not name.startswith(OPTIMIZER_PREFIX)}
    tensors = _fitted(description, given, file, is_plain=facts is None)
    if facts and facts.get("frozen_hash") not in (None, "", description.frozen_hash):
        raise ArtifactError(
            f"{file} was trained on top of other frozen weights than this folder's. {_OTHER_MODEL}"
        )
    places = description.state.tensors
    if absent := places.keys() - tensors.keys():
        current = states.checked(description, source / STATE_FILE)
        tensors |= {fqn: places[fqn].read(current) for fqn in absent}
    settings = facts.get("optimizer") if facts else None
    if settings is None:
        return states.assemble(description, tensors, {}, step=0)
    step = _step(description, settings, file)
    moments = _moments(description, saved, file)
    if _options(settings) != _options(description.optimizer):
        warnings.warn(
            f"the optimizer in {file} has other options or groups than the one that this folder "
            "was exported with. The state holds no options, so training goes on with the folder's.",
            stacklevel=2,
        )
    return states.assemble(description, tensors, moments, step)


def _check_destination(path: Path, folder: Path, description: Description, state: object) -> None:
    names = [DESCRIPTION, STATE_FILE, description.weights]
    names += [model["file"] for model in description.models.values()]
    needed: list[Any] = [folder / name for name in names if name]
    if isinstance(state, str | os.PathLike):
        needed.append(state)
    if os.path.realpath(path) in map(os.path.realpath, needed):
        raise ArtifactError(
            f"{path} is the state or another file of the standalone folder, and a checkpoint in "
            "its place would be of no use to an app. Give another path."
        )


def _fitted(
    description: Description, given: Mapping[str, Array], file: Path, *, is_plain: bool
) -> dict[str, Array]:
    """The file's values for the state's tensors, if they are of this model."""
    places = description.state.tensors
    values = {name: x for name, x in given.items() if name in places}
    needed = description.parameters if is_plain else [n for n in places if n != RANDOM_STATE]
    missing = [name for name in needed if name not in given]
    extra = [name for name in given if name not in places and name != RANDOM_STATE]
    if missing or (extra and not is_plain):
        raise ArtifactError(
            f"{file} is of another model. Weights that it lacks: {quoted(missing, 4)}. Weights "
            f"that this folder does not train: {quoted(extra, 4)}. {_OTHER_MODEL}"
        )
    for name, value in values.items():
        place, dtype = places[name], np.dtype(places[name].dtype)
        converts = is_plain and value.dtype.kind == dtype.kind
        if value.shape != place.shape or not (value.dtype == dtype or converts):
            raise ArtifactError(
                f"{name!r} must be {dtype} with shape {place.shape}, but in {file} is "
                f"{value.dtype} with shape {value.shape}. {_OTHER_MODEL}"
            )
    # A whole state_dict also holds each tied weight under its other names.
    if unused := [
        n for n in extra if not any(np.array_equal(given[n], x) for x in values.values())
    ]:
        warnings.warn(
            f"{quoted(unused, 4)} in {file} will not be in the state: this folder does not train "
            "them, and keeps the frozen weights that it was exported with.",
            stacklevel=3,
        )
    return {name: x.astype(places[name].dtype, copy=False) for name, x in values.items()}


def _step(description: Description, settings: Any, file: Path) -> int:
    """The step count of the file's optimizer, if that is of the folder's kind."""
    step = settings.get("step") if isinstance(settings, dict) else None
    if type(step) is not int or not 0 <= step < 2**63:
        raise ArtifactError(f"{file} is damaged: it has no valid step count. Use an earlier one.")
    if settings.get("kind") != description.optimizer["kind"]:
        raise ArtifactError(
            f"{file} holds the state of {settings.get('kind')}, but this folder's optimizer is "
            f"{description.optimizer['kind']}. {_OTHER_OPTIMIZER}"
        )
    if settings.get("steps"):
        raise ArtifactError(
            f"some weights in {file} joined the training later and have step counts of their own, "
            "but a state has one for all. Save the checkpoint without the optimizer."
        )
    return step


def _moments(
    description: Description, saved: Mapping[str, Array], file: Path
) -> dict[str, dict[str, Array]]:
    """The optimizer's arrays in the file, if they are the very ones that the state has."""
    found = {
        key.removeprefix(OPTIMIZER_PREFIX): array
        for key, array in saved.items()
        if key.startswith(OPTIMIZER_PREFIX)
    }
    moments: dict[str, dict[str, Array]] = {}
    missing = []
    for fqn, slot, place in description.state.named_moments():
        array = found.pop(f"{slot}/{fqn}", None)
        if array is None or array.shape != place.shape:
            missing.append(f"{slot}/{fqn}")
        else:
            moments.setdefault(fqn, {})[slot] = array
    if missing or found:
        raise ArtifactError(
            f"the optimizer's state in {file} does not fit this folder's. Arrays that it lacks: "
            f"{quoted(missing, 4)}. Arrays with no place: {quoted(found, 4)}. {_OTHER_OPTIMIZER}"
        )
    return moments


def _options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each weight's options, by FQN."""
    return {
        fqn: {key: value for key, value in group.items() if key != "params"}
        for group in settings.get("groups", ())
        for fqn in group["params"]
    }
