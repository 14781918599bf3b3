"""A wide weight's gradient, shared among the threads by rows.

The runtime shares out a Gemm along its longer side. By columns, each thread writes a part of every
row, which is slower, and the optimizer's threads then read what other cores hold.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import ModelProto, NodeProto

# Each thread packs all of the right side, which fewer rows would not repay.
_FEWEST_ROWS = 64
# Bytes of a thread's share. A larger one leaves the cache anyway.
_LARGEST_SHARE = 4 << 20


def share_by_rows(
    model: ModelProto, gradients: Iterable[str], filled: Mapping[str, Array], threads: int
) -> dict[str, Array]:
    """Rewrite such gradients of `model`, and return `filled` with views of their new shapes."""
    graph, views = model.graph, {}
    wide = {x for x in gradients if x in filled and _suits(filled[x], threads)}
    if wide:
        wide -= {name for node in graph.node for name in edit.reads(node)}
        nodes = []
        for node in graph.node:
            tensor = node.output[0]
            if tensor in wide and _is_plain_product(node):
                rows, columns = filled[tensor].shape
                views[tensor] = filled[tensor].reshape(1, threads, rows // threads, columns)
                nodes += _in_shares(model, node, threads, rows // threads)
            else:
                nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
        edit.declare_domains(model)
    return {**filled, **views}


def _suits(gradient: Array, threads: int) -> bool:
    if gradient.ndim != 2:
        return False
    rows, columns = gradient.shape
    is_even = threads > 1 and rows % threads == 0 and rows // threads >= _FEWEST_ROWS
    return is_even and columns > rows and gradient.nbytes // threads <= _LARGEST_SHARE


def _is_plain_product(node: NodeProto) -> bool:
    names = {attribute.name for attribute in node.attribute}
    return node.op_type == "Gemm" and len(node.input) == 2 and names <= {"transA", "transB"}


def _in_shares(model: ModelProto, product: NodeProto, shares: int, rows: int) -> list[NodeProto]:
    """`product` as a batch. With a right side of no higher rank, the runtime would merge it."""
    tensor = product.output[0]
    shape, axes, left, right = (f"trainmod/{x}/{tensor}" for x in ("shape", "axes", "a", "b"))
    model.graph.initializer.append(edit.tensor(shape, np.array([shares, rows, -1], np.int64)))
    model.graph.initializer.append(edit.tensor(axes, np.array([0, 1], np.int64)))
    flip = edit.attribute(product, "transB", 0)
    matrix, nodes = product.input[0], []
    if edit.attribute(product, "transA", 0):
        matrix = f"trainmod/transposed/{tensor}"
        nodes.append(edit.node("Transpose", product.input[:1], matrix))
    return [
        *nodes,
        edit.node("Reshape", [matrix, shape], left),
        edit.node("Unsqueeze", [product.input[1], axes], right),
        edit.node("FusedMatMul", [left, right], tensor, domain=edit.MICROSOFT, transB=flip),
    ]
