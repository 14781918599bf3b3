"""What a row of the table of primitives holds, and the shape rules that several rows share."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from trainmod.ir import dims
from trainmod.ir.dims import Dim, Shape

DType: TypeAlias = np.dtype[Any]

FLOAT = np.dtype(np.float32)
INT = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)

# The types that an operand may have. Narrow types are only cast and moved.
FLOATS: Set[DType] = frozenset({FLOAT})
INTS: Set[DType] = frozenset({INT})
BOOLS: Set[DType] = frozenset({BOOL})
NUMBERS = FLOATS | INTS
BITS = BOOLS | INTS
ANY = NUMBERS | BOOLS | set(map(np.dtype, ("uint8", "int8", "int16", "int32", "float16")))


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """One operation of the IR.

    Attributes:
        operands: The types that each operand may have.
        attributes: The names of what is fixed at export. Sizes among them are Dims.
        infer: The shape rule, `(*operands, **attributes) -> TensorType`. It raises ValueError for
            fixed sizes that do not fit.
        evaluate: The meaning, `(*arrays, **attributes) -> array`, with every Dim an int. None for
            what has no value at export: an input, or an operation that one lowering made up.
        last_repeats: How many times the last operand may be given, if not just once.
    """

    name: str
    operands: Sequence[Set[DType]]
    attributes: Sequence[str]
    infer: Callable[..., TensorType]
    evaluate: Callable[..., Any] | None
    last_repeats: range = range(1, 2)

    def __repr__(self) -> str:
        return self.name


OPTIONAL = range(2)
ONE_OR_MORE = range(1, 1 << 62)


def require(condition: bool, problem: str, *details: object) -> None:
    """Raise ValueError unless `condition` holds. `problem` is formatted only then."""
    if not condition:
        raise ValueError(problem.format(*details))


def may_be_equal(a: Shape, b: Shape) -> bool:
    """Whether the ranks and the fixed sizes agree. Dynamic ones are compared by the verifier."""
    if len(a) != len(b):
        return False
    return all(m == n for m, n in zip(a, b, strict=True) if dims.is_static(m, n))


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    require(0 <= axis < len(shape), "shape {} has no axis {}", shape, axis)
    return (*shape[:axis], dims.dim(size), *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = [size for size in sizes if size != 1]
        fixed = {size for size in others if dims.is_static(size)}
        require(len(fixed) <= 1, "shapes {} do not broadcast", shapes)
        result.append(others[0] if others else 1)
    return tuple(result)


def common_dtype(*operands: Typed) -> DType:
    dtypes = [x.dtype for x in operands]
    require(len(set(dtypes)) == 1, "the operands have different types, {}", dtypes)
    return dtypes[0]


def declared(*_operands: Typed, shape: Shape, dtype: DType, **_: Any) -> TensorType:
    """The shape rule of a primitive whose type is among its attributes."""
    return TensorType(shape, dtype)


def like_first(x: Typed, *_operands: Typed, **_: Any) -> TensorType:
    return TensorType(x.shape, x.dtype)


def broadcast(*operands: Typed) -> TensorType:
    return TensorType(broadcast_shapes(*(x.shape for x in operands)), common_dtype(*operands))


def broadcast_to_bool(*operands: Typed) -> TensorType:
    return TensorType(broadcast(*operands).shape, BOOL)
