"""A graph under a budget, which runs as a chain of segments. Those that are alike share a session.

A tensor that one segment hands to another stays in the shared arena. Only the bindings of its
readers refer to it, so it is freed when the last of them has run.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.heap import trim_heap
from trainmod.backends.onnxruntime import opening, shared_arena
from trainmod.backends.onnxruntime.binding import Binding, cpu_binding
from trainmod.backends.onnxruntime.cutting import CutGraph, Segment
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import ModelProto, TensorProto
from trainmod.backends.onnxruntime.parking import Parking, Spaces
from trainmod.backends.options import LoadOptions
from trainmod.module.manifest import Manifest

# What a plan counts: so many threads in each session, and the stack and queue of each.
PLANNED_THREADS = 8
THREAD_BYTES = 100_000
_NOTHING = np.zeros(1, np.uint8)


@dataclass(eq=False)
class _Link:
    """A segment, bound to its own tensors."""

    binding: Binding
    # The inputs that earlier links fill, and the outputs that are not results.
    received: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)
    outputs: list[_Output] = field(default_factory=list)
    # The tensors that are parked for it, with their offsets and shapes.
    parked: list[tuple[_Output, int, list[int]]] = field(default_factory=list)

    def clear(self) -> None:
        for name in self.received:
            self.binding.input(name, _NOTHING)
        for name in self.inner:
            self.binding.unsized_output(name)
        self.parked.clear()


@dataclass(frozen=True, slots=True)
class _Output:
    tensor: str
    dtype: str
    # The number of each link that reads it, and its name there.
    readers: list[tuple[int, str]]


class Chain:
    """The sessions of a cut graph, which are bound and run like one. See `Binding`."""

    def __init__(
        self,
        graph: CutGraph,
        manifest: Manifest,
        options: LoadOptions,
        settings: Callable[[], Any],
        gradients: Mapping[str, Array],
    ) -> None:
        """`settings` makes a session's options. A step has `gradients`, by their tensors' names."""
        shared_arena.release()
        trim_heap()
        self._size = manifest.working_memory or manifest.planned_peak or 0
        self._links: list[_Link] = []
        self._readers: dict[str, list[tuple[Binding, str]]] = defaultdict(list)
        # For each tensor, the link that writes it, and its name and position there.
        self._writers: dict[str, tuple[_Link, str, int]] = {}
        # Each result that has been bound, and whether the runtime allocates it.
        self._results: dict[str, bool] = {}
        self._sessions: dict[tuple[Any, ...], Any] = {}
        threads = _most_threads(manifest, len({id(x.model) for x in graph.segments}))
        dtypes = dict(graph.dtypes)
        for segment in graph.segments:
            declared = {slot: dtypes[segment.inputs[slot]] for slot in segment.undeclared}
            key = id(segment.model), *declared.values()
            if key not in self._sessions:
                model = segment.model + _declarations(declared)
                self._sessions[key] = _open(model, options, settings, threads, bool(gradients))
            session = self._sessions[key]
            dtypes |= {segment.outputs[x.name]: _dtype(x.type) for x in session.get_outputs()}
            self._add_link(segment, cpu_binding(session), dtypes, graph.results)
        self._writers = {name: self._writers[name] for name in graph.results}
        tensors = [(x.inputs.values(), x.outputs.values()) for x in graph.segments]
        sizes = {name: array.nbytes for name, array in gradients.items()}
        self._parking = Parking(Spaces(tensors, graph.results, sizes), gradients)
        weakref.finalize(self, shared_arena.release).atexit = False

    def _add_link(
        self, segment: Segment, binding: Binding, dtypes: Mapping[str, str], results: set[str]
    ) -> None:
        link = _Link(binding)
        for slot, tensor in segment.inputs.items():
            if tensor in self._writers:
                writer, _, position = self._writers[tensor]
                writer.outputs[position].readers.append((len(self._links), slot))
                link.received.append(slot)
            else:
                self._readers[tensor].append((binding, slot))
        for position, (name, tensor) in enumerate(segment.outputs.items()):
            binding.unsized_output(name)
            self._writers[tensor] = link, name, position
            link.outputs.append(_Output(tensor, dtypes[tensor], []))
            if tensor not in results:
                link.inner.append(name)
        self._links.append(link)

    def input(self, name: str, array: Array) -> None:
        for binding, slot in self._readers.get(name, ()):
            binding.input(slot, array)

    def output(self, name: str, array: Array) -> None:
        link, own_name, _ = self._writers[name]
        link.binding.output(own_name, array)
        self._results[name] = False

    def unsized_output(self, name: str) -> None:
        link, own_name, _ = self._writers[name]
        link.binding.unsized_output(own_name)
        self._results[name] = True

    def run(self) -> None:
        self._parking.spaces.claimed.clear()
        with shared_arena.reserved(self._size):
            try:
                for number in range(len(self._links)):
                    self._run_link(number)
            except BaseException:
                for link in self._links:
                    link.clear()
                raise

    def _run_link(self, number: int) -> None:
        link = self._links[number]
        arrays = [self._parking.get(start, shape, x.dtype) for x, start, shape in link.parked]
        for (output, *_), array in zip(link.parked, arrays, strict=True):
            for name in (name for reader, name in output.readers if reader == number):
                link.binding.input(name, array)
        link.binding.run()
        if number + 1 < len(self._links):
            for output, value in zip(link.outputs, link.binding.outputs(), strict=True):
                parked_for = self._park(output, value)
                for reader, name in output.readers:
                    if reader != parked_for:
                        self._links[reader].binding.value_input(name, value)
        link.clear()

    def _park(self, output: _Output, value: Any) -> int | None:
        """Park `value` if it has long to wait and there is room, and return for which link."""
        spaces = self._parking.spaces
        if (reader := spaces.readers.get(output.tensor)) is None:
            return None
        shape = value.shape()
        start = spaces.claim(output.tensor, math.prod(shape) * np.dtype(output.dtype).itemsize)
        if start is None:
            return None
        self._parking.put(start, value.numpy())
        self._links[reader].parked.append((output, start, shape))
        return reader

    def outputs(self) -> list[Any]:
        """As `Binding.outputs`, with None for those that were written to an array."""
        return [self._value(x) if is_unsized else None for x, is_unsized in self._results.items()]

    def _value(self, name: str) -> Any:
        link, _, position = self._writers[name]
        return link.binding.outputs()[position]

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
    model: bytes, options: LoadOptions, settings: Callable[[], Any], threads: int, is_step: bool
) -> Any:
    def limited() -> Any:
        chosen = settings()
        chosen.intra_op_num_threads = min(chosen.intra_op_num_threads, threads)
        shared_arena.join(chosen)
        return chosen

    if is_step:  # whose sessions are the ones that stay
        model = opening.in_own_format(model, options, limited())
        trim_heap()
    return opening.open_session(model, options, limited())


def _declarations(dtypes: Mapping[str, str]) -> bytes:
    """What adds these inputs, of any shape, to the model whose bytes it is appended to."""
    model = ModelProto()
    for name, dtype in dtypes.items():
        model.graph.input.add(name=name).type.tensor_type.elem_type = edit.type_code(dtype)
    return bytes(model.SerializeToString())


def _dtype(description: str) -> str:
    """NumPy's name for a type that the runtime describes as "tensor(float)" or the like."""
    return edit.DTYPES[TensorProto.DataType.Value(description.removeprefix("tensor(")[:-1].upper())]
