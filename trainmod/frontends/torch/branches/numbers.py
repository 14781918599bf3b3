"""What `.item()`, `int`, `float` and `range` give for a value that changes from batch to batch."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor

from trainmod.frontends.torch import compat, process
from trainmod.frontends.torch.branches.ways import Ways
from trainmod.frontends.torch.compat import FakeTensor


class Number:
    """Stands for a Python float. It is a scalar tensor with no gradient, which never changes."""

    __slots__ = ("refuse", "tensor")
    __array_ufunc__ = None

    def __init__(self, tensor: Tensor, refuse: Callable[[], Exception]) -> None:
        """`refuse` gives the error for a use that needs a true float."""
        self.tensor, self.refuse = tensor, refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its presence lets a Number through torch's parser. The trace's own mode replaces it."""
        return NotImplemented

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> NoReturn:
        raise self.refuse()

    def __format__(self, _: str) -> str:
        return "…"

    def __repr__(self) -> str:
        return "…"

    def __neg__(self) -> Number:
        return Number(-self.tensor, self.refuse)

    def __abs__(self) -> Number:
        return Number(self.tensor.abs(), self.refuse)

    def __round__(self, digits: int | None = None) -> Any:
        rounded = Number(self.tensor.round(decimals=digits or 0), self.refuse)
        return _int(rounded) if digits is None else rounded

    __int__ = __float__
    __hash__ = object.__hash__


def _follow(name: str, operation: Callable[[Any, Any], Any], is_comparison: bool = False) -> None:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, Number | Tensor | int | float | SymInt | SymFloat):
            return NotImplemented
        result = operation(self.tensor, other.tensor if isinstance(other, Number) else other)
        if isinstance(other, Tensor):
            return result
        return bool(result) if is_comparison else Number(result, self.refuse)

    setattr(Number, name, method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _operation = getattr(operator, _name)
    _follow(f"__{_name}__", _operation)
    _follow(f"__r{_name}__", lambda a, b, operation=_operation: operation(b, a))  # type: ignore[misc]
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _follow(f"__{_name}__", getattr(operator, _name), is_comparison=True)


class Indices:
    """Stands for a `range` whose end depends on values. As an index it is an `arange`."""

    def __init__(self, *ends: Any) -> None:
        self.ends = ends

    def __iter__(self) -> Iterator[int]:
        return iter(range(*self.ends))


def _range(*ends: Any) -> Any:
    ends = tuple(x.item() if type(x) is FakeTensor else x for x in ends)
    has_count = any(isinstance(x, SymInt) and compat.hint(x) is None for x in ends)
    return Indices(*ends) if has_count else range(*ends)


def _int(x: Any) -> Any:
    if isinstance(x, Number | FakeTensor):
        return _tensor(x).long().item()
    return torch.sym_int(x)


def _float(x: Any) -> Any:
    if isinstance(x, Number | FakeTensor):
        return _tensor(x).float().item()
    return torch.sym_float(x)


def _tensor(x: Number | Tensor) -> Tensor:
    return x.tensor if isinstance(x, Number) else x


def _like(builtin: type, convert: Callable[..., Any]) -> type:
    """A class to put in the place of a built-in one, which can only return its own type."""

    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_traced = any(isinstance(x, Number | FakeTensor | SymInt | SymFloat) for x in args)
            return convert(*args) if is_traced else builtin(*args, **kwargs)

        def __instancecheck__(cls, x: Any) -> bool:
            return isinstance(x, builtin)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, builtin)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is builtin

        def __hash__(cls) -> int:
            return hash(builtin)

    return Like(builtin.__name__, (), {"dtype": np.dtype(builtin)})


CASTS = {"int": _like(int, _int), "float": _like(float, _float), "range": _like(range, _range)}


@contextlib.contextmanager
def kept_as_tensors(methods: Sequence[Ways]) -> Iterator[None]:
    """Keep the functions that would make a plain number of a value from doing so."""
    with contextlib.ExitStack() as stack:
        for (_, name), namespace in (cast for ways in methods for cast in ways.casts.items()):
            if namespace.setdefault(name, CASTS[name]) is CASTS[name]:
                stack.callback(namespace.pop, name, None)
        for name in ("isnan", "isinf", "isfinite") if methods else ():
            test = _test(getattr(math, name), getattr(torch, name))
            stack.enter_context(process.replaced_here(math, name, test))
        yield


def _test(plain: Callable[[Any], bool], traced: Callable[[Tensor], Tensor]) -> Callable[..., bool]:
    return lambda x: bool(traced(_tensor(x))) if type(x) in (Number, FakeTensor) else plain(x)


def extreme(candidates: tuple[Any, ...], largest: bool) -> Any:
    """Python's `max` or `min` of scalars, as a tensor. None unless a traced one is among them."""
    traced = [x for x in candidates if type(x) in (Number, FakeTensor)]
    is_plain = all(isinstance(x, Number | Tensor | int | float | SymInt) for x in candidates)
    if not traced or not is_plain or any(_tensor(x).ndim for x in traced):
        return None
    best, *others = (x.tensor if isinstance(x, Number) else x for x in candidates)
    for x in others:
        is_better = x > best if largest else x < best
        if isinstance(is_better, Tensor):
            best = torch.where(is_better, x, best)
        elif is_better:
            best = x
    is_number = all(isinstance(x, Number) for x in traced)
    return Number(best, traced[0].refuse) if is_number else best
