"""One graph as ONNX, with neighbouring primitives joined where one operator does both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.edit import MICROSOFT
from trainmod.backends.onnxruntime.lower import stored
from trainmod.backends.onnxruntime.lower.builder import Builder, Names
from trainmod.backends.onnxruntime.lower.fusions import fuse
from trainmod.backends.onnxruntime.lower.loops import lower_scan
from trainmod.backends.onnxruntime.lower.operators import lower_value, product
from trainmod.backends.onnxruntime.lower.raw_node import node
from trainmod.ir import dims, loops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.ops import DType
from trainmod.ir.outputs import output_shape
from trainmod.ir.plain import PlainModel
from trainmod.ir.program import JointMethod
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.sink_reshapes import sink_reshapes


def lower_graph(
    title: str,
    method: JointMethod | PlainModel,
    graph: Graph,
    own_state: Sequence[str],
    state: Mapping[str, Array],
    names: Names,
    *,
    in_order: bool = False,
) -> onnx.GraphProto:
    """Write `graph`. It takes the batch, `own_state`, and any other state that it reads."""
    graph = prepared(graph, in_order=in_order)
    b = Builder(names, method.symbol_sources())
    lowered = lower_values(b, graph, {})
    outputs = b.outputs(graph.results, lowered)
    read = [value["name"] for value in graph if value.op is prims.STATE]
    ports = [_value_info(x["name"], x.shape, x.dtype) for x in method.inputs]
    for fqn in dict.fromkeys([*own_state, *read]):
        ports.append(_value_info(fqn, state[fqn].shape, state[fqn].dtype))
    results = [_value_info(name, output_shape(x, name), x.dtype) for name, x in outputs.items()]
    # With its shape, a session can compute one of these straight into a gradient's array.
    reshaped = dict.fromkeys(x.inputs[0] for x in graph.results if x.op is prims.RESHAPE)
    known = [
        _value_info(lowered[x], x.shape, x.dtype)
        for x in reshaped
        if x.op in (prims.MATMUL, prims.ADD, prims.TRANSPOSE)
        and dims.is_static(*x.shape)
        and lowered[x] not in outputs
    ]
    return onnx.helper.make_graph(b.nodes, title, ports, results, value_info=known)


def prepared(graph: Graph, *, in_order: bool) -> Graph:
    """`graph` in what has nodes. One that is to run `in_order`, unoptimised, needs fewer."""
    graph = stored.expand(graph, in_order=in_order)
    return sink_reshapes(graph).replace(_fused_product) if in_order else fuse(graph)


def _fused_product(value: Value) -> Value | None:
    """A batched product that reads a side transposed, which the optimisers would have fused."""
    if value.op is not prims.MATMUL or value.rank == 2 or 0 in value.inputs[0].shape:
        return None
    flags = {"transA": int(value["transpose_a"]), "transB": int(value["transpose_b"])}
    if not any(flags.values()):
        return None
    return node("FusedMatMul", value.inputs, value.shape, FLOAT, domain=MICROSOFT, **flags)


def lower_values(b: Builder, graph: Graph, given: Mapping[Value, str]) -> dict[Value, str]:
    """Add the nodes of `graph` in its order, and return the name of each value that has one.

    A loop has that of its first result. `given` names the parameters of a loop's body.
    """
    sums, splits = _sums_of_products(graph), _splits(graph)
    absorbed = {matmul for matmul, _ in sums.values()}
    lowered = dict(given)
    results_of: dict[Value, list[str]] = {}
    for value in graph:
        if value in absorbed or value in lowered:
            continue
        if value in sums:
            matmul, addend = sums[value]
            lowered[value] = product(b, matmul, [lowered[x] for x in (*matmul.inputs, addend)])
        elif value in splits:
            parts, axis = splits[value], value["axis"]
            inputs = lowered[value.inputs[0]], b.vector(*(part.shape[axis] for part in parts))
            lowered |= zip(parts, b.nodes_of("Split", inputs, len(parts), axis=axis), strict=True)
        elif value.op is loops.SCAN:
            operands = [lowered[x] for x in value.inputs]
            results_of[value] = lower_scan(b, value, operands, lower_values)
            lowered[value] = results_of[value][0]
        elif value.op is loops.RESULT:
            lowered[value] = results_of[value.inputs[0]][value["index"]]
        else:
            lowered[value] = lower_value(b, value, [lowered[x] for x in value.inputs])
    return lowered


def _value_info(name: str, shape: dims.Shape, dtype: DType) -> onnx.ValueInfoProto:
    sizes = [size if dims.is_static(size) else str(size) for size in shape]
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(dtype), sizes
    )


def _sums_of_products(graph: Graph) -> dict[Value, tuple[Value, Value]]:
    """Find each `matmul + addend` that one Gemm can compute."""
    uses, found = graph.uses(), {}
    for value in graph:
        if value.op is prims.ADD and value.rank == 2:
            for matmul, addend in (value.inputs, value.inputs[::-1]):
                if matmul.op is prims.MATMUL and uses[matmul] == 1 and matmul.shape == value.shape:
                    found[value] = (matmul, addend)
    return found


def _splits(graph: Graph) -> dict[Value, list[Value]]:
    """The slices that together are all of one tensor, and that one Split can make at once.

    That would copy all of a weight, or hold until the backward pass the slices that it repeats.
    """
    slices_of = defaultdict(list)
    for value in graph:
        if value.op is prims.SLICE and value["step"] == 1 and not _is_weight(value.inputs[0]):
            slices_of[value.inputs[0], value["axis"]].append(value)
    found: dict[Value, list[Value]] = {}
    for (whole, axis), slices in slices_of.items():
        parts, end = [], 0
        for part in sorted(slices, key=lambda part: dims.example_of(part["start"])):
            if part["start"] == end:
                parts.append(part)
                end += part.shape[axis]
        is_repeated = len({(part["start"], part["count"]) for part in slices}) < len(slices)
        if end == whole.shape[axis] and len(parts) > 1 and not is_repeated:
            found |= dict.fromkeys(parts, parts)
    return found


def _is_weight(value: Value) -> bool:
    while value.op is prims.RESHAPE:
        value = value.inputs[0]
    return not value.inputs and value.op not in (prims.INPUT, loops.PARAMETER)
