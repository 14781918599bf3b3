"""The operations that only this lowering makes, each for one kernel or XNNPACK node."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainmod.ir import primitives as prims
from trainmod.ir.dims import Shape
from trainmod.ir.primitive import (
    ANY,
    BOOL,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    NUMBERS,
    ONE_OR_MORE,
    OPTIONAL,
    DType,
    Primitive,
    TensorType,
    Typed,
    broadcast,
    broadcast_shapes,
    declared,
    like_first,
    with_size,
)

INT32 = np.dtype(np.int32)


def _on_bits(name: str, label: DType = FLOAT) -> Primitive:
    """Integer arithmetic on the bits of 32-bit operands. The result's type is `label`."""

    def infer(a: Typed, b: Typed) -> TensorType:
        return TensorType(broadcast_shapes(a.shape, b.shape), label)

    return Primitive(name, [{FLOAT, INT32}] * 2, [], infer, None)


def _linear(x: Typed, weight: Typed, *_bias: Typed, transpose_b: bool, **_: Any) -> TensorType:
    return prims.MATMUL.infer(x, weight, transpose_a=False, transpose_b=transpose_b)


def _small_product(a: Typed, b: Typed) -> TensorType:
    return prims.MATMUL.infer(a, b, transpose_a=False, transpose_b=False)


def _raw_max_pool(x: Typed, places: Shape, **_: Any) -> TensorType:
    return prims.MAX_POOL.infer(x, places=places, channels_last=True)


def _xnn_conv(*operands: Typed, **attrs: Any) -> TensorType:
    return prims.CONV.infer(*operands, **attrs, channels_last=True)


def _topk_into(x: Typed, values: Typed) -> TensorType:
    return prims.TOPK.infer(x, count=values.shape[-1])


def _lookup(table: Typed, index: Typed) -> TensorType:
    return prims.TAKE.infer(table, index, axis=0)


def _number(*_operands: Typed, **_: Any) -> TensorType:
    return TensorType((), INT)


def _middle_mean(x: Typed) -> TensorType:
    return TensorType(with_size(with_size(x.shape, 1, 1), 2, 1), FLOAT)


# Memory that nothing writes, and memory that holds one number.
EMPTY = Primitive("empty", [], ["shape", "dtype"], declared, None)
FILL = Primitive("fill", [], ["shape", "dtype", "value"], declared, None)
COPY = Primitive("copy", [ANY], [], like_first, None)
# A concatenation whose parts are computed in their places in it.
ASSEMBLE = Primitive("assemble", [ANY], ["axis"], prims.CONCAT.infer, None, ONE_OR_MORE)

# A view of the first operand, once the second has been computed.
AFTER = Primitive("after", [ANY, ANY], [], like_first, None)

# The start of a loop, whose value is the index of its step. It takes the memory of each part of
# the state, then what each holds at first, and then the other tensors that the loop reads.
ENTER = Primitive("enter", [ANY], ["carried", "steps", "reverse"], _number, None, range(1 << 62))
# The entry of a sequence at a step.
ENTRY = Primitive("entry", [ANY, INTS], [], lambda x, _: TensorType(x.shape[1:], x.dtype), None)
# Memory for a loop's outputs; and (stack, output, step), which writes one there.
STACK = Primitive("stack", [], ["shape", "dtype"], declared, None)
PUT = Primitive("put", [ANY, ANY, INTS], [], _number, None)
# The end of a loop. It takes its `enter`, the next state, and then its `put`s.
REPEAT = Primitive("repeat", [ANY], [], _number, None, ONE_OR_MORE)

# An embedding, which fails on an index that is out of range.
LOOKUP = Primitive("lookup", [FLOATS, INTS | {INT32}], [], _lookup, None)
FLOOR_DIVIDE = Primitive("floor_divide", [INTS, INTS], [], broadcast, None)
# `topk`, with memory for the values that its kernel also writes.
TOPK_INTO = Primitive("topk_into", [NUMBERS, NUMBERS], [], _topk_into, None)

# A product of two matrices on ExecuTorch's own kernel.
SMALL_PRODUCT = Primitive("small_product", [FLOATS, FLOATS], [], _small_product, None)

# These take an optional bias, and `bounds` to clamp to or None. Images have their channels last.
LINEAR = Primitive("linear", [FLOATS] * 3, ["transpose_b", "bounds"], _linear, None, OPTIONAL)
_WINDOW = ["places", "stride", "padding", "dilation"]
XNN_CONV = Primitive(
    "xnn_conv", [FLOATS] * 3, [*_WINDOW, "groups", "bounds"], _xnn_conv, None, OPTIONAL
)
# The mean over each image.
MIDDLE_MEAN = Primitive("middle_mean", [FLOATS], [], _middle_mean, None)

# As XNNPACK computes them, which may lose a NaN.
RAW_EXP = Primitive("raw_exp", [FLOATS], [], like_first, None)
RAW_MAXIMUM = Primitive("raw_maximum", [FLOATS, FLOATS], [], broadcast, None)
RAW_MINIMUM = Primitive("raw_minimum", [FLOATS, FLOATS], [], broadcast, None)
RAW_MAX_POOL = Primitive("raw_max_pool", [FLOATS], [*_WINDOW, "kernel"], _raw_max_pool, None)

MASK_TO_BOOL = Primitive("mask_to_bool", [FLOATS], [], lambda x: TensorType(x.shape, BOOL), None)
ADD_BITS = _on_bits("add_bits")
SUB_BITS = _on_bits("sub_bits")
BITS_ABOVE = _on_bits("bits_above", INT32)
MUL_BITS = _on_bits("mul_bits")
MAXIMUM_BITS = _on_bits("maximum_bits")
MINIMUM_BITS = _on_bits("minimum_bits")
