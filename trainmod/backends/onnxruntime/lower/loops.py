"""A loop as ONNX's Scan, which reads and writes each step's entries in place.

A Loop would gather each entry, and keep its outputs apart until it has joined them at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx

from trainmod.backends.onnxruntime.lower.builder import Builder
from trainmod.ir import dims
from trainmod.ir.graph import Graph
from trainmod.ir.intervals import interval_of
from trainmod.ir.primitive import Typed
from trainmod.ir.value import Value

LowerValues = Callable[[Builder, Graph, Mapping[Value, str]], dict[Value, str]]
Ports = Iterable[tuple[str, Typed]]


def lower_scan(b: Builder, loop: Value, inputs: Sequence[str], lower: LowerValues) -> list[str]:
    """Add the nodes of `loop`, and return the names of its results. `lower` writes its body."""
    steps, body = loop["steps"], loop["body"]
    if interval_of(steps, {}).low > 0:
        return _scan(b, loop, inputs, lower)
    # Scan fails on sequences that are empty.
    types = body.result_types(steps)
    with b.subgraph() as nodes:
        usual = _graph(nodes, [], zip(_scan(b, loop, inputs, lower), types, strict=True))
    with b.subgraph() as nodes:
        names = [b.node("Identity", name) for name in inputs[: body.carried]]
        for shape, dtype in types[body.carried :]:
            names.append(b.node("Expand", b.literal(0, dtype), b.vector(*shape)))
        empty = _graph(nodes, [], zip(names, types, strict=True))
    has_steps = b.node("Less", b.scalar(0), b.scalar(steps))
    return b.nodes_of("If", [has_steps], len(types), then_branch=usual, else_branch=empty)


def _scan(b: Builder, loop: Value, inputs: Sequence[str], lower: LowerValues) -> list[str]:
    body = loop["body"]
    own = body.carried + body.scanned
    # The body reads what its steps share from the graph around it.
    names = [*(b.names.fresh() for _ in range(own)), *inputs[own:]]
    given = dict(zip(body.parameters, names, strict=True))
    with b.subgraph() as nodes:
        outputs = b.outputs(body.graph.results, lower(b, body.graph, given))
    graph = _graph(nodes, zip(names[:own], body.parameters, strict=False), outputs.items())
    attributes = {"body": graph, "num_scan_inputs": body.scanned}
    if loop["reverse"]:
        attributes["scan_input_directions"] = [1] * body.scanned
        if stacked := len(outputs) - body.carried:
            attributes["scan_output_directions"] = [1] * stacked
    return b.nodes_of("Scan", inputs[:own], len(outputs), **attributes)


def _graph(nodes: Sequence[onnx.NodeProto], inputs: Ports, outputs: Ports) -> onnx.GraphProto:
    return onnx.helper.make_graph(nodes, "body", _declared(inputs), _declared(outputs))


def _declared(ports: Ports) -> list[onnx.ValueInfoProto]:
    """Dynamic sizes get no names, as one name may mean another size in another method."""
    return [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(x.dtype),
            [size if dims.is_static(size) else None for size in x.shape],
        )
        for name, x in ports
    ]
