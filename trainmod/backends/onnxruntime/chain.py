"""A graph under a budget, which runs as a chain of segments. Those that are alike share a session.

A tensor that one segment hands to another stays in the shared arena. Only the bindings of its
readers refer to it, so it is freed when the last of them has run.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.heap import trim_heap
from trainmod.backends.onnxruntime import opening, shared_arena
from trainmod.backends.onnxruntime.binding import Binding, cpu_binding
from trainmod.backends.onnxruntime.format import edit, segments
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.backends.onnxruntime.format.proto import ModelProto, NodeProto, TensorProto
from trainmod.backends.onnxruntime.format.views import fold_views
from trainmod.backends.options import LoadOptions
from trainmod.module.manifest import Manifest, Port

# What a plan counts: so many threads in each session, and the stack and queue of each.
PLANNED_THREADS = 8
THREAD_BYTES = 80_000
_NOTHING = np.zeros(1, np.uint8)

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
    # ONNX's code for the element type of each tensor that is given.
    types: dict[str, int]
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
    types = {name: edit.type_code(x.dtype) for name, x in (*fed.items(), *inputs.items())}
    return CutGraph(sorted(found, key=lambda x: x.start), types, set(outputs)), fed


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


@dataclass(eq=False)
class _Link:
    binding: Binding
    # The inputs that earlier links fill.
    received: list[str] = field(default_factory=list)
    # Each output, and the inputs of later links that it goes to.
    readers: dict[str, list[tuple[Binding, str]]] = field(default_factory=dict)
    # The outputs that are not results.
    inner: list[str] = field(default_factory=list)

    def run(self) -> None:
        self.binding.run()
        for value, readers in zip(self.binding.outputs(), self.readers.values(), strict=True):
            for binding, name in readers:
                binding.value_input(name, value)
        self.clear()

    def clear(self) -> None:
        for name in self.received:
            self.binding.input(name, _NOTHING)
        for name in self.inner:
            self.binding.unsized_output(name)


class Chain:
    """The sessions of a cut graph, which are bound and run like one. See `Binding`."""

    def __init__(
        self,
        graph: CutGraph,
        manifest: Manifest,
        options: LoadOptions,
        settings: Callable[[], Any],
        *,
        stays: bool,
    ) -> None:
        """`settings` makes a session's options. One that `stays` is worth more time to open."""
        shared_arena.release()
        trim_heap()
        self._size = manifest.working_memory or 0
        self._links: list[_Link] = []
        self._readers: dict[str, list[tuple[Binding, str]]] = defaultdict(list)
        self._writers: dict[str, tuple[_Link, str]] = {}
        # Each result that has been bound, and whether the runtime allocates it.
        self._results: dict[str, bool] = {}
        self._sessions: dict[tuple[Any, ...], Any] = {}
        threads = _most_threads(manifest, len({id(x.model) for x in graph.segments}))
        types = dict(graph.types)
        for segment in graph.segments:
            declared = {slot: types[segment.inputs[slot]] for slot in segment.undeclared}
            key = id(segment.model), *declared.values()
            if key not in self._sessions:
                model = segment.model + _declarations(declared)
                self._sessions[key] = _open(model, options, settings, threads, stays=stays)
            for output in self._sessions[key].get_outputs():
                types[segment.outputs[output.name]] = _type_code(output.type)
            self._add_link(segment, cpu_binding(self._sessions[key]), graph.results)
        self._writers = {name: self._writers[name] for name in graph.results}
        weakref.finalize(self, shared_arena.release).atexit = False

    def _add_link(self, segment: Segment, binding: Binding, results: set[str]) -> None:
        link = _Link(binding)
        for slot, tensor in segment.inputs.items():
            if tensor in self._writers:
                writer, name = self._writers[tensor]
                writer.readers[name].append((binding, slot))
                link.received.append(slot)
            else:
                self._readers[tensor].append((binding, slot))
        for name, tensor in segment.outputs.items():
            binding.unsized_output(name)
            self._writers[tensor], link.readers[name] = (link, name), []
            if tensor not in results:
                link.inner.append(name)
        self._links.append(link)

    def input(self, name: str, array: Array) -> None:
        for binding, slot in self._readers.get(name, ()):
            binding.input(slot, array)

    def output(self, name: str, array: Array) -> None:
        link, own_name = self._writers[name]
        link.binding.output(own_name, array)
        self._results[name] = False

    def unsized_output(self, name: str) -> None:
        link, own_name = self._writers[name]
        link.binding.unsized_output(own_name)
        self._results[name] = True

    def run(self) -> None:
        with shared_arena.reserved(self._size):
            try:
                for link in self._links:
                    link.run()
            except BaseException:
                for link in self._links:
                    link.clear()
                raise

    def outputs(self) -> list[Any]:
        """As `Binding.outputs`, with None for those that were written to an array."""
        return [self._value(x) if is_unsized else None for x, is_unsized in self._results.items()]

    def _value(self, name: str) -> Any:
        link, own_name = self._writers[name]
        return link.binding.outputs()[[*link.readers].index(own_name)]

    def finish(self, *, runs_again: bool) -> None:
        """Free the last run's values, and the arena's pages too unless it soon `runs_again`."""
        for name in [name for name, is_unsized in self._results.items() if is_unsized]:
            self.unsized_output(name)
        if not runs_again:
            shared_arena.release()


def _most_threads(manifest: Manifest, sessions: int) -> int:
    """The threads that the plan counted, and as many more as the rest of the budget pays for."""
    spare = (manifest.max_memory or 0) - (manifest.planned_peak or 0)
    graphs = 2 * len(manifest.methods)
    return PLANNED_THREADS + max(spare, 0) // (graphs * sessions * THREAD_BYTES)


def _open(
    model: bytes, options: LoadOptions, settings: Callable[[], Any], threads: int, *, stays: bool
) -> Any:
    def limited() -> Any:
        chosen = settings()
        chosen.intra_op_num_threads = min(chosen.intra_op_num_threads, threads)
        shared_arena.join(chosen)
        return chosen

    if stays:
        model = opening.in_own_format(model, options, limited())
        trim_heap()
    return opening.open_session(model, options, limited())


def _declarations(types: Mapping[str, int]) -> bytes:
    """What adds these inputs, of any shape, to the model whose bytes it is appended to."""
    model = ModelProto()
    for name, code in types.items():
        model.graph.input.add(name=name).type.tensor_type.elem_type = code
    return bytes(model.SerializeToString())


def _type_code(description: str) -> int:
    """ONNX's code for a type that the runtime describes as "tensor(float)" or the like."""
    return int(TensorProto.DataType.Value(description.removeprefix("tensor(")[:-1].upper()))
