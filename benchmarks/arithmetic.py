"""How much arithmetic a model's gradients need, counted on PyTorch's forward and backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_PRODUCTS = ("MmBackward0", "AddmmBackward0", "BmmBackward0")


def _convolution_backward_flops(
    grad_shape: torch.Size, _input: torch.Size, weight: torch.Size, *rest: Any, **_: Any
) -> int:
    # torch's own formula counts a grouped convolution's weight gradient as if it were dense.
    transposed, wanted = rest[4], rest[7]
    positions = math.prod(_input if transposed else grad_shape)
    return 2 * positions * math.prod(weight[1:]) * sum(wanted[:2])


def _products(loss: Tensor) -> Iterator[Any]:
    """The nodes of autograd's graph that stand for a matrix product."""
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if node.name() in _PRODUCTS:
                yield node


def _idle_flops(operand_gradients: Sequence[Tensor | None], gradient: Tensor) -> int:
    """The work, in a product and in those of its backward pass, on rows that have no gradient."""
    left, right = operand_gradients[-2:]
    depths = [x.shape[axis] for x, axis in ((left, -1), (right, -2)) if x is not None]
    idle_rows = int((gradient == 0).all(-1).sum())
    return 2 * idle_rows * gradient.shape[-1] * (max(depths, default=0) + sum(depths))


def needed_flops(forward: Callable[[], Tensor]) -> int:
    """The matrix products and convolutions that give this loss and its gradients.

    A product's rows whose gradient is zero, such as those of padding, are left out. A contender
    that skips them would otherwise seem to pass the machine's peak.
    """
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    idle: list[int] = []
    # The counter cannot see inside oneDNN's recurrent layers or the fused attention kernel.
    with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH), counter:
        loss = forward()
        for node in _products(loss):
            node.register_hook(lambda made, given: idle.append(_idle_flops(made, given[0])))
        loss.backward()
    return counter.get_total_flops() - sum(idle)
