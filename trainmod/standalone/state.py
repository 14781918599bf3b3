"""A state as a whole: making one from tensors, and reading one that an app has handed back."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainmod.arrays import Array, as_array
from trainmod.errors import ArtifactError, InputError, TrainmodError
from trainmod.io.atomic import as_path
from trainmod.standalone.description import Description

STORED = np.dtype("<f4")


def assemble(
    description: Description,
    tensors: Mapping[str, Array],
    moments: Mapping[str, Mapping[str, Array]],
    step: int,
) -> Array:
    """The state that holds these. The optimizer's arrays that `moments` lacks are zeros."""
    layout = description.state
    state = np.zeros(layout.length, np.float32)
    for fqn, place in layout.tensors.items():
        place.write(state, tensors[fqn])
    for fqn, slots in moments.items():
        for slot, array in slots.items():
            layout.moments[fqn][slot].write(state, array)
    layout.step.write(state, np.array(step, np.int64))
    layout.fingerprint.write(state, np.array(description.fingerprint))
    return state


def checked(description: Description, given: object) -> Array:
    """`given`, a path, bytes or an array, as a state of this model."""
    error: type[TrainmodError]
    if isinstance(given, str | os.PathLike):
        path = as_path(given, "state")
        name, error, state = str(path), ArtifactError, _read(path, description.state.length)
    else:
        name, error, state = "the given state", InputError, _as_floats(given)
    if (problem := _problem(description, state)) is not None:
        raise error(f"{name} {problem}")
    return state


def _read(path: Path, length: int) -> Array:
    try:
        if path.exists() and not path.is_file():
            raise ArtifactError(f"{path} is not an ordinary file. Pass a state, such as state.bin.")
        size = path.stat().st_size
        if size != length * STORED.itemsize:
            raise ArtifactError(
                f"{path} has {size} bytes, but a state of this model has "
                f"{length * STORED.itemsize}, its length being {length}. It is truncated, or of "
                "another model or optimizer. Copy it again, or pass the folder that it came from."
            )
        return np.fromfile(path, STORED)
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _as_floats(given: object) -> Array:
    if isinstance(given, bytes | bytearray):
        if len(given) % STORED.itemsize:
            raise InputError(
                f"the given state has {len(given)} bytes, which is no whole number of float32 "
                "values. Pass all of it."
            )
        return np.frombuffer(given, STORED)
    array = as_array(given, "state")
    if array.dtype.kind != "f" or array.dtype.itemsize < STORED.itemsize:
        raise InputError(
            f"state must be float32, but is {array.dtype}. Pass the array that the train model "
            "returned, its bytes, or the path of a file of them."
        )
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def _problem(description: Description, state: Array) -> str | None:
    layout = description.state
    if state.shape != (layout.length,):
        return (
            f"has shape {state.shape}, but a state of this model has the length {layout.length}. "
            "Pass all of it, as one vector, with the folder that it came from."
        )
    if layout.fingerprint.read(state).tolist() != description.fingerprint:
        return (
            "is damaged, or is of another model or optimizer: its fingerprint is not this "
            "folder's. Pass the folder that it came from."
        )
    for name, place in (*layout.tensors.items(), ("the step count", layout.step)):
        if place.dtype == "float32":
            continue
        value = place.read(state)
        is_whole = np.array_equal(place.entries(value), state[place.offset : place.end])
        if not is_whole or (place is layout.step and value < 0):
            return f"is damaged: {name} is no valid {place.dtype} in it. Use an earlier state."
    return None
