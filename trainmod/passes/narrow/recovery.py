"""Finding the codes and scales of a matrix that the model's own code dequantises.

Whatever unpacks the codes is run once, here. What is found stands for the same numbers, up to
float32's rounding of `level * scale + offset`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph, walk
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.narrow.layout import Encoding
from trainmod.passes.simplify import simplify

_LEVELS = 16
# A matrix's codes take at least this many bits an entry. A smaller array is part of its scales.
_FEWEST_BITS = 2
_SMALLEST_GROUP = 8
# The most that an entry may change, as a share of the largest in its row.
_ROUNDING = 1e-5


class Affine(NamedTuple):
    """`levels * scales + offsets`, all of one shape."""

    levels: Value
    scales: Value
    offsets: Value


def recover(value: Value, shape: tuple[int, int]) -> Encoding | None:
    """The encoding of `value` as a matrix of `shape`.

    `value` must be computed from constants alone. None if it has too many levels or scales.
    """
    entries = math.prod(shape)
    sources = [x for x in walk([value]) if is_codes(x, entries)]
    if not sources:
        return None
    coded = set(sources)
    for x in walk([value]):
        if not coded.isdisjoint(x.inputs):
            coded.add(x)
    is_packed = sum(x["array"].nbytes for x in sources) < entries
    # Integer arithmetic may wrap around. Where it does, it is left among the levels.
    wrapping = {x for x in coded if x.op is prims.CAST and x.dtype.kind in "iu"}
    for ends in (set(), wrapping):
        arrays = evaluate(simplify(Graph.of([value, *_peel(value, coded, ends)])).results)
        exact, levels, scales, offsets = (x.reshape(shape) for x in arrays)
        with np.errstate(all="ignore"):
            error = np.abs(levels.astype(FLOAT) * scales + offsets - exact).max(1)
        if (error <= _ROUNDING * np.abs(exact).max(1)).all():
            return encode(levels, scales, offsets, is_packed=is_packed)
    return None


def is_codes(x: Value, entries: int) -> bool:
    """Whether `x` is a constant of narrow integers, and enough of them for so many entries."""
    is_narrow = x.op is prims.CONSTANT and x.dtype.kind in "iu" and x.dtype.itemsize < 8
    return is_narrow and 8 * x["array"].nbytes >= _FEWEST_BITS * entries


def encode(levels: Array, scales: Array, offsets: Array, *, is_packed: bool) -> Encoding | None:
    """`recover`, for `levels * scales + offsets`. `is_packed` asks for 4 bits, if they will do."""
    if not all(np.isfinite(x).all() for x in (levels, scales, offsets)):
        return None
    along, down = _group(scales, offsets), _group(scales.T, offsets.T)
    is_by_row, is_by_column = along == levels.shape[1], down == levels.shape[0]
    transposed = not is_by_row and (is_by_column or down > along)
    if transposed:
        levels, scales, offsets = levels.T, scales.T, offsets.T
    group = down if transposed else along
    if group < _SMALLEST_GROUP:
        return None
    scales, offsets = scales[:, ::group].astype(FLOAT), offsets[:, ::group].astype(FLOAT)

    low, high = float(levels.min()), float(levels.max())
    are_bytes = high - low < 256 and (levels.dtype.kind != "f" or (levels % 1 == 0).all())
    table = None
    if (is_packed or not are_bytes) and (group % 2 == 0 or scales.shape[1] == 1):
        table = np.arange(low, high + 1) if are_bytes else np.unique(levels)
    if table is not None and len(table) <= _LEVELS:
        codes = (levels - low if are_bytes else np.searchsorted(table, levels)).astype(np.uint8)
        table = np.pad(table, (0, _LEVELS - len(table))).astype(FLOAT)
    elif are_bytes:
        middle = 0 if low >= -128 and high < 128 else low + 128
        codes = (levels - middle if middle else levels).astype(np.int8)
        table, offsets = None, offsets + FLOAT.type(middle) * scales
    else:
        return None
    return Encoding(
        codes=codes,
        scales=scales,
        group=group,
        offsets=offsets if offsets.any() else None,
        levels=table,
        transposed=transposed,
    )


def _group(scales: Array, offsets: Array) -> int:
    """The longest run of columns that every row's scales and offsets are constant over."""
    changes = ((x[:, 1:] != x[:, :-1]).any(0) for x in (scales, offsets))
    starts = np.flatnonzero(np.logical_or(*changes)) + 1
    return math.gcd(*starts.tolist()) or scales.shape[1]


def _peel(value: Value, coded: set[Value], ends: set[Value]) -> Affine:
    """Take the scalings and shifts off the end of `value`, down to its levels or to `ends`."""
    inner = [x for x in value.inputs if x in coded]
    if len(inner) == 1 and value not in ends:
        (x,), others = inner, [y for y in value.inputs if y not in coded]
        if value.op in (prims.RESHAPE, prims.TRANSPOSE, prims.SLICE):
            return Affine(*(value.with_inputs([part]) for part in _peel(x, coded, ends)))
        if value.op is prims.CAST and x.dtype.kind in "iu" and value.dtype.kind != "b":
            return _peel(x, coded, ends)
        if x.shape == value.shape and value.op in (prims.MUL, prims.DIV, prims.ADD, prims.SUB):
            # A shift by a number is part of the unpacking, as in `(byte >> 4) - 8`.
            is_unpacking = value.dtype != FLOAT and math.prod(others[0].shape) == 1
            if not is_unpacking and (x is value.inputs[0] or value.op is not prims.DIV):
                return _applied(value, _peel(x, coded, ends), ops.cast(others[0], FLOAT), x)
    return Affine(value, ops.full(value.shape, 1.0), ops.full(value.shape, 0.0))


def _applied(value: Value, parts: Affine, other: Value, x: Value) -> Affine:
    """`parts`, which is the operand `x` of `value`, with that operation applied."""
    levels, scales, offsets = parts
    if value.op in (prims.MUL, prims.DIV):
        return Affine(levels, *(ops.binary(value.op, part, other) for part in (scales, offsets)))
    if value.op is prims.SUB and x is value.inputs[1]:
        return Affine(levels, -scales, other - offsets)
    return Affine(levels, scales, ops.binary(value.op, offsets, other))
