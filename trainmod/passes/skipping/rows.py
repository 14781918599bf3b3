"""A choice of a tensor's rows, and the indices that take them out and put them back."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import walk
from trainmod.ir.prefix import prefix
from trainmod.ir.value import INT, Value
from trainmod.passes.skipping.facts import Entries
from trainmod.passes.skipping.masks import Cover, moved
from trainmod.passes.skipping.sources import is_from_batch
from trainmod.passes.tiling.splits import quotient


class Rows(NamedTuple):
    """Of a tensor whose leading axes make `count` rows, those in `cover`."""

    count: Dim
    cover: Cover


class Indices(NamedTuple):
    """How to take the chosen rows, or the first if none is, so that no tensor is ever empty."""

    taken: Value
    # For each of all the rows, its place among those taken. One that is not chosen gets that of a
    # chosen neighbour, which is a harmless stand-in where zeros might meet a division.
    places: Value
    # The same after a row of zeros, which stands for those that are not chosen.
    places_or_zero: Value
    # The part of the rows that is chosen, unless that depends on the batch.
    share: float | None


def indices_of(flags: Sequence[Value], count: Dim, name: str) -> Indices:
    """The indices of the rows that any of these vectors picks. `name` is for their number."""
    chosen = ops.cast(ops.expand(functools.reduce(operator.or_, flags), (count,)), INT)
    ranks = ops.cumsum(chosen, 0)
    numbers, places_or_zero = ops.maximum(ranks, 1), ranks * chosen
    order = ops.scatter(
        ops.full((count + 1,), 0, INT), places_or_zero, ops.arange(count), 0, add=True
    )
    length = ops.reshape(ops.slice_(numbers, 0, count - 1, 1), ())
    parts = prefix(ops.slice_(order, 0, 1, count), length, name), numbers - 1, places_or_zero
    if is_from_batch(chosen):
        return Indices(*parts, None)
    examples = _examples(order)
    taken, places, others = map(ops.constant, evaluate(parts, sizes=examples))
    share = taken.shape[0] / dims.example_of(count)
    return Indices(*parts, share) if examples else Indices(taken, places, others, share)


def _examples(x: Value) -> dict[str, int]:
    """The size that each symbol under `x` was traced with."""
    examples: dict[str, int] = {}

    def note(size: Dim) -> None:
        examples.update((symbol.name, symbol.example) for symbol in size.free_symbols)

    for value in walk([x]):
        dims.with_sizes(value.attrs | {"shape": value.shape}, note)
    return examples


@functools.lru_cache(4096)
def leading_axes(shape: Shape, count: Dim) -> int | None:
    """How many of the first axes make `count` rows, if any do."""
    lengths = range(1, len(shape) + 1)
    return next((n for n in lengths if quotient(dims.numel(shape[:n]), count) == 1), None)


def row_covers(entries: Entries, shape: Shape, lead: int) -> list[Cover]:
    """The covers that are alike within each row of the first `lead` axes, as covers of rows."""
    axes = tuple(axis if axis < lead else None for axis in range(len(shape)))
    covers = (moved(cover, shape, shape[:lead], axes) for cover in entries)
    return [cover for cover in covers if cover]


def entries_of(x: Value) -> int:
    return math.prod(map(dims.example_of, x.shape))


def is_sum_of_rows(value: Value, lead: int) -> bool:
    """Whether `value` adds up all the rows that its operand's first `lead` axes make."""
    shape = value.inputs[0].shape
    return value.op is prims.SUM and all(i in value["axes"] or shape[i] == 1 for i in range(lead))
