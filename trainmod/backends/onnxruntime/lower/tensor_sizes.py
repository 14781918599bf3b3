"""The nodes of a job, and the size of each tensor that they make at its largest batch."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.graphs import OPSET
from trainmod.backends.onnxruntime.lower.builder import Builder, Names
from trainmod.backends.onnxruntime.lower.graph import lower_values, prepared
from trainmod.ir import dims, loops
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import TensorType
from trainmod.ir.value import Value
from trainmod.planner import Job

# No longer vector is a shape, a list of axes or the like.
_LONGEST_SHAPE = 32
_ONE_BUFFER = {
    *(loops.RESULT, prims.MATMUL, prims.TRANSPOSE, prims.SLICE, prims.CONCAT, prims.PAD),
    *(prims.ADD, prims.SUB, prims.MUL, prims.GATE, prims.TANH, prims.EXP, prims.LOG),
}
_MOST_BUFFERS = 3


class Lowered(NamedTuple):
    nodes: list[onnx.NodeProto]
    types: dict[str, TensorType]
    results: set[str]
    # Those of the results that are gradients.
    gradients: set[str]
    names: Names
    # What each loop takes for itself, by the name of its first result.
    loop_scratch: dict[str, list[int]]

    def nbytes(self, name: str) -> int:
        shape, dtype = self.types[name]
        return int(math.prod(shape)) * dtype.itemsize


class _SizingBuilder(Builder):
    """Notes what each dynamic size comes to at the largest batch."""

    def __init__(self, job: Job) -> None:
        sources = {
            size.name: (x["name"], axis)
            for x in job.inputs
            for axis, size in enumerate(x.shape)
            if isinstance(size, dims.Symbol)
        }
        super().__init__(Names(reserved=set()), sources)
        self._largest = job.largest
        self.sizes: dict[str, Array] = {}

    def vector(self, *sizes: dims.Dim) -> str:
        name = super().vector(*sizes)
        self.sizes[name] = np.array([*map(self._largest.size, sizes)], np.int64)
        return name

    def scalar(self, size: dims.Dim) -> str:
        name = super().scalar(size)
        self.sizes[name] = np.array(self._largest.size(size), np.int64)
        return name


def lower_with_sizes(job: Job, *, in_order: bool) -> Lowered:
    """Lower `job`. ONNX infers the types of what a primitive makes on the way to its result."""
    b = _SizingBuilder(job)
    graph = prepared(job.graph, in_order=in_order)
    names = lower_values(b, graph, {})
    known = b.names.constants | b.sizes
    types = {x["name"]: TensorType(job.largest.shape(x), x.dtype) for x in job.inputs}
    types |= {name: TensorType(job.largest.shape(x), x.dtype) for x, name in names.items()}
    scans = {name: x for x, name in names.items() if x.op is loops.SCAN}
    for node in b.nodes:
        if (loop := scans.get(node.output[0])) is not None:
            kinds = loop["body"].result_types(loop["steps"])
            for name, (shape, dtype) in zip(node.output, kinds, strict=True):
                types[name] = TensorType(tuple(map(job.largest.size, shape)), dtype)
    types |= {name: TensorType(array.shape, array.dtype) for name, array in known.items()}
    shapes = {name: array for name, array in known.items() if array.size <= _LONGEST_SHAPE}
    inferred: dict[Hashable, list[TensorType]] = {}
    for node in b.nodes:
        if all(name in types for name in node.output):
            continue
        operands = [(types[x], x in shapes and shapes[x].tobytes()) for x in node.input if x]
        key = node.op_type, *operands, *(entry.SerializeToString() for entry in node.attribute)
        if key not in inferred:
            inferred[key] = _infer(node, types, shapes)
        types.update(zip(node.output, inferred[key], strict=True))
    results = {names[x] for x in graph.results}
    scratch = {name: [*map(job.largest.nbytes, _made_in(loop))] for name, loop in scans.items()}
    gradients = {names[graph.results[position]] for position in job.kept}
    return Lowered(b.nodes, types, results, gradients, b.names, scratch)


def _made_in(loop: Value) -> list[Value]:
    """The tensors that a loop may hold besides its results: its state twice, and a step's own."""
    body = loop["body"]
    made = 2 * list(body.parameters[: body.carried])
    for x in body.graph:
        if x.op is loops.SCAN:
            made += _made_in(x)
        elif x.inputs and x.op is not prims.RESHAPE and x not in body.graph.results:
            # A Where has a buffer for each branch, and an exact form has a few steps.
            made += [x] * (1 if x.op in _ONE_BUFFER else _MOST_BUFFERS)
    return made


def _infer(
    node: onnx.NodeProto, types: dict[str, TensorType], shapes: dict[str, Array]
) -> list[TensorType]:
    """The types of a node's outputs. One that ONNX cannot tell is taken for its largest input's."""
    inputs = [name for name in node.input if name]
    largest = max((types[name] for name in inputs), key=lambda kind: math.prod(kind.shape))
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, OPSET, node.domain),
            node,
            {name: _proto(types[name]) for name in inputs},
            {x: onnx.numpy_helper.from_array(shapes[x]) for x in inputs if x in shapes},
        )
    except (onnx.shape_inference.InferenceError, onnx.defs.SchemaError):
        found = {}  # sizes that are each at their greatest need not fit together
    return [_type(found[name], largest) if name in found else largest for name in node.output]


def _proto(kind: TensorType) -> onnx.TypeProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(kind.dtype)
    return onnx.helper.make_tensor_type_proto(element, kind.shape)


def _type(proto: onnx.TypeProto, default: TensorType) -> TensorType:
    tensor = proto.tensor_type
    is_known = tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
    shape = tuple(dim.dim_value for dim in tensor.shape.dim) if is_known else default.shape
    return TensorType(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
