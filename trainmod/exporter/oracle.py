"""PyTorch's own answer: eager autograd on the user's module, in float64 or float32."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from trainmod.exporter import randomness
from trainmod.exporter.borrowing import borrowed, half_types, named_tensors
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

    def __init__(
        self, floats: torch.dtype, narrow: Set[torch.dtype], random_state: Array | None
    ) -> None:
        super().__init__()
        self._floats = floats
        self._narrow = narrow
        self._random_state = random_state

    def _uniform(self, shape: Sequence[int], coarse: bool) -> Tensor:
        assert self._random_state is not None
        draw = random.expand(random.uniform(randomness.next_key(), tuple(shape), coarse))
        return torch.tensor(evaluate_graph([draw], {RANDOM_STATE: self._random_state})[0])

    def _widen(self, x: Any) -> Any:
        dtype = x.dtype if isinstance(x, Tensor) else x
        if dtype is torch.complex64 and self._floats == torch.float64:
            return x.to(torch.complex128) if isinstance(x, Tensor) else torch.complex128
        if isinstance(dtype, torch.dtype) and dtype in self._narrow:
            return x.to(self._floats) if isinstance(x, Tensor) else self._floats
        return x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._random_state is not None and func in randomness.DRAWS:
            return randomness.DRAWS[func](self._uniform, *args, **kwargs)
        if func is torch.ops.aten.fake_quantize_per_channel_affine_cachemask.default:
            result, mask = func(args[0].float(), args[1].float(), *args[2:])  # it has no float64
            return result.to(self._floats), mask
        if self._narrow and not func.is_view:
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


def _converted(x: Tensor, floats: torch.dtype) -> Tensor:
    return x.detach().to("cpu", widened(x.dtype, floats))


@contextlib.contextmanager
def _prepared(
    call: Call, state: Mapping[str, Array], floats: torch.dtype, evaluate: bool
) -> Iterator[dict[str, Tensor]]:
    """The model in this precision, with `state` in place of its trained weights and buffers."""
    # A half-precision model is widened, and so are the casts that its code makes to its own type.
    narrow = {torch.float32, *half_types(call.model)} - {floats}
    is_plain = not narrow and RANDOM_STATE not in state
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        tensors = {}
        for name, original in named_tensors(call.model).items():
            tensor = _converted(torch.tensor(state[name]) if name in state else original, floats)
            is_parameter = isinstance(original, nn.Parameter)
            tensors[name] = nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor
        with (
            borrowed(call.model, tensors, evaluate=evaluate),
            randomness.seeded(1),
            contextlib.nullcontext()
            if is_plain
            else _Matched(floats, narrow, state.get(RANDOM_STATE)),
        ):
            yield tensors


def run_eagerly(
    call: Call,
    inputs: Sequence[Tensor],
    state: Mapping[str, Array],
    floats: torch.dtype,
    evaluate: bool,
) -> Answer:
    with _prepared(call, state, floats, evaluate) as tensors:
        named, captured = call.run([_converted(x, floats).clone() for x in inputs])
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


def two_losses(call: Call, state: Mapping[str, Array]) -> list[float]:
    """Of the example, twice from one state. They differ if the model remembers anything else."""
    losses = []
    with _prepared(call, state, torch.float32, evaluate=False):
        for _ in range(2):
            with torch.no_grad():
                for name, tensor in named_tensors(call.model).items():
                    if name in state:
                        tensor.copy_(torch.tensor(state[name]))
            with randomness.seeded(1):
                inputs = [_converted(x, torch.float32).clone() for x in call.examples.values()]
                losses.append(call.run(inputs)[0][0][1].item())
    return losses
