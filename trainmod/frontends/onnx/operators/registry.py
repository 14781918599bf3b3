"""How an operator is written: a torch function of a node's inputs and attributes.

Inputs come by position, and are None where they are left out. Attributes come by name, so one
parameter serves for what an older opset has as an attribute and a newer one as an input. A
parameter named `call` gets a `Call`. Several outputs are returned as a tuple.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import Graph, Node

Function = TypeVar("Function", bound=Callable[..., Any])


class Runner(Protocol):
    training: bool
    # A float type that the file names -> the type that the module computes it in.
    floats: Mapping[torch.dtype, torch.dtype]

    def run(
        self, graph: Graph, inputs: Sequence[Any], outer: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """The outputs of a node's graph. Each value from outside it goes through `outer`."""

    def get(self, name: str) -> Any:
        """The value of `name`."""

    def holding(self, values: dict[str, Any]) -> Runner:
        """A runner with these values, which last after the node has run."""

    def is_stored(self, name: str) -> bool:
        """Whether `name` is one of the module's own tensors."""


@dataclass(frozen=True)
class Call:
    node: Node
    runner: Runner

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def dtype(self, code: int) -> torch.dtype:
        dtype = dtypes.dtype_of(code)
        return self.runner.floats.get(dtype, dtype)


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What an operator does with some of its inputs, which are named as its parameters are."""

    # It gets these as Python numbers, or lists of them.
    numbers: Collection[str] = ()
    # It gets these as one Python number if that is a constant, and else as a tensor.
    settings: Collection[str] = ()
    # It gets these as they are: a `Known` or `Levels` is not made a tensor.
    raw: Collection[str] = ()
    # It only moves the entries of these about, so it can move formulas and levels too.
    moves: Collection[str] = ()
    # Like numbers and settings, these are never trained.
    fixed: Collection[str] = ()
    # These are a layer's weights, and each is named for its parameter if it has no better name.
    weights: Collection[str] = ()
    # Whether constant inputs give a constant result.
    is_pure: bool = True


@dataclass
class Operator:
    function: Callable[..., Any]
    roles: Roles
    signature: inspect.Signature = field(init=False)

    def __post_init__(self) -> None:
        self.signature = inspect.signature(self.function)

    def input_names(self, count: int) -> list[str]:
        """The parameter that each of `count` inputs goes to."""
        names = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [name] * count
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                names.append(name)
        return names[:count]


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **roles: Any) -> Callable[[Function], Function]:
    """Register a function for the operators `names`, with the fields of `Roles`."""

    def register(function: Function) -> Function:
        for name in names:
            OPERATORS[name] = Operator(function, Roles(**roles))
        return function

    return register
