"""Taking tensors out of the state and putting them back, in a graph."""

from __future__ import annotations

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.standalone.description import STATE
from trainmod.standalone.layout import BASE, Layout, Place


class PackedState:
    """The state that a model takes, and the changes that make the next one of it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.value = Value(prims.INPUT, name=STATE, shape=(layout.length,), dtype=FLOAT)
        self._runs: dict[tuple[int, int], Value] = {}
        self._changed: dict[int, Value] = {}

    def run(self, start: int, count: int) -> Value:
        """`count` entries from `start` on."""
        if (start, count) not in self._runs:
            self._runs[start, count] = ops.slice_(self.value, 0, start, count)
        return self._runs[start, count]

    def read(self, place: Place) -> Value:
        if not place.count:
            return ops.constant(np.empty(place.shape, place.dtype))
        tensor = self.run(place.offset, place.count)
        if place.dtype != "float32":
            tensor = ops.cast(tensor, INT)
            for position in range(1, place.digits):
                digits = self.run(place.offset + position * place.count, place.count)
                tensor = tensor + ops.cast(digits, INT) * BASE**position
        return ops.reshape(ops.cast(tensor, np.dtype(place.dtype)), place.shape)

    def write_run(self, start: int, entries: Value) -> None:
        self._changed[start] = entries

    def write(self, place: Place, tensor: Value) -> None:
        if not place.count:
            return
        rest = ops.reshape(tensor, (place.count,))
        for position in range(place.digits - 1):
            higher = ops.trunc_div(rest, BASE)
            digits = ops.cast(rest - higher * BASE, FLOAT)
            self.write_run(place.offset + position * place.count, digits)
            rest = higher
        self.write_run(place.end - place.count, ops.cast(rest, FLOAT))

    def next(self) -> Value:
        """The state with what has been written, as one concatenation."""
        parts, end = [], 0
        for start, entries in sorted(self._changed.items()):
            if start > end:
                parts.append(self.run(end, start - end))
            parts.append(entries)
            end = start + entries.shape[0]
        return ops.concat([*parts, self.run(end, self.layout.length - end)], 0)
