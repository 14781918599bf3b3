"""Readable names for a graph's tensors, as paths among a module's attributes."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection

from torch import nn

from trainmod.frontends.onnx.graph import Node
from trainmod.frontends.onnx.uses import Uses

# What exporters call the tensors that they make up.
_GENERATED = re.compile(
    r"\d+|onnx::.*|.*_output_\d+.*|_v_\d+|(val|const|[Cc]onstant|ortshared)(_.*|\d*)|.*[/_]Const.*"
    r"|(scalar_tensor|convert_element_type|lifted_tensor|transpose|permute|_to_copy)(_\w+)?"
    r"|\w+_cast(_\d+)?"
)
# TensorFlow names a weight for the operation that reads it, as in "dense/BiasAdd/ReadVariableOp:0".
_READ = re.compile(r"(/(ReadVariableOp|resource|read)(_\d+)?)*(:\d+)?(__\d+)?$")
_OPERATION = re.compile(r"([A-Z]\w*|convolution|depthwise|mul|add|sub|split)(_\d+)?")
_AFFINE = {"Mul": "weight", "Add": "bias"}
_TAKEN = {*dir(nn.Module()), "plan"}


def is_generated(name: str) -> bool:
    return _GENERATED.fullmatch(name) is not None


def identifier(name: str, taken: Collection[str]) -> str:
    """`name` as a Python identifier that is not among `taken`."""
    text = re.sub(r"\W+", "_", name.removesuffix(":0"), flags=re.ASCII)
    text = text if text.isidentifier() else f"input_{text}"
    while keyword.iskeyword(text) or text in taken:
        text += "_"
    return text


def suggest(name: str, uses: Uses, constants: Collection[str]) -> str:
    """A dotted name for the constant `name`: its own, or one from the layer that reads it."""
    if not is_generated(name):
        return _own_name(name, uses)
    for use in reversed(uses.of[name]):
        if use.parameter in (*use.roles.weights, *use.roles.fixed):
            role = "weight" if use.parameter == "x" else use.parameter
            return f"{_layer(use.node, uses, constants)}.{role}"
    if (product := uses.product_biased_by(name)) is not None:
        return f"{_layer(product, uses, constants)}.bias"
    for use in reversed(uses.of[name]):
        if use.node.op in _AFFINE and (use.node.scope or use.node.name.count("/") > 1):
            role = "weight_scale" if name in uses.fixed else _AFFINE[use.node.op]
            return f"{_scope(use.node)}.{role}"
    return name.replace("/", ".")


def _own_name(name: str, uses: Uses) -> str:
    *layer, last = _READ.sub("", name).split("/")
    if layer and ":" in name and _OPERATION.fullmatch(last):
        for use in uses.of[name]:
            is_weight = use.parameter in use.roles.weights
            last = use.parameter if is_weight else _AFFINE.get(use.node.op, last)
    return ".".join([*layer, last])


def _layer(node: Node, uses: Uses, constants: Collection[str]) -> str:
    """The name of the layer that `node` computes, from its bias or else from the node itself."""
    adds = [use.node for use in uses.of[node.outputs[0]] if use.node.op == "Add"]
    for name in (x for each in (node, *adds) for x in each.inputs):
        if name in constants and name.endswith(".bias"):
            return name.removesuffix(".bias")
    return _scope(node)


def _scope(node: Node) -> str:
    if node.scope:
        return node.scope
    parts = [part for part in node.name.split("/") if part]
    # PyTorch writes the first entry of the Sequential "features" as "/features/features.0".
    scopes = parts[:-1] or parts
    pairs = zip(scopes, [*scopes[1:], ""], strict=True)
    return ".".join(part for part, after in pairs if not after.startswith(f"{part}.")) or node.op


class Paths:
    """Hands out attribute paths, of which none is another's or lies inside another's."""

    def __init__(self) -> None:
        self._leaves: set[str] = set()
        self._branches: set[str] = set()

    def claim(self, wanted: str) -> str:
        parts = [re.sub(r"[^\w-]+", "_", part) for part in wanted.split(".") if part] or ["tensor"]
        path = ""
        for position, part in enumerate(parts, start=1):
            is_last = position == len(parts)
            start = path + (f"{part}_" if part in _TAKEN else part)
            path, number = start, 0
            while path in self._leaves or (is_last and path in self._branches):
                number += 1
                path = f"{start}_{number}"
            (self._leaves if is_last else self._branches).add(path)
            path += "."
        return path.removesuffix(".")
