"""LSTM, GRU and plain recurrent layers, unrolled over time.

Only what truly depends on the step before is in the loop. The input projection, each gate's local
derivative and the weight gradients are computed for many steps at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat

State = tuple[Tensor, ...]
# (input projection of all steps, first state, the layer's other weights) -> each state at each step
Scan = Callable[..., State]

_LONGEST_UNROLLED = 4096
# The gates that are worked on at once: few enough to stay in the cache, and to be recomputed.
_PIECE_ENTRIES = 1 << 18
_SHORTEST_PIECE = 4


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> State:
        steps, hs, cs = [], [h], [c]
        for step in projected.unbind(0):
            i, f, g, o = torch.addmm(step, h, weight.t()).chunk(4, 1)
            i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
            c = f * c + i * g
            tanh_c = c.tanh()
            h = o * tanh_c
            steps.append((i, f, g, o, tanh_c, hs[-1], cs[-1]))
            hs.append(h)
            cs.append(c)
        ctx.steps = steps
        ctx.save_for_backward(weight)
        ctx.set_materialize_grads(False)
        return torch.stack(hs[1:]), torch.stack(cs[1:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hs: Tensor | None, d_cs: Tensor | None) -> State:
        (weight,) = ctx.saved_tensors
        i, f, g, o, tanh_c, previous_h, previous_c = map(torch.stack, zip(*ctx.steps, strict=True))
        h_to_c = o * (1 - tanh_c * tanh_c)
        slopes = (
            g * i * (1 - i),
            previous_c * f * (1 - f),
            i * (1 - g * g),
            tanh_c * o * (1 - o),
        )
        local = torch.cat(slopes, 2)
        d_h, d_c, d_gates = torch.zeros_like(f[0]), torch.zeros_like(f[0]), []
        for t in reversed(range(len(ctx.steps))):
            d_h = d_h if d_hs is None else d_h + d_hs[t]
            d_c = (d_c if d_cs is None else d_c + d_cs[t]) + d_h * h_to_c[t]
            d_gates.append(torch.cat((d_c, d_c, d_c, d_h), 1) * local[t])
            d_h, d_c = d_gates[-1] @ weight, d_c * ctx.steps[t][1]
        d_projected = torch.stack(d_gates[::-1])
        return d_projected, d_h, d_c, d_projected.flatten(0, 1).t() @ previous_h.flatten(0, 1)


class _SharedProduct(torch.autograd.Function):
    """Adds nothing to `projected`, and gives `weight` the gradient of `h @ weight.T` at every step.

    The loop uses the weight detached, and appends each step's `h` to `seen`.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, seen: list[Tensor]) -> Tensor:
        ctx.seen = seen
        return projected.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.flatten(0, 1).t() @ torch.cat(ctx.seen), None


def _loop(addend: Tensor, state: State, weight: Tensor, cell: Callable[..., State]) -> State:
    """`cell(t, addend[t] + h @ weight.T, *state)` for each step t."""
    seen: list[Tensor] = []
    states = []
    for t, step in enumerate(_SharedProduct.apply(addend, weight, seen).unbind(0)):
        seen.append(state[0].detach())
        state = cell(t, torch.addmm(step, state[0], weight.detach().t()), *state)
        states.append(state)
    return tuple(torch.stack(part) for part in zip(*states, strict=True))


def _lstm_scan(x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, *rest: Tensor) -> State:
    # `rest` is the two biases, if the layer has them, and then the projection, if it has one.
    has_biases, has_projection = len(rest) >= 2, len(rest) % 2 == 1
    projected = F.linear(x, w_ih, rest[0] + rest[1] if has_biases else None)
    if not has_projection:
        return _Lstm.apply(projected, *state, w_hh)

    def projecting_cell(t: int, gates: Tensor, h: Tensor, c: Tensor) -> State:
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return F.linear(o.sigmoid() * c.tanh(), rest[-1]), c

    return _loop(projected, state, w_hh, projecting_cell)


def _gru_scan(x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, *biases: Tensor) -> State:
    projected = F.linear(x, w_ih, biases[0] if biases else None)
    steps, width = projected.unbind(0), w_hh.shape[1]

    def cell(t: int, hidden: Tensor, h: Tensor) -> State:
        (x_gates, x_new), (h_gates, h_new) = (v.split(2 * width, 1) for v in (steps[t], hidden))
        reset, keep = (x_gates + h_gates).sigmoid().chunk(2, 1)
        new = (x_new + reset * h_new).tanh()
        return (new + keep * (h - new),)

    addend = biases[1].expand_as(projected) if biases else torch.zeros_like(projected)
    return _loop(addend, state, w_hh, cell)


def _plain_scan(
    activation: Any, x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, *biases: Tensor
) -> State:
    projected = F.linear(x, w_ih, biases[0] + biases[1] if biases else None)
    return _loop(projected, state, w_hh, lambda t, total, h: (activation(total),))


def unrolled_length(length: Any, what: str = "a recurrent layer") -> int:
    if isinstance(length, int) or not compat.formula(length).free_symbols:
        return int(length)
    longest = compat.upper_bound(length)
    if longest > _LONGEST_UNROLLED:
        raise ExportError(
            f"{what} is unrolled to its longest sequence, so a dynamic sequence length "
            f"needs a bound of at most {_LONGEST_UNROLLED}. Pass, say, Dim('time', max=128)."
        )
    return int(longest)


def _most(size: Any) -> int:
    """The bound of a size, or the traced size if it has none."""
    if isinstance(size, int):
        return size
    bound = compat.upper_bound(size)
    return int(bound if bound < 2**31 else compat.optimization_hint(size))


def in_pieces(scan: Scan, x: Tensor, state: State, weights: Sequence[Tensor]) -> State:
    """`scan`, a piece of the sequence at a time."""
    # Each piece adds to the weights' gradients, which is little work only if it is much larger.
    entries = max(_PIECE_ENTRIES, 4 * sum(weight.numel() for weight in weights))
    gates = max(_most(x.shape[1]), 1) * weights[0].shape[0]
    steps = max(entries // gates, _SHORTEST_PIECE)
    if x.shape[0] <= steps:
        return scan(x, state, *weights)
    pieces = []
    for piece in x.split(steps):
        pieces.append(scan(piece, state, *weights))
        state = tuple(part[-1] for part in pieces[-1])
    return tuple(torch.cat(parts) for parts in zip(*pieces, strict=True))


def _direction(
    scan: Scan, x: Tensor, state: State, weights: Sequence[Tensor]
) -> tuple[Tensor, State]:
    length, steps = x.shape[0], unrolled_length(x.shape[0])
    if isinstance(length, int):
        states = in_pieces(scan, x, state, weights)
        return states[0], tuple(part[-1] for part in states)
    # Steps past the end repeat the last input. Nothing reads them, so their gradient is zero.
    padded = x.index_select(0, torch.arange(steps).clamp_max(length - 1))
    states = in_pieces(scan, padded, state, weights)
    last = torch.full((1,), length - 1, dtype=torch.int64)
    outputs = states[0].index_select(0, torch.arange(length))
    return outputs, tuple(part.index_select(0, last)[0] for part in states)


def _layers(
    scan: Scan,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    firsts = [first] if isinstance(first, Tensor) else first
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    lasts = []
    for layer in range(layers):
        outputs = []
        for backwards in range(directions):
            n = layer * directions + backwards
            state, own = tuple(part[n] for part in firsts), weights[n * each : (n + 1) * each]
            output, last = _direction(scan, x.flip(0) if backwards else x, state, own)
            outputs.append(output.flip(0) if backwards else output)
            lasts.append(last)
        x = torch.cat(outputs, 2)
        if dropout and train and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    final = (torch.stack(part) for part in zip(*lasts, strict=True))
    return (x.transpose(0, 1) if batch_first else x, *final)


SCANS: dict[str, Scan] = {
    "lstm": _lstm_scan,
    "gru": _gru_scan,
    "rnn_tanh": functools.partial(_plain_scan, torch.tanh),
    "rnn_relu": functools.partial(_plain_scan, torch.relu),
}
lstm, gru, rnn_tanh, rnn_relu = (functools.partial(_layers, scan) for scan in SCANS.values())
