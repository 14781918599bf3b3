"""One graph as ONNX, with neighbouring primitives joined where one operator does both."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import onnx

from trainmod.exporter.ir import dims
from trainmod.exporter.ir.evaluate import Array
from trainmod.exporter.ir.ops import DType
from trainmod.exporter.ir.program import Method
from trainmod.exporter.ir.value import Value, count_uses, walk
from trainmod.exporter.onnx.builder import Builder, Names
from trainmod.exporter.onnx.operators import lower_value, product


def lower_graph(
    title: str,
    method: Method,
    results: Sequence[Value],
    own_state: Sequence[str],
    state: Mapping[str, Array],
    names: Names,
) -> onnx.GraphProto:
    b = Builder(names, method.symbol_sources())
    values, uses = walk(results), count_uses(results)
    sums, splits = _sums_of_products(values, uses), _splits(values)
    absorbed = {matmul for matmul, _ in sums.values()}
    lowered: dict[Value, str] = {}
    for value in values:
        if value in absorbed or value in lowered:
            continue
        if value in sums:
            matmul, addend = sums[value]
            lowered[value] = product(b, matmul, [lowered[x] for x in (*matmul.inputs, addend)])
        elif value in splits:
            parts, axis = splits[value], value["axis"]
            inputs = lowered[value.inputs[0]], b.vector(*(part.shape[axis] for part in parts))
            lowered |= zip(parts, b.nodes_of("Split", inputs, len(parts), axis=axis), strict=True)
        else:
            lowered[value] = lower_value(b, value, [lowered[x] for x in value.inputs])

    outputs: dict[str, Value] = {}
    for value in results:
        is_own = value.inputs and lowered[value] not in outputs
        outputs[lowered[value] if is_own else b.node("Identity", lowered[value])] = value
    read = [value["name"] for value in values if value.op == "state"]
    return onnx.helper.make_graph(
        b.nodes,
        title,
        [_port(x["name"], x.shape, x.dtype) for x in method.inputs]
        + [_port(n, state[n].shape, state[n].dtype) for n in dict.fromkeys([*own_state, *read])],
        [_port(name, value.shape, value.dtype) for name, value in outputs.items()],
    )


def _port(name: str, shape: dims.Shape, dtype: DType) -> onnx.ValueInfoProto:
    sizes = [size if dims.is_static(size) else str(size) for size in shape]
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(dtype), sizes
    )


def _sums_of_products(
    values: list[Value], uses: Counter[Value]
) -> dict[Value, tuple[Value, Value]]:
    found = {}
    for value in values:
        if value.op == "add" and value.rank == 2:
            for matmul, addend in (value.inputs, value.inputs[::-1]):
                if matmul.op == "matmul" and uses[matmul] == 1 and matmul.shape == value.shape:
                    found[value] = (matmul, addend)
    return found


def _splits(values: list[Value]) -> dict[Value, list[Value]]:
    """The slices that together are all of one tensor."""
    families = defaultdict(list)
    for value in values:
        if value.op == "slice" and value["step"] == 1:
            families[value.inputs[0], value["axis"]].append(value)
    found: dict[Value, list[Value]] = {}
    for (whole, axis), slices in families.items():
        parts, end = [], 0
        for part in sorted(slices, key=lambda part: dims.example_of(part["start"])):
            if part["start"] == end:
                parts.append(part)
                end += part.shape[axis]
        if end == whole.shape[axis] and len(parts) > 1:
            found |= dict.fromkeys(parts, parts)
    return found
