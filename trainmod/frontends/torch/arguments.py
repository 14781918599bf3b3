"""The arguments of `export`, checked and sorted by method."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call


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
    """Each method's arguments, by its name. `options` are `export`'s, with `example_inputs`."""
    methods = {name: _one_method(**own) for name, own in _by_method(model, options).items()}
    for method in methods.values():
        method.call.methods = [other.call for other in methods.values()]
    return methods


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
) -> MethodArguments:
    captured = _names("capture", capture) or ()
    return MethodArguments(
        call=Call(model, example_inputs, captured, dynamic_shapes),
        example_inputs=example_inputs,
        capture=captured,
        output_names=_names("output_names", output_names),
        inference_outputs=_names("inference_outputs", inference_outputs),
    )


def _names(option: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(n, str) and n for n in given):
        raise ExportError(f"{option} must be a tuple of names, such as ('a',), but is {given!r}.")
    return tuple(given)
