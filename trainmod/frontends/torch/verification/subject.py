"""A method as the user gave it, and calling it with other tensors."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmod.arrays import Array
from trainmod.errors import ExportError
from trainmod.frontends.torch.verification.replay import DrawSource


@dataclasses.dataclass(frozen=True)
class Subject:
    model: nn.Module
    example_inputs: Any
    capture: Sequence[str]
    # What the artifact draws in a step, and in eval mode.
    draws: tuple[DrawSource, DrawSource]
    # An inference method's caches count as their tensors.
    trains: bool = True
    # The artifact's name for each weight or buffer that has another in `model`.
    fqns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # For each weight that the artifact has rounded, what makes a new tensor of its values.
    stored: Mapping[str, Callable[[], Tensor]] = dataclasses.field(default_factory=dict)
    # Whether the artifact rounds activations too, so that only directions can be compared.
    approximate: bool = False
    # Whether sizes or branches depend on the values in a batch.
    reads_values: bool = False

    def own_state(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """The artifact's `state`, by the names that the model has for it."""
        if self.trains:
            return dict(state)
        own = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        fqns = {name: self.fqns.get(name, name) for name in own}
        return {name: state[fqn] for name, fqn in fqns.items() if fqn in state}

    def examples(self) -> list[Tensor]:
        """The example's tensors, in the order of the artifact's inputs."""
        return [torch.as_tensor(x).detach().cpu() for x in self._leaves(self.example_inputs)]

    def _leaves(self, x: Any) -> list[Any]:
        return leaves(x, in_caches=not self.trains)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Call the model, and return its tensors: the loss first and the captured ones last."""
        given = iter(inputs)
        arguments = _mapped(lambda x: _marked(next(given), x), self.example_inputs, not self.trains)
        captured: dict[str, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for name in self.capture:

                def keep(_module: Any, _args: Any, output: Any, name: str = name) -> None:
                    for first in leaves(output)[:1]:
                        captured[name] = first.detach().clone()

                hooks.enter_context(self.model.get_submodule(name).register_forward_hook(keep))
            by_keyword = isinstance(arguments, Mapping)
            result = self.model(**arguments) if by_keyword else self.model(*arguments)
        if missing := [name for name in self.capture if name not in captured]:
            raise ExportError(f"the captured submodule {missing[0]!r} is not called")
        fields = _fields(result)
        if fields and "loss" in fields and all(isinstance(name, str) for name in fields):
            result = [fields.pop("loss"), *fields.values()]
        return [*self._leaves(result), *(captured[name] for name in dict.fromkeys(self.capture))]


def _marked(x: Tensor, example: Any) -> Tensor:
    """`x`, requiring a gradient if `example` does."""
    if not (isinstance(example, Tensor) and example.requires_grad):
        return x
    return x.requires_grad_() if example.is_leaf else x.requires_grad_().clone()


def _fields(x: Any) -> dict[Any, Any] | None:
    """The parts of a container whose parts have names."""
    if isinstance(x, Mapping):
        return dict(x.items())
    if isinstance(x, tuple) and hasattr(x, "_asdict"):
        return dict(x._asdict())
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return None


def leaves(x: Any, in_caches: bool = False) -> list[Any]:
    """The tensors and arrays in `x`, depth first."""
    if isinstance(x, Tensor | np.ndarray):
        return [x]
    if in_caches and _is_cache(x):
        return [part for layer in _filled_layers(x) for part in (layer.keys, layer.values)]
    fields = _fields(x)
    if fields is not None:
        x = list(fields.values())
    parts = x if isinstance(x, tuple | list) else ()
    return [leaf for part in parts for leaf in leaves(part, in_caches)]


def _is_cache(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def _filled_layers(cache: Any) -> list[Any]:
    if hasattr(cache, "cross_attention_cache"):
        own, crossed = cache.self_attention_cache, cache.cross_attention_cache
        return _filled_layers(own) + _filled_layers(crossed)
    return [layer for layer in cache.layers if layer.is_initialized]


def _mapped(function: Callable[[Any], Tensor], x: Any, in_caches: bool) -> Any:
    """`x` in new containers, with `function` of each tensor in that tensor's place."""
    if isinstance(x, Tensor | np.ndarray):
        return function(x)
    if in_caches and _is_cache(x):
        # The memo gives the copy the new tensors.
        return copy.deepcopy(x, {id(part): function(part) for part in leaves(x, in_caches)})
    fields = _fields(x)
    if fields is None:
        is_sequence = isinstance(x, tuple | list)
        return type(x)([_mapped(function, part, in_caches) for part in x]) if is_sequence else x
    parts = {name: _mapped(function, part, in_caches) for name, part in fields.items()}
    if isinstance(x, tuple):
        return type(x)(**parts)
    if not dataclasses.is_dataclass(x):
        return parts
    filled = copy.copy(x)
    for name, part in parts.items():
        (setattr if isinstance(x, Mapping) else object.__setattr__)(filled, name, part)
    return filled
