"""Between torch's tensors and NumPy's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from trainmod.ir.value import FLOAT

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The type that a graph holds such a tensor in. Every float is float32."""
    if dtype.is_floating_point:
        return FLOAT
    name = str(dtype).removeprefix("torch.")
    if name not in _INTEGERS:
        raise NotImplementedError(f"{name} tensors are not supported")
    return np.dtype(name)


def widened(dtype: torch.dtype, floats: torch.dtype = torch.float32) -> torch.dtype:
    return floats if dtype.is_floating_point else dtype


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and then buffers, a tied one under its first name alone."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def half_types(model: torch.nn.Module) -> set[torch.dtype]:
    return {x.dtype for x in named_tensors(model).values()} & {torch.float16, torch.bfloat16}


def to_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """C-ordered. It shares the tensor's memory where it can, so it must not be written to."""
    if tensor.is_complex() and not tensor.requires_grad:
        tensor = torch.view_as_real(tensor.resolve_conj())
    numpy_dtype(tensor.dtype)
    # Sharing would leave the storage unable to grow, as an observer's placeholder must.
    tensor = tensor.detach().clone() if tensor.numel() <= 1 else tensor
    return tensor.detach().to("cpu", widened(tensor.dtype)).contiguous().numpy()
