"""One ONNX node as a value of a graph, for an operator that no primitive stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainmod.backends.onnxruntime.lower.builder import Builder
from trainmod.ir import dims
from trainmod.ir.primitive import ANY, ONE_OR_MORE, DType, Primitive, declared
from trainmod.ir.value import FLOAT, Value

NODE = Primitive("node", [ANY], ["kind", "fields", "shape", "dtype"], declared, None, ONE_OR_MORE)


def lower_node(b: Builder, value: Value, inputs: Sequence[str]) -> str:
    return b.node(value["kind"], *inputs, **dict(value["fields"]))


def node(
    kind: str, inputs: Sequence[Value], shape: dims.Shape, dtype: DType = FLOAT, **fields: Any
) -> Value:
    """One ONNX node. `fields` are its attributes, and its domain if that is not the default."""
    return Value(NODE, inputs, kind=kind, fields=tuple(fields.items()), shape=shape, dtype=dtype)
