"""Hold large frozen matrices in few bits: those that `quantize=` rounds, and those that came so."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainmod import progress
from trainmod.arrays import Array
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.stored import StoredMatrix
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.narrow import recovery, rounding
from trainmod.passes.narrow.layout import Encoding, Uses, lay_out
from trainmod.passes.narrow.uses import Use, find_uses
from trainmod.passes.simplify import simplify

MODES = ("int8", "int4", "int8-dynamic")

# What counts as a large matrix. A thinner one, such as a frozen adapter, would save little.
_FEWEST_ENTRIES, _SHORTEST_SIDE = 4096, 16
# A layer with more outputs is a head. Its softmax's gradient has too wide a range to round.
_WIDEST_INTEGER_PRODUCT = 24_000
# Rounding costs a small layer, such as grouped keys and values, the most for the bytes that it
# saves. At int4, the smallest layers keep 8 bits, and the next get shorter groups, up to these
# shares of all layers' entries.
_SHARE_IN_BYTES, _SHARE_IN_SHORT_GROUPS = 0.08, 0.27


@dataclass(frozen=True, kw_only=True)
class FrozenWeight:
    """What a front end knows of a frozen weight, besides its values."""

    is_parameter: bool
    is_half: bool = False
    # Its codes and scales, if it came quantised.
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Held:
    """A tensor of `shape` as a stored matrix, which may be its transpose."""

    matrix: StoredMatrix
    transposed: bool
    shape: tuple[int, ...]

    def value(self) -> Value:
        leaf = Value(prims.STORED, matrix=self.matrix, start=0, count=self.matrix.shape[0])
        return ops.reshape(ops.transpose(leaf, (1, 0)) if self.transposed else leaf, self.shape)

    def array(self) -> Array:
        values = self.matrix.values()
        return np.ascontiguousarray(values.T if self.transposed else values).reshape(self.shape)


@dataclass(frozen=True)
class Narrowed:
    graphs: list[Graph]
    # Each frozen weight that is now a stored matrix, by FQN, and those of them that were rounded.
    held: dict[str, Held]
    rounded: set[str]


def narrow(
    graphs: Sequence[Graph], weights: Mapping[str, FrozenWeight], mode: str | None
) -> Narrowed:
    """Put stored matrices in place of the large frozen ones in a program's traced graphs.

    `mode` is one of `MODES`, or None to round nothing.
    """
    whole = Graph.of([x for graph in graphs for x in graph.results], itertools.chain(*graphs))
    varying = whole.dependents(prims.INPUT, prims.STATE, prims.SIZE, prims.ARANGE, prims.UNIFORM)
    uses = find_uses(whole, varying)
    found = _dequantised(whole, varying, uses)
    named = [x for x in whole if x.op is prims.CONSTANT and x["name"] in weights and _is_large(x)]
    layer = Uses(multiplied=True, looked_up=False)
    sizes = [x["array"].size for x in named if _layout_uses(uses.get(x, ())) == layer]
    held, rounded = {}, set()
    for number, x in enumerate(named, 1):
        weight, name = weights[x["name"]], x["name"]
        if mode is not None:
            progress.report(f"rounding matrix {number} of {len(named)}")
        share = sum(size for size in sizes if size <= x["array"].size) / max(sum(sizes), 1)
        if (made := _hold_weight(x["array"], weight, uses.get(x, []), mode, share)) is not None:
            found[x] = held[name] = made
            # A 16-bit model rounds the products of its own codes and scales, and this does not.
            is_exact = mode is None if weight.encoding is None else not weight.is_half
            if not is_exact:
                rounded.add(name)
    if found:
        values = {x: made.value() for x, made in found.items()}
        graphs = [graph.rewrite(lambda _, old: values.get(old)) for graph in graphs]
    return Narrowed(list(graphs), held, rounded)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _is_large(x: Value) -> bool:
    if x.dtype != FLOAT or x.rank < 2 or not dims.is_static(*x.shape):
        return False
    return min(matrix_shape(x.shape)) >= _SHORTEST_SIDE and math.prod(x.shape) >= _FEWEST_ENTRIES


def _layout_uses(uses: Sequence[Use]) -> Uses:
    is_multiplied = Use.ALONG_ROWS in uses or Use.DOWN_COLUMNS in uses
    return Uses(multiplied=is_multiplied, looked_up=Use.LOOKUP in uses)


def _hold_weight(
    array: Array, weight: FrozenWeight, uses: Sequence[Use], mode: str | None, share: float
) -> Held | None:
    if Use.KERNEL in uses:  # a runtime's convolutions need constant floats
        return None
    layout = _layout_uses(uses)
    if weight.encoding is not None:
        return Held(lay_out(weight.encoding, layout), weight.encoding.transposed, array.shape)
    # Another tensor may be a mask or a table of angles, which rounding would spoil.
    is_matrix = bool(uses) or (weight.is_parameter and array.ndim == 2)
    if not is_matrix or not (mode or weight.is_half):
        return None
    if not np.isfinite([array.min(), array.max()]).all():
        return None
    # The forward pass comes first. Each of its outputs gets a row, with scales of its own.
    transposed = array.ndim == 2 and not layout.looked_up and uses[:1] == [Use.DOWN_COLUMNS]
    matrix = array.T if transposed else array.reshape(matrix_shape(array.shape))
    stored = lay_out(_encode(matrix, layout, mode, share), layout)
    return Held(replace(stored, approximate=mode == "int8-dynamic"), transposed, array.shape)


def _encode(matrix: Array, uses: Uses, mode: str | None, share: float) -> Encoding:
    """`share` is that of all layers' entries which are in layers no larger than `matrix`."""
    if mode is None:
        return rounding.to_float16(matrix)
    is_layer = uses.multiplied and not uses.looked_up
    if mode != "int4":
        rotated = mode == "int8-dynamic" and is_layer and len(matrix) <= _WIDEST_INTEGER_PRODUCT
        return rounding.to_int8(matrix, rotated=rotated)
    # A table that is also the head loses more at 4 bits than all the other layers together.
    if (uses.multiplied and uses.looked_up) or (is_layer and share <= _SHARE_IN_BYTES):
        return rounding.to_int8(matrix)
    return rounding.to_int4(matrix, short_groups=is_layer and share <= _SHARE_IN_SHORT_GROUPS)


def _dequantised(
    whole: Graph, varying: set[Value], uses: Mapping[Value, Sequence[Use]]
) -> dict[Value, Held]:
    """The matrices that the model's own code computes from integer codes."""
    coded = {x for x in whole if recovery.is_codes(x, _FEWEST_ENTRIES)}
    if not coded:
        return {}
    # The largest expressions of constants, less any transpose or slice that a use adds.
    matrices: dict[Value, None] = {}
    for value in whole:
        if value not in varying and not coded.isdisjoint(value.inputs):
            coded.add(value)
        for x in value.inputs if value in varying else ():
            while x.op in (prims.TRANSPOSE, prims.EXPAND, prims.SLICE) or _adds_axes(x):
                x = x.inputs[0]
            if x in coded and _is_large(x) and _is_weight(x, uses.get(x, ())):
                matrices[x] = None
    # Each graph has its own copy of an expression.
    copies: dict[Value, list[Value]] = {}
    for x, merged in zip(matrices, simplify(Graph.of(matrices)).results, strict=True):
        copies.setdefault(merged, []).append(x)
    found: dict[Value, Held] = {}
    for merged, group in copies.items():
        if (encoding := recovery.recover(merged, matrix_shape(merged.shape))) is not None:
            matrix = lay_out(encoding, _layout_uses([u for x in group for u in uses.get(x, ())]))
            found |= dict.fromkeys(group, Held(matrix, encoding.transposed, merged.shape))
    return found


def _is_weight(x: Value, uses: Sequence[Use]) -> bool:
    """Whether `x` is no kernel, and no table of positions that the code makes and could fold."""
    if uses:
        return Use.KERNEL not in uses
    return any(recovery.is_codes(y, _FEWEST_ENTRIES) and y["name"] for y in walk([x]))


def _adds_axes(x: Value) -> bool:
    return x.op is prims.RESHAPE and x.inputs[0].rank >= 2 and x.inputs[0].shape == x.shape[-2:]
