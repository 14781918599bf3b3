"""The one primitive whose size a run finds for itself. Only `passes/skipping` makes it.

A size that depends on values in the user's model is padded to its bound instead: see `counts`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trainmod.ir import dims
from trainmod.ir.dims import Dim
from trainmod.ir.primitive import INTS, Primitive, TensorType
from trainmod.ir.value import Value


class Length(dims.Symbol):
    """The length of a prefix, which is at least 1. Its example is that of `most`."""

    most: Dim

    def _hashable_content(self) -> Any:
        return (*super()._hashable_content(), str(self.most))


# The first entries of a vector, as many as the scalar says, which `length` then stands for.
# Whatever has that size must be computed from it.
PREFIX = Primitive(
    "prefix",
    [INTS, INTS],
    ["length"],
    lambda x, count, length: TensorType((length,), x.dtype),
    lambda x, count, length: x[:length],
)


def prefix(x: Value, count: Value, name: str) -> Value:
    """The first `count` entries of `x`. `name` is for their number, and no other size has it."""
    (most,) = x.shape
    length: Length = Length.__xnew__(Length, name, integer=True, positive=True)
    length.most, length.example = most, dims.example_of(most)
    return Value(PREFIX, [x, count], length=length)


def at_most(size: Dim) -> Dim:
    """`size` where each prefix is as long as it can be."""
    if isinstance(size, int):
        return size
    return dims.dim(size.xreplace({x: x.most for x in size.free_symbols if isinstance(x, Length)}))


def with_lengths(bounds: dims.Bounds, values: Iterable[Value]) -> dims.Bounds:
    """`bounds`, and those of the lengths of the prefixes among `values`."""
    lengths = [x["length"] for x in values if x.op is PREFIX]
    return {**bounds, **{x.name: (1, dims.upper_bound(at_most(x), bounds)) for x in lengths}}
