"""A foreign graph's pooling gradients, from operators that go by the real shapes.

`MaxPoolGrad` and `AveragePoolGrad` allocate their result by its declared shape, and take a symbolic
size for 0. They then write out of bounds, or give a gradient for only part of the batch.
`GlobalAveragePool`'s gradient is divided by the declared area.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import AttributeProto, GraphProto, NodeProto
from trainmod.errors import ArtifactError


def replace_pool_gradients(graph: GraphProto, file: str) -> None:
    writers = {name: node for node in graph.node for name in node.output}
    builder = _GradientBuilder(graph)
    for node in graph.node:
        if node.op_type in ("MaxPoolGrad", "AveragePoolGrad"):
            pool = _pool_of(node, writers, file)
            gradient = _max_gradient if pool.op_type == "MaxPool" else _average_gradient
            shape = builder.add("Shape", pool.input[0])
            values = gradient(builder, pool, node.input[0])
            builder.nodes.append(edit.node("Reshape", [values, shape], node.output[0]))
        elif node.op_type == "Scale" and node.output and (means := _global_pool_of(node, writers)):
            sizes = [builder.add("Size", tensor) for tensor in (*means.input, *means.output)]
            inputs = [node.input[0], builder.add("Div", *sizes)]
            scale = edit.node("Scale", inputs, node.output[0], domain=edit.MICROSOFT, scale_down=1)
            builder.nodes.append(scale)
        else:
            builder.nodes.append(node)
    replaced = GraphProto(node=builder.nodes)
    del graph.node[:]
    graph.node.extend(replaced.node)


def _pool_of(node: NodeProto, writers: dict[str, NodeProto], file: str) -> NodeProto:
    """The forward node that `node` is the gradient of."""
    gradient, indices = edit.input_at(node, 0), edit.input_at(node, 1)
    is_max = node.op_type == "MaxPoolGrad"
    pool = writers.get(indices if is_max else gradient.removesuffix("_grad"))
    if (
        pool is None
        or pool.op_type + "Grad" != node.op_type
        or not (pool.input and node.output and _integers(pool, "kernel_shape"))
        or edit.attribute(pool, "storage_order", 0)
    ):
        raise ArtifactError(
            f"{file} has a {node.op_type} node that fits none of its pooling nodes, so its "
            "gradient would be wrong. Make the artifacts again, or use trainmod.export."
        )
    return pool


def _global_pool_of(scale: NodeProto, writers: dict[str, NodeProto]) -> NodeProto | None:
    """The GlobalAveragePool whose result's gradient `scale` divides, if there is one."""
    if not scale.input or not scale.input[0].endswith("_grad"):
        return None
    pool = writers.get(scale.input[0].removesuffix("_grad"))
    return pool if pool and pool.op_type == "GlobalAveragePool" else None


def _max_gradient(b: _GradientBuilder, pool: NodeProto, gradient: str) -> str:
    indices = pool.output[-1]  # into the flattened input
    size = b.add("Reshape", b.add("Size", pool.input[0]), b.vector([1]))
    return b.add("GatherGrad", size, indices, gradient)


def _average_gradient(b: _GradientBuilder, pool: NodeProto, gradient: str) -> str:
    """Each window's share of `gradient`, spread by a transposed convolution with ones."""
    kernel = _integers(pool, "kernel_shape")
    window = {name: _integers(pool, name) or [1] * len(kernel) for name in ("strides", "dilations")}
    one_channel = b.add("Concat", b.vector([1, 1]), b.sizes(pool.input[0]), axis=0)
    one = b.constant(np.ones((), np.float32))
    ones = b.add("Expand", one, one_channel)
    means = b.add("AveragePool", ones)
    b.nodes[-1].attribute.extend(pool.attribute)

    # How far the windows together reach past each end of the input; negative if they fall short.
    span = [(size - 1) * step + 1 for size, step in zip(kernel, window["dilations"], strict=False)]
    steps = b.add("Sub", b.sizes(means), b.vector([1]))
    reach = b.add("Add", b.add("Mul", steps, b.vector(window["strides"])), b.vector(span))
    excess = b.add("Sub", reach, b.sizes(ones))
    before = _leading_padding(b, pool, excess)
    none = b.vector([0, 0])
    pads = b.add("Concat", none, before, none, b.add("Sub", excess, before), axis=0)

    # The mean of ones, over the count of entries, is 1 / the divisor, whatever that counts.
    weights = b.add("Expand", one, b.vector([1, 1, *kernel]))
    counts = b.add("Conv", b.add("Pad", ones, pads), weights, **window)
    shares = b.add("Div", means, b.add("Max", counts, one))
    planes = b.add("Reshape", gradient, b.add("Concat", b.vector([-1, 1]), b.sizes(means), axis=0))
    spread = b.add("ConvTranspose", b.add("Mul", planes, shares), weights, **window)
    return b.add("Pad", spread, b.add("Neg", pads))


def _leading_padding(b: _GradientBuilder, pool: NodeProto, excess: str) -> str:
    mode = next((entry.s for entry in pool.attribute if entry.name == "auto_pad"), b"")
    if mode == b"SAME_LOWER":
        excess = b.add("Add", excess, b.vector([1]))
    if mode.startswith(b"SAME"):
        return b.add("Div", excess, b.vector([2]))
    axes = len(_integers(pool, "kernel_shape"))
    return b.vector(_integers(pool, "pads")[:axes] or [0] * axes)


def _integers(node: NodeProto, name: str) -> list[int]:
    return next((list(entry.ints) for entry in node.attribute if entry.name == name), [])


class _GradientBuilder:
    def __init__(self, graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self._graph = graph
        self._taken = edit.tensor_names(graph)

    def add(self, op_type: str, *inputs: str, **attributes: int | list[int]) -> str:
        domain = edit.MICROSOFT if op_type == "GatherGrad" else ""
        node = edit.node(op_type, inputs, self._name(), domain=domain)
        for name, value in attributes.items():
            if isinstance(value, int):
                node.attribute.add(name=name, type=AttributeProto.INT, i=value)
            else:
                node.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
        self.nodes.append(node)
        return str(node.output[0])

    def constant(self, array: Array) -> str:
        name = self._name()
        self._graph.initializer.append(edit.tensor(name, array))
        return name

    def vector(self, values: Sequence[int]) -> str:
        return self.constant(np.array(values, np.int64))

    def sizes(self, tensor: str) -> str:
        """The sizes of the axes after the batch and the channels."""
        return self.add("Slice", self.add("Shape", tensor), self.vector([2]), self.vector([2**31]))

    def _name(self) -> str:
        return edit.claim(f"trainmod/pool/{len(self._taken)}", self._taken)
