"""Packed sequences, whose lengths may be inputs.

Packed data is a selection: the entries of a [time, batch] grid that are before their sequence's
end. A recurrent layer lays it out on that grid again, and runs for as long as the padded ones are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites import loops, recurrence
from trainmod.frontends.torch.operators.composites.cells import CELLS, Cell
from trainmod.frontends.torch.operators.composites.loops import Tensors
from trainmod.frontends.torch.operators.composites.recurrent import stack_layers


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    compat.check(lengths.shape[0] == batch, lambda: "there must be a length for each sequence")
    fits = ((lengths > 0) & (lengths <= steps)).all()
    compat.check_tensor(fits, "each length must be from 1 to that of the padded sequences")
    is_sorted = (lengths == lengths.cummin(0).values).all()
    compat.check_tensor(is_sorted, "`lengths` must be in decreasing order if enforce_sorted=True")
    is_inside = torch.arange(steps)[:, None] < lengths
    longest: Any = is_inside[:, 0].sum().item()
    batch_sizes = is_inside.sum(1)[:longest]
    # Torch's layers take the size of their states from here.
    compat.check(_batch(batch_sizes) == batch, lambda: "each length must be at least 1")
    return x[is_inside], batch_sizes


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Any, total_length: Any
) -> tuple[Tensor, Tensor]:
    rows, is_inside = _grid(batch_sizes, _batch(batch_sizes), total_length)
    mask = is_inside.view(*is_inside.shape, *(1,) * (data.ndim - 1))
    padded = torch.where(mask, data[rows], data.new_full((), padding_value))
    return padded.transpose(0, 1) if batch_first else padded, is_inside.sum(0)


def _batch(batch_sizes: Tensor) -> Any:
    return batch_sizes[0].item()


def _grid(batch_sizes: Tensor, batch: Any, steps: Any) -> tuple[Tensor, Tensor]:
    """[steps, batch]: each place's row of the data, or 0 after its end; and which are before it."""
    step, place = torch.arange(steps), torch.arange(batch)
    sizes = F.pad(batch_sizes, (0, 1))[step.clamp_max(batch_sizes.shape[0])]
    is_inside = place < sizes[:, None]
    return torch.where(is_inside, (sizes.cumsum(0) - sizes)[:, None] + place, 0), is_inside


def _packed_layers(
    cell: Cell, x: Tensor, batch_sizes: Tensor, first: Tensor | Tensors, *options: Any
) -> tuple[Tensor, ...]:
    batch = (first if isinstance(first, Tensor) else first[0]).shape[1]
    steps = loops.capacity(batch_sizes.shape[0])
    rows, is_inside = _grid(batch_sizes, batch, steps)
    last = (is_inside.sum(0) - 1).clamp_min(0)
    ends = last * batch + torch.arange(batch)

    def direction(
        x: Tensor, state: Tensors, weights: Tensors, reverse: bool
    ) -> tuple[Tensor, Tensors]:
        grid = rows
        if reverse:  # each sequence is read from its own end, so that it too starts at step 0
            grid = rows.gather(0, (last - torch.arange(steps)[:, None]).clamp_min(0))
        every_step, _ = recurrence.run(cell, x[grid], state, weights)
        states = [part.flatten(0, 1) for part in every_step]
        output = states[0].index_select(0, _places(grid, is_inside, x.shape[0]))
        return output, [part.index_select(0, ends) for part in states]

    return stack_layers(direction, x, first, *options)


def _places(grid: Tensor, is_inside: Tensor, rows: Any) -> Tensor:
    """Where in the flattened `grid` each row of the data is."""
    slots = torch.where(is_inside, grid + 1, 0).flatten()
    return slots.new_zeros(rows + 1).scatter(0, slots, torch.arange(slots.shape[0]))[1:]


def expected_size(original: Callable[..., Any], layer: Any, x: Tensor, batch_sizes: Any) -> Any:
    """The size of a layer's state, without the `int` that would fix a dynamic batch."""
    if batch_sizes is not None:
        batch = _batch(batch_sizes)
        x = x.new_empty(batch, batch, 0)
    return original(layer, x, None)


SUBSTITUTES = compat.by_overload(
    {
        "_pack_padded_sequence": pack,
        "_pad_packed_sequence": pad,
        **{f"{op}.data": functools.partial(_packed_layers, cell) for op, cell in CELLS.items()},
    }
)
