"""A loop over tensors, of which one step is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.ir import loops, ops
from trainmod.ir.value import Value

Tensors = Sequence[Tensor]
# (the state, an entry of each sequence) -> (the next state, the outputs)
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


@runtime_checkable
class _Tracer(Protocol):
    def bind(self, tensor: Tensor, value: Value) -> Any: ...

    def read(self, tensor: Tensor) -> Value: ...

    def capacity(self, size: Any) -> Any: ...


def _tracer() -> _Tracer:
    return next(mode for mode in reversed(compat.dispatch_modes()) if isinstance(mode, _Tracer))


def capacity(size: Any) -> Any:
    """The most that `size` can be, if it depends on values and has a bound; else itself."""
    return _tracer().capacity(size)


def gate(x: Tensor) -> Tensor:
    """The sigmoid of `x`, for a factor in a step. One that is differentiated is exact."""
    if x.requires_grad:
        return x.sigmoid()
    tracer, result = _tracer(), x.new_empty(x.shape)
    tracer.bind(result, ops.gate(tracer.read(x)))
    return result


@torch.no_grad()
def scan(
    step: Step, state: Tensors, sequences: Tensors, *, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """The last state and the stacked outputs of `step`, along the first axis of `sequences`.

    `step` may read other tensors. It must not write to them, draw, index by a tensor or read a
    value. Nothing is differentiated, so call it in a Function with its own backward.
    """
    tracer = _tracer()
    examples: list[Tensor] = []

    def holding(value: Value, like: Tensor, shape: Sequence[Any]) -> Tensor:
        tensor = like.new_empty(shape)
        tracer.bind(tensor, value)
        return tensor

    def traced(carried: loops.Values, entries: loops.Values) -> tuple[loops.Values, loops.Values]:
        following, outputs = step(
            [holding(value, x, x.shape) for value, x in zip(carried, state, strict=True)],
            [holding(value, x, x.shape[1:]) for value, x in zip(entries, sequences, strict=True)],
        )
        examples.extend(outputs)
        pairs = zip(following, carried, strict=True)
        kept = [ops.reshape(tracer.read(x), old.shape) for x, old in pairs]
        return kept, [tracer.read(x) for x in outputs]

    firsts, scanned = ([tracer.read(x) for x in part] for part in (state, sequences))
    lasts, stacks = loops.scan(traced, firsts, scanned, scanned[0].shape[0], reverse=reverse)
    steps = sequences[0].shape[0]
    return (
        [holding(value, x, x.shape) for value, x in zip(lasts, state, strict=True)],
        [holding(value, x, (steps, *x.shape)) for value, x in zip(stacks, examples, strict=True)],
    )
