"""Where each tensor of a graph is made, and what it is read as."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from trainmod.frontends.onnx.graph import Graph, Node
from trainmod.frontends.onnx.operators import table
from trainmod.frontends.onnx.operators.registry import Roles

_OF_INTEGER_PRODUCTS = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


@dataclass(frozen=True)
class Use:
    node: Node
    # The parameter of the operator's function that takes it, or "" if there is no function.
    parameter: str
    roles: Roles


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.of: dict[str, list[Use]] = defaultdict(list)
        self.maker = {name: node for node in graph.all_nodes() for name in node.outputs}
        # The tensors that become Python numbers, and those that no gradient is wanted for.
        self.numeric: set[str] = set()
        self.fixed: set[str] = set()
        for node in reversed(list(graph.all_nodes())):
            operator = table.lookup(node.op)
            roles = operator.roles if operator else Roles()
            count = len(node.inputs)
            parameters = operator.input_names(count) if operator else [""] * count
            for name, parameter in zip(node.inputs, parameters, strict=True):
                self.of[name].append(Use(node, parameter, roles))
                self._note(name, self.of[name][-1])

    def _note(self, name: str, use: Use) -> None:
        node, roles = use.node, use.roles
        makes_numbers = node.op not in ("Shape", "Size") and self.numeric & set(node.outputs)
        if use.parameter in roles.numbers or makes_numbers:
            self.numeric.add(name)
        is_passed_on = use.parameter in roles.moves or node.op == "Cast"
        if use.parameter in roles.fixed or (is_passed_on and self.fixed & set(node.outputs)):
            self.fixed.add(name)
        if node.op == "Mul" and any(map(self._is_of_integer_product, node.inputs)):
            self.fixed.add(name)  # a quantised weight's scale

    def _is_of_integer_product(self, name: str) -> bool:
        """Whether it is the sums of an integer product, or the scale of that product's input."""
        maker = self.maker.get(name)
        if maker and maker.op == "Cast":
            maker = self.maker.get(maker.inputs[0])
        return maker is not None and maker.op in _OF_INTEGER_PRODUCTS

    def is_layer_weight(self, name: str) -> bool:
        return any(use.parameter in use.roles.weights for use in self.of[name])

    def product_biased_by(self, name: str) -> Node | None:
        """The product that it is added to, if there is one."""
        added = [x for use in self.of[name] if use.node.op == "Add" for x in use.node.inputs]
        makers = (self.maker[x] for x in added if x in self.maker)
        return next((node for node in makers if node.op in _PRODUCTS), None)
