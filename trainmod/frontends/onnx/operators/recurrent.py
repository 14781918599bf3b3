"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.indexing import reverse_sequence
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.operators.scans import run_steps
from trainmod.frontends.torch.operators.composites.loops import Tensors

Activation = Callable[[Tensor], Tensor]

_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
# Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0.0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}
# Torch's own layer, and where it wants each of ONNX's gates.
_FUSED: dict[str, tuple[Callable[..., Any], list[int]]] = {
    "RNN": (torch.rnn_tanh, [0]),
    "GRU": (torch.gru, [1, 0, 2]),
    "LSTM": (torch.lstm, [0, 2, 3, 1]),
}


@dataclass(frozen=True, kw_only=True)
class _Cell:
    """One direction's step. It takes the input's projection, and returns the new state."""

    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def _gate(self, activation: int, x: Tensor) -> Tensor:
        return self.activations[activation](
            x if self.clip is None else x.clamp(-self.clip, self.clip)
        )

    def rnn(self, projected: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(0, projected + F.linear(h, self.weight, self.bias))]

    def gru(self, projected: Tensor, h: Tensor) -> list[Tensor]:
        xs, weights, biases = projected.chunk(3, 1), self.weight.chunk(3), self.bias.chunk(3)
        z, r = (self._gate(0, xs[i] + F.linear(h, weights[i], biases[i])) for i in range(2))
        if self.linear_before_reset:
            recurrent = r * F.linear(h, weights[2], biases[2])
        else:
            recurrent = F.linear(r * h, weights[2], biases[2])
        return [(1 - z) * self._gate(1, xs[2] + recurrent) + z * h]

    def lstm(self, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, g = (projected + F.linear(h, self.weight, self.bias)).chunk(4, 1)
        peep = None if self.peepholes is None else self.peepholes.chunk(3)
        if peep:
            i, f = i + peep[0] * c, f + peep[2] * c
        i = self._gate(0, i)
        c = (1 - i if self.input_forget else self._gate(0, f)) * c + i * self._gate(1, g)
        o = self._gate(0, o + peep[1] * c if peep else o)
        return [o * self.activations[2](c), c]


@operator(*_FUSED, weights=["weight_ih", "weight_hh", "bias", "peepholes"])
def recurrent(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    op = call.node.op
    directions, gates, hidden = weight_hh.shape
    x = x.transpose(0, 1) if layout else x
    zeros = x.new_zeros(directions, x.shape[1], hidden)
    given = [h, c] if op == "LSTM" else [h]
    firsts = [zeros if s is None else s.transpose(0, 1) if layout else s for s in given]
    bias = x.new_zeros(directions, 2 * gates) if bias is None else bias
    defaults = _DEFAULT_ACTIVATIONS[op]
    names = [name.lower() for name in activations] or defaults * directions
    functions = _activations(names, activation_alpha, activation_beta)
    is_torchs = (
        names[: len(defaults) * directions] == defaults * directions
        and all(option is None for option in (lengths, peepholes, clip))
        and not input_forget
        and (op != "GRU" or linear_before_reset)
    )
    runs = []
    for d in range(directions):
        is_reversed = d == 1 or direction == "reverse"
        sequence = _reversed(x, lengths) if is_reversed else x
        state, (bias_ih, bias_hh) = [s[d] for s in firsts], bias[d].chunk(2)
        if is_torchs:
            output, state = _run_fused(
                op, sequence, state, [weight_ih[d], weight_hh[d], bias_ih, bias_hh]
            )
        else:
            cell = _Cell(
                weight=weight_hh[d],
                bias=bias_hh,
                peepholes=None if peepholes is None else peepholes[d],
                activations=functions[d * len(defaults) :],
                clip=clip,
                input_forget=input_forget,
                linear_before_reset=linear_before_reset,
            )
            projected = F.linear(sequence, weight_ih[d], bias_ih)
            output, state = _run_cell(op, cell, projected, state, lengths)
        runs.append([_reversed(output, lengths) if is_reversed else output, *state])
    outputs, *lasts = zip(*runs, strict=True)
    y = torch.stack(outputs, 1)
    return y.permute(2, 0, 1, 3) if layout else y, *(torch.stack(s, layout) for s in lasts)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    given = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        if name not in _ACTIVATIONS:
            raise UnsupportedError(f"it has the activation {name!r}")
        function, defaults = _ACTIVATIONS[name]
        settings = [next(values, default) for values, default in zip(given, defaults, strict=False)]
        return lambda x: function(x, *settings)

    return [bound(name) for name in names]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths)


def _run_fused(
    op: str, x: Tensor, state: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    layer, order = _FUSED[op]
    weights = [torch.cat([w.chunk(len(order))[i] for i in order]) for w in weights]
    first = [s[None] for s in state] if op == "LSTM" else state[0][None]
    # With biases, one layer, no dropout, fit for a backward pass, one direction, time first.
    output, *lasts = layer(x, first, weights, True, 1, 0.0, True, False, False)
    return output, [s[0] for s in lasts]


def _run_cell(
    op: str, cell: _Cell, projected: Tensor, state: Tensors, lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    weights = {name: x for name, x in vars(cell).items() if isinstance(x, Tensor)}

    def step(old: Tensors, entries: Tensors, shared: Tensors) -> tuple[Tensors, Tensors]:
        given: dict[str, Any] = dict(zip(weights, shared, strict=True))
        new = getattr(replace(cell, **given), op.lower())(entries[0], *old)
        if lengths is None:
            return new, new[:1]
        kept = [torch.where(entries[1], a, b) for a, b in zip(new, old, strict=True)]
        return kept, [torch.where(entries[1], new[0], 0.0)]

    sequences = [projected]
    if lengths is not None:
        sequences.append(torch.arange(projected.shape[0])[:, None, None] < lengths[:, None])
    last, (output,) = run_steps(step, state, sequences, [*weights.values()])
    return output, list(last)
