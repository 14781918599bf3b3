"""The one place to look an ONNX operator up.

An operator has a function in its family's file. Failing that, if ONNX defines it as a function of
other operators, as it does Attention, that definition is run.
"""

from __future__ import annotations

import importlib
from typing import Any

import onnx
from onnx.defs import OpSchema

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import Node, UnsupportedError
from trainmod.frontends.onnx.operators.registry import OPERATORS, Operator
from trainmod.frontends.onnx.parsing import MalformedError

OLDEST_OPSET, NEWEST_OPSET = 7, 29
FAMILIES = (
    *("activations", "control", "convolution", "elementwise", "indexing", "losses", "microsoft"),
    *("ml", "normalization", "pooling", "products", "quantised", "randomness", "recurrent"),
    *("reductions", "resampling", "scans", "sequences", "shapes", "signals"),
)
# They choose a precision, or matter only to types that are refused.
_IGNORED_ATTRIBUTES = ("stash_type", "precision", "saturate", "round_mode")
_TYPE_ATTRIBUTES = ("to", "dtype")

for _family in FAMILIES:
    importlib.import_module(f"{__package__}.{_family}")


def lookup(op: str) -> Operator | None:
    """The operator's own function, if it has one."""
    return OPERATORS.get(op)


def schema_of(op: str, opset: int) -> OpSchema | None:
    domain, _, name = op.rpartition(".")
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def prepare(node: Node) -> None:
    """Refuse a node that cannot be run, and drop from it what running does not need."""
    operator, schema = lookup(node.op), schema_of(node.op, node.opset)
    if schema is not None and not schema.domain:
        _check_against(schema, node)
    if operator is None:
        if not (node.proto and _is_standard_function(schema)):
            raise node.unsupported("trainmod does not have this operator")
        return
    node.proto = b""
    while node.inputs and not node.inputs[-1]:
        node.inputs.pop()
    for name in _IGNORED_ATTRIBUTES:
        node.attributes.pop(name, None)
    call = {"call": None} if "call" in operator.signature.parameters else {}
    try:
        operator.signature.bind(*node.inputs, **node.attributes, **call)
        for name in node.attributes.keys() & _TYPE_ATTRIBUTES:
            dtypes.dtype_of(node.attributes[name])
    except TypeError as error:
        raise node.unsupported(
            f"it has other inputs or attributes than expected ({error})"
        ) from None
    except UnsupportedError as error:
        raise node.unsupported(str(error)) from None


def _is_standard_function(schema: Any) -> bool:
    if schema is None or schema.domain:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def _check_against(schema: OpSchema, node: Node) -> None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise MalformedError(f"{node} has {len(node.inputs)} inputs")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attributes:
            raise MalformedError(f"{node} lacks the attribute {name!r}")
    oldest = schema_of(node.op, OLDEST_OPSET)
    is_too_old = oldest is not None and schema.since_version < oldest.since_version
    is_too_new = schema.since_version > NEWEST_OPSET and node.op in OPERATORS
    if is_too_old or is_too_new or (node.op == "Scan" and node.opset < 9):
        raise node.unsupported(
            f"it has the form of opset {schema.since_version}, which onnx.version_converter can "
            f"change to one from 9 to {NEWEST_OPSET}"
        )
