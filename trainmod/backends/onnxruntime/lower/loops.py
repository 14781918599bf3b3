"""A loop as ONNX's Scan, which reads and writes each step's entries in place.

A Loop would gather each entry, and keep its outputs apart until it has joined them at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx

from trainmod.backends.onnxruntime.lower.builder import Builder, value_info
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value

LowerValues = Callable[[Builder, Graph, Mapping[Value, str]], dict[Value, str]]


def lower_scan(b: Builder, loop: Value, inputs: Sequence[str], lower: LowerValues) -> list[str]:
    """Add the node of `loop`, and return the names of its results. `lower` writes its body."""
    body = loop["body"]
    own = body.carried + body.scanned
    # The body reads what its steps share from the graph around it.
    names = [*(b.names.fresh() for _ in range(own)), *inputs[own:]]
    given = dict(zip(body.parameters, names, strict=True))
    with b.subgraph() as nodes:
        lowered = lower(b, body.graph, given)
        outputs = b.outputs(body.graph.results, lowered)
    graph = onnx.helper.make_graph(
        nodes,
        "step",
        [value_info(given[x], x.shape, x.dtype) for x in body.parameters[:own]],
        [value_info(name, x.shape, x.dtype) for name, x in outputs.items()],
    )
    attributes = {"body": graph, "num_scan_inputs": body.scanned}
    if loop["reverse"]:
        attributes["scan_input_directions"] = [1] * body.scanned
        if stacked := len(outputs) - body.carried:
            attributes["scan_output_directions"] = [1] * stacked
    return b.nodes_of("Scan", inputs[:own], len(outputs), **attributes)
