"""The calls in which torch would make a plain number of a scalar tensor before we could answer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.branches import numbers
from trainmod.frontends.torch.compat import FakeTensor
from trainmod.frontends.torch.operators.composites import packed
from trainmod.frontends.torch.tracing.location import frames_from, is_users
from trainmod.frontends.torch.tracing.tracer import Tracer

_TORCH = torch.__path__[0]
# These take sizes after their first argument, and torch's parser reads a tensor there as an int.
_TAKE_SIZES = {"topk", "kthvalue", "narrow", "split", "roll", "repeat", "expand", "tensor_split"}


def read(tracer: Tracer, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """The result of such a call, or NotImplemented for any other."""
    # By name, as a rehearsal puts wrappers in the methods' places.
    name = getattr(func, "__name__", "")
    if name in ("tensor", "as_tensor") and args and _has_counts(args[0]):
        return _stacked(args[0], kwargs.get("dtype")).requires_grad_(
            kwargs.get("requires_grad", False)
        )
    if not args or type(args[0]) is not FakeTensor:
        return NotImplemented
    x = args[0]
    if name in ("__bool__", "is_nonzero") and x.dtype != torch.bool:
        return bool(x != 0)
    if name == "item" and x.is_floating_point() and _is_called_by_model():
        if tracer.contents(x) is None:
            tracer.reader.note_read()
            return numbers.Number(x.detach().reshape(()).clone(), tracer.reader.refusal)
    elif name in ("__getitem__", "__setitem__"):
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        if any(any(map(_is_size, _ends(p))) if type(p) is slice else _is_size(p) for p in parts):
            sized = [slice(*map(_size, _ends(p))) if type(p) is slice else _size(p) for p in parts]
            return func(x, tuple(sized), *args[2:])
    elif name == "_pad_packed_sequence":  # whose length is an int in its schema
        return packed.pad(*args, **kwargs)
    elif name in _TAKE_SIZES and any(map(_is_size, (*args[1:], *kwargs.values()))):
        return func(x, *map(_size, args[1:]), **{key: _size(n) for key, n in kwargs.items()})
    return NotImplemented


def _has_counts(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_has_counts, data))
    return isinstance(data, torch.SymInt) and compat.hint(data) is None


def _stacked(data: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` of numbers that were read from tensors, as by `lengths.tolist()`."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(x, dtype) for x in data])
    return torch.full((), data, dtype=dtype)


def _ends(part: slice) -> tuple[Any, ...]:
    return part.start, part.stop, part.step


def _is_size(x: Any) -> bool:
    return type(x) is FakeTensor and x.ndim == 0 and x.dtype in (torch.int32, torch.int64)


def _size(x: Any) -> Any:
    return x.item() if _is_size(x) else x


def _is_called_by_model() -> bool:
    """Torch's own code, such as `tolist`, expects a true float."""
    files = (frame.f_code.co_filename for frame, _ in frames_from(sys._getframe()))
    return is_users(next(file for file in files if is_users(file) or file.startswith(_TORCH)))
