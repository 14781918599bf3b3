"""Calling a model with flat, named inputs, and getting flat, named outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export.dynamic_shapes import AdditionalInputs, ShapesCollection

from trainmod.errors import ExportError


def _children(x: Any) -> dict[Any, Any] | None:
    """The parts of a container, by key, field or position; None for anything else."""
    if isinstance(x, Mapping):
        return dict(x)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return dict(zip(x._fields, x, strict=True))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return dict(enumerate(x)) if isinstance(x, tuple | list) else None


def _tensors(x: Any, name: str, spec: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """Depth first, each with its name and with its part of the parallel structure `spec`."""
    if isinstance(x, Tensor | np.ndarray):
        yield name, x, spec
        return
    specs = _children(spec) or {}
    for position, (key, child) in enumerate((_children(x) or {}).items()):
        yield from _tensors(child, f"{name}_{key}", specs.get(key, specs.get(position)))


def _refill(x: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(x, Tensor | np.ndarray):
        return next(tensors)
    children = _children(x)
    if children is None:
        return x
    parts = {key: _refill(child, tensors) for key, child in children.items()}
    if dataclasses.is_dataclass(x) or hasattr(x, "_fields"):
        return type(x)(**parts)
    return parts if isinstance(x, Mapping) else type(x)(parts.values())


@dataclasses.dataclass
class Findings:
    """What tracing a method has shown, which later traces of it must know."""

    # The buffers that it gives other memory, and those of them that it replaces as objects.
    moved: set[str] = dataclasses.field(default_factory=set)
    rebound: set[str] = dataclasses.field(default_factory=set)
    # Whether it passes weights to code that no mode intercepts.
    escapes: bool = False
    warnings: set[str] = dataclasses.field(default_factory=set)


class Call:
    """One method: a model, how its arguments are laid out, and what is captured from it."""

    def __init__(
        self, model: nn.Module, example_inputs: Any, capture: Sequence[str], dynamic_shapes: Any
    ) -> None:
        self.model = model
        # All of the artifact's methods, whose weights and state this one's code may reach.
        self.methods: Sequence[Call] = ()
        self.findings = Findings()
        self._by_keyword = isinstance(example_inputs, Mapping)
        self.arguments = _name_arguments(model, example_inputs)
        specs = self._specs(dynamic_shapes)
        found = [
            leaf
            for name, argument in self.arguments.items()
            for leaf in _tensors(argument, name, specs.get(name))
        ]
        self.examples = {name: torch.as_tensor(x).detach().cpu() for name, x, _ in found}
        self.dynamic_shapes = {name: spec for name, _, spec in found}
        if len(self.examples) != len(found):
            raise ExportError(
                f"two inputs would have the same name, among {[name for name, _, _ in found]}. "
                "Rename one of forward's parameters."
            )
        self.captured = {name: _submodule(model, name) for name in capture}

    def _specs(self, dynamic_shapes: Any) -> dict[str, Any]:
        names = list(self.arguments)
        if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
            args, kwargs = self._split(self.arguments)
            dynamic_shapes = dynamic_shapes.dynamic_shapes(self.model, args, kwargs)
        if dynamic_shapes is None:
            return {}
        if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(names):
            return dict(zip(names, dynamic_shapes, strict=True))
        if isinstance(dynamic_shapes, Mapping):
            specs = dict(dynamic_shapes)
            # torch.export nests what *args and **kwargs take under those parameters' names.
            for name in specs.keys() - names:
                nested = _children(specs[name]) or {}
                inner = {k if k in names else f"{name}_{k}": v for k, v in nested.items()}
                if inner and inner.keys() <= set(names):
                    del specs[name]
                    specs |= inner
            if specs.keys() <= set(names):
                return specs
        raise ExportError(
            f"dynamic_shapes must be a dict by input name, or a tuple with one entry for each of "
            f"the inputs {names}, but is {dynamic_shapes!r}."
        )

    def _split(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return ((), arguments) if self._by_keyword else (tuple(arguments.values()), {})

    def run(self, inputs: Sequence[Tensor]) -> tuple[list[tuple[str, Tensor]], dict[str, Tensor]]:
        """The model's outputs under their default names, and the captured ones."""
        args, kwargs = self._split(_refill(self.arguments, iter(inputs)))
        captured: dict[str, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for name, submodule in self.captured.items():

                def keep(_module: Any, _args: Any, output: Any, name: str = name) -> None:
                    for _, tensor, _ in _tensors(output, name):
                        captured[name] = tensor.detach().clone()  # later code may write to it
                        break

                hooks.enter_context(submodule.register_forward_hook(keep))
            result = self.model(*args, **kwargs)
        for name in self.captured.keys() - captured.keys():
            raise ExportError(
                f"capture names {name!r}, but the model never calls that submodule, or it returns "
                "no tensor. Name one that is called, such as an entry of a ModuleList."
            )
        return _name_outputs(result), {name: captured[name] for name in self.captured}


def _name_outputs(result: Any) -> list[tuple[str, Tensor]]:
    children = _children(result)
    if children and all(isinstance(key, str) for key in children):
        keys = sorted(children, key=lambda key: key != "loss")
        return [(name, x) for key in keys for name, x, _ in _tensors(children[key], key)]
    tensors = [x for _, x, _ in _tensors(result, "")]
    return [(f"output_{i}" if i else "loss", x) for i, x in enumerate(tensors)]


def _name_arguments(model: nn.Module, example_inputs: Any) -> dict[str, Any]:
    signature = inspect.signature(model.forward)
    if not isinstance(example_inputs, Mapping | tuple | list):
        raise ExportError(
            "example_inputs must be a tuple, or a dict of keyword inputs, but is a "
            f"{type(example_inputs).__name__}. For one input, pass (x,)."
        )
    try:
        if isinstance(example_inputs, Mapping):
            signature.bind(**example_inputs)
            return dict(example_inputs)
        bound = signature.bind(*example_inputs).arguments
    except TypeError as error:
        raise ExportError(
            f"example_inputs do not fit {type(model).__name__}.forward{signature}: {error}."
        ) from error
    arguments: dict[str, Any] = {}
    for name, argument in bound.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}_{i}": x for i, x in enumerate(argument)}
        else:
            arguments[name] = argument
    return arguments


def _submodule(model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if name and name in modules:
        return modules[name]
    close = [n for n in modules if n.endswith(f".{name}")] or difflib.get_close_matches(
        name, modules
    )
    raise ExportError(
        f"capture names {name!r}, which is not a submodule of the model. "
        + (f"Did you mean {close[0]!r}?" if close else "Use a name from model.named_modules().")
    )
