"""PyTorch's own answer: eager autograd on the user's module, in float64 or float32."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from trainmod.exporter import randomness
from trainmod.exporter.borrowing import borrowed, named_tensors
from trainmod.exporter.calling import Call
from trainmod.exporter.ir import random
from trainmod.exporter.ir.evaluate import Array
from trainmod.exporter.ir.evaluate import evaluate as evaluate_graph
from trainmod.exporter.tensors import widened
from trainmod.formats.manifest import RANDOM_STATE


@dataclass(frozen=True)
class Answer:
    outputs: list[Array]
    gradients: dict[str, Array]
    # The state after the call.
    state: dict[str, Array]


class _Matched(TorchDispatchMode):
    """Draw the artifact's random numbers, and keep `x.float()` in the chosen precision."""

    def __init__(self, floats: torch.dtype, random_state: Array | None) -> None:
        super().__init__()
        self._floats = floats
        self._random_state = random_state

    def _uniform(self, shape: Sequence[int], coarse: bool) -> Tensor:
        assert self._random_state is not None
        draw = random.expand(random.uniform(randomness.next_key(), tuple(shape), coarse))
        return torch.tensor(evaluate_graph([draw], {RANDOM_STATE: self._random_state})[0])

    def _widen(self, x: Any) -> Any:
        if x is torch.complex64 or (isinstance(x, Tensor) and x.dtype == torch.complex64):
            return x.to(torch.complex128) if isinstance(x, Tensor) else torch.complex128
        if x is torch.float32 or (isinstance(x, Tensor) and x.dtype == torch.float32):
            return x.to(self._floats) if isinstance(x, Tensor) else self._floats
        return x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._random_state is not None and func in randomness.DRAWS:
            return randomness.DRAWS[func](self._uniform, *args, **kwargs)
        if self._floats == torch.float64 and not func.is_view:
            kept = int(func._schema.is_mutable)
            args = (*args[:kept], *tree_map(self._widen, args[kept:]))
            kwargs = {key: x if key == "out" else self._widen(x) for key, x in kwargs.items()}
        if self._floats == torch.float64 and func is torch.ops.aten._grouped_mm.default:
            return _grouped_mm(*args)
        return func(*args, **kwargs)


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """PyTorch has no float64 kernel. The groups divide rows, or the axis that is summed over."""
    cuts = ends.tolist()
    if b.ndim == 3:
        *groups, rest = a.tensor_split(cuts)
        return torch.cat([*map(torch.mm, groups, b), rest @ torch.zeros_like(b[0])])
    if a.ndim == 3:
        return _grouped_mm(b.mT, a.mT, ends).mT
    return torch.stack(list(map(torch.mm, a.tensor_split(cuts, 1), b.tensor_split(cuts)))[:-1])


def run_eagerly(
    call: Call,
    inputs: Sequence[Tensor],
    state: Mapping[str, Array],
    floats: torch.dtype,
    evaluate: bool,
) -> Answer:
    """One call of the model, with `state` in place of its trained weights and updated buffers."""

    def converted(x: Tensor) -> Tensor:
        return x.detach().to("cpu", widened(x.dtype, floats))

    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        tensors = {}
        for name, original in named_tensors(call.model).items():
            tensor = converted(torch.tensor(state[name]) if name in state else original)
            is_parameter = isinstance(original, nn.Parameter)
            tensors[name] = nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor
        is_plain = floats == torch.float32 and RANDOM_STATE not in state
        with (
            borrowed(call.model, tensors, evaluate=evaluate),
            randomness.seeded(1),
            contextlib.nullcontext() if is_plain else _Matched(floats, state.get(RANDOM_STATE)),
        ):
            named, captured = call.run([converted(x).clone() for x in inputs])
            outputs = [*(x for _, x in named), *captured.values()]
            trained = {} if evaluate else {n: x for n, x in tensors.items() if x.requires_grad}
            gradients = (
                torch.autograd.grad(outputs[0], list(trained.values()), materialize_grads=True)
                if trained
                else ()
            )
            after = named_tensors(call.model)
    return Answer(
        [x.detach().numpy() for x in outputs],
        {name: x.to_dense().numpy(force=True) for name, x in zip(trained, gradients, strict=True)},
        {name: x.detach().numpy() for name, x in after.items() if name in state},
    )
