"""Where each tensor lies in a state, which is one vector of float32.

An integer is held as digits in base 2**24, each with the integer's sign, since float32 is exact up
to there. A tensor's lowest digits come first, so small integers read as themselves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array

BASE = 1 << 24
FINGERPRINT_LENGTH = 4
# Smaller weights lie together after the others of their group, to be updated as one.
SMALL_WEIGHT = 1 << 14


@dataclass(frozen=True)
class Place:
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def digits(self) -> int:
        """How many entries of the state each of the tensor's takes."""
        return 1 if self.dtype == "float32" else math.ceil(np.dtype(self.dtype).itemsize / 3)

    @property
    def end(self) -> int:
        return self.offset + self.digits * self.count

    def read(self, state: Array) -> Array:
        """The tensor. A float one is a view of `state`."""
        entries = state[self.offset : self.end]
        if self.dtype == "float32":
            return entries.reshape(self.shape)
        with np.errstate(invalid="ignore"):
            digits = entries.reshape(self.digits, self.count).astype(np.int64)
        total = sum(row * BASE**position for position, row in enumerate(digits))
        return np.asarray(total).astype(self.dtype).reshape(self.shape)

    def entries(self, tensor: Array) -> Array:
        """What the state holds for `tensor`."""
        if self.dtype == "float32":
            return tensor.reshape(-1)
        rest, digits = tensor.reshape(-1).astype(np.int64), []
        for _ in range(self.digits):
            digits.append(np.fmod(rest, BASE))
            rest = (rest - digits[-1]) // BASE
        return np.concatenate(digits).astype(np.float32)

    def write(self, state: Array, tensor: Array) -> None:
        state[self.offset : self.end] = self.entries(tensor)


@dataclass(frozen=True, kw_only=True)
class Layout:
    length: int
    # The trained weights and the updated buffers, by FQN, and dropout's seed and counter.
    tensors: dict[str, Place]
    # FQN -> the optimizer's name for one of its arrays -> its place.
    moments: dict[str, dict[str, Place]]
    step: Place
    fingerprint: Place

    def named_moments(self) -> Iterator[tuple[str, str, Place]]:
        """Each of the optimizer's arrays, as (FQN, the array's name, place)."""
        for fqn, slots in self.moments.items():
            for slot, place in slots.items():
                yield fqn, slot, place


def lay_out(tensors: Mapping[str, Array], groups: list[tuple[list[str], list[str]]]) -> Layout:
    """Place `tensors`, and the optimizer's arrays for `groups`, each (FQNs, the arrays' names)."""
    length = 0

    def place(shape: tuple[int, ...], dtype: str = "float32") -> Place:
        nonlocal length
        found = Place(length, shape, dtype)
        length = found.end
        return found

    places: dict[str, Place] = {}
    moments: dict[str, dict[str, Place]] = {}
    for names, slots in groups:
        ordered = sorted(names, key=lambda fqn: tensors[fqn].size < SMALL_WEIGHT)
        places |= {fqn: place(tensors[fqn].shape) for fqn in ordered}
        moments |= {fqn: {} for fqn in ordered}
        for slot in slots:
            for fqn in ordered:
                moments[fqn][slot] = place(tensors[fqn].shape)
    places |= {fqn: place(x.shape, x.dtype.name) for fqn, x in tensors.items() if fqn not in places}
    step, fingerprint = place((), "int64"), place((FINGERPRINT_LENGTH,))
    return Layout(
        length=length, tensors=places, moments=moments, step=step, fingerprint=fingerprint
    )
