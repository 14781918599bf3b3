"""What each primitive means, in NumPy. It folds constants, and is the lowerings' reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from trainmod.exporter.ir import dims
from trainmod.exporter.ir.value import REDUCTIONS, Value, walk

Array = np.ndarray[Any, Any]

_NUMPY_NAMES = {
    "neg": "negative",
    "round": "rint",
    "not": "logical_not",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "eq": "equal",
    "lt": "less",
    "le": "less_equal",
} | {name: "arc" + name[1:] for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}


def evaluate(
    roots: Sequence[Value],
    feeds: Mapping[str, Array] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """`roots`, given the inputs and state by name and the symbols' sizes."""
    arrays: dict[Value, Array] = {}
    for value in walk(roots):
        if value.op in ("input", "state"):
            arrays[value] = (feeds or {})[value["name"]]
        else:
            arrays[value] = apply(value, [arrays[x] for x in value.inputs], sizes or {})
    return [arrays[root] for root in roots]


def apply(value: Value, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Array:
    """One primitive on these inputs."""
    with np.errstate(all="ignore"):
        result = _apply(value, inputs, lambda size: dims.substitute(size, sizes))
        return np.asarray(result).astype(value.dtype, copy=False)


def _apply(value: Value, inputs: Sequence[Array], size: Callable[[dims.Dim], int]) -> Any:
    shape = tuple(map(size, value.shape))
    match value.op, inputs:
        case "constant", _:
            return value["array"]
        case "size", _:
            return size(value["extent"])
        case "arange", _:
            return np.arange(shape[0])
        case "cast", [x]:
            return x
        case "sigmoid", [x]:
            return 1 / (1 + np.exp(-x))
        case "clamp", [x]:
            return np.clip(x, value["low"], value["high"])
        case "trunc_div", [a, b]:
            return (a - np.fmod(a, b)) // b
        case op, [x] if op in REDUCTIONS:
            return getattr(np, op)(x, axis=value["axes"], keepdims=True)
        case "argmax", [x]:
            return np.argmax(x, value["axis"], keepdims=True)
        case "topk", [x]:
            return np.argsort(-x, kind="stable")[..., : shape[-1]]
        case "cumsum", [x]:
            return np.cumsum(x, value["axis"])
        case "reshape", [x]:
            return x.reshape(shape)
        case "expand", [x]:
            return np.broadcast_to(x, shape)
        case "transpose", [x]:
            return x.transpose(value["perm"])
        case "slice", [x]:
            axis = value["axis"]
            return x.take(size(value["start"]) + value["step"] * np.arange(shape[axis]), axis)
        case "concat", xs:
            return np.concatenate(xs, value["axis"])
        case "pad", [x]:
            pads = [(size(before), size(after)) for before, after in value["pads"]]
            return np.pad(x, pads, constant_values=value["value"])
        case "check", [index]:
            if ((index < 0) | (index >= size(value["size"]))).any():
                raise IndexError(f"an index is outside [0, {size(value['size'])})")
            return index
        case "take", [x, index]:
            return x.take(index, value["axis"])
        case "gather", [x, index]:
            return np.take_along_axis(x, index, value["axis"])
        case "matmul", [a, b]:
            a = a.swapaxes(-1, -2) if value["transpose_a"] else a
            return a @ (b.swapaxes(-1, -2) if value["transpose_b"] else b)
        case op, _ if op in _NUMPY_NAMES or (hasattr(np, op) and op != "erf"):
            return getattr(np, _NUMPY_NAMES.get(op, op))(*inputs)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return _apply_with_torch(value, [torch.from_numpy(np.array(x)) for x in inputs]).numpy()


def _apply_with_torch(value: Value, inputs: Sequence[torch.Tensor]) -> Any:
    functional = torch.nn.functional
    match value.op, inputs:
        case "erf", [x]:
            return x.erf()
        case "gelu", [x]:
            return functional.gelu(x, approximate="tanh" if value["approximate"] else "none")
        case "softmax" | "log_softmax", [x]:
            return getattr(x, value.op)(-1)
        case "scatter", [x, index, source]:
            return (x.scatter_add if value["add"] else x.scatter)(value["axis"], index, source)
        case "add_rows", [x, index, source]:
            return x.index_add(0, index, source)
        case "conv" | "max_pool", [x, *weights]:
            if value["channels_last"]:
                x, *weights = (t.movedim(-1, 1) if t.ndim == 4 else t for t in (x, *weights))
            rows, columns = value["padding"]
            window = {"stride": value["stride"], "dilation": value["dilation"]}
            x = functional.pad(x, (*columns, *rows), value=0 if weights else -np.inf)
            if weights:
                bias = weights[1] if weights[1:] else None
                y = functional.conv2d(x, weights[0], bias, groups=value["groups"], **window)
            else:
                y = functional.max_pool2d(x, value["kernel"], **window)
            return y.movedim(1, -1) if value["channels_last"] else y
    raise NotImplementedError(f"{value.op} is not a primitive")
