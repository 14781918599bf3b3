"""Making `nn.Linear` layers of a graph's matrix products, for adapters and hooks to find."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import torch
from torch import nn

from trainmod.frontends.onnx import names
from trainmod.frontends.onnx.graph import Node
from trainmod.frontends.onnx.operators.products import LAYER
from trainmod.frontends.onnx.plan import Plan
from trainmod.frontends.onnx.uses import Uses


def make_linear_layers(module: nn.Module, plan: Plan, uses: Uses, weights: Collection[str]) -> None:
    """Replace each submodule that holds just a linear layer's weights, and make `plan` call it.

    A weight that the file names keeps its layout, so it must have PyTorch's already.
    """
    graph = plan.graph
    reads = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.reads())])
    siblings = Counter(path.rpartition(".")[0] for path in plan.paths.values())
    own = {plan.paths[name]: name for name in weights if reads[name] == 1}
    top_level = {id(node) for node in graph.nodes}
    for path, weight in own.items():
        layer, _, leaf = path.rpartition(".")
        if not layer or leaf != "weight" or len(uses.of[weight]) != 1:
            continue
        node, bias = uses.of[weight][0].node, own.get(f"{layer}.bias")
        holder = module.get_submodule(layer)
        is_alone = siblings[layer] == (1 if bias is None else 2) and not list(holder.children())
        if not (is_alone and id(node) in top_level and _is_plain_product(node, weight)):
            continue
        last = _end_of_layer(node, bias, uses, reads)
        is_transposed = not node.attributes.get("transB")
        matrix = module.get_parameter(path)
        if last is None or matrix.ndim != 2 or (is_transposed and not names.is_generated(weight)):
            continue
        rows = matrix.detach().t().contiguous() if is_transposed else matrix.detach()
        offsets = None if bias is None else holder.get_parameter("bias")
        if id(last) not in top_level or (offsets is not None and offsets.shape != rows.shape[:1]):
            continue
        linear = _linear(nn.Parameter(rows, matrix.requires_grad), offsets)
        module.set_submodule(layer, linear)
        plan.paths[weight] = layer
        last.op, last.inputs, last.attributes = LAYER, [node.inputs[0], weight], {}
    graph.nodes[:] = graph.pruned(graph.outputs).nodes


def _is_plain_product(node: Node, weight: str) -> bool:
    options = node.attributes
    is_scaled = options.get("alpha", 1) != 1 or options.get("beta", 1) != 1
    is_product = node.op in ("MatMul", "Gemm") and node.inputs[1] == weight
    return is_product and not is_scaled and not options.get("transA")


def _end_of_layer(node: Node, bias: str | None, uses: Uses, reads: Counter[str]) -> Node | None:
    """The node that gives the product plus `bias`, if nothing else reads what lies between."""
    if node.inputs[2:] == ([] if bias is None else [bias]):
        return node
    product = node.outputs[0]
    if bias is None or node.inputs[2:] or reads[product] != 1 or not uses.of[product]:
        return None
    add = uses.of[product][0].node
    return add if add.op == "Add" and bias in add.inputs else None


def _linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device=torch.device("meta"))
    linear.weight = weight
    linear.register_parameter("bias", bias)
    return linear
