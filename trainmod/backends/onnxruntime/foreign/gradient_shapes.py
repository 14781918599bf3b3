"""Giving each gradient in a foreign training graph the shape of its tensor, at run time.

`generate_artifacts` decides from declared shapes which axes a broadcast operand's gradient is
summed over, and takes every symbolic size to be unbroadcast. Its gradient kernels then trust the
shapes that they are given, and read or write out of bounds where that guess was wrong.

So the sums are redone from the real shapes, and every gradient passes through a Reshape to its
tensor's shape, which copies nothing and fails the run if the sizes differ.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import GraphProto, ModelProto, NodeProto

# A node that fails for a gradient of the wrong shape is named "<FIT><number>:<gradient>".
FIT = "trainmod/fit/"

# The gradient of a tensor with several readers is the sum of numbered parts.
_GRADIENT = re.compile(r"(.+)_grad(?:_\d+)?")
_PRODUCTS = ("MatMul", "FusedMatMul")
_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Min", "Max", "Where", "PRelu", "Expand"),
    *("Gemm", "BiasGelu", "FastGelu", *_PRODUCTS),
)
_SUMS = ("ReduceSum", "ReduceSumTraining")
# Kernels whose first input is a gradient that must have the shape of their second.
_SAME_SHAPES = (
    *("ReluGrad", "LeakyReluGrad", "SigmoidGrad", "TanhGrad", "GeluGrad", "FastGeluGrad"),
    *("QuickGeluGrad", "BiasGeluGrad_dX", "BiasFastGeluGrad_dX", "DropoutGrad"),
    *("SoftmaxGrad", "SoftmaxGrad_13", "LogSoftmaxGrad", "LogSoftmaxGrad_13"),
    *("LayerNormalizationGrad", "SimplifiedLayerNormalizationGrad", "BatchNormalizationGrad"),
)


def fit_gradients(
    model: ModelProto, outputs: Collection[str], weights: Mapping[str, Array]
) -> None:
    """Edit the backward pass of `model`, whose forward pass computes `outputs`."""
    _Fitter(model, outputs, weights).rewrite()


def forget_sizes(graph: GraphProto) -> None:
    """Drop the declared sizes of inner tensors, on which the runtime folds and reuses buffers."""
    for info in graph.value_info:
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    for node in graph.node:
        for inner in edit.subgraphs(node):
            forget_sizes(inner)


class _Fitter:
    def __init__(
        self, model: ModelProto, outputs: Collection[str], weights: Mapping[str, Array]
    ) -> None:
        self._graph = graph = model.graph
        self._outputs = outputs
        self._weights = weights
        forward, self._tensors = edit.upstream(graph, outputs)
        self._tensors.update(name for node in forward for name in node.output if name)
        self._tensors -= {i.name for i in graph.value_info if i.type.HasField("sequence_type")}
        self._forward = {node.name: node for node in forward}
        self._writers = {name: node for node in graph.node for name in node.output}
        self._fixed_shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._fixed_shapes |= {name: weight.shape for name, weight in weights.items()}
        self._opset = max((e.version for e in model.opset_import if not e.domain), default=0)
        self._taken = edit.tensor_names(graph)
        self._shapes: dict[str, str] = {}
        self._fitted: set[str] = set()
        self._nodes: list[NodeProto] = []

    def rewrite(self) -> None:
        self._spread_seeds()
        for original in self._graph.node:
            node = NodeProto()
            node.CopyFrom(original)
            if not self._tensors.isdisjoint(node.output):
                self._nodes.append(node)
                continue
            self._check_inputs(node)
            self._nodes.append(node)
            for position, gradient in enumerate(original.output):
                match = _GRADIENT.fullmatch(gradient)
                if match and match[1] in self._tensors:
                    self._fit(node, position, match[1])
        rewritten = GraphProto(node=self._nodes)
        del self._graph.node[:]
        self._graph.node.extend(rewritten.node)

    def _spread_seeds(self) -> None:
        """The backward pass starts from a single 1, even for a loss that has several values."""
        for seed in self._graph.initializer:
            loss = seed.name.removesuffix("_grad")
            if loss != seed.name and loss in self._outputs and all(n == 1 for n in seed.dims):
                gradient, seed.name = seed.name, self._name()
                del seed.dims[:]
                self._nodes.append(edit.node("Expand", [seed.name, self._shape(loss)], gradient))

    def _fit(self, node: NodeProto, position: int, tensor: str) -> None:
        gradient = node.output[position]
        summed = self._may_be_broadcast(tensor, _scope(node))
        if not summed and tensor in self._weights and gradient == f"{tensor}_grad":
            return  # it is bound to an array, whose shape the runtime checks
        source = node.output[position] = self._name()
        if summed:
            source = self._sum_to(self._before_sum(node) or source, tensor, gradient)
        self._reshape(source, self._shape(tensor), gradient, gradient)
        self._fitted.add(gradient)

    def _may_be_broadcast(self, tensor: str, reader_name: str) -> bool:
        reader = self._forward.get(reader_name) if reader_name else None
        if reader is None:  # the gradient of a node without a name is named after its operator
            return reader_name.partition("_token_")[0] in _BROADCASTING
        if reader.op_type == "Gemm":
            return tensor in reader.input[2:] and tensor not in reader.input[:2]
        if reader.op_type in _PRODUCTS:
            return all(len(self._fixed_shapes.get(name, ())) != 2 for name in reader.input)
        return reader.op_type in _BROADCASTING

    def _before_sum(self, node: NodeProto) -> str | None:
        """What the graph's own sum over broadcast axes takes in, if `node` ends such a sum."""
        last = (
            self._writers.get(node.input[0]) if node.op_type == "Reshape" and node.input else node
        )
        if last and last.input and last.op_type in _SUMS and _scope(last) == _scope(node):
            return last.input[0]
        return None

    def _sum_to(self, source: str, tensor: str, gradient: str) -> str:
        shapes = self._shape(tensor), self._shape(source)
        axes = self._add("BroadcastGradientArgs", *shapes, domain=edit.MICROSOFT)
        self._nodes[-1].output.append("")
        self._nodes[-1].name = f"{axes}:{gradient}"
        op_type, domain = "ReduceSum", ""
        if self._opset < 13:  # whose ReduceSum takes only constant axes
            op_type, domain = "ReduceSumTraining", edit.MICROSOFT
        return self._add(op_type, source, axes, domain=domain, keepdims=1, noop_with_empty_axes=1)

    def _check_inputs(self, node: NodeProto) -> None:
        """Guard a kernel whose gradient is not known to fit, as when a tool has renamed it."""
        if node.op_type in _SAME_SHAPES and len(node.input) > 1:
            position = 0
        elif node.op_type == "GatherGrad" and len(node.input) == 3:
            position = 2
        else:
            return
        gradient = node.input[position]
        if gradient not in self._fitted:
            shape = self._gathered_shape(node) if position else self._shape(node.input[1])
            node.input[position] = self._name()
            self._reshape(gradient, shape, node.input[position], gradient)

    def _gathered_shape(self, node: NodeProto) -> str:
        table_shape, indices = node.input[:2]
        axis = edit.attribute(node, "axis", 0)
        parts = [self._slice(table_shape, 0, axis), self._shape(indices)]
        if axis != -1:
            parts.append(self._slice(table_shape, axis + 1, 2**31))
        return self._add("Concat", *parts, domain="", axis=0)

    def _slice(self, vector: str, start: int, end: int) -> str:
        bounds = [edit.tensor(self._name(), np.array([n], np.int64)) for n in (start, end)]
        self._graph.initializer.extend(bounds)
        return self._add("Slice", vector, *(bound.name for bound in bounds), domain="")

    def _reshape(self, source: str, shape: str, result: str, gradient: str) -> None:
        self._nodes.append(edit.node("Reshape", [source, shape], result))
        self._nodes[-1].name = f"{self._name()}:{gradient}"

    def _shape(self, tensor: str) -> str:
        if tensor not in self._shapes:
            self._shapes[tensor] = self._add("Shape", tensor, domain="")
        return self._shapes[tensor]

    def _add(self, op_type: str, *inputs: str, domain: str, **attributes: int) -> str:
        name = self._name()
        self._nodes.append(edit.node(op_type, inputs, name, domain=domain, **attributes))
        return name

    def _name(self) -> str:
        return edit.claim(f"{FIT}{len(self._taken)}", self._taken)


def _scope(node: NodeProto) -> str:
    """The name of the forward node whose gradient `node` helps to compute."""
    return str(node.name).rpartition("_Grad/")[0]
