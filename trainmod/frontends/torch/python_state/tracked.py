"""A proxy for a value that changes from call to call. It reports each use that it cannot follow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from trainmod.frontends.torch.python_state import bounds
from trainmod.frontends.torch.python_state.experiment import Experiment
from trainmod.frontends.torch.python_state.text import Text

NUMBERS = (Number, np.generic, np.ndarray)


class Tracked:
    """`value`, which comes from `origin`. What is computed from it is tracked too.

    It is no subclass of int or float, since C code would read those without a word.
    """

    __slots__ = ("_bounds", "_experiment", "_origin", "_value")

    def __init__(
        self, value: Any, origin: str, experiment: Experiment, within: bounds.Bounds = bounds.ANY
    ) -> None:
        self._value = value
        self._origin = origin
        self._experiment = experiment
        self._bounds = within

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self._value, name)
        if callable(found):
            return lambda *args, **kwargs: apply(_call_method, self, name, *args, **kwargs)
        return found if name in ("dtype", "ndim") else apply(getattr, self, name)

    def __deepcopy__(self, _: Any) -> Any:
        return apply(np.copy, self) if isinstance(self._value, np.ndarray) else self

    def __reduce_ex__(self, _: Any) -> Any:
        return plain, (self._value,)

    def __copy__(self) -> Any:
        return self.__deepcopy__(None)

    def __iter__(self) -> Iterator[Any]:
        return (_derived(item, self, bounds.ANY) for item in self._value)

    def __bool__(self) -> bool:
        return self._experiment.decide(self._origin, bool(self._value), self._bounds)

    def __hash__(self) -> int:
        return hash(self._experiment.look_up(self._origin, self._value))

    def __index__(self) -> int:
        operator.index(self._value)
        return int(escaped(self))

    def __int__(self) -> int:
        return int(escaped(self))

    def __float__(self) -> float:
        return float(escaped(self))

    def __bytes__(self) -> bytes:
        return bytes(escaped(self))

    def __len__(self) -> int:
        return len(self._value)

    def __format__(self, spec: str) -> str:
        return self._text(format(self._value, spec))

    def __str__(self) -> str:
        return self._text(str(self._value))

    def __repr__(self) -> str:
        return self._text(repr(self._value))

    def _text(self, text: str) -> str:
        return Text(
            text, self._origin, lambda x: track(x, self._origin, self._experiment, bounds.ANY)
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(escaped(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return apply(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*escaped(args), **escaped(kwargs or {}))


def apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on the values behind the proxies, and track its result."""
    sources = tracked_in((args, kwargs))
    if not sources or any(isinstance(x, Tensor) for x in args):
        return function(*escaped(args), **escaped(kwargs))
    result = function(*plain(args), **plain(kwargs))
    return _derived(result, sources[0], bounds.of_result(function, [*map(bounds_of, args)], result))


def track(value: Any, origin: str, experiment: Experiment, within: bounds.Bounds) -> Any:
    if value is None or value is NotImplemented or within[0] == within[1]:
        return value
    if isinstance(value, Tensor):
        return experiment.unknown(origin, value)
    if type(value) in (tuple, list):
        return type(value)(track(item, origin, experiment, within) for item in value)
    return Tracked(plain(value), origin, experiment, within)


def bounds_of(x: Any) -> bounds.Bounds:
    return x._bounds if type(x) is Tracked else bounds.exactly(x)


def tracked_in(x: Any) -> list[Tracked]:
    found: list[Tracked] = []
    _map(found.append, x)
    return found


def plain(x: Any) -> Any:
    """`x` without its proxies."""
    return _map(lambda proxy: proxy._value, x)


def escaped(x: Any) -> Any:
    """`x` without its proxies, for code that we cannot follow. An experiment may alter them."""
    return _map(lambda p: p._experiment.escape(p._origin, p._value, p._bounds), x)


def _derived(value: Any, source: Tracked, within: bounds.Bounds) -> Any:
    return track(value, source._origin, source._experiment, within)


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _map(function: Callable[[Tracked], Any], x: Any) -> Any:
    """A container is copied only if it holds a proxy, so that it can still be written to."""
    kind = type(x)
    if kind is Tracked:
        return function(x)
    if kind not in (tuple, list, dict, slice):
        return x
    old = (x.start, x.stop, x.step) if kind is slice else x.values() if kind is dict else x
    new = [_map(function, item) for item in old]
    if all(map(operator.is_, old, new)):
        return x
    if kind is dict:
        return dict(zip(x, new, strict=True))
    return slice(*new) if kind is slice else kind(new)


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(Tracked, f"__{name}__", lambda self, *args: apply(function, self, *args))


def _reflect(name: str, function: Callable[..., Any]) -> None:
    setattr(Tracked, f"__r{name}__", lambda self, other: apply(function, other, self))


for _name in (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
):
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"i{_name}", getattr(operator, f"i{_name}"))
    _reflect(_name, getattr(operator, f"__{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    _forward(_name, getattr(operator, _name))
for _name in ("getitem", "setitem", "contains"):
    _forward(_name, getattr(operator, _name))
for _function in (round, divmod, next, math.floor, math.ceil, math.trunc):
    _forward(_function.__name__, _function)
_reflect("divmod", divmod)
