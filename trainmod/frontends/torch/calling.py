"""Calling a model with flat, named inputs, and getting flat, named outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainmod.errors import ExportError
from trainmod.frontends.torch import caches
from trainmod.frontends.torch.branches.ways import Ways
from trainmod.frontends.torch.containers import Leaf, children, is_tensor, leaves, mapped
from trainmod.frontends.torch.tensors import named_tensors

_USUAL_CACHE_NAME = "past_key_values"


@dataclasses.dataclass
class Findings:
    """What tracing a method has shown, which later traces of it must know."""

    # The buffers that it gives other memory, and those of them that it replaces as objects.
    moved: set[str] = dataclasses.field(default_factory=set)
    rebound: set[str] = dataclasses.field(default_factory=set)
    # Whether it passes weights to code that no mode intercepts.
    escapes: bool = False
    warnings: set[str] = dataclasses.field(default_factory=set)
    ways: Ways = dataclasses.field(default_factory=Ways)
    # The dynamic dimensions that its code cannot take at 0.
    never_empty: set[str] = dataclasses.field(default_factory=set)
    # The name of the cache that an output is part of, by the output's name.
    output_caches: dict[str, str] = dataclasses.field(default_factory=dict)


class Call:
    """One method: a model, how its arguments are laid out, and what is captured from it."""

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        capture: Sequence[str],
        dynamic_shapes: Any,
        *,
        trains: bool = True,
    ) -> None:
        self.model = model
        self.trains = trains
        # All of the artifact's methods, whose weights and state this one's code may reach.
        self.methods: Sequence[Call] = ()
        # The FQN of each weight or buffer that has another name in this model.
        self.fqns: Mapping[str, str] = {}
        self.findings = Findings()
        self._by_keyword = isinstance(example_inputs, Mapping)
        self.arguments = name_arguments(model, example_inputs)
        specs = self._specs(dynamic_shapes)
        given = [
            leaf
            for name, argument in self.arguments.items()
            for leaf in leaves(argument, name, specs.get(name), self._is_leaf)
        ]
        self.input_caches = [leaf.name for leaf in given if caches.is_cache(leaf.value)]
        found = [part for leaf in given for part in _input_tensors(leaf, given)]
        self.examples = {name: torch.as_tensor(x).detach().cpu() for name, x, _ in found}
        # The inputs that require a gradient, and whether each is a leaf of autograd's graph.
        self.differentiable = {
            name: x.is_leaf for name, x, _ in found if isinstance(x, Tensor) and x.requires_grad
        }
        self.dynamic_shapes = {name: spec for name, _, spec in found}
        if len(self.examples) != len(found):
            raise ExportError(
                f"two inputs would have the same name, among {[name for name, _, _ in found]}. "
                "Rename one of forward's parameters."
            )
        self.captured = {name: _submodule(model, name) for name in capture}

    def named_tensors(self) -> dict[str, Tensor]:
        """The model's weights and buffers, by FQN."""
        return {self.fqns.get(name, name): x for name, x in named_tensors(self.model).items()}

    def input_shapes(self) -> dict[str, tuple[Sequence[int], Any]]:
        """Each input's shape in the example, and its entry of `dynamic_shapes`."""
        return {name: (x.shape, self.dynamic_shapes[name]) for name, x in self.examples.items()}

    def may_be_empty(self, dimension: str) -> bool:
        return not self.trains and dimension not in self.findings.never_empty

    def _is_leaf(self, x: Any) -> bool:
        return is_tensor(x) or (not self.trains and caches.is_cache(x))

    def _specs(self, dynamic_shapes: Any) -> dict[str, Any]:
        names = list(self.arguments)
        if dynamic_shapes is None:
            return {}
        if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(names):
            return dict(zip(names, dynamic_shapes, strict=True))
        if isinstance(dynamic_shapes, Mapping):
            specs = dict(dynamic_shapes)
            # torch.export nests what *args and **kwargs take under those parameters' names.
            for name in specs.keys() - names:
                nested = children(specs[name]) or {}
                inner = {k if k in names else f"{name}_{k}": v for k, v in nested.items()}
                if inner and inner.keys() <= set(names):
                    del specs[name]
                    specs |= inner
            # A cache's tensors may be given under the names that they get as inputs.
            for name in (name for name in names if caches.is_cache(self.arguments[name])):
                for part in caches.tensors(self.arguments[name]):
                    if f"{name}_{part}" in specs:
                        specs[name] = {**specs.get(name, {}), part: specs.pop(f"{name}_{part}")}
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
        given = iter(inputs)

        def refill(x: Any) -> Any:
            if is_tensor(x):
                return next(given)
            return caches.holding(x, {part: next(given) for part in caches.tensors(x)})

        args, kwargs = self._split(mapped(refill, self.arguments, self._is_leaf))
        captured: dict[str, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for name, submodule in self.captured.items():

                def keep(_module: Any, _args: Any, output: Any, name: str = name) -> None:
                    for _, tensor, _ in leaves(output, name):
                        captured[name] = tensor.detach().clone()  # later code may write to it
                        break

                hooks.enter_context(submodule.register_forward_hook(keep))
            result = self.model(*args, **kwargs)
        for name in self.captured.keys() - captured.keys():
            raise ExportError(
                f"capture names {name!r}, but the model never calls that submodule, or it returns "
                "no tensor. Name one that is called, such as an entry of a ModuleList."
            )
        return self._name_outputs(result), {name: captured[name] for name in self.captured}

    def _name_outputs(self, result: Any) -> list[tuple[str, Tensor]]:
        parts = children(result)
        if parts and all(isinstance(key, str) for key in parts):
            keys = sorted(parts, key=lambda key: key != "loss")
            found = [x for key in keys for x in leaves(parts[key], key, is_leaf=self._is_leaf)]
        else:
            found = [
                leaf._replace(name="loss" if self.trains and i == 0 else f"output_{i}")
                for i, leaf in enumerate(leaves(result, "", is_leaf=self._is_leaf))
            ]
        cache_names = iter(self._cache_names([x.name for x in found if caches.is_cache(x.value)]))
        outputs = []
        for name, x, _ in found:
            if is_tensor(x):
                outputs.append((name, x))
                continue
            cache = next(cache_names)
            for part, tensor in caches.tensors(x).items():
                outputs.append((f"{cache}_{part}", tensor))
                self.findings.output_caches[f"{cache}_{part}"] = cache
        return outputs

    def _cache_names(self, defaults: list[str]) -> list[str]:
        """Name the returned caches for the inputs that they can be fed back to."""
        taken = dict.fromkeys(name for method in self.methods for name in method.input_caches)
        for names in (self.input_caches, list(taken), [_USUAL_CACHE_NAME]):
            if len(names) == len(defaults):
                return names
        return defaults


def _input_tensors(leaf: Leaf, every: Sequence[Leaf]) -> Iterator[Leaf]:
    """`leaf` if it is a tensor, and otherwise those of the cache that it is."""
    if is_tensor(leaf.value):
        yield leaf
        return
    parts = caches.tensors(leaf.value)
    batch = _batch_dimension(every, {len(x) for x in parts.values()})
    specs = caches.shapes(leaf.value, leaf.name, leaf.spec, batch)
    for part, tensor in parts.items():
        yield Leaf(f"{leaf.name}_{part}", tensor, specs[part])


def _batch_dimension(inputs: Sequence[Leaf], sizes: set[int]) -> Any:
    """The first dimension's entry in `dynamic_shapes` of the first input with one of `sizes`."""
    for _, x, spec in inputs:
        if is_tensor(x) and x.ndim > 1 and len(x) in sizes:
            return (children(spec) or {}).get(0)
    return None


def name_arguments(model: nn.Module, example_inputs: Any) -> dict[str, Any]:
    """The example's arguments, by the names of `forward`'s parameters."""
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
