"""What a lowering is given: each method's graphs, the first weights, and the manifest."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.value import Value
from trainmod.module.manifest import Manifest


@dataclass(frozen=True)
class JointMethod:
    """The graphs of one method. Their results are in the order of its entry in the manifest.

    Those of `training` are the outputs, the gradients, and each buffer's value after the step.
    An inference method's `training` is empty.
    Leaves of one name are the same tensor, in every graph. A graph may read state that only another
    method trains. Constants with the same contents share one array, in every graph of a program.
    """

    inputs: tuple[Value, ...]
    training: Graph
    evaluation: Graph

    def symbol_sources(self) -> dict[str, tuple[str, int]]:
        """The input and axis that each symbol is read from: not the labels, given a choice."""
        reads = Counter(
            value["name"]
            for y in self.evaluation.results
            for value in walk([y])
            if value.op is prims.INPUT
        )
        sources: dict[str, tuple[str, int]] = {}
        for x in sorted(self.inputs, key=lambda x: -reads[x["name"]]):
            for axis, size in enumerate(x.shape):
                if isinstance(size, dims.Symbol):
                    sources.setdefault(size.name, (x["name"], axis))
        return sources

    def needs(self, output: Value) -> tuple[str, ...]:
        """The inputs that `output` is computed from, or takes a size from."""
        values, sources = walk([output]), self.symbol_sources()
        names = {value["name"] for value in values if value.op is prims.INPUT}
        symbols = dims.symbols_in(tuple((v.shape, *v.attrs.values()) for v in values))
        names |= {sources[symbol][0] for symbol in symbols}
        return tuple(x["name"] for x in self.inputs if x["name"] in names)


@dataclass(frozen=True)
class Program:
    manifest: Manifest
    methods: dict[str, JointMethod]
    state: dict[str, np.ndarray[Any, Any]]
