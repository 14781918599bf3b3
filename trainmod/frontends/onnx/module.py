"""The module that `from_onnx` returns."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmod.errors import InputError, quoted
from trainmod.frontends.onnx.interpreter import Scope
from trainmod.frontends.onnx.plan import Input, Plan
from trainmod.frontends.onnx.values import as_tensor


@dataclass(frozen=True)
class _NamedInputs:
    """Gives each module's `forward` the signature of its own graph, which `export` reads."""

    function: Callable[..., Any]

    def __get__(self, module: OnnxModule | None, owner: type) -> Callable[..., Any]:
        if module is None:
            return self.function
        bound: Any = functools.partial(self.function, module)
        bound.__name__ = self.function.__name__
        bound.__signature__ = _signature(module.plan.inputs)
        return bound


class OnnxModule(nn.Module):
    """Runs an ONNX graph. Its submodules hold the graph's weights."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan

    @_NamedInputs
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        plan = self.plan
        floats = self._floats()
        given = _bind(plan.inputs, args, kwargs)
        inputs = [_checked(port, given.get(port.name), floats) for port in plan.inputs]
        scope = Scope(self._stored, plan.paths, self.training, floats)
        outputs = as_tensor(scope.run(plan.graph, inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _floats(self) -> dict[torch.dtype, torch.dtype]:
        """The type that stands for each of the file's float types, which `double()` changes."""
        present = {x.dtype for x in self.parameters() if x.is_floating_point()}
        return dict.fromkeys(self.plan.floats, *present) if len(present) == 1 else self.plan.floats

    def _stored(self, name: str) -> Any:
        """Found anew at each call, so that a layer may be replaced or parametrized."""
        if name in self.plan.known:
            return self.plan.known[name]
        return operator.attrgetter(self.plan.paths[name])(self)

    def extra_repr(self) -> str:
        return (
            f"inputs={[port.name for port in self.plan.inputs]}, outputs={self.plan.graph.outputs}"
        )


def _signature(ports: list[Input]) -> inspect.Signature:
    has_other_names = any(port.name != port.identifier for port in ports)
    parameters, is_optional = [], True
    for port in reversed(ports):
        is_optional = has_other_names or (is_optional and not port.is_needed)
        default = None if is_optional else inspect.Parameter.empty
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(port.identifier, kind, default=default))
    rest = [inspect.Parameter("_by_name", inspect.Parameter.VAR_KEYWORD)] if has_other_names else []
    return inspect.Signature([*reversed(parameters), *rest])


def _bind(ports: list[Input], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    takes = f"The model takes {quoted(port.name for port in ports)}."
    if len(args) > len(ports):
        raise InputError(f"{len(args)} inputs were given, which is too many. {takes}")
    given = {port.name: x for port, x in zip(ports, args, strict=False)}
    names = {port.identifier: port.name for port in ports} | {p.name: p.name for p in ports}
    for key, x in kwargs.items():
        if key not in names:
            raise InputError(f"there is no input {key!r}. {takes}")
        if names[key] in given:
            raise InputError(f"the input {key!r} was given twice. {takes}")
        given[names[key]] = x
    for port in ports:
        if port.is_needed and given.get(port.name) is None:
            raise InputError(f"the input {port.name!r} is missing. {takes}")
    return given


def _checked(port: Input, x: Any, floats: dict[torch.dtype, torch.dtype]) -> Any:
    """`x` as the graph takes it. Sizes are not checked, as a fixed one often does not matter."""
    if x is None:
        return None
    if port.is_sequence and isinstance(x, list | tuple):
        return [_tensor(port, item, floats) for item in x]
    x = _tensor(port, x, floats)
    if port.rank is not None and x.ndim != port.rank:
        raise InputError(
            f"the input {port.name!r} must have {port.rank} axes, but has the shape "
            f"{tuple(x.shape)}."
        )
    return x


def _tensor(port: Input, x: Any, floats: dict[torch.dtype, torch.dtype]) -> Tensor:
    if not isinstance(x, Tensor):
        if np.asarray(x).dtype.kind not in "biuf":
            raise InputError(
                f"the input {port.name!r} must be a tensor, but is {type(x).__name__}."
            )
        x = torch.tensor(np.array(x, order="C"))
    if port.dtype is None:
        return x
    if x.is_floating_point() and not port.dtype.is_floating_point:
        raise InputError(f"the input {port.name!r} must be {port.dtype}, but is {x.dtype}.")
    return x.to(floats.get(port.dtype, port.dtype))
