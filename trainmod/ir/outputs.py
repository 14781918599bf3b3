"""The shape of a result, which a `trim` makes depend on values."""

from __future__ import annotations

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import with_size
from trainmod.ir.value import Value


def output_shape(result: Value, name: str) -> dims.Shape:
    """The shape of the result `name`, with a symbol of its own for each axis that is trimmed."""
    shape = result.shape
    while result.op is prims.TRIM:
        axis = result["axis"]
        size = dims.symbol(f"{name}:{axis}", dims.example_of(shape[axis]), may_be_zero=True)
        shape, result = with_size(shape, axis, size), result.inputs[0]
    return shape
