"""The arguments of `export`, checked and sorted by method."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export.dynamic_shapes import AdditionalInputs, ShapesCollection

from trainmod.errors import ExportError
from trainmod.frontends.torch import caches
from trainmod.frontends.torch.calling import Call, name_arguments
from trainmod.frontends.torch.containers import is_tensor, leaves, mapped
from trainmod.frontends.torch.process import quiet
from trainmod.frontends.torch.sharing import assign_fqns
from trainmod.frontends.torch.snapshot import preserved


@dataclass(frozen=True, kw_only=True)
class MethodArguments:
    """What the user asks of one method."""

    call: Call
    # As the user gave them, since verification calls the model without the help of `call`.
    example_inputs: Any
    capture: tuple[str, ...]
    output_names: tuple[str, ...] | None
    inference_outputs: tuple[str, ...] | None


def check_arguments(model: Any, options: Mapping[str, Any]) -> dict[str, MethodArguments]:
    """Each method's arguments by its name, with those that train first.

    `options` are `export`'s, with `example_inputs`.
    """
    options = dict(options)
    inference_methods = options.pop("inference_methods", ())
    by_method = _by_method(model, options)
    inference = _inference_methods(inference_methods, list(by_method))
    methods = {
        name: _one_method(**by_method[name], trains=name not in inference)
        for name in sorted(by_method, key=lambda name: name in inference)
    }
    for method in methods.values():
        method.call.methods = [other.call for other in methods.values()]
    assign_fqns({name: method.call for name, method in methods.items()})
    return methods


def _inference_methods(given: Any, methods: list[str]) -> tuple[str, ...]:
    names = _names("inference_methods", list(given) if isinstance(given, Set) else given) or ()
    if unknown := [name for name in names if name not in methods]:
        raise ExportError(
            f"inference_methods names {unknown[0]!r}, but the methods are {methods}. Pass the "
            "model as a dict with a module for each method."
        )
    if set(names) == set(methods):
        raise ExportError(
            "there is nothing to train: inference_methods names every method. Add one that "
            "returns a loss."
        )
    return names


def _by_method(model: Any, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if isinstance(model, nn.Module):
        return {"forward": {"model": model, **options}}
    if not (
        isinstance(model, Mapping)
        and model
        and all(isinstance(n, str) and n and isinstance(m, nn.Module) for n, m in model.items())
    ):
        raise ExportError(
            "model must be a torch.nn.Module, or a dict of them by method name, but is "
            f"{type(model).__name__}."
        )
    methods: dict[str, dict[str, Any]] = {name: {"model": m} for name, m in model.items()}
    for option, given in options.items():
        is_required = option == "example_inputs"
        is_default = given is None or (isinstance(given, tuple) and not given)
        by_method = {} if is_default else given
        if not (
            isinstance(by_method, Mapping)
            and by_method.keys() <= methods.keys()
            and (not is_required or len(by_method) == len(methods))
        ):
            raise ExportError(
                f"with several methods, {option} must be a dict by method name, with "
                f"{'each' if is_required else 'any'} of {list(methods)} as keys."
            )
        for name, own in methods.items():
            own[option] = by_method.get(name)
    return methods


def _one_method(
    model: nn.Module,
    example_inputs: Any,
    output_names: Any = None,
    capture: Any = None,
    inference_outputs: Any = None,
    dynamic_shapes: Any = None,
    *,
    trains: bool,
) -> MethodArguments:
    captured = _names("capture", capture) or ()
    name_arguments(model, example_inputs)  # which checks them
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        plain = mapped(lambda cache: caches.tensors(cache) or None, example_inputs, caches.is_cache)
        args, kwargs = ((), plain) if isinstance(plain, Mapping) else (tuple(plain), {})
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    if not trains:
        example_inputs = _with_shaped_caches(model, example_inputs)
    return MethodArguments(
        call=Call(model, example_inputs, captured, dynamic_shapes, trains=trains),
        example_inputs=example_inputs,
        capture=captured,
        output_names=_names("output_names", output_names),
        inference_outputs=_names("inference_outputs", inference_outputs),
    )


def _with_shaped_caches(model: nn.Module, example_inputs: Any) -> Any:
    """The example, in which each new cache has the tensors that a call gives it, at length 0."""
    example = mapped(caches.detached, example_inputs, caches.is_cache)
    if not any(caches.is_unshaped(x.value) for x in leaves(example, "", is_leaf=caches.is_cache)):
        return example
    used = mapped(caches.detached, example, caches.is_cache)
    _call_once(model, mapped(lambda x: torch.as_tensor(x).clone(), used, is_tensor))
    after = leaves(used, "", is_leaf=caches.is_cache)
    return mapped(lambda x: caches.emptied(next(after).value, x), example, caches.is_cache)


def _call_once(model: nn.Module, inputs: Any) -> None:
    """Run `model` in eval mode, and leave it as it was."""
    with preserved(model, contents=True), torch.random.fork_rng([]), torch.no_grad(), quiet():
        model.eval()
        try:
            model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)
        except Exception as error:
            raise ExportError(
                f"{type(model).__name__} fails on its example inputs, which must run once to show "
                f"the shapes of the empty cache: {type(error).__name__}: {error}"
            ) from error


def _names(option: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(n, str) and n for n in given):
        raise ExportError(f"{option} must be a tuple of names, such as ('a',), but is {given!r}.")
    return tuple(given)
