"""Making a model of each segment of a graph, for a `Chain` to open."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime import opening
from trainmod.backends.onnxruntime.format import edit, segments
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.backends.onnxruntime.format.proto import ModelProto, NodeProto, TensorProto
from trainmod.backends.onnxruntime.format.views import fold_views
from trainmod.module.manifest import Port

# A tensor of the whole graph for each of a segment's own names.
Names = dict[str, str]


@dataclass(frozen=True)
class Segment:
    start: int
    # Alike segments have the same bytes. These lack the inputs that are `undeclared`.
    model: bytes
    undeclared: list[str]
    inputs: Names
    outputs: Names


@dataclass(frozen=True)
class CutGraph:
    segments: list[Segment]
    # Of the batch and the weights.
    dtypes: dict[str, str]
    results: set[str]


def cut(
    program: LoadedProgram,
    model: ModelProto,
    inputs: Mapping[str, Port],
    outputs: Sequence[str],
    *,
    splits: bool,
) -> tuple[CutGraph, dict[str, Array]]:
    """A pruned `model` in segments, or as one, and the weights that they take as further inputs."""
    constants = program.constants | {x.name: _array(x) for x in model.graph.initializer}
    nodes, constants = fold_views(model.graph.node, constants, set(outputs))
    program = dataclasses.replace(program, constants=constants)
    groups = (segments.split if splits else segments.whole)(nodes, outputs)
    found = [x for group in groups for x in _segments(program, model, nodes, group, inputs)]
    read = {tensor for segment in found for tensor in segment.inputs.values()}
    fed = {name: x for name, x in (program.state | constants).items() if name in read}
    dtypes = {name: array.dtype.name for name, array in fed.items()}
    dtypes |= {name: port.dtype for name, port in inputs.items()}
    return CutGraph(sorted(found, key=lambda x: x.start), dtypes, set(outputs)), fed


def _array(tensor: TensorProto) -> Array:
    """One of the constants that a folder keeps in its graphs."""
    return np.frombuffer(tensor.raw_data, edit.DTYPES[tensor.data_type]).reshape(tensor.dims)


def _segments(
    program: LoadedProgram,
    whole: ModelProto,
    nodes: Sequence[NodeProto],
    group: segments.Group,
    ports: Mapping[str, Port],
) -> Iterator[Segment]:
    """The members of `group`. Their model is the first one's nodes."""
    slots = {
        column: column[0] if len(set(column)) == 1 else f"trainmod/slot/{number}"
        for number, column in enumerate(dict.fromkeys(group.inputs))
    }
    model = ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
    model.graph.name = whole.graph.name
    model.graph.node.extend(nodes[position] for position in group.members[0])
    _rename_reads(model.graph.node, map(slots.__getitem__, group.inputs))
    read, outputs = set(slots.values()), [column[0] for column in group.outputs]
    ports = {name: port for name, port in ports.items() if name in read}
    data, fed = opening.with_weights(program, model, read, ports, outputs)
    inline = program.constants.keys() - fed.keys()
    slots = {column: slot for column, slot in slots.items() if slot not in inline}
    undeclared = [slot for slot in slots.values() if slot not in fed and slot not in ports]
    for number, member in enumerate(group.members):
        inputs = {slot: column[number] for column, slot in slots.items()}
        written = {column[0]: column[number] for column in group.outputs}
        yield Segment(member.start, data, undeclared, inputs, written)


def _rename_reads(nodes: Sequence[NodeProto], names: Iterator[str]) -> None:
    """Give each read from outside `nodes` the next name. A subgraph's are the same in any case."""
    written = {name for node in nodes for name in node.output}
    for node in nodes:
        reads = (name if name in written else next(names) for name in edit.reads(node))
        renamed = iter([*reads])
        node.input[:] = [name and next(renamed) for name in node.input]
