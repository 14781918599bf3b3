"""Slices of constants as views of their arrays, in place of the nodes that would copy them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import NodeProto


def fold_views(
    nodes: Iterable[NodeProto], constants: Mapping[str, Array], outputs: Container[str]
) -> tuple[list[NodeProto], dict[str, Array]]:
    """The nodes but those that take rows of a constant, and `constants` with such rows added.

    The nodes that read equal slices are changed to read one.
    """
    kept, arrays = [], dict(constants)
    firsts: dict[tuple[str, ...], str] = {}
    renamed: dict[str, str] = {}
    for node in nodes:
        if not renamed.keys().isdisjoint(node.input):
            node.input[:] = [renamed.get(name, name) for name in node.input]
        for inner in edit.subgraphs(node):
            edit.rename(inner, renamed)
        rows = _rows(node, arrays) if node.op_type == "Slice" else None
        if rows is None or node.output[0] in outputs:
            kept.append(node)
        else:
            name = renamed[node.output[0]] = firsts.setdefault(tuple(node.input), node.output[0])
            arrays.setdefault(name, rows)
    return kept, arrays


def _rows(node: NodeProto, arrays: Mapping[str, Array]) -> Array | None:
    """What a Slice gives, if that is one run of a constant's memory."""
    if not all(name in arrays for name in node.input):
        return None
    match [arrays[name].tolist() for name in node.input[1:]]:
        case [[start], [end], [0], [1]] if arrays[node.input[0]].flags.c_contiguous:
            return arrays[node.input[0]][start:end]
    return None
