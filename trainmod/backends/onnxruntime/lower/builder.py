"""Writing ONNX nodes: their names, their constants, and sizes that are known only at run time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import onnx

from trainmod.arrays import Array
from trainmod.extents import Extent
from trainmod.ir import dims
from trainmod.ir.value import INT, Value

_ARITHMETIC = {"+": "Add", "*": "Mul", "%": "Mod", "max": "Max", "min": "Min"}
_DEFAULTS = (("transA", 0), ("transB", 0))


class Names:
    """The names and constants of all of a program's graphs."""

    def __init__(self, reserved: Set[str]) -> None:
        self.constants: dict[str, Array] = {}
        self._reserved = reserved
        self._numbers = itertools.count()
        self._known: dict[Any, str] = {}

    def fresh(self) -> str:
        return f"/{next(self._numbers)}"

    def constant(self, array: Array, fqn: str | None = None) -> str:
        """Store `array` once, under `fqn` if that is free, and return its name."""
        small = fqn is None and array.nbytes <= 256
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        if key not in self._known:
            if fqn is None or fqn in self._reserved or fqn in self.constants:
                name = self.fresh()
            else:
                name = fqn
            self._known[key] = name
            self.constants[name] = array
        return self._known[key]


class Builder:
    """The nodes of one graph. Each method adds some, and returns the name of their result."""

    def __init__(self, names: Names, symbol_sources: Mapping[str, tuple[str, int]]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._outermost = self.nodes
        self.names = names
        self._symbol_sources = symbol_sources
        self._extents: dict[Extent, str] = {}

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes_of(op, inputs, 1, **attributes)[0]

    def nodes_of(self, op: str, inputs: Iterable[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.names.fresh() for _ in range(count)]
        # An attribute costs a session a fifth of what a node does.
        attributes = {key: x for key, x in attributes.items() if (key, x) not in _DEFAULTS}
        self.nodes.append(
            onnx.helper.make_node(op, list(inputs), outputs, outputs[0], **attributes)
        )
        return outputs

    def subgraph(self) -> contextlib.AbstractContextManager[list[onnx.NodeProto]]:
        """Gather the nodes that are added meanwhile, but for those that compute sizes."""
        return self._adding_to([])

    @contextlib.contextmanager
    def _adding_to(self, nodes: list[onnx.NodeProto]) -> Iterator[list[onnx.NodeProto]]:
        before, self.nodes = self.nodes, nodes
        yield nodes
        self.nodes = before

    def outputs(self, results: Iterable[Value], lowered: Mapping[Value, str]) -> dict[str, Value]:
        """Each of a graph's results by its name. An output needs a node and a name of its own."""
        outputs: dict[str, Value] = {}
        for value in results:
            name = lowered[value]
            if not value.inputs or name in outputs:
                name = self.node("Identity", name)
            outputs[name] = value
        return outputs

    def top_k(self, x: str, count: dims.Dim, **attributes: Any) -> tuple[str, str]:
        """The values and the indices of a TopK."""
        values, indices = self.nodes_of("TopK", [x, self.vector(count)], 2, **attributes)
        return values, indices

    def slice(self, x: str, *, axis: int, start: dims.Dim, end: dims.Dim, step: int) -> str:
        return self.node("Slice", x, *map(self.vector, (start, end, axis, step)))

    def prefix(self, x: str, count: str, length: str) -> str:
        """The first `count` entries of the vector `x`. The symbol `length` is their number."""
        self._extents[length] = self.node("Unsqueeze", count, self.vector(0))
        return self.node("Slice", x, self.vector(0), self._extents[length])

    def literal(self, value: Any, dtype: np.dtype[Any] = INT) -> str:
        return self.names.constant(np.asarray(value).astype(dtype))

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def vector(self, *sizes: dims.Dim) -> str:
        if dims.is_static(*sizes):
            return self.literal(sizes)
        with self._adding_to(self._outermost):
            parts = [self._extent(dims.to_extent(size)) for size in sizes]
            return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def scalar(self, size: dims.Dim) -> str:
        if dims.is_static(size):
            return self.literal(size)
        return self.node("Squeeze", self.vector(size))

    def _extent(self, extent: Extent) -> str:
        """Compute `extent` as a vector of one entry."""
        if isinstance(extent, int):
            return self.literal([extent])
        if extent not in self._extents:
            if isinstance(extent, str):
                source, axis = self._symbol_sources[extent]
                name = self.node("Shape", source, start=axis, end=axis + 1)
            else:
                operation, left, right = extent
                a, b = self._extent(left), self._extent(right)
                if operation == "//":  # Div truncates, where Python rounds down
                    name = self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
                else:
                    name = self.node(_ARITHMETIC[operation], a, b)
            self._extents[extent] = name
        return self._extents[extent]
