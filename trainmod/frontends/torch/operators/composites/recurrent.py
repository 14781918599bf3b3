"""LSTM, GRU and plain recurrent layers: their layers, their directions and the dropout between."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites import recurrence
from trainmod.frontends.torch.operators.composites.cells import CELLS, Cell
from trainmod.frontends.torch.operators.composites.loops import Tensors

# (the input, the first state, the weights, whether it runs backwards) -> (the output, last state)
Direction = Callable[[Tensor, Tensors, Tensors, bool], tuple[Tensor, Tensors]]


def stack_layers(
    direction: Direction,
    x: Tensor,
    first: Tensor | Tensors,
    weights: Tensors,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """The last layer's output, and each part of the last state. The arguments are torch's."""
    firsts = [first] if isinstance(first, Tensor) else first
    directions = (False, True) if bidirectional else (False,)
    each = len(weights) // (layers * len(directions))
    lasts: list[Tensors] = []
    for layer in range(layers):
        outputs = []
        for reverse in directions:
            n = len(lasts)
            state, own = [part[n] for part in firsts], weights[n * each : (n + 1) * each]
            output, last = direction(x, state, own, reverse)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
        if dropout and train and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    return (x, *(torch.stack(part) for part in zip(*lasts, strict=True)))


def _padded_layers(cell: Cell, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *options, batch_first = arguments

    def direction(
        x: Tensor, state: Tensors, weights: Tensors, reverse: bool
    ) -> tuple[Tensor, Tensors]:
        steps, last = recurrence.run(cell, x, state, weights, reverse=reverse)
        return steps[0], last

    y, *last = stack_layers(direction, x.transpose(0, 1) if batch_first else x, *options)
    return (y.transpose(0, 1) if batch_first else y, *last)


SUBSTITUTES = compat.by_overload(
    {f"{op}.input": functools.partial(_padded_layers, cell) for op, cell in CELLS.items()}
)
