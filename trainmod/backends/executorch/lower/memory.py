"""Where each tensor lives. Tensors share memory wherever that saves a copy or a cache miss."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trainmod.backends.executorch.format.ours import SCRATCH
from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

Place = tuple[int, int]  # an arena and an offset

ALIGNMENT = 64
# A large block from malloc starts 16 bytes into a cache line. Tensors that start this far into an
# arena then lie on whole lines, which makes a step about a tenth faster.
START = 48


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def is_contiguous(value: Value) -> bool:
    """Whether each part of this concatenation is one fixed run of memory."""
    shapes = [size for x in (value, *value.inputs) for size in x.shape]
    leading = value.shape[: value["axis"]]
    return dims.is_static(*shapes) and all(s == 1 for s in leading)


def offset_in_input(value: Value) -> int | None:
    """Where `value` starts in its first input, if it is only a view of that."""
    if value.op in (prims.RESHAPE, own.CHECKED):
        return 0
    if value.op is not prims.SLICE:
        return None
    axis, source = value["axis"], value.inputs[0]
    while source.op in (prims.RESHAPE, own.CHECKED, prims.SLICE):
        source = source.inputs[0]
    offset: int = dims.dim(value["start"] * dims.numel(value.shape[axis + 1 :]))
    if (
        all(size == 1 for size in value.shape[:axis])
        and (value["step"] == 1 or value.shape[axis] == 1)
        and dims.is_static(offset)
        and source.op is not prims.CONSTANT
        # Its bound might reach past the weight, which export_inference stores alone.
        and (source.op is not prims.STATE or dims.is_static(*value.shape))
    ):
        return offset * value.dtype.itemsize
    return None


def origin(value: Value) -> Value:
    while value.op in (prims.RESHAPE, own.CHECKED):
        value = value.inputs[0]
    return value


def copy(x: Value) -> Value:
    return Value(own.COPY, [x])


def schedule(inputs: Sequence[Value], graph: Graph) -> list[Value]:
    """The order to run in. What is made from nothing is made only when it is first needed."""
    steps = dict.fromkeys(inputs)
    for value in graph:
        if value.inputs:
            steps.update(dict.fromkeys((*value.inputs, value)))
    return list(steps | dict.fromkeys(graph.results))


@graph_pass()
def separate_results(graph: Graph) -> Graph:
    """Let each result, and each part of an `assemble`, be computed where it is wanted.

    A tensor can be in one place only, so this adds a copy of any that already has one.
    """
    claimed: set[Value] = set()

    def claim(x: Value) -> Value:
        root = origin(x)
        fixed = (
            root.op in (prims.INPUT, prims.STATE, prims.CONSTANT)
            or offset_in_input(root) is not None
        )
        if fixed or root in claimed:
            x = root = copy(x)
        claimed.add(root)
        return x

    def rule(value: Value) -> Value | None:
        if value.op is prims.CONCAT and is_contiguous(value):
            return Value(own.ASSEMBLE, [claim(x) for x in value.inputs], axis=value["axis"])
        return None

    graph = graph.replace(rule)
    return Graph.of([claim(result) for result in graph.results], graph)


@dataclass(eq=False)
class _Block:
    size: int = 0
    place: Place | None = None
    # The last step that touches it, or -1 for none.
    last: int = -1


class _Arena:
    """Hands out the smallest gap that fits; of equal ones the last freed, which is in cache."""

    def __init__(self) -> None:
        self.end = START
        self.gaps: list[tuple[int, int, int]] = []  # start, size and age, by start
        self.clock = itertools.count()

    def take(self, size: int) -> int:
        fitting = [gap for gap in self.gaps if gap[1] >= size]
        if not fitting:
            at_end = self.gaps and sum(self.gaps[-1][:2]) == self.end
            start = self.gaps.pop()[0] if at_end else self.end
            self.end = start + size
            return start
        start, room, age = gap = min(fitting, key=lambda gap: (gap[1], -gap[2]))
        position = self.gaps.index(gap)
        self.gaps[position : position + 1] = [(start + size, room - size, age)] * (room > size)
        return start

    def release(self, start: int, size: int) -> None:
        position = bisect.bisect(self.gaps, (start,))
        if position < len(self.gaps) and self.gaps[position][0] == start + size:
            size += self.gaps.pop(position)[1]
        if position and sum(self.gaps[position - 1][:2]) == start:
            position -= 1
            start, before, _ = self.gaps.pop(position)
            size += before
        self.gaps.insert(position, (start, size, next(self.clock)))


def plan(
    steps: Sequence[Value],
    results: Sequence[Value],
    fixed: Mapping[Value, Place],
    in_place: Collection[Value],
    sizes: Sizes,
) -> dict[Value, Place]:
    """A place for each step but constants and their views. Inputs and results last to the end."""
    homes = _homes(steps, fixed)
    for position, value in enumerate(steps):
        if value in homes:
            block, offset = homes[value]
            block.size = max(block.size, aligned(offset + sizes.nbytes(value)), ALIGNMENT)
        for x in (value, *value.inputs):
            if x in homes:
                homes[x][0].last = position
    inputs = [value for value in steps if value.op is prims.INPUT]
    for value in (*inputs, *results):
        homes[value][0].last = len(steps)

    arena = _Arena()
    live: set[_Block] = set()
    for value in inputs:
        block = homes[value][0]
        block.place = SCRATCH, arena.take(block.size)
        live.add(block)
    for position, value in enumerate(steps):
        if value in homes and (block := homes[value][0]).place is None:
            donor = _donor(value, position, homes, live) if value in in_place else None
            if donor is None:
                block.place = SCRATCH, arena.take(block.size)
            else:
                live.remove(donor)
                block.place, block.size = donor.place, donor.size
            live.add(block)
        for block in [homes[x][0] for x in (value, *value.inputs) if x in homes]:
            if block.last == position and block in live and block.place:
                live.remove(block)
                arena.release(block.place[1], block.size)
    return {
        value: (block.place[0], block.place[1] + offset)
        for value, (block, offset) in homes.items()
        if block.place
    }


def _homes(steps: Sequence[Value], fixed: Mapping[Value, Place]) -> dict[Value, tuple[_Block, int]]:
    homes = {origin(value): (_Block(place=place), 0) for value, place in fixed.items()}
    for value in reversed(steps):
        if value.op is own.ASSEMBLE:
            block, offset = homes.setdefault(value, (_Block(), 0))
            for part in value.inputs:
                homes[origin(part)] = block, offset
                offset += dims.numel(part.shape) * part.dtype.itemsize
    for value in steps:
        start = offset_in_input(value)
        if start is not None:
            if value.inputs[0] in homes:
                block, offset = homes[value.inputs[0]]
                homes[value] = block, offset + start
        elif value.op is not prims.CONSTANT:
            homes.setdefault(value, (_Block(), 0))
    return homes


def _donor(
    value: Value, position: int, homes: Mapping[Value, tuple[_Block, int]], live: set[_Block]
) -> _Block | None:
    """The block of an operand that is read for the last time, each entry as it is overwritten."""

    def lines_up(x: Value) -> bool:
        same = dims.numel(x.shape) == dims.numel(value.shape)
        return same and x.dtype.itemsize == value.dtype.itemsize and homes[x][1] == 0

    operands = [x for x in value.inputs if x in homes]
    own, offset = homes[value]
    for x in operands:
        block = homes[x][0]
        if value.op is prims.SCATTER and [y for y in operands if homes[y][0] is block] != [
            value.inputs[0]
        ]:
            continue
        free = block in live and block.last == position and block.size == own.size and not offset
        if free and all(lines_up(y) for y in operands if homes[y][0] is block):
            return block
    return None
