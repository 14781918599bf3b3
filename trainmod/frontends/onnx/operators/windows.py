"""The sliding windows of convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.values import (
    Size,
    always,
)


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]

    @classmethod
    def over(
        cls,
        sizes: Sequence[Size],
        kernel_shape: Sequence[int],
        *,
        auto_pad: str = "NOTSET",
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
    ) -> Window:
        """The window that a node's attributes describe, over an image of these sizes."""
        rank = len(kernel_shape)
        if rank > 3:
            raise UnsupportedError(f"it has {rank} spatial axes, and at most 3 are")
        pads = list(pads) if pads and auto_pad != "VALID" else [0] * 2 * rank
        ones = [1] * rank
        window = cls(
            list(kernel_shape),
            list(strides or ones),
            list(dilations or ones),
            pads[:rank],
            pads[rank:],
        )
        if not auto_pad.startswith("SAME"):
            return window
        totals = [
            span - 1 if stride == 1 else torch.sym_max(span - 1 - (size - 1) % stride, 0)
            for size, span, stride in zip(sizes, window.spans, window.strides, strict=True)
        ]
        return window.padded_by(totals, more_after=auto_pad == "SAME_UPPER")

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_symmetric(self) -> bool:
        pairs = zip(self.before, self.after, strict=True)
        return all(isinstance(a, int) and isinstance(b, int) and a == b for a, b in pairs)

    def padded_by(self, totals: Sequence[Size], *, more_after: bool) -> Window:
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        before, after = (less, more) if more_after else (more, less)
        return replace(self, before=before, after=after)


def padded(x: Tensor, before: Sequence[Size], after: Sequence[Size], value: float = 0) -> Tensor:
    """`x` with its last axes padded, or cut where an amount is negative."""
    amounts = [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]
    return x if all(always(n == 0) for n in amounts) else F.pad(x, amounts, value=value)
