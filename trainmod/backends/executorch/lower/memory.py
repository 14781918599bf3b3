"""Where each tensor lives. Tensors share memory wherever that saves a copy or a cache miss."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
    """The value that `value` is a whole view of, or else itself."""
    while value.op in (prims.RESHAPE, own.CHECKED):
        value = value.inputs[0]
    return value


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
        if x.op is prims.TRIM and x in claimed:  # a copy would have the size of its bound
            x = root = Value(x.op, x.inputs, **x.attrs)
        elif fixed or root in claimed:
            x = root = Value(own.COPY, [x])
        claimed.add(root)
        return x

    def rule(value: Value) -> Value | None:
        if value.op is prims.CONCAT and is_contiguous(value):
            return Value(own.ASSEMBLE, [claim(x) for x in value.inputs], axis=value["axis"])
        return None

    graph = graph.replace(rule)
    return Graph.of([claim(result) for result in graph.results], graph)


@dataclass(eq=False)
class _Allocation:
    """A run of memory that one tensor and its views share."""

    size: int = 0
    place: Place | None = None
    # The last step that touches it, or -1 for none.
    last_use: int = -1


class _Slot(NamedTuple):
    """Where in a block a value lies."""

    block: _Allocation
    offset: int


class _Gap(NamedTuple):
    start: int
    size: int
    freed_at: int

    @property
    def end(self) -> int:
        return self.start + self.size


class _Arena:
    """Hands out the smallest gap that fits; of equal ones the last freed, which is in cache."""

    def __init__(self) -> None:
        self._end = START
        self._gaps: list[_Gap] = []  # in order of start
        self._clock = itertools.count()

    def allocate(self, size: int) -> int:
        fitting = [gap for gap in self._gaps if gap.size >= size]
        if not fitting:
            ends_in_gap = self._gaps and self._gaps[-1].end == self._end
            start = self._gaps.pop().start if ends_in_gap else self._end
            self._end = start + size
            return start
        gap = min(fitting, key=lambda gap: (gap.size, -gap.freed_at))
        position = self._gaps.index(gap)
        if gap.size == size:
            del self._gaps[position]
        else:
            self._gaps[position] = _Gap(gap.start + size, gap.size - size, gap.freed_at)
        return gap.start

    def free(self, start: int, size: int) -> None:
        end = start + size
        position = bisect.bisect_left(self._gaps, start, key=lambda gap: gap.start)
        if position < len(self._gaps) and self._gaps[position].start == end:
            end = self._gaps.pop(position).end
        if position > 0 and self._gaps[position - 1].end == start:
            position -= 1
            start = self._gaps.pop(position).start
        self._gaps.insert(position, _Gap(start, end - start, next(self._clock)))


def plan(
    steps: Sequence[Value],
    results: Sequence[Value],
    fixed: Mapping[Value, Place],
    in_place: Collection[Value],
    sizes: Sizes,
) -> dict[Value, Place]:
    """Place each step but constants and their views. Inputs and results last to the end."""
    slots = _assign_blocks(steps, fixed)
    _measure_blocks(steps, results, slots, sizes)
    _assign_offsets(steps, slots, in_place)
    places = {}
    for value, (block, offset) in slots.items():
        if block.place is not None:
            arena, start = block.place
            places[value] = arena, start + offset
    return places


def _assign_blocks(steps: Sequence[Value], fixed: Mapping[Value, Place]) -> dict[Value, _Slot]:
    """Give each value a block. A view shares its input's, and a part its `assemble`'s."""
    slots = {origin(value): _Slot(_Allocation(place=place), 0) for value, place in fixed.items()}
    for value in reversed(steps):
        if value.op is own.ASSEMBLE:
            block, offset = slots.setdefault(value, _Slot(_Allocation(), 0))
            for part in value.inputs:
                slots[origin(part)] = _Slot(block, offset)
                offset += dims.numel(part.shape) * part.dtype.itemsize
    for value in steps:
        start = offset_in_input(value)
        if start is not None:
            if value.inputs[0] in slots:
                block, offset = slots[value.inputs[0]]
                slots[value] = _Slot(block, offset + start)
        elif value.op is not prims.CONSTANT:
            slots.setdefault(value, _Slot(_Allocation(), 0))
    return slots


def _measure_blocks(
    steps: Sequence[Value], results: Sequence[Value], slots: Mapping[Value, _Slot], sizes: Sizes
) -> None:
    """Set each block's size and last use."""
    for position, value in enumerate(steps):
        if value in slots:
            block, offset = slots[value]
            block.size = max(block.size, aligned(offset + sizes.nbytes(value)), ALIGNMENT)
        for block in _blocks_touched(value, slots):
            block.last_use = position
    for value in (*_inputs(steps), *results):
        slots[value].block.last_use = len(steps)


def _assign_offsets(
    steps: Sequence[Value], slots: Mapping[Value, _Slot], in_place: Collection[Value]
) -> None:
    """Place each block that has no place in the scratch arena, from its first use to its last."""
    arena = _Arena()
    live: set[_Allocation] = set()
    for value in _inputs(steps):
        block = slots[value].block
        block.place = SCRATCH, arena.allocate(block.size)
        live.add(block)
    for position, value in enumerate(steps):
        if value in slots and slots[value].block.place is None:
            block = slots[value].block
            reused = _reusable_block(value, position, slots, live) if value in in_place else None
            if reused is None:
                block.place = SCRATCH, arena.allocate(block.size)
            else:
                live.remove(reused)
                block.place = reused.place
            live.add(block)
        for block in _blocks_touched(value, slots):
            if block.last_use == position and block in live and block.place:
                live.remove(block)
                _, start = block.place
                arena.free(start, block.size)


def _inputs(steps: Sequence[Value]) -> list[Value]:
    return [value for value in steps if value.op is prims.INPUT]


def _blocks_touched(value: Value, slots: Mapping[Value, _Slot]) -> list[_Allocation]:
    return [slots[x].block for x in (value, *value.inputs) if x in slots]


def _reusable_block(
    value: Value, position: int, slots: Mapping[Value, _Slot], live: set[_Allocation]
) -> _Allocation | None:
    """Find an operand's block that `value` can overwrite, each entry as it is last read."""

    def lines_up(x: Value) -> bool:
        same_count = dims.numel(x.shape) == dims.numel(value.shape)
        return same_count and x.dtype.itemsize == value.dtype.itemsize and slots[x].offset == 0

    result = slots[value]
    if result.offset != 0:
        return None
    operands = [x for x in value.inputs if x in slots]
    for operand in operands:
        block = slots[operand].block
        readers = [x for x in operands if slots[x].block is block]
        # A scatter writes out of order, so it may overwrite only the tensor that it updates.
        if value.op is prims.SCATTER and readers != [value.inputs[0]]:
            continue
        dies_here = block in live and block.last_use == position
        if dies_here and block.size == result.block.size and all(map(lines_up, readers)):
            return block
    return None
