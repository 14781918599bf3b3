"""Where each tensor lives. Tensors share memory wherever that saves a copy or a cache miss."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmod.backends.executorch.format.ours import SCRATCH
from trainmod.backends.executorch.lower import loops
from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.arena import Arena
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
    if value.op in (prims.RESHAPE, own.AFTER):
        return 0
    if value.op is not prims.SLICE:
        return None
    axis, source = value["axis"], value.inputs[0]
    while source.op in (prims.RESHAPE, own.AFTER, prims.SLICE):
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
    while value.op in (prims.RESHAPE, own.AFTER):
        value = value.inputs[0]
    return value


def schedule(inputs: Sequence[Value], graph: Graph) -> list[Value]:
    """The order to run in. What is made from nothing is made only when it is first needed."""
    steps = dict.fromkeys(inputs)
    for value in graph:
        if value.inputs:
            steps.update(dict.fromkeys((*value.inputs, value)))
    return loops.nested(list(steps | dict.fromkeys(graph.results)))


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
        if value.op is own.REPEAT:
            # The parts of the state are overwritten in turn, so none may be read from another.
            state = {target for target, _ in loops.next_state(value)}
            step, *rest = value.inputs
            apart = [Value(own.COPY, [x]) if _holds_any(x, state) else x for x in rest]
            return value.with_inputs([step, *apart])
        return None

    graph = graph.replace(rule)
    return Graph.of([claim(result) for result in graph.results], graph)


def _holds_any(value: Value, others: Collection[Value]) -> bool:
    """Whether any of `others` lies in the memory of `value`, or it in theirs."""
    if value.op is own.ASSEMBLE:
        return any(_holds_any(part, others) for part in value.inputs)
    if offset_in_input(value) is not None:
        return _holds_any(value.inputs[0], others)
    return value in others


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


def plan(
    steps: Sequence[Value],
    results: Sequence[Value],
    fixed: Mapping[Value, Place],
    in_place: Collection[Value],
    sizes: Sizes,
) -> dict[Value, Place]:
    """Place each step but constants and their views. Inputs and results last to the end."""
    slots = _assign_blocks(steps, fixed)
    touches = [(value, *value.inputs) for value in steps]
    for span in loops.spans(steps):
        body = steps[span.start : span.stop]
        _carry_in_place(body, slots, in_place)
        # What a step reads from outside the loop, the next one reads again.
        touches[span[-1]] += loops.read_from_outside(body)
    touched = [[slots[x].block for x in values if x in slots] for values in touches]
    _measure_blocks(steps, results, slots, touched, sizes)
    _assign_offsets(steps, slots, touched, in_place)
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


def _carry_in_place(
    body: Sequence[Value], slots: dict[Value, _Slot], in_place: Collection[Value]
) -> None:
    """Compute each part of a loop's next state over the old one, if nothing reads that later."""
    for target, following in loops.next_state(body[-1]):
        value, home = origin(following), slots[target]
        if value not in body or not _has_own_block(value, slots):
            continue
        old = {x for x, slot in slots.items() if slot.block is home.block}
        later = body[body.index(value) + 1 :]
        if any(x in old for reader in later for x in reader.inputs):
            continue
        if old.isdisjoint(value.inputs) or (value in in_place and _overwrites(value, home, slots)):
            block = slots[value].block
            for x, slot in slots.items():
                if slot.block is block:
                    slots[x] = _Slot(home.block, home.offset + slot.offset)


def _has_own_block(value: Value, slots: Mapping[Value, _Slot]) -> bool:
    """Whether one instruction writes `value`, to a block that only its views share."""
    sharing = [x for x, slot in slots.items() if slot.block is slots[value].block]
    return all((x is value) == (offset_in_input(x) is None) for x in sharing)


def _measure_blocks(
    steps: Sequence[Value],
    results: Sequence[Value],
    slots: Mapping[Value, _Slot],
    touched: Sequence[Sequence[_Allocation]],
    sizes: Sizes,
) -> None:
    """Set each block's size and last use."""
    for position, value in enumerate(steps):
        if value in slots:
            block, offset = slots[value]
            block.size = max(block.size, aligned(offset + sizes.nbytes(value)), ALIGNMENT)
        for block in touched[position]:
            block.last_use = position
    for value in (*_inputs(steps), *results):
        slots[value].block.last_use = len(steps)


def _assign_offsets(
    steps: Sequence[Value],
    slots: Mapping[Value, _Slot],
    touched: Sequence[Sequence[_Allocation]],
    in_place: Collection[Value],
) -> None:
    """Place each block that has no place in the scratch arena, from its first use to its last."""
    arena = Arena(START)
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
        for block in touched[position]:
            if block.last_use == position and block in live and block.place:
                live.remove(block)
                _, start = block.place
                arena.free(start, block.size)


def _inputs(steps: Sequence[Value]) -> list[Value]:
    return [value for value in steps if value.op is prims.INPUT]


def _reusable_block(
    value: Value, position: int, slots: Mapping[Value, _Slot], live: set[_Allocation]
) -> _Allocation | None:
    """Find an operand's block that `value` can overwrite, each entry as it is last read."""
    result = slots[value]
    if result.offset != 0:
        return None
    for block in (slots[x].block for x in value.inputs if x in slots):
        fits = block in live and block.last_use == position and block.size == result.block.size
        if fits and _overwrites(value, _Slot(block, 0), slots):
            return block
    return None


def _overwrites(value: Value, slot: _Slot, slots: Mapping[Value, _Slot]) -> bool:
    """Whether `value` may be written at `slot`, given the operands that it has in that block."""
    readers = [x for x in value.inputs if x in slots and slots[x].block is slot.block]
    # A scatter writes out of order, so it may overwrite only the tensor that it updates.
    if value.op is prims.SCATTER and readers != [value.inputs[0]]:
        return False
    return all(
        dims.numel(x.shape) == dims.numel(value.shape)
        and x.dtype.itemsize == value.dtype.itemsize
        and slots[x].offset == slot.offset
        for x in readers
    )
