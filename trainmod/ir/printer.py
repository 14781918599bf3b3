"""A graph as text, one value a line in the order of its schedule. A loop's body is indented."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trainmod.ir.graph import Graph
from trainmod.ir.loops import SCAN, Body
from trainmod.ir.value import Value

# The line's type shows these already.
_IN_THE_TYPE = ("shape", "dtype", "count", "places")
_MOST_ENTRIES_SHOWN = 8


def format_graph(graph: Graph) -> str:
    numbers = numbered(graph)
    lines = []
    for value in graph:
        lines.append(format_value(value, numbers))
        if value.op is SCAN:
            lines += [f"    {line}" for line in format_graph(value["body"].graph).splitlines()]
    results = ", ".join(_reference(x, numbers) for x in graph.results)
    return "\n".join([*lines, f"return {results}\n"])


def numbered(graph: Graph) -> dict[Value, int]:
    return {value: number for number, value in enumerate(graph)}


def format_value(value: Value, numbers: Mapping[Value, int]) -> str:
    """Such as `%3: float32[batch, 1] = sum(%2, axes=(1,))`."""
    arguments = [_reference(x, numbers) for x in value.inputs]
    for name, attribute in value.attrs.items():
        if isinstance(attribute, np.ndarray):
            arguments.append(
                str(attribute.tolist()) if attribute.size <= _MOST_ENTRIES_SHOWN else "…"
            )
        elif isinstance(attribute, Body):
            arguments += [f"carried={attribute.carried}", f"scanned={attribute.scanned}"]
        elif name not in _IN_THE_TYPE and attribute is not None and attribute is not False:
            arguments.append(f"{name}={attribute!r}")
    kind = f"{value.dtype}{list(value.shape)}"
    return f"{_reference(value, numbers)}: {kind} = {value.op}({', '.join(arguments)})"


def _reference(value: Value, numbers: Mapping[Value, int]) -> str:
    return f"%{numbers.get(value, '?')}"
