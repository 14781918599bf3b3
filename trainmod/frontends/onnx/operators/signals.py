"""Fourier transforms. A complex tensor has its two parts along a last axis."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    single,
)


def _complex(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0], x[..., 1]) if x.shape[-1] == 2 else x[..., 0]


@operator("DFT", numbers=["length", "axis"])
def fourier_transform(
    x: Tensor,
    length: Any = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: Call,
) -> Tensor:
    if axis is None:
        axis = 1 if call.node.opset < 20 else -2
    axis, length = single(axis) % x.ndim, single(length)
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(_complex(x), length, axis)
        return real[..., None]
    transform = torch.fft.ifft if inverse else torch.fft.fft
    result = torch.view_as_real(transform(_complex(x), length, axis).resolve_conj())
    return result.narrow(axis, 0, result.shape[axis] // 2 + 1) if onesided else result


@operator("STFT", numbers=["step", "length"], fixed=["window"])
def short_time_transform(
    x: Tensor, step: Any, window: Tensor | None = None, length: Any = None, *, onesided: int = 1
) -> Tensor:
    size = single(length) if window is None else window.shape[0]
    signal = x[..., None] if x.ndim == 2 else x
    frames = signal.unfold(1, size, single(step)).transpose(2, 3)
    frames = frames if window is None else frames * window[:, None]
    result = torch.view_as_real(torch.fft.fft(_complex(frames)).resolve_conj())
    return result[:, :, : size // 2 + 1] if onesided else result
