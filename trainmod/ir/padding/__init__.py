"""Turning a graph whose sizes depend on values into one whose sizes do not.

Each axis that has a count is as long as the count can be. The true entries come first, and what
follows them is arbitrary, NaN included. So an operation that reads across such an axis masks it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainmod.ir import ops
from trainmod.ir.counts import Count, Ranges, counts_in
from trainmod.ir.graph import walk
from trainmod.ir.padding import rules
from trainmod.ir.padding.axes import Axes, UnboundedError
from trainmod.ir.value import Value

__all__ = ["Padder", "UnboundedError"]


class Padder:
    """Pads values to the bounds in `ranges`. `done` maps each value so far to its padded form."""

    def __init__(self, ranges: Ranges, sources: Mapping[Count, Value]) -> None:
        """`sources` holds the scalar that each count is read from."""
        self.done: dict[Value, Value] = {}
        self.axes = Axes(ranges, sources, self.padded)

    def pad(self, roots: Sequence[Value]) -> None:
        for value in walk(roots):
            if value not in self.done:
                inputs = [self.done[x] for x in value.inputs]
                sizes = (value.shape, *(x.shape for x in value.inputs), *value.attrs.values())
                if counts_in(sizes):
                    self.done[value] = rules.padded(self.axes, value, inputs)
                else:
                    self.done[value] = value.with_inputs(inputs)

    def padded(self, value: Value) -> Value:
        if value not in self.done:
            self.pad([value])
        return self.done[value]

    def trimmed(self, value: Value) -> Value:
        """`value` at its true size, for a result."""
        result = self.padded(value)
        for axis, size in enumerate(value.shape):
            if counts_in(size):
                result = ops.trim(result, ops.maximum(self.axes.number(size), 0), axis)
        return result
