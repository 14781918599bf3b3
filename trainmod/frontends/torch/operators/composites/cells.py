"""One step of each kind of recurrent layer, from its two products to its new state, and back.

A tensor here is a matrix, with its features along `axis`. In a backward step, what was saved is
multiplied out before a gradient joins it, so that a pass can do that for many steps at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainmod.frontends.torch.operators.composites.loops import Tensors, gate

# Of the products; of h, other than through them, if it has one; and of the rest of the old state.
Gradients = tuple[Tensors, Tensor | None, Tensors]


@dataclass(frozen=True)
class Cell:
    # (the products, the state, the axis) -> (the new state, what to save)
    forward: Callable[[Tensors, Tensors, int], tuple[Tensors, Tensors]]
    # It takes the new state's gradients, what was saved, and the axis.
    backward: Callable[[Tensors, Tensors, int], Gradients]
    # Whether it takes the sum of the input's product and the state's, and not the two.
    is_summed: bool = True


def _lstm(products: Tensors, state: Tensors, axis: int) -> tuple[Tensors, Tensors]:
    i, f, g, o = products[0].chunk(4, axis)
    i, f, g, o = gate(i), gate(f), g.tanh(), gate(o)
    kept = f * state[1]
    c = kept + i * g
    tanh_c = c.tanh()
    return (o * tanh_c, c), (i, f, g, o, kept, tanh_c)


def _lstm_backward(d_state: Tensors, saved: Tensors, axis: int) -> Gradients:
    (d_h, d_c), (i, f, g, o, kept, tanh_c) = d_state, saved
    added, h = i * g, o * tanh_c
    d_c = d_c + d_h * (o - h * tanh_c)
    slopes = torch.cat((added - added * i, kept - kept * f, i - added * g, h - h * o), axis)
    return [torch.cat((d_c, d_c, d_c, d_h), axis) * slopes], None, [d_c * f]


def _gru(products: Tensors, state: Tensors, axis: int) -> tuple[Tensors, Tensors]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (x.chunk(3, axis) for x in products)
    reset, keep = gate(x_reset + h_reset), gate(x_keep + h_keep)
    passed = reset * h_new
    new = (x_new + passed).tanh()
    kept = keep * (state[0] - new)
    return [new + kept], (reset, keep, new, passed, kept)


def _gru_backward(d_state: Tensors, saved: Tensors, axis: int) -> Gradients:
    (d_h,), (reset, keep, new, passed, kept) = d_state, saved
    taken = 1 - keep
    d_new = d_h * (taken - taken * new * new)
    d_reset, d_keep = d_new * (passed - passed * reset), d_h * (kept * taken)
    d_products = [torch.cat((d_reset, d_keep, last), axis) for last in (d_new, d_new * reset)]
    return d_products, d_h * keep, []


def _plain(
    activation: Callable[[Tensor], Tensor], products: Tensors, state: Tensors, axis: int
) -> tuple[Tensors, Tensors]:
    h = activation(products[0])
    return [h], [h]


def _tanh_backward(d_state: Tensors, saved: Tensors, axis: int) -> Gradients:
    return [d_state[0] * (1 - saved[0] * saved[0])], None, []


def _relu_backward(d_state: Tensors, saved: Tensors, axis: int) -> Gradients:
    return [torch.where(saved[0] <= 0, 0.0, d_state[0])], None, []


# By the name of torch's operator.
CELLS = {
    "lstm": Cell(_lstm, _lstm_backward),
    "gru": Cell(_gru, _gru_backward, is_summed=False),
    "rnn_tanh": Cell(functools.partial(_plain, torch.tanh), _tanh_backward),
    "rnn_relu": Cell(functools.partial(_plain, torch.relu), _relu_backward),
}
