"""ONNX's element types, and their torch types."""

from __future__ import annotations

import numpy as np
import torch
from onnx import TensorProto

from trainmod.arrays import Array
from trainmod.frontends.onnx.graph import UnsupportedError

_DTYPES = {
    "FLOAT": torch.float32,
    "DOUBLE": torch.float64,
    "FLOAT16": torch.float16,
    "BFLOAT16": torch.bfloat16,
    "BOOL": torch.bool,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "UINT16": torch.uint16,
    "UINT32": torch.uint32,
    "UINT64": torch.uint64,
}
_CODES = {dtype: TensorProto.DataType.Value(name) for name, dtype in _DTYPES.items()}
# Integers narrower than a byte are held in one, so only a quantising node knows their range.
_NARROW = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
# Weights of the 8-bit and narrower float types fit this one exactly.
_HOLDS_NARROW_FLOATS = torch.bfloat16


def name_of(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def dtype_of(code: int) -> torch.dtype:
    if name_of(code) not in _DTYPES:
        raise UnsupportedError(f"it has a tensor of the type {name_of(code)}")
    return _DTYPES[name_of(code)]


def code_of(dtype: torch.dtype) -> int:
    return _CODES[dtype]


def levels_of(code: int) -> tuple[torch.dtype, int, int]:
    """The type that holds quantised values of the type `code`, their least and their greatest."""
    if (limits := _NARROW.get(name_of(code).lower())) is not None:
        return torch.int8 if limits[0] else torch.uint8, *limits
    dtype = dtype_of(code)
    return dtype, torch.iinfo(dtype).min, torch.iinfo(dtype).max


def is_float(array: Array) -> bool:
    """Whether it has one of the float types that arithmetic is done in."""
    return array.dtype.name in ("float16", "bfloat16", "float32", "float64")


def tensor_of(array: Array) -> torch.Tensor:
    """A copy of `array`, which may have any of ONNX's numeric types."""
    name = array.dtype.name
    if name in _NARROW:
        return torch.from_numpy(array.astype(np.int8 if _NARROW[name][0] else np.uint8))
    if name == "bfloat16" or name.startswith(("float8", "float6", "float4")):
        return torch.from_numpy(array.astype(np.float32)).to(_HOLDS_NARROW_FLOATS)
    if array.dtype.kind not in "biuf":
        kind = "strings" if array.dtype.kind in "OSU" else name
        raise UnsupportedError(f"it has a tensor of {kind}")
    return torch.from_numpy(np.array(array, order="C"))
