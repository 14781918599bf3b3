"""What a lowering is given for a standalone export: plain models, which keep nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from trainmod.ir import dims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class PlainModel:
    """One graph, with no leaves but `inputs` and frozen ones.

    Its results are `outputs`. With a `fallback`, which is one of the inputs, there is one more, a
    bool: where that is true, the last output is the fallback, bit for bit, in place of its result.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[str, ...]
    graph: Graph
    fallback: Value | None = None
    # The input and axis that each symbol is read from, and the sizes that the graph accepts.
    sources: dict[str, tuple[str, int]]
    bounds: dims.Bounds
    # What it means when a `check` fails, for a runtime that can say so.
    reasons: dict[Value, str]

    def symbol_sources(self) -> dict[str, tuple[str, int]]:
        return self.sources


@dataclass(frozen=True, kw_only=True)
class PlainProgram:
    # By the names of their files, less the suffix.
    models: dict[str, PlainModel]
    # Whether there are frozen weights, which then go in one file for all the models.
    shares_weights: bool
    # Whether the graphs save memory only if they run as they are, and whether there is a limit.
    in_order: bool
    has_budget: bool


class WrittenFiles(NamedTuple):
    # The names of each model's file, and of the frozen weights' if there is one.
    models: dict[str, str]
    weights: str | None
    # What a client must set for the planned memory, as plain data under the runtime's own names.
    options: dict[str, Any]
