"""Copies that keep ONNX Runtime's optimisers from breaking a valid graph.

It folds transposes and scalings into the MatMul beside them, and some builds then lose track of
what else reads them. An app's session has those optimisers on, so the graph itself must avoid this.
"""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.backends.onnxruntime.lower.builder import Builder
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value


def for_scaling(b: Builder, value: Value, inputs: Sequence[str]) -> Sequence[str]:
    """The inputs of a `mul` or `div`, copied if it scales what was scaled before.

    Once this scaling is folded, the earlier one is deleted as soon as another MatMul takes it in.
    """
    if value.rank <= 2 or not _is_scaling(value):
        return inputs
    pairs = zip(inputs, value.inputs, strict=True)
    return [_copy(b, name) if _is_scaling(_before_moves(x)) else name for name, x in pairs]


def for_product(b: Builder, value: Value, inputs: Sequence[str]) -> Sequence[str]:
    """The inputs of a batched product, with one copied if both come from one tensor.

    A transpose that is both sides is counted off twice, and the file then fails to load.
    """
    left, right = map(_before_moves_and_scalings, value.inputs)
    return (inputs[0], _copy(b, inputs[1])) if left is right else inputs


def _copy(b: Builder, x: str) -> str:
    return b.node("Sum", x)  # the optimisers would remove an Identity


def _is_scaling(value: Value) -> bool:
    is_product = value.op in (prims.MUL, prims.DIV) and value.dtype == FLOAT
    return is_product and any(dims.numel(x.shape) == 1 for x in value.inputs)


def _before_moves(value: Value) -> Value:
    while value.op in (prims.TRANSPOSE, prims.RESHAPE):
        value = value.inputs[0]
    return value


def _before_moves_and_scalings(value: Value) -> Value:
    while _is_scaling(value := _before_moves(value)):
        first, second = value.inputs
        value = first if dims.numel(second.shape) == 1 else second
    return value
